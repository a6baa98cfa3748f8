"""The bootstrap beside textbook JAX and Numba, and the cost of a copy beside that of a path.

The workload is W5's logistic regression at p = 5. Each contender returns `run(seed)`, which gives
every path's last and averaged iterate less θ*, and the standard deviation of its copies' averages.
The peers take the same steps in float32, with precomputed step sizes and no compensated sums.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import sgd_vce as vce
from sgd_vce.core.host import count_cores

from . import speed
from .timing import interleaved, print_header, print_row

D, ALPHA = 0.5, 0.505


class Workload(NamedTuple):
    p: int = 5
    copies: int = 100
    steps: int = 4000
    paths: int = 1024

    @property
    def truth(self) -> np.ndarray:
        return np.float32(np.arange(1, self.p + 1) / self.p)

    @property
    def etas(self) -> np.ndarray:
        return np.float32(D * np.arange(1.0, self.steps) ** -ALPHA)


def engine(workload: Workload) -> Callable:
    truth = workload.truth
    problem = vce.DataProblem(vce.Logistic(), vce.LogisticRows(truth), vce.StepSize(D, ALPHA))
    intervals = vce.Bootstrap(workload.copies) if workload.copies else None

    def run(seed: int) -> list[np.ndarray]:
        sizes = jax.random.key(seed), workload.steps, workload.paths
        result = vce.simulate(problem, *sizes, intervals=intervals)
        errors = [np.asarray(x) - truth for x in (result.last, result.average)]
        if intervals is None:
            return errors
        (copies,) = result.state.paths.iterate.online_stats[1]
        return [*errors, np.std(np.asarray(copies.total.value), 0, ddof=1).T / workload.steps]

    return run


def textbook_jax(workload: Workload) -> Callable:
    """`jit(vmap(scan))`, with the path and its copies as the rows of one matrix."""
    truth = jnp.asarray(workload.truth)

    def path(key: jax.Array) -> tuple:
        def step(carry: tuple, inputs: tuple) -> tuple[tuple, None]:
            (errors, totals), (t, eta) = carry, inputs
            for_x, for_y, for_weights = jax.random.split(jax.random.fold_in(key, t), 3)
            x = jax.random.normal(for_x, truth.shape)
            y = jax.random.bernoulli(for_y, jax.nn.sigmoid(x @ truth))
            weights = jnp.append(1, 2 * jax.random.bernoulli(for_weights, shape=workload.copies))
            pulls = eta * weights * (jax.nn.sigmoid((truth + errors) @ x) - y)
            errors -= jnp.outer(pulls, x)
            return (errors, totals + errors), None

        start = jnp.tile(-truth, (1 + workload.copies, 1))
        schedule = jnp.arange(2, workload.steps + 1), workload.etas
        errors, totals = jax.lax.scan(step, (start, start), schedule)[0]
        averages = totals / workload.steps
        return errors[0], averages[0], averages[1:].std(axis=0, ddof=1)

    program = jax.jit(lambda key: jax.vmap(path)(jax.random.split(key, workload.paths)))
    return lambda seed: jax.device_get(program(jax.random.key(seed)))


# The loops are written out in one function, as they would be for speed.
def numba(workload: Workload) -> Callable:  # noqa: C901
    """Compiled loops on every core. The inner ones run over the copies, and vectorise."""
    from numba import njit

    truth, etas, p, width = workload.truth, workload.etas, workload.p, 1 + workload.copies
    one = np.float32(1)

    @njit(fastmath=True, inline="always")
    def exp(x: float) -> float:
        """LLVM vectorises no library's `exp`. This one's relative error is under 1e-4."""
        h = min(max(x, np.float32(-16)), np.float32(16)) * np.float32(1 / 64)
        series = np.float32(1 / 6) + h * (np.float32(1 / 24) + h * np.float32(1 / 120))
        power = one + h * (one + h * (np.float32(1 / 2) + h * series))
        for _ in range(6):
            power *= power
        return power

    @njit(nogil=True, fastmath=True, error_model="numpy")
    def run_paths(rng: np.random.Generator, lasts: np.ndarray, sums: np.ndarray) -> None:  # noqa: C901
        x, pulls, weights = np.empty(p, "f4"), np.empty(width, "f4"), np.ones(width + 32, "f4")
        for path in range(len(lasts)):
            errors = -np.outer(truth, np.ones(width, "f4"))
            totals = errors.copy()
            for eta in etas:
                index = np.float32(0)
                for i in range(p):
                    x[i] = rng.standard_normal()  # Its float64 route is the faster one.
                    index += x[i] * truth[i]
                y = np.float32(rng.random() * (one + np.exp(-index)) < 1)
                for first in range(1, width, 32):
                    word, some = np.uint32(rng.random() * 2.0**32), weights[first:]
                    for k in range(32):
                        some[k] = np.int32((word >> np.uint32(k)) & np.uint32(1)) * np.float32(2)
                pulls[:] = index
                for i in range(p):
                    for k in range(width):
                        pulls[k] += x[i] * errors[i, k]
                for k in range(width):
                    pulls[k] = eta * weights[k] * (one / (one + exp(-pulls[k])) - y)
                for i in range(p):
                    for k in range(width):
                        errors[i, k] -= pulls[k] * x[i]
                        totals[i, k] += errors[i, k]
            lasts[path], sums[path] = errors[:, 0], totals

    def run(seed: int) -> list[np.ndarray]:
        threads = count_cores()
        lasts, sums = (
            np.zeros((workload.paths, p), "f4"),
            np.zeros((workload.paths, p, width), "f4"),
        )
        shares = np.array_split(lasts, threads), np.array_split(sums, threads)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(run_paths, np.random.default_rng(seed).spawn(threads), *shares))
        averages = sums / workload.steps
        return [lasts, averages[..., 0], averages[..., 1:].std(axis=2, ddof=1)]

    return run


CONTENDERS = {"sgd_vce": engine, "textbook JAX": textbook_jax, "Numba": numba}


def report(rounds: int) -> None:
    base = Workload()
    speed.report({"100 copies": base}, rounds, CONTENDERS)

    # The plain paths are many, so that the host's share of their time is small too.
    plain = base._replace(copies=0, paths=16 * base.paths)
    sizes = {"plain": plain, "100 copies": base}
    sizes["1000 copies"] = base._replace(copies=1000, paths=base.paths // 8)
    timings = interleaved({name: (engine, x) for name, x in sizes.items()}, rounds)
    path_step = 1 / timings.pop("plain").rate
    print_header("", "a copy's step over a plain path's", "peak, MB")
    for name, timing in timings.items():
        copy_step = (1 / timing.rate - path_step) / sizes[name].copies
        print_row([name, f"{copy_step / path_step:.2f}", f"{timing.peak_bytes / 1e6:.0f}"])
