"""What a rank holds when no wrapper deals out the parameters: wrappers.py has the others."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from .pieces import Piece, on_mesh
from .topology import Ranks, data_group, hybrid_group, leads, tied_copies


class Adapter:
    """It knows DistTensors, and fleet's tensor, pipeline and expert parallelism."""

    runs_paddles_pass = False
    releases_weights = False
    takes_over: tuple[str, ...] = (
        "state_dict",
        "set_state_dict",
        "load_state_dict",
        "sharded_state_dict",
    )

    def __init__(self, wrapper: Any = None, params: Sequence[Tensor] = ()) -> None:
        self.wrapper, self.params = wrapper, params

    @property
    def outer(self) -> Any:
        """The object that the user calls, whose methods in `takes_over` become the optimizer's."""
        return self.wrapper

    @property
    def is_ready(self) -> bool:
        """Whether the pieces are known yet."""
        return True

    @property
    def fuses_tensors(self) -> bool:
        """Whether it hands over flat buffers of which nothing more is known."""
        return False

    @property
    def lost_options(self) -> tuple[str, ...]:
        """Those that such a buffer cannot honour."""
        return ()

    @property
    def own_options(self) -> dict[str, Any]:
        """The optimizer's, where the wrapper has overwritten them to no purpose."""
        return {}

    @property
    def group(self) -> Ranks | None:
        """The ranks among which the wrapper deals out the parameters."""
        return None

    def piece_of(self, param: Tensor) -> Piece:
        shape = list(param.shape)
        if not paddle.in_dynamic_mode():
            return Piece.whole(shape)
        if param.is_dist():
            return on_mesh(shape, param.process_mesh, self.placements_of(param), dist.get_rank())
        piece = Piece.whole(shape)
        if dist.get_world_size() < 2:
            return piece
        piece, group = piece._replace(counted=self._counts(param)), hybrid_group("model")
        is_expert = getattr(param, "is_moe_param", False) or getattr(param, "no_sync", False)
        is_shard = hasattr(param, "split_axis") or not is_expert
        if not (group and shape and getattr(param, "is_distributed", False) and is_shard):
            return piece
        # Fleet's tensor-parallel layers cut a weight evenly along `split_axis`.
        axis, whole = getattr(param, "split_axis", 0), list(shape)
        piece.offsets[axis] = shape[axis] * group.rank
        whole[axis] *= group.nranks
        axis_known = len(shape) == 1 or hasattr(param, "split_axis")
        return piece._replace(shape=whole, groups=(group,), axis_known=axis_known)

    def placements_of(self, param: Tensor) -> list[dist.Placement]:
        """Where a DistTensor's state lives."""
        return list(param.placements)

    def weight_of(self, param: Tensor) -> Tensor:
        """This rank's piece as it is between steps. It has no storage while it is released."""
        return param

    def alias_of(self, param: Tensor) -> str | None:
        """The name under which the wrapper expects the state, if it has one of its own."""
        return None

    def original_name(self, stand_in: Tensor) -> str | None:
        """None if the wrapper has no stand-ins."""
        return None

    def to_update(
        self, params: list[Tensor], grads: list[Tensor | None]
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        return params, grads

    def released(self) -> Collection[str]:
        """The parameters whose storage is new in this step, and holds no values."""
        return ()

    def norm_groups(self) -> list[Ranks]:
        """Adding up the counted pieces over each of these in turn gives the whole model."""
        groups = [self._mesh_ranks, self._expert_ranks, self.group]
        return list(filter(None, [*groups, hybrid_group("model"), hybrid_group("pipe")]))

    def fuses_clip(self, clip: object) -> bool:
        """Whether that is a wrapper's clip by the norm over just those groups."""
        names = ("HybridParallelClipGrad", "MoEHybridParallelClipGrad", "GroupShardedClipGrad")
        if self.group is None:
            names = () if hybrid_group("sharding") else names[:1]  # type: ignore[assignment]
        return type(clip).__name__ in names

    def _counts(self, param: Tensor) -> bool:
        if id(param) in self._tied_copies or not getattr(param, "is_firstly_shared", True):
            return False
        if group := experts_group(param):
            return leads(group)
        return (
            leads(self._mesh_ranks)
            and (getattr(param, "no_sync", False) or leads(self._expert_ranks))
            and (getattr(param, "is_distributed", False) or leads(hybrid_group("model")))
        )

    @cached_property
    def _tied_copies(self) -> set[int]:
        return tied_copies() if hybrid_group("pipe") else set()

    @cached_property
    def _mesh_ranks(self) -> Ranks | None:
        meshes = [param.process_mesh for param in self.params if param.is_dist()]
        return tuple(sorted({rank for mesh in meshes for rank in mesh.process_ids})) or None

    @cached_property
    def _expert_ranks(self) -> Ranks | None:
        """Data-parallel ranks hold replicas, and so need no sum, unless they have experts."""
        apart = any(getattr(p, "no_sync", False) or experts_group(p) for p in self.params)
        groups_given = self.group is not None and hybrid_group("data") is None
        return data_group() if apart and not (groups_given or self._mesh_ranks) else None


def experts_group(param: Tensor) -> Ranks | None:
    """The ranks that hold this expert, if it has a group of its own."""
    color = getattr(param, "color", None)
    if not isinstance(color, dict) or "shared_weight_name" in color:
        return None
    group = color.get("group")
    return None if group is hybrid_group("sharding") else group
