"""The 8-bit code of the moments in Paddle ops. custom_ops/core/int8.h explains it.

Each group of 32 elements has a 16-bit header, which is stored in a bfloat16 tensor.
"""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import paddle
from paddle import Tensor

from ..common.request import GROUP
from ..paddle_api import compat
from ..paddle_api.compat import scalar_like
from .bits import Noise, dither, masked

_INFINITY = 0x7F800000
_NAN = 0x7FC00000
_LARGEST = 0x7F700000  # the largest finite value that both codes can hold


def in_groups(tensor: Tensor) -> Tensor:
    """Returns the tensor with one group in each row, and zeros to fill the last."""
    flat = tensor.reshape([-1])
    missing = -flat.shape[0] % GROUP
    if missing:
        flat = paddle.concat([flat, compat.zeros([missing], compat.dtype_name(flat), flat.place)])
    return flat.reshape([-1, GROUP])


def decode(codes: Tensor, headers: Tensor) -> Tensor:
    """Returns the float32 values of int8 codes, which have a sign, or of uint8 codes."""
    code = in_groups(codes.astype("int32"))
    header = masked(headers.view("int16").astype("int32"), 0xFFFF).reshape([-1, 1])
    if compat.dtype_name(codes) == "uint8":
        values = _decode_unsigned(code, header)
    else:
        values = _decode_signed(code, header)
    return values.reshape([-1])[: math.prod(codes.shape)].reshape(codes.shape)


def encode(flat: Tensor, dtype: str, noise: Noise | None, stream: int = 0) -> tuple[Tensor, Tensor]:
    """Returns the codes and the headers of float32 values. `dtype` is int8 or uint8."""
    groups = _Groups.of(flat, dither(noise, stream, flat))
    if dtype == "uint8":
        code, header = _encode_unsigned(groups, is_to_nearest=noise is None)
    else:
        code, header = _encode_signed(groups)
    as_int16 = header - masked(header, 0x8000) * scalar_like(header, 2)
    codes = code.reshape([-1])[: flat.shape[0]].astype(dtype)
    return codes, as_int16.reshape([-1]).astype("int16").view("bfloat16")


def allow_only_sound_values(headers: Tensor, signed: bool) -> Tensor:
    """Returns whether all codes under these headers are finite if signed, and else not below 0."""
    header = masked(headers.view("int16").astype("int32"), 0xFFFF)
    number = partial(scalar_like, header)
    if signed:
        return (header < number(255 << 7)).all()
    top = masked(header, 0x3FFF)
    highest_bits = top * _coarseness(header // number(1 << 14))  # in units of 2¹⁶
    return paddle.logical_and(top >= number(254), highest_bits <= number(_INFINITY >> 16)).all()


class _Groups(NamedTuple):
    """Values to encode, as float32 bit patterns with one group in each row."""

    is_negative: Tensor
    sizes: Tensor  # without their signs
    limit: Tensor  # for each group: the largest size that it may store
    peak: Tensor  # and the largest that it does store
    dither: Tensor

    @classmethod
    def of(cls, flat: Tensor, dither: Tensor) -> _Groups:
        bits = in_groups(flat.view("int32"))
        number = partial(scalar_like, bits)
        sizes = masked(bits, 0x7FFFFFFF)
        largest = sizes.max(axis=1, keepdim=True)
        is_infinite = (largest >= number(_INFINITY)).astype("int32")
        limit = number(_LARGEST) + is_infinite * number(_NAN - _LARGEST)
        return cls(bits < number(0), sizes, limit, largest.minimum(limit), in_groups(dither))


def _coarseness(level: Tensor) -> Tensor:
    """Returns 2, 4, 8 or 16 for the levels 0 to 3: the width of a code, in units of 2¹⁶."""
    width = paddle.full_like(level, 2)
    for below in range(3):
        width = paddle.where(level > scalar_like(level, below), width + width, width)
    return width


def _decode_unsigned(code: Tensor, header: Tensor) -> Tensor:
    number = partial(scalar_like, code)
    index = code + masked(header, 0x3FFF) - number(255)
    bits = index * _coarseness(header // number(1 << 14)) * number(1 << 16)
    return paddle.where(code == number(0), code, bits).view("float32")


def _encode_unsigned(groups: _Groups, is_to_nearest: bool) -> tuple[Tensor, Tensor]:
    sizes, peak = groups.sizes, groups.peak
    number = partial(scalar_like, sizes)
    without_zeros = paddle.where(sizes == number(0), peak.expand(sizes.shape), sizes)
    least = without_zeros.min(axis=1, keepdim=True)
    if is_to_nearest:
        # A peak on the grid needs no code above it, so decoded values come back exactly.
        peak = peak - number(1)

    level = paddle.zeros_like(peak)  # the finest at which the codes span the group
    for shift in (17, 18, 19):
        span = peak // number(1 << shift) - least // number(1 << shift)
        level = level + (span > number(253)).astype("int32")
    coarseness = _coarseness(level)

    top = (peak // coarseness // number(1 << 16) + number(1)).maximum(number(255))
    index = (sizes.minimum(groups.limit) // coarseness + groups.dither) // number(1 << 16)
    lowest = sizes.minimum(number(1))  # only a zero gets the code 0
    code = (index - top + number(255)).maximum(lowest)
    return code, level * number(1 << 14) + top


def _binades(exponent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a group's exponent, the index of its code 0, and its lowest power of two."""
    number = partial(scalar_like, exponent)
    exponent = exponent.maximum(number(20))
    base = (exponent - number(16)) * number(8)
    bottom = (exponent - number(15)) * number(1 << 23)
    return exponent, base, bottom.view("float32")


def _decode_signed(code: Tensor, header: Tensor) -> Tensor:
    number = partial(scalar_like, code)
    _, base, bottom = _binades(header // number(1 << 7))
    kept = ((code.abs() + base) * number(1 << 20)).view("float32")
    size = paddle.where(code.abs() < number(8), kept + (kept - bottom), kept)
    return paddle.where(code < number(0), -size, size)


def _encode_signed(groups: _Groups) -> tuple[Tensor, Tensor]:
    sizes = groups.sizes
    number = partial(scalar_like, sizes)
    power_above = (groups.peak + number((1 << 20) - 1)) // number(1 << 23) + number(1)
    exponent, base, bottom = _binades(power_above)

    # Below the bottom the codes are evenly spaced, as the floats in the binade under it are.
    folded = (sizes.view("float32") * 0.5 + bottom * 0.5).view("int32")
    kept = sizes.maximum(folded).minimum(groups.limit)
    index = (kept // number(16) + groups.dither) // number(1 << 16)
    code = paddle.where(groups.is_negative, base - index, index - base)
    return code, exponent * number(128)
