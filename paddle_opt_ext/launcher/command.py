"""`python -m paddle_opt_ext run`: a command whose Python processes all load startup/.

Nothing here imports Paddle.
"""

from __future__ import annotations

import ctypes
import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from .startup import paddle_opt_ext_process as process

MOMENT_FORMATS = ("float32", "bfloat16", "int8")
MASTER_FORMATS = ("float32", "split32", "split24", "stochastic")
GRAD_FORMATS = ("float32", "bfloat16")


class Options(NamedTuple):
    moment_format: Any = "float32"
    master_format: Any = "float32"
    skip_nonfinite: Any = False
    mini: Any = False
    muon: Any = False
    grad_format: Any = "float32"
    overrides: Any = {}  # noqa: RUF012


def run(command: Sequence[str], options: Options) -> NoReturn:
    """Runs the command in the place of this process."""
    settings = {"options": options._asdict(), "pid": os.getpid(), "folder": tempfile.gettempdir()}
    os.environ[process.SETTINGS] = json.dumps(settings)
    paths = [str(Path(process.__file__).parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if threads := os.environ.get("OMP_NUM_THREADS"):
        # The user's own, which a rank could not tell from Paddle's: see backends/threads.py.
        os.environ["PADDLE_OPT_EXT_OMP_NUM_THREADS"] = threads
    try:
        if sys.platform == "win32":
            _run_on_windows(command)
        else:
            _become(command)
    except OSError as error:
        print(f"error: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        process.call_off_warning()
        sys.exit(127)


def _become(command: Sequence[str]) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), os.environ)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A shell takes an executable file without #! for a script of its own.
    script = shutil.which(command[0]) or command[0]
    os.execv("/bin/sh", ["sh", "--", script, *command[1:]])


def _run_on_windows(command: Sequence[str]) -> NoReturn:
    """Windows cannot replace a process, so this one waits for the command."""
    # Windows' own search would find the system's python.exe before that of a virtual environment.
    words = [shutil.which(command[0]) or command[0], *command[1:]]
    is_batch_file = words[0].lower().endswith((".bat", ".cmd"))
    process.warn_at_exit_if_idle(command[0])
    # The command gets Ctrl-C and Ctrl-Break too, and may need time to save before it ends.
    for name in ("SIGINT", "SIGBREAK"):
        signal.signal(getattr(signal, name), lambda *_: None)
    status = subprocess.run(_batch_line(words) if is_batch_file else words, check=False).returncode
    sys.exit(ctypes.c_int32(status).value)  # a crash has a code above 2**31


def _batch_line(words: Sequence[str]) -> str:
    """Returns a command line that hands a batch file its words as text."""
    quoted = []
    for word in words:
        if re.search(r"[%\r\n]", word):  # on which cmd.exe acts even between quotes
            remedy = "run the program that it starts instead"
            raise OSError(errno.EINVAL, f"a batch file cannot take % or a line break: {remedy}")
        if not re.fullmatch(r"[\w./\\:+-]+", word):
            # Programs take backslashes before a quote in pairs, and two quotes for one.
            paired = re.sub(r'(\\+)(?="|\Z)', r"\1\1", word)
            word = '"' + paired.replace('"', '""') + '"'
        quoted.append(word)
    return f'"{os.environ["COMSPEC"]}" /d /v:off /s /c "{" ".join(quoted)}"'
