"""Keeping Ctrl-C out of work that must not be left half done."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


@contextlib.contextmanager
def holding_back_interrupts(when: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Delivers a SIGINT or SIGTERM that arrives in the block only after its end.

    One that arrives while `when()` is false is delivered at once. So is one that has no handler in
    Python, since that ends the process before it could save anything.
    """
    if threading.current_thread() is not threading.main_thread():  # where Python runs no handlers
        yield
        return
    handlers: dict[int, Any] = {}
    held: dict[int, FrameType | None] = {}

    def hold(number: int, frame: FrameType | None) -> None:
        if when():
            held[number] = frame
        else:
            handlers[number](number, frame)

    try:
        for number in (signal.SIGTERM, signal.SIGINT):
            if callable(handler := signal.getsignal(number)):
                handlers[number] = handler
                signal.signal(number, hold)
        yield
    finally:
        for each, handler in handlers.items():
            if signal.getsignal(each) is hold:  # unless the program has set its own since
                signal.signal(each, handler)
        for each, frame in held.items():
            handlers[each](each, frame)
