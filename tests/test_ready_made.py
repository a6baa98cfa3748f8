import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import sgd_vce as vce
from sgd_vce.model.plug_in import smoothing_bandwidth

from .support import assert_close

X, THETA, NU = np.array([1.0, -2.0]), jnp.array([0.3, 0.4]), jnp.array([0.25])
AHEAD, MEAN = np.array([0.5, 2.0]), -0.5


@pytest.mark.parametrize(
    ("model", "factor"),
    [
        (vce.LeastSquares(), MEAN - 1),
        (vce.Logistic(), special.expit(MEAN) - 1),
        (vce.Poisson(), np.exp(MEAN) - 1),
        (vce.Quantile(0.3), -0.3),
        (vce.TD(0.9), MEAN - 1 - 0.9 * 0.95),
        (vce.TD(0.9, centred=True), MEAN - 0.75 - 0.9 * 0.95),
    ],
)
def test_each_gradient_is_the_textbooks(model, factor):
    assert_close(model.g(THETA, NU, (X, np.array(1.0), AHEAD)), factor * X)


def test_powells_estimate_finds_the_density_at_the_quantile():
    rng, n = np.random.default_rng(0), 200_000
    x, noise = rng.normal(size=(n, 2)), 3 * (rng.normal(size=n) - stats.norm.ppf(0.3))
    bandwidth = smoothing_bandwidth(np.median(abs(noise)), n)
    each = jax.vmap(jax.jacfwd(vce.Quantile(0.3).smoothed), (None, None, 0, None))
    H = jax.jit(each)(THETA, NU, (x, x @ THETA + noise), bandwidth).mean(axis=0)
    assert_close(H, stats.norm.pdf(stats.norm.ppf(0.3)) / 3 * np.eye(2), 0.04)


def test_a_users_own_hessian_replaces_autodiffs():
    model = vce.PlugInModel(
        lambda theta, nu, x: jnp.sign(theta - x) + 2 * nu,
        lambda theta, x: theta @ x,
        hessian=lambda theta, nu, x: jnp.outer(x, theta),
        statistic_reads_theta=True,
    )
    H, M = jax.jacfwd(model.smoothed, (0, 1))(THETA, NU, X, 1.0)
    assert_close((H, M), (np.outer(X, THETA), np.full((2, 1), 2)))
    assert_close(model.phi(X, float, THETA), np.array([MEAN]))
    with pytest.raises(ValueError, match="statistic reads theta"):
        vce.fit(model, np.ones((600, 2)), np.zeros(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vce.Quantile(1), "tau is 1"),
        (lambda: vce.TD(1.1), "discount is 1.1"),
        (lambda: vce.Poisson().check((X, X)), "the count -2"),
        (lambda: vce.Logistic().check((X, X)), "the label -2"),
        (lambda: vce.TD(0.5).check((X, X)), "TD needs rows"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
