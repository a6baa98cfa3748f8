"""A sweep's precision, and what its cells cannot vouch for."""

import numpy as np

from ...core.dtypes import FLOAT64
from ...engine.guards import withheld as guards
from ...engine.guards.divergence import explain_rounding
from ...engine.guards.resolution import may_miss
from ...engine.results import History
from ..batches import Simulation
from ..spec import Spec
from .dataset import ERRORS_NOTE, Sheet


def needs_float64(spec: Spec, simulations: list[Simulation]) -> bool:
    """Whether the precision is still open, and float32 may not resolve some cell."""
    if not spec.open_dtype or spec.dtype == FLOAT64:
        return False
    return any(may_miss(x.dynamics, x.steps, spec.control_variate) for x in simulations)


def guard(sheet: Sheet, simulations: list[Simulation]) -> None:
    """Put NaN for what rounding has shaped, and for standard errors that do not exist.

    It works on finished results, so it also serves those that an earlier release stored.
    """
    spec, arrays = sheet.spec, sheet.arrays
    errors = [name for name in arrays if name.endswith("_se")]
    names, notes = (*errors, *(x.removesuffix("_se") for x in errors)), arrays["divergence_note"]
    for simulation in (x for x in simulations if not x.is_twin):
        dynamics = simulation.dynamics
        for cell in simulation.cells:
            rows = np.flatnonzero(arrays["path_count"][cell])
            estimates = {name: arrays[name][cell, rows] for name in names}
            history = History(sheet.times[rows], arrays["diverged"][cell, rows], estimates)
            # Blocks hold the control variate's trajectories as θ, not as θ − θ*.
            history = guards.vouched(dynamics, history, simulation.burn_in, spec.control_variate)
            notes[cell] = notes[cell] or explain_rounding(dynamics, history) or ""
            for name, values in guards.without_missing_errors(dynamics, history).estimates.items():
                arrays[name][cell, rows] = values
            if not dynamics.oracle.has_fourth_moments():
                arrays[ERRORS_NOTE][cell] = guards.HEAVY_TAILS
