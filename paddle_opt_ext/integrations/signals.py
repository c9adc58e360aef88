"""Waiting for the launcher's command, which gets each signal once."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from typing import NoReturn

PASSED_ON = {
    getattr(signal, f"SIG{name}") for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2")
}
AWAITED = {*PASSED_ON, signal.SIGCHLD}
_PATIENCE = 0.1  # seconds, for a scheduler that signals a job's processes one after another


class Witness:
    """An idle process beside the command, which tells whether a signal went to all of us.

    A signal does not say whether it was sent to one process or to its group. Make the witness
    while the signals are blocked, so that they wait for it.
    """

    def __init__(self) -> None:
        self._line, its_end = socket.socketpair()
        self._pid = os.fork()
        if self._pid == 0:
            self._line.close()
            self._answer_questions(its_end)
        its_end.close()

    @staticmethod
    def _answer_questions(line: socket.socket) -> NoReturn:
        try:
            while question := line.recv(1):
                received = signal.sigtimedwait([question[0]], _PATIENCE)
                line.send(b"y" if received else b"n")
        finally:
            os._exit(0)

    def also_got(self, number: int) -> bool:
        try:
            self._line.send(bytes([number]))
            return self._line.recv(1) == b"y"
        except OSError:  # someone has killed it
            return False

    def close(self) -> None:
        self._line.close()
        os.waitpid(self._pid, 0)


def wait_for(child: int, witness: Witness) -> int:
    """Returns the child's exit code, or minus the signal that ended it. AWAITED must be blocked."""
    while True:
        number = signal.sigwait(AWAITED)
        if number != signal.SIGCHLD:
            with contextlib.suppress(ProcessLookupError):
                has_arrived = witness.also_got(number) and os.getpgid(child) == os.getpgrp()
                if not has_arrived:
                    os.kill(child, number)
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
