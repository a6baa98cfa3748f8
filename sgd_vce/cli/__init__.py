"""The command line: arguments in, tables out."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

_BAD_INPUT, _INTERRUPTED = 2, 130
_SHOW_CURSOR = "\x1b[?25h"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    previous = signal.signal(signal.SIGINT, _interrupt)
    try:
        from . import commands  # It imports JAX, which --help need not wait for.

        commands.run(arguments.file, as_json=arguments.json)
    except ValueError as error:
        print(" ".join(f"sgd-vce: {arguments.file}: {error}".splitlines()), file=sys.stderr)
        return _BAD_INPUT
    finally:
        signal.signal(signal.SIGINT, previous)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sgd-vce", description="Simulate SGD with a vanishing, correlated gradient error."
    )
    parser.add_argument("--version", action="version", version=version("sgd-vce"))
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "simulate an experiment file, and show the estimates beside the theory"
    run = commands.add_parser("run", help=summary, description=summary)
    run.add_argument("file", type=Path, metavar="FILE", help="a TOML experiment file")
    run.add_argument("--json", action="store_true", help="print one JSON document, not a table")
    return parser


def _interrupt(*_: object) -> None:
    """Leave at once. A KeyboardInterrupt can be swallowed by JAX's imports and callbacks."""
    restore = f"{_SHOW_CURSOR}\n" if os.isatty(2) else ""
    os.write(2, f"{restore}sgd-vce: interrupted\n".encode())
    os._exit(_INTERRUPTED)
