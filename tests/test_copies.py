"""Intervals from copies, a user's own interval, and contrasts, against plain loops."""

from dataclasses import replace
from functools import cache
from statistics import NormalDist

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import sgd_vce as vce
from sgd_vce.study import Study

from . import plain
from .support import KEY, assert_close, assert_within_error, blocks, random_covariance, unit_problem

P, STEPS, PATHS, BURN_IN, COPIES, LEVEL, BETA = 2, 45, 16, 7, 35, 0.8, 0.5
rng = np.random.default_rng(0)
H, JOINT, CENTRE = random_covariance(rng, P), random_covariance(rng, 2 * P), np.array([0.5, -1.0])
CONTRAST = np.array([[1.0, -1.0], [0.5, 2.0], [0.0, 1.0]])
XI, EPS = plain.innovations(0, JOINT, P, STEPS, PATHS)
PROBLEM = unit_problem(
    objective=vce.Quadratic(H, CENTRE),
    noise=vce.GaussianNoise(*blocks(JOINT, P)),
    step_size=vce.StepSize(0.5, 0.6),
    method=vce.Momentum(BETA),
)
Z = NormalDist().inv_cdf((1 + LEVEL) / 2)


class Spread(vce.Interval):
    name: str = "my spread"
    width: float = 0.5

    def init(self, theta):
        return 0, 0 * theta, 0 * theta

    def update(self, state, step):
        count, total, squares = state
        return count + 1, total + step.theta, squares + step.theta**2

    def bounds(self, state, path, level):
        count, total, squares = state
        radius = self.width * stats.norm.ppf((1 + level) / 2)
        radius *= jnp.sqrt(squares / count - (total / count) ** 2)
        return path.average - radius, path.average + radius


INTERVALS = [vce.Bootstrap(COPIES), vce.TStatistic(3), "hulc", Spread()]
INTERVALS += ["random_scaling", "sandwich", "oracle"]


def iterate(rows, weights=None):
    """θ − θ* at each of these rows' times, for a copy that takes just them."""
    weights = np.ones((STEPS, PATHS, 1)) if weights is None else weights
    errors, z, m = [np.zeros((PATHS, P)) - CENTRE], EPS[rows[0]], 0
    for t, row in enumerate(rows[1:], start=1):
        m = BETA * m + (1 - BETA) * weights[row] * (errors[-1] @ H + XI[row] + z)
        errors.append(errors[-1] - 0.5 * t**-0.6 * m)
        z = z + weights[row] * (EPS[row] - z) / (t + 1)
    return np.array(errors)


@cache
def list_ends():
    """The ends of each interval for C(θ − θ*), by name."""
    rows = np.arange(STEPS)
    path = iterate(rows)[BURN_IN:] @ CONTRAST.T
    mean, n = path.mean(axis=0), len(path)
    words = plain.words(0, 6, STEPS, PATHS, 2).astype(int)
    weights = [2 * (words[..., k // 32, None] >> k % 32 & 1) for k in range(COPIES)]
    copies = np.array([iterate(rows, w)[BURN_IN:].mean(axis=0) for w in weights]) @ CONTRAST.T

    def share_out(count):
        shares = (rows[k::count] for k in range(count))
        return np.array([iterate(x)[x >= BURN_IN].mean(axis=0) for x in shares]) @ CONTRAST.T

    def around(centre, radius):
        return centre - radius, centre + radius

    three, four = share_out(3), share_out(4)  # 2⁻³ ≤ 1 − LEVEL < 2⁻²
    scale = np.sqrt(((path - mean).cumsum(axis=0) ** 2).sum(axis=0) / n**3)
    loading = CONTRAST @ np.linalg.inv(H)
    b = plain.tracked(EPS, lambda t: 1 / t)
    gradients = (iterate(rows)[:-1] @ H + XI[1:] + b[:-1])[BURN_IN - 1 :] @ loading.T
    S, Q, C0 = blocks(JOINT, P)
    kappa = 1 + BURN_IN / n * np.log(BURN_IN / STEPS)
    limit = loading @ (S + kappa * (2 * Q + C0 + C0.T)) @ loading.T
    return {
        "sandwich": around(mean, Z * np.sqrt((gradients**2).mean(axis=0) / n)),
        "oracle": around(mean, Z * np.sqrt(np.diag(limit) / n)),
        "bootstrap": around(mean, Z * copies.std(axis=0, ddof=1)),
        "t_statistic": around(three.mean(0), stats.t.ppf(0.9, 2) * stats.sem(three, axis=0)),
        "hulc": (four.min(axis=0), four.max(axis=0)),
        "my spread": around(mean, 0.5 * Z * path.std(axis=0)),
        "random_scaling": around(mean, vce.random_scaling_quantile(LEVEL) * scale),
    }


def assert_matches_the_loops(run):
    for name, (lower, upper) in list_ends().items():
        assert_close(run.length[name], (upper - lower).mean(axis=0), 1e-4)
        assert_close(run.coverage[name], ((lower <= 0) & (upper >= 0)).mean(axis=0))
    assert_close(run.last, iterate(np.arange(STEPS))[-1] + CENTRE)


@pytest.mark.parametrize("backend", ["scan", pytest.param("kernel", marks=pytest.mark.slow)])
def test_each_interval_is_that_of_a_plain_loop_and_goes_on(backend):
    options = {"intervals": INTERVALS, "level": LEVEL, "contrast": CONTRAST}
    early = vce.simulate(PROBLEM, KEY, 22, PATHS, BURN_IN, backend=backend, **options)
    assert_matches_the_loops(vce.advance(early.state, STEPS, backend=backend))
    # At t = 10, only three of HulC's four runs have left the burn-in.
    at_ten = {name: x[3, 0] for name, x in early.history.length.items()}
    assert [name for name, x in at_ten.items() if np.isnan(x)] == ["hulc"]
    assert all(np.isnan(x[:3]).all() for x in early.history.coverage.values())
    # Random scaling keeps a sum for each contrast.
    assert early.state.paths.iterate.online_stats[1][0].open.last.shape == (3, PATHS)


@pytest.mark.slow
def test_runs_take_weights_as_they_take_the_same_gain():
    weights = replace(PROBLEM, error=vce.Weights(lambda t, s: 1 / t))
    options = {"intervals": vce.TStatistic(3), "level": LEVEL, "contrast": CONTRAST}
    run = vce.advance(vce.init(weights, KEY, PATHS, BURN_IN, **options), STEPS)
    lower, upper = list_ends()["t_statistic"]
    assert_close(run.length["t_statistic"], (upper - lower).mean(axis=0), 1e-4)


@pytest.mark.slow
@pytest.mark.optimized
def test_the_copies_cover_under_a_running_mean():
    # The bootstrap with one nuisance for all its copies would cover 75% here.
    names = ["bootstrap", "t_statistic", "hulc"]
    run = vce.simulate(unit_problem(), KEY, 5000, 2000, intervals=names, save_at=[])
    for name, level in zip(names, (0.95, 0.95, 1 - 2**-5), strict=True):
        assert_within_error(run.coverage[name], run.coverage_se[name], level, name)


class Stale(vce.ErrorProcess):
    def init(self, eps, theta, key):
        return eps

    def step(self, state, t, eps, theta, key):
        return eps, state


class ReadsRow(vce.Method):
    def step(self, state, now):
        return now.gradient / (1 + now.row[0] ** 2), state


def test_the_bootstrap_refuses_added_noise_and_takes_a_random_factor():
    class Shaken(vce.Method):
        added: float

        def step(self, state, now):
            return now.rng.exponential() * now.gradient + self.added * now.rng.normal(), state

    study = Study.from_options("bootstrap", LEVEL, None)
    assert study.statistics(unit_problem(method=Shaken(0.0)))
    with pytest.raises(ValueError, match="the noise that a method adds"):
        study.statistics(unit_problem(method=Shaken(0.1)))


def make_interval(label="mine", **methods):
    methods = {"bounds": lambda self, state, path, level: (path.theta, path.theta)} | methods
    return type(vce.Interval)("Mine", (vce.Interval,), {"name": label, **methods})()


REGRESSION = vce.DataProblem(vce.LeastSquares(), vce.LinearRows([1.0]), vce.StepSize(0.1, 0.6))
CHAIN = vce.MarkovRows(0.0, lambda rng, x: (x / 2 + rng.normal(), (x[None], x)))
REFUSALS = {
    "choose from sandwich": (PROBLEM, ["boot"], None),
    "give an instance": (PROBLEM, [vce.Bootstrap], None),
    "two intervals are named 'bootstrap'": (PROBLEM, ["bootstrap", vce.Bootstrap(7)], None),
    "name of the built-in 'hulc'": (PROBLEM, make_interval("hulc"), None),
    "give it some text": (PROBLEM, make_interval(3), None),
    r"give it the shape \(k, 2\)": (PROBLEM, "sandwich", np.ones((2, 3))),
    "contrast is .*finite": (PROBLEM, "sandwich", [1, np.nan]),
    "contrast is for intervals": (PROBLEM, None, [1, 1]),
    "Weights is none": (unit_problem(error=vce.Weights(lambda t, s: 1 / t)), "bootstrap", None),
    "Stale is none": (unit_problem(error=Stale()), "bootstrap", None),
    "reads now.row": (replace(REGRESSION, method=ReadsRow()), "bootstrap", None),
    '"bootstrap" needs independent': (replace(REGRESSION, rows=CHAIN), "bootstrap", None),
    '"hulc" needs independent': (replace(REGRESSION, rows=CHAIN), "hulc", None),
    r"have shape \(2,\)": (PROBLEM, make_interval(bounds=lambda *_: (0.0, 1.0)), None),
    "returns the shapes": (PROBLEM, make_interval(update=lambda _, x, step: step.theta), None),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_work_is_refused_before_anything_compiles(message, compilations):
    problem, intervals, contrast = REFUSALS[message]
    with pytest.raises(ValueError, match=message):
        vce.simulate(problem, KEY, STEPS, PATHS, intervals=intervals, contrast=contrast)
    assert compilations == []
