"""Turning unusual parameters and gradients into the dense local tensors that backends take."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np
import paddle
from paddle import Tensor

from .. import formats
from ..common.errors import Unsupported
from ..common.request import Lines, Refused, Settings, State, Table, Update
from ..distributed import dist_tensors
from ..paddle_api import compat
from ..rules.base import Group
from ..state.inventory import Inventory, naming
from ..state.parameters import Slot
from ..state.settings import SettingsKey, attributes_of, read_key
from . import gradients
from .plan import Gathered


class Stager:
    """Stages the updates of one step, and afterwards writes back those made on copies."""

    def __init__(self, inventory: Inventory, gathered: Gathered, key: SettingsKey) -> None:
        self._inventory = inventory
        self._config = inventory.config
        self._tensors: dict[Slot, tuple[Tensor, Tensor]] = {}
        self._write_backs: list[Callable[[], None]] = []
        self._requantizations: list[Callable[[], None]] = []
        for slot, param, grad in zip(gathered.slots, gathered.params, gathered.grads):
            if not isinstance(grad, paddle.Tensor):
                raise Unsupported(
                    f"the gradient of parameter {slot.label} is a {type(grad).__name__}, "
                    "not a tensor"
                )
            if compat.has_storage(param) and compat.has_storage(grad):
                self._tensors[slot] = param, grad
        # Whether any tensor could not have gone to the kernels as it was.
        self.was_needed = len(self._tensors) < len(gathered.slots)
        if self.was_needed:
            slots = list(self._tensors)
            key = read_key(inventory.algorithm, slots, attributes_of(slots), key.groups, key.clips)
        self.key = key  # of the slots whose parameter and gradient have storage on this rank

    @contextlib.contextmanager
    def table(self) -> Iterator[Table]:
        """Creates or converts the state, and yields the tensors. A refusal of them gets a name."""
        inventory, key = self._inventory, self.key
        for slot in key.slots:
            inventory.refresh_slot(slot)
        updates = []
        for slot, settings in zip(key.slots, inventory.settings_for(key)):
            state = inventory.store.ensure(slot, settings)
            updates.append(self._stage(slot, state, settings, key.groups[slot.group]))
        try:
            yield Table.of(updates)
        except Refused as refusal:
            where = f"parameter {key.slots[refusal.index].label}: " if refusal.index >= 0 else ""
            raise Unsupported(where + refusal.reason) from None

    def _stage(self, slot: Slot, state: State, settings: Settings, group: Group) -> Update:
        """Returns the slot's tensors as dense, contiguous, local ones."""
        param, grad = self._tensors[slot]
        state = {role: dist_tensors.local(tensor) for role, tensor in state.items()}
        is_quantized = slot.name in self._config.quantized
        is_lazy = grad.is_selected_rows() and group.get("lazy_mode")
        with naming(slot):
            if is_lazy and not (is_quantized or param.is_dist()):
                return self._rows_seen(slot, Update(param, grad, state, settings))
            grad = self._noting_change(grad, gradients.dense(param, grad))
            if list(grad.shape) != list(param.shape):
                raise Unsupported(
                    f"the gradient has shape {list(grad.shape)}, expected {list(param.shape)}"
                )
            if is_quantized:
                param = self._master_in_place_of_weight(slot, state.pop("master"))
            elif param.is_dist():
                param, grad = self._local_shard(slot, grad)
        grad = self._noting_change(grad, compat.contiguous(dist_tensors.whole(grad)))
        return Update(self._contiguous_weight(param), grad, state, settings)

    def finish(self, was_skipped: Callable[[], bool]) -> None:
        """Writes back what the step has changed in copies."""
        for write_back in self._write_backs:
            write_back()
        if self._requantizations and not was_skipped():
            for requantize in self._requantizations:
                requantize()

    def _noting_change(self, given: Tensor, staged: Tensor) -> Tensor:
        self.was_needed |= staged is not given
        return staged

    def _master_in_place_of_weight(self, slot: Slot, master: Tensor) -> Tensor:
        quantized = self._config.quantized[slot.name]
        quantized.refresh(master)
        self._requantizations.append(lambda: quantized.store(master))
        self.was_needed = True
        return master

    def _contiguous_weight(self, param: Tensor) -> Tensor:
        if param.is_contiguous():
            return param
        copy = compat.contiguous(param.detach())
        self._write_backs.append(lambda: compat.overwrite(param, copy))
        self.was_needed = True
        return copy

    def _local_shard(self, slot: Slot, grad: Tensor) -> tuple[Tensor, Tensor]:
        """Returns this rank's parts of a DistTensor and its gradient, laid out like the state."""
        piece = slot.piece
        param = slot.param.detach()
        grad = dist_tensors.placed(grad, piece.mesh, piece.placements)
        shard = dist_tensors.placed(param, piece.mesh, piece.placements)

        def gather_shards() -> None:
            gathered = dist_tensors.placed(shard, piece.mesh, list(param.placements))
            compat.overwrite(dist_tensors.local(param), dist_tensors.local(gathered))

        if shard is not param:  # sharding stages 1 and 2 keep the parameter whole
            self._write_backs.append(gather_shards)
        self.was_needed |= shard is not param or 0 in piece.local_shape

        local = dist_tensors.local(shard)
        is_empty = 0 in local.shape or 0 in piece.local_shape
        if list(local.shape) != piece.local_shape and not is_empty:
            raise Unsupported(
                f"this rank holds a shard of shape {list(local.shape)}, "
                f"but its placements call for {piece.local_shape}"
            )
        return local, dist_tensors.local(grad)

    def _rows_seen(self, slot: Slot, update: Update) -> Update:
        """Returns, for lazy_mode, the rows that have a gradient as a tensor of their own."""
        settings, blocks = update.settings, update.settings.blocks
        shape = list(update.param.shape)
        blocks_are_rows = not blocks or (not blocks.by_column and blocks.lines == shape[0])
        is_coded_in_groups = formats.moment_format(settings.moments).group_size > 1
        if is_coded_in_groups or not blocks_are_rows or slot.piece.groups:
            raise Unsupported(
                "lazy_mode needs state that belongs to single rows, so "
                "no int8 moments, no tensor parallelism, and for Adam-mini a partition by row"
            )
        self.was_needed = True

        listed, values = gradients.sparse_rows(update.grad, shape)
        seen, positions = np.unique(listed, return_inverse=True)
        rows = compat.from_numpy(seen, "int64", update.param.place)
        grad = gradients.summed_rows(positions, values, [len(seen), *shape[1:]])
        state = {
            role: tensor if role == "step" else self._borrow_rows(tensor, rows)
            for role, tensor in update.state.items()
        }
        settings = dataclasses.replace(
            settings,
            total_size=math.prod(grad.shape),
            blocks=blocks._replace(lines=len(seen)) if blocks else None,
            lines=Lines(0, len(seen)),
        )
        return Update(self._borrow_rows(update.param.detach(), rows), grad, state, settings)

    def _borrow_rows(self, tensor: Tensor, rows: Tensor) -> Tensor:
        """Returns a copy of those rows, which `finish` puts back."""
        dtype = compat.dtype_name(tensor)
        local = compat.moved(tensor, rows.place)  # offloaded state is elsewhere
        # The CPU's gather has no float16 kernel, so it moves the bits as integers.
        source = local.view("int16") if dtype in ("float16", "bfloat16") else local
        part = paddle.gather(source, rows)

        def put_back() -> None:
            paddle.index_put_(source, (rows,), part)
            if local is not tensor:
                compat.overwrite(tensor, local)

        self._write_backs.append(put_back)
        return part if source is local else part.view(dtype)
