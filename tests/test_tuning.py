import itertools
import json
import math
from dataclasses import replace
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import optimize

import sgd_vce as vce
from benchmarks.searches import stiff_problem, tuned_value
from sgd_vce.cli import main
from sgd_vce.core.host import Meter
from sgd_vce.model.names import apply_changes, get_value
from sgd_vce.tuning import targets

from .support import KEY, approx, assert_within_error, unit_problem


def power(a=0.2, rho=0.9, D=1.0, alpha=0.6):
    return unit_problem(error=vce.PowerGain(a, rho), step_size=vce.StepSize(D, alpha), theta1=1)


def harmonic(c=2.0, D=1.0, alpha=0.6):
    return unit_problem(error=vce.HarmonicGain(c), step_size=vce.StepSize(D, alpha), theta1=1)


@pytest.mark.slow
def test_the_best_power_gain_is_at_the_boundary():
    result = vce.tune(power(), 10**4, over=["error.a", "error.rho"])
    assert (1e4 * result.before, 1e4 * result.after) == approx((96.2, 2.04), rel=3e-3)
    assert (result.status, result.at_boundary) == ("boundary", ("error.a", "error.rho"))
    assert vce.exact_moments(result.problem, 10**4).mse_average == approx(result.after)
    assert vce.check_assumptions(result.problem).theorem2 == "holds"
    assert result.problem.step_size.alpha == 0.6


@pytest.mark.slow
@pytest.mark.compat
def test_the_best_c_for_the_last_iterate():
    result = vce.tune(harmonic(), 10**4, over="c", target="mse_last")
    assert result.values == approx({"error.c": 1.013}, abs=5e-4)
    assert (result.status, result.caveats) == ("converged", ())
    assert vce.tune(result.problem, 10**4, over="c", target="mse_last").after <= result.after


@pytest.mark.parametrize("target", ["mse_average", "mse_last", "mse_bound", "recursive_bound"])
@pytest.mark.slow
@pytest.mark.optimized
def test_it_is_within_a_hundredth_of_a_dense_grid(target):
    def value(D, alpha):
        problem = harmonic(D=D, alpha=alpha)
        if target.endswith("bound"):
            return getattr(vce, target)(problem, 1000)
        return getattr(vce.exact_moments(problem, 1000), target)

    grid = itertools.product(np.geomspace(0.05, 8, 60), np.linspace(0.501, 0.999, 30))
    result = vce.tune(harmonic(), 1000, over=["D", "alpha"], target=target)
    values = jax.jit(jax.vmap(value))(*np.array([tuple(result.values.values()), *grid]).T)
    assert result.after < 1.01 * np.nanmin(values[1:])
    assert result.after == approx(values[0], rel=1e-4)


def test_a_narrow_basin_is_found():
    # D = 1 wipes out the far start in one step.
    problem = unit_problem(step_size=vce.StepSize(0.5, 0.9), theta1=1e3)
    assert vce.tune(problem, 100, "D", "mse_last").values == approx({"step_size.D": 1}, rel=1e-3)


# These are the ends of differential evolution, in `benchmarks.searches.global_value`. In the first
# two, D stops at the overshoot limit, and c must go on moving.
@pytest.mark.optimized
@pytest.mark.parametrize(("seed", "least"), [(40, 173.07), (46, 1.1416), (51, 0.36339)])
@pytest.mark.slow
def test_stiff_problems_end_within_a_hundredth_of_a_global_search(seed, least):
    assert tuned_value(seed) == approx(least, rel=0.01)


@pytest.mark.optimized
def test_a_c_that_rounding_limits_still_has_exact_moments():
    start, axes = stiff_problem(96)[0], np.linalg.qr(np.tri(3)).Q
    objective = vce.Quadratic(axes @ start.objective.H @ axes.T)
    result = vce.tune(replace(start, objective=objective, theta1=axes @ start.theta1), 1000)
    assert "error.c" in result.at_boundary
    assert vce.exact_moments(result.problem, 1000).mse_average == approx(result.after, rel=1e-4)


def by_a_callback(x):
    return jax.pure_callback(np.square, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def by_a_loop(x):
    return jax.lax.while_loop(lambda y: y > 1e3, jnp.sqrt, x**2)


def with_a_nan_slope(x):
    return x**2 + jnp.sqrt(0 * x)


def in_stairs(x):
    return jnp.floor(1e3 * abs(x))


@pytest.mark.parametrize("bowl", [by_a_callback, by_a_loop, with_a_nan_slope, in_stairs])
def test_a_target_needs_no_derivative(bowl):
    def target(problem):
        c, alpha = problem.error.c, problem.step_size.alpha
        return 1 + bowl(c - 3) + bowl(10 * alpha - c - 4)

    result = vce.tune(harmonic(), 10, ["c", "alpha"], target)
    assert result.values == approx({"error.c": 3, "step_size.alpha": 0.7}, abs=2e-3)
    assert result.status == "converged"


def test_the_bar_follows_the_search_to_its_end(monkeypatch):
    stages = []
    monkeypatch.setattr(Meter, "begin", lambda self, stage, total: stages.append([stage, total]))
    monkeypatch.setattr(Meter, "advance", lambda self, work: stages[-1].append(work))
    vce.tune(harmonic(), 10, "c", lambda problem: (problem.error.c - 3) ** 2)
    assert [stage for stage, *_ in stages[:2] + stages[-1:]] == [
        "Scanning",
        "Descending",
        "Polishing",
    ]
    assert all(total == sum(done) for _, total, *done in stages[:-1])


def logistic(c):
    parts = vce.AggregatedLogistic(), vce.LogisticRows([1.0, -0.5]), vce.StepSize(2.0, 0.55)
    return vce.DataProblem(*parts, error=vce.HarmonicGain(c))


@pytest.mark.slow
@pytest.mark.optimized
def test_a_gain_is_judged_on_the_model_itself():
    def simulated(problem):
        return vce.simulate(problem, jax.random.key(1), 2000, 1024, save_at=[])

    result = vce.tune(logistic(2.0), 2000, "c")
    tuned, others = simulated(result.problem), [simulated(logistic(c)) for c in (1, 2, 3, 5, 20)]
    assert tuned.mse_average < 1.05 * min(run.mse_average for run in others)
    # The linearisation would choose the last of those, and promise far less.
    promised = [
        vce.exact_moments(logistic(c), 2000).mse_average for c in (20, *result.values.values())
    ]
    assert promised[0] < promised[1] < tuned.mse_average < others[-1].mse_average / 1.5
    assert_within_error(result.after, 2**0.5 * tuned.mse_average_se, float(tuned.mse_average))
    assert result.after <= result.before


@pytest.mark.slow
@pytest.mark.parametrize("paths", [256, 64])  # The budget cuts the paths, or else the horizon.
@pytest.mark.parametrize("penalty", [0, 1])
def test_the_trials_keep_to_their_budget_and_to_the_start(monkeypatch, paths, penalty):
    """A stand-in for the model prefers c = 4, or else penalises any c but the start's."""
    costs = []

    def simulate(problem, key, steps, paths, burn_in, save_at):
        costs.append(steps * paths)
        c = float(problem.error.c)
        value = 2 + np.log(c / 4) ** 2 + penalty * (c != 2)
        return SimpleNamespace(mse_average=1e3 * value / steps, mse_average_se=0.0)

    monkeypatch.setattr(targets, "simulate", simulate)
    result = vce.tune(logistic(2.0), 10**5, "c", paths=paths)
    assert len(costs) <= 9 + 12
    assert max(costs) <= paths * 65_536
    assert result.values["error.c"] == (2 if penalty else approx(4, rel=0.15))
    assert (result.status == "unchanged") == penalty


@pytest.mark.optimized
def test_the_tuned_average_is_well_clear_of_rounding():
    tuned = vce.tune(harmonic(c=0.3), 1000, over=["D", "alpha"])
    D, alpha = tuned.values.values()
    bolder = vce.exact_moments(harmonic(0.3, 1.03 * D, alpha), 1000).mse_average
    assert bolder == approx(tuned.after, rel=0.02)
    assert "violate c > 1/2" in tuned.caveats[-1]


@pytest.mark.parametrize("over", [["alpha"], ["rho"], ["alpha", "rho"]])
def test_rho_stays_above_two_alpha_minus_one(over):
    def across_the_line(problem):
        return problem.error.rho - 3 * problem.step_size.alpha

    result = vce.tune(power(rho=0.7, alpha=0.8), 10, over, across_the_line)
    assert 0 < result.problem.error.rho - (2 * result.problem.step_size.alpha - 1) < 2e-3
    assert result.status == "boundary"


def test_a_start_that_beats_every_admissible_point_is_kept():
    start = harmonic(alpha=0.4)
    result = vce.tune(start, 10, "alpha", lambda problem: problem.step_size.alpha)
    assert (result.status, result.after, result.problem) == ("unchanged", result.before, start)


def test_a_linearised_target_says_so():
    problem = unit_problem(objective=vce.LogCosh(1.0), theta1=2)
    assert "linearised" in vce.tune(problem, 40, "D", "mse_last").caveats[0]


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        (harmonic(), {"over": ["error.rho"]}, "choose from step_size.D, step_size.alpha, error.c"),
        (harmonic(), {"target": "mse"}, "use one of mse_average"),
        (power(alpha=1.2), {"over": "rho"}, "tune step_size.alpha and error.rho together"),
        (harmonic(alpha=0.4), {"over": "c", "target": "mse_bound"}, "1/2 < alpha < 1"),
        (harmonic(), {"over": "c", "target": "mse_bound"}, "try more steps"),
    ],
)
def test_bad_requests(problem, options, message):
    with pytest.raises(ValueError, match=message):
        vce.tune(problem, 10, **options)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(("theta1", "over"), [(0.0, ["D", "alpha"]), (0.03, "D")])
def test_standing_still_is_not_recommended(theta1, over):
    with pytest.raises(ValueError, match="give theta1 the distance"):
        vce.tune(replace(harmonic(c=1.0), theta1=theta1), 1000, over)


@pytest.mark.slow
@pytest.mark.optimized
def test_the_offset_and_momentum_are_tuned_at_a_long_horizon():
    def problem(offset, beta):
        step_size, method = vce.StepSize(30.0, 0.6, offset), vce.Momentum(beta)
        return unit_problem(step_size=step_size, method=method, theta1=100.0)

    steps = 10**10
    result = vce.tune(problem(0, 0.5), steps, ["offset", "beta"], "mse_last")
    with jax.enable_x64(True):
        grid = itertools.product([1e3, 1e6, 1e9, 1e10], [0, 0.5, 0.9, 0.99])
        values = [vce.exact_moments(problem(*point), steps).mse_last for point in grid]
        assert result.after <= min(values) * (1 + 1e-4)
        assert result.after == approx(vce.exact_moments(result.problem, steps).mse_last, 1e-9, 0)


# Any number, with its range


class Table(vce.Schedule):
    etas: jax.Array

    def __call__(self, t):
        return jnp.asarray(self.etas)[t.astype(int) - 1]


class Lookahead(vce.Method):
    reach: float
    rounds: int = 1
    label: int = eqx.field(default=0, static=True)

    def step(self, state, now):
        return now.gradient_at(now.theta - self.reach * now.step_size * now.gradient), state


class Halving(vce.Schedule):
    half_life: float
    rate: float

    def __init__(self, half_life):
        self.half_life, self.rate = half_life, math.log(2) / half_life

    def __call__(self, t):
        return 0.5 * jnp.exp(-self.rate * t)


def decaying(rate, t, *, power):
    return rate * t**-power


def plain(**parts):
    return unit_problem(**{"error": vce.NoError(), "theta1": 1.0} | parts)


def recur(etas, curvature=1.0, variance=1.0):
    """The last mean square error of `plain`, after these steps."""
    mse = 1.0
    for eta in etas:
        mse = (1 - eta * curvature) ** 2 * mse + eta**2 * variance
    return mse


def minimise_on(function, low, high):
    return optimize.minimize_scalar(function, bounds=(low, high), method="bounded")


@pytest.mark.parametrize("target", ["mse_last", "recursive_bound"])
@pytest.mark.slow
def test_a_free_schedule_becomes_the_kalman_gain(target):
    """The best step is η_t = 1/(t + 1), and then the error is 1/T. Two entries are never used."""
    problem = plain(step_size=Table(np.full(52, 0.3)))
    for ends in (0, 1), (1e-8, np.full(52, 2)):
        result = vce.tune(problem, 51, {"step_size.etas": ends}, target)
        best = [*1 / np.arange(2, 52), 0.3, 0.3]
        np.testing.assert_allclose(result.problem.step_size.etas, best, rtol=1e-3)
        assert (result.after, result.status) == (approx(1 / 51), "converged")


@pytest.mark.optimized
@pytest.mark.slow
def test_a_simulated_schedule_nears_the_best_and_is_not_overfitted():
    def tune(etas):
        problem = plain(step_size=Table(etas))
        return vce.tune(problem, 11, {"step_size.etas": (0, 1)}, "simulated_mse_last")

    # Fitting k numbers to n paths adds about k/n to the error: a χ² with 10 degrees, over 1024.
    assert recur(tune(np.full(10, 0.6)).values["step_size.etas"]) < (1 + 50 / 1024) / 11
    assert tune(1 / np.arange(2, 12)).status == "unchanged"


@pytest.mark.parametrize("bowl", [by_a_callback, with_a_nan_slope, in_stairs])
def test_many_numbers_need_no_derivative(bowl):
    best = np.linspace(0.1, 0.9, 8)

    def target(problem):
        gaps = jnp.asarray(problem.step_size.etas) - best
        return 1 + bowl(gaps + gaps.mean()).sum()

    result = vce.tune(plain(step_size=Table([0.3] * 8)), 10, {"step_size.etas": (0, 1)}, target)
    assert result.problem.step_size.etas == approx(list(best), abs=3e-3)


@pytest.mark.usefixtures("x64")
def test_a_method_that_writes_step_is_tuned_on_common_random_numbers():
    """On F = θ²/2, looking ahead shortens the step η to η (1 − reach · η)."""
    etas = np.arange(1, 20) ** -0.6
    problem = plain(method=Lookahead(0))
    over = {"method.reach": (0, 5)}
    result = vce.tune(problem, 20, over, "simulated_mse_last", key=KEY, paths=256)
    near = result.values["method.reach"] * np.linspace(0.9, 1.1, 5)
    grid = [vce.simulate(plain(method=Lookahead(x)), KEY, 20, 256).mse_last for x in near]
    assert result.after == approx(min(grid), rel=1e-3)
    tuned = recur(etas * (1 - result.problem.method.reach * etas))
    least = min(recur(etas * (1 - reach * etas)) for reach in np.linspace(0, 5, 501))
    assert tuned < (1 + 25 / 256) * least < recur(etas)  # a χ² with 1 degree, over 256


def test_derived_numbers_and_the_constants_of_a_bound_follow():
    problem = plain(objective=vce.Quadratic(2.0), step_size=Halving(3.0))
    result = vce.tune(problem, 20, {"step_size.half_life": (1, 100)}, "mse_last")
    best = minimise_on(lambda x: recur(0.5 * 2 ** (-np.arange(1, 20) / x), 2.0), 1, 20)
    assert result.after == approx(best.fun, rel=1e-6)
    assert result.problem.step_size.rate == approx(math.log(2) / best.x, rel=1e-3)

    result = vce.tune(plain(), 20, {"objective.H": (1, 20)}, "recursive_bound")
    best = minimise_on(lambda H: recur(np.arange(1, 20) ** -0.6, H), 1, 6)
    assert result.after == approx(best.fun, rel=1e-5)


def test_a_number_of_a_model_is_tuned():
    """Scaling the gradient of a mean by k scales the steps by k."""

    def gradient(k, theta, nuisance, row):
        return k * (theta - row)

    model, rows = vce.PlugInModel(Partial(gradient, 2.0)), vce.Resampled(np.array([-1.0, 1.0]))
    problem = vce.DataProblem(model, rows, vce.StepSize(1.0, 0.6), 1.0)
    result = vce.tune(problem, 20, {"model.gradient.k": (0.05, 3)}, "recursive_bound")
    etas = np.arange(1, 20) ** -0.6
    assert result.after == approx(recur(result.values["model.gradient.k"] * etas))
    # The trials on the model may move k, by a χ² with 1 degree over 1024 paths.
    assert result.after < (1 + 25 / 1024) * minimise_on(lambda k: recur(k * etas), 0.05, 1).fun


@pytest.mark.slow
def test_an_array_keeps_to_the_budget_of_one_name(monkeypatch):
    calls = []

    def simulate(problem, key, steps, paths, burn_in, save_at):
        calls.append(steps)
        value = 1 + np.mean((problem.step_size.etas - 0.05) ** 2)
        return SimpleNamespace(mse_last=value, mse_last_se=0.0)

    monkeypatch.setattr(targets, "simulate", simulate)
    problem = vce.DataProblem(vce.LeastSquares(), vce.LinearRows([1.0]), Table(np.full(10, 0.6)))
    result = vce.tune(problem, 11, {"step_size.etas": (0, 1)}, "mse_last")
    assert len(calls) <= 9 + 12
    assert result.after < result.before


def test_given_and_usual_ranges_mix():
    def target(problem):
        return problem.step_size.D + problem.step_size.alpha + problem.error.c

    result = vce.tune(
        harmonic(c=9), 10, {"D": (0, 2), "alpha": None, "error.c": (0.1, 0.4)}, target
    )
    assert result.values == approx(
        {"step_size.D": 0, "step_size.alpha": 0.501, "error.c": 0.1}, abs=1e-5
    )
    assert result.at_boundary == tuple(result.values)
    assert result.caveats == (
        "the start is outside the range of error.c",
        "the values violate c > 1/2",
    )


@pytest.mark.parametrize("name", ["rate", "function.rate", "function.args.0"])
def test_names_reach_into_a_partial(name):
    problem = plain(step_size=Partial(decaying, 0.3, power=0.6))
    assert get_value(problem, f"step_size.{name}") == 0.3
    changed = apply_changes(problem, {f"step_size.{name}": 4.0, "step_size.power": 1.0})
    assert changed.step_size(2.0) == approx(2.0)


def test_ranges_on_the_command_line(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "import jax, jax.numpy as jnp\n"
        "def look_up(etas, t): return etas[t.astype(int) - 1]\n"
        "table = jax.tree_util.Partial(look_up, jnp.full(2, 0.9))\n"
    )
    path = tmp_path / "table.toml"
    path.write_text(
        'steps = 3\npaths = 0\ntheta1 = 1\nstep_size = "mine.py:table"\nnoise = {}\n'
        'objective = { kind = "quadratic", H = 1 }\nerror = { kind = "none" }\n'
    )
    command = ["tune", str(path), "--target", "mse_last", "--over"]
    assert main([*command, "step_size.etas=0:1", "--json"]) == 0
    values = json.loads(capsys.readouterr().out)["values"]
    assert values == {"step_size.etas": approx([1 / 2, 1 / 3], rel=1e-3)}
    main([*command, "step_size.etas=0:0.25"])
    assert "step_size.etas[1] 0.9 0.25" in " ".join(capsys.readouterr().out.split())
    assert main([*command, "step_size.etas=0,1"]) == 2
    assert "step_size.etas=LOW:HIGH" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ("method.reach", "method.reach has no range"),
        ({"method.rich": (0, 1)}, "over has method.rich, which the problem lacks.*method.reach"),
        ({"method": (0, 1)}, "method is not a number or an array; name one of method.reach"),
        ({"method.label": (0, 1)}, "method.label is static"),
        ({"method.rounds": (1, 9)}, "method.rounds is declared an int"),
        ({"method.reach": 1}, r"give \(low, high\)"),
        ({"method.reach": ([0, 0], 1)}, "where each is a number"),
        ({"method.reach": (1, 0)}, "low below high"),
        ({"method.reach": (0, np.inf)}, "give finite ends"),
        ({"step_size.D": (-1, 1)}, "but D is -1; give a number above 0"),
        ({"method.reach": (0, 1)}, "does not cover .*Lookahead.*; tune method.reach with simul"),
    ],
)
def test_a_bad_name_or_range_compiles_nothing(over, message, compilations):
    problem = plain(method=Lookahead(0.5))
    compilations.clear()
    with pytest.raises(ValueError, match=message):
        vce.tune(problem, 10, over)
    assert not compilations


def test_a_number_that_the_target_cannot_see_is_refused():
    with pytest.raises(ValueError, match=r"does not depend on noise\.Q"):
        vce.tune(plain(), 10, {"noise.Q": (0, 1), "noise.S": (0, 1)}, lambda x: x.noise.S)
