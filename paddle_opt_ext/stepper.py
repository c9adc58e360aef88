"""One step, from (parameter, gradient) pairs to a backend."""

from __future__ import annotations

from itertools import compress
from typing import TYPE_CHECKING, Any

import paddle

from . import backends, compat, gradients, options
from .batch import Batch, Clip, Moments, Refused, Rule, Settings, Update, Updates, Weights
from .distributed import shards, wrappers
from .distributed.exchange import Exchange, Member
from .lineup import Lineup
from .parameters import Slot
from .planner import Options
from .report import PendingReport, StepReport
from .staging import Stager

if TYPE_CHECKING:
    from .optimizer import FusedOptimizer

_UNTRAINED = Settings(Rule.ADAMW, Weights.FLOAT32, Moments.FLOAT32, total_size=0)


class Stepper:
    """Holds nothing that a checkpoint needs.

    Most steps hand the tensors to the kernels as they are. The kernels check them, and if they
    refuse, which changes nothing, the step is taken again carefully: state is created or
    converted, unusual tensors are staged, and what is still wrong is reported.
    """

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self.optimizer = optimizer
        self.careful = True
        self.steps = 0  # skipped ones too
        self.backend: backends.Backend | None = None
        self._devices: set[tuple[int, int]] = set()
        self._place: Any = None
        self._lineup: Lineup | None = None
        self._exchange = Exchange()
        self._device_rate: Any = None
        self._pending: PendingReport | None = None
        self._updated: list[Slot] = []

    def report(self) -> StepReport | None:
        if self._pending is None:
            return None
        names = [slot.structured_name or slot.name for slot in self._updated]
        return self._pending.read(names if self.optimizer._rule is Rule.LAMB else None)

    @paddle.no_grad()
    def step(self, params: list[Any], grads: list[Any], from_paddles_pass: bool = False) -> None:
        """`from_paddles_pass`: Paddle has applied the regularizers, and any clip it could see."""
        optimizer = self.optimizer
        optimizer._settle_lent_state()
        loss_scale = optimizer._auxiliary_vars.pop("loss_scale", None)
        scaled = loss_scale is not None
        check = optimizer._skip_nonfinite or scaled
        lineup, grads = self._line_up(params, grads)
        if from_paddles_pass:
            groups = optimizer._planner.group_options(optimizer._hides_clip(), False)
        else:
            lineup, grads, groups, loss_scale = self._call_unfused(lineup, grads, loss_scale)

        def batch_of(updates: Updates, slots: list[Slot]) -> Batch:
            clips = [group.fused_clip for group in groups if group.fused_clip]
            by_norm = any(clip.clip in (Clip.GLOBAL_NORM, Clip.NORM) for clip in clips)
            return Batch(
                updates,
                rate=options.number("the learning rate", optimizer.get_lr()),
                clip_groups=1 + max([clip.clip_group for clip in clips], default=0),
                measure=check or by_norm,
                skip_nonfinite=check,
                device_rate=self._rate_on_device(),
                found_inf=self._found_inf(),
                loss_scale=None if loss_scale is None else compat.moved(loss_scale, self._place),
                exchange=self._exchange_for(slots, groups),
            )

        if not self.careful:
            try:
                self._run(batch_of(lineup.updates(grads, groups), lineup.slots), lineup.slots)
            except Refused:
                self.careful = True
        if self.careful:
            stager, self._lineup = Stager(), None
            slots, updates = self._stage(dict(zip(lineup.slots, grads)), groups, stager)
            try:
                self._run(batch_of(Updates.of(updates), slots), slots)
            except Refused as refusal:
                where = f"parameter {slots[refusal.index].label}: " if refusal.index >= 0 else ""
                raise ValueError(where + refusal.reason) from None
            stager.finish(was_skipped=lambda: bool(self._skipped()))
            assert self.backend is not None
            self.careful = stager.needed or not self.backend.checks_cheaply
        if scaled:
            optimizer._set_auxiliary_var("found_inf", self._skipped())

    def _skipped(self) -> Any:
        assert self._pending is not None
        return self._pending.sums[Batch.SKIPPED : Batch.SKIPPED + 1].astype("bool")

    def _run(self, batch: Batch, slots: list[Slot]) -> None:
        assert self.backend is not None
        self._pending = PendingReport.of(batch, self.backend.run(batch, self._place))
        self._updated = slots
        self.steps += 1

    def _line_up(self, params: list[Any], grads: list[Any]) -> tuple[Lineup, list[Any]]:
        active = [g is not None and not p.stop_gradient for p, g in zip(params, grads)]
        if not all(active):
            params, grads = list(compress(params, active)), list(compress(grads, active))
        if self._lineup is None or not self._lineup.holds(params):
            once_each = {id(pair[0]): pair for pair in zip(params, grads)}  # for tied weights
            params, grads = gradients.unzip(list(once_each.values()))
            self._lineup = Lineup(self.optimizer, params)
        return self._lineup, grads

    def _call_unfused(
        self, lineup: Lineup, grads: list[Any], loss_scale: Any
    ) -> tuple[Lineup, list[Any], list[Options], Any]:
        """Calls the clips and regularizers that the kernels do not know, in Paddle's order."""
        optimizer, regularizers = self.optimizer, lineup.column("regularizer")
        fuse = all(map(gradients.fused_regularizer, {optimizer.regularization, *regularizers}))
        groups = optimizer._planner.group_options(fuse, fuse)
        clips = {id(g.grad_clip): g.grad_clip for g in groups if g.fused_clip is None}
        if fuse and not clips:
            return lineup, grads, groups, loss_scale

        pairs = list(zip(lineup.params, grads))
        if loss_scale is not None:
            pairs = gradients.unscaled(pairs, loss_scale)
        each_clip = [groups[slot.group].grad_clip for slot in lineup.slots]
        check = optimizer._skip_nonfinite or loss_scale is not None
        pairs = gradients.call_clips(pairs, each_clip, list(clips.values()), check)
        clipped, pairs = {id(param): grad for param, grad in pairs}, []
        for slot, regularizer in zip(lineup.slots, regularizers):
            if (grad := clipped.get(id(slot.param))) is not None:
                to_call = None if fuse else regularizer or optimizer.regularization
                maximize = groups[slot.group].maximize
                pairs.append(
                    (slot.param, gradients.regularized(slot.param, grad, to_call, maximize))
                )
        return (*self._line_up(*gradients.unzip(pairs)), groups, None)

    def _stage(
        self, work: dict[Slot, Any], groups: list[Options], stager: Stager
    ) -> tuple[list[Slot], list[Update]]:
        optimizer = self.optimizer
        for slot, grad in work.items():
            if not isinstance(grad, paddle.Tensor):
                kind = type(grad).__name__
                raise TypeError(f"the gradient of parameter {slot.label} is a {kind}, not a tensor")
        slots = [s for s in work if compat.has_storage(s.param) and compat.has_storage(work[s])]
        stager.needed = len(slots) < len(work)
        self._choose_backend(slots)
        if self._is_capturing() and not all(slot.state for slot in slots):
            raise RuntimeError("take one ordinary step before capturing, to create the state")
        updates = []
        for slot in slots:
            group = groups[slot.group]
            state = optimizer._conform(slot, group)
            lazy, quantized = vars(group).get("lazy_mode"), optimizer._quantized.get(slot.name)
            updates.append(stager.stage(slot, work[slot], state, bool(lazy), quantized))
        return slots, updates

    def _choose_backend(self, slots: list[Slot]) -> None:
        optimizer = self.optimizer
        places = [slot.param.place for slot in slots if slot.param._is_initialized()]
        if not places and self.backend is not None:
            return
        places = places or [compat.default_place()]
        devices = {compat.device_of(place) for place in places}
        if self.backend is None or devices != self._devices:
            backend = backends.choose(optimizer._backend, devices)
            if optimizer._capturable and isinstance(backend, backends.Composite):
                raise RuntimeError(
                    "capturable=True needs the fused kernels, not the composite ones"
                )
            self.backend, self._devices, self._place = backend, devices, places[0]
            self._device_rate = None

    def _found_inf(self) -> Any:
        """GradScaler's flag, left on the device if it is there."""
        flag = self.optimizer._get_auxiliary_var("found_inf")
        if isinstance(flag, paddle.Tensor):
            flag = compat.cast(shards.whole(flag), "bool")
            return compat.moved(flag.any() if flag.shape not in ([], [1]) else flag, self._place)
        return compat.from_numpy([True], "bool", self._place) if flag else None

    def _is_capturing(self) -> bool:
        return self.backend is not None and self.backend.is_capturing(self._place)

    def _rate_on_device(self) -> Any:
        capturing = self._is_capturing()
        if not self.optimizer._capturable:
            if capturing:
                raise RuntimeError("a CUDA graph would freeze the rate: pass capturable=True")
            return None
        if self._device_rate is None:
            self._device_rate = compat.zeros([1], "float64", self._place)
        if not capturing:  # or every replay would write this rate again
            self.refresh_rate()
        return self._device_rate

    def refresh_rate(self) -> None:
        if self._device_rate is not None:
            self._device_rate.fill_(options.number("the learning rate", self.optimizer.get_lr()))

    def _exchange_for(self, slots: list[Slot], groups: list[Options]) -> Any:
        if paddle.distributed.get_world_size() < 2:
            return None
        optimizer, members = self.optimizer, []
        registered, planner = optimizer._registry.slots, optimizer._planner
        fused = wrappers.fuses_tensors(optimizer)
        on_mesh = any(slot.param.is_dist() for slot in registered)
        if (on_mesh and not fused) or wrappers.hybrid_group("model"):
            for slot in registered:
                shard = planner.inspect(slot) if self.careful or not slot.shard else slot.shard
                trained = not slot.param.stop_gradient
                members.append(
                    Member(
                        shard, planner.settings(slot, groups[slot.group]) if trained else _UNTRAINED
                    )
                )
        partitioned = fused or optimizer._parameter_list is not optimizer._own_parameter_list
        return self._exchange.for_step(members, slots, partitioned)
