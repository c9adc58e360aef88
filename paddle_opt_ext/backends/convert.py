"""Converting stored state, a part at a time, so that the scratch memory has a bound."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Optional, Union

import numpy as np
import paddle
from paddle import Tensor

from ..paddle_api import compat
from ..request import GROUP
from . import formats

PART = 1 << 19  # elements

Source = Union[Tensor, np.ndarray]  # dense; NumPy holds bfloat16 as uint16
Decoder = Callable[[Tensor, Optional[Tensor], str], Tensor]


def _parts_of(source: Source | None, place: compat.Place, length: int = PART) -> Iterator[Tensor]:
    while source is None:
        yield None
    if isinstance(source, np.ndarray):
        flat, dtype = source.reshape(-1), source.dtype.newbyteorder("=")
        for begin in range(0, flat.size, length):
            yield paddle.to_tensor(flat[begin : begin + length].astype(dtype), place=place)
    elif size := math.prod(source.shape):
        flat = compat.contiguous(source.detach()).reshape([-1])
        for begin in range(0, size, length):
            yield compat.moved(compat.flat_view(flat, begin, min(begin + length, size)), place)


def decoded_parts(
    moment: Source,
    headers: Source | None,
    place: compat.Place,
    decode: Decoder = formats.decode_moment,
) -> Iterator[Tensor]:
    """Flat, in float32 or float64."""
    for part, header in zip(_parts_of(moment, place), _parts_of(headers, place, PART // GROUP)):
        yield decode(part, header, "float64" if compat.dtype_name(part) == "float64" else "float32")


def _put(target: Tensor, begin: int, part: Tensor) -> None:
    view = compat.flat_view(target.reshape([-1]), begin, begin + part.shape[0])
    compat.overwrite(view, compat.moved(part, target.place))


def encoded(
    parts: Iterator[Tensor], shape: list[int], dtype: str, place: compat.Place
) -> tuple[Tensor, Tensor | None]:
    """A new buffer with those values, and its headers."""
    moment, headers = compat.zeros(shape, dtype, place), None
    if dtype in ("int8", "uint8"):
        headers = compat.zeros([-(-math.prod(shape) // GROUP)], "bfloat16", place)
    for number, values in enumerate(parts):
        part, header = formats.encode_moment(values, dtype, None)
        _put(moment, number * PART, part)
        if header is not None:
            _put(headers, number * PART // GROUP, header)
    return moment, headers


def master(param: Tensor, old: Tensor | None, dtype: str, place: compat.Place) -> Tensor:
    """A new master of `dtype` for the same parameter, from an old one of any format or None."""
    new, where = compat.zeros(list(param.shape), dtype, place), compat.place_of(param)
    if old is not None or dtype == "float32":
        for number, pair in enumerate(zip(_parts_of(param, where), _parts_of(old, where))):
            _put(new, number * PART, formats.convert_master(*pair, dtype))
    return new
