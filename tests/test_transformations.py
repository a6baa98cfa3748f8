"""`jit`, `vmap` and `grad` through a simulation."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sgd_vce as vce
from sgd_vce.engine.options import Placement
from sgd_vce.engine.plan import Footprint, choose_layout

from .support import KEY, assert_close, unit_problem


def differences(function, point, h=1e-6):
    def slope(name):
        above, below = (function(point | {name: point[name] + step}) for step in (h, -h))
        return float(above - below) / (2 * h)

    return {name: slope(name) for name in point}


def harmonic(x):
    return unit_problem(
        objective=vce.LogCosh(x["H"], minimizer=x["minimizer"]),
        noise=vce.GaussianNoise(x["S"] * jnp.eye(2), 1.0, x["C0"]),
        error=vce.HarmonicGain(x["c"]),
        step_size=vce.StepSize(x["D"], x["alpha"]),
        theta1=[x["theta1"], 0.0],
    )


def power(x):
    # The minimizer is solved for, and it depends on a value that the function closes over.
    return unit_problem(
        objective=vce.Objective(lambda theta: jnp.exp(theta) + (theta - x["centre"]) ** 2),
        noise=vce.StudentTNoise(df=x["df"]),
        error=vce.PowerGain(x["a"], x["rho"]),
        step_size=vce.StepSize(0.2, 0.6),
    )


@pytest.mark.parametrize(
    ("build", "point"),
    [
        (
            harmonic,
            {
                "D": 0.7,
                "alpha": 0.6,
                "c": 2.0,
                "H": 1.0,
                "S": 1.0,
                "C0": 0.0,
                "minimizer": 0.3,
                "theta1": 1.0,
            },
        ),
        (power, {"a": 0.8, "rho": 0.7, "df": 5.0, "centre": 0.4}),
    ],
    ids=["harmonic", "power"],
)
@pytest.mark.slow
def test_gradients_match_finite_differences(x64, build, point):
    def loss(x):
        run = vce.simulate(build(x), KEY, 601, 21, burn_in=10, tile=16)
        return run.mse_last + run.mse_average + run.scaled_cov.sum() / 100 + run.average[3, 0] / 10

    gradient = jax.tree.map(float, jax.grad(loss)(point))
    expected = differences(jax.jit(loss), point)
    assert gradient == pytest.approx(expected, rel=1e-4, abs=1e-8)


@pytest.mark.slow
def test_a_gradient_with_x64_off_is_a_problem_of_slopes():
    def loss(problem):
        return vce.simulate(problem, KEY, 300, 64).mse_average

    # ξ = ε makes the covariance singular, where a Cholesky factor has no derivative.
    problem = unit_problem(noise=vce.GaussianNoise(1, 1, 1), error=vce.HarmonicGain(2.0))
    slopes = jax.grad(loss)(problem)
    assert np.isnan(jax.tree.leaves(slopes.noise)).all()
    chex.assert_tree_all_finite((slopes.objective, slopes.error, slopes.step_size, slopes.theta1))

    def plain_loss(x):
        changed = eqx.tree_at(lambda p: (p.error.c, p.step_size.D), problem, (x["c"], x["D"]))
        return vce.simulate(changed, KEY, 300, 64, dtype="float64").mse_average

    expected = differences(plain_loss, {"c": np.array(2.0), "D": np.array(1.0)})
    assert {"c": slopes.error.c, "D": slopes.step_size.D} == pytest.approx(expected, rel=1e-3)
    forward = jax.jacfwd(lambda c: loss(eqx.tree_at(lambda p: p.error.c, problem, c)))(2.0)
    assert forward == pytest.approx(expected["c"], rel=1e-3)


def scratch_bytes(transform, steps, p=1):
    def loss(theta1):
        return vce.simulate(unit_problem(theta1=theta1), KEY, steps, 512, save_at=[]).mse_average

    compiled = jax.jit(transform(loss)).lower(np.ones(p)).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda loss: loss, jax.grad], ids=["value", "gradient"])
def test_memory_is_flat_in_the_horizon(transform):
    short, long = (scratch_bytes(transform, steps) for steps in (10**6, 10**8))
    assert long < 1.1 * short


@pytest.mark.slow
def test_memory_for_a_gradient_in_many_numbers_grows_like_the_square_root_of_the_horizon():
    short, long = (scratch_bytes(jax.grad, steps, p=9) for steps in (10**6, 10**8))
    assert 2 * short < long < 10 * short


def of_step(D, objective=None, **options):
    problem = unit_problem(
        objective=objective or vce.Quadratic(1.0), step_size=vce.StepSize(D, 0.6)
    )
    return vce.simulate(problem, KEY, 30, 8, **options)


@pytest.mark.slow
def test_a_result_that_a_loss_ignores_puts_no_nan_in_its_gradient():
    def loss(D):
        # The first has no derivative at θ_1 = 0, and the second is NaN during the burn-in.
        statistic = lambda path: (jnp.linalg.norm(path.theta), path.average**2)  # noqa: E731
        run = of_step(D, burn_in=5, statistic=statistic)
        return run.statistic[0] + run.statistic_se[1][0]

    compiled = jax.jit(loss)
    expected = differences(lambda x: compiled(x["D"]), {"D": 1.0}, 1e-2)["D"]
    assert jax.grad(compiled)(1.0) == pytest.approx(expected, rel=1e-2)
    assert np.isnan(jax.grad(compiled)(200.0)), "a diverged run must not look stationary"


@pytest.mark.slow
def test_second_derivatives_and_a_function_with_only_a_reverse_rule(x64):
    @jax.custom_vjp
    def same(x):
        return x

    same.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))
    reverse_only = vce.Objective(lambda x: x @ x / 2, same, minimizer=0.0)
    slope = jax.jit(jax.grad(lambda D: of_step(D).mse_last))
    own = jax.jit(jax.grad(lambda D: of_step(D, reverse_only).mse_last))
    assert own(1.0) == pytest.approx(float(slope(1.0)), rel=1e-9)
    expected = differences(lambda x: slope(x["D"]), {"D": 1.0})["D"]
    assert jax.grad(slope)(1.0) == pytest.approx(expected, rel=1e-5)


def varied(x):
    return unit_problem(
        objective=vce.Quadratic([[x, 0], [0, 1]], [x, 0]),
        noise=vce.GaussianNoise(x, 2, x - 1),
        error=vce.PowerGain(x, x / 2),
        step_size=vce.StepSize(x, x / 2),
    )


def test_a_new_value_is_not_traced_again():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def mse(problem, key):
        return vce.simulate(problem, key, 20, 8).mse_last

    assert mse(varied(1), KEY) != mse(varied(1.5), jax.random.key(1))


def test_a_plain_call_compiles_once_for_all_values_horizons_and_near_counts(compilations):
    first = vce.simulate(varied(1), KEY, 600, 11, trajectories=5, threads=1)
    assert compilations
    key = jax.random.key(1)
    compilations.clear()
    for steps, paths in (900, 11), (7, 13), (123_456, 16):
        other = vce.simulate(varied(1.5), key, steps, paths, 3, trajectories=5, threads=1)
        assert (other.last.shape, other.history.t[-1]) == ((paths, 2), steps)
    assert not compilations
    assert first.mse_last != other.mse_last


@pytest.mark.parametrize("state", [45, 153, 1033])
def test_all_path_counts_share_a_few_tile_sizes(state):
    path, placement = Footprint(None, None, state, 4, 0), Placement.from_options(threads=2)
    counts = np.unique(np.geomspace(1, 1e8, 500).astype(int))
    sizes = np.array([choose_layout(path, 1, count, placement).paths for count in counts])
    assert len(set(sizes)) <= 7
    stepped = np.ceil(counts / (2 * sizes)) * 2 * sizes
    assert (stepped / counts)[counts > 10_000].max() < 1.25


@pytest.mark.slow
@pytest.mark.compat
def test_vmap_over_a_hyperparameter():
    def mse(c):
        return vce.simulate(unit_problem(error=vce.HarmonicGain(c)), KEY, 100, 16).mse_average

    assert_close(jax.vmap(mse)(jnp.array([0.75, 2.0])), np.array([mse(0.75), mse(2.0)]))


@pytest.mark.slow
def test_init_and_advance_are_pure():
    @jax.jit
    def in_two_parts(problem):
        return vce.advance(vce.advance(vce.init(problem, KEY, 5, 3), 9).state, 30).average

    assert_close(in_two_parts(varied(1)), vce.simulate(varied(1), KEY, 30, 5, 3).average)


def test_strict_promotion_settings_are_accepted():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        strict = vce.simulate(varied(1), KEY, 30, 6)
    assert_close(strict.last, vce.simulate(varied(1), KEY, 30, 6).last)
