"""Sorting the entries of a checkpoint, ours or stock Paddle's, by parameter."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from ..common.errors import Unsupported
from ..common.request import scale_role
from ..distributed import dist_tensors
from ..formats import convert
from ..paddle_api import compat
from ..rules.base import Algorithm
from . import muon_version, record
from .legacy import format1

_NOT_STATE = (
    "LR_Scheduler",
    "master_weights",
    "format_version",
    record.PEAK_RATE,
    muon_version.KEY,
    "StructuredToParameterName@@",
)


class Entry:
    """A tensor or NumPy array in a checkpoint. `value` is None if it is missing."""

    __slots__ = ("dtype", "key", "shape", "value")

    def __init__(self, key: str, value: Any) -> None:
        self.key = key
        self.value = value
        # Every check asks for these two, and Paddle is slow to answer.
        self.shape: list[int] = []
        self.dtype = ""  # of what is neither a tensor nor an array
        if isinstance(value, paddle.Tensor):
            self.shape, self.dtype = list(value.shape), compat.dtype_name(value)
        elif isinstance(value, np.ndarray):
            self.shape = list(value.shape)
            self.dtype = "bfloat16" if value.dtype.name == "uint16" else value.dtype.name

    @classmethod
    def of(cls, key: str, value: Any) -> Entry:
        # paddle.Model.load unpickles the file itself, which leaves (name, array) pairs.
        is_pair = isinstance(value, tuple) and len(value) == 2
        return cls(key, value[1] if is_pair else value)

    def check_present(self) -> None:
        if self.value is None:
            raise Unsupported(f"checkpoint entry {self.key!r} is missing")
        if not self.dtype:
            raise self.mismatch("a tensor", type(self.value).__name__)
        if isinstance(self.value, paddle.Tensor) and not compat.has_storage(self.value):
            raise self.mismatch("a tensor with data", "one without")

    def mismatch(self, expected: object, found: object) -> Unsupported:
        return Unsupported(f"checkpoint entry {self.key!r}: expected {expected}, found {found}")

    def numpy(self) -> np.ndarray:
        self.check_present()
        value = self.value
        if self.dtype == "bfloat16":
            value = paddle.to_tensor(value).astype("float32")
        return value if isinstance(value, np.ndarray) else value.numpy()

    def number(self) -> float:
        self.check_present()
        if math.prod(self.shape) != 1:
            raise self.mismatch("one number", f"shape {self.shape}")
        return (self.numpy() if self.dtype == "bfloat16" else self.value).item()

    def source(self, whole: bool = True) -> convert.Source:
        """Returns the dense values: of a DistTensor all of them, or else this rank's."""
        if isinstance(self.value, np.ndarray):
            return self.value
        return dist_tensors.whole(self.value) if whole else dist_tensors.local(self.value)

    def copy_to(self, place: compat.Place) -> paddle.Tensor:
        if isinstance(self.value, np.ndarray):
            native = self.value.astype(self.value.dtype.newbyteorder("="), "C", copy=False)
            return paddle.to_tensor(native, place=place)
        if self.value.is_dist():
            return dist_tensors.copy_as(self.value, self.dtype)
        return compat.copied(self.value, place)


@dataclass(eq=False)
class Saved:
    """One parameter in a checkpoint. Stock Paddle's have no record."""

    name: str
    record: dict[str, Any] = field(default_factory=dict)
    entries: dict[str, Entry] = field(default_factory=dict)  # by role, with the buffers first

    @property
    def first(self) -> Entry:
        """The entry that stands for the parameter in messages."""
        return next(iter(self.entries.values()))

    @property
    def label(self) -> str:
        return self.first.key if self.entries else self.name

    @property
    def shape(self) -> list[int]:
        return self.record["shape"] if self.record else self.first.shape

    @property
    def has_old_code(self) -> bool:
        """Whether any int8 buffers are in the code of format 1."""
        return self.record.get("version") == 1

    def parts(self, role: str, place: compat.Place, whole: bool = True) -> Iterator[paddle.Tensor]:
        """Yields a buffer's values, a part at a time."""
        scales = self.entries.get(scale_role(role))
        decode = format1.decode_moment if self.has_old_code else convert.decode_moment
        source = self.entries[role].source(whole)
        return convert.decoded_parts(source, scales.source() if scales else None, place, decode)


def read(
    state: Mapping[str, Any], prefix: str, algorithm: Algorithm
) -> tuple[list[Saved], list[str]]:
    """Returns the saved parameters in their order, and the keys that belong to none of them."""
    if "format_version" in state:
        version = Entry.of("format_version", state["format_version"])
        record.check_version(version.number(), version.key)
    masters = state.get("master_weights") or {}
    if not isinstance(masters, Mapping):
        raise Entry("master_weights", masters).mismatch("a dict", type(masters).__name__)

    record_keys = [key for key in state if str(key).endswith(record.SUFFIX)]
    if record_keys or "format_version" in state:
        saved = [_read_ours(state, masters, key, algorithm) for key in record_keys]
        saved.sort(key=lambda each: each.record["position"])
    else:
        saved = _read_stock(state, masters, prefix, algorithm)
    return saved, _unused_keys(state, masters, saved)


def without_appended_defaults(
    state: Mapping[str, Any], own: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Returns the checkpoint without entries that were appended to it from `own`.

    Before it loads a file, PaddleDetection appends whatever else a fresh `state_dict()` has.
    """

    def is_own(key: str) -> bool:
        if key == "master_weights" and key in own and isinstance(state[key], Mapping):
            return any(own[key].get(name) is value for name, value in state[key].items())
        return state[key] is own.get(key)

    flags = [is_own(key) for key in state if key != "LR_Scheduler"]
    own_come_last = flags == sorted(flags) and not all(flags)
    if own_come_last and list(state) != list(own):
        return {key: state[key] for key in state if not is_own(key)}
    return state


def _master_entry(name: str, masters: Mapping[str, Any]) -> Entry:
    return Entry.of(f"master_weights[{name}]", masters.get(name))


def _read_ours(
    state: Mapping[str, Any], masters: Mapping[str, Any], record_key: str, algorithm: Algorithm
) -> Saved:
    name = record_key.removesuffix(record.SUFFIX)
    text = Entry.of(record_key, state[record_key]).numpy()
    facts = record.decode(record_key, text, required=("rule", "name", "position", "shape"))
    listed = facts.get("entries")
    if not listed:
        return Saved(name, facts)

    buffers_first = sorted(listed, key=lambda role: role in ("master", "step"))
    keys = {role: listed[role] for role in buffers_first}
    # The record does not list what is there only for stock Paddle to read.
    stem = keys["step"].removesuffix("step_0")
    if facts["beta2"] is not None:
        keys |= {role: f"{stem}{role}_0" for role in ("beta1_pow_acc", "beta2_pow_acc")}
    for role in algorithm.saved_when_unused:
        if role not in keys and f"{stem}{role}_0" in state:
            keys[role] = f"{stem}{role}_0"

    entries = {role: Entry.of(key, state.get(key)) for role, key in keys.items()}
    if keys.get("master") == "master_weights":
        entries["master"] = _master_entry(name, masters)
    return Saved(name, facts, entries)


def _read_stock(
    state: Mapping[str, Any], masters: Mapping[str, Any], prefix: str, algorithm: Algorithm
) -> list[Saved]:
    """Reads keys of the form NAME[_fp32_master_0][_PREFIX]_ROLE_0."""
    if not algorithm.declared:  # so stock Paddle has saved only the masters
        return [Saved(name, entries={"master": _master_entry(name, masters)}) for name in masters]
    usual = [buffer.name for buffer in algorithm.declared if buffer.in_accumulators]
    roles = "|".join([*(buffer.name for buffer in algorithm.declared), *algorithm.powers])
    pattern = re.compile(rf"(?P<owner>.+)_(?P<role>{roles})_\d+")

    saved: dict[str, Saved] = {}
    seen = set()
    for key, value in state.items():
        match = pattern.fullmatch(str(key))
        is_repeat = id(value) in seen and not isinstance(value, paddle.Tensor)
        if not match or is_repeat:  # paddle.Model.load adds each array again under a second key
            continue
        seen.add(id(value))
        owner = match["owner"].removesuffix(f"_{prefix[:-1]}") if prefix else match["owner"]
        name = re.sub(r"_fp32_master_\d+.*", "", owner)
        if name not in saved:
            expected = [*usual, *algorithm.powers]
            entries = {role: Entry(f"{match['owner']}_{role}_0", None) for role in expected}
            if name != owner or name in masters:
                entries["master"] = _master_entry(name, masters)
            saved[name] = Saved(name, entries=entries)
        saved[name].entries[match["role"]] = Entry.of(key, value)
    return list(saved.values())


def _unused_keys(
    state: Mapping[str, Any], masters: Mapping[str, Any], saved: list[Saved]
) -> list[str]:
    used = {entry.key for each in saved for entry in each.entries.values()}
    used |= {each.name + record.SUFFIX for each in saved}
    used_values = {id(state[key]) for key in used if key in state}
    unused = [
        key
        for key, value in state.items()
        if key not in _NOT_STATE and key not in used and id(value) not in used_values
    ]
    master_keys = [_master_entry(name, masters).key for name in masters]
    return unused + [key for key in master_keys if key not in used]
