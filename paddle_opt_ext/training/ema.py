"""An exponential moving average of a model's weights."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer

from ..backends.average import COPIED_DTYPES, Averager, Columns, average_dtype, singular_vectors
from ..checkpoint.legacy.pickles import upgraded_ema
from ..common import checks
from ..common.interrupts import Unbroken, holding_back_interrupts
from ..common.request import FLOAT_DTYPES, Refused
from ..optimizers.base import core_of
from ..paddle_api import compat, layers
from ..paddle_api.lending import Loan, refuse_if_lent
from ..paddle_api.optimizers import AnyOptimizer, is_sharded, stock_masters
from ..state.quantization import QuantizedWeight


class EMA:
    """Keeps e ← d·e + (1−d)·w for each tensor w of `model.state_dict()`.

    The first update copies the weights, and until then the model stands for its own average.
    Averages are float32, or float64 for float64 tensors. Integers are copied, and a tensor that
    has several keys is averaged once.

    Args:
        model: The layer whose parameters and buffers are averaged.
        decay: d, from 0 to 1, or a function of the number of earlier updates that returns it.
        optimizer: If given, its masters are read in the place of half-precision weights, and its
            quantized weights are averaged by their values.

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
        if optimizer is not None:
            _refuse_sharded(optimizer)
        self.decay = decay if callable(decay) else checks.fraction("decay", decay)
        self.updates = 0
        self._model, self._optimizer = model, optimizer
        self._has_started = self._is_applied = False
        self._paths: list[str] = []  # each tensor's first one in the model
        self._averages: list[Tensor] = []
        self._checksum: int | None = None  # of the averages as handed out before the start
        self._dequantized: Mapping[str, Tensor] = {}  # averages of quantized weights, by path
        self._follow_model()

    def update(self) -> None:
        """Moves the averages toward the weights, in one pass that does not wait for the device."""
        self._refuse_while_applied("update()")
        decay = self.decay(self.updates) if callable(self.decay) else self.decay
        # Rounded first, so that d and 1 − d add up to 1 in float32 and frozen weights do not drift.
        decay = float(np.float32(checks.fraction("decay", decay)))
        if (callable(self.decay) or not self._has_started) and self._averager.is_capturing():
            raise RuntimeError(
                "a CUDA graph would replay this update's decay for ever: give the decay as a "
                "number, and take one ordinary update before capturing"
            )
        with holding_back_interrupts():
            self._follow_model()
            self._move(decay if self._has_started else 0.0)
            self._has_started = True
            self.updates += 1

    def applied(self) -> contextlib.AbstractContextManager[None]:
        """Gives the model the averages inside the block, and makes it what it was afterwards."""
        return Unbroken(self._lending_model())

    def state_dict(self) -> dict[str, Any]:
        """Returns the number of updates, and the averages themselves under the model's keys."""
        self._follow_model()
        if not self._has_started:
            self._checksum = None
            self._move(0.0)
        self._derive()
        averages = self._by_key()
        state: dict[str, Any] = {"averages": averages, "updates": self.updates}
        if self._dequantized:
            state["dequantized"] = dict(self._dequantized)
        if not self._has_started:
            state["unstarted"] = self._checksum = _checksum(averages.values())
        return state

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads what `state_dict` returned. If any part does not fit, nothing is loaded."""
        self._refuse_while_applied("set_state_dict()")
        is_complete = isinstance(state_dict, Mapping) and "updates" in state_dict
        if not is_complete or not isinstance(state_dict.get("averages"), Mapping):
            raise ValueError("an EMA's checkpoint is a dict with 'averages' and 'updates'")
        updates = checks.whole_number("updates", state_dict["updates"], low=0)
        self._follow_model()
        own, saved = self._by_key(), state_dict["averages"]
        if own.keys() != saved.keys():
            raise ValueError(f"the checkpoint is another model's: {_difference(own, saved)}")
        sources = [_checked_entry(key, saved[key], average) for key, average in own.items()]
        dequantized = self._checked_dequantized(state_dict.get("dequantized", {}))
        is_unstarted = "unstarted" in state_dict and state_dict["unstarted"] == _checksum(sources)
        with holding_back_interrupts():
            _fill(own.values(), sources)
            self._dequantized, self.updates = dequantized, updates
            self._has_started = not is_unstarted
            self._checksum = state_dict.get("unstarted")

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_while_applied("a copy of the EMA and its model")
        home = compat.zeros([1], "float32", self._averager.place)  # a place cannot be pickled
        return {**vars(self), "_averager": None, "_home": home}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgraded_ema(state))
        self._averager = Averager("auto", vars(self).pop("_home"))
        self._rows_of_bytes = _rows_of_bytes(self._averages)

    @contextlib.contextmanager
    def _lending_model(self) -> Iterator[None]:
        self._refuse_while_applied("applied()")
        self._follow_model()
        layers.await_weights(self._model)
        tensors = self._whole_tensors()
        for path, tensor, average in zip(self._paths, tensors, self._averages):
            if list(tensor.shape) != list(average.shape):
                raise ValueError(f"{path} has changed its shape since the average began")
        with Loan(self._model), contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_is_applied", False)
            self._is_applied = True
            if self._has_started:
                self._derive()
                _fill(tensors, self._averages)
            yield

    def _refuse_while_applied(self, action: str) -> None:
        if self._is_applied:
            raise RuntimeError(f"{action} cannot run inside applied(): the model has the averages")

    # The model's tensors.

    def _follow_model(self) -> None:
        """Until the average has started, gives each tensor that the model has now a place in it."""
        if not self._has_started and self._checksum is not None:
            # Someone may have filled them in place, as `dist.load_state_dict` does.
            self._has_started = self._checksum != _checksum(self._by_key().values())
        if self._has_started:
            return
        held, path_of_key = layers.held_tensors(self._model), layers.paths_by_key(self._model)
        if not path_of_key:
            raise ValueError("the model has no parameters or buffers to average")
        paths = list(dict.fromkeys(path_of_key.values()))
        for path in paths:
            _check_is_whole(path, held[path])
        place = compat.place_of(held[paths[0]])
        earlier = dict(zip(self._paths, self._averages))
        averages = [_room_for(held[path], place, earlier.get(path)) for path in paths]
        if list(map(id, averages)) != list(map(id, self._averages)):
            self._checksum, self._dequantized = None, {}
            self._averager = Averager("auto", compat.zeros([1], "float32", place))
        self._all_paths, self._path_of_key = set(held), path_of_key
        self._paths, self._averages = paths, averages
        self._rows_of_bytes = _rows_of_bytes(averages)

    def _tensors(self) -> list[Tensor]:
        """Returns the model's tensors as they are now: a layer may have rebound a buffer."""
        held = layers.held_tensors(self._model)
        if list(held) == self._paths and len(held) == len(self._all_paths):  # none is shared
            return list(held.values())
        if held.keys() != self._all_paths:
            difference = _difference(dict.fromkeys(self._all_paths), held)
            raise ValueError(f"the model has changed since the average began: {difference}")
        return [held[path] for path in self._paths]

    def _whole_tensors(self) -> list[Tensor]:
        tensors = self._tensors()
        for path, tensor in zip(self._paths, tensors):
            _check_is_whole(path, tensor)
        return tensors

    def _by_key(self) -> dict[str, Tensor]:
        by_path = dict(zip(self._paths, self._averages))
        return {key: by_path[path] for key, path in self._path_of_key.items()}

    def _paths_by_id(self) -> dict[int, str]:
        held = layers.held_tensors(self._model)
        return {id(held[path]): path for path in self._paths if path in held}

    # The pass.

    def _move(self, decay: float) -> None:
        layers.await_weights(self._model)
        tensors = self._tensors()
        if not self._is_applied:  # else it has not started, and has lent the model nothing
            refuse_if_lent("another EMA of the model", tensors)
        dequantized, values = self._dequantized_columns()
        for row in self._rows_of_bytes:
            if self._paths[row] not in dequantized:
                _check_is_not_trained(self._paths[row], tensors[row])
        averages = [*self._averages, *dequantized.values()]
        masters = [*masters_of(self._optimizer, tensors), *(None for _ in values)]
        try:
            self._averager.move(Columns(averages, tensors + values, masters), decay)
        except Refused:  # nothing has changed, and copies may serve
            tensors = [self._staged(tensor) for tensor in self._whole_tensors() + values]
            masters = [None if master is None else self._staged(master) for master in masters]
            try:
                self._averager.move(Columns(averages, tensors, masters), decay)
            except Refused as refusal:
                path = [*self._paths, *dequantized][refusal.index]
                raise ValueError(f"{path}: {refusal.reason}") from None
        self._dequantized = dequantized

    def _staged(self, tensor: Tensor) -> Tensor:
        """Returns the tensor, or a copy if it is strided or on another place."""
        return compat.moved(compat.contiguous(tensor.detach()), self._averager.place)

    # Tensors that follow from another's average, and whose own would be wrong.

    def _derive(self) -> None:
        """Computes the vectors of spectral norms, and the codes and scales of quantized weights."""
        paths, averages = self._paths_by_id(), dict(zip(self._paths, self._averages))
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            for *tensors, as_matrix in layers.spectral_norms(self._model):
                if all(id(tensor) in paths for tensor in tensors):
                    weight, *vectors = (averages[paths[id(tensor)]] for tensor in tensors)
                    _fill(vectors, singular_vectors(as_matrix(weight)))
            for path, (_, averaged) in self._quantized().items():
                if path in self._dequantized:
                    averaged.store(self._dequantized[path])

    def _quantized(self) -> dict[str, tuple[QuantizedWeight, QuantizedWeight]]:
        """Returns by path each quantized weight of the model, and its twin among the averages."""
        core = None if self._optimizer is None else core_of(self._optimizer)
        if core is None or not core.inventory.config.quantized:
            return {}
        paths, averages = self._paths_by_id(), dict(zip(self._paths, self._averages))
        found = {}
        for live in core.inventory.config.quantized.values():
            if id(live.weight) in paths and id(live.scale) in paths:
                path, scale = paths[id(live.weight)], averages[paths[id(live.scale)]]
                found[path] = live, QuantizedWeight(averages[path], scale, live.codec)
        return found

    def _dequantized_columns(self) -> tuple[dict[str, Tensor], list[Tensor]]:
        """Returns the averages of the quantized weights' values by path, and those values."""
        averages, values = dict(self._dequantized), {}
        for path, (live, averaged) in self._quantized().items():
            values[path] = live.dequantized()
            if path not in averages:
                averages[path] = compat.copied(averaged.dequantized(), self._averager.place)
        return {path: averages[path] for path in values}, list(values.values())

    def _checked_dequantized(self, saved: Mapping[str, Any]) -> dict[str, Tensor]:
        found = {}
        for path, (_, averaged) in self._quantized().items():
            if path in saved:
                entry = _checked_entry(path, saved[path], averaged.dequantized())
                found[path] = compat.copied(entry, self._averager.place)
        return found


def masters_of(optimizer: AnyOptimizer | None, tensors: list[Tensor]) -> list[Tensor | None]:
    """Returns each half-precision tensor's master, in whatever format it has, and else None."""
    if optimizer is None:
        return [None] * len(tensors)
    _refuse_sharded(optimizer)
    core = core_of(optimizer)

    def master_of(tensor: Tensor) -> Tensor | None:
        if core is None:
            return stock_masters(optimizer).get(tensor.name)
        slot = core.inventory.registry.by_id.get(id(tensor))
        return None if slot is None else core.inventory.store.get(slot).get("master")

    return [master_of(tensor) if tensor.element_size() == 2 else None for tensor in tensors]


def _refuse_sharded(optimizer: AnyOptimizer) -> None:
    core = core_of(optimizer)
    if is_sharded(optimizer) or (core and core.inventory.adapter.group is not None):
        raise ValueError(
            "a sharded optimizer has only a part of the masters on each rank: leave out "
            "`optimizer`, and the EMA reads the weights"
        )


def _rows_of_bytes(averages: list[Tensor]) -> list[int]:
    """Returns which ones may be the codes of a quantized weight."""
    return [row for row, average in enumerate(averages) if average.element_size() == 1]


def _check_is_not_trained(path: str, codes: Tensor) -> None:
    if not codes.stop_gradient and compat.dtype_name(codes) != "bool":
        raise ValueError(
            f"{path} is a trained quantized weight, whose codes mean nothing without their scale. "
            "Keep both in the model, and give the EMA the `optimizer` that has the "
            "quantization_config. If it is not trained, set its stop_gradient."
        )


def _check_is_whole(path: str, tensor: Tensor) -> None:
    if hasattr(tensor, "fw_storage"):
        raise ValueError(f"{path} is sliced by sharding stage 3, and an EMA needs whole weights")
    if not tensor.is_dense():
        raise ValueError(f"{path} is a DistTensor or sparse, and an EMA needs dense weights")
    if not compat.has_storage(tensor):
        raise ValueError(f"{path} has no storage: it is lazy, or has been released")
    if compat.dtype_name(tensor) not in (*FLOAT_DTYPES, *COPIED_DTYPES):
        raise TypeError(f"{path} is {compat.dtype_name(tensor)}, which an EMA cannot average")


def _room_for(tensor: Tensor, place: compat.Place, earlier: Tensor | None) -> Tensor:
    """Returns a tensor for its average: the earlier one, if that still fits."""
    shape, dtype = list(tensor.shape), average_dtype(tensor)
    fits = earlier is not None and (list(earlier.shape), average_dtype(earlier)) == (shape, dtype)
    if earlier is not None and fits and (0 in shape or earlier.place._equals(place)):
        return earlier
    return compat.zeros(shape, dtype, place)


def _checksum(tensors: Iterable[Tensor]) -> int:
    total = 0
    for tensor in tensors:
        total = zlib.crc32(compat.to_numpy(tensor).tobytes(), total)
    return total


def _checked_entry(key: str, saved: object, average: Tensor) -> Tensor:
    if isinstance(saved, np.ndarray):
        saved = compat.from_numpy(saved, None, compat.host_place())
    if not isinstance(saved, Tensor) or not saved.is_dense() or not compat.has_storage(saved):
        raise TypeError(f"the checkpoint's {key} must be a dense tensor or an array")
    found, wanted = (f"{compat.dtype_name(t)} {list(t.shape)}" for t in (saved, average))
    if found != wanted:
        raise ValueError(f"the checkpoint's {key} is {found}, expected {wanted}")
    return saved


def _fill(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    for target, source in zip(targets, sources):
        if 0 not in target.shape:
            source = compat.cast(compat.contiguous(source.detach()), compat.dtype_name(target))
            compat.overwrite(target, compat.moved(source, target.place))


def _difference(expected: Mapping[str, Any], found: Mapping[str, Any]) -> str:
    missing, unknown = expected.keys() - found.keys(), found.keys() - expected.keys()
    if missing:
        return f"it lacks {len(missing)} of the tensors, such as {min(missing)}"
    return f"it has {len(unknown)} more tensors, such as {min(map(str, unknown))}"
