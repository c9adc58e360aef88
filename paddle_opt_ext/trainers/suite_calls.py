"""Where each suite's update finds its averages and weights, and how to show it only some."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from typing import Any

from paddle import Tensor

Entries = dict[str, Tensor]
PROBE = "paddle_opt_ext.probe"  # the key of an entry that no model has


class SomeEntries(Entries):
    """A state dict that also stands in for a model, of which the suites' updates use no more."""

    def state_dict(self) -> Entries:
        return dict(self)

    def set_state_dict(self, state: Entries) -> None:
        for key, value in state.items():
            if key == PROBE:
                self[key] = value
            elif value is not self[key]:
                self[key].set_value(value)


class Call:
    """One call of a suite's update, whose arguments the constructor takes.

    As it stands, it is that of ppdet's SimpleModelEMA.
    """

    attribute = "model"  # of the owner, with the averages or with a copy of the model that has them
    rebinds = False  # whether the suite makes new tensors, where the kernels write in place
    is_watched = False  # whether a program holds the dict of averages, and may read it unnoticed

    def __init__(self, ema: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        self.owner, self._arguments, self._keywords = ema, arguments, keywords
        self.averages: Entries = getattr(ema, self.attribute).state_dict()
        self.weights: Entries = model.state_dict()  # by the same keys

    def run_on(self, update: Callable[..., Any], averages: Entries, weights: Entries) -> Any:
        """Runs the suite's update on these entries alone, and leaves its results in `averages`."""
        whole = getattr(self.owner, self.attribute)
        setattr(self.owner, self.attribute, averages)
        try:
            return update(self.owner, weights, *self._arguments, **self._keywords)
        finally:
            setattr(self.owner, self.attribute, whole)

    def rehearsal(self) -> Call:
        """Returns the same call on a copy of the owner, whose counters may advance."""
        twin = copy.copy(self)
        twin.owner = copy.copy(self.owner)
        return twin


class DetectionCall(Call):
    """ppdet's ModelEMA.update."""

    attribute = "state_dict"
    rebinds = True

    def __init__(self, ema: Any, model: Any = None) -> None:
        self.is_watched = sys.getrefcount(ema.state_dict) > 2  # the attribute, and this argument
        self.owner, self._arguments, self._keywords = ema, (), {}
        self.averages = ema.state_dict
        if model is None:
            weights = {key: reference() for key, reference in ema._model_state.items()}
        else:
            weights = model.state_dict()
        skipped = ema.ema_black_list
        self.weights = {key: value for key, value in weights.items() if key not in skipped}


class ClasCall(Call):
    """ppcls's ExponentialMovingAverage.update, which pairs the entries by position."""

    attribute = "module"

    def __init__(self, ema: Any, model: Any) -> None:
        super().__init__(ema, model)
        self.weights = dict(zip(self.averages, self.weights.values()))


class SegCall(Call):
    """paddleseg's function update_ema_model."""

    def __init__(self, ema_model: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        self.owner, self._arguments, self._keywords = ema_model, arguments, keywords
        self.averages, self.weights = ema_model.state_dict(), model.state_dict()

    def run_on(self, update: Callable[..., Any], averages: Entries, weights: Entries) -> Any:
        return update(averages, weights, *self._arguments, **self._keywords)


# By a suite's module: its classes with a method `update`, or its function.
CALLS: dict[str, dict[str, type[Call]]] = {
    "ppdet.optimizer.ema": {"ModelEMA": DetectionCall, "SimpleModelEMA": Call},
    "ppcls.utils.ema": {"ExponentialMovingAverage": ClasCall},
    "paddleclas.ppcls.utils.ema": {"ExponentialMovingAverage": ClasCall},
    "paddleseg.utils.ema": {"update_ema_model": SegCall},
}
