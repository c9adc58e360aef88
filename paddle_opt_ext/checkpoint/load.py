"""Loading a checkpoint: first check and convert everything, then put it in place."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import checks
from ..distributed import dist_tensors
from ..engine.parameters import Slot
from ..engine.step import Engine
from ..paddle_api import compat
from ..request import State
from . import format1, record
from .check import check_rate, check_state
from .conversion import converted
from .match import match
from .read import Entry, Saved, read
from .save import Run


@dataclass
class LoadReport:
    """What `set_state_dict` left out.

    With strict=True only `missing` can have entries, for a checkpoint of stock Paddle.

    Attributes:
        missing: Parameters, or the scheduler, of which the checkpoint has nothing.
        unexpected: Entries that belong to no parameter.
        mismatched: For each parameter or scheduler whose saved state does not fit, the reason.
    """

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: dict[str, str] = field(default_factory=dict)


class Loaded(NamedTuple):
    """A checkpoint that is checked and converted, but not yet in the optimizer."""

    report: LoadReport
    states: dict[Slot, State]  # an empty one resets its parameter
    noise_keys: dict[Slot, int]
    rate: dict[str, Any] | float | None = None  # a scheduler's state, or the constant
    peak_rate: float | None = None

    def commit(self, engine: Engine) -> None:
        """It allocates nothing, and may be repeated."""
        engine.validate, engine.is_fresh = True, False
        for slot, state in self.states.items():
            if engine.config.capturable:
                state = _into_old_storage(engine.store.get(slot), state)
            engine.store.set(slot, state)
        for slot, key in self.noise_keys.items():
            slot.noise_key = key


def prepare(run: Run, state: Mapping[str, Any], strict: bool) -> Loaded:
    engine, rule = run.engine, run.engine.config.rule
    saved, unused = read(state, engine.store.prefix, rule)
    if strict and run.slots and not saved:
        raise ValueError(
            f"the checkpoint has no optimizer state: expected entries such as "
            f"'{run.slots[0].name}_{rule.declared[0].name}_0', "
            f"found {list(state)[:3] or 'an empty dict'}"
        )
    # Under sharding, the entries of other ranks' parameters are known, and passed over.
    own = {slot.origin or slot for slot in run.slots}
    others = [slot for slot in engine.registry.slots if slot not in own]
    for slot in others:
        engine.inspect(slot)
    slots = sorted(run.slots + others, key=lambda slot: slot.position)
    pairs, local = match(saved, slots, strict) if saved else {}, set(run.slots)
    report = LoadReport(unexpected=unused + [each.label for each in saved if each not in pairs])
    found = {slot: each for each, slot in pairs.items() if slot in local}

    kept = dict(rule.kept)
    try:
        # Of a sliced parameter, not every rank's file has a record, and all must agree.
        format1.keep_blocks(
            engine, {s: each.record for s, each in found.items() if not s.piece.slice}
        )
        return _prepared(run, state, strict, found, saved[0].record if saved else None, report)
    except BaseException:
        if rule.kept != kept:
            rule.kept.clear()
            rule.kept.update(kept)
            for slot in found:
                slot.settings = None
        raise


def _prepared(
    run: Run,
    state: Mapping[str, Any],
    strict: bool,
    found: dict[Slot, Saved],
    first: dict[str, Any] | None,
    report: LoadReport,
) -> Loaded:
    """`first` is the checkpoint's first record, which is empty in stock Paddle's."""
    (engine, local, groups, _), rule = run, run.engine.config.rule
    steps: dict[Slot, int] = {}
    for slot, each in found.items():
        if each.entries and not (slot.adapter.group or compat.has_storage(slot.param)):
            raise ValueError(f"parameter {slot.label} has no storage: initialize it before loading")
        settings = each.entries and engine.settings(slot, groups)
        with _reporting(report, slot.label, strict):
            steps |= {slot: check_state(rule, each, slot, settings)} if settings else {}

    absent = [slot for slot in local if slot not in found]
    lacking = [slot.label for slot in absent if not slot.param.stop_gradient]
    # Stock Paddle saves nothing for a parameter that has had no gradient yet.
    report.missing, rate = lacking[:] if first else [], None
    with _reporting(report, "LR_Scheduler", strict):
        constant = (first or {}).get("rate")
        rate = check_rate(run.rate, state.get("LR_Scheduler"), constant, report.missing)
    if strict and (report.unexpected or report.missing):
        faults = [f"entry {key!r} belongs to no parameter" for key in report.unexpected[:3]]
        faults += [f"there is no entry for {label}" for label in report.missing[:3]]
        raise ValueError(f"the checkpoint does not fit: {'; '.join(faults)}. See strict=False.")
    if lacking and not first:
        report.missing[:0] = lacking
        if strict:
            warnings.warn(
                f"the checkpoint has no state for {len(lacking)} of the trainable parameters, such "
                f"as {lacking[0]}. They start afresh.",
                stacklevel=4,
            )
    peak = state.get(record.PEAK_RATE)
    if peak is not None:
        peak = Entry.of(record.PEAK_RATE, peak).number()
        peak = checks.number(f"checkpoint entry {record.PEAK_RATE!r}", peak)

    for slot in steps if engine.is_fresh and not engine.config.capturable else ():
        if compat.has_storage(slot.weight):
            engine.store.drop(slot)  # zeros, which need not take room beside the new state
    is_foreign = first.get("rule") != rule.name if first else "format_version" not in state
    states = converted(engine, groups, {s: (found[s], steps[s]) for s in steps}, is_foreign)
    states |= {slot: {} for slot, each in found.items() if not each.entries}
    states |= {slot: {} for slot in absent if strict}
    keys = {slot: found[slot].record["noise_key"] for slot in steps if found[slot].record}
    return Loaded(report, states, keys, rate, peak)


@contextlib.contextmanager
def _reporting(report: LoadReport, label: str, strict: bool) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if strict:
            raise
        report.mismatched[label] = str(error)


def _into_old_storage(old: State, new: State) -> State:
    """A captured graph holds the addresses of the state."""
    kept = {r: t for r, t in old.items() if r not in new or t.dtype == new[r].dtype}
    kept = {r: t for r, t in kept.items() if r in new or r == "master" or not new}
    for role, tensor in kept.items():
        if role in new:
            compat.overwrite(dist_tensors.local(tensor), dist_tensors.local(new[role]))
        else:
            dist_tensors.local(tensor).zero_()  # a master of zeros leaves it to the parameter
    return {**new, **kept}
