"""State by structured name and global offset, which `dist.load_state_dict` can reshard."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import paddle.distributed as dist

from .. import compat
from ..batch import Weights
from ..blocks import Blocks
from ..distributed import shards
from ..parameters import Slot
from ..state import entry_name, is_elementwise
from . import record, save

if TYPE_CHECKING:
    from ..optimizer import FusedOptimizer


class Loan(NamedTuple):
    """Tensors that were handed out, and that a load may since have filled.

    Paddle loads in place and tells nobody, so they are looked at before the next step.
    """

    slot: Slot
    facts: dict[str, Any]
    record: Any
    power: Any
    lent_power: float | None  # its value when lent, if it is to give the step count
    lent_rate: str | None


def sharded_state_dict(
    optimizer: FusedOptimizer, model: Mapping[str, Any], stock_keys: bool
) -> dict[str, Any]:
    # Of a tied weight's names, Paddle uses the first in the alphabet.
    keys = {model[key].local_tensor.name: key for key in sorted(model, reverse=True)}
    result, loans = {}, []
    for slot, state in save.current_state(optimizer):
        if not state or not (settings := slot.settings):
            continue
        key = keys.get(slot.name) or slot.structured_name or ""
        _check_supported(slot, state, key in model)
        entries = {entry_name(role, tensor): tensor for role, tensor in state.items()}
        facts = {
            "rule": record.RULE_NAMES[optimizer._rule],
            "blocks": list(Blocks.of(settings) or []),
            "entries": sorted(entries),
        }
        entries |= save.powers(settings, state["step"], "")
        carried = {"beta2": settings.beta2, "noise_key": settings.noise_key}
        carried_rate = {"rate": save.constant_rate(optimizer)}
        entries["record_0"] = record.encode(
            facts | carried | carried_rate, slot.name + record.SUFFIX
        )
        power = entries["beta2_pow_acc_0"]
        lent_power = power.item() if stock_keys else None
        loans.append(
            Loan(slot, facts, entries["record_0"], power, lent_power, carried_rate["rate"])
        )
        if stock_keys:
            if settings.blocks or settings.moments or settings.weights > Weights.BFLOAT16_MASTER:
                raise ValueError(
                    "stock Paddle's sharded checkpoints fit neither Adam-mini nor compact formats: "
                    "load into plain AdamWCustom or Lamb, and convert through state_dict()"
                )
            del entries["record_0"], entries["step_0"]

        assert slot.shard is not None
        whole, offsets = slot.shard.shape, slot.shard.offsets
        if not slot.param.is_dist():
            whole, offsets = model[key].global_shape, model[key].global_offset
        sharded = {entry_name(r, t) for r, t in state.items() if is_elementwise(r, settings)}
        for name, tensor in entries.items():
            part = shards.local(tensor)
            layout = (whole, offsets) if name in sharded else (part.shape, [0] * part.ndim)
            shapes = map(tuple, (part.shape, *layout))
            result[f"{key}.{name}"] = dist.ShardedWeight(f"{key}.{name}", part, *shapes)
    optimizer._lent = loans
    return result


def _check_supported(slot: Slot, state: dict[str, Any], in_model: bool) -> None:
    if slot.flat:
        raise ValueError(f"{slot.label} is a flat slice, whose layout is lost: use state_dict()")
    if not in_model:
        raise ValueError(f"parameter {slot.label} is not in the model's sharded state dict")
    if "moment1_scale" in state and slot.shard and slot.shard.split:
        raise ValueError(
            f"moment_format='int8' cannot be resharded, and {slot.label} is split: use state_dict()"
        )


def settle(optimizer: FusedOptimizer) -> None:
    """Refuses state that was loaded from the wrong checkpoint, and completes a stock one."""
    for slot, facts, saved_record, power, lent_power, lent_rate in optimizer._lent:
        found = record.decode(saved_record.name, saved_record.numpy(), facts)
        for name, expected in facts.items():
            if found.get(name) != expected:
                raise ValueError(
                    f"the state loaded for {slot.label} does not fit: expected {name} {expected}, "
                    f"found {found.get(name)}. Resume with the optimizer and formats that saved it."
                )
        slot.noise_key, slot.settings_key = found["noise_key"], None
        if found["rate"] and found["rate"] != lent_rate and save.constant_rate(optimizer):
            optimizer._learning_rate = float(found["rate"])
        # A stock checkpoint has only the powers.
        if lent_power is not None and power.item() != lent_power and found["beta2"]:
            step, steps = slot.state["step"], record.steps_from_power(power.numpy(), found["beta2"])
            steps = record.LONG_AGO if steps is None else steps
            compat.overwrite(step, compat.from_numpy([steps], "int64", step.place))
    optimizer._lent, optimizer._stepper.careful = [], True
