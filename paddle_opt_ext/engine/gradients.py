"""Clip objects and regularizers: which ones the kernels fuse, and calling the others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn.clip import GradientClipBase
from paddle.regularizer import L1Decay, L2Decay, WeightDecayRegularizer

from ..checks import by_value
from ..distributed import dist_tensors
from ..distributed.adapter import Adapter
from ..distributed.topology import hybrid_group, leads
from ..paddle_api import compat
from ..request import Batch, Clip, ClipKind
from ..rules.base import Group, Rule
from .parameters import Slot

ParamsGrads = list[tuple[Tensor, Tensor]]


def unzip(params_grads: ParamsGrads) -> tuple[list[Tensor], list[Tensor]]:
    pairs = list(params_grads)
    return [param for param, _ in pairs], [grad for _, grad in pairs]


def with_gradients(params: list[Tensor]) -> ParamsGrads:
    return [pair for pair in zip(params, compat.gradients_of(params)) if pair[1] is not None]


def fused_clip(clip: GradientClipBase | None) -> Clip | None:
    """None for a clip that must be called: a subclass may do anything, such as span ranks."""
    if clip is None:
        return Clip()
    if type(clip) is paddle.nn.ClipGradByGlobalNorm:
        spans_ranks = getattr(clip, "should_comm_on_shard_dim", False)
        return None if spans_ranks else Clip(ClipKind.GLOBAL_NORM, 1, 0.0, _limit(clip))
    if type(clip) is paddle.nn.ClipGradByNorm:
        return Clip(ClipKind.NORM, 0, 0.0, _limit(clip))
    if type(clip) is paddle.nn.ClipGradByValue:
        return Clip(ClipKind.VALUE, 0, by_value(clip.min), by_value(clip.max))
    return None


def _limit(clip: GradientClipBase) -> float:
    if not (limit := by_value(clip.clip_norm)) >= 0:
        raise ValueError(f"the clip_norm of grad_clip must be at least 0, not {limit}")
    return limit


def _sharing(group: Group) -> int:
    """Groups that share a clip share its norm, unless each has a `clip_key` of its own."""
    return group.get("clip_key", id(group["grad_clip"]))


def fused_clips(groups: Sequence[Group], adapter: Adapter) -> list[Clip | None]:
    numbers: dict[int, int] = {}
    fused = []
    for group in groups:
        found = fused_clip(clip := group["grad_clip"])
        if found is None and adapter.fuses_clip(clip):
            found = Clip(ClipKind.GLOBAL_NORM, 0, 0.0, _limit(clip))
        if found and found.kind is ClipKind.GLOBAL_NORM:
            found = found._replace(group=numbers.setdefault(_sharing(group), len(numbers) + 1))
        fused.append(found)
    return fused


def show_norms(groups: Sequence[Group], batch: Batch, sums: Tensor) -> None:
    """Trainers log the norm by replacing `_global_norm` of fleet's clip, which adds up its
    arguments in place. One rank of each group that it adds over brings the total."""
    numbered = {fused.group: group["grad_clip"] for group, fused in zip(groups, batch.clips)}
    for number, clip in numbered.items():
        own = getattr(type(clip), "_global_norm", None)
        if number and own and ("_global_norm" in vars(clip) or own.__module__ != clip.__module__):
            total = sums[Batch.CLIP_TOTALS + number].reshape([1])
            if batch.loss_scale is not None:
                total = total / batch.loss_scale.astype("float64").square()
            count = 4 if "MoE" in type(clip).__name__ else 2
            parts = [paddle.zeros([1], "float32") for _ in range(count)]
            if leads(hybrid_group("sharding")) and leads(hybrid_group("pipe")):
                parts[1] = total.astype("float32")
            clip._global_norm(*parts)


def shared_regularizer(rule: Rule, group: Group) -> WeightDecayRegularizer | None:
    """For the group's parameters that have none of their own."""
    return rule.regularizer(group) or group["regularization"]


def fused_regularizer(regularizer: WeightDecayRegularizer | None) -> tuple[float, float] | None:
    """The L1 and L2 coefficients, or None for a regularizer that must be called."""
    if regularizer is None:
        return 0.0, 0.0
    if type(regularizer) is L1Decay:
        return float(regularizer._coeff), 0.0
    return (0.0, float(regularizer._coeff)) if type(regularizer) is L2Decay else None


def dense(param: Tensor, grad: Tensor) -> Tensor:
    """A sparse gradient as a dense one, with repeated rows added up."""
    if grad.is_sparse():
        return grad.to_dense()
    if not grad.is_selected_rows():
        return grad
    rows, values = compat.sparse_rows(grad)
    check_rows(rows, values, list(param.shape))
    return summed_rows(rows, values, list(param.shape))


def check_rows(rows: np.ndarray, values: Tensor, shape: list[int]) -> None:
    if list(values.shape) != [len(rows), *shape[1:]] or ((rows < 0) | (rows >= shape[0])).any():
        raise ValueError(f"a sparse gradient does not fit its parameter of shape {shape}")


def summed_rows(rows: np.ndarray, values: Tensor, shape: list[int]) -> Tensor:
    values = _computable(values, always=True)
    total = compat.zeros(shape, compat.dtype_name(values), values.place)
    return paddle.index_add(total, compat.from_numpy(rows, "int64", values.place), 0, values)


def _computable(grad: Tensor, always: bool = False) -> Tensor:
    """Paddle has no half-precision arithmetic on the CPU."""
    half = compat.dtype_name(grad) in ("float16", "bfloat16")
    return grad.astype("float32") if half and (always or grad.place.is_cpu_place()) else grad


def call_unfused(
    slots: Sequence[Slot],
    params_grads: ParamsGrads,
    groups: Sequence[Group],
    clips: Sequence[Clip | None],
    regularizers: Sequence[WeightDecayRegularizer | None],
    loss_scale: Tensor | None,
    keep_overflow: bool,
) -> tuple[ParamsGrads, list[Clip]]:
    """Unscales, and calls the clips and regularizers that the kernels do not know.

    Returns the new gradients, and each group's clip that is left to the kernels.
    """
    if not all(map(fused_regularizer, regularizers)):  # the clips go first
        clips = [Clip() if group["grad_clip"] is None else None for group in groups]
    # A clip is called even with no parameters, since other ranks may be waiting for it.
    to_call = {_sharing(g): g["grad_clip"] for g, clip in zip(groups, clips) if not clip}
    shares: dict[int, ParamsGrads] = defaultdict(list)
    for slot, (param, grad) in zip(slots, params_grads):
        if loss_scale is not None:
            grad = _computable(dense(param, grad), always=True)
            grad = grad / loss_scale.reshape([]).astype(grad.dtype)
        shares[_sharing(groups[slot.group])].append((param, grad))
    for key, clip in to_call.items():
        shares[key] = _call_clip(clip, shares[key], keep_overflow)

    clipped, pairs = {id(p): grad for share in shares.values() for p, grad in share}, []
    for slot, (param, _), regularizer in zip(slots, params_grads, regularizers):
        if (grad := clipped.get(id(param))) is None:
            continue
        if regularizer is not None and not fused_regularizer(regularizer):
            grad = _computable(dense(param, grad), always=True)
            term = regularizer(param.astype(grad.dtype), grad, grad.block)
            # It must shrink the weight, whichever way the step goes.
            grad = grad - term if groups[slot.group]["maximize"] else grad + term
        pairs.append((param, grad))
    return pairs, [clip or Clip() for clip in clips]


def overflows(pairs: ParamsGrads) -> bool:
    """As the kernels decide it."""
    grads = (dist_tensors.whole(dense(param, grad)) for param, grad in pairs)
    total = sum(
        _computable(g, always=True).square().sum().item() for g in grads if 0 not in g.shape
    )
    return not total <= float(np.finfo("float32").max)


def _call_clip(clip: GradientClipBase, pairs: ParamsGrads, keep_overflow: bool) -> ParamsGrads:
    pairs = [(param, _computable(grad)) for param, grad in pairs]
    if not keep_overflow or hasattr(clip, "clip_norm"):
        return clip(pairs)
    # A clip by value would turn inf into a number. Zero times inf marks the place with NaN.
    pairs = [(param, dense(param, grad)) for param, grad in pairs]
    marks = {id(param): grad * 0 for param, grad in pairs}
    return [(param, grad + marks[id(param)]) for param, grad in clip(pairs)]
