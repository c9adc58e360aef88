"""Turns the launcher on in a Python process, once that imports Paddle.

Python comes here at its start by two ways: sitecustomize.py, through PYTHONPATH, and
paddle_opt_ext.pth, beside which setup.py puts a copy of this file. It imports nothing of ours.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import json
import os
import sys
import warnings
from collections.abc import Callable, Collection
from typing import Any

SETTINGS = "PADDLE_OPT_EXT_RUN"
# Names the process that gives the closing warning, and a file that exists while that is due.
IDLE = "PADDLE_OPT_EXT_IDLE"
NOTHING_REPLACED = "no optimizer was replaced"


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


def settings() -> dict[str, Any]:
    """Returns what the launcher has put into the environment."""
    return json.loads(os.environ[SETTINGS])


def await_paddle() -> None:
    global _is_awaited
    if _is_awaited or SETTINGS not in os.environ:
        return
    _is_awaited = True
    if settings()["pid"] == os.getpid():
        warn_at_exit_if_idle()
    if "paddle" in sys.modules:  # another .pth file has imported it
        _install(None)
    else:
        sys.meta_path.insert(0, AfterImport(["paddle"], _install))


def _install(paddle: Any) -> None:
    if SETTINGS not in os.environ:  # the program has opted out
        return
    warn_at_exit_if_idle()  # where the command itself is no Python, as a shell script is not
    if importlib.util.find_spec("paddle_opt_ext") is not None:
        importlib.import_module("paddle_opt_ext.launcher.install").install_for_launcher()
        return
    message = f"paddle_opt_ext is not installed for {sys.executable}"
    if any(value not in (False, "float32") for value in settings()["options"].values()):
        raise RuntimeError(f"{message}, so the launcher's options cannot take effect: install it")
    warnings.warn(message, stacklevel=1)


def warn_at_exit_if_idle(program: str = "") -> None:
    """Has this process warn if neither it nor any that it starts replaces an optimizer.

    It does nothing if a process that started this one sees to that.
    """
    if IDLE not in os.environ:
        path = os.path.join(settings()["folder"], f"paddle_opt_ext-{os.urandom(8).hex()}")
        with contextlib.suppress(OSError), open(path, "x"):  # another machine may lack the folder
            os.environ[IDLE] = json.dumps({"pid": os.getpid(), "path": path})
    atexit.register(_warn_if_idle, program)


def _warn_if_idle(program: str) -> None:
    is_ours = json.loads(os.environ.get(IDLE, "{}")).get("pid") == os.getpid()
    if is_ours and call_off_warning():
        program = program or sys.argv[0]
        print(f"paddle_opt_ext warning: {NOTHING_REPLACED} in `{program}`", file=sys.stderr)


def call_off_warning() -> bool:
    """Returns whether the closing warning was still due."""
    try:
        os.remove(json.loads(os.environ[IDLE])["path"])
    except (KeyError, OSError):
        return False
    return True
