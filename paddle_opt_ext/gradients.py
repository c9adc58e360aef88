"""Clip objects and regularizers: which ones the kernels fuse, and calling the others."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import paddle
from paddle.regularizer import L1Decay, L2Decay

from . import compat
from .batch import Clip

ParamsGrads = list[tuple[Any, Any]]


def unzip(params_grads: ParamsGrads) -> tuple[list[Any], list[Any]]:
    pairs = list(params_grads)
    return [param for param, _ in pairs], [grad for _, grad in pairs]


class FusedClip(NamedTuple):
    """The clip fields of Settings."""

    clip: Clip = Clip.NONE
    clip_group: int = 0
    clip_low: float = 0.0
    clip_high: float = 0.0


def fused_clip(clip: Any, group: int = 1) -> FusedClip | None:
    """None for a clip that must be called: a subclass may do anything, such as span ranks."""
    if clip is None:
        return FusedClip()
    if type(clip) is paddle.nn.ClipGradByGlobalNorm:
        spans_ranks = getattr(clip, "should_comm_on_shard_dim", False)
        return None if spans_ranks else FusedClip(Clip.GLOBAL_NORM, group, 0.0, clip.clip_norm)
    if type(clip) is paddle.nn.ClipGradByNorm:
        return FusedClip(Clip.NORM, 0, 0.0, clip.clip_norm)
    if type(clip) is paddle.nn.ClipGradByValue:
        return FusedClip(Clip.VALUE, 0, clip.min, clip.max)
    return None


def fused_regularizer(regularizer: Any) -> tuple[float, float] | None:
    """The L1 and L2 coefficients, or None for a regularizer that must be called."""
    if regularizer is None:
        return 0.0, 0.0
    if type(regularizer) is L1Decay:
        return float(regularizer._coeff), 0.0
    return (0.0, float(regularizer._coeff)) if type(regularizer) is L2Decay else None


def dense(param: Any, grad: Any) -> Any:
    """A sparse gradient as a dense one, with repeated rows added up."""
    if grad.is_sparse():
        return grad.to_dense()
    if not grad.is_selected_rows():
        return grad
    rows, values = compat.sparse_rows(grad)
    check_rows(rows, values, list(param.shape))
    return summed_rows(rows, values, list(param.shape))


def check_rows(rows: Any, values: Any, shape: list[int]) -> None:
    if list(values.shape) != [len(rows), *shape[1:]] or ((rows < 0) | (rows >= shape[0])).any():
        raise ValueError(f"a sparse gradient does not fit its parameter of shape {shape}")


def summed_rows(rows: Any, values: Any, shape: list[int]) -> Any:
    values = _computable(values, always=True)
    total = compat.zeros(shape, compat.dtype_name(values), values.place)
    return paddle.index_add(total, compat.from_numpy(rows, "int64", values.place), 0, values)


def _computable(grad: Any, always: bool = False) -> Any:
    """Paddle has no half-precision arithmetic on the CPU."""
    half = compat.dtype_name(grad) in ("float16", "bfloat16")
    return grad.astype("float32") if half and (always or grad.place.is_cpu_place()) else grad


def unscaled(params_grads: ParamsGrads, loss_scale: Any) -> ParamsGrads:
    scale = loss_scale.reshape([])
    grads = (_computable(dense(param, grad), always=True) for param, grad in params_grads)
    return [(p, g / scale.astype(g.dtype)) for (p, _), g in zip(params_grads, grads)]


def call_clips(
    params_grads: ParamsGrads, clips: list[Any], to_call: list[Any], keep_overflow: bool
) -> ParamsGrads:
    """Calls each clip of `to_call` once, on all its parameters; `clips` has one for each pair.

    A clip is called even with no parameters, since other ranks may be waiting for it.
    """
    shares: dict[int, ParamsGrads] = defaultdict(list)
    for (param, grad), clip in zip(params_grads, clips):
        shares[id(clip)].append((param, grad))
    result = []
    for clip in to_call:
        share = [(param, _computable(grad)) for param, grad in shares.pop(id(clip), [])]
        if not keep_overflow or hasattr(clip, "clip_norm"):
            result += clip(share)
            continue
        # A clip by value would turn inf into a number. Zero times inf marks the place with NaN.
        share = [(param, dense(param, grad)) for param, grad in share]
        marks = {id(param): grad * 0 for param, grad in share}
        result += [(param, grad + marks[id(param)]) for param, grad in clip(share)]
    return [pair for share in shares.values() for pair in share] + result


def regularized(param: Any, grad: Any, regularizer: Any, maximize: bool) -> Any:
    """Adds the regularizer's term so that it shrinks the weight, whichever way the step goes."""
    if regularizer is None:
        return grad
    grad = _computable(dense(param, grad), always=True)
    term = regularizer(param.astype(grad.dtype), grad, grad.block)
    return grad - term if maximize else grad + term
