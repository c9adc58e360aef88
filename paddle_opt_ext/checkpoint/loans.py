"""The entries of a sharded checkpoint that are lent to Paddle, which may fill them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle.distributed as dist
from paddle import Tensor

from ..common.request import FLOAT_DTYPES
from ..paddle_api import compat
from .legacy.layouts import Part

_ShardedWeight: Any = getattr(dist, "ShardedWeight", object)  # which came with Paddle 3.2


class Loan:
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
        return tensor.numpy().tobytes() if tensor._is_initialized() else b""

    def take_dtype(self, saved_dtype: str) -> None:
        """Gives the entry the checkpoint's dtype, since Paddle copies bits and converts nothing."""
        tensor = self.entry.local_tensor
        if saved_dtype in FLOAT_DTYPES and compat.dtype_name(tensor) in FLOAT_DTYPES:
            self.entry.local_tensor = compat.cast(tensor, saved_dtype)

    def make_blank(self, length: int) -> None:
        """Empties a record's entry, and gives it the length of the checkpoint's."""
        self.entry.local_tensor = compat.zeros([length], "uint8", compat.host_place())
        self.entry.local_shape = self.entry.global_shape = (length,)

    def take_place_of(self, earlier: Loan) -> None:
        """Makes the entry of an earlier loan this one's, for the user who still has it."""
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
    """A loan's entry as the user gets it. It calls `on_use` before anyone reads its tensor.

    It shares its attributes with the loan's own entry. Were it that entry itself, `on_use` would
    close a cycle of references, and every save would leave its copies to the garbage collector.
    """

    __slots__ = ("first_key", "on_use")

    def __init__(self, loan: Loan, on_use: Callable[[str], None]) -> None:
        self.__dict__ = vars(loan.entry)  # type: ignore[misc]
        self.first_key = loan.key  # a program may give it another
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
