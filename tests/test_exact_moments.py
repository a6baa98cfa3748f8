from dataclasses import replace
from decimal import Decimal, localcontext

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sgd_vce as vce

from . import plain
from .support import (
    CASES,
    RESULTS,
    approx,
    assert_close,
    blocks,
    case_problem,
    linear_field,
    random_covariance,
    unit_problem,
)

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_reference_moments(case):
    horizons = [exact["steps"] for exact in case["at"]]
    moments = vce.exact_moments(case_problem(case), horizons, case["problem"].get("burn_in", 0))
    assert not moments.linearised
    for name in RESULTS:
        np.testing.assert_allclose(getattr(moments, name), [at[name] for at in case["at"]], 1e-10)


P, Q, T, BURN_IN = 3, 2, 40, 7
rng = np.random.default_rng(0)
H, JOINT, START = (random_covariance(rng, size) for size in (P, P + Q, P))
M, MEAN, DELTA = rng.normal(size=(P, Q)), rng.normal(size=P), rng.normal(size=P)
times = np.arange(1.0, T + 1)[:, None, None]
options = {"loading": M, "remainder": lambda t: DELTA / t}
ERRORS = {
    "custom gain": (
        vce.CustomGain(lambda t: 1.5 / t, jnp.cos, initial=[1, -2], **options),
        lambda eps: np.cos(times) * plain.tracked(eps, lambda t: 1.5 / t, np.array([1, -2])) @ M.T,
    ),
    "scalar weights": (
        vce.Weights(lambda t, s: s / t**2, **options),
        lambda eps: (times * eps).cumsum(0) / times**2 @ M.T,
    ),
    "matrix weights": (
        vce.Weights(lambda t, s: jnp.sin(M * s) / t, remainder=options["remainder"]),
        lambda eps: (eps @ np.sin(M * times).mT).cumsum(0) / times,
    ),
    "none": (vce.NoError(remainder=options["remainder"]), lambda eps: 0 * eps @ M.T),
}


@pytest.mark.parametrize(
    ("name", "beta"),
    [*((name, 0) for name in ERRORS), ("custom gain", 0.7), ("scalar weights", 0.7)],
)
def test_against_the_response_to_each_innovation(name, beta):
    """Path 0 has no noise. Each other path has one unit impulse, in the start or the noise."""
    error, signal = ERRORS[name]
    impulses = np.eye(1 + P + T * (P + Q))[:, 1:]
    theta1 = MEAN + impulses[:, :P] @ np.linalg.cholesky(START).T
    noise = impulses[:, P:].reshape(-1, T, P + Q).swapaxes(0, 1) @ np.linalg.cholesky(JOINT).T
    b = signal(noise[..., P:]) + DELTA / times
    # With momentum, the step has an offset too, and the mean field is not a gradient.
    field, offset = H + beta * np.tri(P, k=-1), 5 * beta
    thetas = plain.iterates(
        lambda x: x @ field.T, theta1, 0.7, 0.62, noise[..., :P], b, beta, offset
    )

    parts = vce.GaussianNoise(*blocks(JOINT, P)), error, vce.StepSize(0.7, 0.62, offset)
    method = vce.Momentum(beta) if beta else None
    problem = vce.Problem(
        linear_field(field), *parts, vce.GaussianStart(MEAN, START), method=method
    )
    moments = vce.exact_moments(problem, [T, 5, 19], BURN_IN)
    for row, t in [(0, T), (2, 19)]:
        last, average = thetas[t - 1], thetas[BURN_IN:t].mean(0)
        mses = [x[0] @ x[0] + ((x[1:] - x[0]) ** 2).sum() for x in (last, average)]
        cov = (t - BURN_IN) * (average[1:] - average[0]).T @ (average[1:] - average[0])
        assert_close([getattr(moments, n)[row] for n in RESULTS], [*mses, average[0], cov], 1e-11)
    assert np.isnan(moments.mse_average[1])
    assert np.isfinite(moments.mse_last[1])


@pytest.mark.slow
@pytest.mark.parametrize("C0", [0.0, 1.0])
def test_gradients_at_repeated_eigenvalues_and_a_singular_covariance(C0):
    noise = vce.GaussianNoise(np.eye(2), np.eye(2), C0 * np.eye(2))
    problem = unit_problem(
        objective=vce.Quadratic(np.eye(2)), noise=noise, error=vce.HarmonicGain(2)
    )

    @jax.jit
    def mse(problem):
        return vce.exact_moments(problem, 300).mse_average

    slopes = jax.grad(mse)(problem)
    chex.assert_tree_all_finite(slopes)
    above, below = (jax.tree.map(lambda x, h=h: x * (1 + h), problem) for h in (1e-6, -1e-6))
    along = sum(jax.tree.leaves(jax.tree.map(jnp.vdot, slopes, problem)))
    assert along == approx((mse(above) - mse(below)) / 2e-6, rel=1e-6)


@pytest.mark.slow
def test_a_gradient_at_a_million_steps_needs_little_memory():
    problem = unit_problem(objective=vce.Quadratic(np.eye(4)))
    slope = jax.jit(jax.grad(lambda problem: vce.exact_moments(problem, 10**6).mse_average))
    assert slope.lower(problem).compile().memory_analysis().temp_size_in_bytes < 50e6


def test_moments_approach_the_limit():
    problem = case_problem(CASES[6])
    cov = vce.exact_moments(problem, [10**4, 10**5, 10**6]).scaled_cov
    gaps = abs(np.asarray(cov) - np.asarray(vce.limit_covariance(problem))).max(axis=(1, 2))
    # The leading correction is of order T^(α − 1).
    assert gaps[1:] / gaps[:-1] == approx([10**-0.38] * 2, rel=0.15)


def test_another_objective_is_linearised_and_labelled():
    problem = unit_problem(objective=vce.LogCosh(1.0, minimizer=2.0))
    moments = vce.exact_moments(problem, 50)
    twin = vce.exact_moments(replace(problem, objective=vce.Quadratic(2.0, 2.0)), 50)
    assert (moments.linearised, twin.linearised) == (True, False)
    assert_close(jax.tree.leaves(moments), jax.tree.leaves(twin), 1e-12)


@pytest.mark.parametrize("error", [vce.RunningMean(), vce.Weights(lambda t, s: 1 / t)])
@pytest.mark.optimized
def test_an_average_that_is_all_rounding_is_nan(error):
    def mse(D):
        problem = unit_problem(error=error, step_size=vce.StepSize(D, 0.6), theta1=1)
        return vce.exact_moments(problem, 1000).mse_average

    assert np.isnan(mse(22))
    assert mse(10) == approx(0.003016087, rel=1e-6)


def in_decimals(H, c, D, beta, theta1, steps, burn_in=0):
    """The four results for p = S = Q = 1 and α = 0.6, from each innovation's weight."""

    def moments(is_counted):
        of_theta, of_m, of_z, variance = Decimal(1), 0, 0, 0
        for t in range(steps - 1, 0, -1):
            of_m -= D * Decimal(t) ** Decimal("-0.6") * of_theta
            xi, eps = (1 - beta) * of_m, c / (t + 1) * of_z
            of_theta += H * xi + is_counted(t)
            of_m, of_z, variance = beta * of_m, of_z - eps + xi, variance + xi**2 + eps**2
        return float(of_theta) * theta1, float(variance + (c * of_z) ** 2)

    with localcontext(prec=80):
        H, c, D, beta = map(Decimal, (H, c, D, beta))
        (last, of_last), (total, of_total) = moments(lambda t: 0), moments(lambda t: t > burn_in)
    n = steps - burn_in
    return np.array([last**2 + of_last, (total**2 + of_total) / n**2, total / n, of_total / n])


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("H", "c", "D", "beta", "theta1", "burn_in", "answered"),
    [
        # A flat F never forgets the gain's swing, whose variance is 1e19 times the rest at c = 35.
        (1e-3, 10.5, 1, 0, 0, 100, RESULTS),
        (1e-3, 20.5, 1, 0, 0, 100, RESULTS),
        (1e-3, 30.5, 1, 0, 0, 100, ["bias_average"]),
        (1e-3, 40.5, 1, 0, 0, 100, ["bias_average"]),
        # A steep one does, and a burn-in leaves it out.
        (1, 40.5, 2, 0, 1, 100, RESULTS),
        # A far start's bias outweighs the rounding in the MSE, but not in the covariance.
        (1, 35, 0.03, 0, 1e5, 0, ["mse_last", "mse_average", "bias_average"]),
        # Momentum swings further than θ does.
        (1, 22, 0.01, 0.95, 1, 0, RESULTS),
        (1, 35, 0.01, 0.95, 1, 0, ["bias_average"]),
        # The steps overshoot so far that the mean is lost too.
        (1, 1, 30, 0, 1, 0, ["mse_last"]),
    ],
)
def test_each_moment_is_right_unless_rounding_swamps_it(H, c, D, beta, theta1, burn_in, answered):
    parts = vce.GaussianNoise(), vce.HarmonicGain(c), vce.StepSize(D, 0.6), theta1
    problem = vce.Problem(vce.Quadratic(H), *parts, method=vce.Momentum(beta))
    moments = vce.exact_moments(problem, 200, burn_in)
    ours = np.array([getattr(moments, name).item() for name in RESULTS])
    expected = in_decimals(H, c, D, beta, theta1, 200, burn_in)
    np.testing.assert_allclose(ours, np.where(np.isin(RESULTS, answered), expected, np.nan), 1e-5)


def test_a_swamped_variance_does_not_hide_behind_a_larger_one():
    def cov(H):
        problem = unit_problem(objective=vce.Quadratic(H), step_size=vce.StepSize(16, 0.6))
        return np.asarray(vce.exact_moments(problem, 200).scaled_cov)

    flat = in_decimals(1e-6, 1, 16, 0, 0, 200)[3]
    np.testing.assert_allclose(cov(np.diag([1, 1e-6])), [[np.nan, np.nan], [np.nan, flat]], 1e-9)


def test_ringing_momentum_gives_the_same_moments_in_any_basis():
    axes, curvatures = np.array([[0.6, 0.8], [-0.8, 0.6]]), np.array([1, 0.1])
    parts = {"step_size": vce.StepSize(600, 0.6), "method": vce.Momentum(0.99)}
    problem = unit_problem(objective=vce.Quadratic(axes * curvatures @ axes.T), **parts)
    variances = [in_decimals(H, 1, 600, 0.99, 0, 400)[3] for H in curvatures]
    assert_close(vce.exact_moments(problem, 400).scaled_cov, axes * variances @ axes.T, 1e-8)


def test_unknown_moments_are_refused():
    with pytest.raises(vce.HypothesisError, match="state them as a GaussianStart"):
        vce.exact_moments(unit_problem(theta1=jax.random.normal), 10)
