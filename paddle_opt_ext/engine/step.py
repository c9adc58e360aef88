"""One step, from parameters and gradients to a backend."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from itertools import compress, repeat
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from .. import backends
from ..distributed import dist_tensors
from ..distributed.exchange import Exchange, Member
from ..distributed.topology import hybrid_group
from ..distributed.wrappers import Adapter
from ..paddle_api import compat
from ..request import Batch, Clip, Refused, Settings, SettingsColumn, Stage, State, Table
from ..rules.base import Group
from . import gradients
from .options import Config
from .parameters import Registry, Slot
from .report import PendingReport, StepReport
from .settings import settings_of, warn_of_idle_decay_function
from .staging import Stager
from .state import ColumnSource, StateStore


class _LastStep(NamedTuple):
    """What serves the next step too, if that has the same parameters and inputs."""

    params: list[Tensor]
    slots: list[Slot]
    attributes: list[dict[str, Any]]  # each parameter's __dict__
    inputs: list[Any] | None = None
    settings: SettingsColumn = SettingsColumn()
    sources: list[ColumnSource] = []  # noqa: RUF012


class Engine:
    """Most steps hand the tensors to the kernels as they are. The kernels check them, and if they
    refuse, which changes nothing, the step is taken again with validation: state is created or
    converted, unusual tensors are staged, and what is still wrong is reported.
    """

    def __init__(self, config: Config, registry: Registry, store: StateStore) -> None:
        self.config, self.registry, self.store = config, registry, store
        self.adapter = Adapter()
        self.validate = True  # whether the next step must
        self.steps = 0  # skipped ones too
        self.loss_scale: Tensor | None = None  # for the next step to divide by
        self.backend: backends.Backend | None = None
        self._devices: set[tuple[int, int]] = set()
        self._place: compat.Place = None
        self._last = _LastStep([], [], [])
        self._exchange = Exchange()
        self._device_rate: Tensor | None = None
        self._pending: PendingReport | None = None
        self._decay_checked = False

    # What the checkpoints share.

    def inspect(self, slot: Slot) -> None:
        """Takes note of the parameter's present dtype and layout."""
        quantized = slot.name in self.config.quantized
        slot.dtype = "float32" if quantized else compat.dtype_name(slot.param)
        slot.piece = self.adapter.piece_of(slot.param)

    def settings(self, slot: Slot, groups: Sequence[Group], clips: Sequence[Clip] = ()) -> Settings:
        if not self._decay_checked:  # not in the constructor, where the function may not work yet
            self._decay_checked = True
            warn_of_idle_decay_function(self.config.rule, self.registry.slots, groups)
        if not slot.dtype:
            self.inspect(slot)
        clip = clips[slot.group] if clips else Clip()
        return settings_of(slot, groups[slot.group], clip, self.config)

    def ensure_state(
        self, slot: Slot, groups: Sequence[Group], clips: Sequence[Clip] = ()
    ) -> State:
        self.inspect(slot)
        return self.store.ensure(slot, self.settings(slot, groups, clips))

    def local_slots(self, listed: Sequence[Tensor]) -> list[Slot]:
        """The slots whose state belongs on this rank, given the parameters that it steps."""
        registry = self.registry
        if self.adapter.fuses_tensors:
            return list(registry.stand_ins.values())
        slots = dict.fromkeys(map(registry.find, listed))
        slots |= {s: None for s in (*registry.slots, *registry.stand_ins.values()) if s.state}
        for slot in registry.stand_ins.values():
            slots.pop(slot.origin, None)  # type: ignore[arg-type]
        return [
            s for s in slots if not (s.flat or s.param.is_dist()) or compat.has_storage(s.param)
        ]

    # The step.

    @paddle.no_grad()
    def step(
        self,
        params: list[Tensor],
        grads: list[Tensor | None],
        groups: list[Group],
        rate: float,
        found_inf: Tensor | bool | None,
        partitioned: bool,
    ) -> None:
        """`partitioned`: a wrapper has dealt the parameters out among the ranks."""
        loss_scale, self.loss_scale = self.loss_scale, None
        check = self.config.skip_nonfinite or loss_scale is not None
        last, grads = self._with_gradients(params, grads)
        clips = list(filter(None, gradients.fused_clips(groups)))
        regularizers = self._regularizers(last, groups)
        if len(clips) < len(groups) or not all(map(gradients.fused_regularizer, set(regularizers))):
            pairs, clips = gradients.call_unfused(
                last.slots, grads, groups, regularizers, loss_scale, check
            )
            (last, grads), loss_scale = self._with_gradients(*gradients.unzip(pairs)), None
            regularizers = self._regularizers(last, groups)

        def run(table: Table, slots: list[Slot]) -> None:
            assert self.backend is not None
            batch = Batch(
                table,
                rate,
                clips,
                check,
                self._rate_on_device(rate),
                self._on_device(found_inf),
                None if loss_scale is None else compat.moved(loss_scale, self._place),
                self._exchange_for(slots, groups, clips, partitioned),
            )
            self._pending = PendingReport.of(batch, self.backend.run(batch, self._place), slots)
            self.steps += 1

        if not self.validate:
            try:
                return run(self._table(last, grads, groups, clips, regularizers), last.slots)
            except Refused:
                self.validate = True
        self._last = _LastStep([], [], [])
        stager = Stager(self.config)
        slots = stager.select(last.slots, grads)
        self._choose_backend(slots)
        assert self.backend is not None
        if self.backend.is_capturing(self._place) and not all(slot.state for slot in slots):
            raise RuntimeError("take one ordinary step before capturing, to create the state")
        updates = [
            stager.stage(s, self.ensure_state(s, groups, clips), groups[s.group]) for s in slots
        ]
        try:
            run(Table.of(updates), slots)
        except Refused as refusal:
            where = f"parameter {slots[refusal.index].label}: " if refusal.index >= 0 else ""
            raise ValueError(where + refusal.reason) from None
        stager.finish(was_skipped=lambda: bool(self.skipped()))
        self.validate = stager.needed or not self.backend.checks_cheaply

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
    ) -> tuple[_LastStep, list[Tensor]]:
        active = [g is not None and not p.stop_gradient for p, g in zip(params, grads)]
        if not all(active):
            params, grads = list(compress(params, active)), list(compress(grads, active))
        known = self._last.params
        if len(params) != len(known) or not all(map(operator.is_, params, known)):
            once_each = {id(pair[0]): pair for pair in zip(params, grads)}  # for tied weights
            params, grads = gradients.unzip(list(once_each.values()))
            slots = list(map(self.registry.find, params))
            attributes = [getattr((s.origin or s).param, "__dict__", {}) for s in slots]
            self._last = _LastStep(params, slots, attributes)
        return self._last, grads

    def _regularizers(self, last: _LastStep, groups: list[Group]) -> list[Any]:
        own = list(map(dict.get, last.attributes, repeat("regularizer")))
        shared = [gradients.shared_regularizer(self.config.rule, group) for group in groups]
        if not any(shared):
            return own
        return [each or shared[slot.group] for each, slot in zip(own, last.slots)]

    def _table(
        self,
        last: _LastStep,
        grads: list[Tensor],
        groups: list[Group],
        clips: list[Clip],
        regularizers: list[Any],
    ) -> Table:
        own = filter(None, map(dict.get, last.attributes, repeat("optimize_attr")))
        inputs = [
            (self.store.revision, groups, clips),
            list(map(dict.get, own, repeat("learning_rate"))),
            list(map(dict.get, last.attributes, repeat("need_clip"))),
            (regularizers, {r: gradients.fused_regularizer(r) for r in set(regularizers)}),
        ]
        if any(group["has_functions"] for group in groups):
            terms = self.config.rule.terms
            inputs.append([terms(slot.origin or slot, groups[slot.group]) for slot in last.slots])
        if inputs != last.inputs:
            settings = SettingsColumn(self.settings(slot, groups, clips) for slot in last.slots)
            sources = self.store.sources(last.slots, settings)
            self._last = last = last._replace(inputs=inputs, settings=settings, sources=sources)
        return Table([[*last.params], [*grads], *self.store.columns(last.sources)], last.settings)

    def _choose_backend(self, slots: list[Slot]) -> None:
        places = [slot.param.place for slot in slots if slot.param._is_initialized()]
        if not places and self.backend is not None:
            return
        places = places or [compat.default_place()]
        devices = {compat.device_of(place) for place in places}
        if self.backend is None or devices != self._devices:
            backend = backends.choose(self.config.backend, devices)
            if self.config.capturable and isinstance(backend, backends.Composite):
                raise RuntimeError("capturable=True needs the fused kernels, which cannot run here")
            self.backend, self._devices, self._place = backend, devices, places[0]
            self._device_rate = None

    def _on_device(self, flag: Tensor | bool | None) -> Tensor | None:
        """GradScaler's flag is left on the device if it is there."""
        if isinstance(flag, paddle.Tensor):
            flags = compat.cast(dist_tensors.whole(flag), "bool")
            return compat.moved(flags if flags.shape in ([], [1]) else flags.any(), self._place)
        return compat.from_numpy([True], "bool", self._place) if flag else None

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

    def _exchange_for(
        self, slots: list[Slot], groups: list[Group], clips: list[Clip], partitioned: bool
    ) -> Callable[[Batch, Stage, Tensor], None] | None:
        if paddle.distributed.get_world_size() < 2:
            return None
        members, fused = [], self.adapter.fuses_tensors
        on_mesh = any(slot.param.is_dist() for slot in self.registry.slots)
        for slot in self.registry.slots if (on_mesh and not fused) or hybrid_group("model") else ():
            if self.validate or not slot.dtype:
                self.inspect(slot)
            trained = not slot.param.stop_gradient
            members.append(
                Member(slot.piece, self.settings(slot, groups, clips) if trained else None)
            )
        return self._exchange.for_step(members, slots, partitioned or fused)
