"""Fusing the update of the suites' weight averages, whose classes stay their own.

The suite's code still runs at every update, but is shown only the entries that the kernels do not
take, such as integers, and a probe. What it makes of the probe tells its decay, so no schedule is
written a second time here. The first updates are also taken both ways, and compared.
"""

from __future__ import annotations

import functools
import inspect
import math
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import numpy as np
from paddle import Tensor

from ..backends.average import Averager, Columns
from ..common.attributes import replace_attribute
from ..common.errors import Unsupported
from ..common.request import Refused
from ..paddle_api import compat
from .suite_calls import CALLS, PROBE, Call, Entries, SomeEntries

_UPDATES_BOTH_WAYS = 2  # PaddleDetection's first starts from zeros, which hides a part of the sum


def fuse_averages(suite: ModuleType, undo: ExitStack) -> None:
    """Replaces the updates in one of the modules in `CALLS`, until `undo` is closed."""
    for name, call_class in CALLS[suite.__name__].items():
        target = getattr(suite, name, None)
        if inspect.isfunction(target):
            fused = FusedUpdate(name, call_class, target)
            _rebind(suite, name, target, fused.function)
            undo.callback(_rebind, suite, name, fused.function, target)
        elif isinstance(target, type) and hasattr(target, "update"):
            fused = FusedUpdate(name, call_class, target.update)
            replace_attribute(undo, target, "update", fused.function)
            if call_class.rebinds and not hasattr(target, "state_dict"):
                averages = property(fused.hand_out, lambda ema, x: vars(ema).update(state_dict=x))
                replace_attribute(undo, target, "state_dict", averages)
        else:
            continue
        undo.callback(setattr, fused, "is_on", False)  # for whoever has kept the function


def _rebind(suite: ModuleType, name: str, old: object, new: object) -> None:
    """Replaces a function in each of the suite's modules that has imported it by name."""
    package = suite.__name__.partition(".")[0]
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == package and getattr(module, name, None) is old:
            setattr(module, name, new)


class _Choice:
    """Which of one owner's entries the kernels take, and what is remembered of their updates."""

    def __init__(self, call: Call) -> None:
        self._keys = [*call.averages, *call.weights]
        self.fused = _candidates(call)
        while self.fused:
            self.averager = Averager("native", call.averages[self.fused[0]])
            try:
                self.averager.check(self.columns(call))
                break
            except Refused as refusal:
                del self.fused[refusal.index]
        else:
            raise Unsupported("it has no float32 averages")
        fused = set(self.fused)
        self.rest = [key for key in call.averages if key not in fused]
        self.matches = 0  # of updates that were taken both ways
        self.own: list[Tensor] = []  # the fused averages, if nobody else has been given them

    def columns(self, call: Call) -> Columns:
        averages = [call.averages[key] for key in self.fused]
        weights = [call.weights[key] for key in self.fused]
        return Columns(averages, weights, [None] * len(averages))

    def fits(self, call: Call) -> bool:
        """Returns False if there are other keys, or a tensor has another dtype, place or layout."""
        if self._keys != [*call.averages, *call.weights]:
            return False
        try:
            self.averager.check(self.columns(call))
        except Refused:
            return False
        return True


class FusedUpdate:
    """Stands in for one suite's update, and leaves it to the suite for good if they differ."""

    def __init__(self, name: str, call_class: type[Call], update: Callable[..., Any]) -> None:
        self._name, self._call_class, self._update = name, call_class, update
        self._choices: weakref.WeakKeyDictionary[Any, _Choice] = weakref.WeakKeyDictionary()
        self.is_on = True
        self._is_announced = self._is_updating = False

        @functools.wraps(update)
        def function(*arguments: Any, **keywords: Any) -> Any:
            self._is_updating = True
            try:
                return self._take(*arguments, **keywords)
            finally:
                self._is_updating = False

        self.function = function

    @functools.cached_property
    def _probe(self) -> list[Tensor]:
        """An average and a weight, on the host, so that reading them waits for no device."""
        return [compat.from_numpy(x, "float32", compat.host_place()) for x in ([1, 0], [0, 1])]

    def _take(self, /, *arguments: Any, **keywords: Any) -> Any:
        if not self.is_on:
            return self._update(*arguments, **keywords)
        try:
            call = self._call_class(*arguments, **keywords)
            choice = self._choices.get(call.owner)
            if choice is None or not choice.fits(call):
                choice = self._choices[call.owner] = _Choice(call)
            is_proven = choice.matches >= _UPDATES_BOTH_WAYS
            rehearsed = None if is_proven else self._rehearse(call, choice)
        except Exception as error:  # also from a suite's code that wants more than a state dict
            result = self._update(*arguments, **keywords)  # which raises for a fault of the caller
            cause = error if isinstance(error, Unsupported) else f"it has changed ({error})"
            self._give_up(cause)
            return result
        if rehearsed is None:
            return self._take_fused(call, choice)
        result = self._update(*arguments, **keywords)  # the suite's result is the one that is kept
        self._compare(call, choice, *rehearsed)
        return result

    def hand_out(self, ema: Any) -> Entries:
        """Returns a ModelEMA's averages, and notes that they must no longer change in place.

        That class makes new tensors at each update, so what a program takes from it stays as it is.
        """
        if "state_dict" not in vars(ema):
            raise AttributeError("state_dict")
        if not self._is_updating and ema in self._choices:
            self._choices[ema].own = []
        return vars(ema)["state_dict"]

    def _take_fused(self, call: Call, choice: _Choice) -> Any:
        columns = choice.columns(call)
        if call.rebinds and list(map(id, columns.averages)) != list(map(id, choice.own)):
            choice.own = [average.detach().clone() for average in columns.averages]
            call.averages.update(zip(choice.fused, choice.own))  # others may hold the old ones
            columns = columns._replace(averages=choice.own)
        result, keep, take = self._run_with_probe(call, choice.rest)
        choice.averager.run(columns, keep, take)
        if call.is_watched:
            choice.own = []
        return result

    def _rehearse(self, call: Call, choice: _Choice) -> tuple[list[Tensor], float, float]:
        """Returns what the kernels would make of the averages, and the two factors."""
        columns = choice.columns(call)
        ours = [compat.copied(average, average.place) for average in columns.averages]
        _, keep, take = self._run_with_probe(call.rehearsal(), [])
        choice.averager.run(columns._replace(averages=ours), keep, take)
        return ours, keep, take

    def _compare(
        self, call: Call, choice: _Choice, ours: list[Tensor], keep: float, take: float
    ) -> None:
        theirs = call.averages
        differing = [key for key, own in zip(choice.fused, ours) if not _same(own, theirs[key])]
        if differing or not math.isclose(keep + take, 1, abs_tol=1e-6):
            key = (differing or choice.fused)[0]
            self._give_up(f"its result for {key} is not d·e + (1−d)·w in float32")
        elif 0 < keep < 1:  # a copy, or no change, would match many other updates too
            choice.matches += 1
            if choice.matches == _UPDATES_BOTH_WAYS and not self._is_announced:
                self._is_announced = True
                counts = f"{len(choice.fused)} of {len(choice.fused + choice.rest)} tensors"
                line = f"paddle_opt_ext: {self._name} runs fused, {counts}"
                print(line, file=sys.stderr, flush=True)

    def _run_with_probe(self, call: Call, keys: list[str]) -> tuple[Any, float, float]:
        """Has the suite update those entries. Returns its result, and the factors on e and on w."""
        averages = SomeEntries({key: call.averages[key] for key in keys})
        weights = SomeEntries({key: call.weights[key] for key in keys if key in call.weights})
        averages[PROBE], weights[PROBE] = (compat.copied(t, t.place) for t in self._probe)
        result = call.run_on(self._update, averages, weights)
        keep, take = averages.pop(PROBE).numpy().tolist()
        call.averages.update(averages)
        return result, keep, take

    def _give_up(self, cause: object) -> None:
        self.is_on = False
        warnings.warn(f"paddle_opt_ext leaves {self._name} to the suite: {cause}", stacklevel=2)


def _candidates(call: Call) -> list[str]:
    """Returns the keys of float32 averages. Suites differ on one with several keys: it is left."""
    usable = {
        key: average
        for key, average in call.averages.items()
        if call.weights.get(key) is not None and average.is_dense() and average._is_initialized()
    }
    uses = Counter(average.data_ptr() for average in usable.values())
    return [
        key
        for key, average in usable.items()
        if compat.dtype_name(average) == "float32" and uses[average.data_ptr()] == 1
    ]


def _same(ours: Tensor, theirs: Tensor) -> bool:
    """Whether they agree to the last bit but one. The CPU kernels flush subnormals to zero."""
    if list(ours.shape) != list(theirs.shape) or ours.dtype != theirs.dtype:
        return False
    return np.allclose(ours.numpy(), theirs.numpy(), rtol=2**-23, atol=1e-30, equal_nan=True)
