"""Keeps the gradients of parameters without `main_grad` inside the buffers of sharding V2.

V2 reduces flat buffers, of which each `param.grad` starts as a view. After `clear_gradient()`,
Paddle's next backward pass replaces that view with a new tensor. V2 does not notice, and would
train on a buffer of zeros.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import paddle
from paddle import Tensor

from ..paddle_api import compat
from ..paddle_api.optimizers import parameters_of


def keep_gradients_in_buffers(wrapper: Any) -> None:
    """Gives a V2 wrapper the two methods below in place of its own. It may be called again."""
    for method in (clear_grad, reduce_gradients):
        vars(wrapper).setdefault(method.__name__, functools.partial(method, wrapper))


def clear_grad(wrapper: Any, set_to_zero: bool = True) -> None:
    """Clears the gradients in such a way that the next backward pass adds to the buffers."""
    if set_to_zero and _plain_buffers(wrapper) and not _releases_gradients(wrapper):
        for grad in compat.gradients_of(parameters_of(wrapper)):
            if grad is not None and grad._is_initialized():
                grad.detach().zero_()
    else:
        type(wrapper).clear_grad(wrapper, set_to_zero)
        if _releases_gradients(wrapper):
            # V2's next step would fail on the slices' views of the freed buffers.
            for buffer in _plain_buffers(wrapper):
                for param in buffer.params:
                    wrapper._slice_params[param.name].clear_gradient(False)


def reduce_gradients(wrapper: Any, *arguments: Any, **keywords: Any) -> None:
    """Reduces the buffers, after bringing back the gradients that something else has cleared."""
    if not _releases_gradients(wrapper):
        with paddle.no_grad():
            for buffer in _plain_buffers(wrapper):
                for view in buffer._sharding_param_grad_view.values():
                    _move_into_buffer(view._param, buffer.grad_storage, int(view._index))
    type(wrapper).reduce_gradients(wrapper, *arguments, **keywords)


def _plain_buffers(wrapper: Any) -> list[Any]:
    """Returns the buffers whose parameters have no `main_grad`."""
    return [buffer for buffer in wrapper._comm_buffer_list if not buffer.use_main_grad]


def _releases_gradients(wrapper: Any) -> bool:
    """Returns whether V2 frees the buffers after each step, and itself fills the new ones."""
    return bool(getattr(wrapper, "sd_release_grads", False))


def _move_into_buffer(param: Tensor, storage: Tensor, start: int) -> None:
    grad = param._grad_ivar()
    has_values = grad is not None and grad._is_initialized()
    if has_values and grad._is_shared_buffer_with(storage):
        return
    own_part = compat.flat_view(storage, start, start + math.prod(param.shape))
    own_part.get_tensor()._set_dims(param.shape)
    if has_values:
        compat.overwrite(own_part, compat.cast(grad, compat.dtype_name(storage)))
    else:
        own_part.zero_()
    param._copy_gradient_from(own_part)
