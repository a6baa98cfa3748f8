"""What a reader of a sweep wants first, for the report and the terminal: a few rows of text.

A `cell` is a dictionary from `iterate_cells`, and the first axis of each estimate is the save time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from ..core.inputs import format_number, format_with_error
from ..sweeps.dataset import list_axes, read_burn_in, z_score
from ..sweeps.grid import as_text
from .words import ENTRIES, choose_symbols

BEST_CELLS = 5
LAST, AVERAGE = "MSE, last", "n × MSE, average"  # headers
_TOO_LOW = 3  # A coverage so many standard errors below its level is unlikely to be chance.


class Rows(NamedTuple):
    """A table of plain text."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]

    def drop_blank_columns(self) -> "Rows":
        kept = [k for k in range(len(self.headers)) if any(row[k] for row in self.rows)]
        return Rows([self.headers[k] for k in kept], [[row[k] for k in kept] for row in self.rows])


def pick_evenly(count: int, most: int) -> np.ndarray:
    """Return at most so many indices below `count`, evenly spread from the first to the last."""
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int))


def describe_run(results: xr.Dataset) -> str:
    """Return a sweep's size, such as "4 cells, each with 64 paths of 100 steps, seed 0"."""
    run = results.attrs
    cells = results.p.values > 0  # A folder's grid may have gaps.
    text = f"{cells.sum():,} cells, each with " if cells.sum() > 1 else ""

    def write_range(name: str) -> str:
        values = results[name].broadcast_like(results.p).values[cells]
        return " to ".join(f"{x:,}" for x in np.unique([values.min(), values.max()]))

    text += f"{run['paths']:,} paths of {write_range('steps')} steps"
    if results.burn_in.any():
        text += f", burn-in {write_range('burn_in')}"
    text += f", seed {run['seed']}"
    return f"{text}, with a control variate" if run.get("control_variate") else text


def list_cell_labels(results: xr.Dataset) -> dict[str, str]:
    """Return the names of what tells the cells apart, each with its heading."""
    names = list_axes(results)
    if "steps" not in names and np.ptp(results.steps.values):  # The folder is partly extended.
        names.append("steps")
    return choose_symbols(names)


def rank_cells(results: xr.Dataset, cells: list[dict]) -> list[dict]:
    """Return the cells that have an MSE of the average at their horizon, from the least up."""
    # A sweep of no paths has only the theory.
    name = "mse_average" if results.attrs["paths"] else "exact_mse_average"
    known = [cell for cell in cells if np.isfinite(cell[name][-1])]
    return sorted(known, key=lambda cell: cell[name][-1])


def format_estimate(cell: dict, name: str, *index: int, factor: int = 1) -> str:
    """Return `factor` times an entry of an estimate, ± its standard error."""
    value, se = (factor * cell[x][index] for x in (name, f"{name}_se"))
    return format_with_error(value, se, plain=name == "coverage")


def format_z(cell: dict, name: str, *index: int) -> str:
    """Return an entry's z-score against its exact value, or a blank if it has none."""
    z = z_score(cell, name)[index]
    return "" if np.isnan(z) else f"{z:+.1f}"


def tabulate_errors(results: xr.Dataset, cells: list[dict], with_last: bool = True) -> Rows:
    """Return a row for each of these cells, with its errors at its horizon beside the theory."""
    labels = list_cell_labels(results)
    has_baseline = "mse_average_difference" in results

    def make_row(cell: dict) -> list[str]:
        n = int(cell["steps"] - read_burn_in(cell))
        return [
            *(as_text(cell[name]) for name in labels),
            format_estimate(cell, "mse_last", -1) if with_last else "",
            format_estimate(cell, "mse_average", -1, factor=n),
            format_number(n * cell["exact_mse_average"][-1]),
            format_z(cell, "mse_average"),
            format_number(cell["limit_covariance"].trace()),
            format_estimate(cell, "mse_average_difference", -1, factor=n) if has_baseline else "",
        ]

    kind = "linearised" if results.linearised.any() else "exact"
    headers = *labels.values(), LAST, AVERAGE, kind, "z", "limit", "n × difference"
    return Rows(headers, list(map(make_row, cells))).drop_blank_columns()


def name_entries(results: xr.Dataset) -> str:
    """Return what each interval is for: "coordinate" or "contrast"."""
    return ENTRIES[str(results.coverage.dims[-1])]


def find_least_covered(cell: dict, interval: int) -> int:
    """Return the coordinate or contrast that an interval covers least often at the horizon."""
    return int(np.nan_to_num(cell["coverage"][-1, interval], nan=np.inf).argmin())


def tabulate_intervals(results: xr.Dataset, cells: list[dict]) -> tuple[str, Rows]:
    """Return a caption, and a row for each of these cells and each interval."""
    labels = list_cell_labels(results)
    rows = []
    for cell in cells:
        for k, interval in enumerate(cell["interval"]):
            row = [*(as_text(cell[name]) for name in labels), str(interval)]
            for name, i in (
                ("coverage", 0),
                ("length", 0),
                ("coverage", find_least_covered(cell, k)),
            ):
                row.append(format_estimate(cell, name, -1, k, i))
            rows.append(row)
    entry = name_entries(results)
    caption = (
        f"Coverage and length are for {entry} 0, and the least is over the {entry}s. "
        f"The nominal level is {float(results.level):g}."
    )
    headers = *labels.values(), "interval", "coverage", "length", "least coverage"
    return caption, Rows(headers, rows)


def tabulate_worst_coverage(results: xr.Dataset, cells: list[dict]) -> tuple[str, Rows]:
    """Return a caption, and a row for each interval that says where it covers least often."""
    labels = list_cell_labels(results)
    level, entry = float(results.level), name_entries(results)
    rows = []
    for k, interval in enumerate(results.interval.values):
        least = [(cell, find_least_covered(cell, k)) for cell in cells]
        pairs = [[cell[x][-1, k, i] for x in ("coverage", "coverage_se")] for cell, i in least]
        coverage, se = np.transpose(pairs)
        known = np.isfinite(coverage).sum()
        if not known:
            rows.append([str(interval), "n/a", *[""] * (len(labels) + 2)])
            continue
        cell, i = least[np.nanargmin(coverage)]
        too_low = (coverage + _TOO_LOW * se < level).sum()
        place = [*(as_text(cell[name]) for name in labels), str(i)]
        worst = format_estimate(cell, "coverage", -1, k, i)
        rows.append([str(interval), worst, *place, f"{too_low:,} of {known:,}"])
    caption = (
        f"Each interval at its worst cell and {entry}. "
        f"Too low is over {_TOO_LOW} standard errors below the nominal {level:g}."
    )
    headers = "interval", "coverage", *labels.values(), results.coverage.dims[-1], "too low in"
    return caption, Rows(list(map(str, headers)), rows)
