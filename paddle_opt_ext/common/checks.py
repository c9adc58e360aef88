"""Checks of single arguments. Each takes a name and a value, and returns the plain Python value."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import paddle
from paddle.regularizer import L2Decay, WeightDecayRegularizer

from .errors import Unsupported

Check = Callable[[str, Any], Any]


def by_value(value: Any) -> Any:
    """Returns the number that a one-element tensor or array holds, and anything else as it is."""
    if isinstance(value, (paddle.Tensor, np.ndarray)) and math.prod(value.shape) == 1:
        return value.astype("float64").item()
    return value


def number(name: str, value: Any, below: float = math.inf) -> float:
    """Accepts a finite number from 0 up, as a Python, NumPy or one-element Paddle value."""
    value = by_value(value)
    if isinstance(value, (bool, np.bool_)) or not isinstance(value, numbers.Real):
        raise Unsupported(f"{name} must be a number, not {type(value).__name__}")
    if not 0 <= float(value) < below:
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise Unsupported(f"{name} must be at least 0 and {limit}, not {value}")
    return float(value)


def constant_rate(name: str, value: Any) -> float:
    """Accepts a rate that is read only once, and so nothing that could change in place."""
    if isinstance(value, (paddle.Tensor, np.ndarray)):
        raise Unsupported(
            f"{name} must be a number, as in Paddle: later changes of a tensor or array would be "
            "missed. Pass float(rate), and change it with set_lr or a scheduler."
        )
    return number(name, value)


def beta(name: str, value: Any) -> float:
    return number(name, value, below=1)


def positive_or_none(name: str, value: Any) -> float | None:
    if value is None:
        return None
    value = number(name, value)
    if value == 0:
        raise Unsupported(f"{name} must be above 0")
    return value


def fraction(name: str, value: Any) -> float:
    """Returns a number from 0 to 1, both included."""
    value = by_value(value)
    if isinstance(value, numbers.Real) and not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}")
    return number(name, value)


def whole_number(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise Unsupported(f"{name} must be an integer, not {type(value).__name__}")
    if not low <= int(value) <= high:
        raise Unsupported(f"{name} must be from {low} to {high}, not {value}")
    return int(value)


def decay(name: str, value: Any) -> float:
    """Accepts a weight decay that is decoupled from the gradient."""
    if isinstance(value, WeightDecayRegularizer):
        raise Unsupported(
            f"{name} must be a number: this decay is decoupled from the gradient. "
            f"For {type(value).__name__}, use ParamAttr(regularizer=...)."
        )
    return 0.0 if value is None else number(name, value)


def regularizer(name: str, value: Any) -> WeightDecayRegularizer | None:
    """Accepts a weight decay that is a term in the gradient. A number means L2."""
    if value is None or isinstance(value, WeightDecayRegularizer):
        return value
    return L2Decay(number(name, value))


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (numbers.Integral, np.bool_)) or value not in (0, 1):
        raise Unsupported(f"{name} must be True or False, not {value!r}")
    return bool(value)


def function(name: str, value: Any) -> Callable[..., Any] | None:
    if value is not None and not callable(value):
        raise Unsupported(f"{name} must be a function or None, not {type(value).__name__}")
    return value


def clip(name: str, value: Any) -> Any:
    if value is None:
        return None
    # Fleet's clips derive from nothing, but do have this method.
    if isinstance(value, type) or not hasattr(value, "_dygraph_clip"):
        raise Unsupported(f"{name} must be a clip object such as ClipGradByGlobalNorm(1.0) or None")
    limit = getattr(value, "clip_norm", 0)
    if not limit >= 0:
        raise Unsupported(f"the clip_norm of {name} must be at least 0, not {limit}")
    return value


def bounds(name: str, value: Any) -> tuple[float, float] | None:
    if value is None:
        return None
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise Unsupported(f"{name} must be a pair (low, high) or None, not {value!r}")
    low, high = (end if end == math.inf else number(name, end) for end in value)
    if low > high or high == 0 or low == math.inf:
        raise Unsupported(f"{name} needs a finite low <= high and high > 0, not {value!r}")
    return low, high


def choice(name: str, value: Any, among: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in among:
        raise Unsupported(f"{name} must be one of {', '.join(map(repr, among))}, not {value!r}")
    return value
