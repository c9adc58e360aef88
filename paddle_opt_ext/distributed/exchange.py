"""Adding up the sums of a step across ranks, with one collective for each stage and group."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed.communication.group import Group

from ..common.request import Batch, Stage, TensorSum
from ..paddle_api import compat
from .pieces import Piece
from .topology import Ranks, group_of, members_of, own_device


def add_up(values: Tensor, groups: Sequence[Ranks]) -> Tensor:
    """Returns the sum of `values` over each group in turn. It may write to `values`."""
    for ranks in groups:
        group = group_of(ranks)  # every rank must ask, also those outside it
        members = members_of(ranks)
        if len(members) > 1 and dist.get_rank() in members:
            total = compat.moved(values, _place_for_collective(values, group))
            dist.all_reduce(total, group=group)
            values = compat.moved(total, values.place)
    return values


def all_to_all(message: Tensor, sent: list[int], received: list[int], ranks: Ranks) -> Tensor:
    """Sends each rank its part of a flat message, and returns their parts for this one.

    `sent` and `received` have the size of each member's part. The message and the result may have
    unused elements at their end.
    """
    # Paddle takes no tensor without elements, so such a rank sends itself one more number.
    if not (any(sent) and any(received)):
        own = members_of(ranks).index(dist.get_rank())
        return _with_spare_number(message, sent, received, own, ranks)
    group = group_of(ranks)
    own_place, place = message.place, _place_for_collective(message, group)
    arrived = compat.zeros([sum(received)], compat.dtype_name(message), place)
    dist.alltoall_single(arrived, compat.moved(message, place), sent, received, group)
    return compat.moved(arrived, own_place)


def _with_spare_number(
    message: Tensor, sent: list[int], received: list[int], own: int, ranks: Ranks
) -> Tensor:
    """Returns `all_to_all` for a rank whose part for itself is empty, by sending itself a zero."""
    spare = compat.zeros([1], compat.dtype_name(message), message.place)
    at = sum(sent[:own])
    parts = [compat.flat_view(message, 0, at), spare, compat.flat_view(message, at, sum(sent))]
    sent, received = [*sent], [*received]
    sent[own] = received[own] = 1
    arrived = all_to_all(_joined(parts), sent, received, ranks)
    at = sum(received[:own])
    parts = [compat.flat_view(arrived, 0, at), compat.flat_view(arrived, at + 1, sum(received))]
    return _joined([*parts, spare])


def _joined(parts: list[Tensor]) -> Tensor:
    return paddle.concat([part for part in parts if part.shape[0]])


def _place_for_collective(values: Tensor, group: Group | None) -> compat.Place:
    """Returns where `group` takes values. Under a wrapper's offloading they are on the host."""
    if values.place.is_cpu_place() and dist.get_backend(group).upper() != "GLOO":
        return own_device()
    return values.place


class Share(NamedTuple):
    """Numbers of one parameter that add up over its pieces."""

    piece: Piece
    indices: np.ndarray  # of this rank's, in some buffer; -1 for each if it has none


class _Round(NamedTuple):
    """One all-reduce. Its tensors are made once, because a copy to the device waits for it."""

    ranks: Ranks
    sources: Tensor  # for each number of the message, its index in the buffer
    is_sent: Tensor  # whether this rank adds that number, or else zero
    received: Tensor  # the positions in the message of the totals that this rank needs
    targets: Tensor  # and their indices in the buffer

    @classmethod
    def of(cls, ranks: Ranks, shares: Sequence[Share], place: compat.Place) -> _Round:
        indices = np.concatenate([share.indices for share in shares])
        is_here = indices >= 0
        # Only a mesh has replicas among the ranks that add up, and one of those sends.
        sends_share = [share.piece.counted or not share.piece.mesh for share in shares]
        is_sent = np.repeat(sends_share, [len(share.indices) for share in shares]) & is_here
        return cls(
            ranks,
            sources=compat.from_numpy(np.maximum(indices, 0), "int64", place),
            is_sent=compat.from_numpy(is_sent, "bool", place),
            received=compat.from_numpy(np.flatnonzero(is_here), "int64", place),
            targets=compat.from_numpy(indices[is_here], "int64", place),
        )


class Reduction:
    """Replaces numbers in a buffer by their totals. All ranks of a group list the same shares."""

    def __init__(self, shares: Sequence[Share], place: compat.Place) -> None:
        self._rounds: list[_Round] = []
        groups = {ranks for share in shares for ranks in share.piece.groups}
        for ranks in sorted(groups, key=agreed_order):
            shares_of_group = [share for share in shares if ranks in share.piece.groups]
            self._rounds.append(_Round.of(ranks, shares_of_group, place))

    def __call__(self, buffer: Tensor) -> None:
        for each in self._rounds:
            own = paddle.gather(buffer, each.sources)
            message = paddle.where(each.is_sent, own, paddle.zeros_like(own))
            totals = add_up(message, [each.ranks])
            if each.received.shape[0]:
                paddle.scatter_(buffer, each.targets, paddle.gather(totals, each.received))


def agreed_order(ranks: Ranks) -> tuple[int, list[int]]:
    """Sorts groups alike on all ranks, so that none waits for another in a circle."""
    return getattr(ranks, "id", -1), members_of(ranks)


class Member(NamedTuple):
    """A parameter that is spread over ranks, as each of them knows it."""

    piece: Piece
    blocks: int  # how many Adam-mini gives it
    row: int | None  # in this rank's batch, if it is there


_SUMS_OF_STAGE = {
    Stage.MEASURE: [TensorSum.GRAD_SQUARES],
    Stage.COUNT: [TensorSum.AGREEING],
    Stage.NORM: [TensorSum.WEIGHT_SQUARES, TensorSum.UPDATE_SQUARES],
}


def _shares(
    batch: Batch, members: Sequence[Member], kinds: Sequence[TensorSum], with_blocks: bool
) -> list[Share]:
    """Returns where each member's sums of those kinds, and its blocks' sums, lie in the batch's."""
    block_counts = [settings.block_count for settings in batch.table.settings]
    first_blocks = np.cumsum([batch.block_sums, *block_counts])
    shares = []
    for piece, blocks, row in members:
        blocks = blocks if with_blocks else 0
        if row is None:
            indices = np.full(len(kinds) + blocks, -1)
        else:
            tensor_sums = np.array([batch.index_of(kind, row) for kind in kinds], "int64")
            indices = np.concatenate([tensor_sums, first_blocks[row] + np.arange(blocks)])
        if len(indices):
            shares.append(Share(piece, indices))
    return shares


class Exchange:
    """Adds up a batch's sums across ranks, between the stages of a step.

    It serves every batch with the same parameters and settings as the first.
    """

    def __init__(
        self,
        batch: Batch,
        counted: Sequence[bool],
        members: Sequence[Member],
        needed: Sequence[TensorSum],
        norm_groups: Sequence[Ranks],
        place: compat.Place,
    ) -> None:
        """Plans the collectives.

        Args:
            counted: For each row of the batch, whether this rank adds it to the global norm.
            needed: The sums of single tensors that the options call for.
            norm_groups: The groups over which the global norm adds up.
        """
        self._norm_groups = norm_groups
        self._place = place
        self._counted = counted
        self._clip_groups = [settings.clip.group for settings in batch.table.settings]
        self._clip_count = batch.clip_groups
        self._reductions = {}
        for stage, kinds in _SUMS_OF_STAGE.items():
            wanted = [kind for kind in kinds if kind in needed]
            shares = _shares(batch, members, wanted, with_blocks=stage is Stage.COUNT)
            self._reductions[stage] = Reduction(shares, place)

    def __call__(self, batch: Batch, stage: Stage, sums: Tensor) -> None:
        if stage is Stage.MEASURE and batch.measure:
            self._total_clip_groups(batch, sums)
        if stage in self._reductions:
            self._reductions[stage](sums)

    @cached_property
    def _masks(self) -> tuple[Tensor, Tensor]:
        """Which rows belong to each clip group, and 1 for each row that this rank counts."""
        belongs = np.arange(self._clip_count)[:, None] == np.array(self._clip_groups)
        counted = compat.from_numpy(self._counted, "float64", self._place)
        return compat.from_numpy(belongs, "bool", self._place), counted

    def _total_clip_groups(self, batch: Batch, sums: Tensor) -> None:
        """Replaces each clip group's sum of squares by that of the whole model."""
        totals = compat.flat_view(sums, Batch.CLIP_TOTALS, Batch.CLIP_TOTALS + batch.clip_groups)
        own = totals
        if not all(self._counted):
            belongs, counted = self._masks
            begin = batch.index_of(TensorSum.GRAD_SQUARES)
            end = batch.index_of(TensorSum.AGREEING)
            # A replica adds nothing, unless it has overflowed: zero times inf is NaN.
            squares = (compat.flat_view(sums, begin, end) * counted).expand(belongs.shape)
            own = paddle.where(belongs, squares, paddle.zeros_like(squares)).sum(axis=1)
        compat.overwrite(totals, add_up(own.clone(), self._norm_groups))
