"""The step plan: all that a step needs beside the tensors, kept for as long as its key holds."""

from __future__ import annotations

import operator
from itertools import compress, repeat
from typing import NamedTuple

import paddle.distributed as dist
from paddle import Tensor

from ..common.request import NO_CLIP, Batch, Clip, ClipKind, SettingsColumn, Table, TensorSum
from ..distributed.dist_tensors import LocalViews
from ..distributed.exchange import Exchange
from ..paddle_api import compat
from ..paddle_api.lending import refuse_if_lent
from ..paddle_api.optimizers import bypasses_steps
from ..rules.base import WithMatrices, WithTrustRatio
from ..state.inventory import Inventory
from ..state.parameters import Slot
from ..state.settings import Attributes, SettingsKey, attributes_of
from ..state.store import ColumnSource
from .cut_waves import frozen_flags, plan_cut_waves
from .waves import Waves

_is_frozen = operator.attrgetter("stop_gradient")


class Gathered(NamedTuple):
    """The parameters that have a gradient and that this rank updates, without duplicates."""

    slots: list[Slot]
    attributes: Attributes
    params: list[Tensor]  # as they were handed over: a wrapper's may be slices
    grads: list[Tensor]


class StepPlan(NamedTuple):
    key: SettingsKey
    settings: SettingsColumn
    clips: list[Clip]  # of each group
    sources: list[ColumnSource]  # where the state is found
    local_views: LocalViews | None  # if there are DistTensors
    exchange: Exchange | None  # if other ranks take part
    waves: Waves | None  # if it is Muon's


class Planner:
    """Gathers the parameters of a step and plans it. It remembers its last answer to each."""

    def __init__(self, inventory: Inventory, with_other_ranks: bool) -> None:
        self.plan: StepPlan | None = None
        self._made_from: object = None
        self._place: compat.Place = None
        self._inventory = inventory
        self._with_other_ranks = with_other_ranks
        self._has_waves = inventory.algorithm.has(WithMatrices)
        # The tensors that were last handed over, and the rows and slots of those that are ours.
        self._handed: list[Tensor] = []
        self._handed_at: tuple[int, int] | None = None
        self._rows: list[int] = []
        self._slots: list[Slot] = []
        self._attributes: Attributes = []

    def gather(self, params: list[Tensor], grads: list[Tensor | None]) -> Gathered:
        """Leaves out the parameters that are frozen, have no gradient or are another rank's."""
        inventory = self._inventory
        if bypasses_steps():
            params, grads = [], []
        # These loops run in C, which counts on many small tensors.
        if any(map(operator.is_, grads, repeat(None))) or any(map(_is_frozen, params)):
            is_active = [g is not None and not p.stop_gradient for p, g in zip(params, grads)]
            params, grads = list(compress(params, is_active)), list(compress(grads, is_active))
        refuse_if_lent("a step", params)

        is_known = self._handed_at == (inventory.layout_revision, len(params))
        if not (is_known and all(map(operator.is_, params, self._handed))):
            self._handed_at = None  # in case this is interrupted
            row_of = {inventory.find(param): row for row, param in enumerate(params)}
            self._slots = [slot for slot in row_of if slot.piece.held]
            self._rows = [row_of[slot] for slot in self._slots]
            self._attributes = attributes_of(self._slots)
            self._handed = params
            self._handed_at = inventory.layout_revision, len(params)
        if len(self._rows) < len(params):
            params, grads = [params[row] for row in self._rows], [grads[row] for row in self._rows]
        return Gathered(self._slots, self._attributes, params, grads)

    def plan_for(
        self, key: SettingsKey, place: compat.Place, settings: SettingsColumn | None = None
    ) -> StepPlan:
        """Returns the last plan if it still holds, and else a new one.

        `settings` take the place of those that follow from the key.
        """
        inventory = self._inventory
        frozen = frozen_flags(inventory) if self._has_waves else ()
        made_from = key, inventory.revision, frozen
        is_same = self._made_from == made_from and self._place is place
        if self.plan and is_same and settings in (None, self.plan.settings):
            return self.plan

        self.plan = None  # which frees its scratch memory first
        self._made_from, self._place = made_from, place
        if settings is None:
            settings = inventory.settings_for(key)
        clips = [clip or NO_CLIP for clip in key.clips]
        exchange = self._make_exchange(key, Batch(Table([], settings), 0.0, clips), place)
        sources = inventory.store.sources(key.slots, settings)
        placements = [slot.piece.placements for slot in key.slots]
        local_views = LocalViews(placements) if any(placements) else None
        waves = None
        if self._has_waves:
            cut = plan_cut_waves(inventory, key, settings, place, self._with_other_ranks)
            waves = Waves(settings, place, cut)
        self.plan = StepPlan(key, settings, clips, sources, local_views, exchange, waves)
        return self.plan

    def _make_exchange(
        self, key: SettingsKey, layout: Batch, place: compat.Place
    ) -> Exchange | None:
        """`layout` is a batch without tensors, which tells where each of the sums lies."""
        inventory = self._inventory
        if not self._with_other_ranks or dist.get_world_size() < 2:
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
