"""Converting stored state a part at a time, so that the scratch memory has a bound."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Optional, Union

import numpy as np
import paddle
from paddle import Tensor

from ..common.request import GROUP, scales_spec
from ..paddle_api import compat
from .moments import decode_moment, encode_moment, moment_format_storing
from .weights import converted_master, decoded_weight

PART = 1 << 19  # elements

Source = Union[Tensor, np.ndarray]  # dense; NumPy holds bfloat16 as uint16
Decoder = Callable[[Tensor, Optional[Tensor]], Tensor]


def decoded_parts(
    stored: Source, scales: Source | None, place: compat.Place, decode: Decoder = decode_moment
) -> Iterator[Tensor]:
    """Yields a buffer's values as flat parts on `place`, in float32 or float64."""
    return map(decode, _parts_of(stored, place), _parts_of(scales, place, PART // GROUP))


def joined_parts(sources: Sequence[Source], place: compat.Place) -> Iterator[Tensor]:
    """Yields all values of sources of one dtype as flat parts on `place`, in any order.

    Large sources are cut, and small ones of one shape are joined.
    """
    small: dict[tuple[bool, tuple[int, ...]], list[Source]] = {}
    for source in sources:
        shape = tuple(source.shape)
        if math.prod(shape) > PART // 8 or not shape:
            yield from _parts_of(source, place)
        elif 0 not in shape:
            small.setdefault((isinstance(source, np.ndarray), shape), []).append(source)
    for (is_array, shape), alike in small.items():
        most = PART // math.prod(shape)
        for first in range(0, len(alike), most):
            some = alike[first : first + most]
            if is_array:
                yield from _parts_of(np.concatenate(some), place)
            else:  # moved here, because concat would move a pinned original to the GPU
                moved = [compat.moved(tensor, place) for tensor in some]
                yield from _parts_of(paddle.concat(moved), place)


def encoded(
    parts: Iterator[Tensor], shape: list[int], dtype: str, place: compat.Place
) -> tuple[Tensor, Tensor | None]:
    """Returns a new buffer of `dtype` with the values of those parts, and its scales if any."""
    stored = compat.zeros(shape, dtype, place)
    scales = None
    if moment_format_storing(dtype).group_size > 1:
        scales_dtype, scales_shape = scales_spec(shape)
        scales = compat.zeros(scales_shape, scales_dtype, place)
    for number, values in enumerate(parts):
        part, part_scales = encode_moment(values, dtype)
        _write_part(stored, number * PART, part)
        if part_scales is not None:
            _write_part(scales, number * PART // GROUP, part_scales)
    return stored, scales


def master(param: Tensor, old: Tensor | None, dtype: str, place: compat.Place) -> Tensor:
    """Returns a new master of `dtype` on `place`, from an old one of any format or from none."""
    new = compat.zeros(list(param.shape), dtype, place)
    if old is None and dtype != "float32":
        return new  # a rest of zero
    work_place = compat.place_of(param)
    pairs = zip(_parts_of(param, work_place), _parts_of(old, work_place))
    for number, (part, old_part) in enumerate(pairs):
        _write_part(new, number * PART, converted_master(part, old_part, dtype))
    return new


def weight(param: Tensor, master: Tensor | None, place: compat.Place) -> Tensor:
    """Returns a new tensor on `place` with the float32 weight that the two stand for."""
    new, work_place = compat.zeros(list(param.shape), "float32", place), compat.place_of(param)
    parts = map(decoded_weight, _parts_of(param, work_place), _parts_of(master, work_place))
    for number, part in enumerate(parts):
        _write_part(new, number * PART, part)
    return new


def _parts_of(source: Source | None, place: compat.Place, length: int = PART) -> Iterator[Tensor]:
    """Yields flat parts on `place`, or None without end if there is no source."""
    if source is None:
        yield from itertools.repeat(None)
    elif isinstance(source, np.ndarray):
        flat = source.reshape(-1)
        native_dtype = source.dtype.newbyteorder("=")
        for begin in range(0, flat.size, length):
            part = flat[begin : begin + length].astype(native_dtype, copy=False)
            yield compat.from_numpy(part, None, place)
    elif size := math.prod(source.shape):
        flat = compat.flattened(compat.contiguous(source.detach()))
        for begin in range(0, size, length):
            yield compat.moved(compat.flat_view(flat, begin, min(begin + length, size)), place)


def _write_part(target: Tensor, begin: int, part: Tensor) -> None:
    view = compat.flat_view(compat.flattened(target), begin, begin + part.shape[0])
    compat.overwrite(view, compat.moved(part, target.place))
