"""`python -m paddle_opt_ext check`: the optimizers against NumPy, on the user's own device."""

from __future__ import annotations

import io
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle

from .. import backends
from ..adam import Adam
from ..adamw import AdamWCustom
from ..adamw_mini import AdamWMini
from ..backends import native, op_library
from ..lamb import Lamb
from ..momentum import Momentum
from ..muon import Muon
from ..paddle_api import compat

_RATE, _DECAY, _CLIP, _BETA1, _BETA2, _EPSILON = 0.1, 0.1, 10.0, 0.9, 0.95, 1e-6
# Several chunks of whole packs, a width that is no multiple of a pack, and less than one pack.
_SHAPES = ([264, 136], [37, 21], [5, 1])
_ARITHMETIC_ERROR = 1e-5  # of the largest value


class _Format(NamedTuple):
    dtype: str
    master_format: str
    weight_error: float  # of storing a weight, relative to it


_FORMATS = (
    _Format("float32", "float32", 0),
    _Format("float16", "float32", 0),
    _Format("bfloat16", "float32", 0),
    _Format("bfloat16", "split32", 0),
    _Format("bfloat16", "split24", 2**-15),
    _Format("bfloat16", "stochastic", 2**-7),
)
_MOMENT_ERRORS = {"float32": 0.0, "bfloat16": 2**-7, "int8": 2**-3}  # relative, as above
_MOMENTS = {"beta1": _BETA1, "beta2": _BETA2, "epsilon": _EPSILON}
_KEYWORDS: dict[type, dict[str, Any]] = {
    AdamWCustom: {"weight_decay": _DECAY, **_MOMENTS},
    AdamWMini: {"weight_decay": _DECAY, **_MOMENTS},
    Lamb: {"lamb_weight_decay": _DECAY, **_MOMENTS},
    Adam: {"weight_decay": _DECAY, **_MOMENTS},
    Momentum: {"weight_decay": _DECAY, "momentum": _BETA1},
    Muon: {"weight_decay": _DECAY, "momentum": _BETA1, "ns_matmul_dtype": "float32"},
}


def _expected_step(cls: type, state: dict[str, Any], g: Any, t: int) -> dict[str, Any]:
    """The equations of the manual, in float64."""
    w = state["weight"]
    g, decay = (g + _DECAY * w, 0.0) if cls in (Adam, Momentum) else (g, _DECAY)
    if cls is Momentum:
        velocity = _BETA1 * state["velocity"] + g
        return {"weight": w - _RATE * velocity, "velocity": velocity}
    if cls is Muon:
        m = _BETA1 * state["moment1"] + (1 - _BETA1) * g
        left, values, right = np.linalg.svd(_BETA1 * m + (1 - _BETA1) * g, full_matrices=False)
        values = values / np.linalg.norm(values)
        for _ in range(5):
            values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
        return {"weight": w - _RATE * (0.2 * left * values @ right + decay * w), "moment1": m}
    g_squared = (g * g).mean(axis=0) if cls is AdamWMini else g * g
    m = _BETA1 * state["moment1"] + (1 - _BETA1) * g
    v = _BETA2 * state["moment2"] + (1 - _BETA2) * g_squared
    u = m / (1 - _BETA1**t) / (np.sqrt(v / (1 - _BETA2**t)) + _EPSILON) + decay * w
    trust = np.linalg.norm(w) / np.linalg.norm(u) if cls is Lamb else 1
    return {"weight": w - _RATE * trust * u, "moment1": m, "moment2": v}


def _parameters(values: list[Any], dtype: str) -> list[Any]:
    tensors = (paddle.to_tensor(value.astype("float32")).astype(dtype) for value in values)
    return list(map(compat.as_parameter, tensors))


def _values(tensor: Any) -> Any:
    return tensor.astype("float32").numpy().astype("float64")


class _Run:
    def __init__(self, cls: type, weights: list[Any], dtype: str, **formats: str) -> None:
        self.params = _parameters(weights, dtype)
        self.optimizer = cls(
            _RATE,
            parameters=[(f"{index}.weight", param) for index, param in enumerate(self.params)],
            grad_clip=paddle.nn.ClipGradByGlobalNorm(_CLIP),
            **_KEYWORDS[cls],
            **formats,
        )

    def step(self, seed: int) -> list[Any]:
        """Takes a step after a real backward pass, and returns the gradients that it had."""
        paddle.seed(seed)  # not NumPy's generator, whose import can crash beside Paddle 2.6
        for param in self.params:
            (param.astype("float32") * paddle.randn(param.shape)).sum().backward()
        grads = [_values(param.grad) for param in self.params]
        self.optimizer.step()
        self.optimizer.clear_grad(set_to_zero=False)
        return grads

    def read(self) -> list[dict[str, Any]]:
        exported, states = self.optimizer.export_float32_state(), []
        buffers = {Momentum: ["velocity"], Muon: ["moment1"]}.get(
            type(self.optimizer), ["moment1", "moment2"]
        )
        for param in self.params:
            master = exported.get("master_weights", {}).get(param.name)
            owner = param if master is None else master
            state = {name: exported[f"{owner.name}_{name}_0"] for name in buffers}
            states.append({name: _values(t) for name, t in {**state, "weight": owner}.items()})
        return states


def _check_format(cls: type, weights: _Format, moment_format: str) -> None:
    """Holds each step to the error of one, and then resumes from a saved file."""
    paddle.seed(0)
    formats = {"master_format": weights.master_format, "moment_format": moment_format}
    run = _Run(cls, [paddle.randn(shape).numpy() for shape in _SHAPES], weights.dtype, **formats)
    for t in (1, 2, 3):
        before, grads = run.read(), run.step(t)
        clip = min(1, _CLIP / math.hypot(*map(np.linalg.norm, grads)))
        for old, g, new in zip(before, grads, run.read()):
            for name, wanted in _expected_step(cls, old, g * clip, t).items():
                size = np.abs(wanted)
                stored = size * (
                    weights.weight_error if name == "weight" else _MOMENT_ERRORS[moment_format]
                )
                error = np.abs(new[name] - wanted)
                if not (error <= stored + _ARITHMETIC_ERROR * size.max()).all():
                    raise ValueError(f"the {name} is off by {error.max():.3g} after step {t}")

    file = io.BytesIO()
    paddle.save(run.optimizer.state_dict(), file)
    file.seek(0)
    resumed = _Run(cls, list(map(_values, run.params)), weights.dtype, **formats)
    resumed.optimizer.set_state_dict(paddle.load(file))
    run.step(4)
    resumed.step(4)
    for one, other in zip(run.read(), resumed.read()):
        if not all(np.array_equal(one[name], other[name]) for name in one):
            raise ValueError("a resumed run differs from the unbroken one")


def info(version: str) -> str:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        chosen = backends.choose("auto", [compat.device_of(compat.default_place())])
    kernels, op = native.kernels, op_library.library_path()
    cpu = f"not built ({native.import_error})"
    if kernels:
        cpu = f"{kernels.instruction_set()} (available: {', '.join(kernels.instruction_sets())})"
    lines = {
        "paddle_opt_ext": version,
        "Paddle": f"{paddle.version} on {paddle.get_device()}",
        "backend": " ".join([type(chosen).__name__.lower(), *(f"({w.message})" for w in caught)]),
        "CPU kernels": cpu,
        "threads": backends.get_num_threads(),
        "CUDA kernels": "built" if kernels and kernels.has_cuda else "not built",
        "registered op": op if op.exists() else f"not built; run `{op_library.BUILD_COMMAND}`",
    }
    return "\n".join(f"{name:16}{value}" for name, value in lines.items())


def _check_backend() -> None:
    backends.choose("native", [compat.device_of(compat.default_place())])


def _time_steps() -> str:
    shapes = [[1024, 1024], [1024], [1024], [1024]] * 24
    times: dict[Any, list[float]] = {}
    for cls in (AdamWCustom, paddle.optimizer.AdamW):
        params = _parameters([np.ones(shape, "float32") for shape in shapes], "float32")
        for param in params:
            param.grad = paddle.ones(param.shape)
        times[cls(parameters=params)] = []
    for _ in range(9):
        for optimizer, each in times.items():
            start = time.perf_counter()
            optimizer.step()
            compat.synchronize()
            each.append(1e3 * (time.perf_counter() - start))
    ours, stock = map(statistics.median, times.values())
    return (
        f"AdamWCustom {ours:.2f} ms, stock AdamW {stock:.2f} ms: {stock / ours:.1f} times as fast"
    )


def _checks() -> Iterator[tuple[str, Callable[[], str | None]]]:
    yield "the fused kernels run here", _check_backend
    for cls in _KEYWORDS:
        for weights in _FORMATS:
            for moments in _MOMENT_ERRORS:
                name = f"{weights.dtype} weights, {weights.master_format} master, {moments} moments"
                yield f"{cls.__name__}, {name}", partial(_check_format, cls, weights, moments)
    yield "a step on 25M parameters", _time_steps


def run() -> bool:
    """Prints what it finds, and returns whether all is well."""
    checks, failures = list(_checks()), 0
    for name, check in checks:
        try:
            if result := check():
                print(f"{name}: {result}")
        except Exception as error:  # Paddle raises many kinds, and each is a finding
            failures += 1
            print(f"FAILED {name}: {type(error).__name__}: {error}")
    print(f"{len(checks) - failures} of {len(checks)} checks passed on {paddle.get_device()}")
    return not failures
