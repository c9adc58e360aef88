"""An optimizer's options: those fixed at construction, and those that a group may override.

The second kind is read anew at every step, because users, callbacks and wrappers change it.
"""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args

from paddle.optimizer import lr

from .. import formats
from ..backends import BackendName
from ..common import checks
from ..common.errors import Unsupported
from ..rules.base import Algorithm, Group
from .quantization import QuantizedWeight

_SHARED_OPTIONS: dict[str, checks.Check] = {
    "grad_clip": checks.clip,
    "maximize": checks.flag,
    "moment_format": partial(checks.choice, among=tuple(formats.MOMENT_FORMATS)),
    "master_format": partial(checks.choice, among=formats.MASTER_FORMAT_NAMES),
}
_TORCH_NAMES = {"lr": "learning_rate", "eps": "epsilon", "betas": "beta1", "wd": "weight_decay"}


@dataclass(frozen=True)
class Config:
    """The options that are fixed at construction."""

    algorithm: Algorithm
    backend: BackendName = "auto"
    skip_nonfinite: bool = False
    capturable: bool = False
    rounding_seed: int = 0
    offload: bool = False
    quantized: Mapping[str, QuantizedWeight] = field(default_factory=dict)  # by generated name

    def __post_init__(self) -> None:
        checks.choice("backend", self.backend, get_args(BackendName))
        checks.flag("skip_nonfinite", self.skip_nonfinite)
        checks.flag("capturable", self.capturable)
        checks.whole_number("rounding_seed", self.rounding_seed, 0, 2**31 - 1)
        checks.flag("tensorwise_offload_optimizer", self.offload)
        if self.capturable and self.backend == "composite":
            raise Unsupported("capturable=True needs the fused kernels, not backend='composite'")


def options_of(algorithm: Algorithm) -> dict[str, checks.Check]:
    """Returns the check of each option that a group may override."""
    return {**_SHARED_OPTIONS, **algorithm.options}


def check_group(group: Mapping[str, Any], algorithm: Algorithm) -> None:
    """Raises for an unknown key or a bad value in a group as the user gave it."""
    known = options_of(algorithm)
    allowed = ["params", "name", "learning_rate", *known]
    for key, value in group.items():
        if key not in allowed:
            near = difflib.get_close_matches(_TORCH_NAMES.get(key, str(key)), allowed, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"It takes {', '.join(allowed)}."
            raise Unsupported(f"a parameter group has the unknown key {key!r}. {hint}")
        if key in known:
            known[key](f"a group's {key}", value)
    checks.number("a group's learning_rate (a multiplier)", group.get("learning_rate", 1))


def checked(values: Mapping[str, Any], algorithm: Algorithm) -> dict[str, Any]:
    """Returns the values with each option checked, and in its plain Python form."""
    known = {**options_of(algorithm), "learning_rate": checks.number}
    return {key: known[key](key, value) if key in known else value for key, value in values.items()}


def resolved(values: Mapping[str, Any], algorithm: Algorithm) -> Group:
    """Returns all options of one group, checked one by one and together."""
    group = checked(values, algorithm)
    if group["master_format"] != "float32" and not group["multi_precision"]:
        raise Unsupported("a master_format other than 'float32' needs multi_precision=True")
    algorithm.check_together(group)
    has_functions = any(group[key] for key in functions_of(algorithm))
    return {"caution": False, **group, "has_functions": has_functions}


def functions_of(algorithm: Algorithm) -> list[str]:
    """Returns the options that are functions of a parameter or of its name."""
    return [key for key, check in algorithm.options.items() if check is checks.function]


def check_across_groups(groups: Iterable[Group]) -> None:
    groups = list(groups)
    corrects = any(group.get("corrected_weight_decay") for group in groups)
    if not corrects and any(group.get("max_learning_rate") for group in groups):
        raise Unsupported("max_learning_rate has no effect without corrected_weight_decay=True")


def peak_of(rate: float | lr.LRScheduler) -> float:
    """Returns a constant rate itself, a known schedule's highest, or another's base rate."""
    if not isinstance(rate, lr.LRScheduler):
        return float(rate)
    if isinstance(rate, lr.LinearWarmup):
        return float(max(rate.start_lr, rate.end_lr, peak_of(rate.learning_rate)))
    if isinstance(rate, lr.PiecewiseDecay):
        return float(max(rate.values))
    if isinstance(rate, lr.NoamDecay):
        return rate.base_lr / math.sqrt(rate.d_model * rate.warmup_steps)
    if isinstance(rate, lr.OneCycleLR):
        return float(max(rate._lr_config))
    if isinstance(rate, lr.CyclicLR):
        return rate.base_lr + rate.amplitude
    return float(rate.base_lr)


def may_pass_its_peak(rate: float | lr.LRScheduler) -> bool:
    """Returns whether the user's own code has a say in the schedule."""
    if isinstance(rate, lr.LinearWarmup):
        return may_pass_its_peak(rate.learning_rate)
    is_users = isinstance(rate, lr.LRScheduler) and type(rate).__module__ != lr.__name__
    return is_users or isinstance(rate, (lr.LambdaDecay, lr.MultiplicativeDecay))
