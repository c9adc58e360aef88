"""Going on with the routes of a checkpoint, where an earlier release chose others than today's."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from ..engine.inventory import Inventory
from ..engine.parameters import Slot


@contextlib.contextmanager
def following_saved_routes(
    inventory: Inventory, records: Mapping[Slot, Mapping[str, Any]]
) -> Iterator[None]:
    """Lets the router keep the layouts of those records, and undoes that if the block raises."""
    router = inventory.router
    before = dict(router.kept)
    try:
        kept = _keep_saved_layouts(inventory, records)
        if router.kept != before:
            inventory.set_kept_layouts(router.kept)
        if kept:
            warnings.warn(
                f"{len(kept)} parameters, such as {kept[0].label}, {router.kept_warning}",
                stacklevel=2,
            )
        yield
    except BaseException:
        if router.kept != before:
            inventory.set_kept_layouts(before)
        raise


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
