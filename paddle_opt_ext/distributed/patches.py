"""Two of Paddle's collectives, extended to tensors of ours that NCCL would reject.

Paddle makes these calls itself, and offers no hook. Each patch is applied only once an optimizer
needs it, and passes on unchanged every call that worked without it.
"""

from __future__ import annotations

import functools
from typing import Any

import paddle.distributed as dist
from paddle import Tensor

from ..paddle_api import compat


@functools.cache
def let_broadcast_take_int16() -> None:
    """Makes `dist.broadcast` send an int16 tensor as float16, which has the same size.

    `dist.load_state_dict` broadcasts what a checkpoint holds, and split32 masters are int16.
    """
    original = dist.broadcast

    @functools.wraps(original)
    def broadcast(tensor: Tensor, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(tensor, Tensor) and compat.dtype_name(tensor) == "int16":
            tensor = tensor.view("float16")
        return original(tensor, *arguments, **keywords)

    dist.broadcast = broadcast


@functools.cache
def let_fleet_sync_offloaded_state() -> None:
    """Makes fleet send state in host memory by way of the device, one tensor at a time.

    After each step under tensor parallelism, it broadcasts the masters of replicated parameters.
    """
    wrapper_class = dist.fleet.meta_optimizers.HybridParallelOptimizer
    original = wrapper_class._insert_sync

    @functools.wraps(original)
    def insert_sync(wrapper: Any, tensor: Tensor, *arguments: Any, **keywords: Any) -> None:
        on_device = compat.moved(tensor, compat.default_place())
        original(wrapper, on_device, *arguments, **keywords)
        if on_device is not tensor:
            compat.overwrite(tensor, on_device)

    wrapper_class._insert_sync = insert_sync
