"""A model on its rows, against plain NumPy loops on the same draws."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import sgd_vce as vce
from sgd_vce.model import solution
from sgd_vce.model.rng import Variates
from sgd_vce.model.solution import find_solution

from . import plain
from .support import KEY, Z_LIMIT, assert_close, assert_within_error

STEP, THETA = vce.StepSize(0.3, 0.6), np.array([0.5, -1.0, 0.25])
COV = np.array([[1.0, 0.5], [0.5, 2.0]])
STEPS, PATHS = 60, 16
MOVES = np.array([[0.2, 0.8, 0.0], [0.1, 0.3, 0.6], [0.5, 0.0, 0.5]])
REWARDS, STATIONARY = np.array([1.0, -2.0, 4.0]), np.array([35, 40, 48]) / 123


def walk(rng, state):
    following = rng.choice(jnp.asarray(MOVES)[state])
    here, there = jax.nn.one_hot(state, 3), jax.nn.one_hot(following, 3)
    return following, (here, here @ REWARDS, there)


def eta(t):
    return 0.3 * t**-0.6


def test_logistic_rows_with_a_covariance_an_intercept_and_minibatches():
    rows = vce.LogisticRows(THETA, COV, intercept=True)
    gain = vce.HarmonicGain(1.5, initial=0.5)
    problem = vce.DataProblem(vce.AggregatedLogistic(), rows, STEP, 0.1, gain, batch=2)
    run = vce.simulate(problem, KEY, STEPS, PATHS)

    x = plain.normals(0, 0, STEPS, PATHS, 4).reshape(STEPS, PATHS, 2, 2) @ np.linalg.cholesky(COV).T
    x = np.insert(x, 0, 1, axis=-1)
    y = plain.uniforms(0, 1, STEPS, PATHS, 2) < special.expit(x @ THETA)
    nu, theta = plain.tracked((x * y[..., None]).mean(2), lambda t: 1.5 / t, 0.5), np.full(3, 0.1)
    for t in range(1, STEPS):
        fitted = special.expit((x[t] * theta[..., None, :]).sum(-1, keepdims=True))
        theta = theta - eta(t) * ((x[t] * fitted).mean(1) - nu[t - 1])
    assert_close(run.last, theta)
    assert_close(run.mse_last, ((theta - THETA) ** 2).sum(1).mean())
    assert_close(run.mse_error, ((nu[-1] - find_solution(problem).nu) ** 2).sum(1).mean())


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["scan", "kernel"])
def test_centred_td_along_a_chain_with_momentum_and_a_projection(backend):
    problem = vce.DataProblem(
        *(vce.TD(0.8, centred=True), vce.MarkovRows(1, walk), STEP),
        method=vce.Momentum(0.5),
        project=lambda theta: jnp.minimum(theta, 1.0),
    )
    run = vce.simulate(problem, KEY, STEPS, PATHS, backend=backend)

    state, paths = np.ones(PATHS, int), np.arange(PATHS)
    theta, m, nu = np.zeros((PATHS, 3)), 0, 0
    for t, u in enumerate(plain.uniforms(0, 1, STEPS, PATHS, 1)):
        following = (MOVES.cumsum(1)[state] < u).sum(1)
        if t:
            error = REWARDS[state] - nu + 0.8 * theta[paths, following] - theta[paths, state]
            m = 0.5 * m - 0.5 * error[:, None] * np.eye(3)[state]
            theta = np.minimum(theta - eta(t) * m, 1)
        nu, state = nu + (REWARDS[state] - nu) / (t + 1), following
    assert_close(run.last, theta)

    found = find_solution(problem)
    values = np.linalg.solve(np.eye(3) - 0.8 * MOVES, REWARDS - STATIONARY @ REWARDS)
    assert_within_error(found.theta, found.variance**0.5, values)
    assert found.variance.max() < 0.005**2
    with pytest.raises(vce.HypothesisError, match="independent rows"):
        vce.exact_moments(problem, 10)


def test_a_resampled_table_and_a_statistic_that_reads_theta():
    table = pd.DataFrame({"x": np.arange(7.0) ** 2 / 10, "name": list("abcdefg")})
    model = vce.PlugInModel(
        lambda theta, nu, row: theta - row["x"] + nu,
        lambda theta, row: theta[0] * row["x"] / 2,
        statistic_reads_theta=True,
    )
    problem = vce.DataProblem(model, vce.Resampled(table), STEP, 2.0)
    run = vce.advance(vce.init(problem, KEY, PATHS), STEPS)

    x = table.x.values[plain.words(0, 1, STEPS, PATHS, 1)[..., 0] * 7 >> 32]
    theta, nu = 2.0, x[0]
    for t in range(1, STEPS):
        theta, nu = theta - eta(t) * (theta - x[t] + nu), nu + (theta * x[t] / 2 - nu) / (t + 1)
    assert_close(run.last[:, 0], theta)
    assert_close(run.mse_last, ((theta - 1.3 / 1.65) ** 2).mean())
    with pytest.raises(vce.HypothesisError, match="feeds back"):
        vce.cumulative_error_bound(problem, 10)


def test_rng_gives_new_numbers_of_the_right_law_at_each_call():
    n, weights = 20_000, np.arange(100) / 4950

    def sampler(rng):
        keyed = [jax.random.uniform(rng.key()) for _ in range(2)]
        normals = jax.scipy.special.ndtr(jnp.append(rng.normal((1, 2)), rng.normal()))
        whole = rng.integers(3), rng.integers(2**31 - 1, 1)[0], rng.choice(weights)
        return jnp.stack([*keyed, *normals, *rng.uniform(2)]), whole

    rows = vce.SampledRows(sampler)
    draw = jax.jit(jax.vmap(lambda variates: rows.draw(None, variates, None)[1]))
    uniform, (few, many, chosen) = draw(Variates.from_key(KEY, rows.counts, "f4", n))
    uniform = np.column_stack([uniform, np.asarray(many) / 2**31])
    assert min(stats.kstest(column, "uniform").pvalue for column in uniform.T) > 1e-4
    assert_within_error(np.corrcoef(uniform.T), n**-0.5, np.eye(8))
    for drawn, law in (few, np.full(3, 1 / 3)), (chosen, weights):
        assert_within_error(np.bincount(drawn) / n, np.sqrt(law * (1 - law) / n), law)


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (vce.LeastSquares(), vce.LinearRows(THETA, COV, 2.0, intercept=True)),
        (vce.Logistic(), vce.LogisticRows(3 * THETA, COV, intercept=True)),
        (vce.AggregatedLinear(), vce.LinearRows(THETA, COV, 2.0, intercept=True)),
        (vce.AggregatedLogistic(), vce.LogisticRows(THETA[:2], COV)),
        (vce.CentredRegression(), vce.LinearRows(THETA[:2], COV, 0.5)),
        (vce.Quantile(0.8), vce.LinearRows(THETA, COV, 2.0, intercept=True)),
    ],
    ids=lambda x: type(x).__name__,
)
def test_each_closed_form_agrees_with_sampled_means(model, rows):
    found, n, rng = (
        find_solution(vce.DataProblem(model, rows, STEP)),
        400_000,
        np.random.default_rng(0),
    )
    x = rng.multivariate_normal([0, 0], COV, n)
    x = np.insert(x, 0, 1, axis=1) if rows.intercept else x
    if isinstance(rows, vce.LinearRows):
        y = x @ rows.theta + rows.noise * rng.normal(size=n)
    else:
        y = 1.0 * (rng.random(n) < special.expit(x @ rows.theta))

    def terms(row):
        theta, nu = jnp.asarray(found.theta), jnp.asarray(found.nu)
        g, eps = model.g(theta, nu, row), model.phi(row, float) - nu
        slopes = jax.jacfwd(model.smoothed, (0, 1))(theta, nu, row, 0.1)
        return g, eps, *slopes, jnp.outer(g, g), jnp.outer(eps, eps), jnp.outer(g, eps)

    samples = [np.asarray(term, float) for term in jax.jit(jax.vmap(terms))((x, y))]
    for sample, expected in zip(samples, (0, 0, *found[2:7]), strict=True):
        assert_within_error(sample.mean(0), sample.std(0) / n**0.5 + 1e-7, expected)


def test_a_resampled_quantile_is_solved_exactly():
    y = np.random.default_rng(0).normal(size=101)
    problem = vce.DataProblem(vce.Quantile(0.3), vce.Resampled((np.ones(101), y)), STEP)
    assert_close(vce.minimizer(problem), np.sort(y)[30:31], 1e-6)


@pytest.mark.slow
def test_the_theory_takes_a_mean_field_that_is_not_a_gradient():
    H = np.array([[1.0, 0.8], [-0.3, 0.5]])
    model = vce.PlugInModel(lambda theta, nu, x: H @ theta - x + nu[::-1] / 2, lambda x: x**2)
    data = np.random.default_rng(0).normal(size=(50, 2))
    problem = vce.DataProblem(model, vce.Resampled(data), STEP, np.ones(2), batch=3)
    run, exact = vce.simulate(problem, KEY, 200, 4096), vce.exact_moments(problem, 200)
    assert exact.linearised
    for name in "mse_last", "bias_average", "scaled_cov":
        assert_within_error(getattr(run, name), getattr(run, f"{name}_se"), getattr(exact, name))

    xi, loaded = -data, (data**2)[:, ::-1] / 2
    effective = (np.cov((xi + loaded).T, ddof=0) + np.cov(loaded.T, ddof=0)) / 3
    assert_close(vce.limit_covariance(problem), np.linalg.solve(H, np.linalg.solve(H, effective).T))
    assert vce.check_assumptions(problem)["gradient"].verdict == "violated"
    with pytest.raises(vce.HypothesisError, match="a gradient"):
        vce.recursive_bound(problem, 10)


@pytest.mark.slow
def test_the_verdicts_are_on_the_real_loss():
    rows = vce.LogisticRows(THETA[:2])
    report = vce.check_assumptions(vce.DataProblem(vce.AggregatedLogistic(), rows, STEP))
    verdicts = [report[name].verdict for name in ("mu", "centred", "iid")]
    assert verdicts == ["suspect", "holds", "suspect"]
    problem = vce.DataProblem(vce.LeastSquares(), vce.LinearRows(THETA[:2], COV), STEP)
    report = vce.check_assumptions(problem)
    assert (report["mu"].verdict, report["sigma2"].verdict) == ("holds", "suspect")
    assert_close(report["mu"].figure, np.linalg.eigvalsh(COV)[0])
    with pytest.warns(vce.UnprovedConstantWarning, match="linearis"):
        vce.recursive_bound(problem, 10)


@pytest.mark.slow
@pytest.mark.optimized
def test_errors_are_measured_about_a_truth_whose_own_error_is_counted():
    def sampler(rng):
        x = rng.normal(3)
        return x, x @ THETA + rng.normal()

    problem = vce.DataProblem(vce.LeastSquares(), vce.SampledRows(sampler), STEP)
    found = find_solution(problem)
    assert_close(found.variance, np.full(3, 2.0**-23), 0.2)
    assert_within_error(found.theta, found.variance**0.5, THETA)
    own, given = (
        vce.simulate(x, KEY, 20_000, 1024, intervals="random_scaling")
        for x in (problem, replace(problem, truth=THETA))
    )
    assert_close(own.bias_average_se**2, given.bias_average_se**2 + found.variance, 1e-3)
    assert abs(own.mse_average - given.mse_average) < given.mse_average_se / 2
    assert (own.coverage_se["random_scaling"] > 0).all()


@pytest.mark.slow
def test_jit_and_grad_pass_through_the_solution(x64):
    data = np.random.default_rng(0).normal(size=(30, 3))

    def loss(shift):
        rows = vce.Resampled((data[:, :2], data[:, 2] + shift * data[:, 0] ** 2))
        problem = vce.DataProblem(vce.AggregatedLinear(), rows, STEP)
        run = vce.simulate(problem, KEY, 30, PATHS, intervals=["sandwich", "batch_means"])
        return run.mse_average + run.length["sandwich"].sum() + run.length["batch_means"].sum()

    assert_close(jax.jit(jax.grad(loss))(0.5), (loss(0.5 + 1e-5) - loss(0.5 - 1e-5)) / 2e-5, 1e-6)


def sampled(sampler, model=None):
    return vce.DataProblem(model or vce.LeastSquares(), vce.SampledRows(sampler), STEP)


def leaky(rng, state):
    return rng.choice(jnp.asarray(MOVES * [[1], [0.9], [1]])[state]), state


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: vce.MarkovRows(0, leaky), r"sum to 0.9 in row \[1\]"),
        (lambda: vce.SampledRows(lambda rng: rng.choice([0.5, 0.6])), "sum to 1.1"),
        (lambda: vce.LinearRows(THETA, COV), "give a 3×3 matrix"),
        (lambda: vce.LogisticRows(THETA, np.eye(3), intercept=True), "give a 2×2 matrix"),
        (lambda: sampled(lambda rng: rng.normal(3)), "LeastSquares needs a table and one column"),
        (lambda: sampled(lambda rng: "row"), "a row holds 'row'"),
        (lambda: sampled(lambda key: jax.random.normal(key, ())), "first argument is an rng"),
        (lambda: sampled(lambda rng: MOVES[rng.integers(3)]), "use jax.numpy"),
        (lambda: sampled(lambda rng: jax.vmap(lambda _: rng.normal())(THETA)), "repeat its"),
        (
            lambda: sampled(lambda rng: rng.normal(2), vce.PlugInModel(lambda t, _, x: t - x[2])),
            "the model does not fit the rows",
        ),
        (lambda: vce.DataProblem(vce.Logistic(), vce.LinearRows(THETA), STEP), "use 0 and 1"),
        (lambda: vce.DataProblem(vce.TD(0.5), vce.LinearRows(THETA), STEP), "TD needs rows"),
        (lambda: vce.DataProblem(vce.Logistic(), MOVES, STEP), "rows is"),
        (lambda: vce.DataProblem(vce.Logistic(), vce.LogisticRows(THETA), STEP, [0, 0]), "agree"),
        (lambda: vce.DataProblem(vce.Logistic(), vce.LogisticRows(1), STEP, batch=0), "batch is 0"),
        (lambda: vce.Resampled(iter([MOVES])), "give an array"),
    ],
)
def test_bad_input_gets_one_line_before_anything_compiles(build, message, compilations):
    with pytest.raises(ValueError, match=message) as refusal:
        build()
    assert "\n" not in str(refusal.value)
    assert not compilations


def test_separated_labels_have_no_truth():
    x = np.array([-2.0, -1, 1, 2])
    with pytest.raises(ValueError, match="no single root"):
        vce.minimizer(vce.DataProblem(vce.Logistic(), vce.Resampled((x, x > 0)), STEP))


@pytest.mark.slow
@pytest.mark.parametrize("D", [0.1, 5.0])
@pytest.mark.optimized
def test_a_tuned_step_is_stable_on_the_model_itself(D):
    """The linearisation alone prefers a step at which a row's own curvature makes θ explode."""
    rows = vce.LinearRows(np.linspace(0, 1, 5), 0.5 ** abs(np.subtract.outer(*[range(5)] * 2)))
    start = vce.DataProblem(vce.AggregatedLinear(), rows, vce.StepSize(D, 0.6))
    tuning = vce.tune(start, 500, over="step_size.D")
    assert (tuning.before == np.inf) == (D == 5)
    others = (replace(start, step_size=vce.StepSize(D, 0.6)) for D in (0.05, 0.1, 0.15, 0.2, 0.3))
    tuned, *errors = (
        vce.simulate(x, jax.random.key(1), 500, 1024, save_at=[]).mse_average
        for x in (tuning.problem, *others)
    )
    assert tuned < 1.1 * min(errors)


@pytest.mark.slow
@pytest.mark.optimized
def test_a_tuned_offset_is_no_worse_on_the_model_itself():
    """With an offset near T the linearisation gains 4%, and the model's error doubles."""
    start = vce.DataProblem(vce.LeastSquares(), vce.LinearRows(np.ones(5)), vce.StepSize(0.1, 0.6))
    tuned = vce.tune(start, 10**6, over=["D", "alpha", "offset"], paths=128).problem
    before, after = (vce.simulate(x, KEY, 10**6, 128, save_at=[]) for x in (start, tuned))
    se = np.hypot(before.mse_average_se, after.mse_average_se)
    assert after.mse_average < before.mse_average + Z_LIMIT * se


def test_float64_takes_over_where_float32_would_round_the_nuisance():
    data = 1e7 + np.random.default_rng(0).normal(size=50)
    model = vce.PlugInModel(lambda theta, nu, x: theta - (x - nu), lambda x: x)
    run = vce.simulate(vce.DataProblem(model, vce.Resampled(data), STEP), KEY, STEPS, PATHS)
    assert run.state.dynamics.dtype == np.float64
    assert np.isfinite(run.mse_average)


def draw_signs(rng):
    x = rng.normal(1)
    return x, jnp.sign(x[0] + rng.normal())


def test_drawn_rows_are_checked_even_with_a_given_truth():
    problem = replace(sampled(draw_signs, vce.Logistic()), truth=0.3)
    with pytest.raises(ValueError, match="the label -1"):
        vce.simulate(problem, KEY, STEPS, PATHS)


class OwnGain(vce.GainProcess):
    def gain_at(self, t):
        return 0.6 / t


class StartedGain(OwnGain):
    @property
    def z0(self):
        return jnp.full(1, 7.0)


@pytest.mark.parametrize(("gain", "initial"), [(OwnGain(), None), (StartedGain(), 7.0)])
@pytest.mark.slow
def test_a_gain_of_your_own_starts_the_nuisance_like_a_built_in_one(gain, initial):
    rows = vce.Resampled((np.linspace(-1, 1, 9), np.linspace(49, 51, 9)))
    own, built_in = (
        vce.DataProblem(vce.ControlVariateMean(), rows, STEP, error=error)
        for error in (gain, vce.HarmonicGain(0.6, initial))
    )
    assert_close(*(vce.simulate(x, KEY, STEPS, PATHS).last for x in (own, built_in)))
    assert_close(*(vce.exact_moments(x, STEPS).mse_last for x in (own, built_in)))


class ScaledGain(vce.GainProcess):
    factor: float

    def gain_at(self, t):
        return self.factor / t


def test_a_swept_gain_of_your_own_keeps_the_start_that_linearise_gave_it():
    data = 3 + np.linspace(-1, 1, 9), np.linspace(49, 51, 9)
    linear = vce.linearise(vce.ControlVariateMean(), data)
    own, built_in = (
        linear.problem(STEP, gain) for gain in (ScaledGain(1.0), vce.HarmonicGain(0.6))
    )
    results = vce.sweep(own, KEY, {"error.factor": [0.6]}, steps=STEPS, paths=PATHS, theory=False)
    assert_close(results.mse_last.values[0, -1], vce.simulate(built_in, KEY, STEPS, PATHS).mse_last)


@pytest.fixture
def small_tiers(monkeypatch):
    """The usual tier has 2¹⁶ rows, and serves 1310 steps."""
    monkeypatch.setattr(solution, "_USUAL_STEPS", 2**6)
    monkeypatch.setattr(solution, "SHORT_TIER", -1)
    model = vce.PlugInModel(lambda theta, nu, x: theta - x[0] + nu, lambda x: x[1])
    return sampled(lambda rng: 0.25 + rng.normal(2), model)


@pytest.mark.slow
def test_a_longer_horizon_is_measured_about_a_better_estimate(small_tiers, tmp_path, capsys):
    def sweep(steps):
        options = {"steps": steps, "paths": PATHS, "theory": False, "out": tmp_path}
        return vce.sweep(small_tiers, KEY, {"step_size.D": [0.3]}, **options).isel(t=-1)

    runs = {steps: vce.simulate(small_tiers, KEY, steps, PATHS) for steps in (1310, 1311)}
    for steps, run in runs.items():
        # The estimate's variance is 2 / rows, and the average's is at least 2 / steps.
        variance = run.state.dynamics.oracle.truth_variance
        assert variance < 0.02 * 2 / steps * (1 + Z_LIMIT * (2 / 1024) ** 0.5)
        assert_within_error(run.state.dynamics.minimizer, variance**0.5, 0)
        assert_close(sweep(steps).bias_average.values[0], run.bias_average, 1e-3)
    assert "1 stored cell is outdated" in capsys.readouterr().err
    assert vce.minimizer(small_tiers) == runs[1310].state.dynamics.minimizer
    with pytest.raises(ValueError, match="at most 1,310 steps; give the problem its truth"):
        vce.advance(runs[1310].state, 1311)
    with pytest.raises(ValueError, match="give truth"):
        vce.simulate(small_tiers, KEY, 10**8, PATHS)


def test_with_a_given_truth_a_run_goes_on_to_any_horizon(small_tiers):
    problem = replace(small_tiers, truth=0.0)
    short, straight = (vce.simulate(problem, KEY, steps, PATHS) for steps in (100, 1000))
    assert_close(vce.advance(short.state, 1000).mse_error, straight.mse_error)
    assert abs(straight.state.dynamics.oracle.nu - 0.25) < Z_LIMIT / 2**8
