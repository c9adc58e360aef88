"""Writing the state out, in our format or in stock Paddle's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.optimizer.lr import LRScheduler

from ..backends import formats
from ..distributed import dist_tensors
from ..engine.parameters import Slot
from ..engine.state import decoded
from ..engine.step import Engine
from ..paddle_api import compat
from ..request import FLOAT_DTYPES, Lines, Settings, State, Weights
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


def current_state(run: Run) -> Iterator[tuple[Slot, State]]:
    """Each local parameter with its state, which is empty for one that was always frozen.

    State that no step has created yet is created here, since `dist.load_state_dict` fills only
    the entries that exist.
    """
    engine, trained = run.engine, set(run.trained)
    if engine.config.offload:
        compat.synchronize()  # the GPU may still be writing to host memory
    for slot in run.slots:
        if not compat.has_storage(slot.weight):  # lazy, or released for now
            yield slot, engine.store.get(slot)
            continue
        yield slot, engine.ensure_state(slot, run.groups) if slot.state or slot in trained else {}


def powers(rule: Rule, settings: Settings, step: Tensor, prefix: str) -> dict[str, Tensor]:
    """Stock Paddle's stand-in for the step count."""
    steps, entries = step.item(), {}
    for name, constant in rule.powers.items():
        key = f"{prefix}{name}_0"
        power = record.power_after(steps, settings.constants[constant], settings.real)
        entries[key] = record.host_tensor([power], settings.real, key)
    return entries


def carried_facts(rule: Rule, settings: Settings) -> dict[str, Any]:
    at = rule.powers.get("beta2_pow_acc")
    return {
        "beta2": None if at is None else settings.constants[at],
        "noise_key": settings.noise_key,
    }


def state_dict(run: Run) -> dict[str, Any]:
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
            "location": slot.piece.location,
            "rate": run.constant_rate,
        }
        if state:
            settings = run.engine.settings(slot, run.groups)
            entries |= powers(rule, settings, state["step"], f"{slot.owner}_{store.prefix}")
            facts |= {"blocks": record.listed(settings.blocks), **carried_facts(rule, settings)}
            facts["entries"] = dict(sorted(keys.items()))
        key = slot.alias + record.SUFFIX
        entries[key] = record.encode(facts, key)
    entries["format_version"] = record.host_tensor([record.VERSION], "int64", "format_version")
    return _with_paddles_extras(run, entries, masters)


def as_stock(slot: Slot, settings: Settings, state: State) -> State:
    """The master and the buffers as plain numbers, one for each element.

    Those that are stored so already are not copied.
    """
    place, shape, plain = compat.place_of(slot.weight), slot.piece.state_shape, {}
    master = state.get("master")
    if master is not None and compat.dtype_name(master) == "float32":
        plain["master"] = master
    elif settings.weights >= Weights.FLOAT16_MASTER:
        plain["master"] = _float32_master(slot, master)
    for name, _, for_blocks, _ in settings.buffers:
        plain[name] = state[name]
        if for_blocks and (blocks := settings.blocks):
            lines = Lines(0, blocks.lines) if slot.piece.mesh else settings.lines
            padding = compat.zeros([settings.padding], settings.real, place)
            own = [shape[0] - settings.padding] if settings.padding else shape
            values = spread_blocks(decoded(state, name, place), blocks, lines, own)
            plain[name] = paddle.concat([values, padding]) if settings.padding else values
        elif compat.dtype_name(state[name]) != settings.real:
            plain[name] = decoded(state, name, place)
    return plain


def _float32_master(slot: Slot, master: Tensor | None) -> Tensor:
    weight = dist_tensors.whole(slot.weight.detach())
    if 0 in weight.shape:
        return compat.zeros(list(weight.shape), "float32", compat.place_of(weight))
    master = None if master is None else compat.moved(dist_tensors.whole(master), weight.place)
    return formats.convert_master(weight, master, "float32")


def stock_state_dict(run: Run, copy: bool) -> dict[str, Any]:
    engine, entries, masters = run.engine, {}, {}
    for slot, state in current_state(run):
        if not state:
            continue
        settings = engine.settings(slot, run.groups)
        plain = as_stock(slot, settings, state)
        owner = f"{slot.alias}_fp32_master_0" if "master" in plain else slot.alias
        prefix = f"{owner}_{engine.store.prefix}"
        for role, tensor in plain.items():
            if copy and tensor is state.get(role):
                tensor = compat.copied(dist_tensors.whole(tensor), compat.place_of(slot.weight))
                if role == "master" and settings.weights >= Weights.FLOAT16_MASTER:
                    tensor = (
                        _float32_master(slot, tensor) if compat.has_storage(slot.weight) else tensor
                    )
            if role == "master":
                tensor.name, masters[slot.alias] = owner, tensor
            else:
                tensor.name = key = f"{prefix}{role}_0"
                entries[key] = tensor
        entries |= powers(engine.config.rule, settings, state["step"], prefix)
    return _with_paddles_extras(run, entries, masters)


def _with_paddles_extras(run: Run, entries: dict[str, Any], masters: State) -> dict[str, Any]:
    if masters:
        entries["master_weights"] = masters
    if isinstance(run.rate, LRScheduler):
        entries["LR_Scheduler"] = run.rate.state_dict()
    return entries
