"""A step in Paddle ops, for devices that have no kernel of ours.

Scalars are worked out on the host, so a step waits for the device several times.
"""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np
import paddle
from paddle import Tensor

from .. import rules
from ..paddle_api import compat
from ..paddle_api.compat import scaled
from ..request import Batch, ClipKind, Stage, State, TensorSum, Update
from ..rules.blocks import block_sizes, spread_blocks, sum_blocks
from . import formats
from .base import Backend
from .bits import Noise


class Composite(Backend):
    def buffer(self, name: str, size: int, batch: Batch, place: compat.Place) -> Tensor:
        # Not every device has float64; only a collective needs the sums there.
        return compat.from_numpy(np.zeros(size), "float64", place if batch.exchange else "cpu")

    def run_stages(self, batch: Batch, sums: Tensor, first: Stage, last: Stage) -> None:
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
                if update.settings.matrices:
                    tensor.take_directed(stages)
                    continue
                if Stage.COUNT in stages:
                    tensor.count()
                if Stage.NORM in stages:
                    tensor.measure_layer()
                if Stage.APPLY in stages:
                    tensor.apply()
                block_sums += update.settings.block_count
        compat.overwrite(sums, compat.from_numpy(host, "float64", sums.place))


def _unpadded(update: Update) -> Update:
    param, grad, state, settings = update
    if not settings.padding:
        return update
    size = param.shape[0] - settings.padding
    sizes = {role: shape[0] for role, (_, shape) in settings.specs([size]).items()}
    state = {role: compat.flat_view(tensor, 0, sizes[role]) for role, tensor in state.items()}
    return Update(
        compat.flat_view(param, 0, size), compat.flat_view(grad, 0, size), state, settings
    )


def _sum_of_squares(x: Tensor) -> float:
    """Scaled by the peak, so that it neither overflows nor vanishes in float32."""
    peak = x.abs().max().item()
    if not 1e-37 < peak < math.inf:
        return compat.long_sum(x * x).item()
    return compat.long_sum((x / paddle.full_like(x, peak)).square()).item() * peak * peak


def _unscale(batch: Batch) -> float:
    return 1.0 if batch.loss_scale is None else 1 / batch.loss_scale.item()


def _measure(batch: Batch, sums: np.ndarray) -> None:
    for index, update in enumerate(map(_unpadded, batch.updates)):
        grad = update.grad
        squares = 0 if 0 in grad.shape else _sum_of_squares(compat.cast(grad, update.settings.real))
        sums[batch.index_of(TensorSum.GRAD_SQUARES, index)] = squares
        sums[Batch.CLIP_TOTALS + update.settings.clip.group] += squares


def _decide(batch: Batch, sums: np.ndarray) -> None:
    total = sums[Batch.CLIP_TOTALS : Batch.CLIP_TOTALS + batch.clip_groups].sum()
    finite = total * _unscale(batch) ** 2 <= np.finfo("float32").max
    overflow = batch.found_inf is not None and batch.found_inf.item()
    sums[Batch.GRAD_NORM] = math.sqrt(total) * _unscale(batch)
    sums[Batch.SKIPPED] = overflow or (batch.skip_nonfinite and not finite)


class _TensorStep:
    """One tensor's part of a step. The symbols are those of custom_ops/core/rules.h."""

    def __init__(self, batch: Batch, sums: np.ndarray, index: int, block_sums: int) -> None:
        self.batch, self.sums, self.index = batch, sums, index
        self.param, self.grad, self.stored, self.settings = _unpadded(batch.updates[index])
        self.rule = rules.BY_NUMBER[self.settings.rule]
        self.block_sums = sums[block_sums : block_sums + self.settings.block_count]
        self.empty = 0 in self.param.shape
        self.place = compat.place_of(self.param)
        self.t = self.stored["step"].item() + 1
        self.rate = batch.rate if batch.device_rate is None else batch.device_rate.item()

    def at(self, kind: TensorSum) -> int:
        return self.batch.index_of(kind, self.index)

    def fetch(self, role: str) -> Tensor | None:
        return compat.moved(self.stored[role], self.place) if role in self.stored else None

    def old_state(self, for_blocks: bool) -> State:
        names = [buffer.name for buffer in self.settings.buffers if buffer.for_blocks == for_blocks]
        real = self.settings.real
        return {
            n: formats.decode_moment(self.fetch(n), self.fetch(f"{n}_scale"), real) for n in names
        }

    @cached_property
    def w(self) -> Tensor:
        return formats.decode_weight(self.param.detach(), self.fetch("master"))

    @cached_property
    def g(self) -> Tensor:
        s, clip, scale = self.settings, self.settings.clip, _unscale(self.batch)
        if clip.kind in (ClipKind.GLOBAL_NORM, ClipKind.NORM):
            own, shared = self.at(TensorSum.GRAD_SQUARES), Batch.CLIP_TOTALS + clip.group
            norm = math.sqrt(self.sums[own if clip.kind is ClipKind.NORM else shared]) * scale
            scale *= 1 if norm <= clip.high else clip.high / norm
        g = scaled(compat.cast(self.grad, s.real), scale)
        if clip.kind is ClipKind.VALUE:
            low, high = (scaled(paddle.ones_like(g), end) for end in (clip.low, clip.high))
            g = paddle.where(g < low, low, paddle.where(g > high, high, g))
        g = g if s.grad_factor == 1 else scaled(g, s.grad_factor)
        if s.l1 or s.l2:
            g = g + scaled(self.w, s.l2) + scaled(paddle.sign(self.w), s.l1)
        return g

    @cached_property
    def state(self) -> State:
        return self.rule.advance(self.g, self.old_state(False), self.settings.constants)

    @cached_property
    def block_state_and_factors(self) -> tuple[State, Tensor]:
        s = self.settings
        assert s.blocks is not None
        means = self.block_sums / block_sizes(s.blocks, s.total_size)
        means = compat.from_numpy(means, s.real, self.place)
        return self.rule.advance_blocks(means, self.old_state(True), s.constants, self.t)

    @cached_property
    def agreeing(self) -> Tensor:
        return paddle.sign(self.state[self.settings.buffers[0].name]) * paddle.sign(self.g) > 0

    @cached_property
    def u(self) -> Tensor:
        s = self.settings
        r = self.rule.direction(self.g, self.state, s.constants, self.t)
        if s.blocks:
            r = r * spread_blocks(self.block_state_and_factors[1], s.blocks, s.lines, list(r.shape))
        if s.caution:
            mean = self.sums[self.at(TensorSum.AGREEING)] / s.total_size
            r = paddle.where(self.agreeing, scaled(r, 1 / max(mean, 1e-3)), paddle.zeros_like(r))
        decay = s.weight_decay * self.rate / s.peak_rate if s.peak_rate else s.weight_decay
        return r + scaled(self.w, decay)

    def count(self) -> None:
        s = self.settings
        if s.caution and not self.empty:
            self.sums[self.at(TensorSum.AGREEING)] = self.agreeing.astype("int64").sum().item()
        if s.blocks and not self.empty:
            self.block_sums[:] = sum_blocks(self.g * self.g, s.blocks, s.lines)

    def measure_layer(self) -> None:
        if self.settings.adapt and not self.empty:
            self.sums[self.at(TensorSum.WEIGHT_SQUARES)] = _sum_of_squares(self.w)
            self.sums[self.at(TensorSum.UPDATE_SQUARES)] = _sum_of_squares(self.u)

    def apply(self) -> None:
        s, trust = self.settings, 1.0
        if s.adapt:
            squares = (TensorSum.WEIGHT_SQUARES, TensorSum.UPDATE_SQUARES)
            weight_norm, update_norm = (math.sqrt(self.sums[self.at(kind)]) for kind in squares)
            trust = self.rule.trust_ratio(weight_norm, update_norm, s.constants)
        self.sums[self.at(TensorSum.TRUST_RATIO)] = trust
        values = {} if self.empty else self.state
        values = values | (self.block_state_and_factors[0] if s.blocks else {})
        change = None if self.empty else scaled(self.u, self.rate * s.rate_scale * trust)
        self.store_state(values)
        self.store_step(change)

    def take_directed(self, stages: range) -> None:
        """As in custom_ops/core/rules/muon.h."""
        s, direction = self.settings, self.stored.get("direction")
        if direction is not None and Stage.NORM in stages:
            r = self.rule.direction(self.g, self.state, s.constants, self.t)
            compat.overwrite(direction, r.astype(direction.dtype))
            self.store_state(self.state)
        if direction is not None and Stage.APPLY in stages:
            r = compat.cast(direction, s.real).reshape(self.w.shape)
            self.store_step(scaled(r + scaled(self.w, s.weight_decay), self.rate * s.rate_scale))

    def store_state(self, values: State) -> None:
        for stream, (name, *_) in enumerate(self.settings.buffers, 1):
            if name in values:
                dtype = compat.dtype_name(self.stored[name])
                noise = Noise(self.settings, self.t, stream)
                self.store(
                    (name, f"{name}_scale"), formats.encode_moment(values[name], dtype, noise)
                )

    def store_step(self, change: Tensor | None) -> None:
        if change is not None:
            noise = Noise(self.settings, self.t, 0)
            new = formats.encode_weight(self.w - change, self.settings.weights, noise)
            self.store(("param", "master"), new)
        self.store(("step",), (self.stored["step"] + 1,))

    def store(self, roles: tuple[str, ...], tensors: tuple[Tensor | None, ...]) -> None:
        for role, tensor in zip(roles, tensors):
            if tensor is not None:
                compat.overwrite(self.param if role == "param" else self.stored[role], tensor)
