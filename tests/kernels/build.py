"""Builds the extension for checks: with sanitizers, and with the CUDA kernels on the simulator."""

import hashlib
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
OPS, SIMULATOR = ROOT / "custom_ops", Path(__file__).parent / "simulator"
SANITIZERS = {
    "address": ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"],
    "thread": ["-fsanitize=thread"],
}


def library(sanitizer):
    """The path of the build, which is kept until a source changes."""
    sources = [*OPS.glob("cpu/*.cc"), *OPS.glob("core/*.cc")]
    sources += [OPS / "bindings/entry.cc", OPS / "bindings/extension.cc"]
    flags = ["-std=c++17", "-O1", "-g1", "-fPIC", "-pthread", "-ffp-contract=off", "-Wall"]
    flags += ["-Wextra", "-Werror", "-Wno-psabi", "-fno-strict-aliasing", *SANITIZERS[sanitizer]]
    flags += ['-DOPTEXT_INTERFACE=""', f"-I{OPS}", f"-isystem{sysconfig.get_paths()['include']}"]
    if sanitizer == "address":
        sources = [OPS / "cuda/kernels.cu", *sources, *SIMULATOR.glob("*.cc")]
        flags += ["-DOPTEXT_WITH_CUDA", f"-I{SIMULATOR}"]

    files = sorted([*OPS.rglob("*.*"), *SIMULATOR.iterdir()])
    digest = hashlib.sha256(b"".join([str(flags).encode(), *(f.read_bytes() for f in files)]))
    folder = ROOT / "build" / f"{sanitizer}-{digest.hexdigest()[:12]}"
    target = folder / "_kernels.so"
    if not target.exists():
        folder.mkdir(parents=True, exist_ok=True)

        def compile_one(source):
            output = folder / f"{source.stem}.o"
            subprocess.run(["g++", *flags, "-x", "c++", "-c", source, "-o", output], check=True)
            return output

        with ThreadPoolExecutor(2) as pool:
            objects = list(pool.map(compile_one, sources))
        subprocess.run(["g++", *flags, "-shared", *objects, "-o", target], check=True)
    return target


if __name__ == "__main__":
    print(library(sys.argv[1]))
