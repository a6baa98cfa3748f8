"""A derivative that the paths cannot give is NaN or refused, and any other is right."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgd_vce as vce
from sgd_vce.core.derivatives import find_jump
from sgd_vce.model.covariance import cholesky

from .support import KEY, assert_close, unit_problem

STEPS, PATHS = 20, 16


def run(problem, **options):
    return vce.simulate(problem, KEY, STEPS, PATHS, save_at=[], **options)


@pytest.mark.parametrize(
    ("function", "jumps"),
    [
        (lambda x: x + 0.01 * jnp.sign(x), True),
        (lambda x: 1.0 * (x > 0.3) + jnp.tanh(20 * x), True),
        (lambda x: jnp.clip(x, -0.01, 0.01), False),
        (lambda x: jnp.tanh(100 * x) + jnp.exp(5 * x), False),
        (lambda x: (x + 300) - 300, False),
    ],
)
def test_a_jump_is_told_from_a_kink_a_steep_slope_and_rounding(function, jumps):
    start, stop = np.random.default_rng(0).normal(size=(2, 64)).astype("f4")

    def along(share):
        return function(start + share * (stop - start))[:, None, None]

    assert jax.jit(lambda grain: find_jump(along, grain)[0])(1e-4 / abs(stop - start)) == jumps


def test_a_quantile_is_refused_by_name():
    def mse(D):
        rows = vce.LinearRows([1.0])
        return run(vce.DataProblem(vce.Quantile(0.5), rows, vce.StepSize(D, 0.6))).mse_last

    with pytest.raises(ValueError, match="Quantile jumps"):
        jax.jit(jax.grad(mse))(1.0)


@pytest.mark.parametrize(
    "parts",
    [
        {"objective": vce.Objective(lambda x: (x**2 / 2 + abs(x - 1) / 10).sum())},
        {"method": optax.scale_by_sign()},
    ],
    ids=list,
)
def test_a_jump_of_your_own_is_found(parts):
    with pytest.raises(ValueError, match="jumps as θ moves"):
        jax.grad(lambda D: run(unit_problem(step_size=vce.StepSize(D, 0.6), **parts)).mse_last)(1.0)


@pytest.mark.slow
def test_a_tabular_models_sparse_steps_are_no_jump():
    def move(rng, state):
        following = rng.choice(np.full(10, 0.1))
        return following, (jax.nn.one_hot(state, 10), 1.0 * state, jax.nn.one_hot(following, 10))

    def mse(D):
        rows, truth = vce.MarkovRows(0, move), np.arange(10) + 40.5
        return run(vce.DataProblem(vce.TD(0.9), rows, vce.StepSize(D, 0.6), truth=truth)).mse_last

    assert_close(jax.jacfwd(mse)(0.5), (mse(0.55) - mse(0.45)) / 0.1, 1e-2)


@pytest.mark.slow
def test_only_the_numbers_and_results_that_jump_lose_their_derivatives(x64):
    """The Huber loss has kinks, the row a coin, and the statistic an indicator."""
    model = vce.PlugInModel(loss=lambda theta, nu, x: optax.huber_loss(theta, x, delta=0.5).sum())

    def results(numbers):
        D, chance = numbers
        rows = vce.SampledRows(lambda rng: rng.normal(1) + (rng.uniform() < chance))
        problem = vce.DataProblem(model, rows, vce.StepSize(D, 0.6), truth=0.5)
        means = run(problem, statistic=lambda x: (abs(x.theta[0]), x.theta[0] > 0.5)).statistic
        return jnp.stack(means)

    (in_D, in_chance), evaluate = jax.jit(jax.jacrev(results))((1.0, 0.5)), jax.jit(results)
    difference = (evaluate((1 + 1e-7, 0.5)) - evaluate((1 - 1e-7, 0.5))) / 2e-7
    assert_close(in_D[0], difference[0], 1e-6)
    assert np.isnan([in_D[1], *in_chance]).all()


@pytest.mark.slow
def test_labels_and_coverage_jump():
    def results(numbers):
        D, theta = numbers
        rows, step = vce.LogisticRows(theta), vce.StepSize(D, 0.6)
        found = run(vce.DataProblem(vce.Logistic(), rows, step), intervals="random_scaling")
        return jnp.hstack([found.mse_last, *found.length.values(), *found.coverage.values()])

    in_D, in_theta = jax.jit(jax.jacrev(results))((1.0, 0.5))
    assert np.isfinite(in_D).tolist() == [True, True, False]
    assert np.isnan(in_theta).all()


@pytest.mark.parametrize(
    ("covariance", "forward", "reverse"),
    [
        (lambda s: [[s, 1], [1, 1]], np.nan, np.nan),
        (lambda s: [[1, 0], [0, s - 1]], np.nan, np.nan),
        (lambda s: [[(s - 1) ** 2, s - 1], [s - 1, 1]], np.nan, np.nan),
        (lambda s: [[s, 0], [0, 0]], 0.5, 0.5),
        (lambda s: [[s, 3 * s], [3 * s, 9 * s]], 2.0, np.nan),
    ],
)
@pytest.mark.slow
def test_a_singular_covariance_has_a_derivative_only_while_its_factor_is_smooth(
    covariance, forward, reverse
):
    def total(s):
        return cholesky(jnp.array(covariance(s))).sum()

    slopes = [jax.jit(derive(total))(1.0) for derive in (jax.jacfwd, jax.grad)]
    np.testing.assert_allclose(slopes, [forward, reverse], 1e-5)


@pytest.mark.slow
def test_a_count_that_no_path_adds_to_at_the_horizon_jumps():
    counter = vce.Accumulator(0.0, lambda count, step: count + (abs(step.theta[0]) > 3))

    def count(D):
        problem = unit_problem(step_size=vce.StepSize(D, 0.6), theta1=5.0)
        return run(problem, accumulator=counter).statistic

    assert np.isnan(jax.grad(count)(0.5))


@pytest.mark.slow
def test_the_rounding_of_a_large_minimizer_is_no_jump():
    model = vce.PlugInModel(lambda theta, nu, x: jnp.clip(theta - x, -0.1, 0.1))
    rows = vce.SampledRows(lambda rng: 100 + rng.normal(1) / 10)

    def mse(D):
        return run(vce.DataProblem(model, rows, vce.StepSize(D, 0.6), 100.0, truth=100.0)).mse_last

    assert np.isfinite(jax.grad(mse)(1.0))
