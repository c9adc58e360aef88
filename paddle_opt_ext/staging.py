"""Turning unusual parameters and gradients into the dense local tensors that backends take."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from . import compat, gradients
from .batch import Moments, Update
from .distributed import shards
from .parameters import Slot
from .quantization import QuantizedWeight
from .state import local_update


class Stager:
    """Stages the updates of one step, and afterwards writes back those made on copies."""

    def __init__(self) -> None:
        self.needed = False  # whether any tensor could not have gone to the kernels as it was
        self._write_backs: list[Callable[[], None]] = []
        self._requantize: list[Callable[[], None]] = []

    def stage(
        self,
        slot: Slot,
        grad: Any,
        state: dict[str, Any],
        lazy: bool,
        quantized: QuantizedWeight | None,
    ) -> Update:
        param, given = slot.param, grad
        if grad.is_selected_rows() and lazy and not (quantized or param.is_dist()):
            self.needed = True
            return self._rows_seen(local_update(slot, param, grad, state), slot)
        grad = gradients.dense(param, grad)
        if list(grad.shape) != list(param.shape):
            raise ValueError(
                f"parameter {slot.label}: the gradient has shape {list(grad.shape)}, "
                f"expected {list(param.shape)}"
            )
        if quantized:
            state = dict(state)
            param = master = state.pop("master")
            quantized.refresh(master)
            self._requantize.append(lambda: quantized.store(master))
        elif param.is_dist():
            param, grad = self._local_shard(slot, grad)
        grad = compat.contiguous(shards.whole(grad))
        if not param.is_contiguous():
            strided, param = param, compat.contiguous(param.detach())
            self._write_backs.append(lambda: compat.overwrite(strided, param))
        self.needed |= param is not slot.param or grad is not given
        return local_update(slot, param, grad, state)

    def _local_shard(self, slot: Slot, grad: Any) -> tuple[Any, Any]:
        shard, param = slot.shard, slot.param.detach()
        assert shard is not None
        grad = shards.placed(grad, shard.mesh, shard.placements)
        part = shards.placed(param, shard.mesh, shard.placements)
        if part is not param:  # sharding stages 1 and 2 keep the parameter whole

            def gather() -> None:
                gathered = shards.placed(part, shard.mesh, list(param.placements))
                compat.overwrite(shards.local(param), shards.local(gathered))

            self._write_backs.append(gather)
        local = shards.local(part)
        if list(local.shape) != shard.local_shape and math.prod(local.shape + shard.local_shape):
            raise ValueError(
                f"parameter {slot.label}: this rank holds a shard of shape {list(local.shape)}, "
                f"but its placements call for {shard.local_shape}"
            )
        return local, shards.local(grad)

    def _rows_seen(self, update: Update, slot: Slot) -> Update:
        """lazy_mode: the rows that have a gradient are updated as a tensor of their own."""
        settings, shape = update.settings, list(update.param.shape)
        by_row = not settings.by_column and settings.lines in (0, shape[0])
        if settings.moments is Moments.INT8 or not by_row or (slot.shard and slot.shard.split):
            raise ValueError(
                f"parameter {slot.label}: lazy_mode needs state that belongs to single rows, so "
                "no int8 moments, no tensor parallelism, and for Adam-mini a partition by row"
            )
        listed, values = compat.sparse_rows(update.grad)
        gradients.check_rows(listed, values, shape)
        seen, positions = np.unique(listed, return_inverse=True)
        rows = compat.from_numpy(seen, "int64", update.param.place)
        parts = {"grad": gradients.summed_rows(positions, values, [len(seen), *shape[1:]])}
        for role in ("param", "master", "moment1", "moment2", "moment2_max"):
            if (tensor := getattr(update, role)) is not None:
                parts[role] = self._borrow_rows(tensor.detach(), rows)
        lines = len(seen) if settings.lines else 0
        settings = dataclasses.replace(
            settings, total_size=math.prod(parts["grad"].shape), lines=lines, local_lines=lines
        )
        return update._replace(**parts, settings=settings)

    def _borrow_rows(self, tensor: Any, rows: Any) -> Any:
        # The CPU's gather has no float16 kernel, so it moves the bits as integers.
        dtype = compat.dtype_name(tensor)
        source = tensor.view("int16") if dtype in ("float16", "bfloat16") else tensor
        part = paddle.gather(source, rows)
        self._write_backs.append(lambda: paddle.index_put_(source, (rows,), part))
        return part if source is tensor else part.view(dtype)

    def finish(self, was_skipped: Callable[[], bool]) -> None:
        for write_back in self._write_backs:
            write_back()
        if self._requantize and not was_skipped():
            for requantize in self._requantize:
                requantize()
