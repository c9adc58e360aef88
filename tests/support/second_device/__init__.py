"""A simulated accelerator, so that tests can have Paddle's default place off the host.

It is a Paddle plug-in named "npu" whose memory is the host's, and it needs only g++ and Paddle's
CPU wheel. It shows what the host hides: a view that is a copy, a wait for the device, a dtype that
NCCL lacks. Paddle's GPU-only wrappers and its GradScaler run on it unpatched.

It is no GPU. Work is synchronous, so it shows no stream race and no timing, and it has no pinned
memory. It borrows the CPU's kernels, so it computes in half precision only what kernels.cc
supplies. DistTensors do not reshard on it.

    python -m second_device script.py        with tests/support on the PYTHONPATH
    SECOND_DEVICE=1 pytest ...               as `make test-device` does
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
NAME = "npu"
VARIABLE = "SECOND_DEVICE"
IS_WANTED = bool(os.environ.get(VARIABLE))


def build():
    """Compiles the plug-in against the installed Paddle, once, and returns its path."""
    paddle = Path(importlib.util.find_spec("paddle").origin).parent
    # Environments with one version of Paddle share a build, since it has loaded its libraries.
    digest = hashlib.sha256((paddle / "version/__init__.py").read_bytes())
    for source in sorted([*HERE.glob("*.cc"), *HERE.glob("*.h")]):
        digest.update(source.read_bytes())
    library = ROOT / "build/second-device" / digest.hexdigest()[:16] / "libdevice.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with open(library.with_suffix(".lock"), "w") as lock:
        import fcntl  # only here, since the tests import this module on Windows too

        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            draft = library.with_suffix(".draft")
            subprocess.run(_compile_command(paddle, draft), check=True)
            draft.rename(library)
    return library


def _compile_command(paddle, target):
    return [
        *["g++", "-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-DPADDLE_WITH_CUSTOM_DEVICE"],
        *HERE.glob("*.cc"),
        *[f"-I{paddle}/include", f"-I{paddle}/include/third_party"],
        *[f"-L{paddle}/libs", "-l:libphi_core.so", "-l:libcommon.so"],
        *["-o", target],
    ]


@functools.cache
def enter():
    """Imports Paddle, makes the device its default place, and returns the plug-in."""
    if "paddle" in sys.modules:
        raise RuntimeError("Paddle looks for plug-ins when it is imported, so enter before that")
    path, rank = build(), os.environ.get("PADDLE_TRAINER_ID", "0")
    os.environ.update(
        CUSTOM_DEVICE_ROOT=str(path.parent),
        FLAGS_selected_npus=rank,
        PADDLE_DISTRI_BACKEND="xccl",
        PADDLE_XCCL_BACKEND=NAME,
    )
    os.environ.setdefault("GLOG_minloglevel", "1")  # or loading it logs seven lines
    import paddle

    library = ctypes.CDLL(str(path))
    library.lend_cpu_kernels()
    # paddle.save's identity has no bfloat16 kernel, and tensor parallelism's has none for the CPU.
    paddle._C_ops.npu_identity = lambda tensor, _: tensor
    paddle._C_ops.c_identity = lambda tensor, *_: tensor.clone()
    paddle.set_device(f"{NAME}:{rank}")

    from paddle_opt_ext.paddle_api import compat

    # Our CPU kernels stand in for the CUDA ones. backend="composite" is how other devices run.
    compat.serve_with_cpu_kernels(NAME)
    return library


@dataclass
class Counts:
    waits: int = 0  # of the host, for the device
    collectives: int = 0
    bytes_sent: int = 0  # to other ranks


@contextlib.contextmanager
def counting():
    """Yields Counts, which on leaving the block hold what this rank did inside it."""
    counts = Counts()
    before = {name: _total(name) for name in vars(counts)}
    yield counts
    for name, total in before.items():
        setattr(counts, name, _total(name) - total)


def _total(name):
    read = getattr(enter(), f"device_{name}")
    read.restype = ctypes.c_long
    return read()


def launch(script, *arguments, **options):
    """Runs a script on the device, on the ranks of `ranks.launch`, and returns their exit codes."""
    import ranks

    build()
    path = os.pathsep.join(
        filter(None, [str(HERE.parent), str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
    )
    with tempfile.TemporaryDirectory() as mail:
        added = {"PYTHONPATH": path, "SECOND_DEVICE_MAIL": mail, VARIABLE: "1"}
        return ranks.launch("-m", __name__, script, *arguments, environment=added, **options)
