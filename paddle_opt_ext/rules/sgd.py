"""Plain gradient descent, which keeps no buffer."""

from __future__ import annotations

from paddle import Tensor

from ..common import checks
from ..common.request import State
from .base import Algorithm, Rule, Scalars


class SgdRule(Rule):
    number = 5

    def update(self, g: Tensor, state: State, scalars: Scalars) -> tuple[State, Tensor]:
        return {}, g


PLAIN_SGD = Algorithm("SGD", rules=(SgdRule(),), options={"weight_decay": checks.regularizer})
