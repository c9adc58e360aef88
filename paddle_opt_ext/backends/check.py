"""The kernels' checks of dtype, shape and place, for the backends that go through Paddle."""

from __future__ import annotations

import math
from typing import NamedTuple

import paddle
from paddle import Tensor

from ..common.request import FLOAT_DTYPES, WEIGHT_DTYPES, Batch, Refused, Spec, Update
from ..paddle_api import compat


class _Written(NamedTuple):
    """The memory of a tensor that the step writes."""

    place: str
    begin: int
    end: int
    row: int


def check_batch(batch: Batch) -> None:
    """Raises Refused for the first tensor that is not what its settings call for."""
    written = []
    for row, update in enumerate(batch.updates):
        _check_update(row, update)
        if 0 in update.param.shape:
            continue
        for tensor in (update.param, *update.state.values()):
            begin = tensor.data_ptr()
            end = begin + math.prod(tensor.shape) * tensor.element_size()
            written.append(_Written(str(tensor.place), begin, end, row))
    written.sort()
    for one, following in zip(written, written[1:]):
        if one.place == following.place and following.begin < one.end:
            raise Refused(
                following.row, "it shares memory with another tensor that the step writes"
            )


def _check_update(row: int, update: Update) -> None:
    param, grad, state, settings = update
    shape = list(param.shape)
    param_dtype, _ = WEIGHT_DTYPES[settings.weights]
    if fault := _fault(param, (param_dtype, shape), param):
        raise Refused(row, f"the parameter {fault}")

    if not isinstance(grad, paddle.Tensor) or compat.dtype_name(grad) not in FLOAT_DTYPES:
        raise Refused(row, "the gradient is not a dense floating-point tensor")
    if fault := _fault(grad, (compat.dtype_name(grad), shape), param):
        raise Refused(row, f"the gradient {fault}")

    specs = settings.specs(shape)
    for role in {**state, **specs}:
        if role not in specs:
            raise Refused(row, f"the {role} is present, expected absent")
        if fault := _fault(state.get(role), specs[role], param, may_be_offloaded=True):
            raise Refused(row, f"the {role} {fault}")


def _fault(tensor: object, spec: Spec, param: Tensor, may_be_offloaded: bool = False) -> str | None:
    """Returns what is wrong with the tensor, if anything."""
    dtype, shape = spec
    if not isinstance(tensor, paddle.Tensor) or not tensor.is_dense():
        return f"is not a dense tensor, expected {dtype}"
    if compat.dtype_name(tensor) != dtype:
        return f"is {compat.dtype_name(tensor)}, expected {dtype}"
    if list(tensor.shape) != shape:
        return f"has shape {list(tensor.shape)}, expected {shape}"
    if 0 in shape or 0 in param.shape:
        return None
    if not compat.has_storage(tensor):
        return "has no dense storage"
    if not tensor.is_contiguous():
        return "is not contiguous"
    if tensor.place._equals(param.place):
        return None
    if may_be_offloaded and tensor.place._equals(compat.offload_place(param.place)):
        return None
    return "is on another device than the parameter"
