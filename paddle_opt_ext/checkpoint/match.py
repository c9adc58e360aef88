"""Finding the parameter that each saved state belongs to."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from ..common.errors import Unsupported
from ..state.parameters import Slot
from .read import Saved
from .save import RankView

Owners = dict[Saved, Slot]


def match(
    view: RankView, saved: Sequence[Saved], strict: bool
) -> tuple[dict[Slot, Saved], list[str]]:
    """Returns the saved state of each local parameter that has any, and the labels of the strays.

    It matches by structured name, else by generated name if all agree, else by position.
    """
    # Under sharding, the entries of other ranks' parameters are known, and passed over.
    own = {slot.whole for slot in view.slots}
    of_other_ranks = [slot for slot in view.inventory.registry.slots if slot not in own]
    for slot in of_other_ranks:
        view.inventory.refresh_slot(slot)
    if not saved:
        return {}, []
    slots = sorted(view.slots + of_other_ranks, key=lambda slot: slot.position)

    saved_names = {each: _unwrapped(each.record.get("name")) for each in saved}
    own_names = {slot: _unwrapped(slot.structured_name) for slot in slots}
    sides = saved_names.values(), own_names.values()
    if all(all(names) and len(set(names)) == len(names) for names in sides):
        owners = _by_structured_name(saved_names, own_names)
    else:
        pairs = _without_names(saved, slots, strict).items()
        owners = {each: slot for each, slot in pairs if _agree(saved_names[each], own_names[slot])}

    strays = [each for each in saved if each not in owners]
    if strict and strays:
        raise Unsupported(
            f"the checkpoint has state for {strays[0].record['name']}, and this optimizer has no "
            "parameter of that name in its place. See strict=False. If the layers were only "
            "renamed, pass model.parameters(), which are matched by position."
        )
    here = set(view.slots)
    found = {slot: each for each, slot in owners.items() if slot in here}
    return found, [each.label for each in strays]


def _unwrapped(name: str | None) -> str:
    """Returns a structured name without the parts that Paddle's wrapper layers add."""
    return ".".join(part for part in (name or "").split(".") if part not in ("_layer", "_layers"))


def _agree(one: str, other: str) -> bool:
    """Returns whether two structured names may be one parameter's, with a prefix or without."""
    shorter, longer = sorted([one, other], key=len)
    return not shorter or f".{longer}".endswith(f".{shorter}")


def _by_structured_name(saved: Mapping[Saved, str], own: Mapping[Slot, str]) -> Owners:
    """All names of one side may have a prefix, from a layer that wraps the model."""
    choices = [(prefix, "") for prefix in _shared_prefixes(saved.values())]
    choices += [("", prefix) for prefix in _shared_prefixes(own.values())]
    matches = []
    for saved_prefix, own_prefix in [("", ""), *choices]:
        slot_named = {name.removeprefix(own_prefix): slot for slot, name in own.items()}
        names = {each: name.removeprefix(saved_prefix) for each, name in saved.items()}
        matches.append({each: slot_named[n] for each, n in names.items() if n in slot_named})
    return max(matches, key=len)


def _shared_prefixes(names: Collection[str]) -> list[str]:
    first = next(iter(names), "")
    prefixes = [first[: dot.end()] for dot in re.finditer(r"\.", first)]
    return [prefix for prefix in prefixes if all(name.startswith(prefix) for name in names)]


def _without_names(saved: Sequence[Saved], slots: Sequence[Slot], strict: bool) -> Owners:
    slot_named = {name: slot for slot in slots for name in (slot.name, slot.alias)}
    by_name = {each: slot_named[each.name] for each in saved if each.name in slot_named}
    if len(by_name) == len(saved):
        _refuse_shifted_names(saved, slots, by_name)
        return by_name
    try:
        return _by_position(saved, slots)
    except Unsupported as error:
        if not strict:  # a name at another position may by now be another layer's
            positions = {each: each.record.get("position", at) for at, each in enumerate(saved)}
            return {
                each: slot for each, slot in by_name.items() if positions[each] == slot.position
            }
        unknown = next(each.label for each in saved if each not in by_name)
        raise Unsupported(
            f"checkpoint entry {unknown!r} names no parameter of this optimizer, and matching by "
            f"position fails too: {error}. Passing model.named_parameters() on both sides makes "
            "checkpoints independent of order."
        ) from None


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
        return reordered
    for each, slot in zip(saved, slots):
        if each.shape != slot.piece.state_shape:
            expected = f"shape {slot.piece.state_shape} for {slot.label}"
            raise Unsupported(f"expected {expected}, found {each.shape} in {each.label!r}")
    return dict(zip(saved, slots))


def _by_order_of_creation(saved: Sequence[Saved], slots: Sequence[Slot]) -> Owners:
    """Returns the owners if the same layers were listed in another order, and else nothing.

    A model that is built again numbers its layers in the same order, however they are listed, so
    these are the owners that stock Paddle would find by name in a new process.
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
