"""`python -m paddle_opt_ext info`: what is built, and which backend is chosen."""

from __future__ import annotations

import sys
import warnings

import paddle

from .. import backends
from ..backends import native, op_library
from ..paddle_api import compat

_LEAVES_STOCK = "without options, leaves Paddle's optimizers in place, since they are faster here"


def info(version: str) -> str:
    with warnings.catch_warnings(record=True) as reasons:  # for the slow backend
        warnings.simplefilter("always")
        chosen = backends.choose("auto", [compat.device_of(compat.default_place())])
    backend = type(chosen).__name__.lower()
    lines = {
        "paddle_opt_ext": version,
        "Paddle": f"{paddle.__version__} on {paddle.get_device()}",
        "backend": " ".join([backend, *(f"({reason.message})" for reason in reasons)]),
        "launcher": "replaces Paddle's optimizers" if backend == "native" else _LEAVES_STOCK,
        "CPU kernels": _cpu_kernels(),
        "threads": backends.get_num_threads(),
        "CUDA kernels": _cuda_kernels(),
        "registered op": _registered_op(),
    }
    return "\n".join(f"{name:16}{value}" for name, value in lines.items())


def _cpu_kernels() -> str:
    kernels = native.kernels
    if kernels is None:
        return f"not built ({native.import_error})"
    return f"{kernels.instruction_set()} (available: {', '.join(kernels.instruction_sets())})"


def _cuda_kernels() -> str:
    if native.kernels and native.kernels.has_cuda:
        return "built"
    if sys.platform == "win32":
        return "none for Windows yet; on a GPU, our classes use the slower composite backend"
    return "not built"


def _registered_op() -> str:
    if not op_library.IS_SUPPORTED:
        return "only for Linux"
    path = op_library.library_path()
    return str(path) if path.exists() else f"not built; run `{op_library.BUILD_COMMAND}`"
