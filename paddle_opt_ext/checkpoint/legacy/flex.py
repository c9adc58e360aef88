"""Going on with the routes of a flex folder that an earlier release saved."""

from __future__ import annotations

import paddle

from ...paddle_api import compat
from ...paddle_api.discovery import ShardedCall
from ...state.parameters import Slot
from ...state.store import entry_name
from .. import folders, record
from ..entry_links import RECORD, Entries, Part
from ..folders import Folder, Metadata
from ..save import RankView
from .routes import Record, following_saved_routes, is_guess


def fit_to_folder(view: RankView, keys: dict[Slot, str], folder: Folder, saved: Metadata) -> None:
    """Takes the folder's routes where the router has had to guess, and raises for other buffers."""
    inventory = view.inventory
    buffers = folders.saved_buffers(view, keys, saved)
    has_guesses = any(is_guess(inventory.router, slot) for slot in inventory.registry.slots)
    records = _read_records(folder, keys, saved) if has_guesses else {}
    records = records or {slot: {"entries": names} for slot, names in buffers.items()}
    with following_saved_routes(inventory, records):
        folders.check_buffers(view, buffers)
    for slot in view.slots if has_guesses and inventory.is_fresh else ():
        inventory.store.drop(slot)  # a Trainer has made it for the other routes


def fit_to_saved_rules(
    view: RankView, entries: Entries, saved: Metadata, call: ShardedCall
) -> None:
    """Gives Muon what an earlier release gave it, in entries that were made without the folder.

    AdamW's entries of those parameters are then idle. It raises for any other difference.
    """
    inventory = view.inventory
    buffers = folders.saved_buffers(view, entries.keys, saved)
    muons = {slot: {"entries": names} for slot, names in buffers.items() if "moment2" not in names}
    with following_saved_routes(inventory, muons):
        folders.check_buffers(view, buffers)
    idle = set()
    for each in entries.handed_out:
        if "moment2" in each.state and inventory.route(each.slot).matrices:
            for names in (each.state, each.links, each.witnesses):
                for name in [name for name in names if name.startswith(("moment2", "beta"))]:
                    idle.add(f"{entries.keys[each.slot]}.{name}")
                    del names[name]
            each.facts["entries"] = sorted(entry_name(*pair) for pair in each.state.items())
            own = inventory.store.get(each.slot)
            inventory.store.set(each.slot, {k: v for k, v in own.items() if "moment2" not in k})
    if call.metadata:  # Paddle passes over a key that has no parts
        for described in (saved, call.metadata.state_dict_metadata):
            described.update({key: [] for key in idle})


def _read_records(folder: Folder, keys: dict[Slot, str], saved: Metadata) -> dict[Slot, Record]:
    """Returns the records that the folder has of those parameters. Every rank must call it."""
    entries = {}
    for key, parts in saved.items():
        if key.endswith(f".{RECORD}"):
            text = compat.zeros(list(parts[0].local_shape), "uint8", compat.host_place())
            entries[key] = Part.replicated(text).as_entry(key, text)
    if entries:  # Paddle reads whole files, which without `offload` would land on the device
        paddle.distributed.load_state_dict(dict(entries), str(folder), offload=True)
    slots = {f"{key}.{RECORD}": slot for slot, key in keys.items()}
    return {
        slots[key]: record.decode(key, compat.to_numpy(entry.local_tensor), ["rule"])
        for key, entry in entries.items()
        if key in slots
    }
