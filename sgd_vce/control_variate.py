"""Variance reduction: the linearised twin sees the same noise, and its moments are known.

Each estimate is the twin's exact value plus the mean difference between a path and its twin. The
coefficient is 1, not fitted, so the estimates stay unbiased and their errors are plain ones.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from .core.arrays import (
    Array,
    align_with_rows,
    cast,
    get_namespace,
    is_traced,
    jit_if_on_device,
    on_host,
    to_numpy,
    use_precision,
)
from .core.jax_internals import is_call_traced
from .engine.options import find_widest_dtype
from .engine.results import History
from .model.minimum import hessian, minimizer
from .model.objectives import Quadratic
from .model.parts import name_part
from .model.problem import Problem
from .statistics.moments import Estimate, count_freedom, root
from .theory.hypotheses import check_step
from .theory.linear import check_start
from .theory.moments import exact_moments

CORRECTED = "mse_last", "mse_average", "bias_average", "scaled_cov"


class Observed(NamedTuple):
    """What a run gave, with a row for each cell and save time."""

    errors: Array  # each path's θ − θ* and θ̄ − θ*, of shape (rows, 2, p, paths)
    history: History


def check_has_twin(problem: Any) -> None:
    """Refuse a problem whose linearised twin has no exact moments."""
    if not isinstance(problem, Problem):
        raise ValueError("control_variate needs a Problem, as a row's noise depends on θ; drop it")
    if not problem.noise.is_iid():
        raise ValueError(
            "control_variate needs noise that does not depend on θ, "
            f"not {name_part(problem.noise)}; give noise a built-in kind"
        )
    if not problem.error.is_linear():
        raise ValueError(
            f"control_variate needs a linear error, not {name_part(problem.error)}; "
            "give a gain, or Weights"
        )
    check_step("control_variate", problem, momentum=True)
    check_start(problem)


def make_linear_twin(problem: Any) -> Problem:
    """Return the problem with its objective replaced by the quadratic that fits it at θ*."""
    check_has_twin(problem)
    with on_host(), use_precision(find_widest_dtype()):
        return replace(problem, objective=Quadratic(hessian(problem), minimizer(problem)))


def compute_twin_moments(twin: Problem, times: Array, burn_in: int) -> dict[str, Array]:
    """Return the twin's exact values of the estimates in `CORRECTED`."""
    with use_precision(find_widest_dtype()):
        moments = exact_moments(twin, times, burn_in)
    exact = {name: getattr(moments, name) for name in CORRECTED}
    return exact if is_call_traced() else to_numpy(exact)


def subtract_twin(run: Observed, twin: Observed, exact: dict[str, Array], burn_in: int) -> History:
    """Return the run's history, with the estimates in `CORRECTED` replaced by the better ones."""
    history, dtype = run.history, run.errors.dtype
    with np.errstate(all="ignore"):
        averaged = (history.t - burn_in).astype(dtype)
        estimates = _correct(run, twin, cast(exact, dtype), averaged)
    return replace(history, estimates=history.estimates | estimates)


@jit_if_on_device
def _correct(run: Observed, twin: Observed, exact: dict, averaged: Array) -> dict[str, Array]:
    """Return the better estimates, and their standard errors."""
    xp = get_namespace((run, twin, exact))
    # The NaN of an average in the burn-in must not reach a gradient.
    ours, twins = xp.nan_to_num(run.errors), xp.nan_to_num(twin.errors)
    # Squares are differenced as (x − y)(x + y), which does not cancel.
    gap, total = ours - twins, ours + twins
    squares = (gap * total).sum(axis=2)
    covariance = _estimate_covariance_gap(gap[:, 1], total[:, 1])
    differences = {
        "mse_last": _estimate_mean(squares[:, 0]),
        "mse_average": _estimate_mean(squares[:, 1]),
        "bias_average": _estimate_mean(gap[:, 1]),
        "scaled_cov": Estimate(*(align_with_rows(averaged, x) * x for x in covariance)),
    }
    estimates = {}
    for name, (difference, se) in differences.items():
        plain = getattr(run.history, name)
        plain_se = getattr(run.history, f"{name}_se")
        # A twin can overshoot where the problem does not. The plain estimate then stays.
        usable = xp.isfinite(plain + getattr(twin.history, name) + exact[name])
        estimates[name] = xp.where(usable, exact[name] + difference, plain).astype(ours.dtype)
        estimates[f"{name}_se"] = xp.where(usable, se, plain_se).astype(ours.dtype)
    return estimates


def _estimate_mean(samples: Array) -> Estimate:
    """Return the mean over the paths, which are on the last axis."""
    count = samples.shape[-1]
    scale, unit = _centre_and_scale(samples)
    variance = (unit**2).sum(axis=-1) / count_freedom(count)
    return Estimate(
        samples.mean(axis=-1), align_with_rows(scale, variance) * root(variance / count)
    )


def _estimate_covariance_gap(gap: Array, total: Array) -> Estimate:
    """Return Cov(x) − Cov(y), from the `gap` x − y and the `total` x + y."""
    # With u and v for those two, centred, it is the mean of (u vᵀ + v uᵀ) / 2.
    count = gap.shape[-1]
    u_scale, u = _centre_and_scale(gap)
    v_scale, v = _centre_and_scale(total)
    mean = (u @ v.mT + v @ u.mT) / (2 * count)
    square = (u**2 @ (v**2).mT + v**2 @ (u**2).mT + 2 * (u * v) @ (u * v).mT) / (4 * count)
    scale = align_with_rows(u_scale * v_scale, mean)
    freedom = count_freedom(count)
    return Estimate(scale * mean * count / freedom, scale * root((square - mean**2) / freedom))


def _centre_and_scale(x: Array) -> tuple[Array, Array]:
    """Return each row's largest distance from a mean, and the distances in that unit.

    Their fourth powers then stay within float32's range.
    """
    centred = x - x.mean(axis=-1, keepdims=True)
    xp = get_namespace(x)
    scale = xp.maximum(xp.abs(centred).reshape(len(x), -1).max(axis=1), 1e-30)
    if is_traced(scale):
        scale = jax.lax.stop_gradient(scale)
    return scale, centred / align_with_rows(scale, x)
