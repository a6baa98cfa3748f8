"""Kernel launches a step on an H100, from compiling alone. It needs JAX's CUDA plugin."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import numpy as np

import sgd_vce as vce

from .contenders import textbook_program
from .h100 import h100s
from .hlo import count_work
from .programs import Program, engine_program
from .timing import print_header, print_row
from .workloads import ALPHA, Workload

_MOST_LAUNCHES = {"W1": 0.25, "W2": 0.75}
_MOST_SECONDS = 20
_CELLS, _CARDS = 64, 4
# The driver times a first call of one leg, and sizes the next to 0.2 s, which finishes these runs.
_DRIVER_CALLS = 2

_COUNTED = """
Launches are the kernels, copies and library calls of a whole run with the default save times,
divided by its steps: loop counters and conditions, statistics, and the steps that a lap throws away
are all in. Starting the paths and transfers to the host are not. The host waits at each test of a
loop of run-time length. Compile time includes tracing. Nothing here has run."""


def report(workloads: dict[str, Workload]) -> None:
    print_header("", "", "launches a step", "host waits a step", "compile, s")
    faults = []
    for name, workload in workloads.items():
        work, seconds = _row(name, "sgd_vce", workload, partial(_engine, workload))
        if name in _MOST_LAUNCHES:
            if work["launches"] > _MOST_LAUNCHES[name] * (workload.steps - 1):
                faults.append(f"{name} takes over {_MOST_LAUNCHES[name]} launches a step")
            if seconds > _MOST_SECONDS:
                faults.append(f"{name} takes over {_MOST_SECONDS} s to compile")
        _row(name, "textbook JAX", workload, partial(_textbook, workload), calls=1)
        if name == "W1":
            _row(name, f"sgd_vce, {_CELLS} cells", workload, partial(_engine, workload, _CELLS))
            on_cards = partial(_engine, workload, cards=_CARDS)
            if _row(name, f"sgd_vce, each of {_CARDS} cards", workload, on_cards)[0]["collectives"]:
                faults.append(f"the program for {_CARDS} cards communicates")
    print(_COUNTED)
    if faults:
        raise SystemExit("; ".join(faults))


def _row(
    name: str,
    label: str,
    workload: Workload,
    trace: Callable[[], Program],
    calls: int = _DRIVER_CALLS,
) -> tuple[Counter[str], float]:
    began = time.perf_counter()
    program = trace()
    hlo = program.traced.lower().compile().as_text()
    seconds = time.perf_counter() - began
    # The end of a call may also cut the way to a save time in two.
    iterations = [
        count + (calls - 1) * (depth == 0) for depth, count in enumerate(program.iterations)
    ]
    work, steps = count_work(hlo, calls, iterations), workload.steps - 1
    print_row(
        [
            name,
            label,
            f"{work['launches'] / steps:.3f}",
            f"{work['waits'] / steps:.3f}",
            f"{seconds:.1f}",
        ]
    )
    return work, seconds


def _engine(workload: Workload, cells: int = 1, cards: int = 1) -> Program:
    problem = workload.problem()
    grid = zip(np.linspace(0.5, 1, cells), np.linspace(ALPHA, 0.9, cells), strict=True)
    problems = [replace(problem, step_size=vce.StepSize(D, alpha)) for D, alpha in grid]
    return engine_program(problems, workload.steps, workload.paths, h100s(cards))


def _textbook(workload: Workload) -> Program:
    card = jax.sharding.SingleDeviceSharding(*h100s(1))
    key = jax.ShapeDtypeStruct((), jax.random.key(0).dtype, sharding=card)
    return Program(textbook_program(workload).trace(key), [])
