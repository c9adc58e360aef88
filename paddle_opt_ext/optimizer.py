"""The base of the optimizers: it owns the engine, and takes the calls of users and of Paddle."""

from __future__ import annotations

import functools
import inspect
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import paddle
from paddle import Tensor
from paddle.optimizer.lr import LRScheduler

from . import backends, checks
from .checkpoint import save
from .engine import options, static
from .engine.gradients import ParamsGrads, unzip, with_gradients
from .engine.parameters import Registry, as_groups, read_group
from .engine.report import StepReport
from .engine.state import Filing, StateStore
from .engine.step import Engine
from .hooks import overridden
from .paddle_api import compat, optimizers
from .persistence import Persistent
from .rules.base import Group, Rule


class FusedOptimizer(Persistent):
    """A subclass names its rule, spells out its arguments, and passes them on."""

    _rule_class: ClassVar[type[Rule]]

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
            setattr(self, attribute_of(key), value if isinstance(value, Tensor) else plain)
        self._arguments = arguments  # the rest, which never change
        self._queue = []

        registry = Registry(arguments.get("names", {}))
        self._read_parameters(parameters, registry, rule)
        self._start_engine(registry, rule)
        options.check_combinations(self._resolve_groups())
        if arguments["backend"] in ("native", "op"):
            backends.choose(arguments["backend"], [])

    @classmethod
    def _make_rule(cls, arguments: Mapping[str, Any]) -> Rule:
        """A rule's fields are arguments, of which older pickles lack some."""
        fields = inspect.signature(cls._rule_class).parameters
        return cls._rule_class(**{name: arguments[name] for name in fields if name in arguments})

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
        self._forget_loads()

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
                group.setdefault(key, getattr(self, attribute_of(key)))  # as Paddle does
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
        defaults = {key: getattr(self, attribute_of(key)) for key in keys}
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

    @compat.untraced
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
        elif optimizers.needs_paddles_own_pass() or "_apply_optimize" in overridden(self):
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

    @compat.untraced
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


def _same(one: Any, other: Any) -> bool:
    return len(one or ()) == len(other or ()) and all(map(operator.is_, one or (), other or ()))


@functools.cache
def attribute_of(option: str) -> str:
    """Options are kept under Paddle's attribute names, which callbacks and wrappers assign to."""
    return {"grad_clip": "_clip", "always_adapt": "always_adapt"}.get(option, f"_{option}")


def engine_of(optimizer: optimizers.AnyOptimizer) -> Engine | None:
    """The engine of one of our optimizers, under any wrappers."""
    inner = optimizers.innermost(optimizer)
    return inner._engine if isinstance(inner, FusedOptimizer) else None


def own_engine(optimizer: FusedOptimizer) -> Engine:
    return optimizer._engine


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
