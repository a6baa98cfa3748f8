"""Populations with a known θ*, for measuring coverage. The tests use them too."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import statsmodels.api as sm
from scipy import special, stats

import sgd_vce as vce

REAL = {
    "randhie": ("mdvis", ["lncoins", "idp", "physlm", "disea"]),
    "fair": ("affairs", ["rate_marriage", "yrs_married", "religious"]),
}


class Population(NamedTuple):
    """`offline` is √rows times the standard error of the estimate that holds all the rows.

    Where the offline interval may itself fall short, `peer` computes it from the same rows.
    """

    model: vce.PlugInModel
    draw: Callable[[np.random.Generator, int], tuple]
    theta: np.ndarray
    offline: np.ndarray
    rows: int = 20_000
    peer: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None


def _least_squares(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    return sm.OLS(y, X).fit(cov_type="HC0").conf_int()


def _logistic(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    return sm.Logit(y, X).fit(disp=False, cov_type="HC0").conf_int()


def _linear(
    model: vce.PlugInModel, feature: Callable, moments: tuple, rows: int, intercept: float = 1
) -> Population:
    """An intercept, one feature with this mean and mean square, and unit noise."""

    def draw(rng: np.random.Generator, rows: int) -> tuple:
        X = np.c_[np.ones(rows), feature(rng, rows)]
        return X, X @ theta + rng.normal(size=rows)

    (mean, square), theta = moments, np.array([intercept, 1.0])
    offline = np.linalg.inv([[1, mean], [mean, square]]).diagonal() ** 0.5
    return Population(model, draw, theta, offline, rows, _least_squares)


def real(name: str, logistic: bool = True, scale: float = 1, shift: float = 0) -> Population:
    """Resampled from statsmodels' data, with its last column rescaled or shifted."""
    label, columns = REAL[name]
    table = getattr(sm.datasets, name).load_pandas().data
    X, y = sm.add_constant(table[columns].to_numpy()), 1.0 * (table[label].to_numpy() > 0)
    X[:, -1] = X[:, -1] * scale + shift
    offline = (
        sm.Logit(y, X).fit(disp=False, cov_type="HC0")
        if logistic
        else sm.OLS(y, X).fit(cov_type="HC0")
    )

    def draw(rng: np.random.Generator, rows: int) -> tuple:
        index = rng.integers(len(y), size=rows)
        return X[index], y[index]

    model = vce.AggregatedLogistic() if logistic else vce.AggregatedLinear()
    return Population(model, draw, offline.params, offline.bse * np.sqrt(len(y)))


def centring(ratio: float, features: int = 1) -> Population:
    """Unit noise, unit features with mean 3, and every slope equal to `ratio`."""

    def draw(rng: np.random.Generator, rows: int) -> tuple:
        x = rng.normal(size=(rows, features))
        return x + 3, 1 + ratio * x.sum(axis=1) + rng.normal(size=rows)

    theta = np.array([1.0] + [ratio] * features)
    offline = np.sqrt([1 + features * ratio**2] + [1] * features)
    return Population(vce.CentredRegression(), draw, theta, offline)


def skewed(model: vce.PlugInModel, rows: int) -> Population:
    """A lognormal feature, whose few largest rows carry much of the information."""
    return _linear(model, lambda rng, n: rng.lognormal(size=n), np.exp([0.5, 2]), rows)


def gaussian(model: vce.PlugInModel, rows: int, intercept: float = 1) -> Population:
    return _linear(model, lambda rng, n: rng.normal(size=n), (0, 1), rows, intercept)


def rare_category() -> Population:
    """About 10 rows in 2000."""
    return _linear(vce.LeastSquares(), lambda rng, n: rng.random(n) < 0.005, (0.005, 0.005), 2000)


def rare_event() -> Population:
    """Two equal groups, with about 10 and 30 events in 4000 rows."""
    chances = np.array([0.005, 0.015])

    def draw(rng: np.random.Generator, rows: int) -> tuple:
        group = rng.integers(2, size=rows)
        return np.c_[np.ones(rows), group], 1.0 * (rng.random(rows) < chances[group])

    theta = np.diff(special.logit(chances), prepend=0)
    offline = np.sqrt(np.cumsum(2 / (chances * (1 - chances))))
    return Population(vce.Logistic(), draw, theta, offline, 4000, _logistic)


def quantile(tau: float, noise: Any, rows: int, features: int = 1) -> Population:
    """Gaussian features, and noise from one of SciPy's distributions."""

    def draw(rng: np.random.Generator, rows: int) -> tuple:
        X = np.c_[np.ones(rows), rng.normal(size=(rows, features))]
        return X, X[:, 1:].sum(axis=1) + noise.rvs(size=rows, random_state=rng)

    theta = np.array([noise.ppf(tau)] + [1] * features)
    offline = np.full(len(theta), np.sqrt(tau * (1 - tau)) / noise.pdf(theta[0]))
    return Population(vce.Quantile(tau), draw, theta, offline, rows)


def quantile_by_group(tau: float, rows: int) -> Population:
    """Five equal groups of Gaussian noise. Each is ten times as wide and as far out as the last."""
    scales, noise = 10.0 ** np.arange(5), stats.norm(100)

    def draw(rng: np.random.Generator, rows: int) -> tuple:
        X = np.eye(5)[rng.integers(5, size=rows)]
        return X, X @ scales * noise.rvs(size=rows, random_state=rng)

    offline = scales * np.sqrt(5 * tau * (1 - tau)) / noise.pdf(noise.ppf(tau))
    return Population(vce.Quantile(tau), draw, scales * noise.ppf(tau), offline, rows)


def control_variate() -> Population:
    """The gradient's noise and the nuisance's are independent, and equally large."""

    def draw(rng: np.random.Generator, rows: int) -> tuple:
        noise, control, fresh = rng.normal(size=(3, rows))
        return 2 + control + noise, 5 + control, 5 + fresh

    return Population(vce.ControlVariateMean(), draw, np.array([2.0]), np.sqrt([2.0]))


POPULATIONS: dict[str, Callable[[], Population]] = {
    "randhie, logistic": partial(real, "randhie"),
    "fair, logistic": partial(real, "fair"),
    "randhie, linear": partial(real, "randhie", False),
    "fair, linear": partial(real, "fair", False),
    "randhie, logistic, a column × 1e3": partial(real, "randhie", scale=1e3),
    "fair, logistic, a column + 1e3": partial(real, "fair", shift=1e3),
    "centring, slope 1": partial(centring, 1),
    "centring, slope 10": partial(centring, 10),
    "centring, 4 slopes of 10": partial(centring, 10, 4),
    "control variate": control_variate,
    "linear, an intercept of 1000": partial(gaussian, vce.AggregatedLinear(), 20_000, 1000),
    "linear, a lognormal feature": partial(skewed, vce.AggregatedLinear(), 20_000),
    "least squares, a lognormal feature": partial(skewed, vce.LeastSquares(), 1000),
    "least squares, few rows": partial(gaussian, vce.LeastSquares(), 30),
    "a rare category": rare_category,
    "a rare event": rare_event,
    "median, skewed noise": partial(quantile, 0.5, stats.gamma(3), 5000),
    "0.9 quantile": partial(quantile, 0.9, stats.norm(), 5000),
    "0.99 quantile, 80 rows in the tail": partial(quantile, 0.99, stats.norm(), 8000, 4),
    "0.05 quantile, 400 rows in the tail": partial(quantile, 0.05, stats.norm(), 8000, 4),
    "Cauchy noise, 80 rows in the tail": partial(quantile, 0.95, stats.cauchy(), 1600, 4),
    "Cauchy noise, 400 rows in the tail": partial(quantile, 0.05, stats.cauchy(), 8000, 4),
    "groups, 80 rows in each tail": partial(quantile_by_group, 0.1, 4000),
}
