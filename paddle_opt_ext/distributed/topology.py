"""Fleet's groups of ranks."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator

import paddle.distributed as dist
from paddle.distributed.communication.group import Group


def hybrid_group(kind: str) -> Group | None:
    """Fleet's "model", "sharding" or "pipe" group, or None if it has fewer than two ranks."""
    topology = getattr(dist.fleet.fleet, "_hcg", None)
    if topology is None or getattr(topology, f"get_{kind}_parallel_world_size")() < 2:
        return None
    return getattr(topology, f"get_{kind}_parallel_group")()


@contextlib.contextmanager
def single_rank_topology() -> Iterator[None]:
    """In a lone process without fleet, stands in for a topology in which every degree is 1."""
    fleet = dist.fleet.fleet
    if dist.get_world_size() > 1 or getattr(fleet, "_hcg", None) is not None:
        yield
        return
    kinds = ("data", "model", "sharding", "pipe")
    sizes = {f"get_{kind}_parallel_world_size": lambda: 1 for kind in kinds}
    fleet._hcg = types.SimpleNamespace(**sizes)
    try:
        yield
    finally:
        del fleet._hcg
