"""The table of all rules, each with its equations in float64 NumPy, as the manual has them.

`check`, the tests and the benchmarks find the rules here. This module imports nothing of the
package, so that it is a second opinion, and so that the kernels' tests can read it without Paddle.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray
State = dict[str, Array]  # by buffer, in the kernels' order


@dataclass(frozen=True)
class Options:
    """The options in the equations, under the names that most classes have for them."""

    learning_rate: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    momentum: float = 0.9
    use_nesterov: bool = False
    rho: float = 0.95
    centered: bool = False
    weight_decay: float = 0.1
    amsgrad: bool = False
    caution: bool = False
    trust_clip: bool = False
    weight_norm_bounds: tuple[float, float] | None = None
    muon_version: int = 1


# Those that `check` uses, with a rate so large that a step shows in every format.
OPTIONS = Options(learning_rate=0.1, beta2=0.95, epsilon=1e-6, use_nesterov=True)


class Before(NamedTuple):
    """One parameter, as a step finds it."""

    weight: Array
    state: State
    t: int  # the number of this step, counted from 1
    blocks: Array | None = None  # for Adam-mini, the number of each element's block

    def old(self, buffer: str) -> Array | float:
        return self.state.get(buffer, 0.0)

    def average(self, buffer: str, beta: float, value: Array) -> Array:
        return beta * self.old(buffer) + (1 - beta) * value


# The equations. Each returns the new state and the direction.


def _adam_moments(g: Array, squares: Array, p: Before, o: Options) -> tuple[State, Array]:
    """Returns the new state, and the second moment that the direction takes."""
    v = p.average("moment2", o.beta2, squares)
    state = {"moment1": p.average("moment1", o.beta1, g), "moment2": v}
    if o.amsgrad:
        v = state["moment2_max"] = np.maximum(p.old("moment2_max"), v)
    return state, v


def _adam_direction(m: Array, v: Array, p: Before, o: Options) -> Array:
    return m / (1 - o.beta1**p.t) / (np.sqrt(v / (1 - o.beta2**p.t)) + o.epsilon)


def _adam(g: Array, p: Before, o: Options) -> tuple[State, Array]:
    state, v = _adam_moments(g, g * g, p, o)
    return state, _adam_direction(state["moment1"], v, p, o)


def _adam_mini(g: Array, p: Before, o: Options) -> tuple[State, Array]:
    if p.blocks is None:
        return _adam(g, p, o)
    blocks = p.blocks.reshape(-1)
    means = np.bincount(blocks, (g * g).reshape(-1)) / np.bincount(blocks)
    state, v = _adam_moments(g, means, p, o)
    return state, _adam_direction(state["moment1"], v[p.blocks], p, o)


def factored_shape(shape: Sequence[int]) -> tuple[int, int, int] | None:
    """Returns the matrices, rows and columns of a tensor that is no convolution of three axes."""
    if len(shape) == 3:
        stacks, rows, columns = shape
    else:
        stacks, rows, columns = 1, math.prod(shape[:1]), math.prod(shape[1:])
    return (stacks, rows, columns) if stacks > 0 and rows > 1 and columns > 1 else None


def _factored(g: Array, p: Before, o: Options) -> tuple[State, Array]:
    shape = factored_shape(g.shape)
    if shape is None:
        return _adam(g, p, o)
    squares = (g * g).reshape(shape)
    means = np.concatenate([squares.mean(axis=2), squares.mean(axis=1)], axis=1)
    state, lines = _adam_moments(g, means.reshape(-1), p, o)
    r, c = np.split(lines.reshape(means.shape), [shape[1]], axis=1)
    mean = c.mean(axis=1).reshape(-1, 1, 1)
    v = r[:, :, None] * c[:, None, :] / np.where(mean == 0, np.inf, mean)
    return state, _adam_direction(state["moment1"], v.reshape(g.shape), p, o)


def _lion(g: Array, p: Before, o: Options) -> tuple[State, Array]:
    return {"moment1": p.average("moment1", o.beta2, g)}, np.sign(p.average("moment1", o.beta1, g))


def _sgd(g: Array, p: Before, o: Options) -> tuple[State, Array]:
    return {}, g


def _momentum(g: Array, p: Before, o: Options) -> tuple[State, Array]:
    velocity = o.momentum * p.old("velocity") + g
    return {"velocity": velocity}, g + o.momentum * velocity if o.use_nesterov else velocity


def _rmsprop(g: Array, p: Before, o: Options) -> tuple[State, Array]:
    """Paddle's momentum includes the rate, which the step multiplies by again."""
    mean_square = p.average("mean_square", o.rho, g * g)
    mean_grad = p.average("mean_grad", o.rho, g) if o.centered else np.zeros_like(g)
    root = np.sqrt(mean_square - mean_grad**2 + o.epsilon)
    momentum = o.momentum * p.old("momentum") + o.learning_rate * g / root
    state = {"mean_square": mean_square}
    if o.momentum:
        state["momentum"] = momentum
    if o.centered:
        state["mean_grad"] = mean_grad
    return state, momentum / o.learning_rate


def is_matrix(shape: Sequence[int]) -> bool:
    """Returns whether Muon's equations take such a tensor. The others take AdamW's."""
    return len(shape) > 1 and 0 not in shape


def orthogonalized(
    u: Array,
    version: int = 1,
    coefficients: Sequence[Sequence[float]] = ((3.4445, -4.7750, 2.0315),) * 5,
    epsilon: float = 1e-8,
) -> Array:
    """Returns Muon's update through the singular values, on which alone the iteration acts."""
    left, values, right = np.linalg.svd(u, full_matrices=False)
    values = values / np.maximum(np.linalg.norm(values, axis=-1, keepdims=True), epsilon)
    for a, b, c in coefficients:
        values = a * values + b * values**3 + c * values**5
    inputs, outputs = u.shape[-2:]
    scale = {1: max(1, outputs / inputs), 2: outputs / inputs, 3: max(inputs, outputs)}[version]
    return 0.2 * math.sqrt(scale) * (left * values[..., None, :]) @ right


def _muon(g: Array, p: Before, o: Options) -> tuple[State, Array]:
    if not is_matrix(g.shape):
        return _adam(g, p, o)
    m = p.average("moment1", o.momentum, g)
    u = (1 - o.momentum) * g + o.momentum * m if o.use_nesterov else m
    return {"moment1": m}, orthogonalized(u, o.muon_version, epsilon=o.epsilon)


def norm(x: Array) -> float:
    return math.sqrt(np.sum(np.square(x)))


def _trust_ratio(weight: Array, update: Array, o: Options) -> float:
    if norm(weight) == 0 or norm(update) == 0:
        return 1
    ratio = np.clip(norm(weight), *(o.weight_norm_bounds or (0, math.inf))) / norm(update)
    return min(ratio, 1) if o.trust_clip else ratio


class Rule(NamedTuple):
    """One row of the table."""

    class_name: str
    update: Callable[[Array, Before, Options], tuple[State, Array]]
    kernel: int  # its place in custom_ops/core/rules.h
    constants: Callable[[Options], Sequence[float]]  # in that kernel's order
    decay_is_coupled: bool = False  # whether weight_decay is a term in the gradient
    caution_buffer: str | None = None  # whose signs caution compares, if not the direction's
    has_blocks: bool = False  # which the second moment of a matrix has a number for
    has_trust_ratio: bool = False
    jumps: bool = False  # as a sign does, so that a gradient's last bit can decide a whole step
    chosen_by: Mapping[str, Any] = {}  # the keywords that give the class these equations
    renames: Mapping[str, str] = {}  # the options for which the class has other names

    @property
    def title(self) -> str:
        return ", ".join([self.class_name, *self.chosen_by.values()])

    def keywords(self, options: Options, accepted: Collection[str]) -> dict[str, Any]:
        """Returns the class's keywords for those options. It has only the accepted ones."""
        named = {self.renames.get(name, name): value for name, value in vars(options).items()}
        return {**{name: named[name] for name in named if name in accepted}, **self.chosen_by}

    def buffers(self, options: Options) -> dict[str, bool]:
        """Returns the buffers of a matrix, and for each whether it can be negative."""
        g = -np.ones((2, 2))
        state, _ = self.update(g, Before(g, {}, 1), options)
        return {name: bool((values < 0).any()) for name, values in state.items()}

    def step(self, g: Array, p: Before, o: Options) -> tuple[Array, State]:
        """Returns the new weight and state."""
        if self.decay_is_coupled:
            g = g + o.weight_decay * p.weight
        state, u = self.update(g, p, o)
        if o.caution and g.size:
            agreeing = (state[self.caution_buffer] if self.caution_buffer else u) * g > 0
            u = u * agreeing / max(agreeing.mean(), 1e-3)
        if not self.decay_is_coupled:
            u = u + o.weight_decay * p.weight
        trust = _trust_ratio(p.weight, u, o) if self.has_trust_ratio else 1
        return p.weight - o.learning_rate * trust * u, state


def _lambs_constants(o: Options) -> Sequence[float]:
    bounds = o.weight_norm_bounds or (0, math.inf)
    return o.beta1, o.beta2, o.epsilon, *bounds, 1 if o.trust_clip else math.inf


_ADAMW = Rule(
    "AdamWCustom", _adam, 0, lambda o: (o.beta1, o.beta2, o.epsilon), caution_buffer="moment1"
)
_MINI = _ADAMW._replace(class_name="AdamWMini", update=_adam_mini, kernel=1, has_blocks=True)
RULES = {
    "adamw": _ADAMW,
    "mini": _MINI,
    "factored": _MINI._replace(update=_factored, kernel=7, chosen_by={"partition": "factored"}),
    "lamb": Rule(
        "Lamb",
        _adam,
        2,
        _lambs_constants,
        caution_buffer="moment1",
        has_trust_ratio=True,
        renames={"weight_decay": "lamb_weight_decay"},
    ),
    "adam": _ADAMW._replace(class_name="Adam", decay_is_coupled=True),
    "momentum": Rule(
        "Momentum",
        _momentum,
        3,
        lambda o: (o.momentum, o.use_nesterov),
        decay_is_coupled=True,
        caution_buffer="velocity",
    ),
    "muon": Rule(
        "Muon",
        _muon,
        4,
        lambda o: (o.momentum, o.use_nesterov),
        renames={
            "beta1": "adam_beta1",
            "beta2": "adam_beta2",
            "epsilon": "adam_epsilon",
            "use_nesterov": "nesterov",
        },
    ),
    "lion": Rule("Lion", _lion, 8, lambda o: (o.beta1, o.beta2), jumps=True),
    "sgd": Rule("SGD", _sgd, 5, lambda o: (), decay_is_coupled=True),
    "rmsprop": Rule(
        "RMSProp",
        _rmsprop,
        6,
        lambda o: (o.rho, o.epsilon, o.momentum, o.centered),
        decay_is_coupled=True,
    ),
}
