"""The storage formats in Paddle ops, for the composite backend and for converting state.

The encodings are explained in custom_ops/core/formats.h. All tensors here are dense and not empty.
"""

from __future__ import annotations

import paddle
from paddle import Tensor

from ..paddle_api.compat import cast, dtype_name
from ..request import WEIGHT_DTYPES, Weights
from . import int8
from .bits import Noise, bits_of, masked, noise_for, shifted

_UPPER_HALF = -0x10000


def _upper_half(bits: Tensor) -> Tensor:
    return masked(bits, _UPPER_HALF).view("float32").astype("bfloat16")


def _rounded(flat: Tensor, dtype: str) -> Tensor:
    """To nearest, ties to even. Paddle 2.6's own casts to the half types truncate."""
    if dtype not in ("float16", "bfloat16"):
        return cast(flat, dtype)
    bits, dropped = bits_of(flat), 16 if dtype == "bfloat16" else 13
    almost_half = paddle.full_like(bits, (1 << dropped - 1) - 1)
    bits = masked(bits + masked(shifted(bits, dropped), 1) + almost_half, -(1 << dropped))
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
        return _upper_half(bits_of(flat) + noise_for(noise, flat)), None
    if master_dtype in (None, "float32"):
        return _rounded(flat, param_dtype), flat if master_dtype else None
    bits = bits_of(flat)
    if layout is Weights.SPLIT24:
        bits = bits + shifted(noise_for(noise, flat), 8)
    param = _upper_half(bits + paddle.full_like(bits, 0x8000))
    return param, _rest(param, bits, master_dtype)


def _rest(param: Tensor, bits: Tensor, dtype: str) -> Tensor:
    rest = paddle.clip(bits - param.astype("float32").view("int32"), -0x8000, 0x7FFF)
    return (rest if dtype == "int16" else shifted(rest, 8)).astype(dtype)


def convert_master(param: Tensor, master: Tensor | None, dtype: str) -> Tensor:
    """The formats round ties differently, so a master on a tie moves by its last bit to keep
    rounding to the parameter."""
    if master is None:
        return param.astype(dtype) if dtype == "float32" else paddle.zeros(param.shape, dtype)
    flat_param = param.reshape([-1])
    if dtype_name(master) != "float32" and dtype_name(param) != "bfloat16":
        return convert_master(param, None, dtype)  # a rest belongs to the weight it was cut from
    weight = decode_weight(flat_param, master)
    bits = bits_of(weight)
    if dtype != "float32":
        return _rest(flat_param, bits, dtype).reshape(param.shape)
    on_tie = cast(_rounded(weight, dtype_name(param)), "float32") != cast(flat_param, "float32")
    return (bits + on_tie.astype("int32")).view("float32").reshape(param.shape)


def decode_moment(moment: Tensor, headers: Tensor | None, real: str) -> Tensor:
    return cast(moment if headers is None else int8.decode(moment, headers), real)


def encode_moment(values: Tensor, dtype: str, noise: Noise | None) -> tuple[Tensor, Tensor | None]:
    """Returns the stored moment and its headers, flat. int8 is signed, and uint8 not."""
    flat = values.reshape([-1])
    if dtype in ("float32", "float64"):
        return cast(flat, dtype), None
    flat = cast(flat, "float32")
    if dtype == "bfloat16":
        return _upper_half(bits_of(flat) + noise_for(noise, flat)), None
    return int8.encode(flat, dtype, noise)
