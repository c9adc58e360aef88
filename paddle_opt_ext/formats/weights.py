"""The formats of a weight and its master, in Paddle ops. custom_ops/core/formats.h has their twins.

The parameter is always the truth. A master that does not round to it is ignored, so a weight that
was set from outside is never overwritten by an old master. All tensors here are flat and not empty.
"""

from __future__ import annotations

import paddle
from paddle import Tensor

from ..common.errors import Unsupported
from ..common.request import WEIGHT_DTYPES, Weights
from ..paddle_api.compat import cast, dtype_name, scalar_like
from .bits import Noise, bits_of, dither, masked, shifted, upper_half

HALF_DTYPES = ("float16", "bfloat16")
_WEIGHT_STREAM = 0


class WeightFormat:
    """A parameter's dtype together with one value of `master_format`. This one has no master."""

    name = "float32"  # the value of master_format
    adds_precision = False  # whether stock Paddle would keep a float32 master in its place
    master_key = ""  # how the master's key ends in a checkpoint

    def __init__(self, code: Weights) -> None:
        self.code = code  # for the kernels
        self.param_dtype, self.master_dtype = WEIGHT_DTYPES[code]

    def encode(self, weight: Tensor, noise: Noise | None = None) -> tuple[Tensor, Tensor | None]:
        """Returns the parameter and its master. Without noise it rounds to nearest."""
        return _rounded(weight, self.param_dtype), None

    def decode(self, param: Tensor, master: Tensor | None) -> Tensor:
        """Returns the weight in float32, or in float64 if the parameter is."""
        return param if dtype_name(param) == "float64" else cast(param, "float32")

    def master_for(self, param: Tensor, weight: Tensor) -> Tensor:
        """Returns the master that gives `weight` together with this very parameter."""
        raise NotImplementedError


class _Float32Master(WeightFormat):
    adds_precision = True
    master_key = "w_0"

    def encode(self, weight: Tensor, noise: Noise | None = None) -> tuple[Tensor, Tensor]:
        return _rounded(weight, self.param_dtype), weight

    def decode(self, param: Tensor, master: Tensor | None) -> Tensor:
        return paddle.where(_rounds_to(master, param), master, cast(param, "float32"))

    def master_for(self, param: Tensor, weight: Tensor) -> Tensor:
        # The formats round ties differently, so a weight on a tie moves by its last bit.
        is_on_tie = paddle.logical_not(_rounds_to(weight, param))
        return (bits_of(weight) + is_on_tie.astype("int32")).view("float32")


class _Split32(WeightFormat):
    """The master is the rest: what must be added to the parameter's bits to give the weight's."""

    name = "split32"
    adds_precision = True
    master_key = "master_split32_0"
    dropped_bits = 0

    def encode(self, weight: Tensor, noise: Noise | None = None) -> tuple[Tensor, Tensor]:
        bits = bits_of(weight)
        if self.dropped_bits:
            bits = bits + shifted(dither(noise, _WEIGHT_STREAM, weight), 16 - self.dropped_bits)
        param = upper_half(bits + scalar_like(bits, 0x8000))
        return param, self._rest(param, bits)

    def decode(self, param: Tensor, master: Tensor | None) -> Tensor:
        assert master is not None
        upper = cast(param, "float32").view("int32")
        joined = upper + master.astype("int32") * scalar_like(upper, 1 << self.dropped_bits)
        crosses_zero = paddle.bitwise_xor(joined, upper) < scalar_like(upper, 0)
        return paddle.where(crosses_zero, upper, joined).view("float32")

    def master_for(self, param: Tensor, weight: Tensor) -> Tensor:
        return self._rest(param, bits_of(weight))

    def _rest(self, param: Tensor, bits: Tensor) -> Tensor:
        rest = paddle.clip(bits - param.astype("float32").view("int32"), -0x8000, 0x7FFF)
        return shifted(rest, self.dropped_bits).astype(self.master_dtype)


class _Split24(_Split32):
    name = "split24"
    master_key = "master_split24_0"
    dropped_bits = 8


class _Stochastic(WeightFormat):
    """No master: the weight is rounded up or down at random, so that it is right on average."""

    name = "stochastic"
    adds_precision = True

    def encode(self, weight: Tensor, noise: Noise | None = None) -> tuple[Tensor, None]:
        return upper_half(bits_of(weight) + dither(noise, _WEIGHT_STREAM, weight)), None


_BARE = [
    WeightFormat(code)
    for code in (Weights.FLOAT32, Weights.FLOAT64, Weights.FLOAT16, Weights.BFLOAT16)
]
_PRECISE = [
    _Float32Master(Weights.FLOAT16_MASTER),
    _Float32Master(Weights.BFLOAT16_MASTER),
    _Split32(Weights.SPLIT32),
    _Split24(Weights.SPLIT24),
    _Stochastic(Weights.STOCHASTIC),
]
_BY_CODE = {each.code: each for each in (*_BARE, *_PRECISE)}
_BARE_BY_DTYPE = {each.param_dtype: each for each in _BARE}
_PRECISE_BY_NAME = {(each.name, each.param_dtype): each for each in _PRECISE}
_BY_MASTER_DTYPE = {each.master_dtype: each for each in _PRECISE if each.master_dtype}

MASTER_FORMAT_NAMES = tuple(dict.fromkeys(each.name for each in _PRECISE))
MASTER_DTYPES = tuple(_BY_MASTER_DTYPE)


def weight_format(code: Weights) -> WeightFormat:
    return _BY_CODE[code]


def choose_weight_format(dtype: str, master_format: str, multi_precision: bool) -> WeightFormat:
    """Returns the format that those options give a parameter of that dtype."""
    if dtype not in _BARE_BY_DTYPE:
        if dtype in ("int8", "uint8") or dtype.startswith("float8"):
            raise Unsupported(
                f"{dtype} weights need AdamWCustom's quantization_config to be trained"
            )
        raise Unsupported(f"{dtype} weights cannot be trained: only real floating-point ones can")
    if dtype not in HALF_DTYPES or not multi_precision:
        return _BARE_BY_DTYPE[dtype]
    if (master_format, dtype) not in _PRECISE_BY_NAME:
        raise Unsupported(
            f"master_format={master_format!r} needs bfloat16 weights, which are the upper half of "
            "a float32. For float16 weights use master_format='float32'."
        )
    return _PRECISE_BY_NAME[master_format, dtype]


def weight_format_storing(master_dtype: str) -> WeightFormat:
    """Returns a format that decodes a stored master, which its dtype tells."""
    return _BY_MASTER_DTYPE[master_dtype]


def master_dtype_of_key(key: str) -> str:
    """Returns the dtype that a master must have under that key of a checkpoint."""
    for dtype, each in _BY_MASTER_DTYPE.items():
        if key.endswith(each.master_key):
            return dtype
    return "float32"


def is_plain_master(master: Tensor | None) -> bool:
    """Returns whether that is a float32 master, as stock Paddle keeps."""
    return master is not None and dtype_name(master) == "float32"


def converted_master(param: Tensor, master: Tensor | None, dtype: str) -> Tensor:
    """Returns a master of `dtype` for the same weight, from one of any format or from none."""
    if _is_usable(master, param):
        return weight_format_storing(dtype).master_for(param, decoded_weight(param, master))
    if dtype == "float32":
        return param.astype(dtype)
    return paddle.zeros_like(param.astype("float32")).astype(dtype)


def decoded_weight(param: Tensor, master: Tensor | None) -> Tensor:
    """Returns the float32 weight that a parameter stands for, with any master or with none."""
    if _is_usable(master, param):
        return weight_format_storing(dtype_name(master)).decode(param, master)
    return cast(param, "float32")


def _is_usable(master: Tensor | None, param: Tensor) -> bool:
    """A rest means nothing beside a parameter that has since been cast to another dtype."""
    return is_plain_master(master) or (master is not None and dtype_name(param) == "bfloat16")


def _rounds_to(weight: Tensor, param: Tensor) -> Tensor:
    return cast(_rounded(weight, dtype_name(param)), "float32") == cast(param, "float32")


def _rounded(weight: Tensor, dtype: str) -> Tensor:
    """Rounds to nearest, with ties to even. Paddle 2.6's own casts to the half types truncate."""
    if dtype not in HALF_DTYPES:
        return cast(weight, dtype)
    dropped = 16 if dtype == "bfloat16" else 13
    bits = bits_of(weight)
    is_odd = masked(shifted(bits, dropped), 1)
    almost_half = scalar_like(bits, (1 << (dropped - 1)) - 1)
    rounded = masked(bits + is_odd + almost_half, -(1 << dropped)).view("float32")
    if dtype == "float16":  # whose subnormals are spaced like the floats around 0.75
        subnormal = ((weight.abs() + 0.75) - 0.75) * weight.sign()
        rounded = paddle.where(weight.abs() < 2**-14, subnormal, rounded)
    return rounded.astype(dtype)
