"""`python -m paddle_opt_ext run`: a command whose Python processes all load startup/.

Nothing here imports Paddle.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from . import signals

MOMENT_FORMATS = ("float32", "bfloat16", "int8")
MASTER_FORMATS = ("float32", "split32", "split24", "stochastic")
GRAD_FORMATS = ("float32", "bfloat16")
VARIABLE = "PADDLE_OPT_EXT_RUN"
NOTHING_REPLACED = "no optimizer was replaced"


class Options(NamedTuple):
    moment_format: Any = "float32"
    master_format: Any = "float32"
    skip_nonfinite: Any = False
    mini: Any = False
    muon: Any = False
    grad_format: Any = "float32"


def run(command: Sequence[str], options: Options) -> NoReturn:
    """Ends as the command does."""
    with tempfile.TemporaryDirectory(prefix="paddle_opt_ext-") as folder:
        marker = Path(folder, "replaced")
        paths = [str(Path(__file__).parent / "startup"), os.environ.get("PYTHONPATH")]
        added = {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            VARIABLE: json.dumps({"options": options._asdict(), "marker": str(marker)}),
        }
        if threads := os.environ.get("OMP_NUM_THREADS"):
            # The user's own, which a rank could not tell from Paddle's: see backends/threads.py.
            added["PADDLE_OPT_EXT_OMP_NUM_THREADS"] = threads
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
    """Returns its exit code, or minus the signal that ended it, or None if it did not start."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an ignored one would never come
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.AWAITED)
    try:
        child = _start(list(command), environment, mask)
    except OSError as error:
        print(f"error: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return None
    # Only now, or it would vouch for a signal that came before there was a command to get it.
    with contextlib.closing(signals.Witness()) as witness:
        return signals.wait_for(child, witness)


def _start(command: list[str], environment: dict[str, str], mask: Iterable[int]) -> int:
    ignored_by_python = [signal.SIGPIPE, signal.SIGXFSZ]
    spawn = functools.partial(os.posix_spawnp, setsigmask=mask, setsigdef=ignored_by_python)
    try:
        return spawn(command[0], command, environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A shell takes an executable file without #! for a script of its own.
    script = shutil.which(command[0]) or command[0]
    return spawn("/bin/sh", ["sh", "--", script, *command[1:]], environment)
