"""With x64 off, the theory is still computed in float64, under every transformation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sgd_vce as vce
from sgd_vce.theory.float64 import in_float64

from .support import assert_close, unit_problem


def cube(x):
    """x³, by a route that float32 turns into 0. The flag is an output with no derivative."""

    def step(total, _):
        return total + (1e-9 * jnp.asarray(x, jnp.float64) ** 3) / 4, None

    def compute():
        return 1e9 * (jax.lax.scan(step, jnp.ones(()), length=4)[0] - 1), x > 0

    return in_float64(compute)()[0]


TRANSFORMED = {
    "plain": (cube, 8),
    "jit": (jax.jit(cube), 8),
    "grad": (jax.grad(cube), 12),
    "grad of jit": (jax.grad(jax.jit(cube)), 12),
    "jacfwd": (jax.jacfwd(cube), 12),
    "hessian": (jax.jit(jax.hessian(cube)), 12),
    "third": (jax.grad(jax.grad(jax.grad(cube))), 6),
    "vmap of jit": (lambda x: jax.vmap(jax.jit(cube))(jnp.array([1, x]))[1], 8),
    "grad of scan": (jax.grad(lambda x: jax.lax.map(cube, jnp.array([x, x])).sum()), 24),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_no_transformation_loses_the_precision(name):
    function, expected = TRANSFORMED[name]
    value = function(2.0)
    assert value.dtype == jnp.float32
    assert value == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
def test_values_and_slopes_at_a_million_steps():
    def results(x):
        problem = unit_problem(error=vce.PowerGain(x[0], x[1]), step_size=vce.StepSize(x[2], x[3]))
        moments, summary = vce.exact_moments(problem, 10**6), vce.weight_summary(problem, 10**6)
        values = [moments.mse_average, moments.mse_last, summary.flatness]
        values += [vce.recursive_bound(problem, 10**6), vce.mse_bound(problem, 10**6)]
        return jnp.log(jnp.stack([*values, vce.column_sums(problem.error, 10**6, at=7)]))

    def with_slope(x):
        values, pull_back = jax.vjp(results, x)
        return values, pull_back(jnp.ones(6))

    single = jax.jit(with_slope)(np.array([0.2, 0.9, 1.0, 0.6]))
    with jax.enable_x64(True):
        double = jax.jit(with_slope)(np.array([0.2, 0.9, 1.0, 0.6]))
    assert_close(single, double, 1e-6)


def exact_at(D):
    return vce.exact_moments(unit_problem(step_size=vce.StepSize(D, 0.6)), 100).mse_last


def test_a_tpu_is_refused_only_what_it_lacks():
    def lowered(function):
        return jax.jit(function).trace(1.0).lower(lowering_platforms=("tpu",)).as_text()

    assert "f64" in lowered(exact_at)
    with pytest.raises(ValueError, match="eigh and lu in float64, which a TPU lacks"):
        lowered(lambda H: vce.limit_covariance(unit_problem(objective=vce.Quadratic(H))))


@pytest.mark.compat
def test_a_meshs_axes_are_refused_with_remedies_that_work():
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Explicit,))
    split, mapped, expected = jax.P("x"), jax.vmap(exact_at), exact_at(0.5)
    sharded = partial(jax.shard_map, mapped, in_specs=split, out_specs=split)
    with jax.set_mesh(mesh):
        D = jax.device_put(np.array([0.5]), split)
        for plain, remedy, mended in (
            (mapped, "auto_axes", jax.sharding.auto_axes(mapped, out_sharding=split)),
            (sharded(), "check_vma=False", sharded(check_vma=False)),
        ):
            with pytest.raises(ValueError, match=remedy):
                jax.jit(plain)(D)
            assert_close(jax.jit(mended)(D), np.array([expected]))
