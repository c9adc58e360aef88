"""Calling the clips and regularizers that the kernels do not know, as Paddle would."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from paddle import Tensor
from paddle.nn.clip import GradientClipBase
from paddle.regularizer import WeightDecayRegularizer

from ..common.request import NO_CLIP, Clip
from ..distributed import dist_tensors
from ..paddle_api import compat
from ..rules.base import Group
from ..state.parameters import Slot
from ..state.regularizers import fused_regularizer
from .clips import norm_key
from .gradients import ParamsGrads, dense, widened


def none_fused(groups: Sequence[Group]) -> list[Clip | None]:
    """Returns the groups' clips in the form of `fused_clips`, with every one to be called."""
    return [NO_CLIP if group["grad_clip"] is None else None for group in groups]


def unscaled(pairs: ParamsGrads, loss_scale: Tensor | None) -> ParamsGrads:
    if loss_scale is None:
        return pairs
    scale = loss_scale.reshape([])
    wide = [(param, widened(dense(param, grad))) for param, grad in pairs]
    return [(param, grad / scale.astype(grad.dtype)) for param, grad in wide]


def clipped(
    slots: Sequence[Slot],
    pairs: ParamsGrads,
    groups: Sequence[Group],
    clips: Sequence[Clip | None],
    keep_overflow: bool,
) -> list[Tensor | None]:
    """Calls the clip of each group that has None in `clips`, and returns each pair's gradient.

    A clip may drop a gradient, which leaves None. With `keep_overflow`, an inf stays visible.
    """
    by_norm: dict[int, ParamsGrads] = defaultdict(list)
    for slot, pair in zip(slots, pairs):
        by_norm[norm_key(groups[slot.group])].append(pair)
    # A clip is called even with no parameters, since other ranks may be waiting for it.
    to_call = {norm_key(g): g["grad_clip"] for g, clip in zip(groups, clips) if clip is None}
    for key, clip in to_call.items():
        by_norm[key] = _call_clip(clip, by_norm[key], keep_overflow)
    grads = {id(param): grad for members in by_norm.values() for param, grad in members}
    return [grads.get(id(param)) for param, _ in pairs]


def regularized(
    param: Tensor, grad: Tensor | None, regularizer: WeightDecayRegularizer | None, group: Group
) -> Tensor | None:
    """Adds the term of a regularizer that the kernels do not know."""
    if grad is None or regularizer is None or fused_regularizer(regularizer) is not None:
        return grad
    grad = widened(dense(param, grad))
    term = regularizer(param.astype(grad.dtype), grad, grad.block)
    # The term must shrink the weight, whichever way the step goes.
    return grad - term if group["maximize"] else grad + term


def overflows(pairs: ParamsGrads) -> bool:
    """Returns whether the gradients' norm is not finite, as the kernels decide it."""
    total = 0.0
    for param, grad in pairs:
        grad = dist_tensors.whole(dense(param, grad))
        if 0 not in grad.shape:
            total += compat.item(widened(grad).square().sum())
    return not total <= float(np.finfo("float32").max)


def _call_clip(clip: GradientClipBase, pairs: ParamsGrads, keep_overflow: bool) -> ParamsGrads:
    pairs = [(param, _computable(grad)) for param, grad in pairs]
    if not keep_overflow or hasattr(clip, "clip_norm"):
        return clip(pairs)
    # A clip by value would turn inf into a number. Zero times inf marks the place with NaN.
    pairs = [(param, dense(param, grad)) for param, grad in pairs]
    marks = {id(param): grad * 0 for param, grad in pairs}
    return [(param, grad + marks[id(param)]) for param, grad in clip(pairs)]


def _computable(grad: Tensor) -> Tensor:
    """Paddle's clips can count on half-precision arithmetic only on a GPU."""
    return grad if grad.place.is_gpu_place() else widened(grad)
