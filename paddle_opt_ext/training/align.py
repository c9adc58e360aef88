"""Zero gradients for parameters that have none, for auto-parallel align mode."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

from ..distributed import dist_tensors
from ..paddle_api import compat
from ..paddle_api.optimizers import AnyOptimizer, trained_by


def patch_grads_for_step(amp_master_grad: bool = False) -> Callable[[Any], Any]:
    """A decorator for any optimizer's `step` that first fills in missing gradients with zeros.

    Ranks then agree on which parameters take part, and so clip by the same norm. Gradients that
    exist are left alone. A parameter with a `main_grad` attribute gets a float32 `main_grad`; any
    other gets `grad`, float32 if `amp_master_grad`, else of its own dtype.

    Given an optimizer in place of a method, it patches that object and returns it. That form also
    works on `dist.shard_optimizer`, which passes attribute assignments on to the inner optimizer:

        optimizer = patch_grads_for_step()(optimizer)
    """
    if not isinstance(amp_master_grad, bool):
        raise TypeError("amp_master_grad must be True or False: write @patch_grads_for_step()")

    def decorator(target: Any) -> Any:
        if callable(target):
            return _filling_first(target, amp_master_grad)
        optimizer, own_step = target, target.step

        def step(_: AnyOptimizer, *arguments: Any, **keywords: Any) -> Any:
            return own_step(*arguments, **keywords)

        vars(optimizer)["step"] = types.MethodType(_filling_first(step, amp_master_grad), optimizer)
        return optimizer

    return decorator


_patch_grads_for_step = patch_grads_for_step


def _filling_first(step: Callable[..., Any], amp_master_grad: bool) -> Callable[..., Any]:
    """Returns a step method that fills in the missing gradients before it calls `step`."""
    fill = functools.partial(_fill, amp_master_grad=amp_master_grad)

    @functools.wraps(step)
    def patched_step(self: AnyOptimizer, *arguments: Any, **keywords: Any) -> Any:
        def run_then_fill(closure: Callable[[], Any]) -> Any:
            loss = closure()
            fill(self)
            return loss

        # A closure makes the gradients, so what is missing is known only after it.
        if arguments and callable(arguments[0]):
            arguments = (functools.partial(run_then_fill, arguments[0]), *arguments[1:])
        elif callable(keywords.get("closure")):
            keywords["closure"] = functools.partial(run_then_fill, keywords["closure"])
        else:
            fill(self)
        return step(self, *arguments, **keywords)

    vars(patched_step)["fill_gradients"] = fill  # for a wrapper that never calls `step`
    return patched_step


def _fill(optimizer: AnyOptimizer, amp_master_grad: bool) -> list[Tensor]:
    """Gives each trainable parameter without a gradient zeros, and returns those parameters."""
    params = trained_by(optimizer)
    grads = [_unless_cleared(grad) for grad in compat.gradients_of(params)]
    summed_axes = _axes_to_sum(params, grads)
    filled = []
    for param, grad in zip(params, grads):
        # Paddle's CPU build crashes when given a gradient for another rank's parameter.
        out_of_reach = compat.default_place().is_cpu_place() and not compat.has_storage(param)
        if grad is not None or out_of_reach:
            continue
        has_main_grad = hasattr(param, "main_grad")
        dtype = "float32" if has_main_grad or amp_master_grad else compat.dtype_name(param)
        zeros = _zeros_for(param, dtype, summed_axes.get(id(param)))
        with paddle.no_grad():
            setattr(param, "main_grad" if has_main_grad else "grad", zeros)
        filled.append(param)
    return filled


def _unless_cleared(grad: Tensor | None) -> Tensor | None:
    """`clear_grad(set_to_zero=False)` leaves a DistTensor's gradient there, without storage."""
    if grad is not None and grad.is_dist() and not compat.has_storage(grad):
        return None
    return grad


def _zeros_for(param: Tensor, dtype: str, summed_axes: Any) -> Tensor:
    # Not zeros_like, which crashes on a DistTensor of another rank.
    zeros = compat.zeros(list(param.shape), dtype, compat.place_of(param))
    if not param.is_dist():
        return zeros
    pairs = zip(param.placements, summed_axes)
    placements = [dist.Partial() if is_summed else own for own, is_summed in pairs]
    return dist_tensors.placed(zeros, param.process_mesh, placements)


def _axes_to_sum(params: list[Tensor], grads: list[Tensor | None]) -> dict[int, np.ndarray]:
    """Returns, for each DistTensor, the mesh axes on which some rank holds a partial gradient.

    Those ranks will wait for a sum, so there the zeros must be partial too.
    """
    pairs = [(param, grad) for param, grad in zip(params, grads) if param.is_dist()]
    flags = np.zeros([len(pairs), max((len(p.placements) for p, _ in pairs), default=0)], "int32")
    for row, (_, grad) in zip(flags, pairs):
        if grad is not None and grad.is_dist():
            row[: len(grad.placements)] = [each.is_partial() for each in grad.placements]
    if pairs and dist.get_world_size() > 1:
        total = paddle.to_tensor(flags)
        dist.all_reduce(total)
        flags = total.numpy()
    return {id(param): row for (param, _), row in zip(pairs, flags)}
