"""Finding the parameter that each saved state belongs to."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Sequence

from ..common.errors import Unsupported
from ..engine.parameters import Slot
from .read import Saved

Owners = dict[Saved, Slot]


def match(saved: Sequence[Saved], slots: Sequence[Slot], strict: bool) -> Owners:
    """Matches by structured name, else by generated name if all agree, else by position."""
    by_structured_name = _by_structured_name(saved, slots)
    if by_structured_name:  # it is empty if a wrapper layer has put a prefix before every name
        return by_structured_name

    by_name = _by_generated_name(saved, slots)
    if len(by_name) == len(saved):
        _refuse_shifted_names(saved, slots, by_name)
        return by_name
    try:
        return _by_position(saved, slots)
    except Unsupported as error:
        if not strict:
            return _still_in_position(saved, by_name)
        unknown = next(each.label for each in saved if each not in by_name)
        raise Unsupported(
            f"checkpoint entry {unknown!r} names no parameter of this optimizer, and matching by "
            f"position fails too: {error}. Passing model.named_parameters() on both sides makes "
            "checkpoints independent of order."
        ) from None


def _by_structured_name(saved: Sequence[Saved], slots: Sequence[Slot]) -> Owners:
    saved_names = [each.record.get("name") for each in saved]
    own_names = [slot.structured_name for slot in slots]
    if not (_are_all_distinct(saved_names) and _are_all_distinct(own_names)):
        return {}
    slot_named = dict(zip(own_names, slots))
    return {each: slot_named[name] for each, name in zip(saved, saved_names) if name in slot_named}


def _are_all_distinct(names: list[str | None]) -> bool:
    return None not in names and len(set(names)) == len(names)


def _by_generated_name(saved: Sequence[Saved], slots: Sequence[Slot]) -> Owners:
    slot_named = {name: slot for slot in slots for name in (slot.name, slot.alias)}
    return {each: slot_named[each.name] for each in saved if each.name in slot_named}


def _still_in_position(saved: Sequence[Saved], by_name: Owners) -> Owners:
    """Leaves out a name at another position, which by now may be another layer's."""
    positions = {each: each.record.get("position", index) for index, each in enumerate(saved)}
    return {each: slot for each, slot in by_name.items() if positions[each] == slot.position}


def _refuse_shifted_names(saved: Sequence[Saved], slots: Sequence[Slot], by_name: Owners) -> None:
    """Stock Paddle saves nothing for a frozen layer, so shifted names may all be known ones."""
    frozen = [slot for slot in by_name.values() if slot.param.stop_gradient]
    trained_shapes = [slot.piece.state_shape for slot in slots if not slot.param.stop_gradient]
    is_stock = not saved[0].record
    if frozen and is_stock and [each.shape for each in saved] == trained_shapes:
        raise Unsupported(
            f"the checkpoint has state for the frozen parameter {frozen[0].label} by name, and "
            "for just the trainable ones by position, so its names may be shifted. Build the model "
            "under paddle.utils.unique_name.guard(), or freeze layers after loading."
        )


def _by_position(saved: Sequence[Saved], slots: Sequence[Slot]) -> Owners:
    if saved[0].record:
        slot_at = {slot.position: slot for slot in slots}
        positions = [each.record["position"] for each in saved]
        slots = [slot_at[position] for position in positions if position in slot_at]
    elif len(slots) != len(saved):  # stock Paddle saves nothing for frozen parameters
        slots = [slot for slot in slots if not slot.param.stop_gradient]
    if len(slots) != len(saved):
        raise Unsupported(f"expected {len(slots)} parameters, found {len(saved)}")

    reordered = _by_order_of_creation(saved, slots)
    if reordered:
        warnings.warn(
            "the checkpoint's parameters were listed in another order, and were matched in "
            "the order of their creation. Pass model.named_parameters() to be sure.",
            stacklevel=2,
        )
        return reordered
    for each, slot in zip(saved, slots):
        if each.shape != slot.piece.state_shape:
            expected = f"shape {slot.piece.state_shape} for {slot.label}"
            raise Unsupported(f"expected {expected}, found {each.shape} in {each.label!r}")
    return dict(zip(saved, slots))


def _by_order_of_creation(saved: Sequence[Saved], slots: Sequence[Slot]) -> Owners:
    """Returns the owners if the same layers were listed in another order, and else nothing.

    A model that is built again numbers its layers in the same order, however they are listed.
    """
    saved_order = _creation_order([each.name for each in saved])
    own_order = _creation_order([slot.alias for slot in slots])
    if saved_order == own_order or set(saved_order) != set(own_order):
        return {}
    slot_created = dict(zip(own_order, slots))
    owners = {each: slot_created[created] for each, created in zip(saved, saved_order)}
    all_fit = all(each.shape == slot.piece.state_shape for each, slot in owners.items())
    return owners if all_fit else {}


def _creation_order(names: list[str]) -> list[tuple[str, int]]:
    """Returns each name's kind, such as linear_.w_, and its place among those of that kind."""
    counts: Counter[str] = Counter()
    places = {}
    for name in sorted(names, key=lambda name: [int(n) for n in re.findall(r"\d+", name)]):
        kind = re.sub(r"\d+", "", name)
        places[name] = (kind, counts[kind])
        counts[kind] += 1
    return [places[name] for name in names]
