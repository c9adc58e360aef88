"""The callback that averages the weights of a paddle.Model.

A callback hears of no save, load or exception, and what it sees depends on its place in the list.
So this one wraps the model's methods. A resume calls `load` before the model meets any callback,
which is why importing this module makes `paddle.Model.load` leave a note on the model.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import paddle

from ..common import checks
from ..common.attributes import replace_attribute
from ..optimizers.base import core_of
from ..paddle_api import layers, optimizers
from ..paddle_api.lending import refuse_if_lent
from .averaged_tensors import checksum
from .ema import EMA
from .masters import is_sharded

_SUFFIX = ".pdema"
_ATTACHMENT, _LAST_LOAD = "_paddle_opt_ext_average", "_paddle_opt_ext_load"  # on the model
_REMEDY = "To start the average afresh, give WeightAverage strict=False."
_LOADED_BY_HAND = (
    "the optimizer has been loaded, but the averages have not: import WeightAverage first, and "
    "then resume with model.load(path)"
)


class WeightAverage(paddle.callbacks.Callback):
    """Updates an `EMA` after each step of a paddle.Model, and evaluates and predicts on it.

    The average belongs to the model, so a later `fit` or `evaluate` may have a new callback.
    `model.save(path)` also writes it to `path.pdema`, and after `model.load(path)` it goes on.

    Args:
        decay: That of `EMA`.
        strict: Whether to refuse a resume that lacks its averages, or else to start them afresh.

    >>> model = paddle.Model(paddle.nn.Linear(4, 1))
    >>> model.prepare(paddle.optimizer.SGD(0.1, model.parameters()), paddle.nn.MSELoss())
    >>> data = paddle.io.TensorDataset([paddle.ones([8, 4]), paddle.ones([8, 1])])
    >>> average = WeightAverage(0.9)
    >>> model.fit(data, batch_size=2, verbose=0, callbacks=[average])
    >>> average.ema.updates
    4
    """

    def __init__(
        self, decay: float | Callable[[int], float] = 0.999, *, strict: bool = True
    ) -> None:
        super().__init__()
        self.decay = decay if callable(decay) else checks.fraction("decay", decay)
        self.strict = checks.flag("strict", strict)

    @property
    def ema(self) -> EMA:
        """The model's average."""
        if self.model is None:
            raise RuntimeError("WeightAverage has no model yet: call fit() or set_model() first")
        return vars(self.model)[_ATTACHMENT].current(self)

    def set_model(self, model: paddle.Model) -> None:
        if not paddle.in_dynamic_mode():
            raise RuntimeError("WeightAverage needs dygraph mode")
        attachment = vars(model).get(_ATTACHMENT) or _Attachment(model)
        attachment.current(self)  # so that a bad resume is refused before any step
        self.model = model


class _Attachment:
    """A model's average, and the methods that stand in for the model's own."""

    def __init__(self, model: paddle.Model) -> None:
        self._model, self._save, self._run_one_epoch = model, model.save, model._run_one_epoch
        self._ema: EMA | None = None
        vars(model).update({_ATTACHMENT: self}, save=self.save, _run_one_epoch=self.run_one_epoch)

    def current(self, callback: WeightAverage | None = None) -> EMA:
        """Returns the average, which after a load is that of the checkpoint."""
        model, load = self._model, vars(self._model).get(_LAST_LOAD)
        optimizer = model._optimizer
        if optimizer is not None and is_sharded(optimizer):
            optimizer = None
        if load is not None or self._ema is None or self._ema._model is not model.network:
            ema = EMA(model.network, optimizer=optimizer)
            try:
                if load is not None:
                    _resume(ema, **load)
                elif _has_just_been_loaded(model._optimizer):
                    raise ValueError(_LOADED_BY_HAND)
            except ValueError as fault:
                if callback is None or callback.strict:
                    raise ValueError(f"{fault}. {_REMEDY}") from None
            self._ema = self._ema or ema
            vars(self._ema).update(vars(ema))  # in place, since the program may hold it
            vars(model).pop(_LAST_LOAD, None)
        self._ema._optimizer = optimizer  # `prepare` may have brought another
        if callback is not None:
            self._ema.decay = callback.decay
        return self._ema

    def if_resumable(self) -> EMA | None:
        """Returns the average, or None after a load that only a callback should refuse."""
        try:
            return self.current()
        except ValueError:
            return None

    def save(self, path: str, training: bool = True) -> None:
        if training:
            refuse_if_lent("saving a checkpoint", layers.held_tensors(self._model.network).values())
        is_writer = training and paddle.distributed.ParallelEnv().local_rank == 0  # as in Paddle
        if is_writer and (ema := self.if_resumable()):
            # They come first, so that no checkpoint lacks them if the process is killed.
            state = ema.state_dict(include_frozen=False)
            paddle.save(state | {"weights": _checksum_of(self._model)}, path + _SUFFIX)
        self._save(path, training)

    def run_one_epoch(self, loader: Any, callbacks: Any, mode: str, *others: Any) -> Any:
        ours = [callback for callback in callbacks if isinstance(callback, WeightAverage)]
        run = functools.partial(self._run_one_epoch, loader, callbacks, mode, *others)
        if not ours:
            return run()
        if len(ours) > 1:
            raise ValueError("a model takes one WeightAverage: keep further averages with an EMA")
        if mode != "train":
            with self.current(ours[0]).applied():
                return run()

        train_batch = self._model.train_batch

        def train_and_average(inputs: Any, labels: Any = None, update: bool = True) -> Any:
            ema = self.current(ours[0])
            outputs = train_batch(inputs, labels, update)
            if update:  # else the gradients are being accumulated
                ema.update()
            return outputs

        with contextlib.ExitStack() as stack:
            replace_attribute(stack, self._model, "train_batch", train_and_average)
            return run()


def _resume(
    ema: EMA, path: str, weights: int | None, has_optimizer: bool, skip_mismatch: bool
) -> None:
    """Loads a checkpoint's averages. If it had any, `weights` is the checksum at the load."""
    if weights is None and not has_optimizer:  # the weights are pretrained, and the run is new
        return
    if weights is None or not os.path.exists(path + _SUFFIX):
        raise ValueError(f"the run was resumed from {path}, but {path}{_SUFFIX} is missing")
    state = paddle.load(path + _SUFFIX, return_numpy=True)
    if state["weights"] == weights:
        ema.set_state_dict(state)
    elif not skip_mismatch:
        raise ValueError(f"{path}{_SUFFIX} has the averages of other weights than were loaded")


def _has_just_been_loaded(optimizer: optimizers.AnyOptimizer | None) -> bool:
    if optimizer is None:
        return False
    if (core := core_of(optimizer)) is None:
        return optimizers.has_unused_load(optimizer)
    return not core.inventory.is_fresh and core.engine.steps == 0


def _checksum_of(model: paddle.Model) -> int:
    weights = model.network.state_dict()
    return checksum(weights[key] for key in sorted(weights))


def _noting_loads(load: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(load)
    def load_and_note(
        self: paddle.Model, path: str, skip_mismatch: bool = False, reset_optimizer: bool = False
    ) -> None:
        if not paddle.in_dynamic_mode():
            return load(self, path, skip_mismatch, reset_optimizer)
        refuse_if_lent("loading weights", layers.held_tensors(self.network).values())
        load(self, path, skip_mismatch, reset_optimizer)
        path = os.path.abspath(os.path.splitext(path)[0])
        vars(self)[_LAST_LOAD] = {  # plain values, so that the model's pickle needs only Paddle
            "path": path,
            "weights": _checksum_of(self) if os.path.exists(path + _SUFFIX) else None,
            "has_optimizer": not reset_optimizer and os.path.exists(f"{path}.pdopt"),
            "skip_mismatch": skip_mismatch,
        }
        if _ATTACHMENT in vars(self):  # the program may hold its average
            vars(self)[_ATTACHMENT].if_resumable()

    return load_and_note


paddle.Model.load = _noting_loads(paddle.Model.load)
