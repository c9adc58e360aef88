"""Bit patterns and rounding noise in Paddle ops, for the storage formats."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ..request import GROUP, Settings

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


def noise_for(noise: Noise | None, flat: Tensor) -> Tensor:
    """Without noise, a constant half step rounds to nearest."""
    return noise.like(flat) if noise else paddle.full_like(flat, 0x8000, "int32")


def masked(bits: Tensor, mask: int) -> Tensor:
    return paddle.bitwise_and(bits, paddle.full_like(bits, mask))


def shifted(bits: Tensor, places: int) -> Tensor:
    """An arithmetic shift right. Paddle 2.6 has none, and its division rounds toward zero."""
    return masked(bits, -(1 << places)) // paddle.full_like(bits, 1 << places)


def bits_of(flat: Tensor) -> Tensor:
    bits = flat.view("int32")
    return paddle.where(paddle.isnan(flat), paddle.full_like(bits, 0x7FC00000), bits)
