"""TODO"""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import combinations_with_replacement, islice, product
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from rich import box
from rich.console import Console
from rich.table import Column, Table

from ..core.arrays import FLOAT64, precision
from ..core.host import metering
from ..core.inputs import number, strict_json, with_error
from ..engine.guards import HEAVY_TAILS
from ..engine.options import save_times
from ..model.data_problem import AnyProblem
from ..model.minimum import hessian
from ..store.results import Effort
from ..sweeps.dataset import (
    ERRORS_NOTE,
    EXACT,
    INTERVAL_HEADERS,
    NOTES,
    THEOREM1_CONSTANTS,
    THEOREM1_TERMS,
    axes_of,
    cells_of,
    estimates_of,
    interval_rows,
    z_score,
)
from ..sweeps.grid import Grid, as_text, where
from ..theory.findings import Assumptions
from ..theory.limits import horizon
from ..theory.linear import linearised
from ..theory.moments import is_symmetric
from ..tuning.region import value_of
from ..tuning.tune import Tuning

# SECTION: Tables for a terminal, and those of `check` and `tune`.


def new_console() -> Console:
    width = None if sys.stdout.isatty() else 1000  # A file or a pipe keeps a row on one line.
    return Console(width=width, markup=False, highlight=False, emoji=False, soft_wrap=True)


def show_assumptions(report: Assumptions) -> None:
    console, findings = new_console(), report.findings
    console.print(f"Theorem 1 (the MSE bound): {report.theorem1}")
    console.print(f"Theorem 2 (the central limit theorem): {report.theorem2}")
    rows = (
        (f.hypothesis, ", ".join(map(str, f.theorems)), f.verdict, number(f.figure))
        for f in findings
    )
    console.print(table(("hypothesis", "theorem", "verdict", "figure"), rows))
    for finding in filter(lambda finding: finding.remark, findings):
        console.print(f"{finding.name}: {finding.remark}")


def show_tuning(result: Tuning, problem: AnyProblem, steps: int, target: str) -> None:
    console = new_console()
    rows = [
        (name, number(value_of(problem, name), 6), number(value, 6))
        for name, value in result.values.items()
    ]
    for label, factor in (target, 1), (f"{target} × {steps:,}", steps):
        rows.append((label, number(factor * result.before), number(factor * result.after)))
    console.print(table(("", "before", "after"), rows))
    verdicts = {
        "converged": "Converged",
        "boundary": f"Stopped at the boundary of {' and '.join(result.at_boundary)}",
        "unfinished": "Stopped before converging",
        "unchanged": "No admissible point is better than the start",
    }
    console.print("; ".join([verdicts[result.status], *result.caveats]) + ".")


def table(headers: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> Table:
    first, *others = headers
    # In a narrow terminal, a number goes on to the next line. It is never cut short.
    columns = [Column(header, justify="right", overflow="fold") for header in others]
    made = Table(
        Column(first, overflow="fold"),
        *columns,
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    for row in rows:
        made.add_row(*row)
    return made


# SECTION: When the limit arrives, as `run` and `check` show it.

_WITHIN = 0.1
# Past these the search would hold up the results for many seconds.
_LARGEST_P, _LARGEST_UNSYMMETRIC_P = 100, 12


class Horizon(NamedTuple):
    """The fields of the JSON. A note says why there is no number."""

    horizon: float = np.nan
    horizon_note: str | None = None

    @classmethod
    def of(cls, problem: AnyProblem) -> "Horizon":
        try:
            with metering("Finding the horizon"):
                _check_size(problem)
                steps = horizon(problem, _WITHIN)
        except ValueError as error:
            return cls(horizon_note=str(error))
        return cls(steps, "it is past T = 1e15" if steps == np.inf else None)

    def __str__(self) -> str:
        if self.horizon_note:
            return f"No horizon: {self.horizon_note}."
        return (
            f"Horizon: with no burn-in, T × mse_average stays within {_WITHIN:.0%} of its limit "
            f"from T = {self.horizon:{',.0f' if self.horizon < 1e6 else '.3g'}}."
        )


@precision(FLOAT64)
def _check_size(problem: AnyProblem) -> None:
    p = problem.p
    if p > _LARGEST_UNSYMMETRIC_P and (
        p > _LARGEST_P or not is_symmetric(np.asarray(hessian(linearised(problem))))
    ):
        raise ValueError(f"it would take long at p = {p}; call vce.horizon from Python")


# SECTION: What `run` shows: one cell in full, or a sweep with a row for each.

_MOST_COORDINATES, _MOST_CELLS, _MOST_NOTES = 5, 200, 5


def show(results: xr.Dataset, horizon: Horizon | None, spent: Effort) -> None:
    """Print the results, and the wall time that this command took to simulate."""
    console, cells, run = new_console(), list(cells_of(results)), results.attrs
    reduced = ", with a control variate" if run["control_variate"] else ""
    steps = "" if "steps" in results.dims else f" of {int(results.steps):,} steps"
    fixed = 0 if "burn_in" in results.dims else int(results.burn_in)
    burn_in = f", burn-in {fixed:,}" if fixed else ""
    each = f"{len(cells):,} cells, each with " if axes_of(results) else ""
    console.print(f"{each}{run['paths']:,} paths{steps}{burn_in}, seed {run['seed']}{reduced}")
    for part in _of_sweep(cells, axes_of(results)) if each else _of_cell(cells[0]):
        console.print(part)
    if horizon:
        console.print(str(horizon))
    if not run["paths"]:
        return
    if "coverage" in results.data_vars:
        rows = islice(interval_rows(results), _MOST_CELLS * results.sizes["interval"])
        console.print(table((*axes_of(results), *INTERVAL_HEADERS), map(tuple, rows)))
        console.print(
            f"The nominal level is {float(results.level):g}; the least is over θ's coordinates."
        )
    speed = "every path was stored already"
    if spent.run_seconds:
        speed = (
            f"{spent.path_steps / spent.run_seconds / 1e6:,.1f} million path-steps a second "
            f"({spent.run_seconds:.2f} s, after {spent.compile_seconds:.1f} s of compiling)"
        )
    console.print(f"{run['device']}, {run['dtype']}: {speed}")


def failures(results: xr.Dataset) -> Iterator[str]:
    """Why cells have no estimates, or no standard errors."""
    failed = [cell for cell in cells_of(results) if cell["divergence_note"]]
    for cell in failed[:_MOST_NOTES]:
        point = where({name: cell[name] for name in axes_of(results)})
        yield f"No estimates{point and f' at {point}'}: {cell['divergence_note']}."
    if len(failed) > _MOST_NOTES:
        yield f"No estimates in {len(failed) - _MOST_NOTES} more cells."
    if ERRORS_NOTE in results:
        yield f"Standard errors are missing where {HEAVY_TAILS}."


def _of_sweep(cells: list[dict], axes: list[str]) -> Iterator[Any]:
    def row(cell: dict) -> tuple[str, ...]:
        n = int(cell["steps"] - cell["burn_in"])
        estimates = _estimate(cell, "mse_last", -1), _estimate(cell, "mse_average", -1, factor=n)
        theory = number(n * cell["exact_mse_average"][-1]), _z(cell, "mse_average")
        labels = (as_text(cell[name]) for name in axes)
        gaps = (_estimate(cell, "mse_average_difference", -1, factor=n) for _ in paired)
        return *labels, *estimates, *theory, number(cell["limit_covariance"].trace()), *gaps

    exact = "linearised" if any(cell["linearised"] for cell in cells) else "exact"
    paired = ["n × difference"] * ("mse_average_difference" in cells[0])
    headers = *axes, "mse_last", "n × mse_average", exact, "z", "limit", *paired
    yield table(headers, map(row, cells[:_MOST_CELLS]))
    if paired:
        yield "The difference is in mse_average, from the baseline, with its paired error."
    yield "n is the number of iterates averaged."
    if len(cells) > _MOST_CELLS:
        yield f"Showing {_MOST_CELLS} of {len(cells):,} cells; --json and --out have them all."
    for name, figure in ("exact", "exact_mse_average"), ("limit", "limit_covariance"):
        notes = Counter(cell[f"{name}_note"] for cell in cells if np.isnan(cell[figure][-1]).all())
        for note, count in notes.most_common(_MOST_NOTES):
            yield f"No {_lacking(name, exact)} in {count} of the cells: {note}."


def _lacking(name: str, label: str) -> str:
    """What a note on "exact" or "limit" says is missing, given the label of the moments."""
    return "limit" if name == "limit" else f"{label} values"


def _of_cell(cell: dict) -> Iterator[Any]:
    if not np.array_equal(cell["t"], save_times(None, 1, cell["steps"])) and len(cell["t"]) > 1:
        names = ("mse_last", "mse_average", "mse_error")
        rows = (
            (f"{t:,}", *(_estimate(cell, x, k) for x in names)) for k, t in enumerate(cell["t"])
        )
        yield table(("t", *names), rows)
    label = "linearised" if cell["linearised"] else "exact"
    yield table(("", "estimate ± std. error", label, "z", "limit"), _final_rows(cell))
    yield from (f"{line}." for line in _notes(cell, label))


def _estimate(cell: dict, name: str, *index: int, factor: int = 1) -> str:
    return with_error(factor * cell[name][index], factor * cell[f"{name}_se"][index])


def _z(cell: dict, name: str, *index: int) -> str:
    return "" if np.isnan(z := z_score(cell, name)[index]) else f"{z:+.1f}"


def _final_rows(cell: dict) -> Iterator[tuple[str, ...]]:
    averaged, limit = int(cell["steps"] - cell["burn_in"]), cell["limit_covariance"]
    shown = range(min(cell["p"], _MOST_COORDINATES))

    def row(name: str, *index: int, factor: int = 1, limit: float = np.nan) -> tuple[str, ...]:
        label = f"{name}{list(index) or ''}" if factor == 1 else f"{name} × {factor:,}"
        estimate = _estimate(cell, name, -1, *index, factor=factor)
        exact = factor * cell[f"exact_{name}"][-1, *index]
        return label, estimate, number(exact), _z(cell, name, *index), number(limit)

    yield from (row("mse_last"), row("mse_average"))
    if averaged > 1:
        yield row("mse_average", factor=averaged, limit=limit.trace())
    yield from (row("bias_average", i) for i in shown)
    for i, j in combinations_with_replacement(shown, 2):
        yield row("scaled_cov", i, j, limit=limit[i, j])


def _notes(cell: dict, label: str) -> Iterator[str]:
    if cell["p"] > _MOST_COORDINATES:
        yield f"Showing {_MOST_COORDINATES} of {cell['p']} coordinates; --json has them all"
    if cell["linearised"]:
        yield "The linearised values are approximations, so z may be large"
    for name in filter(lambda name: cell[f"{name}_note"], ("exact", "limit")):
        yield f"No {_lacking(name, label)}: {cell[f'{name}_note']}"
    n, beta, note = cell["theorem1_n"], cell["theorem1_beta"], cell["theorem1_note"]
    if np.isnan(n):
        yield f"No bound: {note}"
    elif cell["steps"] < n:
        yield f"Theorem 1 gives no bound yet: {note}"
    else:
        form = f", in its t^-{beta:.3g} form" if beta < 1 else ""
        start = f"it applies from t = {n:,.0f}{form}{note and f' ({note})'}"
        yield f"Theorem 1: mse_last <= {cell['theorem1_bound'][-1]:.4g}; {start}"
    if not np.isnan(bound := cell["recursive_bound"][-1]):
        caveat = " (not proved)" if cell["recursive_bound_note"] else ""
        yield f"Recursive bound: mse_last <= {bound:.4g}{caveat}"


# SECTION: Results as strict JSON, in which NaN and inf are null.

_RUN = (
    "paths",
    "seed",
    "dtype",
    "device",
    "compile_seconds",
    "run_seconds",
    "path_steps_per_second",
)


def of_results(results: xr.Dataset, grid: Grid, horizon: Horizon | None) -> str:
    points = product(*(axis.values for axis in grid.axes.values()))
    run = {name: results.attrs[name] for name in _RUN} | (horizon._asdict() if horizon else {})
    run["control_variate"] = bool(results.attrs["control_variate"])
    estimates = list(estimates_of(results))
    cells = [
        {"params": dict(zip(grid.axes, point, strict=True))}
        | _of_cell_documents(cell, estimates)
        | run
        for point, cell in zip(points, cells_of(results), strict=True)
    ]
    return strict_json({"cells": cells})


def _of_cell_documents(cell: dict[str, Any], estimates: list[str]) -> dict[str, Any]:
    def known(value: Any, figure: np.ndarray) -> Any:
        return None if np.isnan(figure).all() else value

    names = ["diverged", *(name + se for name in estimates for se in ("", "_se"))]
    by_interval = {
        name: dict(zip(map(str, cell["interval"]), cell[name].swapaxes(0, 1), strict=True))
        for name in names
        if name.removesuffix("_se") in ("coverage", "length")
    }
    exact = {name: cell[f"exact_{name}"] for name in EXACT}
    final, flag = (
        {name: rows[-1] for name, rows in exact.items()},
        {"linearised": cell["linearised"]},
    )
    theorem1 = {name: cell[f"theorem1_{name}"][-1] for name in THEOREM1_TERMS}
    theorem1 = {"value": theorem1.pop("bound")} | theorem1
    theorem1 |= {name: cell[f"theorem1_{name}"] for name in THEOREM1_CONSTANTS}
    return {
        **{name: cell[name][-1] for name in (*names, "recursive_bound")},
        **{name: {k: rows[-1] for k, rows in x.items()} for name, x in by_interval.items()},
        **({"level": cell["level"]} if by_interval else {}),
        "exact": known(final | flag, exact["mse_last"]),
        "z": known({name: z_score(cell, name) for name in EXACT}, exact["mse_last"]),
        "limit_covariance": known(cell["limit_covariance"], cell["limit_covariance"]),
        "theorem1": known(theorem1, theorem1["n"]),
        **{name: cell[name] or None for name in NOTES},
        **{name: cell[name] for name in ("steps", "burn_in")},
        "history": {name: cell[name] for name in ("t", *names)}
        | by_interval
        | {"exact": known(exact | flag, exact["mse_last"])},
    }


def of_assumptions(report: Assumptions, horizon: Horizon) -> str:
    findings = [vars(finding) for finding in report.findings]
    return strict_json(
        {"theorem1": report.theorem1, "theorem2": report.theorem2, "findings": findings}
        | horizon._asdict()
    )


def of_tuning(tuning: Tuning, target: str) -> str:
    fields = {name: value for name, value in vars(tuning).items() if name != "problem"}
    return strict_json({"target": target, **fields})
