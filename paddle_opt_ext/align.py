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

from .distributed import dist_tensors
from .paddle_api import compat
from .paddle_api.optimizers import AnyOptimizer, parameters_of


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

    def decorator(step: Any) -> Any:
        if not callable(step):
            optimizer, bound = step, step.step
            patched = decorator(lambda _, *arguments, **keywords: bound(*arguments, **keywords))
            vars(optimizer)["step"] = types.MethodType(patched, optimizer)
            return optimizer

        @functools.wraps(step)
        def patched_step(self: Any, *arguments: Any, **keywords: Any) -> Any:
            def filling(closure: Callable[[], Any]) -> Any:
                loss = closure()
                _fill(self, amp_master_grad)
                return loss

            # A closure makes the gradients, so what is missing is known only after it.
            if arguments and callable(arguments[0]):
                arguments = (functools.partial(filling, arguments[0]), *arguments[1:])
            elif callable(keywords.get("closure")):
                keywords["closure"] = functools.partial(filling, keywords["closure"])
            else:
                _fill(self, amp_master_grad)
            return step(self, *arguments, **keywords)

        vars(patched_step)["fill_gradients"] = lambda optimizer: _fill(optimizer, amp_master_grad)
        return patched_step

    return decorator


_patch_grads_for_step = patch_grads_for_step


def _fill(optimizer: AnyOptimizer, amp_master_grad: bool) -> list[Tensor]:
    """Returns the parameters that it filled."""
    params = [param for param in parameters_of(optimizer) if not param.stop_gradient]
    # clear_grad(set_to_zero=False) leaves a DistTensor's gradient there, without storage.
    grads = [
        None if grad is not None and grad.is_dist() and not compat.has_storage(grad) else grad
        for grad in compat.gradients_of(params)
    ]
    summed_axes, filled = _axes_to_sum(params, grads), []
    for param, grad in zip(params, grads):
        # Paddle's CPU build crashes when given a gradient for another rank's parameter.
        out_of_reach = compat.default_place().is_cpu_place() and not compat.has_storage(param)
        if grad is not None or out_of_reach:
            continue
        is_main = hasattr(param, "main_grad")
        dtype = "float32" if is_main or amp_master_grad else compat.dtype_name(param)
        # Not zeros_like, which crashes on a DistTensor of another rank.
        zeros = compat.zeros(list(param.shape), dtype, compat.place_of(param))
        if param.is_dist():
            pairs = zip(param.placements, summed_axes[id(param)])
            placements = [dist.Partial() if summed else own for own, summed in pairs]
            zeros = dist_tensors.placed(zeros, param.process_mesh, placements)
        with paddle.no_grad():
            setattr(param, "main_grad" if is_main else "grad", zeros)
        filled.append(param)
    return filled


def _axes_to_sum(params: list[Tensor], grads: list[Tensor | None]) -> dict[int, np.ndarray]:
    """For each DistTensor, the mesh axes on which some rank holds a partial gradient.

    Those ranks will wait for a sum, so there the zeros must be partial too.
    """
    pairs = [(param, grad) for param, grad in zip(params, grads) if param.is_dist()]
    flags = np.zeros([len(pairs), max((len(p.placements) for p, _ in pairs), default=0)], "int32")
    for row, (_, grad) in zip(flags, pairs):
        if grad is not None and grad.is_dist():
            row[: len(grad.placements)] = [each.is_partial() for each in grad.placements]
    if pairs and dist.get_world_size() > 1:
        dist.all_reduce(total := paddle.to_tensor(flags))
        flags = total.numpy()
    return {id(param): row for (param, _), row in zip(pairs, flags)}
