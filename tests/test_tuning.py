import itertools
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sgd_vce as vce
from benchmarks.searches import stiff_problem, tuned_value
from sgd_vce.core.host import Meter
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
    values = jax.jit(jax.vmap(value))(*np.array(list(grid)).T)
    result = vce.tune(harmonic(), 1000, over=["D", "alpha"], target=target)
    assert result.after < 1.01 * np.nanmin(values)
    assert result.after == approx(value(*result.values.values()), rel=1e-4)


def test_a_narrow_basin_is_found():
    # D = 1 wipes out the far start in one step.
    problem = unit_problem(step_size=vce.StepSize(0.5, 0.9), theta1=1e3)
    assert vce.tune(problem, 100, "D", "mse_last").values == approx({"step_size.D": 1}, rel=1e-3)


# These are the ends of differential evolution, in `benchmarks.searches.global_value`. In the first
# two, D stops at the overshoot limit, and c must go on moving.
@pytest.mark.optimized
@pytest.mark.parametrize(("seed", "least"), [(40, 173.07), (46, 1.1416), (51, 0.36339)])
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
    return jax.pure_callback(np.square, jax.ShapeDtypeStruct((), x.dtype), x)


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
@pytest.mark.parametrize("steps", [10**5, 10**9])
@pytest.mark.parametrize("penalty", [0, 1])
def test_the_trials_keep_to_their_budget_and_to_the_start(monkeypatch, steps, penalty):
    """A stand-in for the model prefers c = 4, or else penalises any c but the start's."""
    costs = []

    def simulate(problem, key, steps, paths, burn_in, save_at):
        costs.append(steps * paths)
        c = float(problem.error.c)
        value = 2 + np.log(c / 4) ** 2 + penalty * (c != 2)
        return SimpleNamespace(mse_average=1e3 * value / steps, mse_average_se=0.0)

    monkeypatch.setattr(targets, "simulate", simulate)
    result = vce.tune(logistic(2.0), steps, "c", paths=256)
    assert len(costs) <= 9 + 12
    assert max(costs) <= 256 * 65_536
    assert result.values["error.c"] == (2 if penalty else approx(4, rel=0.15))
    assert (result.status == "unchanged") == penalty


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


@pytest.mark.slow
def test_a_simulated_target_uses_common_random_numbers():
    def problem(c):
        return unit_problem(objective=vce.LogCosh(1.0), error=vce.HarmonicGain(c), theta1=2)

    result = vce.tune(problem(3), 200, target="simulated_mse_last", over="c", key=KEY, paths=256)
    grid = [vce.simulate(problem(c), KEY, 200, 256).mse_last for c in np.linspace(0.6, 2, 29)]
    assert result.after == approx(min(grid), rel=1e-3)
    assert "linearised" in vce.tune(problem(3), 200, over="c").caveats[0]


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
@pytest.mark.parametrize(("theta1", "over"), [(0.0, None), (0.03, "D")])
def test_standing_still_is_not_recommended(theta1, over):
    with pytest.raises(ValueError, match="give theta1 the distance"):
        vce.tune(unit_problem(theta1=theta1), 1000, over)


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
