"""`fit`'s rows a second at p = 5, beside one epoch of scikit-learn's averaged SGD."""

import time
from collections.abc import Callable

import jax
import numpy as np
from sklearn.linear_model import SGDClassifier, SGDRegressor

import sgd_vce as vce

from .timing import print_header, print_row

ROWS, THETA = 10**6, np.arange(1, 6) / 5
_PEER = {"average": True, "penalty": None, "fit_intercept": False, "random_state": 0}
_PEER |= {"learning_rate": "invscaling", "eta0": 0.3, "power_t": 0.55}


def report(rounds: int) -> None:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROWS, 5))
    y, labels = X @ THETA + rng.normal(size=ROWS), 1.0 * (rng.logistic(size=ROWS) < X @ THETA)
    plain = vce.PlugInModel(lambda theta, _, row: row[0] * ((row[0] * theta).sum() - row[1]))

    def ours(model: vce.PlugInModel, y: np.ndarray) -> Callable:
        return lambda: vce.fit(model, (X, y), np.zeros(5)).conf_int().mean(axis=1)

    def regressor() -> np.ndarray:
        return SGDRegressor(**_PEER).partial_fit(X, y).coef_

    def classifier() -> np.ndarray:
        return SGDClassifier("log_loss", **_PEER).partial_fit(X, labels, [0, 1]).coef_[0]

    pairs = {
        "least squares, no nuisance": (ours(plain, y), regressor),
        "AggregatedLinear": (ours(vce.AggregatedLinear(), y), regressor),
        "AggregatedLogistic": (ours(vce.AggregatedLogistic(), labels), classifier),
    }
    print_header("million rows a second", "fit", "scikit-learn", "ratio", "compile, s")
    for name, pair in pairs.items():
        jax.clear_caches()
        first, *timed = ([_seconds(call) for call in pair] for _ in range(1 + rounds))
        best = np.min(timed, axis=0)
        figures = *(ROWS / best / 1e6), best[1] / best[0], first[0] - best[0]
        print_row([name, *(f"{figure:.2f}" for figure in figures)])


def _seconds(call: Callable) -> float:
    began = time.perf_counter()
    estimate = call()
    seconds = time.perf_counter() - began
    if abs(estimate - THETA).max() > 0.02:
        raise SystemExit(f"a contender estimates {estimate}, and the truth is {THETA}")
    return seconds
