"""The results that a folder has already, which answer a new sweep and grow with it.

The Dataset in results.nc has a dimension for each axis. Here it is flattened, so that a cell is a
row, labelled by its *place* in the grid. The same cell has other places in other grids.

Sweeps may differ in their intervals and trajectories, so each of those has its own count of paths.
"""

import json
import platform
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.metadata import version
from itertools import chain, compress, product
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ..engine.options import Placement
from ..sweeps.dataset import (
    CELL,
    COUNTS,
    DIFFERENCES,
    IN_FLOAT32,
    INTERVAL_COUNT,
    NO_THEORY,
    THEORY,
    THEORY_NOTES,
    TRAJECTORIES,
    TRAJECTORY_COUNT,
    Sheet,
    Variable,
    Variables,
    carry_diverged,
    imply_counts,
    make_blanks,
    spread_over_axes,
)
from ..sweeps.spec import Spec
from ..version import VERSION
from .description import Description, count_burn_in

# The attributes that list the cells whose estimates, and whose theory, came from format 1 or 2.
OLD_ESTIMATES, OLD_THEORY = "old_estimates", "old_theory"
_OLD_INTERVALS = "old_intervals"  # the names of those that such estimates have
_PROVENANCE: Variables = {
    IN_FLOAT32: Variable(("t",), False),
    OLD_ESTIMATES: Variable((), False),
    OLD_THEORY: Variable((), False),
}
# Two marks on a new sweep's cells while they merge, with names that no result can have.
_IS_COMPLETE, _IS_LONGEST = "is complete", "is longest"


class Held(NamedTuple):
    """What the stored results hold of each cell of a new sweep."""

    steps: np.ndarray  # 0 for a cell that they lack
    paths: np.ndarray
    estimates: np.ndarray  # whether they have the estimates that are asked for
    theory: np.ndarray  # and the theory
    errors: np.ndarray  # and the estimates, apart from intervals and trajectories
    gains: np.ndarray  # whether the sweep has more paths in one of those two, at a stored time
    is_apart: np.ndarray  # whether they have the cell with another burn-in, and so cannot take it

    @classmethod
    def make_empty(cls, cells: int) -> "Held":
        zeros, nothing = np.zeros(cells, int), np.zeros(cells, bool)
        return cls(zeros, zeros, nothing, nothing, nothing, nothing, nothing)

    def without_results(self) -> "Held":
        nothing = np.zeros_like(self.estimates)
        return self._replace(estimates=nothing, theory=nothing)

    def is_reproduced(self, stored: Sheet, rebuilt: Sheet, has_rerun: bool) -> bool:
        """Whether the two sheets have the same numbers for what is held, up to rounding."""

        def is_close(name: str) -> bool:
            cells = self.theory if name in THEORY else self.estimates
            base, old = name.removesuffix("_se"), stored.arrays
            slack: Any = 0
            # Paths that were run again round otherwise at each step, and their mean may be near
            # zero. So an estimate's size then includes its standard error.
            if has_rerun and f"{base}_se" in old:
                size = abs(old[base][cells]) + np.fmax(old[f"{base}_se"][cells], 0)
                slack = 1e-3 * np.nan_to_num(size, posinf=0)
            new = rebuilt.arrays[name][cells]
            if has_rerun and name in THEORY:  # An earlier release may have given up sooner.
                new = np.where(np.isnan(old[name][cells]), np.nan, new)
            return np.allclose(new, old[name][cells], rtol=1e-6, atol=slack, equal_nan=True)

        return all(is_close(name) for name, x in stored.arrays.items() if x.dtype != object)


class StoredResults:
    """A folder's Dataset, in today's format.

    Attributes:
        count: how many cells it has.
        is_unchecked: whether it has no checksum, but has blocks to be compared with.
        has_forgotten: whether some of its numbers have been dropped as outdated.
        old_intervals: those that came from format 2.
    """

    def __init__(self, results: xr.Dataset, is_unchecked: bool) -> None:
        self.results, self.is_unchecked, self.times = results, is_unchecked, results.t.values
        self.description = Description.from_json(json.loads(results.attrs["spec"]))
        self.count, self.has_forgotten = len(self.description.cells), False
        self._places = _find_places(self.description, self.description)
        self._flat = _flatten(results, self._places)
        listed = results.attrs.get(_OLD_INTERVALS)
        self.old_intervals = json.loads(listed) if listed else list(self.description.intervals)

    def find_old(self, asked: Description, kind: str) -> np.ndarray:
        """Return those of a new sweep's cells that the attribute `kind` lists."""
        old = self._places[self._flat[kind].values]
        return np.flatnonzero(np.isin(_find_places(asked, self.description), old))

    def forget(self, asked: Description, cells: np.ndarray, kind: str) -> None:
        """Go on as if these cells of a new sweep had no estimates, or no theory, at any time."""
        rows = np.isin(self._places, _find_places(asked, self.description)[cells])
        if kind == OLD_THEORY:
            blanks = _list_blanks(THEORY) | dict.fromkeys(THEORY_NOTES, NO_THEORY) | {kind: False}
        else:
            blanks = _list_blanks(_list_stored_variables(self._flat))
            blanks = {k: x for k, x in blanks.items() if k not in (*THEORY, OLD_THEORY, "p")}
        for name in blanks.keys() & self._flat.data_vars.keys():
            self._flat[name].values[rows] = blanks[name]
        self.has_forgotten = True

    def forget_other_burn_ins(self, asked: Description, spec: Spec) -> None:
        """Make way for the cells whose burn-in, a share of the horizon, has changed with it.

        A row holds one burn-in: that of the longest simulation, or else of the longest theory.
        """
        places, entries = _find_places(asked, self.description), [*self.description.cells.values()]
        replaced = []
        for cell in np.flatnonzero(self._has_other_burn_in(places, spec)):
            row, steps = np.searchsorted(self._places, places[cell]), int(spec.grid.steps[cell])
            is_simulated = self._flat.path_count.values[row].any()
            if (spec.paths > 0, steps) > (is_simulated, entries[row]["steps"]):
                entries[row]["steps"] = steps
                replaced.append(cell)
        if replaced:
            self.forget(asked, np.array(replaced), OLD_ESTIMATES)
            self.forget(asked, np.array(replaced), OLD_THEORY)

    def _has_other_burn_in(self, places: np.ndarray, spec: Spec) -> np.ndarray:
        """For each of the spec's cells, whether it is stored with another number of those steps."""
        stored = np.array([count_burn_in(cell) for cell in self.description.cells.values()])
        return (places >= 0) & (spec.grid.burn_in != stored[np.searchsorted(self._places, places)])

    def select(self, asked: Description, spec: Spec) -> tuple[Sheet, Held]:
        """Return what the results have of a new sweep's cells, and how much of that answers it."""
        sheet, places = Sheet(spec), _find_places(asked, self.description)
        is_apart = self._has_other_burn_in(places, spec)
        places[is_apart] = -1
        names = sheet.arrays.keys() & self._flat.data_vars.keys()
        wanted = {CELL: places, "t": sheet.times} | {x: np.arange(sheet.sizes[x]) for x in "ij"}
        for dim, count in ("interval", INTERVAL_COUNT), ("path", TRAJECTORY_COUNT):
            if count in names:
                wanted[dim] = np.array(sheet.labels[dim])
        blanks = _list_blanks(sheet.variables | _PROVENANCE)
        stored = self._flat[[*names, IN_FLOAT32]].reindex(wanted, fill_value=blanks)
        sheet.arrays |= {name: stored[name].values.copy() for name in names}
        # The stored horizon may be longer than the one that is asked for.
        sheet.blank_times(names, np.arange(len(places)), sheet.due)
        carry_diverged(sheet.arrays["diverged"], sheet.arrays["path_count"])
        if spec.trajectories:
            counts = sheet.arrays[TRAJECTORY_COUNT]
            np.minimum(counts, spec.trajectories, out=counts)
        return sheet, self._find_held(asked, sheet, places, stored[IN_FLOAT32].values, is_apart)

    def _find_held(
        self,
        asked: Description,
        stored: Sheet,
        places: np.ndarray,
        in_float32: np.ndarray,
        is_apart: np.ndarray,
    ) -> Held:
        spec, arrays = stored.spec, stored.arrays
        rows = np.searchsorted(self._places, places)
        horizons = np.array([cell["steps"] for cell in self.description.cells.values()])[rows]
        # A row that has made way for a longer horizon is blank, and may lack that time.
        finals = np.searchsorted(self.times, horizons).clip(max=len(self.times) - 1)
        final_counts = self._flat.path_count.values[rows, finals]
        steps, paths = np.where(places < 0, 0, [horizons, final_counts])
        unneeded = ~(stored.due & np.isin(stored.times, asked.options["save_at"]))

        def is_always(condition: np.ndarray) -> np.ndarray:
            """For each cell, whether the condition holds at every time that was asked for."""
            return (unneeded | condition).all(axis=1)

        same_paths = is_always(arrays["path_count"] == spec.paths)
        same_steps = steps == stored.steps
        # A note is about the stored horizon, so a shorter one can use only a cell that has none.
        has_no_note = arrays["divergence_note"] == ""
        estimates = same_paths & (same_steps | ((steps > stored.steps) & has_no_note))
        if spec.dtype == np.float64:  # The folder may have changed to it since.
            estimates &= is_always(~in_float32)
        if spec.baseline:
            estimates &= self.results.attrs.get("baseline") == json.dumps(dict(spec.baseline))
            estimates &= is_always(np.isfinite(arrays["mse_last_difference"]))

        errors, gains = estimates.copy(), np.zeros_like(estimates)
        for name, count in (INTERVAL_COUNT, spec.paths), (TRAJECTORY_COUNT, spec.trajectories):
            if name in arrays:
                counts = np.atleast_3d(arrays[name])
                estimates &= is_always((counts == count).all(axis=2))
                gains |= ~is_always((counts >= count).all(axis=2) | (arrays["path_count"] == 0))
        if spec.baseline:
            estimates[spec.find_baselines()[~estimates]] = False  # Their paths are needed too.

        theory = is_always(arrays["path_count"] > 0) & same_steps
        theory &= arrays["exact_note"] != NO_THEORY
        theory &= same_paths | (arrays["exact_note"] == "")  # That note depends on the paths.
        theory &= spec.theory and THEORY.keys() <= self._flat.data_vars.keys()
        return Held(steps, paths, estimates, theory, errors, gains, is_apart)

    def add_effort(self, effort: "Effort", reused: Held) -> "Effort":
        """Return a new sweep's effort together with that of these results."""
        # A stored cell that was not reused is counted by its blocks, which are in `effort`.
        recounted = np.count_nonzero(reused.steps[~reused.estimates])
        total = Effort.from_results(self.results).scale(1 - recounted / self.count)
        total.add(effort)
        return total

    def grow(
        self, asked: Description, sheet: Sheet, held: Held, attributes: dict[str, Any]
    ) -> xr.Dataset | None:
        """Return the folder's whole grid with the sheet's cells, or None if they add nothing."""
        spec = sheet.spec
        larger = ((sheet.steps > held.steps) | (spec.paths > held.paths)) & ~held.is_apart
        equal = (sheet.steps == held.steps) & (spec.paths == held.paths)
        is_held = held.estimates & (held.theory == spec.theory)
        if not (larger | (equal & ~is_held) | held.gains).any():
            return None

        # Both sets of cells move to their places in the joined grid.
        joining = dict(compress(asked.cells.items(), ~held.is_apart))
        whole = self.description.join(asked._replace(cells=joining))
        old = self._flat.assign_coords({CELL: _find_places(self.description, whole)})
        new = sheet.to_flat_dataset().assign_coords({CELL: _find_places(asked, whole)})
        # A smaller sweep adds only its intervals and trajectories.
        adds = larger | equal
        is_complete = sheet.due & (sheet.arrays["path_count"] == spec.paths)
        new[_IS_COMPLETE] = (CELL, "t"), is_complete & adds[:, None]
        new[_IS_LONGEST] = CELL, (sheet.steps >= held.steps) & adds
        optional = {k: x for k, x in _list_stored_variables(old).items() if _is_optional(k, x)}
        variables = sheet.variables | optional
        baseline = self.results.attrs.get("baseline")
        if baseline:  # It stays, unless the new sweep has another.
            variables |= DIFFERENCES
            attributes = {"baseline": baseline} | attributes
        if attributes.get("baseline") != baseline:
            old = old.drop_vars(DIFFERENCES, errors="ignore")
        size = prod(map(len, whole.axes.values()))
        old, new = _align(old, new.isel({CELL: adds | held.gains}), size, variables | _PROVENANCE)
        merged = _merge(old, new, sheet, variables)
        if any((merged[name] < old[name]).any() for name in COUNTS if name in merged):
            self.has_forgotten = True

        attributes = attributes | {
            "paths": whole.options["paths"],
            "spec": json.dumps(whole.to_json()),
        }
        for name in OLD_ESTIMATES, OLD_THEORY:
            if old[name].any():
                attributes[name] = json.dumps(np.flatnonzero(old[name]).tolist())
        if OLD_ESTIMATES in attributes and whole.intervals:
            attributes[_OLD_INTERVALS] = json.dumps(self.old_intervals)
        results = spread_over_axes(merged, whole.axes, _list_horizons(whole, merged), attributes)
        is_same = results.equals(self.results) and results.dtype == self.results.attrs["dtype"]
        return None if is_same and not self.has_forgotten else results


def _flatten(results: xr.Dataset, places: np.ndarray) -> xr.Dataset:
    """Return the cells at these places as rows, with the variables of `_PROVENANCE`."""
    axes = results.p.ndim
    variables = {}
    for name, variable in results.data_vars.variables.items():
        values = variable.values.reshape(results.p.size, *variable.shape[axes:])[places]
        if values.dtype.kind in "UT":  # Text of a fixed width would cut a longer note short.
            values = values.astype(object)
        variables[name] = (CELL, *variable.dims[axes:]), values, variable.attrs
    names = {"t", "i", "j", "interval", "contrast", "path", "level"}.difference(results.p.dims)
    labels = {name: x.values for name, x in results.coords.items() if name in names}
    flat = xr.Dataset(variables, {CELL: places} | labels)
    flat = flat.assign({name: x for name, x in imply_counts(flat).items() if name not in flat})
    if IN_FLOAT32 not in flat:
        flat[IN_FLOAT32] = (flat.path_count > 0) & (results.attrs["dtype"] == "float32")
    has_values = {
        OLD_ESTIMATES: (flat.path_count.values > 0).any(axis=1),
        OLD_THEORY: flat.exact_note.values != NO_THEORY,
    }
    for name, is_held in has_values.items():
        flat[name] = CELL, np.isin(places, json.loads(results.attrs.get(name, "[]"))) & is_held
    return flat


def _list_stored_variables(flat: xr.Dataset) -> Variables:
    """Return the variables that the flat results have. Each is blank at NaN, or at its type's 0."""
    blanks = {"f": np.nan, "O": "", "b": False}
    return {
        str(name): Variable(tuple(map(str, x.dims[1:])), blanks.get(x.dtype.kind, 0))
        for name, x in flat.data_vars.items()
    }


def _is_optional(name: str, variable: Variable) -> bool:
    """Whether it is of the intervals or the trajectories, in which a folder's sweeps may differ."""
    return "interval" in variable.dims or name in (*TRAJECTORIES, *COUNTS)


def _align(old: xr.Dataset, new: xr.Dataset, cells: int, variables: Variables) -> list[xr.Dataset]:
    """Return the two with every cell, time and coordinate of either, and with all the variables."""
    blanks = _list_blanks(variables) | {_IS_COMPLETE: False, _IS_LONGEST: False}
    grid = xr.Dataset(coords={CELL: np.arange(cells)})
    if "interval" in old.dims and "interval" in new.dims:  # `align` would sort them.
        names = list(dict.fromkeys([*old.interval.values, *new.interval.values]))
        old, new = (x.reindex(interval=names, fill_value=blanks) for x in (old, new))
    _, old, new = xr.align(grid, old, new, join="outer", fill_value=blanks)
    completed = []
    for dataset in old, new:
        lacking = {name: x for name, x in variables.items() if name not in dataset}
        arrays = make_blanks(lacking, {**old.sizes, **new.sizes}, cells)
        added = {name: ((CELL, *lacking[name].dims), x) for name, x in arrays.items()}
        completed.append(dataset.assign(added).assign_coords({**old.coords, **new.coords}))
    return completed


def _merge(old: xr.Dataset, new: xr.Dataset, sheet: Sheet, variables: Variables) -> xr.Dataset:
    """Return the better of two aligned results, for each cell and time.

    The better estimates rest on more paths, and those in float64 come before any in float32. A
    variable with no time comes from the longer horizon.
    """
    paths, has_theory = sheet.spec.paths, sheet.spec.theory
    is_narrower = old[IN_FLOAT32] & (sheet.spec.dtype == np.float64)
    is_superseded = is_narrower & (paths > 0)
    is_better = new[_IS_COMPLETE] & ((old.path_count <= paths) | is_superseded)
    merged = new[list(variables)]
    for name, variable in variables.items():
        is_computed = has_theory if name in THEORY else paths > 0 or name == "p"
        if not is_computed:
            merged[name] = old[name]
        elif _is_optional(name, variable):
            # They join only the times at which the cell has its other estimates.
            is_new = _find_better_entries(name, old, new, is_superseded)
            is_new = is_new & (is_better | (old.path_count > 0))
            # Numbers in float32 go with their row, or they would pass for float64.
            merged[name] = new[name].where(is_new | (is_better & is_superseded), old[name])
            merged[name].attrs = old[name].attrs | new[name].attrs
        elif name in sheet.variables:
            is_new = is_better if "t" in variable.dims else new[_IS_LONGEST]
            merged[name] = new[name].where(is_new, old[name])
        else:  # A difference from an earlier baseline goes if its estimate has changed.
            has_changed = is_better & (is_superseded | (old.path_count < paths))
            merged[name] = old[name].where(~has_changed)
    if not has_theory:  # A cell that gains times has no theory for them.
        for name in THEORY_NOTES:
            merged[name].values[(is_better & (old.path_count == 0)).any("t")] = NO_THEORY
    merged[IN_FLOAT32] = is_narrower & ~is_better
    carry_diverged(merged.diverged.values, merged.path_count.values)
    return merged


def _find_better_entries(
    name: str, old: xr.Dataset, new: xr.Dataset, is_superseded: xr.DataArray
) -> xr.DataArray:
    """Return where the new results have the better of an interval's or a trajectory's numbers."""
    if name in TRAJECTORIES:
        return new.path < new[TRAJECTORY_COUNT]
    if name == TRAJECTORY_COUNT:
        return new[name] > old[name]
    counts = new[INTERVAL_COUNT]
    return (counts > 0) & ((counts >= old[INTERVAL_COUNT]) | is_superseded)


def _list_blanks(variables: Variables) -> dict[str, Any]:
    return {name: np.asarray(variable.blank).item() for name, variable in variables.items()}


def _list_horizons(whole: Description, flat: xr.Dataset) -> dict[str, np.ndarray]:
    """Return each cell's `steps` and `burn_in`."""
    horizons = {}
    for name, read in ("steps", itemgetter("steps")), ("burn_in", count_burn_in):
        known = [read(cell) for cell in whole.cells.values()]
        values = np.full(flat.sizes[CELL], max(known))  # The gaps in the grid take the largest.
        values[_find_places(whole, whole)] = known
        if name == "steps":  # The theory alone may go further than a cell's paths.
            simulated = np.where(flat.path_count.values > 0, flat.t.values, 0).max(axis=1)
            values = np.where(simulated > 0, simulated, values)
        horizons[name] = values
    return horizons


def _find_places(cells: Description, grid: Description) -> np.ndarray:
    """Return the flat index in the grid of each of the cells, or −1 if the grid lacks it."""
    axes = list(cells.axes | grid.axes)
    filled = (k for k, point in enumerate(product(*grid.axes.values())) if point in grid.cells)
    places = dict(zip(grid.list_points(axes), filled, strict=True))
    return np.array([places.get(point, -1) for point in cells.list_points(axes)])


# Where the numbers were computed, and how long they took


@dataclass
class Effort:
    """The cost of some work. `environments` has each device and set of versions that took part."""

    compile_seconds: float = 0.0
    run_seconds: float = 0.0
    path_steps: int = 0
    environments: list[dict[str, str]] = field(default_factory=list)

    @classmethod
    def from_json(cls, text: Any) -> "Effort":
        return cls(**json.loads(text))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_results(cls, results: xr.Dataset) -> "Effort":
        """Read what `to_attributes` wrote."""
        attrs = results.attrs
        names = [
            x for x in ("device", "backend", "backend_reason", *_list_versions()) if x in attrs
        ]
        environments = [{name: text} for name in names for text in attrs[name].split("; ")]
        work = round(attrs["path_steps_per_second"] * attrs["run_seconds"])
        return cls(float(attrs["compile_seconds"]), float(attrs["run_seconds"]), work, environments)

    def to_attributes(self) -> dict[str, Any]:
        """Return a Dataset's attributes. Several devices or versions are joined by semicolons."""
        places = {
            name: "; ".join(dict.fromkeys(x[name] for x in self.environments if name in x))
            for name in dict.fromkeys(chain(*self.environments))
        }
        return places | {
            "compile_seconds": self.compile_seconds,
            "run_seconds": self.run_seconds,
            "path_steps_per_second": self.path_steps / (self.run_seconds or 1),
        }

    def scale(self, share: float) -> "Effort":
        """Return a share of this effort."""
        return Effort(
            share * self.compile_seconds,
            share * self.run_seconds,
            round(share * self.path_steps),
            list(self.environments),
        )

    def add(self, other: "Effort") -> None:
        self.compile_seconds += other.compile_seconds
        self.run_seconds += other.run_seconds
        self.path_steps += other.path_steps
        self.environments += [new for new in other.environments if new not in self.environments]


def describe_environment(placement: Placement, processes: int) -> dict[str, str]:
    """Return the device and the versions that this sweep runs on."""
    others = f" in each of {processes} processes" if processes > 1 else ""
    return {"device": placement.name + others, **_list_versions()}


@cache
def _list_versions() -> dict[str, str]:
    libraries = {f"{name}_version": version(name) for name in ("jax", "jaxlib", "numpy")}
    return {"sgd_vce_version": VERSION, **libraries, "python_version": platform.python_version()}
