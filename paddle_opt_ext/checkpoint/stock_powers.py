"""The powers of β, which stock Paddle keeps and saves where we keep a step count."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..common.errors import Unsupported
from ..rules import rule_numbered
from ..state.parameters import Slot
from . import record, save
from .read import Entry
from .small_entries import read_counts


def count_of(slot: Slot, powers: np.ndarray, betas: np.ndarray) -> int:
    """Returns the step count that a parameter's powers give, β₁'s first, or raises if none does."""
    steps = record.LONG_AGO
    for power, beta in zip(powers, betas):
        counted = record.steps_from_power(power, float(beta))
        if counted is not None:
            steps = counted
    for power, beta in zip(powers, betas):
        _check_power(slot.name, float(power), _power(steps, float(beta), powers.dtype.name))
    return steps


def of_run(run: save.Run) -> dict[str, float]:
    """Returns the powers that the step counts give, by their keys."""
    slots = [slot for slot in run.slots if slot.state]
    counts = read_counts([slot.state["step"] for slot in slots])
    powers = {}
    for slot, settings, steps in zip(slots, run.inventory.settings_of(slots, run.groups), counts):
        for name, constant in rule_numbered(settings.rule).powers.items():
            key = f"{slot.owner}_{run.inventory.store.prefix}{name}_0"
            powers[key] = _power(steps, settings.constants[constant], settings.real)
    return powers


def check_same(held: Mapping[str, float], saved: Mapping[str, Any]) -> None:
    """Raises if a checkpoint's powers would give other bias corrections than those."""
    for key in held.keys() & saved.keys():
        _check_power(key, Entry.of(key, saved[key]).number(), held[key])


def _power(steps: int, beta: float, dtype: str) -> float:
    return np.frombuffer(record.power_after(steps, beta, dtype), dtype).item()


def _check_power(key: str, found: float, expected: float) -> None:
    # Stock's is a long product in float32. What counts is the correction, 1 − βᵗ.
    if abs(found - expected) > 1e-4 * (1 - expected) + 2e-7:
        raise Unsupported(f"what was loaded for {key!r} is no power of this optimizer's beta")
