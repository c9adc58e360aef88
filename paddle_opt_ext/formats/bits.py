"""Bit patterns and rounding noise in Paddle ops. Nothing here makes the host wait for a device."""

from __future__ import annotations

from functools import cached_property

import paddle
from paddle import Tensor

from ..common.request import GROUP, Settings
from ..paddle_api import compat
from ..paddle_api.compat import scalar_like

_WORD = 2**64 - 1
# The hash of custom_ops/core/noise.h: a shift and a factor for each round.
_MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


def masked(bits: Tensor, mask: int) -> Tensor:
    return paddle.bitwise_and(bits, scalar_like(bits, mask))


def shifted(bits: Tensor, places: int) -> Tensor:
    """Shifts right, keeping the sign. Paddle 2.6 has no shift, and its division truncates."""
    return masked(bits, -(1 << places)) // scalar_like(bits, 1 << places)


def bits_of(flat: Tensor) -> Tensor:
    """Returns the bits of float32 values, with one pattern for every NaN."""
    bits = flat.view("int32")
    return paddle.where(paddle.isnan(flat), paddle.full_like(bits, 0x7FC00000), bits)


def upper_half(bits: Tensor) -> Tensor:
    """Returns the bfloat16 that is the upper half of each float32 bit pattern."""
    return masked(bits, -0x10000).view("float32").astype("bfloat16")


def _mixed_number(x: int) -> int:
    for places, factor in _MIX_ROUNDS:
        x = ((x ^ (x >> places)) * factor) & _WORD
    return x


def _mixed(x: Tensor) -> Tensor:
    """The same hash on int64, whose products wrap around as those of unsigned integers do."""
    for places, factor in _MIX_ROUNDS:
        without_sign = masked(shifted(x, places), _WORD >> places)
        x = paddle.bitwise_xor(x, without_sign) * scalar_like(x, _as_signed(factor))
    return x


def _as_signed(word: int) -> int:
    return word - 2**64 if word >= 2**63 else word


class Noise:
    """The kernels' rounding noise for one parameter in one step."""

    def __init__(self, settings: Settings, step: int, size: int, place: compat.Place) -> None:
        key = _mixed_number((_mixed_number(settings.noise_key & _WORD) + step) & _WORD)
        self._key = (key + settings.first_element // GROUP) & _WORD
        self._size = size
        self._place = place

    def stream(self, number: int) -> Tensor:
        """Returns an int32 in [0, 65536) for each element.

        Stream 0 is the weight's, and the buffers' follow.
        """
        of_groups = masked(shifted(self._hashes, 16 * number), 0xFFFF).astype("int32")
        noise = paddle.bitwise_xor(of_groups.unsqueeze(1), self._patterns.unsqueeze(0))
        return compat.flat_view(noise.reshape([-1]), 0, self._size)

    @cached_property
    def _hashes(self) -> Tensor:
        """One for each group of elements."""
        groups = compat.arange((self._size + GROUP - 1) // GROUP, self._place)
        return _mixed(groups + scalar_like(groups, _as_signed(self._key)))

    @cached_property
    def _patterns(self) -> Tensor:
        """The bits that each element of a group flips in the group's hash."""
        places = compat.arange(GROUP, self._place)
        spread = places * scalar_like(places, 0x9E3779B9)
        return masked(shifted(spread, 16), 0xFFFF).astype("int32")


def dither(noise: Noise | None, stream: int, flat: Tensor) -> Tensor:
    """Returns what is added below the kept bits. Without noise, half a step rounds to nearest."""
    if noise is None:
        return paddle.full_like(flat, 0x8000, "int32")
    return noise.stream(stream)
