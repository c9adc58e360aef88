"""Stock Paddle's `state_dict()`, whose tensors are the optimizer's own.

A program may keep such a dict and save it many steps later, or load by filling it. The buffers in
it are our state itself. Its powers of β are not, since we keep a step count. So for as long as a
program holds any, they are advanced after each step, and read before it.
"""

from __future__ import annotations

import sys
import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..checkpoint import save
from ..checkpoint.powers import Power, betas_of, count_from
from ..checkpoint.read import Entry
from ..common.errors import Unsupported
from ..common.request import State
from ..distributed import dist_tensors
from ..optimizers.core import Core
from ..paddle_api import compat
from ..rules import rule_numbered
from ..state.parameters import Slot
from .stock_names import KeyNumbers


class Accumulator(NamedTuple):
    """One tensor that stock keeps for a parameter, beside its master."""

    slot: Slot
    role: str


class _Powers:
    """Powers of β on the host, where stock has them too. They are views of one array."""

    def __init__(self, accumulators: list[Accumulator], dtype: str) -> None:
        self.accumulators = accumulators
        self.slots = [each.slot for each in accumulators]
        self.rows: dict[Slot, list[int]] = defaultdict(list)
        for row, slot in enumerate(self.slots):
            self.rows[slot].append(row)
        self.values = np.zeros(len(accumulators), dtype)
        self.written = self.values.copy()  # what they are unless a program has filled them
        self.betas, self.counts = np.zeros(len(accumulators)), np.zeros(len(accumulators), "int64")

        self.tensors = self._views()
        self._addresses = [tensor.data_ptr() for tensor in self.tensors]

    def write(self) -> None:
        self.values[:] = self.written[:] = self.betas ** (self.counts + 1)

    def filled_slots(self) -> set[Slot]:
        addresses = list(map(Tensor.data_ptr, self.tensors))
        if self.tensors and addresses != self._addresses:  # a copy from a device has moved some
            self.values[:] = [compat.item(tensor) for tensor in self.tensors]
            for tensor, view in zip(self.tensors, self._views()):
                tensor.get_tensor()._share_data_with(view.get_tensor())
        return {self.slots[index] for index in np.flatnonzero(self.values != self.written)}

    def is_kept(self) -> bool:
        """Returns whether a program still has one of the tensors, or a view of one."""
        unshared = max(map(sys.getrefcount, [object()]))
        if not any(count > unshared for count in map(sys.getrefcount, self.tensors)):
            self.tensors = []
        return self._lent() is not None

    def _views(self) -> list[Tensor]:
        lent = self.values[:]  # Paddle keeps it alive for as long as any tensor has this memory
        self._lent = weakref.ref(lent)
        whole = paddle.Tensor(value=lent, place=paddle.CPUPlace(), zero_copy=True)
        return compat.equal_views(whole, len(self.values))


class StockEntries:
    def __init__(self) -> None:
        # Stock only holds on to a checkpoint that comes before its first step, and copies it then.
        self.is_only_loaded = False
        self._has_shown_loaded = False
        self._powers: list[_Powers] = []
        self._unused: weakref.WeakValueDictionary[Accumulator, Tensor]  # such as mean_grad
        self._unused = weakref.WeakValueDictionary()
        self._counted_at: int | None = None  # the inventory's revision, while counts are known

    def state_dict(self, core: Core, keep_blocks: bool) -> dict[str, Any]:
        """Returns stock's checkpoint, with keys that all end in 0."""
        with core.loads.settled() as view:
            entries = save.stock_state_dict(view, False, create=False, keep_blocks=keep_blocks)
            self._add_powers(core, [slot for slot in view.slots if slot.state])
            self.read_counts(core)
        self._has_shown_loaded = self.is_only_loaded
        return self.with_kept_tensors(core, entries)

    def with_kept_tensors(self, core: Core, entries: dict[str, Any]) -> dict[str, Any]:
        """Puts the tensors that were handed out before in the place of those made for `entries`."""
        kept: dict[Accumulator, Tensor] = {}
        for powers in self._powers:
            kept.update(zip(powers.accumulators, powers.tensors))
        for unused in _unused_buffers(core):
            made = entries.get(key_of(core, unused))
            if made is not None:
                kept[unused] = self._unused.setdefault(unused, made)
        for accumulator, tensor in kept.items():
            key = key_of(core, accumulator)
            if key in entries:
                entries[key], tensor.name = tensor, key
        return entries

    # Steps.

    def before_step(self, core: Core) -> None:
        self.take_fills(core)
        self.start(core)
        self._powers = [powers for powers in self._powers if powers.is_kept()]

    def start(self, core: Core) -> None:
        """Takes up a loaded checkpoint. A dict that has shown it meanwhile stays as it is."""
        if self._has_shown_loaded:
            self.take_fills(core)
            store = core.inventory.store
            for slot in core.inventory.registry.all_slots:
                if slot.state:
                    store.set(slot, _with_copied_buffers(store.get(slot)))
            self._powers.clear()
            self._unused.clear()
        self.is_only_loaded = self._has_shown_loaded = False

    def after_step(self, core: Core) -> None:
        """Counts along on the host. Only the device knows whether a GradScaler's step was taken."""
        if not self._powers:
            return
        if self._counted_at != core.inventory.revision or core.attributes.found_inf is not None:
            self.read_counts(core)
            return
        stepped = set().union(*(report.slots for report in core.engine.reports))
        for powers in self._powers:
            powers.counts += list(map(stepped.__contains__, powers.slots))
            powers.write()

    # Loads.

    def take_fills(self, core: Core) -> None:
        """Sets the step counts from powers that a program has filled, or raises if none fits."""
        counts = {}
        for powers in self._powers:
            for slot in powers.filled_slots():
                rows = powers.rows[slot]
                filled = [Power(slot.name, powers.values[at], powers.betas[at]) for at in rows]
                counts[slot] = count_from(filled)
                for power in filled:
                    power.check_is_after(counts[slot])
        for slot, count in counts.items():
            step = slot.state["step"]
            compat.overwrite(step, compat.full([1], count, "int64", step.place))
        if counts:
            core.inventory.is_fresh = False
            self.read_counts(core)

    def after_load(self, core: Core, before: Mapping[Slot, Mapping[str, Tensor]]) -> None:
        """Moves what was loaded into the tensors that were there `before`, as stock loads."""
        if self.is_only_loaded or not before:
            self.is_only_loaded, self._has_shown_loaded = True, False
            self._powers.clear()
            self._unused.clear()
            return
        store = core.inventory.store
        for slot, old in before.items():
            state = store.get(slot)
            for role in state.keys() & set(old):
                if (old[role].dtype, old[role].shape) == (state[role].dtype, state[role].shape):
                    compat.overwrite(dist_tensors.local(old[role]), dist_tensors.local(state[role]))
                    state[role] = old[role]
            store.set(slot, state)
        self.read_counts(core)

    # The powers.

    def read_counts(self, core: Core) -> None:
        """Sets all powers from the step counts, which waits for the device."""
        inventory = core.inventory
        for powers in self._powers:
            slots = [slot for slot in powers.rows if slot.state]
            counts = dict(zip(slots, save.read_counts([slot.state["step"] for slot in slots])))
            powers.counts[:] = [counts.get(slot, 0) for slot in powers.slots]
            all_settings = inventory.settings_of(powers.slots, core.groups.resolve())
            betas = [
                settings.constants[rule_numbered(settings.rule).powers[each.role]]
                for each, settings in zip(powers.accumulators, all_settings)
            ]
            powers.betas[:] = np.array(betas, powers.values.dtype)
            powers.write()
        is_settled = not inventory.is_fresh and not core.is_in_backward
        self._counted_at = inventory.revision if is_settled else None

    def _add_powers(self, core: Core, slots: list[Slot]) -> None:
        known = {slot for powers in self._powers if powers.tensors for slot in powers.slots}
        slots = [slot for slot in slots if slot not in known]
        by_dtype = defaultdict(list)
        for slot, settings in zip(slots, core.inventory.settings_of(slots, core.groups.resolve())):
            for role in rule_numbered(settings.rule).powers:
                by_dtype[settings.real].append(Accumulator(slot, role))
        self._powers += [_Powers(each, dtype) for dtype, each in by_dtype.items()]


def tensors_before_load(core: Core) -> dict[Slot, Mapping[str, Tensor]]:
    """Returns the state. A load frees one that is still zeros first, unless a program holds it."""
    inventory = core.inventory
    holder: Any = weakref.WeakValueDictionary if inventory.is_fresh else dict
    slots = [slot for slot in inventory.registry.all_slots if slot.state]
    return {slot: holder(inventory.store.get(slot)) for slot in slots}


def start_afresh(core: Core) -> None:
    """Drops an earlier checkpoint for an empty one. Once it has stepped, stock raises instead."""
    slots = [slot for slot in core.inventory.registry.all_slots if slot.state]
    if not core.inventory.algorithm.declared:
        return
    if slots and (core.engine.steps or core.inventory.adapter.released()):
        raise Unsupported("the checkpoint is empty: to start afresh, build a new optimizer")
    core.loads.forget()
    for slot in slots:
        core.inventory.store.drop(slot)


def check_all_was_taken(core: Core, numbers: KeyNumbers, state: Mapping[str, Any]) -> None:
    """Raises after the load of a checkpoint of stock's, unless we hold all that it has."""
    if core.inventory.algorithm.powers and core.loads.pending is None:
        started = save.started_parameters(core.loads.view(), create=False)
        for slot, (_, settings, steps) in started.items():
            for name, beta in betas_of(settings).items():
                key = numbers.key(key_of(core, Accumulator(slot, f"{name}_pow_acc")))
                if key in state:
                    Entry(key, state[key]).as_power_of(beta).check_is_after(steps)
    for unused in _unused_buffers(core):
        key = numbers.key(key_of(core, unused))
        if key in state and Entry(key, state[key]).numpy().any():
            raise Unsupported(f"the checkpoint has a {unused.role}, which no option here uses")


def _unused_buffers(core: Core) -> list[Accumulator]:
    """Returns those that stock keeps although no option needs them, and we do not."""
    inventory = core.inventory
    return [
        Accumulator(slot, role)
        for role in inventory.algorithm.saved_when_unused
        for slot in inventory.registry.all_slots
        if slot.state and role not in inventory.store.get(slot)
    ]


def key_of(core: Core, accumulator: Accumulator) -> str:
    return f"{accumulator.slot.owner}_{core.inventory.store.prefix}{accumulator.role}_0"


def _with_copied_buffers(state: State) -> State:
    copies = dict(state)
    for role, tensor in state.items():
        if role != "master":  # stock goes on with the very master that it was given
            copies[role] = (
                tensor.clone() if tensor.is_dist() else compat.copied(tensor, tensor.place)
            )
    return copies
