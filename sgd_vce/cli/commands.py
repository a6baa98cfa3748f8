"""What each command does."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path

from rich import progress
from rich.console import Console

from ..engine.driver import Progress
from ..sweeps import spelling
from ..sweeps.cell import run_cell
from ..sweeps.experiment import read_experiment
from ..theory.checks.assumptions import check_assumptions
from ..tuning import tune as tuning
from . import documents, tables


def run(file: Path, json: bool) -> None:
    with _working("Compiling") as report:
        experiment = read_experiment(file)
        cell = run_cell(experiment, report)
    if not json:
        tables.show_cell(cell, with_history=experiment.save_at is not None)
        return
    print(documents.of_cell(cell))
    if cell.divergence_note:
        print(f"sgd-vce: {cell.divergence_note}", file=sys.stderr)


def check(file: Path, json: bool, radius: float | None) -> None:
    with _working("Checking"):
        check = partial(check_assumptions, read_experiment(file).problem)
        report = check() if radius is None else check(radius=radius)
    if json:
        print(documents.of_assumptions(report))
    else:
        tables.show_assumptions(report)


def tune(file: Path, json: bool, over: list[str] | None, target: str) -> None:
    target = spelling.choice("--target", target, tuning.TARGETS)
    names = over and [name for listed in over for name in listed.replace(",", " ").split()]
    with _working("Tuning"):
        experiment = read_experiment(file)
        options = {"burn_in": experiment.burn_in, "key": experiment.key, "paths": experiment.paths}
        result = tuning.tune(experiment.problem, experiment.steps, names, target, **options)
    if json:
        print(documents.of_tuning(result, target))
    else:
        tables.show_tuning(result, experiment, target)


@contextmanager
def _working(description: str) -> Iterator[Progress]:
    """Show progress on a terminal. A user's code may print, and the JSON must stay whole."""
    bar = progress.Progress(
        console=Console(file=sys.stderr), transient=True, disable=not sys.stderr.isatty()
    )

    def report(done: int, total: int) -> None:
        stage = "Simulating" if done < total else "Computing the theory"
        bar.update(task, description=stage, completed=done, total=total)

    with redirect_stdout(sys.stderr), bar:
        task = bar.add_task(description, total=None)
        yield report
