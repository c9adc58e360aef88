"""Lending a model to a weight average, which puts other values into its tensors for a while."""

from __future__ import annotations

import bisect
import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

from ..common.attributes import replace_attribute
from . import compat, layers
from .optimizers import trained_by

_TENSOR_LISTS = ("_parameters", "_buffers", "_sub_layers")
_LISTS = (
    *_TENSOR_LISTS,
    "_non_persistable_buffer_names_set",
    "_forward_pre_hooks",
    "_forward_post_hooks",
)
_loans: list[Loan] = []
_guards = contextlib.ExitStack()  # on Paddle's methods, for as long as there is any loan
_watched_writers: list[tuple[object, str]] = []  # those of the guards that `_watch_writes` has set


class Loan:
    """A copy of all that the model is. Inside its `with` block, its tensors count as lent.

    The values of a `frozen` tensor are copied only if the block writes to it, as merging LoRA does.
    """

    def __init__(self, model: Layer, frozen: Collection[Tensor] = ()) -> None:
        self._layers = [_SavedLayer(layer) for layer in layers.layers_of(model)]
        by_id = {id(tensor): tensor for saved in self._layers for tensor in saved.tensors}
        tensors = [each for each in by_id.values() if each.is_dense() and each._is_initialized()]
        self._tensors = list(map(_SavedTensor, sorted(tensors, key=compat.addresses_of)))
        self._begins = [saved.begin for saved in self._tensors]
        self._has_frozen, frozen_ids = bool(frozen), set(map(id, frozen))
        for saved in self._tensors:
            if id(saved.tensor) not in frozen_ids:
                saved.back_up()

    def __enter__(self) -> None:
        if not _loans:
            _guard_paddles_methods()
        if self._has_frozen and not _watched_writers:
            _watch_writes()
        _loans.append(self)

    def __exit__(self, *error: object) -> None:
        """Makes the model what it was."""
        lost = [saved.tensor.name for saved in self._tensors if saved.is_lost()]
        for layer in self._layers:
            layer.restore()
        for tensor in self._tensors:
            tensor.restore()
        _loans.remove(self)
        if not _loans:
            _guards.close()
        if lost:
            raise RuntimeError(
                f"the frozen weight {lost[0]} was changed inside applied() by a function that "
                "gives no notice, and cannot be restored: load it again. A tensor's own methods, "
                "such as set_value() and add_(), are undone."
            )

    def holder_of(self, tensor: object) -> _SavedTensor | None:
        """Returns the model's tensor in whose memory it lies, as a wrapper's slices do too."""
        if not (isinstance(tensor, Tensor) and tensor.is_dense() and tensor._is_initialized()):
            return None
        address = tensor.data_ptr()
        after = bisect.bisect(self._begins, address)
        if after > 0 and address < self._tensors[after - 1].end:
            return self._tensors[after - 1]
        return None


def refuse_if_lent(action: str, tensors: Iterable[Tensor]) -> None:
    """Raises if any of the tensors holds an average. Outside a loan it does not look at them."""
    # It is no `Unsupported`, for which the launcher would hand the step to stock Paddle.
    if _loans and any(loan.holder_of(tensor) for tensor in tensors for loan in _loans):
        raise RuntimeError(
            f"{action} cannot run inside applied(), where the model has the averages in place of "
            "its weights. Do it after the block."
        )


class _SavedTensor:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.begin, self.end = compat.addresses_of(tensor)
        self._memory = compat.sharing(tensor.get_tensor())
        self._version = tensor.inplace_version
        self._values: Tensor | None = None

    def back_up(self) -> None:
        if self._values is None and not self.is_lost():
            self._values = compat.copied(self._memory, self._memory.place)

    def is_lost(self) -> bool:
        """Returns whether an op has written to its memory before there was a copy."""
        if self._values is not None or not self.tensor._is_initialized():
            return False
        is_written = self.tensor.inplace_version != self._version
        return is_written and self.tensor.data_ptr() == self.begin

    def restore(self) -> None:
        # `Layer.to` gives a tensor other memory, which a wrapper's buffers would not follow.
        self.tensor.get_tensor()._share_data_with(self._memory.get_tensor())
        if self._values is not None:
            compat.overwrite(self._memory, self._values)


class _SavedLayer:
    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._attributes = dict(vars(layer))
        self._lists = {name: copy.copy(getattr(layer, name)) for name in _LISTS}
        held = [*layer._parameters.values(), *layer._buffers.values()]
        self.tensors = [tensor for tensor in held if isinstance(tensor, Tensor)]

    def restore(self) -> None:
        attributes = vars(self._layer)
        # Plain attributes describe the tensors: the length of a cache, or that LoRA is merged.
        if self.tensors or any(map(self._has_changed, _TENSOR_LISTS)):
            attributes.update(self._attributes, training=attributes["training"])
            for name in attributes.keys() - self._attributes.keys():
                del attributes[name]
        for name, saved in self._lists.items():
            attributes[name].clear()
            attributes[name].update(saved)

    def _has_changed(self, name: str) -> bool:
        now, saved = getattr(self._layer, name), self._lists[name]
        return now.keys() != saved.keys() or any(now[key] is not saved[key] for key in saved)


def _guard_paddles_methods() -> None:
    """Makes Paddle's own steps and loads refuse, since the end of the loan would undo them."""

    _guard(paddle.optimizer.Optimizer, "_apply_optimize", "a step", trained_by)
    _guard(paddle.optimizer.LBFGS, "step", "a step", trained_by)
    for name in ("set_state_dict", "set_dict", "load_dict"):
        _guard(Layer, name, "loading weights", lambda layer: layers.held_tensors(layer).values())


def _guard(cls: type, name: str, action: str, written: Callable[[Any], Iterable[Tensor]]) -> None:
    method = vars(cls)[name]

    @functools.wraps(method)
    def guarded(self: Any, *arguments: Any, **keywords: Any) -> Any:
        refuse_if_lent(action, written(self))
        return method(self, *arguments, **keywords)

    replace_attribute(_guards, cls, name, guarded)


def _watch_writes() -> None:
    """Makes `assign` and the in-place methods of a tensor back up a lent one before they run."""
    in_place = [name for name in vars(Tensor) if name.endswith("_") and not name.startswith("_")]
    _guards.callback(_watched_writers.clear)
    _watched_writers.extend((Tensor, name) for name in (*in_place, "set_value", "__setitem__"))
    _watched_writers.append((paddle._C_ops, "assign_out_"))
    for owner, name in _watched_writers:
        if callable(writer := vars(owner)[name]):
            target = 0 if owner is Tensor else 1
            replace_attribute(_guards, owner, name, _backing_up(writer, target))


def _backing_up(writer: Callable[..., Any], target: int) -> Callable[..., Any]:
    @functools.wraps(writer)
    def write(*arguments: Any, **keywords: Any) -> Any:
        for loan in _loans:
            if saved := loan.holder_of(arguments[target]):
                saved.back_up()
        return writer(*arguments, **keywords)

    return write
