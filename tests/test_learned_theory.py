"""The theory and the intervals of a nuisance that is learned, or that reads θ."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import linalg, optimize

import sgd_vce as vce
from sgd_vce.model.solution import NoTruthError, find_solution

from .support import KEY, RESULTS, Z_LIMIT, assert_close, assert_within_error

pytestmark = pytest.mark.usefixtures("x64")

P, Q = 2, 3
RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=(64, P + Q)) @ (np.eye(P + Q) + 0.4 * RNG.normal(size=(P + Q, P + Q)))
NOISE -= NOISE.mean(axis=0)
V = NOISE.T @ NOISE / len(NOISE)  # of (g, h)
ROOT, NU_0 = np.array([1.0, -2.0, 0.5, 3.0, -1.0]), np.array([1.0, 2.0, 0.0])
JOINT = np.array(
    [
        [1.5, 0.3, 0.8, 0.0, 0.4],
        [-0.2, 1.0, 0.4, -0.5, 0.0],
        [0.2, 0.1, 1.2, 0.5, 0.0],
        [0.0, 0.3, -0.4, 0.9, 0.1],
        [-0.3, 0.0, 0.2, 0.0, 0.5],
    ]
)
STEP, MOMENTUM = vce.StepSize(0.7, 0.6), vce.Momentum(0.5)
START = vce.GaussianStart([2.0, -1.0], [[1.0, 0.3], [0.3, 0.5]])


def field(joint, part, theta, nu, row):
    return (joint @ (jnp.concatenate([theta, nu]) - ROOT) + row)[part]


def gradient(joint, theta, nu, row):
    return field(joint, slice(P), theta, nu, row)


def nuisance_gradient(joint, theta, nu, row):
    return field(joint, slice(P, None), theta, nu, row)


def learned(error, joint=JOINT, method=MOMENTUM):
    """A linear model on rows, so that its linearisation is exact."""
    g, h = Partial(gradient, joint), Partial(nuisance_gradient, joint)
    model = vce.PlugInModel(g, nuisance_gradient=h, initial_nuisance=NU_0)
    return vce.DataProblem(model, vce.Resampled(NOISE), STEP, START, error, method=method)


def with_blocks(**blocks):
    joint = JOINT.copy()
    top, bottom = slice(P), slice(P, None)
    places = {"H": (top, top), "M": (top, bottom), "B": (bottom, top), "A": (bottom, bottom)}
    for name, block in blocks.items():
        joint[places[name]] = block
    return joint


def recur(joint, gain, steps, burn_in=0, beta=0.5):
    """The moments of the state (e, z, momentum, sum), one step at a time, and each E‖Mz‖²."""
    e, z, m, s = np.split(np.eye(3 * P + Q), [P, P + Q, 2 * P + Q])
    mean = e.T @ (START.mean - ROOT[:P]) + z.T @ (NU_0 - ROOT[P:])
    cov, sizes = e.T @ START.cov @ e, []
    # Each of these maps the state and a row's noise, side by side.
    e, z, m, s = (np.pad(x, ((0, 0), (0, P + Q))) for x in (e, z, m, s))
    fields = joint @ np.vstack([e, z]) + np.eye(P + Q, e.shape[1], 3 * P + Q)
    for t in range(1, steps + 1):
        new_m = beta * m + (1 - beta) * fields[:P] if t > 1 else m
        new_e = e - 0.7 * (t - 1) ** -0.6 * new_m if t > 1 else e
        step = np.vstack([new_e, z - gain(t) * fields[P:], new_m, s + new_e if t > burn_in else s])
        mean, cov = step[:, : len(mean)] @ mean, step @ linalg.block_diag(cov, V) @ step.T
        loading, square = joint[:P, P:], (cov + np.outer(mean, mean))[P : P + Q, P : P + Q]
        sizes.append(np.trace(loading @ square @ loading.T))
    n, squares = steps - burn_in, mean**2 + cov.diagonal()
    moments = squares[:P].sum(), squares[-P:].sum() / n**2, mean[-P:] / n, cov[-P:, -P:] / n
    return dict(zip(RESULTS, moments, strict=True)), np.array(sizes)


def test_the_joint_root_its_slopes_and_its_derivative():
    def solve(shift, truth=None):
        model = vce.PlugInModel(
            lambda theta, nu, x: nu * theta - x,  # At ν_0 it has no slope in θ.
            nuisance_gradient=lambda theta, nu, x: jnp.exp(nu) - shift - x * theta[0],
            initial_nuisance=0.0,
        )
        rows = vce.Resampled(np.arange(3.0))
        return find_solution(vce.DataProblem(model, rows, STEP, truth=truth))

    nu = optimize.brentq(lambda nu: np.exp(nu) - 2 - 1 / nu, 0.1, 5, xtol=1e-14)
    solved = solve(2.0)
    assert_close(np.r_[solved.theta, solved.nu], [1 / nu, nu], 1e-10)
    slopes = np.block([[solved.H, solved.M], [solved.B, solved.A]])
    assert_close(slopes, [[nu, 1 / nu], [-1, np.exp(nu)]], 1e-10)
    assert_close(solve(2.0, truth=3.0).nu, [np.log(5)], 1e-10)
    slope = jax.grad(lambda shift: solve(shift).nu[0])(2.0)
    assert_close(slope, 1 / (np.exp(nu) + nu**-2), 1e-8)
    with pytest.raises(NoTruthError, match="gradient and nuisance_gradient have no single root"):
        vce.minimizer(learned(vce.RunningMean(), with_blocks(A=0.0, B=0.0)))


@pytest.mark.parametrize(
    ("error", "gain"),
    [(vce.HarmonicGain(2.5), lambda t: 2.5 / t), (vce.PowerGain(1.0, 0.55), lambda t: t**-0.55)],
)
def test_exact_moments_agree_with_a_plain_recursion(error, gain):
    exact = vce.exact_moments(learned(error), [200, 9000], burn_in=50)
    for k, steps in enumerate([200, 9000]):  # The longer one takes leaps.
        for name, value in recur(JOINT, gain, steps, 50)[0].items():
            np.testing.assert_allclose(getattr(exact, name)[k], value, 1e-8, err_msg=name)


@pytest.mark.slow
def test_exact_moments_have_a_derivative():
    slope = jax.grad(lambda c: vce.exact_moments(learned(vce.HarmonicGain(c)), 40).mse_average)(2.0)
    low, high = (recur(JOINT, lambda t, c=c: c / t, 40)[0]["mse_average"] for c in (1.999, 2.001))
    assert_close(slope, (high - low) / 0.002, 1e-5)


def test_the_moments_reach_their_limits_or_are_nan():
    times = [10**8, 10**15]
    for error in vce.HarmonicGain(2.5), vce.PowerGain(1.0, 0.55):
        limit = vce.limit_covariance(learned(error))
        assert_close(vce.exact_moments(learned(error), times).scaled_cov[-1], limit, 1e-3)
    rows = np.linalg.inv(JOINT)[:P]
    assert_close(limit, rows @ V @ rows.T, 1e-10)
    # One direction of ν swings so far that its rounding swamps the others.
    stiff = with_blocks(A=JOINT[P:, P:] + 20)
    assert np.isnan(
        vce.exact_moments(learned(vce.RunningMean(), stiff), [200, 9000]).mse_average
    ).all()


def test_a_small_gain_and_an_unstable_system_are_refused():
    H, M, B, A = JOINT[:P, :P], JOINT[:P, P:], JOINT[P:, :P], JOINT[P:, P:]
    least = 0.5 / np.linalg.eigvals(A - B @ np.linalg.solve(H, M)).real.min()
    small = learned(vce.HarmonicGain(0.99 * least))
    assert np.isfinite(vce.limit_covariance(learned(vce.HarmonicGain(1.01 * least)))).all()
    for ask in (
        vce.limit_covariance,
        vce.horizon,
        lambda problem: vce.simulate(problem, KEY, 10, 2, intervals="oracle"),
        lambda problem: vce.simulate(problem, KEY, 10, 2, intervals="effective"),
    ):
        with pytest.raises(vce.HypothesisError, match=f"c > {least:.4g}"):
            ask(small)

    # ν is stable only once θ has followed it.
    joint = with_blocks(H=np.eye(P), M=2 * np.eye(P, Q), B=-np.eye(Q, P), A=np.diag([-1, -1, 1]))
    assert np.isfinite(vce.limit_covariance(learned(vce.PowerGain(1.0, 0.7), joint))).all()
    assert np.isfinite(vce.limit_covariance(learned(vce.PowerGain(0.6, 0.6), joint))).all()
    for error in vce.PowerGain(0.8, 0.6), vce.PowerGain(1.0, 0.55):
        with pytest.raises(vce.HypothesisError, match="it needs stability"):
            vce.limit_covariance(learned(error, joint))

    report = vce.check_assumptions(small)
    verdicts = [report[name].verdict for name in ("feedback", "stability", "weight_limits")]
    assert verdicts == ["violated", "holds", "violated"]
    assert f"c > {least:.4g}" in report["weight_limits"].detail
    assert vce.check_assumptions(learned(error, joint))["stability"].verdict == "violated"


def test_a_nuisance_that_diverges_is_named():
    problem = learned(vce.PowerGain(1.0, 0.55), with_blocks(A=-50 * np.eye(Q), B=0.0), method=None)
    with pytest.warns(vce.DivergenceWarning, match="learned nuisance"):
        vce.simulate(problem, KEY, 400, 4, save_at=[])


def test_the_bounds_hold_without_feedback_and_refuse_with_it():
    joint = with_blocks(H=np.diag([1.5, 1.0]), B=0.0)
    problem = learned(vce.HarmonicGain(2.5), joint, method=None)
    moments, sizes = recur(joint, lambda t: 2.5 / t, 100, beta=0)
    assert_close(vce.cumulative_error_bound(problem, 100), (sizes**0.5).sum() ** 2 / 100, 1e-10)
    with pytest.warns(vce.UnprovedConstantWarning):
        assert 1 < vce.recursive_bound(problem, 100) / moments["mse_last"] < 10
    for bound in vce.recursive_bound, vce.mse_bound, vce.cumulative_error_bound:
        with pytest.raises(vce.HypothesisError, match="feeds back"):
            bound(learned(vce.HarmonicGain(2.5), method=None), 100, B=1.0)
    with pytest.raises(vce.HypothesisError, match="rows alone"):
        vce.weight_summary(problem, 100)


def test_a_sweep_has_each_cell_s_theory():
    problem = learned(vce.HarmonicGain(2.5))
    results = vce.sweep(problem, KEY, {"error.c": [0.5, 2.5]}, steps=40, paths=0)
    exact = recur(JOINT, lambda t: 2.5 / t, 40)[0]["mse_average"]
    assert_close(results.exact_mse_average[1, -1], exact)
    assert_close(results.limit_covariance[1], vce.limit_covariance(problem))
    assert "c > 0." in results.limit_note[0].item()


@pytest.mark.slow
def test_a_simulation_has_the_moments_and_the_intervals_cover():
    problem, steps, paths = learned(vce.HarmonicGain(2.5)), 2000, 500
    contrast = np.array([[1.0, 0.0], [1.0, -2.0], [0.0, 1.0]])
    names = "oracle", "effective", "corrected"
    options = {"save_at": [], "intervals": ("sandwich", *names), "contrast": contrast}
    run = vce.simulate(problem, KEY, steps, paths, steps // 2, **options)
    exact = vce.exact_moments(problem, steps, steps // 2)
    for name in RESULTS:
        assert_within_error(getattr(run, name), getattr(run, f"{name}_se"), getattr(exact, name))
    for name in names:
        assert abs(run.coverage[name] - 0.95).max() < Z_LIMIT * (0.95 * 0.05 / paths) ** 0.5, name

    # The limit after a burn-in is that of the exact moments, and the joint root is efficient.
    far = vce.exact_moments(problem, [10**7, 10**12], 10**12 // 2).scaled_cov[-1]
    of_both, of_theta = np.linalg.inv(JOINT)[:P], np.linalg.inv(JOINT[:P, :P])
    for name, cov, tolerance in (
        ("oracle", far, 1e-4),
        ("effective", far, 0.03),
        ("corrected", of_both @ V @ of_both.T, 0.03),
        ("sandwich", of_theta @ V[:P, :P] @ of_theta.T, 0.03),
    ):
        length = 2 * 1.959964 * np.sqrt((contrast @ cov * contrast).sum(axis=1) / (steps // 2))
        np.testing.assert_allclose(run.length[name], length, tolerance, err_msg=name)


@pytest.mark.slow
def test_a_statistic_that_reads_theta_is_the_case_a_equals_i():
    def statistic(theta, row):
        return ROOT[P:] - JOINT[P:, :P] @ (theta - ROOT[:P]) - row[P:]

    model = vce.PlugInModel(Partial(gradient, JOINT), statistic, statistic_reads_theta=True)
    error = vce.HarmonicGain(2.5, initial=NU_0)
    problem = vce.DataProblem(model, vce.Resampled(NOISE), STEP, START, error, method=MOMENTUM)
    joint, exact = with_blocks(A=np.eye(Q)), vce.exact_moments(problem, 40)
    for name, value in recur(joint, lambda t: 2.5 / t, 40)[0].items():
        assert_close(getattr(exact, name), value, 1e-10)
    run = vce.simulate(problem, KEY, 2000, 16, save_at=[], intervals="effective")
    limit = vce.limit_covariance(learned(vce.HarmonicGain(2.5), joint))
    assert_close(run.length["effective"], 2 * 1.959964 * np.sqrt(limit.diagonal() / 2000), 0.03)


def test_a_bound_is_traced_if_the_nuisance_does_not_read_theta():
    model = vce.PlugInModel(
        lambda theta, nu, x: theta + nu + x[0],
        nuisance_gradient=lambda theta, nu, x: 2 * nu - x[1],
        initial_nuisance=1.0,
    )
    rows = vce.Resampled(np.array([[1.0, 1], [1, -1], [-1, 1], [-1, -1]]))
    problem = vce.DataProblem(model, rows, vce.StepSize(0.5, 0.6))
    with pytest.warns(vce.UnprovedConstantWarning):
        traced = jax.jit(lambda problem: vce.recursive_bound(problem, 20))(problem)
        assert traced == pytest.approx(float(vce.recursive_bound(problem, 20)))
