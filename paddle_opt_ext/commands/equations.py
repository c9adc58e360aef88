"""One step of each optimizer in float64 NumPy, from the equations of the manual."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..optimizers.adam import Adam
from ..optimizers.adamw import AdamWCustom
from ..optimizers.adamw_mini import AdamWMini
from ..optimizers.lamb import Lamb
from ..optimizers.momentum import Momentum
from ..optimizers.muon import Muon
from ..optimizers.rmsprop import RMSProp
from ..optimizers.sgd import SGD

RATE = 0.1
DECAY = 0.1
_BETA1 = 0.9
_BETA2 = 0.95
_EPSILON = 1e-6

State = dict[str, np.ndarray]  # the weight, and each buffer


class Equations(NamedTuple):
    keywords: dict[str, Any]  # which give the optimizer these equations
    buffers: tuple[str, ...]
    step: Callable[[State, np.ndarray, int], State]  # of the old state, the gradient and t


def _adam_direction(old: State, g: np.ndarray, g_squared: np.ndarray, t: int) -> tuple[Any, State]:
    m = _BETA1 * old["moment1"] + (1 - _BETA1) * g
    v = _BETA2 * old["moment2"] + (1 - _BETA2) * g_squared
    direction = m / (1 - _BETA1**t) / (np.sqrt(v / (1 - _BETA2**t)) + _EPSILON)
    return direction, {"moment1": m, "moment2": v}


def _adamw(old: State, g: np.ndarray, t: int) -> State:
    direction, moments = _adam_direction(old, g, g * g, t)
    return {"weight": old["weight"] - RATE * (direction + DECAY * old["weight"]), **moments}


def _adam_mini(old: State, g: np.ndarray, t: int) -> State:
    direction, moments = _adam_direction(old, g, (g * g).mean(axis=0), t)
    return {"weight": old["weight"] - RATE * (direction + DECAY * old["weight"]), **moments}


def _lamb(old: State, g: np.ndarray, t: int) -> State:
    direction, moments = _adam_direction(old, g, g * g, t)
    update = direction + DECAY * old["weight"]
    trust = np.linalg.norm(old["weight"]) / np.linalg.norm(update)
    return {"weight": old["weight"] - RATE * trust * update, **moments}


def _adam(old: State, g: np.ndarray, t: int) -> State:
    g = g + DECAY * old["weight"]
    direction, moments = _adam_direction(old, g, g * g, t)
    return {"weight": old["weight"] - RATE * direction, **moments}


def _sgd(old: State, g: np.ndarray, t: int) -> State:
    return {"weight": old["weight"] - RATE * (g + DECAY * old["weight"])}


def _momentum(old: State, g: np.ndarray, t: int) -> State:
    velocity = _BETA1 * old["velocity"] + g + DECAY * old["weight"]
    return {"weight": old["weight"] - RATE * velocity, "velocity": velocity}


def _rmsprop(old: State, g: np.ndarray, t: int) -> State:
    g = g + DECAY * old["weight"]
    mean_square = _BETA2 * old["mean_square"] + (1 - _BETA2) * g * g
    momentum = _BETA1 * old["momentum"] + RATE * g / np.sqrt(mean_square + _EPSILON)
    return {"weight": old["weight"] - momentum, "mean_square": mean_square, "momentum": momentum}


def _muon(old: State, g: np.ndarray, t: int) -> State:
    """The iteration acts on the singular values alone. Every matrix here is tall, so s is 0.2."""
    m = _BETA1 * old["moment1"] + (1 - _BETA1) * g
    left, values, right = np.linalg.svd(_BETA1 * m + (1 - _BETA1) * g, full_matrices=False)
    values = values / np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    update = 0.2 * (left * values) @ right + DECAY * old["weight"]
    return {"weight": old["weight"] - RATE * update, "moment1": m}


_DECAY = {"weight_decay": DECAY}
_MOMENTS = {"beta1": _BETA1, "beta2": _BETA2, "epsilon": _EPSILON}
_TWO_MOMENTS = ("moment1", "moment2")
EQUATIONS: dict[type, Equations] = {
    AdamWCustom: Equations(_DECAY | _MOMENTS, _TWO_MOMENTS, _adamw),
    AdamWMini: Equations(_DECAY | _MOMENTS, _TWO_MOMENTS, _adam_mini),
    Lamb: Equations({"lamb_weight_decay": DECAY, **_MOMENTS}, _TWO_MOMENTS, _lamb),
    Adam: Equations(_DECAY | _MOMENTS, _TWO_MOMENTS, _adam),
    Momentum: Equations({**_DECAY, "momentum": _BETA1}, ("velocity",), _momentum),
    SGD: Equations(_DECAY, (), _sgd),
    RMSProp: Equations(
        {**_DECAY, "momentum": _BETA1, "rho": _BETA2, "epsilon": _EPSILON},
        ("mean_square", "momentum"),
        _rmsprop,
    ),
    Muon: Equations(
        {**_DECAY, "momentum": _BETA1, "ns_matmul_dtype": "float32"}, ("moment1",), _muon
    ),
}
