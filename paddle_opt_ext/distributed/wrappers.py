"""What Paddle's distributed wrappers do to an optimizer, read from their private attributes."""

from __future__ import annotations

import contextlib
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import paddle.distributed as dist


def hybrid_group(kind: str) -> Any:
    """Fleet's "model", "sharding" or "pipe" group, or None if it has fewer than two ranks."""
    topology = getattr(dist.fleet.fleet, "_hcg", None)
    if topology is None or getattr(topology, f"get_{kind}_parallel_world_size")() < 2:
        return None
    return getattr(topology, f"get_{kind}_parallel_group")()


@contextlib.contextmanager
def single_rank_topology() -> Iterator[None]:
    """In a lone process without fleet, stands in for a topology in which every degree is 1."""
    fleet = dist.fleet.fleet
    if dist.get_world_size() > 1 or getattr(fleet, "_hcg", None) is not None:
        yield
        return
    kinds = ("data", "model", "sharding", "pipe")
    sizes = {f"get_{kind}_parallel_world_size": lambda: 1 for kind in kinds}
    fleet._hcg = types.SimpleNamespace(**sizes)
    try:
        yield
    finally:
        del fleet._hcg


def innermost(optimizer: Any) -> Any:
    while inner := vars(optimizer).get("_inner_opt") or vars(optimizer).get("_optim"):
        optimizer = inner
    return optimizer


def parameters_of(optimizer: Any) -> list[Any]:
    """Any optimizer's parameters, with its groups flattened."""
    listed = optimizer._parameter_list or []
    if listed and isinstance(listed[0], dict):
        return [param for group in optimizer._param_groups for param in group["params"]]
    return list(listed)


# `dist.shard_optimizer` stores its own attributes on the optimizer that it wraps.


def forward_methods(optimizer: Any, names: list[str]) -> None:
    """Makes the `dist.shard_optimizer` that is now wrapping `optimizer` call these methods of it.

    The wrapper inherits Paddle's versions, which would drop our state without a word. It never
    tells the optimizer who it is, so it is looked for among the callers.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        attributes = getattr(frame.f_locals.get("self"), "__dict__", {})
        if attributes.get("_inner_opt") is optimizer:
            attributes.update((name, getattr(optimizer, name)) for name in names)
            return


def fuses_tensors(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "enable_tensor_fusion", False))


def state_placements(optimizer: Any, param: Any) -> list[Any]:
    """Where a DistTensor's state lives: stages 1 and 2 shard it further than the parameter."""
    stage = type(optimizer._shard_fn).__mro__
    shards_state = any(cls.__name__ in ("ShardingStage1", "ShardingStage2") for cls in stage)
    if not shards_state or fuses_tensors(optimizer) or list(param.shape[:1]) in ([], [1]):
        return list(param.placements)
    return dist.auto_parallel.api.get_placement_with_sharding(param, optimizer._sharding_axis)


def needs_paddles_own_pass() -> bool:
    """Auto-DP and FSDP rewrite the gradients inside `Optimizer._apply_optimize`."""
    auto_dp = sys.modules.get("paddle.distributed.auto_parallel.auto_dp_utils")
    fsdp = sys.modules.get("paddle.distributed.auto_parallel.fully_shard_fusion")
    return bool((auto_dp and auto_dp.in_auto_dp_mode()) or (fsdp and fsdp.get_fsdp_context()))
