"""The command line: `python -m paddle_opt_ext`."""

from __future__ import annotations

import argparse
import sys
import warnings

import paddle

from . import __version__, backends, get_num_threads, self_check
from .backends import native, op_library
from .paddle_api import compat


def info() -> str:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        chosen = backends.choose("auto", [compat.device_of(compat.default_place())])
    kernels, op = native.kernels, op_library.library_path()
    cpu = f"not built ({native.import_error})"
    if kernels:
        cpu = f"{kernels.instruction_set()} (available: {', '.join(kernels.instruction_sets())})"
    lines = {
        "paddle_opt_ext": __version__,
        "Paddle": f"{paddle.__version__} on {paddle.get_device()}",
        "backend": " ".join([type(chosen).__name__.lower(), *(f"({w.message})" for w in caught)]),
        "CPU kernels": cpu,
        "threads": get_num_threads(),
        "CUDA kernels": "built" if kernels and kernels.has_cuda else "not built",
        "registered op": op if op.exists() else f"not built; run `{op_library.BUILD_COMMAND}`",
    }
    return "\n".join(f"{name:16}{value}" for name, value in lines.items())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m paddle_opt_ext")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="say what is built and which backend is chosen")
    commands.add_parser("check", help="test and time the optimizers on this device and Paddle")
    build = commands.add_parser("build-op", help="compile the registered op for this Paddle")
    build.add_argument("--force", action="store_true", help="compile even if it is cached")
    arguments = parser.parse_args()
    try:
        if arguments.command == "info":
            print(info())
        elif arguments.command == "check":
            print(info(), end="\n\n", flush=True)
            sys.exit(not self_check.run())
        else:
            path = op_library.build(arguments.force)
            op_library.load()
            print(f"The registered op is ready: {path}")
    except (OSError, RuntimeError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
