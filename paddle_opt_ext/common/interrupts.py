"""Keeping Ctrl-C out of work that must not be left half done."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def holding_back_interrupts() -> Iterator[None]:
    """Delivers a SIGINT that arrives in the block only after its end."""
    handler = signal.getsignal(signal.SIGINT)
    # Python runs its handlers only in the main thread.
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived = []
    signal.signal(signal.SIGINT, lambda *arguments: arrived.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived[0])
