"""The entry of the command line: it reads the arguments, sets up the process and runs a command.

Nothing here imports JAX until the arguments have been read, so that --help need not wait for it.
"""

import argparse
import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..version import VERSION

# The statuses with which a command exits.
_STOPPED, _BAD_INPUT, _INTERRUPTED = 1, 2, 130
_SHOW_CURSOR = "\x1b[?25h"
_MOST_CACHED_BYTES = 2**29


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or else the process's own, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A Windows pipe has no Greek letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = vars(_build_parser().parse_args(argv))
    previous_handler = signal.signal(signal.SIGINT, _exit_at_once)
    from ..store.folder import SweepError
    from . import commands

    _keep_compiled_programs()
    if argv is None:  # The process is this command's own.
        # Tracing makes many objects, and each full collection would walk all that was imported.
        gc.freeze()
        # While one thread traces, the others wait this long for their turn after each call to XLA.
        sys.setswitchinterval(0.0005)
    command = getattr(commands, arguments.pop("command"))
    try:
        return command(**arguments) or 0
    except (ValueError, SweepError) as error:
        source = f"{arguments['file']}: " if "file" in arguments else ""
        print(" ".join(f"sgd-vce: {source}{error}".splitlines()), file=sys.stderr)
        return _BAD_INPUT if isinstance(error, ValueError) else _STOPPED
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _exit_at_once(*_: object) -> None:
    """Say that the command was interrupted, and end the process."""
    # A progress bar hides the cursor.
    restore = f"{_SHOW_CURSOR}\n" if os.isatty(2) else ""
    os.write(2, f"{restore}sgd-vce: interrupted\n".encode())
    # A KeyboardInterrupt could be swallowed by JAX's imports and callbacks.
    os._exit(_INTERRUPTED)


def _keep_compiled_programs() -> None:
    """Have JAX keep its programs in the user's cache folder, unless its settings name another."""
    # A command's second run then need not wait for the compiler.
    import jax
    import platformdirs

    if jax.config.jax_compilation_cache_dir is not None:
        return
    folder = platformdirs.user_cache_path("sgd-vce")
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # A program can hold a user's data.
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", _MOST_CACHED_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A full disk or a damaged entry costs only the time to compile.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def _build_parser() -> argparse.ArgumentParser:
    """Return the parser. A command's options are the arguments of its function in `commands`."""
    parser = argparse.ArgumentParser(
        prog="sgd-vce", description="Simulate SGD with a vanishing, correlated gradient error."
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    run = add_command("run", "simulate an experiment file or its sweep, beside the theory")
    check = add_command("check", "judge each hypothesis of both theorems")
    tune = add_command(
        "tune", "find the best step size, gain or other numbers at the file's horizon"
    )
    report = add_command("report", "draw a stored sweep as one HTML file")
    table = add_command("table", "print a stored sweep as a LaTeX or Markdown table")
    replicate = add_command("replicate", "check every claim of the theory, and write a report")

    for command in run, check, tune:
        command.add_argument("file", type=Path, metavar="FILE", help="a TOML experiment file")
        command.add_argument("--json", action="store_true", help="print JSON, not a table")
    for command in report, table:
        command.add_argument("folder", type=Path, metavar="DIR", help="the --out of a finished run")

    _add_run_options(run)
    check.add_argument("--radius", type=float, help="how far from the minimizer to search (256)")
    tune.add_argument(
        "--over",
        nargs="+",
        action="extend",
        metavar="NAME[=LOW:HIGH]",
        help="any of step_size.D, step_size.alpha, error.c, error.a and error.rho (the default is "
        "all of those), step_size.offset and method.beta; or any number or array with its range, "
        "as in method.reach=0:1",
    )
    tune.add_argument(
        "--target",
        default="mse_average",
        help="mse_average (the default), mse_last, mse_bound, recursive_bound, "
        "simulated_mse_average or simulated_mse_last",
    )
    report.add_argument("--output", type=Path, metavar="FILE", help="by default, DIR/report.html")
    _add_table_options(table)
    replicate.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the results")
    replicate.add_argument("--scale", default="default", help="default, or full for a GPU")
    replicate.add_argument("--only", nargs="+", action="extend", metavar="ID", help="these claims")
    replicate.add_argument("--seed", type=int, default=0, help="for all the noise (0)")
    return parser


def _add_run_options(run: argparse.ArgumentParser) -> None:
    run.add_argument("--out", type=Path, metavar="DIR", help="store, resume or extend here")
    run.add_argument(
        "--checkpoint-seconds", type=float, default=30, metavar="S", help="between saves (30)"
    )
    run.add_argument(
        "--state-megabytes",
        type=float,
        default=500,
        metavar="MB",
        help="of disk for the final states that a longer horizon goes on from (500)",
    )
    team = run.add_argument_group("several machines, each given the same command")
    team.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    team.add_argument("--processes", type=int, metavar="N", help="how many there are")
    team.add_argument("--process-id", type=int, metavar="K", help="this one's number, from 0")
    team.add_argument("--bind", metavar="HOST:PORT", help="where process 0 listens, if elsewhere")
    team.add_argument("--timeout", type=float, metavar="S", help="until a silent one is lost (30)")
    team.add_argument("--wait", type=float, metavar="S", help="for all of them to start (300)")


def _add_table_options(table: argparse.ArgumentParser) -> None:
    lists = {
        "--names": ("NAME", "the results to show (mse_last and mse_average)"),
        "--rows": ("AXIS", "what runs down the table: axes, t, i, j, contrast, interval or result"),
        "--columns": ("AXIS", "what runs across it (result)"),
        "--where": ("AXIS=VALUE", "show only these values of an axis, or of t, i, j or interval"),
    }
    for option, (metavar, summary) in lists.items():
        table.add_argument(option, nargs="+", action="extend", metavar=metavar, help=summary)
    table.add_argument("--power", type=float, default=0, help="multiply by this power of n")
    table.add_argument(
        "--digits", type=int, nargs="+", metavar="N", help="decimal places, for all names or each"
    )
    table.add_argument("--percent", action="store_true", help="show coverage as a percentage")
    table.add_argument(
        "--no-standard-errors", dest="standard_errors", action="store_false", help="leave them out"
    )
    table.add_argument(
        "--parentheses",
        dest="standard_errors",
        action="store_const",
        const="parentheses",
        help="write 0.95 (0.01), not 0.95 ± 0.01",
    )
    table.add_argument(
        "--no-escape", dest="escape", action="store_false", help="let LaTeX in labels through"
    )
    table.add_argument(
        "--format",
        dest="markup",
        metavar="FORMAT",
        default="latex",
        help="latex (the default) or markdown",
    )
