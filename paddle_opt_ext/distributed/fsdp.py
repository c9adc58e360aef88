"""Paddle's `fully_shard`, which wraps the model and never meets the optimizer.

Without a mesh, Paddle 3.3 slices parameters as stage 3 does, and that is served. Its other form
steps fused buffers in place of the parameters, and is refused.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Collection, Sequence
from typing import Any

from paddle import Tensor

from ..common.errors import Unsupported
from ..paddle_api import discovery
from .wrappers import Stage3

_SLICING_MODULE = "paddle.distributed.fleet.meta_parallel.sharding.group_sharded_fully_shard"
# Where the fused form keeps its context: in Paddle 3.3, and after it.
_CONTEXT_MODULES = (
    "paddle.distributed.auto_parallel.fully_shard_fusion",
    "paddle.distributed.fsdp._fsdp_context",
)
FUSED_REFUSAL = (
    "this fully_shard steps fused buffers in place of the parameters, which these optimizers do "
    "not support: use Paddle's own optimizer, or group_sharded_parallel(level='p_g_os')"
)


class FullyShard(Stage3):
    """The wrapper is one of the layers that `fully_shard` has returned. All have the same ranks."""

    takes_over = ()

    def __init__(self, wrapper: Any, params: Sequence[Tensor]) -> None:
        super().__init__(wrapper, params)
        layers = sharded_layers(params)
        self._ranges = {name: at for layer in layers for name, at in layer._param2buffer.items()}
        _keep_our_masters()

    def to_update(
        self, params: list[Tensor], grads: list[Tensor | None]
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        # MixPrecisionOptimizer takes that mark off, when it begins to give slices their gradients.
        if any(hasattr(param, "_need_shard") and self._range_of(param) for param in self.params):
            raise Unsupported(
                "fully_shard hands over the gradients of large parameters only through "
                "MixPrecisionOptimizer: wrap the optimizer in that, and the model in "
                "MixPrecisionLayer before it is sharded"
            )
        return super().to_update(params, grads)


@functools.cache
def _keep_our_masters() -> None:
    """Stops the first step from making small parameters' masters anew, over those of a load."""
    wrapper_class = sys.modules[_SLICING_MODULE].FullyShardOptimizer
    original = wrapper_class._setup_master_weights_for_unslice

    @functools.wraps(original)
    def make_masters(wrapper: Any) -> None:
        if "_paddle_opt_ext" not in vars(wrapper._optim._inner_opt):
            original(wrapper)

    wrapper_class._setup_master_weights_for_unslice = make_masters


def sharded_layers(params: Sequence[Tensor]) -> list[Any]:
    """Returns the layers that `fully_shard` has wrapped around any of those parameters."""
    marks = ("_need_shard", "fw_storage", "unslice")
    marked = {id(param) for param in params if any(hasattr(param, mark) for mark in marks)}
    if not marked or _SLICING_MODULE not in sys.modules:
        return []
    layers = discovery.live_layers(sys.modules[_SLICING_MODULE].FullyShard)
    return [layer for layer in layers if not marked.isdisjoint(map(id, layer.parameters()))]


def refuse_fused_buffers(names: Collection[str]) -> None:
    """Raises if the fused form has taken any of the parameters with those names."""
    for module in map(sys.modules.get, _CONTEXT_MODULES):
        get_context = getattr(module, "get_fsdp_context", None)
        context = get_context() if get_context else None
        if context is None:
            continue
        # On a mesh, it has put NAME.dist in the place of NAME.
        fused = {name.removesuffix(".dist") for name in context.buffer_manager.param_to_buffer_id}
        if any(name.removesuffix(".dist") in fused for name in names):
            raise Unsupported(FUSED_REFUSAL)
