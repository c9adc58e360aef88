"""The command line: `python -m paddle_opt_ext`."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

from . import __version__
from .common.errors import Unsupported
from .launcher import command as launch


def _override(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m paddle_opt_ext")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="say what is built and which backend is chosen")
    commands.add_parser("check", help="test and time the optimizers on this device and Paddle")
    build = commands.add_parser("build-op", help="compile the registered op for this Paddle")
    build.add_argument("--force", action="store_true", help="compile even if it is cached")
    run = commands.add_parser(
        "run",
        help="run a training command with Paddle's optimizers replaced by these",
        usage="%(prog)s [options] -- COMMAND...",
        description="Without options, the results and the checkpoints are stock Paddle's.",
    )
    run.add_argument("--moment-format", choices=launch.MOMENT_FORMATS, default="float32")
    run.add_argument("--master-format", choices=launch.MASTER_FORMATS, default="float32")
    run.add_argument(
        "--grad-format",
        choices=launch.GRAD_FORMATS,
        default="float32",
        help="bfloat16 keeps the gradients of bfloat16 weights out of a float32 main_grad",
    )
    run.add_argument("--skip-nonfinite", action="store_true", help="skip a step with an inf or NaN")
    rule = run.add_mutually_exclusive_group()
    rule.add_argument("--mini", action="store_true", help="turn AdamW into Adam-mini")
    rule.add_argument("--muon", action="store_true", help="turn AdamW into Muon")
    run.add_argument(
        "--set",
        dest="overrides",
        action="append",
        default=[],
        type=_override,
        metavar="NAME=VALUE",
        help="give our class that keyword, over the program's own; VALUE is JSON, or else text",
    )
    run.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND")
    return parser


def _with_paddle(arguments: argparse.Namespace) -> None:
    from .backends import op_library
    from .commands import self_check
    from .commands.info import info

    if arguments.command == "info":
        print(info(__version__))
    elif arguments.command == "check":
        print(info(__version__), end="\n\n", flush=True)
        sys.exit(not self_check.run())
    else:
        path = op_library.build(arguments.force)
        op_library.load()
        print(f"The registered op is ready: {path}")


def main() -> None:
    arguments = (parser := _parser()).parse_args()
    try:
        if arguments.command != "run":
            return _with_paddle(arguments)
        words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
        if not words or not words[0]:
            parser.error("run needs a command, as in: run -- python train.py")
        arguments.overrides = dict(arguments.overrides)
        launch.run(words, launch.Options(*map(vars(arguments).get, launch.Options._fields)))
    except (OSError, RuntimeError, Unsupported) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
