"""Which part of a parameter this rank updates."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import paddle.distributed as dist

from . import wrappers


class Shard(NamedTuple):
    shape: list[int]  # of the whole parameter
    offsets: list[int]
    local_shape: list[int]
    split: bool = False  # whether other ranks hold other parts
    counted: bool = True  # of the ranks that hold this part, whether this one speaks for them
    mesh: Any = None
    placements: Any = None  # of the state
    axis_known: bool = True


def shard_of(param: Any, optimizer: Any) -> Shard:
    shape = list(param.shape)
    if param.is_dist():
        return _on_mesh(shape, param.process_mesh, wrappers.state_placements(optimizer, param))
    offsets = [0] * len(shape)
    group = getattr(param, "is_distributed", False) and wrappers.hybrid_group("model")
    if not group or not shape:
        return Shard(shape, offsets, shape)
    # Fleet's tensor-parallel layers cut a weight evenly along `split_axis`.
    axis, whole = getattr(param, "split_axis", 0), list(shape)
    offsets[axis] = shape[axis] * group.rank
    whole[axis] *= group.nranks
    axis_known = len(shape) == 1 or hasattr(param, "split_axis")
    return Shard(whole, offsets, shape, split=True, axis_known=axis_known)


def _on_mesh(shape: list[int], mesh: Any, placements: list[Any]) -> Shard:
    found = np.argwhere(np.reshape(mesh.process_ids, mesh.shape) == dist.get_rank())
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
    return Shard(shape, offsets, local, split, counted, mesh, placements)


def replicated(mesh: Any) -> list[Any]:
    return [dist.Replicate() for _ in mesh.shape]


def placed(tensor: Any, mesh: Any, placements: list[Any] | None) -> Any:
    """The tensor laid out on `mesh` (None: dense and whole). It reduces a partial one."""
    if mesh is None:
        return whole(tensor)
    if not tensor.is_dist():
        return dist.shard_tensor(tensor, mesh, placements, stop_gradient=True)
    if tensor.process_mesh == mesh and list(tensor.placements) == placements:
        return tensor
    return dist.reshard(tensor, mesh, placements)


def whole(tensor: Any) -> Any:
    if tensor is None or not tensor.is_dist():
        return tensor
    return local(placed(tensor, tensor.process_mesh, replicated(tensor.process_mesh)))


def local(tensor: Any) -> Any:
    """This rank's part, as a view."""
    return tensor._local_value() if tensor is not None and tensor.is_dist() else tensor
