"""Where this rank's state lies in the tensors of a sharded checkpoint."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import paddle.distributed as dist
from paddle import Tensor

from ...common.request import GROUP
from ...distributed import dist_tensors
from ...distributed.pieces import Piece
from ...paddle_api import compat

Shape = tuple[int, ...]


class Part(NamedTuple):
    """A local tensor, and its place in the whole one of the checkpoint."""

    values: Tensor
    local_shape: Shape  # of this rank's shard
    whole_shape: Shape
    offsets: Shape  # of that shard
    elements: range | None = None  # of the flattened shard, if `values` are only those

    @classmethod
    def replicated(cls, tensor: Tensor) -> Part:
        """Returns the part for a tensor that is the same on all ranks that have it."""
        values = dist_tensors.local(tensor)
        shape = tuple(values.shape)
        return cls(values, shape, shape, (0,) * len(shape))

    def as_entry(self, key: str, tensor: Tensor) -> Any:
        """Returns Paddle's description of this part, with `tensor` for its values."""
        place = self.local_shape, self.whole_shape, self.offsets
        if self.elements is not None:
            flat_range = slice(self.elements.start, self.elements.stop)
            return dist.ShardedWeight(key, tensor, *place, True, flat_range)
        if tuple(tensor.shape) != self.local_shape and 0 not in self.local_shape:
            tensor = tensor.view(list(self.local_shape))
        return dist.ShardedWeight(key, tensor, *place)


class Layout:
    """Makes the parts of one parameter's state."""

    def __init__(self, piece: Piece, weight: Any) -> None:
        """`weight` is the parameter's entry in the model's sharded state dict."""
        self._piece = piece
        self._held = piece.slice.elements if piece.slice else None
        if piece.mesh:  # the state may be sharded further than the weight
            shard = piece.local_shape, piece.shape, piece.offsets
        else:
            shard = weight.local_shape, weight.global_shape, weight.global_offset
        self._local, self._whole, self._offsets = map(tuple, shard)

    def elements(self, tensor: Tensor) -> Part:
        """Returns the part for a tensor with a number for each element of the parameter."""
        if self._piece.mesh and not tensor.is_dist():
            return Part(tensor, self._whole, self._whole, (0,) * len(self._whole))
        values = _without_padding(dist_tensors.local(tensor), self._held)
        return Part(values, self._local, self._whole, self._offsets, self._held)

    def scales(self, tensor: Tensor) -> Part:
        """Returns the part for the scales of int8 moments, one for each group of elements."""
        held = None
        if self._held is not None:
            held = range(self._held.start // GROUP, math.ceil(self._held.stop / GROUP))
        return self._row_of_shard(tensor, math.ceil(math.prod(self._local) / GROUP), held)

    def blocks(self, tensor: Tensor) -> Part:
        """Returns the part for a tensor with a number for each of Adam-mini's blocks."""
        if math.prod(self._whole) == math.prod(self._piece.shape):
            return Part.replicated(tensor)
        # The checkpoint stacks the experts of several ranks, each with blocks of its own.
        return self._row_of_shard(tensor, tensor.shape[0], None)

    def _row_of_shard(self, tensor: Tensor, size: int, held: range | None) -> Part:
        """Gives each shard a row of `size` numbers, which load only into the same shards."""
        values = _without_padding(tensor, held)
        if self._local == self._whole:
            return Part(values, (size,), (size,), (0,), held)
        shards_by_axis = np.floor_divide(self._whole, self._local)
        position = tuple(np.floor_divide(self._offsets, self._local))
        row = int(np.ravel_multi_index(position, shards_by_axis))
        return Part(values, (1, size), (int(shards_by_axis.prod()), size), (row, 0), held)


def _without_padding(tensor: Tensor, held: range | None) -> Tensor:
    return tensor if held is None else compat.flat_view(tensor, 0, len(held))
