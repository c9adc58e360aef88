"""What the folder of a sharded checkpoint holds, as its keys, shapes and dtypes tell."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Union

import paddle

from .. import formats
from ..common.errors import Unsupported
from ..common.request import Settings, State
from ..paddle_api import compat
from ..state.parameters import Slot
from . import record
from .loans import Part
from .save import Run

Folder = Union[str, os.PathLike]
Metadata = dict[str, list[Any]]  # by key, Paddle's description of each saved part

RECORD = "record_0"


def read_metadata(folder: Folder, unique_id: int | None = None) -> Metadata | None:
    """Returns what a checkpoint says of its entries, or None if the folder has no such checkpoint.

    Of several in one folder it takes the latest, as Paddle does, unless `unique_id` names another.
    """
    files = list(Path(folder).glob(f"{'*' if unique_id is None else unique_id}.metadata"))
    if not files:
        return None
    latest = max(files, key=lambda file: (len(file.name), file.name))
    return paddle.load(str(latest)).state_dict_metadata


def set_metadata_aside(folder: Folder, unique_id: int | None) -> None:
    """Makes a save over an earlier checkpoint describe its own files.

    Paddle would replace the data and keep the old description, which may not fit it.
    """
    metadata = Path(folder, f"{unique_id}.metadata")
    with contextlib.suppress(FileNotFoundError):  # also where another rank came first
        metadata.replace(metadata.with_suffix(".earlier"))


def read_records(folder: Folder, records: Metadata) -> dict[str, dict[str, Any]]:
    """Returns the folder's records by key. Every rank must call it."""
    entries = {}
    for key, parts in records.items():
        text = compat.zeros(list(parts[0].local_shape), "uint8", compat.host_place())
        entries[key] = Part.replicated(text).as_entry(key, text)
    # Paddle reads whole files, which without `offload` would land on the device.
    paddle.distributed.load_state_dict(dict(entries), str(folder), offload=True)
    return {
        key: record.decode(key, compat.to_numpy(entry.local_tensor), ["rule"])
        for key, entry in entries.items()
    }


def saved_buffers(run: Run, keys: Mapping[Slot, str], saved: Metadata) -> dict[Slot, list[str]]:
    """Returns the buffers of each parameter that has any there. `keys` are those of the model."""
    algorithm = run.inventory.algorithm
    names = [each.name for each in algorithm.declared]
    names = [name for name in names if name not in algorithm.saved_when_unused]
    buffers = {}
    for slot, key in keys.items():
        found = [name for name in names if _key_of_buffer(saved, key, name)]
        if found:
            buffers[slot] = found
    return buffers


def check_buffers(run: Run, buffers: Mapping[Slot, list[str]]) -> None:
    """Raises if a parameter's saved buffers are those of another rule, or of other options."""
    algorithm = run.inventory.algorithm
    for slot, found in buffers.items():
        needed = run.inventory.route(slot).rule.buffers(run.groups[slot.group])
        expected = [each.name for each in needed if each.name not in algorithm.saved_when_unused]
        if found != expected:
            raise Unsupported(
                f"the checkpoint has {' and '.join(found)} for parameter {slot.label}, whose rule "
                f"here has {' and '.join(expected)}. Resume with the routing and options that "
                f"saved it (see {algorithm.buffers_depend_on}), and pass its folder as saved_at."
            )


def check_frozen(
    run: Run, keys: Mapping[Slot, str], saved: Metadata, asked: Collection[str]
) -> None:
    """Raises if a load of the `asked` keys would leave the state of a frozen parameter behind."""
    frozen = {slot: keys[slot] for slot in run.slots if slot.param.stop_gradient and slot in keys}
    for slot, (first, *_) in saved_buffers(run, frozen, saved).items():
        if not slot.state and _key_of_buffer(saved, keys[slot], first) not in asked:
            raise Unsupported(
                f"the checkpoint has state for the frozen parameter {slot.label}, which this load "
                "would lose. Pass the folder to sharded_state_dict as saved_at."
            )


def check_shapes(entries: Mapping[str, Any], saved: Metadata) -> None:
    """Raises for an entry of another shape, of which Paddle would load the overlap."""
    for key in entries.keys() & saved.keys():
        wanted = tuple(entries[key].global_shape)
        found = tuple(saved[key][0].global_shape or ())
        if found and wanted != found and not key.endswith(RECORD):
            raise Unsupported(
                f"checkpoint entry {key!r}: expected shape {wanted}, found {found}. Resume with "
                "the model and optimizer that saved it, and pass its folder as saved_at. int8 "
                "moments resume only at the degree of tensor and expert parallelism of the save."
            )


def other_settings(run: Run, slot: Slot, key: str, saved: Metadata) -> Settings | None:
    """Returns the settings that the parameter was saved with, if its formats were others.

    `key` is how the keys of its entries begin.
    """
    if f"{key}.step_0" not in saved:
        return None
    own = run.settings(slot)
    options = _moment_options(own, key, saved)
    if slot.name not in run.inventory.config.quantized:
        options |= _master_options(key, saved)
    groups = [{**group, **options} for group in run.groups]
    theirs = run.inventory.settings(slot, groups)
    if theirs.blocks and _has_no_blocks(key, saved, theirs.blocks.number):
        buffers = tuple(buffer._replace(for_blocks=False) for buffer in theirs.buffers)
        theirs = dataclasses.replace(theirs, buffers=buffers, blocks=None)
    shape = slot.piece.state_shape
    return None if theirs.specs(shape) == own.specs(shape) else theirs


def blank_state(run: Run, slot: Slot, settings: Settings) -> State:
    """Returns state in those formats for a load to fill."""
    store, place = run.inventory.store, compat.place_of(slot.weight)
    specs = settings.specs(slot.piece.state_shape)
    if slot.name in run.inventory.config.quantized:
        specs["master"] = ("float32", slot.piece.state_shape)
    state = {role: compat.zeros(shape, dtype, place) for role, (dtype, shape) in specs.items()}
    return store.put_in_place(slot, settings, state)


def _key_of_buffer(saved: Metadata, key: str, name: str) -> str | None:
    keys = (f"{key}.{name}{each.key_suffix}_0" for each in formats.MOMENT_FORMATS.values())
    return next((each for each in keys if each in saved), None)


def _has_no_blocks(key: str, saved: Metadata, blocks: int) -> bool:
    """Returns whether the second moment was saved for each element, as AdamW has it."""
    first, second = (_key_of_buffer(saved, key, name) for name in ("moment1", "moment2"))
    if first is None or second is None:
        return False
    if second != f"{key}.moment2_0":  # blocks are never in 8 bits
        return True
    shape = saved[second][0].global_shape
    return shape == saved[first][0].global_shape and shape != (blocks,)


def _moment_options(own: Settings, key: str, saved: Metadata) -> dict[str, Any]:
    for buffer in own.buffers:
        for each in formats.MOMENT_FORMATS.values():
            parts = saved.get(f"{key}.{buffer.name}{each.key_suffix}_0")
            if parts and parts[0].dtype in each.dtypes and not buffer.for_blocks:
                return {"moment_format": each.name}
    return {}


def _master_options(key: str, saved: Metadata) -> dict[str, Any]:
    for dtype in formats.MASTER_DTYPES:
        each = formats.weight_format_storing(dtype)
        if f"{key}.{each.master_key}" in saved:
            return {"master_format": each.name, "multi_precision": True}
    return {"multi_precision": False}
