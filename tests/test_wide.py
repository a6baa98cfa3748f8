"""The scan's shortcuts on a CPU: thin factors, products over many rows, and look-ups."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import sgd_vce as vce
from sgd_vce.core.low_rank import factor_jacobian
from sgd_vce.engine import loop, plan
from sgd_vce.engine.paths_last import map_over_paths
from sgd_vce.engine.scan import Scan
from sgd_vce.engine.state import Dynamics
from sgd_vce.statistics.plug_in import Sandwich

from . import plain
from .support import assert_close

X = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)


def loop_twice(theta):
    return lax.while_loop(lambda x: x[0] < 2, lambda x: (x[0] + 1, jnp.sin(x[1])), (0, theta))[1]


@pytest.mark.parametrize(
    ("gradient", "rank"),
    [
        (jax.jit(jax.grad(lambda theta: jax.nn.softplus(X[0] @ theta))), 1),
        (lambda theta: X[0] * ((X[0] - 0.9 * X[1]) * theta).sum(), 1),  # TD's is not symmetric.
        (lambda theta: X[0] * jnp.tanh(theta[0] + X[1, 1:] @ theta[1:]), 2),
        (lambda theta: jnp.exp(X @ theta) @ X, 3),
        (lambda theta: X[0] * (X[0] @ theta) + 0.1 * theta, None),
        (lambda theta: jnp.exp(X @ theta) @ X + theta[0], None),
        (lambda theta: X[0] * (X[0] @ loop_twice(theta)), None),
    ],
)
def test_a_jacobian_is_factored_just_where_its_rank_is_low(gradient, rank):
    @jax.jit
    def differentiate(theta):
        return factor_jacobian(gradient, theta, 3), jax.jacfwd(gradient)(theta)

    factors, jacobian = jax.device_get(differentiate(X[2] / 4))
    if rank is None:
        assert factors is None
        return
    left, right = factors
    assert len(left) == rank
    assert_close(left.T @ right, jacobian)


@pytest.mark.parametrize(("batch", "ridge"), [(1, 0), (3, 0), (1, 0.5)])
def test_the_sums_over_wide_rows_are_those_of_a_plain_loop(batch, ridge):
    """The stops fall inside quads, and give products of each length."""
    p, paths, burn_in, stops = 33, 2, 10, (131, 515)

    def gradient(theta, nu, row):
        g = row[0] * (jnp.tanh(row[0] @ theta) - row[1] + nu[0])
        return g + ridge * theta if ridge else g

    model = vce.PlugInModel(gradient, lambda row: row[0][:2])
    rows, step_size = vce.LinearRows(np.zeros(p)), vce.StepSize(0.05, 0.6)
    problem = vce.DataProblem(model, rows, step_size, np.zeros(p), batch=batch, truth=np.zeros(p))
    dynamics = Dynamics.blank(problem, np.zeros(2, np.uint32), np.dtype("f4"), (Sandwich(2),))
    state = loop.start_paths(dynamics, np.arange(paths, dtype="u4"), np.uint32(burn_in), 0)
    assert bool(plan._measure_buffers(dynamics, state)) == (not ridge)
    advance = jax.jit(Scan(accelerated=False).advance)
    for start, stop in zip((1, *stops), stops, strict=False):
        stacked, _ = advance(dynamics, state, *map(np.uint32, (start, [stop], burn_in)))
        state = jax.tree.map(lambda x: np.asarray(x)[0], stacked)

    drawn = plain.normals(0, 0, stop, paths, batch * (p + 1)).reshape(stop, paths, batch, p + 1)
    xs, ys = drawn[..., :p], drawn[..., p]
    eps = xs[..., :2].mean(2)
    nus = plain.tracked(eps, lambda t: 1 / t)
    theta, sums = np.zeros((paths, p)), dict.fromkeys(["H", "S", "Q", "C0"], 0)
    for t in range(1, stop):
        x = xs[t]
        fitted = np.tanh(np.einsum("nbi,ni->nb", x, theta))
        g = np.einsum("nbi,nb->ni", x, fitted - ys[t] + nus[t - 1, :, :1]) / batch + ridge * theta
        if t >= burn_in:
            H = np.einsum("nbi,nb,nbj->ijn", x, 1 - fitted**2, x) / batch
            sums["H"] += H + ridge * np.eye(p)[..., None]
            for name, a, b in ("S", g, g), ("Q", eps[t], eps[t]), ("C0", g, eps[t]):
                sums[name] += np.einsum("ni,nj->ijn", a, b)
        theta = theta - 0.05 * t**-0.6 * g
    (tally,) = state.iterate.online_stats
    assert_close({name: tally.closed[name].value for name in sums}, sums)
    assert_close(state.iterate.deviation.value, theta.T)


def test_look_ups_and_long_sums_are_those_of_each_path():
    rng = np.random.default_rng(0)
    short, long = (jnp.array(rng.normal(size=(rows, 3)), "f4") for rows in (5, 40))
    short = short.at[2].set(np.inf)
    indices, vectors = np.arange(-7, 43, dtype="i4"), rng.normal(size=(301, 50)).astype("f4")

    def compute(k, vector):
        rows = short[k], long[k], long[k, k % 3], lax.dynamic_slice_in_dim(short, k, 2, axis=1)
        return rows, vector @ jnp.cos(vector), vector[:300].reshape(3, 100).sum(axis=1)

    mapped = jax.jit(map_over_paths(compute, (), (indices, vectors), on_cpu=True))
    rows, *sums = mapped(indices, vectors)
    expected_rows, *expected_sums = jax.jit(jax.vmap(compute, -1, -1))(indices, vectors)
    jax.tree.map(np.testing.assert_array_equal, rows, expected_rows)
    assert_close(sums, expected_sums)
