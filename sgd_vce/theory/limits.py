"""Theorem 2: the limiting covariance of the averaged iterate, and how long it takes to arrive."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ..core import inputs
from ..core.arrays import (
    FLOAT64,
    Array,
    MatrixLike,
    NDArray,
    Number,
    as_matrix,
    cast,
    on_host,
    use_precision,
)
from ..core.jax_internals import is_call_traced
from ..model.coupling import is_stable
from ..model.covariance import as_covariance
from ..model.data_problem import AnyProblem
from ..model.errors import Hypothesis
from ..model.minimum import hessian_at, minimizer
from ..model.parts import name_part
from ..model.problem import Problem
from .chains import MAX_HORIZON
from .float64 import in_float64
from .hypotheses import (
    Conclusion,
    HypothesisError,
    check_step,
    remainder_vanishes,
    step_law,
    step_size_hypothesis,
)
from .linear import as_linear_problem, check_covariances, check_no_feedback, get_coupling, is_silent
from .moments import build_system, compute_system_moments, is_smooth
from .time_scales import derive_coupled_limit

# `horizon` tries a grid of times, and then narrows the bracket of the last crossing.
_IN_A_DOUBLING, _IN_A_BRACKET, _NARROWINGS = 8, 100, 2
_LONGEST_WALK = 2**18  # A grid's segments are short, and a walk through all of them must be quick.
_DOUBLINGS = np.arange(0, np.log2(MAX_HORIZON), 1 / _IN_A_DOUBLING)
_GRID = np.union1d(np.floor(2**_DOUBLINGS), MAX_HORIZON).astype(np.int64)


@in_float64
def limit_covariance(
    problem: AnyProblem, Gamma: MatrixLike | None = None, K: MatrixLike | None = None
) -> Float[NDArray, "p p"]:
    """Theorem 2's limit of T · Cov(θ̄_T), with no burn-in.

    It is H⁻¹ Σ_eff H⁻ᵀ, with Σ_eff = S + Γ + C0 Kᵀ + K C0ᵀ. For a nuisance that is learned, or
    that reads θ, it is the limit of θ and ν as one system, which must be stable.

    Args:
        problem: a `Problem`, or a `DataProblem`, which is linearised.
        Gamma: Γ, of shape (p, p), for an error whose weight limits are not known. It includes the
            loading.
        K: of shape (p, q), with the loading included. Give it together with `Gamma`.

    Returns:
        The covariance, of shape (p, p). Under `jit` it is NaN if a hypothesis is violated.

    Raises:
        HypothesisError: if a hypothesis is violated, or the weight limits are not known.
        ValueError: if only one of `Gamma` and `K` is given, or one has the wrong shape.

    Examples:
        >>> parts = vce.Quadratic(1.0), vce.GaussianNoise(), vce.RunningMean()
        >>> problem = vce.Problem(*parts, vce.StepSize(1.0, 0.6), theta1=0.0)
        >>> print(f"{vce.limit_covariance(problem)[0, 0]:.2f}")  # S + 2Q
        3.00
    """
    return derive_limit(as_linear_problem(problem), Gamma, K).conclude()


def derive_limit(problem: Problem, Gamma: Any = None, K: Any = None) -> Conclusion:
    """Theorem 2's limit with its hypotheses."""
    check_step("Theorem 2", problem, momentum=True)
    check_covariances(problem.noise)
    field = get_coupling(problem)
    if field is not None and Gamma is None and K is None:
        subject = "Theorem 2" if field.B is None else "the limit on two time scales"
        coupled = derive_coupled_limit(cast(problem, FLOAT64), subject)
        return replace(coupled, conclusion=coupled.conclusion.add_up())
    check_no_feedback("Theorem 2, with its Gamma and K,", problem)
    theta = minimizer(problem)
    p, q = problem.dimensions
    problem = cast(problem, FLOAT64)
    H = hessian_at(problem.objective, theta)
    _, alpha = step_law(problem.step_size)
    # Newton's method leaves a trace of a curvature that vanishes at θ*, as a quartic's does.
    # So H must be more than a hundredth of the Hessian nearby.
    nearby = hessian_at(problem.objective, theta + 1e-4 * (1 + jnp.abs(theta)))
    constant = problem.objective.constant_hessian()
    if constant is not None:  # It may not be symmetric.
        H = nearby = as_matrix(constant, p, p)

    Gamma, K, weight_hypotheses = _find_weight_limits(problem, alpha, Gamma, K)
    S, _, C0 = problem.noise.covariances(p, q)
    effective = S + Gamma + C0 @ K.T + K @ C0.T
    limit = jnp.linalg.solve(H, jnp.linalg.solve(H, effective).T)  # H⁻¹ Σ_eff H⁻ᵀ
    return Conclusion.from_hypotheses(
        "Theorem 2",
        (limit + limit.T) / 2,
        step_size_hypothesis(problem),
        Hypothesis("a positive definite Hessian at the minimizer", _is_stable(H - nearby / 100)),
        *weight_hypotheses,
        Hypothesis("a remainder that vanishes fast enough", remainder_vanishes(problem, alpha)),
    )


def _find_weight_limits(
    problem: Problem, alpha: Number, Gamma: Any, K: Any
) -> tuple[Array, Array, list[Hypothesis]]:
    """The limits Γ and K, as given or from the error, and the hypotheses that they need."""
    p, q = problem.dimensions
    error = problem.error
    known = error.weight_limits(alpha)
    silent = is_silent(problem)
    # A learned nuisance's weights are not the gain's own, so the user answers for their limits.
    needed = () if known is None or get_coupling(problem) is not None else known.hypotheses
    hypotheses = [Hypothesis(statement, holds | silent) for statement, holds in needed]
    if Gamma is not None and K is not None:
        Gamma = _expand_matrix("Gamma", as_covariance("Gamma", Gamma), p, p)
        return Gamma, _expand_matrix("K", inputs.as_numbers("K", K, 0, 2), p, q), hypotheses
    if Gamma is not None or K is not None:
        raise ValueError("Gamma and K describe the weights together; give both, or neither")
    if known is None:
        raise HypothesisError(
            f"Theorem 2's weight limits are not known for {name_part(error)}; give Gamma and K"
        )
    loading = as_matrix(error.loading, p, q)
    if loading.shape != (p, q):  # NoError, whose loading multiplies nothing
        loading = np.zeros((p, q), loading.dtype)
    if needed:  # A silent gain that meets them keeps its limits, and so their derivatives.
        all_hold = jnp.array([hypothesis.holds for hypothesis in needed]).all()
        loading = loading * jnp.where(silent & ~all_hold, 0, 1)
    Gamma = known.square * (loading @ as_matrix(problem.noise.Q, q, q) @ loading.T)
    return Gamma, known.mean * loading, hypotheses


def _expand_matrix(name: str, matrix: Array, rows: int, columns: int) -> Array:
    """The user's matrix, in the given shape. A number stands for a multiple of the identity."""
    if matrix.shape != (rows, columns) and (matrix.ndim or rows != columns):
        raise ValueError(f"{name} has shape {matrix.shape}; give a {rows}×{columns} matrix")
    return as_matrix(matrix, rows, columns)


@jax.jit
def _is_stable(H: Array) -> Array:
    """Whether every eigenvalue has a positive real part. H need not be symmetric."""
    H = jax.lax.stop_gradient(H)
    scale = jnp.sqrt(jnp.diag(H))  # Units do not matter; a negative diagonal gives NaN, so False.
    smallest = jnp.linalg.eigvalsh(H / jnp.outer(scale, scale))[0]  # of the symmetric part
    definite = smallest > len(H) * jnp.finfo(H.dtype).eps
    return jax.lax.cond(definite, lambda: True, lambda: is_stable(H))


def horizon(problem: AnyProblem, within: float = 0.1) -> float:
    """The horizon from which T · E‖θ̄_T − θ*‖² stays near its limit, with no burn-in.

    The curve may come near its limit and leave again, so this is its last crossing. The search
    tries eight times in each doubling of T up to 1e15, and then narrows to one part in 1e5.

    Args:
        problem: one that has exact moments and a limit. Any F but a quadratic is linearised.
        within: the largest relative distance from the limit, above 0.

    Returns:
        A whole number, or inf if the curve is still outside at 1e15.

    Raises:
        HypothesisError: if Theorem 2 does not apply, or a remainder is not declared `Smooth`.
        ValueError: if float64 cannot hold the moments.
    """
    if is_call_traced():
        raise ValueError("horizon is a search on the host; call it outside jit, vmap and grad")
    within = float(inputs.as_scalar("within", within, above=0))
    with on_host(), use_precision(FLOAT64):
        problem = cast(as_linear_problem(problem), FLOAT64)
        limit = np.trace(np.asarray(limit_covariance(problem)))
        if not is_smooth(problem):
            raise HypothesisError("the horizon needs functions of t that are declared Smooth")
        system = build_system(problem).diagonalise()
        times = _GRID
        for _ in range(1 + _NARROWINGS):
            moments = compute_system_moments(system, times, 0, longest_walk=_LONGEST_WALK)
            scaled = times * np.asarray(moments.mse_average)
            # Written so, a NaN counts as outside.
            outside = np.flatnonzero(~(abs(scaled - limit) <= within * limit))
            if not outside.size:
                return 1.0
            last = outside[-1]
            if np.isnan(scaled[last]):
                raise ValueError(
                    f"float64 cannot hold the moments at T = {times[last]:.3g}, as the "
                    "steps or the gain swing θ too far; lower step_size.D or the gain"
                )
            if last == len(times) - 1:
                return np.inf
            before, after = times[last], times[last + 1]
            if after - before == 1:
                break
            # With the whole grid, each round runs the same compiled program.
            times = np.union1d(_GRID, np.linspace(before, after, _IN_A_BRACKET + 1, dtype=np.int64))
    return float(after)
