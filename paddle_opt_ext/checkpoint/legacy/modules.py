"""The modules that earlier releases' pickles name, and where their contents are today."""

from __future__ import annotations

import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = "paddle_opt_ext"
_PUBLIC = "_public"
_TODAY = {
    **dict.fromkeys(["adam", "adamw", "adamw_mini", "lamb", "momentum", "muon"], _PUBLIC),
    **dict.fromkeys(["rmsprop", "sgd", "align", "amp", "callbacks", "groups"], _PUBLIC),
    **dict.fromkeys(["engine", "engine.report", "integrations"], _PUBLIC),
    "ema": "training.ema",
    "quantization": "state.quantization",
    "integrations.as_stock": "launcher.as_stock",
    "integrations.replacements": "launcher.replacements",
}


class _FormerModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, former = name.partition(".")
        if package != _PACKAGE or former not in _TODAY:
            return None
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        former = module.__name__.partition(".")[2]
        today = importlib.import_module(f"{_PACKAGE}.{_TODAY[former]}")
        vars(module).update({name: x for name, x in vars(today).items() if name[:2] != "__"})


def let_pickles_find_them() -> None:
    sys.meta_path.append(_FormerModules())
