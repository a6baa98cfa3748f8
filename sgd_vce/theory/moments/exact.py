"""Exact moments at a finite horizon. For a quadratic F, the iterates are linear in the noise."""

from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ...core import inputs
from ...core.arrays import Array, Printed
from ...core.dtypes import FLOAT64, cast
from ...core.shapes import NDArray, Times
from ...model.data.problem import AnyProblem
from ...model.errors import Weights
from ...model.gains import GainProcess
from ...model.minimum import hessian
from ...model.problem import Problem
from ...model.schedules import Schedule
from ..chains.evolution import MAX_HORIZON, ChainMoments, evolve
from ..chains.maps import MEAN, Map, diagonal
from ..float64 import in_float64
from ..hypotheses import check_step
from ..linear import Innovations, PowerLaw, linear_error, start_moments
from ..linearised import LinearField, linearised
from ..recursion import check_reach, whole_times
from .responses import moments_by_responses
from .system import MEAN_ERROR, ROOT_ERROR, System

_TOLERANCE = 1e-5  # A moment is NaN if its relative rounding error seems to be larger.
_LARGE_P, _SHORTEST_LARGE_LEAP = 8, 2048  # Matrix products then outweigh a step's overhead.


class ExactMoments(Printed):
    """The exact values of what `simulate` estimates. A list of horizons adds a leading axis.

    Attributes:
        mse_last: E‖θ_T − θ*‖².
        mse_average: E‖θ̄_T − θ*‖².
        bias_average: E θ̄_T − θ*, of shape (p,).
        scaled_cov: (T − burn_in) · Cov(θ̄_T), of shape (p, p).
        linearised: whether these are approximations, because the objective was replaced by its
            quadratic at θ*, or a sampler or rows by independent noise of the same covariance.
    """

    mse_last: Float[NDArray, " *times"]
    mse_average: Float[NDArray, " *times"]
    bias_average: Float[NDArray, "*times p"]
    scaled_cov: Float[NDArray, "*times p p"]
    linearised: bool = eqx.field(static=True)


@in_float64
def exact_moments(problem: AnyProblem, steps: Times, burn_in: int = 0) -> ExactMoments:
    """The moments that `simulate` estimates. Works under `jit`, `vmap` and `grad`.

    Args:
        problem: with plain SGD or momentum. Any F but a quadratic is linearised at θ*.
        steps: one horizon T, or a list of them, which adds a leading axis. T may be up to 1e15 if
            the step size and the gain are built in or `Smooth`, and then costs O(log² T).
        burn_in: the average is over burn_in < t ≤ T.

    Returns:
        The moments. Those of the average are NaN within the burn-in, and any is NaN where
        rounding has swamped it.

    Raises:
        HypothesisError: for a part of the problem that has no known linear form.

    Examples:
        >>> parts = vce.Quadratic(1.0), vce.GaussianNoise(), vce.RunningMean()
        >>> problem = vce.Problem(*parts, vce.StepSize(1.0, 0.6), theta1=0.0)
        >>> print(f"{vce.exact_moments(problem, 100).mse_average:.3f}")
        0.035
    """
    problem = linearised(problem)
    times = whole_times("steps", steps, MAX_HORIZON)
    burn_in = inputs.whole_number("burn_in", burn_in, 0, int(times.max()) - 1)
    problem, flat = cast(problem, FLOAT64), times.ravel()
    if isinstance(problem.error, Weights):
        check_reach("steps", times, smooth=False)
        parts = _curvature(problem), problem.step_size, problem.method.momentum()
        noise = Innovations.of(problem), start_moments(problem)
        rows = moments_by_responses(*parts, *noise, 1.0 * burn_in, 1.0 * flat, int(flat.max()))
        results = _results(rows, 1.0 * (times - burn_in), lags=False)
    else:
        results = moments_of(system_of(problem), times, burn_in)
    last, average, bias, cov = results
    return ExactMoments(last, average, bias, cov, is_linearised(problem))


def is_linearised(problem: AnyProblem) -> bool:
    if not isinstance(problem, Problem) or isinstance(problem.objective, LinearField):
        return True
    return problem.objective.constant_hessian() is None or not problem.noise.is_iid()


def is_smooth(problem: Problem) -> bool:
    """Whether the moments can be reached in leaps."""
    return _is_smooth(problem.step_size, linear_error(problem.error))


def _is_smooth(step_size: Schedule, error: GainProcess | PowerLaw | Weights) -> bool:
    return bool(not isinstance(error, Weights) and error.is_smooth() and step_size.is_smooth())


def system_of(problem: Problem) -> System:
    """For a problem in float64 whose error is a gain, or none."""
    return System.of(problem, _curvature(problem))


def moments_of(system: System, times: np.ndarray, burn_in: int, **options: int) -> list[Array]:
    """The fields of `ExactMoments` at one time or a vector of them, with `evolve`'s options."""
    check_reach("steps", times, smooth := _is_smooth(system.step_size, system.error))
    if system.H.shape[1] > _LARGE_P:
        options["shortest_leap"] = _SHORTEST_LARGE_LEAP
    rows = evolve(system, times.ravel(), smooth=smooth, restart=burn_in + 1, **options)
    return _results(rows, 1.0 * (times - burn_in), lags=True)


def _curvature(problem: Problem) -> Array:
    check_step("exact_moments", problem, momentum=True)
    H = problem.objective.constant_hessian()
    return hessian(problem) if H is None else H


class _Rounded(NamedTuple):
    """A vector's means and variances, with estimates of their rounding errors."""

    means: Array
    variances: Array
    mean_error: Array  # its norm
    variance_errors: Array

    @classmethod
    def read(cls, moments: ChainMoments, name: str) -> "_Rounded":
        means, variances = moments.mean[name, MEAN].ravel(), diagonal(moments.cov[name, name])
        of_means = moments.mean.get((name, MEAN_ERROR), np.zeros(1)).ravel()
        of_roots = moments.mean.get((name, ROOT_ERROR), np.zeros(1)).ravel()
        return cls(means, variances.ravel(), jnp.linalg.norm(of_means), of_roots**2)

    def mean_square(self) -> Array:
        value = self.means @ self.means + self.variances.sum()
        error = self.variance_errors.sum() + self.mean_error * jnp.linalg.norm(self.means)
        return jnp.where(error + self.mean_error**2 <= _TOLERANCE * value, value, jnp.nan)

    def has_variances(self) -> Array:
        return self.variance_errors <= _TOLERANCE * self.variances

    def has_mean(self) -> Array:
        """A mean that has died out is judged against the spread."""
        size = self.means @ self.means + jnp.where(self.has_variances(), self.variances, 0).sum()
        return self.mean_error <= _TOLERANCE * jnp.sqrt(size)


@partial(jax.jit, static_argnames="lags")
def _results(rows: ChainMoments, counts: Array, lags: bool) -> list[Array]:
    def results(moments: ChainMoments, count: Array) -> list[Array]:
        if lags:  # The sum still lacks the last iterate.
            moments = System.after(moments, Map({("s", "e"): jnp.ones((1, 1, 1))}, {}, {}))
        last, summed = _Rounded.read(moments, "e"), _Rounded.read(moments, "s")
        n, known = jnp.maximum(count, 1), summed.has_variances()
        cov = moments.cov["s", "s"][..., 0] / n
        averages = (
            summed.mean_square() / n**2,
            jnp.where(summed.has_mean(), summed.means / n, jnp.nan),
            jnp.where(jnp.outer(known, known), (cov + cov.T) / 2, jnp.nan),
        )
        return [last.mean_square(), *(jnp.where(count > 0, x, jnp.nan) for x in averages)]

    return [x.reshape(counts.shape + x.shape[1:]) for x in jax.vmap(results)(rows, counts.ravel())]
