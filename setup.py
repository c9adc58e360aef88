"""Builds the kernels. The rest of the package's description is in pyproject.toml.

PADDLE_OPT_EXT_CUDA         1 or 0 forces the CUDA kernels on or off; by default they are built
                            when a GPU is present
PADDLE_OPT_EXT_CUDA_ARCHS   "all", or for example "80;90"; the newest also gets PTX, for later GPUs
PADDLE_OPT_EXT_WERROR       1 makes compiler warnings errors
"""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

sys.path.insert(0, str(Path(__file__).parent / "tools"))
from cuda_toolkit import Nvcc, build_requirements, find_nvcc

ROOT = Path("custom_ops")
SOURCES = [*sorted(ROOT.glob("cpu/*.cc")), *sorted(ROOT.glob("core/*.cc"))]
SOURCES += [ROOT / "bindings/entry.cc", ROOT / "bindings/extension.cc"]
INTERFACE = hashlib.sha256((ROOT / "core/request.h").read_bytes()).hexdigest()
OP_SOURCES = ["bindings/op.cc", "core/request.h"]
STARTUP = Path("paddle_opt_ext/integrations/startup")
STARTUP_FILES = ["paddle_opt_ext.pth", "paddle_opt_ext_startup.py"]

# Without contraction into FMA, every instruction set and CUDA round alike.
CXX_FLAGS = ["-std=c++17", "-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", "-pthread"]
CXX_FLAGS += ["-fvisibility=hidden", "-Wall", "-Wextra", "-Wno-psabi"]
# These interleave a pack's lanes, so that their square roots and quotients overlap.
GCC_FLAGS = ["-fschedule-insns", "-fsched-pressure"]
NVCC_FLAGS = ["-std=c++17", "-O2", "--fmad=false", "-Xcompiler=-fPIC,-fvisibility=hidden"]
NVCC_FLAGS += ["-Xfatbin=-compress-all"]
if os.environ.get("PADDLE_OPT_EXT_WERROR") == "1":
    CXX_FLAGS.append("-Werror")
    NVCC_FLAGS += ["-Werror", "all-warnings"]


class BuildKernels(build_ext):
    """Compiles the sources side by side, and the CUDA kernels with nvcc."""

    def build_extension(self, ext: Extension) -> None:
        nvcc, flags = find_nvcc(), self.cxx_flags()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = []
            if nvcc:
                ext.define_macros.append(("OPTEXT_WITH_CUDA", "1"))
                # The static runtime looks for the driver only when a GPU is first used.
                ext.libraries += ["cudart_static", "dl", "rt"]
                ext.library_dirs += nvcc.library_folders()
                ext.extra_link_args.append("-Wl,--exclude-libs,ALL")
                jobs.append(pool.submit(self.compile_cuda, nvcc, nvcc.architecture_flags()))
            jobs += [pool.submit(self.compile_cxx, ext, source, flags) for source in ext.sources]
            ext.extra_objects = [job.result() for job in jobs]
        sources, ext.sources, self.force = ext.sources, [], True
        super().build_extension(ext)
        ext.sources = sources

    def compile_cxx(self, ext: Extension, source: str, flags: list[str]) -> str:
        return self.compiler.compile(
            [source], self.build_temp, ext.define_macros, [str(ROOT)], extra_postargs=flags
        )[0]

    def cxx_flags(self) -> list[str]:
        version = subprocess.check_output([*self.compiler.compiler_cxx, "--version"], text=True)
        return CXX_FLAGS + (GCC_FLAGS if "Free Software Foundation" in version else [])

    def compile_cuda(self, nvcc: Nvcc, architectures: list[str]) -> str:
        target = Path(self.build_temp, "cuda_kernels.o")
        target.parent.mkdir(parents=True, exist_ok=True)
        flags = [*NVCC_FLAGS, *architectures, "--threads=0", f"-I{ROOT}"]
        source = ROOT / "cuda/kernels.cu"
        subprocess.run([nvcc.path, *flags, "-c", source, "-o", target], check=True)
        return str(target)


class ShipMoreFiles(build_py):
    """Adds the op's sources, which the user's machine compiles, and the launcher's .pth file."""

    def run(self) -> None:
        super().run()
        for name in OP_SOURCES:
            target = Path(self.build_lib, "paddle_opt_ext", ROOT, name)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ROOT / name, target)
        # An editable wheel has only what is put straight into its own folder.
        top = self.build_lib
        if self.editable_mode:
            top = self.get_finalized_command("install").install_lib
        for name in STARTUP_FILES:
            shutil.copyfile(STARTUP / name, Path(top, name))


setup(
    ext_modules=[
        Extension(
            "paddle_opt_ext._kernels",
            [str(source) for source in SOURCES],
            define_macros=[
                ("Py_LIMITED_API", "0x03090000"),
                ("OPTEXT_INTERFACE", f'"{INTERFACE}"'),
            ],
            extra_link_args=["-pthread"],
            language="c++",
            py_limited_api=True,
        )
    ],
    setup_requires=build_requirements(),
    cmdclass={"build_ext": BuildKernels, "build_py": ShipMoreFiles},
    options={"bdist_wheel": {"py_limited_api": "cp39"}},
)
