"""The theory at long horizons, beside another checkout of the package if one is given.

This file imports only what release 0.1.0 has, since that release runs it too.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import jax
import numpy as np

import sgd_vce as vce

_SIZES = [(1, 2), (1, 4), (1, 6), (4, 2), (4, 4), (4, 6), (16, 4), (100, 1), (100, 3), (100, 4)]
_NUMBERS = np.array([0.5, 0.6, 0.7, 0.7])  # D, α, a and ρ
_LONG_SECONDS = 1  # A call that takes longer is not repeated.
_IN_THE_BASELINE = """
import json, sys
sys.path.insert(0, sys.argv[1])
import sgd_vce
sys.path.pop(0)
from benchmarks.horizons import compared
print(json.dumps(compared(int(sys.argv[2]))))
"""


def report(rounds: int, baseline: str | None) -> None:
    from .timing import print_header, print_row

    ours, theirs = compared(rounds), {}
    if baseline:
        command = [sys.executable, "-c", _IN_THE_BASELINE, baseline, str(rounds)]
        theirs = json.loads(subprocess.check_output(command))
    for p, power in (4, 12), (1, 15):
        ours[f"p = {p}, T = 1e{power}"] = timed(partial(_mse, problem(p), 10**power), rounds)
    print_header("`exact_moments`", "ms", "baseline, ms", "times as fast")
    for name, (seconds, value) in ours.items():
        beside = ["", ""]
        if name in theirs:
            np.testing.assert_allclose(value, theirs[name][1], 1e-9, err_msg=name)
            beside = [f"{1e3 * theirs[name][0]:.1f}", f"{theirs[name][0] / seconds:.1f}"]
        print_row([name, f"{1e3 * seconds:.1f}", *beside])


def compared(rounds: int) -> dict[str, tuple[float, list]]:
    calls = {f"p = {p}, T = 1e{k}": partial(_mse, problem(p), 10**k) for p, k in _SIZES}
    slope = jax.jit(jax.grad(lambda numbers: _mse(problem(4, numbers), 10**6)))
    calls["p = 4, T = 1e6, gradient in D, α, a and ρ"] = partial(slope, _NUMBERS)
    return {name: timed(call, rounds) for name, call in calls.items()}


def timed(call: Callable, rounds: int) -> tuple[float, list]:
    """The best time after the first call, and the result."""
    with jax.enable_x64(True):
        value, seconds = np.asarray(call()).tolist(), list[float]()
        while len(seconds) < 4 * rounds and sum(seconds) < _LONG_SECONDS:
            began = time.perf_counter()
            jax.block_until_ready(call())
            seconds.append(time.perf_counter() - began)
    return min(seconds), value


def problem(p: int, numbers: np.ndarray = _NUMBERS) -> vce.Problem:
    """A dense H and a dense joint covariance, with eigenvalues from 0.5 to 1.5."""

    def dense(size: int) -> np.ndarray:
        axes = np.linalg.qr(np.random.default_rng(size).normal(size=(size, size))).Q
        return axes * np.linspace(0.5, 1.5, size) @ axes.T

    joint, steps, gain = dense(2 * p), vce.StepSize(*numbers[:2]), vce.PowerGain(*numbers[2:])
    noise = vce.GaussianNoise(joint[:p, :p], joint[p:, p:], joint[:p, p:])
    return vce.Problem(vce.Quadratic(dense(p)), noise, gain, steps, np.ones(p))


def _mse(problem: vce.Problem, steps: int) -> jax.Array:
    return vce.exact_moments(problem, steps).mse_average
