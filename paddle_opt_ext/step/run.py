"""One step: gather the gradients, plan, run a backend, and report.

Most steps hand the tensors to the kernels as they are. The kernels check every one, and if they
refuse, nothing has changed. The step is then taken again with validation: state is created or
converted, unusual tensors are staged, and what is still wrong is reported. The first step always
has validation, and so does every step of a backend that cannot check cheaply, such as the
composite.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import paddle
import paddle.distributed as dist
from paddle import Tensor

from .. import backends
from ..common.errors import Unsupported
from ..common.interrupts import holding_back_interrupts
from ..common.request import NO_CLIP, Batch, Clip, Refused, Table
from ..distributed import dist_tensors
from ..distributed.exchange import add_up
from ..paddle_api import compat
from ..rules.base import Group, WithMatrices, WithTrustRatio
from ..state.inventory import Inventory
from ..state.key import PlanKey, attributes_of, read_key
from ..state.parameters import Slot
from . import unfused
from .clips import fused_clips, show_norms
from .gradients import ParamsGrads
from .matrices import frozen_flags, has_cut_matrices
from .plan import Gathered, Planner, StepPlan
from .report import JoinedReport, PendingReport, StepReport
from .staging import Stager


class _Conditions(NamedTuple):
    """What a step is given beside its tensors and its plan."""

    rate: float
    found_inf: Tensor | None  # a GradScaler's flag
    loss_scale: Tensor | None  # by which the gradients are still multiplied
    skip_nonfinite: bool
    has_raw_gradients: bool  # whether no clip or regularizer has been called on them


class Engine:
    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.lock = threading.RLock()  # for whoever reads or writes the state
        self.steps = 0  # skipped ones too
        self.loss_scale: Tensor | None = None  # for the next step to divide by
        self._config = inventory.config
        self._planner = Planner(inventory)
        # The nth bucket of every step has the same parameters, so its plan lasts.
        self._bucket_planners: list[Planner] = []
        self._backend: backends.Backend | None = None
        self._devices: set[tuple[int, int]] = set()
        self._place: compat.Place = None
        self._device_rate: Tensor | None = None
        self._rate_there: float | None = None
        self._report: PendingReport | JoinedReport | None = None

    @paddle.no_grad()
    def step(
        self,
        params: list[Tensor],
        grads: list[Tensor | None],
        groups: list[Group],
        rate: float,
        found_inf: Tensor | bool | None,
    ) -> None:
        """Updates the parameters that have a gradient, together with all other ranks."""
        loss_scale = self._take_loss_scale()
        skip_nonfinite = self._config.skip_nonfinite or loss_scale is not None
        gathered = self._gather(params, grads)
        # With skip_nonfinite, the sums of the step tell every rank of an overflow.
        flag = self._overflow_flag(found_inf, ask_other_ranks=not skip_nonfinite)
        conditions = _Conditions(rate, flag, loss_scale, skip_nonfinite, has_raw_gradients=True)
        self._update(self._planner, gathered, groups, conditions)

    @paddle.no_grad()
    def step_some(
        self, params: list[Tensor], grads: list[Tensor | None], groups: list[Group], rate: float
    ) -> None:
        """Updates some of the pairs from `clip_ahead`. No other rank takes part."""
        planner = Planner(self.inventory, with_other_ranks=False)
        conditions = _Conditions(rate, None, None, skip_nonfinite=False, has_raw_gradients=True)
        self._update(planner, planner.gather(params, grads), groups, conditions)

    @paddle.no_grad()
    def step_bucket(
        self, number: int, params: list[Tensor], groups: list[Group], rate: float
    ) -> PendingReport:
        """Updates one bucket of `step_in_backward`, and returns its report."""
        if number == len(self._bucket_planners):
            self._bucket_planners.append(Planner(self.inventory, with_other_ranks=False))
        planner = self._bucket_planners[number]
        gathered = planner.gather(params, compat.gradients_of(params))
        conditions = _Conditions(rate, None, None, skip_nonfinite=False, has_raw_gradients=True)
        self._update(planner, gathered, groups, conditions)
        report = self.pending_report()
        if report.has_norm or self._config.algorithm.has(WithTrustRatio):
            return report._replace(sums=report.sums.clone())  # the next bucket overwrites them
        return report

    @property
    def steps_in_one_call(self) -> bool:
        """Whether the next step is known to update all its parameters or none."""
        has_waves = self._config.algorithm.has(WithMatrices)
        return self._backend is not None and self._backend.checks_cheaply and not has_waves

    @paddle.no_grad()
    def clip_ahead(
        self,
        params: list[Tensor],
        grads: list[Tensor | None],
        groups: list[Group],
        found_inf: Tensor | bool | None,
    ) -> ParamsGrads | None:
        """Begins a step that is taken one parameter at a time.

        Returns the parameters with their clipped gradients, or None if the step is skipped.
        """
        loss_scale = self._take_loss_scale()
        skip_nonfinite = self._config.skip_nonfinite or loss_scale is not None
        gathered = self._gather(params, grads)
        self._refuse_sums_across_ranks(gathered, groups)

        pairs = unfused.unscaled([*zip(gathered.params, gathered.grads)], loss_scale)
        clips = unfused.none_fused(groups)
        clipped = unfused.clipped(gathered.slots, pairs, groups, clips, skip_nonfinite)
        pairs = [(p, grad) for p, grad in zip(gathered.params, clipped) if grad is not None]
        if skip_nonfinite:
            flagged = _is_set(self._overflow_flag(found_inf, ask_other_ranks=False))
            found_inf = flagged or unfused.overflows(pairs)
        return None if _is_set(self._overflow_flag(found_inf, ask_other_ranks=True)) else pairs

    def report_only(self, skipped: bool) -> None:
        """Ends a step that was taken one parameter at a time."""
        self._report = PendingReport.without_sums(skipped)
        self.steps += 1

    def end_step_in_buckets(self, report: JoinedReport) -> None:
        self._report = report
        self.steps += 1

    def report(self) -> StepReport | None:
        if self._report is None:
            return None
        return self._report.read(with_trust_ratios=self._config.algorithm.has(WithTrustRatio))

    def skipped(self) -> Tensor:
        """Returns whether the last step was skipped, as a flag on the device."""
        return self.pending_report().skipped()

    def stepped_slots(self) -> Sequence[Slot]:
        """Returns the parameters that had a gradient in the last step."""
        return self._report.slots if self._report else []

    def pending_report(self) -> PendingReport:
        assert isinstance(self._report, PendingReport)
        return self._report

    def refresh_rate(self, rate: float) -> None:
        """Gives the next replay of a captured step that rate."""
        if self._device_rate is not None and rate != self._rate_there:
            self._device_rate.fill_(rate)
            self._rate_there = rate

    def workspace_bytes(self) -> int:
        plans = [planner.plan for planner in (self._planner, *self._bucket_planners)]
        of_backend = self._backend.buffer_bytes() if self._backend else 0
        return of_backend + sum(plan.waves.scratch_bytes() for plan in plans if plan)

    # Gather.

    def _take_loss_scale(self) -> Tensor | None:
        loss_scale, self.loss_scale = self.loss_scale, None
        return loss_scale

    def _gather(self, params: list[Tensor], grads: list[Tensor | None]) -> Gathered:
        inventory = self.inventory
        if not self.steps:  # fleet may have been set up, or experts marked, since it last looked
            inventory.look_again()
        gathered = self._planner.gather(*inventory.adapter.to_update(params, grads))
        released = inventory.adapter.released()
        if released:
            for slot, param in zip(gathered.slots, gathered.params):
                if slot.name in released:
                    master = inventory.store.get(slot)["master"]
                    compat.overwrite(param, master.astype(param.dtype))
        return gathered

    def _overflow_flag(
        self, found_inf: Tensor | bool | None, ask_other_ranks: bool
    ) -> Tensor | None:
        """Returns a GradScaler's flag as a tensor that stays on its device, or None."""
        if found_inf is None:
            return None
        rank_groups = []
        if ask_other_ranks and dist.get_world_size() > 1:
            rank_groups = self.inventory.adapter.norm_groups()
        if isinstance(found_inf, paddle.Tensor):
            flag = compat.cast(dist_tensors.whole(found_inf), "bool")
            if flag.shape not in ([], [1]):
                flag = flag.any()
        elif found_inf or rank_groups:
            flag = compat.full([1], bool(found_inf), "bool", compat.default_place())
        else:
            return None
        if not rank_groups:
            return flag
        return add_up(flag.astype("float32").reshape([1]), rank_groups) > 0

    def _refuse_sums_across_ranks(self, gathered: Gathered, groups: list[Group]) -> None:
        has_caution = any(group["caution"] for group in groups)
        has_sums = has_caution or self._config.algorithm.has(WithTrustRatio)
        has_blocks_or_sums = any(
            member.blocks or has_sums for member in self.inventory.members(gathered.slots)
        )
        if has_blocks_or_sums or has_cut_matrices(self.inventory):
            raise Unsupported(
                "a subclass that overrides Paddle's hooks steps one parameter at a time, which "
                "cannot add up blocks, trust ratios or caution across ranks, nor join matrices"
            )

    # Plan.

    def _update(
        self, planner: Planner, gathered: Gathered, groups: list[Group], conditions: _Conditions
    ) -> None:
        """Hands the tensors to the kernels as they are. If those refuse, validates and retries."""
        key = self._read_key(gathered, groups, fused_clips(groups, self.inventory.adapter))
        if not key.is_all_fused:
            grads, clips = _call_unfused(gathered, key, conditions)
            gathered = planner.gather(gathered.params, grads)
            key = self._read_key(gathered, groups, clips)
            conditions = conditions._replace(loss_scale=None, has_raw_gradients=False)

        if self.inventory.is_validated:
            try:
                plan = planner.plan_for(key, self._place)
                self._run(plan, plan.table(gathered, self.inventory.store), conditions)
                return
            except Refused:
                self.inventory.is_validated = False
        self._update_with_validation(planner, gathered, key, conditions)

    def _read_key(
        self, gathered: Gathered, groups: list[Group], clips: list[Clip | None]
    ) -> PlanKey:
        algorithm, revision = self._config.algorithm, self.inventory.revision
        key = read_key(algorithm, gathered.slots, gathered.attributes, revision, groups, clips)
        frozen = frozen_flags(self.inventory)
        return key._replace(frozen=frozen) if frozen else key

    def _update_with_validation(
        self, planner: Planner, gathered: Gathered, key: PlanKey, conditions: _Conditions
    ) -> None:
        inventory = self.inventory
        stager = Stager(self._config, gathered)
        slots = stager.slots
        if slots != key.slots:
            with_storage = gathered._replace(slots=slots, attributes=attributes_of(slots))
            key = self._read_key(with_storage, list(key.groups), list(key.clips))
        backend = self._choose_backend(gathered.params)
        if backend.is_capturing(self._place) and not all(slot.state for slot in slots):
            raise Unsupported("take one ordinary step before capturing, to create the state")

        for slot in slots:
            inventory.refresh_slot(slot)
        updates = []
        for slot, settings in zip(slots, inventory.settings_for(key)):
            state = inventory.store.ensure(slot, settings)
            updates.append(stager.stage(slot, state, settings, key.groups[slot.group]))
        table = Table.of(updates)

        try:
            # Creating state has changed the revision, and staging may have changed the settings.
            key = key._replace(revision=inventory.revision)
            plan = planner.plan_for(key, self._place, table.settings)
            self._run(plan, Table(table.columns, plan.settings), conditions)
        except Refused as refusal:
            where = f"parameter {slots[refusal.index].label}: " if refusal.index >= 0 else ""
            raise Unsupported(where + refusal.reason) from None
        stager.finish(was_skipped=lambda: _is_set(self.skipped()))
        inventory.is_validated = backend.checks_cheaply and not stager.was_needed

    def _choose_backend(self, params: list[Tensor]) -> backends.Backend:
        config = self._config
        places = [param.place for param in params if param._is_initialized()]
        if not places and self._backend is not None:
            return self._backend
        places = places or [compat.default_place()]
        devices = {compat.device_of(place) for place in places}
        if self._backend is None or devices != self._devices:
            backend = backends.choose(config.backend, devices, config.offload)
            if config.capturable and isinstance(backend, backends.Composite):
                raise Unsupported("capturable=True needs the fused kernels, which cannot run here")
            self._backend, self._devices, self._place = backend, devices, places[0]
            self._device_rate = None
        return self._backend

    # Run and report.

    def _run(self, plan: StepPlan, table: Table, conditions: _Conditions) -> None:
        if not plan.waves:
            self._run_passes(plan, table, conditions)
            return
        with holding_back_interrupts():  # Muon's step is many calls, where the others' is one
            self._run_passes(plan, table, conditions)

    def _run_passes(self, plan: StepPlan, table: Table, conditions: _Conditions) -> None:
        backend = self._backend
        assert backend is not None
        batch = Batch(
            table,
            conditions.rate,
            plan.clips,
            conditions.skip_nonfinite,
            device_rate=self._rate_on_device(backend, conditions.rate),
            found_inf=self._on_device(conditions.found_inf),
            loss_scale=self._on_device(conditions.loss_scale),
            exchange=plan.exchange,
        )
        self.inventory.is_fresh = False
        sums = backend.run(batch, self._place)
        plan.waves.run(backend, batch, sums)  # only Muon has any
        if self._config.offload:
            self._guard_pinned_state(backend, table)

        self._report = PendingReport.of(batch, sums, plan.key.slots, conditions.has_raw_gradients)
        self.steps += 1
        show_norms(plan.key.groups, batch, sums)

    def _guard_pinned_state(self, backend: backends.Backend, table: Table) -> None:
        """Lets the kernels finish first, since Paddle copies and reuses pinned memory at once."""
        place = self._place
        if backend.is_capturing(place):  # so the finalizer holds what the replays write
            weakref.finalize(self, lambda _: compat.wait_for_gpu(place), table).atexit = False
        else:
            compat.wait_for_gpu(place)

    def _on_device(self, scalar: Tensor | None) -> Tensor | None:
        return None if scalar is None else compat.moved(scalar, self._place)

    def _rate_on_device(self, backend: backends.Backend, rate: float) -> Tensor | None:
        """Returns the tensor from which a capturable step reads its rate, or None."""
        is_capturing = backend.is_capturing(self._place)
        if not self._config.capturable:
            if is_capturing:
                raise Unsupported("a CUDA graph would freeze the rate: pass capturable=True")
            return None
        if self._device_rate is None:
            self._device_rate, self._rate_there = compat.zeros([1], "float64", self._place), 0.0
        if not is_capturing:  # or every replay would write this rate again
            self.refresh_rate(rate)
        return self._device_rate


def _is_set(flag: Tensor | None) -> bool:
    return flag is not None and bool(compat.item(flag))


def _call_unfused(
    gathered: Gathered, key: PlanKey, conditions: _Conditions
) -> tuple[list[Tensor | None], list[Clip | None]]:
    """Unscales the gradients, and calls the clips and regularizers that the kernels do not know.

    Returns the new gradients, and each group's clip that is left to the kernels.
    """
    groups, clips = key.groups, key.clips
    if None in key.penalties.values():  # every clip must come before a regularizer is called
        clips = unfused.none_fused(groups)
    pairs = unfused.unscaled([*zip(gathered.params, gathered.grads)], conditions.loss_scale)
    grads = unfused.clipped(gathered.slots, pairs, groups, clips, conditions.skip_nonfinite)
    rows = zip(gathered.slots, gathered.params, grads, key.regularizers)
    grads = [
        unfused.regularized(param, grad, regularizer, groups[slot.group])
        for slot, param, grad, regularizer in rows
    ]
    return grads, [clip or NO_CLIP for clip in clips]
