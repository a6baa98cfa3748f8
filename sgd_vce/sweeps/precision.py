"""A sweep's precision, and what its cells cannot vouch for."""

from pathlib import Path

import numpy as np
import xarray as xr

from ..core.dtypes import FLOAT64
from ..engine import guards
from ..engine.divergence import explain_rounding
from ..engine.resolution import may_miss
from ..engine.results import History
from .batches import Simulation
from .dataset import ERRORS_NOTE
from .spec import Spec
from .store.folder import Folder
from .team import Team


def as_stored(spec: Spec, out: Path | None, team: Team) -> Spec:
    """If the precision was left open, that of the sweep in the folder, if there is one."""
    if not spec.open_dtype:
        return spec
    name = team.leader(lambda: (Folder(out).recorded_dtype() if out else "").encode()).decode()
    return team.agree(lambda: spec.settled(np.dtype(name))) if name else spec


def needs_float64(spec: Spec, simulations: list[Simulation]) -> bool:
    """Whether the precision is still open, and float32 may not resolve some cell."""
    if not spec.open_dtype or spec.dtype == FLOAT64:
        return False
    return any(may_miss(x.dynamics, x.steps, spec.control_variate) for x in simulations)


def guarded(results: xr.Dataset, spec: Spec, simulations: list[Simulation]) -> xr.Dataset:
    """With NaN for what rounding has shaped, and for standard errors that do not exist.

    It works on finished results, so it also serves those that an earlier release stored.
    """
    results, shape = results.copy(deep=True), [len(x.labels) for x in spec.grid.axes.values()]
    errors = [str(name) for name in results.data_vars if str(name).endswith("_se")]
    names = *errors, *(name.removesuffix("_se") for name in errors)
    arrays, diverged = {name: results[name].values for name in names}, results.diverged.values
    notes, heavy = np.array(results.divergence_note, object), np.full(shape, "", object)
    points = list(np.ndindex(*shape))
    for simulation in (x for x in simulations if not x.is_twin):
        dynamics = simulation.dynamics
        for index in simulation.cells:
            cell, point = spec.grid.cells[index], points[index]
            t = spec.times_of(cell).astype(np.int64)
            rows = *point, slice(len(t))
            views = {name: array[rows] for name, array in arrays.items()}
            # Blocks hold the control variate's trajectories as θ, not as θ − θ*.
            history = guards.vouched(
                dynamics, History(t, diverged[rows], views), cell.burn_in, spec.control_variate
            )
            notes[point] = notes[point] or explain_rounding(dynamics, history) or ""
            for name, values in guards.without_missing_errors(dynamics, history).estimates.items():
                views[name][...] = values
            heavy[point] = "" if dynamics.oracle.has_fourth_moments() else guards.HEAVY_TAILS
    results["divergence_note"] = results.divergence_note.copy(data=notes)
    if any(heavy.flat):
        results[ERRORS_NOTE] = results.divergence_note.dims, heavy
    return results
