"""No program gives LAPACK a batch that jaxlib 0.10 would queue on XLA's threads, and so hang."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import sgd_vce as vce
from sgd_vce.core import xla
from sgd_vce.core.host import count_cores
from sgd_vce.core.jax_internals import get_cpu_lowering_rules, mlir

from .support import KEY, assert_close, unit_problem

pytestmark = pytest.mark.compat

CAN_HANG = jax.__version_info__ < (0, 11)
only_where_it_hangs = pytest.mark.skipif(not CAN_HANG, reason="only JAX 0.10 queues the batches")

# jaxlib queues a batch of 200,000 operations, and counts side³ of them for an LU factorisation.
QUEUED = 200_000
SIDE = 12

ROUTINES = {
    "cholesky": jnp.linalg.cholesky,
    "det": jnp.linalg.det,
    "eig": lambda a: jnp.linalg.eigvals(a).real,
    "eigh": jnp.linalg.eigh,
    "hessenberg": lax.linalg.hessenberg,
    "inv": jnp.linalg.inv,
    "lstsq": lambda a: jnp.linalg.lstsq(a[:, :3], a[0])[0],
    "ormqr": lambda a: lax.linalg.ormqr(a, a[0] / 10, a),
    "pivoted qr": partial(lax.linalg.qr, pivoting=True),
    "qr": jnp.linalg.qr,
    "schur": lax.linalg.schur,
    "solve": lambda a: jnp.linalg.solve(a, a[0] + 1),
    "svd": jnp.linalg.svd,
    "tridiagonal": lax.linalg.tridiagonal,
    "tridiagonal_solve": lambda a: lax.linalg.tridiagonal_solve(a[0], a[1] + 9, a[2], a),
}


def positive_matrices(*batch, side):
    factors = np.random.default_rng(0).normal(size=(*batch, side, side))
    return factors @ factors.mT / side + np.eye(side)


@pytest.fixture
def lu_batches(monkeypatch):
    """The batch size of each LU factorisation that is lowered, as if in a new process.

    One that jaxlib would queue fails at once, before its program can hang.
    """
    rules, sizes = get_cpu_lowering_rules(), []

    def check(context, *operands):
        *batch, rows, columns = context.avals_in[0].shape
        sizes.append(math.prod(batch))
        assert sizes[-1] * rows * columns**2 < QUEUED
        return rules[lax.linalg.lu_p](context, *operands)

    monkeypatch.setattr(xla, "_is_pending", True)
    mlir.register_lowering(lax.linalg.lu_p, check, platform="cpu")
    yield sizes
    for primitive, rule in rules.items():
        if rule is not get_cpu_lowering_rules()[primitive]:
            mlir.register_lowering(primitive, rule, platform="cpu")


@jax.custom_jvp
def solve_identity(x):
    """x, by way of a solve whose matrix depends on x."""
    scale = 1 + x[0] ** 2
    return jnp.linalg.solve(scale * jnp.eye(SIDE), scale * jnp.resize(x, SIDE))[: len(x)]


solve_identity.defjvp(lambda xs, tangents: (solve_identity(*xs), *tangents))


def nested_identity(x):
    """x, by way of a solve inside jit, scan, cond and custom_jvp."""

    def step(x, flag):
        return lax.cond(flag, solve_identity, lambda x: x, x), None

    return jax.jit(lambda x: lax.scan(step, x, jnp.array([True, False]))[0])(x)


@only_where_it_hangs
@pytest.mark.parametrize("name", ROUTINES)
def test_a_large_batch_is_split_and_keeps_its_results(name):
    xla.prevent_lapack_deadlock()
    matrices = positive_matrices(3, 41, side=SIDE).astype(np.float32)
    lowered = jax.jit(jax.vmap(jax.vmap(ROUTINES[name]))).lower(matrices)
    assert "stablehlo.while" in lowered.as_text()
    assert not re.search(r"custom_call @lapack_.*tensor<3x41x", lowered.as_text())

    results = lowered.compile()(matrices)
    for index in (0, 0), (1, 20), (2, 40):
        expected = jax.jit(ROUTINES[name])(matrices[index])
        assert_close(jax.tree.map(lambda x, index=index: np.asarray(x)[index], results), expected)


@only_where_it_hangs
def test_float64_survives_being_lowered_with_x64_off():
    xla.prevent_lapack_deadlock()
    matrices = positive_matrices(200, side=SIDE)

    @jax.jit
    def largest_error():
        with jax.enable_x64(True):
            return abs(jnp.linalg.inv(matrices) @ matrices - np.eye(SIDE)[None]).max()

    assert float(largest_error()) < 1e-12


def test_only_large_batches_on_jax_0_10_get_a_loop():
    xla.prevent_lapack_deadlock()
    small, large = (np.zeros((count, 3, 3), np.float32) for count in (100, 100_000))
    factorise = jax.jit(lax.linalg.cholesky)
    assert "stablehlo.while" not in factorise.lower(small).as_text()
    assert ("stablehlo.while" in factorise.lower(large).as_text()) == CAN_HANG


def test_independent_calls_on_every_thread_end():
    """Without the mend, this hangs on JAX 0.10."""
    xla.prevent_lapack_deadlock()
    matrices = positive_matrices(512, side=SIDE).astype(np.float32)
    scales = np.arange(1.0, 9.0)
    invert_each = jax.jit(lambda a: [scale * jnp.linalg.inv(scale * a) for scale in scales])

    def invert(_):
        return jax.device_get(invert_each(matrices))

    expected = [np.linalg.inv(matrices)] * len(scales)
    with ThreadPoolExecutor(count_cores()) as threads:
        for inverses in threads.map(invert, range(10 * count_cores())):
            assert_close(inverses, expected)


@only_where_it_hangs
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["plain", "traced"])
@pytest.mark.slow
def test_the_intervals_inverse(lu_batches, transform):
    rows = vce.LinearRows(np.ones(SIDE))
    problem = vce.DataProblem(vce.LeastSquares(), rows, vce.StepSize(0.05, 0.6))

    def lengths(key):
        return vce.simulate(problem, key, 200, 2048, intervals="sandwich").length["sandwich"]

    assert np.all(np.asarray(transform(lengths)(KEY)) > 0)
    assert lu_batches


@only_where_it_hangs
@pytest.mark.slow
def test_a_solve_in_a_users_gradient_over_paths_and_cells(lu_batches):
    def final_errors(objective):
        problem, axes = unit_problem(objective=objective), {"step_size.D": [0.5, 1.0]}
        return vce.sweep(problem, KEY, axes, steps=20, paths=512, theory=False).mse_last.values

    solving = vce.Objective(lambda theta: theta @ theta / 2, nested_identity, [0.0])
    assert_close(final_errors(solving), final_errors(vce.Quadratic(1.0)))
    assert lu_batches


@only_where_it_hangs
def test_a_solve_in_a_fitted_model(lu_batches):
    rows = np.random.default_rng(0).normal(size=(5000, 1))
    model = vce.PlugInModel(lambda theta, _, row: solve_identity(theta - row))
    assert abs(vce.fit(model, rows, [0.0]).estimate - rows.mean()) < 0.01
    assert lu_batches


@only_where_it_hangs
def test_the_theory_over_many_cells(lu_batches):
    def limit(curvature):
        objective = vce.Quadratic(curvature * jnp.eye(SIDE))
        return vce.limit_covariance(unit_problem(objective=objective))[0, 0]

    curvatures = np.linspace(1, 2, 256)
    # Theorem 2 with a running mean: (S + 2Q) / H².
    assert_close(jax.jit(jax.vmap(limit))(curvatures), 3 / curvatures**2)
    assert lu_batches
