"""Each parameter's norms, while `track_norms` is set.

The backends leave three sums of squares for each tensor. The tracker keeps those of all parts of a
step on the device, and at its end adds them up over the ranks that share a parameter.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

from ..backends import Backend
from ..common.errors import Unsupported
from ..common.request import NO_CLIP, Batch, Stage, TensorSum
from ..distributed.exchange import Reduction, Share
from ..paddle_api import compat
from ..rules.base import Group
from ..state.inventory import Inventory
from ..state.parameters import Slot
from ..state.settings import read_key
from .plan import Gathered
from .staging import Stager


class Norms(NamedTuple):
    """The 2-norms of one whole parameter in a step.

    Attributes:
        gradient: Of the gradient without its loss scale, before any clip or regularizer.
        update: Of the change that was stored, with the decay and the format's rounding in it.
        weight: Of the weight before that change. Both go by the master, if there is one.
    """

    gradient: float
    update: float
    weight: float


class PendingNorms(NamedTuple):
    """Norms that are still on the device."""

    values: Tensor
    # A row for each slot, with the places in `values` of its three sums, and of a number that is 0
    # if it had no gradient.
    places: np.ndarray

    def read(self, names: Sequence[str]) -> dict[str, Norms]:
        rows = np.sqrt(compat.to_numpy(self.values)[self.places]).tolist()
        return {
            name: Norms(gradient, change, weight)
            for name, (gradient, weight, change, has_gradient) in zip(names, rows)
            if has_gradient
        }


class Tracker:
    """Collects the sums of one step, which may be taken in parts."""

    def __init__(self, inventory: Inventory) -> None:
        self.is_on = False
        self._inventory = inventory
        self._notes: list[tuple[Sequence[Slot], Tensor]] = []
        self._planned_for: object = None

    @property
    def sees_parameters(self) -> bool:
        """Whether a step is handed the parameters, and not a wrapper's fused buffers."""
        return not (self._inventory.adapter.fuses_tensors or self._inventory.registry.stand_ins)

    def begin(self, is_on: bool) -> None:
        if is_on and not self.sees_parameters:
            raise Unsupported(
                "track_norms cannot work on a fused buffer, which has lost its layers. Turn off "
                "tensor fusion, or the offloading of group-sharded stage 2."
            )
        self.is_on, self._notes = is_on, []

    @paddle.no_grad()
    def measure(
        self,
        gathered: Gathered,
        groups: list[Group],
        loss_scale: Tensor | None,
        backend: Backend,
        place: compat.Place,
    ) -> None:
        """Notes the gradients and weights before a step that sees them clipped, or only in part."""
        inventory, no_clips = self._inventory, [NO_CLIP] * len(groups)
        groups = [{**group, "lazy_mode": False} for group in groups]
        key = read_key(inventory.algorithm, gathered.slots, gathered.attributes, groups, no_clips)
        stager = Stager(inventory, gathered, key)
        with stager.table() as table:
            skips = compat.full([1], True, "bool", place)  # so it only measures
            batch = Batch(table, 0.0, no_clips, tracks=True, found_inf=skips)
            sums = compat.zeros([batch.sums_size], "float64", place)
            backend.run_stages(batch, sums, Stage.MEASURE, Stage.APPLY)
        batch.loss_scale = loss_scale
        self.note(stager.key.slots, batch, sums, has_changes=False)

    def note(
        self, slots: Sequence[Slot], batch: Batch, sums: Tensor, has_changes: bool = True
    ) -> None:
        """Copies the batch's sums. Where two notes have a sum, the first counts."""
        if not slots:
            return
        first = batch.index_of(TensorSum.TRACKED_GRADIENT)
        count = len(slots) * (3 if has_changes else 2)
        squares = compat.flat_view(sums, first, first + count).clone()
        if batch.loss_scale is not None:
            of_gradients = compat.flat_view(squares, 0, len(slots))
            scale = compat.moved(batch.loss_scale, sums.place).astype("float64")
            compat.overwrite(of_gradients, of_gradients / scale.square())
        self._notes.append((slots, squares))

    def finish(self, place: compat.Place) -> PendingNorms | None:
        """Ends the step. If it was tracked, all ranks must come here."""
        if not self.is_on:
            return None
        parts = [compat.full([1], number, "float64", place) for number in (0, 1)]
        places = np.zeros([len(self._inventory.registry.slots), 4], "int64")
        size = len(parts)
        for noted, squares in reversed(self._notes):
            rows = [slot.position for slot in noted]
            own_places = size + np.arange(squares.shape[0]).reshape(-1, len(rows)).T
            places[rows, : own_places.shape[1]] = own_places
            places[rows, -1] = 1
            parts.append(compat.moved(squares, place))
            size += squares.shape[0]
        self.is_on, self._notes = False, []

        norms = PendingNorms(paddle.concat(parts), places)
        return norms if dist.get_world_size() < 2 else self._over_all_ranks(norms, place)

    def _over_all_ranks(self, norms: PendingNorms, place: compat.Place) -> PendingNorms:
        """Returns the whole parameters' sums, also on the ranks that hold none of their parts."""
        inventory = self._inventory
        in_order = np.arange(norms.places.size).reshape(norms.places.shape)
        trained = [slot for slot in inventory.registry.slots if not slot.param.stop_gradient]
        key = norms.places.tobytes(), trained, compat.device_of(place)
        if self._planned_for != (key, inventory.layout_revision):  # planning waits for the device
            shares = []
            for slot in trained:
                inventory.refresh_slot(slot)
                piece = slot.piece
                if piece.shared_among not in (None, *piece.groups):
                    piece = piece._replace(groups=(*piece.groups, piece.shared_among))
                shares.append(Share(piece, in_order[slot.position]))
            self._add_up = Reduction(shares, place)
            self._places = compat.from_numpy(norms.places.reshape(-1), "int64", place)
            self._planned_for = key, inventory.layout_revision

        values = paddle.gather(norms.values, self._places)
        self._add_up(values)
        return PendingNorms(values, in_order)
