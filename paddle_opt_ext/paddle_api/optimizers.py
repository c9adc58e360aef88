"""What Paddle's optimizers and their wrappers keep in private attributes."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from paddle import Tensor

AnyOptimizer = Any  # Paddle's wrappers share no base class with it

# Where FSDP keeps its context: in Paddle 3.3, and after it.
_FSDP_MODULES = (
    "paddle.distributed.auto_parallel.fully_shard_fusion",
    "paddle.distributed.fsdp._fsdp_context",
)


def innermost(optimizer: AnyOptimizer) -> AnyOptimizer:
    while inner := vars(optimizer).get("_inner_opt") or vars(optimizer).get("_optim"):
        if inner is optimizer:  # as group-sharded stage 3 leaves it
            break
        optimizer = inner
    return optimizer


def parameters_of(optimizer: AnyOptimizer) -> list[Tensor]:
    """Any optimizer's parameters, with its groups flattened."""
    listed = optimizer._parameter_list or []
    if listed and isinstance(listed[0], dict):
        return [param for group in optimizer._param_groups for param in group["params"]]
    return list(listed)


def sharding_stage_of(wrapper: AnyOptimizer) -> object:
    """What `dist.shard_optimizer` was given."""
    return wrapper._shard_fn


def is_asked_by_a_trainer() -> bool:
    """Whether the nearest caller beyond Paddle and this package is PaddleFormers' or PaddleNLP's
    trainer package, which parses the keys of `state_dict()` and knows only stock's."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        package, _, rest = frame.f_globals.get("__name__", "").partition(".")
        if package not in ("paddle", "paddle_opt_ext", "decorator"):
            return package in ("paddleformers", "paddlenlp") and rest.startswith("trainer.")
    return False


def needs_paddles_own_pass() -> bool:
    """Auto-DP and FSDP rewrite the gradients inside `Optimizer._apply_optimize`."""
    auto_dp = sys.modules.get("paddle.distributed.auto_parallel.auto_dp_utils")
    if auto_dp and auto_dp.in_auto_dp_mode():
        return True
    modules = filter(None, map(sys.modules.get, _FSDP_MODULES))
    getters = (getattr(module, "get_fsdp_context", None) for module in modules)
    return any(get_context() is not None for get_context in getters if get_context)
