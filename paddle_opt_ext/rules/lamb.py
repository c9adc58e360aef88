"""Lamb: Adam's direction, scaled to each layer's norm."""

from __future__ import annotations

import math
from typing import ClassVar

from .. import checks
from .adam import MOMENT_OPTIONS, Adam
from .base import DECAY_CORRECTION, Constants, Group, Named, Terms


class Lamb(Adam):
    name, number = "Lamb", 2
    also_loads: ClassVar = []
    decay_option, decay_function = "lamb_weight_decay", "exclude_from_weight_decay_fn"
    has_trust_ratio = True
    options: ClassVar = {
        **MOMENT_OPTIONS,
        **DECAY_CORRECTION,
        "lamb_weight_decay": checks.decay,
        "exclude_from_weight_decay_fn": checks.function,
        "exclude_from_layer_adaptation_fn": checks.function,
        "always_adapt": checks.flag,
        "trust_clip": checks.flag,
        "weight_norm_bounds": checks.bounds,
    }

    def constants(self, group: Group) -> Constants:
        low, high = group["weight_norm_bounds"] or (0.0, math.inf)
        return *super().constants(group), low, high, 1.0 if group["trust_clip"] else math.inf

    def terms(self, named: Named, group: Group) -> Terms:
        no_decay = group["exclude_from_weight_decay_fn"]
        no_ratio = group["exclude_from_layer_adaptation_fn"]
        decays = no_decay is None or not no_decay(named.param)
        adapts = not no_ratio(named.param) if no_ratio else decays or group["always_adapt"]
        return Terms(group["lamb_weight_decay"] if decays else 0.0, adapt=adapts)

    @staticmethod
    def trust_ratio(weight_norm: float, update_norm: float, constants: Constants) -> float:
        low, high, limit = constants[3:]
        if weight_norm == 0 or update_norm == 0:
            return 1.0
        return min(min(max(weight_norm, low), high) / update_norm, limit)
