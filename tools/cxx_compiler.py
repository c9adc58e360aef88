"""For setup.py: which C++ compiler builds the kernels, and with which flags."""

from __future__ import annotations

import importlib.util
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

# Zig's makers publish it for Linux, Windows and macOS. It has Clang 21 and each system's libraries.
PYPI_COMPILER = "ziglang==0.16.0"

# Without contraction into FMA, every instruction set and CUDA round alike.
FLAGS = ["-std=c++17", "-O2", "-g0", "-DNDEBUG", "-fwrapv", "-ffp-contract=off", "-fno-math-errno"]
FLAGS += ["-fPIC", "-pthread", "-fvisibility=hidden", "-Wall", "-Wextra", "-Wno-psabi"]
# These interleave a pack's lanes, so that their square roots and quotients overlap.
GCC_FLAGS = ["-fschedule-insns", "-fsched-pressure"]

# What the kernels need of a compiler, which GCC has from version 9 on, and Clang from 10.
TRIAL = """
#include <optional>
typedef int Ints __attribute__((vector_size(16)));
typedef float Floats __attribute__((vector_size(16)));
Floats trial(std::optional<Ints> x) { return __builtin_convertvector(*x < 0 ? -*x : *x, Floats); }
"""


class Compiler(NamedTuple):
    command: list[str]
    system: str  # that it builds for: "linux", "windows" or "macos"
    own_flags: list[str]
    is_zig: bool = False

    def compile_command(self) -> list[str]:
        strict = ["-Werror"] if os.environ.get("PADDLE_OPT_EXT_WERROR") == "1" else []
        # Python's headers before 3.12 learn this only from Microsoft's compiler.
        wide = ["-DMS_WIN64="] if self.system == "windows" else []
        return [*self.command, *FLAGS, *self.own_flags, *strict, *wide, *words_of("CXXFLAGS")]

    def link_command(self) -> list[str]:
        python = {"windows": ["-lpython3"], "macos": ["-undefined", "dynamic_lookup"]}
        flags = ["-shared", "-pthread", *(["-O2", "-s"] if self.is_zig else [])]
        return [*self.command, *flags, *words_of("LDFLAGS"), *python.get(self.system, [])]


def words_of(variable: str) -> list[str]:
    text = os.environ.get(variable, "")
    return shlex.split(text.replace("\\", "/") if os.name == "nt" else text)


def this_system() -> str:
    return {"win32": "windows", "darwin": "macos"}.get(sys.platform, "linux")


def asked_target() -> str:
    """Returns Zig's name of the platform that the user wants it to build for, if any."""
    return os.environ.get("PADDLE_OPT_EXT_TARGET", "")


def this_target() -> str:
    # Paddle has only x86-64 wheels for Windows, which Arm machines emulate.
    if this_system() == "windows":
        return "x86_64-windows-gnu"
    machine = platform.machine().replace("arm64", "aarch64")
    return f"{machine}-macos" if this_system() == "macos" else f"{machine}-linux-gnu.2.17"


def zig(target: str) -> Compiler:
    """With a named target, Zig writes code for any CPU of that family, and not for this one."""
    machine, system = target.split("-")[:2]
    # Zig switches off each feature that is not named, and AVX-512's wide registers are one.
    flags = ["-mcpu=baseline+evex512"] if machine == "x86_64" else []
    command = [sys.executable, "-m", "ziglang", "c++", "-target", target]
    return Compiler(command, system, flags, is_zig=True)


def installed() -> Compiler | None:
    """Returns this machine's compiler, if it can build the kernels."""
    command = words_of("CXX") or ["c++"]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "trial.cc")
        source.write_text(TRIAL)
        trial = [*command, "-std=c++17", "-fPIC", "-shared", str(source), "-o", f"{source}.so"]
        try:
            subprocess.run(trial, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            return None
    is_gcc = b"Free Software Foundation" in subprocess.check_output([*command, "--version"])
    return Compiler(command, this_system(), GCC_FLAGS if is_gcc else [])


def choose_compiler() -> Compiler:
    if asked_target() or this_system() == "windows":
        return zig(asked_target() or this_target())
    return installed() or zig(this_target())


def check_is_present(compiler: Compiler) -> None:
    if compiler.is_zig and importlib.util.find_spec("ziglang") is None:
        raise SystemExit(
            f"The kernels need a C++ compiler. Run `pip install {PYPI_COMPILER}`, or leave out "
            "--no-build-isolation, and pip fetches it."
        )
