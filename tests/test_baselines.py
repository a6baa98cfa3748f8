import json
from math import isqrt

import jax
import numpy as np
import pytest
from scipy import stats

import sgd_vce as vce

from .support import KEY, ROOT, Z_LIMIT, assert_close, assert_within_error

REFERENCE = json.loads((ROOT / "tests/data/intervals.json").read_text())


def folded(tally, values):
    return jax.lax.scan(lambda tally, x: (tally.add(x), None), tally, values)[0]


@pytest.mark.parametrize(
    ("level", "value"), REFERENCE["random_scaling_critical_values"]["two_sided"].items()
)
def test_published_critical_values(level, value):
    assert vce.random_scaling_quantile(float(level)) == pytest.approx(value, abs=5e-4)


def test_other_levels_agree_with_simulated_brownian_bridges():
    rng, n, k = np.random.default_rng(0), 40_000, np.arange(1, 101)
    squares = rng.chisquare(1, (n, 100)) @ (np.pi * k) ** -2.0 + (1 / 6 - sum((np.pi * k) ** -2.0))
    t = abs(rng.normal(size=n)) / np.sqrt(squares)
    for level in 0.01, 0.5, 0.99, 0.999:
        share = np.mean(t <= vce.random_scaling_quantile(level))
        assert_within_error(share, np.sqrt(level * (1 - level) / n), level)
    assert np.all(np.diff([vce.random_scaling_quantile(x) for x in (1e-6, 0.999, 1 - 1e-12)]) > 0)


@pytest.mark.parametrize("centre", [0, 1e5])
def test_float32_tallies_match_their_definitions(centre):
    n, size = 50_123, 500
    values = (centre + np.random.default_rng(0).normal(size=(n, 2))).astype(np.float32)
    exact = values.astype(float) - centre

    scaling = folded(vce.RandomScaling.empty(2), values)
    assert_close(scaling.squares.value, ((exact - exact.mean(0)).cumsum(0) ** 2).sum(0), 1e-3)
    batches = folded(vce.BatchMeans.empty(2, size), values)
    means = exact[: n // size * size].reshape(-1, size, 2).mean(axis=1)
    # The first batch's mean is rounded once, by up to 0.004 beside a spread of 0.045.
    assert_close(batches.squares, len(means) * means.var(axis=0), 5e-3)
    if not centre:
        interval = stats.t.interval(0.9, len(means) - 1, means.mean(0), stats.sem(means))
        assert_close(batches.conf_int(0.9), np.transpose(interval), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["linear", "logistic"])
@pytest.mark.optimized
def test_outside_results_are_reproduced(kind):
    n, paths, theirs, beta = 40_000, 1000, 1000, np.arange(1, 6) / 5
    if kind == "logistic":
        model, rows = vce.Logistic(), vce.LogisticRows(beta)
    else:
        model, rows = vce.LeastSquares(), vce.LinearRows(beta)
    problem = vce.DataProblem(model, rows, vce.StepSize(0.05, 0), np.zeros(5))
    tallies = {
        "random scaling": vce.RandomScaling.empty(5),
        "batch means": vce.BatchMeans.empty(5, n // isqrt(n)),
    }
    both = vce.Accumulator(
        tallies, lambda tallies, step: {name: x.add(step.theta) for name, x in tallies.items()}
    )
    run = vce.simulate(problem, KEY, n, paths, accumulator=both)
    cases = [case for case in REFERENCE["averaged_sgd"]["cases"] if case["model"] == kind]
    assert len(cases) == 2
    for case in cases:
        lower, upper = np.asarray(run.accumulated[case["method"]].conf_int())[:, 0].T
        radius, gap = (upper - lower) / 2, abs((upper + lower) / 2 - 0.2)
        if case["method"] == "batch means":  # The outside lengths fit a normal quantile.
            radius *= stats.norm.ppf(0.975) / stats.t.ppf(0.975, isqrt(n) - 1)
        for name, found in ("coverage", gap < radius), ("length", 2 * radius):
            se = found.std() * np.sqrt(1 / paths + 1 / theirs)
            assert abs(found.mean() - case[name]) < Z_LIMIT * se


def test_bad_levels_and_too_few_batches():
    with pytest.raises(ValueError, match="level is 95"):
        vce.random_scaling_quantile(95)
    with pytest.raises(ValueError, match="two whole batches"):
        folded(vce.BatchMeans.empty(1, 10), np.ones((15, 1))).conf_int()
