"""Checking hyperparameters. Each checker returns the value in its plain Python form."""

from __future__ import annotations

import difflib
import inspect
import math
import numbers
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.optimizer import lr


def number(name: str, value: Any, below: float = math.inf) -> float:
    """A finite number from 0 up, given as a Python, NumPy or one-element Paddle value."""
    if isinstance(value, (paddle.Tensor, np.ndarray)) and math.prod(value.shape) == 1:
        value = value.astype("float64").item()
    if isinstance(value, (bool, np.bool_)) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 <= float(value) < below:
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{name} must be at least 0 and {limit}, not {value}")
    return float(value)


def whole_number(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
    return int(value)


def decay(name: str, value: Any) -> float:
    if isinstance(value, paddle.regularizer.WeightDecayRegularizer):
        raise TypeError(
            f"{name} must be a number: this decay is decoupled from the gradient. "
            f"For {type(value).__name__}, use ParamAttr(regularizer=...)."
        )
    return 0.0 if value is None else number(name, value)


def peak(name: str, value: Any) -> float | None:
    if value is not None and number(name, value) == 0:
        raise ValueError(f"{name} must be above 0")
    return None if value is None else number(name, value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (numbers.Integral, np.bool_)) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def function(name: str, value: Any) -> Callable[..., Any] | None:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function or None, not {type(value).__name__}")
    return value


def clip(name: str, value: Any) -> Any:
    # Fleet's clips derive from nothing, but do have this method.
    if value is not None and (isinstance(value, type) or not hasattr(value, "_dygraph_clip")):
        raise TypeError(f"{name} must be a clip object such as ClipGradByGlobalNorm(1.0) or None")
    if not (limit := getattr(value, "clip_norm", 0)) >= 0:
        raise ValueError(f"the clip_norm of {name} must be at least 0, not {limit}")
    return value


def bounds(name: str, value: Any) -> tuple[float, float] | None:
    if value is None:
        return None
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"{name} must be a pair (low, high) or None, not {value!r}")
    low, high = (end if end == math.inf else number(name, end) for end in value)
    if low > high or high == 0 or low == math.inf:
        raise ValueError(f"{name} needs a finite low <= high and high > 0, not {value!r}")
    return low, high


def choice(name: str, value: Any, among: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in among:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, among))}, not {value!r}")
    return value


# What a group may override, on the optimizers that have it.
CHECKERS: dict[str, Callable[[str, Any], Any]] = {
    "beta1": partial(number, below=1),
    "beta2": partial(number, below=1),
    "epsilon": number,
    "weight_decay": decay,
    "lamb_weight_decay": decay,
    "corrected_weight_decay": flag,
    "max_learning_rate": peak,
    "maximize": flag,
    "caution": flag,
    "amsgrad": flag,
    "lazy_mode": flag,
    "grad_clip": clip,
    "moment_format": partial(choice, among=("float32", "bfloat16", "int8")),
    "master_format": partial(choice, among=("float32", "split32", "split24", "stochastic")),
    "lr_ratio": function,
    "apply_decay_param_fun": function,
    "exclude_from_weight_decay_fn": function,
    "exclude_from_layer_adaptation_fn": function,
    "always_adapt": flag,
    "trust_clip": flag,
    "weight_norm_bounds": bounds,
}

_OTHER_NAMES = {"lr": "learning_rate", "eps": "epsilon", "betas": "beta1", "wd": "weight_decay"}


def check_group_keys(group: dict[str, Any], hyperparameters: Iterable[str]) -> None:
    allowed = ["params", "name", "learning_rate", *hyperparameters]
    for key in group:
        if key not in allowed:
            near = difflib.get_close_matches(_OTHER_NAMES.get(key, str(key)), allowed, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"It takes {', '.join(allowed)}."
            raise ValueError(f"a parameter group has the unknown key {key!r}. {hint}")


def peak_of(rate: Any) -> float:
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


def forwarding_signature(own: Any, inherited: Any) -> inspect.Signature:
    """The full signature of a constructor that passes `*arguments, **keywords` on, for help()."""
    added = [p for p in inspect.signature(own).parameters.values() if p.kind is p.KEYWORD_ONLY]
    signature = inspect.signature(inherited)
    return signature.replace(parameters=[*signature.parameters.values(), *added])
