"""Writing the state out, in our format or in stock Paddle's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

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
    def constant_rate(self) -> str | None:
        """Always of one length, so that a record keeps its shape."""
        return None if isinstance(self.rate, LRScheduler) else f"{self.rate:.17e}"


def current_state(run: Run) -> Iterator[tuple[Slot, State]]:
    """Each local parameter with its state, which is empty for one that was always frozen.

    State that no step has created yet is created here, since `dist.load_state_dict` fills only
    the entries that exist.
    """
    engine = run.engine
    if engine.config.offload:
        compat.synchronize()  # the GPU may still be writing to host memory
    for slot in run.slots:
        if not compat.has_storage(slot.param):  # lazy, or released for now
            yield slot, engine.store.get(slot)
            continue
        can_train = (
            compat.dtype_name(slot.param) in FLOAT_DTYPES or slot.name in engine.config.quantized
        )
        wanted = slot.state or (can_train and not slot.param.stop_gradient)
        yield slot, engine.ensure_state(slot, run.groups) if wanted else {}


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
                masters[slot.name], keys[role] = tensor, "master_weights"
            else:
                entries[keys[role]] = tensor
        facts: dict[str, Any] = {
            "rule": rule.name,
            "name": slot.structured_name,
            "position": slot.position,
            "shape": list(slot.param.shape),
            "rate": run.constant_rate,
        }
        if state:
            settings = run.engine.settings(slot, run.groups)
            entries |= powers(rule, settings, state["step"], f"{slot.owner}_{store.prefix}")
            facts |= {"blocks": settings.blocks, **carried_facts(rule, settings)}
            facts["entries"] = dict(sorted(keys.items()))
        key = slot.name + record.SUFFIX
        entries[key] = record.encode(facts, key)
    entries["format_version"] = record.host_tensor([record.VERSION], "int64", "format_version")
    return _with_paddles_extras(run, entries, masters)


def stock_state_dict(run: Run) -> dict[str, Any]:
    engine, entries, masters = run.engine, {}, {}
    for slot, state in current_state(run):
        if not state or not (settings := slot.settings):
            continue
        place, owner, shape = compat.place_of(slot.param), slot.name, list(slot.param.shape)
        if settings.weights >= Weights.FLOAT16_MASTER or "master" in state:
            owner, master = f"{slot.name}_fp32_master_0", state.get("master")
            master = None if master is None else compat.moved(dist_tensors.whole(master), place)
            if slot.name not in engine.config.quantized and 0 not in shape:
                weight = dist_tensors.whole(slot.param.detach())
                master = formats.convert_master(weight, master, "float32")
            master = compat.zeros(shape, "float32", place) if 0 in shape else master
            masters[slot.name] = _named_copy(master, owner)
        prefix = f"{owner}_{engine.store.prefix}"
        for buffer in settings.buffers:
            values, key = decoded(state, buffer.name, place), f"{prefix}{buffer.name}_0"
            if buffer.for_blocks and (blocks := settings.blocks):
                # A DistTensor shows its whole shape.
                lines = Lines(0, blocks.lines) if slot.param.is_dist() else settings.lines
                values = spread_blocks(values, blocks, lines, shape)
            entries[key] = _named_copy(values, key)
        entries |= powers(engine.config.rule, settings, state["step"], prefix)
    return _with_paddles_extras(run, entries, masters)


def _named_copy(tensor: Tensor, name: str) -> Tensor:
    tensor = compat.copied(tensor, compat.place_of(tensor))
    tensor.name = name
    return tensor


def _with_paddles_extras(run: Run, entries: dict[str, Any], masters: State) -> dict[str, Any]:
    if masters:
        entries["master_weights"] = masters
    if isinstance(run.rate, LRScheduler):
        entries["LR_Scheduler"] = run.rate.state_dict()
    return entries
