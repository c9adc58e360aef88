"""Muon's matrices in waves: batches of one shape, each with two passes around the iteration.

The first pass advances the momentum and writes the direction U into scratch memory. The second
applies the orthogonalized U. Only one wave's scratch exists at a time.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

import paddle
from paddle import Tensor

from ..backends.base import Backend
from ..backends.orthogonal import WRONG_SPLIT, orthogonalized, splits_rightly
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

# The elements in a wave, unless one parameter has more. A GPU needs many to be busy, and the CPU
# few to keep them in cache.
WAVE = 1 << 25
WAVE_ON_CPU = 1 << 19


def most_elements(place: compat.Place) -> int:
    return WAVE_ON_CPU if place.is_cpu_place() else WAVE


class Rows(NamedTuple):
    """Some rows of the step's table."""

    numbers: list[int]
    settings: SettingsColumn

    @classmethod
    def of(cls, numbers: list[int], settings: SettingsColumn) -> Rows:
        return cls(numbers, SettingsColumn(settings[number] for number in numbers))


class Passes:
    """Runs Muon's two passes on rows of a step that has been checked and measured into `sums`."""

    def __init__(self, backend: Backend, batch: Batch, sums: Tensor) -> None:
        self._backend = backend
        self._batch = batch
        self._sums = sums
        self._own_sums = sums.clone()  # a wave numbers its tensors anew

    def propose(self, rows: Rows, directions: list[Tensor]) -> None:
        """Advances the momentum, and writes each row's U into its direction."""
        if any(each.clip.kind is ClipKind.NORM for each in rows.settings):
            first = self._batch.index_of(TensorSum.GRAD_SQUARES)
            self._own_sums = _with_norms(self._sums, first, rows.numbers)
        self._run(Stage.NORM, rows, directions)

    def apply(self, rows: Rows, updates: list[Tensor]) -> None:
        """Steps the weights of the rows that were last proposed."""
        self._run(Stage.APPLY, rows, updates)

    def _run(self, stage: Stage, rows: Rows, directions: list[Tensor]) -> None:
        """Runs a stage on those rows of the batch, each with its direction."""
        if not rows.numbers:
            return
        whole = self._batch.table.columns
        columns = [each and [each[row] for row in rows.numbers] for each in whole]
        direction_column = 2 + rows.settings[0].roles.index("direction")
        columns[direction_column] = [*directions]
        batch = dataclasses.replace(self._batch, table=Table(columns, rows.settings), exchange=None)
        self._backend.run_stages(batch, self._own_sums, stage, stage)
        if batch.tracks and stage is Stage.APPLY:
            for kind in (TensorSum.TRACKED_WEIGHT, TensorSum.TRACKED_CHANGE):
                for own_row, row in enumerate(rows.numbers):
                    found = _entry(self._own_sums, batch.index_of(kind, own_row))
                    compat.overwrite(_entry(self._sums, self._batch.index_of(kind, row)), found)


class Wave(Protocol):
    """A wave of matrices that lie in pieces: see cut_waves.py."""

    rows: Rows

    def run(self, passes: Passes) -> None: ...


class _WholeWave(NamedTuple):
    rows: Rows
    layout: Matrices
    shape: list[int]  # of all its matrices
    dtype: str  # of the directions


class Waves:
    """A step's matrices, grouped by shape into batches."""

    def __init__(
        self, settings: SettingsColumn, place: compat.Place, of_pieces: Sequence[Wave] = ()
    ) -> None:
        self._place = place
        self._of_pieces = of_pieces
        taken = {row for wave in of_pieces for row in wave.rows.numbers}
        self._whole = _cut_into_waves(settings, taken, place)
        # A device's allocator lends the scratch. On the CPU new pages would cost more than a pass.
        sizes: dict[str, int] = {}  # of the largest wave of each dtype
        for whole in self._whole if place.is_cpu_place() else ():
            sizes[whole.dtype] = max(sizes.get(whole.dtype, 0), math.prod(whole.shape))
        self._scratch = {dtype: compat.zeros([size], dtype, place) for dtype, size in sizes.items()}

    def __bool__(self) -> bool:
        return bool(self._whole or self._of_pieces)

    def scratch_bytes(self) -> int:
        return sum(each.shape[0] * each.element_size() for each in self._scratch.values())

    def run(self, backend: Backend, batch: Batch, sums: Tensor) -> None:
        """Updates the matrices, which the step has so far only checked and measured into `sums`."""
        passes = Passes(backend, batch, sums)
        with paddle.amp.auto_cast(enable=False):
            # The exchanges come first, so that no rank waits in one for another's own matrices.
            for of_pieces in self._of_pieces:
                of_pieces.run(passes)
            for wave in self._whole:
                self._run_whole(wave, passes)

    def _run_whole(self, wave: _WholeWave, passes: Passes) -> None:
        count = len(wave.rows.numbers)
        directions = self._scratch_for(wave)
        passes.propose(wave.rows, compat.equal_views(directions, count))
        updates = orthogonalized(directions, wave.layout)
        passes.apply(wave.rows, compat.equal_views(updates, count))

    def _scratch_for(self, wave: _WholeWave) -> Tensor:
        if wave.dtype not in self._scratch:
            return compat.moved(paddle.empty(wave.shape, wave.dtype), self._place)
        flat = compat.flat_view(self._scratch[wave.dtype], 0, math.prod(wave.shape))
        return flat.reshape(wave.shape)


def _cut_into_waves(
    settings: SettingsColumn, taken: Collection[int], place: compat.Place
) -> list[_WholeWave]:
    alike: dict[tuple[Matrices, str], list[int]] = {}
    for row, each in enumerate(settings):
        if each.matrices and row not in taken:
            alike.setdefault((each.matrices, each.real), []).append(row)

    waves = []
    for (layout, dtype), rows in alike.items():
        if not splits_rightly(layout, dtype):
            raise Refused(rows[0], WRONG_SPLIT)
        most_rows = max(1, most_elements(place) // math.prod(layout.shape))
        for first in range(0, len(rows), most_rows):
            some = rows[first : first + most_rows]
            shape = [len(some) * layout.shape[0], *layout.shape[1:]]
            waves.append(_WholeWave(Rows.of(some, settings), layout, shape, dtype))
    return waves


def _entry(sums: Tensor, index: int) -> Tensor:
    return compat.flat_view(sums, index, index + 1)


def _with_norms(sums: Tensor, first: int, rows: list[int]) -> Tensor:
    """Returns a copy in which the gradients' squares, from `first` on, are those of these rows."""
    spans = [(0, first), *((first + row, first + row + 1) for row in rows)]
    spans.append((first + len(rows), sums.shape[0]))
    return paddle.concat([compat.flat_view(sums, *span) for span in spans])
