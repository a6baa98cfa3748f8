"""The real GPU programs, compiled for an H100 by XLA's GPU compiler. Nothing runs on a card."""

import os
import re
from dataclasses import replace
from functools import cache, partial

import jax
import numpy as np
import pytest

import sgd_vce as vce
from benchmarks import h100, launches, row_workloads
from benchmarks.curand_wide import WIDE
from benchmarks.rehearsal import Program, catch_programs
from benchmarks.workloads import AXES, WORKLOADS

from .support import KEY

pytestmark = pytest.mark.h100

ALL = WORKLOADS | row_workloads.WORKLOADS | WIDE
W1 = WORKLOADS["W1"]
ONE_LAUNCH = {(): 1, ("while",): 1, ("while", 1): 1}  # which reaches a save time


@pytest.fixture(autouse=True)
def require_plugin():
    if h100.has_plugin():
        return
    if os.environ.get("SGD_VCE_REQUIRE_H100") == "1":
        pytest.fail("SGD_VCE_REQUIRE_H100 is 1, but JAX's CUDA plugin is not installed")
    pytest.skip("JAX's CUDA plugin is not installed")


def catch_simulation(name, is_last=Program.has_kernel, **options):
    """The programs of a plain call, of which the last is its loop."""
    workload = ALL[name]
    options = {"paths": workload.paths, "intervals": getattr(workload, "intervals", None)} | options
    call = partial(vce.simulate, workload.problem(), KEY, workload.steps, **options)
    return catch_programs(partial(call, tuned_for="accelerator"), is_last)


@cache
def compile_w1():
    return [program.compile() for program in catch_simulation("W1")]


def check_kernels(compiled):
    """Assert what the engine assumes of each launch, and return them."""
    found = h100.find_launches(compiled.as_text())
    for launch in found:
        assert launch.buffers == len(re.findall(r"\.param \S+ .*run_param_\d+", launch.ptx))
        assert launch.layouts
        assert all(axes == sorted(axes, reverse=True) for axes in launch.layouts), "not row-major"
        assert not launch.aliased, "the kernel's pointers are __restrict__"
        assert "entry function 'run'" in h100.assemble(launch.ptx)
    return found


def test_w1_runs_to_its_end_in_few_launches():
    *others, loop = compile_w1()
    assert not any(check_kernels(program) for program in others)
    (launch,) = check_kernels(loop)
    assert launch.threads == W1.paths
    # tests/test_backends.py checks that one launch does reach the end.
    work = launches.count_work(loop.as_text(), ONE_LAUNCH)
    assert work["our kernel's"] == 1
    assert work["launches"] + work["copies"] <= 50
    assert work["waits"] <= 3


def test_a_whole_call_of_w1_stays_within_its_budget():
    work = launches.count_call(partial(launches.CASES["W1"], KEY))
    assert work["our kernel's"] == 1
    assert work["launches"] + work["copies"] <= 80
    assert work["waits"] <= 5


def test_a_launch_that_reaches_no_save_time_observes_nothing():
    hlo = compile_w1()[-1].as_text()
    saving = launches.count_work(hlo, ONE_LAUNCH)
    passing = launches.count_work(hlo, {(): 1, ("while",): 1, ("while", 0): 1})
    assert passing["launches"] + passing["copies"] <= 25 < saving["launches"]


def test_a_sweep_takes_about_as_many_launches():
    sizes = {"steps": W1.steps, "paths": W1.paths}
    sweep = partial(vce.sweep, W1.problem(), KEY, AXES, theory=False, **sizes)
    programs = catch_programs(partial(sweep, tuned_for="accelerator"), Program.has_kernel)
    compiled = programs[-1].compile()
    assert len(check_kernels(compiled)) == 1
    work = launches.count_work(compiled.as_text(), ONE_LAUNCH)
    assert work["launches"] + work["copies"] <= 60
    assert work["waits"] <= 3


@pytest.mark.parametrize("name", ["W2", "W3", "W5", "W6"])
def test_the_workloads_run_as_a_kernel(name):
    assert len(check_kernels(catch_simulation(name)[-1].compile())) == 1


def test_float64_runs_as_a_kernel():
    (launch,) = check_kernels(catch_simulation("W1", dtype="float64")[-1].compile())
    assert "fma.rn.f64" in launch.ptx


@pytest.mark.parametrize(("name", "lanes"), list(zip(WIDE, (32, 16, 128, 32), strict=True)))
def test_the_wide_workloads_run_as_a_kernel_with_several_threads_for_a_path(name, lanes):
    (launch,) = check_kernels(catch_simulation(name, tile=1000)[-1].compile())
    assert launch.threads == 1000 * lanes
    assert f".maxntid {max(lanes, 32)}" in launch.ptx


def test_the_scan_compiles_too():
    compiled = catch_simulation("W4", Program.has_loop, backend="scan")[-1].compile()
    assert " while(" in compiled.as_text()
    assert check_kernels(compiled) == []


def test_memory_does_not_grow_with_the_save_times():
    loop = catch_simulation("W1", save_at=range(1, 1000))[-1].compile()
    few, many = (x.memory_analysis().temp_size_in_bytes for x in (compile_w1()[-1], loop))
    assert many < 1.05 * few


def loss(D):
    problem = replace(W1.problem(), step_size=vce.StepSize(D, 0.6))
    return vce.simulate(problem, KEY, W1.steps, W1.paths, tuned_for="accelerator").mse_average


def test_jit_and_grad_put_two_kernels_in_one_program():
    both = jax.jit(lambda D: (loss(D), jax.grad(loss)(D)))
    plain, derivative = check_kernels(h100.compile_for_h100(both, np.float32(0.5)))
    assert plain.ptx != derivative.ptx


def test_a_sharded_vmap_gives_each_card_a_quarter_of_the_threads():
    cells, batched = np.ones(256, np.float32), jax.jit(jax.vmap(loss))
    (whole,) = check_kernels(h100.compile_for_h100(batched, cells))
    sharded = h100.compile_for_h100(batched, cells, cards=4)
    (part,) = check_kernels(sharded)
    assert 4 * part.threads == whole.threads
    assert "all-gather" not in sharded.as_text()


def test_the_assembler_refuses_bad_ptx():
    with pytest.raises(RuntimeError, match="refused"):
        h100.assemble(".version 8.0\n.target sm_90\nnonsense;")


def test_the_count_follows_a_programs_loops_branches_and_calls():
    @jax.jit
    def halve(x):
        def turn(x):
            return jax.lax.cond(x[0] > 2, lambda: jax.numpy.sort(x) / 2, lambda: x - 1)

        return jax.lax.while_loop(lambda x: x[0] > 0, turn, x)

    def count(start, calls=1):
        x = np.full(1000, start, np.float32)
        return launches.count_call(lambda: [halve(x) for _ in range(calls)])

    once, twice = count(16), count(16, calls=2)  # 16, 8, 4, 2, 1, 0
    assert (once["programs"], once["waits"]) == (1, 6 + 5)
    assert twice == once + once
    assert once["launches"] >= 6 + 5 > count(0)["launches"]
