"""`python -m paddle_opt_ext run`: a command whose Python processes all load startup/.

Nothing here imports Paddle.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

MOMENT_FORMATS = ("float32", "bfloat16", "int8")
MASTER_FORMATS = ("float32", "split32", "split24", "stochastic")
VARIABLE = "PADDLE_OPT_EXT_RUN"
NOTHING_REPLACED = "no optimizer was replaced"

_PASSED_ON = {
    getattr(signal, f"SIG{name}") for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2")
}


class Options(NamedTuple):
    moment_format: Any = "float32"
    master_format: Any = "float32"
    skip_nonfinite: Any = False
    mini: Any = False


def run(command: Sequence[str], options: Options) -> NoReturn:
    """Ends as the command does."""
    with tempfile.TemporaryDirectory(prefix="paddle_opt_ext-") as folder:
        marker = Path(folder, "replaced")
        paths = [str(Path(__file__).parent / "startup"), os.environ.get("PYTHONPATH")]
        added = {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            VARIABLE: json.dumps({"options": options._asdict(), "marker": str(marker)}),
        }
        status = _wait_for(command, {**os.environ, **added})
        if status is not None and not marker.exists():
            print(f"paddle_opt_ext warning: {NOTHING_REPLACED}", file=sys.stderr, flush=True)
    if status is not None and status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    sys.exit(127 if status is None else status)


def _wait_for(command: Sequence[str], environment: dict[str, str]) -> int | None:
    """Its exit code, or minus the signal that ended it, or None if it did not start."""
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an ignored one would never come
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    ignored_by_python = [signal.SIGPIPE, signal.SIGXFSZ]
    try:
        child = os.posix_spawnp(
            command[0], list(command), environment, setsigmask=mask, setsigdef=ignored_by_python
        )
    except OSError as error:
        print(f"error: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return None
    while True:
        received = signal.sigwaitinfo(awaited)
        # A terminal's Ctrl-C comes from no process, and has reached the command already.
        if received.si_signo != signal.SIGCHLD and received.si_pid:
            os.kill(child, received.si_signo)
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
