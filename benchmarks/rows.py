"""Models on rows beside Numba and textbook JAX, and the time of a whole coverage study.

Each contender returns `run(seed)`, which gives every path's last and averaged iterate less θ*,
and on W5 random scaling's scale. The peers take the same steps in float32, with precomputed step
sizes and no compensated sums.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import sgd_vce as vce
from sgd_vce.core.host import count_cores

from . import speed
from .row_workloads import ALPHA, DISCOUNT, WORKLOADS, Chain, D, Regression, Workload
from .timing import interleaved, print_header, print_row

INTERVALS = ["sandwich", "random_scaling", "batch_means", "effective", "corrected"]


def engine(workload: Workload) -> Callable:
    problem, truth = workload.problem(), workload.truth

    def run(seed: int) -> list[np.ndarray]:
        sizes = jax.random.key(seed), workload.steps, workload.paths
        result = vce.simulate(problem, *sizes, intervals=workload.intervals)
        errors = [np.asarray(x) - truth for x in (result.last, result.average)]
        if not workload.intervals:
            return errors
        (online,) = result.state.paths.iterate.online_stats[1]
        return [*errors, jax.tree.map(lambda x: np.asarray(x).T, online.closed).scale()]

    return run


def _etas(workload: Workload) -> np.ndarray:
    return np.float32(D * np.arange(1.0, workload.steps) ** -ALPHA)


def _results(workload: Workload, last: Any, total: Any, *sums: Any) -> list[np.ndarray]:
    """From sums of the errors e_t, and on W5 of S_t² and t S_t, where S_t = e_1 + … + e_t."""
    n, mean = workload.steps, np.asarray(total, float) / workload.steps
    if not sums:
        return [last, mean]
    squares = sums[0] - 2 * mean * sums[1] + mean**2 * (n * (n + 1) * (2 * n + 1) / 6)
    return [last, mean, np.sqrt(squares / n) / n]


def textbook_jax(workload: Workload) -> Callable:
    """`jit(vmap(scan))`, with `fold_in` and JAX's own distributions at each step."""
    truth, p = jnp.asarray(workload.truth), workload.p
    schedule = jnp.arange(2, workload.steps + 1), _etas(workload)

    def regression(key: jax.Array) -> tuple:
        def step(carry: tuple, inputs: tuple) -> tuple[tuple, None]:
            (error, total, squares, tilt), (t, eta) = carry, inputs
            for_x, for_y = jax.random.split(jax.random.fold_in(key, t))
            x = jax.random.normal(for_x, (p,))
            y = jax.random.bernoulli(for_y, jax.nn.sigmoid(x @ truth))
            error -= eta * (jax.nn.sigmoid(x @ (truth + error)) - y) * x
            total += error
            return (error, total, squares + total**2, tilt + t * total), None

        return jax.lax.scan(step, (-truth, -truth, truth**2, -truth), schedule)[0]

    def chain(key: jax.Array) -> tuple:
        assert isinstance(workload, Chain)
        moves, rewards = map(jnp.asarray, workload.tables)

        def move(t: jax.Array, state: jax.Array) -> jax.Array:
            return jax.random.choice(jax.random.fold_in(key, t), p, p=moves[state])

        def step(carry: tuple, inputs: tuple) -> tuple[tuple, None]:
            (state, theta, total), (t, eta) = carry, inputs
            following = move(t, state)
            surprise = rewards[state] + DISCOUNT * theta[following] - theta[state]
            theta = theta.at[state].add(eta * surprise)
            return (following, theta, total + (theta - truth)), None

        _, theta, total = jax.lax.scan(step, (move(1, 0), 0 * truth, -truth), schedule)[0]
        return theta - truth, total

    path = chain if isinstance(workload, Chain) else regression
    program = jax.jit(lambda key: jax.vmap(path)(jax.random.split(key, workload.paths)))
    return lambda seed: _results(workload, *jax.device_get(program(jax.random.key(seed))))


# The loops are written out in one function, as they would be for speed.
def numba(workload: Workload) -> Callable:  # noqa: C901
    """Compiled loops on every core, each with its own `np.random.Generator`."""
    from numba import njit

    truth, etas, p, one = np.float32(workload.truth), _etas(workload), workload.p, np.float32(1)
    is_chain = isinstance(workload, Chain)
    moves, rewards = map(np.float32, getattr(workload, "tables", (np.eye(p), np.zeros(p))))
    below = moves.cumsum(axis=1)[:, :-1].copy()

    @njit(nogil=True, fastmath=True)
    def regression(rng: np.random.Generator, results: np.ndarray) -> None:
        x = np.empty(p, "f4")
        for path in range(len(results)):
            error, total, squares, tilt = -truth, -truth, truth**2, -truth
            for k in range(len(etas)):
                index = shift = np.float32(0)
                for i in range(p):
                    x[i] = rng.standard_normal()  # Its float64 route is the faster one.
                    index += x[i] * truth[i]
                    shift += x[i] * error[i]
                y = np.float32(rng.random() * (one + np.exp(-index)) < 1)
                pull, t = etas[k] * (one / (one + np.exp(-index - shift)) - y), np.float32(k + 2)
                for i in range(p):
                    error[i] -= pull * x[i]
                    total[i] += error[i]
                    squares[i] += total[i] * total[i]
                    tilt[i] += t * total[i]
            for k, found in enumerate((error, total, squares, tilt)):
                results[path, k] = found

    @njit(nogil=True, fastmath=True)
    def chain(rng: np.random.Generator, results: np.ndarray) -> None:
        for path in range(len(results)):
            theta, total, state = np.zeros(p, "f4"), -truth, 0
            for k in range(-1, len(etas)):  # The first row only moves the chain.
                drawn, following = rng.random(), 0
                for i in range(p - 1):
                    following += below[state, i] < drawn
                if k >= 0:
                    target = rewards[state] + np.float32(DISCOUNT) * theta[following]
                    theta[state] += etas[k] * (target - theta[state])
                    for i in range(p):
                        total[i] += theta[i] - truth[i]
                state = following
            results[path, 0], results[path, 1] = theta - truth, total

    def run(seed: int) -> list[np.ndarray]:
        threads, results = (
            count_cores(),
            np.zeros((workload.paths, 2 if is_chain else 4, p), np.float32),
        )
        shares = np.random.default_rng(seed).spawn(threads), np.array_split(results, threads)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(chain if is_chain else regression, *shares))
        return _results(workload, *results.swapaxes(0, 1))

    return run


CONTENDERS = {"sgd_vce": engine, "textbook JAX": textbook_jax, "Numba": numba}
STUDIES = {
    "all the intervals, p = 20": Regression(20, 100_000, 1000, INTERVALS),
    "random scaling, p = 100": Regression(100, 100_000, 1000),
}


def seconds(study: Regression) -> float:
    began = time.perf_counter()
    sizes = jax.random.key(0), study.steps, study.paths
    jax.block_until_ready(vce.simulate(study.problem(), *sizes, intervals=study.intervals).coverage)
    return time.perf_counter() - began


def report_scaling(title: str, contender: Callable, base: Any, rounds: int) -> None:
    sizes = {f"p = {base.p}, {base.paths} paths of {base.steps} steps": base} | {
        f"10 × {name}": base._replace(**{name: 10 * getattr(base, name)})
        for name in ("p", "steps", "paths")
    }
    print_header(title, "seconds", "peak, MB")
    for name, timing in interleaved({k: (contender, x) for k, x in sizes.items()}, rounds).items():
        print_row([name, f"{timing.seconds:.3f}", f"{timing.peak_bytes / 1e6:.0f}"])


def report_studies() -> None:
    print_header("1000 paths of 1e5 steps", "seconds, with compiling")
    for name, study in STUDIES.items():
        print_row([name, f"{seconds(study):.0f}"])


def report(rounds: int) -> None:
    speed.report(WORKLOADS, rounds, CONTENDERS)
    report_scaling("W5", engine, Regression(5, 4000, 1024), rounds)
    report_studies()
