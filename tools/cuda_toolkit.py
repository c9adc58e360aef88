"""For setup.py: which nvcc builds the CUDA kernels, and for which cards."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from cxx_compiler import Compiler

# PyPI has nvcc only from CUDA 13 on. Every driver for CUDA 13 runs what 13.0 makes.
PYPI_TOOLKIT = "cuda-toolkit[nvcc,cudart,cccl]==13.0.*"
PYPI_OLDEST_CARD = 75
OLDEST_TOOLKIT = (11, 8)
OLDEST_DEFAULT_CARD = 70
WITH_NEWER_DRIVER = (
    "Update the driver to version 525 or later, or install NVIDIA's CUDA 11.8 toolkit."
)
WITH_CUDA_12 = (
    "This builds them with CUDA 12:\n  "
    "conda create -y -p ./cuda12 -c conda-forge cuda-version=12 cuda-nvcc-impl cuda-cudart-dev "
    '&& CUDA_HOME="$PWD/cuda12" PADDLE_OPT_EXT_CUDA=1 pip install --force-reinstall --no-deps .'
)


def output_of(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return done.stdout + done.stderr


class Gpus(NamedTuple):
    cards: list[int]  # such as 90 for sm_90
    cuda: int  # the newest major version that the driver runs

    @classmethod
    def visible(cls) -> Gpus | None:
        query = ["--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
        rows = re.findall(r"^(\d+)\.(\d), (\d+)\.", output_of("nvidia-smi", *query), re.M)
        if not rows:
            return None
        driver = int(rows[0][2])
        # Later drivers may serve later versions too, which nothing here needs to tell apart.
        cuda = 99 if driver >= 580 else 12 if driver >= 525 else 11
        return cls([int(major + minor) for major, minor, _ in rows], cuda)


class Nvcc:
    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        release = re.search(r"release (\d+)\.(\d+)", output_of(path, "--version"))
        self.version = (int(release[1]), int(release[2])) if release else (0, 0)
        listed = re.findall(r"^compute_(\d+)$", output_of(path, "--list-gpu-arch"), re.M)
        self.known = sorted(map(int, listed))

    def __str__(self) -> str:
        return "nvcc {}.{} ({})".format(*self.version, self.path)

    def fault(self, gpus: Gpus | None) -> str | None:
        if self.version < OLDEST_TOOLKIT:
            return f"{self} is older than CUDA 11.8"
        if gpus and self.version[0] > gpus.cuda:
            return f"{self} is too new for the driver, which runs CUDA {gpus.cuda}"
        if gpus and min(gpus.cards) < self.known[0]:
            return f"{self} no longer builds for this machine's sm_{min(gpus.cards)}"
        return self.host_compiler_fault()

    def host_compiler_fault(self) -> str | None:
        """Compiles a trial, since each nvcc accepts only some versions of the host's compiler."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "trial.cu").write_text("#include <cmath>\n__global__ void trial() {}\n")
            command = [self.path, "-std=c++17", "-c", "trial.cu"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode == 0:
            return None
        errors = [line for line in done.stderr.splitlines() if "error" in line] or [done.stderr]
        return (
            f"{self} does not work with this machine's C++ compiler ({errors[0].strip()}); "
            "NVCC_APPEND_FLAGS=-ccbin=g++-12, for example, gives it another"
        )

    def architectures(self, gpus: Gpus | None) -> list[int]:
        setting = os.environ.get("PADDLE_OPT_EXT_CUDA_ARCHS", "")
        if gpus and not setting:
            # A card newer than this nvcc runs the PTX of the newest architecture that it knows.
            return sorted({max(n for n in self.known if n <= card) for card in gpus.cards})
        if setting in ("", "all"):
            # Machine code also runs on the later cards of its major version.
            served = [n for n in self.known if n >= OLDEST_DEFAULT_CARD]
            return sorted({n // 10: n for n in reversed(served)}.values())
        asked = sorted({int(n) for n in re.findall(r"\d+", setting.replace(".", ""))})
        lacking = [f"sm_{n}" for n in asked if n not in self.known]
        if lacking or not asked:
            raise SystemExit(
                f"PADDLE_OPT_EXT_CUDA_ARCHS is {setting!r}, but {self} cannot build for "
                f"{', '.join(lacking) or 'that'}. "
                f"It knows {';'.join(map(str, self.known))}."
            )
        return asked

    def architecture_flags(self) -> list[str]:
        chosen = self.architectures(target_gpus())
        flags = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in chosen]
        return [*flags, f"-gencode=arch=compute_{chosen[-1]},code=compute_{chosen[-1]}"]

    def library_folders(self) -> list[str]:
        """Asks nvcc itself, since it may be a wrapper or a link far from its toolkit."""
        plan = output_of(self.path, "--dryrun", "-c", "any.cu")
        lines = re.findall(r"^#\$ LIBRARIES=(.*)$", plan, re.M)
        flags = [flag for line in lines for flag in shlex.split(line)]
        tops = re.findall(r"^#\$ TOP=(.*)$", plan, re.M)
        folders = [flag[2:] for flag in flags if flag.startswith("-L")]
        return folders + [f"{top}/{name}" for top in tops for name in ("lib64", "lib")]


def target_gpus() -> Gpus | None:
    """The GPUs to build for. Named architectures may be meant for another machine."""
    return None if os.environ.get("PADDLE_OPT_EXT_CUDA_ARCHS") else Gpus.visible()


def is_forced() -> bool | None:
    setting = os.environ.get("PADDLE_OPT_EXT_CUDA", "")
    if setting not in ("", "0", "1"):
        raise SystemExit(f"PADDLE_OPT_EXT_CUDA must be 0 or 1, not {setting!r}")
    return {"0": False, "1": True}.get(setting)


def is_wanted() -> bool:
    forced = is_forced()
    return Gpus.visible() is not None if forced is None else forced


def installed() -> list[Nvcc]:
    """In the order of preference. The last places are where PyPI's packages put it."""
    home = os.environ.get("CUDA_HOME")
    folders = [*([f"{home}/bin"] if home else []), os.environ["PATH"], "/usr/local/cuda/bin"]
    folders += [str(Path(folder, "nvidia/cu13/bin")) for folder in sys.path]
    paths = dict.fromkeys(shutil.which("nvcc", path=folder) for folder in folders)
    return [Nvcc(path) for path in paths if path]


def build_requirements() -> list[str]:
    """NVIDIA's compiler from PyPI, if this machine needs one and can run its output."""
    gpus = Gpus.visible() if is_wanted() else None
    if not gpus or gpus.cuda < 13 or min(gpus.cards) < PYPI_OLDEST_CARD:
        return []
    return [] if any(not nvcc.fault(target_gpus()) for nvcc in installed()) else [PYPI_TOOLKIT]


def find_nvcc(cxx: Compiler) -> Nvcc | None:
    """The compiler to use beside `cxx`, or None for a build without CUDA."""
    if not is_wanted():
        return None
    gpus, faults = target_gpus(), []
    if cxx.system == "windows":
        faults, remedy = ["there are none for Windows yet"], "The composite backend serves there."
    elif cxx.is_zig:  # whose C++ library is not the one that nvcc's objects call
        faults, remedy = ["nvcc needs g++ 9 or later"], "Install it, and then this package again."
    else:
        for nvcc in installed():
            fault = nvcc.fault(gpus)
            if fault is None:
                return nvcc
            faults.append(fault)
        remedy = WITH_NEWER_DRIVER if gpus and gpus.cuda < 12 else WITH_CUDA_12
    cause = "; ".join(faults) or "nvcc is neither on PATH nor under CUDA_HOME"
    message = f"The CUDA kernels cannot be built: {cause}. {remedy}"
    if is_forced():
        raise SystemExit(message)
    print(message, file=sys.stderr)
    return None
