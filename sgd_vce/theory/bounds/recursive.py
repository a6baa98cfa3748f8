"""Bounds that follow the exact size of the error from step to step."""

from typing import Any

import equinox as eqx

from ...core.arrays import Array
from ...core.dtypes import FLOAT64, cast
from ...model.problem import Problem
from ..float64 import in_float64
from ..hypotheses import check_step, conclude
from ..recursion import whole_times
from .constants import constants, warn_of
from .totals import Setting, initial_mse, totals_at


def recursive_bound(
    problem: Problem,
    t: Any,
    *,
    mu: Any = None,
    L: Any = None,
    sigma2: Any = None,
    B: Any = None,
    beta: Any = None,
) -> Array:
    """A bound on E‖θ_t − θ*‖² from t = 1, for any step size, in O(t).

    It uses the exact E‖b_t‖², or B · t^−β if B is given.
    """
    bound = _recursive_bound(problem, t, mu, L, sigma2, B, beta)
    warn_of(bound.caveats)
    return bound.value


class _Bound(eqx.Module):
    value: Array
    caveats: tuple[str, ...] = eqx.field(static=True)


@in_float64
def _recursive_bound(
    problem: Problem, t: Any, mu: Any, L: Any, sigma2: Any, B: Any, beta: Any
) -> _Bound:
    check_step("the recursive bound", problem)
    problem, times = cast(problem, FLOAT64), whole_times("t", t)
    known = constants(problem, mu, L, sigma2)
    setting = Setting.of(problem, B, beta, known.mu, known.L, known.sigma2, initial_mse(problem))
    bound = conclude("the recursive bound", totals_at(setting, times).v, *known.hypotheses)
    return _Bound(bound, known.caveats)


@in_float64
def cumulative_error_bound(
    problem: Problem, steps: Any, *, B: Any = None, beta: Any = None
) -> Array:
    """Minkowski's bound on E‖b_1 + … + b_T‖² / T, which is (Σ_t √E‖b_t‖²)² / T.

    It uses the exact E‖b_t‖², or B · t^−β if B is given.
    """
    problem, times = cast(problem, FLOAT64), whole_times("steps", steps)
    return totals_at(Setting.of(problem, B, beta), times).squared_sum / (1.0 * times)
