"""A step in Paddle ops, for devices that have no kernel of ours.

The host reads the device once in a step: after the gradients' norms are known, it takes them
together with the step counts, and decides whether to go on. All else stays on the device.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import paddle
from paddle import Tensor

from ..common.request import Batch, ClipKind, Stage, TensorSum, Update
from ..paddle_api import compat
from .base import Backend
from .tensor_step import (
    HostNumbers,
    TensorStep,
    full_weight,
    sum_of_squares,
    without_padding,
    write_sums,
)


class Composite(Backend):
    def __init__(self) -> None:
        super().__init__()
        # What the host has read in this step, by the id of each parameter's step count. It is empty
        # if the step is skipped. Muon's waves find their numbers here too.
        self._numbers: dict[int, HostNumbers] = {}

    def sums_for(self, batch: Batch, place: compat.Place) -> Tensor:
        return compat.zeros([batch.sums_size], "float64", place)

    def run_stages(self, batch: Batch, sums: Tensor, first: Stage, last: Stage) -> None:
        stages = range(first, last + 1)
        with paddle.amp.auto_cast(enable=False):
            if Stage.MEASURE in stages and batch.measure:
                _measure(batch, sums)
            if Stage.COUNT in stages:
                self._numbers = _decide(batch, sums)
            if last is Stage.APPLY and batch.tracks and batch.updates:
                _track_weights(batch, sums)
            if last is Stage.MEASURE or not self._numbers:
                return
            block_sums_at = batch.block_sums
            for row, update in enumerate(batch.updates):
                numbers = self._numbers[id(update.state["step"])]
                TensorStep(batch, sums, row, block_sums_at, numbers).run(stages)
                block_sums_at += update.settings.block_count


def _measure(batch: Batch, sums: Tensor) -> None:
    """Writes each gradient's sum of squares, and the total of each global clip."""
    if not batch.updates:
        return
    squares = [_squares(update, _raw_gradient, sums.place) for update in batch.updates]
    if batch.tracks:
        write_sums(sums, batch.index_of(TensorSum.TRACKED_GRADIENT), paddle.stack(squares))
    write_sums(sums, batch.index_of(TensorSum.GRAD_SQUARES), paddle.stack(squares))
    by_clip: dict[int, list[Tensor]] = {}
    for update, own in zip(batch.updates, squares):
        by_clip.setdefault(update.settings.clip.group, []).append(own)
    for clip_group, members in by_clip.items():
        write_sums(sums, Batch.CLIP_TOTALS + clip_group, compat.ordered_sum(paddle.stack(members)))


def _track_weights(batch: Batch, sums: Tensor) -> None:
    """Writes each weight's sum of squares, and a change of zero for as long as none is made."""
    squares = paddle.stack([_squares(update, full_weight, sums.place) for update in batch.updates])
    write_sums(sums, batch.index_of(TensorSum.TRACKED_WEIGHT), squares)
    write_sums(sums, batch.index_of(TensorSum.TRACKED_CHANGE), paddle.zeros_like(squares))


def _squares(update: Update, values_of: Callable[[Update], Tensor], place: compat.Place) -> Tensor:
    update = without_padding(update)
    if 0 in update.param.shape:
        return compat.zeros([], "float64", place)
    return compat.moved(sum_of_squares(values_of(update)), place)


def _raw_gradient(update: Update) -> Tensor:
    return compat.cast(update.grad, update.settings.real)


def _decide(batch: Batch, sums: Tensor) -> dict[int, HostNumbers]:
    """Writes the gradients' norm and whether the step is skipped, and returns what it has read."""
    scalars = {
        "loss_scale": batch.loss_scale,
        "found_inf": batch.found_inf,
        "rate": batch.device_rate,
    }
    given = {name: tensor for name, tensor in scalars.items() if tensor is not None}
    counts = [update.state["step"] for update in batch.updates]
    measured = compat.flat_view(sums, 0, batch.index_of(TensorSum.AGREEING))
    host_sums, *singles = _read_together([measured, *counts, *given.values()], sums.place)
    steps_taken = [int(each[0]) for each in singles[: len(counts)]]
    values = {name: float(each[0]) for name, each in zip(given, singles[len(counts) :])}

    unscale = 1 / values.get("loss_scale", 1.0)
    total = host_sums[Batch.CLIP_TOTALS : Batch.CLIP_TOTALS + batch.clip_groups].sum()
    is_finite = total * unscale**2 <= np.finfo("float32").max
    skipped = bool(values.get("found_inf")) or (batch.skip_nonfinite and not is_finite)
    grad_norm = math.sqrt(total) * unscale
    write_sums(sums, Batch.GRAD_NORM, compat.scalar_like(sums, grad_norm))
    write_sums(sums, Batch.SKIPPED, compat.scalar_like(sums, float(skipped)))
    if skipped:
        return {}

    rate = values.get("rate", batch.rate)
    return {
        id(count): HostNumbers(taken + 1, rate, _grad_scale(batch, host_sums, row, unscale))
        for row, (count, taken) in enumerate(zip(counts, steps_taken))
    }


def _read_together(tensors: list[Tensor], place: compat.Place) -> list[np.ndarray]:
    """Returns the values of small tensors in float64, with one wait for the device."""
    flat = [compat.moved(each, place).astype("float64").reshape([-1]) for each in tensors]
    ends = np.cumsum([each.shape[0] for each in flat])
    return np.split(compat.to_numpy(paddle.concat(flat)), ends[:-1])


def _grad_scale(batch: Batch, sums: np.ndarray, row: int, unscale: float) -> float:
    """Returns the factor that undoes the loss scale and applies a clip by norm."""
    clip = batch.table.settings[row].clip
    if clip.kind is ClipKind.GLOBAL_NORM:
        squares = sums[Batch.CLIP_TOTALS + clip.group]
    elif clip.kind is ClipKind.NORM:
        squares = sums[batch.index_of(TensorSum.GRAD_SQUARES, row)]
    else:
        return unscale
    norm = math.sqrt(squares) * unscale
    return unscale if norm <= clip.high else unscale * (clip.high / norm)
