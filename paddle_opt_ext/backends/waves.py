"""Muon's matrices in waves: batches of one shape, each with two passes around the iteration.

The first pass advances the momentum and writes the direction U into scratch memory. The second
applies the orthogonalized U. Only one wave's scratch exists at a time.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import paddle
from paddle import Tensor

from ..common.request import (
    Batch,
    ClipKind,
    Matrices,
    Refused,
    SettingsColumn,
    Stage,
    Table,
    TensorSum,
)
from ..paddle_api import compat
from .base import Backend
from .orthogonal import orthogonalized, splits_rightly

# The elements in a wave, unless one parameter has more. A GPU needs many to be busy, and the CPU
# few to keep them in cache.
WAVE = 1 << 25
WAVE_ON_CPU = 1 << 19


class _Wave(NamedTuple):
    rows: list[int]  # in the step's table
    settings: SettingsColumn
    layout: Matrices
    shape: list[int]  # of all its matrices
    dtype: str  # of the iteration


class Waves:
    """A step's matrices, grouped by shape into batches. Empty for the other rules."""

    def __init__(self, settings: SettingsColumn, place: compat.Place) -> None:
        self._place = place
        self._waves = _cut_into_waves(settings, place)
        self._clips_by_norm = any(each.clip.kind is ClipKind.NORM for each in settings)
        # A device's allocator lends the scratch. On the CPU new pages would cost more than a pass.
        self._scratch = _shared_scratch(self._waves, place) if place.is_cpu_place() else {}

    def scratch_bytes(self) -> int:
        return sum(each.shape[0] * each.element_size() for each in self._scratch.values())

    def run(self, backend: Backend, batch: Batch, sums: Tensor) -> None:
        """Updates the matrices, which the step has so far only checked and measured into `sums`."""
        if not self._waves:
            return
        own_sums = sums.clone()  # a wave numbers its tensors anew
        with paddle.amp.auto_cast(enable=False):
            for wave in self._waves:
                if self._clips_by_norm:
                    own_sums = _with_norms(sums, batch.index_of(TensorSum.GRAD_SQUARES), wave.rows)
                directions = self._scratch_for(wave)
                proposing = _batch_of(wave, batch, directions)
                backend.run_stages(proposing, own_sums, Stage.NORM, Stage.NORM)
                applying = _batch_of(wave, batch, orthogonalized(directions, wave.layout))
                backend.run_stages(applying, own_sums, Stage.APPLY, Stage.APPLY)

    def _scratch_for(self, wave: _Wave) -> Tensor:
        if wave.dtype not in self._scratch:
            return compat.moved(paddle.empty(wave.shape, wave.dtype), self._place)
        flat = compat.flat_view(self._scratch[wave.dtype], 0, math.prod(wave.shape))
        return flat.reshape(wave.shape)


def _cut_into_waves(settings: SettingsColumn, place: compat.Place) -> list[_Wave]:
    alike: dict[tuple[Matrices, str], list[int]] = {}
    for row, each in enumerate(settings):
        if each.matrices:
            alike.setdefault((each.matrices, each.real), []).append(row)

    waves = []
    most_elements = WAVE_ON_CPU if place.is_cpu_place() else WAVE
    for (layout, real), rows in alike.items():
        dtype = _iteration_dtype(layout, real, place)
        if not splits_rightly(layout, dtype):
            fault = "its split_concat_func must keep its shape, and split it into matrices"
            raise Refused(rows[0], fault)
        most_rows = max(1, most_elements // math.prod(layout.shape))
        for first in range(0, len(rows), most_rows):
            some = rows[first : first + most_rows]
            shape = [len(some) * layout.shape[0], *layout.shape[1:]]
            column = SettingsColumn(settings[row] for row in some)
            waves.append(_Wave(some, column, layout, shape, dtype))
    return waves


def _iteration_dtype(layout: Matrices, real: str, place: compat.Place) -> str:
    if real == "float32" and not layout.in_float32 and compat.has_bfloat16_matmul(place):
        return "bfloat16"
    return real


def _shared_scratch(waves: list[_Wave], place: compat.Place) -> dict[str, Tensor]:
    """Returns, for each dtype, a buffer that holds the largest wave."""
    sizes: dict[str, int] = {}
    for wave in waves:
        sizes[wave.dtype] = max(sizes.get(wave.dtype, 0), math.prod(wave.shape))
    return {dtype: compat.zeros([size], dtype, place) for dtype, size in sizes.items()}


def _batch_of(wave: _Wave, batch: Batch, directions: Tensor) -> Batch:
    """Returns the wave's rows of the batch, each with its part of `directions`."""
    columns = [each and [each[row] for row in wave.rows] for each in batch.table.columns]
    direction_column = 2 + wave.settings[0].roles.index("direction")
    columns[direction_column] = [*compat.equal_views(directions, len(wave.rows))]
    return dataclasses.replace(batch, table=Table(columns, wave.settings), exchange=None)


def _with_norms(sums: Tensor, first: int, rows: list[int]) -> Tensor:
    """Returns a copy in which the gradients' squares, from `first` on, are those of these rows."""
    spans = [(0, first), *((first + row, first + row + 1) for row in rows)]
    spans.append((first + len(rows), sums.shape[0]))
    return paddle.concat([compat.flat_view(sums, *span) for span in spans])
