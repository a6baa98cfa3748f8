"""TODO"""

import json
import platform
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.metadata import version
from itertools import chain, product
from math import prod
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ..engine.options import Placement
from ..sweeps.dataset import (
    CELL,
    DIFFERENCES,
    IN_FLOAT32,
    NO_THEORY,
    THEORY,
    THEORY_NOTES,
    Sheet,
    Variables,
    carry_diverged,
    make_blanks,
    spread_over_axes,
)
from ..sweeps.grid import HORIZON_AXES
from ..sweeps.spec import Spec
from ..version import VERSION
from .description import Description

# SECTION: Where the numbers were computed, and how long they took.

_PLACES = ("device", "backend", "backend_reason")


@dataclass
class Effort:
    compile_seconds: float = 0.0
    run_seconds: float = 0.0
    path_steps: int = 0
    environments: list[dict[str, str]] = field(default_factory=list)

    @classmethod
    def of(cls, text: Any) -> "Effort":
        return cls(**json.loads(str(text)))

    @classmethod
    def of_results(cls, results: xr.Dataset) -> "Effort":
        run = results.attrs
        names = [name for name in (*_PLACES, *_versions()) if name in run]
        places = [{name: each} for name in names for each in run[name].split("; ")]
        work = round(run["path_steps_per_second"] * run["run_seconds"])
        return cls(float(run["compile_seconds"]), float(run["run_seconds"]), work, places)

    def times(self, share: float) -> "Effort":
        seconds = share * self.compile_seconds, share * self.run_seconds
        return Effort(*seconds, round(share * self.path_steps), list(self.environments))

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    def add(self, other: "Effort") -> None:
        self.compile_seconds += other.compile_seconds
        self.run_seconds += other.run_seconds
        self.path_steps += other.path_steps
        self.environments += [new for new in other.environments if new not in self.environments]

    def attributes(self) -> dict[str, Any]:
        """A sweep that was resumed elsewhere lists each device and version that took part."""
        return {
            name: "; ".join(dict.fromkeys(x[name] for x in self.environments if name in x))
            for name in dict.fromkeys(chain(*self.environments))
        } | {
            "compile_seconds": self.compile_seconds,
            "run_seconds": self.run_seconds,
            "path_steps_per_second": self.path_steps / (self.run_seconds or 1),
        }


def environment(placement: Placement, processes: int) -> dict[str, str]:
    others = f" in each of {processes} processes" if processes > 1 else ""
    return {"device": placement.name + others, **_versions()}


@cache
def _versions() -> dict[str, str]:
    libraries = {f"{name}_version": version(name) for name in ("jax", "jaxlib", "numpy")}
    return {"sgd_vce_version": VERSION, **libraries, "python_version": platform.python_version()}


# SECTION: The results that a folder has already: they answer a new sweep, and grow with it.

# The attributes that list the cells whose estimates, and whose theory, came from format 1 or 2.
OLD_ESTIMATES, OLD_THEORY = "old_estimates", "old_theory"
_PROVENANCE: Variables = {
    IN_FLOAT32: (("t",), False),
    OLD_ESTIMATES: ((), False),
    OLD_THEORY: ((), False),
}


class Held(NamedTuple):
    """What the results hold of each cell of a new sweep."""

    steps: np.ndarray  # 0 for a cell that they lack
    paths: np.ndarray
    estimates: np.ndarray  # whether they are those asked for
    theory: np.ndarray

    def agrees(self, stored: Sheet, rebuilt: Sheet, simulated: bool) -> bool:
        """Whether the sheets have the same numbers here, up to rounding.

        Paths that were `simulated` again round otherwise at each step, and their mean may be near
        zero. So an estimate's size then includes its standard error.
        """

        def is_close(name: str) -> bool:
            has, base = self.theory if name in THEORY else self.estimates, name.removesuffix("_se")
            slack: Any = 0
            if simulated and f"{base}_se" in stored.arrays:
                size = abs(stored.arrays[base][has]) + np.fmax(stored.arrays[f"{base}_se"][has], 0)
                slack = 1e-3 * np.nan_to_num(size, posinf=0)
            now, was = rebuilt.arrays[name][has], stored.arrays[name][has]
            return np.allclose(now, was, rtol=1e-6, atol=slack, equal_nan=True)

        return all(is_close(name) for name, x in stored.arrays.items() if x.dtype != object)

    def without_results(self) -> "Held":
        return Held(self.steps, self.paths, *np.zeros((2, len(self.steps)), bool))

    @classmethod
    def nothing(cls, cells: int) -> "Held":
        return cls(*np.zeros((2, cells), int), *np.zeros((2, cells), bool))


class Earlier:
    """A stored Dataset, in today's format.

    Attributes:
        is_unchecked: whether it has no checksum, but has blocks to be compared with.
        has_forgotten: whether some of its numbers have been dropped as outdated.
    """

    def __init__(self, results: xr.Dataset, is_unchecked: bool) -> None:
        self.results, self.is_unchecked, self.times = results, is_unchecked, results.t.values
        self.description = Description.of(json.loads(results.attrs["spec"]))
        self.count, self.has_forgotten = len(self.description.cells), False
        # The cells that sweeps have asked for, in a row, by their places in the grid.
        places, axes = _find_places(self.description, self.description), results.p.ndim
        variables = {}
        for name, x in results.data_vars.variables.items():
            values = x.values.reshape(results.p.size, *x.shape[axes:])[places]
            values = values.astype(object) if values.dtype.kind in "UT" else values
            variables[name] = (CELL, *x.dims[axes:]), values, x.attrs
        coordinates = {CELL: places, **{name: results[name].values for name in "tij"}}
        self._cells = xr.Dataset(variables, coordinates)
        if IN_FLOAT32 not in self._cells:
            is_float32 = results.attrs["dtype"] == "float32"
            self._cells[IN_FLOAT32] = (self._cells.path_count > 0) & is_float32
        has_values = {
            OLD_ESTIMATES: (self._cells.path_count.values > 0).any(axis=1),
            OLD_THEORY: self._cells.exact_note.values != NO_THEORY,
        }
        for name, is_held in has_values.items():
            listed = json.loads(results.attrs.get(name, "[]"))
            self._cells[name] = CELL, np.isin(places, listed) & is_held

    def find_old(self, asked: Description, kind: str) -> np.ndarray:
        """Those of a new sweep's cells that the attribute `kind` lists."""
        old = self._cells[CELL].values[self._cells[kind].values]
        return np.flatnonzero(np.isin(_find_places(asked, self.description), old))

    def forget(
        self, asked: Description, cells: np.ndarray, kind: str, variables: Variables
    ) -> None:
        """Go on as if these cells of a new sweep had no estimates, or no theory, at any time."""
        rows = np.isin(self._cells[CELL].values, _find_places(asked, self.description)[cells])
        blanks = _list_blanks(variables | DIFFERENCES | _PROVENANCE)
        if kind == OLD_THEORY:
            blanks = _list_blanks(THEORY) | dict.fromkeys(THEORY_NOTES, NO_THEORY) | {kind: False}
        else:
            blanks = {k: x for k, x in blanks.items() if k not in (*THEORY, OLD_THEORY, "p")}
        for name in blanks.keys() & self._cells.data_vars.keys():
            self._cells[name].values[rows] = blanks[name]
        self.has_forgotten = True

    def select(self, asked: Description, spec: Spec) -> tuple[Sheet, Held]:
        """What the results have of a new sweep's cells, and how much of that answers it."""
        sheet, places = Sheet(spec), _find_places(asked, self.description)
        wanted = {CELL: places, "t": sheet.times} | {x: np.arange(sheet.sizes[x]) for x in "ij"}
        names = sheet.arrays.keys() & self._cells.data_vars.keys()
        blanks = _list_blanks(sheet.variables | _PROVENANCE)
        stored = self._cells[[*names, IN_FLOAT32]].reindex(wanted, fill_value=blanks)
        sheet.arrays |= {name: stored[name].values.copy() for name in names}
        sheet.blank_times(names, np.arange(len(places)), sheet.due)
        carry_diverged(sheet.arrays["diverged"], sheet.arrays["path_count"])
        return sheet, self._find_held(asked, sheet, places, stored[IN_FLOAT32].values)

    def _find_held(
        self, asked: Description, stored: Sheet, places: np.ndarray, in_float32: np.ndarray
    ) -> Held:
        spec, arrays = stored.spec, stored.arrays
        horizons = np.array([entries["steps"] for entries in self.description.cells.values()])
        rows = np.searchsorted(self._cells[CELL].values, places)
        final_counts = self._cells.path_count.values[
            rows, np.searchsorted(self.times, horizons[rows])
        ]
        steps, paths = np.where(places < 0, 0, [horizons[rows], final_counts])

        unneeded = ~(stored.due & np.isin(stored.times, asked.options["save_at"]))
        same_paths = (unneeded | (arrays["path_count"] == spec.paths)).all(axis=1)
        same_steps, has_note = steps == stored.steps, arrays["divergence_note"] != ""
        # The notes are those of the stored horizon, and the theory's depend on the paths too.
        estimates = same_paths & (same_steps | ((steps > stored.steps) & ~has_note))
        theory = (unneeded | (arrays["path_count"] > 0)).all(axis=1) & same_steps
        theory &= (arrays["exact_note"] != NO_THEORY) & (same_paths | (arrays["exact_note"] == ""))
        theory &= spec.theory and THEORY.keys() <= self._cells.data_vars.keys()

        if spec.dtype == np.float64:  # The folder may have changed to it since.
            estimates &= (unneeded | ~in_float32).all(axis=1)
        if spec.baseline:
            estimates &= self.results.attrs.get("baseline") == json.dumps(dict(spec.baseline))
            estimates &= (unneeded | np.isfinite(arrays["mse_last_difference"])).all(axis=1)
            estimates[spec.baselines()[~estimates]] = False  # Their paths are needed too.
        return Held(steps, paths, estimates, theory)

    def find_effort_beside(self, taken: Held) -> Effort:
        """The time that these results took, less the share of the cells whose blocks count it."""
        again = np.count_nonzero(taken.steps * ~taken.estimates)
        return Effort.of_results(self.results).times(1 - again / self.count)

    def grow(
        self, asked: Description, sheet: Sheet, held: Held, attributes: dict[str, Any]
    ) -> xr.Dataset | None:
        """The whole grid with the sheet's cells, or None if they add nothing.

        At each time, a cell has the estimates that rest on the most paths. Those in float64
        come before any in float32.
        """
        paths, theory = sheet.spec.paths, sheet.spec.theory
        larger = (sheet.steps > held.steps) | (paths > held.paths)
        equal = (sheet.steps == held.steps) & (paths == held.paths)
        is_held = held.estimates & (held.theory == theory)
        if not (larger | (equal & ~is_held)).any():
            return None

        whole, baseline = self.description.joined(asked), self.results.attrs.get("baseline")
        variables = sheet.variables | (DIFFERENCES if baseline else {})
        is_float64 = sheet.spec.dtype == np.float64
        old = self._cells.assign_coords({CELL: _find_places(self.description, whole)})
        if attributes.get("baseline", baseline) != baseline:
            old = old.drop_vars(DIFFERENCES, errors="ignore")
        new = sheet.by_cell().assign_coords({CELL: _find_places(asked, whole)})
        new["is complete"] = (CELL, "t"), sheet.due & (sheet.arrays["path_count"] == paths)
        new["is longest"] = CELL, sheet.steps >= held.steps
        size = prod(map(len, whole.axes.values()))
        old, new = _align(old, new.isel({CELL: larger | equal}), size, variables | _PROVENANCE)

        is_outdated = old[IN_FLOAT32] & is_float64 & (paths > 0)
        is_better = new["is complete"] & ((old.path_count <= paths) | is_outdated)
        names = set(variables) if paths else {*THEORY, "p"}
        merged = new[list(variables)]
        for name, (dims, _) in variables.items():
            if name not in names or (name in THEORY and not theory):
                merged[name] = old[name]
            elif name in sheet.variables:
                is_new = is_better if "t" in dims else new["is longest"]
                merged[name] = new[name].where(is_new, old[name])
            else:  # A difference from an earlier baseline, which now rests on fewer paths.
                merged[name] = old[name].where(
                    ~(is_better & (is_outdated | (old.path_count < paths)))
                )
        for name in () if theory else THEORY_NOTES:
            merged[name].values[(is_better & (old.path_count == 0)).any("t")] = NO_THEORY
        merged[IN_FLOAT32] = old[IN_FLOAT32] & is_float64 & ~is_better
        carry_diverged(merged.diverged.values, merged.path_count.values)

        attributes = ({"baseline": baseline} if baseline else {}) | attributes
        for name in OLD_ESTIMATES, OLD_THEORY:
            if old[name].any():
                attributes[name] = json.dumps(np.flatnonzero(old[name]).tolist())
        attributes |= {"paths": whole.options["paths"], "spec": json.dumps(whole.document())}
        results = spread_over_axes(merged, whole.axes, _list_horizons(whole, merged), attributes)
        is_same = results.equals(self.results) and results.dtype == self.results.attrs["dtype"]
        return None if is_same and not self.has_forgotten else results


def _list_blanks(variables: Variables) -> dict[str, Any]:
    return {name: np.asarray(blank).item() for name, (_, blank) in variables.items()}


def _align(old: xr.Dataset, new: xr.Dataset, cells: int, variables: Variables) -> list[xr.Dataset]:
    """The two with every cell, time and coordinate of either, and with all the variables."""
    blanks = _list_blanks(variables) | {"is complete": False, "is longest": False}
    grid = xr.Dataset(coords={CELL: np.arange(cells)})
    both = xr.align(grid, old, new, join="outer", fill_value=blanks)[1:]
    sizes = dict(both[1].sizes)
    completed = []
    for dataset in both:
        lacking = {name: x for name, x in variables.items() if name not in dataset}
        arrays = make_blanks(lacking, sizes, cells)
        completed.append(
            dataset.assign({k: ((CELL, *lacking[k][0]), x) for k, x in arrays.items()})
        )
    return completed


def _list_horizons(whole: Description, by_cell: xr.Dataset) -> dict[str, Any]:
    """The coordinates `steps` and `burn_in`: a number, or one for each cell if they differ."""
    shape, horizons = [len(labels) for labels in whole.axes.values()], {}
    for name in HORIZON_AXES:
        known = [entries[name] for entries in whole.cells.values()]
        values = np.full(prod(shape), max(known))
        values[_find_places(whole, whole)] = known
        if name == "steps":  # The theory alone may go further than a cell's paths.
            simulated = (by_cell.t.values * (by_cell.path_count.values > 0)).max(axis=1)
            values = np.where(simulated > 0, simulated, values)
        horizons[name] = (list(whole.axes), values.reshape(shape)) if np.ptp(values) else values[0]
    return horizons


def _find_places(cells: Description, grid: Description) -> np.ndarray:
    """Where each of the cells lies in the grid's row, or -1 if the grid lacks it."""
    axes = list(cells.axes | grid.axes)
    filled: Iterable[int] = (
        k for k, point in enumerate(product(*grid.axes.values())) if point in grid.cells
    )
    places = dict(zip(grid.points(axes), filled, strict=True))
    return np.array([places.get(point, -1) for point in cells.points(axes)])
