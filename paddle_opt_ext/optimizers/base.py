"""The base of the optimizers, which takes the calls of users and of Paddle.

A step goes on in step/run.py, and a save or a load in checkpoint/.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Optional

import paddle
from paddle import Tensor
from paddle.optimizer.lr import LRScheduler

from ..checkpoint import load, pickles, record, save, sharded, weights
from ..checkpoint.entry_links import WatchedEntry
from ..checkpoint.legacy import pickles as old_pickles
from ..checkpoint.load import LoadReport
from ..checkpoint.pending import EarlyLoad
from ..checkpoint.sharded_load import ShardedLoad, refuse_skipped_weights
from ..common import checks
from ..common.errors import Unsupported
from ..distributed.wrappers import wrapper_being_built
from ..paddle_api import compat, discovery, graphs, optimizers
from ..paddle_api.optimizers import AnyOptimizer, PaddleAttributes
from ..paddle_api.version import warn_if_untested
from ..state import footprint
from ..state.groups import ParameterGroups
from ..step import static
from ..step.gradients import ParamsGrads, unzip, with_gradients
from ..step.report import StepReport
from . import hooks
from .arguments import Arguments
from .core import Core, build_core

Gradients = tuple[list[Tensor], list[Optional[Tensor]]]  # with their parameters first
INSIDE_BACKWARD = "inside step_in_backward, which steps and clears by itself"


class FusedOptimizer(paddle.optimizer.adamw.AdamW):
    """A subclass spells out its arguments, and passes them on.

    The base is AdamW for every rule, because `dist.shard_optimizer` takes nothing else. Every
    private name here is one of Paddle's, or begins with `_paddle_opt_ext`.
    """

    track_norms = False  # while it is true, on all ranks alike, a step fills `last_step.norms`
    _paddle_opt_ext: Core
    # Or `fully_shard` on a mesh would replace `_finish_update`, in which a queued step is taken.
    _has_sharded_accumulators = True

    def __init__(self, arguments: Arguments) -> None:
        warn_if_untested(paddle.__version__)
        hooks.refuse_idle_overrides(self)
        rate, name = arguments.learning_rate, arguments.name
        if not isinstance(rate, LRScheduler):
            rate = checks.constant_rate("learning_rate", rate)
        if name is not None and not isinstance(name, str):
            raise Unsupported(f"name must be a string or None, not {type(name).__name__}")
        super().__init__(rate, parameters=[], name=name)
        del self.clear_gradients  # Paddle's alias is a cycle, which would keep the state alive
        self._accumulators: dict[str, Any] = defaultdict(dict)  # Paddle's would not pickle
        self._multi_precision = checks.flag("multi_precision", arguments.multi_precision)
        self._paddle_opt_ext = build_core(PaddleAttributes(self), arguments)
        if arguments.capturable:
            graphs.refresh_before_replays(self)

    def __str__(self) -> str:
        count = len(self._paddle_opt_ext.inventory.registry.slots)
        return f"{type(self).__name__}({count} parameters)"

    # Steps.

    @compat.untraced
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns the closure's loss."""
        loss = None
        if closure is not None:
            with paddle.set_grad_enabled(True):
                loss = closure()
        core, params = self._paddle_opt_ext, optimizers.parameters_of(self)
        if compat.in_to_static_mode():
            self._declarative_step()
        elif not paddle.in_dynamic_mode():
            raise Unsupported("step() is for dygraph; in a static graph call minimize(loss)")
        elif optimizers.needs_paddles_own_pass() or hooks.overridden(self) & hooks.OWN_PASS:
            self._apply_optimize(None, None, with_gradients(params))
        else:
            core.inventory.notice_fully_shard()
            grads, groups = compat.gradients_of(params), core.groups.resolve()
            with self._paddle_opt_ext_stepping((params, grads)):
                core.engine.step(params, grads, groups, core.groups.current_rate())
        return loss

    @contextlib.contextmanager
    def _paddle_opt_ext_stepping(self, gradients: Gradients | None = None) -> Iterator[None]:
        """Surrounds every step: a pending load comes first, and a GradScaler is answered last."""
        core = self._paddle_opt_ext
        if core.is_in_backward:
            raise Unsupported(f"a step {INSIDE_BACKWARD}")
        with core.engine.lock:
            if core.bfloat16_gradients is not None:
                core.bfloat16_gradients.check()
            core.loads.begin_step(gradients)
            is_scaled = core.engine.loss_scale is not None
            yield
            if is_scaled:
                core.attributes.found_inf = core.engine.skipped()

    @compat.untraced
    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Clears `grad` and also `main_grad`."""
        if self._paddle_opt_ext.is_in_backward:
            raise Unsupported(f"clear_grad() {INSIDE_BACKWARD}")
        for param in optimizers.parameters_of(self):
            if not param.stop_gradient:
                compat.clear_gradients(param, set_to_zero)

    def clear_gradients(self, set_to_zero: bool = True) -> None:
        """Paddle's other name for `clear_grad`."""
        self.clear_grad(set_to_zero)

    @property
    def last_step(self) -> StepReport | None:
        """What the latest step found, or None before the first. It may wait for the device."""
        return self._paddle_opt_ext.engine.report()

    def memory_summary(self, planned: bool = False) -> dict[str, int]:
        """Returns the bytes that this rank holds at present, or those that its state will take.

        There is an entry for each kind of state and for the step's `workspace`, and `total` is
        their sum. `grand_total` adds `weights` and `gradients` to that.

        With planned=True it counts the state as it will be once every trainable parameter has
        stepped, under the present dtypes, options and wrappers. It creates none, but first finishes
        a load that is pending. A plan has only the kinds of state and their `total`: the workspace
        and the gradients are not known before a step, so it gives no sum that needs them.
        """
        core = self._paddle_opt_ext
        if checks.flag("planned", planned):
            core.loads.finish_if_arrived()
            plan = core.inventory.planned_bytes(core.attributes.parameters, core.groups.resolve())
            return {**plan, "total": sum(plan.values())}
        slots = core.inventory.registry.slots
        summary = core.inventory.store.bytes_by_kind(core.inventory.registry.all_slots, {})
        summary["workspace"] = core.engine.workspace_bytes()
        summary["total"] = sum(summary.values())
        summary["weights"] = sum(map(footprint.weight_bytes, slots))
        summary["gradients"] = sum(map(footprint.gradient_bytes, slots))
        summary["grand_total"] = summary["total"] + summary["weights"] + summary["gradients"]
        return summary

    def add_param_group(self, group: dict[str, Any]) -> None:
        """Adds a group like those that the constructor takes, or raises and changes nothing."""
        self._add_param_group(group)

    # The rate.

    def get_lr(self) -> float:
        rate = self._learning_rate
        return rate() if isinstance(rate, LRScheduler) else rate

    def set_lr(self, value: float) -> None:
        rate = checks.constant_rate("the learning rate", value)
        if not paddle.in_dynamic_mode():  # where no step of ours will see it
            self._paddle_opt_ext.groups.refuse_rate_above_peak(rate)
        self._paddle_opt_ext.loads.finish_if_arrived()  # or its rate would replace this one later
        super().set_lr(rate)

    def refresh_lr(self) -> None:
        """With capturable=True, gives the next replay the rate. Paddle's CUDAGraph calls it."""
        core = self._paddle_opt_ext
        if core.inventory.config.capturable:
            core.loads.finish()
            core.engine.refresh_rate(core.groups.current_rate())

    # Checkpoints.

    def state_dict(self) -> dict[str, Any]:
        """Returns the state of every trainable parameter, in the format of docs/checkpoints.md.

        State that does not exist yet is created, so a call before the first step takes its memory.
        As in Paddle, the tensors are views that later steps change; save or copy them first.
        A Trainer that asks gets stock Paddle's format, the only one that it can take apart.
        """
        core = self._paddle_opt_ext
        is_for_trainer = discovery.is_asked_by_a_trainer()
        if core.inventory.is_fresh and paddle.in_dynamic_mode() and not is_for_trainer:
            return core.loads.initial_state_dict()
        with core.loads.settled() as view:
            if is_for_trainer:
                refuse_skipped_weights(view)
                return save.stock_state_dict(view, copy=False)
            return save.state_dict(view, core.groups.first_rate)

    def set_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> LoadReport:
        """Copies a checkpoint in, or raises and changes nothing.

        With strict=False it loads the parameters that match, and reports the rest. A rate that
        `set_lr` had chosen is restored, unless the constructor has been given another one since.
        Before a wrapper has dealt out its pieces, the load waits for that with the dict's own
        tensors, and the report is empty.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, not {type(state_dict).__name__}")
        loads = self._paddle_opt_ext.loads
        if not loads.inventory.adapter.is_ready:  # as in Paddle, it then waits for the first step
            if isinstance(loads.pending, EarlyLoad) and not strict:
                raise Unsupported(
                    "an earlier load still waits for the wrapper to deal out its pieces, and this "
                    "one would replace it: merge the two dicts, and load them in one call"
                )
            loads.pending = EarlyLoad(dict(state_dict), strict)
            return LoadReport()
        with paddle.no_grad(), loads.lock:
            state_dict = loads.without_initial_entries(state_dict)
            if not strict:  # what this load leaves out keeps the values of the earlier one
                loads.finish()
            loaded = load.prepare(loads.view(), state_dict, strict)
            loads.commit(loaded)  # nothing can fail from here on
        return loaded.report

    load_state_dict = set_state_dict

    def sharded_state_dict(
        self,
        model_sharded_state_dict: Mapping[str, Any],
        *,
        stock_keys: bool = False,
        saved_at: sharded.Folders | None = None,
    ) -> dict[str, Any]:
        """Returns the state for `dist.save_state_dict` and `dist.load_state_dict`.

        `stock_keys` gives stock Paddle's entries, in float32, to exchange checkpoints with it.
        `saved_at` is the folder that is about to be loaded; the entries are then made to fit it,
        and other formats are converted. If the masters lie in a second folder, give a list of both.
        """
        loads, model = self._paddle_opt_ext.loads, model_sharded_state_dict
        with loads.settled() as view:
            entries = sharded.hand_out(view, model, stock_keys, saved_at)
            pending = ShardedLoad(loads, model, entries)
            loads.pending = pending if entries.links else None
        return {key: WatchedEntry(link, pending.on_use) for key, link in entries.links.items()}

    def export_float32_state(self) -> dict[str, Any]:
        """Returns a plain float32 copy of the state, as the stock optimizer would have saved it."""
        with self._paddle_opt_ext.loads.settled() as view:
            return save.stock_state_dict(view, copy=True)

    def float32_weights(self, model: paddle.nn.Layer) -> dict[str, Tensor]:
        """Returns a copy of `model.state_dict()` on the host, in float32, with the masters' values.

        A weight without a master is only cast, a quantized one gives its values, and integers stay
        as they are. Under sharding every rank must call it, and each gets the whole weights. Under
        tensor or pipeline parallelism each gets its own part, as from `model.state_dict()`.
        """
        if not isinstance(model, paddle.nn.Layer):
            raise TypeError(f"model must be a paddle.nn.Layer, not {type(model).__name__}")
        with self._paddle_opt_ext.loads.settled() as view:
            return weights.float32_weights(view, model)

    def __getstate__(self) -> dict[str, Any]:
        own = pickles.as_data(self._paddle_opt_ext.loads)
        compat.wait_for_gpu(compat.default_place())  # Paddle's reads ignore stream_guard
        state = {**vars(self), "_paddle_opt_ext": own, "_format_version": record.VERSION}
        return state | {"helper": None, "_learning_rate_map": {}}  # which name Paddle's programs

    def __setstate__(
        self, state: dict[str, Any], make_groups: pickles.GroupsFactory = ParameterGroups
    ) -> None:
        state = old_pickles.upgraded(state, type(self))
        own, version = state.pop("_paddle_opt_ext"), state.pop("_format_version")
        record.check_version(version, "the pickle")
        self.__dict__.update(state, helper=None, _learning_rate_map={})
        core = Core(*pickles.from_data(own, PaddleAttributes(self), make_groups))
        core.loads.given_rate = own.get("given_rate", core.loads.given_rate)
        inventory = core.inventory
        inventory.is_fresh = False
        for slot in inventory.registry.all_slots:
            inventory.store.note_codes(slot, inventory.store.get(slot))
        old_pickles.upgrade_state(inventory, version)
        self._paddle_opt_ext = core
        if inventory.config.capturable:
            graphs.refresh_before_replays(self)

    # The ways in for paddle.Model, minimize(), fleet and MixPrecisionOptimizer.

    @compat.untraced
    def backward(
        self,
        loss: Tensor,
        startup_program: paddle.static.Program | None = None,
        parameters: list[Tensor] | None = None,
        no_grad_set: set[Tensor] | None = None,
        callbacks: list[Callable[..., None]] | None = None,
    ) -> ParamsGrads:
        if paddle.in_dynamic_mode():
            return with_gradients(parameters or optimizers.parameters_of(self))
        return super().backward(loss, startup_program, parameters, no_grad_set, callbacks)

    def apply_gradients(self, params_grads: ParamsGrads) -> list[Any]:
        return self._apply_optimize(None, None, params_grads)

    @compat.untraced
    def _apply_optimize(
        self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0
    ) -> list[Any]:
        core, pairs = self._paddle_opt_ext, _params_of(params_grads)
        if not paddle.in_dynamic_mode():
            hooks.refuse_own_hooks(self, "does not work in a static graph")
            groups = core.groups.resolve()
            return static.append_step(
                core.inventory, core.attributes, groups, pairs, startup_program
            )
        if optimizers.needs_paddles_own_pass():
            hooks.refuse_own_hooks(self, "does not work under auto-parallel data parallelism")
            with paddle.no_grad():
                return super()._apply_optimize(loss, startup_program, pairs)
        core.inventory.notice_fully_shard()
        (params, grads), groups = unzip(pairs), core.groups.resolve()
        with self._paddle_opt_ext_stepping((params, grads)):
            if hooks.has_own_hooks(self):
                hooks.step_through_hooks(self, core, params, grads, groups)
            else:
                core.engine.step(params, grads, groups, core.groups.current_rate())
        return []

    def _add_param_group(self, param_group: dict[str, Any]) -> None:
        core = self._paddle_opt_ext
        if core.inventory.adapter.group is not None:
            raise Unsupported("a sharding wrapper has dealt out the parameters: add groups before")
        core.groups.add(param_group)
        core.inventory.look_again()
        for wrapper in discovery.live_mix_precision_optimizers():
            if optimizers.innermost(wrapper) is self:
                wrapper._parameter_list = optimizers.parameters_of(self)

    # Paddle's own pass: see optimizers/hooks.py.

    def _create_accumulators(self, block: Any, parameters: Any) -> None:
        self._paddle_opt_ext.inventory.notice_fully_shard()
        hooks.create_state(self._paddle_opt_ext, _params_of(parameters))

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> None:
        param, grad = _params_of(param_and_grad)
        if hooks.has_own_hooks(self):
            own_group = param_and_grad if isinstance(param_and_grad, dict) else None
            hooks.step_one(self._paddle_opt_ext, param, grad, own_group)
        elif hooks.enqueue(self._paddle_opt_ext, param, grad):
            _step_queue(self, [])

    def _finish_update(self, block: Any, parameters_and_grads: Any) -> None:
        if not hooks.has_own_hooks(self):
            _step_queue(self, parameters_and_grads)

    def append_regularization_ops(
        self, parameters_and_grads: ParamsGrads, regularization: Any = None
    ) -> ParamsGrads:
        """Adds nothing, since the step applies the regularizers itself."""
        return parameters_and_grads

    def _global_learning_rate(self, program: Any = None) -> Tensor:
        if paddle.in_dynamic_mode():  # where we keep no such tensor
            return paddle.full([], self.get_lr(), "float32")
        return super()._global_learning_rate(program)

    def _create_master_weight(self, param: Tensor) -> Tensor:
        """Sharding V2 calls this before it releases a weight's storage."""
        core = self._paddle_opt_ext
        if not core.inventory.adapter.releases_weights:
            return super()._create_master_weight(param)
        core.loads.finish()
        with paddle.no_grad():
            return core.inventory.keep_in_master(core.inventory.find(param), core.groups.resolve())

    def use_fusion_storage(self) -> None:
        raise Unsupported(
            "this optimizer cannot keep its state in one fused buffer: turn off "
            "enable_fuse_optimizer_states and the zero-cost checkpoint"
        )

    # While it is built, each wrapper reads `_grad_clip`, or sets `_parameter_list` or `_shard_fn`.
    # That is how the optimizer notices it. The values are kept under the same names.

    @property
    def _grad_clip(self) -> Any:
        core = _notice_wrapper(self)
        is_hidden = core is not None and hooks.hides_clip(core)
        return None if is_hidden else self.__dict__.get("_grad_clip")

    @_grad_clip.setter
    def _grad_clip(self, clip: Any) -> None:
        self.__dict__["_grad_clip"] = clip

    @property
    def _parameter_list(self) -> Any:
        return self.__dict__["_parameter_list"]

    @_parameter_list.setter
    def _parameter_list(self, params: Any) -> None:
        core = _notice_wrapper(self)
        if core is not None and paddle.in_dynamic_mode():
            core.inventory.follow_onto_mesh(params or ())
        self.__dict__["_parameter_list"] = params

    @property
    def _shard_fn(self) -> Any:
        return self.__dict__.get("_shard_fn")

    @_shard_fn.setter
    def _shard_fn(self, stage: Any) -> None:
        """`dist.shard_optimizer` stores its attributes here, and this is the first."""
        core = _notice_wrapper(self)
        if core is None or not core.inventory.adapter.runs_paddles_pass:
            raise RuntimeError("this optimizer cannot find the dist.shard_optimizer that wraps it")
        hooks.refuse_own_hooks(self, "does not work under dist.shard_optimizer")
        self.__dict__["_shard_fn"] = stage
        self._param_groups = self._parameter_list  # one pass, so one norm, for all groups

    @property
    def _accumulators_holder(self) -> dict[str, Any]:
        return {}

    @_accumulators_holder.setter
    def _accumulators_holder(self, state: dict[str, Any]) -> None:
        if state:  # Paddle's set_state_dict leaves it here for later, where we would never look
            raise RuntimeError("this wrapper cannot load the state: call the inner set_state_dict")


def core_of(optimizer: AnyOptimizer) -> Core | None:
    """Returns the parts of one of our optimizers under any wrappers, or None for any other."""
    inner = optimizers.innermost(optimizer)
    return inner._paddle_opt_ext if isinstance(inner, FusedOptimizer) else None


def own_core(optimizer: FusedOptimizer) -> Core:
    return optimizer._paddle_opt_ext


def whole_step(optimizer: AnyOptimizer) -> contextlib.AbstractContextManager[None]:
    """Returns the block around a step whose gradients are yet to come."""
    return optimizers.innermost(optimizer)._paddle_opt_ext_stepping()


def _step_queue(optimizer: FusedOptimizer, all_pairs: Any) -> None:
    core = own_core(optimizer)
    pairs, groups = hooks.take_queue(optimizer, core, all_pairs)
    params, grads = unzip(pairs)
    with optimizer._paddle_opt_ext_stepping((params, grads)):
        core.engine.step(params, grads, groups, core.groups.current_rate())


def _params_of(argument: Any) -> Any:
    """Paddle's hooks are given either parameters, or a group that has them under "params"."""
    return argument["params"] if isinstance(argument, dict) else argument


def _notice_wrapper(optimizer: FusedOptimizer) -> Core | None:
    """Adapts to a wrapper that is being built. Returns None while the optimizer itself still is."""
    core: Core | None = vars(optimizer).get("_paddle_opt_ext")
    found = wrapper_being_built(id(optimizer)) if core else None
    if core is None or found is None:
        return core
    adapter_class, wrapper = found
    if wrapper is not core.inventory.adapter.wrapper:
        core.inventory.adapt(adapter_class, wrapper)
        adapter = core.inventory.adapter
        # The wrapper's own versions parse the keys of the state, and know only Paddle's.
        for name in adapter.takes_over:
            vars(adapter.outer)[name] = getattr(type(optimizer), name).__get__(optimizer)
    return core
