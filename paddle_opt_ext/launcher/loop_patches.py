"""What `install` replaces around the step: the updates of the suites' weight averages.

The classes stay the suites', so names that were imported earlier, `isinstance` and pickles are not
affected. Our own modules are imported only at the first call, since the launcher runs this in the
midst of any `import paddle`.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .startup.paddle_opt_ext_startup import AfterImport

Function = Callable[..., Any]

_AVERAGES = {  # by module: its classes, or its function
    "ppdet.optimizer.ema": ("ModelEMA", "SimpleModelEMA"),
    "ppcls.utils.ema": ("ExponentialMovingAverage",),
    "paddleclas.ppcls.utils.ema": ("ExponentialMovingAverage",),
    "paddleseg.utils.ema": ("update_ema_model",),
}
_AVERAGES_OF_MODEL_EMA = "state_dict"  # an attribute, and no method


class LoopPatches:
    """They hold from construction until `undo`, also for a suite that is imported in between."""

    def __init__(self) -> None:
        self._is_on = True
        self._undos: list[Callable[[], None]] = []
        for name in _AVERAGES.keys() & sys.modules.keys():
            self._patch_suite(sys.modules[name])
        self._finder = AfterImport(_AVERAGES, self._patch_suite)
        sys.meta_path.insert(0, self._finder)

    def undo(self) -> None:
        self._is_on = False
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self._finder]
        for undo in reversed(self._undos):
            undo()

    def _wrapped(self, original: Function, action: Function) -> Function:
        """Returns a function like `original`, whose calls go to `action(original, ...)`."""

        @functools.wraps(original)
        def replacement(*arguments: Any, **keywords: Any) -> Any:
            if not self._is_on:  # someone has kept it
                return original(*arguments, **keywords)
            return action(original, *arguments, **keywords)

        return replacement

    def _replace_method(self, cls: type, name: str, action: Function) -> None:
        original = getattr(cls, name)
        setattr(cls, name, self._wrapped(original, action))
        self._undos.append(lambda: setattr(cls, name, original))

    def _replace_function(self, module: ModuleType, name: str, action: Function) -> None:
        original, package = getattr(module, name), module.__name__.partition(".")[0]
        replacement = self._wrapped(original, action)
        _rebind(package, name, original, replacement)
        self._undos.append(lambda: _rebind(package, name, replacement, original))

    def _patch_suite(self, module: ModuleType) -> None:
        for name in _AVERAGES[module.__name__]:
            target, average = getattr(module, name, None), _SuiteAverage(name)
            if inspect.isfunction(target):
                self._replace_function(module, name, average.update)
            elif isinstance(target, type) and hasattr(target, "update"):
                self._replace_method(target, "update", average.update)
                if name == "ModelEMA" and not hasattr(target, _AVERAGES_OF_MODEL_EMA):
                    setattr(target, _AVERAGES_OF_MODEL_EMA, property(average.read, _set_averages))
                    self._undos.append(functools.partial(delattr, target, _AVERAGES_OF_MODEL_EMA))


class _SuiteAverage:
    """Makes the FusedUpdate at the first call, and tells it when a program has seen the averages.

    ModelEMA makes new tensors at each update, so whatever a program takes from it stays as it is.
    The kernels write in place, which is the same only for tensors that nobody else can have.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._fused: Any = None
        self._is_updating = False

    def update(self, original: Function, /, *arguments: Any, **keywords: Any) -> Any:
        if self._fused is None:
            module = importlib.import_module(".suite_averages", __package__)
            self._fused = module.FusedUpdate(self._name, original)
        self._is_updating = True
        try:
            return self._fused(*arguments, **keywords)
        finally:
            self._is_updating = False

    def read(self, ema: Any) -> Any:
        if _AVERAGES_OF_MODEL_EMA not in vars(ema):
            raise AttributeError(_AVERAGES_OF_MODEL_EMA)
        if self._fused is not None and not self._is_updating:
            self._fused.hand_out(ema)
        return vars(ema)[_AVERAGES_OF_MODEL_EMA]


def _set_averages(ema: Any, averages: Any) -> None:
    vars(ema)[_AVERAGES_OF_MODEL_EMA] = averages


def _rebind(package: str, name: str, old: Function, new: Function) -> None:
    """Replaces a function in each of the package's modules that has imported it by name."""
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == package and getattr(module, name, None) is old:
            setattr(module, name, new)
