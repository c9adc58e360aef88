"""Groups of ranks."""

from __future__ import annotations

import contextlib
import functools
import gc
import types
from collections.abc import Iterator
from typing import Union

import numpy as np
import paddle.distributed as dist
from paddle.distributed.communication.group import Group

Ranks = Union[Group, tuple[int, ...]]  # the second kind has no group yet


def hybrid_group(kind: str) -> Group | None:
    """Fleet's "data", "model", "sharding" or "pipe" group, or None if it has only this rank."""
    topology = getattr(dist.fleet.fleet, "_hcg", None)
    if topology is None or getattr(topology, f"get_{kind}_parallel_world_size")() < 2:
        return None
    return getattr(topology, f"get_{kind}_parallel_group")()


def data_group() -> Ranks | None:
    """Without fleet, all ranks are data-parallel."""
    if getattr(dist.fleet.fleet, "_hcg", None) is not None:
        return hybrid_group("data")
    return tuple(range(dist.get_world_size()))


def members_of(ranks: Ranks) -> list[int]:
    return list(ranks if isinstance(ranks, tuple) else ranks.ranks)


def leads(ranks: Ranks | None) -> bool:
    return ranks is None or members_of(ranks)[0] == dist.get_rank()


@functools.cache
def group_of(ranks: Ranks) -> Group | None:
    """None stands for all ranks. Every rank must ask, in the same order."""
    if not isinstance(ranks, tuple):
        return ranks
    return None if len(ranks) == dist.get_world_size() else dist.new_group(list(ranks))


def tied_copies() -> set[int]:
    """The ids of the weights that this pipeline stage shares with an earlier one.

    Paddle 3.3 fails to mark them, and no optimizer is shown the model, so it is looked up.
    """
    pipeline = dist.fleet.meta_parallel.PipelineLayer
    models = [each for each in gc.get_objects() if issubclass(type(each), pipeline)]
    ties = [tie for model in models for tie in getattr(model, "shared_comm", {}).values()]
    return {
        id(getattr(tie["layer"], name))
        for tie in ties
        if dist.get_rank() != min(tie["ranks"])
        for name in np.atleast_1d(tie["weight_attr"])  # one name in Paddle 2.6
    }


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
