"""The powers of β, which stock Paddle keeps and saves where we keep a step count."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor

from ..common.errors import Unsupported
from ..common.request import Settings, State
from ..engine.parameters import Slot
from ..paddle_api import compat
from ..rules import rule_numbered
from . import record, save
from .read import Entry
from .small_entries import read_counts


class HandedOut(NamedTuple):
    """One parameter's powers in a `state_dict()`. A load in place may have filled them since."""

    slot: Slot
    settings: Settings
    tensors: dict[str, Tensor]  # by key, with β₁'s first
    values: list[float]  # as they were handed out

    @property
    def were_filled(self) -> bool:
        return [tensor.item() for tensor in self.tensors.values()] != self.values

    def state_with_their_count(self, state: State) -> State:
        """Returns the state with the step count that the powers give, or raises if none does."""
        constants = rule_numbered(self.settings.rule).powers.values()
        betas = [self.settings.constants[constant] for constant in constants]
        steps = record.LONG_AGO
        for tensor, beta in zip(self.tensors.values(), betas):
            counted = record.steps_from_power(tensor.numpy(), beta)
            if counted is not None:
                steps = counted
        for (key, tensor), beta in zip(self.tensors.items(), betas):
            _check_power(key, tensor.item(), _power(steps, beta, self.settings.real))
        return {**state, "step": compat.full([1], steps, "int64", state["step"].place)}


def handed_out(run: save.Run, entries: Mapping[str, Any]) -> list[HandedOut]:
    """Returns the powers among the entries of `save.stock_state_dict`."""
    slots = [slot for slot in run.slots if slot.state]
    found = []
    for slot, settings in zip(slots, run.inventory.settings_of(slots, run.groups)):
        prefix = f"{slot.owner}_{run.inventory.store.prefix}"
        keys = [f"{prefix}{name}_0" for name in rule_numbered(settings.rule).powers]
        tensors = {key: entries[key] for key in keys if key in entries}
        if tensors:
            values = [tensor.item() for tensor in tensors.values()]
            found.append(HandedOut(slot, settings, tensors, values))
    return found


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
        raise Unsupported(f"{key!r} is no power of this optimizer's beta, as its other one is")
