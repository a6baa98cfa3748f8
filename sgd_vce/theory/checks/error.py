"""The hypotheses on the error b_t."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.arrays import Array
from ...core.inputs import ROUNDING
from ...model.errors import NoError, Weights
from ...model.noise import GaussianNoise
from ...model.parts import named
from ...model.problem import Problem
from ..bounds.error_size import decay_exponent
from ..kernels.weights import weight_summary
from ..linear import is_silent, knows_covariances
from ..remainder import remainder_exponent, remainder_vanishes
from .findings import Finding, Verdict, proved, searched

_limits = partial(Finding, "weight_limits", (2,), "the weights have limits Gamma and K")
_max_weight = partial(Finding, "max_weight", (2,), "max |K_Ts| / sqrt(T) -> 0")
_remainder = partial(Finding, "remainder", (2,), "sum of delta_t = o(sqrt(T))")

_NEAR = 0.02  # how far a measured exponent may be from the true one
_SIMULATED_PATHS, _SIMULATED_STEPS = 512, 2**13


def findings(problem: Problem, centre: np.ndarray) -> Iterator[Finding]:
    error, steps = problem.error, problem.step_size.power_law()
    alpha = 0.5 if steps is None else float(steps[1])  # With no α, judge what any α needs.
    if not knows_covariances(problem.noise):  # The weights' rates do not depend on Q's value.
        problem = replace(problem, noise=GaussianNoise(1.0, np.eye(problem.q)))
    law, absent = error.power_law(), isinstance(error, NoError) and error.is_linear()
    if absent or is_silent(problem):
        beta, weights = 1.0, [_limits(Verdict.HOLDS, 0.0), _max_weight(Verdict.HOLDS)]
    elif law is not None:
        beta, weights = float(decay_exponent(*law)), _power_law(*map(float, law))
    elif error.is_linear():
        beta, weights = _measured(problem)
    else:
        detail = f"the weights of {named(error)} are not known; write it as a gain or as Weights"
        beta = _simulated_exponent(problem, centre)
        weights = [finding(Verdict.SUSPECT, detail=detail) for finding in (_limits, _max_weight)]

    exact = (absent or law is not None) and error.remainder is None
    if error.remainder is not None:
        beta = min(beta, remainder_exponent(problem))

    def exceeds(threshold: float) -> Verdict:
        return proved(beta > threshold) if exact else searched(beta <= threshold + _NEAR)

    slack = _NEAR * (not exact)
    form = f"Theorem 1 takes its t^-{beta:.3g} form" if slack < beta < 1 - slack else ""
    yield Finding("beta", (1, 2), "E|b_t|^2 <= B t^-beta, beta > 0", exceeds(0), beta, form)
    threshold = max(0.5, 2 * alpha - 1)
    statement, detail = "beta > max(1/2, 2 alpha - 1)", f"against {threshold:.4g}"
    # As in a power gain's own hypotheses, a point on the line must not pass by rounding.
    verdict = exceeds(max(threshold, 2 * alpha - 1 + ROUNDING) if beta < 1 else threshold)
    if steps is None and verdict != Verdict.VIOLATED:
        verdict, detail = Verdict.SUSPECT, "alpha is not known"
    yield Finding("beta_clt", (2,), statement, verdict, beta, detail)
    yield from weights
    vanishes = remainder_vanishes(problem, alpha)
    yield _remainder(Verdict.HOLDS if error.remainder is None else searched(not vanishes))


def _power_law(a: float, rho: float) -> list[Finding]:
    stays_stable = 0 < rho < 1 or (rho == 0 and a < 2)
    holds = a > 0.5 if rho == 1 else a > 0 and stays_stable
    if not holds:
        detail = "the first weights grow as fast as sqrt(T)"
        return [finding(Verdict.VIOLATED, detail=detail) for finding in (_limits, _max_weight)]
    square = 2 * a / (2 * a - 1) if rho == 1 else 1.0
    return [_limits(Verdict.HOLDS, square, "Gamma is this times MQM'"), _max_weight(Verdict.HOLDS)]


def _measured(problem: Problem) -> tuple[float, list[Finding]]:
    """Compare the later half of a doubling sequence of horizons with the earlier half."""
    horizons = 2 ** np.arange(3, 13 if isinstance(problem.error, Weights) else 21)
    rows = jax.device_get(weight_summary(problem, horizons))
    variances = rows.error_cov.trace(axis1=1, axis2=2)
    beta = _exponent(horizons, variances)
    if beta > 1 + 5 * _NEAR and np.isfinite(beta) and _has_settled(variances):
        detail = "not needed, as beta > 1"
        return beta, [
            finding(Verdict.NOT_REFUTED, detail=detail) for finding in (_limits, _max_weight)
        ]

    def settles(values: np.ndarray) -> bool:
        early, late = (np.ptp(half, axis=0).max() for half in np.split(values, 2))
        return late <= 0.6 * early + 1e-3 * abs(values[-1]).max()

    detail, scaled = f"at T = {horizons[-1]:,}", rows.max_weight / np.sqrt(horizons)
    early, late = (half.max() for half in np.split(scaled, 2))
    unsettled = not (settles(rows.Gamma) and settles(rows.K))
    return beta, [
        _limits(searched(unsettled), float(rows.Gamma[-1].trace()), f"the trace of Gamma {detail}"),
        _max_weight(searched(not late <= 0.8 * early), float(scaled[-1]), detail),
    ]


def _exponent(times: np.ndarray, sizes: np.ndarray) -> float:
    """Minus the slope of log size against log time, for doubling times.

    A transient spoils the early slopes, and an oscillation the late ones.
    """
    first = -3 if _has_settled(sizes) else len(times) // 3
    times, sizes = times[first:], sizes[first:]
    if not np.isfinite(sizes).all():
        return 0.0
    if not sizes[-1]:
        return np.inf
    return -float(np.polyfit(np.log(times[sizes > 0]), np.log(sizes[sizes > 0]), 1)[0])


def _has_settled(sizes: np.ndarray) -> bool:
    """Whether the last three doublings have one slope."""
    with np.errstate(all="ignore"):
        return np.ptp(np.diff(np.log2(sizes[-4:]))) < _NEAR


def _simulated_exponent(problem: Problem, centre: np.ndarray) -> float:
    """From the user's process alone, on Gaussian innovations, with θ_t about √η_t from θ*."""
    error, (p, q) = problem.error, problem.dimensions

    def path(key: Array) -> Array:
        def step(state: Array, t: Array) -> tuple[Array, Array]:
            noise_key, own_key = jax.random.split(jax.random.fold_in(key, t.astype(int)))
            eps = jax.random.normal(noise_key, (q,))
            away = jax.random.normal(jax.random.fold_in(noise_key, 1), (p,))
            theta = jnp.asarray(centre) + problem.step_size(t) ** 0.5 * away
            state, signal = error.step(state, t, eps, theta, own_key)
            return state, (error.load(signal, t, p) ** 2).sum()

        state = error.init(jnp.zeros(q), jnp.asarray(centre), jax.random.fold_in(key, 0))
        state = error.reserve(state, _SIMULATED_STEPS)
        return lax.scan(step, state, jnp.arange(1.0, _SIMULATED_STEPS + 1))[1]

    sizes = np.asarray(jax.vmap(path)(jax.random.split(jax.random.key(0), _SIMULATED_PATHS)))
    ends = 2 ** np.arange(2, _SIMULATED_STEPS.bit_length())
    return _exponent(ends, np.array([sizes[:, end // 2 : end].mean() for end in ends]))
