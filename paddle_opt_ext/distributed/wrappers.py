"""One adapter for each of Paddle's wrappers that shards parameters or their state."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from ..paddle_api import compat, discovery
from ..paddle_api.optimizers import innermost, sharding_stage_of
from .adapter import Adapter, experts_group
from .gradient_buffers import keep_gradients_in_buffers
from .pieces import Deal, Piece
from .topology import Ranks, leads


class ShardingV1(Adapter):
    """Fleet's sharding, in which each parameter has one rank that updates all of it."""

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
        # For overlap it fuses only the gradients, yet installs a function of the buffers' names.
        original = vars(self.wrapper).get("origin_decay_param_fun")
        if not original or self.fuses_tensors:
            return {}
        return {"apply_decay_param_fun": original}

    def piece_of(self, param: Tensor) -> Piece:
        owner = self.wrapper._param2rank.get(param.name)
        one_of = None if owner is None else self.group
        held = owner == self.wrapper._sharding_rank
        return super().piece_of(param)._replace(held=held, one_of=one_of)


class ShardingV2(Adapter):
    """Fleet's sharding with `split_param`.

    Parameters lie padded in flat buffers, and each buffer is cut evenly among the ranks.
    """

    releases_weights = True
    group = ShardingV1.group

    def __init__(self, wrapper: Any, params: Sequence[Tensor]) -> None:
        super().__init__(wrapper, params)
        self._buffers: list[Any] = []
        # By parameter name: Paddle's note of its place in a buffer, and that buffer's ranks.
        self._views: dict[str, tuple[Any, Any]] = {}
        keep_gradients_in_buffers(wrapper)

    @property
    def is_ready(self) -> bool:
        self._find_buffers()
        return bool(self._buffers)

    def _find_buffers(self) -> None:
        buffers = self.wrapper._comm_buffer_list
        if not buffers:
            # With pipeline overlap the model makes them, and only the first step collects them.
            holders = [param for param in self.params if hasattr(param, "comm_buffer_ref")]
            buffers = [param.comm_buffer_ref() for param in holders]
        if buffers != self._buffers:
            self._buffers = list(buffers)
            self._views = {
                name: (view, buffer._comm_group)
                for buffer in buffers
                for name, view in buffer._sharding_param_grad_view.items()
            }

    def piece_of(self, param: Tensor) -> Piece:
        piece = super().piece_of(param)
        if param.name not in self._views:
            self._find_buffers()
        if param.name not in self._views:
            return piece._replace(held=False)

        view, group = self._views[param.name]
        elements_per_rank = view._param_buffer.shape[0] // group.nranks
        first = int(view._index)
        last = first + math.prod(param.shape) - 1
        spans_ranks = first // elements_per_rank < last // elements_per_rank
        piece = piece.sliced(
            begin=int(view._param_begin) - first,
            end=int(view._param_end) - first,
            spacing=math.gcd(elements_per_rank, first),
            groups=(group,) if spans_ranks else (),
        )
        piece = piece._replace(deal=Deal(group, elements_per_rank, first))
        # An expert's own group shares out its slices, so each of those ranks counts.
        return piece._replace(counted=piece.counted or bool(experts_group(param)))

    def weight_of(self, param: Tensor) -> Tensor:
        view, _ = self._views.get(param.name, (None, None))
        if view is None or not view._param_buffer._is_initialized():
            return param
        return compat.flat_view(view._param_buffer, view._param_begin, view._param_end)

    def may_offload(self, param: Tensor) -> bool:
        """V2 marks slices for offloading until they fill its `offload_opt_buffer_size`."""
        own_slice = self.wrapper._slice_params.get(param.name)
        return super().may_offload(param) and super().may_offload(own_slice)

    def original_name(self, stand_in: Tensor) -> str:
        return stand_in.name

    def released(self) -> Collection[str]:
        names: set[str] = set()
        for color in getattr(self.wrapper, "clear_color", ()):
            for buffer in self.wrapper._color_to_comm_buffer_list.get(color, ()):
                names.update(param.name for param in buffer.params)
        return names


class Stage2(Adapter):
    """Group-sharded stage 2. One rank updates each parameter, but all are handed over to all."""

    # Unlike the other wrappers, it passes on no name that it lacks.
    takes_over = (*Adapter.takes_over, "_get_auxiliary_var", "memory_summary", "float32_weights")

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
        piece, owner = super().piece_of(param), self.wrapper.param2rank.get(param.name)
        if owner is None:
            return piece
        return piece._replace(held=owner == self.wrapper._rank, one_of=self.group)

    def kept_master(self, param: Tensor) -> Tensor | None:
        return param if any(param is buffer for buffer in self.unlisted_buffers()) else None

    def unlisted_buffers(self) -> list[Tensor]:
        masters = self.wrapper.offload_params
        return [] if masters is None else [masters.buffer]


class Stage3(Adapter):
    """Group-sharded stage 3. It pads and cuts each large parameter, and replicates small ones."""

    takes_over: tuple[str, ...] = ("sharded_state_dict",)

    @cached_property
    def _ranges(self) -> dict[str, Any]:
        """Each rank's slice, by parameter name. The wrapper fills this dict while it is built."""
        return self.wrapper._param2buffer

    @property
    def group(self) -> Ranks:
        return self.wrapper._group

    @property
    def outer(self) -> Any:
        return self.wrapper._optim

    def _range_of(self, param: Tensor) -> tuple[int, int] | None:
        """Returns where this rank's slice begins and ends, or None for a replica."""
        ranges = self._ranges.get(param.name)
        if not ranges:
            return None
        begin, end = ranges[self.wrapper._rank]
        return int(begin), int(end)

    def piece_of(self, param: Tensor) -> Piece:
        piece = super().piece_of(param)
        own_range = self._range_of(param)
        if own_range is None:
            return piece._replace(counted=piece.counted and leads(self.group))
        begin, end = own_range
        piece = piece._replace(deal=Deal(self.group, end - begin, start=0))
        return piece.sliced(begin, end, spacing=end - begin, groups=(self.group,))

    def weight_of(self, param: Tensor) -> Tensor:
        if self.wrapper._offload and getattr(param, "master_weight", None) is not None:
            return param.master_weight
        own_range = self._range_of(param)
        if own_range is None:
            return param
        if param.fw_storage is not None and param.fw_storage._is_initialized():
            return param.fw_storage

        # The parameter has been gathered and its slice freed, so the slice is made anew.
        begin, end = own_range
        padded = compat.zeros([end - begin], compat.dtype_name(param), param.place)
        values = compat.flat_view(param.detach().flatten(), begin, min(end, param._numel()))
        compat.overwrite(compat.flat_view(padded, 0, values.shape[0]), values)
        return padded

    def kept_master(self, param: Tensor) -> Tensor | None:
        if not self.wrapper._offload:
            return None
        # From a step until `clear_grad`, only its gradient's buffer tells a small weight's dtype.
        buffers = self.wrapper._grad_storages.items()
        dtype = next((each for each, at in buffers if id(param) in at._param_ids), param.dtype)
        return None if dtype == paddle.float32 else getattr(param, "master_weight", None)

    def alias_of(self, param: Tensor) -> str | None:
        return f"slice@{param.name}" if self._range_of(param) else None

    def original_name(self, stand_in: Tensor) -> str:
        return stand_in.name.removeprefix("slice@")

    def to_update(
        self, params: list[Tensor], grads: list[Tensor | None]
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        """Returns the present slices, since the wrapper's lists are stale if there are groups."""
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
        """Returns the state's layout, which stages 1 and 2 shard further than the parameter."""
        stage = sharding_stage_of(self.wrapper)
        shards_state = isinstance(stage, (dist.ShardingStage1, dist.ShardingStage2))
        is_too_small = list(param.shape[:1]) in ([], [1])
        if not shards_state or self.fuses_tensors or is_too_small:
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
    """Returns the wrapper that is being built around that optimizer, with its adapter's class."""
    for caller in discovery.callers_running("__init__"):
        for cls in type(caller).__mro__:
            if cls.__name__ in _ADAPTERS and id(innermost(caller)) == optimizer_id:
                return _ADAPTERS[cls.__name__], caller
    return None
