"""Awkward tables, on which `fit` must agree with statsmodels' offline estimate and HC0."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import special, stats

import sgd_vce as vce

from .support import assert_close
from .test_fit import LEAST_SQUARES, chunked, outcome
from .test_fit_refusals import LABELS, LINEAR, LOGISTIC, PLAIN, TABLE, N, X, Y, changed

RNG = np.random.default_rng(1)
NOISE = RNG.normal(size=N)


def assert_agrees(result, offline, errors=0.1, widths=0.05):
    assert abs((result.estimate - offline.params) / offline.bse).max() < errors
    assert abs(result.standard_error / offline.bse - 1).max() < widths


def least_squares(x, y):
    return sm.OLS(y, x).fit(cov_type="HC0")


def test_a_small_table_gets_the_offline_estimate():
    result = vce.fit(LINEAR, (X[:100], Y[:100]))
    assert_agrees(result, least_squares(X[:100], Y[:100]), 1e-9, 1e-9)
    assert result.offline
    assert result.summary().startswith("Offline estimate on 100 rows")
    assert_close(result.conf_int(method="finite_horizon"), result.conf_int())
    with pytest.raises(vce.FitError, match="no path of SGD"):
        result.conf_int(method="batch_means")


def test_as_many_rows_as_coefficients_give_no_interval():
    result = vce.fit(LINEAR, (X[:3], Y[:3]))
    assert_close(result.estimate, np.linalg.solve(X[:3], Y[:3]))
    assert np.isnan(result.conf_int()).all()
    assert np.isnan(vce.fit(vce.Quantile(), (X[:3], Y[:3])).conf_int()).all()


def test_a_huge_label_after_the_pilot_is_named():
    y = changed(Y, 5000, 1e4)
    result = vce.fit(LINEAR, (X, y), shuffle=False)
    assert_agrees(result, least_squares(X, y))
    assert result.few_rows["x0"] == pytest.approx(3, abs=0.1)


def test_an_offline_result_goes_on_as_one_call_would():
    head, rest = (X[:100], Y[:100]), (X[100:], Y[100:])
    continued = vce.fit(LINEAR, head, shuffle=False).update(rest)
    assert not continued.offline
    assert_close(outcome(continued), outcome(vce.fit(LINEAR, (X, Y), shuffle=False)), 1e-9)


@pytest.mark.parametrize("members", [1, 3, 12])
def test_a_rare_category_is_named_and_gets_students_interval(members):
    inside = np.arange(N) < members
    table = TABLE.assign(const=~inside, a=TABLE.a * ~inside, b=inside)
    result = vce.fit(LINEAR, (table, Y))
    assert list(result.few_rows) == ["b"]
    assert "Few rows inform b" in result.summary()
    assert_close(result.standard_error[:2], least_squares(table * 1.0, Y).bse.values[:2])
    if members == 1:
        assert np.isnan([result.standard_error[2], *result.conf_int()[2]]).all()
    else:
        mean, freedom = Y[inside].mean(), members - 1
        assert 0.5 * members < result.few_rows["b"] < members + 1e-6
        assert_close(
            result.conf_int()[2],
            np.array(stats.t.interval(0.95, freedom, mean, stats.sem(Y[inside]))),
        )


@pytest.mark.parametrize("seed", range(3))
def test_skewed_features_and_rare_events(seed):
    skewed = changed(X, (slice(None), 2), np.exp(1.5 * X[:, 2]))
    y = skewed.sum(axis=1) + NOISE
    assert_agrees(vce.fit(LINEAR, (skewed, y), seed=seed), least_squares(skewed, y), 1e-6)
    for labels in LABELS, 1.0 * (Y > 4), 1.0 * (Y > 8):
        offline = sm.Logit(labels, X).fit(disp=0, cov_type="HC0")
        assert_agrees(vce.fit(PLAIN, (X, labels), np.zeros(3), seed=seed), offline)


def test_an_outlier_after_the_pilot():
    outlying = changed(X, (5000, 2), 999)
    offline = least_squares(outlying, Y)
    in_memory = vce.fit(LINEAR, (outlying, Y), shuffle=False)
    streamed = vce.fit(LINEAR, chunked((outlying, Y), 1000))
    assert (in_memory.offline, streamed.offline) == (True, False)
    for result in in_memory, streamed:
        assert list(result.few_rows) == ["x2"]
        assert_close(result.estimate, offline.params, 1e-9)
        assert_close(result.standard_error[:2], offline.bse[:2], 0.05)


@pytest.mark.parametrize("model", [LINEAR, LEAST_SQUARES])
def test_unix_times_that_span_ten_minutes(model):
    seconds = RNG.uniform(0, 600, N).round(3)
    x = np.c_[np.ones(N), seconds] if model is LEAST_SQUARES else np.c_[X[:, :2], seconds]
    y, times = seconds / 100 + NOISE, changed(x, (slice(None), -1), 1.8e9 + seconds)
    result, offline = vce.fit(model, (times, y), np.zeros(x.shape[1])), least_squares(x, y)
    assert abs(result.estimate - offline.params)[-1] < 0.01 * offline.bse[-1]
    assert result.standard_error[-1] == pytest.approx(offline.bse[-1], rel=0.02)
    with pytest.raises(vce.FitError, match="singular"):
        vce.fit(LINEAR, (np.c_[np.ones(N), times[:, -1], 2 * times[:, -1]], y))


def glm_by_qr(x, y, family):
    """The estimate and its standard errors, from orthogonal columns."""
    Q, R = np.linalg.qr(x)
    offline, back = sm.GLM(y, Q, family).fit(cov_type="HC0", tol=1e-12), np.linalg.inv(R)
    variances = np.diag(back @ offline.cov_params() @ back.T)
    return SimpleNamespace(params=back @ offline.params, bse=np.sqrt(variances))


@pytest.mark.parametrize("n", [400, N])
def test_a_raw_cubic_in_years(n):
    year = np.random.default_rng(0).integers(2005, 2025, n).astype(float)
    x, y = year[:, None] ** np.arange(4), ((year - 2015) / 8) ** 3 + NOISE[:n]
    assert_agrees(vce.fit(LINEAR, (x, y)), glm_by_qr(x, y, sm.families.Gaussian()), 1e-3)
    offline = glm_by_qr(x, 1.0 * (y > 0), sm.families.Binomial())
    assert_agrees(vce.fit(LOGISTIC, (x, y > 0)), offline)
    with pytest.raises(vce.FitError, match="singular in x0, x1, x2, x3:"):
        vce.fit(LINEAR, (changed(x, (slice(None), 3), (year - 2015) ** 2), y))


@pytest.mark.parametrize("n", [400, N])
@pytest.mark.parametrize("means", [[1e9, 2e9, 3e9], [1e12, 1, 1e6], [0.2, 1e10, 5]])
def test_counts_of_any_size(means, n):
    group = np.arange(n) % 3
    x, y = np.eye(3)[group], np.random.default_rng(0).poisson(np.take(means, group))
    groups = [y[group == k].astype(float) for k in range(3)]
    offline = SimpleNamespace(
        params=np.log([part.mean() for part in groups]),
        bse=[stats.sem(part, ddof=0) / part.mean() for part in groups],
    )
    assert_agrees(vce.fit(vce.Poisson(), (x, y)), offline)


@pytest.mark.parametrize("seed", [17, 18, 19])
def test_a_smooth_gradient_that_bends_sharply_on_a_heavy_tailed_column(seed):
    rng = np.random.default_rng(seed)
    x = changed(X[:4000], (slice(None), 2), rng.lognormal(0, 3, 4000))
    labels = 1.0 * (rng.random(4000) < special.expit(0.5 * np.log1p(x[:, 2]) - 1))
    offline = sm.Logit(labels, x).fit(disp=0, cov_type="HC0", maxiter=100)
    assert_agrees(vce.fit(PLAIN, (x, labels), np.zeros(3)), offline)


def test_a_large_intercept_costs_no_width():
    assert_agrees(vce.fit(LINEAR, (X, Y + 1e6)), least_squares(X, Y + 1e6), 1e-4, 0.01)


@pytest.mark.slow
def test_a_loss_with_a_kink_at_the_start():
    def loss(theta, nuisance, row):
        z = row[0] @ theta
        return jnp.maximum(z, 0) - z * row[1] + jnp.log1p(jnp.exp(-abs(z)))

    result = vce.fit(vce.PlugInModel(loss=loss), (X, LABELS), np.zeros(3))
    assert_agrees(result, sm.Logit(LABELS, X).fit(disp=0, cov_type="HC0"))


@pytest.mark.slow
def test_poisson_regression_on_every_seed():
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(4400), np.minimum(rng.negative_binomial(0.3, 0.5, 4400), 8)]
    y = rng.poisson(np.exp(x @ [1.5, 0.25]))
    offline = sm.Poisson(y, x).fit(disp=0, cov_type="HC0")
    for seed in range(20):
        assert_agrees(vce.fit(vce.Poisson(), (x, y), seed=seed), offline, 0.5, 0.15)
    x, y = X[:, :2], changed(rng.poisson(np.exp(1 + X[:, 1] / 4)), -1, 20_000)
    offline = sm.GLM(y, x, sm.families.Poisson()).fit(cov_type="HC0")
    assert_agrees(vce.fit(vce.Poisson(), (x, y), shuffle=False), offline)
    with pytest.raises(vce.FitError, match="pull the estimate too far"):
        vce.fit(vce.Poisson(), chunked((changed(x, (5000, 1), 9999), y.clip(0, 50)), 1000))


@pytest.mark.slow
def test_a_hessian_of_full_rank_and_a_wide_table():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 40))
    y = x.sum(axis=1) + rng.normal(size=len(x))
    ridge = vce.PlugInModel(lambda theta, _, row: row[0] * (row[0] @ theta - row[1]) + theta / 10)
    H = x.T @ x / len(x) + np.eye(40) / 10
    theta = np.linalg.solve(H, x.T @ y / len(x))
    influences = np.linalg.solve(H, (x * (x @ theta - y)[:, None] + theta / 10).T)
    result = vce.fit(ridge, (x, y), np.zeros(40))
    assert_close(result.estimate, theta, 1e-9)
    assert_close(result.standard_error, influences.std(axis=1) / np.sqrt(len(x)), 0.02)
    labels = 1.0 * (y > 12 * rng.logistic(size=len(x)))
    offline = sm.Logit(labels, x).fit(disp=0, cov_type="HC0")
    assert_agrees(vce.fit(vce.Logistic(), (x, labels)), offline)
