"""Putting a load in place, now or later, and what it leaves to do before the next step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import paddle
from paddle import Tensor
from paddle.optimizer.lr import LRScheduler

from .. import formats
from ..common.errors import Unsupported
from ..common.interrupts import holding_back_interrupts
from ..common.request import State
from ..distributed import dist_tensors
from ..paddle_api import compat
from ..state.groups import ParameterGroups
from ..state.parameters import Slot
from ..step.run import Engine
from . import conversion, load, record, save
from .powers import Betas


class PendingLoad(Protocol):
    """A load that is finished later than it is made, before the state is next used.

    A save can leave one too: `dist.load_state_dict` loads by filling the entries of a save, and
    does not tell the optimizer.
    """

    def has_arrived(self) -> bool:
        """Returns whether anything shows that it was made. If not, it may be still to come."""

    def prepare(self, loads: Loads) -> load.Loaded | None:
        """Returns what has been loaded, checked and converted, or None if nothing was."""


class EarlyLoad(NamedTuple):
    """A checkpoint that was given before the wrapper had dealt out the pieces."""

    state: dict[str, Any]
    strict: bool

    def has_arrived(self) -> bool:
        return True

    def prepare(self, loads: Loads) -> load.Loaded:
        return load.prepare(loads.view(), self.state, self.strict)


class _InitialEntries(NamedTuple):
    """A `state_dict()` from before the first step, which `dist.load_state_dict` may have filled."""

    entries: dict[str, Any]
    made_from: object  # while that stays the same, they can be handed out again

    def has_arrived(self) -> bool:
        """Tells of a stock or an older file. Today's format fills the state itself."""
        return compat.item(self.entries["format_version"]) != record.VERSION

    def prepare(self, loads: Loads) -> load.Loaded | None:
        if not self.has_arrived():
            return None
        view = loads.view()
        return load.prepare(view, save.with_extras(dict(self.entries), {}, view.rate), strict=True)


class Loads:
    """What an optimizer remembers of its loads. Whatever reads the state asks here first."""

    def __init__(self, engine: Engine, groups: ParameterGroups) -> None:
        self.inventory = engine.inventory
        self.groups = groups
        self.lock = engine.lock
        self.pending: PendingLoad | None = None
        rate = groups.attributes.rate
        self.given_rate = None if isinstance(rate, LRScheduler) else rate  # to the constructor
        self.may_drop_frozen_state = False  # of a sharded checkpoint, as stock Paddle does
        # These two last from a load to the step after it.
        self._saved_betas: dict[Slot, Betas] = {}
        self._gaps: set[Slot] = set()

    def view(self) -> save.RankView:
        """Returns what a checkpoint would be of now, without finishing a pending load."""
        attributes = self.groups.attributes
        slots = self.inventory.local_slots(attributes.parameters)
        groups = self.groups.resolve()
        return save.RankView(self.inventory, slots, groups, attributes.rate, self.given_rate)

    # Saves.

    @contextlib.contextmanager
    def settled(self) -> Iterator[save.RankView]:
        """Yields this rank's part once any load is finished, and keeps threads from stepping it."""
        if not paddle.in_dynamic_mode():
            raise Unsupported(
                "in a static graph the state is in the program: use paddle.static.save"
            )
        with paddle.no_grad(), self.lock:
            compat.wait_for_gpu(compat.default_place())  # Paddle's reads ignore stream_guard
            self.finish_so_far()
            yield self.view()
            compat.wait_for_gpu(compat.default_place())

    def initial_state_dict(self) -> dict[str, Any]:
        """Returns the entries and remembers them, since `dist.load_state_dict` may fill them.

        They are built only once, for PaddleDetection's resume asks once for each of them.
        """
        pending = self.pending
        if not (isinstance(pending, _InitialEntries) and pending.made_from == self._sources()):
            with self.settled() as view:
                entries = save.state_dict(view, self.groups.first_rate)
                self.pending = pending = _InitialEntries(entries, self._sources())
        masters = dict(pending.entries.get("master_weights", {}))
        return save.with_extras(dict(pending.entries), masters, self.groups.attributes.rate)

    def _sources(self) -> object:
        """Returns all that the entries of an optimizer that has taken no step depend on."""
        inventory, attributes = self.inventory, self.groups.attributes
        params = [(id(p), p.stop_gradient, p._is_initialized()) for p in attributes.parameters]
        groups = self.groups.resolve()
        return inventory.store.revision, inventory.adapter, attributes.rate, groups, params

    # Loads.

    def without_initial_entries(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the checkpoint without entries that were appended from a fresh `state_dict()`.

        Before it loads a file, PaddleDetection appends whatever else that has.
        """
        if not isinstance(self.pending, _InitialEntries):
            return state
        own = self.pending.entries
        if not self.pending.has_arrived():
            self.pending = None  # so that their memory can go before the new state is made

        def is_own(key: str) -> bool:
            if key == "master_weights" and key in own and isinstance(state[key], Mapping):
                return any(own[key].get(name) is value for name, value in state[key].items())
            return state[key] is own.get(key)

        flags = [is_own(key) for key in state if key != "LR_Scheduler"]
        own_come_last = flags == sorted(flags) and not all(flags)
        if own_come_last and list(state) != list(own):
            return {key: state[key] for key in state if not is_own(key)}
        return state

    def commit(self, loaded: load.Loaded, keep_gaps: bool = False) -> None:
        """Puts the state in place. That allocates nothing, so it cannot fail half way."""
        inventory, attributes = self.inventory, self.groups.attributes
        with holding_back_interrupts():
            inventory.is_validated = inventory.is_fresh = False
            for slot, state in loaded.states.items():
                inventory.store.replace(slot, self._in_lasting_storage(slot, state))
                self._saved_betas.pop(slot, None)
            noise_keys = {}
            for slot, each in loaded.checked.items():
                self._saved_betas[slot] = each.betas
                if each.saved.record:
                    noise_keys[slot] = each.saved.record["noise_key"]
            inventory.set_noise_keys(noise_keys)
            if loaded.checked:
                inventory.is_half_stepped = False
            earlier_gaps = self._gaps - loaded.states.keys() if keep_gaps else set()
            self._gaps = earlier_gaps | set(loaded.gaps)
            self.pending = None

            if loaded.scheduler_state is not None and isinstance(attributes.rate, LRScheduler):
                attributes.rate.set_state_dict(loaded.scheduler_state)
            if loaded.constant_rate is not None:
                attributes.set_rate(loaded.constant_rate)
            if loaded.peak_rate is not None:
                self.groups.first_rate = max(loaded.peak_rate, attributes.current_rate())
            if loaded.muon_version is not None:
                version = load.DefaultVersion(loaded.muon_version)
                self.groups.set_default(record.MUON_VERSION, version)

    def _in_lasting_storage(self, slot: Slot, new: State) -> State:
        """Returns the state to store, after filling the tensors that a wrapper or graph holds."""
        state = dict(new)
        kept = slot.adapter.kept_master(slot.param)
        if kept is not None and formats.is_plain_master(state.get("master")):
            compat.overwrite(kept, state.pop("master"))
        if not self.inventory.config.capturable:
            return state
        for role, old in self.inventory.store.get(slot).items():
            if role in state and old.dtype == state[role].dtype:
                compat.overwrite(dist_tensors.local(old), dist_tensors.local(state[role]))
                state[role] = old
            elif role not in state and (role == "master" or not new):
                dist_tensors.local(old).zero_()  # a master of zeros leaves it to the parameter
                state[role] = old
        return state

    # Before the state is used.

    def finish(self) -> None:
        """Finishes a pending load, or raises and leaves it, so no step runs on half of it."""
        is_done = self.pending is None and not self._saved_betas
        if is_done or not self.inventory.adapter.is_ready:
            return
        with paddle.no_grad(), self.lock:
            loaded = None if self.pending is None else self.pending.prepare(self)
            if loaded is not None:
                self.commit(loaded, keep_gaps=True)
            self.pending = None
            # Not earlier, since a program may set its betas after the load.
            if self._saved_betas:
                groups = self.groups.resolve()
                states, betas = conversion.rescaled(self.inventory, groups, self._saved_betas)
                if states:
                    self.commit(load.Loaded(states), keep_gaps=True)
                    self._saved_betas |= betas

    def finish_if_arrived(self) -> None:
        if self.pending is not None and self.pending.has_arrived():
            self.finish()

    def finish_so_far(self) -> None:
        """Finishes the load for a reader of the state, and goes on watching if none has shown."""
        pending = self.pending
        may_still_come = pending is not None and not pending.has_arrived()
        self.finish()
        if may_still_come:
            self.pending = pending

    def begin_step(self, gradients: tuple[list[Tensor], list[Tensor | None]] | None) -> None:
        """Finishes a load before a step, or raises if it lacked a parameter that the step has.

        `gradients` has the parameters and their gradients, or is None if they are not known yet.
        """
        if self.pending is None and not self._saved_betas and not self._gaps:
            return
        self.finish()
        lacking = {slot for slot in self._gaps if not slot.param.stop_gradient}
        if lacking and gradients is not None:
            pairs = zip(*self.inventory.adapter.to_update(*gradients))
            lacking &= {self.inventory.find(param) for param, grad in pairs if grad is not None}
        if lacking:
            first = min(lacking, key=lambda slot: slot.position)
            raise Unsupported(
                f"the checkpoint that was loaded has no state for {first.label}, which is being "
                "trained. To start such parameters afresh, load it with strict=False."
            )
        self._gaps.clear()
        self._saved_betas.clear()

    def forget(self) -> None:
        """Drops what is left to do for earlier loads."""
        self.pending = None
        self._saved_betas.clear()
        self._gaps.clear()
