"""Turns the launcher on in a Python process, once that imports Paddle.

Python comes here at its start by two ways: sitecustomize.py, through PYTHONPATH, and
paddle_opt_ext.pth, beside which setup.py puts this file and paddle_opt_ext_process.py.
"""

from __future__ import annotations

import importlib.util
import os
import sys
import warnings
from typing import Any

from paddle_opt_ext_process import SETTINGS, AfterImport, settings, warn_at_exit_if_idle

_is_awaited = False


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
        from paddle_opt_ext.launcher.install import Installation, Options

        Installation(Options(**settings()["options"]))
        return
    message = f"paddle_opt_ext is not installed for {sys.executable}"
    if any(value not in (False, "float32", {}) for value in settings()["options"].values()):
        raise RuntimeError(f"{message}, so the launcher's options cannot take effect: install it")
    warnings.warn(message, stacklevel=1)
