"""The formats of a rule's buffers, in Paddle ops. custom_ops/core/formats.h has their twins.

All tensors here are dense and not empty.
"""

from __future__ import annotations

from typing import NamedTuple

from paddle import Tensor

from ..common.request import GROUP, Moments
from ..paddle_api import compat
from . import int8
from .bits import Noise, bits_of, dither, upper_half


class MomentFormat(NamedTuple):
    """One value of `moment_format`."""

    name: str
    code: Moments  # for the kernels; its `specs` lists the tensors of a buffer
    dtypes: tuple[str, ...]  # in which it stores values
    is_full_precision: bool = False
    group_size: int = 1  # the elements that are encoded together, and must stay together
    key_suffix: str = ""  # so that no reader of a checkpoint takes codes for numbers


_ALL = (
    MomentFormat("float32", Moments.FLOAT32, ("float32", "float64"), is_full_precision=True),
    # Only stock checkpoints have float16.
    MomentFormat("bfloat16", Moments.BFLOAT16, ("bfloat16", "float16")),
    MomentFormat("int8", Moments.INT8, ("int8", "uint8"), group_size=GROUP, key_suffix="_int8"),
)
MOMENT_FORMATS = {each.name: each for each in _ALL}
_BY_CODE = {each.code: each for each in _ALL}
_BY_DTYPE = {dtype: each for each in _ALL for dtype in each.dtypes}


def moment_format(code: Moments) -> MomentFormat:
    return _BY_CODE[code]


def moment_format_storing(dtype: str) -> MomentFormat:
    """Returns the format of a stored buffer, which its dtype tells."""
    return _BY_DTYPE[dtype]


def is_moment_dtype(dtype: str) -> bool:
    return dtype in _BY_DTYPE


def encode_moment(
    flat: Tensor, dtype: str, noise: Noise | None = None, stream: int = 0
) -> tuple[Tensor, Tensor | None]:
    """Returns the stored values and their scales. Without noise it rounds to nearest."""
    target = moment_format_storing(dtype)
    if target.is_full_precision:
        return compat.cast(flat, dtype), None
    flat = compat.cast(flat, "float32")
    if target.code is Moments.INT8:
        return int8.encode(flat, dtype, noise, stream)
    return upper_half(bits_of(flat) + dither(noise, stream, flat)), None


def decode_moment(stored: Tensor, scales: Tensor | None) -> Tensor:
    """Returns the values in float32, or in float64 if they are stored so."""
    dtype = compat.dtype_name(stored)
    if moment_format_storing(dtype).code is Moments.INT8:
        return int8.decode(stored, scales)
    return stored if dtype == "float64" else compat.cast(stored, "float32")
