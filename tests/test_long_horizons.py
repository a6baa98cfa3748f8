"""The theory in leaps, against the same theory step by step and against closed forms."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import sgd_vce as vce
from sgd_vce.theory.moments import build_system, compute_system_moments

from .support import approx, assert_close, blocks, linear_field, random_covariance, unit_problem

pytestmark = pytest.mark.usefixtures("x64")
TIMES, BURN_IN = [300, 2500, 9001, 40_000], 1700
# A derivative's program is large and runs briefly, so LLVM's optimisation would not pay.
jit_quickly = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


class Stepped(vce.StepSize):
    def is_smooth(self):
        return False


def stepped(problem):
    step = problem.step_size
    return replace(problem, step_size=Stepped(step.D, step.alpha, offset=step.offset))


def random_problem(seed, momentum):
    """Stiff, far from θ*, with singular noise, and often with first steps that overshoot."""
    rng = np.random.default_rng(seed)
    axes = np.linalg.qr(rng.normal(size=(2, 2))).Q
    H = axes * [10 ** rng.uniform(-5, 0), 1] @ axes.T
    H += (seed % 3 == 0) * rng.uniform(0, 2) * np.array([[0, 1], [-1, 0]]) * np.linalg.det(H) ** 0.5
    loading, start = rng.normal(size=(2, 3)), 10 ** rng.uniform(-2, 4) * rng.normal(size=2)
    if momentum:
        error = vce.PowerGain(10 ** rng.uniform(-2, 0.5), rng.uniform(0.4, 1), loading=loading)
    else:
        error = vce.HarmonicGain(10 ** rng.uniform(-1, 1.3), rng.normal(size=3), loading=loading)
    return vce.Problem(
        linear_field(H),
        vce.GaussianNoise(*blocks(random_covariance(rng, 5, rng.integers(1, 6)), 2)),
        error,
        vce.StepSize(
            10 ** rng.uniform(-1, 1.6), rng.uniform(0.5, 1), (seed % 2) * 10 ** rng.uniform(0, 4)
        ),
        vce.GaussianStart(start, rng.uniform()),
        method=vce.Momentum(1 - 10 ** rng.uniform(-3, 0)) if momentum else None,
    )


def moments(problem):
    return jax.tree.leaves(vce.exact_moments(problem, TIMES, BURN_IN))


@pytest.mark.parametrize("momentum", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_leaps_give_the_values_of_the_steps(momentum):
    known = 0  # Where the first steps leave only rounding, both routes give NaN.
    for seed in range(40):
        problem = random_problem(seed, momentum)
        (last, average, bias, cov), expected = moments(problem), moments(stepped(problem))
        known += np.isfinite(average[-1]).item()
        np.testing.assert_allclose([last, average], expected[:2], 1e-9, err_msg=f"{seed}")
        for k in np.flatnonzero(
            np.isfinite(average)
        ):  # A bias that has died out is judged against the whole error.
            assert abs(bias[k] - expected[2][k]).max() < 1e-9 * average[k] ** 0.5
            assert_close(cov[k], expected[3][k], 1e-9)
    assert known > 30


@pytest.mark.slow
def test_leaps_give_the_slopes_of_the_steps():
    """Against differences of the steps' values, in a random direction for each leaf."""

    def height(problem):
        return sum(jnp.log(mse[-1]) for mse in moments(problem)[:2])

    def moved(problem, direction, distance):
        return stepped(jax.tree.map(lambda x, d: x + distance * d, problem, direction))

    rng, gradient = np.random.default_rng(0), jit_quickly(jax.grad(height))
    problems = [random_problem(seed, momentum=True) for seed in range(12)]
    problems += [replace(problems[1], method=vce.Momentum(1e-3)), rotating(problems[1], 10)]
    for problem in problems:
        direction = jax.tree.map(lambda x: x * rng.uniform(0.5, 1), problem)
        ours = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient(problem), direction)))
        heights = np.array([height(moved(problem, direction, 2e-6 * k)) for k in (-2, -1, 1, 2)])
        assert ours == approx(heights @ [1, -8, 8, -1] / 24e-6, rel=1e-6)


def rotating(problem, turns):
    """With a mean field that turns so many times faster than it contracts."""
    field, steps = linear_field([[1.0, turns], [-turns, 1.0]]), vce.StepSize(1 / turns**2, 0.55)
    return replace(problem, objective=field, step_size=steps)


@pytest.mark.slow
@pytest.mark.parametrize("turns", [10, 30])
def test_a_rotating_field_leaps_in_pieces(turns):
    problem = rotating(random_problem(1, momentum=True), turns)
    problem = replace(problem, error=replace(problem.error, a=1.0, rho=0.55))
    assert_close(moments(problem), moments(stepped(problem)), 1e-9)
    assert_close(vce.exact_moments(problem, 1e15).scaled_cov, vce.limit_covariance(problem), 1e-3)


@pytest.mark.parametrize(("D", "beta"), [(1, 0.5), (100, 0.99), (100, 1 - 1e-6)])
def test_momentum_reaches_the_limit_with_large_late_steps(D, beta):
    problem = unit_problem(step_size=vce.StepSize(D, 0.51, D**2), method=vce.Momentum(beta))
    assert 1e15 * vce.exact_moments(problem, 1e15).mse_average == approx(3, rel=1e-6)


@pytest.mark.slow
def test_noise_that_cancels_leaves_its_small_remainder():
    parts = {"noise": vce.GaussianNoise(C0=-1.0), "error": vce.PowerGain(1.0, 0.6)}
    problem, times = unit_problem(**parts), np.array([1e12, 1e15])
    # For α = ρ and H = D = a = 1, θ and z are a critically damped pair. Summing by parts gives
    # Σθ = (z_T − θ_T)/η_T to first order, and its variance is 1/(4η_T).
    scaled = times * vce.exact_moments(problem, times).mse_average
    np.testing.assert_allclose(scaled, times**-0.4 / 4, 1e-4)
    assert vce.horizon(problem) == np.inf


def test_a_start_dies_out_with_all_its_digits():
    steps = vce.StepSize(0.5, 0.7)
    problem = unit_problem(noise=vce.GaussianNoise(0, 0), step_size=steps, theta1=1.0)
    expected = np.exp(2 * np.log1p(-steps(np.arange(1.0, 4e6))).sum())
    assert expected < 1e-130
    assert vce.exact_moments(problem, 4e6).mse_last == approx(expected, rel=1e-8, abs=0)


@pytest.mark.parametrize("c", [50.5, 100, 333.3])
def test_a_large_c_leaps_too(c):
    # Such a gain swings θ past what float64 can cancel. Only a steep F forgets that in time.
    problem = unit_problem(error=vce.HarmonicGain(c), step_size=vce.StepSize(1, 0.25))
    ours, expected = (vce.exact_moments(x, 10**6, 5000) for x in (problem, stepped(problem)))
    assert np.isfinite(ours.mse_average)
    assert_close(ours, expected, 1e-9)


def test_a_batch_gives_each_member_its_own_values():
    def mse(D):
        problem = unit_problem(step_size=vce.StepSize(D, 0.6), theta1=1.0)
        return vce.exact_moments(problem, 10**6, 5000).mse_average

    steps = np.array([0.1, 1.0, 60.0, 1e5])  # The third overshoots, and the last overflows.
    np.testing.assert_allclose(jax.vmap(mse)(steps), [*map(mse, steps[:3]), np.nan], 1e-11)


def test_the_last_iterate_at_the_step_one_over_t_is_a_sample_mean():
    # θ_T is minus the mean of T − 1 draws, and Σ θ_t weighs the k-th by h_{T−1} − h_{k−1}.
    times = np.array([10**4, 10**9 + 7, 10**15])
    problem = unit_problem(error=vce.NoError(), step_size=vce.StepSize(1, 1))
    exact, n = vce.exact_moments(problem, times), times - 1.0
    np.testing.assert_allclose(exact.mse_last, 1 / n, 1e-11)
    squares = 2 * n - special.digamma(n + 1) - np.euler_gamma
    np.testing.assert_allclose(exact.mse_average, squares / (n + 1) ** 2, 1e-11)


@pytest.mark.parametrize(
    "parts",
    [
        {"step_size": vce.StepSize(1.0, 0.6, 1000)},
        {"method": vce.Momentum(0.9)},
        pytest.param({"objective": linear_field([[1, 3], [-0.1, 1]])}, marks=pytest.mark.slow),
    ],
    ids=["offset", "momentum", "no gradient"],
)
def test_the_moments_reach_the_limit(parts):
    problem = unit_problem(noise=vce.GaussianNoise(1, 2, 0.5), **parts)
    assert_close(vce.exact_moments(problem, 1e15).scaled_cov, vce.limit_covariance(problem), 1e-5)


def test_the_limit_needs_a_stable_field():
    with pytest.raises(vce.HypothesisError, match="positive definite"):
        vce.limit_covariance(unit_problem(objective=linear_field([[1, 3], [0.5, 1]])))


def own_step(waves, t):
    return jnp.where(waves, (2 + jnp.sin(t / 100)) * t**-0.6, 1 / (t**0.5 * jnp.log(t + 1)))


def test_a_function_leaps_only_if_it_is_declared_smooth():
    def problem(declared, waves):
        gain = vce.CustomGain(declared(gain_at), remainder=declared(remainder_at))
        step_size = declared(jax.tree_util.Partial(own_step, waves))
        return unit_problem(error=gain, step_size=step_size)

    gain_at, remainder_at = lambda t: 2 / t, lambda t: t**-0.75
    # With waves the declaration is false, which is caught where the nodes see it.
    for waves, tolerance in (0.0, 1e-11), (1.0, 1e-9):
        plain, smooth = problem(lambda function: function, waves), problem(vce.Smooth, waves)
        assert_close(moments(smooth), moments(plain), tolerance)
    with pytest.raises(ValueError, match="each step is taken in turn"):
        vce.exact_moments(plain, 10**12)


def test_the_running_means_summaries_at_any_horizon():
    times = np.array([10, 5000, 10**9 + 7, 10**15])
    summary, h = (
        vce.weight_summary(unit_problem(), times),
        special.digamma(times + 1) + np.euler_gamma,
    )
    expected = [2 - h / times, 0 * h + 1, h, 1 - h / times, 1 / times]
    np.testing.assert_allclose([x.ravel() for x in summary], expected, 1e-11)


@pytest.mark.parametrize("kind", ["power", pytest.param("harmonic", marks=pytest.mark.slow)])
def test_summaries_in_leaps_match_the_columns(kind):
    rng, steps = np.random.default_rng(0), 50_001
    for _ in range(12):
        a, rho = 10 ** rng.uniform(-2, 0.3), rng.uniform(0.1, 1)
        error = vce.PowerGain(a, rho) if kind == "power" else vce.HarmonicGain(20 * a)
        k, w = np.array(vce.column_sums(error, steps)), np.array(vce.weights(error, steps))
        expected = (k**2).mean(), k.mean(), abs(k).max(), ((k - 1) ** 2).mean(), w @ w
        summary = vce.weight_summary(unit_problem(error=error), steps)
        np.testing.assert_allclose([x.item() for x in summary], expected, 1e-9)


@pytest.mark.slow
def test_the_recursive_bound_in_leaps_lies_just_above_the_recursion():
    rng, times = np.random.default_rng(0), [1000, 2**17, 2**17 + 1, 200_000, 600_000]
    for k in range(12):
        D, alpha = (400.0, 0.6) if k == 0 else (10 ** rng.uniform(-1, 1), rng.uniform(0.4, 1))
        error = vce.HarmonicGain(10 ** rng.uniform(-1, 1), initial=rng.normal())
        problem = unit_problem(error=error, step_size=vce.StepSize(D, alpha), theta1=10.0)
        eta = jax.tree_util.Partial(vce.StepSize.__call__, problem.step_size)
        exact = np.array(vce.recursive_bound(replace(problem, step_size=eta), times))
        leapt = np.array(vce.recursive_bound(problem, times))
        assert leapt[:2] == approx(list(exact[:2]), rel=1e-9)
        assert (leapt[2:] >= exact[2:] * (1 - 1e-11)).all()
        assert leapt[-1] < 1.01 * exact[-1]


@pytest.mark.slow
def test_the_bounds_and_their_slopes_at_any_horizon():
    def bound(D):
        return vce.recursive_bound(unit_problem(step_size=vce.StepSize(D, 0.6)), 10**15)

    # The noise's term is all that is left: v = σ²η / 2μ.
    value, slope = jit_quickly(jax.value_and_grad(bound))(1.0)
    assert (value, slope) == approx((1e-9 / 2, 1e-9 / 2), rel=4e-3)
    assert value > vce.exact_moments(unit_problem(), 10**15).mse_last
    for given in {}, {"B": 1, "beta": 1}:
        assert 4 < vce.cumulative_error_bound(unit_problem(), 10**15, **given) < 4.01


def test_the_horizon_is_the_last_crossing():
    # A start at θ* keeps the first averages small, so this curve rises through its limit first.
    problem, times = unit_problem(), np.arange(1, 4097)
    gaps = abs(times * np.array(vce.exact_moments(problem, times).mse_average) / 3 - 1)
    expected = times[gaps > 0.1][-1] + 1
    assert (gaps[: expected // 4] < 0.1).any()
    assert vce.horizon(problem) == expected
    assert vce.horizon(problem, within=2) == 1


def test_a_horizon_that_rounding_hides_is_refused():
    with pytest.raises(ValueError, match="float64 cannot hold the moments"):
        vce.horizon(unit_problem(error=vce.HarmonicGain(35.5)))


def test_the_horizon_of_a_slow_gain():
    slow = unit_problem(error=vce.PowerGain(0.2, 0.9))
    steps = vce.horizon(slow)
    assert 0.9e12 < steps < 1.3e12
    around = np.array([steps * (1 - 2e-5), steps]).round()
    before, after = around * vce.exact_moments(slow, around).mse_average
    assert after <= 2.2 < before
    assert vce.horizon(slow, within=0.01) == np.inf


@pytest.mark.slow
def test_a_diagonalised_system_has_the_same_errors():
    problem = random_problem(1, momentum=True)
    problem = replace(
        problem, error=replace(problem.error, remainder=lambda t: np.array([1, 2]) / t)
    )
    diagonal = build_system(problem).diagonalise()
    assert diagonal.S.shape == (2, 1, 1)
    expected = vce.exact_moments(problem, [500], 9)
    assert_close(
        compute_system_moments(diagonal, np.array([500]), 9)[:2],
        (expected.mse_last, expected.mse_average),
        1e-11,
    )
