"""Monte Carlo estimates against exact values, within their standard errors."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import sgd_vce as vce

from .support import CASES, KEY, RESULTS, assert_within_error, case_problem, unit_problem


def check(problem, case, exact, paths):
    run = vce.simulate(problem, KEY, exact["steps"], paths, case["problem"].get("burn_in", 0))
    for name in RESULTS:
        assert_within_error(getattr(run, name), getattr(run, f"{name}_se"), exact[name], name)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
@pytest.mark.optimized
def test_exact_moments(case):
    for exact in case["at"]:
        check(case_problem(case), case, exact, paths=4096 if exact["steps"] > 2000 else 2**16)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [vce.RademacherNoise, partial(vce.StudentTNoise, df=9)])
@pytest.mark.optimized
def test_other_noise_has_the_same_second_moments(noise):
    case = CASES[6]
    check(case_problem(case, noise), case, case["at"][0], paths=2**16)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_sampler_gets_fresh_keys(dtype):
    def opposite(key, t, theta):
        xi = jax.random.normal(key, (1,))
        return xi, -xi

    (case,) = (case for case in CASES if case["name"] == "singular: xi = -eps")
    run = vce.simulate(unit_problem(noise=vce.SampledNoise(opposite)), KEY, 4, 2**16, dtype=dtype)
    for name in RESULTS:
        assert_within_error(getattr(run, name), getattr(run, f"{name}_se"), case["at"][1][name])


def test_an_error_has_randomness_of_its_own():
    class Own(vce.ErrorProcess):
        def init(self, eps, theta, key):
            return jax.random.normal(key, (1,))

        def step(self, state, t, eps, theta, key):
            return state, state + eps + jax.random.normal(key, (1,))

    def sampler(key, t, theta):
        return jnp.zeros(1), jax.random.normal(key, (1,))

    problem = unit_problem(error=Own(), noise=vce.SampledNoise(sampler))
    run = vce.simulate(problem, KEY, 10, 2**15)
    assert_within_error(run.mse_error, run.mse_error_se, 3)
    assert_within_error(run.error_sum_cov, run.error_sum_cov_se, 10 + 2)


@pytest.mark.optimized
def test_a_running_means_error_has_its_exact_variances():
    history = vce.simulate(unit_problem(), KEY, 1000, 2**15).history
    t = np.asarray(history.t, int)
    harmonic = np.cumsum(1 / np.arange(1, 1001))[t - 1]
    assert_within_error(history.mse_error, history.mse_error_se, 1 / t)
    variance, se = history.error_sum_cov.ravel(), history.error_sum_cov_se.ravel()
    assert_within_error(variance, se, 2 - harmonic / t)


@pytest.mark.parametrize(
    ("theta1", "mean", "cov"),
    [
        (vce.GaussianStart([1, -1], [[2, 1], [1, 1]]), [1, -1], [[2, 1], [1, 1]]),
        (lambda key: jax.random.uniform(key, (2,)), [0.5, 0.5], np.eye(2) / 12),
    ],
)
def test_a_random_start_is_independent_of_the_noise(theta1, mean, cov):
    problem = unit_problem(theta1=theta1, step_size=vce.StepSize(0.5, 0.6))
    history = vce.simulate(problem, KEY, 2, 2**15).history
    assert_within_error(history.bias_average[0], history.bias_average_se[0], mean)
    assert_within_error(history.scaled_cov[0], history.scaled_cov_se[0], cov)
    # (θ_1 + θ_2) / 2 = 3θ_1/4 − (ξ_2 + ε_1)/4
    expected = 2 * (9 * np.array(cov) + 2 * np.eye(2)) / 16
    assert_within_error(history.scaled_cov[1], history.scaled_cov_se[1], expected)


@pytest.mark.slow
@pytest.mark.optimized
def test_standard_errors_match_the_spread_over_keys():
    problem, repeats = case_problem(CASES[6], partial(vce.StudentTNoise, df=12)), 2000

    def estimates(key):
        run = vce.simulate(problem, key, 5, 256)
        return [(getattr(run, name), getattr(run, f"{name}_se")) for name in RESULTS]

    for values, errors in jax.device_get(jax.vmap(estimates)(jax.random.split(KEY, repeats))):
        gaps = (values - values.mean(0)) ** 2 - errors**2
        assert_within_error(gaps.mean(0), stats.sem(gaps), 0)
