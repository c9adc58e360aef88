"""An exponential moving average of a model's weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer

from .backends.average import COPIED_DTYPES, Averager, Columns, average_dtype
from .common import checks
from .common.request import FLOAT_DTYPES, Refused
from .optimizer import core_of
from .paddle_api import compat, layers
from .paddle_api.optimizers import AnyOptimizer, is_sharded, stock_masters


class EMA:
    """Keeps e ← d·e + (1−d)·w for each tensor w of `model.state_dict()`, starting from a copy.

    Averages are float32, or float64 for float64 tensors. Integers are copied, and a tensor that
    has several keys is averaged once.

    Args:
        model: The layer whose parameters and buffers are averaged.
        decay: d, from 0 to 1, or a function of the number of earlier updates that returns it.
        optimizer: If given, its masters are read in the place of half-precision weights.

    >>> model = paddle.nn.Linear(4, 2)
    >>> ema = EMA(model, 0.999)
    >>> ema.update()  # after each step
    >>> with ema.applied():
    ...     outputs = model(paddle.ones([1, 4]))
    """

    def __init__(
        self,
        model: Layer,
        decay: float | Callable[[int], float] = 0.999,
        *,
        optimizer: AnyOptimizer | None = None,
    ) -> None:
        if not isinstance(model, Layer):
            raise TypeError(f"model must be a paddle.nn.Layer, not {type(model).__name__}")
        if optimizer is not None and not hasattr(optimizer, "step"):
            raise TypeError(f"optimizer must be an optimizer, not {type(optimizer).__name__}")
        self.decay = decay if callable(decay) else checks.fraction("decay", decay)
        self.updates = 0
        self._model, self._optimizer = model, optimizer
        self._is_applied = False

        held = layers.held_tensors(model)
        self._all_paths = set(held)
        self._path_of_key = layers.paths_by_key(model)
        if not self._path_of_key:
            raise ValueError("the model has no parameters or buffers to average")
        # The averages go by each tensor's first path in the model.
        self._paths = list(dict.fromkeys(self._path_of_key.values()))
        tensors = self._whole_tensors()
        place = compat.place_of(tensors[0])
        self._averages = [
            compat.zeros(list(tensor.shape), average_dtype(tensor), place) for tensor in tensors
        ]
        self._averager = Averager("auto", compat.zeros([1], "float32", place))
        self._move(0.0)

    def update(self) -> None:
        """Moves the averages toward the weights, in one pass that does not wait for the device."""
        self._refuse_while_applied("update()")
        decay = self.decay(self.updates) if callable(self.decay) else self.decay
        # Rounded first, so that d and 1 − d add up to 1 in float32 and frozen weights do not drift.
        self._move(float(np.float32(checks.fraction("decay", decay))))
        self.updates += 1

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Gives the model the averages inside the block, and its own bits back afterwards."""
        self._refuse_while_applied("applied()")
        tensors = self._whole_tensors()
        backups = [compat.copied(tensor, compat.place_of(tensor)) for tensor in tensors]
        for path, tensor, average in zip(self._paths, tensors, self._averages):
            if list(tensor.shape) != list(average.shape):
                raise ValueError(f"{path} has changed its shape since the EMA was made")
        self._is_applied = True
        try:
            _fill(tensors, self._averages)
            yield
        finally:
            self._is_applied = False
            _fill(tensors, backups)

    def state_dict(self) -> dict[str, Any]:
        """Returns the number of updates, and the averages themselves under the model's keys."""
        by_path = dict(zip(self._paths, self._averages))
        averages = {key: by_path[path] for key, path in self._path_of_key.items()}
        return {"averages": averages, "updates": self.updates}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads what `state_dict` returned. If any part does not fit, nothing is loaded."""
        is_complete = isinstance(state_dict, Mapping) and "updates" in state_dict
        if not is_complete or not isinstance(state_dict.get("averages"), Mapping):
            raise ValueError("an EMA's checkpoint is a dict with 'averages' and 'updates'")
        updates = checks.whole_number("updates", state_dict["updates"], low=0)
        own, saved = self.state_dict()["averages"], state_dict["averages"]
        if own.keys() != saved.keys():
            raise ValueError(f"the checkpoint is another model's: {_difference(own, saved)}")
        sources = [_checked_entry(key, saved[key], average) for key, average in own.items()]
        _fill(list(own.values()), sources)
        self.updates = updates

    def _refuse_while_applied(self, action: str) -> None:
        if self._is_applied:
            raise RuntimeError(f"{action} cannot run inside applied(): the model has the averages")

    def _tensors(self) -> list[Tensor]:
        """Returns the model's tensors as they are now: a layer may have rebound a buffer."""
        held = layers.held_tensors(self._model)
        if held.keys() != self._all_paths:
            difference = _difference(dict.fromkeys(self._all_paths), held)
            raise ValueError(f"the model has changed since the EMA was made: {difference}")
        return [held[path] for path in self._paths]

    def _whole_tensors(self) -> list[Tensor]:
        tensors = self._tensors()
        for path, tensor in zip(self._paths, tensors):
            _check_is_whole(path, tensor)
        return tensors

    def _move(self, decay: float) -> None:
        tensors = self._tensors()
        masters = masters_of(self._optimizer, tensors)
        try:
            return self._averager.run(Columns(self._averages, tensors, masters), decay, 1 - decay)
        except Refused:
            pass  # nothing has changed, and copies may serve
        tensors = [self._staged(tensor) for tensor in self._whole_tensors()]
        masters = [None if master is None else self._staged(master) for master in masters]
        try:
            self._averager.run(Columns(self._averages, tensors, masters), decay, 1 - decay)
        except Refused as refusal:
            raise ValueError(f"{self._paths[refusal.index]}: {refusal.reason}") from None

    def _staged(self, tensor: Tensor) -> Tensor:
        """Returns the tensor, or a copy if it is strided or on another place."""
        return compat.moved(compat.contiguous(tensor.detach()), self._averager.place)


def masters_of(optimizer: AnyOptimizer | None, tensors: list[Tensor]) -> list[Tensor | None]:
    """Returns each half-precision tensor's master, in whatever format it has, and else None."""
    if optimizer is None:
        return [None] * len(tensors)
    core = core_of(optimizer)
    if is_sharded(optimizer) or (core and core.inventory.adapter.group is not None):
        raise ValueError(
            "a sharded optimizer has only a part of the masters on each rank: leave out "
            "`optimizer`, and the EMA reads the weights"
        )

    def master_of(tensor: Tensor) -> Tensor | None:
        if core is None:
            return stock_masters(optimizer).get(tensor.name)
        slot = core.inventory.registry.by_id.get(id(tensor))
        return None if slot is None else core.inventory.store.get(slot).get("master")

    return [master_of(tensor) if tensor.element_size() == 2 else None for tensor in tensors]


def _check_is_whole(path: str, tensor: Tensor) -> None:
    if hasattr(tensor, "fw_storage"):
        raise ValueError(f"{path} is sliced by sharding stage 3, and an EMA needs whole weights")
    if not tensor.is_dense():
        raise ValueError(f"{path} is a DistTensor or sparse, and an EMA needs dense weights")
    if not compat.has_storage(tensor):
        raise ValueError(f"{path} has no storage: it is lazy, or has been released")
    if compat.dtype_name(tensor) not in (*FLOAT_DTYPES, *COPIED_DTYPES):
        raise TypeError(f"{path} is {compat.dtype_name(tensor)}, which an EMA cannot average")


def _checked_entry(key: str, saved: object, average: Tensor) -> Tensor:
    if isinstance(saved, np.ndarray):
        saved = compat.from_numpy(saved, None, compat.host_place())
    if not isinstance(saved, Tensor) or not saved.is_dense() or not compat.has_storage(saved):
        raise TypeError(f"the checkpoint's {key} must be a dense tensor or an array")
    found, wanted = (f"{compat.dtype_name(t)} {list(t.shape)}" for t in (saved, average))
    if found != wanted:
        raise ValueError(f"the checkpoint's {key} is {found}, expected {wanted}")
    return saved


def _fill(targets: list[Tensor], sources: list[Tensor]) -> None:
    with paddle.no_grad():
        for target, source in zip(targets, sources):
            if 0 not in target.shape:
                source = compat.cast(compat.contiguous(source), compat.dtype_name(target))
                compat.overwrite(target, compat.moved(source, target.place))


def _difference(expected: Mapping[str, Any], found: Mapping[str, Any]) -> str:
    missing, unknown = expected.keys() - found.keys(), found.keys() - expected.keys()
    if missing:
        return f"it lacks {len(missing)} of the tensors, such as {min(missing)}"
    return f"it has {len(unknown)} more tensors, such as {min(map(str, unknown))}"
