"""Muon's matrices, a few of one shape at a time: two passes, and the iteration between them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import paddle
from paddle import Tensor

from ..paddle_api import compat
from ..request import Batch, ClipKind, Matrices, Refused, SettingsColumn, Stage, Table, TensorSum
from .orthogonal import orthogonalized, splits_rightly

# The elements in a wave, unless one parameter has more. A GPU needs many to be busy, and the CPU
# few to keep them in cache.
WAVE, WAVE_ON_CPU = 1 << 25, 1 << 19


class _Wave(NamedTuple):
    rows: list[int]  # in the step's table
    settings: SettingsColumn
    layout: Matrices
    shape: list[int]  # of all its matrices
    dtype: str  # of the iteration


class Waves:
    """They serve for as long as the settings stay the same."""

    def __init__(self, settings: SettingsColumn, place: compat.Place) -> None:
        self.settings, self._place = settings, place
        self._waves = _cut(settings, place)
        self._clips_by_norm = any(each.clip.kind is ClipKind.NORM for each in settings)
        # A device's allocator lends the scratch. On the CPU new pages would cost more than a pass.
        kept = self._waves if place.is_cpu_place() else []
        sizes = dict(sorted((wave.dtype, math.prod(wave.shape)) for wave in kept))  # the largest
        self.buffers = {dtype: compat.zeros([size], dtype, place) for dtype, size in sizes.items()}
        self._scratch = [
            compat.flat_view(self.buffers[wave.dtype], 0, math.prod(wave.shape)).reshape(wave.shape)
            for wave in kept
        ]

    def run(
        self, batch: Batch, sums: Tensor, run_stages: Callable[[Batch, Tensor, Stage, Stage], None]
    ) -> None:
        """The step has so far only checked and measured these matrices, and left its `sums`."""
        if not self._waves:
            return
        own_sums = sums.clone()  # a wave numbers its tensors anew
        scalars = (batch.skip_nonfinite, batch.device_rate, batch.found_inf, batch.loss_scale)

        def run_pass(stage: Stage, wave: _Wave, directions: Tensor) -> None:
            columns = [each and [each[row] for row in wave.rows] for each in batch.table.columns]
            column = 2 + wave.settings[0].roles.index("direction")
            columns[column] = [*compat.equal_views(directions, len(wave.rows))]
            table = Table(columns, wave.settings)
            run_stages(Batch(table, batch.rate, batch.clips, *scalars), own_sums, stage, stage)

        with paddle.amp.auto_cast(enable=False):
            for number, wave in enumerate(self._waves):
                if self._clips_by_norm:
                    own_sums = _with_norms(sums, batch.index_of(TensorSum.GRAD_SQUARES), wave.rows)
                if self._scratch:
                    directions = self._scratch[number]
                else:
                    directions = compat.moved(paddle.empty(wave.shape, wave.dtype), self._place)
                run_pass(Stage.NORM, wave, directions)
                run_pass(Stage.APPLY, wave, orthogonalized(directions, wave.layout))


def _cut(settings: SettingsColumn, place: compat.Place) -> list[_Wave]:
    alike: dict[tuple[Matrices, str], list[int]] = {}
    for row, each in enumerate(settings):
        if each.matrices:
            alike.setdefault((each.matrices, each.real), []).append(row)
    waves = []
    for (layout, dtype), rows in alike.items():
        if dtype == "float32" and not layout.in_float32 and compat.has_bfloat16_matmul(place):
            dtype = "bfloat16"
        if not splits_rightly(layout, dtype):
            fault = "its split_concat_func must keep its shape, and split it into matrices"
            raise Refused(rows[0], fault)
        most = max(1, (WAVE_ON_CPU if place.is_cpu_place() else WAVE) // math.prod(layout.shape))
        for some in (rows[first : first + most] for first in range(0, len(rows), most)):
            shape = [len(some) * layout.shape[0], *layout.shape[1:]]
            column = SettingsColumn(settings[row] for row in some)
            waves.append(_Wave(some, column, layout, shape, dtype))
    return waves


def _with_norms(sums: Tensor, first: int, rows: list[int]) -> Tensor:
    """A copy in which the gradients' squares, from `first` on, are those of these rows."""
    spans = [(0, first), *((first + row, first + row + 1) for row in rows)]
    spans.append((first + len(rows), sums.shape[0]))
    return paddle.concat([compat.flat_view(sums, *span) for span in spans])
