"""Three ways to run a batch: the extension, the registered op, and plain Paddle ops."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Collection

from .. import compat
from . import native
from .base import Backend
from .composite import Composite
from .op import Op

NAMES = ("auto", "native", "op", "composite")


def choose(name: str, devices: Collection[tuple[int, int]]) -> Backend:
    """The backend for tensors on `devices`. A named one that cannot serve them is an error."""
    if name == "composite":
        return Composite()
    # The op is a second door to the extension's kernels, so what one lacks the other lacks too.
    obstacle = _obstacle(devices)
    if obstacle is None:
        return Op() if name == "op" else native.Native()
    if name != "auto":
        raise RuntimeError(f"backend={name!r} cannot run: {obstacle}")
    _warn_once(obstacle)
    return Composite()


def _obstacle(devices: Collection[tuple[int, int]]) -> str | None:
    if native.kernels is None:
        return f"the compiled kernels do not load ({native.import_error}). Run `pip install .`."
    if len(devices) > 1:
        return "the parameters are on more than one device."
    kinds = {kind for kind, _ in devices}
    if kinds == {compat.CUDA} and not native.kernels.has_cuda:
        return (
            "this build has no CUDA kernels. With nvcc on PATH, run `PADDLE_OPT_EXT_CUDA=1 pip "
            "install --force-reinstall --no-deps .` in paddle_opt_ext's source folder."
        )
    return None if kinds <= {compat.CPU, compat.CUDA} else "there are no kernels for this device."


@functools.cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(f"paddle_opt_ext uses its slower composite backend: {obstacle}", stacklevel=2)
