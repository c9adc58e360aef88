"""The numbers at the ends of stock Paddle's checkpoint keys.

Paddle names each accumulator with a counter of the process. So the second optimizer that steps a
parameter saves `NAME_moment1_1`, and looks for that key when it loads. We draw the same numbers at
the same moment, which also leaves the counter right for optimizers that stay stock.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from paddle.base import unique_name

from .. import formats
from ..state.inventory import Inventory
from ..state.parameters import Slot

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
        masters = state.get("master_weights") or {}
        names = [getattr(master, "name", "") for master in masters.values()]
        self.by_stem.clear()
        self.by_stem.update(_split(key for key in [*state, *names] if isinstance(key, str)))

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


def _split(keys: Iterable[str]) -> Iterable[tuple[str, int]]:
    for key in keys:
        stem, _, number = key.rpartition("_")
        if number.isdecimal():
            yield stem, int(number)
