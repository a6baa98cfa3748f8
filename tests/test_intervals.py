"""Each interval against its definition in plain NumPy, on the same draws."""

from dataclasses import replace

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
    added = (4 / 3 * outer(loaded, loaded) + outer(g, loaded) + outer(loaded, g)).mean(0)
    kappa = n / len(thetas)  # for the gain 2/t
    found = {
        "sandwich": (average, radius(H.mean(0), S, n)),
        "effective": (average, radius(H.mean(0), S + kappa * added, n)),
        "random_scaling": (average, vce.random_scaling_quantile(0.8) * scale),
        "batch_means": (average, stats.t.ppf(0.9, len(means) - 1) * stats.sem(means)),
        "oracle": (average, Z * np.sqrt(np.array([1 + kappa * 4 * 4 / 3, 1]) / n) + 0 * average),
    }
    z = plain.tracked(x, lambda t: 2 / (t + 1))
    paths = [
        plain_corrected(x[:, k], y[:, k], thetas[:, k], z[:, k], burn_in) for k in range(PATHS)
    ]
    return found | {"corrected": tuple(np.stack(paths, 1))}


def plain_corrected(x, y, thetas, z, burn_in):
    """It keeps each row's anchor and weight, and solves from all of them at each stage."""
    anchors, weights, reach, move = np.tile(thetas[0], (len(x), 1)), np.zeros(len(x)), None, 0

    def fit(t):
        rows, w = slice(1, t), weights[1:t] / weights[1:t].sum()
        a, nu = anchors[rows], z[: t - 1]
        g, H, M = terms(a, nu, x[rows], y[rows])
        slope, loading = np.tensordot(w, H, 1), w @ M
        at_anchor = ((H + slope) @ a[..., None])[..., 0] / 2 + (M + loading) * nu[:, None] / 2
        total = g + loading * (x[rows] - nu)[:, None]
        level = w @ (at_anchor - g - loading * x[rows, None])
        return slope, level, (w**2 * total.T) @ total / (w @ w), 1 / (w @ w)

    ends = {k << octave for k in range(8, 16) for octave in range(4, 9)} | {*range(16, 128, 16)}
    for t in range(2, len(x) + 1):
        weights[: t - 1] *= t != burn_in + 1
        weights[t - 1] = 1
        if t in ends and t < len(x):
            anchor, (slope, level, noise, n) = anchors[t - 1], fit(t)
            size, noise = noise.trace(), noise / noise.trace()
            downhill, gone = level - slope @ anchor, thetas[t - 1] - anchor
            reach = reach or np.sqrt(gone @ noise @ gone)
            steepness = np.sqrt(downhill @ np.linalg.solve(noise, downhill))
            overshot = np.sum(downhill * move) < 0
            move = np.linalg.solve(slope + steepness / reach * noise, downhill) * min(16 * n / t, 1)
            travels = np.sqrt(move @ noise @ move) > reach / 2
            reach *= (0.5 if overshot else 1.5) if travels else 1
            w, nu, rows = weights[1:t], z[: t - 1], (x[1:t], y[1:t])
            (g, _, M), at_iterates = (
                terms(anchors[1:t], nu, *rows),
                terms(thetas[: t - 1], nu, *rows),
            )
            squares = (g**2).sum(1)
            was_far = squares[w == 1].mean() < np.average(squares, weights=w**2) / 8
            is_far = n * steepness**2 / size > 13 or (t < 256 and (travels or was_far))
            loaded = (w @ M) * np.average(rows[0] - nu, weights=w)
            own, sgd = (
                ((w @ each + loaded) ** 2 / (w**2 @ g**2)).sum() for each in (g, at_iterates[0])
            )
            if is_far and sgd < own / 4:
                move = np.average(thetas[: t - 1], axis=0, weights=w) - anchor
            weights *= 1 / 8 if is_far else max(1 - (64 / t) ** 2, 0.5)
            anchors[t:] = anchor + move
    slope, level, noise, n = fit(len(x))
    return np.linalg.solve(slope, level), radius(slope[None], noise[None], n)[0]


def assert_as_defined(history, row, burn_in, size=None):
    expected = plain_intervals(*plain_run(int(history.t[row])), burn_in, size)
    for name in history.coverage:
        centre, half = expected[name]
        covered = abs(centre - [0, 2]) <= half
        for result, values in ("coverage", covered), ("length", 2 * half):
            found = [getattr(history, result + se)[name][row] for se in ("", "_se")]
            assert_close(found[0], values.mean(0), 2e-4)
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


SLOW, SCALES = vce.PowerGain(0.2, 0.9), np.array([1, 0.01])
LOGISTIC = vce.AggregatedLogistic(), vce.LogisticRows([2, -1] / SCALES, np.diag(SCALES**2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "rows", "start", "gain"),
    [
        (*LOGISTIC, 0.0, vce.PowerGain(1, 1)),
        (*LOGISTIC, 0.0, SLOW),
        (*LOGISTIC, -5.0, SLOW),
        (vce.CentredRegression(), vce.LinearRows([10.0]), 1000.0, SLOW),
        (vce.Quantile(0.25), vce.LinearRows([1.0, 1.0], noise=3, intercept=True), 0.0, SLOW),
        (vce.Quantile(0.9), vce.LinearRows([10.0, -2.0], noise=0.1, intercept=True), 0.0, SLOW),
    ],
    ids=lambda x: type(x).__name__,
)
@pytest.mark.optimized
def test_the_corrected_interval_holds_with_any_gain_and_no_burn_in(model, rows, start, gain):
    problem = vce.DataProblem(model, rows, vce.StepSize(0.5, 0.55), start, gain)
    run = vce.simulate(problem, KEY, 10_000, 2048, intervals="corrected", save_at=[])
    assert_within_error(run.coverage["corrected"], run.coverage_se["corrected"], 0.95)
    efficient = vce.limit_covariance(replace(problem, error=vce.PowerGain(1, 0.6)))
    usual = 2 * 1.96 * np.sqrt(np.diag(efficient) / 10_000)
    np.testing.assert_allclose(run.length["corrected"], usual, rtol=0.05)


@pytest.mark.slow
@pytest.mark.optimized
def test_markov_rows_get_a_long_run_covariance():
    """The rows' long-run variance is 25. The gradient has it once, and the running mean twice."""

    def step(rng, state):
        state = 0.8 * state + rng.normal(2)
        return state, state

    model = vce.PlugInModel(lambda theta, nu, row: theta - row[0] + nu, lambda row: row[1])
    rows, names = vce.MarkovRows(np.zeros(2), step), ["corrected", "effective"]
    problem = vce.DataProblem(model, rows, vce.StepSize(1.0, 0.6), truth=0.0)
    run = vce.simulate(problem, KEY, 20_000, 1024, intervals=names, save_at=[])
    for name, variance in zip(names, (50, 75), strict=True):
        assert_within_error(run.coverage[name], run.coverage_se[name], 0.95, name)
        assert_close(run.length[name], np.array([3.92 * (variance / 20_000) ** 0.5]), 0.03)


@pytest.mark.slow
def test_a_learned_nuisance_on_markov_rows_gets_a_long_run_covariance():
    """Each column's long-run variance is 25. With θ at its root, ν has the curvature 3/2.

    The joint root errs by 4/3 of the difference of the columns' means. The average weighs the noise
    of ν, (4 row[1] − row[0]) / 3, with weights whose mean is 1 and whose mean square is 3/2.
    """

    def step(rng, state):
        state = 0.8 * state + rng.normal(2)
        return state, state

    model = vce.PlugInModel(
        lambda theta, nu, row: theta - row[0] + nu,
        nuisance_gradient=lambda theta, nu, row: 2 * (nu - row[1]) + theta[0] / 2,
        initial_nuisance=0.0,
    )
    rows = vce.MarkovRows(np.zeros(2), step)
    problem = vce.DataProblem(model, rows, vce.StepSize(1.0, 0.6), truth=0.0)
    variances = {"corrected": 50 * 16 / 9, "effective": 25 * (1 + 2 / 3 + 17 / 9 * 3 / 2)}
    run = vce.simulate(problem, KEY, 20_000, 1024, intervals=list(variances), dtype="float64")
    for name, variance in variances.items():
        assert_within_error(run.coverage[name], run.coverage_se[name], 0.95, name)
        assert_close(run.length[name], np.array([3.92 * (variance / 20_000) ** 0.5]), 0.03)


class OwnHarmonic(vce.GainProcess):
    def gain_at(self, t):
        return 3 / (t + 2)

    def weight_limits(self, alpha):
        return vce.WeightLimits(6 / 5, 1.0)


@pytest.mark.parametrize(
    ("gain", "twin"),
    [
        (vce.RunningMean(), None),
        (vce.HarmonicGain(0.8), None),
        (vce.PowerGain(1, 0.6), None),
        (OwnHarmonic(), vce.HarmonicGain(3)),
    ],
)
@pytest.mark.slow
def test_the_oracle_has_the_limit_for_its_burn_in(gain, twin):
    problem = unit_problem(noise=vce.GaussianNoise(18, 19, -18), error=twin or gain)
    exact = vce.exact_moments(problem, 10**12, 7 * 10**11).scaled_cov[0]
    run = vce.simulate(replace(problem, error=gain), KEY, 10, 2, 7, intervals="oracle", level=0.8)
    assert_close(3 * (run.length["oracle"] / (2 * Z)) ** 2, exact, 2e-3)


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        (CENTRING, {"intervals": ["jackknife"]}, "intervals has 'jackknife'; choose from"),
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
