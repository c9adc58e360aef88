"""Planning Muon's waves: for the matrices that are whole on this rank, and those that are cut."""

from __future__ import annotations

import paddle.distributed as dist

from ..backends.orthogonal import WRONG_SPLIT, splits_rightly
from ..backends.waves import Waves
from ..common.errors import Unsupported
from ..common.request import SettingsColumn
from ..distributed.holders import holders_of
from ..distributed.matrix_waves import CutParameter, waves_for
from ..distributed.topology import make_tensor_parallel_grids
from ..paddle_api import compat
from ..rules.base import WithMatrices
from ..state.inventory import Inventory, naming
from ..state.parameters import Slot
from ..state.settings import SettingsKey, matrices_of


def frozen_flags(inventory: Inventory) -> tuple[bool, ...]:
    """Returns which parameters are frozen, if that matters beyond those that this rank updates."""
    if not _may_have_cut_matrices(inventory):
        return ()
    return tuple([slot.param.stop_gradient for slot in inventory.registry.slots])


def has_cut_matrices(inventory: Inventory) -> bool:
    """Returns whether a matrix that is trained lies on several ranks. All of them agree on that."""
    if not _may_have_cut_matrices(inventory):
        return False
    trained = (slot for slot in inventory.registry.slots if not slot.param.stop_gradient)
    return any(inventory.route(slot).matrices and slot.piece.groups for slot in trained)


def plan_waves(
    inventory: Inventory,
    key: SettingsKey,
    settings: SettingsColumn,
    place: compat.Place,
    with_other_ranks: bool,
) -> Waves:
    """Returns the waves of a step. A rank may plan anew by itself, for no other need take part."""
    if not _may_have_cut_matrices(inventory):
        return Waves(settings, place)
    if with_other_ranks and inventory.adapter.group is not None:
        make_tensor_parallel_grids(inventory.adapter.group)  # at the first step, on all ranks

    rows = {slot: row for row, slot in enumerate(key.slots)}
    cut = []
    for slot in inventory.registry.slots if with_other_ranks else key.slots:
        if slot not in rows:
            if slot.param.stop_gradient:
                continue
            inventory.refresh_slot(slot)
        with naming(slot):
            parameter = _as_cut(inventory, key, slot, rows.get(slot))
            if parameter and parameter.ranks and not with_other_ranks:
                raise Unsupported("its matrix is cut among ranks, so it cannot be stepped alone")
        if parameter and (parameter.ranks or slot in rows):
            cut.append(parameter)
    return Waves(settings, place, waves_for(cut, settings, place))


def _may_have_cut_matrices(inventory: Inventory) -> bool:
    if not inventory.algorithm.has(WithMatrices) or inventory.adapter.fuses_tensors:
        return False
    return dist.get_world_size() > 1 or inventory.adapter.group is not None


def _as_cut(
    inventory: Inventory, key: SettingsKey, slot: Slot, row: int | None
) -> CutParameter | None:
    """Returns None if the parameter has no matrices, or if ordinary waves serve."""
    piece = slot.piece
    if not piece.groups and not (piece.slice and piece.slice.padding):
        return None
    layout = matrices_of(inventory.route(slot), key.groups[slot.group], piece)
    if layout is None:
        return None
    dtype = "float64" if slot.dtype == "float64" else "float32"
    if not splits_rightly(layout, dtype):
        raise Unsupported(WRONG_SPLIT)
    holders = None if piece.mesh else holders_of(piece, layout)
    return CutParameter(piece, layout, dtype, holders, row)
