"""Variance reduction: the linearised twin sees the same noise, and its moments are known.

Each estimate is the twin's exact value plus the mean difference between a path and its twin. The
coefficient is 1, not fitted, so the estimates stay unbiased and their errors are plain ones.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from .engine.results import Run
from .model.arrays import Array, default_dtype, precision, to_numpy, under_transformation
from .model.minimum import hessian, minimizer
from .model.noise import IndependentNoise
from .model.objectives import Quadratic
from .model.problem import Problem
from .theory.float64 import FLOAT64
from .theory.linear import Innovations, check_start, root
from .theory.moments import ExactMoments, exact_moments


def linearised_twin(
    problem: Problem, times: np.ndarray, burn_in: int
) -> tuple[Problem, ExactMoments]:
    if not isinstance(problem.noise, IndependentNoise):
        raise ValueError(
            "control_variate needs noise that does not depend on θ; give noise a built-in kind"
        )
    check_start(problem)
    with precision(default_dtype() if under_transformation() else FLOAT64):
        Innovations.of(problem)  # It refuses an error that is not linear.
        twin = replace(problem, objective=Quadratic(hessian(problem), minimizer(problem)))
        exact = exact_moments(twin, times, burn_in)
    return twin, exact if under_transformation() else to_numpy(exact)


def corrected(run: Run, twin: Run, exact: ExactMoments, trajectories: int) -> Run:
    """Both runs have kept every trajectory. The result keeps as many as were asked for."""
    dtype, history = run.state.dynamics.dtype, run.history
    with precision(dtype):
        estimates = _estimates(
            run.trajectories,
            twin.trajectories,
            run.state.dynamics.minimizer,
            exact,
            (history.t - run.state.burn_in).astype(dtype),
            history.diverged + twin.history.diverged,
        )
    if dtype.itemsize > default_dtype().itemsize:
        estimates = to_numpy(estimates)
    kept = jax.tree.map(lambda paths: paths[:trajectories], run.trajectories)
    return replace(run, history=replace(history, **estimates), trajectories=kept)


@jax.jit
def _estimates(
    ours: tuple, twins: tuple, centre: Array, exact: ExactMoments, averaged: Array, diverged: Array
) -> dict[str, Array]:
    def at_time(ours: tuple, twins: tuple, exact: ExactMoments, n: Array, diverged: Array) -> dict:
        # The NaN of an average in the burn-in must not reach a gradient.
        ours, twins, exact = jax.tree.map(jnp.nan_to_num, (ours, twins, exact))
        exact = jax.tree.map(lambda x: x.astype(centre.dtype), exact)
        # Squares are differenced as (x − y)(x + y), which does not cancel.
        last_gap, average_gap = (x - y for x, y in zip(ours, twins, strict=True))
        last_sum, average_sum = (x + y - 2 * centre[None] for x, y in zip(ours, twins, strict=True))
        differences = {
            "mse_last": _mean((last_gap * last_sum).sum(axis=1)),
            "mse_average": _mean((average_gap * average_sum).sum(axis=1)),
            "bias_average": _mean(average_gap),
            "scaled_cov": [n * x for x in _covariance_gap(average_gap, average_sum)],
        }
        estimates = {}
        for name, (difference, se) in differences.items():
            defined = (diverged == 0) & ((n > 0) | (name == "mse_last"))
            estimates[name] = jnp.where(defined, getattr(exact, name) + difference, jnp.nan)
            estimates[f"{name}_se"] = jnp.where(defined, se, jnp.nan)
        return estimates

    return jax.vmap(at_time, (1, 1, 0, 0, 0))(ours, twins, exact, averaged, diverged)


def _mean(samples: Array) -> tuple[Array, Array]:
    scale, unit = _in_units(samples)
    return samples.mean(axis=0), scale * root(unit.var(axis=0, ddof=1) / len(samples))


def _covariance_gap(gap: Array, total: Array) -> tuple[Array, Array]:
    """Cov(x) − Cov(y), the mean of (u vᵀ + v uᵀ) / 2 for u = x − y and v = x + y, centred."""
    count = len(gap)
    (u_scale, u), (v_scale, v) = (
        _in_units(x - x.mean(axis=0, keepdims=True)) for x in (gap, total)
    )
    mean = (u.T @ v + v.T @ u) / (2 * count)
    square = ((u**2).T @ v**2 + (v**2).T @ u**2 + 2 * (u * v).T @ (u * v)) / (4 * count)
    freedom, scale = count - 1 or np.nan, u_scale * v_scale
    return scale * mean * count / freedom, scale * root((square - mean**2) / freedom)


def _in_units(x: Array) -> tuple[Array, Array]:
    """Scaled so that fourth powers stay within float32's range."""
    scale = jax.lax.stop_gradient(jnp.maximum(abs(x).max(), 1e-30))
    return scale, x / scale
