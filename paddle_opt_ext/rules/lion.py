"""Lion, which steps along the sign of a momentum."""

from __future__ import annotations

import paddle
from paddle import Tensor

from ..common import checks
from ..common.request import Buffer, State
from ..paddle_api.compat import scaled
from .adam import adamw_terms
from .base import CAUTION, DECAY_CORRECTION, Algorithm, Constants, Group, Rule, Scalars


class LionRule(Rule):
    number = 8
    declared = (Buffer("moment1", signed=True),)

    def constants(self, group: Group) -> Constants:
        return group["beta1"], group["beta2"]

    def update(self, g: Tensor, state: State, scalars: Scalars) -> tuple[State, Tensor]:
        beta1, beta2 = scalars.constants
        m = state["moment1"]
        mixed = scaled(m, beta1) + scaled(g, 1 - beta1)
        direction = paddle.where(mixed.isnan(), mixed, mixed.sign())  # whose sign would hide a NaN
        return {"moment1": scaled(m, beta2) + scaled(g, 1 - beta2)}, direction


LION = Algorithm(
    "Lion",
    rules=(LionRule(),),
    options={
        **CAUTION,
        **DECAY_CORRECTION,
        "beta1": checks.beta,
        "beta2": checks.beta,
        "weight_decay": checks.decay,
        "apply_decay_param_fun": checks.function,
        "lr_ratio": checks.function,
    },
    terms=adamw_terms,
    decay_function="apply_decay_param_fun",
)
