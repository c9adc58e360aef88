"""The storage formats in Paddle ops, for the composite backend and for converting state.

The encodings are explained in custom_ops/core/formats.h. All tensors here are dense and not empty.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ..paddle_api.compat import cast, dtype_name
from ..request import GROUP, WEIGHT_DTYPES, Settings, Weights

_UPPER_HALF = -0x10000
_WORD = 2**64 - 1


def _mix(x: Any) -> Any:
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _WORD
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _WORD
    return x ^ (x >> 31)


class Noise:
    """The kernels' rounding noise for one parameter and step: integers in [0, 65536)."""

    def __init__(self, settings: Settings, step: int, stream: int) -> None:
        """`stream` is 0 for the weight, and counts on through the buffers."""
        key = _mix((_mix(settings.noise_key & _WORD) + step) & _WORD)
        self.key = (key + settings.first_element // GROUP) & _WORD
        self.shift = np.uint64(16 * stream)

    def like(self, flat: Tensor) -> Tensor:
        size = flat.shape[0]
        hashes = _mix(np.arange(-(-size // GROUP), dtype="uint64") + np.uint64(self.key))
        patterns = np.arange(GROUP, dtype="uint32") * np.uint32(0x9E3779B9) >> np.uint32(16)
        noise = ((hashes >> self.shift).astype("uint16")[:, None] ^ patterns).reshape(-1)[:size]
        return paddle.to_tensor(noise.astype("int32"), place=flat.place)


def _noise(noise: Noise | None, flat: Tensor) -> Tensor:
    """Without noise, a constant half step rounds to nearest."""
    return noise.like(flat) if noise else paddle.full_like(flat, 0x8000, "int32")


def _masked(bits: Tensor, mask: int) -> Tensor:
    return paddle.bitwise_and(bits, paddle.full_like(bits, mask))


def _shifted(bits: Tensor, places: int) -> Tensor:
    """An arithmetic shift right. Paddle 2.6 has none, and its division rounds toward zero."""
    return _masked(bits, -(1 << places)) // paddle.full_like(bits, 1 << places)


def _bits(flat: Tensor) -> Tensor:
    bits = flat.view("int32")
    return paddle.where(paddle.isnan(flat), paddle.full_like(bits, 0x7FC00000), bits)


def _upper_half(bits: Tensor) -> Tensor:
    return _masked(bits, _UPPER_HALF).view("float32").astype("bfloat16")


def _rounded(flat: Tensor, dtype: str) -> Tensor:
    """To nearest, ties to even. Paddle 2.6's own casts to the half types truncate."""
    if dtype not in ("float16", "bfloat16"):
        return cast(flat, dtype)
    bits, dropped = _bits(flat), 16 if dtype == "bfloat16" else 13
    almost_half = paddle.full_like(bits, (1 << dropped - 1) - 1)
    bits = _masked(bits + _masked(_shifted(bits, dropped), 1) + almost_half, -(1 << dropped))
    rounded = bits.view("float32")
    if dtype == "float16":  # whose subnormals are spaced like the floats around 0.75
        rounded = paddle.where(
            flat.abs() < 2**-14, ((flat.abs() + 0.75) - 0.75) * flat.sign(), rounded
        )
    return rounded.astype(dtype)


def decode_weight(param: Tensor, master: Tensor | None) -> Tensor:
    """The weight at full precision. The master's dtype tells its format."""
    if dtype_name(param) == "float64":
        return param
    coarse = cast(param, "float32").reshape([-1])
    if master is None:
        return coarse.reshape(param.shape)
    master = master.reshape([-1])
    if dtype_name(master) == "float32":
        current = cast(_rounded(master, dtype_name(param)), "float32") == coarse
        return paddle.where(current, master, coarse).reshape(param.shape)
    upper = coarse.view("int32")
    rest = master.astype("int32")
    joined = upper + (rest if dtype_name(master) == "int16" else rest * paddle.full_like(rest, 256))
    void = paddle.bitwise_xor(joined, upper) < 0
    return paddle.where(void, upper, joined).view("float32").reshape(param.shape)


def encode_weight(
    weight: Tensor, layout: Weights, noise: Noise | None
) -> tuple[Tensor, Tensor | None]:
    """Returns the parameter and its master, flat."""
    flat = weight.reshape([-1])
    param_dtype, master_dtype = WEIGHT_DTYPES[layout]
    if layout is Weights.STOCHASTIC:
        return _upper_half(_bits(flat) + _noise(noise, flat)), None
    if master_dtype in (None, "float32"):
        return _rounded(flat, param_dtype), flat if master_dtype else None
    bits = _bits(flat)
    if layout is Weights.SPLIT24:
        bits = bits + _shifted(_noise(noise, flat), 8)
    param = _upper_half(bits + paddle.full_like(bits, 0x8000))
    return param, _rest(param, bits, master_dtype)


def _rest(param: Tensor, bits: Tensor, dtype: str) -> Tensor:
    rest = paddle.clip(bits - param.astype("float32").view("int32"), -0x8000, 0x7FFF)
    return (rest if dtype == "int16" else _shifted(rest, 8)).astype(dtype)


def convert_master(param: Tensor, master: Tensor | None, dtype: str) -> Tensor:
    """A new master of `dtype` for the same parameter, from an old one of any format or None.

    The formats round ties differently, so a master on a tie moves by its last bit to keep
    rounding to the parameter.
    """
    if master is None:
        return param.astype(dtype) if dtype == "float32" else paddle.zeros(param.shape, dtype)
    flat_param = param.reshape([-1])
    if dtype_name(master) != "float32" and dtype_name(param) != "bfloat16":
        return convert_master(param, None, dtype)  # a rest belongs to the weight it was cut from
    weight = decode_weight(flat_param, master)
    bits = _bits(weight)
    if dtype != "float32":
        return _rest(flat_param, bits, dtype).reshape(param.shape)
    on_tie = cast(_rounded(weight, dtype_name(param)), "float32") != cast(flat_param, "float32")
    return (bits + on_tie.astype("int32")).view("float32").reshape(param.shape)


def _in_groups(flat: Tensor) -> Tensor:
    if padding := -flat.shape[0] % GROUP:
        flat = paddle.concat([flat, paddle.zeros([padding], flat.dtype)])
    return flat.reshape([-1, GROUP])


def decode_moment(moment: Tensor, scale: Tensor | None, real: str) -> Tensor:
    if scale is None:
        return cast(moment, real)
    second = dtype_name(moment) == "uint8"
    code = _in_groups(moment.reshape([-1]).astype("float32"))
    scaled = code * (scale.astype("float32") * (1 / 255 if second else 1 / 127**2)).reshape([-1, 1])
    values = (scaled * (scaled if second else code.abs())).reshape([-1])
    return cast(values[: math.prod(moment.shape)].reshape(moment.shape), real)


def encode_moment(values: Tensor, dtype: str, noise: Noise | None) -> tuple[Tensor, Tensor | None]:
    """Returns the stored moment and its scales, flat. int8 is signed, and uint8 not."""
    flat = values.reshape([-1])
    if dtype in ("float32", "float64"):
        return cast(flat, dtype), None
    flat = cast(flat, "float32")
    if dtype == "bfloat16":
        return _upper_half(_bits(flat) + _noise(noise, flat)), None
    second = dtype == "uint8"
    size = _in_groups(flat.sqrt() if second else flat.abs())
    peak = _masked(_bits(size), 0x7FFFFFFF).max(axis=1)
    floor = paddle.full_like(peak, 0x00800000)
    scale = _upper_half(paddle.maximum(peak + paddle.full_like(peak, 0xFFFF), floor))
    inverse = paddle.reciprocal(scale.astype("float32")).reshape([-1, 1])
    fraction = (size * inverse).reshape([-1])[: flat.shape[0]]
    fraction = fraction if second else fraction.sqrt()
    fraction = paddle.where(fraction < 1, fraction, paddle.ones_like(fraction))
    fixed_point = (fraction * ((255 if second else 127) * 65536.0)).astype("int32")
    code = _shifted(fixed_point + _noise(noise, flat), 16)
    code = paddle.clip(code, min=1) if second else paddle.where(flat < 0, -code, code)
    return code.astype(dtype), scale
