"""What Paddle's optimizers and their wrappers keep in private attributes."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from paddle import Tensor

AnyOptimizer = Any  # Paddle's wrappers share no base class with it


def innermost(optimizer: AnyOptimizer) -> AnyOptimizer:
    while inner := vars(optimizer).get("_inner_opt") or vars(optimizer).get("_optim"):
        optimizer = inner
    return optimizer


def parameters_of(optimizer: AnyOptimizer) -> list[Tensor]:
    """Any optimizer's parameters, with its groups flattened."""
    listed = optimizer._parameter_list or []
    if listed and isinstance(listed[0], dict):
        return [param for group in optimizer._param_groups for param in group["params"]]
    return list(listed)


def calling_wrapper(optimizer: AnyOptimizer) -> AnyOptimizer | None:
    """A wrapper never tells the optimizer who it is, so it is looked for among the callers."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self")
        if getattr(caller, "__dict__", {}).get("_inner_opt") is optimizer:
            return caller
    return None


def needs_paddles_own_pass() -> bool:
    """Auto-DP and FSDP rewrite the gradients inside `Optimizer._apply_optimize`."""
    auto_dp = sys.modules.get("paddle.distributed.auto_parallel.auto_dp_utils")
    fsdp = sys.modules.get("paddle.distributed.auto_parallel.fully_shard_fusion")
    return bool((auto_dp and auto_dp.in_auto_dp_mode()) or (fsdp and fsdp.get_fsdp_context()))
