"""Checking arguments. Each check returns the value in its plain Python form."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import paddle
from paddle.regularizer import L2Decay, WeightDecayRegularizer

Check = Callable[[str, Any], Any]  # of a name and a value


def number(name: str, value: Any, below: float = math.inf) -> float:
    """A finite number from 0 up, given as a Python, NumPy or one-element Paddle value."""
    value = by_value(value)
    if isinstance(value, (bool, np.bool_)) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 <= float(value) < below:
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{name} must be at least 0 and {limit}, not {value}")
    return float(value)


def by_value(value: Any) -> Any:
    """A tensor as the number that it holds now, so that a change in place shows in a comparison."""
    is_array = isinstance(value, (paddle.Tensor, np.ndarray)) and math.prod(value.shape) == 1
    return value.astype("float64").item() if is_array else value


def beta(name: str, value: Any) -> float:
    return number(name, value, below=1)


def whole_number(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
    return int(value)


def decay(name: str, value: Any) -> float:
    if isinstance(value, WeightDecayRegularizer):
        raise TypeError(
            f"{name} must be a number: this decay is decoupled from the gradient. "
            f"For {type(value).__name__}, use ParamAttr(regularizer=...)."
        )
    return 0.0 if value is None else number(name, value)


def regularizer(name: str, value: Any) -> WeightDecayRegularizer | None:
    if value is None or isinstance(value, WeightDecayRegularizer):
        return value
    return L2Decay(number(name, value))


def peak(name: str, value: Any) -> float | None:
    if value is not None and (value := number(name, value)) == 0:
        raise ValueError(f"{name} must be above 0")
    return value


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
