"""Keeping Ctrl-C and other signals out of work that must not be left half done."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` spends 10 µs a call on its enums
import contextlib
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

# Those whose handlers are wont to raise, or to save the run. Windows has only the first two.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextlib.contextmanager
def holding_back_interrupts(
    when: Callable[[], bool] = lambda: True,
) -> Iterator[Callable[[], None]]:
    """Delivers a signal that arrives in the block only after its end.

    One that arrives while `when()` is false is delivered at once. So is one that has no handler in
    Python, since that ends the process before it could save anything. The block is given a function
    that delivers those that have arrived so far.
    """
    handlers: dict[int, Any] = {}
    held: dict[int, FrameType | None] = {}
    is_open = True

    def hold(number: int, frame: FrameType | None) -> None:
        if is_open and when():
            held[number] = frame
        else:
            handlers[number](number, frame)

    def deliver() -> None:
        for number in list(held):
            handlers[number](number, held.pop(number))

    def restore() -> None:
        for number in reversed(handlers):
            if _signal.getsignal(number) is hold:  # unless the program has set its own since
                _signal.signal(number, handlers[number])

    try:
        if threading.current_thread() is threading.main_thread():  # where alone handlers run
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    handlers[number] = handler
                    _signal.signal(number, hold)
        yield deliver
    finally:
        try:
            restore()
        finally:  # a handler that is back may have raised before the others were
            is_open = False
            restore()
        deliver()


class Unbroken:
    """Enters and leaves `block` with signals held back. Its body can be interrupted as usual.

    Holding them back from within `__exit__` would be too late, since Python may raise
    KeyboardInterrupt before its first line. So the handlers are replaced for the whole block.
    """

    def __init__(self, block: contextlib.AbstractContextManager[None]) -> None:
        self._block = block

    def __enter__(self) -> None:
        with contextlib.ExitStack() as stack:
            deliver = stack.enter_context(holding_back_interrupts(self._is_entering_or_leaving))
            stack.enter_context(self._block)
            deliver()
            self._stack = stack.pop_all()

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def _is_entering_or_leaving(self) -> bool:
        ends = Unbroken.__enter__.__code__, Unbroken.__exit__.__code__
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        return any(frame.f_code in ends and frame.f_locals["self"] is self for frame in frames)
