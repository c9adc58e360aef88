"""The base of the optimizers: it owns the engine, and takes the calls of users and of Paddle."""

from __future__ import annotations

import operator
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, cast

import paddle
from paddle import Tensor
from paddle.optimizer.lr import LRScheduler

from . import backends, checks, old_pickles
from .checkpoint import format1, load, read, record, save, sharded
from .engine import options, static
from .engine.gradients import ParamsGrads, unzip, with_gradients
from .engine.parameters import Registry, as_groups, read_group
from .engine.report import StepReport
from .engine.state import Filing, StateStore, finish
from .engine.step import Engine
from .hooks import PassHooks, overridden
from .paddle_api import compat, optimizers
from .rules.base import Group, Rule

_NOT_PICKLED = (
    "_engine",
    "_resolver",
    "_pending_loads",
    "_fresh_entries",
    "helper",
    "_learning_rate_map",
)


class FusedOptimizer(PassHooks):
    """A subclass spells out its arguments, passes them on, and makes its rule from them."""

    _learning_rate: float | LRScheduler

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` are the `locals()` of the subclass's constructor."""
        self._refuse_idle_overrides()
        arguments = {k: v for k, v in arguments.items() if k not in ("self", "__class__")}
        rate, name, parameters = map(arguments.pop, ("learning_rate", "name", "parameters"))
        if not isinstance(rate, LRScheduler):
            rate = checks.number("learning_rate", rate)
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string or None, not {type(name).__name__}")
        super().__init__(learning_rate=rate, parameters=[], name=name)
        self._accumulators: dict[str, Filing] = defaultdict(dict)  # Paddle's won't pickle
        self._first_rate = rate
        self._multi_precision = checks.flag("multi_precision", arguments.pop("multi_precision"))
        if checks.flag("use_lowprecision_moment", arguments.get("use_lowprecision_moment", False)):
            if arguments["moment_format"] == "int8":
                raise ValueError("use_lowprecision_moment=True means moment_format='bfloat16'")
            if arguments["moment_format"] == "float32":
                arguments["moment_format"] = "bfloat16"
        rule = self._make_rule(arguments)
        for key, check in options.options_of(rule).items():
            value = arguments.pop(key)
            plain = check(key, value)
            setattr(self, _attribute(key), value if isinstance(value, Tensor) else plain)
        self._arguments = arguments  # the rest, which never change
        self._queue = []

        registry = Registry()
        self._read_parameters(parameters, registry, rule)
        self._start_engine(registry, rule)
        options.check_combinations(self._resolve_groups())
        if arguments["backend"] in ("native", "op"):
            backends.choose(arguments["backend"], [])

    @staticmethod
    def _make_rule(arguments: Mapping[str, Any]) -> Rule:
        raise NotImplementedError

    @staticmethod
    def _own_config(arguments: Mapping[str, Any], params: dict[str, Tensor]) -> dict[str, Any]:
        """The fields of Config that only this class sets. `params` are by generated name."""
        return {}

    def _start_engine(self, registry: Registry, rule: Rule) -> None:
        shared = ("backend", "skip_nonfinite", "capturable", "rounding_seed")
        own = self._own_config(self._arguments, {slot.name: slot.param for slot in registry.slots})
        config = options.Config(rule, **{key: self._arguments[key] for key in shared}, **own)
        self._engine = Engine(config, registry, StateStore(config, self._filings, self._name))
        self._resolver = options.GroupResolver(rule)
        self._pending_loads: list[sharded.PendingLoad] = []
        self._waiting_load: tuple[dict[str, Any], bool] | None = None
        self._fresh_entries: tuple[object, dict[str, Any]] = None, {}

    def _filings(self) -> tuple[dict[str, Filing], Filing]:
        return self._accumulators, self._master_weights

    def _read_parameters(self, parameters: Any, registry: Registry, rule: Rule) -> None:
        # Paddle keeps the groups in both lists. With this one flat, minimize() and the wrappers
        # that know no groups work, and each parameter still finds its group's options.
        self._parameter_list = []
        self._groups: list[dict[str, Any]] = []
        self._members: list[list[Tensor]] = []  # of each group, as it was given
        self._grouped = False
        if parameters is None and not paddle.in_dynamic_mode():
            self._parameter_list = self._param_groups = None
            return self._register({"params": []}, registry, rule, fill_in=False)
        groups, grouped = as_groups([] if parameters is None else parameters)
        self._grouped, self._param_groups = (
            grouped,
            self._groups if grouped else self._parameter_list,
        )
        for group in groups:
            self._register(group, registry, rule, fill_in=grouped)
        if not registry.slots:
            raise ValueError("parameters is empty: there is nothing to optimize")

    def _add_param_group(self, param_group: dict[str, Any]) -> None:
        engine = self._engine
        if engine.adapter.group is not None:
            raise ValueError("a sharding wrapper has dealt out the parameters: add groups before")
        group = read_group(param_group)
        self._register(group, engine.registry, engine.config.rule, fill_in=True, late=True)
        engine.adapt(type(engine.adapter), engine.adapter.wrapper)

    def _register(
        self,
        group: dict[str, Any],
        registry: Registry,
        rule: Rule,
        fill_in: bool,
        late: bool = False,
    ) -> None:
        if "weight_decay" in group and rule.decay_option not in group:
            group[rule.decay_option] = group.pop("weight_decay")
        options.check_group(group, rule)
        if group.get("grad_clip", self._clip) is self._clip:
            group.pop("grad_clip", None)  # so that it follows when fleet replaces the optimizer's
        for key in ("beta1", "beta2", "epsilon", rule.decay_option) if fill_in else ():
            if key in rule.options:
                group.setdefault(key, getattr(self, _attribute(key)))  # as Paddle does
        if late:
            options.check_combinations(self._resolve_groups({len(self._groups): group}))
        group["params"] = registry.add(group["params"], len(self._groups))
        self._groups.append(group)
        self._members.append(list(group["params"]))
        if self._parameter_list is not None:
            self._parameter_list.extend(group["params"])

    def _resolve_groups(self, edited: Mapping[int, dict[str, Any]] | None = None) -> list[Group]:
        """`edited` has groups to take in place of those with their numbers, or after them."""
        self._follow_groups()
        keys = options.options_of(self._engine.config.rule)
        defaults = {key: getattr(self, _attribute(key)) for key in keys}
        defaults |= {"learning_rate": 1.0, "multi_precision": self._multi_precision}
        defaults |= {"regularization": self.regularization, **self._engine.adapter.own_options}
        scheduled = isinstance(self._learning_rate, LRScheduler)
        rate = self._learning_rate if scheduled else self._first_rate
        groups = {**dict(enumerate(self._groups)), **(edited or {})}
        return [self._resolve(index, group, defaults, rate) for index, group in groups.items()]

    def _resolve(self, index: int, group: Group, defaults: Group, rate: Any) -> Group:
        return self._resolver.resolve(index, group, defaults, rate)

    def _follow_groups(self) -> None:
        """Options may be edited in any way, but state and options go by a parameter's group."""
        is_wrapped, listed = self._engine.adapter.wrapper is not None, self._param_groups
        has_dicts = bool(listed) and isinstance(listed[0], dict)
        if has_dicts and not is_wrapped:
            groups, same = listed, self._grouped
        else:
            groups = self._groups
            same = (
                is_wrapped or listed is self._parameter_list or _same(listed, self._parameter_list)
            )
        if self._grouped and same:
            found = [group["params"] for group in groups]
            # Group-sharded stage 3 puts its slices in the place of the parameters.
            agree = (lambda a, b: len(a) == len(b)) if is_wrapped else _same
            same = len(found) == len(self._members) and all(map(agree, found, self._members))
        if not same:
            raise ValueError(
                "the groups or their parameters were changed after construction. Add parameters "
                "with _add_param_group(), and leave one out with stop_gradient=True."
            )
        self._groups = groups

    # The public interface.

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns the closure's loss."""
        loss = None
        if closure is not None:
            with paddle.set_grad_enabled(True):
                loss = closure()
        params = optimizers.parameters_of(self)
        if compat.in_to_static_mode():
            self._declarative_step()
        elif not paddle.in_dynamic_mode():
            raise RuntimeError("step() is for dygraph; in a static graph call minimize(loss)")
        elif optimizers.needs_paddles_own_pass() or "_apply_optimize" in overridden(type(self)):
            self._apply_optimize(None, None, with_gradients(params))
        else:
            self._step(params, compat.gradients_of(params), self._resolve_groups())
        return loss

    def _step(self, params: list[Tensor], grads: list[Tensor | None], groups: list[Group]) -> None:
        engine, found_inf = self._engine, self._get_auxiliary_var("found_inf")
        with engine.lock:
            self._finish_pending_loads()
            scaled = engine.loss_scale is not None
            if self._is_hooked():
                self._step_through_hooks(engine.prepare(params, grads, groups, found_inf))
            else:
                engine.step(params, grads, groups, self._checked_rate(), found_inf)
            if scaled:
                self._set_auxiliary_var("found_inf", engine.skipped())

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Clears `grad` and also `main_grad`."""
        for param in optimizers.parameters_of(self):
            if param.stop_gradient:
                continue
            param.clear_gradient(set_to_zero)
            if getattr(param, "main_grad", None) is None:
                continue
            if not set_to_zero:
                param.main_grad = None
            elif param.main_grad._is_initialized():
                param.main_grad.detach().zero_()

    @property
    def last_step(self) -> StepReport | None:
        """What the latest step found, or None before the first. It may wait for the device."""
        return self._engine.report()

    def get_lr(self) -> float:
        rate = self._learning_rate
        return rate() if isinstance(rate, LRScheduler) else rate

    def _checked_rate(self) -> float:
        return checks.number("the learning rate", self.get_lr())

    def set_lr(self, value: float) -> None:
        self._finish_pending_loads()
        super().set_lr(checks.number("the learning rate", value))
        self.refresh_lr()

    def refresh_lr(self) -> None:
        """With capturable=True, copies the scheduler's rate to the device for the next replay."""
        if self._engine.config.capturable:
            self._engine.refresh_rate(self._checked_rate())

    def state_dict(self) -> dict[str, Any]:
        """The state of every trainable parameter, in the format of docs/checkpoints.md.

        As in Paddle, the tensors are views that later steps change; save or copy them first.
        """
        with paddle.no_grad(), self._engine.lock:
            if optimizers.is_asked_by_a_trainer():
                return save.stock_state_dict(self._snapshot(), copy=False)
            if not self._engine.is_fresh or not paddle.in_dynamic_mode():
                return save.state_dict(self._snapshot(), self._first_rate)
            # PaddleDetection's resume asks once for each entry.
            if self._fresh_entries[0] != self._fresh_key():
                entries = save.state_dict(self._snapshot(), self._first_rate)
                self._fresh_entries = self._fresh_key(), entries
            entries = dict(self._fresh_entries[1])
            run = save.Run(self._engine, [], [], self._learning_rate)
            return save.with_extras(run, entries, dict(entries.get("master_weights", {})))

    def _fresh_key(self) -> object:
        engine, params = self._engine, optimizers.parameters_of(self)
        there = [(id(param), param.stop_gradient, param._is_initialized()) for param in params]
        return (
            engine.store.revision,
            engine.adapter,
            self._learning_rate,
            self._resolve_groups(),
            there,
        )

    def set_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> load.LoadReport:
        """Copies a checkpoint in, or raises and changes nothing.

        With strict=False it loads the parameters that match, and reports the rest. A saved
        constant rate replaces this optimizer's; call `set_lr` afterwards to override it.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, not {type(state_dict).__name__}")
        if not self._engine.adapter.is_ready:  # as in Paddle, it then waits for the first step
            self._waiting_load = dict(state_dict), strict
            return load.LoadReport()
        with paddle.no_grad(), self._engine.lock:
            state_dict = read.without_own_filling(state_dict, self._fresh_entries[1])
            loaded = load.prepare(self._run(), state_dict, strict)
            self._commit(loaded)
        return loaded.report

    def _commit(self, loaded: load.Loaded) -> None:
        rate, is_constant = loaded.rate, not isinstance(self._learning_rate, LRScheduler)
        if is_constant and rate is not None and rate != self._learning_rate:
            warnings.warn(
                f"the checkpoint's learning rate, {rate:g}, replaces this optimizer's "
                f"{self._learning_rate:g}. Call set_lr afterwards to keep your own.",
                stacklevel=3,
            )

        def commit() -> None:
            loaded.commit(self._engine)
            self._pending_loads, self._waiting_load, self._fresh_entries = [], None, (None, {})
            if isinstance(rate, dict):
                cast(LRScheduler, self._learning_rate).set_state_dict(rate)
            elif is_constant and rate is not None:
                self._first_rate = loaded.peak_rate or max(self._first_rate, rate)
                self.set_lr(rate)
            self.refresh_lr()

        finish(commit)

    load_state_dict = set_state_dict

    def sharded_state_dict(
        self,
        model_sharded_state_dict: Mapping[str, Any],
        *,
        stock_keys: bool = False,
        saved_at: str | os.PathLike[str] | None = None,
    ) -> dict[str, Any]:
        """The state by structured name, for `dist.save_state_dict` and `dist.load_state_dict`.

        `stock_keys` gives stock Paddle's entries, in float32, to exchange checkpoints with it.
        `saved_at` is the folder that is about to be loaded; the entries are then made to fit it.
        """
        with paddle.no_grad(), self._engine.lock:
            entries, self._pending_loads = sharded.sharded_state_dict(
                self._snapshot(), model_sharded_state_dict, stock_keys, saved_at
            )
        return entries

    def export_float32_state(self) -> dict[str, Any]:
        """A plain float32 copy of the state, as the stock optimizer would have saved it."""
        with paddle.no_grad(), self._engine.lock:
            return save.stock_state_dict(self._snapshot(), copy=True)

    def memory_summary(self) -> dict[str, int]:
        """The bytes that this rank holds, by kind of state, and their total."""
        engine = self._engine
        slots = [*engine.registry.slots, *engine.registry.stand_ins.values()]
        kinds = engine.store.bytes_by_kind(slots)
        kinds["workspace"] = engine.backend.buffer_bytes() if engine.backend else 0
        return {**kinds, "total": sum(kinds.values())}

    def __str__(self) -> str:
        return f"{type(self).__name__}({len(self._engine.registry.slots)} parameters)"

    # The ways in for paddle.Model, minimize(), fleet and MixPrecisionOptimizer.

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

    def _apply_optimize(
        self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0
    ) -> list[Any]:
        params_grads = params_grads["params"] if isinstance(params_grads, dict) else params_grads
        if not paddle.in_dynamic_mode():
            self._refuse_hooks("does not work in a static graph")
            inputs = (
                self._resolve_groups(),
                self._rate_in_graph,
                self._get_auxiliary_var("found_inf"),
            )
            return static.append_step(self._engine, params_grads, startup_program, *inputs)
        if optimizers.needs_paddles_own_pass():
            self._refuse_hooks("does not work under auto-parallel data parallelism")
            with paddle.no_grad():
                return super()._apply_optimize(loss, startup_program, params_grads)
        self._step(*unzip(params_grads), self._resolve_groups())
        return []

    def _rate_in_graph(self) -> Tensor:
        self._create_global_learning_rate()
        return self._global_learning_rate()

    # Checkpoints and pickles.

    def _run(self) -> save.Run:
        slots = self._engine.local_slots(optimizers.parameters_of(self))
        return save.Run(self._engine, slots, self._resolve_groups(), self._learning_rate)

    def _snapshot(self) -> save.Run:
        if not paddle.in_dynamic_mode():
            raise RuntimeError(
                "in a static graph the state is in the program: use paddle.static.save"
            )
        self._finish_pending_loads()
        return self._run()

    def _finish_pending_loads(self) -> None:
        if self._waiting_load:
            self.set_state_dict(*self._waiting_load)
        if self._pending_loads:
            with paddle.no_grad():
                groups = self._resolve_groups()
                self._commit(sharded.finish_loads(self._engine, groups, self._pending_loads))

    def __getstate__(self) -> dict[str, Any]:
        """Plain data, so that a pickle depends on no inner class."""
        if self._engine.adapter.group is not None:
            raise TypeError(
                "under a sharding wrapper, save the optimizer's state_dict(), not itself"
            )
        self._finish_pending_loads()
        state = {key: value for key, value in vars(self).items() if key not in _NOT_PICKLED}
        return {
            **state,
            "_slots": self._engine.registry.as_data(),
            "_format_version": record.VERSION,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = old_pickles.upgraded(state)
        record.check_version(version := state.pop("_format_version"), "the pickle")
        registry = Registry(state.pop("_slots"))
        self.__dict__.update(state, helper=None, _learning_rate_map={})
        self._start_engine(registry, self._make_rule(self._arguments))
        store, self._engine.is_fresh = self._engine.store, False
        for slot in [*registry.slots, *registry.stand_ins.values()] if version == 1 else ():
            if any(role.endswith("_scale") for role in slot.state):
                store.set(slot, format1.recoded(store.get(slot)))


def _same(one: Any, other: Any) -> bool:
    return len(one or ()) == len(other or ()) and all(map(operator.is_, one or (), other or ()))


def _attribute(option: str) -> str:
    """Options are kept under Paddle's attribute names, which callbacks and wrappers assign to."""
    return "_clip" if option == "grad_clip" else f"_{option}"


def engine_of(optimizer: optimizers.AnyOptimizer) -> Engine | None:
    """The engine of one of our optimizers, under any wrappers."""
    inner = optimizers.innermost(optimizer)
    return inner._engine if isinstance(inner, FusedOptimizer) else None


def run_of(optimizer: optimizers.AnyOptimizer) -> save.Run | None:
    """None if the optimizer is not ours, or if its wrapper has not dealt out the pieces yet."""
    engine = engine_of(optimizer)
    return optimizers.innermost(optimizer)._run() if engine and engine.adapter.is_ready else None


def sees_raw_gradients(optimizer: optimizers.AnyOptimizer) -> bool:
    """False if the optimizer is not ours, or if Paddle clips first, on unscaled gradients."""
    if (engine := engine_of(optimizer)) is None:
        return False
    in_paddles_pass = engine.adapter.runs_paddles_pass or optimizers.needs_paddles_own_pass()
    return not in_paddles_pass or optimizers.innermost(optimizer)._hides_clip()
