"""`python -m paddle_opt_ext info`: what is built, and which backend is chosen."""

from __future__ import annotations

import warnings

import paddle

from .. import backends
from ..backends import native, op_library
from ..paddle_api import compat


def info(version: str) -> str:
    kernels = native.kernels
    op = op_library.library_path()
    lines = {
        "paddle_opt_ext": version,
        "Paddle": f"{paddle.__version__} on {paddle.get_device()}",
        "backend": _chosen_backend(),
        "CPU kernels": _cpu_kernels(),
        "threads": backends.get_num_threads(),
        "CUDA kernels": "built" if kernels and kernels.has_cuda else "not built",
        "registered op": op if op.exists() else f"not built; run `{op_library.BUILD_COMMAND}`",
    }
    return "\n".join(f"{name:16}{value}" for name, value in lines.items())


def _chosen_backend() -> str:
    """Returns its name, and the reason if it is the slow one."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        backend = backends.choose("auto", [compat.device_of(compat.default_place())])
    reasons = [f"({warning.message})" for warning in caught]
    return " ".join([type(backend).__name__.lower(), *reasons])


def _cpu_kernels() -> str:
    kernels = native.kernels
    if kernels is None:
        return f"not built ({native.import_error})"
    return f"{kernels.instruction_set()} (available: {', '.join(kernels.instruction_sets())})"
