"""The `muon_version` that a run goes on with after a load.

Its default was 1 up to format 3, whose checkpoints do not name it. At one rate, the steps of
versions 1 and 3 differ by the root of a layer's width, so a program that relies on the default has
to keep the version that it was trained with.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ..common import checks
from ..common.errors import Unsupported
from ..rules.base import Group
from ..state.groups import attribute_of
from ..state.inventory import Inventory

KEY = "muon_version"  # of the option, in a record, and in an export


class Default(int):
    """A version that the program has not chosen, and that a checkpoint may replace."""

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)  # a pickle holds plain data


def facts(inventory: Inventory, groups: Sequence[Group]) -> dict[str, int]:
    """Returns what a checkpoint says of the version, which is nothing for the other optimizers."""
    if KEY not in inventory.algorithm.options:
        return {}
    return {KEY: int(_own(inventory) or groups[0][KEY])}  # the launcher sets no such attribute


def to_resume_with(inventory: Inventory, saved: Mapping[str, Any]) -> int | None:
    """Returns the checkpoint's version if it is to replace the default. `saved` is any record."""
    if KEY not in inventory.algorithm.options or not isinstance(_own(inventory), Default):
        return None
    if KEY in saved:
        return checks.whole_number(f"the checkpoint's {KEY}", saved[KEY], low=1, high=3)
    if not any(inventory.route(slot).matrices for slot in inventory.registry.slots):
        return None
    if not saved:
        raise Unsupported(
            "a checkpoint under stock Paddle's keys does not say which muon_version it was trained "
            "with, so give that to Muon. The default is 3, and was 1 before version 0.4.0."
        )
    if saved.get("rule") != inventory.algorithm.name:  # which the load refuses
        return None
    warnings.warn(
        "the run goes on with muon_version=1, the default of the release that saved it. If it was "
        "trained with another, give that to Muon.",
        stacklevel=2,
    )
    return 1


def take(inventory: Inventory, version: int | None) -> None:
    if version is not None:
        inventory.store.attributes.set(attribute_of(KEY), Default(version))


def _own(inventory: Inventory) -> int | None:
    return inventory.store.attributes.get(attribute_of(KEY))
