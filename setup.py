"""Builds the kernels. The rest of the package's description is in pyproject.toml.

PADDLE_OPT_EXT_CUDA         1 or 0 forces the CUDA kernels on or off; by default they are built
                            when nvcc and a GPU are present
PADDLE_OPT_EXT_CUDA_ARCHS   for example "80;90"; the newest also gets PTX, for later GPUs
PADDLE_OPT_EXT_WERROR       1 makes compiler warnings errors
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path("custom_ops")
SOURCES = [*sorted(ROOT.glob("cpu/*.cc")), *sorted(ROOT.glob("core/*.cc"))]
SOURCES += [ROOT / "bindings/entry.cc", ROOT / "bindings/extension.cc"]
OP_SOURCES = ["bindings/op.cc", "core/request.h"]

# Without contraction into FMA, every instruction set and CUDA round alike.
CXX_FLAGS = ["-std=c++17", "-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", "-pthread"]
CXX_FLAGS += ["-fvisibility=hidden", "-Wall", "-Wextra", "-Wno-psabi"]
NVCC_FLAGS = ["-std=c++17", "-O2", "--fmad=false", "-Xcompiler=-fPIC,-fvisibility=hidden"]
if os.environ.get("PADDLE_OPT_EXT_WERROR") == "1":
    CXX_FLAGS.append("-Werror")
    NVCC_FLAGS += ["-Werror", "all-warnings"]


def output_of(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return done.stdout + done.stderr


def visible_architectures() -> list[int]:
    report = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    return [int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)$", report, re.M)]


def find_nvcc() -> str | None:
    """The compiler to use, or None for a build without CUDA."""
    wanted = os.environ.get("PADDLE_OPT_EXT_CUDA", "")
    if wanted not in ("", "0", "1"):
        raise SystemExit(f"PADDLE_OPT_EXT_CUDA must be 0 or 1, not {wanted!r}")
    folders = [os.environ.get("CUDA_HOME", "") + "/bin", os.environ["PATH"], "/usr/local/cuda/bin"]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(folders))
    if wanted == "1" and nvcc is None:
        raise SystemExit("PADDLE_OPT_EXT_CUDA=1, but nvcc is neither on PATH nor under CUDA_HOME")
    return nvcc if wanted == "1" or (wanted == "" and visible_architectures()) else None


def architecture_flags(nvcc: str) -> list[str]:
    asked = re.findall(r"\d+", os.environ.get("PADDLE_OPT_EXT_CUDA_ARCHS", "").replace(".", ""))
    known = {int(n) for n in re.findall(r"compute_(\d+)", output_of(nvcc, "--list-gpu-arch"))}
    # A GPU newer than this nvcc runs the PTX of the newest architecture that it knows.
    visible = {min(arch, max(known)) for arch in visible_architectures()}
    chosen = sorted({int(arch) for arch in asked} or visible or known & {70, 75, 80, 90})
    flags = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in chosen]
    return [*flags, f"-gencode=arch=compute_{chosen[-1]},code=compute_{chosen[-1]}"]


def cuda_library_folders(nvcc: str) -> list[str]:
    """Asks nvcc itself, since it may be a wrapper or a link far from its toolkit."""
    plan = output_of(nvcc, "--dryrun", "-c", str(ROOT / "cuda/kernels.cu"))
    lines = re.findall(r"^#\$ LIBRARIES=(.*)$", plan, re.M)
    folders = [flag[2:] for line in lines for flag in shlex.split(line) if flag.startswith("-L")]
    tops = re.findall(r"^#\$ TOP=(.*)$", plan, re.M)
    return folders + [f"{top}/{name}" for top in tops for name in ("lib64", "lib")]


class BuildKernels(build_ext):
    """Compiles the sources side by side, and the CUDA kernels with nvcc."""

    def build_extension(self, ext: Extension) -> None:
        nvcc = find_nvcc()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = []
            if nvcc:
                ext.define_macros.append(("OPTEXT_WITH_CUDA", "1"))
                # The static runtime looks for the driver only when a GPU is first used.
                ext.libraries += ["cudart_static", "dl", "rt"]
                ext.library_dirs += cuda_library_folders(nvcc)
                ext.extra_link_args.append("-Wl,--exclude-libs,ALL")
                jobs.append(pool.submit(self.compile_cuda, nvcc))
            jobs += [pool.submit(self.compile_cxx, ext, source) for source in ext.sources]
            ext.extra_objects = [job.result() for job in jobs]
        sources, ext.sources, self.force = ext.sources, [], True
        super().build_extension(ext)
        ext.sources = sources

    def compile_cxx(self, ext: Extension, source: str) -> str:
        return self.compiler.compile(
            [source], self.build_temp, ext.define_macros, [str(ROOT)], extra_postargs=CXX_FLAGS
        )[0]

    def compile_cuda(self, nvcc: str) -> str:
        target = Path(self.build_temp, "cuda_kernels.o")
        target.parent.mkdir(parents=True, exist_ok=True)
        flags = [*NVCC_FLAGS, *architecture_flags(nvcc), "--threads=0", f"-I{ROOT}"]
        subprocess.run([nvcc, *flags, "-c", ROOT / "cuda/kernels.cu", "-o", target], check=True)
        return str(target)


class ShipOpSources(build_py):
    """The registered op is compiled on the user's machine, so its sources go in the wheel."""

    def run(self) -> None:
        super().run()
        for name in OP_SOURCES:
            target = Path(self.build_lib, "paddle_opt_ext", ROOT, name)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ROOT / name, target)


setup(
    ext_modules=[
        Extension(
            "paddle_opt_ext._kernels",
            [str(source) for source in SOURCES],
            define_macros=[("Py_LIMITED_API", "0x03090000")],
            extra_link_args=["-pthread"],
            language="c++",
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildKernels, "build_py": ShipOpSources},
    options={"bdist_wheel": {"py_limited_api": "cp39"}},
)
