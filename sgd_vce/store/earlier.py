"""The results that a folder has already: they answer a new sweep, and grow with it."""

import json
from collections.abc import Iterable
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ..sweeps.grid import HORIZON_AXES
from ..sweeps.results.dataset import (
    DIFFERENCES,
    NO_THEORY,
    THEORY,
    THEORY_NOTES,
    Sheet,
    carry_diverged,
    copy_rows,
    tidied,
)
from . import format1
from .description import Description
from .provenance import Effort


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

    def untrusted(self) -> "Held":
        return Held(self.steps, self.paths, *np.zeros((2, len(self.steps)), bool))

    @classmethod
    def nothing(cls, cells: int) -> "Held":
        return cls(*np.zeros((2, cells), int), *np.zeros((2, cells), bool))


class Earlier:
    """A stored Dataset, with its cells in a row as a `Sheet` has them."""

    def __init__(self, results: xr.Dataset) -> None:
        self.results, self.times = results, results.t.values
        document = json.loads(results.attrs["spec"])
        if results.attrs["format_version"] == 1:
            results, document = format1.counted(results), format1.upgraded(document)
        self.description, axes = Description.of(document), results.p.ndim
        self.arrays = {
            str(name): x.values.reshape(-1, *x.shape[axes:]) for name, x in results.items()
        }
        self.steps = np.zeros(results.p.size, int)
        places = _places(self.description, self.description)
        self.steps[places] = [own["steps"] for own in self.description.cells.values()]

    def held(self, asked: Description, sheet: Sheet) -> Held:
        old, wanted = _places(asked, self.description), sheet.steps
        steps, times = np.where(old < 0, 0, self.steps[old]), np.array(asked.options["save_at"])
        counts = self.arrays["path_count"][old] * (old >= 0)[:, None]
        at = np.searchsorted(self.times, times).clip(max=len(self.times) - 1)
        found, past = counts[:, at] * (self.times[at] == times), times > wanted[:, None]
        notes = {name: self.arrays[f"{name}_note"][old] for name in ("divergence", "exact")}
        # The notes are those of the stored horizon, and the theory's depend on the paths too.
        same = (past | (found == sheet.spec.paths)).all(1)
        estimates = same & ((steps == wanted) | ((steps > wanted) & (notes["divergence"] == "")))
        theory = (past | (found > 0)).all(1) & (steps == wanted) & (notes["exact"] != NO_THEORY)
        theory &= (same | (notes["exact"] == "")) & (THEORY.keys() <= self.arrays.keys())
        if sheet.spec.baseline:
            paired = self.results.attrs.get("baseline") == json.dumps(dict(sheet.spec.baseline))
            estimates &= paired and (
                past | np.isfinite(self.arrays["mse_last_difference"][old][:, at])
            ).all(1)
            estimates[sheet.spec.baselines()[~estimates]] = False  # Their paths are needed too.
        paths = counts[np.arange(len(old)), np.searchsorted(self.times, steps)]
        return Held(steps, paths, estimates, theory & sheet.spec.theory)

    def answer(self, asked: Description, sheet: Sheet, held: Held) -> None:
        """Fill the sheet with what is held."""
        old, due = _places(asked, self.description), self.times <= sheet.steps[:, None]
        for names, has in (sheet.arrays.keys() - THEORY, held.estimates), (THEORY, held.theory):
            cells = np.flatnonzero(has)
            copy_rows(names, (self, old[cells]), (sheet, cells), sheet.variables, due[cells])
        carry_diverged(sheet)

    def effort_beside(self, taken: Held) -> Effort:
        """The time that these results took, less the share of the cells whose blocks count it."""
        again = np.count_nonzero(taken.steps * ~taken.estimates)
        return Effort.of_results(self.results).times(1 - again / len(self.description.cells))

    def grown(
        self, asked: Description, sheet: Sheet, held: Held, new: xr.Dataset
    ) -> xr.Dataset | None:
        """The whole grid with the sheet's cells, or None if they add nothing.

        At each time, a cell has the estimates that rest on the most paths.
        """
        paths, theory = sheet.spec.paths, sheet.spec.theory
        larger = (sheet.steps > held.steps) | (paths > held.paths)
        equal = (sheet.steps == held.steps) & (paths == held.paths)
        if not (larger | (equal & ~(held.estimates & (held.theory == theory)))).any():
            return None
        cells = np.flatnonzero(larger | equal)
        whole = _Whole(self.description.joined(asked), self, sheet)
        old = _places(self.description, self.description)
        moved, rows = _places(self.description, whole.description), np.ones((len(old), 1), bool)
        baseline = self.results.attrs.get("baseline")
        outdated = DIFFERENCES.keys() if new.attrs.get("baseline", baseline) != baseline else ()
        copy_rows(
            whole.arrays.keys() - outdated, (self, old), (whole, moved), whole.variables, rows
        )

        places = _places(asked, whole.description)[cells]
        before = whole.arrays["path_count"][places][:, np.searchsorted(whole.times, sheet.times)]
        rows = (sheet.arrays["path_count"][cells] == paths) & (before <= paths)
        rows &= sheet.times <= sheet.steps[cells, None]
        names = whole.arrays.keys() - (() if theory else THEORY.keys())
        names &= whole.arrays.keys() if paths else {*THEORY, "p"}
        longest = (sheet.steps >= held.steps)[cells]
        copy_rows(names, (sheet, cells), (whole, places), sheet.variables, rows, longest)
        for name in whole.arrays.keys() & DIFFERENCES.keys() - sheet.arrays.keys():
            cell, row = np.nonzero(rows & (before < paths))  # These rest on fewer paths.
            whole.arrays[name][places[cell], np.searchsorted(whole.times, sheet.times)[row]] = (
                np.nan
            )
        for name in () if theory else THEORY_NOTES:
            whole.arrays[name][places[(rows & (before == 0)).any(1)]] = NO_THEORY
        carry_diverged(whole)
        results = whole.labelled(new)
        return None if results.equals(self.results) else results


class _Whole:
    """The cells of a folder's grid in a row. One that no sweep has asked for stays blank."""

    def __init__(self, description: Description, old: Earlier, new: Sheet) -> None:
        self.old, paired = old.results, "baseline" in old.results.attrs
        self.variables = new.variables | (DIFFERENCES if paired else {})
        self.description, self.times = description, np.union1d(old.times, new.times)
        self.shape = [len(labels) for labels in description.axes.values()]
        p = max(old.results.sizes["i"], new.sizes["i"])
        self.sizes = new.sizes | {"t": len(self.times), "i": p, "j": p}
        self.arrays = {
            name: np.full((prod(self.shape), *map(self.sizes.__getitem__, dims)), blank)
            for name, (dims, blank) in self.variables.items()
        }

    def labelled(self, like: xr.Dataset) -> xr.Dataset:
        axes = self.description.axes
        variables = {
            name: (
                (*axes, *self.variables[name][0]),
                array.reshape([*self.shape, *array.shape[1:]]),
                next((x[name].attrs for x in (like, self.old) if name in x), None),
            )
            for name, array in self.arrays.items()
        }
        coordinates: dict[Any, Any] = {name: x.variable for name, x in like.coords.items()}
        for name in HORIZON_AXES:
            each = self._of_each_cell(name)
            coordinates[name] = (list(axes), each.reshape(self.shape)) if np.ptp(each) else each[0]
        coordinates |= {name: np.arange(self.sizes[name]) for name in "ij"}
        attributes = {k: x for k, x in self.old.attrs.items() if k == "baseline"} | like.attrs
        attributes |= {
            "paths": self.description.options["paths"],
            "spec": json.dumps(self.description.document()),
        }
        return tidied(xr.Dataset(variables, coordinates | axes | {"t": self.times}, attributes))

    def _of_each_cell(self, name: str) -> np.ndarray:
        known = [own[name] for own in self.description.cells.values()]
        values = np.full(prod(self.shape), max(known))
        values[_places(self.description, self.description)] = known
        if name == "steps":  # The theory alone may go further than a cell's paths.
            simulated = (self.times * (self.arrays["path_count"] > 0)).max(axis=1)
            return np.where(simulated > 0, simulated, values)
        return values


def _places(cells: Description, grid: Description) -> np.ndarray:
    """Where each of the cells lies in the grid's row, or -1 if the grid lacks it."""
    axes = list(cells.axes | grid.axes)
    filled: Iterable[int] = (
        k for k, point in enumerate(product(*grid.axes.values())) if point in grid.cells
    )
    places = dict(zip(grid.points(axes), filled, strict=True))
    return np.array([places.get(point, -1) for point in cells.points(axes)])
