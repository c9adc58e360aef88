"""Writing the state out, in our format or in stock Paddle's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.optimizer.lr import LRScheduler

from .. import formats
from ..common.request import FLOAT_DTYPES, Settings, State
from ..distributed import dist_tensors
from ..distributed.pieces import Piece
from ..formats import convert
from ..paddle_api import compat
from ..rules import rule_numbered
from ..rules.base import Group
from ..rules.blocks import spread_blocks
from ..state.groups import attribute_of
from ..state.inventory import Inventory
from ..state.parameters import Slot
from ..state.settings import lines_of
from ..state.store import decoded_parts
from . import powers, record
from .legacy.routes import kept_fact
from .record import MUON_VERSION


class RankView(NamedTuple):
    """What a checkpoint is of: this rank's part of an optimizer, as it is now."""

    inventory: Inventory
    slots: list[Slot]  # whose state belongs on this rank
    groups: list[Group]
    rate: float | LRScheduler
    given_rate: float | None = None  # to the constructor, if that was a constant

    @property
    def trained(self) -> list[Slot]:
        return [s for s in self.slots if s.dtype in FLOAT_DTYPES and not s.param.stop_gradient]

    @property
    def facts(self) -> dict[str, Any]:
        """What every record says of a constant rate, and of Muon's version."""
        facts: dict[str, Any] = {}
        for name, rate in (("rate", self.rate), ("given_rate", self.given_rate)):
            # As text of a fixed length, so that a record keeps its shape.
            facts[name] = f"{rate:.17e}" if isinstance(rate, (int, float)) else None
        if MUON_VERSION in self.inventory.algorithm.options:
            facts[MUON_VERSION] = int(self.own_muon_version or self.groups[0][MUON_VERSION])
        return facts

    @property
    def own_muon_version(self) -> int | None:
        """The optimizer's attribute, which the launcher does not set."""
        return self.inventory.store.attributes.get(attribute_of(MUON_VERSION))

    def settings(self, slot: Slot) -> Settings:
        return self.inventory.settings(slot, self.groups)


def state_dict(view: RankView, peak_rate: Any) -> dict[str, Any]:
    """Returns the checkpoint in our format. The state's tensors are not copied."""
    inventory, common_facts, host = view.inventory, view.facts, compat.host_place()
    entries: dict[str, Any] = {}
    masters: State = {}
    small = SmallEntries()
    started = started_parameters(view)
    for slot in view.slots:
        facts: dict[str, Any] = {
            "rule": inventory.algorithm.name,  # the optimizer's, so "muon" for its AdamW part too
            "name": slot.structured_name,
            "position": slot.position,
            "shape": slot.piece.state_shape,
            **({"location": slot.piece.location} if slot.piece.location else {}),
            **common_facts,
        }
        if slot in started:
            state, settings, steps = started[slot]
            keys = {}
            for role, tensor in (state | kept_by_wrapper(slot)).items():
                if role == "master" and formats.is_plain_master(tensor):
                    keys[role] = "master_weights"
                    masters[slot.alias] = tensor
                else:
                    keys[role] = inventory.store.key(slot, role, tensor)
                    entries[keys[role]] = tensor
            facts["blocks"] = record.listed(settings.blocks)
            facts |= carried_facts(inventory, settings, state)
            facts["entries"] = dict(sorted(keys.items()))
            # We have no use for these, but stock Paddle needs them to load.
            prefix = f"{slot.owner}_{inventory.store.prefix}"
            small.add_powers(settings, steps, prefix)
            has_unused = inventory.algorithm.saved_when_unused
            if has_unused and formats.moment_format(settings.moments).is_full_precision:
                entries |= _named(_unused_buffers(slot, settings, state, host), prefix)
        small.add(slot.alias + record.SUFFIX, record.as_bytes(facts), "uint8")

    small.add("format_version", np.int64(record.VERSION).tobytes(), "int64")
    if common_facts["rate"] and any(group.get("corrected_weight_decay") for group in view.groups):
        small.add(record.PEAK_RATE, np.float64(peak_rate).tobytes(), "float64")
    return with_extras(entries | small.tensors(), masters, view.rate)


def stock_state_dict(
    view: RankView, copy: bool, create: bool = True, keep_blocks: bool = False
) -> dict[str, Any]:
    """Returns the checkpoint as stock Paddle would have saved it.

    Without `copy`, plain tensors are the state's own, and what must be converted goes to the host,
    since a device may be full. Without `create`, a parameter that has no state yet is left out.
    With `keep_blocks`, Adam-mini has a number for each block, as PaddleFormers' class has.
    """
    entries: dict[str, Any] = {}
    masters: State = {}
    small = SmallEntries()
    for slot, (state, settings, steps) in started_parameters(view, create).items():
        place = compat.place_of(slot.weight) if copy else compat.host_place()
        plain = as_stock(slot, settings, state, place, keep_blocks, copy)
        owner = slot.alias
        if "master" in plain:
            masters[slot.alias] = master = plain.pop("master")
            owner = master.name = f"{slot.alias}_fp32_master_0"
        prefix = f"{owner}_{view.inventory.store.prefix}"
        entries |= _named(plain, prefix)
        small.add_powers(settings, steps, prefix)
    version = view.facts.get(MUON_VERSION)
    if version and copy:  # the Trainers, which take none, would stumble over another key
        small.add(MUON_VERSION, np.int64(version).tobytes(), "int64")
    return with_extras(entries | small.tensors(), masters, view.rate)


def kept_by_wrapper(slot: Slot) -> State:
    """Returns the master that an offloading wrapper keeps, and that no other checkpoint has."""
    master = slot.adapter.kept_master(slot.param)
    return {} if master is None else {"master": master}


def with_extras(entries: dict[str, Any], masters: State, rate: object) -> dict[str, Any]:
    """Adds Paddle's two entries that are not tensors."""
    if masters:
        entries["master_weights"] = masters
    if isinstance(rate, LRScheduler):
        entries["LR_Scheduler"] = rate.state_dict()
    return entries


def carried_facts(inventory: Inventory, settings: Settings, state: State) -> dict[str, Any]:
    """Returns the facts that a record has of a parameter's state, in either kind of checkpoint."""
    facts: dict[str, Any] = {"beta2": None, **powers.betas_of(settings)}
    facts["noise_key"] = settings.noise_key
    if settings.buffers:
        facts["dtype"] = compat.dtype_name(state[settings.buffers[0].name])
    if inventory.router.kept:  # in every record, since a rank has only some of them
        facts["kept"] = kept_fact(inventory.router)
    return facts


def as_stock(
    slot: Slot,
    settings: Settings,
    state: State,
    place: compat.Place,
    keep_blocks: bool = False,
    copy: bool = False,
) -> State:
    """Returns the master and the buffers as plain numbers, one for each element.

    Those that are stored so already are copied only with `copy`. New ones are made on `place`.
    """

    def as_it_is(tensor: Tensor) -> Tensor:
        return compat.copied(dist_tensors.whole(tensor), place) if copy else tensor

    plain = {}
    master = state.get("master")
    adds_precision = formats.weight_format(settings.weights).adds_precision
    # A copy follows a weight that has been set since the last step.
    follows_weight = copy and adds_precision and compat.has_storage(slot.weight)
    if formats.is_plain_master(master) and not follows_weight:
        plain["master"] = as_it_is(master)
    elif master is not None or adds_precision:
        plain["master"] = _float32_master(slot, master, place)

    for buffer in settings.buffers:
        stored = state.get(buffer.name)
        if stored is None:
            continue
        if buffer.for_blocks and not keep_blocks:
            plain[buffer.name] = _for_each_element(stored, slot, settings, place)
        elif formats.moment_format_storing(compat.dtype_name(stored)).is_full_precision:
            plain[buffer.name] = as_it_is(stored)
        else:
            parts = decoded_parts(state, buffer.name, compat.place_of(slot.weight))
            plain[buffer.name], _ = convert.encoded(parts, slot.piece.state_shape, "float32", place)
    return plain | _unused_buffers(slot, settings, state, place)


def started_parameters(
    view: RankView, create: bool = True
) -> dict[Slot, tuple[State, Settings, int]]:
    """Returns the state, the settings and the step count of each local parameter that has state.

    State that no step has created yet is created here, since `dist.load_state_dict` fills only
    the entries that exist. So only a parameter that was always frozen has none.
    """
    inventory = view.inventory
    if inventory.config.offload:
        compat.synchronize()  # the GPU may still be writing to host memory
    for slot in view.trained if create else ():
        if not slot.state and compat.has_storage(slot.weight):
            inventory.ensure_state(slot, view.groups)
    slots = [slot for slot in view.slots if slot.state]
    counts = read_counts([slot.state["step"] for slot in slots])
    started = {}
    for slot, settings, steps in zip(slots, inventory.settings_of(slots, view.groups), counts):
        roles = settings.roles  # without a buffer whose option was turned off during the run
        state = {role: each for role, each in inventory.store.get(slot).items() if role in roles}
        started[slot] = state, settings, steps
    return started


def _unused_buffers(slot: Slot, settings: Settings, state: State, place: compat.Place) -> State:
    """Returns zeros for the buffers that stock Paddle saves although no option needs them."""
    names = [name for name in rule_numbered(settings.rule).saved_when_unused if name not in state]
    return {name: compat.zeros(slot.piece.state_shape, settings.real, place) for name in names}


def _named(buffers: State, prefix: str) -> dict[str, Tensor]:
    """Returns the buffers by their stock keys, which also become their names."""
    entries = {f"{prefix}{role}_0": tensor for role, tensor in buffers.items()}
    for key, tensor in entries.items():
        tensor.name = key
    return entries


def _for_each_element(
    of_blocks: Tensor, slot: Slot, settings: Settings, place: compat.Place
) -> Tensor:
    assert settings.blocks is not None
    shape = slot.piece.state_shape
    piece = Piece.whole(shape) if slot.piece.mesh else slot.piece
    lines = lines_of(settings.blocks, piece)
    values = compat.moved(dist_tensors.whole(of_blocks), place)
    if not settings.padding:
        return spread_blocks(values, settings.blocks, lines, shape)
    own = spread_blocks(values, settings.blocks, lines, [shape[0] - settings.padding])
    return paddle.concat([own, compat.zeros([settings.padding], compat.dtype_name(values), place)])


def _float32_master(slot: Slot, master: Tensor | None, place: compat.Place) -> Tensor:
    weight = dist_tensors.whole(slot.weight.detach())
    if master is None:
        return convert.master(weight, None, "float32", place)
    if not formats.is_plain_master(master):
        weight = compat.cast(weight, "bfloat16")  # the model may be float32 for a moment
    return convert.master(weight, dist_tensors.whole(master), "float32", place)


class SmallEntries:
    """Collects the bytes of small entries, and then makes a host tensor for each.

    Making one tensor from Python costs as much as cutting ten from a larger one.
    """

    def __init__(self) -> None:
        self._alike: dict[tuple[str, int], dict[str, bytes]] = {}

    def add(self, key: str, data: bytes, dtype: str) -> None:
        self._alike.setdefault((dtype, len(data)), {})[key] = data

    def add_powers(self, settings: Settings, steps: int, prefix: str) -> None:
        """Adds the powers of β that stock Paddle keeps in place of the step count."""
        real = settings.real
        for role, at in rule_numbered(settings.rule).powers.items():
            power = powers.power_after(steps, settings.constants[at], real)
            self.add(f"{prefix}{role}_0", power, real)

    def tensors(self) -> dict[str, Tensor]:
        """Returns the tensors by key. Each has its key as its name."""
        tensors = {}
        for (dtype, _), data_of in self._alike.items():
            values = np.frombuffer(bytearray().join(data_of.values()), dtype)
            joined = compat.from_numpy(values, dtype, compat.host_place())
            for key, tensor in zip(data_of, paddle.split(joined, len(data_of))):
                tensor.name = key
                tensors[key] = tensor
        return tensors


def read_counts(counts: Sequence[Tensor]) -> list[int]:
    """Returns the values of step counts, with one wait for the device if all are on one."""
    if not counts:
        return []
    place = counts[0].place
    if not all(count.place._equals(place) for count in counts):
        return [compat.item(count) for count in counts]
    return compat.to_numpy(paddle.concat(list(counts))).tolist()
