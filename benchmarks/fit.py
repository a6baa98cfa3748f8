"""`fit`'s time at several widths, beside statsmodels with HC0 and scikit-learn's averaged SGD."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import statsmodels.api as sm
from sklearn.linear_model import SGDClassifier, SGDRegressor

import sgd_vce as vce

from .timing import print_header, print_row

ROWS, WIDTHS = 100_000, (5, 20, 100, 300)
TARGETS = {"least squares": 1, "logistic": 2}  # times as fast as statsmodels
_PEER = {"average": True, "penalty": None, "fit_intercept": False, "random_state": 0}
_PEER |= {"learning_rate": "invscaling", "power_t": 0.55}


def report(rounds: int) -> None:
    print_header(
        *("model", "p", "fit, ms", "statsmodels, ms", "scikit-learn, ms"),
        *("times as fast as statsmodels", "target", "first call's extra, s"),
    )
    for p in WIDTHS:
        rng, theta = np.random.default_rng(0), np.full(p, p**-0.5)
        X = np.c_[np.ones(ROWS), rng.normal(size=(ROWS, p - 1))]
        y, labels = X @ theta + rng.normal(size=ROWS), 1.0 * (rng.logistic(size=ROWS) < X @ theta)
        for name, calls in _contenders(X, y, labels).items():
            first, ours = _timed(calls[0])
            timed = [list(map(_timed, calls)) for _ in range(rounds)]
            _check(theta, ours, *(result for _, result in timed[0][1:]))
            best = np.min([[seconds for seconds, _ in each] for each in timed], axis=0)
            figures = f"{best[1] / best[0]:.2f}", TARGETS[name], f"{first - best[0]:.1f}"
            print_row([name, p, *(f"{1e3 * x:.0f}" for x in best), *figures])
        if p == 100:
            linearising, _ = _timed(partial(vce.linearise, vce.AggregatedLogistic(), (X, labels)))
    print(f"linearise of AggregatedLogistic at p = 100, with compiling: {linearising:.1f} s")


def _contenders(X: np.ndarray, y: np.ndarray, labels: np.ndarray) -> dict[str, list[Callable]]:
    """The first two give estimates and standard errors, and the third only estimates."""
    options = _PEER | {"eta0": min(0.3, 3 / X.shape[1])}

    def ours(model: vce.PlugInModel, y: np.ndarray) -> tuple:
        result = vce.fit(model, (X, y))
        return result.estimate, result.standard_error

    def offline(model: type, y: np.ndarray, **options: bool) -> tuple:
        result = model(y, X).fit(cov_type="HC0", **options)
        return result.params, result.bse

    return {
        "least squares": [
            partial(ours, vce.LeastSquares(), y),
            partial(offline, sm.OLS, y),
            lambda: SGDRegressor(**options).partial_fit(X, y).coef_,
        ],
        "logistic": [
            partial(ours, vce.Logistic(), labels),
            partial(offline, sm.Logit, labels, disp=False),
            lambda: SGDClassifier("log_loss", **options).partial_fit(X, labels, [0, 1]).coef_[0],
        ],
    }


def _timed(call: Callable) -> tuple:
    began = time.perf_counter()
    result = call()
    return time.perf_counter() - began, result


def _check(theta: np.ndarray, ours: tuple, offline: tuple, averaged: np.ndarray) -> None:
    errors, widths = (ours[0] - offline[0]) / offline[1], ours[1] / offline[1] - 1
    if abs(errors).max() > 0.5 or abs(widths).max() > 0.15 or abs(averaged - theta).max() > 0.2:
        raise SystemExit(f"the contenders disagree: {ours}, {offline}, {averaged}")
