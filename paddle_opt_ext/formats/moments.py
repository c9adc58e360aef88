"""The formats of a rule's buffers, in Paddle ops. custom_ops/core/formats.h has their twins.

All tensors here are dense and not empty.
"""

from __future__ import annotations

from typing import ClassVar

from paddle import Tensor

from ..common.request import GROUP, Moments
from ..paddle_api import compat
from . import int8
from .bits import Noise, bits_of, dither, upper_half


class MomentFormat:
    """One value of `moment_format`."""

    name: ClassVar[str]
    code: ClassVar[Moments]  # for the kernels; its `specs` lists the tensors of a buffer
    dtypes: ClassVar[tuple[str, ...]]  # in which it stores values
    is_plain: ClassVar[bool] = False  # whether the values are stored at full precision
    group_size: ClassVar[int] = 1  # the elements that are encoded together, and must stay together
    key_suffix: ClassVar[str] = ""  # so that no reader of a checkpoint takes codes for numbers

    def encode(
        self, flat: Tensor, dtype: str, noise: Noise | None = None, stream: int = 0
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the stored values and their scales. Without noise it rounds to nearest."""
        raise NotImplementedError

    def allow_only_sound_values(self, scales: Tensor, signed: bool) -> bool:
        """Returns whether no codes with these scales could be NaN, or inf if signed."""
        raise NotImplementedError

    def decode(self, stored: Tensor, scales: Tensor | None) -> Tensor:
        """Returns the values in float32, or in float64 if they are stored so."""
        if compat.dtype_name(stored) == "float64":
            return stored
        return compat.cast(stored, "float32")


class _Plain(MomentFormat):
    name = "float32"
    code = Moments.FLOAT32
    dtypes = ("float32", "float64")
    is_plain = True

    def encode(
        self, flat: Tensor, dtype: str, noise: Noise | None = None, stream: int = 0
    ) -> tuple[Tensor, None]:
        return compat.cast(flat, dtype), None


class _Bfloat16(MomentFormat):
    name = "bfloat16"
    code = Moments.BFLOAT16
    dtypes = ("bfloat16", "float16")  # the second only in stock checkpoints

    def encode(
        self, flat: Tensor, dtype: str, noise: Noise | None = None, stream: int = 0
    ) -> tuple[Tensor, None]:
        flat = compat.cast(flat, "float32")
        return upper_half(bits_of(flat) + dither(noise, stream, flat)), None


class _Int8(MomentFormat):
    name = "int8"
    code = Moments.INT8
    dtypes = ("int8", "uint8")
    group_size = GROUP
    key_suffix = "_int8"

    def encode(
        self, flat: Tensor, dtype: str, noise: Noise | None = None, stream: int = 0
    ) -> tuple[Tensor, Tensor]:
        return int8.encode(compat.cast(flat, "float32"), dtype, noise, stream)

    def allow_only_sound_values(self, scales: Tensor, signed: bool) -> bool:
        return compat.item(int8.allow_only_sound_values(scales, signed))

    def decode(self, stored: Tensor, scales: Tensor | None) -> Tensor:
        return int8.decode(stored, scales)


MOMENT_FORMATS = {each.name: each for each in (_Plain(), _Bfloat16(), _Int8())}
_BY_CODE = {each.code: each for each in MOMENT_FORMATS.values()}
_BY_DTYPE = {dtype: each for each in MOMENT_FORMATS.values() for dtype in each.dtypes}


def moment_format(code: Moments) -> MomentFormat:
    return _BY_CODE[code]


def moment_format_storing(dtype: str) -> MomentFormat:
    """Returns the format of a stored buffer, which its dtype tells."""
    return _BY_DTYPE[dtype]


def is_moment_dtype(dtype: str) -> bool:
    return dtype in _BY_DTYPE
