"""Loss scaling, folded into the step."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator

import paddle
from paddle.amp.grad_scaler import OptimizerState

from .distributed import dist_tensors
from .facade import hooks
from .optimizer import core_of
from .paddle_api import compat
from .paddle_api.optimizers import (
    AnyOptimizer,
    get_auxiliary,
    innermost,
    parameters_of,
    set_auxiliary,
)

_SEE_GRADIENTS = ("step", "minimize", "backward", "_apply_optimize", "_append_optimize_op")


class GradScaler(paddle.amp.GradScaler):
    """paddle.amp.GradScaler, without its pass over the gradients, and aware of `main_grad`.

    With our optimizers the step itself unscales and looks for overflow, in the pass that also
    takes the norm for clipping. The gradients then stay scaled; call `unscale_` first if you need
    their true values. Any other optimizer is handled as Paddle does, plus its `main_grad`.
    """

    _scale: paddle.Tensor
    _found_inf: paddle.Tensor | bool

    def unscale_(self, optimizer: AnyOptimizer) -> None:
        if not self._enable:
            return
        paddle.amp.GradScaler._unscale(self, optimizer)
        core = core_of(optimizer)
        if core is None:
            params = parameters_of(optimizer)
        else:  # a sharding wrapper's list has only slices
            params = [slot.param for slot in core.inventory.registry.slots]
        by_dtype = defaultdict(list)
        for param in params:
            # Group-sharded stage 3 keeps a slice's gradient in `bw_storage`.
            for grad in (getattr(param, name, None) for name in ("main_grad", "bw_storage")):
                if grad is not None and grad._is_initialized():
                    by_dtype[compat.dtype_name(grad)].append(dist_tensors.local(grad))
        for grads in by_dtype.values():
            self._found_inf = self._found_inf | compat.unscale_in_place(grads, self._scale)
        if core:
            # Ranks may disagree about an overflow until the step has compared notes.
            core.engine.loss_scale = paddle.ones_like(self._scale)

    def _unscale(self, optimizer: AnyOptimizer) -> None:
        core = core_of(optimizer)
        if not (core and hooks.sees_raw_gradients(core)):
            self.unscale_(optimizer)
        elif self._enable:
            leave_unscaling_to_step(self, optimizer)

    def _update(self) -> None:
        # Paddle prints float(scale), which NumPy 2.4 allows only without an axis.
        self._scale = self._scale.reshape([])
        try:
            super()._update()
        finally:
            self._scale = self._scale.reshape([1])


def leave_unscaling_to_step(scaler: paddle.amp.GradScaler, optimizer: AnyOptimizer) -> None:
    """Has the next step of one of our optimizers divide by the scale and look for overflow."""
    core = core_of(optimizer)
    assert core is not None
    scaler._found_inf = False
    core.engine.loss_scale = scaler._scale  # the step answers in the variable `found_inf`


@contextlib.contextmanager
def folded_into_step(scaler: paddle.amp.GradScaler, optimizer: AnyOptimizer) -> Iterator[bool]:
    """Makes Paddle's own scaler work as ours for one step, if the results are the same.

    It yields whether they are.
    """
    if not _folding_changes_nothing(scaler, optimizer):
        yield False
        return
    core, progress = core_of(optimizer), scaler._optimizer_states[id(optimizer)]
    assert core is not None

    def unscale_after_all() -> None:
        """For an optimizer that hands this very step back to stock Paddle."""
        progress["state"] = OptimizerState.INIT
        scaler._unscale(optimizer)
        set_auxiliary(optimizer, "found_inf", scaler._found_inf)

    leave_unscaling_to_step(scaler, optimizer)
    progress["state"] = OptimizerState.UNSCALED
    set_auxiliary(optimizer, "unscale", unscale_after_all)
    try:
        yield True
        scaler._found_inf = get_auxiliary(optimizer, "found_inf")
    except BaseException:
        if core_of(optimizer):  # so the gradients are still scaled
            progress["state"] = OptimizerState.INIT
        raise
    finally:
        set_auxiliary(optimizer, "unscale", None)
        core.engine.loss_scale = None


def _folding_changes_nothing(scaler: paddle.amp.GradScaler, optimizer: AnyOptimizer) -> bool:
    if not (scaler._enable and paddle.in_dynamic_mode()):
        return False
    if scaler._optimizer_states[id(optimizer)]["state"] is not OptimizerState.INIT:
        return False
    core = core_of(optimizer)
    if core is None or not hooks.sees_raw_gradients(core):
        return False
    # Wrappers and subclasses may look at the gradients, or have their own way to unscale them.
    if innermost(optimizer) is not optimizer:
        return False
    unfused = set(_SEE_GRADIENTS) - hooks.fused_methods(optimizer)
    if _has_own(scaler, ["_unscale"]) or _has_own(optimizer, unfused):
        return False
    # Paddle rounds an unscaled half-precision gradient to its dtype, and never unscales main_grad.
    params = parameters_of(optimizer)
    has_main_grad = any(getattr(param, "main_grad", None) is not None for param in params)
    return not has_main_grad and {param.dtype for param in params} == {paddle.float32}


def _has_own(target: object, methods: Collection[str]) -> bool:
    """Whether a user has overridden any of the methods, in a subclass or on the object."""
    packages = ("paddle", "paddle_opt_ext")
    classes = [c for c in type(target).__mro__ if c.__module__.partition(".")[0] not in packages]
    return any(name in vars(owner) for owner in (target, *classes) for name in methods)
