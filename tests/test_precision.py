import dataclasses
import subprocess
import sys

import jax
import numpy as np
import pytest

import sgd_vce as vce

from .support import KEY, assert_close, unit_problem

OBJECTIVES = {
    "built in": vce.Quadratic(1.0, minimizer=3.0),
    "user's": vce.Objective(lambda theta: (theta - 3) ** 2 / 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("alpha", [0.6, 0.9])
@pytest.mark.optimized
def test_float32_is_within_a_hundredth_of_a_deviation_of_float64(objective, alpha):
    steps = 10**7
    problem = unit_problem(objective=OBJECTIVES[objective], step_size=vce.StepSize(1, alpha))
    single, double = (vce.simulate(problem, KEY, steps, 4, dtype=d) for d in (None, "float64"))
    assert (single.average.dtype, double.average.dtype) == (np.float32, np.float64)
    assert abs(np.asarray(single.average) - double.average).max() < 0.01 * np.sqrt(3 / steps)
    assert abs(np.asarray(single.last) - double.last).max() < 0.01 * np.sqrt(steps**-alpha / 2)


@pytest.mark.optimized
def test_the_last_steps_before_the_limit_are_counted_exactly():
    count = vce.Accumulator(0, lambda total, step: total + 1)
    state = vce.init(unit_problem(), KEY, 2, burn_in=2**31 - 1, accumulator=count)
    run = vce.advance(dataclasses.replace(state, t=2**31 - 301), 2**31)
    assert run.accumulated.tolist() == [302, 302]
    assert run.history.t.tolist() == [2**31]
    assert_close(run.average, run.last)


def test_precision_follows_the_x64_setting(x64):
    double, single = (vce.simulate(unit_problem(), KEY, 99, 4, dtype=d) for d in (None, "float32"))
    assert (double.mse_last.dtype, single.mse_last.dtype) == (np.float64, np.float32)
    assert_close(single.last, double.last)


def test_float64_with_x64_off_keeps_the_digits_of_the_problem():
    problem = unit_problem(
        noise=vce.GaussianNoise(0, 0), step_size=vce.StepSize(0.3, 0.6), theta1=1
    )
    run = vce.simulate(problem, KEY, 50, 1, dtype="float64")
    assert_close(run.last[0, 0], np.prod(1 - 0.3 * np.arange(1, 50) ** -0.6), 1e-13)
    assert not jax.config.jax_enable_x64


@pytest.mark.slow
def test_importing_changes_no_jax_setting_and_has_no_function_traced_again():
    program = """
import jax
before = dict(jax.config.values)
import sgd_vce as vce
first = jax.jit(lambda D: print("traced") or vce.StepSize(D, 0.6)(2.0))
first(1.0), first(1.0)
from sgd_vce import *
first(1.0)
assert before.items() <= jax.config.values.items()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "traced\n"


def test_a_start_near_a_large_minimizer_keeps_its_digits():
    problem = unit_problem(objective=vce.Quadratic(1, 1e6 + 0.01), theta1=1e6 + 0.04)
    assert vce.simulate(problem, KEY, 1, 4).mse_last == pytest.approx(0.03**2, rel=1e-5)


@pytest.mark.optimized
def test_arithmetic_on_the_save_times_does_not_wrap():
    t = vce.simulate(unit_problem(), KEY, 10**5, 4).history.t
    assert ((t - 10)[0], (t**2)[-1]) == (-9, 10**10)
