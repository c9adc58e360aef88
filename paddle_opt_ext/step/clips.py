"""Which clips the kernels apply, and calling the other clips and regularizers as Paddle would."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn.clip import GradientClipBase

from ..common.checks import by_value
from ..common.errors import Unsupported
from ..common.request import NO_CLIP, Batch, Clip, ClipKind
from ..distributed import dist_tensors
from ..distributed.adapter import Adapter
from ..distributed.topology import hybrid_group, leads
from ..paddle_api import compat
from ..rules.base import Group
from ..state.settings import SettingsKey
from .gradients import ParamsGrads, dense, widened
from .plan import Gathered


def fused_clip(clip: GradientClipBase | None) -> Clip | None:
    """Returns the kernels' form of a clip, or None for one that must be called.

    Only Paddle's own three classes are known. A subclass may do anything, such as span ranks.
    """
    if clip is None:
        return NO_CLIP
    if type(clip) is paddle.nn.ClipGradByGlobalNorm:
        if getattr(clip, "should_comm_on_shard_dim", False):
            return None
        return Clip(ClipKind.GLOBAL_NORM, group=1, high=_limit(clip))
    if type(clip) is paddle.nn.ClipGradByNorm:
        return Clip(ClipKind.NORM, high=_limit(clip))
    if type(clip) is paddle.nn.ClipGradByValue:
        return Clip(ClipKind.VALUE, low=by_value(clip.min), high=by_value(clip.max))
    return None


def fused_clips(groups: Sequence[Group], adapter: Adapter) -> list[Clip | None]:
    """Returns `fused_clip` for each group, with the global norms numbered from 1."""
    numbers: dict[int, int] = {}
    clips = []
    for group in groups:
        given = group["grad_clip"]
        clip = fused_clip(given)
        if clip is None and adapter.fuses_clip(given):
            clip = Clip(ClipKind.GLOBAL_NORM, high=_limit(given))
        if clip is not None and clip.kind is ClipKind.GLOBAL_NORM:
            clip = clip._replace(group=numbers.setdefault(_norm_key(group), len(numbers) + 1))
        clips.append(clip)
    return clips


def _norm_key(group: Group) -> int:
    """Returns a number that is the same for the groups that share one global norm.

    Those are the groups with one clip object. Under the launcher each has a `clip_key` of its own,
    since stock Paddle clips each group apart.
    """
    return group.get("clip_key", id(group["grad_clip"]))


def show_norms(groups: Sequence[Group], batch: Batch, sums: Tensor) -> None:
    """Hands the norm to a Trainer that logs it.

    Trainers replace `_global_norm` of fleet's clip, which adds up its arguments over the ranks in
    place. One rank of each group that it adds over brings the total, and the others zero.
    """
    by_number = {clip.group: group["grad_clip"] for group, clip in zip(groups, batch.clips)}
    for number, clip in by_number.items():
        if not (number and _is_watched(clip)):
            continue
        total = sums[Batch.CLIP_TOTALS + number].reshape([1])
        if batch.loss_scale is not None:
            total = total / batch.loss_scale.astype("float64").square()
        count = 4 if "MoE" in type(clip).__name__ else 2
        parts = [paddle.zeros([1], "float32") for _ in range(count)]
        if leads(hybrid_group("sharding")) and leads(hybrid_group("pipe")):
            parts[1] = total.astype("float32")
        clip._global_norm(*parts)


def _is_watched(clip: GradientClipBase) -> bool:
    """Returns whether `_global_norm` was replaced, on the object or on its class."""
    method = getattr(type(clip), "_global_norm", None)
    if method is None:
        return False
    return "_global_norm" in vars(clip) or method.__module__ != clip.__module__


def _limit(clip: GradientClipBase) -> float:
    limit = by_value(clip.clip_norm)
    if not limit >= 0:
        raise Unsupported(f"the clip_norm of grad_clip must be at least 0, not {limit}")
    return limit


# What the kernels do not know.


@paddle.no_grad()
def call_unfused(
    gathered: Gathered, key: SettingsKey, loss_scale: Tensor | None, keep_overflow: bool
) -> tuple[list[Tensor | None], list[Clip | None]]:
    """Unscales the gradients, and calls the clips and regularizers that the kernels do not know.

    Returns the new gradients, and each group's clip that is left to the kernels.
    """
    clips = key.clips
    if None in key.penalties.values():  # every clip must come before a regularizer is called
        clips = [None] * len(clips)
    grads = call_clips(gathered, key.groups, clips, loss_scale, keep_overflow)
    for row, regularizer in enumerate(key.regularizers):
        param, grad = gathered.params[row], grads[row]
        if grad is not None and key.penalties[regularizer] is None:
            grad = widened(dense(param, grad))
            term = regularizer(param.astype(grad.dtype), grad, grad.block)
            # The term must shrink the weight, whichever way the step goes.
            ascends = key.groups[gathered.slots[row].group]["maximize"]
            grads[row] = grad - term if ascends else grad + term
    return grads, [clip or NO_CLIP for clip in clips]


def call_clips(
    gathered: Gathered,
    groups: Sequence[Group],
    clips: Sequence[Clip | None],
    loss_scale: Tensor | None,
    keep_overflow: bool,
) -> list[Tensor | None]:
    """Returns the gradients unscaled, and clipped in each group that has None in `clips`.

    A clip may drop a gradient, which leaves None. With `keep_overflow`, an inf stays visible.
    """
    scale = None if loss_scale is None else loss_scale.reshape([])
    by_norm: dict[int, ParamsGrads] = defaultdict(list)
    for slot, param, grad in zip(gathered.slots, gathered.params, gathered.grads):
        if scale is not None:
            grad = widened(dense(param, grad))
            grad = grad / scale.astype(grad.dtype)
        by_norm[_norm_key(groups[slot.group])].append((param, grad))
    # A clip is called even with no parameters, since other ranks may be waiting for it.
    to_call = {_norm_key(g): g["grad_clip"] for g, clip in zip(groups, clips) if clip is None}
    for key, clip in to_call.items():
        if clip is not None:
            by_norm[key] = _call_clip(clip, by_norm[key], keep_overflow)
    grads = {id(param): grad for members in by_norm.values() for param, grad in members}
    return [grads.get(id(param)) for param in gathered.params]


def overflows(pairs: ParamsGrads) -> bool:
    """Returns whether the gradients' norm is not finite, as the kernels decide it."""
    total = 0.0
    for param, grad in pairs:
        grad = dist_tensors.whole(dense(param, grad))
        if 0 not in grad.shape:
            total += compat.item(widened(grad).square().sum())
    return not total <= float(np.finfo("float32").max)


def _call_clip(clip: GradientClipBase, pairs: ParamsGrads, keep_overflow: bool) -> ParamsGrads:
    # Paddle's clips can count on half-precision arithmetic only on a GPU.
    pairs = [(p, grad if grad.place.is_gpu_place() else widened(grad)) for p, grad in pairs]
    if not keep_overflow or hasattr(clip, "clip_norm"):
        return clip(pairs)
    # A clip by value would turn inf into a number. Zero times inf marks the place with NaN.
    pairs = [(param, dense(param, grad)) for param, grad in pairs]
    marks = {id(param): grad * 0 for param, grad in pairs}
    return [(param, grad + marks[id(param)]) for param, grad in clip(pairs)]
