"""Which part of a parameter this rank holds, and with which ranks it shares the rest."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import paddle.distributed as dist

from .topology import Ranks


class Slice(NamedTuple):
    """A run of a shard's elements, held as a flat tensor."""

    elements: range  # empty if all is padding
    padding: int  # unused elements after them
    spacing: int  # every rank's slice begins at a multiple of this


class Deal(NamedTuple):
    """How a wrapper slices a shard: it lies in a buffer, of which each rank has an equal part."""

    group: Ranks
    per_rank: int  # elements of the buffer
    start: int  # of the shard in the buffer


class Piece(NamedTuple):
    """The part of a parameter that this rank updates.

    Tensor parallelism or a mesh cuts a parameter into rectangular shards. A sharding wrapper may
    then give this rank only a flat slice of its shard, or nothing.
    """

    shape: list[int]  # of the whole parameter
    offsets: list[int]  # of this rank's shard
    local_shape: list[int]
    slice: Slice | None = None  # if only that much of the shard is here
    held: bool = True  # whether any of it is here
    groups: tuple[Ranks, ...] = ()  # over which the parameter's own sums add up
    counted: bool = True  # whether this rank adds it to a norm; only one of its replicas does
    mesh: dist.ProcessMesh | None = None
    placements: list[dist.Placement] | None = None  # of the state
    axis_known: bool = True  # false if a tensor-parallel layer does not say where it cuts
    deal: Deal | None = None  # which tells the other ranks' slices
    one_of: Ranks | None = None  # the ranks among which a wrapper has given it to a single one
    replicas: str = "model"  # its copies are with those of the "model", the "experts" or "tied"

    @classmethod
    def whole(cls, shape: list[int]) -> Piece:
        return cls(shape, [0] * len(shape), shape)

    @property
    def shared_among(self) -> Ranks | None:
        """The ranks among which a wrapper has dealt out the shard. Some may hold nothing."""
        return self.deal.group if self.deal else self.one_of

    @property
    def state_shape(self) -> list[int]:
        """The shape of a state tensor that has a number for each element."""
        if self.slice:
            return [len(self.slice.elements) + self.slice.padding]
        if self.mesh:
            return self.shape  # a DistTensor shows its whole shape
        return self.local_shape

    @property
    def split_axis(self) -> int | None:
        """The first axis along which the shard is shorter than the parameter, if there is one."""
        lengths = enumerate(zip(self.shape, self.local_shape))
        return next((axis for axis, (whole, own) in lengths if whole != own), None)

    @property
    def location(self) -> list[int] | None:
        """What tells this rank's state from another's of the same shape."""
        if self.mesh or (self.local_shape == self.shape and not self.slice):
            return None
        first_element = self.slice.elements.start if self.slice else 0
        return [*self.offsets, first_element]

    def sliced(self, begin: int, end: int, spacing: int, groups: tuple[Ranks, ...]) -> Piece:
        """Returns the elements [begin, end) of this shard, whose rest is with `groups`."""
        size, end = math.prod(self.local_shape), max(begin, end)
        elements = range(min(begin, size), min(end, size))  # whatever lies past them is padding
        part = Slice(elements, end - begin - len(elements), spacing)
        return self._replace(slice=part, held=begin < end, groups=(*self.groups, *groups))


def on_mesh(
    shape: list[int], mesh: dist.ProcessMesh, placements: list[dist.Placement], rank: int
) -> Piece:
    """Returns the piece that `rank` holds of a DistTensor of that shape and layout."""
    found = np.argwhere(np.reshape(mesh.process_ids, mesh.shape) == rank)
    is_in_mesh = len(found) > 0
    coordinates = found[0].tolist() if is_in_mesh else [0] * len(mesh.shape)
    offsets = [0] * len(shape)
    local_shape = list(shape)
    is_split = False
    counted = is_in_mesh
    for placement, ranks, coordinate in zip(placements, mesh.shape, coordinates):
        if not placement.is_shard():
            counted = counted and coordinate == 0
            continue
        # Paddle rounds the shards up, so the last ones may be short or empty.
        axis = placement.get_dim()
        length = math.ceil(local_shape[axis] / ranks)
        start = min(length * coordinate, local_shape[axis])
        offsets[axis] += start
        local_shape[axis] = min(length, local_shape[axis] - start)
        is_split = is_split or ranks > 1
    return Piece(
        shape,
        offsets,
        local_shape,
        held=is_in_mesh,
        groups=(tuple(sorted(mesh.process_ids)),) if is_split else (),
        counted=counted,
        mesh=mesh,
        placements=placements,
    )
