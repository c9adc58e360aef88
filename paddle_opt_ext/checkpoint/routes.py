"""Going on with the routes of a checkpoint, where an earlier release chose others than today's."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ..state.inventory import Inventory
from ..state.parameters import Slot


@contextlib.contextmanager
def following_saved_routes(
    inventory: Inventory,
    records: Mapping[Slot, Mapping[str, Any]],
    buffers: Mapping[Slot, Collection[str]],
    any_record: Mapping[str, Any],
) -> Iterator[None]:
    """Lets the router keep the layouts of those records, and undoes that if the block raises.

    `buffers` has the names of those that were saved, for parameters without a record. A sliced
    parameter goes by `any_record`, since all ranks must agree and only some have its own.
    """
    router = inventory.router
    before = dict(router.kept)
    try:
        kept = _keep_layouts(inventory, records, buffers, any_record)
        if router.kept != before:
            inventory.set_kept_layouts(router.kept)
        _warn_of_kept(inventory, kept)
        yield
    except BaseException:
        if router.kept != before:
            inventory.set_kept_layouts(before)
        raise


def follow_pickled_routes(inventory: Inventory) -> None:
    """Keeps the routes of an optimizer that an earlier release has pickled."""
    router, slots = inventory.router, inventory.registry.slots
    before = set(router.kept)
    router.keep_pickled_layouts(slots)
    _warn_of_kept(inventory, [slot for slot in slots if slot.name in router.kept.keys() - before])


def _warn_of_kept(inventory: Inventory, kept: list[Slot]) -> None:
    if kept:
        warnings.warn(
            f"{len(kept)} parameters, such as {kept[0].label}, {inventory.router.kept_warning}",
            stacklevel=3,
        )


def _keep_layouts(
    inventory: Inventory,
    records: Mapping[Slot, Mapping[str, Any]],
    buffers: Mapping[Slot, Collection[str]],
    any_record: Mapping[str, Any],
) -> list[Slot]:
    """Returns the slots whose saved layout takes the place of the router's guess."""
    router, own_rule = inventory.router, inventory.algorithm.name
    kept = []
    for slot, record in records.items():
        has_own_state = record.get("rule") == own_rule and "blocks" in record
        if has_own_state and router.is_guess(slot):
            router.kept.pop(slot.name, None)
            router.keep_saved_layout(slot, slot.piece.shape, record)
            if slot.name in router.kept:
                kept.append(slot)

    # Without a record, the saved buffers show the rule.
    before = set(router.kept)
    for slot, names in buffers.items():
        if names:
            router.keep_saved_rule(slot, slot.piece.shape, names)
    kept += [slot for slot in buffers if slot.name in router.kept and slot.name not in before]

    # A sliced parameter keeps a layout because the whole run does.
    for slot in inventory.registry.slots if any_record.get("rule") == own_rule else ():
        is_sliced = slot.piece.slice and slot not in records
        if is_sliced and router.keep_layout_of_run(slot, slot.piece.shape, any_record):
            kept.append(slot)
    return kept
