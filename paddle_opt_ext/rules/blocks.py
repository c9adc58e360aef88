"""Sums over Adam-mini's blocks, and the way back, in Paddle ops that stay on the device.

A tensor here may be a shard or a slice of its parameter. `lines` says which part it holds.
The blocks of a factored second moment overlap: an element belongs to a row and to a column.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import paddle
from paddle import Tensor

from ..common.errors import Unsupported
from ..common.request import Blocks, Lines
from ..paddle_api import compat


def lines_in(blocks: Blocks, shape: list[int], offsets: list[int], local: list[int]) -> Lines:
    """Returns the lines that the shard of shape `local` at `offsets` holds."""
    if blocks.rows:
        return _lines_of_factored(blocks, shape, offsets, local)
    if blocks.stacks > 1:
        return _lines_of_stacks(blocks, shape, offsets, local)
    if blocks.lines == 1:
        return Lines(0, 1)
    if not blocks.by_column:
        return Lines(offsets[0], local[0])
    if blocks.lines != math.prod(shape[1:]):  # a stack of one
        return Lines(offsets[2], local[2])
    return _columns_after_axis_0(shape, offsets, local)


def _columns_after_axis_0(shape: list[int], offsets: list[int], local: list[int]) -> Lines:
    if local[2:] != shape[2:]:
        raise Unsupported("its blocks lie along axis 1, so only axes 0 and 1 may be sharded")
    return Lines(offsets[1] * math.prod(shape[2:]), math.prod(local[1:]))


def _lines_of_factored(
    blocks: Blocks, shape: list[int], offsets: list[int], local: list[int]
) -> Lines:
    if shape == [blocks.stacks, blocks.rows, blocks.lines]:
        stack, row, column = offsets
        size = local[1] * local[2]
        return Lines(column, local[2], first_stack=stack, stack_size=size, first_row=row)
    columns = _columns_after_axis_0(shape, offsets, local)
    return columns._replace(stack_size=math.prod(local), first_row=offsets[0])


def _lines_of_stacks(
    blocks: Blocks, shape: list[int], offsets: list[int], local: list[int]
) -> Lines:
    if local == shape:
        return Lines(0, blocks.lines, stack_size=math.prod(shape) // blocks.stacks)
    if [blocks.stacks, blocks.lines] != shape[::2] or len(shape) != 3:
        raise Unsupported("the blocks of a grouped convolution cannot be sharded")
    return Lines(offsets[2], local[2], first_stack=offsets[0], stack_size=local[1] * local[2])


def sum_blocks(values: Tensor, blocks: Blocks, lines: Lines) -> Tensor:
    """Returns the float64 sum of each block of the whole parameter, over the elements here."""
    if blocks.rows:
        return _sum_rows_and_columns(values, blocks, lines)
    size = math.prod(values.shape)
    if lines.width:  # a flat slice may begin and end within a row
        after = _filled_size(lines, size) - lines.first_column - size
        values = _padded(values, 0, lines.first_column, after)
    stacks = _stacks_touched(lines, size)
    if blocks.by_column:
        sums = compat.long_sum(values.reshape([stacks, -1, lines.number]), axis=1)
    else:
        sums = compat.long_sum(values.reshape([lines.number, -1]), axis=1)

    sums = compat.cast(sums, "float64").reshape([stacks, lines.number])
    sums = _padded(sums, 1, lines.first, blocks.lines - lines.first - lines.number)
    sums = _padded(sums, 0, lines.first_stack, blocks.stacks - lines.first_stack - stacks)
    return _lines_to_blocks(sums, blocks)


def block_sizes(blocks: Blocks, total_size: int, place: compat.Place) -> Tensor:
    """Returns the number of elements in each block, in float64."""
    line_size = total_size // (blocks.stacks * blocks.lines)
    sizes = compat.full([blocks.stacks, blocks.lines], line_size, "float64", place)
    if not blocks.rows:
        return _lines_to_blocks(sizes, blocks)
    of_rows = compat.full([blocks.stacks, blocks.rows], blocks.lines, "float64", place)
    return paddle.concat([of_rows, sizes], axis=1).reshape([-1])


def spread_blocks(values: Tensor, blocks: Blocks, lines: Lines, shape: list[int]) -> Tensor:
    """Returns a tensor of `shape` in which each element has the value of its block.

    In a factored matrix that is its row's times its column's, over the mean of the columns'.
    """
    if 0 in shape:
        return compat.zeros(shape, compat.dtype_name(values), values.place)
    if blocks.rows:
        return _multiply_rows_and_columns(values, blocks, lines, shape)
    size = math.prod(shape)
    stacks = _stacks_touched(lines, size)
    own_stacks = slice(lines.first_stack, lines.first_stack + stacks)
    own_lines = slice(lines.first, lines.first + lines.number)
    of_lines = _blocks_to_lines(values, blocks)[own_stacks, own_lines]

    line_size = _filled_size(lines, size) // (stacks * lines.number)
    if blocks.by_column:
        filled = of_lines.reshape([stacks, 1, -1]).expand([stacks, line_size, lines.number])
    else:
        filled = of_lines.reshape([-1, 1]).expand([lines.number, line_size])
    own = filled.reshape([-1])[lines.first_column : lines.first_column + size]
    return compat.contiguous(own).reshape(shape)


class _Box(NamedTuple):
    """Whole rows of a factored shard's matrices, which enclose the elements that are here."""

    stacks: slice  # these three are of the whole parameter
    rows: slice
    columns: slice
    before: int  # elements of the box, before the first that is here

    @classmethod
    def around(cls, lines: Lines, size: int) -> _Box:
        stacks, width = _stacks_touched(lines, size), lines.number
        top, bottom = 0, lines.stack_size // width
        if stacks == 1:  # a slice may be a small part of it
            top = lines.first_column // width
            bottom = (lines.first_column + size + width - 1) // width
        return cls(
            slice(lines.first_stack, lines.first_stack + stacks),
            slice(lines.first_row + top, lines.first_row + bottom),
            slice(lines.first, lines.first + width),
            lines.first_column - top * width,
        )

    @property
    def shape(self) -> list[int]:
        return [axis.stop - axis.start for axis in (self.stacks, self.rows, self.columns)]


def _sum_rows_and_columns(values: Tensor, blocks: Blocks, lines: Lines) -> Tensor:
    size = math.prod(values.shape)
    box = _Box.around(lines, size)
    after = math.prod(box.shape) - box.before - size
    matrices = _padded(values.reshape([-1]), 0, box.before, after).reshape(box.shape)
    of_rows = compat.cast(compat.long_sum(matrices, axis=2), "float64")
    of_rows = _padded(of_rows, 1, box.rows.start, blocks.rows - box.rows.stop)
    of_columns = compat.cast(compat.long_sum(matrices, axis=1), "float64")
    of_columns = _padded(of_columns, 1, box.columns.start, blocks.lines - box.columns.stop)
    sums = paddle.concat([of_rows, of_columns], axis=1)
    return _padded(sums, 0, box.stacks.start, blocks.stacks - box.stacks.stop).reshape([-1])


def _multiply_rows_and_columns(
    values: Tensor, blocks: Blocks, lines: Lines, shape: list[int]
) -> Tensor:
    size = math.prod(shape)
    box = _Box.around(lines, size)
    own = values.reshape([blocks.stacks, -1])[box.stacks]
    rows, columns = own[:, : blocks.rows], compat.cast(own[:, blocks.rows :], "float64")
    mean = compat.scaled(columns.sum(axis=1, keepdim=True), 1 / blocks.lines)
    # Where the mean is zero, so is every column. Not ==, which Paddle takes loosely.
    mean = paddle.where(mean <= 0, paddle.ones_like(mean), mean)
    shares = compat.cast(columns / mean, compat.dtype_name(values))
    matrices = rows[:, box.rows].unsqueeze(2) * shares[:, box.columns].unsqueeze(1)
    return compat.contiguous(matrices.reshape([-1])[box.before : box.before + size]).reshape(shape)


def _lines_to_blocks(of_lines: Tensor, blocks: Blocks) -> Tensor:
    """Adds up a [stacks, lines] tensor to one number for each block."""
    stacks, repeats = blocks.stacks, blocks.repeats
    patterns = of_lines.reshape([stacks, repeats, -1])
    in_heads = blocks.heads * blocks.head_width
    heads = patterns[:, :, :in_heads].reshape([stacks, repeats, blocks.heads, -1]).sum(axis=3)
    if not blocks.singles:
        return heads.reshape([-1])
    singles = patterns[:, :, in_heads:]
    if not blocks.pooled:
        return paddle.concat([heads, singles], axis=2).reshape([-1])
    pool = singles.reshape([stacks, -1]).sum(axis=1, keepdim=True)
    return paddle.concat([heads.reshape([stacks, -1]), pool], axis=1).reshape([-1])


def _blocks_to_lines(of_blocks: Tensor, blocks: Blocks) -> Tensor:
    """Returns a [stacks, lines] tensor in which each line has the number of its block."""
    stacks, repeats = blocks.stacks, blocks.repeats
    if blocks.pooled:
        by_stack = of_blocks.reshape([stacks, -1])
        heads = by_stack[:, :-1]
        singles = by_stack[:, -1:].reshape([stacks, 1, 1]).expand([stacks, repeats, blocks.singles])
    else:
        patterns = of_blocks.reshape([stacks, repeats, -1])
        heads = patterns[:, :, : blocks.heads]
        singles = patterns[:, :, blocks.heads :] if blocks.singles else None
    heads = heads.reshape([stacks, repeats, blocks.heads, 1])
    heads = heads.expand([stacks, repeats, blocks.heads, blocks.head_width])
    of_lines = heads.reshape([stacks, repeats, -1])
    if singles is not None:
        of_lines = paddle.concat([of_lines, singles], axis=2)
    return of_lines.reshape([stacks, blocks.lines])


def _filled_size(lines: Lines, size: int) -> int:
    """Returns the size with the rest of the first and last row or matrix, which a slice lacks."""
    unit = lines.stack_size or lines.width or 1
    return (lines.first_column + size + unit - 1) // unit * unit


def _stacks_touched(lines: Lines, size: int) -> int:
    return _filled_size(lines, size) // lines.stack_size if lines.stack_size else 1


def _padded(tensor: Tensor, axis: int, before: int, after: int) -> Tensor:
    """Returns the tensor with so many zeros before and after it along the axis."""

    def zeros(length: int) -> list[Tensor]:
        shape = [*tensor.shape[:axis], length, *tensor.shape[axis + 1 :]]
        return [compat.zeros(shape, compat.dtype_name(tensor), tensor.place)] if length else []

    if not (before or after):
        return tensor
    return paddle.concat([*zeros(before), tensor, *zeros(after)], axis)
