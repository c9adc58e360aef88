"""What our optimizers need of Paddle's GradScaler, which has no hooks.

The class stays Paddle's, and with any other optimizer it gives the same results as before.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import paddle
from paddle import Tensor

from ..distributed import dist_tensors
from ..paddle_api import backward, compat
from ..paddle_api.optimizers import AnyOptimizer, innermost

paddles_unscale = paddle.amp.AmpScaler._unscale


@functools.cache
def extend_paddles_scaler() -> None:
    """Makes it mark the losses that it scales, and unscale the `main_grad`s that we would step."""
    scaler_class: Any = paddle.amp.AmpScaler
    paddles_scale = scaler_class.scale

    @functools.wraps(paddles_scale)
    def scale(scaler: Any, var: Tensor) -> Tensor:
        scaled = paddles_scale(scaler, var)
        if scaled is not var and paddle.in_dynamic_mode() and not scaled.stop_gradient:
            backward.mark_as_scaled(scaled)
        return scaled

    @functools.wraps(paddles_unscale)
    def unscale(scaler: Any, optimizer: AnyOptimizer) -> None:
        paddles_unscale(scaler, optimizer)
        core = vars(innermost(optimizer)).get("_paddle_opt_ext")
        if core is None or not scaler._enable or _has_own_unscale(scaler):
            return
        # Under a wrapper, stock steps with `main_grad` as the program has left it, and so does the
        # launcher without options: the program may have unscaled it by hand.
        if not (getattr(core.groups, "is_plain", False) and innermost(optimizer) is not optimizer):
            unscale_main_grads(scaler, [slot.param for slot in core.inventory.registry.slots])

    scaler_class.scale, scaler_class._unscale = scale, unscale


def unscale_main_grads(scaler: Any, params: Iterable[Tensor]) -> None:
    """Divides the gradients that Paddle's scaler does not know, and adds to its `_found_inf`."""
    by_dtype = defaultdict(list)
    for param in params:
        # Group-sharded stage 3 keeps a slice's gradient in `bw_storage`.
        for grad in (getattr(param, "main_grad", None), getattr(param, "bw_storage", None)):
            if grad is None or not grad._is_initialized():
                continue
            plain = param._grad_ivar()
            if plain is None or not plain._is_shared_buffer_with(grad):  # or it is done already
                by_dtype[compat.dtype_name(grad)].append(dist_tensors.local(grad))
    for grads in by_dtype.values():
        scaler._found_inf = scaler._found_inf | compat.unscale_in_place(grads, scaler._scale)


def _has_own_unscale(scaler: Any) -> bool:
    """Whether the program has its own way to unscale, which then answers for `main_grad` too."""
    methods = (scaler._unscale, getattr(scaler, "unscale_", scaler._unscale))
    modules = (getattr(method, "__module__", None) or "" for method in methods)
    return any(module.partition(".")[0] not in ("paddle", "paddle_opt_ext") for module in modules)
