"""Three ways to run a batch: the extension, the registered op, and plain Paddle ops."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Collection
from typing import Literal

import paddle

from ..common.errors import Unsupported
from ..paddle_api import compat
from . import native
from .base import Backend
from .composite import Composite
from .op import Op
from .threads import get_num_threads as get_num_threads
from .threads import set_num_threads as set_num_threads

BackendName = Literal["auto", "native", "op", "composite"]


def choose(
    name: BackendName, devices: Collection[tuple[int, int]], offload: bool = False
) -> Backend:
    """Returns the backend for tensors on `devices`. A named one that cannot run is an error."""
    if name == "composite":
        return Composite()
    # The op is a second way to the extension's kernels, so what one lacks the other lacks too.
    obstacle = _obstacle(devices)
    if offload and not obstacle and not all(map(_reaches_the_host, devices)):
        obstacle = "the kernels reach offloaded state only from an NVIDIA GPU."
    if obstacle is None:
        return Op() if name == "op" else native.Native()
    if name != "auto":
        raise Unsupported(f"backend={name!r} cannot run: {obstacle}")
    _warn_once(obstacle)
    return Composite()


def _obstacle(devices: Collection[tuple[int, int]]) -> str | None:
    if native.kernels is None:
        return f"the compiled kernels do not load ({native.import_error}). Run `pip install .`."
    if len(devices) > 1:
        return "the parameters are on more than one device."
    for memory, device in devices:
        if memory == compat.CUDA:
            return _gpu_obstacle(device)
        if memory != compat.CPU:
            return "there are no kernels for this device."
    return None


def _reaches_the_host(device: tuple[int, int]) -> bool:
    return device[0] == compat.CUDA or device == compat.device_of(compat.host_place())


def _gpu_obstacle(device: int) -> str | None:
    if paddle.is_compiled_with_rocm():
        return "this Paddle is built for ROCm, and the kernels are for NVIDIA's GPUs."
    if sys.platform == "win32":
        return "there are no CUDA kernels for Windows yet."
    cause = native.kernels.cuda_obstacle(device)
    remedy = (
        "To build them for this machine, run `PADDLE_OPT_EXT_CUDA=1 pip install --force-reinstall "
        "--no-deps .` in paddle_opt_ext's source folder."
    )
    return f"{cause}. {remedy}" if cause else None


@functools.cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(f"paddle_opt_ext uses its slower composite backend: {obstacle}", stacklevel=2)
