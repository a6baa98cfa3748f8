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
    arguments = vars(_parser().parse_args(argv))
    previous = signal.signal(signal.SIGINT, _interrupt)
    try:
        from . import commands  # It imports JAX, which --help need not wait for.

        getattr(commands, arguments.pop("command"))(**arguments)
    except ValueError as error:
        print(" ".join(f"sgd-vce: {arguments['file']}: {error}".splitlines()), file=sys.stderr)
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

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.add_argument("file", type=Path, metavar="FILE", help="a TOML experiment file")
        added.add_argument("--json", action="store_true", help="print JSON, not a table")
        return added

    command("run", "simulate an experiment file, and show the estimates beside the theory")
    check = command("check", "judge each hypothesis of both theorems")
    check.add_argument("--radius", type=float, help="how far from the minimizer to search (256)")
    tune = command("tune", "find the best step size and gain at the file's horizon")
    tune.add_argument(
        "--over",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="any of step_size.D, step_size.alpha, error.c, error.a and error.rho (default: all)",
    )
    tune.add_argument(
        "--target",
        default="mse_average",
        help="mse_average (the default), mse_last, mse_bound, recursive_bound, "
        "simulated_mse_average or simulated_mse_last",
    )
    return parser


def _interrupt(*_: object) -> None:
    """Leave at once. A KeyboardInterrupt can be swallowed by JAX's imports and callbacks."""
    restore = f"{_SHOW_CURSOR}\n" if os.isatty(2) else ""
    os.write(2, f"{restore}sgd-vce: interrupted\n".encode())
    os._exit(_INTERRUPTED)
