"""Finding the parameter that each saved state belongs to."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence

from ..parameters import Slot
from .read import Saved


def match(saved: Sequence[Saved], slots: Sequence[Slot], strict: bool) -> dict[Saved, Slot]:
    """By structured name, else by generated name if all agree, else by position if shapes agree."""
    saved_names = [each.record.get("name") for each in saved]
    by_structured = {slot.structured_name: slot for slot in slots}
    if _can_identify(saved_names) and _can_identify([slot.structured_name for slot in slots]):
        return {s: by_structured[n] for s, n in zip(saved, saved_names) if n in by_structured}

    by_generated = {slot.name: slot for slot in slots}
    by_name = {each: by_generated[each.name] for each in saved if each.name in by_generated}
    if len(by_name) == len(saved):
        return by_name
    try:
        return _by_position(saved, slots)
    except ValueError as error:
        if not strict:
            return by_name
        unknown = next(each.label for each in saved if each not in by_name)
        raise ValueError(
            f"checkpoint entry {unknown!r} names no parameter of this optimizer, and matching by "
            f"position fails too: {error}. Passing model.named_parameters() on both sides makes "
            "checkpoints independent of order."
        ) from None


def _can_identify(names: list[str | None]) -> bool:
    return None not in names and len(set(names)) == len(names)


def _by_position(saved: Sequence[Saved], slots: Sequence[Slot]) -> dict[Saved, Slot]:
    if saved[0].record:
        at = {slot.position: slot for slot in slots}
        slots = [at[each.record["position"]] for each in saved if each.record["position"] in at]
    elif len(slots) != len(saved):  # stock Paddle saves nothing for frozen parameters
        slots = [slot for slot in slots if not slot.param.stop_gradient]
    if len(slots) != len(saved):
        raise ValueError(f"expected {len(slots)} parameters, found {len(saved)}")
    for each, slot in zip(saved, slots):
        if each.shape != list(slot.param.shape):
            expected = f"shape {list(slot.param.shape)} for {slot.label}"
            raise ValueError(f"expected {expected}, found {each.shape} in {each.label!r}")
    if _creation_order([each.name for each in saved]) != _creation_order([s.name for s in slots]):
        warnings.warn(
            "the checkpoint was matched by position, but the generated names suggest that the "
            "parameters were listed in another order. Pass model.named_parameters() to be sure.",
            stacklevel=5,
        )
    return dict(zip(saved, slots))


def _creation_order(names: list[str]) -> list[list[int]]:
    """For each kind of name, such as linear_N.w_N, the order in which Paddle numbered them."""
    kinds: dict[str, list[tuple[list[int], int]]] = {}
    for index, name in enumerate(names):
        numbers = [int(digits) for digits in re.findall(r"\d+", name)]
        kinds.setdefault(re.sub(r"\d+", "", name), []).append((numbers, index))
    return [[index for _, index in sorted(members)] for members in kinds.values()]
