"""Muon's waves for matrices that lie in pieces, on several ranks or with a wrapper's padding.

The momentum stays with each piece. The holders of a matrix send their parts of the direction U to
its owner, which iterates, and sends each of them its part of the result.

The waves follow from the parameters' layout alone, never from which of them have a gradient on this
rank. So all ranks join the same collectives, also those that hold nothing, and a piece without a
gradient counts as zeros and is left as it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import paddle
import paddle.distributed as dist
from paddle import Tensor

from ..backends.orthogonal import WRONG_SPLIT, orthogonalized, splits_rightly
from ..common.errors import Unsupported
from ..common.request import Matrices, SettingsColumn
from ..distributed.exchange import add_up, agreed_order, all_to_all
from ..distributed.holders import Assembly, Holders, holders_of
from ..distributed.owners import Span, schedule
from ..distributed.pieces import Piece
from ..distributed.topology import Ranks, group_of, make_tensor_parallel_grids, members_of
from ..paddle_api import compat
from ..rules.base import WithMatrices
from ..state.inventory import Inventory, naming
from ..state.parameters import Slot
from ..state.settings import SettingsKey, matrices_of
from . import waves
from .waves import Passes, Rows, Wave


class CutParameter(NamedTuple):
    """A parameter of Muon's of which this rank has something else than just the whole."""

    piece: Piece
    layout: Matrices
    dtype: str  # of its direction
    holders: Holders | None  # None for a DistTensor
    row: int | None  # in this rank's table, if it is there

    @property
    def ranks(self) -> Ranks | None:
        return self.holders.ranks if self.holders else self.piece.groups[0]

    @property
    def local_size(self) -> int:
        """The number of elements in this rank's piece, with its padding."""
        return math.prod(self.piece.state_shape if self.piece.slice else self.piece.local_shape)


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


def plan_cut_waves(
    inventory: Inventory,
    key: SettingsKey,
    settings: SettingsColumn,
    place: compat.Place,
    with_other_ranks: bool,
) -> list[Wave]:
    """Returns those waves of a step. A rank may plan anew by itself: no other need take part."""
    if not _may_have_cut_matrices(inventory):
        return []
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
    return _waves_for(cut, settings, place)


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


def _waves_for(
    parameters: Sequence[CutParameter], settings: SettingsColumn, place: compat.Place
) -> list[Wave]:
    """Returns this rank's waves for those parameters, in an order on which all ranks agree."""
    alike: dict[tuple[Ranks | None, str, bool], list[CutParameter]] = {}
    for each in parameters:
        alike.setdefault((each.ranks, each.dtype, each.holders is None), []).append(each)

    found: list[Wave] = []
    most_elements = waves.most_elements(place)
    for ranks, dtype, is_on_mesh in sorted(alike, key=lambda key: agreed_order(key[0] or ())):
        own = alike[ranks, dtype, is_on_mesh]
        if is_on_mesh:
            group_of(ranks)  # every rank must ask, also those outside the mesh
            found += _gathering_waves(own, most_elements, settings, place)
            continue
        plan = schedule(tuple(each.holders.matrices for each in own if each.holders), most_elements)
        for wave in plan.waves:
            owners = [plan.owners[index] for index in wave]
            found.append(OwnedWave([own[index] for index in wave], owners, settings, place))
    return found


class _PiecesWave:
    """The two passes over this rank's pieces of a wave. A subclass makes the updates."""

    def __init__(
        self, parameters: list[CutParameter], settings: SettingsColumn, place: compat.Place
    ) -> None:
        self._parameters = parameters
        self._ranks = parameters[0].ranks
        self._dtype = parameters[0].dtype
        self._place = place
        self._stepped = [index for index, each in enumerate(parameters) if each.row is not None]
        self.rows = Rows.of([each.row for each in parameters if each.row is not None], settings)

    def run(self, passes: Passes) -> None:
        directions = [self._zeros(each.local_size) for each in self._parameters]
        passes.propose(self.rows, [directions[index] for index in self._stepped])
        passes.apply(self.rows, self._updates(directions))

    def _updates(self, directions: list[Tensor]) -> list[Tensor]:
        """Returns the update of each piece that is stepped. It empties the list, to free memory."""
        raise NotImplementedError

    def _zeros(self, size: int) -> Tensor:
        return compat.zeros([size], self._dtype, self._place)


class _Parcel(NamedTuple):
    """A span of a matrix, which travels from its holder to the matrix's owner and back."""

    parameter: int  # in the wave
    span: Span
    owner: int


class _Message(NamedTuple):
    """What this rank sends or gets in an all-to-all."""

    parcels: list[_Parcel]  # in the order of the ranks at the other end
    sizes: list[int]  # the elements for each of those

    @classmethod
    def of(
        cls, parcels: list[_Parcel], members: list[int], other_end: Callable[[_Parcel], int]
    ) -> _Message:
        sizes = dict.fromkeys(members, 0)
        for each in parcels:
            sizes[other_end(each)] += each.span.size
        in_order = sorted(parcels, key=lambda each: members.index(other_end(each)))
        return cls(in_order, list(sizes.values()))


class OwnedWave(_PiecesWave):
    """Each matrix is iterated by one rank. One all-to-all goes there, and one comes back."""

    def __init__(
        self,
        parameters: list[CutParameter],
        owners: list[list[int]],
        settings: SettingsColumn,
        place: compat.Place,
    ) -> None:
        super().__init__(parameters, settings, place)
        rank = dist.get_rank()
        members = members_of(self._ranks or (rank,))
        holders = [each.holders for each in parameters if each.holders]
        parcels = [
            _Parcel(index, span, owner)
            for index, each in enumerate(holders)
            for matrix, owner in zip(each.matrices, owners[index])
            for span in matrix.spans
        ]
        self._changes_hands = any(each.span.rank != each.owner for each in parcels)

        self._held = [each for each in parcels if each.span.rank == rank]
        owned = [each for each in parcels if each.owner == rank]
        self._with_owners = _Message.of(self._held, members, lambda each: each.owner)
        self._with_holders = _Message.of(owned, members, lambda each: each.span.rank)
        self._batches: dict[Assembly, list[_Parcel]] = {}
        for each in owned:
            self._batches.setdefault(holders[each.parameter].assembly, []).append(each)

    def _updates(self, directions: list[Tensor]) -> list[Tensor]:
        parts = {
            each: compat.flat_view(directions[each.parameter], each.span.begin, each.span.end)
            for each in self._held
        }
        directions.clear()
        parts = self._exchanged(parts, self._with_owners, self._with_holders)
        for assembly, parcels in self._batches.items():
            result = _iterated(paddle.concat([parts.pop(each) for each in parcels]), assembly)
            parts |= _unpacked(result, parcels)
        parts = self._exchanged(parts, self._with_holders, self._with_owners)

        spans: dict[int, list[Tensor]] = {index: [] for index in range(len(self._parameters))}
        for each in self._held:
            spans[each.parameter].append(parts[each])
        return [self._padded(spans[index], self._parameters[index]) for index in self._stepped]

    def _exchanged(
        self, parts: dict[_Parcel, Tensor], sent: _Message, received: _Message
    ) -> dict[_Parcel, Tensor]:
        """Sends the parts, which leave the dict, and returns those that arrive."""
        if not self._changes_hands:
            return parts
        if sent.parcels:
            message = paddle.concat([parts.pop(each) for each in sent.parcels])
        else:
            message = self._zeros(1)  # a tensor without elements would have no place
        arrived = all_to_all(message, sent.sizes, received.sizes, self._ranks)
        return _unpacked(arrived, received.parcels)

    def _padded(self, spans: list[Tensor], parameter: CutParameter) -> Tensor:
        part = parameter.piece.slice
        if part and part.padding:
            spans = [*spans, self._zeros(part.padding)]
        return spans[0] if len(spans) == 1 else paddle.concat(spans)


def _unpacked(message: Tensor, parcels: list[_Parcel]) -> dict[_Parcel, Tensor]:
    ends = accumulate(each.span.size for each in parcels)
    return {
        each: compat.flat_view(message, end - each.span.size, end)
        for each, end in zip(parcels, ends)
    }


def _iterated(spans: Tensor, assembly: Assembly) -> Tensor:
    """Returns the update for the spans of some matrices, laid out as the spans are."""
    layout, shards, turns = assembly
    width = math.prod(layout.shape) // (shards * turns)
    matrices = _with_axes_swapped(spans, shards, turns, width).reshape([-1, *layout.shape[1:]])
    del spans
    return _with_axes_swapped(orthogonalized(matrices, layout), turns, shards, width)


def _with_axes_swapped(tensor: Tensor, first: int, second: int, width: int) -> Tensor:
    """Returns [..., first, second, width] as [..., second, first, width], flat."""
    if first > 1 and second > 1:
        tensor = tensor.reshape([-1, first, second, width]).transpose([0, 2, 1, 3])
    return compat.flattened(compat.contiguous(tensor))


class GatheringWave(_PiecesWave):
    """For DistTensors of one layout: every rank of the mesh iterates on the whole matrices.

    Gloo has no all-to-all. The shards, which may be uneven or empty, are gathered by a sum.
    """

    def _updates(self, directions: list[Tensor]) -> list[Tensor]:
        first = self._parameters[0]
        assert self._ranks is not None
        whole = compat.zeros([len(directions), *first.piece.shape], self._dtype, self._place)
        for index, each in enumerate(self._parameters):
            if each.piece.counted and each.local_size:
                whole[self._box(index)] = directions[index].reshape(each.piece.local_shape)
        directions.clear()
        whole = add_up(whole, [self._ranks])
        matrices = whole.reshape([-1, *first.layout.shape[1:]])
        whole = orthogonalized(matrices, first.layout).reshape(whole.shape)
        return [self._own_shard(whole, index) for index in self._stepped]

    def _own_shard(self, whole: Tensor, index: int) -> Tensor:
        if not self._parameters[index].local_size:
            return self._zeros(0)
        return compat.contiguous(whole[self._box(index)])

    def _box(self, index: int) -> tuple[int | slice, ...]:
        piece = self._parameters[index].piece
        return index, *(slice(at, at + size) for at, size in zip(piece.offsets, piece.local_shape))


def _gathering_waves(
    parameters: list[CutParameter],
    most_elements: int,
    settings: SettingsColumn,
    place: compat.Place,
) -> list[Wave]:
    alike: dict[tuple[Matrices, tuple[int, ...]], list[CutParameter]] = {}
    for each in parameters:
        if each.piece.held:
            alike.setdefault((each.layout, tuple(each.piece.shape)), []).append(each)
    found: list[Wave] = []
    for (_, shape), own in alike.items():
        count = max(1, most_elements // math.prod(shape))
        for first in range(0, len(own), count):
            found.append(GatheringWave(own[first : first + count], settings, place))
    return found
