"""The entries of a sharded checkpoint that Paddle is handed, and where each lies in it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import paddle.distributed as dist
from paddle import Tensor

from ..common.request import FLOAT_DTYPES, GROUP, Settings, State, is_scale_role
from ..distributed import dist_tensors
from ..distributed.pieces import Piece
from ..paddle_api import compat
from ..state.parameters import Slot

Shape = tuple[int, ...]

RECORD = "record_0"  # how the key of a parameter's record ends
_ShardedWeight: Any = getattr(dist, "ShardedWeight", object)  # which came with Paddle 3.2


class Part(NamedTuple):
    """A local tensor, and its place in the whole one of the checkpoint."""

    values: Tensor
    local_shape: Shape  # of this rank's shard
    whole_shape: Shape
    offsets: Shape  # of that shard
    elements: range | None = None  # of the flattened shard, if `values` are only those

    @classmethod
    def replicated(cls, tensor: Tensor) -> Part:
        """Returns the part for a tensor that is the same on all ranks that have it."""
        values = dist_tensors.local(tensor)
        shape = tuple(values.shape)
        return cls(values, shape, shape, (0,) * len(shape))

    def as_entry(self, key: str, tensor: Tensor) -> Any:
        """Returns Paddle's description of this part, with `tensor` for its values."""
        place = self.local_shape, self.whole_shape, self.offsets
        if self.elements is not None:
            flat_range = slice(self.elements.start, self.elements.stop)
            return dist.ShardedWeight(key, tensor, *place, True, flat_range)
        if tuple(tensor.shape) != self.local_shape and 0 not in self.local_shape:
            tensor = tensor.view(list(self.local_shape))
        return dist.ShardedWeight(key, tensor, *place)


class Layout:
    """Makes the parts of one parameter's state."""

    def __init__(self, piece: Piece, weight: Any) -> None:
        """`weight` is the parameter's entry in the model's sharded state dict."""
        self._piece = piece
        self._held = piece.slice.elements if piece.slice else None
        if piece.mesh:  # the state may be sharded further than the weight
            shard = piece.local_shape, piece.shape, piece.offsets
        else:
            shard = weight.local_shape, weight.global_shape, weight.global_offset
        self._local, self._whole, self._offsets = map(tuple, shard)

    def part(self, role: str, tensor: Tensor, settings: Settings) -> Part:
        """Returns the part for a tensor of our own formats."""
        if role == "master" or settings.is_elementwise(role):
            return self.elements(tensor)
        if is_scale_role(role):  # one for each group of elements
            held = self._held
            if held is not None:
                held = range(held.start // GROUP, math.ceil(held.stop / GROUP))
            return self._row_of_shard(tensor, math.ceil(math.prod(self._local) / GROUP), held)
        if role == "step" or math.prod(self._whole) == math.prod(self._piece.shape):
            return Part.replicated(tensor)
        # The checkpoint stacks the experts of several ranks, each with Adam-mini blocks of its own.
        return self._row_of_shard(tensor, tensor.shape[0], None)

    def elements(self, tensor: Tensor) -> Part:
        """Returns the part for a tensor with a number for each element of the parameter."""
        if self._piece.mesh and not tensor.is_dist():
            return Part(tensor, self._whole, self._whole, (0,) * len(self._whole))
        values = _without_padding(dist_tensors.local(tensor), self._held)
        return Part(values, self._local, self._whole, self._offsets, self._held)

    def _row_of_shard(self, tensor: Tensor, size: int, held: range | None) -> Part:
        """Gives each shard a row of `size` numbers, which load only into the same shards."""
        values = _without_padding(tensor, held)
        if self._local == self._whole:
            return Part(values, (size,), (size,), (0,), held)
        shards_by_axis = np.floor_divide(self._whole, self._local)
        position = tuple(np.floor_divide(self._offsets, self._local))
        row = int(np.ravel_multi_index(position, shards_by_axis))
        return Part(values, (1, size), (int(shards_by_axis.prod()), size), (row, 0), held)


def _without_padding(tensor: Tensor, held: range | None) -> Tensor:
    return tensor if held is None else compat.flat_view(tensor, 0, len(held))


class EntryLink:
    """An entry that was handed to Paddle, and the tensor of ours that it stands for.

    A load writes into the entry's memory, or else gives it new memory, on any device. So an entry
    never holds our own tensor, but a view or a copy of it.
    """

    def __init__(self, key: str, part: Part, may_copy: bool) -> None:
        self.owner = owner = part.values
        if may_copy and compat.place_of(owner).is_cuda_pinned_place():
            # Every op of Paddle's would move a pinned tensor to the GPU, until all are there.
            tensor = compat.copied(owner, compat.host_place())
        elif owner.ndim and 0 not in owner.shape:
            tensor = compat.flat_view(owner, 0, owner.shape[0])
        else:
            tensor = owner.detach()
        self.key = key
        self.entry = part.as_entry(key, tensor)
        self.asked_from: object = None  # the checkpoint that Paddle has set out to fill it from

    def present_bytes(self) -> bytes:
        tensor = self.entry.local_tensor
        return compat.to_numpy(tensor).tobytes() if tensor._is_initialized() else b""

    def take_dtype(self, saved_dtype: str) -> None:
        """Gives the entry the checkpoint's dtype, since Paddle copies bits and converts nothing."""
        tensor = self.entry.local_tensor
        if saved_dtype in FLOAT_DTYPES and compat.dtype_name(tensor) in FLOAT_DTYPES:
            self.entry.local_tensor = compat.cast(tensor, saved_dtype)

    def make_blank(self, length: int) -> None:
        """Empties a record's entry, and gives it the length of the checkpoint's."""
        self.entry.local_tensor = compat.zeros([length], "uint8", compat.host_place())
        self.entry.local_shape = self.entry.global_shape = (length,)

    def take_place_of(self, earlier: EntryLink) -> None:
        """Makes the entry of an earlier link this one's, for the user who still has it."""
        vars(earlier.entry).update(vars(self.entry))
        self.entry = earlier.entry

    def take_back(self) -> None:
        """Copies the entry's values to the owner, unless they are there already."""
        loaded, dtype = self.entry.local_tensor, compat.dtype_name(self.owner)
        if not loaded._is_initialized():
            return
        if loaded.data_ptr() != self.owner.data_ptr() or compat.dtype_name(loaded) != dtype:
            compat.overwrite(self.owner, compat.cast(loaded, dtype))


class WatchedEntry(_ShardedWeight):
    """A link's entry as the user gets it. It calls `on_use` before anyone reads its tensor.

    It shares its attributes with the link's own entry. Were it that entry itself, `on_use` would
    close a cycle of references, and every save would leave its copies to the garbage collector.
    """

    __slots__ = ("first_key", "on_use")

    def __init__(self, link: EntryLink, on_use: Callable[[str], None]) -> None:
        self.__dict__ = vars(link.entry)  # type: ignore[misc]
        self.first_key = link.key  # a program may give it another
        self.on_use = on_use

    @property
    def local_tensor(self) -> Tensor:
        self.on_use(self.first_key)
        return vars(self)["local_tensor"]

    @local_tensor.setter
    def local_tensor(self, tensor: Tensor) -> None:
        self.__dict__["local_tensor"] = tensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Makes a copy or a pickle a plain entry."""
        return object.__new__, (_ShardedWeight,), vars(self)


class HandedOut(NamedTuple):
    """One parameter's entries, which a load may have filled since they were handed out."""

    slot: Slot
    settings: Settings  # its own, or those of the saved formats
    state: State  # its own, or what stands for it under stock's keys or in the saved formats
    links: dict[str, EntryLink]  # by the ends of their keys
    facts: dict[str, Any]  # of the record, which stock's keys leave out
    witnesses: dict[str, bytes]  # of the small entries that only a load into these can change

    @property
    def was_filled(self) -> bool:
        """Whether a load has reached any of the witnesses."""
        links = self.links
        if any(links[name].asked_from is not None for name in self.witnesses):
            return True
        return any(links[name].present_bytes() != was for name, was in self.witnesses.items())


class Entries(NamedTuple):
    """All that one `sharded_state_dict()` has handed out."""

    handed_out: list[HandedOut]
    links: dict[str, EntryLink]  # all of theirs, by key
    keys: dict[Slot, str]  # each parameter's in the model's sharded state dict
    has_stock_keys: bool
    fit_a_folder: bool  # whether they were made for the one in `saved_at`
