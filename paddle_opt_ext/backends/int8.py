"""The 8-bit code of the moments in Paddle ops. custom_ops/core/int8.h explains it."""

from __future__ import annotations

import math

import paddle
from paddle import Tensor

from ..paddle_api.compat import dtype_name
from ..request import GROUP
from .bits import Noise, masked, noise_for


def in_groups(tensor: Tensor) -> Tensor:
    flat = tensor.reshape([-1])
    if padding := -flat.shape[0] % GROUP:
        flat = paddle.concat([flat, paddle.zeros([padding], flat.dtype)])
    return flat.reshape([-1, GROUP])


def _same(like: Tensor, value: int) -> Tensor:
    """Paddle's scalar arithmetic, and its full_like of large integers, go through float32."""
    return paddle.to_tensor(value, dtype="int32", place=like.place)


def _coarseness(steps: Tensor) -> Tensor:
    """2 to the power of (shift - 16), from shift - 17."""
    table = paddle.to_tensor([2, 4, 8, 16], dtype="int32", place=steps.place)
    return paddle.gather(table, steps.reshape([-1])).reshape([-1, 1])


def _binades(exponent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    exponent = exponent.maximum(_same(exponent, 20))
    bottom = (exponent - _same(exponent, 15)) * _same(exponent, 1 << 23)
    return exponent, (exponent - _same(exponent, 16)) * _same(exponent, 8), bottom.view("float32")


def decode(moment: Tensor, headers: Tensor) -> Tensor:
    code = in_groups(moment.astype("int32"))
    header = masked(headers.view("int16").astype("int32"), 0xFFFF).reshape([-1, 1])
    if dtype_name(moment) == "uint8":
        index = code + masked(header, 0x3FFF) - _same(code, 255)
        bits = index * _coarseness(header // _same(code, 1 << 14)) * _same(code, 1 << 16)
        values = paddle.where(code == 0, code, bits).view("float32")
    else:
        _, base, bottom = _binades(header // _same(code, 1 << 7))
        kept = ((code.abs() + base) * _same(code, 1 << 20)).view("float32")
        size = paddle.where(code.abs() < 8, kept + (kept - bottom), kept)
        values = paddle.where(code < 0, -size, size)
    return values.reshape([-1])[: math.prod(moment.shape)].reshape(moment.shape)


def encode(flat: Tensor, dtype: str, noise: Noise | None) -> tuple[Tensor, Tensor]:
    def number(value: int) -> Tensor:
        return _same(flat, value)

    signed = in_groups(flat.view("int32"))
    bits = paddle.bitwise_and(signed, number(0x7FFFFFFF))
    largest = bits.max(axis=1, keepdim=True)
    is_infinite = (largest >= number(0x7F800000)).astype("int32")
    limit = number(0x7F700000) + is_infinite * number(0x7FC00000 - 0x7F700000)
    peak, dither = largest.minimum(limit), in_groups(noise_for(noise, flat))
    if dtype == "uint8":
        least = paddle.where(bits == 0, peak.expand(bits.shape), bits).min(axis=1, keepdim=True)
        if noise is None:
            # A peak on the grid needs no code above it, so decoded values come back exactly.
            peak = peak - number(1)
        spans = (peak // number(1 << s) - least // number(1 << s) for s in (17, 18, 19))
        steps = sum(((span > 253).astype("int32") for span in spans), number(0))
        coarseness = _coarseness(steps)
        top = (peak // coarseness // number(1 << 16) + number(1)).maximum(number(255))
        index = (bits.minimum(limit) // coarseness + dither) // number(1 << 16)
        code = (index - top + number(255)).maximum(bits.minimum(number(1)))
        header = steps * number(1 << 14) + top
    else:
        power = (peak + number((1 << 20) - 1)) // number(1 << 23) + number(1)
        exponent, base, bottom = _binades(power)
        folded = (bits.view("float32") * 0.5 + bottom * 0.5).view("int32")
        index = (bits.maximum(folded).minimum(limit) // number(16) + dither) // number(1 << 16)
        code, header = paddle.where(signed < 0, base - index, index - base), exponent * number(128)
    header = header - masked(header, 0x8000) * number(2)
    code = code.reshape([-1])[: flat.shape[0]]
    return code.astype(dtype), header.reshape([-1]).astype("int16").view("bfloat16")
