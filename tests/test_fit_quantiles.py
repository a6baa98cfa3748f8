"""Quantile regression, against a linear programme, sample quantiles and known densities."""

import numpy as np
import pytest
from scipy import optimize, stats

import sgd_vce as vce
from benchmarks import coverage
from benchmarks.populations import quantile

from .support import Z_LIMIT, assert_close
from .test_fit import chunked
from .test_fit_refusals import X, Y, changed


def deviation(tau):
    """Of a standard Gaussian's sample quantile, times the root of the rows."""
    return np.sqrt(tau * (1 - tau)) / stats.norm.pdf(stats.norm.ppf(tau))


@pytest.mark.parametrize(("tau", "n"), [(0.5, 20), (0.5, 300), (0.03, 1000), (0.9, 1000)])
def test_the_offline_estimate_solves_the_linear_programme(tau, n):
    x, y = changed(X[:n], (slice(None), 2), np.exp(3 * X[:n, 2])), Y[:n] ** 3
    dual = optimize.linprog(-y, A_eq=x.T, b_eq=(1 - tau) * x.sum(axis=0), bounds=(0, 1))
    assert_close(vce.fit(vce.Quantile(tau), (x, y)).estimate, -dual.eqlin.marginals, 1e-7)


@pytest.mark.parametrize(
    ("tau", "n", "offline"), [(0.5, 900, True), (0.1, 3000, True), (0.9, 40_000, False)]
)
@pytest.mark.parametrize(
    ("centres", "scales"),
    [([0, 1e4, -1e9], [1, 1, 1]), ([0, 0, 0], [1e-3, 1, 1e5]), ([1e12] * 3, [1, 1, 1])],
)
def test_groups_of_any_centre_scale_and_size(centres, scales, tau, n, offline):
    rng = np.random.default_rng(0)
    group = rng.choice(3, n, p=[0.7, 0.2, 0.1])
    x = np.eye(3)[group]
    y = x @ centres + x @ scales * rng.normal(size=n)
    result = vce.fit(vce.Quantile(tau), chunked((x, y), 1000))
    assert result.offline == offline
    exact = [np.quantile(y[group == k], tau, method="averaged_inverted_cdf") for k in range(3)]
    se = deviation(tau) * np.array(scales) / np.sqrt(x.sum(axis=0))
    # One pass does not find a jumping gradient's root exactly.
    assert abs((result.estimate - exact) / se).max() < (0.1 if offline else 0.75)
    # With m rows in the tail, the density rests on about 1.7·m^⅔ rows.
    in_window = 1.7 * (min(tau, 1 - tau) * x.sum(axis=0)) ** (2 / 3)
    assert (abs(np.log(result.standard_error / se)) < 3 / np.sqrt(in_window)).all()


def test_a_group_with_few_rows_in_its_tail_is_named():
    x = np.repeat(np.eye(3), [2000, 100, 5], axis=0)
    result = vce.fit(vce.Quantile(0.95), (x, Y[: len(x)]))
    assert result.few_rows == pytest.approx({"x1": 1 + 5, "x2": 1.25}, rel=0.3)
    assert np.isnan(result.standard_error).tolist() == [False, False, True]


def test_rows_of_zeros_change_nothing():
    x, y = X[:300], Y[:300]
    padded = np.vstack([x, 0 * x[:100]]), np.r_[y, np.zeros(50), np.ones(50)]
    plain, result = (vce.fit(vce.Quantile(0.2), data) for data in ((x, y), padded))
    assert_close(result.estimate, plain.estimate, 1e-7)
    assert_close(result.standard_error, plain.standard_error, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [stats.norm(), stats.cauchy()])
def test_intervals_cover_with_80_rows_in_the_tail(noise):
    population, replications = quantile(0.95, noise, 1600, 4), 200
    share, width, refused, _ = coverage.measure(population, replications)["corrected"]
    assert abs(share.mean() - 0.95) < Z_LIMIT * coverage.standard_error(0.95, 5 * replications)
    assert (refused, width.max() < 1.25) == (0, True)
