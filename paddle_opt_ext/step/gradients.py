"""Gradients as Paddle hands them over: in pairs with their parameters, and some of them sparse."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from ..common.errors import Unsupported
from ..paddle_api import compat

ParamsGrads = list[tuple[Tensor, Tensor]]


def unzip(params_grads: ParamsGrads) -> tuple[list[Tensor], list[Tensor]]:
    pairs = list(params_grads)
    return [param for param, _ in pairs], [grad for _, grad in pairs]


def with_gradients(params: list[Tensor]) -> ParamsGrads:
    """Returns each parameter that has a gradient, paired with it."""
    pairs = zip(params, compat.gradients_of(params))
    return [(param, grad) for param, grad in pairs if grad is not None]


def widened(grad: Tensor) -> Tensor:
    """Returns a half-precision gradient in float32, and any other as it is."""
    is_half = compat.dtype_name(grad) in ("float16", "bfloat16")
    return grad.astype("float32") if is_half else grad


def dense(param: Tensor, grad: Tensor) -> Tensor:
    """Returns a sparse gradient as a dense one, with repeated rows added up."""
    if grad.is_sparse():
        return grad.to_dense()
    if not grad.is_selected_rows():
        return grad
    rows, values = sparse_rows(grad, list(param.shape))
    return summed_rows(rows, values, list(param.shape))


def sparse_rows(grad: Tensor, shape: list[int]) -> tuple[np.ndarray, Tensor]:
    """Returns the row numbers and the values of a sparse gradient for a parameter of that shape."""
    rows, values = compat.sparse_rows(grad)
    is_outside = (rows < 0) | (rows >= shape[0])
    if list(values.shape) != [len(rows), *shape[1:]] or is_outside.any():
        raise Unsupported(f"a sparse gradient does not fit its parameter of shape {shape}")
    return rows, values


def summed_rows(rows: np.ndarray, values: Tensor, shape: list[int]) -> Tensor:
    """Returns a tensor of that shape in which each row is the sum of the values for it."""
    values = widened(values)
    total = compat.zeros(shape, compat.dtype_name(values), values.place)
    return paddle.index_add(total, compat.from_numpy(rows, "int64", values.place), 0, values)
