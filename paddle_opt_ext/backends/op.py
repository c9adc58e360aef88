"""The fused kernels, called through the registered Paddle op."""

from __future__ import annotations

import struct

from paddle import Tensor

from ..common.request import Batch, Stage
from ..paddle_api import compat
from . import op_library
from .native import Fused


def op_arguments(
    batch: Batch, sums: Tensor, first: Stage, last: Stage
) -> tuple[list[Tensor], list[Tensor], list[int]]:
    """Returns the tensors that the op writes, those it reads, and its plan: see bindings/op.cc."""
    scalars = [batch.device_rate, batch.found_inf, batch.loss_scale]
    written = [sums]
    for update in batch.updates:
        written += [update.param, *update.state.values()]
    read = [update.grad for update in batch.updates]
    read += [scalar for scalar in scalars if scalar is not None]
    positions = {id(tensor): position for position, tensor in enumerate(written + read)}

    def positions_of(*tensors: Tensor | None) -> list[int]:
        return [-1 if tensor is None else positions[id(tensor)] for tensor in tensors]

    flags = (batch.clip_groups, batch.measure, batch.skip_nonfinite, batch.tracks, first, last)
    parts = [struct.pack("10qd", *positions_of(sums, *scalars), *flags, batch.rate)]
    for param, grad, state, settings in batch.updates:
        row = positions_of(param, grad, *map(state.get, settings.roles))
        parts += [struct.pack("10q", *row), settings.packed]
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
