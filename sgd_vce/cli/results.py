"""What `run` shows: one cell in full, or a sweep with a row for each."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations_with_replacement, islice
from typing import Any

import numpy as np
import xarray as xr

from ..core.formatting import number, with_error
from ..engine.guards import HEAVY_TAILS
from ..engine.options import save_times
from ..store.provenance import Effort
from ..sweeps.dataset import ERRORS_NOTE
from ..sweeps.labels import as_text, where
from ..sweeps.views import INTERVAL_HEADERS, axes_of, cells_of, interval_rows, z_score
from .horizon import Horizon
from .tables import new_console, table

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
