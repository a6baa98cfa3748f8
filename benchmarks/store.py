"""How a stored sweep's costs grow with its cells, and what one more value on an axis costs."""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np

import sgd_vce as vce

from .timing import print_header, print_row
from .workloads import WORKLOADS

_VALUES = 100  # of D


def report() -> None:
    seconds = ("first run, s", "not simulating, s", "one more D, s", "share", "open_results, s")
    print_header("Cells", *seconds, "peak, MB", "folder, MB")
    for alphas in 10, 100:
        print_row(in_a_new_process(alphas))


def in_a_new_process(alphas: int) -> list:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measured, alphas).result()


def _measured(alphas: int) -> list:
    workload = WORKLOADS["W1"]
    options = {"steps": workload.steps, "paths": workload.paths, "progress": False}

    def sweep(values: int) -> tuple[float, float]:
        """The seconds in all, and those of simulating and its compiling."""
        D, alpha = 0.3 + 0.007 * np.arange(values), np.linspace(0.55, 0.8, alphas)
        axes, began = {"step_size.D": D, "step_size.alpha": alpha}, time.perf_counter()
        results = vce.sweep(workload.problem(), jax.random.key(0), axes, out=out, **options)
        return time.perf_counter() - began, results.run_seconds + results.compile_seconds

    with TemporaryDirectory() as out:
        (first, simulating), (more, _) = sweep(_VALUES), sweep(_VALUES + 1)
        began = time.perf_counter()
        cells = vce.open_results(out).p.size - alphas
        opening = time.perf_counter() - began
        disk = sum(path.stat().st_size for path in Path(out).rglob("*"))
    unit = 1 if sys.platform == "darwin" else 1024
    peak = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    times = [f"{x:.1f}" for x in (first, first - simulating, more)]
    sizes = [f"{x / 1e6:.0f}" for x in (peak, disk)]
    return [f"{cells:,}", *times, f"{more / first:.1%}", f"{opening:.2f}", *sizes]
