"""Variance reduction: the linearised twin sees the same noise, and its moments are known.

Each estimate is the twin's exact value plus the mean difference between a path and its twin. The
coefficient is 1, not fitted, so the estimates stay unbiased and their errors are plain ones.
"""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .core.arrays import Array, to_numpy
from .core.dtypes import FLOAT64, cast, default_dtype, on_host, precision
from .core.unstable import under_transformation
from .engine.results import History, Run, Trajectories
from .model.minimum import hessian, minimizer
from .model.objectives import Quadratic
from .model.parts import named
from .model.problem import Problem
from .theory.hypotheses import check_step
from .theory.linear import check_start, root
from .theory.moments.exact import ExactMoments, exact_moments


class Observed(NamedTuple):
    history: History
    trajectories: Trajectories  # of every path


def check_linearisable(problem: Any) -> None:
    if not isinstance(problem, Problem):
        raise ValueError("control_variate needs a Problem, as a row's noise depends on θ; drop it")
    if not problem.noise.is_iid():
        raise ValueError(
            f"control_variate needs noise that does not depend on θ, not {named(problem.noise)}; "
            "give noise a built-in kind"
        )
    if not problem.error.is_linear():
        raise ValueError(
            f"control_variate needs a linear error, not {named(problem.error)}; "
            "give a gain, or Weights"
        )
    check_step("control_variate", problem, momentum=True)
    check_start(problem)


def linearised_twin(problem: Any) -> Problem:
    check_linearisable(problem)
    with on_host(), _widest_precision():
        return replace(problem, objective=Quadratic(hessian(problem), minimizer(problem)))


def known_moments(twin: Problem, times: np.ndarray, burn_in: int) -> ExactMoments:
    with _widest_precision():
        exact = exact_moments(twin, times, burn_in)
    return exact if under_transformation() else to_numpy(exact)


def _widest_precision() -> AbstractContextManager:
    return precision(default_dtype() if under_transformation() else FLOAT64)


def corrected(run: Run, twin: Run, exact: ExactMoments, trajectories: int) -> Run:
    """Both runs have kept every θ − θ*. The result keeps as many as were asked for."""
    ours, twins = (Observed(each.history, each.trajectories) for each in (run, twin))
    origin = np.zeros(run.state.dynamics.p, run.state.dynamics.dtype)
    history = corrected_history(ours, twins, exact, origin, run.state.burn_in)
    kept = jax.tree.map(lambda paths: paths[:trajectories], run.trajectories)
    return replace(run, history=history, trajectories=kept)


def corrected_history(
    ours: Observed, twins: Observed, exact: ExactMoments, centre: Array, burn_in: int
) -> History:
    dtype, history = centre.dtype, ours.history
    with precision(dtype), np.errstate(over="ignore"):
        exact, averaged = cast(exact, dtype), (history.t - burn_in).astype(dtype)
        estimates = _estimates(ours, twins, exact, averaged, centre)
    if dtype.itemsize > default_dtype().itemsize:
        estimates = to_numpy(estimates)
    return replace(history, estimates=history.estimates | estimates)


@jax.jit
def _estimates(
    run: Observed, twin: Observed, exact: ExactMoments, averaged: Array, centre: Array
) -> dict[str, Array]:
    def at_time(run: Observed, twin: Observed, exact: ExactMoments, n: Array) -> dict:
        # The NaN of an average in the burn-in must not reach a gradient.
        ours, twins = jax.tree.map(jnp.nan_to_num, (run.trajectories, twin.trajectories))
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
            # A twin can overshoot where the problem does not. The plain estimate then stays.
            plain, twins_own, known = (getattr(x, name) for x in (run.history, twin.history, exact))
            usable = jnp.isfinite(plain + twins_own + known)
            estimates[name] = jnp.where(usable, known + difference, plain)
            estimates[f"{name}_se"] = jnp.where(usable, se, getattr(run.history, f"{name}_se"))
        return estimates

    times: Any = Observed(0, 1)  # type: ignore[arg-type]
    return jax.vmap(at_time, (times, times, 0, 0))(run, twin, exact, averaged)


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
