"""Moving DistTensors between layouts, around the cases in which Paddle's own ops crash."""

from __future__ import annotations

from typing import cast

import paddle
import paddle.distributed as dist
from paddle import Tensor

from ..common.request import Column, Refused
from ..paddle_api import compat
from .pieces import on_mesh


def replicated(mesh: dist.ProcessMesh) -> list[dist.Placement]:
    return [dist.Replicate() for _ in mesh.shape]


def placed(
    tensor: Tensor, mesh: dist.ProcessMesh, placements: list[dist.Placement] | None
) -> Tensor:
    """Returns the tensor laid out on `mesh`. A partial tensor is reduced."""
    if tensor.is_dist() and tensor.process_mesh == mesh and list(tensor.placements) == placements:
        return tensor
    # On the CPU, Paddle can neither cut half-precision tensors nor reduce and scatter at once.
    # No collective takes int16.
    on_cpu = compat.place_of(tensor).is_cpu_place()
    dtype = compat.dtype_name(tensor)
    if dtype == "int16" or (on_cpu and dtype in ("float16", "bfloat16")):
        widened = copy_as(tensor, "float32")
        return copy_as(placed(widened, mesh, placements), dtype)
    if not tensor.is_dist():
        return dist.shard_tensor(tensor, mesh, placements, stop_gradient=True)
    if _has_empty_shard(tensor):
        tensor = _gathered_by_sum(tensor)
    elif on_cpu and any(each.is_partial() for each in tensor.placements):
        summed = [dist.Replicate() if each.is_partial() else each for each in tensor.placements]
        tensor = dist.reshard(tensor, tensor.process_mesh, summed)
    return dist.reshard(tensor, mesh, placements)


def copy_as(tensor: Tensor, dtype: str) -> Tensor:
    """Returns a copy in the same layout. Paddle's own ops would gather an uneven shard first."""
    part = local(tensor)
    place = compat.place_of(part)
    if 0 in part.shape:
        part = compat.zeros(list(part.shape), dtype, place)
    elif compat.dtype_name(part) == dtype:
        part = compat.copied(part, place)
    else:
        part = part.astype(dtype)
    if not tensor.is_dist():
        return part
    layout = {"process_mesh": tensor.process_mesh, "placements": tensor.placements}
    return paddle.Tensor(part, dims=list(tensor.shape), place=place, **layout)


def _has_empty_shard(tensor: Tensor) -> bool:
    mesh = tensor.process_mesh
    last_shard = on_mesh(list(tensor.shape), mesh, tensor.placements, rank=mesh.process_ids[-1])
    return 0 in last_shard.local_shape


def _gathered_by_sum(tensor: Tensor) -> Tensor:
    """Returns the tensor replicated, as the sum of each rank's shard padded with zeros.

    Paddle's reshard crashes on a rank whose shard is empty.
    """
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
    """Returns all of the tensor as a plain one. Every rank of its mesh must ask."""
    if not tensor.is_dist():
        return tensor
    return local(placed(tensor, tensor.process_mesh, replicated(tensor.process_mesh)))


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's part, as a view."""
    return tensor._local_value() if tensor.is_dist() else tensor


class LocalViews:
    """This rank's parts of a step's tensors, in the columns of a Table.

    A view costs ten times as much as an address, so those of weights and state are kept for as
    long as their addresses stay. Those of gradients would keep them alive.
    """

    def __init__(self, placements: list[list[dist.Placement] | None]) -> None:
        self._placements = placements  # of each row
        self._kept: dict[int, tuple[list[int], Column]] = {}

    @paddle.no_grad()
    def of(self, columns: list[Column]) -> list[Column]:
        """Returns the columns with local tensors, and each gradient in its state's layout."""
        params, grads = cast(list[list[Tensor]], columns[:2])
        for row, (grad, placements) in enumerate(zip(grads, self._placements)):
            if not (isinstance(grad, paddle.Tensor) and grad._is_initialized()):
                raise Refused(row, "the gradient has no storage")
            if placements and not (grad.is_dist() and grad.placements == placements):
                # In the caller's list, so that no rank repeats this collective after a refusal.
                grads[row] = placed(grad, params[row].process_mesh, placements)
        views = [self._views(0, columns[0]), [local(grad) for grad in grads]]
        for index, column in enumerate(columns[2:], start=2):
            views.append(self._views(index, column))
        return views

    def _views(self, index: int, column: Column) -> Column:
        if not column:
            return column
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in column]
        if index not in self._kept or self._kept[index][0] != addresses:
            views = [None if tensor is None else local(tensor) for tensor in column]
            self._kept[index] = addresses, views
        return self._kept[index][1]
