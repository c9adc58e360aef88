"""Muon's waves for matrices that lie in pieces, on several ranks or with a wrapper's padding.

The momentum stays with each piece. The holders of a matrix send their parts of the direction U to
its owner, which iterates, and sends each of them its part of the result.

The waves follow from the parameters' layout alone, never from which of them have a gradient on this
rank. So all ranks join the same collectives, also those that hold nothing, and a piece without a
gradient counts as zeros and is left as it is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import paddle
import paddle.distributed as dist
from paddle import Tensor

from ..backends import waves
from ..backends.orthogonal import orthogonalized
from ..backends.waves import Passes, Rows, Wave
from ..common.request import Matrices, SettingsColumn
from ..paddle_api import compat
from .exchange import add_up, agreed_order, all_to_all
from .holders import Assembly, Holders
from .owners import Run, schedule
from .pieces import Piece
from .topology import Ranks, group_of, members_of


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


def waves_for(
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
    """A run of a matrix, which travels from its holder to the matrix's owner and back."""

    parameter: int  # in the wave
    run: Run
    owner: int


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
            _Parcel(index, run, owner)
            for index, each in enumerate(holders)
            for matrix, owner in zip(each.matrices, owners[index])
            for run in matrix.runs
        ]
        self._changes_hands = any(each.run.rank != each.owner for each in parcels)

        self._held = [each for each in parcels if each.run.rank == rank]
        self._sent = sorted(self._held, key=lambda each: members.index(each.owner))
        self._sent_sizes = _sizes(members, [(each.owner, each.run) for each in self._held])

        owned = [each for each in parcels if each.owner == rank]
        self._received = sorted(owned, key=lambda each: members.index(each.run.rank))
        self._received_sizes = _sizes(members, [(each.run.rank, each.run) for each in owned])
        self._batches: dict[Assembly, list[_Parcel]] = {}
        for each in owned:
            self._batches.setdefault(holders[each.parameter].assembly, []).append(each)

    def _updates(self, directions: list[Tensor]) -> list[Tensor]:
        parts = {
            each: compat.flat_view(directions[each.parameter], each.run.begin, each.run.end)
            for each in self._held
        }
        directions.clear()
        parts = self._to_owners(parts)
        for assembly, parcels in self._batches.items():
            result = _iterated(paddle.concat([parts.pop(each) for each in parcels]), assembly)
            parts |= _unpacked(result, parcels)
        parts = self._to_holders(parts)

        runs: dict[int, list[Tensor]] = {index: [] for index in range(len(self._parameters))}
        for each in self._held:
            runs[each.parameter].append(parts[each])
        return [self._padded(runs[index], self._parameters[index]) for index in self._stepped]

    def _to_owners(self, parts: dict[_Parcel, Tensor]) -> dict[_Parcel, Tensor]:
        if not self._changes_hands:
            return parts
        message = self._packed(parts, self._sent)
        arrived = all_to_all(message, self._sent_sizes, self._received_sizes, self._ranks)
        return _unpacked(arrived, self._received)

    def _to_holders(self, parts: dict[_Parcel, Tensor]) -> dict[_Parcel, Tensor]:
        if not self._changes_hands:
            return parts
        message = self._packed(parts, self._received)
        arrived = all_to_all(message, self._received_sizes, self._sent_sizes, self._ranks)
        return _unpacked(arrived, self._sent)

    def _packed(self, parts: dict[_Parcel, Tensor], parcels: list[_Parcel]) -> Tensor:
        """Takes those parts out of the dict, and returns them end to end."""
        if not parcels:
            return self._zeros(1)  # a tensor without elements would have no place
        return paddle.concat([parts.pop(each) for each in parcels])

    def _padded(self, runs: list[Tensor], parameter: CutParameter) -> Tensor:
        part = parameter.piece.slice
        if part and part.padding:
            runs = [*runs, self._zeros(part.padding)]
        return runs[0] if len(runs) == 1 else paddle.concat(runs)


def _sizes(members: list[int], runs: list[tuple[int, Run]]) -> list[int]:
    """Returns how many elements the runs that are listed with each member have."""
    sizes = dict.fromkeys(members, 0)
    for rank, run in runs:
        sizes[rank] += run.size
    return list(sizes.values())


def _unpacked(message: Tensor, parcels: list[_Parcel]) -> dict[_Parcel, Tensor]:
    ends = accumulate(each.run.size for each in parcels)
    return {
        each: compat.flat_view(message, end - each.run.size, end)
        for each, end in zip(parcels, ends)
    }


def _iterated(runs: Tensor, assembly: Assembly) -> Tensor:
    """Returns the update for the runs of some matrices, laid out as the runs are."""
    layout, shards, turns = assembly
    width = math.prod(layout.shape) // (shards * turns)
    matrices = _with_axes_swapped(runs, shards, turns, width).reshape([-1, *layout.shape[1:]])
    del runs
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
