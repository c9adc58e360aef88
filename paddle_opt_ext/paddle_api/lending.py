"""Lending a model to a weight average, which puts other values into its tensors for a while."""

from __future__ import annotations

import bisect
import contextlib
import copy
import functools
import math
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


class Loan:
    """A copy of all that the model is. Inside its `with` block, its tensors count as lent.

    The copies of `frozen` tensors are on the host, since those may fill most of their device.
    """

    def __init__(self, model: Layer, frozen: Collection[Tensor]) -> None:
        self._layers = [_SavedLayer(layer) for layer in layers.layers_of(model)]
        by_id = {id(tensor): tensor for saved in self._layers for tensor in saved.tensors}
        tensors = [each for each in by_id.values() if each.is_dense() and each._is_initialized()]
        places = dict.fromkeys(map(id, frozen), compat.host_place())
        self._tensors = {id(t): _SavedTensor(t, places.get(id(t), t.place)) for t in tensors}
        self._ranges = sorted(map(compat.addresses_of, tensors))

    def __enter__(self) -> None:
        if not _loans:
            _guard_paddles_methods()
        _loans.append(self)

    def __exit__(self, *error: object) -> None:
        """Makes the model what it was."""
        for layer in self._layers:
            layer.restore()
        for tensor in self._tensors.values():
            tensor.restore()
        _loans.remove(self)
        if not _loans:
            _guards.close()

    def as_it_was(self, tensor: Tensor) -> Tensor:
        saved = self._tensors.get(id(tensor))
        return tensor if saved is None else saved.values

    def covers(self, tensor: Tensor) -> bool:
        """Returns whether it lies in the model's memory, as a sharding wrapper's slices do too."""
        if not (isinstance(tensor, Tensor) and tensor.is_dense() and tensor._is_initialized()):
            return False
        address = tensor.data_ptr()
        after = bisect.bisect(self._ranges, (address, math.inf))
        return after > 0 and address < self._ranges[after - 1][1]


def refuse_if_lent(action: str, tensors: Iterable[Tensor]) -> None:
    """Raises if any of the tensors holds an average. Outside a loan it does not look at them."""
    # It is no `Unsupported`, for which the launcher would hand the step to stock Paddle.
    if _loans and any(loan.covers(tensor) for tensor in tensors for loan in _loans):
        raise RuntimeError(
            f"{action} cannot run inside applied(), where the model has the averages in place of "
            "its weights. Do it after the block."
        )


class _SavedTensor:
    def __init__(self, tensor: Tensor, place: compat.Place) -> None:
        self._tensor = tensor
        self._memory = compat.sharing(tensor.get_tensor())
        self.values = compat.copied(tensor, place)

    def restore(self) -> None:
        # `Layer.to` gives a tensor other memory, which a wrapper's buffers would not follow.
        self._tensor.get_tensor()._share_data_with(self._memory.get_tensor())
        compat.overwrite(self._memory, self.values)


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
