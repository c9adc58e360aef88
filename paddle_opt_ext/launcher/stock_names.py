"""The keys of stock Paddle's checkpoints: a parameter's present name, and a number at the end.

Paddle names each accumulator with a counter of the process. So the second optimizer that steps a
parameter saves `NAME_moment1_1`, and looks for that key when it loads. We draw the same numbers at
the same moment, which also leaves the counter right for optimizers that stay stock.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from paddle.base import unique_name

from .. import formats
from ..state.inventory import Inventory
from ..state.parameters import NAMESAKE, Slot, shared_name_refusal

_MASTER = "_fp32_master"


class KeyNumbers:
    def __init__(self, by_stem: dict[str, int], drawn_for: set[str]) -> None:
        self.by_stem = by_stem  # a key is its stem, an underscore and this number
        self.drawn_for = drawn_for  # the parameters, by name
        self._seen_revision = -1

    def draw(self, inventory: Inventory) -> None:
        """Draws the numbers of all state that has none yet. Stock does so in a step."""
        store = inventory.store
        if store.revision == self._seen_revision:
            return
        self._seen_revision = store.revision
        for slot in inventory.registry.all_slots:
            if slot.state and slot.alias not in self.drawn_for:
                self._draw_for(slot, inventory)

    def take_from(self, state: Mapping[str, Any]) -> None:
        """Takes a loaded checkpoint's numbers, which stock keeps until its first step."""
        if self.drawn_for:
            return
        masters = state.get("master_weights") or {}
        names = [getattr(master, "name", "") for master in masters.values()]
        self.by_stem.clear()
        for key in [*state, *names]:
            stem, _, number = str(key).rpartition("_")
            if number.isdecimal():
                self.by_stem[stem] = int(number)

    def renumbered(self, state: dict[str, Any]) -> dict[str, Any]:
        """Returns a checkpoint whose keys all end in 0 with the keys that stock would have."""
        if not any(self.by_stem.values()):
            return state
        result = {self.key(key): value for key, value in state.items()}
        if "master_weights" in state:
            masters = state["master_weights"].items()
            result["master_weights"] = {name: self._renamed(master) for name, master in masters}
        return result

    def _draw_for(self, slot: Slot, inventory: Inventory) -> None:
        state, algorithm = inventory.store.get(slot), inventory.algorithm
        owner = slot.alias
        if formats.is_plain_master(state.get("master")):
            if owner + _MASTER not in self.by_stem:  # a loaded master keeps its name
                self._draw(owner + _MASTER)
            owner = self.key(f"{owner}{_MASTER}_0")
        buffers = [buffer.name for buffer in algorithm.declared if buffer.name in state]
        for role in {*buffers, *algorithm.saved_when_unused, *algorithm.powers}:
            self._draw(f"{owner}_{inventory.store.prefix}{role}")
        self.drawn_for.add(slot.alias)

    def _draw(self, stem: str) -> None:
        _, _, number = unique_name.generate(stem).rpartition("_")
        self.by_stem[stem] = int(number)

    def key(self, key: str) -> str:
        """Returns a key that ends in 0 with the number that stock would give it."""
        if not key.endswith("_0"):
            return key
        stem = key.removesuffix("_0")
        name, has_master, rest = stem.partition(f"{_MASTER}_0_")
        if has_master:
            stem = f"{self.key(f'{name}{_MASTER}_0')}_{rest}"
        return f"{stem}_{self.by_stem.get(stem, 0)}"

    def _renamed(self, master: Any) -> Any:
        """Returns a view under the name from which stock derives its accumulators' keys."""
        view = master.detach()
        view.name = self.key(master.name)
        return view


def follow_renames(inventory: Inventory) -> bool:
    """Files the state and all else under the present names. Returns whether any is new.

    Stock reads a parameter's name at every use, so a program may change it at any time.
    """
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
