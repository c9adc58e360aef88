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
    if blocks.stacks > 1:
        return _lines_of_stacks(blocks, shape, offsets, local)
    if blocks.lines == 1:
        return Lines(0, 1)
    if not blocks.by_column:
        return Lines(offsets[0], local[0])
    if blocks.lines != math.prod(shape[1:]):  # a stack of one
        return Lines(offsets[2], local[2])
    if local[2:] != shape[2:]:
        raise ValueError("its blocks lie along axis 1, so only axes 0 and 1 may be sharded")
    return Lines(offsets[1] * math.prod(shape[2:]), math.prod(local[1:]))


def _lines_of_stacks(
    blocks: Blocks, shape: list[int], offsets: list[int], local: list[int]
) -> Lines:
    if local == shape:
        return Lines(0, blocks.lines, stack_size=math.prod(shape) // blocks.stacks)
    if [blocks.stacks, blocks.lines] != shape[::2] or len(shape) != 3:
        raise ValueError("the blocks of a grouped convolution cannot be sharded")
    return Lines(offsets[2], local[2], first_stack=offsets[0], stack_size=local[1] * local[2])


def _block_of_each(blocks: Blocks) -> np.ndarray:
    """For each line of one matrix."""
    heads = np.repeat(np.arange(blocks.heads), blocks.head_width)
    pattern = np.append(heads, blocks.heads + np.arange(blocks.singles))
    periods = np.arange(blocks.lines // len(pattern))[:, None]
    if not blocks.pooled:
        return (periods * (blocks.heads + blocks.singles) + pattern).reshape(-1)
    in_heads, last = periods * blocks.heads + pattern, len(periods) * blocks.heads
    return np.where(pattern < blocks.heads, in_heads, last).reshape(-1)


def _local_blocks(blocks: Blocks, lines: Lines, size: int) -> np.ndarray:
    """For each matrix that `size` elements touch, the block of each line."""
    own = _block_of_each(blocks)[lines.first : lines.first + lines.number]
    stacks = _filled_size(lines, size) // lines.stack_size if lines.stack_size else 1
    return (lines.first_stack + np.arange(stacks)[:, None]) * (blocks.number // blocks.stacks) + own


def block_sizes(blocks: Blocks, total_size: int) -> np.ndarray:
    widths = np.tile(np.bincount(_block_of_each(blocks)), blocks.stacks)
    return widths * (total_size // (blocks.stacks * blocks.lines))


def _filled_size(lines: Lines, size: int) -> int:
    """With the rest of the first and the last row or matrix, which a flat slice lacks."""
    unit = lines.stack_size or lines.width or 1
    return -(-(lines.first_column + size) // unit) * unit


def sum_blocks(values: Tensor, blocks: Blocks, lines: Lines) -> np.ndarray:
    """With an entry for the blocks of all shards."""
    each = _local_blocks(blocks, lines, size := math.prod(values.shape))
    if lines.width:
        own = values
        values = compat.zeros([_filled_size(lines, size)], compat.dtype_name(own), own.place)
        values[lines.first_column : lines.first_column + size] = own
    if blocks.by_column:
        sums = compat.long_sum(values.reshape([len(each), -1, lines.number]), axis=1)
    else:
        sums = compat.long_sum(values.reshape([lines.number, -1]), axis=1)
    return np.bincount(each.reshape(-1), sums.numpy().reshape(-1), minlength=blocks.number)


def spread_blocks(values: Tensor, blocks: Blocks, lines: Lines, shape: list[int]) -> Tensor:
    """Gives each element of a tensor of `shape` the value of its block."""
    if 0 in shape:
        return compat.zeros(shape, compat.dtype_name(values), values.place)
    index = _local_blocks(blocks, lines, size := math.prod(shape))
    each = paddle.gather(values, compat.from_numpy(index.reshape(-1), "int64", values.place))
    length = _filled_size(lines, size) // index.size
    if blocks.by_column:
        matrix = each.reshape([len(index), 1, -1]).expand([len(index), length, lines.number])
    else:
        matrix = each.unsqueeze(1).expand([lines.number, length])
    own = matrix.reshape([-1])[lines.first_column : lines.first_column + size]
    return compat.contiguous(own).reshape(shape)
