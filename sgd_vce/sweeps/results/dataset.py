"""The labelled results of a sweep."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np
import xarray as xr

from ...core import inputs
from ...statistics.statistic import Statistic, results_of, stacked
from ..grid import HORIZON_AXES
from ..spec import Spec

EXACT = {
    "mse_last": ("t",),
    "mse_average": ("t",),
    "bias_average": ("t", "i"),
    "scaled_cov": ("t", "i", "j"),
}
THEOREM1_TERMS = ("bound", "transient", "noise", "error")
THEOREM1_CONSTANTS = ("n", "a_n", "mu", "L", "sigma2", "B", "B_W", "B_delta", "beta")
ERRORS_NOTE = "standard_error_note"  # only in results that lack some standard errors
THEORY_NOTES = ("exact_note", "limit_note", "theorem1_note", "recursive_bound_note")
NOTES = ("divergence_note", *THEORY_NOTES)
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


def variables_of(statistics: tuple[Statistic, ...]) -> Variables:
    estimates = results_of(statistics).items()
    return {
        **{name + se: (("t", *x.dims), np.nan) for name, x in estimates for se in ("", "_se")},
        "diverged": (("t",), 0),
        "divergence_note": ((), np.array("", object)),
        ERRORS_NOTE: ((), np.array("", object)),
        "path_count": (("t",), 0),
        "p": ((), 0),
        **THEORY,
    }


class ByCell(Protocol):
    """Results with one leading axis of cells."""

    arrays: dict[str, np.ndarray]
    times: np.ndarray


def copy_rows(
    names: Iterable[str],
    source: tuple[ByCell, np.ndarray],
    target: tuple[ByCell, np.ndarray],
    variables: Variables,
    rows: np.ndarray,
    timeless: Any = slice(None),
) -> None:
    """Copy from some cells of one table to as many of another.

    `rows` marks the source's times for each cell, and `timeless` the cells for all else.
    """
    (old, these), (new, those) = source, target
    cell, row = np.nonzero(np.broadcast_to(rows, (len(these), len(old.times))))
    timed = (these[cell], row), (those[cell], np.searchsorted(new.times, old.times)[row])
    for name in old.arrays.keys() & set(names):
        of, to = timed if "t" in variables[name][0] else ((these[timeless],), (those[timeless],))
        values, into = old.arrays[name], new.arrays[name]
        common = tuple(map(slice, np.minimum(values.shape, into.shape)[len(of) :]))
        into[(*to, *common)] = values[(*of, *common)]


def carry_diverged(table: ByCell) -> None:
    """At a time with no estimates, as past its horizon, a cell keeps its last count."""
    diverged, lacking = table.arrays["diverged"], table.arrays["path_count"] == 0
    np.copyto(diverged, np.maximum.accumulate(diverged * ~lacking, axis=1), where=lacking)


class Sheet:
    """The results while they are filled in, cell by cell."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.variables, cells = spec, variables_of(spec.statistics), spec.grid.cells
        self.variables |= DIFFERENCES if spec.baseline else {}
        self.labels = {name: x for each in spec.statistics for name, x in each.labels.items()}
        self.level = {"level": spec.study.level} if spec.study.intervals else {}
        for name in spec.grid.axes.keys() & {
            *self.variables,
            *self.labels,
            *self.level,
            "t",
            "i",
            "j",
        }:
            raise ValueError(f"the axis {name} has the name of a result; rename it")
        p = max(cells[k].problem.p for k in spec.grid.examples())
        self.times = spec.times.astype(np.int64)
        self.steps = np.array([cell.steps for cell in cells])
        self.sizes = {"t": len(spec.times), "i": p, "j": p}
        self.sizes |= {name: len(labels) for name, labels in self.labels.items()}
        inputs.check_memory(
            8 * 24 * len(cells) * len(spec.times) * (p**2 + 4),
            f"save_at has {len(spec.times)} times, with {p}×{p} covariances in {len(cells)} cells",
            "use fewer times (an empty save_at keeps only the last), or fewer cells",
        )
        inputs.check_memory(
            (16 if spec.pairs else 64) * p * len(cells) * len(spec.times) * spec.trajectories,
            f"{'baseline' if spec.pairs else 'control_variate'} keeps {spec.paths} paths at "
            f"{len(spec.times)} times in each cell",
            "use fewer paths, or fewer times in save_at",
        )
        self.arrays = {
            name: np.full((len(cells), *map(self.sizes.__getitem__, dims)), blank)
            for name, (dims, blank) in self.variables.items()
        }
        for name in () if spec.theory else THEORY_NOTES:
            self.arrays[name][:] = NO_THEORY

    def fill(self, cell: int, values: Mapping[str, Any]) -> None:
        """A cell with an earlier horizon or a smaller p leaves the rest blank."""
        for name, value in values.items():
            value = str(value) if name in NOTES else value
            if isinstance(value, Mapping):
                value = stacked(value, self.variables[name][0][1:], self.labels)
            index: Any = cell, *map(slice, np.shape(value))
            self.arrays[name][index] = value

    def labelled(self, attributes: dict[str, Any]) -> xr.Dataset:
        for k in np.flatnonzero(self.arrays["p"] == 0):  # Nothing was simulated for these.
            self.arrays["p"][k] = self.spec.grid.cells[k].problem.p
        axes, first = self.spec.grid.axes, self.spec.grid.cells[0]
        shape = [len(axis.labels) for axis in axes.values()]
        titles = {
            name: {"long_name": x.title} for name, x in results_of(self.spec.statistics).items()
        }
        for name, iterate in PAIRED.items():
            titles[f"{name}_difference"] = {"long_name": f"difference in MSE of {iterate}"}
        variables = {
            name: (
                (*axes, *self.variables[name][0]),
                array.reshape([*shape, *array.shape[1:]]),
                titles.get(name),
            )
            for name, array in self.arrays.items()
        }
        coordinates = {
            **{name: getattr(first, name) for name in HORIZON_AXES},
            **{name: axis.labels for name, axis in axes.items()},
            "t": self.times,
            **self.level,
            **{name: list(labels) for name, labels in self.labels.items()},
            **{name: np.arange(self.sizes[name]) for name in "ij"},
        }
        return tidied(xr.Dataset(variables, coordinates, attributes))


def tidied(results: xr.Dataset) -> xr.Dataset:
    return results if (results[ERRORS_NOTE] != "").any() else results.drop_vars(ERRORS_NOTE)
