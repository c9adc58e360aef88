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
from .entry_links import RECORD
from .save import RankView

Folder = Union[str, os.PathLike]
Metadata = dict[str, list[Any]]  # by key, Paddle's description of each saved part


def read_metadata(folder: Folder, unique_id: int | None = None) -> Metadata | None:
    """Returns what a checkpoint says of its entries, or None if the folder has no such checkpoint.

    Of several in one folder it takes the latest, as Paddle does, unless `unique_id` names another.
    """
    files = list(Path(folder).glob(f"{'*' if unique_id is None else unique_id}.metadata"))
    if not files:
        return None
    latest = max(files, key=lambda file: (len(file.name), file.name))
    return paddle.load(str(latest)).state_dict_metadata


def saved_entries(folder: Folder) -> Metadata:
    """Returns what the checkpoint in `folder` says of its entries, without reading their values."""
    saved = read_metadata(folder)
    if saved is None:
        raise Unsupported(f"there is no sharded checkpoint in {folder}")
    return saved


def set_metadata_aside(folder: Folder, unique_id: int | None) -> None:
    """Makes a save over an earlier checkpoint describe its own files.

    Paddle would replace the data and keep the old description, which may not fit it.
    """
    metadata = Path(folder, f"{unique_id}.metadata")
    with contextlib.suppress(FileNotFoundError):  # also where another rank came first
        metadata.replace(metadata.with_suffix(".earlier"))


def saved_buffers(
    view: RankView, keys: Mapping[Slot, str], saved: Metadata
) -> dict[Slot, list[str]]:
    """Returns the buffers of each parameter that has any there. `keys` are those of the model."""
    algorithm = view.inventory.algorithm
    names = [each.name for each in algorithm.declared]
    names = [name for name in names if name not in algorithm.saved_when_unused]
    buffers = {}
    for slot, key in keys.items():
        found = [name for name in names if _key_of_buffer(saved, key, name)]
        if found:
            buffers[slot] = found
    return buffers


def check_buffers(view: RankView, buffers: Mapping[Slot, list[str]]) -> None:
    """Raises if a parameter's saved buffers are those of another rule, or of other options."""
    algorithm = view.inventory.algorithm
    for slot, found in buffers.items():
        needed = view.inventory.route(slot).rule.buffers(view.groups[slot.group])
        expected = [each.name for each in needed if each.name not in algorithm.saved_when_unused]
        if found != expected:
            raise Unsupported(
                f"the checkpoint has {' and '.join(found)} for parameter {slot.label}, whose rule "
                f"here has {' and '.join(expected)}. Resume with the routing and options that "
                f"saved it (see {algorithm.buffers_depend_on}), and pass its folder as saved_at."
            )


def check_frozen(
    view: RankView, keys: Mapping[Slot, str], saved: Metadata, asked: Collection[str]
) -> None:
    """Raises if a load of the `asked` keys would leave the state of a frozen parameter behind."""
    frozen = {slot: keys[slot] for slot in view.slots if slot.param.stop_gradient and slot in keys}
    for slot, (first, *_) in saved_buffers(view, frozen, saved).items():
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


def other_settings(view: RankView, slot: Slot, key: str, saved: Metadata) -> Settings | None:
    """Returns the settings that the parameter was saved with, if its formats were others.

    `key` is how the keys of its entries begin.
    """
    if f"{key}.step_0" not in saved:
        return None
    own = view.settings(slot)
    options = _moment_options(own, key, saved)
    if slot.name not in view.inventory.config.quantized:
        options |= _master_options(key, saved)
    groups = [{**group, **options} for group in view.groups]
    theirs = view.inventory.settings(slot, groups)
    if theirs.blocks and _has_no_blocks(key, saved, theirs.blocks.number):
        buffers = tuple(buffer._replace(for_blocks=False) for buffer in theirs.buffers)
        theirs = dataclasses.replace(theirs, buffers=buffers, blocks=None)
    shape = slot.piece.state_shape
    return None if theirs.specs(shape) == own.specs(shape) else theirs


def blank_state(view: RankView, slot: Slot, settings: Settings) -> State:
    """Returns state in those formats for a load to fill."""
    store, place = view.inventory.store, compat.place_of(slot.weight)
    specs = settings.specs(slot.piece.state_shape)
    if slot.name in view.inventory.config.quantized:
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
