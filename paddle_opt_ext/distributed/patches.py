"""Extensions of Paddle's distributed code, where it offers no hook.

Each patch is applied only once an optimizer needs it, and passes on unchanged every call that
worked without it.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import sys
from typing import Any

import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import dygraph_sharding_optimizer
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_optimizer_stage2
from paddle.distributed.fleet.utils import mix_precision_utils

from ..paddle_api import compat
from ..paddle_api.optimizers import innermost
from . import dist_tensors


@functools.cache
def let_wrappers_pass_on_tracking() -> None:
    """Makes `wrapper.track_norms = True` reach the optimizer, and its `last_step` come back."""
    stage2: Any = group_sharded_optimizer_stage2.GroupShardedOptimizerStage2
    stage2.last_step = _passed_on("last_step")  # the others pass on every name that is read
    for wrapper_class in (
        dist.fleet.meta_optimizers.HybridParallelOptimizer,
        dist.fleet.meta_optimizers.HeterParallelOptimizer,
        dygraph_sharding_optimizer.DygraphShardingOptimizer,
        dygraph_sharding_optimizer.DygraphShardingOptimizerV2,
        mix_precision_utils.MixPrecisionOptimizer,
        stage2,
    ):
        wrapper_class.track_norms = _passed_on("track_norms")


def _passed_on(name: str) -> property:
    return property(
        lambda wrapper: getattr(innermost(wrapper), name),
        lambda wrapper, value: setattr(innermost(wrapper), name, value),
    )


@functools.cache
def let_checkpoints_carry_int16() -> None:
    """Makes `dist.load_state_dict` send int16, as split32 masters are, as the bits of float16.

    Whichever `comm_method` it is given, all that it sends between ranks passes one function.
    """
    module: Any = sys.modules[dist.load_state_dict.__module__]
    original = getattr(module, "_load_state_dict", None)
    if original is None:  # Paddle 2.6 has none
        return

    @functools.wraps(original)
    def load(
        target_state_dict: Any, source_state_dict: Any, metadata_list: Any, *more: Any, **named: Any
    ) -> None:
        targets = [getattr(each, "local_tensor", each) for each in target_state_dict.values()]
        sources = [each for file in source_state_dict.values() for each in file.values()]
        described = [_described_as_float16(each) for each in metadata_list]
        with contextlib.ExitStack() as stack:
            for tensor in filter(_is_int16, targets):
                _retype(tensor, "float16")
                stack.callback(_retype, tensor, "int16")
            for tensor in filter(_is_int16, sources):  # which Paddle drops afterwards
                _retype(tensor, "float16")
            original(target_state_dict, source_state_dict, described, *more, **named)

    module._load_state_dict = load


def _is_int16(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and compat.dtype_name(tensor) == "int16"


def _retype(tensor: Tensor, dtype: str) -> None:
    """Makes this very tensor take its bits for another dtype of the same size."""
    bits = dist_tensors.local(tensor)
    if bits._is_initialized():
        bits = bits.view(dtype)
    else:  # Paddle would have allocated it when the first values came
        bits = compat.zeros(list(bits.shape), dtype, compat.default_place())
    if tensor.is_dist():
        layout = {"process_mesh": tensor.process_mesh, "placements": tensor.placements}
        bits = Tensor(bits, dims=list(tensor.shape), place=bits.place, **layout)
    tensor.get_tensor()._share_data_with(bits.get_tensor())


def _described_as_float16(metadata: Any) -> Any:
    """Returns a copy of a checkpoint's description, by which Paddle makes its buffers."""
    described = copy.copy(metadata)
    described.state_dict_metadata = entries = copy.copy(metadata.state_dict_metadata)
    for key, parts in entries.items():
        if parts and getattr(parts[0], "dtype", None) == "int16":
            entries[key] = [dataclasses.replace(part, dtype="float16") for part in parts]
    return described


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
