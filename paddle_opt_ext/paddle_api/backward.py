"""Taking part in a backward pass: its start and end, its gradients, and what it may read."""

from __future__ import annotations

import bisect
import contextlib
import contextvars
import functools
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import paddle
from paddle import Tensor

from . import compat

Surround = Callable[[], contextlib.AbstractContextManager[None]]

_surrounds: contextvars.ContextVar[tuple[Surround, ...]] = contextvars.ContextVar(
    "surrounds", default=()
)
_NO_STORAGE = re.compile(  # what Paddle says of a tensor that is `Hidden`
    "holder_ should not be null|uninitialized tensor|Holder is not enough|size of its memory"
    "|In operator matmul|dims size is 0"
)


class _Pass(threading.local):
    """What has been seen of the surrounded pass that runs in this thread."""

    scaled_gradient: Tensor | None = None
    saved_constants: list[int] | None = None  # their sorted addresses; None outside such a pass


_pass = _Pass()


@contextlib.contextmanager
def around_each_pass(surround: Surround) -> Iterator[None]:
    """Runs each backward pass that this thread starts in the block inside `surround()`."""
    _wrap_run_backward()
    _wrap_saved_tensors_hooks()
    token = _surrounds.set((*_surrounds.get(), surround))
    try:
        yield
    finally:
        _surrounds.reset(token)


@functools.cache
def _wrap_run_backward() -> None:
    """Paddle has no hook for the start of a pass, but every `backward()` ends in this function."""
    original = compat.core.eager.run_backward

    def run_backward(*arguments: Any) -> None:
        surrounds = _surrounds.get()
        if not surrounds:
            original(*arguments)
            return
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, _pass, "saved_constants", None)
            _pass.scaled_gradient, _pass.saved_constants = None, []
            # The passes that recompute starts from here on are part of this one.
            stack.callback(_surrounds.reset, _surrounds.set(()))
            # After an error in a PyLayer, Paddle leaves gradients switched off for good.
            stack.enter_context(paddle.set_grad_enabled(paddle.is_grad_enabled()))
            for surround in surrounds:
                stack.enter_context(surround())
            original(*arguments)

    compat.core.eager.run_backward = run_backward


@functools.cache
def _wrap_saved_tensors_hooks() -> None:
    """Non-reentrant recompute saves tensors by such hooks, and Paddle then checks no versions."""
    original = compat.core.eager.register_saved_tensors_hooks

    def register(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
        if _pass.saved_constants is not None:
            pack = functools.partial(noting_constants, _pass.saved_constants, pack)
        original(pack, unpack)

    def noting_constants(addresses: list[int], pack: Callable[..., Any], tensor: Tensor) -> Any:
        if tensor.stop_gradient and tensor.is_dense() and tensor._is_initialized():
            bisect.insort(addresses, tensor.data_ptr())
        return pack(tensor)

    compat.core.eager.register_saved_tensors_hooks = register


def is_saved_as_constant(param: Tensor) -> bool:
    """Returns whether a recomputed segment of this pass has saved a detached view of it."""
    addresses = _pass.saved_constants
    if not addresses:
        return False
    begin, end = compat.addresses_of(param)
    return bisect.bisect_left(addresses, begin) < bisect.bisect_left(addresses, end)


def mark_as_scaled(loss: Tensor) -> None:
    """Makes `is_scaled` true for each pass that goes through this loss.

    The hook runs no Python code, in which Paddle would turn a Ctrl-C into an OSError.
    """
    loss._register_grad_hook(functools.partial(setattr, _pass, "scaled_gradient"))


def is_scaled() -> bool:
    """Returns whether the surrounded pass that is running has gone through a marked loss."""
    return _pass.scaled_gradient is not None


@contextlib.contextmanager
def hooking_gradients(params: Iterable[Tensor], hook: Callable[..., None]) -> Iterator[None]:
    """Calls `hook(param, grad)` just before a gradient is added to one of these parameters' own.

    Paddle also has a hook for just after that, but it can never be removed.
    """
    numbers = [
        (param, param._register_grad_hook(functools.partial(hook, param)))
        for param in params
        if param.is_leaf and not param.stop_gradient
    ]
    try:
        yield
    finally:
        for param, number in numbers:
            if param.is_leaf:  # or an operation in place has dropped the node with our hook
                param._remove_grad_hook(number)


def release_gradients(param: Tensor) -> None:
    """Frees a parameter's gradients while a backward pass may be running.

    That pass may have handed the very same tensor to others, and clearing would empty it for them
    too. So the parameter first gets an alias of its own.
    """
    grad = param._grad_ivar()
    if grad is not None and grad.is_dense() and grad._is_initialized():
        param._copy_gradient_from(compat.sharing(grad.get_tensor()))
    compat.clear_gradients(param, set_to_zero=False)


class Hidden:
    """Makes operators raise for a tensor and its `detach()`s, until `show` is called.

    The tensor keeps its shape and has no memory. Its earlier aliases must have some, or Paddle
    crashes when it unpacks a saved one. So they become scalars whose memory is too small.
    """

    def __init__(self, tensor: Tensor) -> None:
        paddle.Tensor._bump_inplace_version(tensor)  # for the operators that have saved it
        self._tensor, self._alias = tensor, tensor.detach()
        self._storage = compat.sharing(tensor.get_tensor())
        dense = self._alias.get_tensor()
        compat.sharing(tensor.get_tensor())._share_underline_tensor_to(tensor)
        tensor.get_tensor()._clear()
        dense._share_data_with(compat.placeholder(0).get_tensor())
        dense._set_dims([])

    def show(self) -> None:
        self._alias.get_tensor()._share_data_with(self._storage.get_tensor())
        self._alias._share_underline_tensor_to(self._tensor)


def is_about_a_hidden_tensor(error: Exception) -> bool:
    return _NO_STORAGE.search(str(error)) is not None
