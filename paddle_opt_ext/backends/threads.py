"""How many threads the CPU kernels use."""

from __future__ import annotations

import math
import os
from pathlib import Path

from ..common.checks import whole_number
from .native import kernels


def set_num_threads(count: int) -> None:
    """Sets the number of threads of the CPU kernels. It never changes a result."""
    count = whole_number("the number of threads", count, low=1, high=1024)
    if kernels is not None:
        kernels.threads(count)


def get_num_threads() -> int:
    """By default, the cores that this process may use, shared out among the local ranks."""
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


set_num_threads(min(1024, max(1, _usable_cores() // max(1, _local_ranks()))))
