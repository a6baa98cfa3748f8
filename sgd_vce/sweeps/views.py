"""A sweep's results, one cell at a time."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from ..core.formatting import with_error
from ..statistics.errors import Errors
from .labels import as_text

_MOST_ENTRIES, _MOST_COORDINATES = 25, 5
INTERVAL_HEADERS = "interval", "coverage[0]", "length[0]", "least coverage"


def axes_of(results: xr.Dataset) -> list[str]:
    return [str(name) for name in results.p.dims]


def estimates_of(results: xr.Dataset) -> dict[str, str]:
    """The title of each result that has a standard error."""
    known = {name: result.title for name, result in Errors().results.items()}  # Format 1 has none.
    names = [str(name) for name in results.data_vars if f"{name}_se" in results]
    return {name: results[name].attrs.get("long_name", known.get(name, name)) for name in names}


def entries_of(results: xr.Dataset) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Each number of those estimates that fit a table, under a label such as x[0, 1].

    An interval's are labelled as in coverage[sandwich, 0], and its first few always fit.
    """
    entries: dict[str, tuple[str, tuple[int, ...]]] = {}
    for name in estimates_of(results):
        shape = results[name].shape[results.p.ndim + 1 :]
        if "interval" in results[name].dims:
            for k, i in np.ndindex(shape[0], min(shape[1], _MOST_COORDINATES)):
                entries[f"{name}[{results.interval.values[k]}, {i}]"] = name, (k, i)
        elif prod(shape) <= _MOST_ENTRIES:
            entries |= {f"{name}{list(x) or ''}": (name, x) for x in np.ndindex(shape)}
    return entries


def interval_rows(results: xr.Dataset) -> Iterator[list[str]]:
    """A table's row for each cell and interval: the cell's labels, and `INTERVAL_HEADERS`."""
    for cell in cells_of(results):
        labels = [as_text(cell[name]) for name in axes_of(results)]
        for k, interval in enumerate(cell["interval"]):
            worst = int(cell["coverage"][-1, k].argmin())
            figures = (
                with_error(*(cell[name + se][-1, k, i] for se in ("", "_se")))
                for name, i in (("coverage", 0), ("length", 0), ("coverage", worst))
            )
            yield [*labels, str(interval), *figures]


def cells_of(results: xr.Dataset) -> Iterator[dict[str, Any]]:
    """Each cell's variables and coordinates as plain arrays, cut to its own horizon and p."""
    arrays = {str(name): (each.dims, each.values) for name, each in results.variables.items()}
    axes, whole = axes_of(results), dict.fromkeys(results.dims, slice(None))
    # Many variables have the same dimensions, and so the same index.
    kinds = {dims for dims, _ in arrays.values()}

    def at(name: str, chosen: dict) -> Any:
        dims, values = arrays[name]
        return values[tuple(chosen[dim] for dim in dims)]

    for index in np.argwhere(results.p.values > 0).tolist():  # A folder's grid may have gaps.
        chosen: dict = whole | dict(zip(axes, index, strict=True))
        rows, p = np.searchsorted(arrays["t"][1], at("steps", chosen), "right"), at("p", chosen)
        chosen |= {"t": slice(rows), "i": slice(p), "j": slice(p)}
        places = {dims: tuple(chosen[dim] for dim in dims) for dims in kinds}
        yield {name: values[places[dims]] for name, (dims, values) in arrays.items()}


def final_entry(cell: dict[str, Any], name: str, index: tuple[int, ...]) -> float:
    """One number at the cell's horizon. It is NaN if the cell has no such result or coordinate."""
    try:
        return cell[name][-1, *index]
    except (KeyError, IndexError):
        return np.nan


def z_score(cell: dict[str, Any], name: str) -> np.ndarray:
    """Of an estimate at the horizon, against its exact value."""
    estimate, se, exact = (cell[each][-1] for each in (name, f"{name}_se", f"exact_{name}"))
    return (estimate - exact) / np.where(se > 0, se, np.nan)


def at_horizon(results: xr.Dataset) -> xr.Dataset:
    """Each cell at its horizon, or else at the last time that a selection has kept."""
    if "t" not in results.dims:
        return results
    return results.sel(t=results.t.where(results.t <= results.steps, results.t.min()).max("t"))
