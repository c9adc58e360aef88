"""Loading a checkpoint: first read, match, check and convert all of it, then put it in place."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import paddle.distributed as dist
from paddle.optimizer.lr import LRScheduler

from .. import formats
from ..common.errors import Unsupported
from ..common.request import State
from ..distributed import dist_tensors
from ..paddle_api import compat
from ..state.inventory import Inventory
from ..state.parameters import Slot
from . import betas, muon_version, rates
from .betas import Betas
from .check import Checked, check_state
from .conversion import converted
from .match import match
from .read import Entry, Saved, read
from .routes import following_saved_routes
from .save import Run
from .values import Findings, check_values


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


class Loaded(NamedTuple):
    """A checkpoint that is checked and converted, but not yet in the optimizer."""

    report: LoadReport
    states: dict[Slot, State]  # an empty one resets its parameter
    noise_keys: dict[Slot, int]
    rate: dict[str, Any] | float | None = None  # a scheduler's state, or the constant
    peak_rate: float | None = None
    betas: Mapping[Slot, Betas] = {}  # that the moments were made with
    unsaved: Sequence[Slot] = ()  # which the next step must not have a gradient for
    muon_version: int | None = None

    def commit(self, inventory: Inventory) -> None:
        """Puts the state in place. That allocates nothing, so it cannot fail half way."""
        inventory.is_validated = False
        inventory.is_fresh = False
        for slot, state in self.states.items():
            kept = slot.adapter.kept_master(slot.param)
            if kept is not None and formats.is_plain_master(state.get("master")):
                compat.overwrite(kept, state["master"])
                state = {role: tensor for role, tensor in state.items() if role != "master"}
            if inventory.config.capturable:
                state = _into_old_storage(inventory.store.get(slot), state)
            inventory.store.set(slot, state)
        inventory.set_noise_keys(self.noise_keys)
        muon_version.take(inventory, self.muon_version)


def prepare(run: Run, state: Mapping[str, Any], strict: bool) -> Loaded:
    """Returns the checkpoint ready to commit, or raises and leaves the optimizer as it was.

    The caller must commit it, because the router already follows the checkpoint's layouts.
    """
    inventory = run.inventory
    saved, unused_keys = read(state, inventory.store.prefix, inventory.algorithm)
    if strict and not saved:
        _refuse_empty(run, state)
    report = LoadReport(unexpected=unused_keys)
    found = _find_owners(run, saved, strict, report)
    run_facts = saved[0].record if saved else {}  # every record names the rule and the rate
    is_stock = not run_facts

    # Of a sliced parameter, not every rank's file has a record, and all ranks must agree.
    records = {slot: each.record for slot, each in found.items() if not slot.piece.slice}
    buffers = {slot: _roles_with_values(found[slot]) for slot in records if not records[slot]}
    with following_saved_routes(inventory, records, buffers, _with_state(saved)):
        checked = _check_each(run, found, strict, report)
        unsaved = [slot for slot in run.slots if slot not in found]
        trainable = [slot for slot in unsaved if not slot.param.stop_gradient]
        if not is_stock:
            report.missing += [slot.label for slot in trainable]
        rate = _checked_rate(run, state, run_facts, strict, report)
        peak_rate = rates.saved_peak(state, run_facts)
        if strict:
            _refuse_leftovers(report)
        version = _muon_version(inventory, state, saved) if checked else None
        gaps = []
        if is_stock and inventory.algorithm.declared:
            report.missing[:0] = [slot.label for slot in trainable]
            gaps = _gaps_among(found, trainable) if strict else []

        _free_initial_state(inventory, checked)
        is_foreign = _is_foreign(inventory, state, run_facts)
        states = converted(inventory, run.groups, checked, is_foreign)

    states |= {slot: {} for slot, each in found.items() if not each.entries}
    if strict:
        states |= {slot: {} for slot in unsaved}
    noise_keys = {slot: found[slot].record["noise_key"] for slot in checked if found[slot].record}
    saved_betas = {slot: each.betas for slot, each in checked.items()}
    return Loaded(report, states, noise_keys, rate, peak_rate, saved_betas, gaps, version)


def under_present_betas(run: Run, saved: Mapping[Slot, Betas]) -> Loaded:
    """Returns the state of those parameters whose moments were made with other betas, rescaled."""
    slots = [slot for slot in run.slots if slot in saved and slot.state]
    states, present = {}, {}
    for slot, settings in zip(slots, run.inventory.settings_of(slots, run.groups)):
        if betas.of_settings(settings) != saved[slot]:
            present[slot] = betas.of_settings(settings)
            states[slot] = betas.rescaled(run.inventory, slot, settings, saved[slot])
    return Loaded(LoadReport(), states, {}, betas=present)


def _with_state(saved: list[Saved]) -> Mapping[str, Any]:
    """Returns any record of a parameter that has state."""
    return next((each.record for each in saved if each.entries), {})


def _muon_version(inventory: Inventory, state: Mapping[str, Any], saved: list[Saved]) -> int | None:
    key = muon_version.KEY
    facts = {key: Entry.of(key, state[key]).number()} if key in state else _with_state(saved)
    return muon_version.to_resume_with(inventory, facts)


def _roles_with_values(saved: Saved) -> list[str]:
    return [role for role, entry in saved.entries.items() if entry.value is not None]


def _refuse_empty(run: Run, state: Mapping[str, Any]) -> None:
    """Raises, unless stock Paddle would have had nothing to save either."""
    buffers = run.inventory.algorithm.declared
    if run.slots and buffers:
        raise Unsupported(
            f"the checkpoint has no optimizer state: expected entries such as "
            f"'{run.slots[0].name}_{buffers[0].name}_0', "
            f"found {list(state)[:3] or 'an empty dict'}"
        )


def _find_owners(
    run: Run, saved: list[Saved], strict: bool, report: LoadReport
) -> dict[Slot, Saved]:
    """Returns the saved state of each local parameter that has any."""
    # Under sharding, the entries of other ranks' parameters are known, and passed over.
    own = {slot.whole for slot in run.slots}
    of_other_ranks = [slot for slot in run.inventory.registry.slots if slot not in own]
    for slot in of_other_ranks:
        run.inventory.refresh_slot(slot)
    slots = sorted(run.slots + of_other_ranks, key=lambda slot: slot.position)
    owners = match(saved, slots, strict) if saved else {}
    report.unexpected += [each.label for each in saved if each not in owners]
    local = set(run.slots)
    return {slot: each for each, slot in owners.items() if slot in local}


def _check_each(
    run: Run, found: dict[Slot, Saved], strict: bool, report: LoadReport
) -> dict[Slot, Checked]:
    slots = [slot for slot, saved in found.items() if saved.entries]
    for slot in slots:
        if not (slot.adapter.group or compat.has_storage(slot.param)):
            raise Unsupported(
                f"parameter {slot.label} has no storage: initialize it before loading"
            )
    settings = dict(zip(slots, run.inventory.settings_of(slots, run.groups)))
    checked = {}
    for slot in slots:
        with _reporting(report, slot.label, strict):
            checked[slot] = check_state(run.inventory.algorithm, found[slot], slot, settings[slot])

    findings = check_values({slot: found[slot] for slot in checked}, settings)
    for slot, fault in findings.faults.items():
        del checked[slot]
        with _reporting(report, slot.label, strict):
            raise fault
    return restarted_if_zeroed(checked, findings)


def restarted_if_zeroed(checked: dict[Slot, Checked], findings: Findings) -> dict[Slot, Checked]:
    """Returns the state with no steps counted, if no parameter has a second moment.

    The Trainers saved that under version 0.2.0. With its count, the next steps would be too large.
    """
    counted = {slot: each for slot, each in checked.items() if each.steps and each.betas}
    # One rank's part may well have had no gradients. Those Trainers saved no records.
    is_a_part = dist.get_world_size() > 1 and any(each.saved.record for each in counted.values())
    if "moment2" not in findings.all_zero or not counted or is_a_part:
        return checked
    warnings.warn(
        "the checkpoint has taken steps, but its second moment is zero everywhere. The optimizer "
        "goes on from these weights as if it were new.",
        stacklevel=2,
    )
    return checked | {slot: each._replace(steps=0) for slot, each in counted.items()}


def _checked_rate(
    run: Run, state: Mapping[str, Any], facts: Mapping[str, Any], strict: bool, report: LoadReport
) -> dict[str, Any] | float | None:
    """Returns the scheduler's state as a dict, the constant rate as a float, or None."""
    with _reporting(report, "LR_Scheduler", strict):
        scheduler_state = rates.checked_scheduler_state(run.rate, state.get("LR_Scheduler"))
        if not isinstance(run.rate, LRScheduler):
            return rates.resumed_constant(run, facts)
        if scheduler_state is None:
            report.missing.append("LR_Scheduler")
        return scheduler_state
    return None


@contextlib.contextmanager
def _reporting(report: LoadReport, label: str, strict: bool) -> Iterator[None]:
    """Unless the load is strict, turns a refusal into an entry of the report."""
    try:
        yield
    except Unsupported as refusal:
        if strict:
            raise
        report.mismatched[label] = str(refusal)


def _refuse_leftovers(report: LoadReport) -> None:
    faults = [f"entry {key!r} belongs to no parameter" for key in report.unexpected[:3]]
    faults += [f"there is no entry for {label}" for label in report.missing[:3]]
    if faults:
        raise Unsupported(f"the checkpoint does not fit: {'; '.join(faults)}. See strict=False.")


def _gaps_among(saved: Collection[Slot], unsaved: list[Slot]) -> list[Slot]:
    """Returns those of the parameters without state for which stock Paddle would refuse a step.

    It saves nothing for one that has had no gradient, and lets only those after the last saved one
    join in at once.
    """
    last = max((slot.position for slot in saved), default=-1)
    added = [slot for slot in unsaved if slot.position > last]
    if added:
        warnings.warn(
            f"the checkpoint has no state for the last {len(added)} of the trainable parameters, "
            f"from {added[0].label} on. They start afresh, as in stock Paddle.",
            stacklevel=2,
        )
    return [slot for slot in unsaved if slot.position < last]


def _free_initial_state(inventory: Inventory, checked: Mapping[Slot, Checked]) -> None:
    """Drops state that is still all zeros, so that it takes no room beside the new."""
    if inventory.is_fresh and not inventory.config.capturable:
        for slot in checked:
            if compat.has_storage(slot.weight):
                inventory.store.drop(slot)


def _is_foreign(inventory: Inventory, state: Mapping[str, Any], facts: Mapping[str, Any]) -> bool:
    """Returns whether another optimizer saved it. A rank without parameters must agree too."""
    if facts:
        return facts["rule"] != inventory.algorithm.name
    return "format_version" not in state


def _into_old_storage(old: State, new: State) -> State:
    """Returns the new state in the old tensors where it fits, for a CUDA graph holds those."""
    state = dict(new)
    for role, tensor in old.items():
        if role in new and tensor.dtype == new[role].dtype:
            compat.overwrite(dist_tensors.local(tensor), dist_tensors.local(new[role]))
            state[role] = tensor
        elif role not in new and (role == "master" or not new):
            dist_tensors.local(tensor).zero_()  # a master of zeros leaves it to the parameter
            state[role] = tensor
    return state
