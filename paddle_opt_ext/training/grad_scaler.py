"""Loss scaling, folded into the step."""

from __future__ import annotations

import paddle

from ..optimizers import hooks, scalers
from ..optimizers.base import core_of
from ..paddle_api.optimizers import AnyOptimizer, parameters_of


class GradScaler(paddle.amp.GradScaler):
    """paddle.amp.GradScaler, without its pass over the gradients.

    With our optimizers the step itself unscales and looks for overflow, in the pass that also
    takes the norm for clipping. The gradients then stay scaled; call `unscale_` first if you need
    their true values. Any other optimizer is handled as Paddle does, plus its `main_grad`.
    """

    _scale: paddle.Tensor
    _found_inf: paddle.Tensor | bool

    def unscale_(self, optimizer: AnyOptimizer) -> None:
        if not self._enable:
            return
        scalers.paddles_unscale(self, optimizer)
        core = core_of(optimizer)
        if core is None:
            params = parameters_of(optimizer)
        else:  # a sharding wrapper's list has only slices
            params = [slot.param for slot in core.inventory.registry.slots]
        scalers.unscale_main_grads(self, params)
        if core:
            # Ranks may disagree about an overflow until the step has compared notes.
            core.engine.loss_scale = paddle.ones_like(self._scale)

    def _unscale(self, optimizer: AnyOptimizer) -> None:
        core = core_of(optimizer)
        if not (core and hooks.sees_raw_gradients(core)):
            self.unscale_(optimizer)
        elif self._enable:
            self._found_inf = False
            core.engine.loss_scale = self._scale  # the step answers in the variable `found_inf`

    def _update(self) -> None:
        # Paddle prints float(scale), which NumPy 2.4 allows only without an axis.
        self._scale = self._scale.reshape([])
        try:
            super()._update()
        finally:
            self._scale = self._scale.reshape([1])
