"""An exponential moving average of a model's weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer

from ..backends.average import Averager, Columns, average_dtype, singular_vectors
from ..checkpoint.legacy.pickles import upgraded_ema
from ..common import checks
from ..common.interrupts import Unbroken, holding_back_interrupts
from ..common.request import Refused
from ..paddle_api import compat, layers
from ..paddle_api.lending import Loan, refuse_if_lent
from ..paddle_api.optimizers import AnyOptimizer
from . import averaged_tensors as tensors
from . import masters
from .averaged_tensors import ByPath, QuantizedPaths


class EMA:
    """Keeps e ← d·e + (1−d)·w for each tensor w of `model.state_dict()`.

    A tensor's first update copies it, and until then it stands for its own average. A frozen weight
    has that update only once it thaws, and so takes no memory. Averages are float32, or float64 for
    float64 tensors. Integers are copied, and a tensor that has several keys is averaged once.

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

    _lent: ByPath | None = None  # inside `applied`, the model's tensors as they were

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
            masters.refuse_sharded(optimizer)
        self.decay = decay if callable(decay) else checks.fraction("decay", decay)
        self.updates = 0
        self._model, self._optimizer = model, optimizer
        self._has_started = self._is_captured = False
        self._averages: ByPath = {}
        self._dequantized: ByPath = {}  # the averages of quantized weights' values
        # Loaded averages of frozen weights. They wait on the host, and the next update drops those
        # that are mere copies, since the weights may be loaded later than they are.
        self._maybe_copies: set[str] = set()
        self._checksum: int | None = None  # of the averages as handed out before the start
        self._follow_model()

    def update(self) -> None:
        """Moves the averages toward the weights, in one pass that does not wait for the device."""
        self._refuse_while_applied("update()")
        decay = self.decay(self.updates) if callable(self.decay) else self.decay
        # Rounded first, so that d and 1 − d add up to 1 in float32 and idle weights do not drift.
        decay = float(np.float32(checks.fraction("decay", decay)))
        is_capturing = self._averager.is_capturing()
        if is_capturing and (callable(self.decay) or self._maybe_copies or not self._has_started):
            raise RuntimeError(_NOT_CAPTURABLE)
        with holding_back_interrupts():
            self._follow_model()
            weights = self._weights()
            going_on = self._going_on(weights)
            starting = self._starting(weights, going_on)
            if is_capturing and starting:
                raise RuntimeError(_NOT_CAPTURABLE)
            dequantized = self._move(starting, weights, 0.0) | self._move(going_on, weights, decay)
            self._averages, self._dequantized = going_on | starting, dequantized
            self._maybe_copies, self._has_started = set(), True
            self._is_captured |= is_capturing
            self.updates += 1

    def applied(self) -> contextlib.AbstractContextManager[None]:
        """Gives the model the averages inside the block, and makes it what it was afterwards."""
        return Unbroken(self._lending_model())

    def copy_to_model(self) -> None:
        """Gives the model the averages for good, and so too the masters of any optimizer."""
        weights, averages = self._replacements("copy_to_model()")
        refuse_if_lent("copy_to_model()", weights.values())
        exact = {
            id(weights[path]): self._dequantized.get(path, averages[path]) for path in averages
        }
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            with_masters = masters.all_masters([weights[path] for path in averages])
            with holding_back_interrupts():
                for path, average in averages.items():
                    tensors.fill(weights[path], average)
                for weight, master in with_masters:
                    # Codes that were not averaged by value: the step renews such a master itself.
                    if 0 not in weight.shape and exact[id(weight)].element_size() > 1:
                        masters.set_with_master(weight, master, exact[id(weight)])

    def state_dict(self, *, include_frozen: bool = True) -> dict[str, Any]:
        """Returns the number of updates, and the averages themselves under the model's keys.

        Frozen weights are copied to the host for it, or else are left to the model's checkpoint.
        """
        self._follow_model()
        if not self._has_started:
            weights = self._weights()
            self._averages, self._checksum = self._starting(weights, {}), None
            self._dequantized = self._move(self._averages, weights, 0.0)
        self._derive()
        held = self._lent or layers.held_tensors(self._model)  # the block may have merged LoRA
        frozen = {
            key: path for key, path in self._path_of_key.items() if path not in self._averages
        }
        copied = set(frozen.values()) if include_frozen else set()
        averages = self._averages | {path: tensors.host_copy(path, held[path]) for path in copied}
        state: dict[str, Any] = {"averages": self._by_key(averages), "updates": self.updates}
        if frozen:
            state["frozen"] = list(frozen)
        if self._dequantized:
            state["dequantized"] = dict(self._dequantized)
        if not self._has_started:
            self._averages, self._maybe_copies = averages, copied  # a load may fill them in place
            state["unstarted"] = self._checksum = self._checksum_of(averages)
        return state

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads what `state_dict` returned. If any part does not fit, nothing is loaded."""
        self._refuse_while_applied("set_state_dict()")
        self._follow_model()
        weights, place = self._weights(), self._averager.place
        entries = tensors.checked_averages(state_dict, self._path_of_key, weights)
        updates = checks.whole_number("updates", state_dict["updates"], low=0)
        mark, by_value = state_dict.get("unstarted"), state_dict.get("dequantized", {})
        is_unstarted = mark is not None and mark == self._checksum_of(entries)
        if is_unstarted:
            entries = {}

        frozen = layers.frozen_paths(self._model)
        frozen |= {self._path_of_key[key] for key in state_dict.get("frozen", ())}
        moving = self._quantized().with_partners((entries.keys() - frozen) | by_value.keys())
        entries = self._without_copies(entries, entries.keys() - moving, weights)
        maybe_copies = entries.keys() - moving
        if self._is_captured and (maybe_copies or entries.keys() != self._averages.keys()):
            raise ValueError(_CAPTURED_OTHERS)

        averages = {}
        for path in entries:
            home = place if path in moving else compat.host_place()
            averages[path] = tensors.room_for(path, weights[path], home, self._averages.get(path))
        dequantized = {}
        for path, twin in self._quantized().among(averages).items():
            if path in by_value:
                entry = tensors.checked_entry(path, by_value[path], twin.dequantized())
                dequantized[path] = compat.copied(entry, place)

        with holding_back_interrupts():
            for path, average in averages.items():
                tensors.fill(average, entries[path])
            self._averages, self._dequantized = averages, dequantized
            self._maybe_copies, self._checksum = maybe_copies, None
            self.updates, self._has_started = updates, not is_unstarted

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_while_applied("a copy of the EMA and its model")
        home = compat.zeros([1], "float32", self._averager.place)  # a place cannot be pickled
        return {**vars(self), "_averager": None, "_home": home, "_is_captured": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgraded_ema(state))
        self._averager = Averager("auto", vars(self).pop("_home"))

    # Giving the model the averages.

    @contextlib.contextmanager
    def _lending_model(self) -> Iterator[None]:
        weights, averages = self._replacements("applied()")
        frozen = [weights[path] for path in weights.keys() - averages.keys()]
        loan = Loan(self._model, frozen)
        with loan, contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_lent", None)
            self._lent = {path: loan.as_it_was(weight) for path, weight in weights.items()}
            for path, average in averages.items():
                tensors.fill(weights[path], average)
            yield

    def _replacements(self, action: str) -> tuple[ByPath, ByPath]:
        """Returns the model's tensors, and the averages of those that have one."""
        self._refuse_while_applied(action)
        self._follow_model()
        layers.await_weights(self._model)
        weights = self._weights()
        averages = self._averages if self._has_started else {}
        for path, average in averages.items():
            if list(tensors.checked_whole(path, weights[path]).shape) != list(average.shape):
                raise ValueError(f"{path} has changed its shape since the average began")
        if averages:
            self._derive()
        return weights, averages

    def _refuse_while_applied(self, action: str) -> None:
        if self._lent:
            raise RuntimeError(f"{action} cannot run inside applied(): the model has the averages")

    # Which tensors have an average.

    def _follow_model(self) -> None:
        """Until the average has started, takes the model as it is now."""
        if not self._has_started and self._checksum is not None:
            # Someone may have filled them in place, as `dist.load_state_dict` does.
            self._has_started = self._checksum != self._checksum_of(self._averages)
        if self._has_started:
            return
        held, path_of_key = layers.held_tensors(self._model), layers.paths_by_key(self._model)
        if not path_of_key:
            raise ValueError("the model has no parameters or buffers to average")
        frozen = layers.frozen_paths(self._model)
        averaged = [path for path in path_of_key.values() if path not in frozen]
        for path in averaged:
            tensors.checked_whole(path, held[path])
        if self._checksum is not None and path_of_key != self._path_of_key:
            self._checksum = None
        self._all_paths = set(held)
        self._path_of_key: dict[str, str] = path_of_key
        place = compat.place_of(held[averaged[0] if averaged else next(iter(held))])
        self._averager = Averager("auto", compat.zeros([1], "float32", place))

    def _weights(self) -> ByPath:
        """Returns the model's tensors as they are now: a layer may have rebound a buffer."""
        held = layers.held_tensors(self._model)
        if held.keys() != self._all_paths:
            difference = tensors.difference(self._all_paths, held)
            raise ValueError(f"the model has changed since the average began: {difference}")
        return {path: held[path] for path in self._path_of_key.values()}

    def _by_key(self, by_path: ByPath) -> dict[str, Tensor]:
        return {key: by_path[path] for key, path in self._path_of_key.items() if path in by_path}

    def _checksum_of(self, averages: ByPath) -> int:
        return tensors.checksum(self._by_key(averages).values())

    def _quantized(self) -> QuantizedPaths:
        return QuantizedPaths(self._model, self._optimizer)

    def _going_on(self, weights: ByPath) -> ByPath:
        """Returns the averages that have begun, where the pass needs them."""
        if not self._has_started:
            return {}
        if not self._maybe_copies:
            return self._averages
        kept = self._without_copies(self._averages, self._maybe_copies, weights)
        return {path: compat.moved(each, self._averager.place) for path, each in kept.items()}

    def _starting(self, weights: ByPath, going_on: ByPath) -> ByPath:
        """Returns room for the averages that begin now: at first, or when a weight thaws."""
        others = weights.keys() - going_on.keys()
        wanted = {path for path in others if layers.has_been_trained(weights[path])}
        if not self._has_started:  # buffers and statistics too
            wanted |= others - layers.frozen_paths(self._model)
        if not wanted:
            return {}
        wanted = others & self._quantized().with_partners(wanted)
        return {
            path: tensors.room_for(path, weight, self._averager.place, self._averages.get(path))
            for path, weight in weights.items()
            if path in wanted
        }

    def _without_copies(self, averages: ByPath, doubtful: set[str], weights: ByPath) -> ByPath:
        """Returns the averages, less the doubtful ones that equal their weights."""
        differing = {p for p in doubtful if not tensors.is_copy(averages[p], p, weights[p])}
        copies = doubtful - self._quantized().with_partners(differing)
        return {path: average for path, average in averages.items() if path not in copies}

    # The pass.

    def _move(self, averages: ByPath, weights: ByPath, decay: float) -> ByPath:
        """Moves those averages, and returns the ones of their quantized weights' values."""
        if not averages:
            return {}
        layers.await_weights(self._model)
        sources = [weights[path] for path in averages]
        if not self._lent:  # else it has not started, and has lent the model nothing
            refuse_if_lent("another EMA of the model", sources)
        dequantized, quantized = {}, self._quantized()
        for path, twin in quantized.among(averages).items():
            earlier = self._dequantized.get(path) if decay else None
            if earlier is None:
                earlier = compat.copied(twin.dequantized(), self._averager.place)
            dequantized[path] = earlier
        for path, weight in zip(averages, sources):
            if weight.element_size() == 1 and path not in dequantized:
                tensors.check_is_not_trained(path, weight)
        paths, targets = [*averages, *dequantized], [*averages.values(), *dequantized.values()]
        live = quantized.among(weights)
        sources += [live[path].dequantized() for path in dequantized]
        found = masters.masters_of(self._optimizer, sources)
        try:
            self._averager.move(Columns(targets, sources, found), decay)
        except Refused:  # nothing has changed, and copies may serve
            sources = [self._staged(tensors.checked_whole(*pair)) for pair in zip(paths, sources)]
            found = [None if master is None else self._staged(master) for master in found]
            try:
                self._averager.move(Columns(targets, sources, found), decay)
            except Refused as refusal:
                raise ValueError(f"{paths[refusal.index]}: {refusal.reason}") from None
        return dequantized

    def _staged(self, tensor: Tensor) -> Tensor:
        """Returns the tensor, or a copy if it is strided or on another place."""
        return compat.moved(compat.contiguous(tensor.detach()), self._averager.place)

    # Tensors that follow from another's average, and whose own would be wrong.

    def _derive(self) -> None:
        """Computes the vectors of spectral norms, and the codes and scales of quantized weights."""
        held, averages = layers.held_tensors(self._model), self._averages
        average_of = {id(held[path]): averages[path] for path in averages if path in held}
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            for weight, u, v, as_matrix in layers.spectral_norms(self._model):
                if id(u) in average_of and id(v) in average_of:
                    matrix = average_of.get(id(weight), weight)
                    matrix = as_matrix(compat.cast(matrix, average_dtype(matrix)))
                    for vector, values in zip((u, v), singular_vectors(matrix)):
                        tensors.fill(average_of[id(vector)], values)
            for path, twin in self._quantized().among(averages).items():
                if path in self._dequantized:
                    twin.store(self._dequantized[path])


_CAPTURED_OTHERS = (
    "the checkpoint averages other tensors than the update that a CUDA graph has captured: load it "
    "into a new EMA, and capture that"
)
_NOT_CAPTURABLE = (
    "a CUDA graph would replay this update's decay for ever: give the decay as a number, and take "
    "one ordinary update before capturing, also after a load or a thaw"
)
