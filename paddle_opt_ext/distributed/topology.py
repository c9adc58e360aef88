"""The groups of ranks that fleet has made, and this rank's place in them."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any, Union

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.communication.group import Group

from ..paddle_api import compat, discovery

Ranks = Union[Group, tuple[int, ...]]  # a tuple lists ranks that have no Group yet


def hybrid_group(kind: str) -> Group | None:
    """Returns fleet's "data", "model", "sharding" or "pipe" group, or None if it has one rank."""
    topology = getattr(dist.fleet.fleet, "_hcg", None)
    if topology is None or getattr(topology, f"get_{kind}_parallel_world_size")() < 2:
        return None
    return getattr(topology, f"get_{kind}_parallel_group")()


def data_group() -> Ranks | None:
    """Returns the data-parallel ranks. Without fleet, those are all ranks."""
    if getattr(dist.fleet.fleet, "_hcg", None) is not None:
        return hybrid_group("data")
    return tuple(range(dist.get_world_size()))


def members_of(ranks: Ranks) -> list[int]:
    return list(ranks if isinstance(ranks, tuple) else ranks.ranks)


def leads(ranks: Ranks | None) -> bool:
    """Returns whether this rank is the first of the group. None stands for this rank alone."""
    return ranks is None or members_of(ranks)[0] == dist.get_rank()


@functools.cache
def group_of(ranks: Ranks) -> Group | None:
    """Returns a Group of those ranks, or None for all. Every rank must ask, in the same order."""
    if not isinstance(ranks, tuple):
        return ranks
    if len(ranks) == dist.get_world_size():
        return None
    return dist.new_group(list(ranks))


def tensor_parallel_peers(rank: int) -> list[int]:
    """Returns the ranks of that rank's tensor-parallel group, in the order of their shards."""
    return _peers_along(dist.fleet.fleet._hcg, "model")[rank]


def with_tensor_parallel_peers(group: Ranks) -> tuple[int, ...] | None:
    """Returns the ranks of fleet's sharding or data group, each with its tensor-parallel peers.

    It returns None for any other group.
    """
    return _grid_of(members_of(group)) if _groups_beside(group) else None


def make_tensor_parallel_grids(group: Ranks) -> None:
    """Makes the Groups for `with_tensor_parallel_peers`. The first call must come on all ranks."""
    for grid in sorted({_grid_of(members) for members in _groups_beside(group)}):
        group_of(grid)


def _groups_beside(group: Ranks) -> list[list[int]]:
    """Returns all of fleet's groups along the same axis, if there is tensor parallelism."""
    if hybrid_group("model") is None:
        return []
    for axis in ("sharding", "data"):
        peers = _peers_along(dist.fleet.fleet._hcg, axis)
        if peers[dist.get_rank()] == members_of(group):
            return [members for rank, members in peers.items() if rank == members[0]]
    return []


def _grid_of(members: list[int]) -> tuple[int, ...]:
    return tuple(sorted(peer for rank in members for peer in tensor_parallel_peers(rank)))


@functools.cache
def _peers_along(fleet_groups: Any, axis: str) -> dict[int, list[int]]:
    """Returns, for every rank, the members of its group along that axis."""
    groups = fleet_groups.topology().get_comm_list(axis)
    return {rank: members for members in groups for rank in members}


def own_device() -> compat.Place:
    """Returns this rank's accelerator, also while a wrapper has made the host the default place."""
    environment = dist.ParallelEnv()
    if paddle.is_compiled_with_cuda():
        return compat.own_gpu()
    place = compat.core.Place()
    if paddle.is_compiled_with_xpu():
        place.set_place(paddle.XPUPlace(environment.device_id))
    else:
        place.set_place(paddle.CustomPlace(environment.device_type, environment.device_id))
    return place


def tied_weights() -> dict[int, bool]:
    """Returns, by its id, whether this is the first pipeline stage with each weight that is shared.

    Paddle 3.3 fails to mark them, and no optimizer is shown the model, so it is looked up.
    """
    is_first = {}
    for model in discovery.live_layers(dist.fleet.meta_parallel.PipelineLayer):
        for tie in getattr(model, "shared_comm", {}).values():
            for name in np.atleast_1d(tie["weight_attr"]):  # one name in Paddle 2.6
                is_first[id(getattr(tie["layer"], name))] = dist.get_rank() == min(tie["ranks"])
    return is_first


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
