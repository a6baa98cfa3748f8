"""What `run`, `check` and `tune` print for a person to read: tables, and the notes beneath them.

`run` prints about one screenful: a lone cell, a small sweep, or the summary of a large one. A
`cell` is a dictionary of one cell's results, and the first axis of each estimate is the save time.
"""

import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations_with_replacement
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr
from rich import box
from rich.console import Console
from rich.table import Table

from ..core.arrays import FLOAT64, use_precision
from ..core.host import show_progress
from ..core.inputs import format_number
from ..engine.guards import HEAVY_TAILS
from ..engine.options import list_save_times
from ..model.data_problem import AnyProblem
from ..model.minimum import hessian
from ..model.names import get_value
from ..report import summary
from ..report.summary import format_estimate, format_z
from ..store.results import Effort
from ..sweeps.dataset import STANDARD_ERROR_NOTE, iterate_cells, list_axes, read_burn_in
from ..sweeps.grid import as_text, format_point
from ..theory.findings import Assumptions
from ..theory.limits import horizon
from ..theory.linear import as_linear_problem, is_coupled
from ..theory.moments import is_symmetric
from ..tuning.tune import Tuning

# These keep the results of `run` to about one screen.
_MOST_ROWS = 20  # of cells and intervals together
_MOST_COORDINATES = 3
_MOST_TIMES = 6
_MOST_NOTES = 2
_MOST_CELLS_ACROSS = 4
# The limit has arrived once T × mse_average stays within this share of it.
_WITHIN = 0.1
# Past these the search for that horizon would hold up the results for many seconds.
_LARGEST_P, _LARGEST_UNSYMMETRIC_P = 100, 12


class Horizon(NamedTuple):
    """The horizon at which the limit arrives, or why there is none. The JSON has these fields."""

    horizon: float = np.nan
    horizon_note: str | None = None

    @classmethod
    def from_problem(cls, problem: AnyProblem) -> "Horizon":
        """Search for the problem's horizon. A refusal becomes the note."""
        try:
            with show_progress("Finding the horizon"):
                _check_search_is_quick(problem)
                steps = horizon(problem, _WITHIN)
        except ValueError as error:
            return cls(horizon_note=str(error))
        return cls(steps, "it is past T = 1e15" if steps == np.inf else None)

    def __str__(self) -> str:
        if self.horizon_note:
            return f"No horizon: {self.horizon_note}."
        digits = ",.0f" if self.horizon < 1e6 else ".3g"
        return (
            f"Horizon: with no burn-in, T × mse_average stays within {_WITHIN:.0%} of its limit "
            f"from T = {self.horizon:{digits}}."
        )


def show_results(results: xr.Dataset, horizon: Horizon | None, effort: Effort) -> None:
    """Print the results of `run`, and the wall time that this command took to simulate."""
    console = _make_console()
    cells = list(iterate_cells(results))
    axes = list_axes(results)
    run = results.attrs

    console.print(summary.describe_run(results))
    for part in _present_sweep(results, cells) if axes else _present_cell(cells[0]):
        console.print(part)
    if horizon:
        console.print(str(horizon))
    if not run["paths"]:
        return

    if "coverage" in results.data_vars:
        _show_coverage(console, results, cells)
    speed = "every path was stored already"
    if effort.run_seconds:
        speed = (
            f"{effort.path_steps / effort.run_seconds / 1e6:,.1f} million path-steps a second "
            f"({effort.run_seconds:.2f} s, after {effort.compile_seconds:.1f} s of compiling)"
        )
    console.print(f"{run['device']}, {run['dtype']}: {speed}")


def explain_failures(results: xr.Dataset) -> Iterator[str]:
    """Yield the lines that say why cells have no estimates, or no standard errors."""
    failed = [cell for cell in iterate_cells(results) if cell["divergence_note"]]
    for cell in failed[:_MOST_NOTES]:
        point = format_point({name: cell[name] for name in list_axes(results)})
        place = f" at {point}" if point else ""
        yield f"No estimates{place}: {cell['divergence_note']}."
    if len(failed) > _MOST_NOTES:
        yield f"No estimates in {len(failed) - _MOST_NOTES} more cells."
    if STANDARD_ERROR_NOTE in results:
        yield f"Standard errors are missing where {HEAVY_TAILS}."


def locate_results(out: Path | None) -> str:
    """Return the lines that say where to find what `run` has not printed."""
    if out is None:
        return "For all the results, add --json, or store them with --out DIR."
    folder = shlex.quote(str(out))
    return (
        f"All the results are in {out}, with a row for each cell in summary.csv.\n"
        f"See them with: sgd-vce report {folder}, or sgd-vce table {folder}"
    )


def show_assumptions(report: Assumptions, horizon: Horizon) -> None:
    """Print the results of `check`: the verdict on each theorem, and on each hypothesis."""
    console = _make_console()
    console.print(f"Theorem 1 (the MSE bound): {report.theorem1}")
    console.print(f"Theorem 2 (the central limit theorem): {report.theorem2}")
    rows = []
    for finding in report.findings:
        theorems = ", ".join(map(str, finding.theorems))
        rows.append([finding.hypothesis, theorems, finding.verdict, format_number(finding.figure)])
    console.print(_make_table(["hypothesis", "theorem", "verdict", "figure"], rows))
    for finding in report.findings:
        if finding.remark:
            console.print(f"{finding.name}: {finding.remark}")
    console.print(str(horizon))


def show_tuning(result: Tuning, problem: AnyProblem, steps: int, target: str) -> None:
    """Print the results of `tune`: each number and the target, before and after."""
    console = _make_console()
    rows = []
    for name, values in result.values.items():
        before = np.asarray(get_value(problem, name), float)
        for index, after in np.ndenumerate(values):
            label = f"{name}{list(index)}" if index else name
            rows.append((label, format_number(before.item(index), 6), format_number(after, 6)))
    for label, factor in (target, 1), (f"{target} × {steps:,}", steps):
        rows.append(
            (label, format_number(factor * result.before), format_number(factor * result.after))
        )
    console.print(_make_table(["", "before", "after"], rows))
    endings = {
        "converged": "Converged",
        "boundary": f"Stopped at the boundary of {' and '.join(result.at_boundary)}",
        "unfinished": "Stopped before converging",
        "unchanged": "No admissible point is better than the start",
    }
    console.print("; ".join([endings[result.status], *result.caveats]) + ".")


@use_precision(FLOAT64)
def _check_search_is_quick(problem: AnyProblem) -> None:
    p = problem.p
    if is_coupled(problem) and max(problem.dimensions) > _LARGEST_UNSYMMETRIC_P:
        raise ValueError("it would take long with this nuisance; call vce.horizon from Python")
    if p <= _LARGEST_UNSYMMETRIC_P:
        return
    # A symmetric Hessian is diagonalised, and then each direction is searched alone.
    if p > _LARGEST_P or not is_symmetric(np.asarray(hessian(as_linear_problem(problem)))):
        raise ValueError(f"it would take long at p = {p}; call vce.horizon from Python")


def _present_sweep(results: xr.Dataset, cells: list[dict]) -> Iterator[Table | str]:
    """Yield a table of the cells at their horizons, or of the best few, and the notes on it."""
    room = _MOST_ROWS - results.sizes["interval"] - 5 if "coverage" in results else _MOST_ROWS
    shown, text = cells, ""
    has_room = len(cells) <= max(room, summary.BEST_CELLS)
    if not has_room:
        shown = summary.rank_cells(results, cells)[: summary.BEST_CELLS]
        text = f"These {len(shown)} have the least MSE of the average. "
    if shown:
        yield _make_table(*summary.tabulate_errors(results, shown, with_last=has_room))
        yield f"{text}n counts the iterates averaged."
    if "mse_average_difference" in results:
        yield "The difference is in mse_average, from the baseline, with its paired error."
    kind = "linearised" if results.linearised.any() else "exact"
    for lacking, name, note_name in (
        (f"{kind} values", "exact_mse_average", "exact_note"),
        ("limit", "limit_covariance", "limit_note"),
    ):
        notes = Counter(cell[note_name] for cell in cells if np.isnan(cell[name][-1]).all())
        for note, count in notes.most_common(_MOST_NOTES):
            yield f"No {lacking} in {count} of the cells: {note}."


def _show_coverage(console: Console, results: xr.Dataset, cells: list[dict]) -> None:
    """Print a table with a row for each interval, and its caption."""
    if len(cells) == 1:
        caption, rows = summary.tabulate_intervals(results, cells)
    elif len(cells) <= _MOST_CELLS_ACROSS:
        caption, rows = _tabulate_coverage_across(results, cells)
    else:
        caption, rows = summary.tabulate_worst_coverage(results, cells)
    console.print(_make_table(*rows))
    console.print(caption)


def _tabulate_coverage_across(results: xr.Dataset, cells: list[dict]) -> tuple[str, summary.Rows]:
    """Return a caption, and each interval's least coverage, with a column for each cell."""
    symbols = summary.list_cell_labels(results)

    def describe(name: str, label: object) -> str:
        # A word explains itself, but a number needs its symbol.
        return label if isinstance(label, str) else f"{symbols[name]} = {as_text(label)}"

    headers = ["interval", *("\n".join(describe(x, cell[x]) for x in symbols) for cell in cells)]
    rows = []
    for k, interval in enumerate(results.interval.values):
        least = ((cell, summary.find_least_covered(cell, k)) for cell in cells)
        rows.append([str(interval), *(format_estimate(x, "coverage", -1, k, i) for x, i in least)])
    caption = (
        f"Each entry is the least coverage over the {summary.name_entries(results)}s. "
        f"The nominal level is {float(results.level):g}."
    )
    return caption, summary.Rows(headers, rows)


def _present_cell(cell: dict) -> Iterator[Table | str]:
    """Yield the tables of a lone cell, and then the notes on them."""
    times = cell["t"]
    # Only a user who chose the save times is shown them.
    if len(times) > 1 and not np.array_equal(times, list_save_times(None, 1, cell["steps"])):
        names = ["mse_last", "mse_average", "mse_error"]
        rows = [
            [f"{times[k]:,}", *(format_estimate(cell, name, k) for name in names)]
            for k in summary.pick_evenly(len(times), _MOST_TIMES)
        ]
        yield _make_table(["t", *names], rows)
        if len(rows) < len(times):
            yield f"Showing {len(rows)} of {len(times):,} save times; --json has them all."
    kind = "linearised" if cell["linearised"] else "exact"
    yield _make_table(["", "estimate ± std. error", kind, "z", "limit"], _list_final_rows(cell))

    if cell["p"] > _MOST_COORDINATES:
        yield f"Showing {_MOST_COORDINATES} of {cell['p']} coordinates; --json has them all."
    if cell["linearised"]:
        yield "The linearised values are approximations, so z may be large."
    if cell["exact_note"]:
        yield f"No {kind} values: {cell['exact_note']}."
    if cell["limit_note"]:
        yield f"No limit: {cell['limit_note']}."
    yield _describe_theorem1(cell)
    bound = cell["recursive_bound"][-1]
    if not np.isnan(bound):
        caveat = " (not proved)" if cell["recursive_bound_note"] else ""
        yield f"Recursive bound: mse_last <= {bound:.4g}{caveat}."


def _list_final_rows(cell: dict) -> Iterator[list[str]]:
    """Yield a row for each estimate at the horizon, with its exact value, z-score and limit."""
    n = int(cell["steps"] - read_burn_in(cell))
    covariance = cell["limit_covariance"]
    coordinates = range(min(cell["p"], _MOST_COORDINATES))

    def make_row(name: str, *index: int, factor: int = 1, limit: float = np.nan) -> list[str]:
        return [
            f"{name}{list(index) or ''}" if factor == 1 else f"{name} × {factor:,}",
            format_estimate(cell, name, -1, *index, factor=factor),
            format_number(factor * cell[f"exact_{name}"][-1, *index]),
            format_z(cell, name, *index),
            format_number(limit),
        ]

    yield make_row("mse_last")
    yield make_row("mse_average")
    if n > 1:
        yield make_row("mse_average", factor=n, limit=covariance.trace())
    for i in coordinates:
        yield make_row("bias_average", i)
    for i, j in combinations_with_replacement(coordinates, 2):
        yield make_row("scaled_cov", i, j, limit=covariance[i, j])


def _describe_theorem1(cell: dict) -> str:
    """Return the line that gives Theorem 1's bound at the horizon, or why there is none."""
    first_time = cell["theorem1_n"]
    beta = cell["theorem1_beta"]
    note = cell["theorem1_note"]
    if np.isnan(first_time):
        return f"No bound: {note}."
    if cell["steps"] < first_time:
        return f"Theorem 1 gives no bound yet: {note}."
    form = f", in its t^-{beta:.3g} form" if beta < 1 else ""
    caveat = f" ({note})" if note else ""
    return (
        f"Theorem 1: mse_last <= {cell['theorem1_bound'][-1]:.4g}; "
        f"it applies from t = {first_time:,.0f}{form}{caveat}."
    )


def _make_console() -> Console:
    width = None if sys.stdout.isatty() else 1000  # A file or a pipe keeps a row on one line.
    return Console(width=width, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _make_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Return a table whose first column holds labels, and whose others are aligned as numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for k, header in enumerate(headers):
        # In a narrow terminal, a number goes on to the next line. It is never cut short.
        table.add_column(header, justify="right" if k else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table
