"""Adam, with its weight decay in the gradient or decoupled from it."""

from __future__ import annotations

import math
from typing import ClassVar

import paddle
from paddle import Tensor

from ..common import checks
from ..common.request import Buffer, State
from ..paddle_api.compat import scaled
from .base import (
    CAUTION,
    DECAY_CORRECTION,
    Algorithm,
    Constants,
    Group,
    Named,
    Rule,
    Scalars,
    Terms,
)

MOMENT_OPTIONS = {"beta1": checks.beta, "beta2": checks.beta, "epsilon": checks.number}


def advance_first(g: Tensor, state: State, scalars: Scalars) -> State:
    """m ← β₁m + (1−β₁)g"""
    beta1 = scalars.constants[0]
    return {"moment1": scaled(state["moment1"], beta1) + scaled(g, 1 - beta1)}


def advance_second(g_squared: Tensor, state: State, scalars: Scalars) -> State:
    """v ← β₂v + (1−β₂)g², and with AMSGrad also the largest v so far."""
    beta2 = scalars.constants[1]
    v = scaled(state["moment2"], beta2) + scaled(g_squared, 1 - beta2)
    if "moment2_max" not in state:
        return {"moment2": v}
    peak = state["moment2_max"]
    return {"moment2": v, "moment2_max": paddle.where(peak > v, peak, v)}


def preconditioner(state: State, scalars: Scalars) -> Tensor:
    """Returns the factor on m, which is 1 / (1−β₁ᵗ) / (√(v / (1−β₂ᵗ)) + ε)."""
    beta1, beta2, epsilon = scalars.constants[:3]
    v = state.get("moment2_max", state["moment2"])
    one = paddle.ones_like(v)
    root = scaled(v.sqrt(), 1 / math.sqrt(1 - beta2**scalars.step))
    denominator = root + scaled(one, max(epsilon, 1e-30))
    return scaled(one, 1 / (1 - beta1**scalars.step)) / denominator


class AdamRule(Rule):
    number = 0
    declared: ClassVar[tuple[Buffer, ...]] = (
        Buffer("moment1", signed=True),
        Buffer("moment2", signed=False),
        Buffer("moment2_max", signed=False, in_accumulators=False),
    )
    powers: ClassVar = {"beta1_pow_acc": 0, "beta2_pow_acc": 1}
    caution_buffer = "moment1"

    def buffers(self, group: Group) -> tuple[Buffer, ...]:
        return self.declared if group.get("amsgrad") else self.declared[:2]

    def constants(self, group: Group) -> Constants:
        return group["beta1"], group["beta2"], group["epsilon"]

    def update(self, g: Tensor, state: State, scalars: Scalars) -> tuple[State, Tensor]:
        new = advance_first(g, state, scalars) | advance_second(g * g, state, scalars)
        return new, new["moment1"] * preconditioner(new, scalars)


def adamw_terms(named: Named, group: Group) -> Terms:
    """Asks the user's two functions for the parameter's decay and its factor on the rate."""
    decay_function = group["apply_decay_param_fun"]
    decays = decay_function is None or decay_function(named.name)
    weight_decay = group["weight_decay"] if decays else 0.0
    ratio = 1.0 if group["lr_ratio"] is None else checks.by_value(group["lr_ratio"](named.param))
    terms = Terms(weight_decay, ratio)
    if "adjust_terms" in group:  # the launcher's, for the suites' AdamWDL
        return group["adjust_terms"](named.name, terms)
    return terms


ADAM = Algorithm(
    "Adam",
    rules=(AdamRule(),),
    options={
        **MOMENT_OPTIONS,
        **CAUTION,
        "weight_decay": checks.regularizer,
        "lazy_mode": checks.flag,
        "amsgrad": checks.flag,
    },
    also_loads=("AdamWCustom",),
    buffers_depend_on="amsgrad",
)

ADAMW = Algorithm(
    "AdamWCustom",
    rules=(AdamRule(),),
    options={
        **ADAM.options,
        **DECAY_CORRECTION,
        "weight_decay": checks.decay,
        "apply_decay_param_fun": checks.function,
        "lr_ratio": checks.function,
    },
    terms=adamw_terms,
    also_loads=("Adam",),
    decay_function="apply_decay_param_fun",
    buffers_depend_on="amsgrad",
)
