"""Going on with the routes of a checkpoint, where an earlier release chose others than today's."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ..common.errors import Unsupported
from ..engine.inventory import Inventory
from ..engine.parameters import Slot
from ..rules.base import WithMatrices


@contextlib.contextmanager
def following_saved_routes(
    inventory: Inventory,
    records: Mapping[Slot, Mapping[str, Any]],
    buffers: Mapping[Slot, Collection[str]],
) -> Iterator[None]:
    """Lets the router keep the layouts of those records, and undoes that if the block raises.

    `buffers` has the names of those that were saved, for parameters without a record.
    """
    router = inventory.router
    before = dict(router.kept)
    try:
        kept = _keep_saved_layouts(inventory, records) + _keep_saved_rules(inventory, buffers)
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


def buffers_in_folder(
    inventory: Inventory, keys: Mapping[Slot, str], saved: Collection[str]
) -> dict[Slot, list[str]]:
    """Returns the buffers that a sharded checkpoint has for each parameter, if those tell its rule.

    `keys` are the parameters' in the model, and `saved` those of the checkpoint's entries.
    """
    if not inventory.algorithm.has(WithMatrices):
        return {}
    names = [buffer.name for buffer in inventory.algorithm.declared]
    buffers = {}
    for slot, key in keys.items():
        found = [name for name in names if _has_buffer(saved, key, name)]
        if found and not slot.param.stop_gradient:
            buffers[slot] = found
    return buffers


def check_saved_rules(inventory: Inventory, buffers: Mapping[Slot, list[str]]) -> None:
    """Raises if a parameter's buffers were saved by another of the router's rules."""
    for slot, found in buffers.items():
        expected = [buffer.name for buffer in inventory.route(slot).rule.declared]
        if found != expected:
            raise Unsupported(
                f"the checkpoint has {' and '.join(found)} for parameter {slot.label}, whose rule "
                f"here has {' and '.join(expected)}. Resume with the routing that saved it: see "
                f"{inventory.algorithm.buffers_depend_on}."
            )


def _has_buffer(saved: Collection[str], key: str, name: str) -> bool:
    return any(f"{key}.{name}{ending}" in saved for ending in ("_0", "_int8_0"))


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


def _keep_saved_rules(inventory: Inventory, buffers: Mapping[Slot, Collection[str]]) -> list[Slot]:
    """Returns the slots that newly keep the rule which their saved buffers show."""
    router = inventory.router
    before = set(router.kept)
    for slot, names in buffers.items():
        if names:
            router.keep_saved_rule(slot, slot.piece.shape, names)
    return [slot for slot in buffers if slot.name in router.kept and slot.name not in before]
