"""The Trainers' way to keep state on the host, which reaches only Paddle's own optimizers."""

from __future__ import annotations

import paddle

from ..common.errors import Unsupported


def is_stock_patched() -> bool:
    """Returns whether the program has called the Trainers' `hack_offload_optimizer()`.

    That wraps Paddle's op in a function that reads the mark `is_offload_opt`, and leaves no flag.
    """
    code = getattr(paddle._C_ops.adamw_, "__code__", None)
    return code is not None and "is_offload_opt" in code.co_consts


def refuse_if_stock_is_patched() -> None:
    """Raises before state fills a device on which the program expects none."""
    if is_stock_patched():
        raise Unsupported(
            "hack_offload_optimizer() moves only the state of Paddle's own optimizers to the host, "
            "by is_offload_opt and sharding_offload_opt_buffersize_GB. Use AdamWCustom with "
            "tensorwise_offload_optimizer=True, which follows both, or leave that call out."
        )
