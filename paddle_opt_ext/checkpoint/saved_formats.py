"""The formats that a sharded checkpoint was saved in, which its keys and dtypes tell."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .. import formats
from ..common.request import Settings, State
from ..engine.parameters import Slot
from ..paddle_api import compat
from .save import Run


def other_settings(run: Run, slot: Slot, key: str, saved: Mapping[str, Any]) -> Settings | None:
    """Returns the settings that the parameter was saved with, if its formats were others.

    `saved` has Paddle's description of each entry, and `key` is how the parameter's begin.
    """
    if f"{key}.step_0" not in saved:
        return None
    own = run.settings(slot)
    options = _moment_options(own, key, saved)
    if slot.name not in run.inventory.config.quantized:
        options |= _master_options(key, saved)
    groups = [{**group, **options} for group in run.groups]
    theirs = run.inventory.settings(slot, groups)
    shape = slot.piece.state_shape
    return None if theirs.specs(shape) == own.specs(shape) else theirs


def blank_state(run: Run, slot: Slot, settings: Settings) -> State:
    """Returns state in those formats for a load to fill. Until then, its step count is −1."""
    store, place = run.inventory.store, compat.place_of(slot.weight)
    specs = settings.specs(slot.piece.state_shape)
    if slot.name in run.inventory.config.quantized:
        specs["master"] = ("float32", slot.piece.state_shape)
    state = {role: compat.zeros(shape, dtype, place) for role, (dtype, shape) in specs.items()}
    state["step"] = compat.full([1], -1, "int64", place)
    return store.put_in_place(slot, settings, state)


def _moment_options(own: Settings, key: str, saved: Mapping[str, Any]) -> dict[str, Any]:
    for buffer in own.buffers:
        for each in formats.MOMENT_FORMATS.values():
            parts = saved.get(f"{key}.{buffer.name}{each.key_suffix}_0")
            if parts and parts[0].dtype in each.dtypes and not buffer.for_blocks:
                return {"moment_format": each.name}
    return {}


def _master_options(key: str, saved: Mapping[str, Any]) -> dict[str, Any]:
    for dtype in formats.MASTER_DTYPES:
        each = formats.weight_format_storing(dtype)
        if f"{key}.{each.master_key}" in saved:
            return {"master_format": each.name, "multi_precision": True}
    return {"multi_precision": False}
