"""State by structured name and global offset, which `dist.load_state_dict` can reshard."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import paddle.distributed as dist
from paddle import Tensor

from ..distributed import dist_tensors
from ..engine.parameters import Slot
from ..engine.state import entry_name
from ..engine.step import Engine
from ..paddle_api import compat
from ..request import State, Weights
from . import record, save


class PendingLoad(NamedTuple):
    """Tensors that were handed out, and that a load may since have filled.

    Paddle loads in place and tells nobody, so they are looked at before the next step.
    """

    slot: Slot
    facts: dict[str, Any]
    record: Tensor
    power: Tensor | None  # if it is to give the step count
    power_then: float | None
    rate_then: str | None


def sharded_state_dict(
    run: save.Run, model: Mapping[str, Any], stock_keys: bool
) -> tuple[dict[str, Any], list[PendingLoad]]:
    # Of a tied weight's names, Paddle uses the first in the alphabet.
    keys = {model[key].local_tensor.name: key for key in sorted(model, reverse=True)}
    rule, result, pending = run.engine.config.rule, {}, []
    for slot, state in save.current_state(run):
        if not state or not (settings := slot.settings):
            continue
        key = keys.get(slot.name) or slot.structured_name or ""
        _check_supported(slot, state, key in model)
        entries = {entry_name(role, tensor): tensor for role, tensor in state.items()}
        facts = {
            "rule": rule.name,
            "blocks": [*(settings.blocks or ())],
            "entries": sorted(entries),
        }
        entries |= save.powers(rule, settings, state["step"], "")
        carried = {**save.carried_facts(rule, settings), "rate": run.constant_rate}
        entries["record_0"] = record.encode(facts | carried, slot.name + record.SUFFIX)
        power = entries.get("beta2_pow_acc_0") if stock_keys else None
        then = None if power is None else power.item(), run.constant_rate
        pending.append(PendingLoad(slot, facts, entries["record_0"], power, *then))
        if stock_keys:
            if settings.blocks or settings.moments or settings.weights > Weights.BFLOAT16_MASTER:
                raise ValueError(
                    "stock Paddle's sharded checkpoints fit neither Adam-mini nor compact formats: "
                    "load into a plain optimizer of the same rule, and convert through state_dict()"
                )
            del entries["record_0"], entries["step_0"]

        whole, offsets = slot.piece.shape, slot.piece.offsets
        if not slot.param.is_dist():
            whole, offsets = model[key].global_shape, model[key].global_offset
        sharded = {entry_name(r, t) for r, t in state.items() if settings.is_elementwise(r)}
        for name, tensor in entries.items():
            part = dist_tensors.local(tensor)
            layout = (whole, offsets) if name in sharded else (part.shape, [0] * part.ndim)
            shapes = map(tuple, (part.shape, *layout))
            result[f"{key}.{name}"] = dist.ShardedWeight(f"{key}.{name}", part, *shapes)
    return result, pending


def _check_supported(slot: Slot, state: State, in_model: bool) -> None:
    if slot.flat:
        raise ValueError(f"{slot.label} is a flat slice, whose layout is lost: use state_dict()")
    if not in_model:
        raise ValueError(f"parameter {slot.label} is not in the model's sharded state dict")
    if any(role.endswith("_scale") for role in state) and slot.piece.split:
        raise ValueError(
            f"moment_format='int8' cannot be resharded, and {slot.label} is split: use state_dict()"
        )


def finish_loads(engine: Engine, pending: list[PendingLoad]) -> float | None:
    """Refuses state that was loaded from the wrong checkpoint, and completes a stock one.

    Returns the loaded constant rate, if there is a new one.
    """
    rate = None
    for slot, facts, saved_record, power, power_then, rate_then in pending:
        found = record.decode(saved_record.name, saved_record.numpy(), facts)
        for name, expected in facts.items():
            if found.get(name) != expected:
                raise ValueError(
                    f"the state loaded for {slot.label} does not fit: expected {name} {expected}, "
                    f"found {found.get(name)}. Resume with the optimizer and formats that saved it."
                )
        slot.noise_key = found["noise_key"]
        if found["rate"] and found["rate"] != rate_then:
            rate = float(found["rate"])
        # A stock checkpoint has only the powers.
        if power is not None and power.item() != power_then and found["beta2"]:
            step, steps = slot.state["step"], record.steps_from_power(power.numpy(), found["beta2"])
            steps = record.LONG_AGO if steps is None else steps
            compat.overwrite(step, compat.from_numpy([steps], "int64", step.place))
    engine.validate = True
    return rate
