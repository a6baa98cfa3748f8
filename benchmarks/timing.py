"""Time contenders in turn, each in a process of its own, so that memory is measured apart."""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from .contenders import Runner
from .workloads import Workload

Entry = tuple[Callable[[Workload], Runner], Workload]

_runner: Runner


class Call(NamedTuple):
    seconds: float
    peak_bytes: int
    result: Any


class Timing(NamedTuple):
    rate: float  # path-steps a second, in the best call
    seconds: float
    compile_seconds: float  # what the first call took beyond the best
    peak_bytes: int
    results: list  # of the timed calls

    def squared_errors(self) -> np.ndarray:
        """Of the last and the averaged iterate, on each path of each call."""
        return np.hstack([np.square(iterates, dtype=float).sum(-1) for iterates in self.results])


def interleaved(entries: dict[str, Entry], rounds: int) -> dict[str, Timing]:
    # The processes share one accelerator, so none may claim most of its memory.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    spawn, calls = multiprocessing.get_context("spawn"), {name: [] for name in entries}
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(ProcessPoolExecutor(1, spawn, _prepare, entry))
            for name, entry in entries.items()
        }
        for round_ in range(1 + rounds):
            for name, worker in workers.items():
                calls[name].append(worker.submit(_call, round_).result())
    return {name: _summary(entries[name][1], *calls[name]) for name in entries}


def _prepare(contender: Callable[[Workload], Runner], workload: Workload) -> None:
    global _runner
    _runner = contender(workload)


def _call(seed: int) -> Call:
    began = time.perf_counter()
    result = _runner(seed)
    seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    unit = 1 if sys.platform == "darwin" else 1024
    return Call(seconds, peak * unit, result)


def _summary(workload: Workload, first: Call, *timed: Call) -> Timing:
    best = min(call.seconds for call in timed)
    return Timing(
        rate=workload.paths * (workload.steps - 1) / best,
        seconds=best,
        compile_seconds=max(first.seconds - best, 0),
        peak_bytes=timed[-1].peak_bytes,
        results=[call.result for call in timed],
    )


def print_row(cells: Iterable[object]) -> None:
    """A row of a Markdown table, as the docs hold it."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*names: str) -> None:
    print_row(names)
    print_row(["---"] * len(names))
