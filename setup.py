"""Builds the kernels. The rest of the package's description is in pyproject.toml.

PADDLE_OPT_EXT_CUDA         1 or 0 forces the CUDA kernels on or off; by default they are built
                            when a GPU is present
PADDLE_OPT_EXT_CUDA_ARCHS   "all", or for example "80;90"; the newest also gets PTX, for later GPUs
PADDLE_OPT_EXT_TARGET       a platform by Zig's name, such as aarch64-linux-gnu.2.17, to build for
                            it with ziglang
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
import cuda_toolkit
import cxx_compiler

COMPILER, TARGET = cxx_compiler.choose_compiler(), cxx_compiler.asked_target()
ROOT = Path("custom_ops")
SOURCES = [*sorted(ROOT.glob("cpu/*.cc")), *sorted(ROOT.glob("core/*.cc"))]
SOURCES += [ROOT / "bindings/entry.cc", ROOT / "bindings/extension.cc"]
INTERFACE = hashlib.sha256((ROOT / "core/request.h").read_bytes()).hexdigest()
OP_SOURCES = ["bindings/op.cc", "core/request.h"]
STARTUP = Path("paddle_opt_ext/launcher/startup")
STARTUP_FILES = ["paddle_opt_ext.pth", "paddle_opt_ext_startup.py", "paddle_opt_ext_process.py"]

NVCC_FLAGS = ["-std=c++17", "-O2", "--fmad=false", "-Xcompiler=-fPIC,-fvisibility=hidden"]
NVCC_FLAGS += ["-Xfatbin=-compress-all", "--threads=0"]
if os.environ.get("PADDLE_OPT_EXT_WERROR") == "1":
    NVCC_FLAGS += ["-Werror", "all-warnings"]


class BuildKernels(build_ext):
    """Compiles the sources side by side, and the CUDA kernels with nvcc."""

    def build_extension(self, ext: Extension) -> None:
        cxx_compiler.check_is_present(COMPILER)
        nvcc = cuda_toolkit.find_nvcc(COMPILER)
        Path(self.build_temp).mkdir(parents=True, exist_ok=True)
        flags = [f"-D{name}={value}" for name, value in ext.define_macros]
        flags += [f"-I{ROOT}", *(f"-isystem{folder}" for folder in self.include_dirs)]
        libraries = [f"-L{folder}" for folder in self.library_dirs if os.path.isdir(folder)]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = []
            if nvcc:
                flags.append("-DOPTEXT_WITH_CUDA")
                libraries += [f"-L{folder}" for folder in nvcc.library_folders()]
                # The static runtime looks for the driver only when a GPU is first used.
                libraries += ["-lcudart_static", "-ldl", "-lrt", "-Wl,--exclude-libs,ALL"]
                command = [nvcc.path, *NVCC_FLAGS, *nvcc.architecture_flags(), f"-I{ROOT}"]
                jobs.append(pool.submit(self.compile, command, ROOT / "cuda/kernels.cu"))
            command = [*COMPILER.compile_command(), *flags]
            jobs += [pool.submit(self.compile, command, Path(source)) for source in ext.sources]
            objects = [job.result() for job in jobs]

        # It is linked elsewhere, since a link for Windows leaves more files beside the library.
        library = Path(self.get_ext_fullpath(ext.name))
        linked = os.path.join(self.build_temp, library.name)
        subprocess.run([*COMPILER.link_command(), *objects, *libraries, "-o", linked], check=True)
        library.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(linked, str(library))

    def compile(self, command: list[str], source: Path) -> str:
        target = os.path.join(self.build_temp, f"{source.parent.name}_{source.stem}.o")
        if subprocess.run([*command, "-c", str(source), "-o", target]).returncode != 0:
            raise SystemExit(f"{source} did not compile with: {' '.join(command)}")
        return target

    def get_ext_filename(self, fullname: str) -> str:
        suffix = ".pyd" if COMPILER.system == "windows" else ".abi3.so"
        return os.path.join(*fullname.split(".")) + suffix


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


def build_requirements() -> list[str]:
    return [cxx_compiler.PYPI_COMPILER] if COMPILER.is_zig else cuda_toolkit.build_requirements()


def command_options() -> dict[str, dict[str, str]]:
    wheel = {"py_limited_api": "cp39"}
    if not TARGET:
        return {"bdist_wheel": wheel}
    machine = TARGET.partition("-")[0]
    tags = {"windows": "win_amd64", "linux": f"linux_{machine}"}
    if COMPILER.system not in tags:
        raise SystemExit(f"PADDLE_OPT_EXT_TARGET is {TARGET!r}, which is neither Linux nor Windows")
    return {
        "bdist_wheel": {**wheel, "plat_name": tags[COMPILER.system]},
        "build": {"build_base": f"build/{TARGET}"},  # or a wheel would get another's library too
    }


setup(
    ext_modules=[
        Extension(
            "paddle_opt_ext._kernels",
            [str(source) for source in SOURCES],
            define_macros=[
                ("Py_LIMITED_API", "0x03090000"),
                ("OPTEXT_INTERFACE", f'"{INTERFACE}"'),
            ],
            language="c++",
            py_limited_api=True,
        )
    ],
    setup_requires=build_requirements(),
    cmdclass={"build_ext": BuildKernels, "build_py": ShipMoreFiles},
    options=command_options(),
)
