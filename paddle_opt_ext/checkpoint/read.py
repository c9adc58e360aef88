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
from ..common.request import FLOAT_DTYPES, scale_role
from ..distributed import dist_tensors
from ..formats import convert
from ..paddle_api import compat
from ..rules.base import Algorithm
from . import record
from .legacy import checkpoints as legacy
from .powers import Power
from .save import RankView

_NOT_STATE = (
    "LR_Scheduler",
    "master_weights",
    "format_version",
    record.PEAK_RATE,
    record.MUON_VERSION,
    "StructuredToParameterName@@",
)


class Entry:
    """A tensor or NumPy array in a checkpoint. `value` is None if it is missing."""

    __slots__ = ("dtype", "key", "shape", "value")

    def __init__(self, key: str, value: Any) -> None:
        if isinstance(value, tuple) and len(value) == 2:
            _, value = value  # paddle.Model.load unpickles the file itself, and leaves such pairs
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
        values = self.value
        if not isinstance(values, np.ndarray):
            values = compat.to_numpy(dist_tensors.local(values))
        if self.dtype == "bfloat16":  # which NumPy holds as uint16
            return np.asarray(values.astype("uint32") << 16, "uint32").view("float32")
        return values

    def number(self) -> float:
        values = self.numpy()
        if values.size != 1:
            raise self.mismatch("one number", f"shape {self.shape}")
        return values.item()

    def as_power_of(self, beta: float) -> Power:
        if math.prod(self.shape) != 1 or self.dtype not in FLOAT_DTYPES:
            raise self.mismatch("one floating-point number", f"{self.dtype} {self.shape}")
        return Power(self.key, self.numpy().flat[0], beta)

    def source(self, whole: bool = True) -> convert.Source:
        """Returns the dense values: of a DistTensor all of them, or else this rank's."""
        if isinstance(self.value, np.ndarray):
            return self.value
        return dist_tensors.whole(self.value) if whole else dist_tensors.local(self.value)


@dataclass(eq=False)
class Saved:
    """One parameter in a checkpoint. Stock Paddle's have no record."""

    name: str
    record: dict[str, Any] = field(default_factory=dict)
    entries: dict[str, Entry] = field(default_factory=dict)  # by role, with the buffers first
    is_lent: bool = False  # whether we made its tensors for Paddle to fill, so they need no copy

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
    def filled_roles(self) -> list[str]:
        return [role for role, entry in self.entries.items() if entry.value is not None]

    @property
    def has_old_code(self) -> bool:
        """Whether any int8 buffers are in the code of format 1."""
        return self.record.get("version") == 1

    def tensor(self, role: str, place: compat.Place) -> paddle.Tensor:
        """Returns an entry's values in a tensor that the optimizer may keep."""
        value = self.entries[role].value
        if self.is_lent:
            return value
        if isinstance(value, np.ndarray):
            native = value.astype(value.dtype.newbyteorder("="), "C", copy=False)
            return compat.from_numpy(native, None, place)
        if value.is_dist():
            return dist_tensors.copy_as(value, self.entries[role].dtype)
        return compat.copied(value, place)

    def parts(self, role: str, place: compat.Place, whole: bool = True) -> Iterator[paddle.Tensor]:
        """Yields a buffer's values, a part at a time."""
        scales = self.entries.get(scale_role(role))
        decode = legacy.decode_moment if self.has_old_code else convert.decode_moment
        source = self.entries[role].source(whole)
        return convert.decoded_parts(source, scales.source() if scales else None, place, decode)


def read(view: RankView, state: Mapping[str, Any], strict: bool) -> tuple[list[Saved], list[str]]:
    """Returns the saved parameters in their order, and the keys that belong to none of them."""
    algorithm = view.inventory.algorithm
    if "format_version" in state:
        version = Entry("format_version", state["format_version"])
        record.check_version(version.number(), version.key)
    masters = state.get("master_weights") or {}
    if not isinstance(masters, Mapping):
        raise Entry("master_weights", masters).mismatch("a dict", type(masters).__name__)

    record_keys = [key for key in state if str(key).endswith(record.SUFFIX)]
    if record_keys or "format_version" in state:
        saved = [_read_ours(state, masters, key, algorithm) for key in record_keys]
        saved.sort(key=lambda each: each.record["position"])
    else:
        saved = _read_stock(state, masters, view.inventory.store.prefix, algorithm)
    if strict and not saved and view.slots and algorithm.declared:  # else stock saves none either
        raise Unsupported(
            f"the checkpoint has no optimizer state: expected entries such as "
            f"'{view.slots[0].name}_{algorithm.declared[0].name}_0', "
            f"found {list(state)[:3] or 'an empty dict'}"
        )

    used = {entry.key for each in saved for entry in each.entries.values()} | set(record_keys)
    used_values = {id(state[key]) for key in used if key in state}
    keys = [key for key in state if key not in _NOT_STATE and id(state[key]) not in used_values]
    keys += [_master_entry(name, masters).key for name in masters]
    return saved, [key for key in keys if key not in used]


def _master_entry(name: str, masters: Mapping[str, Any]) -> Entry:
    return Entry(f"master_weights[{name}]", masters.get(name))


def _read_ours(
    state: Mapping[str, Any], masters: Mapping[str, Any], record_key: str, algorithm: Algorithm
) -> Saved:
    name = record_key.removesuffix(record.SUFFIX)
    text = Entry(record_key, state[record_key]).numpy()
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

    entries = {role: Entry(key, state.get(key)) for role, key in keys.items()}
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
        saved[name].entries[match["role"]] = Entry(key, value)
    return list(saved.values())
