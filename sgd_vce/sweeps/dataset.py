"""A sweep's results: their variables, the sheet that a run fills in, and reading the Dataset."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ..core import inputs
from ..core.arrays import Array
from ..engine.results import History, merge_leading_axes
from ..statistics.statistic import Errors, Statistic, collect_results, stack_estimate
from .spec import Spec

EXACT = {
    "mse_last": ("t",),
    "mse_average": ("t",),
    "bias_average": ("t", "i"),
    "scaled_cov": ("t", "i", "j"),
}
THEOREM1_TERMS = ("bound", "transient", "noise", "error")
THEOREM1_CONSTANTS = ("n", "a_n", "mu", "L", "sigma2", "B", "B_W", "B_delta", "beta")
PAIRED = {"mse_last": "the last iterate", "mse_average": "the average"}
STANDARD_ERROR_NOTE = "standard_error_note"  # only in results that lack some standard errors
IN_FLOAT32 = "in_float32"  # only in a folder that has results of both precisions
# How many paths each interval rests on, and how many are kept. A folder has these only if its
# sweeps differed in them.
INTERVAL_COUNT, TRAJECTORY_COUNT = "interval_path_count", "trajectory_count"
THEORY_NOTES = ("exact_note", "limit_note", "theorem1_note", "recursive_bound_note")
NOTES = ("divergence_note", *THEORY_NOTES)
NO_THEORY = "theory is switched off"
CELL = "the cell"  # a dimension, with a name that no axis or result can have
RESULT = "result"  # a table's dimension that runs over the names
# A table has room for this many entries of an array, and coordinates of an interval.
_MOST_ENTRIES = 25
_MOST_COORDINATES = 5


class Variable(NamedTuple):
    dims: tuple[str, ...]  # after those of the grid
    blank: Any = np.nan  # its value where nothing is known


Variables = dict[str, Variable]

_NOTE = Variable((), np.array("", object))
_CURVE = Variable(("t",))
_COUNT = Variable(("t",), 0)

THEORY: Variables = {
    **{f"exact_{name}": Variable(dims) for name, dims in EXACT.items()},
    "linearised": Variable((), False),
    "limit_covariance": Variable(("i", "j")),
    **{f"theorem1_{name}": _CURVE for name in THEOREM1_TERMS},
    **{f"theorem1_{name}": Variable(()) for name in THEOREM1_CONSTANTS},
    "recursive_bound": _CURVE,
    **dict.fromkeys(THEORY_NOTES, _NOTE),
}
DIFFERENCES: Variables = {f"{name}_difference{se}": _CURVE for name in PAIRED for se in ("", "_se")}
TRAJECTORIES: Variables = dict.fromkeys(("last", "average"), Variable(("t", "path", "i")))
COUNTS: Variables = {INTERVAL_COUNT: Variable(("t", "interval"), 0), TRAJECTORY_COUNT: _COUNT}
_ABOUT_PATHS: Variables = {
    "diverged": _COUNT,
    "divergence_note": _NOTE,
    STANDARD_ERROR_NOTE: _NOTE,
    "path_count": _COUNT,
    "p": Variable((), 0),
}


class Sheet:
    """The results while they are filled in. Each array has the cells on its first axis."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.variables = _list_spec_variables(spec)
        self.sizes = measure_dimensions(spec)
        self.labels = _list_labels(spec)
        self.times = spec.times.astype(np.int64)
        self.steps = spec.grid.steps
        self.arrays = make_blanks(self.variables, self.sizes, spec.grid.count)
        if not spec.theory:
            for name in THEORY_NOTES:
                self.arrays[name][:] = NO_THEORY

    @property
    def due(self) -> np.ndarray:
        """For each cell and save time, whether that is within the cell's horizon."""
        return self.times <= self.steps[:, None]

    @property
    def estimate_names(self) -> list[str]:
        return list(_list_estimates(self.spec.statistics))

    def copy_from(self, other: "Sheet", names: Iterable[str], cells: np.ndarray) -> None:
        for name in names:
            self.arrays[name][cells] = other.arrays[name][cells]

    def keep_numbers(self, stored: "Sheet", cells: np.ndarray) -> None:
        """Take back the stored numbers that these cells have computed again, on the same paths."""
        # An interval may change where sums are closed, and so the rounding of all the results.
        for name, (dims, blank) in self.variables.items():
            if isinstance(blank, float) and name not in THEORY:
                count = INTERVAL_COUNT if "interval" in dims[:2] else "path_count"
                old, new = stored.arrays[name][cells], self.arrays[name][cells]
                is_same = stored.arrays[count][cells] == self.arrays[count][cells]
                is_kept = _broadcast_from_left(is_same, new) & np.isfinite(old) & np.isfinite(new)
                self.arrays[name][cells] = np.where(is_kept, old, new)

    def write_counts(self, cells: np.ndarray, complete: np.ndarray) -> None:
        """Record the spec's paths at the `complete` times, which have the shape (cells, times)."""
        paths, kept = self.spec.paths, self.spec.trajectories
        for name, count in ("path_count", paths), (INTERVAL_COUNT, paths), (TRAJECTORY_COUNT, kept):
            if name in self.arrays:
                array = self.arrays[name]
                array[cells] = np.where(_broadcast_from_left(complete, array), count, 0)

    def blank_times(self, names: Iterable[str], cells: Any, kept: np.ndarray) -> None:
        """Forget these cells' values at all but the `kept` times, of shape (cells, times)."""
        rows, times = np.nonzero(~kept)
        for name in names:
            variable = self.variables[name]
            if "t" in variable.dims:
                self.arrays[name][cells[rows], times] = variable.blank

    def read(self, name: str, cells: np.ndarray, p: int) -> Array:
        """Return a variable in cells of dimension p, with a row for each cell and save time."""
        cut = [slice(p if dim in ("i", "j") else None) for dim in self.variables[name].dims]
        return merge_leading_axes(self.arrays[name][cells, *cut])

    def read_history(self, cells: np.ndarray, p: int) -> History:
        """Return the estimates of cells of dimension p, with a row for each cell and save time."""
        estimates = {name: self.read(name, cells, p) for name in self.estimate_names}
        diverged = self.arrays["diverged"][cells].ravel()
        return History(np.tile(self.times, len(cells)), diverged, estimates)

    def write_history(self, cells: np.ndarray, history: History, choices: Any = ...) -> None:
        """Write in a history of these cells, or of simulations that `choices` picks for them."""
        values = {}
        for name, estimate in (history.estimates | {"diverged": history.diverged}).items():
            rows = stack_estimate(estimate, self.variables[name].dims[1:], self.labels)
            count = len(rows) // len(self.times)
            values[name] = rows.reshape(count, len(self.times), *rows.shape[1:])[choices]
        write_rows(self.arrays, cells, values)

    def to_flat_dataset(self) -> xr.Dataset:
        """Return the arrays as a Dataset, with the dimension `CELL` in place of the grid's axes."""
        titles = {name: x.title for name, x in collect_results(self.spec.statistics).items()}
        for name, iterate in PAIRED.items():
            titles[f"{name}_difference"] = f"difference in MSE of {iterate}"
        variables = {}
        for name, array in self.arrays.items():
            attributes = {"long_name": titles[name]} if name in titles else None
            variables[name] = (CELL, *self.variables[name].dims), array, attributes
        coordinates: dict[str, Any] = {"t": self.times}
        if self.spec.study.intervals:
            coordinates["level"] = self.spec.study.level
        coordinates |= {name: list(labels) for name, labels in self.labels.items()}
        coordinates |= {name: np.arange(self.sizes[name]) for name in "ij"}
        return xr.Dataset(variables, coordinates)

    def to_dataset(self, attributes: dict[str, Any]) -> xr.Dataset:
        """Return the finished results, with a dimension for each of the grid's axes."""
        grid = self.spec.grid
        horizon = {"steps": grid.steps, "burn_in": grid.burn_in}
        axes = {name: axis.labels for name, axis in grid.axes.items()}
        return spread_over_axes(self.to_flat_dataset(), axes, horizon, attributes)


def _broadcast_from_left(mask: np.ndarray, array: np.ndarray) -> np.ndarray:
    """Return the mask, which has the array's first axes, with its other axes of length 1."""
    return np.expand_dims(mask, tuple(range(mask.ndim, array.ndim)))


def list_variables(statistics: tuple[Statistic, ...]) -> Variables:
    """Return the variables of a sweep with these statistics and no baseline."""
    return _list_estimates(statistics) | _ABOUT_PATHS | THEORY


def _list_spec_variables(spec: Spec) -> Variables:
    variables = list_variables(spec.statistics) | (DIFFERENCES if spec.baseline else {})
    if "interval" in _list_labels(spec):
        variables[INTERVAL_COUNT] = COUNTS[INTERVAL_COUNT]
    if spec.trajectories:
        variables |= TRAJECTORIES | {TRAJECTORY_COUNT: COUNTS[TRAJECTORY_COUNT]}
    return variables


def _list_estimates(statistics: tuple[Statistic, ...]) -> Variables:
    return {
        name + se: Variable(("t", *result.dims))
        for name, result in collect_results(statistics).items()
        for se in ("", "_se")
    }


def _list_labels(spec: Spec) -> dict[str, Sequence]:
    """Return the labels along each dimension that a statistic or the trajectories add."""
    labels = {name: x for statistic in spec.statistics for name, x in statistic.labels.items()}
    return labels | ({"path": range(spec.trajectories)} if spec.trajectories else {})


def measure_dimensions(spec: Spec) -> dict[str, int]:
    """Return the size of each dimension but the grid's axes."""
    p = max(spec.grid.problem(cell).p for cell in spec.grid.find_examples())
    sizes = {name: len(labels) for name, labels in _list_labels(spec).items()}
    return {"t": len(spec.times), "i": p, "j": p} | sizes


def check_results_fit(spec: Spec) -> None:
    """Refuse an axis with the name of a result, and results that would not fit in memory."""
    sizes = measure_dimensions(spec)
    taken = {*_list_spec_variables(spec), *sizes, *COUNTS, IN_FLOAT32, RESULT}
    taken |= {"interval", "contrast", "path"}
    if spec.study.intervals:
        taken.add("level")
    for name in spec.grid.axes:
        if name in taken:
            raise ValueError(f"the axis {name} has the name of a result; rename it")
    p, cells, saves = sizes["i"], spec.grid.count, len(spec.times)
    # The byte counts allow for several arrays of each shape, and for their copies.
    inputs.check_memory(
        8 * 24 * cells * saves * (p**2 + 4),
        f"save_at has {saves} times, with {p}×{p} covariances in {cells} cells",
        "use fewer times (an empty save_at keeps only the last), or fewer cells",
    )
    if spec.baseline or spec.control_variate:
        option, entry_bytes = ("control_variate", 64) if spec.control_variate else ("baseline", 16)
        inputs.check_memory(
            entry_bytes * p * cells * saves * spec.paths,
            f"{option} keeps {spec.paths} paths at {saves} times in each cell",
            "use fewer paths, or fewer times in save_at",
        )
    check_trajectories_fit(spec.trajectories, cells, saves, p)


def check_trajectories_fit(count: int, cells: int, saves: int, p: int) -> None:
    """Refuse trajectories that would not fit in memory, with the copies that a folder makes."""
    inputs.check_memory(
        8 * 16 * count * cells * saves * p,
        f"{count} trajectories are kept at {saves} times in {cells} cells",
        "keep fewer, or use fewer cells or fewer times in save_at",
    )


def make_blanks(variables: Variables, sizes: Mapping, cells: int) -> dict[str, np.ndarray]:
    """Return an array for each variable, with a row for each cell and nothing known."""
    return {
        name: np.full((cells, *(sizes[dim] for dim in dims)), blank)
        for name, (dims, blank) in variables.items()
    }


def write_rows(arrays: dict[str, np.ndarray], cells: Any, values: Mapping[str, Any]) -> None:
    """Write values with a row for each cell. An earlier horizon or a smaller p leaves blanks."""
    for name, rows in values.items():
        arrays[name][cells, *map(slice, np.shape(rows)[1:])] = rows


def carry_diverged(diverged: np.ndarray, path_count: np.ndarray) -> None:
    """Give each cell its last count at the times with no estimates, as past its horizon."""
    lacking = path_count == 0
    latest = np.maximum.accumulate(np.where(lacking, 0, diverged), axis=1)
    np.copyto(diverged, latest, where=lacking)


def imply_counts(flat: xr.Dataset) -> dict[str, xr.Variable]:
    """Return the `COUNTS` that results have if all their cells ran with the same options."""
    paths, counts = flat.path_count.variable, {}
    if "interval" in flat.dims:
        counts[INTERVAL_COUNT] = paths * xr.Variable("interval", [1] * flat.sizes["interval"])
    if "last" in flat:
        counts[TRAJECTORY_COUNT] = paths.clip(max=1) * flat.sizes["path"]
    return counts


def spread_over_axes(
    flat: xr.Dataset, axes: dict[str, list], horizon: dict[str, np.ndarray], attributes: dict
) -> xr.Dataset:
    """Return the results with the grid's axes in place of the dimension `CELL`.

    `horizon` has each cell's steps and burn-in. Each becomes one number if the cells agree on it.
    """
    shape = [len(labels) for labels in axes.values()]
    implied = [name for name, x in imply_counts(flat).items() if x.equals(flat[name].variable)]
    flat = flat.drop_vars(implied)
    variables = {}
    for name, variable in flat.data_vars.variables.items():
        if name not in (STANDARD_ERROR_NOTE, IN_FLOAT32) or variable.values.any():
            values = variable.values.reshape([*shape, *variable.shape[1:]])
            variables[name] = (*axes, *variable.dims[1:]), values, variable.attrs
    others = {name: x for name, x in flat.coords.variables.items() if name != CELL}
    lengths = {name: xr.Variable(list(axes), x.reshape(shape)) for name, x in horizon.items()}
    # A share makes the burn-in follow the axis `steps` alone.
    burn_in = lengths["burn_in"]
    fixed = {axis: 0 for axis in axes if (burn_in == burn_in[{axis: 0}]).all()}
    lengths["burn_in"] = burn_in[fixed]
    if not np.ptp(horizon["steps"]):
        lengths["steps"] = horizon["steps"][0]
    # An axis of `steps` or `burn_in` takes the place of its numbers in `horizon`.
    return xr.Dataset(variables, lengths | axes | others, attributes)


# Reading a finished Dataset


def list_axes(results: xr.Dataset) -> list[str]:
    """Return the names of the grid's axes."""
    return [str(name) for name in results.p.dims]


def read_burn_in(results: Any) -> Any:
    """Return the burn-in in steps, of a Dataset or of one cell. An axis may hold shares."""
    burn_in = results["burn_in"]
    if burn_in.dtype.kind != "f":
        return burn_in
    return xr.apply_ufunc(np.vectorize(inputs.as_burn_in), burn_in, results["steps"])


def list_estimate_titles(results: xr.Dataset) -> dict[str, str]:
    """Return the title of each result that has a standard error."""
    known = {name: result.title for name, result in Errors().results.items()}  # Format 1 has none.
    names = [str(name) for name in results.data_vars if f"{name}_se" in results]
    return {name: results[name].attrs.get("long_name", known.get(name, name)) for name in names}


def list_table_entries(results: xr.Dataset) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Return the name and index of each estimated number that fits a table, by its label.

    A label is x[0, 1], or coverage[sandwich, 0] for an interval, whose first few always fit.
    """
    entries: dict[str, tuple[str, tuple[int, ...]]] = {}
    for name in list_estimate_titles(results):
        shape = results[name].shape[results.p.ndim + 1 :]
        if "interval" in results[name].dims:
            for k, i in np.ndindex(shape[0], min(shape[1], _MOST_COORDINATES)):
                entries[f"{name}[{results.interval.values[k]}, {i}]"] = name, (k, i)
        elif prod(shape) <= _MOST_ENTRIES:
            for index in np.ndindex(shape):
                entries[f"{name}{list(index)}" if index else name] = name, index
    return entries


def iterate_cells(results: xr.Dataset) -> Iterator[dict[str, Any]]:
    """Yield each cell's variables and coordinates as plain arrays, cut to its horizon and p."""
    # xarray's own indexing would be far slower for many cells.
    arrays = {str(name): (x.dims, x.values) for name, x in results.variables.items()}
    axes, times = list_axes(results), results.t.values
    everything = dict.fromkeys(results.dims, slice(None))
    # Many variables have the same dimensions, and so the same index.
    kinds = {dims for dims, _ in arrays.values()}

    def read(name: str, chosen: dict) -> Any:
        dims, values = arrays[name]
        return values[tuple(chosen[dim] for dim in dims)]

    for index in np.argwhere(results.p.values > 0).tolist():  # A folder's grid may have gaps.
        chosen: dict = everything | dict(zip(axes, index, strict=True))
        saves = np.searchsorted(times, read("steps", chosen), "right")
        p = read("p", chosen)
        chosen |= {"t": slice(saves), "i": slice(p), "j": slice(p)}
        places = {dims: tuple(chosen[dim] for dim in dims) for dims in kinds}
        yield {name: values[places[dims]] for name, (dims, values) in arrays.items()}


def read_final_entry(cell: dict[str, Any], name: str, index: tuple[int, ...]) -> float:
    """Return one number at the cell's horizon, or NaN if it has no such result or coordinate."""
    try:
        return cell[name][-1, *index]
    except (KeyError, IndexError):
        return np.nan


def z_score(cell: dict[str, Any], name: str) -> np.ndarray:
    """Return how many standard errors an estimate at the horizon lies from its exact value."""
    se = cell[f"{name}_se"][-1]
    return (cell[name][-1] - cell[f"exact_{name}"][-1]) / np.where(se > 0, se, np.nan)


def select_horizon(results: xr.Dataset) -> xr.Dataset:
    """Return each cell at its horizon, or else at the last time that a selection has kept."""
    if "t" not in results.dims:
        return results
    reached = results.t.where(results.t <= results.steps, results.t.min())
    return results.sel(t=reached.max("t"))
