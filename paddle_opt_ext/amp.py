"""Loss scaling, folded into the step."""

from __future__ import annotations

from typing import Any

import paddle

from . import compat
from .distributed import shards, wrappers
from .optimizer import FusedOptimizer


class GradScaler(paddle.amp.GradScaler):
    """paddle.amp.GradScaler, without its pass over the gradients, and aware of `main_grad`.

    With our optimizers the step itself unscales and looks for overflow, in the pass that also
    takes the norm for clipping. The gradients then stay scaled; call `unscale_` first if you need
    their true values. Any other optimizer is handled as Paddle does, plus its `main_grad`.
    """

    _scale: Any
    _found_inf: Any

    def unscale_(self, optimizer: Any) -> None:
        if not self._enable:
            return
        paddle.amp.GradScaler._unscale(self, optimizer)
        found = (getattr(param, "main_grad", None) for param in wrappers.parameters_of(optimizer))
        grads = [shards.local(grad) for grad in found if grad is not None]
        if grads := [grad for grad in grads if grad._is_initialized()]:
            self._found_inf = self._found_inf | compat.unscale_in_place(grads, self._scale)
        if isinstance(inner := wrappers.innermost(optimizer), FusedOptimizer):
            # Ranks may disagree about an overflow until the step has compared notes.
            inner._check_for_scaler(paddle.ones_like(self._scale))

    def _unscale(self, optimizer: Any) -> None:
        inner = wrappers.innermost(optimizer)
        if not (isinstance(inner, FusedOptimizer) and inner._sees_raw_gradients()):
            self.unscale_(optimizer)
        elif self._enable:
            self._found_inf = False
            inner._check_for_scaler(self._scale)

    def _update(self) -> None:
        # Paddle prints float(scale), which NumPy 2.4 allows only without an axis.
        self._scale = self._scale.reshape([])
        try:
            super()._update()
        finally:
            self._scale = self._scale.reshape([1])
