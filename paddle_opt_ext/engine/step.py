"""One step, from parameters and gradients to a backend."""

from __future__ import annotations

import operator
import threading
from dataclasses import dataclass, field, replace
from itertools import compress, repeat
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from .. import backends
from ..checks import by_value
from ..distributed import dist_tensors
from ..distributed.adapter import Adapter
from ..distributed.exchange import Exchange, add_up
from ..paddle_api import compat
from ..request import (
    Batch,
    Clip,
    ClipKind,
    Refused,
    SettingsColumn,
    Table,
    TensorSum,
)
from ..rules.base import Group
from . import gradients
from .inventory import Inventory
from .options import Config
from .parameters import Registry, Slot
from .report import PendingReport, StepReport
from .staging import Stager
from .state import ColumnSource, StateStore


@dataclass
class _LastStep:
    """What serves the next step too, if that has the same parameters and inputs."""

    handed: list[Tensor] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # those of them that this rank updates
    slots: list[Slot] = field(default_factory=list)
    attributes: list[dict[str, Any]] = field(default_factory=list)  # each parameter's __dict__
    inputs: list[Any] | None = None
    settings: SettingsColumn = SettingsColumn()  # noqa: RUF009
    sources: list[ColumnSource] = field(default_factory=list)
    local_views: dist_tensors.LocalViews | None = None
    exchange: Exchange | None = None


class Engine(Inventory):
    """Most steps hand the tensors to the kernels as they are. The kernels check them, and if they
    refuse, which changes nothing, the step is taken again with validation: state is created or
    converted, unusual tensors are staged, and what is still wrong is reported.
    """

    def __init__(self, config: Config, registry: Registry, store: StateStore) -> None:
        super().__init__(config, registry, store)
        self.lock = threading.RLock()  # for whoever reads or writes the state
        self.is_fresh = True  # whether all state is still as it was created
        self.steps = 0  # skipped ones too
        self.loss_scale: Tensor | None = None  # for the next step to divide by
        self.backend: backends.Backend | None = None
        self._devices: set[tuple[int, int]] = set()
        self._place: compat.Place = None
        self._device_rate: Tensor | None = None
        self._pending: PendingReport | None = None

    def adapt(self, kind: type[Adapter], wrapper: object) -> None:
        self._last = _LastStep()
        super().adapt(kind, wrapper)

    @paddle.no_grad()
    def step(
        self,
        params: list[Tensor],
        grads: list[Tensor | None],
        groups: list[Group],
        rate: float,
        found_inf: Tensor | bool | None,
        alone: bool = False,
    ) -> None:
        """`alone`: these are some of the pairs from `prepare`, and no other rank takes part."""
        loss_scale, self.loss_scale = self.loss_scale, None
        check = not alone and (self.config.skip_nonfinite or loss_scale is not None)
        last, params, grads = (self._with_gradients if alone else self._begin)(params, grads)
        fused = gradients.fused_clips(groups, self.adapter)
        clips, regularizers = list(filter(None, fused)), self._regularizers(last, groups)
        raw = None not in fused and all(map(gradients.fused_regularizer, set(regularizers)))
        if not raw:
            pairs, clips = gradients.call_unfused(
                last.slots, [*zip(params, grads)], groups, fused, regularizers, loss_scale, check
            )
            (last, params, grads), loss_scale = self._with_gradients(*gradients.unzip(pairs)), None
            regularizers = self._regularizers(last, groups)
        # Not in `run`, which only some ranks may repeat. With `check` the sums tell every rank.
        flag = self._overflow_flag(found_inf, vote=not check)

        def run(table: Table, last: _LastStep) -> None:
            assert self.backend is not None
            moved = [x if x is None else compat.moved(x, self._place) for x in (flag, loss_scale)]
            batch = Batch(table, rate, clips, check, self._rate_on_device(rate), *moved)
            if dist.get_world_size() > 1 and not alone:
                self._connect(batch, last, groups)
            self.is_fresh = False
            sums = self.backend.run(batch, self._place)
            self._pending = PendingReport.of(batch, sums, last.slots, raw)
            self.steps += 1
            gradients.show_norms(groups, batch, sums)

        if not self.validate:
            try:
                return run(self._table(last, params, grads, groups, clips, regularizers), last)
            except Refused:
                self.validate = True
        self._last = _LastStep()
        stager = Stager(self.config)
        slots = stager.select(last.slots, params, grads)
        self._choose_backend(params)
        assert self.backend is not None
        if self.backend.is_capturing(self._place) and not all(slot.state for slot in slots):
            raise RuntimeError("take one ordinary step before capturing, to create the state")
        updates = [
            stager.stage(s, self.ensure_state(s, groups, clips), groups[s.group]) for s in slots
        ]
        try:
            run(Table.of(updates), _LastStep(slots=slots))
        except Refused as refusal:
            where = f"parameter {slots[refusal.index].label}: " if refusal.index >= 0 else ""
            raise ValueError(where + refusal.reason) from None
        stager.finish(was_skipped=lambda: bool(self.skipped()))
        self.validate = stager.needed or not self.backend.checks_cheaply

    def _begin(
        self, params: list[Tensor], grads: list[Tensor | None]
    ) -> tuple[_LastStep, list[Tensor], list[Tensor]]:
        if not self.steps:  # fleet may have been set up, or experts marked, since it last looked
            self.adapt(type(self.adapter), self.adapter.wrapper)
        last, params, grads = self._with_gradients(*self.adapter.to_update(params, grads))
        if released := self.adapter.released():
            for slot, param in zip(last.slots, params):
                if slot.name in released:
                    compat.overwrite(param, self.store.get(slot)["master"].astype(param.dtype))
        return last, params, grads

    @paddle.no_grad()
    def prepare(
        self,
        params: list[Tensor],
        grads: list[Tensor | None],
        groups: list[Group],
        found_inf: Tensor | bool | None,
    ) -> gradients.ParamsGrads | None:
        """For a step taken one parameter at a time: the clipped gradients, or None to skip it."""
        loss_scale, self.loss_scale = self.loss_scale, None
        check = self.config.skip_nonfinite or loss_scale is not None
        last, params, grads = self._begin(params, grads)
        has_sums = self.config.rule.has_trust_ratio or any(group["caution"] for group in groups)
        if any(member.blocks or has_sums for member in self.members(last.slots)):
            raise ValueError(
                "a subclass that overrides Paddle's hooks steps one parameter at a time, which "
                "cannot add up blocks, trust ratios or caution across ranks"
            )
        clips = [Clip() if group["grad_clip"] is None else None for group in groups]
        pairs, _ = gradients.call_unfused(
            last.slots,
            [*zip(params, grads)],
            groups,
            clips,
            [None] * len(params),
            loss_scale,
            check,
        )
        if check:
            found_inf = bool(self._overflow_flag(found_inf, False)) or gradients.overflows(pairs)
        return None if self._overflow_flag(found_inf, vote=True) else pairs

    def report_only(self, skipped: bool) -> None:
        sums = compat.from_numpy([skipped], "float64", compat.default_place())
        self._pending = PendingReport(sums, False, 1, [])
        self.steps += 1

    def skipped(self) -> Tensor:
        """Whether the last step was, as a flag on the device."""
        assert self._pending is not None
        return self._pending.sums[Batch.SKIPPED : Batch.SKIPPED + 1].astype("bool")

    def report(self) -> StepReport | None:
        return self._pending and self._pending.read(self.config.rule.has_trust_ratio)

    def refresh_rate(self, rate: float) -> None:
        if self._device_rate is not None:
            self._device_rate.fill_(rate)

    # Whatever can change is read at every step, but a column at a time, with `map`, which loops
    # in C. That halves the cost of a step on small tensors.

    def _with_gradients(
        self, params: list[Tensor], grads: list[Tensor | None]
    ) -> tuple[_LastStep, list[Tensor], list[Tensor]]:
        """Those that this rank updates, once each."""
        active = [g is not None and not p.stop_gradient for p, g in zip(params, grads)]
        if not all(active):
            params, grads = list(compress(params, active)), list(compress(grads, active))
        last = self._last
        if len(params) != len(last.handed) or not all(map(operator.is_, params, last.handed)):
            rows = {self.find(param): row for row, param in enumerate(params)}
            slots = [slot for slot in rows if slot.piece.held]
            if slots != last.slots:  # group-sharded stage 3 has new stand-ins at every step
                attributes = [getattr((s.origin or s).param, "__dict__", {}) for s in slots]
                last = _LastStep(slots=slots, attributes=attributes)
            self._last = last = replace(last, handed=params, rows=[rows[s] for s in slots])
        if len(last.rows) < len(params):
            params, grads = [params[row] for row in last.rows], [grads[row] for row in last.rows]
        return last, params, grads

    def _regularizers(self, last: _LastStep, groups: list[Group]) -> list[Any]:
        own = list(map(dict.get, last.attributes, repeat("regularizer")))
        shared = [gradients.shared_regularizer(self.config.rule, group) for group in groups]
        if not any(shared):
            return own
        return [each or shared[slot.group] for each, slot in zip(own, last.slots)]

    def _table(
        self,
        last: _LastStep,
        params: list[Tensor],
        grads: list[Tensor],
        groups: list[Group],
        clips: list[Clip],
        regularizers: list[Any],
    ) -> Table:
        own = filter(None, map(dict.get, last.attributes, repeat("optimize_attr")))
        rates = list(map(dict.get, own, repeat("learning_rate")))
        inputs = [
            (self.store.revision, groups, clips),
            rates if set(map(type, rates)) == {float} else list(map(by_value, rates)),
            list(map(dict.get, last.attributes, repeat("need_clip"))),
            (regularizers, {r: gradients.fused_regularizer(r) for r in set(regularizers)}),
        ]
        if any(group["has_functions"] for group in groups):
            terms = self.config.rule.terms
            inputs.append([terms(slot.origin or slot, groups[slot.group]) for slot in last.slots])
        if inputs != last.inputs:
            settings = SettingsColumn(self.settings(slot, groups, clips) for slot in last.slots)
            last.inputs, last.sources = None, self.store.sources(last.slots, settings)
            placements = [slot.piece.placements for slot in last.slots]
            last.local_views = dist_tensors.LocalViews(placements) if any(placements) else None
            last.settings, last.exchange, last.inputs = settings, None, inputs
        columns: list[Any] = [params, grads, *self.store.columns(last.sources)]
        return Table(last.local_views.of(columns) if last.local_views else columns, last.settings)

    def _choose_backend(self, params: list[Tensor]) -> None:
        places = [param.place for param in params if param._is_initialized()]
        if not places and self.backend is not None:
            return
        places = places or [compat.default_place()]
        devices = {compat.device_of(place) for place in places}
        if self.backend is None or devices != self._devices:
            backend = backends.choose(self.config.backend, devices, self.config.offload)
            if self.config.capturable and isinstance(backend, backends.Composite):
                raise RuntimeError("capturable=True needs the fused kernels, which cannot run here")
            self.backend, self._devices, self._place = backend, devices, places[0]
            self._device_rate = None

    def _overflow_flag(self, found_inf: Tensor | bool | None, vote: bool) -> Tensor | None:
        """A GradScaler's flag, left on its device. With `vote`, whether any rank's is set."""
        if found_inf is None:
            return None
        groups = self.adapter.norm_groups() if vote and dist.get_world_size() > 1 else []
        if isinstance(found_inf, paddle.Tensor):
            flag = compat.cast(dist_tensors.whole(found_inf), "bool")
            flag = flag if flag.shape in ([], [1]) else flag.any()
        elif found_inf or groups:
            flag = compat.from_numpy([found_inf], "bool", compat.default_place())
        else:
            return None
        return add_up(flag.astype("float32").reshape([1]), groups) > 0 if groups else flag

    def _rate_on_device(self, rate: float) -> Tensor | None:
        capturing = self.backend is not None and self.backend.is_capturing(self._place)
        if not self.config.capturable:
            if capturing:
                raise RuntimeError("a CUDA graph would freeze the rate: pass capturable=True")
            return None
        if self._device_rate is None:
            self._device_rate = compat.zeros([1], "float64", self._place)
        if not capturing:  # or every replay would write this rate again
            self.refresh_rate(rate)
        return self._device_rate

    def _connect(self, batch: Batch, last: _LastStep, groups: list[Group]) -> None:
        """Gives the batch its exchange."""
        if not (norm_groups := self.adapter.norm_groups()):
            return
        if last.exchange is None:
            wanted = {
                TensorSum.GRAD_SQUARES: any(clip.kind is ClipKind.NORM for clip in batch.clips),
                TensorSum.AGREEING: any(group["caution"] for group in groups),
                TensorSum.WEIGHT_SQUARES: self.config.rule.has_trust_ratio,
                TensorSum.UPDATE_SQUARES: self.config.rule.has_trust_ratio,
            }
            counted, needed = [s.piece.counted for s in last.slots], [*filter(wanted.get, wanted)]
            members = self.members(last.slots)
            last.exchange = Exchange(batch, counted, members, needed, norm_groups, self._place)
        batch.exchange = last.exchange
