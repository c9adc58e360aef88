"""`python -m paddle_opt_ext check`: the optimizers against NumPy, on the user's own device."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from .. import backends
from ..optimizers.adamw import AdamWCustom
from ..optimizers.base import own_core
from ..paddle_api import compat
from . import gpu_checks
from .equations import OPTIONS, RULES, Before, Rule, State

_CLIP = 10.0
# Two chunks of whole packs, a width that is no multiple of a pack, and less than one pack.
_SHAPES = ([144, 120], [37, 21], [5, 1])
_ARITHMETIC_ERROR = 1e-5  # of the largest value
_GRADIENT_ERROR = 2**-21  # of the terms in a gradient: a few roundings of float32
_ITERATION_GROWTH = 20  # by which Muon's iteration may stretch the error of one matmul


class Weights(NamedTuple):
    dtype: str
    master_format: str
    error: float  # of storing a weight, relative to it


WEIGHTS = (
    Weights("float32", "float32", 0),
    Weights("float16", "float32", 0),
    Weights("bfloat16", "float32", 0),
    Weights("bfloat16", "split32", 0),
    Weights("bfloat16", "split24", 2**-15),
    Weights("bfloat16", "stochastic", 2**-7),
)
_MOMENT_ERRORS = {"float32": 0.0, "bfloat16": 2**-7, "int8": 2**-3}  # relative, as above


def run() -> bool:
    """Prints what it finds, and returns whether all is well."""
    checks = [
        ("the fused kernels run here", _check_backend),
        *format_checks(seed=0),
        *(gpu_checks.CHECKS.items() if compat.default_place().is_gpu_place() else ()),
        ("a step on 25M parameters", _time_steps),
    ]
    failures = 0
    for name, check in checks:
        try:
            result = check()
        except Exception as error:  # Paddle raises many kinds, and each is a finding
            failures += 1
            print(f"FAILED {name}: {type(error).__name__}: {error}")
            continue
        if result:
            print(f"{name}: {result}")
    print(f"{len(checks) - failures} of {len(checks)} checks passed on {paddle.get_device()}")
    return not failures


def format_checks(seed: int) -> Iterator[tuple[str, Callable[[], str | None]]]:
    """Yields a named check for each optimizer in each pair of formats."""
    for rule in RULES.values():
        for weights in WEIGHTS:
            for moments in _MOMENT_ERRORS if rule.buffers(OPTIONS) else ["float32"]:
                name = f"{weights.dtype} weights, {weights.master_format} master, {moments} moments"
                yield f"{rule.title}, {name}", partial(check_format, rule, weights, moments, seed)


def check_format(rule: Rule, weights: Weights, moment_format: str, seed: int = 0) -> None:
    """Holds each of three steps to the error of one, and then resumes from a saved file."""
    paddle.seed(seed)  # not NumPy's generator, whose import can crash beside Paddle 2.6
    run = _OptimizerUnderTest(rule, _random_tensors(), weights, moment_format)
    before = [{"weight": _values(param)} for param in run.params]
    for t in (1, 2, 3):
        grads = run.step(_random_tensors())
        after = run.read()
        clip = min(1, _CLIP / math.hypot(*map(np.linalg.norm, grads)))
        for old, grad, new in zip(before, grads, after):
            run.check_step(old, grad * clip, t, new)
        before = after

    resumed = _OptimizerUnderTest(rule, run.params, weights, moment_format)
    resumed.optimizer.set_state_dict(gpu_checks.through_a_file(run.optimizer.state_dict()))
    last_gradients = _random_tensors()
    run.step(last_gradients)
    resumed.step(last_gradients)
    if run.stored_bits() != resumed.stored_bits():
        raise ValueError("a resumed run differs from the unbroken one")


class _OptimizerUnderTest:
    """An optimizer with parameters of its own."""

    def __init__(self, rule: Rule, start: list[Tensor], weights: Weights, moments: str) -> None:
        self.rule = rule
        self.buffers = list(rule.buffers(OPTIONS))
        self.params = [compat.as_parameter(x.detach().astype(weights.dtype).clone()) for x in start]
        self.storage_errors = {"weight": weights.error}
        self.storage_errors |= dict.fromkeys(self.buffers, _MOMENT_ERRORS[moments])
        cls, keywords = gpu_checks.class_and_keywords(
            rule,
            moment_format=moments,
            master_format=weights.master_format,
            ns_matmul_dtype="float32",
        )
        self.optimizer = cls(
            parameters=[(f"{index}.weight", param) for index, param in enumerate(self.params)],
            grad_clip=paddle.nn.ClipGradByGlobalNorm(_CLIP),
            **keywords,
        )

    def step(self, gradients: list[Tensor]) -> list[np.ndarray]:
        """Takes a step after a real backward pass, and returns the gradients that it had."""
        for param, gradient in zip(self.params, gradients):
            (param.astype("float32") * gradient).sum().backward()
        grads = [_values(param.grad) for param in self.params]
        self.optimizer.step()
        self.optimizer.clear_grad(set_to_zero=False)
        return grads

    def stored_bits(self) -> list[bytes]:
        """Returns the parameters and their state as they are stored, whatever the format."""
        inventory = own_core(self.optimizer).inventory
        tensors = list(self.params)
        for slot in inventory.registry.slots:
            state = inventory.store.get(slot)
            tensors += [state[role] for role in sorted(state)]
        return [tensor.numpy().tobytes() for tensor in tensors]

    def read(self) -> list[State]:
        """Returns each parameter's weight and buffers at full precision."""
        exported = self.optimizer.export_float32_state()
        masters = exported.get("master_weights", {})
        inventory = own_core(self.optimizer).inventory
        states = []
        for param, slot in zip(self.params, inventory.registry.slots):
            weight = masters.get(param.name, param)
            buffers = {name: exported[f"{weight.name}_{name}_0"] for name in self.buffers}
            if inventory.route(slot).blocks:  # which the export has spread over the elements
                buffers["moment2"] = inventory.store.get(slot)["moment2"]
            states.append({name: _values(x) for name, x in {**buffers, "weight": weight}.items()})
        return states

    def check_step(self, old: State, grad: np.ndarray, t: int, new: State) -> None:
        """Raises if the new state is further from the equations than rounding explains."""
        wanted = self._by_the_equations(old, grad, t)
        noise = self._rounding_noise(old, grad, t, wanted)
        for name, values in wanted.items():
            size = np.abs(values)
            allowed = size * self.storage_errors[name] + _ARITHMETIC_ERROR * size.max()
            error = np.abs(new[name] - values)
            if not (error <= allowed + noise.get(name, 0)).all():
                raise ValueError(f"the {name} is off by {error.max():.3g} after step {t}")

    def _by_the_equations(self, old: State, grad: np.ndarray, t: int) -> State:
        columns: np.ndarray = np.indices(grad.shape)[1]  # Adam-mini's blocks
        weight, state = self.rule.step(grad, Before(old["weight"], old, t, columns), OPTIONS)
        return {"weight": weight, **state}

    def _rounding_noise(self, old: State, grad: np.ndarray, t: int, wanted: State) -> State:
        """Returns the errors that the equations themselves magnify."""
        if self.rule is RULES["muon"]:
            change = np.abs(wanted["weight"] - old["weight"]).max()
            return {"weight": _ITERATION_GROWTH * _matmul_error() * change}
        # Where the decay all but cancels the gradient, its last bits decide Adam's whole step.
        rounding = _GRADIENT_ERROR * (np.abs(grad) + OPTIONS.weight_decay * np.abs(old["weight"]))
        above, below = (self._by_the_equations(old, grad + x, t) for x in (rounding, -rounding))
        return {name: np.abs(above[name] - below[name]) for name in wanted}


def _random_tensors() -> list[Tensor]:
    return [paddle.randn(shape) for shape in _SHAPES]


def _values(tensor: Tensor) -> np.ndarray:
    return tensor.astype("float32").numpy().astype("float64")


def _matmul_error() -> float:
    """Returns the relative error of a float32 matmul. Before Paddle 3.3, GPUs use TF32 for it."""
    matrix = paddle.randn([64, 64])
    exact = _values(matrix) @ _values(matrix)
    return float(np.abs(_values(paddle.matmul(matrix, matrix)) - exact).max() / np.abs(exact).max())


def _check_backend() -> None:
    backends.choose("native", [compat.device_of(compat.default_place())])


def _time_steps() -> str:
    shapes = [[1024, 1024], [1024], [1024], [1024]] * 24
    times: dict[Any, list[float]] = {}
    for cls in (AdamWCustom, paddle.optimizer.AdamW):
        params = [compat.as_parameter(paddle.ones(shape, "float32")) for shape in shapes]
        for param in params:
            param.grad = paddle.ones(param.shape, "float32")
        times[cls(parameters=params)] = []
    for _ in range(9):
        for optimizer, milliseconds in times.items():
            start = time.perf_counter()
            optimizer.step()
            compat.synchronize()
            milliseconds.append(1e3 * (time.perf_counter() - start))
    ours, stock = map(statistics.median, times.values())
    return (
        f"AdamWCustom {ours:.2f} ms, stock AdamW {stock:.2f} ms: {stock / ours:.1f} times as fast"
    )
