"""The labelled results of a sweep."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from ..core import inputs
from ..statistics.statistic import Statistic, results_of
from .grid import HORIZON_AXES
from .spec import Spec

EXACT = {
    "mse_last": ("t",),
    "mse_average": ("t",),
    "bias_average": ("t", "i"),
    "scaled_cov": ("t", "i", "j"),
}
THEOREM1_TERMS = ("bound", "transient", "noise", "error")
THEOREM1_CONSTANTS = ("n", "a_n", "mu", "L", "sigma2", "B", "B_W", "B_delta", "beta")
NOTES = ("divergence_note", "exact_note", "limit_note", "theorem1_note", "recursive_bound_note")
ERRORS_NOTE = "standard_error_note"  # only in results that lack some standard errors

# Each variable's dimensions after those of the grid, and its value where nothing is known.
Variables = dict[str, tuple[tuple[str, ...], Any]]


def variables_of(statistics: tuple[Statistic, ...]) -> Variables:
    estimates = results_of(statistics).items()
    return {
        **{name + se: (("t", *x.dims), np.nan) for name, x in estimates for se in ("", "_se")},
        "diverged": (("t",), 0),
        **{f"exact_{name}": (dims, np.nan) for name, dims in EXACT.items()},
        "linearised": ((), False),
        "limit_covariance": (("i", "j"), np.nan),
        **{f"theorem1_{name}": (("t",), np.nan) for name in THEOREM1_TERMS},
        **{f"theorem1_{name}": ((), np.nan) for name in THEOREM1_CONSTANTS},
        "recursive_bound": (("t",), np.nan),
        "p": ((), 0),
        **{name: ((), np.array("", object)) for name in NOTES},
    }


class Sheet:
    """The results while they are filled in, cell by cell."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.variables, cells = spec, variables_of(spec.statistics), spec.grid.cells
        for name in spec.grid.axes.keys() & {*self.variables, "t", "i", "j"}:
            raise ValueError(f"the axis {name} has the name of a result; rename it")
        p = max(
            problem.p for problem in {id(cell.problem): cell.problem for cell in cells}.values()
        )
        self.sizes = {"t": len(spec.times), "i": p, "j": p}
        inputs.check_memory(
            8 * 24 * len(cells) * len(spec.times) * (p**2 + 4),
            f"save_at has {len(spec.times)} times, with {p}×{p} covariances in {len(cells)} cells",
            "use fewer times (an empty save_at keeps only the last), or fewer cells",
        )
        inputs.check_memory(
            64 * p * len(cells) * len(spec.times) * spec.trajectories,
            f"control_variate keeps {spec.paths} paths at {len(spec.times)} times in each cell",
            "use fewer paths, or fewer times in save_at",
        )
        self.arrays = {
            name: np.full((len(cells), *map(self.sizes.__getitem__, dims)), blank)
            for name, (dims, blank) in self.variables.items()
        }

    def fill(self, cell: int, values: Mapping[str, Any]) -> None:
        """A cell with an earlier horizon or a smaller p leaves the rest blank."""
        for name, value in values.items():
            value = str(value) if name in NOTES else value
            index: Any = cell, *map(slice, np.shape(value))
            self.arrays[name][index] = value

    def labelled(self, attributes: dict[str, Any]) -> xr.Dataset:
        axes, first = self.spec.grid.axes, self.spec.grid.cells[0]
        shape = [len(axis.labels) for axis in axes.values()]
        titles = {
            name: {"long_name": x.title} for name, x in results_of(self.spec.statistics).items()
        }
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
            "t": self.spec.times.astype(np.int64),
            **{name: np.arange(self.sizes[name]) for name in "ij"},
        }
        return xr.Dataset(variables, coordinates, attributes)
