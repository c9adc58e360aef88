"""What has changed since checkpoint format 1: the 8-bit code, and Adam-mini's guesses."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any

from paddle import Tensor

from ..backends import convert, int8
from ..engine.parameters import Slot
from ..engine.step import Engine
from ..paddle_api import compat
from ..request import Blocks, State


def decode_moment(moment: Tensor, scales: Tensor | None, real: str) -> Tensor:
    """m = scale (code / 127) |code / 127|, and v = (scale code / 255)²."""
    if scales is None:
        return compat.cast(moment, real)
    code, scale = int8.in_groups(moment.astype("float32")), scales.astype("float32").unsqueeze(1)
    if compat.dtype_name(moment) == "uint8":
        values = (code * (scale * (1 / 255))).square()
    else:
        values = code * (scale * (1 / 127**2)) * code.abs()
    return compat.cast(values.reshape([-1])[: moment.shape[0]], real)


def recoded(state: State) -> State:
    """With the 8-bit buffers in today's code."""
    new = dict(state)
    for role in (role for role in state if f"{role}_scale" in state):
        old, headers = state[role], f"{role}_scale"
        if old.is_dist():  # a replica
            old = old._local_value()
        place = compat.place_of(state["step"])
        parts = convert.decoded_parts(old, state[headers], place, decode_moment)
        new[role], new[headers] = convert.encoded(parts, old.shape, compat.dtype_name(old), place)
    return new


def keep_blocks(engine: Engine, records: Mapping[Slot, Mapping[str, Any]]) -> None:
    """A run goes on with the blocks that format 1 guessed, also after its next checkpoint."""
    rule, changed = engine.config.rule, []
    for slot, record in records.items():
        if record.get("rule") != rule.name or "blocks" not in record or not rule.is_guess(slot):
            continue
        rule.kept.pop(slot.name, None)
        saved, shape = Blocks(*record["blocks"]) if record["blocks"] else None, slot.piece.shape
        fits = not saved or saved.lines in (
            1,
            math.prod(shape[1:] if saved.by_column else shape[:1]),
        )
        is_old = record["version"] == 1 or record.get("kept")
        if is_old and fits and saved != rule.for_parameter(slot, shape)[1]:
            rule.kept[slot.name] = saved and tuple(saved)
            changed.append(slot.label)
        slot.settings, engine.validate = None, True
    if changed:
        warnings.warn(
            f"{len(changed)} parameters, such as {changed[0]}, keep the Adam-mini blocks of their "
            "checkpoint, which differ from those of a new run. See partition_summary().",
            stacklevel=4,
        )
