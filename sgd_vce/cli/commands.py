"""What each command does. Each public function is a command, whose options are its arguments."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from ..config.components import match_choice
from ..config.experiment import read_experiment
from ..core.arrays import FLOAT64
from ..core.host import show_progress
from ..core.inputs import as_whole_number
from ..engine.options import Placement
from ..report.markup import FORMATS
from ..report.signature import may_replace, sign_page
from ..report.table import table as format_table
from ..store.files import open_results
from ..store.folder import is_writable, write_whole
from ..sweeps.dataset import list_axes
from ..sweeps.grid import find_label
from ..sweeps.run import run_sweep
from ..sweeps.spec import Spec
from ..sweeps.team import Team, connect
from ..theory.assumptions import check_assumptions
from ..tuning.targets import TARGETS
from ..tuning.tune import PATHS
from ..tuning.tune import tune as tune_problem
from . import documents, terminal
from .terminal import Horizon


def run(
    file: Path,
    json: bool,
    out: Path | None,
    checkpoint_seconds: float,
    state_megabytes: float,
    **team_options: Any,
) -> None:
    """Simulate the file's sweep, and print its results beside the theory."""
    team = _join_team({name: value for name, value in team_options.items() if value is not None})
    with _divert_output():
        spec = team.agree(partial(read_experiment, file))
        results, effort = run_sweep(
            spec,
            out,
            Placement.from_options(team.devices),
            team,
            None,
            checkpoint_seconds,
            state_megabytes,
        )
    if not team.leads:
        return
    horizon = None
    if spec.theory and spec.grid.count == 1:
        with _divert_output():
            horizon = Horizon.from_problem(spec.grid.problem(0))
    if json:
        print(documents.dump_results(results, spec.grid, horizon))
    else:
        terminal.show_results(results, horizon, effort)
    for line in terminal.explain_failures(results):
        print(line, file=sys.stderr if json else sys.stdout)
    if not json:
        print(terminal.locate_results(out))


def check(file: Path, json: bool, radius: float | None) -> None:
    """Print the verdict on each hypothesis, and the horizon at which the limit arrives."""
    options = {} if radius is None else {"radius": radius}
    with _divert_output():
        with show_progress("Checking"):
            problem = _read_one_cell(file).grid.problem(0)
            verdicts = check_assumptions(problem, **options)
        horizon = Horizon.from_problem(problem)
    if json:
        print(documents.dump_assumptions(verdicts, horizon))
    else:
        terminal.show_assumptions(verdicts, horizon)


def tune(file: Path, json: bool, over: list[str] | None, target: str) -> None:
    """Print the values of the numbers in `over` that give the least `target`."""
    target = match_choice("--target", target, TARGETS)
    with _divert_output():
        spec = _read_one_cell(file, shows_numbers=True)
        problem = spec.grid.problem(0)
        steps = int(spec.grid.steps[0])
        result = tune_problem(
            problem,
            steps,
            dict(map(_read_range, _split_words(over))) if over else None,
            target,
            burn_in=int(spec.grid.burn_in[0]),
            key=spec.key,
            paths=spec.paths or PATHS,  # A file has none if its horizon is too long to run.
        )
    if json:
        print(documents.dump_tuning(result, target))
    else:
        terminal.show_tuning(result, problem, steps, target)


def report(folder: Path, output: Path | None) -> None:
    """Draw a stored sweep as one HTML file, and print that file's path."""
    from ..report.sweep import render_sweep_page  # The other commands need not wait for Matplotlib.

    results = open_results(folder)
    output = output or _choose_report_path(folder if folder.is_dir() else folder.parent)
    if output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--output is {output}; give a name that ends in .html")
    if not may_replace(output):
        raise ValueError(f"{output} is not a report as sgd-vce wrote it; give another --output")
    write_whole(output, sign_page(render_sweep_page(results).encode()))
    print(output)


def table(
    folder: Path,
    names: list[str] | None,
    rows: list[str] | None,
    columns: list[str] | None,
    where: list[str] | None,
    markup: str,
    **options: Any,
) -> None:
    """Print a stored sweep as a table. The other `options` are those of `vce.table`."""
    results = open_results(folder)
    selection: dict[str, list] = {}
    for condition in where or ():
        axis, _, text = map(str.strip, condition.partition("="))
        axis = match_choice("--where", axis, list(map(str, results.dims)))
        label = find_label(axis, results[axis].values.tolist(), text)
        selection.setdefault(axis, []).append(label)
    results = results.sel(selection)
    lists = {"names": names, "rows": rows, "columns": columns}
    layout: dict[str, Any] = {name: _split_words(words) for name, words in lists.items() if words}
    across = layout.get("columns", ())
    # A table shows only the horizon unless t is in it, so several times need rows of their own.
    if len(selection.get("t", ())) > 1 and "t" not in across:
        varied = [axis for axis in list_axes(results) if results.sizes[axis] > 1]
        down = dict.fromkeys([*layout.get("rows", varied), "t"])
        layout["rows"] = [axis for axis in down if axis not in across]
    markup = match_choice("--format", markup, FORMATS)
    print(format_table(results, **layout, **options, format=markup))


def replicate(out: Path, scale: str, only: list[str] | None, seed: int) -> int:
    """Check the claims and write their report. Return 1 if any failed, and otherwise 0."""
    from ..replication import run as replication

    known = [*replication.CLAIMS, *replication.EXPLORATIONS]
    ids = list(dict.fromkeys(match_choice("--only", name, known) for name in only or known))
    scale = match_choice("--scale", scale, replication.SCALES)
    seed = as_whole_number("--seed", seed, 0, 2**32 - 1)

    def print_outcome(outcome: dict[str, Any]) -> None:
        verdict = {True: "passed", False: "FAILED", None: "explored"}[outcome.get("passed")]
        print(f"{verdict:<9}{outcome['id']:<21}{outcome['title']}", flush=True)

    claims = replication.replicate(out, scale, seed, ids, print_outcome)["claims"]
    passed = sum(claim["passed"] for claim in claims)
    tally = f"{passed} of {len(claims)} claims passed. " if claims else ""
    print(f"{tally}The report is {out / 'report.html'}")
    return int(passed < len(claims))


def _join_team(options: dict[str, Any]) -> Team:
    """Return the team that the options describe. With none, this process is alone."""
    if not options:
        return Team()
    for name in "coordinator", "processes", "process_id":
        if name not in options:
            raise ValueError(
                f"--{name.replace('_', '-')} is missing; "
                "give --coordinator, --processes and --process-id"
            )
    return connect(**options)


def _read_range(word: str) -> tuple[str, tuple[float, float] | None]:
    """Return the name in a word of --over, and its range if it has one."""
    name, equals, text = word.partition("=")
    if not equals:
        return name, None
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        raise ValueError(f"--over has {word}; write a range as {name}=LOW:HIGH") from None
    return name, (low, high)


def _read_one_cell(file: Path, shows_numbers: bool = False) -> Spec:
    """Return the experiment in a file that has no sweep, by default in float64."""
    spec = read_experiment(file, FLOAT64, shows_numbers)
    if spec.grid.count > 1:
        raise ValueError("this command takes one problem; remove the [sweep] table")
    return spec


def _choose_report_path(folder: Path) -> Path:
    """Return report.html, or if that is somebody else's, report-2.html and so on."""
    if not is_writable(folder):
        raise ValueError(f"{folder} is read-only; give --output FILE elsewhere")
    paths = (folder / ("report.html" if k == 1 else f"report-{k}.html") for k in count(1))
    return next(filter(may_replace, paths))


def _split_words(arguments: list[str]) -> list[str]:
    """Return the words of an option, whether commas or spaces part them."""
    return " ".join(arguments).replace(",", " ").split()


@contextmanager
def _divert_output() -> Iterator[None]:
    """Send all that is printed to stderr, and give each warning one line there."""
    # A user's code may print, and the JSON on stdout must stay whole.
    with redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"sgd-vce: {message}")
        yield
