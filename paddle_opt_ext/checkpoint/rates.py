"""The learning rate that a run goes on with after a load."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from typing import Any

from paddle.optimizer import lr

from ..common import checks
from . import record
from .read import Entry
from .save import Run


def resumed_constant(run: Run, facts: Mapping[str, Any]) -> float | None:
    """Returns the saved constant rate if it is to replace the optimizer's own.

    It is, if `set_lr` had changed it and the constructor has been given the same rate again.
    """
    if isinstance(run.rate, lr.LRScheduler) or not facts.get("rate"):
        return None
    saved = checks.number("the checkpoint's learning rate", float(facts["rate"]))
    if "given_rate" in facts:
        is_same_program = facts["given_rate"] == record.rate_as_text(run.given_rate)
        return saved if is_same_program and facts["rate"] != facts["given_rate"] else None
    if saved != run.rate:
        warnings.warn(
            f"the checkpoint's learning rate, {saved:g}, replaces this optimizer's {run.rate:g}, "
            "since before version 0.4.0 a checkpoint did not say whether set_lr had chosen it. "
            "Call set_lr afterwards to keep your own.",
            stacklevel=2,
        )
    return saved


def saved_peak(state: Mapping[str, Any], facts: Mapping[str, Any]) -> float | None:
    """Returns the default peak of corrected decay in the run that saved a constant rate."""
    if state.get(record.PEAK_RATE) is not None:
        peak = Entry.of(record.PEAK_RATE, state[record.PEAK_RATE]).number()
        return checks.number(f"checkpoint entry {record.PEAK_RATE!r}", peak)
    rates = [float(facts[name]) for name in ("rate", "given_rate") if facts.get(name)]
    return max(rates, default=None)


def checked_scheduler_state(rate: float | lr.LRScheduler, saved: Any) -> dict[str, Any] | None:
    """Returns a copy of the saved state, if there is one for this rate, after trying it."""
    if saved is not None and not isinstance(saved, Mapping):
        raise Entry("LR_Scheduler", saved).mismatch("a dict", type(saved).__name__)
    if not saved:
        return None
    if not isinstance(rate, lr.LRScheduler):
        warnings.warn("the saved scheduler is ignored: this rate is constant", stacklevel=2)
        return None
    try:
        _twin(rate).set_state_dict(dict(saved))
    except (AssertionError, KeyError, RuntimeError, TypeError) as error:
        expected = f"the state of {type(rate).__name__}"
        raise Entry("LR_Scheduler", saved).mismatch(expected, list(saved)) from error
    return copy.deepcopy(dict(saved))


def _twin(scheduler: lr.LRScheduler) -> lr.LRScheduler:
    """Returns a copy to try a load on. A deep one would also copy what a lambda's owner holds."""
    twin = copy.copy(scheduler)
    for name, value in vars(scheduler).items():
        if isinstance(value, lr.LRScheduler):
            setattr(twin, name, _twin(value))
    return twin
