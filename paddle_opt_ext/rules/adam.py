"""Adam, with its weight decay in the gradient or decoupled."""

from __future__ import annotations

import math
from typing import ClassVar

import paddle
from paddle import Tensor

from .. import checks
from ..paddle_api.compat import scaled
from ..request import Buffer, State
from .base import DECAY_CORRECTION, Constants, Group, Named, Rule, Terms

MOMENT_OPTIONS = {"beta1": checks.beta, "beta2": checks.beta, "epsilon": checks.number}


def advance_first(g: Tensor, state: State, constants: Constants) -> State:
    beta1 = constants[0]
    return {"moment1": scaled(state["moment1"], beta1) + scaled(g, 1 - beta1)}


def advance_second(g_squared: Tensor, state: State, constants: Constants) -> State:
    beta2 = constants[1]
    v = scaled(state["moment2"], beta2) + scaled(g_squared, 1 - beta2)
    if (peak := state.get("moment2_max")) is None:
        return {"moment2": v}
    return {"moment2": v, "moment2_max": paddle.where(peak > v, peak, v)}


def preconditioner(state: State, constants: Constants, t: int) -> Tensor:
    beta1, beta2, epsilon = constants[:3]
    v = state.get("moment2_max", state["moment2"])
    one = paddle.ones_like(v)
    root = scaled(v.sqrt(), 1 / math.sqrt(1 - beta2**t))
    return scaled(one, 1 / (1 - beta1**t)) / (root + scaled(one, max(epsilon, 1e-30)))


class Adam(Rule):
    name, number = "Adam", 0
    also_loads: ClassVar = ["AdamWCustom"]
    declared: ClassVar[tuple[Buffer, ...]] = (
        Buffer("moment1", signed=True),
        Buffer("moment2", signed=False),
        Buffer("moment2_max", signed=False, filed=False),
    )
    options: ClassVar = {
        **MOMENT_OPTIONS,
        "weight_decay": checks.regularizer,
        "lazy_mode": checks.flag,
        "amsgrad": checks.flag,
    }
    powers: ClassVar = {"beta1_pow_acc": 0, "beta2_pow_acc": 1}

    def buffers(self, group: Group) -> tuple[Buffer, ...]:
        return self.declared if group.get("amsgrad") else self.declared[:2]

    def constants(self, group: Group) -> Constants:
        return group["beta1"], group["beta2"], group["epsilon"]

    @staticmethod
    def advance(g: Tensor, state: State, constants: Constants) -> State:
        return advance_first(g, state, constants) | advance_second(g * g, state, constants)

    @staticmethod
    def direction(g: Tensor, state: State, constants: Constants, t: int) -> Tensor:
        return state["moment1"] * preconditioner(state, constants, t)


class AdamW(Adam):
    name = "AdamWCustom"
    also_loads: ClassVar = ["Adam"]
    decay_function = "apply_decay_param_fun"
    options: ClassVar = {
        **Adam.options,
        **DECAY_CORRECTION,
        "weight_decay": checks.decay,
        "apply_decay_param_fun": checks.function,
        "lr_ratio": checks.function,
    }

    def terms(self, named: Named, group: Group) -> Terms:
        decays, ratio = group["apply_decay_param_fun"], group["lr_ratio"]
        return Terms(
            group["weight_decay"] if decays is None or decays(named.name) else 0.0,
            1.0 if ratio is None else checks.by_value(ratio(named.param)),
        )
