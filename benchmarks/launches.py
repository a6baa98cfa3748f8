"""What a warm public call asks of a card, from its programs compiled for an H100. It needs none.

A launch is a kernel, ours or XLA's, or a call to a library. A copy is from the card to the card.
A wait is a loop's test or a branch's condition, which the host reads before it goes on. A recent
driver may take a branch inside a CUDA graph, with no wait, so that count is an upper bound.
"""

import re
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax

import sgd_vce as vce
from sgd_vce.codegen import compilers

from .h100 import has_plugin
from .rehearsal import Place, Program, record_calls
from .timing import print_header, print_row
from .workloads import AXES, WORKLOADS

_COLUMNS = "programs", "launches", "our kernel's", "copies", "waits"
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_INSTRUCTION = re.compile(r" = .*? ([a-z][a-z-]*)\(")
_FREE = {"bitcast", "constant", "get-tuple-element", "parameter", "tuple", "async-done"}

# It takes the package from one checkout, and these benchmarks from the working folder.
_ON_BASELINE = """
import sys
sys.path.insert(0, sys.argv[1])
import sgd_vce
del sys.path[0]
from benchmarks.launches import report
report()
"""


def _simulate(name: str, key: Any) -> Any:
    workload = WORKLOADS[name]
    sizes = workload.steps, workload.paths
    return vce.simulate(workload.problem(), key, *sizes, threads=1, tuned_for="accelerator")


def _sweep(name: str, key: Any) -> Any:
    workload = WORKLOADS[name]
    sizes = {"steps": workload.steps, "paths": workload.paths}
    return vce.sweep(workload.problem(), key, AXES, **sizes, theory=False, tuned_for="accelerator")


CASES = {
    "W1": partial(_simulate, "W1"),
    "W2": partial(_simulate, "W2"),
    "W1, 64 cells": partial(_sweep, "W1"),
}


def report(baseline: str | None = None) -> None:
    """Print the counts, and then those of the checkout in the folder `baseline`."""
    if not has_plugin():
        raise SystemExit("this needs XLA's GPU compiler; see docs/accelerators.md")
    print_header("", *_COLUMNS)
    for name, call in CASES.items():
        work = count_call(partial(call, jax.random.key(0)))
        print_row([name, *(work[column] for column in _COLUMNS)])
    if baseline is not None:
        print(f"\nAt {baseline}:", flush=True)
        command = [sys.executable, "-c", _ON_BASELINE, Path(baseline).resolve()]
        subprocess.run(command, cwd=Path(__file__).parent.parent, check=True)


def count_call(call: Callable[[], Any]) -> Counter[str]:
    """The work of all the programs that a warm `call` runs."""
    work: Counter[str] = Counter()
    texts: dict[Program, str] = {}
    for run in record_calls(call):
        if run.program not in texts:
            texts[run.program] = run.program.compile().as_text()
        work["programs"] += 1
        work += count_work(texts[run.program], run.count_visits())
    return work


def count_work(hlo: str, visits: Mapping[Place, int]) -> Counter[str]:
    """The work of one run of a compiled program, given how often each of its places runs."""
    computations = _COMPUTATION.findall(hlo)
    (entry,) = (name for is_entry, name, _ in computations if is_entry)
    tally = _Tally({name: body for _, name, body in computations}, visits)
    tally.add(entry, (), visits[()])
    # XLA may turn a small branch into a selection, whose work has been counted all the same.
    lost = [place for place in visits if place not in tally.seen and place[-1] == "while"]
    if lost:
        raise NotImplementedError(f"XLA has rewritten the loops at {lost}")
    return tally.work


class _Tally:
    """Walks a program's computations, and adds up their work."""

    def __init__(self, bodies: dict[str, str], visits: Mapping[Place, int]) -> None:
        self.bodies = bodies
        self.visits = visits
        self.work: Counter[str] = Counter()
        self.seen: set[Place] = {()}

    def add(self, name: str, place: Place, times: int) -> None:
        """Count a computation that runs so many times."""
        for line in self.bodies[name].splitlines():
            kind = _INSTRUCTION.search(line)[1]
            if kind == "while":
                self._add_loop(line, place, times)
            elif kind == "conditional":
                self.work["waits"] += times
                for k, branch in enumerate(_read_branches(line)):
                    self._enter(branch, (*place, k))
            elif kind in ("call", "async-start"):
                self.add(_read_name(line, "(?:to_apply|calls)"), place, times)
            elif kind == "copy":
                self.work["copies"] += times
            elif kind not in _FREE:
                self.work["launches"] += times
                self.work["our kernel's"] += times if compilers.TARGET in line else 0

    def _add_loop(self, line: str, place: Place, times: int) -> None:
        fixed = re.search(r'known_trip_count":\{"n":"(\d+)', line)
        if fixed:
            self.add(_read_name(line, "body"), place, times * int(fixed[1]))
            return
        tests = times + self._enter(_read_name(line, "body"), (*place, "while"))
        self.add(_read_name(line, "condition"), place, tests)
        self.work["waits"] += tests

    def _enter(self, name: str, place: Place) -> int:
        """Count a loop's body or a branch, and return how often it runs."""
        if place in self.seen:
            raise NotImplementedError(f"two loops or branches are at {place}, and look alike")
        self.seen.add(place)
        times = self.visits.get(place, 0)
        self.add(name, place, times)
        return times


def _read_name(line: str, attribute: str) -> str:
    """The computation that an attribute of an instruction names."""
    return re.search(rf"\b{attribute}=%([\w.-]+)", line)[1]


def _read_branches(line: str) -> list[str]:
    """The computations of a conditional, in JAX's order."""
    listed = re.search(r"branch_computations=\{(.*?)\}", line)
    if listed:
        return re.findall(r"%([\w.-]+)", listed[1])
    return [_read_name(line, "false_computation"), _read_name(line, "true_computation")]
