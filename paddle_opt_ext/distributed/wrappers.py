"""One adapter for each of Paddle's wrappers: it says which piece of a parameter this rank holds."""

from __future__ import annotations

import paddle
import paddle.distributed as dist
from paddle import Tensor

from ..paddle_api.optimizers import AnyOptimizer
from .pieces import Piece, on_mesh
from .topology import hybrid_group


class Adapter:
    """For no wrapper, and for those that hand over the parameters themselves."""

    runs_paddles_pass = False
    fuses_tensors = False

    def piece_of(self, param: Tensor) -> Piece:
        shape = list(param.shape)
        if not paddle.in_dynamic_mode():
            return Piece.whole(shape)
        if param.is_dist():
            return on_mesh(shape, param.process_mesh, self.placements_of(param), dist.get_rank())
        group = getattr(param, "is_distributed", False) and hybrid_group("model")
        if not group or not shape:
            return Piece.whole(shape)
        # Fleet's tensor-parallel layers cut a weight evenly along `split_axis`.
        axis, whole, offsets = getattr(param, "split_axis", 0), list(shape), [0] * len(shape)
        offsets[axis] = shape[axis] * group.rank
        whole[axis] *= group.nranks
        axis_known = len(shape) == 1 or hasattr(param, "split_axis")
        return Piece(whole, offsets, shape, split=True, axis_known=axis_known)

    def placements_of(self, param: Tensor) -> list[dist.Placement]:
        """Where a DistTensor's state lives."""
        return list(param.placements)


class ShardOptimizer(Adapter):
    """`dist.shard_optimizer`."""

    runs_paddles_pass = True

    def __init__(self, wrapper: AnyOptimizer) -> None:
        self.wrapper = wrapper

    @property
    def fuses_tensors(self) -> bool:  # type: ignore[override]
        return bool(getattr(self.wrapper, "enable_tensor_fusion", False))

    def placements_of(self, param: Tensor) -> list[dist.Placement]:
        """Stages 1 and 2 shard the state further than the parameter."""
        stages = isinstance(self.wrapper._shard_fn, (dist.ShardingStage1, dist.ShardingStage2))
        if not stages or self.fuses_tensors or list(param.shape[:1]) in ([], [1]):
            return list(param.placements)
        return dist.auto_parallel.api.get_placement_with_sharding(
            param, self.wrapper._sharding_axis
        )
