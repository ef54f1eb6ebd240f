"""The `icl-engine` command."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from icl_engine import __version__
from icl_engine.errors import Error, Notice

COMMANDS = (
    "amplify",
    "decompose",
    "predict",
    "run",
    "rerun",
    "eval",
    "tasks",
    "export",
    "report",
    "bench",
    "check",
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="icl-engine", description="What do demonstrations buy, and can amplified neurons buy the same?"
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"icl_engine.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(handler=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a character of the user's data
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", Notice)
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            return args.handler(args) or 0
    except (Error, OSError) as error:
        print(f"icl-engine: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nicl-engine: stopped. The same command goes on from what was stored.", file=sys.stderr)
        return 130
