"""The record that describes one parameter's state: JSON, stored as a tensor of bytes.

It is a tensor because `dist.save_state_dict` takes nothing else, and there is one for each
parameter because fleet's sharding keeps only the keys that carry a parameter's name.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from ..common.request import Blocks

VERSION = 4
SUFFIX = "_record_0"
PEAK_RATE = "peak_learning_rate"  # the entry for corrected weight decay at a constant rate
MUON_VERSION = "muon_version"  # the option, its field in a record, and its entry in an export

_RATE = re.compile(r"-?\d\.\d+e[+-]\d+")
_as_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_from_json = json.JSONDecoder().raw_decode


def as_bytes(record: dict[str, Any]) -> bytes:
    text = _as_json({"version": VERSION, **record}).encode()
    # Padded, so that a small difference does not change the shape of an in-place load's target.
    return text + b" " * (-len(text) % 256)


def decode(key: str, data: np.ndarray, required: Collection[str]) -> dict[str, Any]:
    """Returns the record in that entry, or raises if it is damaged or from a later release."""
    try:
        # A load in place leaves the end of a longer record behind a shorter one.
        record, _ = _from_json(data.tobytes().decode())
        version = record["version"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ValueError(f"checkpoint entry {key!r} is damaged: it is not a JSON record") from None
    check_version(version, key)
    if "entries" in record:
        required = [*required, "entries", "blocks", "beta2", "noise_key"]
    elif "blocks" in record:
        required = [*required, "entries"]
    lacking = [field for field in (*required, "rate") if field not in record]
    if lacking:
        raise ValueError(f"checkpoint entry {key!r} is damaged: it lacks {', '.join(lacking)}")
    for field in record.keys() & _FIELDS.keys():
        if not _FIELDS[field](record[field]):
            raise ValueError(f"checkpoint entry {key!r} is damaged: its {field} is not valid")
    return record


def _is_count(value: Any) -> bool:
    return type(value) in (int, bool) and 0 <= value < 2**63


def _are_counts(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_count, value))


def _are_blocks(value: Any) -> bool:
    if not (_are_counts(value) and len(value) in (5, 7, 8)):
        return value in (None, [])
    _, lines, head_width, heads, singles, _, stacks, _ = Blocks(*value)
    return min(lines, head_width, heads, stacks) > 0 and lines % (heads * head_width + singles) == 0


def _are_entries(value: Any) -> bool:
    """Accepts keys by role, or, in a sharded checkpoint, a list of names."""
    if isinstance(value, dict) and "step" in value:
        value = list(value.values())
    return isinstance(value, list) and bool(value) and all(isinstance(name, str) for name in value)


def _is_rate(value: Any) -> bool:
    return value is None or bool(isinstance(value, str) and _RATE.fullmatch(value))


def _is_beta(value: Any) -> bool:
    return value is None or (type(value) in (int, float) and 0 <= value < 1)


_FIELDS: dict[str, Callable[[Any], bool]] = {
    "rule": lambda value: isinstance(value, str),
    "name": lambda value: value is None or isinstance(value, str),
    "position": _is_count,
    "shape": _are_counts,
    "location": _are_counts,
    "rate": _is_rate,
    "given_rate": _is_rate,
    "dtype": lambda value: isinstance(value, str),
    "blocks": _are_blocks,
    "beta1": _is_beta,
    "beta2": _is_beta,
    "noise_key": _is_count,
    "entries": _are_entries,
}


def listed(blocks: Blocks | None) -> list[int] | None:
    """Returns the blocks for a record, without the unused fields that earlier formats lack."""
    if blocks is None:
        return None
    if blocks.rows:
        return list(blocks)
    return list(blocks[:7] if blocks.pooled or blocks.stacks > 1 else blocks[:5])


def check_version(version: object, key: str) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"checkpoint entry {key!r} is damaged: its version is not valid")
    if version > VERSION:
        raise ValueError(
            f"the checkpoint has format version {version}, and this paddle_opt_ext reads up to "
            f"version {VERSION}. Upgrade paddle_opt_ext."
        )
