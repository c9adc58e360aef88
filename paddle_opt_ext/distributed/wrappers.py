"""One adapter for each of Paddle's wrappers that deals out parameters or their state."""

from __future__ import annotations

import inspect
import math
from collections.abc import Collection, Sequence
from typing import Any

import paddle.distributed as dist
from paddle import Tensor

from ..paddle_api import compat
from ..paddle_api.optimizers import innermost, sharding_stage_of
from .adapter import Adapter, experts_group
from .pieces import Piece
from .topology import Ranks, leads


class ShardingV1(Adapter):
    """Each parameter has one owner."""

    @property
    def group(self) -> Ranks:
        return self.wrapper._hcg.get_sharding_parallel_group()

    @property
    def fuses_tensors(self) -> bool:
        return self.wrapper.tensor_fusion and self.wrapper.fuse_optimizer

    @property
    def lost_options(self) -> tuple[str, ...]:
        return ("lr_ratio",) if self.fuses_tensors else ()

    @property
    def own_options(self) -> dict[str, Any]:
        # For overlap it fuses the gradients alone, but its function knows only the buffers' names.
        original = vars(self.wrapper).get("origin_decay_param_fun")
        return {"apply_decay_param_fun": original} if original and not self.fuses_tensors else {}

    def piece_of(self, param: Tensor) -> Piece:
        owner = self.wrapper._param2rank.get(param.name)
        return super().piece_of(param)._replace(held=owner == self.wrapper._sharding_rank)


class ShardingV2(Adapter):
    """Parameters lie padded in buffers, and each buffer is cut evenly."""

    releases_weights = True
    group = ShardingV1.group

    def __init__(self, wrapper: Any, params: Sequence[Tensor]) -> None:
        super().__init__(wrapper, params)
        self._buffers: list[Any] = []
        self._views: dict[str, tuple[Any, Any]] = {}

    @property
    def is_ready(self) -> bool:
        """With pipeline overlap the model makes the buffers, and the first step collects them."""
        buffers = self.wrapper._comm_buffer_list or [
            param.comm_buffer_ref() for param in self.params if hasattr(param, "comm_buffer_ref")
        ]
        if buffers != self._buffers:
            self._buffers = list(buffers)
            self._views = {
                name: (view, buffer._comm_group)
                for buffer in buffers
                for name, view in buffer._sharding_param_grad_view.items()
            }
        return bool(buffers)

    def piece_of(self, param: Tensor) -> Piece:
        piece = super().piece_of(param)
        if param.name not in self._views and not (self.is_ready and param.name in self._views):
            return piece._replace(held=False)
        view, group = self._views[param.name]
        share, start = view._param_buffer.shape[0] // group.nranks, int(view._index)
        is_cut = start // share < (start + math.prod(param.shape) - 1) // share
        begin, end = int(view._param_begin) - start, int(view._param_end) - start
        piece = piece.sliced(begin, end, math.gcd(share, start), (group,) if is_cut else ())
        return piece._replace(counted=piece.counted or bool(experts_group(param)))

    def weight_of(self, param: Tensor) -> Tensor:
        view, _ = self._views.get(param.name, (None, None))
        if view is None or not view._param_buffer._is_initialized():
            return param
        return compat.flat_view(view._param_buffer, view._param_begin, view._param_end)

    def original_name(self, stand_in: Tensor) -> str:
        return stand_in.name

    def released(self) -> Collection[str]:
        colors = getattr(self.wrapper, "clear_color", ())
        buffers = (b for c in colors for b in self.wrapper._color_to_comm_buffer_list.get(c, ()))
        return {param.name for buffer in buffers for param in buffer.params}


class Stage2(Adapter):
    """Each parameter has one owner, but all are handed over."""

    takes_over = (*Adapter.takes_over, "_get_auxiliary_var")

    @property
    def group(self) -> Ranks:
        return self.wrapper._group

    @property
    def fuses_tensors(self) -> bool:
        return self.wrapper.offload

    @property
    def lost_options(self) -> tuple[str, ...]:
        return ("lr_ratio", "apply_decay_param_fun") if self.fuses_tensors else ()

    def piece_of(self, param: Tensor) -> Piece:
        owner = self.wrapper.param2rank.get(param.name, self.wrapper._rank)
        return super().piece_of(param)._replace(held=owner == self.wrapper._rank)


class Stage3(Adapter):
    """Each large parameter is padded and cut evenly. The small ones are replicas."""

    takes_over = ("sharded_state_dict",)

    @property
    def group(self) -> Ranks:
        return self.wrapper._group

    @property
    def outer(self) -> Any:
        return self.wrapper._optim

    def _range_of(self, param: Tensor) -> tuple[int, int] | None:
        ranges = self.wrapper._param2buffer.get(param.name)
        return ranges and tuple(map(int, ranges[self.wrapper._rank]))

    def piece_of(self, param: Tensor) -> Piece:
        piece = super().piece_of(param)
        if own := self._range_of(param):
            return piece.sliced(*own, own[1] - own[0], (self.group,))
        return piece._replace(counted=piece.counted and leads(self.group))

    def weight_of(self, param: Tensor) -> Tensor:
        if self.wrapper._offload and getattr(param, "master_weight", None) is not None:
            return param.master_weight
        if not (own := self._range_of(param)):
            return param
        if param.fw_storage is not None and param.fw_storage._is_initialized():
            return param.fw_storage
        # The parameter has been gathered, and its slice freed.
        padded = compat.zeros([own[1] - own[0]], compat.dtype_name(param), param.place)
        part = compat.flat_view(param.detach().flatten(), own[0], min(own[1], param._numel()))
        compat.overwrite(compat.flat_view(padded, 0, part.shape[0]), part)
        return padded

    def alias_of(self, param: Tensor) -> str | None:
        return f"slice@{param.name}" if self._range_of(param) else None

    def original_name(self, stand_in: Tensor) -> str:
        return stand_in.name.removeprefix("slice@")

    def to_update(
        self, params: list[Tensor], grads: list[Tensor | None]
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        """The wrapper's own lists are stale if there are groups."""
        trained = (param for param in self.params if not param.stop_gradient)
        params = [param.fw_storage if self._range_of(param) else param for param in trained]
        return params, compat.gradients_of(params)


class ShardOptimizer(Adapter):
    """`dist.shard_optimizer`, which `dist.parallelize` also builds."""

    runs_paddles_pass = True
    # It inherits Paddle's versions, which would drop our state without a word.
    takes_over = (*Adapter.takes_over, "clear_grad", "set_lr", "append_regularization_ops")

    @property
    def fuses_tensors(self) -> bool:
        return bool(getattr(self.wrapper, "enable_tensor_fusion", False))

    def alias_of(self, param: Tensor) -> str:
        return param.name

    def placements_of(self, param: Tensor) -> list[dist.Placement]:
        """Stages 1 and 2 shard the state further than the parameter."""
        stages = isinstance(
            sharding_stage_of(self.wrapper), (dist.ShardingStage1, dist.ShardingStage2)
        )
        if not stages or self.fuses_tensors or list(param.shape[:1]) in ([], [1]):
            return list(param.placements)
        return dist.auto_parallel.api.get_placement_with_sharding(
            param, self.wrapper._sharding_axis
        )


_ADAPTERS = {
    "DygraphShardingOptimizer": ShardingV1,
    "DygraphShardingOptimizerV2": ShardingV2,
    "GroupShardedOptimizerStage2": Stage2,
    "GroupShardedStage3": Stage3,
    "_ShardOptimizer": ShardOptimizer,
}


def wrapper_being_built(optimizer_id: int) -> tuple[type[Adapter], Any] | None:
    """A wrapper never says who it is, so its constructor is looked for among the callers."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        for name in (cls.__name__ for cls in type(caller).__mro__):
            if name in _ADAPTERS and id(innermost(caller)) == optimizer_id:
                return _ADAPTERS[name], caller
    return None
