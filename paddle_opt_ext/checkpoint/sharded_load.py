"""Loading a sharded checkpoint: the checks before Paddle fills the entries, and those after it."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from .. import formats
from ..common.errors import Unsupported
from ..paddle_api import compat, discovery
from ..paddle_api.discovery import ShardedCall
from ..state.store import entry_name
from . import folders, load, record
from .check import Checked, check, check_dtype
from .conversion import converted
from .entry_links import RECORD, Entries, HandedOut, WatchedEntry
from .legacy.flex import fit_to_saved_rules
from .legacy.routes import following_saved_routes
from .pending import Loads
from .read import Entry, Saved
from .save import RankView, read_counts
from .sharded import hand_out


class ShardedLoad:
    """A `sharded_state_dict()`, which `dist.load_state_dict` may have filled."""

    def __init__(self, loads: Loads, model: Mapping[str, Any], entries: Entries) -> None:
        self._loads = weakref.ref(loads)
        self._model = dict(model)
        self._entries = entries
        self._was_taken_back = False

    def has_arrived(self) -> bool:
        if any(link.asked_from is not None for link in self._entries.links.values()):
            return True
        return any(each.was_filled for each in self._entries.handed_out)

    def prepare(self, loads: Loads) -> load.Loaded | None:
        """Gives what the entries hold to the check and the conversion that every load has."""
        if self._was_taken_back and not self.has_arrived():
            return None  # the state may have been changed since, and old copies would undo that
        view, entries = loads.view(), self._entries
        found, unfilled = {}, {}
        for each in entries.handed_out:
            saved = _taken_back(view, each)
            if each.was_filled if entries.has_stock_keys else saved.record:
                found[each.slot] = saved
            elif entries.has_stock_keys:  # its copies may have been filled all the same
                unfilled[each.slot] = saved
        settings = view.inventory.settings_of(list(unfilled), view.groups)
        counts = read_counts([slot.state["step"] for slot in unfilled])
        unchecked = {
            slot: Checked(saved, own, steps, betas={})
            for (slot, saved), own, steps in zip(unfilled.items(), settings, counts)
        }

        records = {slot: each.record for slot, each in found.items()}
        facts = next(iter(records.values()), {})
        # Entries that were made without the folder may be equal under an earlier release's routes.
        routes = ({}, {}) if entries.fit_a_folder else (records, facts)
        with following_saved_routes(view.inventory, *routes):
            checked, _ = check(view, found, strict=True)
            rates = load.resumed_rates(view, {}, facts)
            version = load.resumed_muon_version(view, {}, facts) if facts else None
            states = converted(view.inventory, checked | unchecked, facts, entries.has_stock_keys)
        self._was_taken_back = True
        return load.Loaded(states, checked, *rates, version)

    def on_use(self, key: str) -> None:
        """Readies the entries if Paddle has just begun to save or to load them."""
        call, loads = discovery.sharded_call(), self._loads()
        if call is None or loads is None:
            return
        if loads.pending is not self or (self._entries.fit_a_folder and not call.is_load):
            self._renew(loads)
        if not call.is_load:
            folders.set_metadata_aside(*call.checkpoint)
        elif self._entries.links[key].asked_from != call.checkpoint:
            self._check_folder(loads, call)

    def _renew(self, loads: Loads) -> None:
        """Makes the entries that the user has stand for the state as it is now."""
        earlier = self._entries
        with loads.settled() as view:
            entries = hand_out(view, self._model, earlier.has_stock_keys, None)
            gone = earlier.links.keys() - entries.links.keys()
            if gone:
                raise Unsupported(
                    f"entry {min(gone)!r} is out of date: call sharded_state_dict again"
                )
            for key, link in earlier.links.items():
                entries.links[key].take_place_of(link)
            self._entries, self._was_taken_back = entries, False
            loads.pending = self

    def _check_folder(self, loads: Loads, call: ShardedCall) -> None:
        """Readies entries for a call of `dist.load_state_dict`, or raises before it fills any."""
        view, entries = loads.view(), self._entries
        links = {  # those that the call was given, by the keys that they have there
            key: entries.links[entry.first_key]
            for key, entry in call.state_dict.items()
            if isinstance(entry, WatchedEntry) and entry.on_use == self.on_use
        }
        saved = folders.read_metadata(*call.checkpoint)
        if saved is None:  # which Paddle reports
            return
        if not call.maps_keys:
            if all(key == link.key for key, link in links.items()):
                fit_to_saved_rules(view, entries, saved, call)
                if not loads.may_drop_frozen_state:
                    folders.check_frozen(view, entries.keys, saved, call.state_dict)
            missing = [key for key in links if key not in saved]
            if missing:
                raise Unsupported(
                    f"the checkpoint in {call.path} has no entry {missing[0]!r}. If it was saved "
                    "in other formats or by stock Paddle, pass the folder to sharded_state_dict "
                    "as saved_at. A parameter that was never trained there must be frozen for the "
                    "load."
                )
            saved = {key: parts for key, parts in saved.items() if parts}
            folders.check_shapes({key: link.entry for key, link in links.items()}, saved)
        if entries.has_stock_keys:
            load.resumed_muon_version(view, {}, {})  # which raises if one is needed

        for key, link in links.items():
            link.asked_from = call.checkpoint
            if key in saved and link.key.endswith(RECORD):
                link.make_blank(*saved[key][0].local_shape)
            elif key in saved:
                link.take_dtype(saved[key][0].dtype)


def _taken_back(view: RankView, handed_out: HandedOut) -> Saved:
    """Returns one parameter's entries as they are now, with the record if one has been loaded."""
    slot, settings, links = handed_out.slot, handed_out.settings, handed_out.links
    entries = {
        role: Entry(f"{slot.label}.{entry_name(role, tensor)}", tensor)
        for role, tensor in handed_out.state.items()
    }
    for name, link in links.items():
        if name != RECORD:
            link.take_back()
        if name.endswith("_pow_acc_0"):
            entries[name.removesuffix("_0")] = Entry(f"{slot.label}.{name}", link.owner)
    facts = _loaded_record(view, handed_out)
    if facts:
        first = links.get(f"{settings.buffers[0].name}_0") if settings.buffers else None
        if first is not None:  # its dtype is not the saved one if Paddle has mapped its key
            check_dtype(facts, Entry(first.key, first.entry.local_tensor))
        facts.pop("dtype", None)
        # Paddle has cut the state to fit our entries.
        facts |= {"shape": slot.piece.state_shape, "location": slot.piece.location}
        facts |= {"entries": list(handed_out.state), "blocks": record.listed(settings.blocks)}
    return Saved(slot.name, facts, entries, is_lent=True)


def _loaded_record(view: RankView, handed_out: HandedOut) -> dict[str, Any]:
    """Returns the checkpoint's record, after checking it, or nothing if none has come."""
    if RECORD not in handed_out.links or not handed_out.was_filled:
        return {}
    entry = handed_out.links[RECORD].entry
    text = compat.to_numpy(entry.local_tensor)
    if not text.any():  # the load has failed
        return {}
    found = record.decode(entry.key, text, ["rule", "blocks", "entries"])
    expected = {name: handed_out.facts[name] for name in ("rule", "blocks", "entries")}
    dropped = tuple(f"{name}_" for name in view.inventory.algorithm.gapless)
    found["entries"] = [
        name
        for name in found["entries"]
        if name in expected["entries"] or not name.startswith(dropped)
    ]
    if found["rule"] in view.inventory.algorithm.also_loads:
        del expected["rule"], expected["blocks"]  # it has a number for each element
    for name, value in expected.items():
        if found[name] != value:
            raise Unsupported(
                f"the state loaded for {handed_out.slot.label} does not fit: expected {name} "
                f"{value}, found {found[name]}. Resume with the optimizer that saved "
                "it, and give sharded_state_dict the folder as saved_at."
            )
    return found


def refuse_skipped_weights(view: RankView) -> None:
    """Raises if a Trainer is about to make its bfloat16 weights from masters that lack their bits.

    Under V2 it does so in place of loading them, unless `use_in_trainer` has told it not to.
    """
    trainer = next(discovery.callers_running("_load_flex_checkpoint"), None)
    if trainer is None or not (trainer.args.bf16 and view.inventory.adapter.releases_weights):
        return
    for slot in view.trained:
        master = view.inventory.store.get(slot).get("master")
        if slot.state and slot.dtype == "bfloat16" and not formats.is_plain_master(master):
            raise Unsupported(
                "this Trainer has not loaded the bfloat16 weights, and would make them from "
                "float32 masters, which this optimizer does not keep. Resume with "
                "use_in_trainer(trainer, ...) in place of an optimizer that you build."
            )
