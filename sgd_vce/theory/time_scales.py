"""When θ and a nuisance that is learned, or that reads θ, have a limit on their two time scales.

The faster of the two must be stable by itself, and the slower one with the faster at rest.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..core.arrays import Array, Number
from ..model.coupling import LARGEST_RATE, Slopes, find_limit
from ..model.data_problem import AnyProblem, DataProblem
from ..model.errors import Hypothesis
from ..model.gains import PowerGain
from ..model.parts import name_part
from ..model.problem import Problem
from ..model.solution import find_solution
from .hypotheses import FIGURE, Conclusion, HypothesisError, step_law, step_size_hypothesis
from .linear import LinearField, is_coupled, linearise_at

_SAME_EXPONENT = 1e-6  # α and ρ may have been rounded to float32.
_LEAST_RATE = 1e-12  # relative to the largest eigenvalue. Any smaller one is a rounded 0.
_STABILITY = (
    "stability on two time scales, which here means that H and A - B H^-1 M have eigenvalues with "
    "positive real parts",
    "stability on two time scales, which for rho < alpha means that A and H - M A^-1 B have "
    "eigenvalues with positive real parts",
    "stability, which for rho = alpha means that [[D H, D M], [a B, a A]] has eigenvalues with "
    "positive real parts",
)
_LARGE_GAIN = f"a gain c/t with c > {FIGURE}, for the nuisance's curvature"


class Scales(NamedTuple):
    """How the system behaves under one step size and gain."""

    curvature: Array  # the nuisance's least, with θ at rest if θ is the faster
    stable: Array  # for each statement in `_STABILITY`, whether it is met or is not needed

    @classmethod
    def from_laws(cls, problem: Problem, step: tuple, gain: tuple) -> "Scales":
        """The problem's scales, for a step size's (D, α) and a gain's (a, ρ)."""
        return _find_scales(_join_slopes(problem), problem.p, *step, *gain)

    def list_hypotheses(self) -> list[Hypothesis]:
        return list(map(Hypothesis, _STABILITY, self.stable))


def _join_slopes(problem: Problem) -> Array:
    field = problem.objective
    assert isinstance(field, LinearField)
    return Slopes(field.H, problem.error.loading, field.B, field.A).join()


@partial(jax.jit, static_argnames="p")
def _find_scales(
    jacobian: Array, p: int, D: Number, alpha: Number, a: Number, rho: Number
) -> Scales:
    jacobian, D, a = jax.lax.stop_gradient((jacobian, D, a))
    H, M, B, A = jacobian[:p, :p], jacobian[:p, p:], jacobian[p:, :p], jacobian[p:, p:]
    alone, at_rest = find_least_rate(A), find_least_rate(A - B @ jnp.linalg.solve(H, M))
    speeds = jnp.where(jnp.arange(len(jacobian)) < p, D, a)
    rates = [
        jnp.minimum(find_least_rate(H), at_rest),
        jnp.minimum(alone, find_least_rate(H - M @ jnp.linalg.solve(A, B))),
        find_least_rate(speeds[:, None] * jacobian),
    ]
    is_tie = jnp.abs(rho - alpha) <= _SAME_EXPONENT
    case = jnp.where(is_tie, 2, jnp.where(rho > alpha, 0, 1))
    stable = (jnp.stack(rates) > 0) | (jnp.arange(len(rates)) != case)
    return Scales(jnp.where(case == 0, at_rest, alone), stable)


def find_least_rate(matrix: Array) -> Array:
    """The least real part of an eigenvalue. It is 0 if the matrix is not finite."""
    values = jnp.linalg.eigvals(jnp.where(jnp.isfinite(matrix).all(), matrix, 0))
    least = values.real.min()
    return jnp.where(abs(least) > _LEAST_RATE * abs(values).max(), least, 0)


def find_gain_unit(problem: AnyProblem) -> float:
    """The c for which the gain c/t forgets as slowly as a running mean does."""
    if not isinstance(problem, DataProblem) or not is_coupled(problem):
        return 1.0
    linear = linearise_at(problem, find_solution(problem))
    curvature = float(Scales.from_laws(linear, (1.0, 0.5), (1.0, 1.0)).curvature)
    return 1 / curvature if curvature > 0 else 1.0


def derive_coupled_limit(problem: Problem, subject: str, alpha: Number | None = None) -> Conclusion:
    """The `Limit` of a problem that has a coupling, with its hypotheses.

    An `alpha` stands for any step size in all of those but stability.
    """
    gain = problem.error.power_law()
    if gain is None:
        raise HypothesisError(
            f"{subject} is not known for {name_part(problem.error)} with this nuisance; "
            "give a built-in gain"
        )
    hypotheses = []
    if alpha is None:
        _, alpha = step_law(problem.step_size)
        hypotheses.append(step_size_hypothesis(problem))
    a, rho = gain
    # With the gain c/t, it is the curvature that sets the least c.
    for statement, holds in PowerGain(a, rho).weight_limits(alpha).hypotheses:
        hypotheses.append(Hypothesis(statement, holds | (rho == 1)))
    scales = Scales.from_laws(problem, problem.step_size.power_law() or (1.0, alpha), gain)
    is_large = (a * scales.curvature > 0.5) | ~scales.stable.all() | (rho != 1)
    hypotheses += [*scales.list_hypotheses(), Hypothesis(_LARGE_GAIN, is_large)]

    S, Q, C0 = problem.noise.covariances(*problem.dimensions)
    noise = jnp.block([[S, -C0], [-C0.T, Q]])  # h is −ε.
    c = jnp.where(rho == 1, a, LARGEST_RATE)
    limit = find_limit(_join_slopes(problem), noise, problem.p, c)
    conclusion = Conclusion.from_hypotheses(subject, limit, *hypotheses)
    return replace(conclusion, figure=0.5 / scales.curvature)
