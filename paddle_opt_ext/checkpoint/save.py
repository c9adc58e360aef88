"""Writing the state out, in our format or in stock Paddle's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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
from ..state.inventory import Inventory
from ..state.parameters import Slot
from ..state.settings import lines_of
from ..state.store import decoded_parts
from . import muon_version, powers, record


class Run(NamedTuple):
    """The training run that a checkpoint is of: this rank's part of an optimizer, as it is now."""

    inventory: Inventory
    slots: list[Slot]  # whose state belongs on this rank
    groups: list[Group]
    rate: float | LRScheduler
    given_rate: float | None = None  # to the constructor, if that was a constant

    @property
    def trained(self) -> list[Slot]:
        return [s for s in self.slots if s.dtype in FLOAT_DTYPES and not s.param.stop_gradient]

    @property
    def rate_facts(self) -> dict[str, str | None]:
        """What a record says of a constant rate."""
        rates = {"rate": self.rate, "given_rate": self.given_rate}
        return {name: record.rate_as_text(rate) for name, rate in rates.items()}

    def settings(self, slot: Slot) -> Settings:
        return self.inventory.settings(slot, self.groups)


def state_dict(run: Run, peak_rate: Any) -> dict[str, Any]:
    """Returns the checkpoint in our format. The state's tensors are not copied."""
    inventory, rates, host = run.inventory, run.rate_facts, compat.host_place()
    entries: dict[str, Any] = {}
    masters: State = {}
    small = SmallEntries()
    version = muon_version.facts(inventory, run.groups)
    for slot, state, settings, steps in each_parameter(run):
        facts: dict[str, Any] = {
            "rule": inventory.algorithm.name,  # the optimizer's, so "muon" for its AdamW part too
            "name": slot.structured_name,
            "position": slot.position,
            "shape": slot.piece.state_shape,
            **({"location": slot.piece.location} if slot.piece.location else {}),
            **rates,
            **version,
        }
        if settings is not None:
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
            if has_unused and formats.moment_format(settings.moments).is_plain:
                entries |= _named(_unused_buffers(slot, settings, state, host), prefix)
        small.add(slot.alias + record.SUFFIX, record.as_bytes(facts), "uint8")

    small.add("format_version", np.int64(record.VERSION).tobytes(), "int64")
    if rates["rate"] and any(group.get("corrected_weight_decay") for group in run.groups):
        small.add(record.PEAK_RATE, np.float64(peak_rate).tobytes(), "float64")
    return with_extras(entries | small.tensors(), masters, run.rate)


def stock_state_dict(
    run: Run, copy: bool, create: bool = True, keep_blocks: bool = False
) -> dict[str, Any]:
    """Returns the checkpoint as stock Paddle would have saved it.

    Without `copy`, plain tensors are the state's own, and what must be converted goes to the host,
    since a device may be full. Without `create`, a parameter that has no state yet is left out.
    With `keep_blocks`, Adam-mini has a number for each block, as PaddleFormers' class has.
    """
    entries: dict[str, Any] = {}
    masters: State = {}
    small = SmallEntries()
    host = compat.host_place()
    for slot, state, settings, steps in each_parameter(run, create):
        if settings is None:
            continue
        place = compat.place_of(slot.weight) if copy else host
        plain = as_stock(slot, settings, state, place, keep_blocks)
        if copy:
            plain = _detached_from(state, plain, slot, settings, place)
        owner = slot.alias
        if "master" in plain:
            masters[slot.alias] = master = plain.pop("master")
            owner = master.name = f"{slot.alias}_fp32_master_0"
        prefix = f"{owner}_{run.inventory.store.prefix}"
        entries |= _named(plain, prefix)
        small.add_powers(settings, steps, prefix)
    if copy:  # the Trainers, which take none, would stumble over another key
        for key, value in muon_version.facts(run.inventory, run.groups).items():
            small.add(key, np.int64(value).tobytes(), "int64")
    return with_extras(entries | small.tensors(), masters, run.rate)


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
        facts["kept"] = inventory.router.kept_fact()
    return facts


def as_stock(
    slot: Slot, settings: Settings, state: State, place: compat.Place, keep_blocks: bool = False
) -> State:
    """Returns the master and the buffers as plain numbers, one for each element.

    Those that are stored so already are not copied. The others are made on `place`.
    """
    plain = {}
    master = state.get("master")
    if formats.is_plain_master(master):
        plain["master"] = master
    elif master is not None or formats.weight_format(settings.weights).adds_precision:
        plain["master"] = _float32_master(slot, master, place)

    for buffer in settings.buffers:
        stored = state.get(buffer.name)
        if stored is None:
            continue
        if buffer.for_blocks and not keep_blocks:
            plain[buffer.name] = _for_each_element(stored, slot, settings, place)
        elif formats.moment_format_storing(compat.dtype_name(stored)).is_plain:
            plain[buffer.name] = stored
        else:
            parts = decoded_parts(state, buffer.name, compat.place_of(slot.weight))
            plain[buffer.name], _ = convert.encoded(parts, slot.piece.state_shape, "float32", place)
    return plain | _unused_buffers(slot, settings, state, place)


def each_parameter(
    run: Run, create: bool = True
) -> Iterator[tuple[Slot, State, Settings | None, int]]:
    """Yields each local parameter with its state, and with its settings and steps if it has any.

    State that no step has created yet is created here, since `dist.load_state_dict` fills only
    the entries that exist. So only a parameter that was always frozen has none.
    """
    inventory = run.inventory
    if inventory.config.offload:
        compat.synchronize()  # the GPU may still be writing to host memory
    for slot in run.trained if create else ():
        if not slot.state and compat.has_storage(slot.weight):
            inventory.ensure_state(slot, run.groups)
    started = [slot for slot in run.slots if slot.state]
    settings = dict(zip(started, inventory.settings_of(started, run.groups)))
    steps = dict(zip(started, read_counts([slot.state["step"] for slot in started])))
    for slot in run.slots:
        if slot not in settings:
            yield slot, {}, None, 0
            continue
        roles = settings[slot].roles  # without a buffer whose option was turned off during the run
        state = {role: each for role, each in inventory.store.get(slot).items() if role in roles}
        yield slot, state, settings[slot], steps[slot]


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


def _detached_from(
    state: State, plain: State, slot: Slot, settings: Settings, place: compat.Place
) -> State:
    """Returns `plain` with a copy in place of each tensor that is the state's own."""
    follows_weight = formats.weight_format(settings.weights).adds_precision
    copies = dict(plain)
    for role, tensor in plain.items():
        if tensor is not state.get(role):
            continue
        if role == "master" and follows_weight and compat.has_storage(slot.weight):
            copies[role] = _float32_master(slot, tensor, place)  # the weight may have been set
        else:
            copies[role] = compat.copied(dist_tensors.whole(tensor), place)
    return copies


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
