"""Interrupting the package at a chosen line of its work."""

import contextlib
import gc
import sys
import types
from pathlib import Path

import paddle_opt_ext

_TRACED = (str(Path(paddle_opt_ext.__file__).parent), contextlib.__file__)


class interrupted_at:
    """Calls `interrupt` before the nth line or call that the block runs in our code or contextlib.

    A KeyboardInterrupt ends the block, and is kept alive in `error`, as in an `except` clause.
    """

    def __init__(self, line, interrupt, only_in=""):
        self._lines_left, self._interrupt, self._only_in = line, interrupt, only_in
        self._outcome = types.SimpleNamespace(was_reached=False, error=None)

    def __enter__(self):
        self._earlier = sys.gettrace()
        gc.disable()  # a finalizer would swallow the interrupt
        sys.settrace(self._trace)
        return self._outcome

    def __exit__(self, kind, error, traceback):
        sys.settrace(self._earlier)
        gc.enable()
        self._outcome.error = error
        return kind is KeyboardInterrupt

    def _trace(self, frame, event, argument):
        code = frame.f_code
        if not code.co_filename.startswith(_TRACED) or self._only_in not in code.co_name:
            return None
        if event in ("call", "line"):
            self._lines_left -= 1
            if self._lines_left == -1:
                self._outcome.was_reached = True
                self._interrupt()
        return self._trace
