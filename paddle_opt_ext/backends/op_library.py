"""Compiling, caching and loading the registered op."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import paddle

from . import native

OP_NAME = "paddle_opt_ext_step"
BUILD_COMMAND = "python -m paddle_opt_ext build-op"
IS_SUPPORTED = sys.platform == "linux"

_SOURCES = ("bindings/op.cc", "core/request.h")


def library_path() -> Path:
    """Returns where the op for this Paddle and these sources is, once built."""
    digest = hashlib.sha256(f"{paddle.version.commit} {Path(paddle.__file__).resolve()}".encode())
    for name in _SOURCES:
        digest.update((native.SOURCES / name).read_bytes())
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    cache = Path(os.environ.get("PADDLE_OPT_EXT_CACHE") or Path(home, "paddle_opt_ext"))
    device = "cuda" if paddle.is_compiled_with_cuda() else "cpu"
    return cache / f"op-paddle{paddle.__version__}-{device}-{digest.hexdigest()[:16]}.so"


def _check_system() -> None:
    if not IS_SUPPORTED:
        raise RuntimeError("the registered op, which static graphs need, exists only for Linux")


def _cuda_flags() -> list[str]:
    """Paddle's GPU headers include CUDA's, and only with them does the op see the stream."""
    if not paddle.is_compiled_with_cuda():
        return []
    nvcc = shutil.which("nvcc")
    homes = [
        os.environ.get("CUDA_HOME"),
        nvcc and Path(nvcc).resolve().parents[1],
        "/usr/local/cuda",
    ]
    for home in filter(None, homes):
        if Path(home, "include/cuda_runtime.h").exists():
            return ["-DPADDLE_WITH_CUDA", f"-isystem{home}/include", f"-isystem{home}/include/cccl"]
    raise RuntimeError("this Paddle is a GPU build, and CUDA's headers are missing: set CUDA_HOME")


def _compile_command(target: Path) -> list[str]:
    include = Path(paddle.sysconfig.get_include())
    core = Path(paddle.base.libpaddle.__file__)
    libraries = [core, *Path(paddle.sysconfig.get_lib()).glob("libphi*.so")]
    libraries += Path(paddle.sysconfig.get_lib()).glob("libcommon.so")
    folders = [include, include / "third_party", Path(sysconfig.get_paths()["include"])]
    return [
        *shlex.split(os.environ.get("CXX", "c++")),
        *["-std=c++17", "-O1", "-shared", "-fPIC", "-Wall", "-DPADDLE_NO_PYTHON"],
        *(["-Werror"] if os.environ.get("PADDLE_OPT_EXT_WERROR") == "1" else []),
        *[f"-isystem{folder}" for folder in folders],
        *_cuda_flags(),
        f"-I{native.SOURCES}",
        str(native.SOURCES / _SOURCES[0]),
        *map(str, libraries),
        *["-o", str(target)],
    ]


def build(force: bool = False) -> Path:
    """Compiles the op unless it is cached. Of several ranks, one compiles and the rest wait."""
    _check_system()
    import fcntl

    path = library_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if path.exists() and not force:
            return path
        # Renamed when whole, so that no reader and no later run finds half a file.
        partial = path.with_suffix(f".{os.getpid()}.part")
        try:
            command = _compile_command(partial)
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode != 0:
                raise RuntimeError(f"{shlex.join(command)}\nfailed:\n{done.stderr[-4000:]}")
            partial.replace(path)
        except FileNotFoundError as error:
            raise RuntimeError(f"no C++ compiler: set CXX or install g++ ({error})") from None
        finally:
            partial.unlink(missing_ok=True)
    return path


@functools.cache
def load() -> None:
    """Registers the op with Paddle, once in a process."""
    _check_system()
    if native.kernels is None:
        raise RuntimeError(f"the op needs the compiled kernels: {native.import_error}")
    path = library_path()
    if not path.exists():
        stale = "; the cache has builds for other versions" if any(path.parent.glob("*.so")) else ""
        raise RuntimeError(
            f"the registered op is not built for Paddle {paddle.__version__} and this version of "
            f"paddle_opt_ext{stale}. Run `{BUILD_COMMAND}` with {sys.executable}."
        )
    try:
        library = ctypes.CDLL(str(path))
        library.paddle_opt_ext_connect(ctypes.c_void_p(native.kernels.entry_point()))
        paddle.utils.cpp_extension.load_op_meta_info_and_register_op(str(path))
    except (OSError, AttributeError, RuntimeError) as error:
        raise RuntimeError(
            f"the registered op does not load ({error}). Run `{BUILD_COMMAND} --force`."
        ) from None
