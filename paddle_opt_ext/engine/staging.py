"""Turning unusual parameters and gradients into the dense local tensors that backends take."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import paddle
from paddle import Tensor

from ..distributed import dist_tensors
from ..paddle_api import compat
from ..request import Lines, Moments, State, Update
from ..rules.base import Group
from . import gradients
from .options import Config
from .parameters import Slot


class Stager:
    """Stages the updates of one step, and afterwards writes back those made on copies."""

    def __init__(self, config: Config) -> None:
        self.needed = False  # whether any tensor could not have gone to the kernels as it was
        self._config = config
        self._tensors: dict[Slot, tuple[Tensor, Tensor]] = {}
        self._write_backs: list[Callable[[], None]] = []
        self._requantize: list[Callable[[], None]] = []

    def select(self, slots: list[Slot], params: list[Tensor], grads: list[Tensor]) -> list[Slot]:
        """Those that this rank has the storage for."""
        for slot, param, grad in zip(slots, params, grads):
            if not isinstance(grad, paddle.Tensor):
                kind = type(grad).__name__
                raise TypeError(f"the gradient of parameter {slot.label} is a {kind}, not a tensor")
            if compat.has_storage(param) and compat.has_storage(grad):
                self._tensors[slot] = param, grad
        self.needed = len(self._tensors) < len(slots)
        return list(self._tensors)

    def stage(self, slot: Slot, state: State, group: Group) -> Update:
        assert slot.settings is not None
        param, grad = given = self._tensors[slot]
        state = {role: dist_tensors.local(tensor) for role, tensor in state.items()}
        lazy, quantized = group.get("lazy_mode"), self._config.quantized.get(slot.name)
        if grad.is_selected_rows() and lazy and not (quantized or param.is_dist()):
            self.needed = True
            return self._rows_seen(Update(param, grad, state, slot.settings), slot)
        grad = gradients.dense(param, grad)
        if list(grad.shape) != list(param.shape):
            raise ValueError(
                f"parameter {slot.label}: the gradient has shape {list(grad.shape)}, "
                f"expected {list(param.shape)}"
            )
        if quantized:
            param = master = state.pop("master")
            quantized.refresh(master)
            self._requantize.append(lambda: quantized.store(master))
        elif param.is_dist():
            param, grad = given = self._local_shard(slot, grad)
        grad = compat.contiguous(dist_tensors.whole(grad))
        if not param.is_contiguous():
            strided, param = param, compat.contiguous(param.detach())
            self._write_backs.append(lambda: compat.overwrite(strided, param))
        self.needed |= param is not given[0] or grad is not given[1]
        return Update(param, grad, state, slot.settings)

    def _local_shard(self, slot: Slot, grad: Tensor) -> tuple[Tensor, Tensor]:
        shard, param = slot.piece, slot.param.detach()
        grad = dist_tensors.placed(grad, shard.mesh, shard.placements)
        part = dist_tensors.placed(param, shard.mesh, shard.placements)
        if part is not param:  # sharding stages 1 and 2 keep the parameter whole

            def gather() -> None:
                gathered = dist_tensors.placed(part, shard.mesh, list(param.placements))
                compat.overwrite(dist_tensors.local(param), dist_tensors.local(gathered))

            self._write_backs.append(gather)
        local = dist_tensors.local(part)
        self.needed |= part is not param or 0 in shard.local_shape
        if list(local.shape) != shard.local_shape and math.prod(local.shape + shard.local_shape):
            raise ValueError(
                f"parameter {slot.label}: this rank holds a shard of shape {list(local.shape)}, "
                f"but its placements call for {shard.local_shape}"
            )
        return local, dist_tensors.local(grad)

    def _rows_seen(self, update: Update, slot: Slot) -> Update:
        """lazy_mode: the rows that have a gradient are updated as a tensor of their own."""
        settings, blocks, shape = update.settings, update.settings.blocks, list(update.param.shape)
        by_row = not blocks or (not blocks.by_column and blocks.lines == shape[0])
        if settings.moments is Moments.INT8 or not by_row or slot.piece.groups:
            raise ValueError(
                f"parameter {slot.label}: lazy_mode needs state that belongs to single rows, so "
                "no int8 moments, no tensor parallelism, and for Adam-mini a partition by row"
            )
        listed, values = compat.sparse_rows(update.grad)
        gradients.check_rows(listed, values, shape)
        seen, positions = np.unique(listed, return_inverse=True)
        rows = compat.from_numpy(seen, "int64", update.param.place)
        grad = gradients.summed_rows(positions, values, [len(seen), *shape[1:]])
        state = {
            r: t if r == "step" else self._borrow_rows(t, rows) for r, t in update.state.items()
        }
        settings = dataclasses.replace(
            settings,
            total_size=math.prod(grad.shape),
            blocks=blocks and blocks._replace(lines=len(seen)),
            lines=Lines(0, len(seen)),
        )
        return Update(self._borrow_rows(update.param.detach(), rows), grad, state, settings)

    def _borrow_rows(self, tensor: Tensor, rows: Tensor) -> Tensor:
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
