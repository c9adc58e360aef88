"""The subclasses of AdamW that PaddleFormers and the suites bring, and that a fused step serves.

PaddleFormers' spell out rules that we have. The suites' `AdamWDL` has a rate for each layer: around
Paddle's update, its hook multiplies the parameter's rate by what a function gives, and PaddleClas's
also decays the weight once more. We call that function at every step. To see whether the hook does
just that, and how much it decays, we run it on a weight of one element, with a recorder in place of
Paddle's update.
"""

from __future__ import annotations

import copy
import functools
from typing import Any

import paddle
from paddle import Tensor

from ..common.errors import Unsupported
from ..paddle_api import compat
from ..paddle_api.optimizers import parameters_of, trained_by
from ..rules.base import Terms

UPDATE_HOOK = "_append_optimize_op"

# PaddleFormers' own optimizers, with the methods in which they spell out a rule that we have.
# Only a copy that is known to have the same rules counts: PaddleNLP's AdamWMini has another.
_PADDLEFORMERS_MODULES = ("paddleformers.utils.optimizer", "paddlefleet.utils.optimizer")
PADDLEFORMERS_METHODS = {
    "AdamWMini": {UPDATE_HOOK, "_add_moments_pows"},
    "AdamWCustom": {
        UPDATE_HOOK,
        "_add_moments_pows",
        "_create_accumulators",
        "_create_master_weight",
        "_is_dtype_fp16_or_bf16",
    },
}

_FUNCTION_NAMES = ("set_param_lr_fun", "set_param_lr_func")
_TRIAL_RATE = 0.5  # large, so that any decay shows
# Float32 cannot tell two factors on a weight apart that are this close.
_UNNOTICEABLE = 2.0**-26


def paddleformers_name(cls: type) -> str | None:
    """Returns "AdamWCustom" or "AdamWMini" for those classes of PaddleFormers, and else None."""
    if cls.__module__ in _PADDLEFORMERS_MODULES and cls.__name__ in PADDLEFORMERS_METHODS:
        return cls.__name__
    return None


def is_layerwise(optimizer: Any) -> bool:
    """Returns whether it has the name and the function of a suite's AdamWDL."""
    has_name = any(base.__name__.startswith("AdamWDL") for base in type(optimizer).__mro__)
    return has_name and any(name in vars(optimizer) for name in _FUNCTION_NAMES)


class LayerwiseRates:
    """What an AdamWDL's hook would do to each parameter in the coming step."""

    def __init__(self, users_class: type, optimizer: Any, must_match_stock: bool) -> None:
        """Raises unless the hook gives every parameter the rate that its function names."""
        self._users_class = users_class
        self._must_match_stock = must_match_stock
        self._trial: _Trial | None = None
        self._has_stepped = False
        self._changes: dict[str, tuple[float, float]] = {}  # the ratio and the decay, by name
        self._decaying: set[str] = set()  # the names of the weights that the hook decays

        function = _function_of(optimizer)
        has_groups = isinstance(optimizer._param_groups[0], dict)
        if function is not None and (has_groups or optimizer._lr_ratio is not None):
            raise Unsupported("it has layer-wise rates together with groups or lr_ratio")
        trial = _Trial(users_class, optimizer)
        for param in parameters_of(optimizer):
            rate, factor = trial.run(optimizer, param, _TRIAL_RATE)
            if abs(rate - _own_rate(param) * _ratio(function, param)) > 1e-12 * abs(rate):
                raise Unsupported(f"its hook gives {param.name} another rate than its function")
            if factor != 1:
                self._decaying.add(param.name)

    def before_step(self, optimizer: Any) -> None:
        """Asks for this step's rates and decays."""
        function = _function_of(optimizer)
        ratios = {param.name: _ratio(function, param) for param in trained_by(optimizer)}
        decays = self._extra_decays(optimizer, ratios) if self._decaying else {}
        self._changes = {name: (ratio, decays.get(name, 0.0)) for name, ratio in ratios.items()}

    def adjusted(self, name: str, terms: Terms) -> Terms:
        """Returns a parameter's terms with the hook's share in them."""
        ratio, extra_decay = self._changes.get(name, (1.0, 0.0))
        return Terms(terms.weight_decay + extra_decay, terms.rate_ratio * ratio)

    def _extra_decays(self, optimizer: Any, ratios: dict[str, float]) -> dict[str, float]:
        """Returns what to add to each λ, so that the step also applies the hook's factor."""
        trial, base_rate = self._lasting_trial(optimizer), optimizer.get_lr()
        factors: dict[float, float] = {}  # by a parameter's own rate, on which alone they depend
        decays = {}
        for param in trained_by(optimizer):
            if param.name not in self._decaying:
                continue
            if self._must_match_stock and compat.dtype_name(param) == "bfloat16":
                raise Unsupported("its hook decays a bfloat16 weight, and not that one's master")
            own_rate = _own_rate(param)
            if own_rate not in factors:
                _, factors[own_rate] = trial.run(optimizer, param, base_rate)
            rate = base_rate * own_rate * ratios[param.name]
            decays[param.name] = self._as_decay(param, factors[own_rate], rate, optimizer)
        return decays

    def _as_decay(self, param: Tensor, factor: float, rate: float, optimizer: Any) -> float:
        """Returns the x for which 1 − η(λ + x) equals factor · (1 − ηλ)."""
        _, last = self._changes.get(param.name, (1.0, 0.0))
        if rate == 0:
            if factor != 1 and self._must_match_stock:
                raise Unsupported("its hook decays weights even at a rate of 0")
            return last
        decays = optimizer._apply_decay_param_fun
        own_decay = optimizer._weight_decay if decays is None or decays(param.name) else 0.0
        extra = (1 - factor) * (1 - rate * own_decay) / rate
        # A new value costs a new step plan.
        return last if abs(extra - last) * rate < _UNNOTICEABLE else extra

    def _lasting_trial(self, optimizer: Any) -> _Trial:
        """Returns one trial from the first update on: PaddleClas's hook keeps its first factor."""
        if not self._has_stepped:
            report = optimizer.last_step
            self._has_stepped = report is not None and not report.skipped
        if self._trial is None or not self._has_stepped:
            self._trial = _Trial(self._users_class, optimizer)
        return self._trial


class _Trial:
    """A copy of the optimizer, whose hook runs on the host and reaches no real update."""

    def __init__(self, users_class: type, optimizer: Any) -> None:
        self._copy: Any = object.__new__(_recording(users_class))
        for name, value in vars(optimizer).items():
            if name != "_paddle_opt_ext":
                is_container = isinstance(value, (dict, set, list))
                self._copy.__dict__[name] = copy.copy(value) if is_container else value
        self._copy.__dict__["_multi_precision"] = False  # the stand-in has no master
        self._copy.trial_rate = _on_host(0.0, [])

    def run(self, optimizer: Any, param: Tensor, base_rate: float) -> tuple[float, float]:
        """Returns the parameter's own rate at the update, and the hook's factor on its weight."""
        twin = self._copy
        twin.trial_rate.fill_(base_rate)
        is_constant = isinstance(optimizer._learning_rate, float)
        twin._learning_rate = base_rate if is_constant else optimizer._learning_rate
        twin.trial_updates = []

        weight, grad = compat.as_parameter(_on_host(1.0, [1])), _on_host(1.0, [1])
        weight.name = param.name
        weight.optimize_attr = {"learning_rate": _own_rate(param)}
        options = _options_of(twin)
        block = paddle.base.framework.default_main_program().global_block()
        try:
            with paddle.no_grad():
                twin._append_optimize_op(block, (weight, grad))
        except Exception as error:  # the suite's own, which stock's step will raise again
            raise Unsupported(f"its hook fails on trial, with {error!r}") from None

        if len(twin.trial_updates) == 1:
            rate, factor, *rest = twin.trial_updates[0]
            is_restored = _own_rate(weight) == _own_rate(param) and weight.item() == factor
            if is_restored and rest == [1.0, options]:
                return rate, factor
        raise Unsupported("its hook does more than set a rate and decay the weight")


@functools.cache
def _recording(users_class: type) -> type:
    """Returns the user's class, with a recorder in place of Paddle's update."""

    class Recorder(paddle.optimizer.adamw.AdamW):
        trial_rate: Tensor
        trial_updates: list[tuple[Any, ...]]

        def _global_learning_rate(self, program: Any = None) -> Tensor:
            return self.trial_rate  # as in Paddle, one tensor whose value changes

        def _append_optimize_op(self, block: Any, pair: Any) -> None:
            weight, grad = pair
            seen = _own_rate(weight), weight.item(), grad.item(), _options_of(self)
            self.trial_updates.append(seen)

    return type(users_class)(users_class.__name__, (users_class, Recorder), {})


def _options_of(optimizer: Any) -> list[Any]:
    names = ("_beta1", "_beta2", "_epsilon", "_weight_decay", "_learning_rate", "_lr_ratio")
    return [getattr(optimizer, name) for name in names]


def _on_host(value: float, shape: list[int]) -> Tensor:
    return compat.full(shape, value, "float32", compat.host_place())


def _function_of(optimizer: Any) -> Any:
    return next(vars(optimizer)[name] for name in _FUNCTION_NAMES if name in vars(optimizer))


def _own_rate(param: Tensor) -> float:
    return param.optimize_attr["learning_rate"]


def _ratio(function: Any, param: Tensor) -> float:
    """Returns the factor on the rate, which the function returns, or multiplies into it."""
    if function is None:
        return 1.0
    attributes = param.optimize_attr
    own_rate = attributes["learning_rate"]
    try:
        returned = function(param)
        multiplied = attributes["learning_rate"]
    finally:
        attributes["learning_rate"] = own_rate
    if returned is not None:
        return returned
    return multiplied / own_rate if own_rate else 1.0
