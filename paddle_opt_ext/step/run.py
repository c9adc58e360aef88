"""One step: gather the gradients, plan, run a backend, and report.

Most steps hand the tensors to the kernels as they are. The kernels check every one, and if they
refuse, nothing has changed. The step is then taken again with validation: state is created or
converted, unusual tensors are staged, and what is still wrong is reported. The first step always
has validation, and so does every step of a backend that cannot check cheaply, such as the
composite.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from typing import Any, NamedTuple

import paddle
import paddle.distributed as dist
from paddle import Tensor

from .. import backends
from ..common.errors import Unsupported
from ..common.interrupts import holding_back_interrupts
from ..common.request import Batch, Refused, Table, TensorSum
from ..distributed import dist_tensors
from ..distributed.exchange import add_up
from ..paddle_api import compat
from ..paddle_api.optimizers import PaddleAttributes
from ..rules.base import Group, WithMatrices, WithTrustRatio
from ..state.inventory import Inventory
from ..state.settings import SettingsKey, read_key
from . import clips
from .cut_waves import has_cut_matrices
from .gradients import ParamsGrads
from .norms import PendingNorms, Tracker
from .plan import Gathered, Planner, StepPlan
from .report import PendingReport, StepReport, read_report
from .staging import Stager


class _Conditions(NamedTuple):
    """What a step is given beside its tensors and its plan."""

    rate: float
    found_inf: Tensor | None = None  # a GradScaler's flag
    loss_scale: Tensor | None = None  # by which the gradients are still multiplied
    skip_nonfinite: bool = False
    has_raw_gradients: bool = True  # whether no clip or regularizer has been called on them
    is_whole: bool = True  # or else a bucket, or a parameter that a subclass's hook steps


class Engine:
    """Takes an optimizer's steps, and keeps what lasts from one to the next."""

    def __init__(self, inventory: Inventory, attributes: PaddleAttributes) -> None:
        self.inventory = inventory
        self.lock = threading.RLock()  # for whoever reads or writes the state
        self.steps = 0  # skipped ones too
        self.loss_scale: Tensor | None = None  # for the next step to divide by
        self.reports: list[PendingReport] = []  # of the last step, or of each of its buckets
        self.tracks_once = False  # a logger's wish for the next step, whatever `track_norms` is
        self._tracker = Tracker(inventory)
        self._norms: PendingNorms | None = None  # of the last step
        self._attributes = attributes
        self._config = inventory.config
        self._planner = Planner(inventory, with_other_ranks=True)
        # The nth bucket of every step has the same parameters, so its plan lasts.
        self._bucket_planners: list[Planner] = []
        self._backend = backends.Backend()  # until a step has chosen one for its devices
        self._devices: set[tuple[int, int]] = set()
        self._place = compat.host_place()
        self._device_rate: Tensor | None = None
        self._rate_there: float | None = None

    def step(
        self,
        params: list[Tensor],
        grads: list[Tensor | None],
        groups: list[Group],
        rate: float,
        planner: Planner | None = None,
    ) -> None:
        """Updates the parameters that have a gradient, together with all other ranks.

        With a `planner` it takes only a part of a step, without other ranks or a GradScaler.
        """
        inventory, algorithm = self.inventory, self._config.algorithm
        if inventory.is_half_stepped:
            raise Unsupported(
                "an error ended the last step after it had moved some of the weights, which "
                "another step would move twice. Load the last checkpoint, to go on from there."
            )
        if planner is None:
            planner = self._planner
            gathered, conditions = self._gather_whole_step(params, grads, rate)
        else:
            gathered, conditions = planner.gather(params, grads), _Conditions(rate, is_whole=False)

        fused = clips.fused_clips(groups, inventory.adapter)
        key = read_key(algorithm, gathered.slots, gathered.attributes, groups, fused)
        is_unfused = None in fused or None in key.penalties.values()  # the kernels do not know one
        if self._tracker.is_on and (is_unfused or any(group.get("lazy_mode") for group in groups)):
            self._track_ahead(gathered, groups, conditions.loss_scale)
        if is_unfused:
            scale, keep_overflow = conditions.loss_scale, conditions.skip_nonfinite
            grads, fused = clips.call_unfused(gathered, key, scale, keep_overflow)
            gathered = planner.gather(gathered.params, grads)
            key = read_key(algorithm, gathered.slots, gathered.attributes, groups, fused)
            conditions = conditions._replace(loss_scale=None, has_raw_gradients=False)

        if inventory.is_validated:
            try:
                plan = planner.plan_for(key, self._place)
                state = inventory.store.columns(plan.sources)
                columns: list[Any] = [gathered.params, gathered.grads, *state]
                if plan.local_views is not None:
                    columns = plan.local_views.of(columns)
                self._run(plan, Table(columns, plan.settings), conditions)
                return
            except Refused:  # so nothing has changed
                inventory.is_validated = False
        self._validate_and_run(planner, gathered, key, conditions)

    def _gather_whole_step(
        self, params: list[Tensor], grads: list[Tensor | None], rate: float
    ) -> tuple[Gathered, _Conditions]:
        """Returns the tensors that this rank updates, and what a GradScaler has told us."""
        loss_scale, self.loss_scale = self.loss_scale, None
        inventory = self.inventory
        if not self.steps:  # fleet may have been set up, or experts marked, since it last looked
            inventory.look_again()
        adapter = inventory.adapter
        gathered = self._planner.gather(*adapter.to_update(params, grads))
        self.begin_tracking()
        if adapter.releases_weights and (released := adapter.released()):
            for slot, param in zip(gathered.slots, gathered.params):
                if slot.name in released:
                    master = inventory.store.get(slot)["master"]
                    compat.overwrite(param, master.astype(param.dtype))

        skip_nonfinite = self._config.skip_nonfinite or loss_scale is not None
        found_inf = self._attributes.found_inf
        if found_inf is not None:  # with skip_nonfinite, the step's sums tell the other ranks
            found_inf = self._overflow_flag(found_inf, ask_other_ranks=not skip_nonfinite)
        return gathered, _Conditions(rate, found_inf, loss_scale, skip_nonfinite)

    def _run(self, plan: StepPlan, table: Table, conditions: _Conditions) -> None:
        """Runs the backend's stages and Muon's waves, and keeps the sums for the report."""
        backend, place = self._backend, self._place
        batch = Batch(table, conditions.rate, plan.clips, conditions.skip_nonfinite)
        batch.tracks, batch.exchange = self._tracker.is_on, plan.exchange
        if self._config.capturable:
            batch.device_rate = self._rate_on_device(backend, conditions.rate)
        elif backend.is_capturing(place):
            raise Unsupported("a CUDA graph would freeze the rate: pass capturable=True")
        if conditions.found_inf is not None:
            batch.found_inf = compat.moved(conditions.found_inf, place)
        if conditions.loss_scale is not None:
            batch.loss_scale = compat.moved(conditions.loss_scale, place)

        # Muon's step is many calls, where the others' is one.
        with holding_back_interrupts() if plan.waves else contextlib.nullcontext():
            self.inventory.is_fresh = False
            sums = backend.run(batch, place)
            if plan.waves:
                self.inventory.is_half_stepped = True
                plan.waves.run(backend, batch, sums)
                self.inventory.is_half_stepped = False
            if self._config.offload:
                self._guard_pinned_state(backend, table)

            if batch.tracks:
                self._tracker.note(plan.key.slots, batch, sums)
            has_norm = batch.measure and conditions.has_raw_gradients
            ratios_at = batch.index_of(TensorSum.TRUST_RATIO)
            report = PendingReport(sums, has_norm, ratios_at, plan.key.slots)
            self.end_step([report], conditions.is_whole)
            clips.show_norms(plan.key.groups, batch, sums)

    @paddle.no_grad()
    def _validate_and_run(
        self, planner: Planner, gathered: Gathered, key: SettingsKey, conditions: _Conditions
    ) -> None:
        """Runs the step on staged tensors, and writes back what it has changed in copies."""
        stager = Stager(self.inventory, gathered, key)
        backend = self._choose_backend(gathered.params)
        if backend.is_capturing(self._place) and not all(slot.state for slot in stager.key.slots):
            raise Unsupported("take one ordinary step before capturing, to create the state")
        with stager.table() as table:
            plan = planner.plan_for(stager.key, self._place, table.settings)  # as staged
            self._run(plan, Table(table.columns, plan.settings), conditions)
        stager.finish(was_skipped=lambda: _is_set(self.skipped()))
        self.inventory.is_validated = backend.checks_cheaply and not stager.was_needed

    def _track_ahead(self, gathered: Gathered, groups: list[Group], scale: Tensor | None) -> None:
        backend = self._choose_backend(gathered.params)
        self._tracker.measure(gathered, groups, scale, backend, self._place)

    # Steps that are taken in parts.

    def step_bucket(
        self, number: int, params: list[Tensor], groups: list[Group], rate: float
    ) -> PendingReport:
        """Updates one bucket of `step_in_backward`, and returns its report."""
        if number == len(self._bucket_planners):
            self._bucket_planners.append(Planner(self.inventory, with_other_ranks=False))
        self.step(params, compat.gradients_of(params), groups, rate, self._bucket_planners[number])
        (part,) = self.reports
        if part.has_norm or self._config.algorithm.has(WithTrustRatio):
            return part._replace(sums=part.sums.clone())  # the next bucket overwrites them
        return part

    @property
    def steps_in_one_call(self) -> bool:
        """Whether the next step is known to update all its parameters or none."""
        has_waves = self._config.algorithm.has(WithMatrices)
        return self._backend.checks_cheaply and not has_waves

    def clip_ahead(
        self, params: list[Tensor], grads: list[Tensor | None], groups: list[Group]
    ) -> ParamsGrads | None:
        """Begins a step that is taken one parameter at a time.

        Returns the parameters with their clipped gradients, or None if the step is skipped.
        """
        gathered, conditions = self._gather_whole_step(params, grads, rate=0.0)
        has_caution = any(group["caution"] for group in groups)
        has_sums = has_caution or self._config.algorithm.has(WithTrustRatio)
        members = self.inventory.members(gathered.slots)
        if any(each.blocks or has_sums for each in members) or has_cut_matrices(self.inventory):
            raise Unsupported(
                "a subclass that overrides Paddle's hooks steps one parameter at a time, which "
                "cannot add up blocks, trust ratios or caution across ranks, nor join matrices"
            )

        if self._tracker.is_on:
            self._track_ahead(gathered, groups, conditions.loss_scale)
        scale, keep_overflow = conditions.loss_scale, conditions.skip_nonfinite
        grads = clips.call_clips(gathered, groups, [None] * len(groups), scale, keep_overflow)
        pairs = [(param, grad) for param, grad in zip(gathered.params, grads) if grad is not None]
        flag = conditions.found_inf
        if conditions.skip_nonfinite:
            overflows = _is_set(flag) or clips.overflows(pairs)
            flag = self._overflow_flag(overflows, ask_other_ranks=True)
        return None if _is_set(flag) else pairs

    # What the last step found.

    @property
    def will_track(self) -> bool:
        grants_wish = self.tracks_once and self._tracker.sees_parameters
        return grants_wish or bool(self._attributes.get("track_norms"))

    def begin_tracking(self) -> None:
        tracks, self.tracks_once = self.will_track, False
        self._tracker.begin(tracks)

    def end_step(self, reports: list[PendingReport], is_whole: bool = True) -> None:
        self.reports = reports
        self.steps += 1
        self._norms = self._tracker.finish(self._place) if is_whole else None

    def report(self) -> StepReport | None:
        if not self.steps:
            return None
        return read_report(self.reports, self._norms, self.inventory)

    def skipped(self) -> Tensor:
        """Returns whether the last step was skipped, as a flag that stays on the device."""
        return self.reports[0].sums[Batch.SKIPPED : Batch.SKIPPED + 1].astype("bool")

    def workspace_bytes(self) -> int:
        plans = [planner.plan for planner in (self._planner, *self._bucket_planners)]
        of_backend = self._backend.buffer_bytes()
        return of_backend + sum(plan.waves.scratch_bytes() for plan in plans if plan and plan.waves)

    # Devices.

    def _choose_backend(self, params: list[Tensor]) -> backends.Backend:
        config = self._config
        places = [param.place for param in params if param._is_initialized()]
        if not places and self._devices:
            return self._backend
        places = places or [compat.default_place()]
        devices = {compat.device_of(place) for place in places}
        if devices != self._devices:
            backend = backends.choose(config.backend, devices, config.offload)
            if config.capturable and isinstance(backend, backends.Composite):
                raise Unsupported("capturable=True needs the fused kernels, which cannot run here")
            self._backend, self._devices, self._place = backend, devices, places[0]
            self._device_rate = None
        return self._backend

    def _overflow_flag(self, found_inf: Tensor | bool, ask_other_ranks: bool) -> Tensor | None:
        """Returns a GradScaler's flag as a tensor that stays on its device, or None."""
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

    def _guard_pinned_state(self, backend: backends.Backend, table: Table) -> None:
        """Lets the kernels finish first, since Paddle copies and reuses pinned memory at once."""
        place = self._place
        if backend.is_capturing(place):  # so the finalizer holds what the replays write
            weakref.finalize(self, lambda _: compat.wait_for_gpu(place), table).atexit = False
        else:
            compat.wait_for_gpu(place)

    def _rate_on_device(self, backend: backends.Backend, rate: float) -> Tensor:
        """Returns the tensor from which a capturable step reads its rate."""
        if self._device_rate is None:
            self._device_rate, self._rate_there = compat.zeros([1], "float64", self._place), 0.0
        if not backend.is_capturing(self._place):  # or every replay would write this rate again
            self.refresh_rate(rate)
        return self._device_rate

    def refresh_rate(self, rate: float) -> None:
        """Gives the next replay of a captured step that rate."""
        if self._device_rate is not None and rate != self._rate_there:
            self._device_rate.fill_(rate)
            self._rate_there = rate


def _is_set(flag: Tensor | None) -> bool:
    return flag is not None and bool(compat.item(flag))
