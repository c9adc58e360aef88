"""Which part of a parameter this rank updates."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist

from .. import compat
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
        placements = wrappers.state_placements(optimizer, param)
        return _on_mesh(shape, param.process_mesh, placements, dist.get_rank())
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


def _on_mesh(shape: list[int], mesh: Any, placements: list[Any], rank: int) -> Shard:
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
    return Shard(shape, offsets, local, split, counted, mesh, placements)


def replicated(mesh: Any) -> list[Any]:
    return [dist.Replicate() for _ in mesh.shape]


def placed(tensor: Any, mesh: Any, placements: list[Any] | None) -> Any:
    """The tensor laid out on `mesh` (None: dense and whole). It reduces a partial one."""
    if mesh is None:
        return whole(tensor)
    if tensor.is_dist() and tensor.process_mesh == mesh and list(tensor.placements) == placements:
        return tensor
    # On the CPU, Paddle can neither cut half-precision tensors nor reduce and scatter at once.
    on_cpu, dtype = compat.place_of(tensor).is_cpu_place(), compat.dtype_name(tensor)
    if dtype == "int16" or (on_cpu and dtype in ("float16", "bfloat16")):
        return copy_as(placed(copy_as(tensor, "float32"), mesh, placements), dtype)
    if not tensor.is_dist():
        return dist.shard_tensor(tensor, mesh, placements, stop_gradient=True)
    if _has_empty_shard(tensor):
        tensor = _gathered_by_sum(tensor)
    elif on_cpu and any(each.is_partial() for each in tensor.placements):
        summed = [dist.Replicate() if each.is_partial() else each for each in tensor.placements]
        tensor = dist.reshard(tensor, tensor.process_mesh, summed)
    return dist.reshard(tensor, mesh, placements)


def copy_as(tensor: Any, dtype: str) -> Any:
    """A copy in the same layout. Paddle's own ops would gather an uneven shard first."""
    part = local(tensor)
    place = compat.place_of(part)
    if 0 in part.shape:
        part = compat.zeros(list(part.shape), dtype, place)
    else:
        part = (
            compat.copied(part, place) if compat.dtype_name(part) == dtype else part.astype(dtype)
        )
    if not tensor.is_dist():
        return part
    layout = {"process_mesh": tensor.process_mesh, "placements": tensor.placements}
    return paddle.Tensor(part, dims=list(tensor.shape), place=place, **layout)


def _has_empty_shard(tensor: Any) -> bool:
    mesh, shape, placements = tensor.process_mesh, list(tensor.shape), tensor.placements
    return 0 in _on_mesh(shape, mesh, placements, rank=mesh.process_ids[-1]).local_shape


def _gathered_by_sum(tensor: Any) -> Any:
    """Paddle's reshard crashes on a rank whose shard is empty, so each rank pads its own."""
    mesh, dtype = tensor.process_mesh, compat.dtype_name(tensor)
    shard = _on_mesh(list(tensor.shape), mesh, tensor.placements, dist.get_rank())
    wide = "float64" if dtype == "float64" else "float32"
    padded = compat.zeros(shard.shape, wide, compat.place_of(tensor))
    if 0 not in shard.local_shape:
        own = tuple(slice(at, at + size) for at, size in zip(shard.offsets, shard.local_shape))
        padded[own] = local(tensor).astype(wide)
    as_sum = [dist.Partial() if each.is_shard() else each for each in tensor.placements]
    parts = dist.auto_parallel.api.dtensor_from_local(padded, mesh, as_sum)
    return copy_as(dist.reshard(parts, mesh, replicated(mesh)), dtype)


def whole(tensor: Any) -> Any:
    if tensor is None or not tensor.is_dist():
        return tensor
    return local(placed(tensor, tensor.process_mesh, replicated(tensor.process_mesh)))


def local(tensor: Any) -> Any:
    """This rank's part, as a view."""
    return tensor._local_value() if tensor is not None and tensor.is_dist() else tensor
