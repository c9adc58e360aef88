"""Handing out the entries of a sharded ("flex") checkpoint, which can be loaded on other ranks.

They go by the model's structured names. The same entries serve to save and to load, for Paddle
loads by filling them in place. sharded_load.py has what comes before and after that.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Union

from .. import formats
from ..common.errors import Unsupported
from ..common.request import Settings
from ..paddle_api import compat
from ..state.inventory import Inventory
from ..state.parameters import NAMESAKE, Slot
from ..state.store import entry_name
from . import folders, record, save
from .entry_links import RECORD, Entries, EntryLink, HandedOut, Layout, Part
from .folders import Folder, Metadata
from .legacy.flex import fit_to_folder

Folders = Union[Folder, Sequence[Folder]]  # of several, the first has all but the masters


def hand_out(
    view: save.RankView, model: Mapping[str, Any], stock_keys: bool, saved_at: Folders | None
) -> Entries:
    """Returns the entries of this rank's state, made to fit the checkpoint in `saved_at` if any."""
    keys = _keys_of(view.inventory, model)
    saved: Metadata = {}
    if saved_at is not None:
        paths = [saved_at] if isinstance(saved_at, (str, os.PathLike)) else saved_at
        for folder in paths:
            saved |= folders.saved_entries(folder)
        stock_keys = not any(key.endswith(f".{RECORD}") for key in saved)
        fit_to_folder(view, keys, paths[0], saved)
        # The saved state of parameters that are frozen now needs a place to be loaded into.
        buffers = folders.saved_buffers(view, keys, saved)
        for slot in view.slots:
            was_trained = slot in buffers or f"{keys.get(slot)}.step_0" in saved
            if was_trained and slot.param.stop_gradient and not slot.state:
                view.inventory.ensure_state(slot, view.groups)
    view.inventory.is_fresh = False

    handed_out = []
    for slot, (_, settings, steps) in save.started_parameters(view).items():
        if slot.piece.slice and not slot.piece.slice.elements:  # it is all padding
            continue
        check_supported(slot, settings)
        key = keys.get(slot, "")
        if key not in model:
            raise Unsupported(f"parameter {slot.label} is not in the model's sharded state dict")
        layout = Layout(slot.piece, model[key])
        each = _hand_out_one(view, slot, settings, steps, key, layout, stock_keys, saved)
        handed_out.append(each)
    links = {link.key: link for each in handed_out for link in each.links.values()}
    folders.check_shapes({key: link.entry for key, link in links.items()}, saved)
    return Entries(handed_out, links, keys, stock_keys, fit_a_folder=saved_at is not None)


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


def _hand_out_one(
    view: save.RankView,
    slot: Slot,
    settings: Settings,
    steps: int,
    key: str,
    layout: Layout,
    stock_keys: bool,
    saved: Metadata,
) -> HandedOut:
    inventory = view.inventory
    state = inventory.store.get(slot)
    if formats.weight_format(settings.weights).adds_precision and compat.has_storage(slot.weight):
        state = inventory.ensure_state(slot, view.groups)  # a loaded master has yet to be converted
    small = save.SmallEntries()
    small.add_powers(settings, steps, prefix="")
    own_blocks = record.listed(settings.blocks) or []
    saved_settings = folders.other_settings(view, slot, key, saved)
    if saved_settings is not None:
        settings = saved_settings
        check_supported(slot, settings)
        state = folders.blank_state(view, slot, settings)
    lacks_master = saved and f"{key}.w_0" not in saved  # the wrapper's own then stays
    stored = state if lacks_master else state | save.kept_by_wrapper(slot)

    facts = {
        "rule": inventory.algorithm.name,
        "blocks": own_blocks,
        "entries": sorted(entry_name(role, tensor) for role, tensor in stored.items()),
        **save.carried_facts(inventory, settings, state),
        **view.facts,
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
    links = {name: EntryLink(f"{key}.{name}", part, may_copy) for name, part in parts.items()}
    watched = [*not_state, "step_0"] if saved_settings else not_state
    witnesses = {name: links[name].present_bytes() for name in watched}
    return HandedOut(slot, settings, state, links, facts, witnesses)
