"""How many threads the CPU kernels use."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from pathlib import Path

from ..common.checks import whole_number
from .native import kernels


def set_num_threads(count: int) -> None:
    """Sets the number of threads of the CPU kernels. It never changes a result."""
    count = whole_number("the number of threads", count, low=1, high=1024)
    if kernels is not None:
        kernels.threads(count)


def get_num_threads() -> int:
    """Returns the number of threads of the CPU kernels.

    By default it is the user's OMP_NUM_THREADS, or else the cores that this process may use, shared
    out among the local ranks.
    """
    return 1 if kernels is None else kernels.threads()


def _usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    # A container may see every core and yet have a quota of a few.
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            words = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files).split()
            quota, period = map(int, words)
        except (OSError, ValueError):
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores


def _local_ranks() -> int:
    for variable in ("PADDLE_LOCAL_SIZE", "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        if os.environ.get(variable, "").isdigit():
            return int(os.environ[variable])
    host = os.environ.get("PADDLE_CURRENT_ENDPOINT", "").rpartition(":")[0]
    endpoints = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")
    return sum(endpoint.rpartition(":")[0] == host for endpoint in endpoints)


def _asked_for() -> int | None:
    """Returns OMP_NUM_THREADS if the user set it. Importing Paddle sets it to 1 otherwise."""
    at_start, may_be_paddles = dict(os.environ), True
    if sys.platform == "linux":  # which alone keeps the environment as it was
        with contextlib.suppress(OSError):
            entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
            at_start = dict(entry.partition("=")[::2] for entry in entries)
            may_be_paddles = "PADDLE_TRAINER_ID" in at_start  # from paddle.distributed.launch
    value = at_start.get("OMP_NUM_THREADS", "")
    if value == "1" and may_be_paddles:
        value = at_start.get("PADDLE_OPT_EXT_OMP_NUM_THREADS", "")  # the user's, from our launcher
    outermost = value.partition(",")[0].strip()  # OpenMP takes a count for each level of nesting
    return int(outermost) if outermost.isdecimal() else None


def _default_count() -> int:
    count = _asked_for() or _usable_cores() // max(1, _local_ranks())
    return min(1024, max(1, count))


set_num_threads(_default_count())
