import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgd_vce as vce

from .support import KEY, assert_close

STEP = vce.StepSize(0.5, 0.6)
GAINS = [
    vce.RunningMean(),
    vce.HarmonicGain(2.5, initial=[1.0, -2.0]),
    vce.PowerGain(0.8, 0.7),
    vce.CustomGain(lambda t: 2 / (t + 3), scale=lambda t: 1 + 1 / t),
]


def loop(optimiser, params, gradient, rows):
    def step(carry, row):
        params, state = carry
        grads, extra = gradient(params, state, row)
        updates, state = optimiser.update(grads, state, params, **extra)
        return (optax.apply_updates(params, updates), state), None

    return jax.jit(lambda: jax.lax.scan(step, (params, optimiser.init(params)), rows)[0])()


@pytest.mark.slow
@pytest.mark.parametrize(("gain", "burn_in"), list(zip(GAINS, [0, 1, 20, 59], strict=True)))
def test_a_loop_follows_the_engine_on_its_noise(gain, burn_in):
    H, T = np.array([[1.0, 0.3], [0.3, 0.7]]), 60
    problem = vce.Problem(vce.Quadratic(H), vce.GaussianNoise(C0=0.5), gain, STEP, [1.0, -1.0])
    record = vce.Accumulator(
        np.zeros((T, 2, 2)),
        lambda rows, step: rows.at[step.t.astype(int) - 1].set(jnp.stack([step.xi, step.eps])),
    )
    run = vce.simulate(problem, KEY, T, 1, burn_in, accumulator=record)
    xi, eps = run.accumulated[0].swapaxes(0, 1)

    def gradient(theta, state, row):
        return H @ theta + row[0] + vce.tracked_nuisance(state), {"statistic": row[1]}

    optimiser = optax.chain(vce.track_nuisance(gain, eps[0]), vce.averaged_sgd(STEP, burn_in))
    last, state = loop(optimiser, jnp.array([1.0, -1.0]), gradient, (xi[1:], eps[1:]))
    assert_close((last, vce.averaged_params(state)), (run.last[0], run.average[0]))


@pytest.mark.compat
def test_pytrees_compose_with_other_transformations():
    rng = np.random.default_rng(0)
    rows = {"a": rng.normal(size=(30, 2)), "b": (rng.normal(size=30), rng.normal(size=(30, 2, 3)))}
    first, rest = jax.tree.map(lambda x: x[0], rows), jax.tree.map(lambda x: x[1:], rows)
    optimiser = optax.chain(
        optax.clip(0.5), vce.track_nuisance(vce.RunningMean(), first), vce.averaged_sgd(STEP, 5)
    )
    start = jax.tree.map(jnp.zeros_like, first)
    _, state = loop(optimiser, start, lambda _, state, row: (row, {"statistic": row}), rest)

    def average(x):
        steps = np.einsum("t,t...->t...", 0.5 * np.arange(1, 30) ** -0.6, x.clip(-0.5, 0.5))
        return -steps.cumsum(axis=0)[4:].mean(axis=0)

    assert_close(vce.averaged_params(state), jax.tree.map(average, rest))
    assert_close(vce.tracked_nuisance(state), jax.tree.map(lambda x: x.mean(axis=0), rows))


@pytest.mark.optimized
def test_float32_stays_accurate_past_its_last_integer():
    """Each late step is far below θ's last digit, and the statistic changes at t = 2²⁴."""
    T, edge = 2**24 + 2**22, 2**24
    optimiser = optax.chain(
        vce.track_nuisance(vce.RunningMean(), 100.0), vce.averaged_sgd(vce.StepSize(0.01, 0.6))
    )

    def step(t, carry):
        theta, state = carry
        statistic = jnp.where(t > edge, 105.0, 100.0)
        updates, state = optimiser.update(jnp.ones(()), state, theta, statistic=statistic)
        return optax.apply_updates(theta, updates), state

    theta = jnp.float32(1000)
    theta, state = jax.lax.fori_loop(2, T + 1, step, (theta, optimiser.init(theta)))
    path = 1000 - (0.01 * np.arange(1, T) ** -0.6).cumsum()
    found = theta, vce.averaged_params(state), vce.tracked_nuisance(state)
    assert_close(found, (path[-1], (1000 + path.sum()) / T, 101.0), 2e-7)


@pytest.mark.optimized
def test_bfloat16_parameters_keep_their_type_and_their_small_steps():
    gradients = jnp.ones(2000, jnp.bfloat16)
    optimiser = vce.averaged_sgd(vce.StepSize(0.01, 0))
    theta, _ = loop(optimiser, jnp.bfloat16(100), lambda _, state, row: (row, {}), gradients)
    assert (theta.dtype, float(theta)) == (jnp.bfloat16, 80)


@pytest.mark.parametrize("gradient_type", [jnp.float16, jnp.float32])
def test_subnormal_float16_parameters_stay_and_move(gradient_type):
    optimiser, start = vce.averaged_sgd(vce.StepSize(1e-7, 0)), jnp.float16(5e-5)
    gradients = jnp.ones(200, gradient_type)
    theta, _ = loop(optimiser, start, lambda _, state, row: (row, {}), gradients)
    step = float(np.dtype(gradient_type).type(1e-7))
    assert float(theta) == pytest.approx(float(start) - 200 * step, abs=2**-24)


@pytest.mark.compat
def test_the_state_is_shaped_like_the_parameters():
    optimiser, params = vce.averaged_sgd(STEP), {"a": jnp.ones(2), "b": (jnp.ones(()),)}
    state = optimiser.update(params, optimiser.init(params), params)[1]
    scaled = optax.tree_utils.tree_map_params(optimiser, jnp.multiply, state, {"a": 2, "b": (4,)})
    assert_close(vce.averaged_params(scaled), {"a": np.full(2, 1.5), "b": (3.0,)})


def test_a_step_size_as_an_optax_schedule():
    gradients = jnp.ones(9)
    theta, _ = loop(optax.sgd(STEP.schedule), 0.0, lambda _, state, row: (row, {}), gradients)
    assert_close(theta, -0.5 * (np.arange(1, 10) ** -0.6).sum())


def test_the_average_has_a_derivative_in_the_step_size():
    def average(D):
        optimiser = vce.averaged_sgd(vce.StepSize(D, 0.6))
        _, state = loop(optimiser, jnp.zeros(()), lambda _, state, row: (row, {}), jnp.ones(9))
        return vce.averaged_params(state)

    assert_close(jax.grad(average)(0.5), -(np.arange(1, 10) ** -0.6).cumsum().sum() / 10)


def test_a_step_may_donate_its_arguments():
    optimiser, params = vce.averaged_sgd(STEP), jnp.ones(2)

    def step(params, state):
        updates, state = optimiser.update(params, state, params)
        return optax.apply_updates(params, updates), state

    _, state = jax.jit(step, donate_argnums=(0, 1))(params, optimiser.init(params))
    assert_close(vce.averaged_params(state), np.full(2, 0.75))


def updated(optimiser, *arguments, **extra):
    return optimiser.update(jnp.ones(2), optimiser.init(jnp.ones(2)), *arguments, **extra)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vce.scale_by_step_size(0.1), "give a StepSize"),
        (lambda: updated(optax.sgd(STEP)), "give optax step_size.schedule"),
        (lambda: vce.averaged_sgd(STEP).init(1j), "complex"),
        (lambda: vce.polyak_average(-1), "burn_in is -1"),
        (lambda: vce.track_nuisance(vce.NoError(), 0.0), "give a gain"),
        (lambda: updated(vce.polyak_average()), "needs the parameters"),
        (lambda: updated(vce.carry_rounding()), "needs the parameters"),
        (lambda: updated(vce.track_nuisance(GAINS[0], 0.0)), "statistic="),
        (lambda: updated(vce.track_nuisance(GAINS[0], 0.0), statistic=np.ones(2)), "shape"),
        (lambda: vce.averaged_params(optax.sgd(0.1).init(0.0)), "0 of polyak_average"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
