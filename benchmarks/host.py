"""The host's share of a call, and a study from the command line, beside another checkout.

Each timing has a process of its own, which imports the package from the checkout under test. So
this file uses public names alone.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path

import jax
import numpy as np

import sgd_vce as vce

from . import row_workloads
from .workloads import WORKLOADS

_ROOT = Path(__file__).parent.parent
_STUDY = Path(__file__).with_name("study.toml")
_IN_A_CHECKOUT = """
import sys
sys.path.insert(0, sys.argv[1])
import sgd_vce
sys.path[0] = sys.argv[2]
from benchmarks.host import CASES
print(CASES[sys.argv[3]](int(sys.argv[4])))
"""
_HUNDRED = np.linspace(0.55, 0.95, 100)


def _time_best(call: Callable[[], object], calls: int) -> float:
    """The seconds of the quickest call after the first."""
    call()
    seconds = []
    for _ in range(calls):
        began = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def _time_simulate(rounds: int, new_numbers: bool = False) -> float:
    """Of 16 paths and 2 steps, which is all but free to simulate."""
    calls, key = 50 * rounds, jax.random.key(0)
    problem = WORKLOADS["W1"].problem()
    changed = (replace(problem, step_size=vce.StepSize(1 / k, 0.6)) for k in count(1))
    problems = iter([next(changed) if new_numbers else problem for _ in range(calls + 1)])
    return _time_best(lambda: vce.simulate(next(problems), key, 2, 16), calls)


def _time_cell(rounds: int, axes: dict, stored: bool = False) -> float:
    """Of one cell in a sweep with as little to simulate."""
    problem, key = replace(WORKLOADS["W1"].problem(), error=vce.HarmonicGain(1)), jax.random.key(0)

    def sweep() -> None:
        with tempfile.TemporaryDirectory() as folder:
            options = {"theory": stored, "out": folder if stored else None, "progress": False}
            vce.sweep(problem, key, axes, steps=2, paths=16, **options)

    return _time_best(sweep, rounds) / np.prod([len(values) for values in axes.values()])


def _time_workload(rounds: int, name: str) -> float:
    workload = (WORKLOADS | row_workloads.WORKLOADS)[name]
    problem, intervals = workload.problem(), getattr(workload, "intervals", None)
    sizes = jax.random.key(0), workload.steps, workload.paths
    return _time_best(lambda: vce.simulate(problem, *sizes, intervals=intervals), 3 * rounds)


_STEP_SIZES = {"step_size.D": _HUNDRED, "step_size.alpha": _HUNDRED}
CASES: dict[str, Callable[[int], float]] = {
    "a warm `simulate`": _time_simulate,
    "the same, with new numbers each time": lambda rounds: _time_simulate(rounds, True),
    "a cell of 10,000, over D and α": lambda rounds: _time_cell(rounds, _STEP_SIZES),
    "the same, over S and c": lambda rounds: _time_cell(
        rounds, {"noise.S": _HUNDRED, "error.c": _HUNDRED}
    ),
    "the same, over D and α, with the theory and a folder": lambda rounds: _time_cell(
        rounds, _STEP_SIZES, stored=True
    ),
    **{f"W{k}": lambda rounds, k=k: _time_workload(rounds, f"W{k}") for k in range(1, 7)},
}


def _time_case(checkout: Path, name: str, rounds: int) -> float:
    command = [sys.executable, "-c", _IN_A_CHECKOUT, checkout, _ROOT, name, str(rounds)]
    return float(subprocess.check_output(command))


def _time_study(checkout: Path) -> list[float]:
    """The whole command's seconds: with an empty cache, and then with one more value of α."""
    text, seconds = _STUDY.read_text(), []
    with tempfile.TemporaryDirectory() as folder:
        file, variables = Path(folder, "study.toml"), {"XDG_CACHE_HOME": folder}
        variables |= {name: x for name, x in os.environ.items() if "CACHE" not in name}
        command = [sys.executable, "-m", "sgd_vce", "run", file, "--out", Path(folder, "out")]
        for version in text, text.replace("0.6, 0.7]", "0.6, 0.7, 0.8]"):
            file.write_text(version)
            began = time.perf_counter()
            subprocess.run(command, cwd=checkout, env=variables, capture_output=True, check=True)
            seconds.append(time.perf_counter() - began)
    return seconds


def report(rounds: int, baseline: str | None) -> None:
    from .timing import print_header, print_row

    checkouts = [_ROOT, Path(baseline).resolve()] if baseline else [_ROOT]

    def show(name: str, ours: float, theirs: float | None = None) -> None:
        beside = [f"{1e3 * theirs:.4g}", f"{theirs / ours:.2f}"] if theirs else ["", ""]
        print_row([name, f"{1e3 * ours:.4g}", *beside])

    print_header("", "ms", "baseline, ms", "times as fast")
    for name in CASES:
        show(name, *(_time_case(checkout, name, rounds) for checkout in checkouts))
    first, extended = zip(*map(_time_study, checkouts), strict=True)
    show("the study of 96 cells", *first)
    show("the same, with one more α", *extended)
