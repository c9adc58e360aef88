"""Loading a checkpoint: reading, matching, checking and converting it, all on copies.

`Loads.commit` in pending.py then puts the result in place.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paddle.optimizer.lr import LRScheduler

from ..common import checks
from ..common.errors import Unsupported
from ..common.request import State
from ..state.parameters import Slot
from . import muon_version, record
from .check import Checked, check
from .conversion import converted
from .legacy import checkpoints as legacy
from .match import match
from .read import Entry, read
from .routes import following_saved_routes
from .save import Run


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


class Rate(NamedTuple):
    """What a load does to the learning rate. None leaves a part as it is."""

    scheduler_state: dict[str, Any] | None = None
    constant: float | None = None
    peak: float | None = None  # the default of corrected decay at a constant rate


class Loaded(NamedTuple):
    """A checkpoint that is checked and converted, but not yet in the optimizer."""

    report: LoadReport
    checked: Mapping[Slot, Checked]
    states: dict[Slot, State]  # an empty one resets its parameter
    rate: Rate = Rate()
    muon_version: int | None = None
    gaps: Sequence[Slot] = ()  # which the next step must not have a gradient for


def prepare(run: Run, state: Mapping[str, Any], strict: bool) -> Loaded:
    """Returns the checkpoint ready to commit, or raises and leaves the optimizer as it was.

    The caller must commit it, because the router already follows the checkpoint's layouts.
    """
    inventory, algorithm = run.inventory, run.inventory.algorithm
    saved, unused_keys = read(run, state, strict)
    found, strays = match(run, saved, strict)
    report = LoadReport(unexpected=unused_keys + strays)
    facts = saved[0].record if saved else {}  # every record names the rule and the rate
    state_facts = next((each.record for each in saved if each.entries), {})

    # Of a sliced parameter, not every rank's file has a record, and all ranks must agree.
    records = {slot: each.record for slot, each in found.items() if not slot.piece.slice}
    buffers = {slot: found[slot].roles_with_values for slot in records if not records[slot]}
    with following_saved_routes(inventory, records, buffers, state_facts):
        checked, report.mismatched = check(run, found, strict)
        rate = resumed_rate(run, state, facts, strict, report)
        gaps = _check_is_complete(run, found, not facts, strict, report)
        version = _muon_version(run, state, state_facts) if checked else None
        # A rank without parameters must agree on this too.
        is_foreign = facts["rule"] != algorithm.name if facts else "format_version" not in state
        states = converted(inventory, checked, is_foreign)

    states |= {slot: {} for slot, each in found.items() if not each.entries}
    if strict:
        states |= {slot: {} for slot in run.slots if slot not in found}
    return Loaded(report, checked, states, rate, version, gaps)


def _check_is_complete(
    run: Run, found: Collection[Slot], is_stock: bool, strict: bool, report: LoadReport
) -> list[Slot]:
    """Reports the parameters that have no saved state, or raises for all that a strict load must.

    Stock Paddle saves nothing for a parameter that has had no gradient. It lets those after the
    last saved one join in at once, and refuses a step of the others. Those others are returned.
    """
    unsaved = [slot for slot in run.slots if slot not in found and not slot.param.stop_gradient]
    labels = [slot.label for slot in unsaved]
    missing = report.missing if is_stock else labels + report.missing
    faults = [f"entry {key!r} belongs to no parameter" for key in report.unexpected[:3]]
    faults += [f"there is no entry for {label}" for label in missing[:3]]
    if strict and faults:
        raise Unsupported(f"the checkpoint does not fit: {'; '.join(faults)}. See strict=False.")
    if is_stock and not run.inventory.algorithm.declared:  # so there was nothing to save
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


def _muon_version(run: Run, state: Mapping[str, Any], facts: Mapping[str, Any]) -> int | None:
    key = muon_version.KEY
    if key in state:
        facts = {key: Entry(key, state[key]).number()}
    return muon_version.to_resume_with(run.inventory, facts)


# The learning rate.


def resumed_rate(
    run: Run, state: Mapping[str, Any], facts: Mapping[str, Any], strict: bool, report: LoadReport
) -> Rate:
    """Returns the rate that the run goes on with. `facts` is any record of the checkpoint."""
    try:
        scheduler_state = _checked_scheduler_state(run.rate, state.get("LR_Scheduler"))
    except Unsupported as refusal:
        if strict:
            raise
        report.mismatched["LR_Scheduler"] = str(refusal)
        return Rate()
    if isinstance(run.rate, LRScheduler):
        if scheduler_state is None:
            report.missing.append("LR_Scheduler")
        return Rate(scheduler_state)

    rates = {name: float(facts[name]) for name in ("rate", "given_rate") if facts.get(name)}
    peak = max(rates.values(), default=None)
    if state.get(record.PEAK_RATE) is not None:
        entry = Entry(record.PEAK_RATE, state[record.PEAK_RATE])
        peak = checks.number(f"checkpoint entry {entry.key!r}", entry.number())
    if "rate" not in rates:
        return Rate(peak=peak)
    constant = checks.number("the checkpoint's learning rate", rates["rate"])
    if "given_rate" not in facts:
        legacy.warn_of_replaced_rate(constant, run.rate)
    elif rates.get("given_rate") != run.given_rate or constant == run.given_rate:
        return Rate(peak=peak)  # the program has another rate now, or `set_lr` had chosen none
    return Rate(constant=constant, peak=peak)


def _checked_scheduler_state(rate: float | LRScheduler, saved: Any) -> dict[str, Any] | None:
    """Returns a copy of the saved state, if there is one for this rate, after trying it."""
    entry = Entry("LR_Scheduler", None)
    if saved is not None and not isinstance(saved, Mapping):
        raise entry.mismatch("a dict", type(saved).__name__)
    if not saved:
        return None
    if not isinstance(rate, LRScheduler):
        warnings.warn("the saved scheduler is ignored: this rate is constant", stacklevel=2)
        return None
    try:
        _twin(rate).set_state_dict(dict(saved))
    except (AssertionError, KeyError, RuntimeError, TypeError) as error:
        raise entry.mismatch(f"the state of {type(rate).__name__}", list(saved)) from error
    return copy.deepcopy(dict(saved))


def _twin(scheduler: LRScheduler) -> LRScheduler:
    """Returns a copy to try a load on. A deep one would also copy what a lambda's owner holds."""
    twin = copy.copy(scheduler)
    for name, value in vars(scheduler).items():
        if isinstance(value, LRScheduler):
            setattr(twin, name, _twin(value))
    return twin
