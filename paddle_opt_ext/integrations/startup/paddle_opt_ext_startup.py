"""Turns the launcher on in a Python process, once that imports Paddle.

Python comes here at its start by two ways: sitecustomize.py, through PYTHONPATH, and
paddle_opt_ext.pth, beside which setup.py puts a copy of this file. It imports nothing of ours.
"""

from __future__ import annotations

import importlib.util
import json
import os
import sys
import warnings
from collections.abc import Callable, Collection
from typing import Any


class AfterImport:
    """A finder for `sys.meta_path` that calls `action(module)` once a named module has run."""

    def __init__(self, names: Collection[str], action: Callable[[Any], None]) -> None:
        self._names, self._action = names, action
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._names or name in self._searching:
            return None
        # Python's own search knows how to ask every kind of finder. It comes by here again.
        self._searching.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        # A module that is being reloaded has its old spec, whose loader calls us already.
        if spec is None or name in sys.modules or not hasattr(spec.loader, "exec_module"):
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: Any) -> None:
            execute(module)
            if module.__spec__ is spec:  # one loader may serve many modules and searches
                self._action(module)

        spec.loader.exec_module = execute_and_act
        return spec


_is_awaited = False


def await_paddle() -> None:
    global _is_awaited
    if _is_awaited:
        return
    _is_awaited = True
    if "paddle" in sys.modules:  # another .pth file has imported it
        _install(None)
    else:
        sys.meta_path.insert(0, AfterImport(["paddle"], _install))


def _install(paddle: Any) -> None:
    if importlib.util.find_spec("paddle_opt_ext") is not None:
        importlib.import_module("paddle_opt_ext.integrations.install").install_for_launcher()
        return
    message = f"paddle_opt_ext is not installed for {sys.executable}"
    options = json.loads(os.environ.get("PADDLE_OPT_EXT_RUN", "{}")).get("options", {})
    if any(value not in (False, "float32") for value in options.values()):
        raise RuntimeError(f"{message}, so the launcher's options cannot take effect: install it")
    warnings.warn(message, stacklevel=1)
