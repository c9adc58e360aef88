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
from .suite_calls import CALLS, PROBE, Call, Entries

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


class Differs(Exception):
    """The suite's update is not one that the kernels can take over."""


class _Progress:
    """What is remembered of one owner from update to update."""

    def __init__(self) -> None:
        self.matches = 0  # of updates that were taken both ways
        self.averager: Averager | None = None
        self.keys: list[str] = []  # of the averages and the weights, when these two were chosen:
        self.fused: list[str] = []
        self.rest: list[str] = []
        self.own: list[Tensor] = []  # the fused averages, if nobody else has been given them


class FusedUpdate:
    """Stands in for one suite's update, and leaves it to the suite for good if they differ."""

    def __init__(self, name: str, call_class: type[Call], update: Callable[..., Any]) -> None:
        self._name, self._call_class, self._update = name, call_class, update
        self._progress: weakref.WeakKeyDictionary[Any, _Progress] = weakref.WeakKeyDictionary()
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
        def by_the_suite() -> Any:
            return self._update(*arguments, **keywords)

        if not self.is_on:
            return by_the_suite()
        try:
            call = self._call_class(*arguments, **keywords)
            progress = self._progress.setdefault(call.owner, _Progress())
            columns = _columns(call, progress)
        except (AttributeError, KeyError, TypeError, Differs) as error:
            result = by_the_suite()  # which raises if the fault is the caller's
            self._give_up(str(error) if isinstance(error, Differs) else f"it has changed ({error})")
            return result
        if progress.matches < _UPDATES_BOTH_WAYS:
            return self._take_both_ways(call, progress, columns, by_the_suite)
        return self._take_fused(call, progress, columns)

    def hand_out(self, ema: Any) -> Entries:
        """Returns a ModelEMA's averages, and notes that they must no longer change in place.

        That class makes new tensors at each update, so what a program takes from it stays as it is.
        """
        if "state_dict" not in vars(ema):
            raise AttributeError("state_dict")
        if not self._is_updating and ema in self._progress:
            self._progress[ema].own = []
        return vars(ema)["state_dict"]

    def _take_fused(self, call: Call, progress: _Progress, columns: Columns) -> Any:
        assert progress.averager is not None
        if call.rebinds:
            columns = _with_own_averages(call, progress, columns)
        averages = {key: call.averages[key] for key in progress.rest}
        weights = {key: call.weights[key] for key in progress.rest if key in call.weights}
        result, keep, take = self._run_with_probe(call, averages, weights)
        call.averages.update(averages)
        progress.averager.run(columns, keep, take)
        if call.is_watched:
            progress.own = []
        return result

    def _take_both_ways(
        self, call: Call, progress: _Progress, columns: Columns, by_the_suite: Callable[[], Any]
    ) -> Any:
        """The suite's result is the one that is kept."""
        assert progress.averager is not None
        ours = [compat.copied(average, average.place) for average in columns.averages]
        try:
            _, keep, take = self._run_with_probe(call.rehearsal(), {}, {})
        except Exception as error:  # from a suite's code that wants more than a state dict
            result = by_the_suite()
            self._give_up(f"it has changed ({error})")
            return result
        progress.averager.run(columns._replace(averages=ours), keep, take)
        result = by_the_suite()

        theirs = call.averages
        differing = [key for key, own in zip(progress.fused, ours) if not _same(own, theirs[key])]
        if differing or not math.isclose(keep + take, 1, abs_tol=1e-6):
            key = (differing or progress.fused)[0]
            self._give_up(f"its result for {key} is not d·e + (1−d)·w in float32")
        elif 0 < keep < 1:  # a copy, or no change, would match many other updates too
            progress.matches += 1
            if progress.matches == _UPDATES_BOTH_WAYS and not self._is_announced:
                self._is_announced = True
                counts = f"{len(progress.fused)} of {len(progress.fused + progress.rest)} tensors"
                line = f"paddle_opt_ext: {self._name} runs fused, {counts}"
                print(line, file=sys.stderr, flush=True)
        return result

    def _run_with_probe(
        self, call: Call, averages: Entries, weights: Entries
    ) -> tuple[Any, float, float]:
        """Returns the suite's result, and its factors on an average and on a weight."""
        averages[PROBE], weights[PROBE] = (compat.copied(t, t.place) for t in self._probe)
        result = call.run_on(self._update, averages, weights)
        keep, take = averages.pop(PROBE).numpy().tolist()
        return result, keep, take

    def _give_up(self, cause: str) -> None:
        self.is_on = False
        warnings.warn(f"paddle_opt_ext leaves {self._name} to the suite: {cause}", stacklevel=2)


def _columns(call: Call, progress: _Progress) -> Columns:
    """Returns the entries that the kernels take, checked, and chooses them anew if need be."""

    def chosen() -> Columns:
        averages = [call.averages[key] for key in progress.fused]
        weights = [call.weights[key] for key in progress.fused]
        return Columns(averages, weights, [None] * len(averages))

    keys = [*call.averages, *call.weights]
    if progress.averager and keys == progress.keys:
        try:
            columns = chosen()
            progress.averager.check(columns)
            return columns
        except Refused:
            pass  # a tensor has changed its dtype, place or layout
    progress.matches, progress.keys = 0, keys
    progress.fused = _candidates(call)
    while progress.fused:
        columns = chosen()
        try:
            progress.averager = Averager("native", columns.averages[0])
            progress.averager.check(columns)
        except Refused as refusal:
            del progress.fused[refusal.index]
        except Unsupported as error:  # there are no kernels for the device
            raise Differs(str(error)) from None
        else:
            fused = set(progress.fused)
            progress.rest = [key for key in call.averages if key not in fused]
            return columns
    raise Differs("it has no float32 averages")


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


def _with_own_averages(call: Call, progress: _Progress, columns: Columns) -> Columns:
    """Replaces averages that others may hold by copies."""
    if list(map(id, columns.averages)) != list(map(id, progress.own)):
        progress.own = [average.detach().clone() for average in columns.averages]
        call.averages.update(zip(progress.fused, progress.own))
    return columns._replace(averages=progress.own)


def _same(ours: Tensor, theirs: Tensor) -> bool:
    """Whether they agree to the last bit but one. The CPU kernels flush subnormals to zero."""
    if list(ours.shape) != list(theirs.shape) or ours.dtype != theirs.dtype:
        return False
    return np.allclose(ours.numpy(), theirs.numpy(), rtol=2**-23, atol=1e-30, equal_nan=True)
