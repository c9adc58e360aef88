"""Loading a checkpoint: reading, matching, checking and converting it, all on copies.

`Loads.commit` in pending.py then puts the result in place.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from paddle.optimizer.lr import LRScheduler

from ..common import checks
from ..common.errors import Unsupported
from ..common.request import State
from ..state.parameters import Slot
from . import record
from .check import Checked, check
from .conversion import converted
from .legacy import checkpoints as legacy
from .legacy.routes import following_saved_routes
from .match import match
from .read import Entry, read
from .save import RankView


@dataclass
class LoadReport:
    """What `set_state_dict` left out.

    With strict=True only `missing` can have entries: stock Paddle saves nothing for a parameter
    that has had no gradient.

    Attributes:
        missing: Parameters, or the scheduler, of which the checkpoint has nothing.
        unexpected: Entries that belong to no parameter.
        mismatched: For each parameter or scheduler whose saved state does not fit, the reason.
    """

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: dict[str, str] = field(default_factory=dict)


class DefaultVersion(int):
    """A `muon_version` that the program has not chosen, and that a checkpoint may replace."""

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)  # a pickle holds plain data


@dataclass
class Loaded:
    """A checkpoint that is checked and converted, but not yet in the optimizer."""

    states: dict[Slot, State]  # an empty one resets its parameter
    checked: Mapping[Slot, Checked] = field(default_factory=dict)
    # For each of these four, None leaves the optimizer's as it is.
    constant_rate: float | None = None
    peak_rate: float | None = None  # the default of corrected decay at a constant rate
    muon_version: int | None = None
    scheduler_state: dict[str, Any] | None = None
    gaps: Sequence[Slot] = ()  # which the next step must not have a gradient for
    report: LoadReport = field(default_factory=LoadReport)


def prepare(view: RankView, state: Mapping[str, Any], strict: bool) -> Loaded:
    """Returns the checkpoint ready to commit, or raises and leaves the optimizer as it was.

    The caller must commit it, because the router already follows the checkpoint's layouts.
    """
    saved, unused_keys = read(view, state, strict)
    found, strays = match(view, saved, strict)
    report = LoadReport(unexpected=unused_keys + strays)
    # Every record names the rule and the rate, and those with state tell of kept routes.
    records = [each.record for each in saved if each.entries] or [each.record for each in saved]
    facts = records[0] if records else {}
    # A rank without parameters must agree on this too.
    is_stock = not facts and "format_version" not in state

    routes = {slot: each.record or {"entries": each.filled_roles} for slot, each in found.items()}
    with following_saved_routes(view.inventory, routes, facts):
        checked, report.mismatched = check(view, found, strict)
        scheduler_state = _scheduler_state(view.rate, state.get("LR_Scheduler"), strict, report)
        gaps = _check_is_complete(view, found, not facts, strict, report)
        rates = resumed_rates(view, state, facts)
        version = resumed_muon_version(view, state, facts) if checked else None
        states = converted(view.inventory, checked, facts, is_stock)

    states |= {slot: {} for slot, each in found.items() if not each.entries}
    if strict:
        states |= {slot: {} for slot in view.slots if slot not in found}
    return Loaded(states, checked, *rates, version, scheduler_state, gaps, report)


def _check_is_complete(
    view: RankView, found: Collection[Slot], is_stock: bool, strict: bool, report: LoadReport
) -> list[Slot]:
    """Reports the parameters that have no saved state, or raises for all that a strict load must.

    Stock Paddle saves nothing for a parameter that has had no gradient. It lets those after the
    last saved one join in at once, and refuses a step of the others. Those others are returned.
    """
    unsaved = [slot for slot in view.slots if slot not in found and not slot.param.stop_gradient]
    labels = [slot.label for slot in unsaved]
    missing = report.missing if is_stock else labels + report.missing
    faults = [f"entry {key!r} belongs to no parameter" for key in report.unexpected[:3]]
    faults += [f"there is no entry for {label}" for label in missing[:3]]
    if strict and faults:
        raise Unsupported(f"the checkpoint does not fit: {'; '.join(faults)}. See strict=False.")
    if is_stock and not view.inventory.algorithm.declared:  # so there was nothing to save
        return []
    report.missing[:0] = labels
    if not strict:
        return []

    last = max((slot.position for slot in found), default=-1)
    added = [slot for slot in unsaved if slot.position > last]
    if added:
        warnings.warn(
            f"the checkpoint has no state for the last {len(added)} of the trainable parameters, "
            f"from {added[0].label} on. They start afresh, as in stock Paddle.",
            stacklevel=2,
        )
    return [slot for slot in unsaved if slot.position < last]


# What a run takes over beside the state. `facts` is any record of the checkpoint.


def resumed_muon_version(
    view: RankView, state: Mapping[str, Any], facts: Mapping[str, Any]
) -> int | None:
    """Returns the checkpoint's version if it is to replace the default.

    At one rate, the steps of versions 1 and 3 differ by the root of a layer's width, so a program
    that relies on the default has to keep the version that it was trained with.
    """
    key = record.MUON_VERSION
    is_muon = key in view.inventory.algorithm.options
    if not (is_muon and isinstance(view.own_muon_version, DefaultVersion)):
        return None
    if key not in state and key not in facts:
        return legacy.unnamed_muon_version(view.inventory, facts)
    saved = Entry(key, state[key]).number() if key in state else facts[key]
    return checks.whole_number(f"the checkpoint's {key}", saved, low=1, high=3)


def resumed_rates(
    view: RankView, state: Mapping[str, Any], facts: Mapping[str, Any]
) -> tuple[float | None, float | None]:
    """Returns the constant rate that the run goes on with, and the peak for corrected decay."""
    if isinstance(view.rate, LRScheduler):
        return None, None
    rates = {name: float(facts[name]) for name in ("rate", "given_rate") if facts.get(name)}
    peak = max(rates.values(), default=None)
    if state.get(record.PEAK_RATE) is not None:
        entry = Entry(record.PEAK_RATE, state[record.PEAK_RATE])
        peak = checks.number(f"checkpoint entry {entry.key!r}", entry.number())
    if "rate" not in rates:
        return None, peak
    constant = checks.number("the checkpoint's learning rate", rates["rate"])
    if "given_rate" not in facts:
        legacy.warn_of_replaced_rate(constant, view.rate)
    elif rates.get("given_rate") != view.given_rate or constant == view.given_rate:
        return None, peak  # the program has another rate now, or `set_lr` had chosen none
    return constant, peak


def _scheduler_state(
    rate: float | LRScheduler, saved: Any, strict: bool, report: LoadReport
) -> dict[str, Any] | None:
    """Returns a copy of the saved state, if there is one for this rate, after trying it."""
    entry = Entry("LR_Scheduler", None)
    if saved is not None and not isinstance(saved, Mapping):
        fault = entry.mismatch("a dict", type(saved).__name__)
    elif not isinstance(rate, LRScheduler):
        if saved:
            warnings.warn("the saved scheduler is ignored: this rate is constant", stacklevel=2)
        return None
    elif not saved:
        report.missing.append(entry.key)
        return None
    else:
        try:
            _twin(rate).set_state_dict(dict(saved))
            return copy.deepcopy(dict(saved))
        except (AssertionError, KeyError, RuntimeError, TypeError) as error:
            fault = entry.mismatch(f"the state of {type(rate).__name__}", list(saved))
            fault.__cause__ = error
    if strict:
        raise fault
    report.mismatched[entry.key] = str(fault)
    return None


def _twin(scheduler: LRScheduler) -> LRScheduler:
    """Returns a copy to try a load on. A deep one would also copy what a lambda's owner holds."""
    twin = copy.copy(scheduler)
    for name, value in vars(scheduler).items():
        if isinstance(value, LRScheduler):
            setattr(twin, name, _twin(value))
    return twin
