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
        kept = _keep_saved_layouts(inventory, records) + _keep_saved_rules(inventory, buffers)
        kept += _keep_sliced_layouts(inventory, records, any_record)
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


def _keep_saved_layouts(
    inventory: Inventory, records: Mapping[Slot, Mapping[str, Any]]
) -> list[Slot]:
    """Returns the slots whose saved layout takes the place of the router's guess."""
    router = inventory.router
    kept = []
    for slot, record in records.items():
        has_own_state = record.get("rule") == inventory.algorithm.name and "blocks" in record
        if has_own_state and router.is_guess(slot):
            router.kept.pop(slot.name, None)
            router.keep_saved_layout(slot, slot.piece.shape, record)
            if slot.name in router.kept:
                kept.append(slot)
    return kept


def _keep_sliced_layouts(
    inventory: Inventory, done: Collection[Slot], any_record: Mapping[str, Any]
) -> list[Slot]:
    """Returns the sliced parameters that keep a layout because the whole run does."""
    router = inventory.router
    if any_record.get("rule") != inventory.algorithm.name:
        return []
    sliced = [slot for slot in inventory.registry.slots if slot.piece.slice and slot not in done]
    return [
        slot for slot in sliced if router.keep_layout_of_run(slot, slot.piece.shape, any_record)
    ]


def _keep_saved_rules(inventory: Inventory, buffers: Mapping[Slot, Collection[str]]) -> list[Slot]:
    """Returns the slots that newly keep the rule which their saved buffers show."""
    router = inventory.router
    before = set(router.kept)
    for slot, names in buffers.items():
        if names:
            router.keep_saved_rule(slot, slot.piece.shape, names)
    return [slot for slot in buffers if slot.name in router.kept and slot.name not in before]
