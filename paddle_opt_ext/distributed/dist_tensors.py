"""Moving DistTensors between layouts, around the cases in which Paddle's own ops crash."""

from __future__ import annotations

from typing import cast

import paddle
import paddle.distributed as dist
from paddle import Tensor

from ..paddle_api import compat
from ..request import Column, Refused
from .pieces import on_mesh


def replicated(mesh: dist.ProcessMesh) -> list[dist.Placement]:
    return [dist.Replicate() for _ in mesh.shape]


def placed(
    tensor: Tensor, mesh: dist.ProcessMesh, placements: list[dist.Placement] | None
) -> Tensor:
    """The tensor laid out on `mesh`. It reduces a partial one."""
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


def copy_as(tensor: Tensor, dtype: str) -> Tensor:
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


def _has_empty_shard(tensor: Tensor) -> bool:
    mesh, shape, placements = tensor.process_mesh, list(tensor.shape), tensor.placements
    return 0 in on_mesh(shape, mesh, placements, rank=mesh.process_ids[-1]).local_shape


def _gathered_by_sum(tensor: Tensor) -> Tensor:
    """Paddle's reshard crashes on a rank whose shard is empty, so each rank pads its own."""
    mesh, dtype = tensor.process_mesh, compat.dtype_name(tensor)
    shard = on_mesh(list(tensor.shape), mesh, tensor.placements, dist.get_rank())
    wide = "float64" if dtype == "float64" else "float32"
    padded = compat.zeros(shard.shape, wide, compat.place_of(tensor))
    if 0 not in shard.local_shape:
        own = tuple(slice(at, at + size) for at, size in zip(shard.offsets, shard.local_shape))
        padded[own] = local(tensor).astype(wide)
    as_sum = [dist.Partial() if each.is_shard() else each for each in tensor.placements]
    parts = dist.auto_parallel.api.dtensor_from_local(padded, mesh, as_sum)
    return copy_as(dist.reshard(parts, mesh, replicated(mesh)), dtype)


def whole(tensor: Tensor) -> Tensor:
    if not tensor.is_dist():
        return tensor
    return local(placed(tensor, tensor.process_mesh, replicated(tensor.process_mesh)))


def local(tensor: Tensor) -> Tensor:
    """This rank's part, as a view."""
    return tensor._local_value() if tensor.is_dist() else tensor


class LocalViews:
    """This rank's parts of a step's tensors, in the columns of a Table.

    A view costs ten times as much as an address, so those of weights and state are kept for as
    long as their addresses stay. Those of gradients would keep them alive.
    """

    def __init__(self, placements: list[list[dist.Placement] | None]) -> None:
        self._placements = placements  # of each row
        self._kept: dict[int, tuple[list[int], Column]] = {}

    def of(self, columns: list[Column]) -> list[Column]:
        params, grads = cast(list[list[Tensor]], columns[:2])
        for row, (grad, placements) in enumerate(zip(grads, self._placements)):
            if not (isinstance(grad, paddle.Tensor) and grad._is_initialized()):
                raise Refused(row, "the gradient has no storage")
            if placements and not (grad.is_dist() and grad.placements == placements):
                # In the caller's list, so that no rank repeats this collective after a refusal.
                grads[row] = placed(grad, params[row].process_mesh, placements)
        return [
            [*map(local, grads)] if index == 1 else column and self._views(index, column)
            for index, column in enumerate(columns)
        ]

    def _views(self, index: int, column: list[Tensor | None]) -> Column:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in column]
        if index not in self._kept or self._kept[index][0] != addresses:
            self._kept[index] = addresses, [None if t is None else local(t) for t in column]
        return self._kept[index][1]
