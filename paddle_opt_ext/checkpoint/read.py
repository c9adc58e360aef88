"""Sorting the entries of a checkpoint, ours or stock Paddle's, by parameter."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import paddle

from ..backends import convert, formats
from ..distributed import dist_tensors
from ..paddle_api import compat
from ..rules.base import Rule
from . import format1, record

_NOT_STATE = (
    "LR_Scheduler",
    "master_weights",
    "format_version",
    record.PEAK_RATE,
    "StructuredToParameterName@@",
)


class Entry(NamedTuple):
    """A tensor or NumPy array in a checkpoint; `value` is None if it is missing."""

    key: str
    value: Any

    @classmethod
    def of(cls, key: str, value: Any) -> Entry:
        # paddle.Model.load unpickles the file itself, which leaves (name, array) pairs.
        return cls(key, value[1] if isinstance(value, tuple) and len(value) == 2 else value)

    def check_present(self) -> None:
        if self.value is None:
            raise ValueError(f"checkpoint entry {self.key!r} is missing")
        if not isinstance(self.value, (paddle.Tensor, np.ndarray)):
            raise self.mismatch("a tensor", type(self.value).__name__)
        if isinstance(self.value, paddle.Tensor) and not compat.has_storage(self.value):
            raise self.mismatch("a tensor with data", "one without")

    def mismatch(self, expected: object, found: object) -> ValueError:
        return ValueError(f"checkpoint entry {self.key!r}: expected {expected}, found {found}")

    @property
    def shape(self) -> list[int]:
        return list(getattr(self.value, "shape", ()))

    @property
    def dtype(self) -> str:
        if isinstance(self.value, paddle.Tensor):
            return compat.dtype_name(self.value)
        return "bfloat16" if self.value.dtype.name == "uint16" else self.value.dtype.name

    def numpy(self) -> np.ndarray:
        self.check_present()
        value = self.value
        if self.dtype == "bfloat16":
            value = paddle.to_tensor(value).astype("float32")
        return value if isinstance(value, np.ndarray) else value.numpy()

    def number(self) -> float:
        if (array := self.numpy()).size != 1:
            raise self.mismatch("one number", f"shape {self.shape}")
        return array.item()

    def source(self, whole: bool = True) -> convert.Source:
        if isinstance(self.value, np.ndarray):
            return self.value
        return (dist_tensors.whole if whole else dist_tensors.local)(self.value)

    def copy_to(self, place: compat.Place) -> paddle.Tensor:
        if isinstance(self.value, np.ndarray):
            return paddle.to_tensor(
                self.value.astype(self.value.dtype.newbyteorder("="), "C"), place=place
            )
        if self.value.is_dist():
            return dist_tensors.copy_as(self.value, self.dtype)
        return compat.copied(self.value, place)


@dataclass(eq=False)
class Saved:
    """One parameter in a checkpoint. Stock Paddle's have no record."""

    name: str
    record: dict[str, Any] = field(default_factory=dict)
    entries: dict[str, Entry] = field(default_factory=dict)

    @property
    def first(self) -> Entry:
        """The momentum."""
        return next(iter(self.entries.values()))

    @property
    def shape(self) -> list[int]:
        return self.record["shape"] if self.record else self.first.shape

    @property
    def has_old_code(self) -> bool:
        return self.record.get("version") == 1

    def parts(self, role: str, place: compat.Place, whole: bool = True) -> Iterator[paddle.Tensor]:
        """A buffer's values, a part at a time."""
        headers = self.entries.get(f"{role}_scale")
        decode = format1.decode_moment if self.has_old_code else formats.decode_moment
        source = self.entries[role].source(whole)
        return convert.decoded_parts(source, headers and headers.source(), place, decode)

    @property
    def label(self) -> str:
        return self.first.key if self.entries else self.name


def read(state: Mapping[str, Any], prefix: str, rule: Rule) -> tuple[list[Saved], list[str]]:
    """The saved parameters in their order, and the keys that belong to none of them."""
    if "format_version" in state:
        version = Entry.of("format_version", state["format_version"])
        record.check_version(version.number(), version.key)
    masters = state.get("master_weights") or {}
    if not isinstance(masters, Mapping):
        raise Entry("master_weights", masters).mismatch("a dict", type(masters).__name__)
    ours = "format_version" in state or any(str(key).endswith(record.SUFFIX) for key in state)
    saved = _read_ours(state, masters) if ours else _read_stock(state, masters, prefix, rule)

    used = {entry.key for each in saved for entry in each.entries.values()}
    used |= {each.name + record.SUFFIX for each in saved}
    # paddle.Model.load adds each value again under a second key.
    known = {id(state[key]) for key in used if key in state}
    unused = [
        k for k, v in state.items() if k not in _NOT_STATE and k not in used and id(v) not in known
    ]
    return saved, unused + [key for name in masters if (key := _master_key(name)) not in used]


def _master_key(name: str) -> str:
    return f"master_weights[{name}]"


def _read_ours(state: Mapping[str, Any], masters: Mapping[str, Any]) -> list[Saved]:
    saved = []
    for key in (key for key in state if str(key).endswith(record.SUFFIX)):
        name = key.removesuffix(record.SUFFIX)
        data = Entry.of(key, state[key]).numpy()
        each = Saved(name, record.decode(key, data, ("rule", "name", "position", "shape")))
        # The buffers come first, and in the order of their names the momentum leads.
        listed = each.record.get("entries", {})
        keys = {role: listed[role] for role in sorted(listed, key=("master", "step").count)}
        if keys and each.record["beta2"] is not None:
            stem = keys["step"].removesuffix("step_0")
            keys |= {role: f"{stem}{role}_0" for role in ("beta1_pow_acc", "beta2_pow_acc")}
        each.entries = {role: Entry.of(at, state.get(at)) for role, at in keys.items()}
        if keys.get("master") == "master_weights":
            each.entries["master"] = Entry.of(_master_key(name), masters.get(name))
        saved.append(each)
    return sorted(saved, key=lambda each: each.record["position"])


def _read_stock(
    state: Mapping[str, Any], masters: Mapping[str, Any], prefix: str, rule: Rule
) -> list[Saved]:
    saved: dict[str, Saved] = {}
    seen, powers = set(), rule.powers.keys()
    required = [*(buffer.name for buffer in rule.declared if buffer.filed), *powers]
    roles = "|".join([*(buffer.name for buffer in rule.declared), *powers])
    pattern = re.compile(rf"(?P<owner>.+)_(?P<role>{roles})_\d+")
    for key, value in state.items():
        match = pattern.fullmatch(str(key))
        if not match or (id(value) in seen and not isinstance(value, paddle.Tensor)):
            continue
        seen.add(id(value))
        owner = match["owner"].removesuffix(f"_{prefix[:-1]}") if prefix else match["owner"]
        name = re.sub(r"_fp32_master_\d+.*", "", owner)
        if name not in saved:
            entries = {role: Entry(f"{match['owner']}_{role}_0", None) for role in required}
            if name != owner or name in masters:
                entries["master"] = Entry.of(_master_key(name), masters.get(name))
            saved[name] = Saved(name, entries=entries)
        saved[name].entries[match["role"]] = Entry.of(key, value)
    return list(saved.values())


def without_own_filling(state: Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    """PaddleDetection appends to a file whatever else `own`, a fresh state_dict(), has."""

    def is_own(key: str) -> bool:
        if key == "master_weights" and key in own and isinstance(state[key], Mapping):
            return any(own[key].get(name) is value for name, value in state[key].items())
        return state[key] is own.get(key)

    flags = [is_own(key) for key in state if key != "LR_Scheduler"]
    is_appended = flags == sorted(flags) and not all(flags) and list(state) != list(own)
    return {key: state[key] for key in state if not is_own(key)} if is_appended else state
