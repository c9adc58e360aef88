"""Lamb: Adam's direction, scaled to each layer's norm."""

from __future__ import annotations

import math

import paddle
from paddle import Tensor

from ..common import checks
from ..paddle_api.compat import scalar_like
from .adam import MOMENT_OPTIONS, AdamRule
from .base import (
    CAUTION,
    DECAY_CORRECTION,
    Algorithm,
    Constants,
    Group,
    Named,
    Scalars,
    Terms,
    WithTrustRatio,
)


class LambRule(AdamRule, WithTrustRatio):
    number = 2

    def constants(self, group: Group) -> Constants:
        low, high = group["weight_norm_bounds"] or (0.0, math.inf)
        largest_ratio = 1.0 if group["trust_clip"] else math.inf
        return *super().constants(group), low, high, largest_ratio

    def trust_ratio(self, weight_norm: Tensor, update_norm: Tensor, scalars: Scalars) -> Tensor:
        low, high, largest_ratio = (scalar_like(weight_norm, x) for x in scalars.constants[3:])
        bounded = weight_norm.maximum(low).minimum(high)
        ratio = (bounded / update_norm).minimum(largest_ratio)
        # Not ==, for which Paddle takes any two floats within 1e-8 as equal.
        is_undefined = paddle.logical_or(weight_norm <= 0, update_norm <= 0)
        return paddle.where(is_undefined, paddle.ones_like(ratio), ratio)


def _terms(named: Named, group: Group) -> Terms:
    """Asks the user's two functions whether the parameter decays and gets a trust ratio."""
    gets_no_decay = group["exclude_from_weight_decay_fn"]
    gets_no_ratio = group["exclude_from_layer_adaptation_fn"]
    decays = gets_no_decay is None or not gets_no_decay(named.param)
    if gets_no_ratio is None:
        adapts = decays or group["always_adapt"]
    else:
        adapts = not gets_no_ratio(named.param)
    return Terms(group["lamb_weight_decay"] if decays else 0.0, adapt=adapts)


LAMB = Algorithm(
    "Lamb",
    rules=(LambRule(),),
    options={
        **MOMENT_OPTIONS,
        **CAUTION,
        **DECAY_CORRECTION,
        "lamb_weight_decay": checks.decay,
        "exclude_from_weight_decay_fn": checks.function,
        "exclude_from_layer_adaptation_fn": checks.function,
        "always_adapt": checks.flag,
        "trust_clip": checks.flag,
        "weight_norm_bounds": checks.bounds,
    },
    terms=_terms,
    decay_option="lamb_weight_decay",
    decay_function="exclude_from_weight_decay_fn",
    buffers_depend_on="amsgrad",
)
