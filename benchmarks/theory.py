"""What the control variate saves, against simulating more paths."""

from collections.abc import Callable
from math import ceil

import jax
import numpy as np

import sgd_vce as vce

from .contenders import engine, textbook_jax
from .timing import Timing, interleaved, print_header, print_row
from .workloads import WORKLOADS, Workload

_RELATIVE_ERROR = 1e-3
_LEAST_PATHS = 256  # With fewer, the standard error itself is too rough.


def report(rounds: int) -> None:
    workload = WORKLOADS["W3"]
    mse, se = _reduced(workload)(0)
    # A tenth more than a pilot run asks for, so that the timed runs reach the target.
    paths = max(ceil(1.1 * workload.paths * (se / mse / _RELATIVE_ERROR) ** 2), _LEAST_PATHS)
    entries = {
        "control variate": (_reduced, workload._replace(paths=paths)),
        "sgd_vce, plain": (engine, workload),
        "textbook JAX": (textbook_jax, workload),
    }
    timings = interleaved(entries, rounds)
    reduced = timings.pop("control variate")
    reached = np.mean([se / mse for mse, se in reduced.results])

    print_header("W3, mse_average", "paths", "error", "seconds", "times as long", "compile, s")

    def row(name: str, timing: Timing, paths: float, error: float, seconds: float) -> None:
        cost = f"{seconds:.3g}", f"{seconds / reduced.seconds:.0f}", f"{timing.compile_seconds:.1f}"
        print_row([name, f"{paths:.0f}", f"{error:.3%}", *cost])

    row("control variate", reduced, paths, reached, reduced.seconds)
    for name, timing in timings.items():
        squares = timing.squared_errors()[1]
        if abs(squares.mean() - mse) > 4.5 * squares.std() / np.sqrt(len(squares)):
            raise SystemExit(f"{name} and the control variate disagree")
        needed = squares.var() / (_RELATIVE_ERROR * squares.mean()) ** 2
        seconds = needed * (workload.steps - 1) / timing.rate
        row(f"{name}, projected", timing, needed, _RELATIVE_ERROR, seconds)


def _reduced(workload: Workload) -> Callable:
    problem = workload.problem()

    def run(seed: int) -> tuple[float, float]:
        key = jax.random.key(seed)
        result = vce.simulate(problem, key, workload.steps, workload.paths, control_variate=True)
        return float(result.mse_average), float(result.mse_average_se)

    return run
