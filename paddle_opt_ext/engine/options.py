"""An optimizer's options: those fixed at construction, and those that a group may override.

The second kind is read anew at every step, because users, callbacks and wrappers change it.
"""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Protocol, get_args

import numpy as np
from paddle import Tensor
from paddle.optimizer import lr

from .. import checks
from ..backends import BackendName
from ..rules.base import Rule

MomentFormat = Literal["float32", "bfloat16", "int8"]
MasterFormat = Literal["float32", "split32", "split24", "stochastic"]

SHARED_OPTIONS: dict[str, checks.Check] = {
    "grad_clip": checks.clip,
    "maximize": checks.flag,
    "caution": checks.flag,
    "moment_format": partial(checks.choice, among=get_args(MomentFormat)),
    "master_format": partial(checks.choice, among=get_args(MasterFormat)),
}
_OTHER_NAMES = {"lr": "learning_rate", "eps": "epsilon", "betas": "beta1", "wd": "weight_decay"}


class Quantized(Protocol):
    """A weight that is trained through a float32 master: see QuantizedWeight."""

    def dequantized(self) -> Tensor: ...
    def refresh(self, master: Tensor) -> None: ...
    def store(self, master: Tensor) -> None: ...


@dataclass(frozen=True)
class Config:
    rule: Rule
    backend: BackendName = "auto"
    skip_nonfinite: bool = False
    capturable: bool = False
    rounding_seed: int = 0
    offload: bool = False
    quantized: Mapping[str, Quantized] = field(default_factory=dict)  # by generated name

    def __post_init__(self) -> None:
        checks.choice("backend", self.backend, get_args(BackendName))
        checks.flag("skip_nonfinite", self.skip_nonfinite)
        checks.flag("tensorwise_offload_optimizer", self.offload)
        checks.whole_number("rounding_seed", self.rounding_seed, 0, 2**31 - 1)
        if checks.flag("capturable", self.capturable) and self.backend == "composite":
            raise ValueError("capturable=True needs the fused kernels, not backend='composite'")


def options_of(rule: Rule) -> dict[str, checks.Check]:
    return {**SHARED_OPTIONS, **rule.options}


def check_group(group: Mapping[str, Any], rule: Rule) -> None:
    """For a group as the user gave it."""
    known = options_of(rule)
    allowed = ["params", "name", "learning_rate", *known]
    for key, value in group.items():
        if key not in allowed:
            near = difflib.get_close_matches(_OTHER_NAMES.get(key, str(key)), allowed, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"It takes {', '.join(allowed)}."
            raise ValueError(f"a parameter group has the unknown key {key!r}. {hint}")
        if key in known:
            known[key](f"a group's {key}", value)
    checks.number("a group's learning_rate (a multiplier)", group.get("learning_rate", 1))


def checked(values: Mapping[str, Any], rule: Rule) -> dict[str, Any]:
    """Each option in its plain Python form."""
    known = {**options_of(rule), "learning_rate": checks.number}
    return {key: known[key](key, value) if key in known else value for key, value in values.items()}


def check_combinations(groups: Iterable[Mapping[str, Any]]) -> None:
    groups = list(groups)
    corrects = any(group.get("corrected_weight_decay") for group in groups)
    if not corrects and any(group.get("max_learning_rate") for group in groups):
        raise ValueError("max_learning_rate has no effect without corrected_weight_decay=True")


def peak_of(rate: float | lr.LRScheduler) -> float:
    """The highest rate of a schedule, or a constant rate itself."""
    if not isinstance(rate, lr.LRScheduler):
        return float(rate)
    if isinstance(rate, lr.LinearWarmup):
        return float(rate.end_lr)
    if isinstance(rate, lr.PiecewiseDecay):
        return float(max(rate.values))
    if isinstance(rate, lr.NoamDecay):
        return rate.base_lr / math.sqrt(rate.d_model * rate.warmup_steps)
    if isinstance(rate, lr.OneCycleLR):
        return float(max(rate._lr_config))
    if isinstance(rate, lr.CyclicLR):
        return rate.base_lr + rate.amplitude
    return float(rate.base_lr)


class GroupResolver:
    """Gives each group all its options, and checks them again only when one has changed."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._known: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}

    def resolve(
        self,
        index: int,
        group: Mapping[str, Any],
        defaults: Mapping[str, Any],
        rate: float | lr.LRScheduler,
    ) -> dict[str, Any]:
        """`rate` gives the default peak for corrected weight decay."""
        values = {**defaults, **group, "params": None}
        if values.get("corrected_weight_decay") and values["max_learning_rate"] is None:
            values["max_learning_rate"] = peak = peak_of(rate)
            if peak <= 0:
                raise ValueError(
                    "corrected_weight_decay needs max_learning_rate when the rate is 0"
                )
        mutable = (Tensor, np.ndarray, list, tuple)  # a change in place must show
        values |= checked({k: v for k, v in values.items() if isinstance(v, mutable)}, self._rule)
        if index not in self._known or self._known[index][0] != values:
            check_group(group, self._rule)
            if values["master_format"] != "float32" and not values["multi_precision"]:
                raise ValueError("a master_format other than 'float32' needs multi_precision=True")
            calls = any(
                check is checks.function and values[k] for k, check in self._rule.options.items()
            )
            resolved = {**checked(values, self._rule), "has_functions": calls}
            self._rule.matrices(resolved)  # which checks its options together
            self._known[index] = values, resolved
        return self._known[index][1]
