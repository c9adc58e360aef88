"""Which part of a parameter this rank updates."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import paddle.distributed as dist


class Piece(NamedTuple):
    shape: list[int]  # of the whole parameter
    offsets: list[int]
    local_shape: list[int]
    split: bool = False  # whether other ranks hold other parts
    counted: bool = True  # of the ranks that hold this part, whether this one speaks for them
    mesh: dist.ProcessMesh | None = None
    placements: list[dist.Placement] | None = None  # of the state
    axis_known: bool = True

    @classmethod
    def whole(cls, shape: list[int]) -> Piece:
        return cls(shape, [0] * len(shape), shape)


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
    return Piece(shape, offsets, local, split, counted, mesh, placements)
