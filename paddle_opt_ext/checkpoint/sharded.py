"""Handing out the entries of a sharded ("flex") checkpoint, which can be loaded on other ranks.

They go by the model's structured names. The same entries serve to save and to load, for Paddle
loads by filling them in place. sharded_load.py has what comes before and after that.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Union

from .. import formats
from ..common.errors import Unsupported
from ..common.request import Settings, State
from ..paddle_api import compat
from ..state.inventory import Inventory
from ..state.parameters import NAMESAKE, Slot
from ..state.store import entry_name
from . import folders, muon_version, record, save
from .folders import RECORD, Folder, Metadata
from .loans import Layout, Loan, Part
from .routes import following_saved_routes

Folders = Union[Folder, Sequence[Folder]]  # of several, the first has all but the masters


class HandedOut(NamedTuple):
    """One parameter's entries, which a load may have filled since they were handed out."""

    slot: Slot
    settings: Settings  # its own, or those of the saved formats
    state: State  # its own, or what stands for it under stock's keys or in the saved formats
    loans: dict[str, Loan]  # by the ends of their keys
    facts: dict[str, Any]  # of the record, which stock's keys leave out
    witnesses: dict[str, bytes]  # of the small entries that only a load into these can change

    @property
    def has_stock_keys(self) -> bool:
        return RECORD not in self.loans

    @property
    def was_filled(self) -> bool:
        """Whether a load has reached any of the witnesses."""
        loans = self.loans
        if any(loans[name].asked_from is not None for name in self.witnesses):
            return True
        return any(loans[name].present_bytes() != was for name, was in self.witnesses.items())


class Entries(NamedTuple):
    """All that one `sharded_state_dict()` has handed out."""

    handed_out: list[HandedOut]
    loans: dict[str, Loan]  # all of theirs, by key
    keys: dict[Slot, str]  # each parameter's in the model's sharded state dict
    has_stock_keys: bool
    fit_a_folder: bool  # whether they were made for the one in `saved_at`


def hand_out(
    run: save.Run, model: Mapping[str, Any], stock_keys: bool, saved_at: Folders | None
) -> Entries:
    """Returns the entries of this rank's state, made to fit the checkpoint in `saved_at` if any."""
    keys = _keys_of(run.inventory, model)
    saved: Metadata = {}
    if saved_at is not None:
        paths = [saved_at] if isinstance(saved_at, (str, os.PathLike)) else saved_at
        for folder in paths:
            saved |= saved_entries(folder)
        records = {key: parts for key, parts in saved.items() if key.endswith(f".{RECORD}")}
        stock_keys = not records
        _follow_saved_routes(run, keys, paths[0], records, saved)
        # The saved state of parameters that are frozen now needs a place to be loaded into.
        with_buffers = folders.saved_buffers(run, keys, saved)
        for slot in run.slots:
            was_trained = slot in with_buffers or f"{keys.get(slot)}.step_0" in saved
            if was_trained and slot.param.stop_gradient and not slot.state:
                run.inventory.ensure_state(slot, run.groups)
    run.inventory.is_fresh = False

    handed_out = []
    for slot, _, settings, steps in save.each_parameter(run):
        is_all_padding = slot.piece.slice and not slot.piece.slice.elements
        if settings is None or is_all_padding:
            continue
        check_supported(slot, settings)
        key = keys.get(slot, "")
        if key not in model:
            raise Unsupported(f"parameter {slot.label} is not in the model's sharded state dict")
        layout = Layout(slot.piece, model[key])
        handed_out.append(_hand_out_one(run, slot, settings, steps, key, layout, stock_keys, saved))
    loans = {loan.key: loan for each in handed_out for loan in each.loans.values()}
    folders.check_shapes({key: loan.entry for key, loan in loans.items()}, saved)
    return Entries(handed_out, loans, keys, stock_keys, fit_a_folder=saved_at is not None)


def saved_entries(folder: Folder) -> Metadata:
    """Returns what the checkpoint in `folder` says of its entries, without reading their values."""
    saved = folders.read_metadata(folder)
    if saved is None:
        raise Unsupported(f"there is no sharded checkpoint in {folder}")
    return saved


def check_supported(slot: Slot, settings: Settings) -> None:
    """Raises if the parameter's state cannot go into a sharded checkpoint."""
    if slot.flat:
        raise Unsupported(
            f"{slot.label} is a fused buffer, whose layout is lost: turn tensor fusion off, or "
            "save a state_dict() on each rank"
        )
    part = slot.piece.slice
    moments = formats.moment_format(settings.moments)
    if part and settings.buffers and part.spacing % moments.group_size:
        raise Unsupported(
            f"the slices of parameter {slot.label} cut through the groups of {moments.group_size} "
            f"elements of moment_format={moments.name!r}, which so cannot be resharded: use "
            "'bfloat16', or save a state_dict() on each rank"
        )


def _keys_of(inventory: Inventory, model: Mapping[str, Any]) -> dict[Slot, str]:
    """Returns each parameter's key in the model's sharded state dict."""
    # Of a tied weight's keys, Paddle uses the first in the alphabet.
    by_name = {model[key].local_tensor.name: key for key in sorted(model, reverse=True)}
    slots = [slot for slot in inventory.registry.slots if NAMESAKE not in slot.name]
    return {slot: by_name.get(slot.param.name) or slot.structured_name or "" for slot in slots}


def _follow_saved_routes(
    run: save.Run, keys: Mapping[Slot, str], folder: Folder, records: Metadata, saved: Metadata
) -> None:
    """Where the router has had to guess a parameter's layout, takes the checkpoint's."""
    inventory = run.inventory
    buffers = folders.saved_buffers(run, keys, saved)
    has_guesses = any(map(inventory.router.is_guess, inventory.registry.slots))
    read = folders.read_records(folder, records) if records and has_guesses else {}
    slots = {f"{key}.{RECORD}": slot for slot, key in keys.items()}
    own = {slots[key]: read[key] for key in read if key in slots}
    with following_saved_routes(inventory, own, {} if records else buffers, {}):
        folders.check_buffers(run, buffers)
        if has_guesses and inventory.is_fresh:
            for slot in run.slots:
                inventory.store.drop(slot)  # a Trainer has made it for the other routes


def fit_to_saved_rules(run: save.Run, entries: Entries, saved: Metadata) -> set[str]:
    """Gives Muon what an earlier release gave it, in entries that were made without the folder.

    Returns the keys of AdamW's entries that are now idle. It raises for any other difference.
    """
    inventory = run.inventory
    buffers = folders.saved_buffers(run, entries.keys, saved)
    muons = {slot: names for slot, names in buffers.items() if "moment2" not in names}
    with following_saved_routes(inventory, {}, muons, {}):
        folders.check_buffers(run, buffers)
    idle = set()
    for each in entries.handed_out:
        if "moment2" in each.state and inventory.route(each.slot).matrices:
            for names in (each.state, each.loans, each.witnesses):
                for name in [name for name in names if name.startswith(("moment2", "beta"))]:
                    idle.add(f"{entries.keys[each.slot]}.{name}")
                    del names[name]
            each.facts["entries"] = sorted(entry_name(*pair) for pair in each.state.items())
            own = inventory.store.get(each.slot)
            inventory.store.set(each.slot, {k: v for k, v in own.items() if "moment2" not in k})
    return idle


def _hand_out_one(
    run: save.Run,
    slot: Slot,
    settings: Settings,
    steps: int,
    key: str,
    layout: Layout,
    stock_keys: bool,
    saved: Metadata,
) -> HandedOut:
    inventory = run.inventory
    state = inventory.store.get(slot)
    if formats.weight_format(settings.weights).adds_precision and compat.has_storage(slot.weight):
        state = inventory.ensure_state(slot, run.groups)  # a loaded master has yet to be converted
    small = save.SmallEntries()
    small.add_powers(settings, steps, prefix="")
    own_blocks = record.listed(settings.blocks) or []
    saved_settings = folders.other_settings(run, slot, key, saved)
    if saved_settings is not None:
        settings = saved_settings
        check_supported(slot, settings)
        state = folders.blank_state(run, slot, settings)
    lacks_master = saved and f"{key}.w_0" not in saved  # the wrapper's own then stays
    stored = state if lacks_master else state | save.kept_by_wrapper(slot)

    facts = {
        "rule": inventory.algorithm.name,
        "blocks": own_blocks,
        "entries": sorted(entry_name(role, tensor) for role, tensor in stored.items()),
        **save.carried_facts(inventory, settings, state),
        **run.rate_facts,
        **muon_version.facts(inventory, run.groups),
    }
    if stock_keys:
        place = compat.host_place() if inventory.config.offload else compat.place_of(slot.weight)
        state = save.as_stock(slot, settings, state, place)
        parts = {entry_name(role, each): layout.elements(each) for role, each in state.items()}
    else:
        parts = {entry_name(*pair): layout.part(*pair, settings) for pair in stored.items()}
        small.add(RECORD, record.as_bytes(facts), "uint8")
    not_state = {name: Part.replicated(tensor) for name, tensor in small.tensors().items()}
    parts |= not_state

    may_copy = not inventory.config.capturable  # or a graph's replays would leave the copy behind
    loans = {name: Loan(f"{key}.{name}", part, may_copy) for name, part in parts.items()}
    watched = [*not_state, "step_0"] if saved_settings else not_state
    witnesses = {name: loans[name].present_bytes() for name in watched}
    return HandedOut(slot, settings, state, loans, facts, witnesses)
