import itertools

import jax
import numpy as np
import pytest

import sgd_vce as vce

from .support import KEY, approx, unit_problem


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
def test_the_offset_and_momentum_are_tuned_at_a_long_horizon(capsys):
    def problem(offset, beta):
        step_size, method = vce.StepSize(30.0, 0.6, offset), vce.Momentum(beta)
        return unit_problem(step_size=step_size, method=method, theta1=100.0)

    steps = 10**10
    result = vce.tune(problem(0, 0.5), steps, ["offset", "beta"], "mse_last", progress=True)
    assert "Polishing" in (shown := capsys.readouterr().err) or "Descending" in shown
    with jax.enable_x64(True):
        grid = itertools.product([1e3, 1e6, 1e9, 1e10], [0, 0.5, 0.9, 0.99])
        values = [vce.exact_moments(problem(*point), steps).mse_last for point in grid]
        assert result.after <= min(values) * (1 + 1e-4)
        assert result.after == approx(vce.exact_moments(result.problem, steps).mse_last, 1e-9, 0)
