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

    @classmethod
    def within(cls, begin: int, end: int, size: int, spacing: int) -> Slice:
        """Whatever of [begin, end) lies past the shard's `size` is padding."""
        elements = range(min(begin, size), min(end, size))
        return cls(elements, end - begin - len(elements), spacing)


class Piece(NamedTuple):
    shape: list[int]  # of the whole parameter
    offsets: list[int]  # of this rank's shard
    local_shape: list[int]
    slice: Slice | None = None  # if only that much of the shard is here
    held: bool = True  # whether anything is
    groups: tuple[Ranks, ...] = ()  # over which the parameter's own sums add up
    counted: bool = True  # of the ranks that hold this part, whether this one speaks for them
    mesh: dist.ProcessMesh | None = None
    placements: list[dist.Placement] | None = None  # of the state
    axis_known: bool = True

    @classmethod
    def whole(cls, shape: list[int]) -> Piece:
        return cls(shape, [0] * len(shape), shape)

    @property
    def state_shape(self) -> list[int]:
        if self.slice:
            return [len(self.slice.elements) + self.slice.padding]
        return self.shape if self.mesh else self.local_shape  # a DistTensor shows its whole shape

    @property
    def location(self) -> list[int] | None:
        """What tells this rank's state from another's of the same shape."""
        if self.mesh or (self.local_shape == self.shape and not self.slice):
            return None
        return [*self.offsets, self.slice.elements.start if self.slice else 0]

    def sliced(self, begin: int, end: int, spacing: int, groups: tuple[Ranks, ...]) -> Piece:
        part = Slice.within(begin, max(begin, end), math.prod(self.local_shape), spacing)
        return self._replace(slice=part, held=begin < end, groups=(*self.groups, *groups))


def on_mesh(
    shape: list[int], mesh: dist.ProcessMesh, placements: list[dist.Placement], rank: int
) -> Piece:
    found = np.argwhere(np.reshape(mesh.process_ids, mesh.shape) == rank)
    coordinates = found[0].tolist() if len(found) else [0] * len(mesh.shape)
    offsets, local = [0] * len(shape), list(shape)
    split, counted = False, len(found) > 0
    for placement, ranks, coordinate in zip(placements, mesh.shape, coordinates):
        if not placement.is_shard():
            counted = counted and coordinate == 0
            continue
        # Paddle rounds the pieces up, so the last ones may be short or empty.
        axis = placement.get_dim()
        piece = -(-local[axis] // ranks)
        start = min(piece * coordinate, local[axis])
        offsets[axis] += start
        local[axis] = min(piece, local[axis] - start)
        split = split or ranks > 1
    groups = (tuple(sorted(mesh.process_ids)),) if split else ()
    return Piece(shape, offsets, local, None, len(found) > 0, groups, counted, mesh, placements)
