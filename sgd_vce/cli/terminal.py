"""What `run`, `check` and `tune` print for a person to read: tables, and the notes beneath them.

`run` shows one cell in full, or a sweep with a row for each cell. A `cell` here is a dictionary of
one cell's results, and the first axis of each estimate is the save time.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations_with_replacement, islice
from typing import NamedTuple

import numpy as np
import xarray as xr
from rich import box
from rich.console import Console
from rich.table import Table

from ..core.arrays import FLOAT64, use_precision
from ..core.host import show_progress
from ..core.inputs import format_number, format_with_error
from ..engine.guards import HEAVY_TAILS
from ..engine.options import list_save_times
from ..model.data_problem import AnyProblem
from ..model.minimum import hessian
from ..store.results import Effort
from ..sweeps.dataset import (
    INTERVAL_HEADERS,
    STANDARD_ERROR_NOTE,
    iterate_cells,
    list_axes,
    list_interval_rows,
    z_score,
)
from ..sweeps.grid import as_text, format_point
from ..theory.findings import Assumptions
from ..theory.limits import horizon
from ..theory.linear import as_linear_problem, is_coupled
from ..theory.moments import is_symmetric
from ..tuning.region import get_value
from ..tuning.tune import Tuning

_MOST_COORDINATES, _MOST_CELLS, _MOST_NOTES = 5, 200, 5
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

    heading = f"{len(cells):,} cells, each with " if axes else ""
    heading += f"{run['paths']:,} paths"
    if "steps" not in results.dims:
        heading += f" of {int(results.steps):,} steps"
    if "burn_in" not in results.dims and results.burn_in:
        heading += f", burn-in {int(results.burn_in):,}"
    heading += f", seed {run['seed']}"
    if run["control_variate"]:
        heading += ", with a control variate"
    console.print(heading)

    for part in _present_sweep(cells, axes) if axes else _present_cell(cells[0]):
        console.print(part)
    if horizon:
        console.print(str(horizon))
    if not run["paths"]:
        return

    if "coverage" in results.data_vars:
        rows = islice(list_interval_rows(results), _MOST_CELLS * results.sizes["interval"])
        console.print(_make_table([*axes, *INTERVAL_HEADERS], rows))
        console.print(
            f"The nominal level is {float(results.level):g}; the least is over θ's coordinates."
        )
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
    rows = [
        (name, format_number(float(get_value(problem, name)), 6), format_number(value, 6))
        for name, value in result.values.items()
    ]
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


def _present_sweep(cells: list[dict], axes: list[str]) -> Iterator[Table | str]:
    """Yield a table with a row for each cell at its horizon, and then the notes on it."""
    has_baseline = "mse_average_difference" in cells[0]

    def make_row(cell: dict) -> list[str]:
        n = int(cell["steps"] - cell["burn_in"])
        row = [
            *(as_text(cell[name]) for name in axes),
            _format_estimate(cell, "mse_last", -1),
            _format_estimate(cell, "mse_average", -1, factor=n),
            format_number(n * cell["exact_mse_average"][-1]),
            _format_z(cell, "mse_average"),
            format_number(cell["limit_covariance"].trace()),
        ]
        if has_baseline:
            row.append(_format_estimate(cell, "mse_average_difference", -1, factor=n))
        return row

    kind = "linearised" if any(cell["linearised"] for cell in cells) else "exact"
    headers = [*axes, "mse_last", "n × mse_average", kind, "z", "limit"]
    if has_baseline:
        headers.append("n × difference")
    yield _make_table(headers, map(make_row, cells[:_MOST_CELLS]))
    if has_baseline:
        yield "The difference is in mse_average, from the baseline, with its paired error."
    yield "n is the number of iterates averaged."
    if len(cells) > _MOST_CELLS:
        yield f"Showing {_MOST_CELLS} of {len(cells):,} cells; --json and --out have them all."
    for lacking, name, note_name in (
        (f"{kind} values", "exact_mse_average", "exact_note"),
        ("limit", "limit_covariance", "limit_note"),
    ):
        notes = Counter(cell[note_name] for cell in cells if np.isnan(cell[name][-1]).all())
        for note, count in notes.most_common(_MOST_NOTES):
            yield f"No {lacking} in {count} of the cells: {note}."


def _present_cell(cell: dict) -> Iterator[Table | str]:
    """Yield the tables of a lone cell, and then the notes on them."""
    times = cell["t"]
    # Only a user who chose the save times is shown them.
    if len(times) > 1 and not np.array_equal(times, list_save_times(None, 1, cell["steps"])):
        names = ["mse_last", "mse_average", "mse_error"]
        rows = []
        for k, t in enumerate(times):
            rows.append([f"{t:,}", *(_format_estimate(cell, name, k) for name in names)])
        yield _make_table(["t", *names], rows)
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
    n = int(cell["steps"] - cell["burn_in"])
    covariance = cell["limit_covariance"]
    coordinates = range(min(cell["p"], _MOST_COORDINATES))

    def make_row(name: str, *index: int, factor: int = 1, limit: float = np.nan) -> list[str]:
        return [
            f"{name}{list(index) or ''}" if factor == 1 else f"{name} × {factor:,}",
            _format_estimate(cell, name, -1, *index, factor=factor),
            format_number(factor * cell[f"exact_{name}"][-1, *index]),
            _format_z(cell, name, *index),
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


def _format_estimate(cell: dict, name: str, *index: int, factor: int = 1) -> str:
    """Return `factor` times an entry of an estimate, ± its standard error."""
    return format_with_error(factor * cell[name][index], factor * cell[f"{name}_se"][index])


def _format_z(cell: dict, name: str, *index: int) -> str:
    """Return an entry's z-score against its exact value, or a blank if it has none."""
    z = z_score(cell, name)[index]
    return "" if np.isnan(z) else f"{z:+.1f}"


def _make_console() -> Console:
    width = None if sys.stdout.isatty() else 1000  # A file or a pipe keeps a row on one line.
    return Console(width=width, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _make_table(headers: list[str], rows: Iterable[Sequence[str]]) -> Table:
    """Return a table whose first column holds labels, and whose others are aligned as numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for k, header in enumerate(headers):
        # In a narrow terminal, a number goes on to the next line. It is never cut short.
        table.add_column(header, justify="right" if k else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table
