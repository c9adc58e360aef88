"""Adding up the sums of a step across ranks, with one collective for each stage.

Every rank lays its sums out by the parameter's position in the optimizer, so the ranks need not
hold the same parameters. Of the replicas of a shard only one contributes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import paddle
import paddle.distributed as dist

from ..paddle_api import compat
from ..request import Batch, Settings, Stage, TensorSum
from .pieces import Piece
from .topology import hybrid_group

_SUMS_OF_STAGE = {
    Stage.MEASURE: [TensorSum.GRAD_SQUARES],
    Stage.COUNT: [TensorSum.AGREEING],
    Stage.NORM: [TensorSum.WEIGHT_SQUARES, TensorSum.UPDATE_SQUARES],
}


class Member(NamedTuple):
    """A parameter as every rank knows it, whether or not it has a part of it."""

    piece: Piece
    settings: Settings | None  # None while it is frozen


class Slot(Protocol):
    param: Any
    position: int


class Exchange:
    def __init__(self) -> None:
        self._groups: dict[tuple[int, ...], Any] = {}
        self._indices: dict[Any, Any] = {}

    def for_step(
        self, members: Sequence[Member], slots: Sequence[Slot], partitioned: bool
    ) -> Callable[[Batch, Stage, Any], None] | None:
        """The exchange for a batch of `slots`, or None if this rank can step alone.

        `members` are all the optimizer's parameters, or none if none is distributed.
        `partitioned` says that a wrapper has dealt the parameters out among the ranks.
        """
        meshes = {frozenset(m.piece.mesh.process_ids) for m in members if m.piece.mesh}
        spread = len(meshes) > 1 or any(member.piece.split for member in members)
        sharding = hybrid_group("sharding") if partitioned else None
        disjoint = [group for group in (sharding, hybrid_group("pipe")) if group]
        if not (spread or disjoint or partitioned):
            return None
        group = None
        if spread:
            ranks = sorted(frozenset().union(*meshes))
            group = self._group_of(ranks) if meshes else hybrid_group("model")
            members = members if not meshes or dist.get_rank() in ranks else []

        def exchange(batch: Batch, stage: Stage, sums: Any) -> None:
            step = _Step(self, batch, sums, slots, members if spread else [], group)
            if stage is Stage.MEASURE and batch.measure:
                step.total_clip_groups(disjoint, share_overflow=partitioned and not sharding)
            elif any(m.piece.split and _needs(m.settings, stage) for m in step.members):
                step.reduce(stage)

        return exchange

    def _group_of(self, ranks: list[int]) -> Any:
        if len(ranks) == dist.get_world_size():
            return None
        if tuple(ranks) not in self._groups:
            self._groups[tuple(ranks)] = dist.new_group(ranks)
        return self._groups[tuple(ranks)]

    def index(self, numbers: Any, place: Any) -> Any:
        """Kept from step to step, because a copy to the device would wait for it."""
        key = np.asarray(numbers, "int64").tobytes()
        if key not in self._indices:
            if len(self._indices) > 64:
                self._indices.clear()
            self._indices[key] = compat.from_numpy(numbers, "int64", place)
        return self._indices[key]


def _needs(settings: Settings | None, stage: Stage) -> bool:
    if settings is None:
        return False
    if stage is Stage.COUNT:
        return settings.caution or settings.block_count > 0
    return stage is Stage.NORM and settings.adapt


class _Step(NamedTuple):
    exchange: Exchange
    batch: Batch
    sums: Any
    slots: Sequence[Slot]
    members: Sequence[Member]
    group: Any

    def take(self, values: Any, numbers: Any) -> Any:
        return paddle.gather(values, self.exchange.index(numbers, self.sums.place))

    def put(self, target: Any, numbers: Any, values: Any) -> None:
        paddle.scatter_(target, self.exchange.index(numbers, self.sums.place), values)

    def shares(self, slot: Slot, stage: Stage) -> bool:
        if slot.position >= len(self.members):
            return False
        piece = self.members[slot.position].piece
        return piece.split or (stage is Stage.MEASURE and piece.mesh is not None)

    def reduce(self, stage: Stage) -> Any:
        """Replaces the shared tensors' sums by their totals, and returns all members' totals."""
        kinds, count = _SUMS_OF_STAGE[stage], len(self.members)
        blocks = [
            m.settings.block_count if m.settings and m.piece.split and stage is Stage.COUNT else 0
            for m in self.members
        ]
        starts = np.cumsum([len(kinds) * count, *blocks])
        here: list[Any] = []
        there, counted = [], []
        block_sums = self.batch.block_sums
        for index, (slot, settings) in enumerate(zip(self.slots, self.batch.table.settings)):
            if self.shares(slot, stage):
                own = np.arange(blocks[slot.position])
                here += [[self.batch.index_of(kind, index) for kind in kinds], block_sums + own]
                there += [
                    slot.position + count * np.arange(len(kinds)),
                    starts[slot.position] + own,
                ]
                speaks = self.members[slot.position].piece.counted
                counted.append(np.full(len(kinds) + len(own), speaks))
            block_sums += settings.block_count

        totals = compat.zeros([int(starts[-1])], "float64", self.sums.place)
        if not here:
            dist.all_reduce(totals, group=self.group)
            return totals
        source, target, mask = np.concatenate(here), np.concatenate(there), np.concatenate(counted)
        if mask.any():
            self.put(totals, target[mask], self.take(self.sums, source[mask]))
        dist.all_reduce(totals, group=self.group)
        self.put(self.sums, source, self.take(totals, target))
        return totals

    def total_clip_groups(self, disjoint: Sequence[Any], share_overflow: bool) -> None:
        batch = self.batch
        # A leading zero gives every clip group something to add up.
        parts = [compat.zeros([1], "float64", self.sums.place)]
        owners = [-1] + [m.settings.clip.group if m.settings else 0 for m in self.members]
        if self.members:
            parts.append(self.reduce(Stage.MEASURE))
        # Pipeline stages each hold a copy of a tied weight, and only the first counts.
        own = [
            index
            for index, slot in enumerate(self.slots)
            if not self.shares(slot, Stage.MEASURE)
            and getattr(slot.param, "is_firstly_shared", True)
        ]
        if own:
            parts.append(
                self.take(self.sums, batch.index_of(TensorSum.GRAD_SQUARES) + np.array(own))
            )
            owners += [batch.table.settings[index].clip.group for index in own]
        squares = paddle.concat(parts)
        groups = [np.flatnonzero(np.isin(owners, (-1, n))) for n in range(batch.clip_groups)]
        totals = paddle.stack([self.take(squares, numbers).sum() for numbers in groups])
        for group in disjoint:
            dist.all_reduce(totals, group=group)
        if share_overflow:
            # Which ranks hold what is unknown, so only a NaN is passed on, never a norm.
            poison = totals - totals
            dist.all_reduce(poison)
            totals = totals + poison
        self.put(self.sums, Batch.CLIP_TOTALS + np.arange(batch.clip_groups), totals)
