"""Supplies the names that the pickles of earlier releases hold, under their modules of that time.

The package imports this before Paddle, so it takes nothing from either until a pickle asks.
"""

from __future__ import annotations

import importlib.abc
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = "paddle_opt_ext"
NAMES_BY_MODULE = {
    "adam": "Adam",
    "adamw": "AdamWCustom",
    "adamw_mini": "AdamWMini",
    "amp": "GradScaler",
    "backends.average": "Averager",
    "callbacks": "OptimizerLogger _print",
    "checkpoint.load": "LoadReport",
    "ema": "EMA",
    "engine": "",
    "engine.report": "StepReport",
    "integrations": "",
    "integrations.as_stock": "_blank _always",
    "integrations.replacements": "replacement_of",
    "integrations.stock_groups": "always",
    "lamb": "Lamb",
    "momentum": "Momentum",
    "muon": "Muon",
    "quantization": "PerChannelInt8 QuantizedWeight _PaddleFormersCodec",
    "rmsprop": "RMSProp",
    "sgd": "SGD",
    # Only in version 0.1.0.
    "batch": "Clip Moments Rule Settings Weights",
    "distributed.shards": "Shard",
    "gradients": "FusedClip",
    "parameters": "Registry Slot",
    "partition": "Clues",
    "planner": "Options Planner",
    "report": "StepReport",
    "state": "StateStore",
}


class _AnyMember(type):
    def __getattr__(cls, name: str) -> None:
        """Some versions of Python pickle an enum's members by name."""
        if not name.isupper():
            raise AttributeError(name)


class _Former(metaclass=_AnyMember):
    """Takes the place of an inner class, and only keeps what it is given."""

    fields: tuple[Any, ...]

    def __new__(cls, *fields: Any) -> _Former:
        former = super().__new__(cls)
        former.fields = fields
        return former


class _Attributes(dict):
    """Opens an object as the dict of its attributes."""

    __setstate__ = dict.update


class FormerModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The last of Python's finders, so it is asked only for modules that no longer exist."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, former = name.partition(".")
        if package == _PACKAGE and former in NAMES_BY_MODULE:
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        """Fills this module, and also those that still exist but may have lost a name."""
        today = _what_serves_today()
        for former, names in NAMES_BY_MODULE.items():
            target = sys.modules.get(f"{_PACKAGE}.{former}")
            for name in names.split() if target else ():
                vars(target).setdefault(name, today.get(name, _Former))


def _what_serves_today() -> dict[str, Any]:
    """Returns by former name what a pickle gets for it. Nothing here is an inner name of today."""
    ours, paddle = sys.modules[_PACKAGE], importlib.import_module("paddle")
    return {name: getattr(ours, name) for name in ours.__all__} | {
        "_blank": ours.install.unpickle,
        "replacement_of": lambda stock: pkgutil.resolve_name(f"paddle.optimizer:{stock.__name__}"),
        "always": paddle.is_tensor,
        "_always": paddle.is_tensor,
        "_print": ours.OptimizerLogger().write,
        "_PaddleFormersCodec": _Attributes,
    }
