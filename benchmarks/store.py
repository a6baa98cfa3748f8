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

_ALPHAS = np.linspace(0.55, 0.8, 100)


def report() -> None:
    """One folder grows to 50, 100 and 101 values of D, each time in a new process."""
    print_header("Cells", "new", "sweep, s", "open_results, s", "peak, MB", "folder, MB")
    with TemporaryDirectory() as out:
        for count in 50, 100, 101:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print_row(process.submit(measured, count, Path(out)).result())


def measured(count: int, out: Path) -> list[str]:
    workload, key = WORKLOADS["W1"], jax.random.key(0)
    options = {"steps": workload.steps, "paths": workload.paths, "progress": False}
    axes = {"step_size.D": 0.3 + 0.007 * np.arange(count), "step_size.alpha": _ALPHAS}
    before = vce.open_results(out).p.size if (out / "results.nc").exists() else 0
    began = time.perf_counter()
    vce.sweep(workload.problem(), key, axes, out=out, **options)
    swept = time.perf_counter()
    cells = vce.open_results(out).p.size
    times = f"{swept - began:.1f}", f"{time.perf_counter() - swept:.2f}"
    unit = 1 if sys.platform == "darwin" else 1024
    peak = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    disk = sum(path.stat().st_size for path in out.rglob("*"))
    return [f"{cells:,}", f"{cells - before:,}", *times, f"{peak / 1e6:.0f}", f"{disk / 1e6:.0f}"]
