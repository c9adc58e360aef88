"""Checking, copying and comparing the tensors of a weight average."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from paddle import Tensor
from paddle.nn import Layer

from ..backends.average import COPIED_DTYPES, average_dtype
from ..common.request import FLOAT_DTYPES
from ..optimizers.base import core_of
from ..paddle_api import compat, layers
from ..paddle_api.optimizers import AnyOptimizer
from ..state.quantization import QuantizedWeight, WeightCodec

ByPath = dict[str, Tensor]  # a shared tensor is listed once, under its first path in the model


class QuantizedPaths:
    """Where the model has the codes and the scale of each of the optimizer's quantized weights."""

    def __init__(self, model: Layer, optimizer: AnyOptimizer | None) -> None:
        self._found: list[tuple[str, str, WeightCodec]] = []
        core = None if optimizer is None else core_of(optimizer)
        if core is None or not core.inventory.config.quantized:
            return
        paths = {id(each): path for path, each in reversed(layers.held_tensors(model).items())}
        for each in core.inventory.config.quantized.values():
            if id(each.weight) in paths and id(each.scale) in paths:
                self._found.append((paths[id(each.weight)], paths[id(each.scale)], each.codec))

    def among(self, tensors: ByPath) -> dict[str, QuantizedWeight]:
        """Returns by path the quantized weights that those tensors, or those averages, make up."""
        return {
            codes: QuantizedWeight(tensors[codes], tensors[scale], codec)
            for codes, scale, codec in self._found
            if codes in tensors and scale in tensors
        }

    def with_partners(self, paths: set[str]) -> set[str]:
        """Adds to a quantized weight's codes its scale, and the reverse."""
        pairs = [{codes, scale} for codes, scale, _ in self._found]
        return paths.union(*(pair for pair in pairs if pair & paths))


def checked_whole(path: str, tensor: Tensor) -> Tensor:
    """Returns the model's tensor, or raises if it cannot be averaged."""
    if hasattr(tensor, "fw_storage"):
        raise ValueError(f"{path} is sliced by sharding stage 3, and an EMA needs whole weights")
    if not tensor.is_dense():
        raise ValueError(f"{path} is a DistTensor or sparse, and an EMA needs dense weights")
    if not compat.has_storage(tensor):
        raise ValueError(f"{path} has no storage: it is lazy, or has been released")
    if compat.dtype_name(tensor) not in (*FLOAT_DTYPES, *COPIED_DTYPES):
        raise TypeError(f"{path} is {compat.dtype_name(tensor)}, which an EMA cannot average")
    return tensor


def check_is_not_trained(path: str, codes: Tensor) -> None:
    if not codes.stop_gradient and compat.dtype_name(codes) != "bool":
        raise ValueError(
            f"{path} is a trained quantized weight, whose codes mean nothing without their scale. "
            "Keep both in the model, and give the EMA the `optimizer` that has the "
            "quantization_config. If it is not trained, set its stop_gradient."
        )


def checked_averages(state: Any, path_of_key: dict[str, str], weights: ByPath) -> ByPath:
    """Returns the averages of a saved state, or raises if they are not of those weights."""
    has_count = isinstance(state, Mapping) and "updates" in state
    if not has_count or not isinstance(saved := state.get("averages"), Mapping):
        raise ValueError("an EMA's checkpoint is a dict with 'averages' and 'updates'")
    keys = {*saved, *state.get("frozen", ())}
    if keys != path_of_key.keys():
        raise ValueError(f"the checkpoint is another model's: {difference(path_of_key, keys)}")
    return {
        path: checked_entry(key, saved[key], weights[path])
        for key, path in path_of_key.items()
        if key in saved
    }


def checked_entry(key: str, saved: object, tensor: Tensor) -> Tensor:
    """Returns a checkpoint's entry as a tensor, or raises if it is no average of `tensor`."""
    if isinstance(saved, np.ndarray):
        saved = compat.from_numpy(saved, None, compat.host_place())
    if not isinstance(saved, Tensor) or not saved.is_dense() or not compat.has_storage(saved):
        raise TypeError(f"the checkpoint's {key} must be a dense tensor or an array")
    found = f"{compat.dtype_name(saved)} {list(saved.shape)}"
    wanted = f"{average_dtype(tensor)} {list(tensor.shape)}"
    if found != wanted:
        raise ValueError(f"the checkpoint's {key} is {found}, expected {wanted}")
    return saved


def room_for(path: str, tensor: Tensor, place: compat.Place, earlier: Tensor | None) -> Tensor:
    """Returns a tensor for its average: the earlier one, if that still fits."""
    shape, dtype = list(checked_whole(path, tensor).shape), average_dtype(tensor)
    fits = earlier is not None and (list(earlier.shape), average_dtype(earlier)) == (shape, dtype)
    if earlier is not None and fits and (0 in shape or earlier.place._equals(place)):
        return earlier
    return compat.zeros(shape, dtype, place)


def host_copy(path: str, tensor: Tensor) -> Tensor:
    """Returns its values in the dtype of an average, without using its device's memory."""
    copy = compat.copied(checked_whole(path, tensor), compat.host_place())
    return compat.cast(copy, average_dtype(tensor))


def is_copy(average: Tensor, path: str, tensor: Tensor) -> bool:
    return np.array_equal(compat.to_numpy(average), host_copy(path, tensor).numpy(), equal_nan=True)


def checksum(tensors: Iterable[Tensor]) -> int:
    total = 0
    for tensor in tensors:
        total = zlib.crc32(compat.to_numpy(tensor).tobytes(), total)
    return total


def fill(target: Tensor, source: Tensor) -> None:
    if 0 not in target.shape:
        source = compat.cast(compat.contiguous(source.detach()), compat.dtype_name(target))
        compat.overwrite(target, compat.moved(source, target.place))


def difference(expected: Collection[str], found: Collection[str]) -> str:
    missing, unknown = set(expected) - set(found), set(found) - set(expected)
    if missing:
        return f"it lacks {len(missing)} of the tensors, such as {min(missing)}"
    return f"it has {len(unknown)} more tensors, such as {min(map(str, unknown))}"
