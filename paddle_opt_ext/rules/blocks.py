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
    size = math.prod(values.shape)
    box = _Box.around(blocks, lines, size)
    after = math.prod(box.shape) - box.before - size
    matrices = _padded(values.reshape([-1]), 0, box.before, after).reshape(box.shape)

    def line_sums(axis: int, own: slice, count: int) -> Tensor:
        sums = compat.cast(compat.long_sum(matrices, axis), "float64")
        sums = _padded(sums, 1, own.start, count - own.stop)
        return _padded(sums, 0, box.stacks.start, blocks.stacks - box.stacks.stop)

    if not blocks.by_column:
        return _lines_to_blocks(line_sums(2, box.rows, blocks.lines), blocks)
    of_columns = line_sums(1, box.columns, blocks.lines)
    if not blocks.rows:
        return _lines_to_blocks(of_columns, blocks)
    return paddle.concat([line_sums(2, box.rows, blocks.rows), of_columns], axis=1).reshape([-1])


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
    size = math.prod(shape)
    box = _Box.around(blocks, lines, size)
    if blocks.rows:
        filled = _rows_times_columns(values, blocks, box)
    elif blocks.by_column:
        of_columns = _blocks_to_lines(values, blocks)[box.stacks, box.columns]
        filled = of_columns.unsqueeze(1).expand(box.shape)
    else:
        of_rows = _blocks_to_lines(values, blocks)[box.stacks, box.rows]
        filled = of_rows.unsqueeze(2).expand(box.shape)
    own = filled.reshape([-1])[box.before : box.before + size]
    return compat.contiguous(own).reshape(shape)


class _Box(NamedTuple):
    """Whole rows of a shard's matrices, which enclose the elements that are here.

    A flat slice may begin and end within a row.
    """

    stacks: slice  # these three are of the whole parameter, where the blocks depend on that
    rows: slice
    columns: slice
    before: int  # elements of the box, before the first that is here

    @classmethod
    def around(cls, blocks: Blocks, lines: Lines, size: int) -> _Box:
        if blocks.by_column:
            first_row, left, width = lines.first_row, lines.first, lines.number
        else:
            first_row, left, width = lines.first, 0, lines.width or size // lines.number
        end = lines.first_column + size
        stacks = (end + lines.stack_size - 1) // lines.stack_size if lines.stack_size else 1
        top, bottom = 0, lines.stack_size // width
        if stacks == 1:  # a slice may be a small part of it
            top, bottom = lines.first_column // width, (end + width - 1) // width
        return cls(
            slice(lines.first_stack, lines.first_stack + stacks),
            slice(first_row + top, first_row + bottom),
            slice(left, left + width),
            lines.first_column - top * width,
        )

    @property
    def shape(self) -> list[int]:
        return [axis.stop - axis.start for axis in (self.stacks, self.rows, self.columns)]


def _rows_times_columns(values: Tensor, blocks: Blocks, box: _Box) -> Tensor:
    own = values.reshape([blocks.stacks, -1])[box.stacks]
    rows, columns = own[:, : blocks.rows], compat.cast(own[:, blocks.rows :], "float64")
    mean = compat.scaled(columns.sum(axis=1, keepdim=True), 1 / blocks.lines)
    # Where the mean is zero, so is every column. Not ==, which Paddle takes loosely.
    mean = paddle.where(mean <= 0, paddle.ones_like(mean), mean)
    shares = compat.cast(columns / mean, compat.dtype_name(values))
    return rows[:, box.rows].unsqueeze(2) * shares[:, box.columns].unsqueeze(1)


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


def _padded(tensor: Tensor, axis: int, before: int, after: int) -> Tensor:
    """Returns the tensor with so many zeros before and after it along the axis."""

    def zeros(length: int) -> list[Tensor]:
        shape = [*tensor.shape[:axis], length, *tensor.shape[axis + 1 :]]
        return [compat.zeros(shape, compat.dtype_name(tensor), tensor.place)] if length else []

    if not (before or after):
        return tensor
    return paddle.concat([*zeros(before), tensor, *zeros(after)], axis)
