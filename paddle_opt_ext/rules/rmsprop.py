"""RMSProp, as Paddle has it: ε is under the root, and the momentum includes the rate."""

from __future__ import annotations

import itertools

import paddle
from paddle import Tensor

from .. import formats
from ..common import checks
from ..common.errors import Unsupported
from ..common.request import Buffer, State
from ..paddle_api.compat import scalar_like, scaled
from .base import CAUTION, Algorithm, Constants, Group, Rule, Scalars


class RmsPropRule(Rule):
    number = 6
    declared = (
        Buffer("mean_square", signed=False),
        Buffer("momentum", signed=True, gapless=True),
        Buffer("mean_grad", signed=True, in_accumulators=False),
    )
    saved_when_unused = ("momentum", "mean_grad")
    applies_rate = True

    def buffers(self, group: Group) -> tuple[Buffer, ...]:
        are_needed = (True, group["momentum"], group["centered"])
        return tuple(itertools.compress(self.declared, are_needed))

    def constants(self, group: Group) -> Constants:
        return group["rho"], group["epsilon"], group["momentum"], float(group["centered"])

    def update(self, g: Tensor, state: State, scalars: Scalars) -> tuple[State, Tensor]:
        rho, epsilon, momentum, is_centered = scalars.constants
        new = {"mean_square": scaled(state["mean_square"], rho) + scaled(g * g, 1 - rho)}
        variance = new["mean_square"]
        if is_centered:
            new["mean_grad"] = scaled(state["mean_grad"], rho) + scaled(g, 1 - rho)
            variance = variance - new["mean_grad"] * new["mean_grad"]
            # Rounding can make it negative.
            variance = paddle.where(variance < 0, paddle.zeros_like(variance), variance)
        root = (variance + scalar_like(variance, max(epsilon, 1e-30))).sqrt()
        direction = scaled(g, scalars.rate) / root
        if "momentum" in state:
            new["momentum"] = direction = scaled(state["momentum"], momentum) + direction
        return new, direction


def _check_format(group: Group) -> None:
    if group["centered"] and not formats.MOMENT_FORMATS[group["moment_format"]].is_full_precision:
        raise Unsupported(
            "centered=True needs moment_format='float32': it subtracts two moments, and where the "
            "gradient is steady, rounding them would leave nothing to divide by"
        )


RMSPROP = Algorithm(
    "RMSProp",
    rules=(RmsPropRule(),),
    options={
        **CAUTION,
        "rho": checks.beta,
        "epsilon": checks.number,
        "momentum": checks.number,
        "centered": checks.flag,
        "weight_decay": checks.regularizer,
    },
    check_together=_check_format,
    buffers_depend_on="momentum and centered",
)
