"""Adding up the sums of a step across ranks, with one collective for each stage and group."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

from ..paddle_api import compat
from ..request import Batch, Stage, TensorSum
from .pieces import Piece
from .topology import Ranks, group_of, members_of


def add_up(values: Tensor, groups: Sequence[Ranks]) -> Tensor:
    """Over each group in turn."""
    for ranks in groups:
        group = group_of(ranks)
        if dist.get_rank() in members_of(ranks) and len(members_of(ranks)) > 1:
            # An offloaded step has its sums on the host, which NCCL does not take.
            on_gpu = paddle.is_compiled_with_cuda() and group and group.backend.upper() == "NCCL"
            place = compat.own_gpu() if on_gpu and values.place.is_cpu_place() else values.place
            dist.all_reduce(total := compat.moved(values, place), group=group)
            values = compat.moved(total, values.place)
    return values


class Share(NamedTuple):
    """Numbers of one parameter that add up over its pieces."""

    piece: Piece
    indices: np.ndarray  # of this rank's, in some buffer; -1 for each if it has none


class Reduction:
    """Replaces numbers in a buffer by their totals. All ranks of a group list the same shares."""

    def __init__(self, shares: Sequence[Share], place: compat.Place) -> None:
        self._rounds: list[tuple[Ranks, list[Tensor]]] = []
        groups = {ranks for share in shares for ranks in share.piece.groups}
        # Ranks agree on this order, so none waits for another in a circle.
        for ranks in sorted(groups, key=lambda each: (getattr(each, "id", -1), members_of(each))):
            own = [share for share in shares if ranks in share.piece.groups]
            indices = np.concatenate([share.indices for share in own])
            # Only a mesh has replicas among the ranks that add up.
            speaks = [share.piece.counted or not share.piece.mesh for share in own]
            sent = np.repeat(speaks, [len(share.indices) for share in own]) & (indices >= 0)
            kept = np.flatnonzero(indices >= 0)
            arrays = (np.maximum(indices, 0), sent, kept, indices[kept])
            # Made once, because a copy to the device would wait for it.
            tensors = [compat.from_numpy(each, each.dtype.name, place) for each in arrays]
            self._rounds.append((ranks, tensors))

    def __call__(self, buffer: Tensor) -> None:
        for ranks, (source, sent, kept, target) in self._rounds:
            own = paddle.gather(buffer, source)
            totals = add_up(paddle.where(sent, own, paddle.zeros_like(own)), [ranks])
            if kept.shape[0]:
                paddle.scatter_(buffer, target, paddle.gather(totals, kept))


class Member(NamedTuple):
    """A parameter that is spread over ranks, as each of them knows it."""

    piece: Piece
    blocks: int
    row: int | None  # in this rank's batch


class Exchange:
    """It serves every batch with the same parameters and settings as the first."""

    def __init__(
        self,
        batch: Batch,
        counted: Sequence[bool],
        members: Sequence[Member],
        needed: Sequence[TensorSum],
        norm_groups: Sequence[Ranks],
        place: compat.Place,
    ) -> None:
        """`needed` are the sums of single tensors that the options call for."""
        self._norm_groups, self._place, self._counted = norm_groups, place, counted
        self._clip_groups = [settings.clip.group for settings in batch.table.settings]
        self._clip_count = batch.clip_groups
        starts = np.cumsum([batch.block_sums, *(s.block_count for s in batch.table.settings)])

        def reduction(kinds: Sequence[TensorSum], with_blocks: bool = False) -> Reduction:
            kinds, shares = [kind for kind in kinds if kind in needed], []
            for piece, blocks, row in members:
                at = [batch.index_of(kind, row or 0) for kind in kinds]
                at = np.r_[at, starts[row or 0] + np.arange(blocks * with_blocks)].astype("int64")
                shares += [Share(piece, np.full_like(at, -1) if row is None else at)] * (
                    len(at) > 0
                )
            return Reduction(shares, place)

        self._reductions = {
            Stage.MEASURE: reduction([TensorSum.GRAD_SQUARES]),
            Stage.COUNT: reduction([TensorSum.AGREEING], with_blocks=True),
            Stage.NORM: reduction([TensorSum.WEIGHT_SQUARES, TensorSum.UPDATE_SQUARES]),
        }

    def __call__(self, batch: Batch, stage: Stage, sums: Tensor) -> None:
        if stage is Stage.MEASURE and batch.measure:
            self._total_clip_groups(batch, sums)
        if stage in self._reductions:
            self._reductions[stage](sums)

    @cached_property
    def _masks(self) -> tuple[Tensor, Tensor]:
        belongs = np.arange(self._clip_count)[:, None] == np.array(self._clip_groups)
        counted = compat.from_numpy(self._counted, "float64", self._place)
        return compat.from_numpy(belongs, "bool", self._place), counted

    def _total_clip_groups(self, batch: Batch, sums: Tensor) -> None:
        totals = compat.flat_view(sums, Batch.CLIP_TOTALS, Batch.CLIP_TOTALS + batch.clip_groups)
        own = totals
        if not all(self._counted):
            belongs, counted = self._masks
            rows = batch.index_of(TensorSum.GRAD_SQUARES), batch.index_of(TensorSum.AGREEING)
            # A replica adds nothing, unless it has overflowed: zero times inf is NaN.
            squares = (compat.flat_view(sums, *rows) * counted).expand(belongs.shape)
            own = paddle.where(belongs, squares, paddle.zeros_like(squares)).sum(axis=1)
        compat.overwrite(totals, add_up(own.clone(), self._norm_groups))
