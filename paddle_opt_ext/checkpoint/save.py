"""Writing the state out, in our format or in stock Paddle's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.optimizer.lr import LRScheduler

from ..backends import convert
from ..distributed import dist_tensors
from ..distributed.pieces import Piece
from ..engine.parameters import Slot
from ..engine.settings import lines_of
from ..engine.state import decoded_parts
from ..engine.step import Engine
from ..paddle_api import compat
from ..request import FLOAT_DTYPES, Settings, State, Weights
from ..rules import powers_of
from ..rules.base import Group, Rule
from ..rules.blocks import spread_blocks
from . import record


class Run(NamedTuple):
    """What a checkpoint is of."""

    engine: Engine
    slots: list[Slot]  # whose state belongs on this rank
    groups: list[Group]
    rate: float | LRScheduler

    @property
    def trained(self) -> list[Slot]:
        return [s for s in self.slots if s.dtype in FLOAT_DTYPES and not s.param.stop_gradient]

    @property
    def constant_rate(self) -> str | None:
        """Always of one length, so that a record keeps its shape."""
        return None if isinstance(self.rate, LRScheduler) else f"{self.rate:.17e}"


def current_state(run: Run, create: bool = True) -> Iterator[tuple[Slot, State]]:
    """Each local parameter with its state as it is, which is empty for one that was always frozen.

    State that no step has created yet is created here, since `dist.load_state_dict` fills only
    the entries that exist.
    """
    engine, trained = run.engine, set(run.trained)
    if engine.config.offload:
        compat.synchronize()  # the GPU may still be writing to host memory
    for slot in run.slots:
        is_new = not slot.state and slot in trained and compat.has_storage(slot.weight)
        if is_new and create:
            engine.ensure_state(slot, run.groups)
        yield slot, engine.store.get(slot) if slot.state else {}


def powers(settings: Settings, step: Tensor, prefix: str) -> dict[str, Tensor]:
    """Stock Paddle's stand-in for the step count."""
    steps, entries = step.item(), {}
    for name, constant in powers_of(settings).items():
        key = f"{prefix}{name}_0"
        power = record.power_after(steps, settings.constants[constant], settings.real)
        entries[key] = record.host_tensor([power], settings.real, key)
    return entries


def carried_facts(rule: Rule, slot: Slot, settings: Settings) -> dict[str, Any]:
    """Those that format 1 lacks are left out where they can be, so that a record keeps its size."""
    at = powers_of(settings).get("beta2_pow_acc")
    return {
        "beta2": None if at is None else settings.constants[at],
        "noise_key": settings.noise_key,
        **({"kept": True} if slot.name in rule.kept else {}),
    }


def state_dict(run: Run, peak_rate: Any) -> dict[str, Any]:
    store, rule, entries, masters = run.engine.store, run.engine.config.rule, {}, {}
    for slot, state in current_state(run):
        keys = {role: store.key(slot, role, tensor) for role, tensor in state.items()}
        for role, tensor in state.items():
            if keys[role] == slot.owner:
                masters[slot.alias], keys[role] = tensor, "master_weights"
            else:
                entries[keys[role]] = tensor
        facts: dict[str, Any] = {
            "rule": rule.name,
            "name": slot.structured_name,
            "position": slot.position,
            "shape": slot.piece.state_shape,
            **({"location": slot.piece.location} if slot.piece.location else {}),
            "rate": run.constant_rate,
        }
        if state:
            settings = run.engine.settings(slot, run.groups)
            entries |= powers(settings, state["step"], f"{slot.owner}_{store.prefix}")
            facts |= {
                "blocks": record.listed(settings.blocks),
                **carried_facts(rule, slot, settings),
            }
            facts["entries"] = dict(sorted(keys.items()))
        key = slot.alias + record.SUFFIX
        entries[key] = record.encode(facts, key)
    entries["format_version"] = record.host_tensor([record.VERSION], "int64", "format_version")
    if run.constant_rate and any(group.get("corrected_weight_decay") for group in run.groups):
        entries[record.PEAK_RATE] = record.host_tensor([peak_rate], "float64", record.PEAK_RATE)
    return with_extras(entries, masters, run.rate)


def as_stock(slot: Slot, settings: Settings, state: State, place: compat.Place) -> State:
    """The master and the buffers as plain numbers, one for each element.

    Those that are stored so already are not copied. The others are made on `place`.
    """
    shape, master, plain = slot.piece.state_shape, state.get("master"), {}
    if master is not None and compat.dtype_name(master) == "float32":
        plain["master"] = master
    elif master is not None or settings.weights >= Weights.FLOAT16_MASTER:
        plain["master"] = _float32_master(slot, master, place)
    for name, _, for_blocks, _ in (buffer for buffer in settings.buffers if buffer.name in state):
        plain[name] = state[name]
        if for_blocks and (blocks := settings.blocks):
            piece = Piece.whole(shape) if slot.piece.mesh else slot.piece
            own = [shape[0] - settings.padding] if settings.padding else shape
            values = compat.moved(dist_tensors.whole(state[name]), place)
            plain[name] = spread_blocks(values, blocks, lines_of(blocks, piece), own)
            if settings.padding:
                padding = compat.zeros([settings.padding], compat.dtype_name(values), place)
                plain[name] = paddle.concat([plain[name], padding])
        elif compat.dtype_name(state[name]) not in ("float32", "float64"):
            parts = decoded_parts(state, name, compat.place_of(slot.weight))
            plain[name] = convert.encoded(parts, shape, "float32", place)[0]
    return plain


def _float32_master(slot: Slot, master: Tensor | None, place: compat.Place) -> Tensor:
    weight = dist_tensors.whole(slot.weight.detach())
    if master is not None and compat.dtype_name(master) != "float32":
        weight = compat.cast(weight, "bfloat16")  # the model may be float32 for a moment
    master = None if master is None else dist_tensors.whole(master)
    return convert.master(weight, master, "float32", place)


def stock_state_dict(run: Run, copy: bool, create: bool = True) -> dict[str, Any]:
    """Without `copy`, what must be converted goes to the host, since a device may be full."""
    engine, entries, masters = run.engine, {}, {}
    for slot, state in current_state(run, create):
        if not state:
            continue
        settings = engine.settings(slot, run.groups)
        place = compat.place_of(slot.weight) if copy else compat.host_place()
        plain = as_stock(slot, settings, state, place)
        owner = f"{slot.alias}_fp32_master_0" if "master" in plain else slot.alias
        prefix = f"{owner}_{engine.store.prefix}"
        for role, tensor in plain.items():
            if copy and tensor is state.get(role):
                is_half = settings.weights >= Weights.FLOAT16_MASTER
                if role == "master" and is_half and compat.has_storage(slot.weight):
                    tensor = _float32_master(slot, tensor, place)  # the weight may have been set
                else:
                    tensor = compat.copied(dist_tensors.whole(tensor), place)
            if role == "master":
                tensor.name, masters[slot.alias] = owner, tensor
            else:
                tensor.name = key = f"{prefix}{role}_0"
                entries[key] = tensor
        entries |= powers(settings, state["step"], prefix)
    return with_extras(entries, masters, run.rate)


def with_extras(entries: dict[str, Any], masters: State, rate: object) -> dict[str, Any]:
    """Adds Paddle's two entries that are not tensors."""
    if masters:
        entries["master_weights"] = masters
    if isinstance(rate, LRScheduler):
        entries["LR_Scheduler"] = rate.state_dict()
    return entries
