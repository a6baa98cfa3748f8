"""The minimizer, the Hessian and the covariance factor."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize
from scipy.special import expit

import sgd_vce as vce
from sgd_vce.model.covariance import cholesky

from .support import assert_close, random_covariance, unit_problem


@pytest.mark.parametrize("labels", [(0, 1), (-1, 1)])
def test_the_logistic_minimizer_and_hessian_match_scipy(labels):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 3)) * [1, 10, 0.1]
    y = rng.random(200) < expit(X @ [1, -0.2, 3])
    best = optimize.root(
        lambda x: (expit(X @ x) - y) @ X / 200 + 0.01 * x, np.zeros(3), tol=1e-12
    ).x
    weights = expit(X @ best) * expit(-X @ best)
    objective = vce.RidgeLogistic(X, np.take(labels, y), ridge=0.01)
    problem = unit_problem(objective=objective, theta1=[30, 30, 30])
    assert_close(vce.minimizer(problem), best)
    assert_close(vce.minimizer(problem, "float64"), best, 1e-10)
    assert_close(vce.hessian(problem), X.T * weights @ X / 200 + 0.01 * np.eye(3))


def test_newton_finds_a_minimizer_far_from_a_flat_start():
    objective = vce.Objective(lambda x: jnp.logaddexp(x - 500, 500 - x) + 1e-4 * (x - 500) ** 2)
    assert_close(vce.minimizer(unit_problem(objective=objective)), np.array([500.0]), 1e-6)


@pytest.mark.parametrize("objective", [vce.Quadratic, vce.LogCosh])
def test_a_built_in_gradient_is_the_gradient_of_its_value(objective):
    rng = np.random.default_rng(0)
    built, theta = objective(random_covariance(rng, 3), rng.normal(size=3)), rng.normal(size=3)
    assert_close(built.grad(theta), jax.grad(built.__call__)(theta))


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (vce.Objective(jax.nn.softplus), "no minimizer"),
        (vce.Objective(lambda x: -(x**2)), "no minimizer"),
        (vce.Objective(lambda x: x**2, minimizer=0.1), "objective.minimizer is 0.1, but"),
        (vce.Objective(lambda x: x**2, gradient=lambda x: x), "not the gradient of fn"),
    ],
)
def test_a_wrong_or_missing_minimizer_is_refused(objective, message):
    with pytest.raises(ValueError, match=message):
        vce.minimizer(unit_problem(objective=objective))


@pytest.mark.parametrize("traced", [False, True])
def test_the_factor_restores_singular_and_badly_scaled_covariances(traced):
    factorise = jax.jit(cholesky) if traced else cholesky
    for seed in range(200):
        rng = np.random.default_rng(seed)
        unit = random_covariance(rng, 6, rank=rng.integers(1, 7))
        scales = np.outer(*[10.0 ** rng.uniform(-4, 4, 6)] * 2)
        factor = np.asarray(factorise(unit * scales), float)
        assert not np.triu(factor, 1).any()
        assert_close(factor @ factor.T / scales, unit, 2e-3 if traced else 1e-7)


def test_a_given_minimizer_is_polished():
    rounded = vce.Objective(lambda x: (x - 100 / 3) @ (x - 100 / 3), minimizer=[33.33])
    assert vce.minimizer(unit_problem(objective=rounded), "float64") == pytest.approx(
        100 / 3, 1e-14
    )


def test_a_minimizer_at_which_autodiff_gives_nan():
    problem = unit_problem(objective=vce.Objective(lambda x: jnp.linalg.norm(x - 1) ** 2))
    assert vce.minimizer(problem) == pytest.approx(1)


def test_a_rebuilt_model_sees_the_variables_that_its_function_reads(compilations):
    def scaled(x):
        return curvature * x

    def objective(theta):
        return scaled(theta) @ theta / 2

    for curvature in (1.0, 4.0, np.array([2.0]), jnp.array([3.0])):
        assert vce.hessian(unit_problem(objective=vce.Objective(objective)))[0] == curvature
    compilations.clear()
    vce.hessian(unit_problem(objective=vce.Objective(objective)))
    assert not compilations


DATA = np.array([1.0, 3.0])


def reads_a_global(theta):
    return theta @ (DATA * theta) / 2


class Holder:
    def __init__(self):
        self.arrays = {"data": [DATA]}

    def objective(self, theta):
        return theta @ (self.arrays["data"][0] * theta) / 2


@pytest.mark.parametrize(
    "fn",
    [
        reads_a_global,
        lambda theta: reads_a_global(theta),  # noqa: PLW0108
        lambda theta, data=DATA: theta @ (data * theta) / 2,
        partial(lambda data, theta: theta @ (data * theta) / 2, DATA),
        jax.tree_util.Partial(lambda scale, theta: scale * reads_a_global(theta), 1.0),
        Holder().objective,
    ],
)
def test_numpy_constants_serve_in_both_precisions(fn):
    users_own = jax.jit(fn)
    assert users_own(jnp.ones(2)) == 2
    problem = unit_problem(objective=vce.Objective(fn), theta1=[1, 1])
    assert_close(vce.limit_covariance(problem), np.diag([3, 1 / 3]))
    assert jax.jit(jax.grad(fn))(jnp.ones(2)).tolist() == [1, 3]


def test_a_table_in_a_partial_can_be_indexed_by_what_is_traced():
    def pick(table, key, *_):
        return table[jax.random.randint(key, (), 0, len(table))]

    table, partial = np.array([[3.0], [3.0]]), jax.tree_util.Partial
    problem = unit_problem(
        noise=vce.SampledNoise(partial(lambda *x: (0 * pick(*x), pick(*x)), table)),
        error=vce.Weights(partial(lambda w, t, s: w[s.astype(int) - 1], np.array([1.0, 2.0]))),
        theta1=partial(pick, table),
    )
    run = vce.simulate(problem, jax.random.key(0), 2, 1)
    assert (run.last[0, 0], run.mse_error) == (3 - (3 + 3), (3 + 6) ** 2)
