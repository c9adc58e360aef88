"""Momentum, as Paddle has it."""

from __future__ import annotations

from typing import ClassVar

from paddle import Tensor

from .. import checks
from ..paddle_api.compat import scaled
from ..request import Buffer, State
from .base import Constants, Group, Named, Rule, Terms


class Momentum(Rule):
    name, number = "Momentum", 3
    declared = (Buffer("velocity", signed=True),)
    options: ClassVar = {
        "momentum": checks.number,
        "use_nesterov": checks.flag,
        "weight_decay": checks.regularizer,
        "rescale_grad": checks.number,
    }

    def constants(self, group: Group) -> Constants:
        return group["momentum"], float(group["use_nesterov"])

    def terms(self, named: Named, group: Group) -> Terms:
        return Terms(grad_scale=group["rescale_grad"])

    @staticmethod
    def advance(g: Tensor, state: State, constants: Constants) -> State:
        return {"velocity": scaled(state["velocity"], constants[0]) + g}

    @staticmethod
    def direction(g: Tensor, state: State, constants: Constants, t: int) -> Tensor:
        momentum, nesterov = constants
        return g + scaled(state["velocity"], momentum) if nesterov else state["velocity"]
