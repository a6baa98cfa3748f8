"""What calls the theory many times: a sweep, `tune` and `horizon`."""

from functools import partial

import jax
import numpy as np

import sgd_vce as vce

from .horizons import problem, timed
from .timing import print_header, print_row
from .workloads import WORKLOADS


def report(rounds: int) -> None:
    base, steps, key = WORKLOADS["W1"].problem(), WORKLOADS["W1"].steps, jax.random.key(0)
    axes = {"step_size.D": np.linspace(0.3, 1, 40), "step_size.alpha": np.linspace(0.55, 0.8, 25)}
    sweep = partial(vce.sweep, base, key, axes, steps=steps, paths=0, progress=False)

    def tuned(steps: int) -> float:
        return vce.tune(problem(5), steps, progress=False).after

    calls = {
        "a `sweep` of 1000 cells of W1, with `paths=0`": lambda: sweep().p.size,
        "`horizon`, p = 5": partial(vce.horizon, problem(5)),
        **{f"`tune`, p = 5, T = 1e{k}": partial(tuned, 10**k) for k in (4, 10, 12)},
    }
    print_header("", "seconds")
    for name, call in calls.items():
        print_row([name, f"{timed(call, rounds)[0]:.2f}"])
