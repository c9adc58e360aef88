"""The bytes that a parameter and its gradients take on this rank, for `memory_summary`."""

from __future__ import annotations

import math

import paddle
from paddle import Tensor

from ..distributed import dist_tensors
from ..paddle_api import compat
from .parameters import Slot


def weight_bytes(slot: Slot) -> int:
    """Between passes, group-sharded stage 3 keeps only a slice, in `fw_storage`."""
    return _bytes_of(slot.param) + _bytes_of(getattr(slot.param, "fw_storage", None))


def gradient_bytes(slot: Slot) -> int:
    """Counts `grad`, `main_grad`, and the slice that stage 3 keeps in `bw_storage`."""
    param = slot.param
    if not isinstance(param, paddle.Tensor):
        return 0
    attributes = getattr(param, "__dict__", {})  # past the guard of `step_in_backward`
    others = map(attributes.get, ("main_grad", "bw_storage"))
    return sum(map(_bytes_of, (param._grad_ivar(), *others)))


def _bytes_of(tensor: Tensor | None) -> int:
    """Returns 0 for what has no storage here, such as a variable of a static graph."""
    if not isinstance(tensor, paddle.Tensor) or not tensor._is_initialized():
        return 0
    if tensor.is_selected_rows():
        tensor = compat.sparse_rows(tensor)[1]
    elif tensor.is_sparse():
        tensor = tensor.values()
    return math.prod(dist_tensors.local(tensor).shape) * tensor.element_size()
