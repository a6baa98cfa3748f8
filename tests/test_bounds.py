import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sgd_vce as vce

from .support import KEY, Z_LIMIT, approx, blocks, random_covariance, reference, unit_problem

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("case", reference("bounds"))
@pytest.mark.parametrize("constants", ["given", "worked out"])
def test_reference_bounds_and_slopes(case, constants):
    def bound(D, alpha):
        problem = unit_problem(step_size=vce.StepSize(D, alpha))
        known = {name: case[name] for name in ("mu", "L", "sigma2", "B")}
        if constants == "worked out":
            noise, known = vce.GaussianNoise(case["sigma2"] / 2, case["B"] / 2), {}
            objective = vce.Quadratic(np.diag([case["mu"], case["L"]]))
            problem = vce.Problem(objective, noise, problem.error, problem.step_size, 0.0)
        return vce.theorem1_bound(problem, case["t"], a_n=case["a_n"], **known)

    point = case["D"], case["alpha"]
    result = bound(*point)
    assert result.n == approx(case["n"], rel=1e-12)
    assert result.value == approx(case.get("bound", np.inf), rel=1e-10)
    assert result.value == result.transient + result.noise + result.error
    if case["applies"]:
        slopes = jax.grad(lambda *point: bound(*point).value, (0, 1))(*point)
        assert slopes == approx((case["d_dD"], case["d_dalpha"]), rel=1e-9)


def test_n_is_the_same_for_float32_inputs():
    problem = unit_problem(step_size=vce.StepSize(np.float32(0.4), np.float32(0.8)))
    assert vce.theorem1_bound(problem, 10).n == 10**5


def test_the_slack_on_the_unit_problem():
    exact = vce.exact_moments(unit_problem(), 1e5).mse_last
    assert vce.mse_bound(unit_problem(), 1e5) / exact == approx(8.0, abs=0.05)
    assert vce.recursive_bound(unit_problem(), 1e5) / exact == approx(1.13, abs=0.005)


def random_problem(rng, kind):
    options = {"loading": rng.normal(size=(2, 3))}
    if kind == "harmonic":
        error = vce.HarmonicGain(rng.uniform(0.2, 5), initial=rng.normal(size=3), **options)
    elif kind == "power":
        error = vce.PowerGain(rng.uniform(0.02, 1), rng.uniform(0.3, 1), **options)
    else:
        remainder = jax.tree_util.Partial(fading, rng.normal(size=2), rng.uniform(0.3, 1))
        error = vce.RunningMean(remainder=remainder, **options)
    return vce.Problem(
        vce.Quadratic(0.3 * random_covariance(rng, 2) + rng.uniform(0.5, 2) * np.eye(2)),
        vce.GaussianNoise(*blocks(random_covariance(rng, 5, rng.integers(1, 6)), 2)),
        error,
        vce.StepSize(10 ** rng.uniform(-1, 0.4), rng.uniform(0.51, 0.85)),
        vce.GaussianStart(10 ** rng.uniform(-2, 2) * rng.normal(size=2), rng.uniform()),
    )


def fading(size, rate, t):
    return size * t**-rate


@pytest.mark.parametrize("kind", ["harmonic", "power", "remainder"])
@pytest.mark.optimized
@pytest.mark.slow
def test_no_bound_falls_below_the_exact_moments(kind):
    longest = 30_000 if kind == "remainder" else 300_000  # Only the others go on in leaps.
    times, applied = np.unique(np.geomspace(1, longest, 40).astype(int)), 0
    for seed in range(25):
        problem = random_problem(np.random.default_rng(seed), kind)
        exact, theorem = (
            vce.exact_moments(problem, times).mse_last,
            vce.theorem1_bound(problem, times),
        )
        assert (vce.recursive_bound(problem, times) >= exact * (1 - 1e-12)).all()
        assert (theorem.value >= exact).all()
        assert (np.isfinite(theorem.value) == (times >= theorem.n)).all()
        applied += np.isfinite(theorem.value[-1])
    assert applied > 12


@pytest.mark.parametrize(
    "error",
    [
        *map(vce.HarmonicGain, (0.3, 0.5, 0.6, 1, 3)),
        vce.PowerGain(1, 0.6),
        vce.PowerGain(0.05, 0.95),
    ],
)
def test_b_w_is_a_supremum(error):
    times = np.array([1, 2, 3, 10, 10**3, 10**5, 10**6])
    bound = vce.theorem1_bound(unit_problem(error=error), times)
    scaled = (
        times**bound.beta * vce.weight_summary(unit_problem(error=error), times).error_cov.ravel()
    )
    assert scaled.max() * (1 - 1e-9) <= bound.B_W < np.inf


@pytest.mark.parametrize(("c", "B_W"), [(0.6, 1.8), (1, 1), (2, 4)])
def test_b_w_of_the_harmonic_gain_at_any_time(c, B_W):
    for t in (1e3, 1e15):
        bound = vce.theorem1_bound(unit_problem(error=vce.HarmonicGain(c)), t)
        assert (bound.B, bound.B_delta) == approx((B_W, 0), rel=1e-4)


def test_an_initial_value_counts_as_a_remainder():
    # b_1 = (1 − 2) · 3 + 2 ε_1, and z_0 is forgotten at t = 2.
    bound = vce.theorem1_bound(unit_problem(error=vce.HarmonicGain(2, initial=3)), 100)
    assert (bound.B_W, bound.B_delta, bound.B) == approx((4, 9, 26))


def test_general_weights_give_the_bounds_of_the_same_gain():
    weights = unit_problem(error=vce.Weights(lambda t, s: 1 / t))
    for bound in vce.mse_bound, vce.recursive_bound, vce.cumulative_error_bound:
        assert bound(weights, 200) == approx(bound(unit_problem(), 200), rel=1e-10)


def test_minkowskis_bound_is_attained_by_an_error_that_never_changes_direction():
    problem = unit_problem(error=vce.CustomGain(lambda t: 1.0 * (t == 1), lambda t: t**-0.5))
    attained = vce.weight_summary(problem, 1000).Gamma.item()
    assert vce.cumulative_error_bound(problem, 1000) == approx(attained)
    assert vce.cumulative_error_bound(unit_problem(), 1000, B=1, beta=1) == approx(attained)


@pytest.mark.slow
@pytest.mark.parametrize("bound", [vce.mse_bound, vce.recursive_bound, vce.cumulative_error_bound])
def test_slopes_match_finite_differences(bound):
    def total(x):
        errors, step_size = (
            (vce.PowerGain(x[0], x[1]), vce.HarmonicGain(x[2])),
            vce.StepSize(*x[3:]),
        )
        return sum(bound(unit_problem(error=e, step_size=step_size), 100) for e in errors)

    x = jnp.array([0.8, 0.7, 1.5, 1.1, 0.6])
    both = jax.jit(jax.value_and_grad(total))  # One program gives the values too.
    differences = [(both(x + h)[0] - both(x - h)[0]) / 2e-6 for h in 1e-6 * np.eye(5)]
    np.testing.assert_allclose(both(x)[1], differences, rtol=1e-5, atol=1e-8)


def test_t_may_be_traced():
    bounds = jax.vmap(lambda t: vce.mse_bound(unit_problem(), t))(jnp.array([31, 32]))
    assert np.isinf(bounds).tolist() == [True, False]


@pytest.mark.slow
def test_a_bound_on_sampled_constants_says_so_and_holds():
    objective = vce.Objective(lambda x: x**2 / 2 + jnp.logaddexp(x, -x))
    problem = unit_problem(objective=objective, theta1=3)
    with pytest.warns(vce.UnprovedConstantWarning, match="mu and L are sampled") as caught:
        sampled = vce.mse_bound(problem, 500), vce.recursive_bound(problem, 500)
    assert [warning.filename for warning in caught] == [__file__] * 2
    proved = vce.mse_bound(problem, 500, mu=1, L=2), vce.recursive_bound(problem, 500, mu=1, L=2)
    assert sampled == approx(proved, rel=1e-6)
    run = vce.simulate(problem, KEY, 500, 4096)
    assert run.mse_last + Z_LIMIT * run.mse_last_se < min(proved)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "options", "hypothesis"),
    [
        ({"step_size": vce.StepSize(1, 0.4)}, {}, "1/2 < alpha < 1"),
        ({"objective": vce.Quadratic(0.0)}, {}, "mu > 0"),
        ({"error": vce.PowerGain(1, 1.2)}, {}, "an error that vanishes"),
        ({}, {"n": 31}, "n >= max"),
        ({"objective": vce.Objective(lambda x: x**2 + x**4)}, {}, "an L, which a search"),
    ],
)
def test_a_violated_hypothesis_is_named(parts, options, hypothesis):
    with pytest.raises(vce.HypothesisError, match=hypothesis):
        vce.mse_bound(unit_problem(**parts), 1000, **options)


@pytest.mark.slow
def test_a_bound_recovers_from_overflow_and_has_the_right_slopes():
    times = np.array([10, 700, 100_000])

    def bounds(D):
        return vce.recursive_bound(unit_problem(step_size=vce.StepSize(D, 0.6), theta1=1), times)

    def by_logarithms(D):
        log_norm, found = 0.0, []
        for t in range(1, times[-1]):
            eta = D * t**-0.6
            drifted = np.logaddexp(log_norm + np.log(abs(1 - eta)), np.log(eta / t**0.5))
            log_norm = np.logaddexp(2 * drifted, 2 * np.log(eta)) / 2
            found.append(2 * log_norm)
        return np.array(found)[times - 2]

    logs, step = by_logarithms(90.0), 1e-5
    assert logs[1] > np.log(np.finfo(float).max)
    slopes = np.exp(logs[::2]) * (by_logarithms(90 + step) - logs)[::2] / step
    np.testing.assert_allclose(bounds(90.0), [np.exp(logs[0]), np.inf, np.exp(logs[2])], 1e-9)
    for jacobian in jax.jacrev, jax.jacfwd:
        np.testing.assert_allclose(jacobian(bounds)(90.0), [slopes[0], np.nan, slopes[1]], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bound", "c", "times"),
    [(vce.mse_bound, 2.0, [100, 10]), (vce.cumulative_error_bound, 900.5, [10, 1000])],
)
def test_an_infinite_bound_has_no_slope_and_spoils_no_other(bound, c, times):
    def bounds(c):
        return bound(unit_problem(error=vce.HarmonicGain(c)), times)

    assert np.isinf(bounds(c)[1])
    slope = (bounds(c + 1e-6)[0] - bounds(c - 1e-6)[0]) / 2e-6
    np.testing.assert_allclose(jax.jacrev(bounds)(c), [slope, np.nan], 1e-5)
