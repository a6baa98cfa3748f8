"""How the engine's time and memory respond to size, precision and JAX's transformations."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

import sgd_vce as vce

from .contenders import Runner, engine
from .timing import interleaved, print_header, print_row
from .workloads import Workload


def report(workloads: dict[str, Workload], rounds: int) -> None:
    print_header("", "", "seconds", "times the default", "compile, s", "peak, MB")
    for name, workload in workloads.items():
        entries = {
            "default": (engine, workload),
            "10 × steps": (engine, workload._replace(steps=10 * workload.steps)),
            "10 × paths": (engine, workload._replace(paths=10 * workload.paths)),
            "float64": (partial(engine, dtype="float64"), workload),
            "under jit": (partial(_transformed, differentiate=False), workload),
            "under grad": (partial(_transformed, differentiate=True), workload),
        }
        timings = interleaved(entries, rounds)
        if name == "W2":
            timings |= interleaved({"1e6 paths": (engine, workload._replace(paths=10**6))}, 1)
        for change, timing in timings.items():
            ratio = timing.seconds / timings["default"].seconds
            times = f"{timing.seconds:.3f}", f"{ratio:.1f}", f"{timing.compile_seconds:.1f}"
            print_row([name, change, *times, f"{timing.peak_bytes / 1e6:.0f}"])


def _transformed(workload: Workload, differentiate: bool) -> Runner:
    """The gradient is that of the average's MSE, in D and α."""
    problem = workload.problem()

    def loss(step_size: vce.StepSize, key: jax.Array) -> tuple[jax.Array, tuple]:
        changed = replace(problem, step_size=step_size)
        run = vce.simulate(changed, key, workload.steps, workload.paths)
        return run.mse_average, (run.last, run.average)

    program = jax.jit(jax.grad(loss, has_aux=True) if differentiate else loss)

    def run(seed: int) -> tuple[np.ndarray, np.ndarray]:
        return jax.device_get(program(problem.step_size, jax.random.key(seed)))[1]

    return run
