"""Work that SIGINT and SIGTERM cannot cut short, and a `with` block that begins and ends so."""

from __future__ import annotations

import contextlib
import signal
import threading
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any


class Unbroken:
    """Enters and leaves `block` with signals held back. Its body can be interrupted as usual.

    Holding them back from within `__exit__` would be too late, since Python may raise
    KeyboardInterrupt before its first line. So the handlers are replaced for the whole block.
    """

    def __init__(self, block: contextlib.AbstractContextManager[None]) -> None:
        self._block = block

    def __enter__(self) -> None:
        gate = _Gate(Unbroken.__enter__.__code__, Unbroken.__exit__.__code__, owner=self)
        with contextlib.ExitStack() as stack:
            gate.close_until(stack)
            stack.enter_context(self._block)
            gate.deliver()
            self._stack = stack.pop_all()

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)


def run_unbroken(work: Callable[[], None]) -> None:
    """Runs the work, and only then delivers the signals that have arrived meanwhile."""
    with contextlib.ExitStack() as stack:
        _Gate(run_unbroken.__code__).close_until(stack)
        work()


class _Gate:
    """Makes a signal wait if it arrives while one of those functions runs, with that `self`."""

    def __init__(self, *functions: CodeType, owner: object = None) -> None:
        self._functions, self._owner = functions, owner
        self._handlers: dict[int, Callable[..., Any]] = {}
        self._waiting: list[tuple[int, FrameType | None]] = []

    def close_until(self, end: contextlib.ExitStack) -> None:
        """Takes the place of Python's handlers, until that stack is left."""
        if threading.current_thread() is not threading.main_thread():  # where alone they run
            return
        end.callback(self.deliver)
        end.callback(self._give_handlers_back)
        for number in (signal.SIGINT, signal.SIGTERM):
            handler = signal.getsignal(number)
            if callable(handler):
                self._handlers[number] = handler
                signal.signal(number, self._on_signal)

    def deliver(self) -> None:
        while self._waiting:
            number, frame = self._waiting.pop(0)
            self._handlers[number](number, frame)

    def _give_handlers_back(self) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._on_signal:  # unless the program has set its own
                signal.signal(number, handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        for caller, _ in traceback.walk_stack(frame):
            if caller.f_code in self._functions and caller.f_locals.get("self") is self._owner:
                self._waiting.append((number, frame))
                return
        self._handlers[number](number, frame)
