"""What Paddle's optimizers and their wrappers keep in private attributes."""

from __future__ import annotations

import gc
import sys
import weakref
from collections import defaultdict
from itertools import compress
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.optimizer.lr import LRScheduler

from ..common.checks import by_value

AnyOptimizer = Any  # Paddle's wrappers share no base class with it
TensorsByName = dict[str, Tensor]


class PaddleAttributes:
    """The attributes that one of our optimizers has under Paddle's names.

    Users, callbacks and wrappers assign to them at any time, so nothing here is remembered.
    The reference is weak, so that deleting an optimizer frees its state at once.
    """

    def __init__(self, optimizer: AnyOptimizer) -> None:
        self._optimizer = weakref.proxy(optimizer)

    def get(self, attribute: str, default: Any = None) -> Any:
        return getattr(self._optimizer, attribute, default)

    def options(self, attributes: dict[str, str]) -> dict[str, Any]:
        """Returns the clip, and the value of each option from the attribute that is named."""
        optimizer = self._optimizer
        values = {option: getattr(optimizer, name, None) for option, name in attributes.items()}
        values["grad_clip"] = optimizer.__dict__["_grad_clip"]
        return values

    def set(self, attribute: str, value: Any) -> None:
        setattr(self._optimizer, attribute, value)

    @property
    def name(self) -> str | None:
        return self._optimizer._name

    @property
    def rate(self) -> float | LRScheduler:
        return by_value(self._optimizer._learning_rate)

    def current_rate(self) -> Any:
        return self._optimizer.get_lr()

    def set_rate(self, rate: float) -> None:
        own = self._optimizer._learning_rate
        if isinstance(own, Tensor):  # which the program goes on changing in place
            own.detach().fill_(rate)
        elif isinstance(own, np.ndarray):
            own.fill(rate)
        else:
            self._optimizer.set_lr(rate)

    def rate_in_graph(self) -> Any:
        """Returns the variable that holds the rate in the current static program."""
        self._optimizer._create_global_learning_rate()
        return self._optimizer._global_learning_rate()

    @property
    def clip(self) -> Any:
        """The clip itself, which the attribute `_grad_clip` may hide from Paddle."""
        return self._optimizer.__dict__["_grad_clip"]

    @property
    def regularizer(self) -> Any:
        return self._optimizer.regularization

    @property
    def multi_precision(self) -> bool:
        return self._optimizer._multi_precision

    @property
    def parameters(self) -> list[Tensor]:
        return parameters_of(self._optimizer)

    @property
    def parameter_list(self) -> Any:
        return self._optimizer.__dict__["_parameter_list"]

    @property
    def param_groups(self) -> Any:
        """The list of groups, or of parameters if no groups were given."""
        return self._optimizer._param_groups

    def set_lists(self, parameter_list: Any, param_groups: Any) -> None:
        self._optimizer.__dict__.update(_parameter_list=parameter_list, _param_groups=param_groups)

    @property
    def accumulators(self) -> dict[str, TensorsByName]:
        return self._optimizer.__dict__["_accumulators"]

    @property
    def masters(self) -> TensorsByName:
        return self._optimizer._master_weights

    @property
    def found_inf(self) -> Tensor | bool | None:
        """A GradScaler's flag: whether the gradients have overflowed."""
        return self._optimizer._get_auxiliary_var("found_inf")

    @found_inf.setter
    def found_inf(self, flag: Tensor) -> None:
        self._optimizer._set_auxiliary_var("found_inf", flag)


def innermost(optimizer: AnyOptimizer) -> AnyOptimizer:
    """Returns the optimizer under any of Paddle's wrappers."""
    while True:
        inner = vars(optimizer).get("_inner_opt") or vars(optimizer).get("_optim")
        if not inner or inner is optimizer:  # the second is how group-sharded stage 3 leaves it
            return optimizer
        optimizer = inner


def parameters_of(optimizer: AnyOptimizer) -> list[Tensor]:
    """Returns any optimizer's parameters, with its groups flattened."""
    listed = optimizer._parameter_list or []
    if listed and isinstance(listed[0], dict):
        return [param for group in optimizer._param_groups for param in group["params"]]
    return list(listed)


def trained_by(optimizer: AnyOptimizer) -> list[Tensor]:
    return [param for param in parameters_of(optimizer) if not param.stop_gradient]


def is_sharded(optimizer: AnyOptimizer) -> bool:
    """Whether it is one of fleet's or the group-sharded wrappers that deal out the state."""
    wrappers = (optimizer, vars(optimizer).get("_inner_opt"))
    return any("Shard" in type(wrapper).__name__ for wrapper in wrappers)


def stock_masters(optimizer: AnyOptimizer) -> dict[str, Tensor]:
    """Returns the float32 masters of one of Paddle's optimizers, by generated name."""
    return getattr(innermost(optimizer), "_master_weights", {})


def live_optimizers() -> list[AnyOptimizer]:
    """Returns every optimizer of the process, and the sharding wrappers around them."""
    objects = gc.get_objects()
    classes = {
        cls
        for cls in set(map(type, objects))
        if issubclass(cls, paddle.optimizer.Optimizer) or "ShardingOptimizer" in cls.__name__
    }
    found = compress(objects, map(classes.__contains__, map(type, objects)))
    return [each for each in found if "_parameter_list" in vars(innermost(each))]


def has_unused_load(optimizer: AnyOptimizer) -> bool:
    """Returns whether one of Paddle's optimizers has been loaded, and has yet to take a step."""
    attributes = vars(innermost(optimizer))
    return bool(attributes.get("_accumulators_holder")) and not attributes["_accumulators"]


def sharding_stage_of(wrapper: AnyOptimizer) -> object:
    """Returns the stage that `dist.shard_optimizer` was given."""
    return wrapper._shard_fn


def run_hooks(optimizer: AnyOptimizer, pairs: list[Any], items: list[Any]) -> None:
    """Calls an optimizer's three hooks as Paddle's pass does. `items` has one for each pair."""
    block = paddle.static.default_main_program().global_block()
    optimizer._create_accumulators(block, [param for param, _ in pairs])
    for item in items:
        optimizer._append_optimize_op(block, item)
    optimizer._finish_update(block, pairs)


def forget_our_state(optimizer: AnyOptimizer) -> None:
    """Leaves an optimizer that the launcher took over with the empty state of a stock one."""
    attributes = optimizer.__dict__
    attributes.update(_accumulators=defaultdict(dict), _master_weights={})
    attributes.setdefault("_shard_fn", None)
    del attributes["_paddle_opt_ext"]


def give_accumulator(optimizer: AnyOptimizer, name: str, owner: str, tensor: Tensor) -> None:
    """Makes a stock optimizer go on with that very tensor, as if it had created it."""
    optimizer._accumulators[name][owner] = tensor
    optimizer._opti_name_list.append(tensor.name)


def bypasses_steps() -> bool:
    """Returns whether FLAGS_shard_bypass_dygraph_optimizer makes Paddle's optimizers idle."""
    return bool(sys.modules["paddle.optimizer.optimizer"].g_shard_bypass_dygraph_optimizer)


def needs_paddles_own_pass() -> bool:
    """Returns whether auto-DP is on, which rewrites gradients inside Paddle's own pass."""
    auto_dp = sys.modules.get("paddle.distributed.auto_parallel.auto_dp_utils")
    return auto_dp is not None and auto_dp.in_auto_dp_mode()
