"""The key of a step plan: all that its settings depend on, and that may change between steps."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

from ..common.checks import by_value
from ..common.request import Clip
from ..rules.base import Algorithm, Group, Terms
from .parameters import Slot
from .regularizers import Penalty, fused_regularizer, shared_regularizer

Attributes = list[dict[str, Any]]
_PLAIN_RATE = {"learning_rate": 1.0}


class PlanKey(NamedTuple):
    """It is read anew at every step, and the plan holds for as long as it compares equal.

    Settings are made from the key alone, so no option can change without the key showing it.
    """

    slots: list[Slot]
    revision: int  # of the inventory, which covers the slots' dtypes, pieces, routes and state
    groups: Sequence[Group]
    clips: Sequence[Clip | None]  # of each group; None if it must be called
    # These four have an entry for each slot.
    own_rates: list[float]
    need_clip: list[bool]
    regularizers: list[Any]
    terms: list[Terms] | None  # None unless the user's functions have a say in them
    penalties: dict[Any, Penalty | None]  # of each regularizer; None if it must be called
    frozen: tuple[bool, ...] = ()  # of all ranks' parameters, where Muon's matrices may be cut

    @property
    def is_all_fused(self) -> bool:
        """Whether the kernels can apply every clip and regularizer themselves."""
        return None not in self.clips and None not in self.penalties.values()


def attributes_of(slots: Sequence[Slot]) -> Attributes:
    """Returns the dicts in which the parameters keep what ParamAttr gave them."""
    return [getattr(slot.whole.param, "__dict__", {}) for slot in slots]


def read_key(
    algorithm: Algorithm,
    slots: list[Slot],
    attributes: Attributes,
    revision: int,
    groups: Sequence[Group],
    clips: Sequence[Clip | None],
) -> PlanKey:
    regularizers = _regularizers(algorithm, slots, attributes, groups)
    terms = None
    if any(group["has_functions"] for group in groups):
        terms = [algorithm.terms(slot.whole, groups[slot.group]) for slot in slots]
    return PlanKey(
        slots,
        revision,
        groups,
        clips,
        own_rates=_own_rates(attributes),
        need_clip=_column(attributes, "need_clip", True),
        regularizers=regularizers,
        terms=terms,
        penalties={each: fused_regularizer(each) for each in set(regularizers)},
    )


def _column(dicts: Attributes, name: str, default: Any) -> list[Any]:
    """Returns one entry of every dict. `map` loops in C, which halves a step on small tensors."""
    return list(map(dict.get, dicts, repeat(name), repeat(default)))


def _own_rates(attributes: Attributes) -> list[float]:
    options = _column(attributes, "optimize_attr", _PLAIN_RATE)
    if not all(options):
        options = [each or _PLAIN_RATE for each in options]
    rates = _column(options, "learning_rate", 1.0)
    if set(map(type, rates)) == {float}:
        return rates
    return [by_value(rate) for rate in rates]  # a tensor may have been changed in place


def _regularizers(
    algorithm: Algorithm, slots: list[Slot], attributes: Attributes, groups: Sequence[Group]
) -> list[Any]:
    own = _column(attributes, "regularizer", None)
    shared = [shared_regularizer(algorithm, group) for group in groups]
    if not any(shared):
        return own
    return [each or shared[slot.group] for each, slot in zip(own, slots)]
