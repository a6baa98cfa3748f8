"""Populations with a known θ*, for measuring coverage. The tests use them too."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import statsmodels.api as sm

import sgd_vce as vce

REAL = {
    "randhie": ("mdvis", ["lncoins", "idp", "physlm", "disea"]),
    "fair": ("affairs", ["rate_marriage", "yrs_married", "religious"]),
}


class Population(NamedTuple):
    """`offline` is √rows times the standard error of the estimate that holds all the rows."""

    model: vce.PlugInModel
    draw: Callable[[np.random.Generator, int], tuple]
    theta: np.ndarray
    offline: np.ndarray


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


def skewed() -> Population:
    """A lognormal feature, whose few largest rows carry much of the information."""

    def draw(rng: np.random.Generator, rows: int) -> tuple:
        X = np.c_[np.ones(rows), rng.lognormal(size=rows)]
        return X, X.sum(axis=1) + rng.normal(size=rows)

    moments = np.exp([[0, 0.5], [0.5, 2]])
    return Population(
        vce.AggregatedLinear(), draw, np.ones(2), np.linalg.inv(moments).diagonal() ** 0.5
    )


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
    "linear, a lognormal feature": skewed,
    "control variate": control_variate,
}
