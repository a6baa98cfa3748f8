"""Each interval against its definition in plain NumPy, on the same draws."""

import jax
import numpy as np
import pytest
from scipy import stats

import sgd_vce as vce

from . import plain
from .support import KEY, assert_close, assert_within_error, unit_problem

ALL = ["sandwich", "random_scaling", "batch_means", "effective", "corrected", "oracle"]
THETA, PATHS, Z = np.array([2.0]), 16, stats.norm.ppf(0.9)
CENTRING = vce.DataProblem(
    vce.CentredRegression(), vce.LinearRows(THETA), vce.StepSize(0.3, 0.6), 0.5, vce.HarmonicGain(2)
)


def plain_run(steps):
    """x, y, θ_t and ν_t, each with a row for each time."""
    x, noise = np.moveaxis(plain.normals(0, 0, steps, PATHS, 2), -1, 0)
    y, nus, thetas = 2 * x + noise, plain.tracked(x, lambda t: 2 / t), [np.full((PATHS, 2), 0.5)]
    for t in range(1, steps):
        thetas.append(thetas[-1] - 0.3 * t**-0.6 * terms(thetas[-1], nus[t - 1], x[t], y[t])[0])
    return x, y, np.array(thetas), nus


def terms(theta, nu, x, y):
    """g, and its slopes in θ and ν."""
    features = np.stack([np.ones_like(x), x - nu], -1)
    residual = (features * theta).sum(-1, keepdims=True) - y[..., None]
    return (
        features * residual,
        outer(features, features),
        -features * theta[..., 1:] - [0, 1] * residual,
    )


def outer(a, b):
    return a[..., :, None] * b[..., None, :]


def radius(H, noise, n):
    inverse = np.linalg.inv(H)
    return Z * np.sqrt(np.diagonal(inverse @ noise @ inverse.mT, 0, 1, 2) / n)


def plain_intervals(x, y, thetas, nus, burn_in, size=None):
    """The centre and the radius of each 80% interval."""
    kept, rows = thetas[burn_in:], slice(max(burn_in, 1), None)
    n, average, earlier = len(kept), kept.mean(0), slice(rows.start - 1, -1)
    size = size or 2 ** max((n - 1).bit_length() - 6, 0)
    means = kept[: n // size * size].reshape(-1, size, PATHS, 2).mean(1)
    scale = np.sqrt(((kept - average).cumsum(0) ** 2).sum(0) / n) / n
    eps = (x[rows] - x[rows].mean(0))[..., None]

    g, H, M = terms(thetas[earlier], nus[earlier], x[rows], y[rows])
    S, loaded = outer(g, g).mean(0), M.mean(0) * eps
    effective = S + (4 / 3 * outer(loaded, loaded) + outer(g, loaded) + outer(loaded, g)).mean(0)
    found = {
        "sandwich": (average, radius(H.mean(0), S, n)),
        "effective": (average, radius(H.mean(0), effective, n)),
        "random_scaling": (average, vce.random_scaling_quantile(0.8) * scale),
        "batch_means": (average, stats.t.ppf(0.9, len(means) - 1) * stats.sem(means)),
        "oracle": (average, Z * np.sqrt(np.array([1 + 4 * 4 / 3, 1]) / n) + 0 * average),
    }
    a, nu = (plain.tracked(each, lambda t: 2 / (t + 1))[earlier] for each in (thetas, x))
    g, H, M = terms(a, nu, x[rows], y[rows])
    total = g + M.mean(0) * (x[rows] - nu.mean(0))[..., None]
    centre = a.mean(0) - np.linalg.solve(H.mean(0), total.mean(0)[..., None])[..., 0]
    noise = outer(total - total.mean(0), total - total.mean(0)).mean(0)
    return found | {"corrected": (centre, radius(H.mean(0), noise, len(g)))}


def assert_as_defined(history, row, burn_in, size=None):
    expected = plain_intervals(*plain_run(int(history.t[row])), burn_in, size)
    for name in history.coverage:
        centre, half = expected[name]
        covered = abs(centre - [0, 2]) <= half
        for result, values in ("coverage", covered), ("length", 2 * half):
            found = [getattr(history, result + se)[name][row] for se in ("", "_se")]
            assert_close(found[0], values.mean(0), 1e-4)
            np.testing.assert_allclose(found[1], stats.sem(1.0 * values), 1e-2, 1e-6, err_msg=name)


@pytest.mark.parametrize("backend", ["scan", pytest.param("kernel", marks=pytest.mark.slow)])
@pytest.mark.parametrize("burn_in", [0, 21])
def test_all_the_intervals_at_every_save_time(burn_in, backend):
    options = {"intervals": ALL, "level": 0.8, "save_at": [1, 21, 64, 65, 149, 600]}
    history = vce.simulate(CENTRING, KEY, 1100, PATHS, burn_in, backend=backend, **options).history
    for row in range(2, 7):
        assert_as_defined(history, row, burn_in)
    assert np.isnan([history.coverage[name][1 if burn_in else 0] for name in ALL[:-1]]).all()


def test_a_fixed_batch_size_and_a_run_in_two_parts():
    state = vce.init(CENTRING, KEY, PATHS, 5, intervals=ALL[1:3], level=0.8, batch_size=7)
    assert_as_defined(vce.advance(vce.advance(state, 333).state, 700).history, -1, 5, 7)


def test_only_the_intervals_asked_for_carry_anything():
    problem = vce.DataProblem(vce.LeastSquares(), vce.LinearRows(np.ones(40)), CENTRING.step_size)

    def numbers(**options):
        paths = jax.eval_shape(lambda: vce.init(problem, KEY, 1, **options).paths)
        return sum(leaf.size for leaf in jax.tree.leaves(paths))

    assert (
        numbers(intervals="random_scaling") - numbers()
        < 10 * 40
        < 40**2
        < numbers(intervals="sandwich")
    )


@pytest.mark.slow
@pytest.mark.optimized
def test_a_problem_with_a_running_mean_has_the_coverage_that_the_theory_gives():
    """The limit is 3, and the sandwich sees 1. Random scaling's 0.86 is a Gaussian process's."""
    run = vce.simulate(unit_problem(), KEY, 10_000, 2000, intervals=ALL)
    variance, z = float(vce.exact_moments(unit_problem(), 10_000).scaled_cov[0, 0]), 1.96
    seen = {
        "sandwich": 1 / variance,
        "effective": 3 / variance,
        "oracle": 3 / variance,
        "corrected": 1,
    }
    expected = {name: 2 * stats.norm.cdf(z * share**0.5) - 1 for name, share in seen.items()}
    for name, coverage in (expected | {"random_scaling": 0.86}).items():
        assert_within_error(run.coverage[name], run.coverage_se[name], coverage, name)
    assert_close(run.length["corrected"], np.array([2 * z * (2 / 10_000) ** 0.5]), 0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "rows", "gain"),
    [
        (vce.CentredRegression(), vce.LinearRows([10.0]), vce.PowerGain(1, 0.6)),
        (vce.AggregatedLogistic(), vce.LogisticRows([1.0, -0.5]), vce.PowerGain(1, 0.6)),
        (
            vce.Quantile(0.25),
            vce.LinearRows([1.0, 1.0], noise=3, intercept=True),
            vce.RunningMean(),
        ),
    ],
    ids=lambda x: type(x).__name__,
)
@pytest.mark.optimized
def test_the_corrected_interval_holds_where_the_gradient_bends_or_jumps(model, rows, gain):
    problem = vce.DataProblem(model, rows, vce.StepSize(0.5, 0.55), error=gain)
    run = vce.simulate(problem, KEY, 20_000, 2000, 2000, intervals="corrected")
    assert_within_error(run.coverage["corrected"], run.coverage_se["corrected"], 0.95)


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        (CENTRING, {"intervals": ["bootstrap"]}, "intervals has 'bootstrap'; choose from"),
        (CENTRING, {"intervals": ALL, "level": 95}, "level is 95"),
        (CENTRING, {"batch_size": 8}, "give the DataProblem a batch"),
        (CENTRING, {"control_variate": True}, "control_variate needs a Problem"),
        (unit_problem(error=vce.CustomGain(lambda t: 1 / t)), {"intervals": ALL}, "weight limits"),
        (unit_problem(error=vce.Weights(lambda t, s: 1 / t)), {"intervals": "corrected"}, "a gain"),
    ],
)
def test_bad_options_are_refused_before_anything_compiles(problem, options, message, compilations):
    with pytest.raises(ValueError, match=message):
        vce.simulate(problem, KEY, 10, 2, **options)
    assert not compilations
