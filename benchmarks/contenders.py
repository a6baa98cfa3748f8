"""The engine and its peers. Each takes a workload and returns `run(seed) -> (last, average)`.

The peers take the same steps in float32, with precomputed step sizes and gains. They keep no
statistics and no compensated sums, which the engine pays for.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import sgd_vce as vce
from sgd_vce.core.host import count_cores

from .workloads import ALPHA, D, Workload

Runner = Callable[[int], tuple[np.ndarray, np.ndarray]]


def engine(workload: Workload, **options: str) -> Runner:
    problem = workload.problem()

    def run(seed: int) -> tuple[np.ndarray, np.ndarray]:
        key = jax.random.key(seed)
        result = vce.simulate(problem, key, workload.steps, workload.paths, **options)
        return np.asarray(result.last), np.asarray(result.average)

    return run


def textbook_jax(workload: Workload) -> Runner:
    program = textbook_program(workload)
    return lambda seed: jax.device_get(program(jax.random.key(seed)))


def textbook_program(workload: Workload) -> jax.stages.Wrapped:
    """`jit(vmap(scan))`, with `fold_in` and `normal` at each step."""
    H, factor, schedule = constants(workload)
    p = workload.p

    def path(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        def innovations(t: jax.Array) -> list[jax.Array]:
            normals = jax.random.normal(jax.random.fold_in(key, t), (2 * p,))
            return jnp.split(normals if factor is None else factor @ normals, 2)

        def step(carry: tuple, inputs: tuple) -> tuple[tuple, None]:
            (theta, z, total), (t, (eta, gain)) = carry, inputs
            xi, eps = innovations(t)
            gradient = H @ theta + jnp.tanh(theta) if workload.log_cosh else H @ theta
            theta = theta - eta * (gradient + xi + z)
            return (theta, z + gain * (eps - z), total + theta), None

        start = (jnp.zeros(p), innovations(1)[1], jnp.zeros(p))
        times = jnp.arange(2, workload.steps + 1)
        (theta, _, total), _ = jax.lax.scan(step, start, (times, schedule))
        return theta, total / workload.steps

    return jax.jit(lambda key: jax.vmap(path)(jax.random.split(key, workload.paths)))


def numpy(workload: Workload) -> Runner:
    """One thread, vectorised over paths, in place."""
    H, factor, schedule = constants(workload)
    p = workload.p

    def run(seed: int) -> tuple[np.ndarray, np.ndarray]:
        rng, normals = np.random.default_rng(seed), np.empty((2 * p, workload.paths), np.float32)

        def innovations() -> np.ndarray:
            rng.standard_normal(dtype=np.float32, out=normals)
            return (normals if factor is None else factor @ normals).reshape(2, p, -1)

        z = innovations()[1].copy()
        theta, total = np.zeros_like(z), np.zeros_like(z)
        for eta, gain in schedule:
            xi, eps = innovations()
            xi += z
            xi += H * theta if p == 1 else H @ theta
            if workload.log_cosh:
                xi += np.tanh(theta)
            xi *= eta
            theta -= xi
            total += theta
            eps -= z
            eps *= gain
            z += eps
        return theta.T, total.T / workload.steps

    return run


# The loops are written out in one function, as they would be for speed.
def numba(workload: Workload) -> Runner:  # noqa: C901
    """Compiled loops on every core, each with its own `np.random.Generator`."""
    from numba import njit

    H, factor, schedule = constants(workload)
    p, log_cosh, correlated = workload.p, workload.log_cosh, factor is not None
    factor = factor if correlated else np.eye(2 * p, dtype=np.float32)

    @njit(nogil=True, fastmath=True)
    def paths(rng: np.random.Generator, last: np.ndarray, totals: np.ndarray) -> None:  # noqa: C901
        noise, gradient, z = np.empty(2 * p, "f4"), np.empty(p, "f4"), np.empty(p, "f4")
        for path in range(len(last)):
            theta, total = last[path], totals[path]
            for t in range(-1, len(schedule)):  # The first round only draws z_1 = ε_1.
                for i in range(2 * p):
                    noise[i] = rng.standard_normal()  # Its float64 route is the faster one.
                if correlated:
                    for i in range(2 * p - 1, -1, -1):
                        mixed = np.float32(0)
                        for j in range(i + 1):
                            mixed += factor[i, j] * noise[j]
                        noise[i] = mixed
                if t < 0:
                    z[:] = noise[p:]
                    continue
                for i in range(p):
                    slope = np.tanh(theta[i]) if log_cosh else np.float32(0)
                    for j in range(p):
                        slope += H[i, j] * theta[j]
                    gradient[i] = slope
                for i in range(p):
                    theta[i] -= schedule[t, 0] * (gradient[i] + noise[i] + z[i])
                    z[i] += schedule[t, 1] * (noise[p + i] - z[i])
                    total[i] += theta[i]

    def run(seed: int) -> tuple[np.ndarray, np.ndarray]:
        threads = count_cores()
        last, totals = np.zeros((2, workload.paths, p), np.float32)
        shares = (np.array_split(array, threads) for array in (last, totals))
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(paths, np.random.default_rng(seed).spawn(threads), *shares))
        return last, totals / workload.steps

    return run


def constants(workload: Workload) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """H, the noise's factor, and the rows (η_t, γ_{t+1})."""
    t = np.arange(1.0, workload.steps)
    schedule = np.stack([D * t**-ALPHA, 1 / (t + 1)], axis=1)
    return jax.tree.map(np.float32, (workload.H, workload.factor, schedule))


CONTENDERS = {"sgd_vce": engine, "textbook JAX": textbook_jax, "NumPy": numpy, "Numba": numba}
