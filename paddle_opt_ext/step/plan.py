"""The step plan: all that a step needs beside the tensors, kept for as long as its key holds."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import paddle.distributed as dist
from paddle import Tensor

from ..backends.waves import Waves
from ..common.request import NO_CLIP, Batch, Clip, ClipKind, SettingsColumn, Table, TensorSum
from ..distributed.dist_tensors import LocalViews
from ..distributed.exchange import Exchange
from ..paddle_api import compat
from ..paddle_api.lending import refuse_if_lent
from ..paddle_api.optimizers import bypasses_steps
from ..rules.base import WithTrustRatio
from ..state.inventory import Inventory
from ..state.key import Attributes, PlanKey, attributes_of
from ..state.parameters import Slot
from ..state.store import ColumnSource, StateStore
from .matrices import plan_waves


class Gathered(NamedTuple):
    """The parameters that have a gradient and that this rank updates, without duplicates."""

    slots: list[Slot]
    attributes: Attributes
    params: list[Tensor]  # as they were handed over: a wrapper's may be slices
    grads: list[Tensor]


@dataclass(frozen=True)
class StepPlan:
    key: PlanKey
    place: compat.Place
    settings: SettingsColumn
    clips: list[Clip]  # of each group
    sources: list[ColumnSource]  # where the state is found
    local_views: LocalViews | None  # if there are DistTensors
    exchange: Exchange | None  # if other ranks take part
    waves: Waves

    def table(self, gathered: Gathered, store: StateStore) -> Table:
        """Returns this step's tensors as they are, unchecked."""
        columns: list[Any] = [gathered.params, gathered.grads, *store.columns(self.sources)]
        if self.local_views is not None:
            columns = self.local_views.of(columns)
        return Table(columns, self.settings)


class _Lookup(NamedTuple):
    """The slots of the tensors that were last handed over."""

    handed: list[Tensor]
    revision: int
    rows: list[int]  # those of them that this rank updates
    slots: list[Slot]
    attributes: Attributes

    def is_for(self, params: list[Tensor], revision: int) -> bool:
        if revision != self.revision or len(params) != len(self.handed):
            return False
        return all(map(operator.is_, params, self.handed))


class Planner:
    """Gathers the parameters of a step and plans it. It remembers its last answer to each."""

    def __init__(self, inventory: Inventory, with_other_ranks: bool = True) -> None:
        self.plan: StepPlan | None = None
        self.with_other_ranks = with_other_ranks
        self._inventory = inventory
        self._lookup: _Lookup | None = None

    def gather(self, params: list[Tensor], grads: list[Tensor | None]) -> Gathered:
        if bypasses_steps():
            params, grads = [], []
        is_active = [g is not None and not p.stop_gradient for p, g in zip(params, grads)]
        if not all(is_active):
            params, grads = list(compress(params, is_active)), list(compress(grads, is_active))
        refuse_if_lent("a step", params)
        if self._lookup is None or not self._lookup.is_for(params, self._inventory.layout_revision):
            self._lookup = self._look_up(params)
        rows = self._lookup.rows
        if len(rows) < len(params):
            params, grads = [params[row] for row in rows], [grads[row] for row in rows]
        return Gathered(self._lookup.slots, self._lookup.attributes, params, grads)

    def plan_for(
        self, key: PlanKey, place: compat.Place, settings: SettingsColumn | None = None
    ) -> StepPlan:
        """Returns the last plan if it still holds, and else a new one.

        `settings` take the place of those that follow from the key.
        """
        plan = self.plan
        if plan is not None and plan.key == key and plan.place is place:
            settings_changed = settings is not None and settings != plan.settings
            if not settings_changed:
                return plan
        self.plan = plan = None  # which frees its scratch memory first
        self.plan = self._make_plan(key, place, settings)
        return self.plan

    def _look_up(self, params: list[Tensor]) -> _Lookup:
        row_of = {self._inventory.find(param): row for row, param in enumerate(params)}
        slots = [slot for slot in row_of if slot.piece.held]
        rows = [row_of[slot] for slot in slots]
        return _Lookup(params, self._inventory.layout_revision, rows, slots, attributes_of(slots))

    def _make_plan(
        self, key: PlanKey, place: compat.Place, settings: SettingsColumn | None
    ) -> StepPlan:
        inventory = self._inventory
        if settings is None:
            settings = inventory.settings_for(key)
        clips = [clip or NO_CLIP for clip in key.clips]
        placements = [slot.piece.placements for slot in key.slots]
        exchange = self._make_exchange(key, Batch(Table([], settings), 0.0, clips), place)
        return StepPlan(
            key,
            place,
            settings,
            clips,
            sources=inventory.store.sources(key.slots, settings),
            local_views=LocalViews(placements) if any(placements) else None,
            exchange=exchange,
            waves=plan_waves(inventory, key, settings, place, self.with_other_ranks),
        )

    def _make_exchange(self, key: PlanKey, layout: Batch, place: compat.Place) -> Exchange | None:
        """`layout` is a batch without tensors, which tells where each of the sums lies."""
        inventory = self._inventory
        if not self.with_other_ranks or dist.get_world_size() < 2:
            return None
        norm_groups = inventory.adapter.norm_groups()
        if not norm_groups:
            return None
        needed = []
        if any(clip.kind is ClipKind.NORM for clip in layout.clips):
            needed.append(TensorSum.GRAD_SQUARES)
        if any(group["caution"] for group in key.groups):
            needed.append(TensorSum.AGREEING)
        if inventory.algorithm.has(WithTrustRatio):
            needed += [TensorSum.WEIGHT_SQUARES, TensorSum.UPDATE_SQUARES]
        counted = [slot.piece.counted for slot in key.slots]
        return Exchange(layout, counted, inventory.members(key.slots), needed, norm_groups, place)
