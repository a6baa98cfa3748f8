"""The accelerator's loop, run on the CPU and lowered for the real thing."""

import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sgd_vce as vce
from benchmarks import gpu_check
from benchmarks.hlo import count_work
from benchmarks.workloads import WORKLOADS
from sgd_vce.engine import entrywise, laps, sharding
from sgd_vce.engine.loop import LEG
from sgd_vce.engine.random.stream import BLOCK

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


@pytest.fixture(autouse=True)
def quick_compiles():
    """Polishing long unrolled loops for a CPU would take most of these tests' time."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def layouts(monkeypatch):
    """A list that gains the layout of each accelerator loop that is traced."""
    seen, choose = [], laps.choose_layout
    monkeypatch.setattr(laps, "choose_layout", lambda *a: seen.append(choose(*a)) or seen[-1])
    return seen


def outcome(run):
    return run.last, run.average, run.history, run.trajectories


def assert_same_as_on_a_cpu(problem, steps, burn_in, **options):
    runs = (
        vce.simulate(problem, KEY, steps, PATHS, burn_in, threads=1, tuned_for=kind, **options)
        for kind in ("accelerator", "cpu")
    )
    assert_close(*map(outcome, runs), 1e-4)


def test_small_steps_give_the_same_results_at_any_boundaries(layouts, monkeypatch):
    monkeypatch.setattr(laps, "_MOST_LONG_LAP_VARIATES", 0)  # several laps a leg, as in a big tile
    monkeypatch.setattr(laps, "_MOST_BURST_OPERATIONS", 0)  # quicker to compile
    for steps, burn_in, save_at in [
        (3, 0, [1, 2]),
        (257, 255, [4, 256]),
        (777, 130, [131, 513]),
        (1024, 512, [511, 1023]),
    ]:
        assert_same_as_on_a_cpu(DENSE, steps, burn_in, save_at=save_at)

    state = vce.init(DENSE, KEY, PATHS, 100)
    for stop in (7, 258, 601):
        save_at = [state.t, state.t + 1]
        run = vce.advance(state, stop, save_at=save_at, threads=1, tuned_for="accelerator")
        state = run.state
    straight = vce.simulate(DENSE, KEY, 601, PATHS, 100, save_at=save_at, threads=1)
    assert_close(outcome(run), outcome(straight), 1e-4)
    assert [layout.split for layout in layouts] == [True]


def test_samplers_and_weights_give_the_same_results_in_short_laps(layouts):
    problem = unit_problem(
        noise=vce.SampledNoise(lambda key, t, theta: (t % 3, jax.random.uniform(key) - theta)),
        error=vce.Weights(lambda t, s: s / t**2),
    )
    assert_same_as_on_a_cpu(problem, 275, 21, save_at=[18])
    assert [layout.split for layout in layouts] == [False]


MATRIX = RNG.normal(size=(3, 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: MATRIX[:2] @ jnp.tanh(x) + x @ MATRIX[:, 1:],
        lambda x: (jnp.outer(x, x) @ MATRIX).T.reshape(-1)[1:8:3] * x.sum(),
        lambda x: jnp.tensordot(MATRIX * x[None], MATRIX, ((0, 1), (1, 0))),
        lambda x: jnp.concatenate([jnp.stack([x[2], x[0]]), jnp.where(x > 0, x, 2) ** 2]),
        jax.grad(lambda x: x @ MATRIX @ x + jax.nn.sigmoid(x).mean()),
    ],
)
def test_entry_by_entry_is_the_same_function(function):
    def by_entries(x):
        return entrywise.joined(entrywise.call(function, entrywise.split(x)))

    x = np.float32([0.3, -1.2, 2.0])
    assert entrywise.count_operations(jax.make_jaxpr(function)(x)) < 200
    assert_close(*jax.jit(lambda x: (by_entries(x), function(x)))(x))


@pytest.mark.parametrize(
    "function",
    [
        jnp.sort,
        jax.nn.relu,  # It has a derivative of its own, which must not be lost.
        lambda x: jnp.ones((1000, 3))[0] * x,
        lambda x: jnp.einsum("ij,ij->i", x[None], x[None]),
    ],
)
def test_other_functions_stay_whole(function):
    assert entrywise.count_operations(jax.make_jaxpr(function)(np.ones(3))) == np.inf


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
    return vce.simulate(problem, key, 300, 64, tuned_for="accelerator").scaled_cov


@pytest.mark.parametrize("name", ["W3", "W4"])
def test_a_plain_call_lowers_in_float32_with_exact_products(name, monkeypatch):
    def lower_and_stop(backend, *arguments):
        assert_precise(sharding.programs_for(backend.devices)[0], *arguments, np.uint32(0))
        raise InterruptedError

    monkeypatch.setattr(sharding, "compile_for", lower_and_stop)
    with pytest.raises(InterruptedError):
        covariance(WORKLOADS[name].problem(), KEY)


def test_a_traced_call_lowers_in_float32_with_exact_products():
    assert_precise(jax.jit(partial(covariance, WORKLOADS["W4"].problem())), KEY)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_lowering_check_sees_both_faults(platform, x64):
    assert imprecise(jax.jit(lambda x: x @ x), platform, np.eye(2, dtype=np.float32))[0]
    assert imprecise(jax.jit(jnp.sin), platform, np.eye(2))[0]


NESTED_LOOPS = """
%burst (p: f32[8]) -> f32[8] {
  %p = f32[8]{0} parameter(0)
  %a = (f32[8]{0}, f32[8]{0}) fusion(%p), kind=kLoop, calls=%fused
  ROOT %b = f32[8]{0} copy(%p)
}
%test (p: f32[8]) -> pred[] {
  ROOT %c = pred[] fusion(%p), kind=kLoop, calls=%fused
}
%leg (p: f32[8]) -> f32[8] {
  %d = f32[8]{0} all-reduce-start(%p)
  %e = f32[8]{0} all-reduce-done(%d)
  ROOT %f = f32[8]{0} while(%e), condition=%test, body=%burst, {"known_trip_count":{"n":"10"}}
}
ENTRY %main (p: f32[8]) -> f32[8] {
  ROOT %g = f32[8]{0} while(%p), condition=%test, body=%leg
}
"""


def test_launches_are_counted_through_loops():
    work = count_work(NESTED_LOOPS, calls=2, iterations=[5])
    assert work == {"launches": 5 * (10 * 2 + 1) + 7, "waits": 7, "collectives": 5}
    with pytest.raises(ValueError, match="run-time length"):
        count_work(NESTED_LOOPS)


@pytest.mark.slow
def test_gpu_check_passes_with_long_laps_and_a_gradient(capsys, layouts):
    gpu_check.main(["--small", "--workloads", "W1", "--paths", "200"])
    output = capsys.readouterr().out
    assert re.search(r"gradient of W1 \| \d.*\| W1 \| 200 \| \d.*All results agree", output, re.S)
    assert [BLOCK * layout.lap for layout in layouts] == [LEG, LEG]


def test_gpu_check_fails_on_wrong_results(monkeypatch):
    def faulty(problem, *arguments, tuned_for=None, **options):
        wrong = replace(problem, step_size=vce.StepSize(5.0, 0.6))
        return vce.simulate(wrong if tuned_for else problem, *arguments, **options)

    monkeypatch.setattr(gpu_check, "simulate", faulty)
    monkeypatch.setattr(gpu_check, "_gradient", lambda *_: np.nan)
    expected = r"(?s)W1 differs from the CPU.*from the exact moments.*gradient of W1 differs"
    with pytest.raises(SystemExit, match=expected):
        gpu_check.main(["--small", "--workloads", "W1", "--paths", "200"])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="there is an accelerator")
def test_gpu_check_says_when_there_is_no_accelerator():
    with pytest.raises(SystemExit, match="no GPU or TPU"):
        gpu_check.main([])
