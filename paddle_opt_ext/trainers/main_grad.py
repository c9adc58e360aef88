"""`grad_format="bfloat16"`: gradients stay in the dtype of their weights.

Paddle's MixPrecisionLayer gives each parameter a float32 `main_grad`, and its wrappers then
accumulate and reduce in that. Here it gives none, so they all take their path for the plain `grad`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.distributed.fleet.utils.mix_precision_utils import (
    MixPrecisionLayer,
    MixPrecisionOptimizer,
)

from ..common.attributes import replace_attribute

_paddles_layer_init = MixPrecisionLayer.__init__
_paddles_optimizer_init = MixPrecisionOptimizer.__init__


def _layer_init(self: Any, layers: paddle.nn.Layer, dtype: str = "float16") -> None:
    """Paddle's constructor is shown an empty layer, so that it hooks no parameter."""
    _paddles_layer_init(self, paddle.nn.Layer(), dtype)
    self._layers = layers


def _optimizer_init(self: Any, optimizer: Any) -> None:
    """Paddle's `step` reads only `main_grad`, so the inner optimizer's takes its place."""
    _paddles_optimizer_init(self, optimizer)
    self.step = lambda: optimizer.step()
    watch(optimizer)


@contextlib.contextmanager
def without_main_grad() -> Iterator[None]:
    """Keeps whatever is wrapped in this block from getting a `main_grad`."""
    with contextlib.ExitStack() as undo:
        replace_attribute(undo, MixPrecisionLayer, "__init__", _layer_init)
        replace_attribute(undo, MixPrecisionOptimizer, "__init__", _optimizer_init)
        yield


def watch(optimizer: Any) -> None:
    """Makes one of our optimizers refuse, before its first step, what the option cannot serve."""
    # Not at the top, since the launcher imports this module in the midst of `import paddle`.
    from ..optimizers.base import core_of
    from ..step.bfloat16_gradients import Bfloat16Gradients

    core = core_of(optimizer)
    if core is not None and core.bfloat16_gradients is None:
        core.bfloat16_gradients = Bfloat16Gradients(core.inventory)
