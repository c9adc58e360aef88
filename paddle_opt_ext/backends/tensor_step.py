"""One tensor's part of a composite step. The symbols are those of custom_ops/core/rules.h."""

from __future__ import annotations

import math
from functools import cached_property, partial
from typing import NamedTuple, cast

import paddle
from paddle import Tensor

from .. import formats, rules
from ..common.request import Batch, ClipKind, Stage, State, TensorSum, Update, scale_role
from ..formats.bits import Noise
from ..formats.moments import decode_moment, encode_moment
from ..paddle_api import compat
from ..paddle_api.compat import scalar_like, scaled
from ..rules.base import Scalars, WithBlocks, WithTrustRatio
from ..rules.blocks import block_sizes, spread_blocks, sum_blocks

_LEAST_AGREEING = 1e-3  # the share that caution divides by, at least


class HostNumbers(NamedTuple):
    """What the host knows of one parameter in a step."""

    step: int  # t, counted from 1
    rate: float  # the optimizer's, before the parameter's own factors
    grad_scale: float  # undoes the loss scale, and applies a clip by norm


def without_padding(update: Update) -> Update:
    """Returns views that leave out the unused end of a wrapper's slice."""
    param, grad, state, settings = update
    if not settings.padding:
        return update
    size = param.shape[0] - settings.padding
    specs = settings.specs([size]) | {"direction": (settings.real, [size])}
    views = {role: compat.flat_view(t, 0, specs[role][1][0]) for role, t in state.items()}
    return Update(
        compat.flat_view(param, 0, size), compat.flat_view(grad, 0, size), views, settings
    )


def full_weight(update: Update) -> Tensor:
    """Returns the weight at the precision of the arithmetic."""
    param, master = update.param.detach(), update.state.get("master")
    flat_master = None if master is None else compat.moved(master, param.place).reshape([-1])
    flat = formats.weight_format(update.settings.weights).decode(param.reshape([-1]), flat_master)
    return flat.reshape(param.shape)


def sum_of_squares(x: Tensor) -> Tensor:
    """Returns it as a float64 scalar, scaled by the peak so that float32 does not overflow."""
    peak = x.abs().max()
    is_usable = paddle.logical_and(peak > scalar_like(peak, 1e-37), paddle.isfinite(peak))
    unit = paddle.where(is_usable, peak, paddle.ones_like(peak))
    total = compat.cast(compat.long_sum((x / unit).square()), "float64")
    unit = compat.cast(unit, "float64")
    return total * unit * unit


def write_sums(sums: Tensor, begin: int, values: Tensor) -> None:
    end = begin + math.prod(values.shape)
    compat.overwrite(compat.flat_view(sums, begin, end), compat.cast(values, "float64"))


class TensorStep:
    """Each quantity is a property, worked out when a stage first needs it."""

    def __init__(
        self, batch: Batch, sums: Tensor, row: int, block_sums_at: int, numbers: HostNumbers
    ) -> None:
        self.batch = batch
        self.sums = sums
        self.row = row
        self.block_sums_at = block_sums_at
        self.numbers = numbers
        self.update = without_padding(batch.updates[row])
        self.param, self.grad, self.stored, self.settings = self.update
        self.rule = rules.rule_numbered(self.settings.rule)
        self.weight_format = formats.weight_format(self.settings.weights)
        own_rate = numbers.rate * self.settings.rate_scale
        self.scalars = Scalars(self.settings.constants, numbers.step, own_rate)
        self.is_empty = 0 in self.param.shape
        self.place = compat.place_of(self.param)

    def run(self, stages: range) -> None:
        if self.settings.matrices:
            self._run_muons_passes(stages)
            return
        if Stage.COUNT in stages and not self.is_empty:
            self._count()
        if Stage.NORM in stages and self.settings.adapt and not self.is_empty:
            self._write(TensorSum.WEIGHT_SQUARES, sum_of_squares(self.w))
            self._write(TensorSum.UPDATE_SQUARES, sum_of_squares(self.u))
        if Stage.APPLY in stages:
            self._apply()

    def _count(self) -> None:
        settings = self.settings
        if settings.caution:
            self._write(TensorSum.AGREEING, self.agreeing.astype("int64").sum())
        if settings.blocks:
            squares = sum_blocks(self.g * self.g, settings.blocks, settings.lines)
            write_sums(self.sums, self.block_sums_at, squares)

    def _apply(self) -> None:
        # All is worked out from the old state before any of it is overwritten.
        step_size = self._step_size()
        new_state: State = {}
        change = None
        if self.settings.blocks:
            new_state |= self.block_state
        if not self.is_empty:
            new_state |= self.state_and_direction[0]
            change = self.u * compat.cast(step_size, self.settings.real)
        self._store_state(new_state)
        self._finish(change)

    def _run_muons_passes(self, stages: range) -> None:
        """As in custom_ops/core/rules/muon.h. Outside a wave there is no direction yet."""
        direction = self.stored.get("direction")
        if direction is None:
            return
        if self.is_empty:
            if Stage.APPLY in stages:
                self._finish(None)
            return
        if Stage.NORM in stages:
            new_state, proposed = self.state_and_direction
            compat.overwrite(direction, proposed)
            self._store_state(new_state)
        if Stage.APPLY in stages:
            r = direction.reshape(self.w.shape)
            u = r + scaled(self.w, self.settings.weight_decay)
            self._finish(scaled(u, self.scalars.rate))

    # The quantities.

    @cached_property
    def w(self) -> Tensor:
        return full_weight(self.update)

    @cached_property
    def g(self) -> Tensor:
        """The gradient, unscaled, clipped and regularized."""
        settings, clip = self.settings, self.settings.clip
        g = scaled(compat.cast(self.grad, settings.real), self.numbers.grad_scale)
        if clip.kind is ClipKind.VALUE:  # not paddle.clip, which would lose a NaN
            low, high = (scaled(paddle.ones_like(g), end) for end in (clip.low, clip.high))
            g = paddle.where(g < low, low, paddle.where(g > high, high, g))
        if settings.grad_factor != 1:
            g = scaled(g, settings.grad_factor)
        if settings.l1 or settings.l2:
            g = g + scaled(self.w, settings.l2) + scaled(paddle.sign(self.w), settings.l1)
        return g

    @cached_property
    def state_and_direction(self) -> tuple[State, Tensor]:
        """The new values of the buffers that have one for each element, and r."""
        return self.rule.update(self.g, self._old_state(for_blocks=False), self.scalars)

    @cached_property
    def block_state(self) -> State:
        """The new values of the buffers that have one for each block."""
        settings = self.settings
        assert settings.blocks is not None
        squares = self._read_sums(self.block_sums_at, settings.block_count)
        sizes = block_sizes(settings.blocks, settings.total_size, self.place)
        means = compat.cast(squares / sizes, settings.real)
        old = self._old_state(for_blocks=True)
        return cast(WithBlocks, self.rule).advance_blocks(means, old, self.scalars)

    @cached_property
    def agreeing(self) -> Tensor:
        """Where the new momentum, or else the direction, has the gradient's sign."""
        new_state, r = self.state_and_direction
        compared = new_state[self.rule.caution_buffer] if self.rule.caution_buffer else r
        return paddle.sign(compared) * paddle.sign(self.g) > 0

    @cached_property
    def u(self) -> Tensor:
        """The direction together with the decay."""
        settings = self.settings
        _, r = self.state_and_direction
        if settings.blocks:
            spread = partial(
                spread_blocks, blocks=settings.blocks, lines=settings.lines, shape=list(r.shape)
            )
            r = r * cast(WithBlocks, self.rule).factor(self.block_state, self.scalars, spread)
        if settings.caution:
            r = paddle.where(self.agreeing, r * self._caution_factor(), paddle.zeros_like(r))
        decay = settings.weight_decay
        if settings.peak_rate:
            decay = decay * self.numbers.rate / settings.peak_rate
        if self.rule.applies_rate:
            decay *= self.scalars.rate
        return r + scaled(self.w, decay)

    def _caution_factor(self) -> Tensor:
        count = self._read(TensorSum.AGREEING)
        share = count / scalar_like(count, self.settings.total_size)
        share = share.maximum(scalar_like(share, _LEAST_AGREEING))
        return compat.cast(share.reciprocal(), self.settings.real)

    def _step_size(self) -> Tensor:
        """Returns the factor on u as a float64 scalar, and writes the trust ratio in it."""
        trust = compat.full([], 1.0, "float64", self.place)
        if self.settings.adapt:
            weight_norm = self._read(TensorSum.WEIGHT_SQUARES).sqrt()
            update_norm = self._read(TensorSum.UPDATE_SQUARES).sqrt()
            rule = cast(WithTrustRatio, self.rule)
            trust = rule.trust_ratio(weight_norm, update_norm, self.scalars)
        self._write(TensorSum.TRUST_RATIO, trust)
        return trust if self.rule.applies_rate else scaled(trust, self.scalars.rate)

    # Loading and storing.

    def _read(self, kind: TensorSum) -> Tensor:
        return self._read_sums(self.batch.index_of(kind, self.row), 1).reshape([])

    def _read_sums(self, begin: int, count: int) -> Tensor:
        return compat.moved(compat.flat_view(self.sums, begin, begin + count), self.place)

    def _write(self, kind: TensorSum, value: Tensor) -> None:
        write_sums(self.sums, self.batch.index_of(kind, self.row), value)

    def _fetch(self, role: str) -> Tensor | None:
        """Returns a state tensor on the parameter's device, where offloaded ones are not."""
        return compat.moved(self.stored[role], self.place) if role in self.stored else None

    def _old_state(self, for_blocks: bool) -> State:
        old = {}
        for buffer in self.settings.buffers:
            if buffer.for_blocks == for_blocks:
                stored, scales = self._fetch(buffer.name), self._fetch(scale_role(buffer.name))
                old[buffer.name] = decode_moment(stored, scales)
        return old

    @cached_property
    def _noise(self) -> Noise:
        return Noise(self.settings, self.numbers.step, math.prod(self.param.shape), self.place)

    def _store_state(self, values: State) -> None:
        for stream, buffer in enumerate(self.settings.buffers, 1):
            if buffer.name not in values:
                continue
            target = self.stored[buffer.name]
            dtype = compat.dtype_name(target)
            flat = values[buffer.name].reshape([-1])
            stored, scales = encode_moment(flat, dtype, self._noise, stream)
            compat.overwrite(target, stored)
            if scales is not None:
                compat.overwrite(self.stored[scale_role(buffer.name)], scales)

    def _finish(self, change: Tensor | None) -> None:
        """Subtracts the change from the weight, and counts the step."""
        if change is not None:
            flat = (self.w - change).reshape([-1])
            param, master = self.weight_format.encode(flat, self._noise)
            if self.batch.tracks:
                kept = self.weight_format.decode(param, master) - self.w.reshape([-1])
                self._write(TensorSum.TRACKED_CHANGE, sum_of_squares(kept))
            compat.overwrite(self.param, param)
            if master is not None:
                compat.overwrite(self.stored["master"], master)
        count = self.stored["step"]
        compat.overwrite(count, scalar_like(count, self.numbers.step))
