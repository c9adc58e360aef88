"""The rules in Paddle ops, for devices that have no kernel of ours.

Scalars are worked out on the host, so a step waits for the device several times.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np
import paddle

from .. import compat, formats
from ..batch import Batch, Clip, Rule, Stage, TensorSum, Update
from ..blocks import block_sizes, spread_blocks, sum_blocks
from .base import Backend


class Composite(Backend):
    def buffer(self, name: str, size: int, batch: Batch, place: Any) -> Any:
        # Not every device has float64; only a collective needs the sums there.
        return compat.from_numpy(np.zeros(size), "float64", place if batch.exchange else "cpu")

    def run_stages(self, batch: Batch, sums: Any, first: Stage, last: Stage) -> None:
        host = sums.numpy().copy()
        stages = range(first, last + 1)
        with paddle.amp.auto_cast(enable=False):
            if Stage.MEASURE in stages and batch.measure:
                _measure(batch, host)
            if Stage.COUNT in stages:
                _decide(batch, host)
            block_sums = batch.block_sums
            for index, update in enumerate([] if host[Batch.SKIPPED] else batch.updates):
                tensor = _TensorStep(batch, host, index, block_sums)
                if Stage.COUNT in stages:
                    tensor.count()
                if Stage.NORM in stages:
                    tensor.measure_layer()
                if Stage.APPLY in stages:
                    tensor.apply()
                block_sums += update.settings.blocks
        compat.overwrite(sums, compat.from_numpy(host, "float64", sums.place))


def _sum_of_squares(x: Any) -> float:
    """Scaled by the peak, so that it neither overflows nor vanishes in float32."""
    peak = x.abs().max().item()
    if not 1e-37 < peak < math.inf:
        return compat.long_sum(x * x).item()
    return compat.long_sum((x / paddle.full_like(x, peak)).square()).item() * peak * peak


def _scaled(x: Any, factor: float) -> Any:
    """Paddle's own x * factor rounds the factor to float32, also for float64."""
    return x * compat.from_numpy(factor, compat.dtype_name(x), x.place)


def _unscale(batch: Batch) -> float:
    return 1.0 if batch.loss_scale is None else 1 / batch.loss_scale.item()


def _measure(batch: Batch, sums: Any) -> None:
    for index, update in enumerate(batch.updates):
        grad = update.grad
        squares = 0 if 0 in grad.shape else _sum_of_squares(compat.cast(grad, update.settings.real))
        sums[batch.index_of(TensorSum.GRAD_SQUARES, index)] = squares
        sums[Batch.CLIP_TOTALS + update.settings.clip_group] += squares


def _decide(batch: Batch, sums: Any) -> None:
    total = sums[Batch.CLIP_TOTALS : Batch.CLIP_TOTALS + batch.clip_groups].sum()
    overflow = batch.found_inf is not None and batch.found_inf.item()
    sums[Batch.GRAD_NORM] = math.sqrt(total) * _unscale(batch)
    sums[Batch.SKIPPED] = overflow or (batch.skip_nonfinite and not math.isfinite(total))


class _TensorStep:
    """One tensor's part of a step. The symbols are those of custom_ops/core/rules.h."""

    def __init__(self, batch: Batch, sums: Any, index: int, block_sums: int) -> None:
        self.batch, self.sums, self.index = batch, sums, index
        self.update: Update = batch.updates[index]
        self.settings = self.update.settings
        self.block_sums = sums[block_sums : block_sums + self.settings.blocks]
        self.empty = 0 in self.update.param.shape
        self.place = compat.place_of(self.update.param)
        self.t = self.update.step.item() + 1
        self.rate = batch.rate if batch.device_rate is None else batch.device_rate.item()

    def at(self, kind: TensorSum) -> int:
        return self.batch.index_of(kind, self.index)

    def stored(self, role: str) -> Any:
        tensor = getattr(self.update, role)
        return None if tensor is None else compat.moved(tensor, self.place)

    def moment(self, role: str) -> Any:
        scale = self.stored(f"{role}_scale")
        return formats.decode_moment(self.stored(role), scale, self.settings.real)

    @cached_property
    def w(self) -> Any:
        return formats.decode_weight(self.update.param.detach(), self.stored("master"))

    @cached_property
    def g(self) -> Any:
        s, scale = self.settings, _unscale(self.batch)
        if s.clip in (Clip.GLOBAL_NORM, Clip.NORM):
            own, shared = self.at(TensorSum.GRAD_SQUARES), Batch.CLIP_TOTALS + s.clip_group
            norm = math.sqrt(self.sums[own if s.clip is Clip.NORM else shared]) * scale
            scale *= 1 if norm <= s.clip_high else s.clip_high / norm
        g = _scaled(compat.cast(self.update.grad, s.real), scale)
        if s.clip is Clip.VALUE:
            low, high = (_scaled(paddle.ones_like(g), end) for end in (s.clip_low, s.clip_high))
            g = paddle.where(g < low, low, paddle.where(g > high, high, g))
        g = -g if s.maximize else g
        if s.l1 or s.l2:
            g = g + _scaled(self.w, s.l2) + _scaled(paddle.sign(self.w), s.l1)
        return g

    @cached_property
    def m(self) -> Any:
        beta1 = self.settings.beta1
        return _scaled(self.moment("moment1"), beta1) + _scaled(self.g, 1 - beta1)

    @cached_property
    def v(self) -> Any:
        s = self.settings
        if s.rule is Rule.ADAM_MINI:
            g_squared = compat.from_numpy(self.block_sums / block_sizes(s), s.real, self.place)
        else:
            g_squared = self.g * self.g
        return _scaled(self.moment("moment2"), s.beta2) + _scaled(g_squared, 1 - s.beta2)

    @cached_property
    def v_max(self) -> Any:
        if not self.settings.amsgrad:
            return self.v
        old = self.moment("moment2_max")
        return paddle.where(old > self.v, old, self.v)

    @cached_property
    def agreeing(self) -> Any:
        return paddle.sign(self.m) * paddle.sign(self.g) > 0

    @cached_property
    def u(self) -> Any:
        s = self.settings
        one = paddle.ones_like(self.v_max)
        denominator = _scaled(self.v_max.sqrt(), 1 / math.sqrt(1 - s.beta2**self.t))
        denominator = denominator + _scaled(one, max(s.epsilon, 1e-30))
        preconditioner = _scaled(one, 1 / (1 - s.beta1**self.t)) / denominator
        if s.rule is Rule.ADAM_MINI:
            preconditioner = spread_blocks(preconditioner, s, list(self.m.shape))
        r = self.m * preconditioner
        if s.caution:
            mean = self.sums[self.at(TensorSum.AGREEING)] / s.total_size
            r = paddle.where(self.agreeing, _scaled(r, 1 / max(mean, 1e-3)), paddle.zeros_like(r))
        decay = s.weight_decay * self.rate / s.peak_rate if s.peak_rate else s.weight_decay
        return r + _scaled(self.w, decay)

    def trust_ratio(self) -> float:
        s = self.settings
        weight_norm = math.sqrt(self.sums[self.at(TensorSum.WEIGHT_SQUARES)])
        update_norm = math.sqrt(self.sums[self.at(TensorSum.UPDATE_SQUARES)])
        if not s.adapt or weight_norm == 0 or update_norm == 0:
            return 1.0
        return min(min(max(weight_norm, s.norm_low), s.norm_high) / update_norm, s.trust_limit)

    def count(self) -> None:
        if self.settings.caution and not self.empty:
            self.sums[self.at(TensorSum.AGREEING)] = self.agreeing.astype("int64").sum().item()
        if self.settings.rule is Rule.ADAM_MINI and not self.empty:
            self.block_sums[:] = sum_blocks(self.g * self.g, self.settings)

    def measure_layer(self) -> None:
        if self.settings.adapt and not self.empty:
            self.sums[self.at(TensorSum.WEIGHT_SQUARES)] = _sum_of_squares(self.w)
            self.sums[self.at(TensorSum.UPDATE_SQUARES)] = _sum_of_squares(self.u)

    def apply(self) -> None:
        s, update = self.settings, self.update
        trust = self.sums[self.at(TensorSum.TRUST_RATIO)] = self.trust_ratio()
        new = {"step": update.step + 1}
        moments = {} if self.empty else {"moment1": self.m}
        if not self.empty or s.rule is Rule.ADAM_MINI:
            moments |= {"moment2": self.v} | ({"moment2_max": self.v_max} if s.amsgrad else {})
        for role, values in moments.items():
            dtype = compat.dtype_name(getattr(update, role))
            noise = formats.Noise(s.noise_key, self.t, role)
            new[role], new[f"{role}_scale"] = formats.encode_moment(values, dtype, noise)
        if not self.empty:
            w = self.w - _scaled(self.u, self.rate * s.rate_scale * trust)
            noise = formats.Noise(s.noise_key, self.t, "master")
            new["param"], new["master"] = formats.encode_weight(w, s.weights, noise)
        for role, tensor in new.items():
            if tensor is not None:
                compat.overwrite(getattr(update, role), tensor)
