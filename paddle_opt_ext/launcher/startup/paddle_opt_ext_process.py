"""What the launcher needs in a process that has not imported the package, and may never.

These are its settings, a hook on imports, and the closing warning. Nothing of ours is imported.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Collection
from typing import Any

SETTINGS = "PADDLE_OPT_EXT_RUN"
# Names the process that gives the closing warning, and a file that exists while that is due.
IDLE = "PADDLE_OPT_EXT_IDLE"
NOTHING_REPLACED = "no optimizer was replaced"


class AfterImport:
    """Calls `action(module)` once a named module has run, while it is in `sys.meta_path`."""

    def __init__(self, names: Collection[str], action: Callable[[Any], None]) -> None:
        self._names, self._action = names, action
        self._searching: set[str] = set()

    def __enter__(self) -> None:
        sys.meta_path.insert(0, self)

    def __exit__(self, *error: object) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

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


def settings() -> dict[str, Any]:
    """Returns what the launcher has put into the environment."""
    return json.loads(os.environ[SETTINGS])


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
