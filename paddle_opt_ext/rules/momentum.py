"""Momentum, as Paddle has it."""

from __future__ import annotations

from paddle import Tensor

from ..common import checks
from ..common.request import Buffer, State
from ..paddle_api.compat import scaled
from .base import CAUTION, Algorithm, Constants, Group, Rule, Scalars, Terms


class MomentumRule(Rule):
    number = 3
    declared = (Buffer("velocity", signed=True),)
    caution_buffer = "velocity"

    def constants(self, group: Group) -> Constants:
        return group["momentum"], float(group["use_nesterov"])

    def update(self, g: Tensor, state: State, scalars: Scalars) -> tuple[State, Tensor]:
        momentum, looks_ahead = scalars.constants
        velocity = scaled(state["velocity"], momentum) + g
        direction = g + scaled(velocity, momentum) if looks_ahead else velocity
        return {"velocity": velocity}, direction


MOMENTUM = Algorithm(
    "Momentum",
    rules=(MomentumRule(),),
    options={
        **CAUTION,
        "momentum": checks.number,
        "use_nesterov": checks.flag,
        "weight_decay": checks.regularizer,
        "rescale_grad": checks.number,
    },
    terms=lambda named, group: Terms(grad_scale=group["rescale_grad"]),
)
