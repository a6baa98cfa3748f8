"""The learned propensity of examples/propensity.py, beside textbook JAX and Numba.

Each contender returns `run(seed)`, which gives every path's last and averaged iterate less θ*. The
peers take the same steps in float32, with precomputed schedules and no compensated sums.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import sgd_vce as vce
from examples import propensity
from sgd_vce.core.host import count_cores

from . import speed

TRUE_NU = np.asarray(propensity.PROPENSITY)


class Workload(NamedTuple):
    steps: int = 10_000
    paths: int = 4096

    @property
    def schedules(self) -> tuple[np.ndarray, np.ndarray]:
        """η_{t−1} and γ_t for each row t. The first row does not move θ."""
        t = np.arange(1.0, self.steps + 1)
        step_size, gain = propensity.problem.step_size, propensity.problem.error
        etas, gains = step_size.D * t[:-1] ** -step_size.alpha, gain.a * t[1:] ** -gain.rho
        return np.float32(np.append(0, etas)), np.float32(np.append(1, gains))


def engine(workload: Workload) -> Callable:
    def run(seed: int) -> list[np.ndarray]:
        sizes = jax.random.key(seed), workload.steps, workload.paths
        result = vce.simulate(propensity.problem, *sizes)
        return [np.asarray(x) - propensity.EFFECT for x in (result.last, result.average)]

    return run


def textbook_jax(workload: Workload) -> Callable:
    """`jit(vmap(scan))`, with `fold_in` and JAX's own distributions at each step."""
    schedule = jnp.arange(workload.steps), *workload.schedules

    def path(key: jax.Array) -> tuple:
        def step(carry: tuple, inputs: tuple) -> tuple[tuple, None]:
            (theta, nu, total), (t, eta, gain) = carry, inputs
            for_uniforms, for_noise = jax.random.split(jax.random.fold_in(key, t))
            uniforms = jax.random.uniform(for_uniforms, 3)
            x = jnp.append(1.0, 3**0.5 * (2 * uniforms[:2] - 1))
            treated = 1.0 * (uniforms[2] < jax.nn.sigmoid(x @ TRUE_NU))
            y = 1 + x[1] + propensity.EFFECT * treated + jax.random.normal(for_noise)
            moved = theta - eta * propensity.gradient(theta, nu, (x, treated, y))
            nu -= gain * propensity.nuisance_gradient(theta, nu, (x, treated, y))
            return (moved, nu, total + moved), None

        theta, _, total = jax.lax.scan(step, (jnp.zeros(1), jnp.zeros(3), jnp.zeros(1)), schedule)[
            0
        ]
        return theta - propensity.EFFECT, total / workload.steps - propensity.EFFECT

    program = jax.jit(lambda key: jax.vmap(path)(jax.random.split(key, workload.paths)))
    return lambda seed: jax.device_get(program(jax.random.key(seed)))


def numba(workload: Workload) -> Callable:
    """Compiled loops on every core, each with its own `np.random.Generator`."""
    from numba import njit

    etas, gains = workload.schedules
    zero, one, low, high, effect = np.float32([0, 1, 0.05, 0.95, propensity.EFFECT])

    @njit(nogil=True, fastmath=True, error_model="numpy")
    def run_paths(rng: np.random.Generator, results: np.ndarray) -> None:
        for path in range(len(results)):
            theta = total = nu0 = nu1 = nu2 = zero
            for k in range(len(etas)):
                x1 = np.float32(3**0.5 * (2 * rng.random() - 1))
                x2 = np.float32(3**0.5 * (2 * rng.random() - 1))
                odds = np.exp(-(TRUE_NU[0] + TRUE_NU[1] * x1 + TRUE_NU[2] * x2))
                treated = np.float32(rng.random() * (one + odds) < 1)
                y = one + x1 + effect * treated + np.float32(rng.standard_normal())
                chance = one / (one + np.exp(-(nu0 + nu1 * x1 + nu2 * x2)))
                kept = min(max(chance, low), high)
                theta -= etas[k] * (theta - y * (treated - kept) / (kept * (one - kept)))
                total += theta
                pull = gains[k] * (chance - treated)
                nu0, nu1, nu2 = nu0 - pull, nu1 - pull * x1, nu2 - pull * x2
            results[path, 0], results[path, 1] = theta - effect, total / len(etas) - effect

    def run(seed: int) -> list[np.ndarray]:
        threads, results = count_cores(), np.zeros((workload.paths, 2, 1), np.float32)
        shares = np.random.default_rng(seed).spawn(threads), np.array_split(results, threads)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(run_paths, *shares))
        return list(results.swapaxes(0, 1))

    return run


def report(rounds: int) -> None:
    contenders = {"sgd_vce": engine, "textbook JAX": textbook_jax, "Numba": numba}
    speed.report({"the learned propensity": Workload()}, rounds, contenders)
