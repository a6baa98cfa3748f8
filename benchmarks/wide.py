"""Least squares with many coordinates, with and without a plug-in interval, beside Numba.

Each contender returns `run(seed)`, which gives every path's last and averaged iterate less θ*, and
the mean length of the intervals. Both measure only at the horizon.

The peer works in float32, with precomputed step sizes and no compensated sums. It adds each row's
outer products as the row comes, but only one triangle of a symmetric one, and it knows that M = −I.
For "corrected" it takes the sandwich's sums alone, and so is spared the solves of each stage.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

import sgd_vce as vce
from sgd_vce.core.host import count_cores

from . import rows, speed
from .timing import Timing, interleaved, print_header, print_row

ALPHA, Z = 0.505, 1.96


class Wide(NamedTuple):
    """Least squares on fresh Gaussian rows. For "effective", its labels are aggregated."""

    p: int
    interval: str | None = None
    steps: int = 10_000
    paths: int = 64

    @property
    def truth(self) -> np.ndarray:
        return np.arange(1, self.p + 1) / self.p

    @property
    def D(self) -> float:
        return 1 / self.p  # A row's Hessian has about the size p.

    def problem(self) -> vce.DataProblem:
        model = vce.AggregatedLinear() if self.interval == "effective" else vce.LeastSquares()
        return vce.DataProblem(model, vce.LinearRows(self.truth), vce.StepSize(self.D, ALPHA))


WORKLOADS = {
    "no interval, p = 100": Wide(100, steps=4000, paths=512),
    "no interval, p = 500": Wide(500, steps=1000, paths=512),
    "sandwich, p = 50": Wide(50, "sandwich", paths=128),
    "sandwich, p = 100": Wide(100, "sandwich"),
    "effective, p = 50": Wide(50, "effective"),
    "corrected, p = 50": Wide(50, "corrected"),
}


def engine(workload: Wide, threads: int | None = None) -> Callable:
    problem, truth, name = workload.problem(), workload.truth, workload.interval

    def run(seed: int) -> list[np.ndarray]:
        sizes = jax.random.key(seed), workload.steps, workload.paths
        result = vce.simulate(problem, *sizes, intervals=name, save_at=[], threads=threads)
        errors = [np.asarray(x) - truth for x in (result.last, result.average)]
        return [*errors, np.mean(result.length[name]) if name else 0]

    return run


# The loops are written out in one function, as they would be for speed.
def numba(workload: Wide, threads: int | None = None) -> Callable:  # noqa: C901
    """Compiled loops on every core, each with its own `np.random.Generator`."""
    from numba import njit

    truth, p, threads = np.float32(workload.truth), workload.p, threads or count_cores()
    etas = np.float32(workload.D * np.arange(1.0, workload.steps) ** -ALPHA)
    has_interval, is_aggregated = bool(workload.interval), workload.interval == "effective"

    @njit(nogil=True, fastmath=True)
    def descend(rng: np.random.Generator, results: np.ndarray, sums: np.ndarray) -> None:  # noqa: C901
        x, g, eps = np.empty(p, "f4"), np.empty(p, "f4"), np.empty(p, "f4")
        for path in range(len(results)):
            error, total, z = -truth, -truth, np.zeros(p, "f4")
            H, S, Q, C0 = sums[path, 0], sums[path, 1], sums[path, -2], sums[path, -1]
            for k in range(-1 if is_aggregated else 0, len(etas)):  # Row −1 only starts z.
                for i in range(p):
                    x[i] = rng.standard_normal()  # Its float64 route is the faster one.
                noise, index, shift = (
                    np.float32(rng.standard_normal()),
                    np.float32(0),
                    np.float32(0),
                )
                for i in range(p):
                    shift += x[i] * error[i]
                if is_aggregated:
                    for i in range(p):
                        index += x[i] * truth[i]
                    gain = np.float32(1 / (k + 2))
                    for i in range(p):
                        g[i] = x[i] * (index + shift) - truth[i] - z[i]
                        eps[i] = x[i] * (index + noise) - truth[i]
                        z[i] += gain * (eps[i] - z[i])
                    if k < 0:
                        continue
                    for i in range(p):
                        from_eps, from_g = eps[i], g[i]
                        for j in range(i + 1):
                            Q[i, j] += from_eps * eps[j]
                        for j in range(p):
                            C0[i, j] += from_g * eps[j]
                else:
                    for i in range(p):
                        g[i] = x[i] * (shift - noise)
                eta = etas[k]
                for i in range(p):
                    error[i] -= eta * g[i]
                    total[i] += error[i]
                if has_interval:
                    for i in range(p):
                        from_x, from_g = x[i], g[i]
                        for j in range(i + 1):
                            H[i, j] += from_x * x[j]
                            S[i, j] += from_g * g[j]
            results[path, 0], results[path, 1] = error, total / (len(etas) + 1)

    def run_share(rng: np.random.Generator, results: np.ndarray) -> np.ndarray:
        side = p if has_interval else 0
        sums = np.zeros((len(results), 4 if is_aggregated else 2, side, side), np.float32)
        descend(rng, results, sums)
        return _measure_lengths(*sums.swapaxes(0, 1)) if has_interval else np.zeros(len(results))

    def run(seed: int) -> list[np.ndarray]:
        results = np.zeros((workload.paths, 2, p), np.float32)
        shares = np.random.default_rng(seed).spawn(threads), np.array_split(results, threads)
        with ThreadPoolExecutor(threads) as pool:
            lengths = np.hstack(list(pool.map(run_share, *shares)))
        return [*results.swapaxes(0, 1), lengths]

    return run


def _measure_lengths(H: np.ndarray, S: np.ndarray, *nuisance: np.ndarray) -> np.ndarray:
    """Return each path's mean length, from the peer's sums."""

    def mirror(triangle: np.ndarray) -> np.ndarray:
        return triangle + np.tril(triangle, -1).mT

    inverse, noise = np.linalg.inv(mirror(H)), mirror(S)
    if nuisance:  # These are a running mean's factors.
        Q, C0 = nuisance
        noise += 2 * mirror(Q) - C0 - C0.mT
    return 2 * Z * np.sqrt((inverse @ noise * inverse).sum(axis=2)).mean(axis=1)


def disagreement(workload: Wide, ours: Timing, peer: Timing) -> float:
    """The largest z-score of the differences in the mean squared errors, and in the mean length."""
    z = speed.disagreement(*(x._replace(results=[r[:2] for r in x.results]) for x in (ours, peer)))
    if workload.interval in (None, "corrected"):
        return z
    length, lengths = (np.hstack([r[2] for r in x.results]) for x in (ours, peer))
    return max(z, abs(length.mean() - lengths.mean()) / np.sqrt(2 * lengths.var() / len(lengths)))


def report(rounds: int) -> None:
    print_header("", "sgd_vce, M path-steps/s", "Numba", "faster by", "compile, s", "peak, MB", "z")
    for name, workload in WORKLOADS.items():
        entries = {"sgd_vce": (engine, workload), "Numba": (numba, workload)}
        ours, peer = interleaved(entries, rounds).values()
        z = disagreement(workload, ours, peer)
        rates = f"{ours.rate / 1e6:.2f}", f"{peer.rate / 1e6:.2f}", f"{ours.rate / peer.rate:.1f}"
        costs = f"{ours.compile_seconds:.1f}", f"{ours.peak_bytes / 1e6:.0f}"
        print_row([name, *rates, *costs, f"{z:.1f}"])
        if not z < speed.Z_LIMIT:
            raise SystemExit(f"Numba and sgd_vce disagree on {name}: z = {z:.1f}")
    rows.report_scaling("the sandwich", engine, Wide(40, "sandwich", 2000, 32), rounds)
