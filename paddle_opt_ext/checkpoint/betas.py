"""Adam's bias corrections across a load.

After t steps a moment is 1 − βᵗ times the mean that it stands for. Stock Paddle carries that factor
along, as a power of β. We keep t, so a moment that is resumed under another β has to be rescaled.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ..common.errors import Unsupported
from ..common.request import FLOAT_DTYPES, Settings, State, scale_role
from ..formats import convert
from ..paddle_api import compat
from ..rules import rule_numbered
from ..state.inventory import Inventory
from ..state.parameters import Slot
from ..state.store import decoded_parts
from . import record
from .read import Entry

Betas = dict[str, float]  # by the names beta1 and beta2

_MOMENTS = {"beta1": ("moment1",), "beta2": ("moment2", "moment2_max")}
_SAME = 1e-3  # by how much a correction that is read from a float32 power may be off


def of_settings(settings: Settings) -> Betas:
    """Returns the betas of a parameter's bias corrections, if its rule has any."""
    powers = rule_numbered(settings.rule).powers
    return {role.removesuffix("_pow_acc"): settings.constants[at] for role, at in powers.items()}


def of_record(facts: Mapping[str, Any], own: Betas) -> Betas:
    """Returns the betas that a record names. Before format 4 it lacks β₁."""
    return {name: beta if facts.get(name) is None else facts[name] for name, beta in own.items()}


def from_powers(entries: Mapping[str, Entry], own: Betas) -> tuple[int, Betas]:
    """Returns the step count and the betas that stock's powers were saved with."""
    if not own:
        return 0, {}
    powers: dict[str, float] = {}
    counts = []
    for name, beta in own.items():
        entry = entries[f"{name}_pow_acc"]
        count = _count(entry, beta)
        powers[name] = entry.number()
        if count is not None:
            counts.append((abs(math.log(powers[name], beta) - (count + 1)), count))
    # Only a β that is unchanged has the saved number as a whole power.
    _, steps = min(counts, default=(0, record.LONG_AGO))

    saved = dict(own)
    for name, power in powers.items():
        beta = power ** (1 / (steps + 1))
        if steps and beta < 1 and abs(_factor(beta, own[name], steps) - 1) > _SAME:
            saved[name] = beta
    return steps, saved


def rescaled(inventory: Inventory, slot: Slot, settings: Settings, saved: Betas) -> State:
    """Returns the slot's state with moments that stand for the same means under its own betas."""
    state = inventory.store.get(slot)
    steps, place = state["step"].item(), compat.place_of(slot.weight)
    for name, beta in of_settings(settings).items():
        if not steps or saved[name] == beta:
            continue
        factor = _factor(saved[name], beta, steps)
        for role in state.keys() & _MOMENTS[name]:
            parts = (compat.scaled(part, factor) for part in decoded_parts(state, role, place))
            shape, dtype = list(state[role].shape), compat.dtype_name(state[role])
            state[role], scales = convert.encoded(parts, shape, dtype, place)
            if scales is not None:
                state[scale_role(role)] = scales
    return inventory.store.put_in_place(slot, settings, state)


def _factor(saved_beta: float, beta: float, steps: int) -> float:
    return (1 - beta**steps) / (1 - saved_beta**steps)


def _count(entry: Entry, beta: float) -> int | None:
    if math.prod(entry.shape) != 1 or entry.dtype not in FLOAT_DTYPES:
        raise entry.mismatch("one floating-point number", f"{entry.dtype} {entry.shape}")
    try:
        return record.steps_from_power(entry.numpy(), beta)
    except Unsupported as error:
        raise Unsupported(f"checkpoint entry {entry.key!r}: {error}") from None
