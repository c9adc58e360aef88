"""The base adapter, which tells the engine what this rank holds of each parameter.

It serves when no sharding wrapper is in use. wrappers.py has a subclass for each wrapper.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from .pieces import Piece, on_mesh
from .topology import Ranks, data_group, hybrid_group, leads, tied_weights

_FLEET_CLIP = "HybridParallelClipGrad"
_SHARDING_CLIPS = (_FLEET_CLIP, "MoEHybridParallelClipGrad", "GroupShardedClipGrad")


class Adapter:
    """Describes DistTensors, and fleet's tensor, pipeline and expert parallelism."""

    # Whether the wrapper hands over one parameter at a time, through Paddle's own hooks.
    runs_paddles_pass = False
    # Whether the wrapper may free a weight between steps, and count on its master.
    releases_weights = False
    # The wrapper's methods that the optimizer's own must replace.
    takes_over: tuple[str, ...] = (
        "state_dict",
        "set_state_dict",
        "load_state_dict",
        "sharded_state_dict",
    )

    def __init__(self, wrapper: Any = None, params: Sequence[Tensor] = ()) -> None:
        self.wrapper = wrapper
        self.params = params

    @property
    def outer(self) -> Any:
        """The object that the user calls, on which the methods in `takes_over` are replaced."""
        return self.wrapper

    @property
    def is_ready(self) -> bool:
        """Whether the wrapper has decided yet which rank holds what."""
        return True

    @property
    def fuses_tensors(self) -> bool:
        """Whether the wrapper hands over flat buffers that mix parameters in an unknown way."""
        return False

    @property
    def lost_options(self) -> tuple[str, ...]:
        """The optimizer's options that cannot work on such buffers."""
        return ()

    @property
    def own_options(self) -> dict[str, Any]:
        """The first values of the optimizer's options that the wrapper has needlessly replaced."""
        return {}

    @property
    def group(self) -> Ranks | None:
        """The ranks among which the wrapper shards the parameters or their state."""
        return None

    def piece_of(self, param: Tensor) -> Piece:
        """Returns which part of the parameter this rank updates."""
        shape = list(param.shape)
        if not paddle.in_dynamic_mode():
            return Piece.whole(shape)
        if param.is_dist():
            return on_mesh(shape, param.process_mesh, self.placements_of(param), dist.get_rank())
        if dist.get_world_size() < 2:
            return Piece.whole(shape)
        piece = _tensor_parallel_piece(param) or Piece.whole(shape)
        return piece._replace(counted=self._counts_in_norm(param), replicas=self._replicas(param))

    def placements_of(self, param: Tensor) -> list[dist.Placement]:
        """Returns how a DistTensor's state is laid out on its mesh."""
        return list(param.placements)

    def weight_of(self, param: Tensor) -> Tensor:
        """Returns this rank's values of the parameter. They have no storage while released."""
        return param

    def alias_of(self, param: Tensor) -> str | None:
        """Returns the name under which the wrapper expects the state, if it has one of its own."""
        return None

    def kept_master(self, param: Tensor) -> Tensor | None:
        """Returns the float32 master that the wrapper hands over in place of a half weight."""
        return None

    def may_offload(self, param: Tensor) -> bool:
        """Returns False for a parameter that is marked to keep its state on the device."""
        return getattr(param, "is_offload_opt", True)

    def original_name(self, stand_in: Tensor) -> str | None:
        """Returns the name of the parameter that a wrapper's slice is of, if it makes slices."""
        return None

    def to_update(
        self, params: list[Tensor], grads: list[Tensor | None]
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        """Returns the tensors to step and their gradients, given those that were handed over."""
        return params, grads

    def unlisted_buffers(self) -> list[Tensor]:
        """Returns the fused buffers that the wrapper shows the optimizer only at the first step."""
        return []

    def released(self) -> Collection[str]:
        """Returns the names of the parameters whose storage is new in this step, and unfilled."""
        return ()

    def norm_groups(self) -> list[Ranks]:
        """Returns the groups over which to add up in turn, to cover the whole model."""
        groups = [
            self._mesh_ranks,
            self._expert_ranks,
            self.group,
            hybrid_group("model"),
            hybrid_group("pipe"),
        ]
        return [group for group in groups if group]

    def fuses_clip(self, clip: object) -> bool:
        """Returns whether `clip` is a wrapper's clip by the norm over just those groups."""
        name = type(clip).__name__
        if self.group is not None:
            return name in _SHARDING_CLIPS
        # If fleet shards and we were not told, its clip knows more than we do.
        return name == _FLEET_CLIP and hybrid_group("sharding") is None

    def _counts_in_norm(self, param: Tensor) -> bool:
        """Returns whether this is the one rank, of all with this part, that adds it to a norm."""
        if not (self._tied.get(id(param), True) and getattr(param, "is_firstly_shared", True)):
            return False
        own_group = experts_group(param)
        if own_group:
            return leads(own_group)
        is_local_expert = getattr(param, "no_sync", False)
        is_split = getattr(param, "is_distributed", False)
        return (
            leads(self._mesh_ranks)
            and (is_local_expert or leads(self._expert_ranks))
            and (is_split or leads(hybrid_group("model")))
        )

    def _replicas(self, param: Tensor) -> str:
        if id(param) in self._tied or hasattr(param, "is_firstly_shared"):
            return "tied"
        return "experts" if _is_expert(param) or experts_group(param) else "model"

    @cached_property
    def _tied(self) -> dict[int, bool]:
        return tied_weights() if hybrid_group("pipe") else {}

    @cached_property
    def _mesh_ranks(self) -> Ranks | None:
        """All ranks that are in the mesh of any parameter."""
        meshes = [param.process_mesh for param in self.params if param.is_dist()]
        ranks = {rank for mesh in meshes for rank in mesh.process_ids}
        return tuple(sorted(ranks)) or None

    @cached_property
    def _expert_ranks(self) -> Ranks | None:
        """The data-parallel ranks, if they hold different experts. Replicas need no sum."""
        has_experts = any(getattr(p, "no_sync", False) or experts_group(p) for p in self.params)
        sharding_covers_them = self.group is not None and hybrid_group("data") is None
        if not has_experts or sharding_covers_them or self._mesh_ranks:
            return None
        return data_group()


def _tensor_parallel_piece(param: Tensor) -> Piece | None:
    """Returns this rank's shard of a weight that fleet's layers have cut evenly, or else None."""
    group = hybrid_group("model")
    local_shape = list(param.shape)
    if not (group and local_shape and getattr(param, "is_distributed", False)):
        return None
    has_axis = hasattr(param, "split_axis")
    if _is_expert(param) and not has_axis:  # experts are marked as distributed too, but are whole
        return None
    axis = getattr(param, "split_axis", 0)
    shape = list(local_shape)
    shape[axis] *= group.nranks
    offsets = [0] * len(shape)
    offsets[axis] = local_shape[axis] * group.rank
    axis_known = has_axis or len(shape) == 1
    return Piece(shape, offsets, local_shape, groups=(group,), axis_known=axis_known)


def _is_expert(param: Tensor) -> bool:
    return getattr(param, "is_moe_param", False) or getattr(param, "no_sync", False)


def experts_group(param: Tensor) -> Ranks | None:
    """Returns the ranks that hold this expert, if it has a group of its own."""
    color = getattr(param, "color", None)
    if not isinstance(color, dict) or "shared_weight_name" in color:
        return None
    group = color.get("group")
    if group is hybrid_group("sharding"):
        return None
    return group
