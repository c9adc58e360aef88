"""The fused kernels, called through the registered Paddle op."""

from __future__ import annotations

import struct

from paddle import Tensor

from ..paddle_api import compat
from ..request import Batch, Stage
from . import op_library
from .native import Fused


def op_arguments(
    batch: Batch, sums: Tensor, first: Stage, last: Stage
) -> tuple[list[Tensor], list[Tensor], list[int]]:
    """The tensors that the op writes, those it reads, and its plan: see bindings/op.cc."""
    written = [sums, *(t for u in batch.updates for t in (u.param, *u.state.values()))]
    scalars = [batch.device_rate, batch.found_inf, batch.loss_scale]
    read = [update.grad for update in batch.updates] + [s for s in scalars if s is not None]
    index = {id(tensor): position for position, tensor in enumerate(written + read)}
    index[id(None)] = -1

    flags = (batch.clip_groups, batch.measure, batch.skip_nonfinite, first, last)
    parts = [struct.pack("9qd", *(index[id(t)] for t in (sums, *scalars)), *flags, batch.rate)]
    for param, grad, state, settings in batch.updates:
        tensors = (param, grad, *map(state.get, settings.roles))
        parts += [struct.pack("10q", *(index[id(t)] for t in tensors)), settings.packed]
    return written, read, memoryview(b"".join(parts)).cast("q").tolist()


class Op(Fused):
    def __init__(self) -> None:
        super().__init__()
        op_library.load()

    def run_stages(self, batch: Batch, sums: Tensor, first: Stage, last: Stage) -> None:
        written, read, plan = op_arguments(batch, sums, first, last)
        # Paddle refuses an in-place op on a leaf even under no_grad, but takes an alias of it.
        aliases = [tensor if tensor.stop_gradient else tensor.detach() for tensor in written]
        compat.run_custom_op(op_library.OP_NAME, aliases, read or [sums], plan)
