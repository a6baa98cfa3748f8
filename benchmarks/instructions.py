"""Instructions for one path-step in the kernels, compiled for an H100. It needs no card."""

import shutil
import subprocess
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import sgd_vce as vce
from sgd_vce.core.jax_internals import walk_equations
from sgd_vce.engine.random import QUAD

from . import curand, rows
from .machine_code import disassembled, largest_inner_loop, machine_code
from .rehearsal import Program, catch_programs
from .timing import print_header, print_row
from .workloads import AXES, WORKLOADS

_KEY = np.zeros(2, np.uint32)


class Traced(NamedTuple):
    """A kernel's text, and how many paths of all the cells each thread steps."""

    text: str
    paths: float

    @classmethod
    def of(cls, trace: Any, paths: int) -> "Traced":
        (kernel,) = (
            x.params["program"] for x in walk_equations(trace.jaxpr) if "program" in x.params
        )
        return cls(kernel.source.text, paths / kernel.threads)

    def counted(self) -> tuple[float, int]:
        """The instructions a path-step, and a thread's registers."""
        loop, registers = machine_code(self.text)
        return loop.total() / QUAD / self.paths, registers


def _simulation(name: str, differentiate: bool = False) -> Traced:
    workload: Any = (WORKLOADS | rows.WORKLOADS)[name]
    problem, intervals = workload.problem(), getattr(workload, "intervals", None)

    def loss(step_size: vce.StepSize) -> jax.Array:
        changed = replace(problem, step_size=step_size)
        return vce.simulate(
            changed,
            _KEY,
            workload.steps,
            workload.paths,
            intervals=intervals,
            tuned_for="accelerator",
        ).mse_average

    trace = jax.make_jaxpr(jax.grad(loss) if differentiate else loss)(problem.step_size)
    return Traced.of(trace, workload.paths)


def _sweep(name: str) -> Traced:
    """The loop that `sweep` would compile for a card."""
    workload = WORKLOADS[name]
    sizes = {"steps": workload.steps, "paths": workload.paths, "theory": False}
    sweep = partial(vce.sweep, workload.problem(), _KEY, AXES, **sizes, tuned_for="accelerator")
    loop = catch_programs(sweep, Program.has_kernel)[-1].jaxpr
    # The flags of divergence are the one Boolean result, with an entry for each cell and path.
    (diverged,) = (x for x in loop.out_avals if x.dtype == bool)
    return Traced.of(loop, diverged.size)


# How each kernel is made, and the most instructions that it should take for a path-step.
CASES = {
    "W1": (partial(_simulation, "W1"), 66),
    "W2": (partial(_simulation, "W2"), 320),
    "W3": (partial(_simulation, "W3"), 340),
    "W5": (partial(_simulation, "W5"), 237),
    "W6": (partial(_simulation, "W6"), 215),
    "W1, each of 64 cells that differ in D and α": (partial(_sweep, "W1"), 21),
    "W1 with its gradient in D and α": (partial(_simulation, "W1", differentiate=True), 95),
}


def report() -> None:
    print_header("", "instructions a path-step", "target", "registers", "cuRAND peer")
    missed = []
    for name, (trace, most) in CASES.items():
        count, registers = trace().counted()
        peer = _of_peer(name) if name in WORKLOADS and shutil.which("nvcc") else ""
        print_row([name, f"{count:.1f}", most, registers, peer])
        if count > most:
            missed.append(name)
    if missed:
        raise SystemExit(f"over the target: {'; '.join(missed)}")


def _of_peer(name: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        text, cubin = Path(folder, "peer.cu"), Path(folder, "peer.cubin")
        text.write_text(curand.source(WORKLOADS[name]))
        options = *curand.OPTIONS, "--cubin", "--gpu-architecture=sm_90"
        if subprocess.run(["nvcc", *options, text, "-o", cubin], capture_output=True).returncode:
            return "nvcc failed; are cuRAND's headers on CPATH?"
        return f"{largest_inner_loop(disassembled(cubin.read_bytes())).total() / 2:.1f}"
