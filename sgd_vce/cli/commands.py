"""What each command does."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from rich import progress
from rich.console import Console

from ..engine.driver import Progress
from ..sweeps.cell import run_cell
from ..sweeps.experiment import read_experiment
from .tables import show_cell


def run(file: Path, as_json: bool) -> None:
    with redirect_stdout(sys.stderr):  # A user's code may print, and the JSON must stay whole.
        experiment = read_experiment(file)
        with _progress_bar() as report:
            cell = run_cell(experiment, report)
    if not as_json:
        show_cell(cell, with_history=experiment.save_at is not None)
        return
    print(json.dumps({"cells": [cell.to_json()]}, allow_nan=False))
    if cell.divergence_note:
        print(f"sgd-vce: {cell.divergence_note}", file=sys.stderr)


@contextmanager
def _progress_bar() -> Iterator[Progress]:
    with progress.Progress(
        console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task("Compiling", total=None)
        yield lambda done, total: bar.update(
            task, description="Simulating", completed=done, total=total
        )
