"""TODO"""

from collections.abc import Iterable, Iterator, Mapping
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from ..core import inputs
from ..core.inputs import with_error
from ..engine.results import History, merge_leading_axes
from ..statistics.statistic import Errors, Statistic, results_of, stacked
from .grid import as_text
from .spec import Spec

# SECTION: The labelled results of a sweep.

EXACT = {
    "mse_last": ("t",),
    "mse_average": ("t",),
    "bias_average": ("t", "i"),
    "scaled_cov": ("t", "i", "j"),
}
THEOREM1_TERMS = ("bound", "transient", "noise", "error")
THEOREM1_CONSTANTS = ("n", "a_n", "mu", "L", "sigma2", "B", "B_W", "B_delta", "beta")
ERRORS_NOTE = "standard_error_note"  # only in results that lack some standard errors
IN_FLOAT32 = "in_float32"  # only in a folder that has results of both precisions
THEORY_NOTES = ("exact_note", "limit_note", "theorem1_note", "recursive_bound_note")
NOTES = ("divergence_note", *THEORY_NOTES)
CELL = "the cell"  # a dimension, with a name that no axis or result can have
RESULT = "result"  # a table's dimension that runs over the names
NO_THEORY = "theory is switched off"

# Each variable's dimensions after those of the grid, and its value where nothing is known.
Variables = dict[str, tuple[tuple[str, ...], Any]]

THEORY: Variables = {
    **{f"exact_{name}": (dims, np.nan) for name, dims in EXACT.items()},
    "linearised": ((), False),
    "limit_covariance": (("i", "j"), np.nan),
    **{f"theorem1_{name}": (("t",), np.nan) for name in THEOREM1_TERMS},
    **{f"theorem1_{name}": ((), np.nan) for name in THEOREM1_CONSTANTS},
    "recursive_bound": (("t",), np.nan),
    **{name: ((), np.array("", object)) for name in THEORY_NOTES},
}

PAIRED = {"mse_last": "the last iterate", "mse_average": "the average"}
DIFFERENCES: Variables = {
    f"{name}_difference{se}": (("t",), np.nan) for name in PAIRED for se in ("", "_se")
}


_OF_RUNS: Variables = {
    "diverged": (("t",), 0),
    "divergence_note": ((), np.array("", object)),
    ERRORS_NOTE: ((), np.array("", object)),
    "path_count": (("t",), 0),
    "p": ((), 0),
}


def variables_of(statistics: tuple[Statistic, ...]) -> Variables:
    return _list_estimates(statistics) | _OF_RUNS | THEORY


def _list_estimates(statistics: tuple[Statistic, ...]) -> Variables:
    results = results_of(statistics).items()
    return {name + se: (("t", *x.dims), np.nan) for name, x in results for se in ("", "_se")}


def _list_variables(spec: Spec) -> Variables:
    return variables_of(spec.statistics) | (DIFFERENCES if spec.baseline else {})


def _list_labels(spec: Spec) -> dict[str, tuple]:
    """Of the statistics' own dimensions."""
    return {name: x for statistic in spec.statistics for name, x in statistic.labels.items()}


def measure_dimensions(spec: Spec) -> dict[str, int]:
    """The size of each dimension but the grid's axes."""
    p = max(spec.grid.problem(cell).p for cell in spec.grid.find_examples())
    sizes = {name: len(labels) for name, labels in _list_labels(spec).items()}
    return {"t": len(spec.times), "i": p, "j": p} | sizes


def check_results_fit(spec: Spec) -> None:
    """Refuse an axis with the name of a result, and results that would not fit in memory."""
    sizes, cells, saves = measure_dimensions(spec), spec.grid.count, len(spec.times)
    taken = {
        *_list_variables(spec),
        IN_FLOAT32,
        *sizes,
        "interval",
        RESULT,
        *(["level"] if spec.study.intervals else []),
    }
    for name in spec.grid.axes:
        if name in taken:
            raise ValueError(f"the axis {name} has the name of a result; rename it")
    p = sizes["i"]
    inputs.check_memory(
        8 * 24 * cells * saves * (p**2 + 4),
        f"save_at has {saves} times, with {p}×{p} covariances in {cells} cells",
        "use fewer times (an empty save_at keeps only the last), or fewer cells",
    )
    inputs.check_memory(
        (16 if spec.pairs else 64) * p * cells * saves * spec.trajectories,
        f"{'baseline' if spec.pairs else 'control_variate'} keeps {spec.paths} paths at "
        f"{saves} times in each cell",
        "use fewer paths, or fewer times in save_at",
    )


def make_blanks(variables: Variables, sizes: Mapping, cells: int) -> dict[str, np.ndarray]:
    """An array for each variable, with a row for each cell and nothing known."""
    return {
        name: np.full((cells, *(sizes[dim] for dim in dims)), blank)
        for name, (dims, blank) in variables.items()
    }


def write_rows(arrays: dict[str, np.ndarray], cells: Any, values: Mapping[str, Any]) -> None:
    """Write values with a row for each cell. An earlier horizon or a smaller p leaves blanks."""
    for name, rows in values.items():
        arrays[name][cells, *map(slice, np.shape(rows)[1:])] = rows


def carry_diverged(diverged: np.ndarray, path_count: np.ndarray) -> None:
    """At a time with no estimates, as past its horizon, a cell keeps its last count."""
    lacking = path_count == 0
    np.copyto(diverged, np.maximum.accumulate(diverged * ~lacking, axis=1), where=lacking)


class Sheet:
    """The results while they are filled in. Each array has the cells on its first axis."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.variables = spec, _list_variables(spec)
        self.sizes, self.labels = measure_dimensions(spec), _list_labels(spec)
        self.times, self.steps = spec.times.astype(np.int64), spec.grid.steps
        self.arrays = make_blanks(self.variables, self.sizes, spec.grid.count)
        for name in () if spec.theory else THEORY_NOTES:
            self.arrays[name][:] = NO_THEORY

    @property
    def due(self) -> np.ndarray:
        """For each cell and save time, whether that is within the cell's horizon."""
        return self.times <= self.steps[:, None]

    def copy_from(self, other: "Sheet", names: Iterable[str], cells: np.ndarray) -> None:
        for name in names:
            self.arrays[name][cells] = other.arrays[name][cells]

    def blank_times(self, names: Iterable[str], cells: Any, kept: np.ndarray) -> None:
        """Forget these cells' values at all but the `kept` times, of shape (cells, times)."""
        rows, times = np.nonzero(~kept)
        for name in names:
            dims, blank = self.variables[name]
            if "t" in dims:
                self.arrays[name][cells[rows], times] = blank

    @property
    def estimate_names(self) -> list[str]:
        return list(_list_estimates(self.spec.statistics))

    def read(self, names: Iterable[str], cells: np.ndarray, p: int) -> dict[str, np.ndarray]:
        """The values of cells of dimension p, with a row for each cell and save time."""

        def read_one(name: str) -> np.ndarray:
            cut = [slice(p if dim in ("i", "j") else None) for dim in self.variables[name][0]]
            return merge_leading_axes(self.arrays[name][cells, *cut])

        return {name: read_one(name) for name in names}

    def read_history(self, cells: np.ndarray, p: int) -> History:
        estimates = self.read(self.estimate_names, cells, p)
        diverged = self.arrays["diverged"][cells].ravel()
        return History(np.tile(self.times, len(cells)), diverged, estimates)

    def write_history(self, cells: np.ndarray, history: History, choices: Any = ...) -> None:
        """The history has rows for each cell, or for each simulation that `choices` picks from."""
        values = {}
        for name, rows in (history.estimates | {"diverged": history.diverged}).items():
            rows = stacked(rows, self.variables[name][0][1:], self.labels)
            count = len(rows) // len(self.times)
            values[name] = rows.reshape(count, len(self.times), *rows.shape[1:])[choices]
        write_rows(self.arrays, cells, values)

    def by_cell(self) -> xr.Dataset:
        """The arrays as a Dataset, with the dimension `CELL` in place of the grid's axes."""
        titles = {name: x.title for name, x in results_of(self.spec.statistics).items()}
        for name, iterate in PAIRED.items():
            titles[f"{name}_difference"] = f"difference in MSE of {iterate}"
        variables = {}
        for name, array in self.arrays.items():
            attributes = {"long_name": titles[name]} if name in titles else None
            variables[name] = (CELL, *self.variables[name][0]), array, attributes
        coordinates = {
            "t": self.times,
            **({"level": self.spec.study.level} if self.spec.study.intervals else {}),
            **{name: list(labels) for name, labels in self.labels.items()},
            **{name: np.arange(self.sizes[name]) for name in "ij"},
        }
        return xr.Dataset(variables, coordinates)

    def label(self, attributes: dict[str, Any]) -> xr.Dataset:
        """The finished results."""
        grid = self.spec.grid
        horizon = {"steps": int(grid.steps[0]), "burn_in": int(grid.burn_in[0])}
        axes = {name: axis.labels for name, axis in grid.axes.items()}
        return spread_over_axes(self.by_cell(), axes, horizon, attributes)


def spread_over_axes(
    by_cell: xr.Dataset, axes: dict[str, list], horizon: dict[str, Any], attributes: dict
) -> xr.Dataset:
    """The results with the grid's axes in place of the dimension `CELL`."""
    shape = [len(labels) for labels in axes.values()]
    variables = {
        name: ((*axes, *x.dims[1:]), x.values.reshape([*shape, *x.shape[1:]]), x.attrs)
        for name, x in by_cell.data_vars.variables.items()
        if name not in (ERRORS_NOTE, IN_FLOAT32) or x.values.any()
    }
    others = {name: x for name, x in by_cell.coords.variables.items() if name != CELL}
    return xr.Dataset(variables, horizon | axes | others, attributes)


# SECTION: A sweep's results, one cell at a time.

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
