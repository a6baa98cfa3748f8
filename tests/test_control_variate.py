import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import sgd_vce as vce

from .support import KEY, RESULTS, approx, assert_close, assert_within_error, unit_problem

# It has a third derivative at θ*, so the twin misses a bias.
SKEWED = unit_problem(
    objective=vce.Objective(lambda x: x @ x / 2 + jax.nn.softplus(2 * x[0] - x[1] - 1)),
    noise=vce.GaussianNoise(C0=0.3),
    step_size=vce.StepSize(0.5, 0.6),
    theta1=vce.GaussianStart([2, -1], 0.1),
)


@pytest.mark.slow
@pytest.mark.optimized
def test_estimates_are_unbiased_and_their_errors_match_their_spread():
    def estimates(key):
        run = vce.simulate(SKEWED, key, 40, 200, burn_in=3, save_at=[], control_variate=True)
        return {name: (getattr(run, name), getattr(run, f"{name}_se")) for name in RESULTS}

    plain = vce.simulate(SKEWED, KEY, 40, 10**6, burn_in=3, save_at=[])
    repeats = jax.device_get(jax.vmap(estimates)(jax.random.split(KEY, 1000)))
    for name, (values, errors) in repeats.items():
        se = np.hypot(getattr(plain, f"{name}_se"), stats.sem(values))
        assert_within_error(values.mean(0), se, np.asarray(getattr(plain, name)), name)
        gaps = (values - values.mean(0)) ** 2 - errors**2
        assert_within_error(gaps.mean(0), stats.sem(gaps), 0, name)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_it_cuts_the_variance_and_changes_no_path(dtype):
    problem, reports = unit_problem(objective=vce.LogCosh(1.0, minimizer=3.0), theta1=3), []
    options = {
        "dtype": dtype,
        "trajectories": 2,
        "progress": lambda *report: reports.append(report),
    }
    reduced = vce.simulate(problem, KEY, 1000, 1024, control_variate=True, **options)
    assert reports == sorted(reports)
    plain = vce.simulate(problem, KEY, 1000, 1024, **options)
    assert (plain.mse_average_se / reduced.mse_average_se) ** 2 > 100
    assert reduced.mse_average.dtype == dtype
    assert_close((reduced.last, reduced.trajectories), (plain.last, plain.trajectories))
    assert_within_error(plain.history.mse_last, plain.history.mse_last_se, reduced.history.mse_last)


@pytest.mark.slow
def test_a_quadratic_gets_its_exact_moments():
    run = vce.simulate(unit_problem(), KEY, 100, 4, burn_in=10, control_variate=True)
    exact = vce.exact_moments(unit_problem(), run.history.t, burn_in=10)
    assert_close(*([getattr(x, name) for name in RESULTS] for x in (run.history, exact)))
    assert run.mse_last_se == 0


@pytest.mark.slow
def test_its_gradient_matches_finite_differences(x64):
    def mse(D):
        problem = unit_problem(objective=vce.LogCosh(1.0), step_size=vce.StepSize(D, 0.6))
        run = vce.simulate(problem, KEY, 30, 16, burn_in=3, control_variate=True)
        return run.mse_average + run.scaled_cov.sum()

    both = jax.jit(jax.value_and_grad(mse))  # One program gives the values too.
    assert both(0.7)[1] == approx((both(0.700001)[0] - both(0.699999)[0]) / 2e-6, rel=1e-6)


def test_a_sampler_is_refused():
    problem = unit_problem(noise=vce.SampledNoise(lambda key, t, x: (x, jnp.ones(1)), S=1, Q=1))
    with pytest.raises(ValueError, match="control_variate needs noise that does not depend"):
        vce.simulate(problem, KEY, 10, 4, control_variate=True)


@pytest.mark.slow
@pytest.mark.parametrize("D", [6, 20], ids=["swamped", "diverged"])
def test_a_twin_that_overshoots_leaves_the_plain_estimates(D):
    problem = unit_problem(objective=vce.LogCosh(0.3, weight=2.0), step_size=vce.StepSize(D, 0.6))
    plain, reduced = (
        vce.simulate(problem, KEY, 1000, 64, control_variate=c) for c in (False, True)
    )
    assert 0 < reduced.mse_average == plain.mse_average
    assert reduced.mse_average_se == plain.mse_average_se
