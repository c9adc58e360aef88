"""Whether saved numbers are such as a run leaves behind.

All parameters are screened together, in parts of a bounded size. Only if that finds something
is each parameter looked at, to name the entry.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import paddle
from paddle import Tensor

from .. import formats
from ..common.errors import Unsupported
from ..common.request import Settings, scale_role
from ..formats import convert
from ..paddle_api import compat
from ..state.parameters import Slot
from .read import Saved


class Findings(NamedTuple):
    faults: dict[Slot, Unsupported]
    all_zero: list[str]  # the buffers that are zero in every parameter


class _Kind(NamedTuple):
    """Tensors that can be screened together."""

    role: str
    signed: bool
    dtype: str


def check_values(saved: Mapping[Slot, Saved], settings: Mapping[Slot, Settings]) -> Findings:
    """Looks at every buffer and float32 master of state whose shapes and dtypes are checked."""
    members: dict[_Kind, list[Slot]] = {}
    for slot, each in saved.items():
        for kind in _kinds_of(each, settings[slot]):
            members.setdefault(kind, []).append(slot)
    screened = {kind: _screen(kind, [saved[s] for s in slots]) for kind, slots in members.items()}

    faults: dict[Slot, Unsupported] = {}
    is_zero: dict[str, bool] = {}
    for kind, (is_sound, has_nonzero) in screened.items():
        if kind.role != "master":
            is_zero[kind.role] = is_zero.get(kind.role, True) and not has_nonzero
        for slot in [] if is_sound else members[kind]:
            if slot not in faults and (fault := _fault_in(saved[slot], kind)):
                faults[slot] = fault
    return Findings(faults, [role for role in is_zero if is_zero[role]])


def _kinds_of(saved: Saved, settings: Settings) -> Iterator[_Kind]:
    for buffer in settings.buffers:
        yield _Kind(buffer.name, buffer.signed, saved.entries[buffer.name].dtype)
    if "master" in saved.entries and saved.entries["master"].dtype == "float32":
        yield _Kind("master", True, "float32")


def _screen(kind: _Kind, members: list[Saved]) -> tuple[Tensor | bool, Tensor | bool]:
    """Returns two flags: whether all values are surely sound, and whether any may not be zero."""
    stored_as = formats.moment_format_storing(kind.dtype)
    if stored_as.group_size == 1:
        sources = [each.entries[kind.role].source(whole=False) for each in members]
        place = _place_to_screen(sources[0])
        is_sound = compat.full([], True, "bool", place)
        has_nonzero = compat.full([], False, "bool", place)
        for part in convert.joined_parts(sources, place):
            values = stored_as.decode(part, None)
            is_sound = is_sound & _are_sound(values, kind.signed)
            has_nonzero = has_nonzero | values.astype("bool").any()
        return is_sound, has_nonzero

    # The scales alone tell which values codes can stand for, and they are few.
    if any(each.has_old_code for each in members):
        return False, True
    sources = [each.entries[scale_role(kind.role)].source() for each in members]
    parts = convert.joined_parts(sources, _place_to_screen(sources[0]))
    return all(stored_as.allow_only_sound_values(part, kind.signed) for part in parts), True


def _place_to_screen(source: convert.Source) -> compat.Place:
    """What is in host memory is looked at there, since offloaded state may not fit the device."""
    if isinstance(source, paddle.Tensor):
        place = compat.place_of(source)
        if not (place.is_cpu_place() or place.is_cuda_pinned_place()):
            return place
    return compat.host_place()


def _are_sound(values: Tensor, signed: bool) -> Tensor:
    """A second moment of inf is what a huge gradient leaves, so a run can go on with it."""
    return (paddle.isfinite(values) if signed else values >= compat.scalar_like(values, 0)).all()


def _fault_in(saved: Saved, kind: _Kind) -> Unsupported | None:
    entry = saved.entries[kind.role]
    if math.prod(entry.shape) == 0:
        return None
    for part in saved.parts(kind.role, compat.default_place(), whole=False):
        if not _are_sound(part, kind.signed):
            expected = "finite values" if kind.signed else "values from 0 up"
            return entry.mismatch(expected, "others, or NaN")
    return None
