"""What the theory says about one cell. Where it says nothing, a note gives the reason."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..core.dtypes import FLOAT64, precision
from ..theory.bounds.constants import UnprovedConstantWarning
from ..theory.bounds.recursive import recursive_bound
from ..theory.bounds.theorem1 import theorem1_bound
from ..theory.moments.exact import exact_moments
from ..theory.moments.limits import limit_covariance
from .dataset import EXACT, THEOREM1_CONSTANTS, THEOREM1_TERMS
from .grid import Cell
from .spec import Spec

# With few paths over very many steps, the recursions would take far longer than the simulation.
_ALWAYS_AFFORDABLE, _PATHS_PER_COORDINATE = 10**9, 16


def predict(cell: Cell, spec: Spec) -> dict[str, Any]:
    """Values and notes under their names in the results."""
    problem, times, p = cell.problem, spec.times_of(cell), cell.problem.p
    costly = (
        cell.steps * (64 + p**3) > _ALWAYS_AFFORDABLE and spec.paths < _PATHS_PER_COORDINATE * p
    )

    def check_cost() -> None:
        if costly and not spec.control_variate:
            raise ValueError("it would take longer than the simulation; compute it from Python")

    def limit() -> dict[str, Any]:
        if cell.burn_in:
            raise ValueError("Theorem 2's limit is for no burn-in")
        return {"limit_covariance": limit_covariance(problem)}

    def exact() -> dict[str, Any]:
        check_cost()
        moments = exact_moments(problem, times, cell.burn_in)
        values = {f"exact_{name}": getattr(moments, name) for name in EXACT}
        if np.isnan(moments.mse_average)[-1]:
            values["exact_note"] = (
                "the first steps overshoot too far for float64; lower step_size.D"
            )
        return values | {"linearised": moments.linearised}

    def theorem1() -> dict[str, Any]:
        bound = theorem1_bound(problem, times)
        fields = vars(bound) | {"bound": bound.value}
        values = {f"theorem1_{name}": fields[name] for name in THEOREM1_TERMS + THEOREM1_CONSTANTS}
        notes = [f"not proved: {caveat}" for caveat in bound.caveats]
        if cell.steps < (n := float(bound.n)):
            notes.insert(0, f"it applies from t = {n:,.12g}")
        return values | {"theorem1_note": "; ".join(notes)}

    def recursive() -> dict[str, Any]:
        check_cost()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UnprovedConstantWarning)
            bound = recursive_bound(problem, times)
        note = "; ".join(str(warning.message) for warning in caught)
        return {"recursive_bound": bound, "recursive_bound_note": note}

    return (
        _attempt(limit, "limit_note")
        | _attempt(exact, "exact_note")
        | _attempt(theorem1, "theorem1_note")
        | _attempt(recursive, "recursive_bound_note")
    )


def _attempt(compute: Callable[[], dict[str, Any]], note: str) -> dict[str, Any]:
    try:
        with precision(FLOAT64):
            return jax.device_get(compute())
    except ValueError as error:
        return {note: str(error)}
