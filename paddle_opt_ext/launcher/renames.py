"""Following a parameter whose name has changed, since stock Paddle reads it at every use."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ..state.inventory import Inventory
from ..state.parameters import NAMESAKE, Slot, shared_name_refusal


def follow_renames(inventory: Inventory) -> bool:
    """Files the state and all else under the present names. Returns whether any is new."""
    registry, store = inventory.registry, inventory.store
    renamed = [s for s in registry.slots if s.param.name != s.name and not _is_same_name(s)]
    if not renamed:
        return False
    new_names = {slot.name: slot.param.name for slot in renamed}
    uses = Counter(new_names.get(slot.name, slot.name) for slot in registry.slots)
    name, count = uses.most_common(1)[0]
    if count > 1:
        raise shared_name_refusal(name)

    states = {slot: store.get(slot) for slot in renamed if slot.state}
    for slot in states:
        store.drop(slot)
    for slot in renamed:
        slot.name = slot.param.name
    for slot, state in states.items():
        store.set(slot, state)

    registry.by_name = _with_new_keys(registry.by_name, new_names)
    registry.names = _with_new_keys(registry.names, new_names)
    for by_name in (inventory.config.quantized, *inventory.router.as_data().values()):
        if isinstance(by_name, dict):
            entries = _with_new_keys(by_name, new_names)
            by_name.clear()
            by_name.update(entries)
    inventory.layout_revision += 1
    return True


def _is_same_name(slot: Slot) -> bool:
    """Whether its two names differ only by our mark on a namesake, or by `dist.parallelize`'s."""
    name = slot.name.partition(NAMESAKE)[0]
    return slot.param.name == name or slot.param.name.startswith(f"{name}.dist")


def _with_new_keys(by_name: Mapping[str, Any], new_names: Mapping[str, str]) -> dict[str, Any]:
    return {new_names.get(name, name): value for name, value in by_name.items()}
