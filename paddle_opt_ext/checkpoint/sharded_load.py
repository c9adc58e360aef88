"""Loading a sharded checkpoint: the checks before Paddle fills the entries, and those after it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .. import formats
from ..common.errors import Unsupported
from ..common.request import Settings, State
from ..paddle_api import compat, discovery
from ..paddle_api.discovery import ShardedCall
from ..state.parameters import Slot
from . import folders, load, muon_version, rates, record
from .check import Checked, check_dtype, count_and_betas
from .conversion import converted
from .folders import RECORD
from .loans import Loan
from .read import Entry, Saved
from .routes import following_saved_routes
from .save import Run
from .sharded import Entries, HandedOut, fit_to_saved_rules
from .values import check_values


def begin(
    run: Run,
    entries: Entries,
    loans: Mapping[str, Loan],
    call: ShardedCall,
    may_drop_frozen: bool,
) -> None:
    """Readies entries for a call of `dist.load_state_dict`, or raises before it fills any.

    `loans` has those that the call was given, by the keys that they have there.
    """
    saved = folders.read_metadata(*call.checkpoint)
    if saved is None:  # which Paddle reports
        return
    if not call.maps_keys:
        if all(key == loan.key for key, loan in loans.items()):
            idle = fit_to_saved_rules(run, entries, saved)
            if idle and call.metadata:  # Paddle passes over a key that has no parts
                for described in (saved, call.metadata.state_dict_metadata):
                    described.update({key: [] for key in idle})
            if not may_drop_frozen:
                folders.check_frozen(run, entries.keys, saved, call.state_dict)
        _check_present(loans, saved, call.path)
        saved = {key: parts for key, parts in saved.items() if parts}
        folders.check_shapes({key: loan.entry for key, loan in loans.items()}, saved)
    if entries.has_stock_keys:
        muon_version.to_resume_with(run.inventory, {})  # which raises if one is needed

    for key, loan in loans.items():
        loan.asked_from = call.checkpoint
        if key in saved and loan.key.endswith(RECORD):
            loan.make_blank(*saved[key][0].local_shape)
        elif key in saved:
            loan.take_dtype(saved[key][0].dtype)


def refuse_skipped_weights(run: Run) -> None:
    """Raises if a Trainer is about to make its bfloat16 weights from masters that lack their bits.

    Under V2 it does so in place of loading them, unless `use_in_trainer` has told it not to.
    """
    trainer = next(discovery.callers_running("_load_flex_checkpoint"), None)
    if trainer is None or not (trainer.args.bf16 and run.inventory.adapter.releases_weights):
        return
    for slot in run.trained:
        master = run.inventory.store.get(slot).get("master")
        if slot.state and slot.dtype == "bfloat16" and not formats.is_plain_master(master):
            raise Unsupported(
                "this Trainer has not loaded the bfloat16 weights, and would make them from "
                "float32 masters, which this optimizer does not keep. Resume with "
                "use_in_trainer(trainer, ...) in place of an optimizer that you build."
            )


def has_arrived(entries: Entries) -> bool:
    """Returns whether anything shows that the entries were loaded into."""
    if any(loan.asked_from is not None for loan in entries.loans.values()):
        return True
    return any(each.was_filled for each in entries.handed_out)


def finish(run: Run, entries: Entries) -> load.Loaded:
    """Checks what may have been loaded into the entries, and returns it in our formats.

    It raises for state that is damaged, or that comes from the wrong checkpoint.
    """
    inventory = run.inventory
    slots = [each.slot for each in entries.handed_out]
    settings = dict(zip(slots, inventory.settings_of(slots, run.groups)))
    filled: dict[Slot, Checked] = {}
    unfilled: dict[Slot, Checked] = {}
    for each in entries.handed_out:
        for name, loan in each.loans.items():
            if name != RECORD:
                loan.take_back()
        saved = _as_saved(run, each)
        checked = _if_filled(each, saved, settings[each.slot])
        if checked is not None:
            filled[each.slot] = checked
        elif each.has_stock_keys:  # its copies may have been filled all the same
            unfilled[each.slot] = Checked(saved, each.slot.state["step"].item(), {})

    findings = check_values({slot: each.saved for slot, each in filled.items()}, settings)
    for fault in findings.faults.values():
        raise fault
    filled = load.restarted_if_zeroed(filled, findings)
    records = {slot: each.saved.record for slot, each in filled.items() if each.saved.record}
    any_record = next(iter(records.values()), {})
    rate = rates.resumed_constant(run, any_record)

    saved_by = any_record.get("rule", inventory.algorithm.name)
    is_foreign = entries.has_stock_keys or saved_by != inventory.algorithm.name
    states = _in_our_formats(run, filled | unfilled, is_foreign)
    if not entries.fit_a_folder:
        _follow_saved_splits(run, records, any_record)
    noise_keys = {slot: facts["noise_key"] for slot, facts in records.items()}
    saved_betas = {slot: each.betas for slot, each in filled.items()}
    peak = rates.saved_peak({}, any_record)
    version = muon_version.to_resume_with(inventory, any_record) if any_record else None
    return load.Loaded(load.LoadReport(), states, noise_keys, rate, peak, saved_betas, (), version)


def _check_present(loans: Mapping[str, Loan], saved: folders.Metadata, path: object) -> None:
    missing = [key for key in loans if key not in saved]
    if missing:
        raise Unsupported(
            f"the checkpoint in {path} has no entry {missing[0]!r}. If it was saved in other "
            "formats or by stock Paddle, pass the folder to sharded_state_dict as saved_at. A "
            "parameter that was never trained there must be frozen for the load."
        )


def _as_saved(run: Run, handed_out: HandedOut) -> Saved:
    """Returns the entries as they are now, with the record if one has been loaded."""
    slot = handed_out.slot
    tensors = dict(handed_out.state)
    for name, loan in handed_out.loans.items():
        if name.endswith("_pow_acc_0"):
            tensors[name.removesuffix("_0")] = loan.owner
    entries = {role: Entry(f"{slot.label}.{role}", tensor) for role, tensor in tensors.items()}
    return Saved(slot.name, _loaded_record(run, handed_out), entries)


def _loaded_record(run: Run, handed_out: HandedOut) -> dict[str, Any]:
    """Returns the checkpoint's record, after checking it, or nothing if none has come."""
    if handed_out.has_stock_keys or not handed_out.was_filled:
        return {}
    entry = handed_out.loans[RECORD].entry
    text = entry.local_tensor.numpy()
    if not text.any():  # the load has failed
        return {}
    found = record.decode(entry.key, text, ["rule", "blocks", "entries"])
    expected = {name: handed_out.facts[name] for name in ("rule", "blocks", "entries")}
    dropped = tuple(f"{name}_" for name in run.inventory.algorithm.gapless)
    found["entries"] = [
        name
        for name in found["entries"]
        if name in expected["entries"] or not name.startswith(dropped)
    ]
    if found["rule"] in run.inventory.algorithm.also_loads:
        del expected["rule"], expected["blocks"]  # it has a number for each element
    for name, value in expected.items():
        if found[name] != value:
            raise Unsupported(
                f"the state loaded for {handed_out.slot.label} does not fit: expected {name} "
                f"{value}, found {found[name]}. Resume with the optimizer that saved "
                "it, and give sharded_state_dict the folder as saved_at."
            )
    return found


def _if_filled(handed_out: HandedOut, saved: Saved, settings: Settings) -> Checked | None:
    """Returns the state with its step count, or None if nothing shows that it was loaded."""
    if not (handed_out.was_filled if handed_out.has_stock_keys else saved.record):
        return None
    first = next((f"{buffer.name}_0" for buffer in settings.buffers), None)
    if first in handed_out.loans:  # its dtype is not the saved one if Paddle has mapped its key
        loaded = handed_out.loans[first].entry
        check_dtype(saved.record, Entry(loaded.key, loaded.local_tensor))
    return Checked(saved, *count_and_betas(saved, settings))


def _in_our_formats(
    run: Run, checked: Mapping[Slot, Checked], is_foreign: bool
) -> dict[Slot, State]:
    """Returns each parameter's state. What was loaded into its own tensors is not copied."""
    states: dict[Slot, State] = {}
    to_convert = {}
    for slot, each in checked.items():
        own = run.inventory.store.get(slot)
        entries = each.saved.entries
        roles = [role for role in entries if not role.endswith("_pow_acc")]
        if each.saved.has_old_code or any(entries[r].value is not own.get(r) for r in roles):
            to_convert[slot] = each
        elif each.steps == own["step"].item():
            states[slot] = own
        else:
            states[slot] = own | {"step": compat.full([1], each.steps, "int64", own["step"].place)}
    return states | converted(run.inventory, run.groups, to_convert, is_foreign)


def _follow_saved_splits(
    run: Run, records: Mapping[Slot, Mapping[str, Any]], any_record: Mapping[str, Any]
) -> None:
    """Keeps what an earlier release's routes differ in, although the entries are the same."""
    whole = {slot: facts for slot, facts in records.items() if not slot.piece.slice}
    with following_saved_routes(run.inventory, whole, {}, any_record):
        pass
