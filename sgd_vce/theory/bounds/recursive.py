"""Bounds that follow the exact size of the error from step to step."""

from typing import Any

import equinox as eqx
from jaxtyping import Float

from ...core.arrays import Array
from ...core.dtypes import FLOAT64, cast
from ...core.shapes import NDArray, ScalarLike, Times
from ...model.data.problem import AnyProblem
from ...model.problem import Problem
from ..chains.evolution import MAX_HORIZON
from ..float64 import in_float64
from ..hypotheses import Conclusion, check_step
from ..linearised import linearised
from ..recursion import check_reach, whole_times
from .constants import constants, warn_of
from .leaps import bounds_at, can_leap
from .totals import Setting, initial_mse


def recursive_bound(
    problem: AnyProblem,
    t: Times,
    *,
    mu: ScalarLike | None = None,
    L: ScalarLike | None = None,
    sigma2: ScalarLike | None = None,
    B: ScalarLike | None = None,
    beta: ScalarLike | None = None,
) -> Float[NDArray, " *times"]:
    """Bound E‖θ_t − θ*‖² by a one-step recursion, which holds from t = 1 for any step size.

    Args:
        problem: a `Problem`, or a `DataProblem`, which is linearised.
        t: one time or a list, not traced. With a built-in step size and gain and no remainder, it
            may be up to 1e15 and costs O(log t). Otherwise it costs O(t).
        mu: the strong convexity μ of F. By default its closed form, or else the result of a search.
        L: the smoothness of F, with the same default.
        sigma2: a bound σ² on E‖ξ‖². By default the trace of S.
        B: use B · t^−β in place of the exact E‖b_t‖².
        beta: the exponent β in that bound. By default the gain's own, or else 1.

    Returns:
        The bound, with the shape of `t`. Under `jit` it is NaN if a hypothesis is violated.

    Raises:
        HypothesisError: if a hypothesis is violated.

    Warns:
        UnprovedConstantWarning: if a constant came from a search, or could not be checked.
    """
    bound = _concluded(linearised(problem), t, mu, L, sigma2, B, beta)
    warn_of(bound.caveats)
    return bound.value


class _Bound(eqx.Module):
    value: Array
    caveats: tuple[str, ...] = eqx.field(static=True)


@in_float64
def _concluded(*arguments: Any) -> _Bound:
    return recursive_claim(*arguments).concluded()


def recursive_claim(
    problem: Problem,
    t: Any,
    mu: Any = None,
    L: Any = None,
    sigma2: Any = None,
    B: Any = None,
    beta: Any = None,
) -> Conclusion:
    check_step("the recursive bound", problem)
    problem, times = cast(problem, FLOAT64), whole_times("t", t, MAX_HORIZON)
    known = constants(problem, mu, L, sigma2)
    setting = Setting.of(problem, B, beta, known.mu, known.L, known.sigma2, initial_mse(problem))
    check_reach("t", times, can_leap(setting))
    bound = _Bound(bounds_at(setting, times).v, known.caveats)
    return Conclusion.of("the recursive bound", bound, *known.hypotheses)


@in_float64
def cumulative_error_bound(
    problem: AnyProblem,
    steps: Times,
    *,
    B: ScalarLike | None = None,
    beta: ScalarLike | None = None,
) -> Float[NDArray, " *times"]:
    """Minkowski's bound on E‖b_1 + … + b_T‖² / T, which is (Σ_t √E‖b_t‖²)² / T.

    Args:
        problem: a `Problem` or a `DataProblem`.
        steps: one horizon T or a list, not traced.
        B: use B · t^−β in place of the exact E‖b_t‖².
        beta: the exponent β in that bound. By default the gain's own, or else 1.

    Returns:
        The bound, with the shape of `steps`.

    Raises:
        ValueError: if a horizon is out of range, or the error's size is unknown and `B` is not
            given.
    """
    problem, times = cast(linearised(problem), FLOAT64), whole_times("steps", steps, MAX_HORIZON)
    setting = Setting.of(problem, B, beta).of_error_alone()
    check_reach("steps", times, can_leap(setting))
    return bounds_at(setting, times).squared_sum / (1.0 * times)
