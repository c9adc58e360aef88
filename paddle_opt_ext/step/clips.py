"""Gradient clips: which ones the kernels apply themselves."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor
from paddle.nn.clip import GradientClipBase

from ..common.checks import by_value
from ..common.errors import Unsupported
from ..common.request import NO_CLIP, Batch, Clip, ClipKind
from ..distributed.adapter import Adapter
from ..distributed.topology import hybrid_group, leads
from ..rules.base import Group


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
            clip = clip._replace(group=numbers.setdefault(norm_key(group), len(numbers) + 1))
        clips.append(clip)
    return clips


def norm_key(group: Group) -> int:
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
