import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sgd_vce as vce

from .support import CASES, assert_close, case_problem, unit_problem


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_reference_limits(case):
    assert_close(vce.limit_covariance(case_problem(case)), np.array(case["limit_covariance"]), 1e-5)
    with jax.enable_x64(True):
        limit = vce.limit_covariance(case_problem(case))
    assert_close(limit, np.array(case["limit_covariance"]), 1e-12)


def test_no_error_gives_the_usual_sandwich_at_the_solved_minimizer():
    # F' = e^θ − 2 vanishes where F'' = 2.
    objective = vce.Objective(lambda theta: jnp.exp(theta) - 2 * theta)
    problem = unit_problem(
        objective=objective, noise=vce.GaussianNoise(3, 1, 1), error=vce.NoError()
    )
    assert vce.limit_covariance(problem) == pytest.approx(3 / 4)


@pytest.mark.compat
def test_jit_vmap_and_grad():
    def limit(c):
        return vce.limit_covariance(unit_problem(error=vce.HarmonicGain(c)))[0, 0]

    c = jnp.array([0.3, 0.75, 2.0])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(limit)))(c)
    assert_close(values, np.where(c > 0.5, 1 + 2 * c / (2 * c - 1), np.nan))
    assert_close(slopes, np.where(c > 0.5, -2 / (2 * c - 1) ** 2, np.nan))


def test_custom_weights_need_their_limits():
    problem = unit_problem(
        noise=vce.GaussianNoise(1, 1, 0.5), error=vce.Weights(lambda t, s: 1 / t)
    )
    assert vce.limit_covariance(problem, Gamma=2, K=1) == pytest.approx(4)
    with pytest.raises(vce.HypothesisError, match="give Gamma and K"):
        vce.limit_covariance(problem)
    with pytest.raises(ValueError, match="give both"):
        vce.limit_covariance(problem, Gamma=2)


@pytest.mark.parametrize("remainder", [lambda t: 5 / t, lambda t: jnp.cos(t) * t**-0.4])
def test_a_negligible_remainder_leaves_the_limit(remainder):
    problem = unit_problem(error=vce.RunningMean(remainder=remainder))
    assert vce.limit_covariance(problem) == pytest.approx(3)


@pytest.mark.parametrize(
    ("parts", "hypothesis"),
    [
        ({"step_size": vce.StepSize(1, 0.5)}, "1/2 < alpha < 1"),
        ({"step_size": vce.StepSize(1, 1)}, "1/2 < alpha < 1"),
        ({"error": vce.HarmonicGain(0.5)}, "c > 1/2"),
        ({"error": vce.PowerGain(1, 1)}, "1/2 < rho < 1"),
        ({"error": vce.PowerGain(1, 0.7), "step_size": vce.StepSize(1, 0.85)}, "rho > 2 alpha - 1"),
        ({"objective": vce.Quadratic([[1, 1], [1, 1]])}, "positive definite Hessian"),
        ({"error": vce.RunningMean(remainder=lambda t: t**-0.5)}, "remainder"),
        ({"objective": vce.Objective(lambda x: (x - 1) ** 4)}, "positive definite Hessian"),
        ({"error": vce.RunningMean(remainder=lambda t: 1 / t + t**-0.5)}, "remainder"),
        ({"error": vce.RunningMean(remainder=lambda t: 100 / t + 1e-4)}, "remainder"),
        ({"error": vce.CustomGain(lambda t: 1 / t)}, "give Gamma and K"),
        ({"noise": vce.SampledNoise(lambda key, t, theta: (theta, theta))}, "give it S, Q and C0"),
    ],
)
def test_a_violated_hypothesis_is_named(parts, hypothesis):
    with pytest.raises(vce.HypothesisError, match=hypothesis):
        vce.limit_covariance(unit_problem(**parts))
