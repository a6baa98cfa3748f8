"""Instructions for one path-step in the kernels, compiled for an H100. It needs no card."""

import shutil
import subprocess
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import sgd_vce as vce
from sgd_vce.codegen.lanes import WARP
from sgd_vce.codegen.launch import compile_cuda, list_programs
from sgd_vce.engine.random import QUAD

from . import curand, curand_wide, row_workloads
from .curand_wide import WIDE
from .machine_code import disassembled, largest_inner_loop, machine_code
from .rehearsal import Program, catch_programs
from .timing import print_header, print_row
from .workloads import AXES, WORKLOADS

_KEY = np.zeros(2, np.uint32)
_MOST_SECONDS = 2  # to compile a wide workload


class Traced(NamedTuple):
    """A kernel's program, and how many paths of all the cells each thread steps."""

    program: Any
    paths: float

    @classmethod
    def of(cls, trace: Any, paths: int) -> "Traced":
        (kernel,) = list_programs(trace)
        return cls(kernel, paths / kernel.threads)

    @property
    def text(self) -> str:
        return self.program.source.text

    def counted(self) -> tuple[float, int, int]:
        """The instructions a path-step, a thread's registers, and the inner loop's spills.

        The instructions are a thread's where a path has one, and otherwise a warp's.
        """
        loop, registers = machine_code(self.text)
        threads = 1 if self.program.lanes == 1 else WARP
        return loop.total() / QUAD / self.paths / threads, registers, loop["LDL"] + loop["STL"]

    def time_compiling(self) -> float:
        """The processor's seconds to write the text, and to compile it to machine code."""
        compile_cuda.cache_clear()
        began = time.process_time()
        compile_cuda(replace(self.program).source.text, "sm_90", "cubin")
        return time.process_time() - began


def _simulation(name: str, differentiate: bool = False) -> Traced:
    workload: Any = (WORKLOADS | row_workloads.WORKLOADS | WIDE)[name]
    problem, intervals = workload.problem(), getattr(workload, "intervals", None)

    def loss(step_size: vce.StepSize) -> jax.Array:
        changed = replace(problem, step_size=step_size)
        return vce.simulate(
            changed,
            _KEY,
            workload.steps,
            workload.paths,
            intervals=intervals,
            tile=workload.paths,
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
WIDE_CASES = {
    name: (partial(_simulation, name), most)
    for name, most in zip(WIDE, (115, 175, 1450, 340), strict=True)
}


def report() -> None:
    print_header("", "instructions a path-step", "target", "registers", "cuRAND peer")
    missed = []
    for name, (trace, most) in CASES.items():
        count, registers, _ = trace().counted()
        peer = _count_peer(curand.source(WORKLOADS[name]), 1 / 2) if name in WORKLOADS else ""
        print_row([name, f"{count:.1f}", most, registers, peer])
        if count > most:
            missed.append(name)

    print()
    counts = "warp instructions a path-step", "target", "registers", "spills"
    print_header("", "lanes", *counts, "compile, s", "cuRAND peer")
    for name, (trace, most) in WIDE_CASES.items():
        kernel = trace()
        seconds = kernel.time_compiling()
        count, registers, spills = kernel.counted()
        text, threads = curand_wide.source(WIDE[name])
        peer = _count_peer(text, threads / WARP / QUAD)
        lanes = kernel.program.lanes
        print_row([name, lanes, f"{count:.1f}", most, registers, spills, f"{seconds:.1f}", peer])
        if count > most or spills or seconds > _MOST_SECONDS:
            missed.append(name)
    if missed:
        raise SystemExit(f"over the target: {'; '.join(missed)}")


def _count_peer(source: str, factor: float) -> str:
    """The instructions in a peer's inner loop times `factor`, if it can be compiled."""
    if not shutil.which("nvcc"):
        return ""
    with tempfile.TemporaryDirectory() as folder:
        text, cubin = Path(folder, "peer.cu"), Path(folder, "peer.cubin")
        text.write_text(source)
        options = *curand.OPTIONS, "--cubin", "--gpu-architecture=sm_90"
        if subprocess.run(["nvcc", *options, text, "-o", cubin], capture_output=True).returncode:
            return "nvcc failed; are cuRAND's headers on CPATH?"
        return f"{largest_inner_loop(disassembled(cubin.read_bytes())).total() * factor:.1f}"
