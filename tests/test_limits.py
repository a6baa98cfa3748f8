import itertools
from contextlib import nullcontext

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


REMAINDERS = {
    "harmonic": (lambda t: 5 / t, True),
    "just fast enough": (lambda t: t**-0.51, True),
    "a logarithm faster": (lambda t: t**-0.5 / jnp.log(t + 1), True),
    "late to begin": (lambda t: jnp.log(t) * (t + 1e12) ** -0.52, True),
    "one that ends": (lambda t: jnp.exp(-t), True),
    "a quick oscillation": (lambda t: jnp.cos(t) * t**-0.4 + 100 / t, True),
    "a slow oscillation": (lambda t: jnp.sin(t / 1000) * t**-0.4, True),
    "a root": (lambda t: t**-0.5, False),
    "a hidden root": (lambda t: 1e-6 * t**-0.5 + 1e6 * t**-0.7, False),
    "a hidden constant": (lambda t: 100 / t + 1e-12, False),
    "a root that cancels in floats": (lambda t: jnp.sqrt(t + 1) - jnp.sqrt(t), False),
    "a root under an oscillation": (lambda t: jnp.cos(t) * t**-0.4 + t**-0.5 / 100, False),
    "an oscillation in log t": (lambda t: jnp.cos(jnp.log(t)) * t**-0.5, False),
    "a large oscillation": (lambda t: jnp.cos(t) * t**-0.25 + 1e6 / t, False),
    "a root in one entry": (lambda t: jnp.stack([jnp.cos(t) * t**-0.3, t**-0.5]), False),
}


@pytest.mark.parametrize("name", REMAINDERS)
def test_the_limit_and_the_checks_judge_a_remainder_alike(name):
    remainder, is_negligible = REMAINDERS[name]
    problem = unit_problem(error=vce.RunningMean(remainder=remainder), theta1=np.zeros(2))
    verdict = vce.check_assumptions(problem).theorem2
    assert verdict == ("not refuted" if is_negligible else "suspect")
    if is_negligible:
        assert_close(vce.limit_covariance(problem), 3 * np.eye(2))
    else:
        with pytest.raises(vce.HypothesisError, match="remainder"):
            vce.limit_covariance(problem)


@pytest.mark.parametrize("alpha", [0.55, 0.85])
def test_the_limit_and_the_checks_judge_a_gain_alike(alpha):
    numbers = itertools.product([0, 0.5, 0.8, 2], [0, 0.5, 0.6, 0.7, 0.7 + 1e-8, 0.9, 1, 1.1])
    gains = [vce.PowerGain(a, rho) for a, rho in numbers]
    for gain in *gains, *map(vce.HarmonicGain, [0, 0.3, 0.5, 0.6]):
        problem = unit_problem(error=gain, step_size=vce.StepSize(1, alpha))
        holds = vce.check_assumptions(problem).theorem2 == "holds"
        with nullcontext() if holds else pytest.raises(vce.HypothesisError):
            vce.limit_covariance(problem)


@pytest.mark.parametrize(
    ("error", "limit"),
    [
        (vce.PowerGain(1, 1), 4),
        (vce.PowerGain(2, 1), 10 / 3),
        (vce.HarmonicGain(0), 1),
        (vce.HarmonicGain(0.3, loading=0), 1),
    ],
    ids=["the running mean", "a harmonic gain", "no gain", "no loading"],
)
def test_a_gain_in_another_guise_has_its_limit(error, limit):
    problem = unit_problem(noise=vce.GaussianNoise(1, 1, 0.5), error=error)
    assert vce.check_assumptions(problem).theorem2 == "holds"
    assert vce.limit_covariance(problem) == pytest.approx(limit)
    assert vce.exact_moments(problem, 1e15).scaled_cov == pytest.approx(limit, rel=1e-5)


@pytest.mark.parametrize(
    ("parts", "hypothesis"),
    [
        ({"step_size": vce.StepSize(1, 0.5)}, "1/2 < alpha < 1"),
        ({"step_size": vce.StepSize(1, 1)}, "1/2 < alpha < 1"),
        ({"error": vce.HarmonicGain(0.5)}, "c > 1/2"),
        ({"error": vce.PowerGain(0.5, 1)}, "rho = 1 with a > 1/2"),
        ({"error": vce.HarmonicGain(0, initial=1)}, "c > 1/2"),
        ({"error": vce.PowerGain(1, 0.7), "step_size": vce.StepSize(1, 0.85)}, "rho > 2 alpha - 1"),
        ({"objective": vce.Quadratic([[1, 1], [1, 1]])}, "positive definite Hessian"),
        ({"objective": vce.Objective(lambda x: (x - 1) ** 4)}, "positive definite Hessian"),
        ({"error": vce.CustomGain(lambda t: 1 / t)}, "give Gamma and K"),
        ({"noise": vce.SampledNoise(lambda key, t, theta: (theta, theta))}, "give it S, Q and C0"),
    ],
)
def test_a_violated_hypothesis_is_named(parts, hypothesis):
    with pytest.raises(vce.HypothesisError, match=hypothesis):
        vce.limit_covariance(unit_problem(**parts))
