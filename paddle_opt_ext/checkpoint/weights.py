"""A model's weights in float32, from the masters that this rank and the others hold."""

from __future__ import annotations

import math

import numpy as np
import paddle.distributed as dist
from paddle import Tensor
from paddle.nn import Layer

from ..common.errors import Unsupported
from ..common.request import FLOAT_DTYPES
from ..distributed.dist_tensors import whole
from ..distributed.exchange import add_up
from ..formats import convert
from ..paddle_api import compat, layers
from ..state.inventory import Inventory
from ..state.parameters import Slot
from .save import RankView


def float32_weights(view: RankView, model: Layer) -> dict[str, Tensor]:
    """Returns copies on the host under the keys of `model.state_dict()`, made one at a time."""
    inventory, slots = view.inventory, view.inventory.registry.by_id
    tensors, paths = layers.held_tensors(model), layers.paths_by_key(model)
    if slots.keys().isdisjoint(map(id, tensors.values())):
        raise Unsupported("the model has none of this optimizer's parameters: give the trained one")
    _refuse_hidden_masters(view)

    copies = {}
    for path in dict.fromkeys(paths.values()):
        tensor = tensors[path]
        if tensor.is_dist() and dist.get_rank() not in tensor.process_mesh.process_ids:
            continue  # it is another pipeline stage's
        # Stage 3 also slices the frozen weights that the optimizer was not given.
        if id(tensor) in slots or not compat.has_storage(tensor):
            copies[path] = _gathered(inventory, path, tensor)
        else:
            copies[path] = _widened(tensor, None)
    return {key: copies[path] for key, path in paths.items() if path in copies}


def _refuse_hidden_masters(view: RankView) -> None:
    """Raises if a wrapper steps other tensors in place of half-precision weights, or hides some."""
    inventory, own = view.inventory, set(view.slots)
    for slot in inventory.registry.slots if dist.get_world_size() > 1 else ():
        is_hidden = inventory.adapter.fuses_tensors or (slot.piece.held and slot not in own)
        if is_hidden and slot.param.element_size() < 4 and not slot.param.stop_gradient:
            raise Unsupported(
                f"the master of {slot.label} is in a fused buffer, or where an unknown wrapper has "
                "put it. Turn off tensor fusion, or the offloading of group-sharded stage 2."
            )


def _gathered(inventory: Inventory, path: str, param: Tensor) -> Tensor:
    """Returns a parameter's values, to which each rank that has a part of them adds its own."""
    piece, weight = inventory.adapter.piece_of(param), inventory.adapter.weight_of(param)
    ranks = piece.shared_among
    slot = inventory.registry.by_id.get(id(param))
    if (inventory.find(param).dtype if slot else compat.dtype_name(param)) not in FLOAT_DTYPES:
        weight, ranks = param, None  # integers that are not trained as quantized weights
    if not compat.has_storage(weight):
        raise Unsupported(f"{path} has no storage: it is lazy, or a wrapper has released it")
    if ranks is None or 0 in piece.local_shape:
        return _own_values(inventory, slot, weight)
    bits = np.zeros(math.prod(piece.local_shape), "int32")  # whose sums, unlike floats', keep −0
    if piece.held:
        elements = piece.slice.elements if piece.slice else range(bits.size)
        own = _own_values(inventory, slot, weight).numpy().reshape(-1).view("int32")
        bits[elements.start : elements.stop] = own[: len(elements)]
    host = compat.host_place()
    bits = add_up(compat.from_numpy(bits, None, host), [ranks]).numpy()
    return compat.from_numpy(bits.view("float32").reshape(piece.local_shape), None, host)


def _own_values(inventory: Inventory, slot: Slot | None, weight: Tensor) -> Tensor:
    master = inventory.store.get(slot).get("master") if slot else None
    quantized = inventory.config.quantized.get(slot.name) if slot else None
    if quantized is None:
        return _widened(weight, master)
    values = _widened(quantized.dequantized() if master is None else master, None)
    quantized.refresh(values)
    return values


def _widened(tensor: Tensor, master: Tensor | None) -> Tensor:
    tensor = whole(tensor.detach())
    if compat.dtype_name(tensor) not in FLOAT_DTYPES:
        return compat.copied(tensor, compat.host_place())
    return convert.weight(tensor, None if master is None else whole(master), compat.host_place())
