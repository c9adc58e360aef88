"""The fused kernels, called through the registered Paddle op."""

from __future__ import annotations

import struct
from typing import Any

from .. import compat
from ..batch import STATE_ROLES, Batch, Stage
from . import op_library
from .native import Fused


def op_arguments(
    batch: Batch, sums: Any, first: Stage, last: Stage
) -> tuple[list[Any], list[Any], list[int]]:
    """The tensors that the op writes, those it reads, and its plan: see bindings/op.cc."""
    written = [sums]
    for update in batch.updates:
        tensors = [getattr(update, role) for role in ("param", *STATE_ROLES)]
        written += [tensor for tensor in tensors if tensor is not None]
    scalars = [batch.device_rate, batch.found_inf, batch.loss_scale]
    read = [update.grad for update in batch.updates] + [s for s in scalars if s is not None]
    index = {id(tensor): position for position, tensor in enumerate(written + read)}
    index[id(None)] = -1

    flags = (batch.clip_groups, batch.measure, batch.skip_nonfinite, first, last)
    parts = [struct.pack("9qd", *(index[id(t)] for t in (sums, *scalars)), *flags, batch.rate)]
    for update in batch.updates:
        parts += [struct.pack("10q", *(index[id(t)] for t in update[:-1])), update.settings.packed]
    return written, read, memoryview(b"".join(parts)).cast("q").tolist()


class Op(Fused):
    def __init__(self) -> None:
        super().__init__()
        op_library.load()

    def run_stages(self, batch: Batch, sums: Any, first: Stage, last: Stage) -> None:
        written, read, plan = op_arguments(batch, sums, first, last)
        # Paddle refuses an in-place op on a leaf even under no_grad, but takes an alias of it.
        aliases = [tensor if tensor.stop_gradient else tensor.detach() for tensor in written]
        compat.run_custom_op(op_library.OP_NAME, aliases, read or [sums], plan)
