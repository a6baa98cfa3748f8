from fractions import Fraction
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate

import sgd_vce as vce

from . import plain
from .support import approx, assert_close, blocks, random_covariance, reference, unit_problem

pytestmark = pytest.mark.usefixtures("x64")
T = 61
times = np.arange(1.0, T + 1)
GAINS = {
    "running mean": (vce.RunningMean(), lambda t: 1 / t, 1),
    "harmonic": (vce.HarmonicGain(3.5), lambda t: 3.5 / t, 1),
    "power": (vce.PowerGain(0.6, 0.7), lambda t: 0.6 * t**-0.7 if t > 1 else 1, 1),
    "custom": (vce.CustomGain(lambda t: t**-0.75, jnp.cos), lambda t: t**-0.75, np.cos(times)),
    "weights": (vce.Weights(lambda t, s: 1 / t), lambda t: 1 / t, 1),
    "none": (vce.NoError(), lambda t: 0, 1),
}


def test_reference_column_sums_and_their_slopes():
    for case in reference("kernels"):
        value, slope = jax.value_and_grad(
            lambda c, case=case: vce.column_sums(vce.HarmonicGain(c), case["T"], at=case["s"])
        )(case["c"])
        assert (value, slope) == approx((case["k"], case["dk_dc"]), rel=1e-11, abs=0)


@pytest.mark.parametrize("c", [Fraction(1, 4), Fraction(101, 2), Fraction(100), Fraction(1999, 2)])
def test_the_closed_form_matches_exact_fractions_across_its_seam(c):
    at, steps = [1, 40, 4095, 4096, 4097, 4098, 4200], 4200
    k = [c / (c - 1) * (1 - prod(1 - (c - 1) / j for j in range(s, steps + 1))) for s in at]
    w = [c / s * prod(1 - c / j for j in range(s + 1, steps + 1)) for s in at]
    error = vce.HarmonicGain(float(c))
    np.testing.assert_allclose(vce.column_sums(error, steps, at), np.array(k, float), 1e-11)
    np.testing.assert_allclose(vce.weights(error, steps, at), np.array(w, float), 1e-10, 1e-200)


@pytest.mark.parametrize("name", GAINS)
def test_against_the_dense_matrix_of_weights(name):
    error, gain, scale = GAINS[name]
    dense = (plain.tracked(np.eye(T), gain).T * scale).T
    w, k = dense[-1], dense.sum(0)
    assert_close((vce.weights(error, T), vce.column_sums(error, T)), (w, k), 1e-12)
    assert_close(vce.column_sums(error, T, at=[T, 2, 30]), k[[-1, 1, 29]], 1e-12)
    summary = vce.weight_summary(unit_problem(error=error, noise=vce.GaussianNoise(Q=2)), [9, T])
    expected = [2 * (k**2).mean(), k.mean(), abs(k).max(), ((k - 1) ** 2).mean(), 2 * w @ w]
    assert_close([x[1].item() for x in summary], expected, 1e-12)
    assert summary.K[0].item() == approx(dense[:9].sum() / 9)


def test_matrix_weights_with_a_loading():
    rng = np.random.default_rng(0)
    A, M, joint = rng.normal(size=(4, 2)), rng.normal(size=(3, 4)), random_covariance(rng, 5)
    error = vce.Weights(lambda t, s: jnp.sin(A * s) / jnp.sqrt(t - s + 1), loading=M)
    problem = unit_problem(error=error, noise=vce.GaussianNoise(*blocks(joint, 3)))
    K = np.array([sum(np.sin(A * s) / np.sqrt(t - s + 1) for t in times if t >= s) for s in times])
    assert_close(vce.column_sums(error, T), K, 1e-12)
    summary, K = vce.weight_summary(problem, T), M @ K
    expected = (K @ joint[3:, 3:] @ K.mT).mean(0), K.mean(0), np.linalg.norm(K, 2, (1, 2)).max()
    assert_close(summary[:3], expected, 1e-12)


@pytest.mark.parametrize("error", [vce.RunningMean(), vce.CustomGain(lambda t: 1 / t)])
def test_the_running_means_identities_over_many_blocks(error):
    steps = 100_003
    summary, h = (
        vce.weight_summary(unit_problem(error=error), steps),
        (1 / np.r_[1 : steps + 1]).sum(),
    )
    assert_close(
        [x.item() for x in summary], [2 - h / steps, 1, h, 1 - h / steps, 1 / steps], 1e-11
    )


def test_general_weights_need_no_square_array():
    def total(scale):
        return vce.column_sums(vce.Weights(lambda t, s: jnp.tanh(scale * s) / t), 10**5).sum()

    program = jax.jit(jax.grad(total)).lower(1.0).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8 * 10**10 / 100


@pytest.mark.parametrize("c", [0.6, 1.0, 1 + 1e-9, 3.0])
def test_the_limit_kernel(c):
    x = np.array([0.01, 0.3, 0.9])
    assert_close(vce.limit_kernel(c, x), vce.column_sums(vce.HarmonicGain(c), 1e9, x * 1e9), 1e-6)
    square = integrate.quad(lambda u: np.exp(-u) * vce.limit_kernel(c, np.exp(-u)) ** 2, 0, 200)
    assert square[0] == approx(2 * c / (2 * c - 1), rel=1e-7)
    difference = (vce.limit_kernel(c + 1e-5, 0.3) - vce.limit_kernel(c - 1e-5, 0.3)) / 2e-5
    assert jax.grad(vce.limit_kernel)(c, 0.3) == approx(difference, rel=1e-7)


def test_times_may_be_traced_and_are_checked():
    values = jax.vmap(lambda s: vce.column_sums(vce.RunningMean(), 4, s))(jnp.array([3, 4, 5]))
    assert_close(values, np.array([7 / 12, 1 / 4, np.nan]))
    with pytest.raises(ValueError, match="at has 5; give whole numbers from 1 to 4"):
        vce.column_sums(vce.RunningMean(), 4, at=[1, 5])
