"""Sharded ("flex") checkpoints, which `dist.load_state_dict` can load on other ranks.

Their entries go by the model's structured names. The same entries serve to save and to load, for
Paddle loads by filling them in place. It tells nobody, so `finish_loads` looks before a step.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Union

import paddle
import paddle.distributed as dist
from paddle import Tensor

from .. import formats
from ..common.errors import Unsupported
from ..common.request import FLOAT_DTYPES, Settings, State, is_scale_role
from ..engine.inventory import Inventory
from ..engine.parameters import Slot
from ..engine.state import entry_name
from ..paddle_api import compat
from ..rules.base import Group
from . import format1, load, record, save, saved_formats
from .check import Checked, checked_count
from .conversion import converted
from .layouts import Layout, Part
from .read import Entry, Saved
from .routes import buffers_in_folder, check_saved_rules, following_saved_routes
from .values import check_values

Folder = Union[str, os.PathLike]
Folders = Union[Folder, Sequence[Folder]]  # of several, the first has all but the masters
Metadata = dict[str, list[Any]]  # by key, Paddle's description of each saved part

_RECORD = "record_0"


class Loan(NamedTuple):
    """An entry that was handed to Paddle, and the tensor of ours that it stands for.

    A load writes into the entry's memory, or else gives it new memory, on any device. So an entry
    never holds our own tensor, but a view or a copy of it.
    """

    entry: Any  # a dist.ShardedWeight
    owner: Tensor

    def present_bytes(self) -> bytes:
        tensor = self.entry.local_tensor
        return tensor.numpy().tobytes() if tensor._is_initialized() else b""

    def take_back(self) -> None:
        """Copies the entry's values to the owner, unless they are there already."""
        loaded, dtype = self.entry.local_tensor, compat.dtype_name(self.owner)
        if not loaded._is_initialized():
            return
        if loaded.data_ptr() != self.owner.data_ptr() or compat.dtype_name(loaded) != dtype:
            compat.overwrite(self.owner, compat.cast(loaded, dtype))


class Marks(NamedTuple):
    """The small values of a parameter's entries, by which a load shows."""

    record: bytes
    steps: int
    power: float | None

    @classmethod
    def of(cls, slot: Slot, own_record: Tensor, power: Tensor | None) -> Marks:
        steps = slot.state["step"].item()
        return cls(own_record.numpy().tobytes(), steps, None if power is None else power.item())


class HandedOut(NamedTuple):
    """One parameter's entries, which a load may have filled since they were handed out."""

    slot: Slot
    facts: dict[str, Any]  # which the record must still show
    record: Tensor
    stock: State  # with stock's keys, what was handed out in place of the state
    power: Tensor | None  # and the power of beta2 that then gives the step count
    before: Marks
    loans: list[Loan]
    as_saved: State  # for a checkpoint in other formats, what was handed out in place of the state
    witnesses: list[tuple[Loan, bytes]]  # small entries that only a load into these can change

    @property
    def was_filled(self) -> bool:
        return any(loan.present_bytes() != at_first for loan, at_first in self.witnesses)


def sharded_state_dict(
    run: save.Run, model: Mapping[str, Any], stock_keys: bool, saved_at: Folders | None
) -> tuple[dict[str, Any], list[HandedOut]]:
    """Returns the checkpoint's entries, and what `finish_loads` must be given before a step."""
    keys = _keys_of(run.inventory, model)
    saved: Metadata = {}
    if saved_at is not None:
        folders = [saved_at] if isinstance(saved_at, (str, os.PathLike)) else saved_at
        for folder in folders:
            saved |= saved_entries(folder)
        records = {key: parts for key, parts in saved.items() if key.endswith(f".{_RECORD}")}
        stock_keys = not records
        _follow_saved_routes(run, keys, folders[0], records, saved)
    run.inventory.is_fresh = False

    pending = []
    for slot, state in save.current_state(run):
        is_all_padding = slot.piece.slice and not slot.piece.slice.elements
        if not state or is_all_padding:
            continue
        check_supported(slot, run.settings(slot))
        key = keys[slot]
        if key not in model:
            raise Unsupported(f"parameter {slot.label} is not in the model's sharded state dict")
        layout = Layout(slot.piece, model[key])
        pending.append(_hand_out(run, slot, key, layout, stock_keys, saved))
    entries = {loan.entry.key: loan.entry for each in pending for loan in each.loans}
    _check_shapes(entries, saved)
    return entries, pending


def saved_entries(folder: Folder) -> Metadata:
    """Returns what the checkpoint in `folder` says of its entries, without reading their values."""
    files = list(Path(folder).glob("*.metadata"))
    if not files:
        raise Unsupported(f"there is no sharded checkpoint in {folder}")
    entries = {}
    for file in files:
        entries.update(paddle.load(str(file)).state_dict_metadata)
    return entries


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
    slots = inventory.registry.slots
    return {slot: by_name.get(slot.param.name) or slot.structured_name or "" for slot in slots}


def _follow_saved_routes(
    run: save.Run, keys: Mapping[Slot, str], folder: Folder, records: Metadata, saved: Metadata
) -> None:
    """Where the router has had to guess a parameter's layout, takes the checkpoint's."""
    inventory = run.inventory
    buffers = buffers_in_folder(inventory, keys, saved)
    if not (buffers or records) or not any(
        map(inventory.router.is_guess, inventory.registry.slots)
    ):
        return
    slots = {f"{key}.{_RECORD}": slot for slot, key in keys.items()}
    read = _read_records(folder, records) if records else {}
    own = {slots[key]: read[key] for key in read if key in slots}
    with following_saved_routes(inventory, own, {} if records else buffers):
        check_saved_rules(inventory, buffers)
        if inventory.is_fresh:
            for slot in run.slots:
                inventory.store.drop(slot)  # a Trainer has made it for the other routes


def _read_records(folder: Folder, records: Metadata) -> dict[str, dict[str, Any]]:
    entries = {}
    for key, parts in records.items():
        text = compat.zeros(list(parts[0].local_shape), "uint8", compat.host_place())
        entries[key] = Part.replicated(text).as_entry(key, text)
    # Paddle reads whole files, which without `offload` would land on the device.
    dist.load_state_dict(dict(entries), str(folder), offload=True)
    return {
        key: record.decode(key, entry.local_tensor.numpy(), ["rule"])
        for key, entry in entries.items()
    }


def _hand_out(
    run: save.Run, slot: Slot, key: str, layout: Layout, stock_keys: bool, saved: Metadata
) -> HandedOut:
    """Makes the entries of one parameter."""
    inventory = run.inventory
    settings = run.settings(slot)
    state = inventory.store.get(slot)
    if formats.weight_format(settings.weights).adds_precision and compat.has_storage(slot.weight):
        state = inventory.ensure_state(slot, run.groups)  # a loaded master has yet to be converted
    as_saved: State = {}
    saved_settings = saved_formats.other_settings(run, slot, key, saved)
    if saved_settings is not None:
        check_supported(slot, saved_settings)
        state = as_saved = saved_formats.blank_state(run, slot, saved_settings)

    facts = {
        "rule": inventory.algorithm.name,
        "blocks": record.listed(settings.blocks) or [],
        "entries": sorted(entry_name(role, tensor) for role, tensor in state.items()),
    }
    carried = {**save.carried_facts(inventory, slot, settings), "rate": run.constant_rate}
    own_record = record.encode(facts | carried, slot.name + record.SUFFIX)
    powers = save.powers(settings, slot.state["step"], "")

    stock: State = {}
    power = None
    if stock_keys:
        place = compat.host_place() if inventory.config.offload else compat.place_of(slot.weight)
        stock = save.as_stock(slot, settings, state, place)
        power = powers.get("beta2_pow_acc_0")
        parts = {entry_name(role, each): layout.elements(each) for role, each in stock.items()}
    else:
        parts = _own_parts(layout, settings, state)
    parts |= {name: Part.replicated(tensor) for name, tensor in powers.items()}
    if not stock_keys:
        parts[_RECORD] = Part.replicated(own_record)

    loans = {name: _lend(inventory, f"{key}.{name}", part, saved) for name, part in parts.items()}
    not_state = {_RECORD, *powers, "step_0"} if as_saved else {_RECORD, *powers}
    witnesses = [(loans[name], loans[name].present_bytes()) for name in not_state & loans.keys()]
    before = Marks.of(slot, own_record, power)
    return HandedOut(
        slot, facts, own_record, stock, power, before, [*loans.values()], as_saved, witnesses
    )


def _own_parts(layout: Layout, settings: Settings, state: State) -> dict[str, Part]:
    parts = {}
    for role, tensor in state.items():
        if settings.is_elementwise(role):
            part = layout.elements(tensor)
        elif is_scale_role(role):
            part = layout.scales(tensor)
        elif role == "step":
            part = Part.replicated(tensor)
        else:
            part = layout.blocks(tensor)
        parts[entry_name(role, tensor)] = part
    return parts


def _lend(inventory: Inventory, key: str, part: Part, saved: Metadata) -> Loan:
    owner = part.values
    dtype = compat.dtype_name(owner)
    if compat.place_of(owner).is_cuda_pinned_place() and not inventory.config.capturable:
        # Every op of Paddle's would move a pinned tensor to the GPU, until all of them are there.
        # Not under a CUDA graph, whose replays would leave the copy behind.
        tensor = compat.copied(owner, compat.host_place())
    elif owner.ndim and 0 not in owner.shape:
        tensor = compat.flat_view(owner, 0, owner.shape[0])
    else:
        tensor = owner.detach()

    # Paddle would copy the bits of another dtype as they are.
    saved_dtype = saved[key][0].dtype if key in saved else dtype
    if saved_dtype in FLOAT_DTYPES and dtype in FLOAT_DTYPES:
        tensor = compat.cast(tensor, saved_dtype)
    return Loan(part.as_entry(key, tensor), owner)


def _check_shapes(entries: Mapping[str, Any], saved: Metadata) -> None:
    for key in entries.keys() & saved.keys():
        wanted = tuple(entries[key].global_shape)
        found = tuple(saved[key][0].global_shape or ())
        if found and wanted != found:
            raise Unsupported(
                f"checkpoint entry {key!r}: expected shape {wanted}, found {found}. int8 moments "
                "resume only at the degree of tensor and expert parallelism that saved them."
            )


def finish_loads(
    inventory: Inventory, groups: list[Group], pending: list[HandedOut]
) -> load.Loaded:
    """Checks what may have been loaded into the entries, and returns it in our formats.

    It raises for state that is damaged, or that comes from the wrong checkpoint.
    """
    rate = None
    states: dict[Slot, State] = {}
    noise_keys: dict[Slot, int] = {}
    filled: dict[Slot, Saved] = {}
    to_convert: dict[Slot, Checked] = {}
    for each in pending:
        slot = each.slot
        for loan in each.loans:
            loan.take_back()
        now = Marks.of(slot, each.record, each.power)
        found = _checked_record(each)
        if each.as_saved:
            now = now._replace(steps=each.as_saved["step"].item())
            if now.steps < 0:  # nothing was loaded
                continue

        own_state = inventory.store.get(slot)
        state = each.stock or each.as_saved or own_state
        entries = {role: Entry(f"{slot.label}.{role}", tensor) for role, tensor in state.items()}
        saved = Saved(slot.name, {} if each.stock else found, entries)
        if now != each.before or each.as_saved:
            if "step" in entries:
                checked_count(entries["step"])
            filled[slot] = saved
            noise_keys[slot] = found["noise_key"]
        if found["rate"] and found["rate"] != json.loads(each.before.record)["rate"]:
            rate = float(found["rate"])

        steps = now.steps
        if each.power is not None and now.power != each.before.power:
            counted = record.steps_from_power(each.power.numpy(), found["beta2"])
            steps = record.LONG_AGO if counted is None else counted
        if each.as_saved:
            to_convert[slot] = Checked(saved, steps)
        elif saved.has_old_code:
            states[slot] = format1.recoded(state)
        elif any(tensor is not own_state.get(role) for role, tensor in each.stock.items()):
            to_convert[slot] = Checked(saved, steps)
        elif each.stock:
            step = compat.from_numpy([steps], "int64", own_state["step"].place)
            states[slot] = {**state, "step": step}
    settings = dict(zip(filled, inventory.settings_of(list(filled), groups)))
    for fault in check_values(filled, settings).faults.values():
        raise fault
    states |= converted(inventory, groups, to_convert, any(each.stock for each in pending))
    return load.Loaded(load.LoadReport(), states, noise_keys, rate)


def _checked_record(pending: HandedOut) -> dict[str, Any]:
    found = record.decode(pending.record.name, pending.record.numpy(), pending.facts)
    for name, expected in pending.facts.items():
        if found[name] != expected:
            raise Unsupported(
                f"the state loaded for {pending.slot.label} does not fit: expected {name} "
                f"{expected}, found {found[name]}. Resume with the optimizer that saved "
                "it, and give sharded_state_dict the folder as saved_at."
            )
    return found
