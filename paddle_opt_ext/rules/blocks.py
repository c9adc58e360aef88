"""Sums over blocks, and back, in Paddle ops. A tensor here holds the given `lines`."""

from __future__ import annotations

import math

import numpy as np
import paddle
from paddle import Tensor

from ..paddle_api import compat
from ..request import Blocks, Lines


def lines_in(blocks: Blocks, shape: list[int], offsets: list[int], local: list[int]) -> Lines:
    """Those of the shard of size `local` at `offsets`."""
    if blocks.lines == 1:
        return Lines(0, 1)
    if not blocks.by_column:
        return Lines(offsets[0], local[0])
    if local[2:] != shape[2:]:
        raise ValueError("its blocks lie along axis 1, so only axes 0 and 1 may be sharded")
    return Lines(offsets[1] * math.prod(shape[2:]), math.prod(local[1:]))


def _block_of_each(blocks: Blocks, lines: Lines) -> np.ndarray:
    widths = [blocks.head_width] * blocks.heads + [1] * blocks.singles
    each = np.repeat(np.arange(blocks.number), widths * (blocks.lines // sum(widths)))
    return each[lines.first : lines.first + lines.number]


def block_sizes(blocks: Blocks, total_size: int) -> np.ndarray:
    widths = np.bincount(_block_of_each(blocks, Lines(0, blocks.lines)))
    return widths * (total_size // blocks.lines)


def _filled_size(lines: Lines, size: int) -> int:
    """With the rest of the first and the last row, which a flat slice lacks."""
    return -(-(lines.first_column + size) // lines.width) * lines.width if lines.width else size


def sum_blocks(values: Tensor, blocks: Blocks, lines: Lines) -> np.ndarray:
    """With an entry for the blocks of all shards."""
    if lines.width:
        own, size = values, values.shape[0]
        values = compat.zeros([_filled_size(lines, size)], compat.dtype_name(own), own.place)
        values[lines.first_column : lines.first_column + size] = own
    if blocks.by_column:
        sums = compat.long_sum(values.reshape([-1, lines.number]), axis=0)
    else:
        sums = compat.long_sum(values.reshape([lines.number, -1]), axis=1)
    return np.bincount(_block_of_each(blocks, lines), sums.numpy(), minlength=blocks.number)


def spread_blocks(values: Tensor, blocks: Blocks, lines: Lines, shape: list[int]) -> Tensor:
    """Gives each element of a tensor of `shape` the value of its block."""
    if 0 in shape:
        return compat.zeros(shape, compat.dtype_name(values), values.place)
    index = compat.from_numpy(_block_of_each(blocks, lines), "int64", values.place)
    each, size = paddle.gather(values, index), math.prod(shape)
    length = _filled_size(lines, size) // lines.number
    if blocks.by_column:
        matrix = each.unsqueeze(0).expand([length, lines.number])
    else:
        matrix = each.unsqueeze(1).expand([lines.number, length])
    own = matrix.reshape([-1])[lines.first_column : lines.first_column + size]
    return compat.contiguous(own).reshape(shape)
