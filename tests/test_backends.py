"""The kernel and the accelerator's scan, run on the CPU and compiled for the real thing."""

import pickle
import re
import sys
import warnings
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import sgd_vce as vce
from benchmarks import gpu_check, instructions, rehearsal, row_workloads
from benchmarks.workloads import WORKLOADS, Workload
from sgd_vce.codegen import compilers
from sgd_vce.codegen.lanes import Lanes
from sgd_vce.codegen.launch import compile_cuda, list_sources
from sgd_vce.codegen.values import Unsupported
from sgd_vce.core import arrays
from sgd_vce.core.jax_internals import jaxpr_as_fun, walk_equations
from sgd_vce.core.sums import Sum
from sgd_vce.engine import random
from sgd_vce.engine.kernel import Kernel
from sgd_vce.engine.scan import Scan

from .support import KEY, assert_close, blocks, random_covariance, unit_problem

PATHS = 37
RNG = np.random.default_rng(0)
DENSE = vce.Problem(
    vce.LogCosh(random_covariance(RNG, 2), minimizer=[3.0, -1.0]),
    vce.GaussianNoise(*blocks(random_covariance(RNG, 3), 2)),
    vce.HarmonicGain(1.5, loading=[[1.0], [-0.5]]),
    vce.StepSize(0.4, 0.7),
    vce.GaussianStart([1.0, 2.0], 1.0),
)
ACCELERATED = {"tuned_for": "accelerator", "threads": 1}


def outcome(run):
    return run.last, run.average, run.history, run.trajectories, run.accumulated


def assert_same_as_on_a_cpu(problem, steps, burn_in, expected, backend=None, **options):
    simulate = partial(vce.simulate, problem, KEY, steps, PATHS, burn_in, **options)
    run = simulate(backend=backend, **ACCELERATED)
    assert run.backend == expected, run.backend_reason
    assert_close(outcome(run), outcome(simulate(threads=1)), 1e-4)
    return run


@pytest.mark.parametrize("backend", [pytest.param("kernel", marks=pytest.mark.compat), "scan"])
@pytest.mark.slow
def test_any_boundaries_give_the_results_of_a_cpu(backend):
    for steps, burn_in, save_at in [
        (1, 0, []),
        (3, 0, [1, 2]),
        (257, 255, [4, 256]),
        (777, 130, [131, 513]),
        (1024, 512, [511, 1023]),
        (40_003, 16_385, [16_383, 33_000]),  # several tables
        (300, 20, range(1, 300, 9)),  # several launches, of which the last ends the log
        (17_000, 0, range(16_370, 16_400)),  # a table that ends among one launch's save times
    ]:
        assert_same_as_on_a_cpu(DENSE, steps, burn_in, backend, backend, save_at=save_at)

    state = vce.init(DENSE, KEY, PATHS, 100)
    for stop in (7, 258, 601):
        save_at, before = [state.t, state.t + 1], state
        run = vce.advance(state, stop, save_at=save_at, backend=backend, **ACCELERATED)
        state = run.state
    straight = vce.simulate(DENSE, KEY, 601, PATHS, 100, save_at=save_at, threads=1)
    assert_close(outcome(run), outcome(straight), 1e-4)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(state.paths))
    assert not run.last.committed
    again = vce.advance(before, 601, save_at=save_at, backend=backend, **ACCELERATED)
    np.testing.assert_array_equal(again.last, run.last, "advancing has spent the state")


def count_launches(steps, save_at=None):
    """For each call of W1's loop, how many launches reach a save time, and how many do not."""
    call = partial(vce.simulate, WORKLOADS["W1"].problem(), KEY, steps, 4, save_at=save_at)
    calls = rehearsal.record_calls(partial(call, **ACCELERATED))
    visits = [call.count_visits() for call in calls if call.program.has_kernel()]
    return np.array([(each["while", 1], each["while", 0]) for each in visits])


@pytest.mark.slow
def test_a_launch_passes_many_save_times_and_observes_only_if_it_reaches_one():
    np.testing.assert_array_equal(np.unique(count_launches(10_000), axis=0), [[1, 0]])
    np.testing.assert_array_equal(count_launches(200, range(1, 41)), [[3, 0]])  # 16, 16 and 9
    saving, passing = count_launches(40_000, []).sum(axis=0)
    assert saving == 1
    assert passing >= 2


@pytest.mark.slow
def test_a_wide_statistic_is_observed_at_fewer_times_at_once():
    def stops(width):
        def statistic(path):
            return jnp.sin(path.theta[0] * jnp.arange(width)).mean()

        def last(key):
            options = {"statistic": statistic, "backend": "kernel"}
            return vce.simulate(unit_problem(), key, 10_000, PATHS, **options).last

        equations = walk_equations(jax.make_jaxpr(last)(KEY).jaxpr)
        (launch,) = (x for x in equations if x.primitive.name == "per_thread")
        return launch.outvars[0].aval.shape[0]

    assert [stops(width) for width in (2, 256, 5000)] == [13, 4, 1]


def test_a_new_number_or_horizon_compiles_no_kernel(compilations):
    vce.simulate(DENSE, KEY, 30, PATHS, **ACCELERATED)
    other, key = replace(DENSE, step_size=vce.StepSize(0.3, 0.9)), jax.random.key(5)
    compilations.clear()
    assert vce.simulate(other, key, 5000, PATHS, 17, **ACCELERATED).backend == "kernel"
    assert compilations == []


class Chain(vce.ErrorProcess):
    """A random walk among the rows of a table, with a count of its visits."""

    table: np.ndarray

    def init(self, eps, theta, key):
        return jnp.int32(0), jnp.zeros(len(self.table))

    def step(self, state, t, eps, theta, key):
        row = (state[0] + jax.random.randint(key, (), 0, 3, jnp.int32)) % len(self.table)
        visits = state[1].at[row].add(1)
        signal = jax.lax.cond(t % 2 == 0, lambda: eps / t, lambda: self.table[row] / visits[row])
        return (row, visits), signal


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_a_users_keys_branches_tables_and_accumulator_run_in_the_kernel(dtype):
    def sampler(key, t, theta):
        xi = jax.random.normal(key, (1,), jnp.float32) * t**-0.1
        return xi, jax.lax.fori_loop(0, 3, lambda _, x: jax.scipy.special.ndtr(x), xi + theta)

    problem = unit_problem(noise=vce.SampledNoise(sampler), error=Chain(np.arange(5.0)[:, None]))
    most = vce.Accumulator(0.0, lambda most, step: jnp.maximum(most, step.t * abs(step.b[0])))
    options = {"accumulator": most, "dtype": dtype, "trajectories": 3}
    run = assert_same_as_on_a_cpu(problem, 275, 21, "kernel", **options)
    assert pickle.loads(pickle.dumps(run.state.paths)).deviation_sum.value.dtype == dtype


def test_the_kernel_marks_the_paths_that_diverge():
    problem = replace(DENSE, step_size=vce.StepSize(500.0, 0.7))
    with pytest.warns(vce.DivergenceWarning, match=f"{PATHS} of {PATHS} paths diverged"):
        assert_same_as_on_a_cpu(problem, 300, 0, "kernel")


@pytest.mark.slow
def test_what_the_kernel_cannot_take_runs_on_the_scan_with_the_reason():
    problem = unit_problem(
        noise=vce.SampledNoise(lambda key, t, theta: (t % 3, jax.random.uniform(key) - theta)),
        error=vce.Weights(lambda t, s: s / t**2),
    )
    assert "wide" in assert_same_as_on_a_cpu(problem, 2075, 21, "scan", save_at=[18]).backend_reason
    with pytest.raises(ValueError, match=r"backend is 'kernel', but .*wide.* 16900 numbers"):
        vce.simulate(Workload(np.eye(130)).problem(), KEY, 10, 4, backend="kernel")
    talkative = vce.Accumulator(0.0, lambda total, step: jax.debug.callback(id, step.t) or total)
    with pytest.raises(ValueError, match="backend is 'kernel', but"):
        vce.simulate(DENSE, KEY, 10, 4, accumulator=talkative, backend="kernel")


def dense_minibatches():
    source = vce.LinearRows(np.ones(12), random_covariance(np.random.default_rng(1), 12))
    method = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam())
    step_size = vce.StepSize(0.05, 0.6)
    problem = vce.DataProblem(vce.LeastSquares(), source, step_size, batch=9, method=method)
    return problem, {"intervals": "sandwich"}


def long_resampled_rows():
    X = np.random.default_rng(1).normal(size=(50, 1000))
    source, step_size = vce.Resampled((X, X[:, 0])), vce.StepSize(1e-3, 0.6)
    problem = vce.DataProblem(vce.LeastSquares(), source, step_size, truth=np.eye(1000)[0])
    return problem, {"intervals": "random_scaling", "dtype": "float64"}


def tabular():
    return row_workloads.Chain(70).problem(), {}


@pytest.mark.parametrize("make", [dense_minibatches, long_resampled_rows, tabular])
@pytest.mark.slow
def test_wide_paths_take_the_steps_of_the_scan(make):
    problem, options = make()
    state = vce.init(problem, KEY, 3, **options)
    given = state.dynamics, state.paths, np.uint32(1), np.array([43], np.uint32), np.uint32(7)
    with arrays.use_precision(state.dynamics.dtype):
        traced = jax.jit(Kernel().advance).trace(*given)
        results = traced.lower().compile()(*given), jax.jit(Scan(False).advance)(*given)
    assert "#define LANES" in list_sources(traced.jaxpr)[0]
    # What a sum lost is rounding, which may differ.
    leaves = (jax.tree.leaves(x, lambda node: isinstance(node, Sum)) for x in results)
    assert_close(*([np.asarray(getattr(x, "value", x)) for x in part] for part in leaves), 1e-4)


def spoil_normals(monkeypatch):
    right = random.approximate_normal_pair
    monkeypatch.setattr(random, "approximate_normal_pair", lambda a, b: right(a, b)[::-1])


def spoil_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "false")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "fault", "unused_setting"),
    [
        (spoil_normals, "differ from the scan's", "warn"),
        pytest.param(spoil_compiler, "failed", "allow", marks=pytest.mark.slow),
    ],
)
def test_a_kernel_that_is_wrong_or_fails_gives_way_to_the_scan(
    spoil, fault, unused_setting, monkeypatch
):
    problem = unit_problem(error=vce.PowerGain(1, 0.7))
    simulate = partial(vce.simulate, key=KEY, steps=50, paths=PATHS, **ACCELERATED)
    spoil(monkeypatch)
    with jax.numpy_rank_promotion(unused_setting):  # It keeps the spoilt kernels out of caches.
        with warnings.catch_warnings(action="ignore"):  # Paths that all diverge prove nothing.
            simulate(replace(problem, step_size=vce.StepSize(1e3, 0.6)))
        with pytest.warns(vce.KernelWarning, match=fault):
            run = simulate(problem)
        assert (run.backend, fault in run.backend_reason) == ("scan", True)
        np.testing.assert_array_equal(run.last, simulate(problem, backend="scan").last)
        with pytest.raises(ValueError, match=fault):
            simulate(problem, backend="kernel")


@pytest.mark.slow
def test_a_traced_call_checks_the_lanes_on_its_fixed_problem(monkeypatch):
    def last(key):
        problem = unit_problem(theta1=np.ones(100))
        return vce.simulate(problem, key, 10, 4, save_at=[], backend="kernel").last

    write = Lanes.write
    monkeypatch.setattr(Lanes, "write", lambda code, x: write(code, "" if "SYNC" in x else x))
    # The context keeps the spoilt kernel out of other tests' caches.
    with jax.make_user_context()(1), pytest.raises(ValueError, match="differ from the scan's"):
        jax.eval_shape(last, KEY)


@pytest.mark.slow
def test_first_steps_that_magnify_rounding_do_not_fail_the_check():
    axes = {"step_size.D": np.geomspace(0.5, 16, 16), "step_size.alpha": [0.55, 0.6, 0.7, 0.8]}
    problem, sizes = (
        unit_problem(objective=vce.LogCosh(0.05, weight=4.0)),
        {"steps": 300, "paths": 64},
    )
    assert (
        vce.sweep(problem, KEY, axes, theory=False, backend="kernel", **sizes).backend == "kernel"
    )


@pytest.mark.slow
@pytest.mark.parametrize("p", [1, 24])
def test_the_cells_of_a_sweep_share_threads_and_checkpoints(tmp_path, p):
    axes = {"error.c": [1, 2, 3], "step_size.D": [0.5, 1, 1.5]}
    problem = unit_problem(error=vce.HarmonicGain(2.0), theta1=np.ones(p))
    run = partial(vce.sweep, problem, KEY, axes, steps=600, paths=32, theory=False)
    shaped = run(tuned_for="accelerator", out=tmp_path, checkpoint_seconds=1e-9)
    assert (shaped.backend, run().backend) == ("kernel", "scan")
    xr.testing.assert_allclose(shaped, run(), rtol=1e-3, atol=1e-6)


@pytest.mark.slow
def test_a_wide_kernel_under_jit_vmap_and_grad():
    def loss(step_size, backend):
        problem = unit_problem(step_size=step_size, theta1=np.ones(20))
        return vce.simulate(problem, KEY, 300, PATHS, 33, backend=backend).mse_average

    step_sizes = jax.vmap(vce.StepSize)(jnp.array([0.5, 1.0, 1.5]), jnp.array([0.6, 0.7, 0.8]))
    ours, scans = (
        jax.jit(jax.vmap(jax.value_and_grad(partial(loss, backend=backend))))
        for backend in ("kernel", "scan")
    )
    traced = ours.trace(step_sizes)
    (text,) = list_sources(traced.jaxpr)
    assert "#define LANES" in text
    assert_close(traced.lower().compile()(step_sizes), scans(step_sizes), 1e-4)


@pytest.mark.optimized
@pytest.mark.slow
def test_no_thread_computes_the_step_size_and_the_table_is_bounded():
    def last(steps):
        return vce.simulate(unit_problem(), KEY, steps, PATHS, save_at=[], backend="kernel").last

    (text,) = list_sources(jax.make_jaxpr(partial(last, 2**31))())
    assert "pow" not in text.partition('extern "C"')[2]
    compiled = jax.jit(partial(last, 2**31)).lower().compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**15


def test_a_wide_function_of_time_is_left_to_the_scan():
    gain = vce.CustomGain(lambda t: jnp.mean(1 / (t + jnp.arange(20_000))))
    with pytest.raises(ValueError, match=r"a function of time takes 20,?000 numbers"):
        vce.simulate(unit_problem(error=gain), KEY, 10, PATHS, backend="kernel")


@pytest.mark.slow
@pytest.mark.parametrize("name", instructions.CASES | instructions.WIDE_CASES)
def test_the_workloads_compile_for_every_card_within_their_instructions(name):
    pytest.importorskip("cuda.bindings")
    trace, most = (instructions.CASES | instructions.WIDE_CASES)[name]
    kernel = trace()
    others = ["sm_75", "sm_80", "sm_100"]
    if name in instructions.WIDE_CASES:  # They use the same primitives, so each takes one card.
        others = [others[list(instructions.WIDE_CASES).index(name) % 3]]
    for architecture in others:
        assert compile_cuda(kernel.text, architecture, "cubin").startswith(b"\x7fELF")
    # On sm_90. A count below the step's own arithmetic would be of some other loop: that takes an
    # instruction each for the gradient, the step, the error and the running sum.
    count, _, spills = kernel.counted()
    assert 4 <= count <= most
    assert spills == 0


def imprecise(function, platform, *arguments):
    """The lowered lines with float64 or a rounded matrix product, and how many products in all."""
    text = jax.export.export(function, platforms=[platform])(*arguments).mlir_module()
    products = re.findall(r".*stablehlo\.(?:dot|convolution).*", text)
    rounded = [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line]
    return rounded + re.findall(r".*[<x](?:f64|bf16|f16)>.*", text), len(products)


def assert_precise(function, *arguments):
    for platform in ("cuda", "tpu"):
        faults, products = imprecise(function, platform, *arguments)
        assert faults == []
        assert products > 0


def covariance(problem, key):
    return vce.simulate(problem, key, 300, 64, tuned_for="accelerator", backend="scan").scaled_cov


@pytest.mark.parametrize("name", ["W3", "W4"])
@pytest.mark.slow
def test_a_plain_call_lowers_in_float32_with_exact_products(name):
    call = partial(covariance, WORKLOADS[name].problem(), KEY)
    loop = rehearsal.catch_programs(call, rehearsal.Program.has_loop)[-1]
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in loop.jaxpr.in_avals]
    assert_precise(jax.jit(jaxpr_as_fun(loop.jaxpr)), *shapes)


def test_a_traced_call_lowers_in_float32_with_exact_products():
    assert_precise(jax.jit(partial(covariance, WORKLOADS["W4"].problem())), KEY)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_lowering_check_sees_both_faults(platform, x64):
    assert imprecise(jax.jit(lambda x: x @ x), platform, np.eye(2, dtype=np.float32))[0]
    assert imprecise(jax.jit(jnp.sin), platform, np.eye(2))[0]


@pytest.mark.slow
@pytest.mark.optimized
def test_gpu_check_passes_with_a_sweep_and_a_gradient(capsys):
    gpu_check.main(["--small", "--workloads", "W1", "--paths", "200"])
    expected = r"kernel.*gradient of W1 \| \d.*\| W1 \| 200 \| \d.*\| 200 \| \d.*All results agree"
    assert re.search(expected, capsys.readouterr().out, re.DOTALL)


@pytest.mark.slow
@pytest.mark.optimized
def test_gpu_check_times_a_wide_workload_and_compares_it_with_the_scan(monkeypatch, capsys):
    workload = row_workloads.Regression(20, steps=40, paths=16)
    check = partial(gpu_check._time_wide, "wide", workload, jax.devices()[0], "accelerator")
    monkeypatch.setattr(gpu_check, "_MOST_ROUNDS", 1)
    assert check() == ([], [])
    assert re.search(r"\| wide \| 16 \| 40 \| \d", capsys.readouterr().out)

    def faulty(problem, *arguments, backend=None, **options):
        wrong = replace(problem, step_size=vce.StepSize(50.0, 0.6))
        return vce.simulate(problem if backend else wrong, *arguments, backend=backend, **options)

    monkeypatch.setattr(gpu_check, "simulate", faulty)
    assert "standard errors from the scan" in check()[0][0]


@pytest.mark.slow
@pytest.mark.optimized
def test_gpu_check_fails_on_wrong_results(monkeypatch):
    def faulty(problem, *arguments, tuned_for=None, **options):
        wrong = replace(problem, step_size=vce.StepSize(5.0, 0.6))
        return vce.simulate(wrong if tuned_for else problem, *arguments, **options)

    monkeypatch.setattr(gpu_check, "simulate", faulty)
    monkeypatch.setattr(gpu_check, "_gradient", lambda *_: np.nan)
    expected = r"(?s)W1 differs from the CPU.*from the exact moments.*gradient of W1 differs"
    with pytest.raises(SystemExit, match=expected):
        gpu_check.main(["--small", "--workloads", "W1", "--paths", "200"])


@pytest.mark.slow
@pytest.mark.optimized
def test_gpu_check_times_the_scan_where_no_kernel_compiles(monkeypatch, capsys):
    def refuse(text):
        raise Unsupported("the compiler is missing")

    monkeypatch.setattr(compilers, "_build_on_host", refuse)
    with (
        jax.make_user_context()(1),  # It keeps the failed kernels out of other tests' caches.
        pytest.warns(vce.KernelWarning),
        pytest.raises(SystemExit, match=r"(?s)NO KERNEL.*W1 ran on the scan.*compiler is missing"),
    ):
        gpu_check.main(["--small", "--workloads", "W1", "--paths", "200"])
    assert re.search(r"\| W1 \| 200 \| \d.*\| 200 \| \d", capsys.readouterr().out, re.DOTALL)


def test_gpu_check_names_the_missing_packages(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    compilers.compile_cuda.cache_clear()
    gpu_check._say_what_is_missing()
    assert "install cuda-bindings" in capsys.readouterr().out


def test_hiding_the_cpu_warns_once_of_what_to_set(monkeypatch):
    def device_on_host(platforms):
        config = SimpleNamespace(jax_platforms=platforms)
        beside_a_card = {"default_backend": lambda: "gpu", "default_device": jax.default_device}
        monkeypatch.setattr(arrays, "jax", SimpleNamespace(config=config, **beside_a_card))
        with arrays.on_host():
            return jax.config.jax_default_device

    arrays._warn_of_hidden_cpu.cache_clear()
    with pytest.warns(RuntimeWarning, match="set JAX_PLATFORMS=cuda,cpu"):
        assert device_on_host("cuda") is None
    with warnings.catch_warnings(action="error"):
        assert [device_on_host(x) for x in ("cuda", "cuda,cpu", None)] == [None, "cpu", "cpu"]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="there is an accelerator")
def test_gpu_check_says_when_there_is_no_accelerator():
    with pytest.raises(SystemExit, match="no GPU or TPU"):
        gpu_check.main([])
