"""Reading and replacing weights together with the masters that optimizers keep of them."""

from __future__ import annotations

import paddle
from paddle import Tensor

from .. import formats
from ..optimizers.base import FusedOptimizer, core_of
from ..paddle_api import compat, optimizers
from ..paddle_api.optimizers import AnyOptimizer


def masters_of(optimizer: AnyOptimizer | None, tensors: list[Tensor]) -> list[Tensor | None]:
    """Returns each half-precision tensor's master, in whatever format it has, and else None."""
    if optimizer is None:
        return [None] * len(tensors)
    refuse_sharded(optimizer)
    halves = [tensor for tensor in tensors if tensor.element_size() == 2]
    masters = _masters_by_id(optimizer, halves)
    return [masters.get(id(tensor)) for tensor in tensors]


def is_sharded(optimizer: AnyOptimizer) -> bool:
    core = core_of(optimizer)
    return optimizers.is_sharded(optimizer) or bool(core and core.inventory.adapter.group)


def refuse_sharded(optimizer: AnyOptimizer) -> None:
    if is_sharded(optimizer):
        raise ValueError(
            "a sharded optimizer has only a part of the masters on each rank: leave out "
            "`optimizer`, and the EMA reads the weights"
        )


def all_masters(tensors: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Returns pairs of a tensor and a master of it, or raises if some cannot be replaced.

    It asks every optimizer of the process, since any that was overlooked would bring back the old
    weights at its next step.
    """
    if paddle.distributed.get_world_size() < 2 and all(t.element_size() > 2 for t in tensors):
        return []
    pairs = []
    for optimizer in optimizers.live_optimizers():
        if isinstance(optimizer, FusedOptimizer) and "_paddle_opt_ext" not in vars(optimizer):
            continue  # its constructor raised, and a traceback keeps it
        listed = optimizers.parameters_of(optimizers.innermost(optimizer))
        if optimizers.is_sharded(optimizer):  # whose own list has the whole parameters
            listed += vars(optimizer).get("_parameter_list") or []
        listed_ids = set(map(id, listed))
        trained = [tensor for tensor in tensors if id(tensor) in listed_ids]
        # An offloading wrapper has masters even of float32 weights.
        has_masters = vars(optimizer).get("offload") or any(t.element_size() < 4 for t in trained)
        if trained and has_masters and is_sharded(optimizer):
            raise ValueError(
                "a sharded optimizer holds pieces of these weights' masters, which would bring "
                "back the old weights at its next step. Export inside applied() instead."
            )
        if trained and (core := core_of(optimizer)):
            core.loads.finish_so_far()
        masters = _masters_by_id(optimizer, trained)
        pairs += [(tensor, masters[id(tensor)]) for tensor in trained if id(tensor) in masters]
    return pairs


def set_with_master(tensor: Tensor, master: Tensor, weight: Tensor) -> None:
    """Makes the two stand for the float32 `weight`. A quantized tensor is left to its codec."""
    stored = weight = compat.moved(weight, tensor.place).reshape([-1])
    if tensor.element_size() == 2:
        name = formats.weight_format_storing(compat.dtype_name(master)).name
        weight_format = formats.choose_weight_format(compat.dtype_name(tensor), name, True)
        rounded, stored = weight_format.encode(weight)
        compat.overwrite(tensor, rounded)
    compat.overwrite(master, stored)


def _masters_by_id(optimizer: AnyOptimizer, tensors: list[Tensor]) -> dict[int, Tensor]:
    core, masters = core_of(optimizer), {}
    for tensor in tensors:
        if core is None:
            master = optimizers.stock_masters(optimizer).get(tensor.name)
        else:
            slot = core.inventory.registry.by_id.get(id(tensor))
            master = None if slot is None else core.inventory.store.get(slot).get("master")
        if master is not None:
            masters[id(tensor)] = master
    return masters
