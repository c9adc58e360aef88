"""Finding the parameter that each saved state belongs to."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Sequence

from ..engine.parameters import Slot
from .read import Saved


def match(saved: Sequence[Saved], slots: Sequence[Slot], strict: bool) -> dict[Saved, Slot]:
    """By structured name, else by generated name if all agree, else by position if shapes agree."""
    saved_names = [each.record.get("name") for each in saved]
    by_structured = {slot.structured_name: slot for slot in slots}
    if _can_identify(saved_names) and _can_identify([slot.structured_name for slot in slots]):
        pairs = {s: by_structured[n] for s, n in zip(saved, saved_names) if n in by_structured}
        if pairs:  # none if a wrapper layer has put a prefix before every name
            return pairs

    by_generated = {name: slot for slot in slots for name in (slot.name, slot.alias)}
    by_name = {each: by_generated[each.name] for each in saved if each.name in by_generated}
    if len(by_name) == len(saved):
        _refuse_shifted_names(saved, slots, by_name)
        return by_name
    try:
        return _by_position(saved, slots)
    except ValueError as error:
        if not strict:  # a name at another position may by now be another layer's
            at = {each: each.record.get("position", index) for index, each in enumerate(saved)}
            return {each: slot for each, slot in by_name.items() if at[each] == slot.position}
        unknown = next(each.label for each in saved if each not in by_name)
        raise ValueError(
            f"checkpoint entry {unknown!r} names no parameter of this optimizer, and matching by "
            f"position fails too: {error}. Passing model.named_parameters() on both sides makes "
            "checkpoints independent of order."
        ) from None


def _refuse_shifted_names(
    saved: Sequence[Saved], slots: Sequence[Slot], by_name: dict[Saved, Slot]
) -> None:
    """Stock Paddle saves nothing for a frozen layer, so shifted names may all be known ones."""
    frozen = [slot for slot in by_name.values() if slot.param.stop_gradient]
    trained = [slot for slot in slots if not slot.param.stop_gradient]
    fits = [each.shape for each in saved] == [slot.piece.state_shape for slot in trained]
    if frozen and fits and not saved[0].record:
        raise ValueError(
            f"the checkpoint has state for the frozen parameter {frozen[0].label} by name, and "
            "for just the trainable ones by position, so its names may be shifted. Build the model "
            "under paddle.utils.unique_name.guard(), or freeze layers after loading."
        )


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
    # A model that is built again numbers its layers in the same order, however they are listed.
    saved_ranks = _creation_ranks([each.name for each in saved])
    by_rank = dict(zip(_creation_ranks([slot.alias for slot in slots]), slots))
    if saved_ranks != list(by_rank) and set(saved_ranks) == set(by_rank):
        pairs = {each: by_rank[rank] for each, rank in zip(saved, saved_ranks)}
        if all(each.shape == slot.piece.state_shape for each, slot in pairs.items()):
            warnings.warn(
                "the checkpoint's parameters were listed in another order, and were matched in "
                "the order of their creation. Pass model.named_parameters() to be sure.",
                stacklevel=5,
            )
            return pairs
    for each, slot in zip(saved, slots):
        if each.shape != slot.piece.state_shape:
            expected = f"shape {slot.piece.state_shape} for {slot.label}"
            raise ValueError(f"expected {expected}, found {each.shape} in {each.label!r}")
    return dict(zip(saved, slots))


def _creation_ranks(names: list[str]) -> list[tuple[str, int]]:
    """Each name's kind, such as linear_.w_, and its place in Paddle's numbering of that kind."""
    counts: Counter[str] = Counter()
    ranks = {}
    for name in sorted(names, key=lambda name: [int(n) for n in re.findall(r"\d+", name)]):
        kind = re.sub(r"\d+", "", name)
        ranks[name] = (kind, counts[kind])
        counts[kind] += 1
    return [ranks[name] for name in names]
