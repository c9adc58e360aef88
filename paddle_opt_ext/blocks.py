"""The geometry of Adam-mini's blocks."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import paddle

from . import compat
from .batch import Settings


class Blocks(NamedTuple):
    """A tensor seen as a matrix whose rows or columns, the `lines`, are grouped into blocks.

    The blocks repeat in a pattern: `heads` blocks of `head_width` lines, then `singles` blocks of
    one line. That covers rows, columns, heads and both layouts of a fused QKV weight.
    """

    by_column: bool
    lines: int
    head_width: int = 1
    heads: int = 1
    singles: int = 0

    @classmethod
    def of(cls, settings: Settings) -> Blocks | None:
        return cls(*(getattr(settings, name) for name in cls._fields)) if settings.lines else None

    @property
    def number(self) -> int:
        period = self.heads * self.head_width + self.singles
        return self.lines // period * (self.heads + self.singles)

    def in_shard(self, shape: list[int], offsets: list[int], local: list[int]) -> dict[str, Any]:
        """The fields of Settings for the shard of size `local` at `offsets`."""
        if self.lines == 1:
            first, count = 0, 1
        elif not self.by_column:
            first, count = offsets[0], local[0]
        elif local[2:] == shape[2:]:
            first, count = offsets[1] * math.prod(shape[2:]), math.prod(local[1:])
        else:
            raise ValueError("its blocks lie along axis 1, so only axes 0 and 1 may be sharded")
        return {**self._asdict(), "first_line": first, "local_lines": count}


def _block_of_each_line(settings: Settings) -> Any:
    widths = [settings.head_width] * settings.heads + [1] * settings.singles
    return np.repeat(np.arange(settings.blocks), widths * (settings.lines // sum(widths)))


def _local_blocks(settings: Settings) -> Any:
    first = settings.first_line
    return _block_of_each_line(settings)[first : first + settings.local_lines]


def block_sizes(settings: Settings) -> Any:
    return np.bincount(_block_of_each_line(settings)) * (settings.total_size // settings.lines)


def sum_blocks(values: Any, settings: Settings) -> Any:
    """The sum of a local tensor over each block, as a NumPy array with all shards' blocks."""
    count = settings.local_lines
    if settings.by_column:
        lines = compat.long_sum(values.reshape([-1, count]), axis=0)
    else:
        lines = compat.long_sum(values.reshape([count, -1]), axis=1)
    return np.bincount(_local_blocks(settings), weights=lines.numpy(), minlength=settings.blocks)


def block_means(values: Any, settings: Settings) -> Any:
    means = sum_blocks(values, settings) / block_sizes(settings)
    return compat.from_numpy(means, settings.real, values.place)


def spread_blocks(values: Any, settings: Settings, shape: list[int]) -> Any:
    """Gives each element of a local tensor of `shape` the value of its block."""
    lines = paddle.gather(values, compat.from_numpy(_local_blocks(settings), "int64", values.place))
    count, length = settings.local_lines, math.prod(shape) // settings.local_lines
    if settings.by_column:
        return lines.unsqueeze(0).expand([length, count]).reshape(shape)
    return lines.unsqueeze(1).expand([count, length]).reshape(shape)
