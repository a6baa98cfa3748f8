"""What batching saves: a sweep against its cells one by one, and a large grid's memory."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import sgd_vce as vce

from .contenders import engine
from .timing import interleaved, print_header, print_row
from .workloads import WORKLOADS, Workload

_Z_LIMIT = 4.5


def report(rounds: int) -> None:
    workload = WORKLOADS["W1"]
    entries = {
        "sweep": (partial(_sweep, shape=(8, 8), theory=False), 64),
        "sweep, with the theory": (partial(_sweep, shape=(8, 8), theory=True), 64),
        "simulate, one cell": (engine, 1),
        "textbook JAX, a loop over cells": (partial(_textbook_loop, shape=(8, 8)), 64),
    }
    timings = interleaved({name: (make, workload) for name, (make, _) in entries.items()}, rounds)
    counts = {name: cells for name, (_, cells) in entries.items()}
    large = partial(_sweep, shape=(40, 25), theory=True), workload
    timings |= interleaved({"large sweep, with the theory": large}, 1)
    counts["large sweep, with the theory"] = 1000

    ours, se = np.swapaxes(timings["sweep"].results, 0, 1)
    z = abs(ours - timings["textbook JAX, a loop over cells"].results) / (2**0.5 * se)
    if not z.max() < _Z_LIMIT:
        raise SystemExit(f"textbook JAX and the sweep disagree: z = {z.max():.1f}")

    print_header("W1", "cells", "ms a cell", "times the sweep's", "compile, s", "peak, MB")
    for name, timing in timings.items():
        each = timing.seconds / counts[name]
        cost = f"{1e3 * each:.1f}", f"{each / (timings['sweep'].seconds / 64):.1f}"
        once = f"{timing.compile_seconds:.1f}", f"{timing.peak_bytes / 1e6:.0f}"
        print_row([name, counts[name], *cost, *once])


def _axes(shape: tuple[int, int]) -> dict[str, np.ndarray]:
    D, alpha = np.linspace(0.3, 1, shape[0]), np.linspace(0.55, 0.8, shape[1])
    return {"step_size.D": D, "step_size.alpha": alpha}


def _sweep(workload: Workload, shape: tuple[int, int], theory: bool) -> Callable:
    options = {"steps": workload.steps, "paths": workload.paths, "theory": theory}
    sweep = partial(vce.sweep, workload.problem(), **options, progress=False)

    def run(seed: int) -> tuple[np.ndarray, np.ndarray]:
        final = sweep(jax.random.key(seed), _axes(shape)).isel(t=-1)
        return final.mse_average.values, final.mse_average_se.values

    return run


def _textbook_loop(workload: Workload, shape: tuple[int, int]) -> Callable:
    """One `jit(vmap(scan))` for W1, compiled once and called with each cell's D and α."""
    times = np.arange(2, workload.steps + 1)

    def path(key: jax.Array, etas: jax.Array) -> jax.Array:
        def step(carry: tuple, inputs: tuple) -> tuple[tuple, None]:
            (theta, z, total), (t, eta) = carry, inputs
            xi, eps = jax.random.normal(jax.random.fold_in(key, t), (2,))
            theta = theta - eta * (theta + xi + z)
            return (theta, z + (eps - z) / t, total + theta), None

        start = (0.0, jax.random.normal(jax.random.fold_in(key, 1)), 0.0)
        return jax.lax.scan(step, start, (times, etas))[0][2] / workload.steps

    @jax.jit
    def cell(key: jax.Array, D: float, alpha: float) -> jax.Array:
        etas, keys = D * (times - 1.0) ** -alpha, jax.random.split(key, workload.paths)
        return jnp.mean(jax.vmap(path, (0, None))(keys, etas) ** 2)

    def run(seed: int) -> np.ndarray:
        Ds, alphas = _axes(shape).values()
        return np.array([[cell(jax.random.key(seed), D, alpha) for alpha in alphas] for D in Ds])

    return run
