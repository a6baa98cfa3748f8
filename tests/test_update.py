"""The update rule, against arithmetic by hand and against a plain loop on the same noise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

import sgd_vce as vce

from . import plain
from .support import KEY, assert_close, blocks, random_covariance, unit_problem

P, Q, STEPS, PATHS, D, ALPHA = 3, 2, 301, 5, 0.7, 0.62
rng = np.random.default_rng(0)
H, JOINT = random_covariance(rng, P), random_covariance(rng, P + Q)
LOADING, THETA1, CENTRE = rng.normal(size=(P, Q)), rng.normal(size=P), rng.normal(size=P)
X, Y = rng.normal(size=(40, P)), rng.integers(2, size=40)
XI, EPS = plain.innovations(0, JOINT, P, STEPS, PATHS)
T = np.arange(1.0, STEPS + 1)[:, None, None]


def simulate(objective, error, **options):
    noise = vce.GaussianNoise(*blocks(JOINT, P))
    problem = vce.Problem(objective, noise, error, vce.StepSize(D, ALPHA), THETA1)
    return vce.simulate(problem, KEY, STEPS, PATHS, **options)


def test_three_steps_by_hand():
    # ξ_t = 10t, ε_t = t², η_t = 1/(4t), ∇F = 2(θ − 1), and b = 1, 5/2, 14/3, 15/2.
    # θ_2 = 3 − (4 + 20 + 1)/4 = −13/4
    # θ_3 = −13/4 − (−17/2 + 30 + 5/2)/8 = −25/4
    # θ_4 = −25/4 − (−29/2 + 40 + 14/3)/12 = −631/72
    problem = unit_problem(
        objective=vce.Quadratic(2.0, minimizer=1.0),
        noise=vce.SampledNoise(lambda key, t, theta: (10 * t, t**2)),
        step_size=vce.StepSize(0.25, 1.0),
        theta1=3.0,
    )
    run = vce.simulate(problem, KEY, 4, 2, save_at=[1, 2, 3], trajectories=1)
    thetas = np.array([3, -13 / 4, -25 / 4, -631 / 72])
    assert_close(run.trajectories.last[0, :, 0], thetas, 1e-6)
    assert_close(run.trajectories.average[0, :, 0], thetas.cumsum() / [1, 2, 3, 4], 1e-6)
    assert_close(run.history.mse_last, (thetas - 1) ** 2, 1e-6)
    assert_close(run.history.mse_error, np.array([1, 5 / 2, 14 / 3, 15 / 2]) ** 2, 1e-6)
    assert_close(run.bias_average[0], thetas.mean() - 1, 1e-6)


def quartic(theta):
    return theta @ H @ theta / 2 + ((theta - CENTRE) ** 4).sum() / 200


def quartic_gradient(theta):
    return theta @ H + (theta - CENTRE) ** 3 / 50


OBJECTIVES = {
    "quadratic": (vce.Quadratic(H, CENTRE), lambda x: (x - CENTRE) @ H),
    "log cosh": (
        vce.LogCosh(H, CENTRE, weight=0.5),
        lambda x: (x - CENTRE) @ H + np.tanh(x - CENTRE) / 2,
    ),
    "logistic": (vce.RidgeLogistic(X, Y, 0.3), lambda x: (expit(x @ X.T) - Y) @ X / 40 + 0.3 * x),
    "autodiff": (vce.Objective(quartic), quartic_gradient),
    "given gradient": (vce.Objective(quartic, quartic_gradient), quartic_gradient),
}


def matrix_weight(t, s):
    return (LOADING + jnp.sin(s) * np.eye(P, Q)) / (t + s)


def weighted_sums():
    s = T.ravel()
    weights = (LOADING + np.sin(s)[:, None, None] * np.eye(P, Q)) / (s[:, None] + s)[
        ..., None, None
    ]
    return np.einsum("ts,tspq,snq->tnp", np.tri(STEPS), weights, EPS)


def remainder(t):
    return CENTRE / t


ERRORS = {
    "none": (vce.NoError(), 0 * XI),
    "remainder alone": (vce.NoError(remainder=remainder), 0 * XI + CENTRE / T),
    "running mean": (vce.RunningMean(loading=LOADING), EPS.cumsum(0) / T @ LOADING.T),
    "harmonic": (
        vce.HarmonicGain(2.5, initial=[1, -2], loading=LOADING, remainder=remainder),
        plain.tracked(EPS, lambda t: 2.5 / t, z=np.array([1, -2])) @ LOADING.T + CENTRE / T,
    ),
    "power": (
        vce.PowerGain(0.6, 0.7, loading=LOADING),
        plain.tracked(EPS, lambda t: 0.6 * t**-0.7 if t > 1 else 1) @ LOADING.T,
    ),
    "custom": (
        vce.CustomGain(lambda t: t**-0.75, lambda t: 2 + jnp.sin(jnp.log(t)), loading=LOADING),
        (2 + np.sin(np.log(T))) * plain.tracked(EPS, lambda t: t**-0.75) @ LOADING.T,
    ),
    "scalar weights": (
        vce.Weights(lambda t, s: 2 * s / (t * (t + 1)), loading=LOADING),
        (2 * T * EPS).cumsum(0) / (T * (T + 1)) @ LOADING.T,
    ),
    "matrix weights": (vce.Weights(matrix_weight), weighted_sums()),
}


# Each pair is a program to compile, and neither part sees the other. So each part comes up once.
@pytest.mark.parametrize(
    ("objective_name", "error_name", "burn_in"),
    [
        ("quadratic", "none", 0),
        ("quadratic", "harmonic", 37),
        ("quadratic", "scalar weights", 0),
        ("log cosh", "power", 37),
        pytest.param("quadratic", "matrix weights", 0, marks=pytest.mark.slow),
        pytest.param("logistic", "custom", 37, marks=pytest.mark.slow),
        pytest.param("autodiff", "running mean", 37, marks=pytest.mark.slow),
        pytest.param("given gradient", "remainder alone", 37, marks=pytest.mark.slow),
    ],
)
def test_objectives_and_errors_match_a_plain_loop(objective_name, error_name, burn_in):
    objective, gradient = OBJECTIVES[objective_name]
    error, b = ERRORS[error_name]
    run = simulate(objective, error, burn_in=burn_in)
    thetas = plain.iterates(gradient, THETA1, D, ALPHA, XI, b)
    assert_close((run.last, run.average), (thetas[-1], thetas[burn_in:].mean(0)))
    assert_close(run.mse_error, (b[-1] ** 2).sum(1).mean())
    assert np.allclose(run.error_sum_cov, np.cov(b.sum(0).T) / STEPS, rtol=1e-4, atol=1e-9)


def test_a_large_dimension_matches_a_plain_loop():
    rng = np.random.default_rng(1)
    H, joint = random_covariance(rng, 17), random_covariance(rng, 34)
    problem = unit_problem(objective=vce.Quadratic(H), noise=vce.GaussianNoise(*blocks(joint, 17)))
    run = vce.simulate(problem, jax.random.key(5), STEPS, 3)
    xi, eps = plain.innovations(5, joint, 17, STEPS, 3)
    assert_close(run.last, plain.iterates(lambda x: x @ H, 0.0, 1, 0.6, xi, eps.cumsum(0) / T)[-1])


def test_a_users_error_sees_the_current_iterate_and_innovation():
    class Feedback(vce.ErrorProcess):
        strength: float

        def init(self, eps, theta, key):
            return {"previous": theta, "count": 0}

        def step(self, state, t, eps, theta, key):
            b = self.strength * (theta - state["previous"]) + eps.sum() / (state["count"] + t)
            return {"previous": theta, "count": state["count"] + 1}, b

    theta = previous = np.broadcast_to(THETA1, (PATHS, P))
    for t in range(1, STEPS):
        b = 0.3 * (theta - previous) + EPS[t - 1].sum(1, keepdims=True) / (2 * t - 1)
        theta, previous = theta - D * t**-ALPHA * (theta @ H + XI[t] + b), theta
    assert_close(simulate(vce.Quadratic(H), Feedback(0.3)).last, theta)


def test_a_sampler_sees_the_iterate_that_its_xi_updates():
    noise = vce.SampledNoise(lambda key, t, theta: (theta / 2, jnp.zeros(1)))
    problem = unit_problem(noise=noise, step_size=vce.StepSize(0.1, 0.6), theta1=1.0)
    expected = np.prod(1 - 1.5 * 0.1 * np.arange(1, 20) ** -0.6)
    assert_close(vce.simulate(problem, KEY, 20, 1).last[0, 0], expected)
