"""`per_thread` under JAX's transformations, its refusals, and its ways onto a device."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import sgd_vce as vce
from sgd_vce.codegen import compilers
from sgd_vce.codegen.launch import (
    Unsupported,
    compile_cuda,
    list_programs,
    list_sources,
    per_thread,
)
from sgd_vce.codegen.program import FULL_CARD


def by_vmap(function, shared, own):
    return jax.vmap(function, (None, -1), -1)(shared, own)


def descend(shared, own):
    """A small relative of the engine's loop. Its last two results ignore the rate."""
    (rate, table, steps), (x, key) = shared, own

    def step(t, carry):
        x, key = carry
        key, fresh = jax.random.split(key)
        row = lax.dynamic_index_in_dim(table, t, keepdims=False)
        return x - rate * row[0] * jnp.tanh(x) + row[1:3] * jax.random.uniform(fresh) + row[3], key

    last, key = lax.fori_loop(0, steps, step, (x, key))
    return last, jax.random.key_data(key), 2 * x


TABLE = np.random.default_rng(0).uniform(size=(6, 4)).astype(np.float32)


def run(mapper, rate, table=TABLE, steps=5, paths=3):
    x = jnp.linspace(-1, 1, 2 * paths).reshape(2, paths)
    return mapper(descend, (rate, table, steps), (x, jax.random.split(jax.random.key(0), paths)))


def agree(transformed, *arguments, lanes=None):
    """Compare `transformed(mapper, *arguments)` between the two mappers, and give the programs."""
    traced = jax.jit(partial(transformed, partial(per_thread, lanes=lanes))).trace(*arguments)
    expected = jax.jit(partial(transformed, by_vmap))(*arguments)
    found = traced.lower().compile()(*arguments)
    chex.assert_trees_all_equal_shapes_and_dtypes(found, expected)
    chex.assert_trees_all_close(found, expected, rtol=2e-5, atol=2e-6)
    return list_programs(traced.jaxpr)


def over_rates(mapper, rates, **settings):
    return jax.vmap(partial(run, mapper, **settings), out_axes=(0, None, None))(rates)


def test_it_runs_outside_jit_and_inside_a_loop():
    def twice(mapper, x):
        return lax.fori_loop(0, 2, lambda _, x: mapper(lambda a, x: a * x + 1, 3.0, x), x)

    x = np.arange(3, dtype=np.float32)
    np.testing.assert_array_equal(per_thread(lambda a, x: a * x + 1, 3.0, x), 3 * x + 1)
    agree(twice, x)


def test_tangents_ride_in_the_same_kernel_and_zero_ones_cost_nothing():
    def derivative(mapper, rate):
        return jax.jvp(lambda rate: run(mapper, rate)[::2], (rate,), (jnp.float32(1),))

    (program,) = agree(derivative, jnp.float32(0.3))
    assert (len(program.jaxpr.in_avals), len(program.jaxpr.out_avals)) == (5 + 1, 3 + 1)


def test_a_batch_of_tangents_shares_one_thread_with_its_primal():
    def jacobian(mapper, numbers):
        return jax.jacfwd(lambda x: run(mapper, x[0], x[1] * TABLE)[0])(numbers)

    (program,) = agree(jacobian, jnp.array([0.3, 0.9]))
    assert program.grid == (1, 3)
    assert [x.shape for x in program.jaxpr.out_avals] == [(2,), (2,), (2,), (2, 2)]


def test_a_batch_is_padded_into_groups_that_draw_once():
    (program,) = agree(partial(over_rates, paths=FULL_CARD // 2), jnp.linspace(0.1, 0.5, 17))
    (single,) = list_sources(jax.make_jaxpr(partial(run, per_thread))(0.1))
    assert (program.grid, program.group_size) == ((3, FULL_CARD // 2), 128)
    assert program.source.text.count("threefry(") == single.count("threefry(")


def test_few_paths_of_many_cells_get_a_thread_each():
    (program,) = agree(over_rates, jnp.linspace(0.1, 0.5, 11))
    assert (program.grid, program.group_size) == ((11, 3), 32)


@pytest.mark.slow
def test_nested_batches_with_loops_of_different_lengths():
    def nested(mapper, rates, tables, steps):
        inner = jax.vmap(lambda table, rate, n: run(mapper, rate, table, n), (2, 0, None))
        return jax.vmap(lambda rates, n: inner(tables, rates, n), (1, 0))(rates, steps)

    rates = jnp.linspace(0.1, 0.5, 27).reshape(9, 3)
    tables = TABLE[..., None] * np.linspace(0.5, 1, 9, dtype=np.float32)
    (program,) = agree(nested, rates, tables, jnp.array([0, 6, 2]))
    assert program.grid == (1, 9, 3)


def test_nested_groups_and_their_tangents():
    def nested(mapper, a, x):
        def one(a, x):
            return mapper(lambda a, x: (jnp.sin(a * x), a + 1), a, x)

        return jax.jvp(jax.vmap(jax.vmap(one, (0, None)), (None, 1)), (a, x), (a, x))

    x = jnp.linspace(0, 1, 2 * 3 * FULL_CARD).reshape(2, 3, FULL_CARD)
    (program,) = agree(nested, jnp.linspace(0, 1, 9), x)
    assert program.jaxpr.out_avals[0].shape == (3, 5, 2)


def test_a_group_shrinks_until_its_state_fits_the_registers():
    def cells(rates):
        def path(rate, x):
            return lax.fori_loop(0, 9, lambda _, x: rate * x, x)

        return jax.vmap(lambda rate: per_thread(path, rate, jnp.ones((60, FULL_CARD)), 1))(rates)

    (program,) = list_programs(jax.make_jaxpr(cells)(jnp.ones(8)))
    assert program.grid == (4, FULL_CARD)


@pytest.mark.parametrize(("size", "lanes"), [(4, 1), (100, 4), (1000, 32)])
def test_the_lanes_follow_a_paths_sizes_and_not_the_count_of_paths_or_cells(size, lanes):
    def path(rate, x):
        return lax.fori_loop(0, 9, lambda _, x: rate * x, x)

    def slopes(rates, x):
        cells = jax.vmap(partial(per_thread, path), (0, None))
        return jax.jvp(lambda rates: cells(rates, x), (rates,), (rates,))

    for cells, paths in (1, 2), (8, FULL_CARD):
        shapes = (jax.ShapeDtypeStruct(x, np.float32) for x in ((cells,), (size, paths)))
        (program,) = list_programs(jax.make_jaxpr(slopes)(*shapes))
        assert program.lanes == lanes


def record_turns(rate, x, reverse=False):
    """A scan whose stacked outputs are too many for the registers."""

    def turn(x, _):
        return rate * x + 1, (x, x.sum() > 3, rate)

    return lax.scan(turn, x, length=600, reverse=reverse)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_stores_its_stacked_outputs_as_it_goes(reverse):
    def record(mapper, x):
        return mapper(partial(record_turns, reverse=reverse), jnp.float32(0.9), x)

    agree(record, jnp.arange(6.0).reshape(2, 3))


@pytest.mark.parametrize("lanes", [1, 2])
def test_a_scan_stores_them_for_a_group_and_its_tangents_too(lanes):
    def record(mapper, rates, x):
        def stack(rate):
            return mapper(lambda *given: record_turns(*given)[1][0], rate, x)

        return jax.vmap(jax.jacfwd(lambda pair: stack(pair[0] * pair[1])))(rates)

    rates = jnp.linspace(0.5, 0.9, 6).reshape(3, 2)
    x = jnp.arange(6.0).reshape(2, 3)
    with mock.patch("sgd_vce.codegen.program.FULL_CARD", 1):  # Three paths then fill a card.
        (program,) = agree(record, rates, x, lanes=lanes)
    assert program.jaxpr.out_avals[-1].shape == (3, 2, 600, 2)


def test_a_stored_stack_can_be_read_again():
    def path(rate, x):
        stack = record_turns(rate, x)[1][0]
        return stack.T, stack[7] + stack[599, ::-1]

    x = jnp.arange(27.0).reshape(9, 3)
    agree(lambda mapper, x: mapper(path, jnp.float32(0.9), x), x, lanes=8)


def test_no_paths_and_no_cells():
    agree(lambda mapper, rate: run(mapper, rate, paths=0), 0.1)
    agree(lambda mapper, rates: jax.vmap(partial(run, mapper))(rates), jnp.zeros(0))


def test_a_new_array_does_not_change_the_text():
    def text(seed):
        outer, inner = np.random.default_rng(seed).normal(size=(2, 3)).astype(np.float32)
        scale = jnp.float32(seed)
        shifted = jax.jit(lambda x: x + inner)
        traced = jax.make_jaxpr(partial(per_thread, lambda _, x: shifted(x * outer * scale), ()))
        return list_sources(traced(jnp.ones((3, 2))))

    assert text(1) == text(2) != []


@pytest.mark.slow
def test_it_runs_on_two_devices():
    script = """
import jax, jax.numpy as jnp, numpy as np
from sgd_vce.codegen.launch import per_thread
jax.config.update("jax_num_cpu_devices", 2)
def path(a, own):
    return jax.lax.fori_loop(0, 2, lambda _, x: a * x, own[0]) + jax.random.uniform(own[1])
def cells(a, own):
    return jax.vmap(lambda a: jax.jvp(lambda a: per_thread(path, a, own), (a,), (a,))[1])(a)
mesh = jax.sharding.Mesh(jax.devices(), "paths")
specs = {"in_specs": (jax.P(), jax.P("paths")), "out_specs": jax.P(None, "paths")}
a, x = jnp.array([1.0, 3.0]), jnp.arange(6.0)
sharded = jax.jit(jax.shard_map(cells, mesh=mesh, check_vma=False, **specs))
found = sharded(a, (x, jax.random.split(jax.random.key(0), 6)))
np.testing.assert_allclose(found, 2 * np.outer(a**2, x))
assert len(found.devices()) == 2
"""
    run_script(script)


def run_script(script):
    root = os.path.dirname(os.path.dirname(__file__))
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", script]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    subprocess.run(command, check=True, cwd=root, env=environment, timeout=300)


@pytest.mark.slow
@pytest.mark.compat
def test_each_device_of_a_mesh_runs_only_its_own_part():
    script = """
import jax, jax.numpy as jnp, numpy as np
from sgd_vce.codegen.launch import per_thread
jax.config.update("jax_num_cpu_devices", 4)
mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
shift = jax.jit(lambda x: x + np.arange(3, dtype=np.float32))
def path(rate, own):
    return shift(rate * own[0]) + jax.random.uniform(own[1]), own[1]
def by_vmap(function, shared, own):
    return jax.vmap(function, (None, -1), -1)(shared, own)
def compare(cells, paths, of_rates, of_paths):
    def all_cells(mapper, rates, x, words):
        own = x, jax.random.wrap_key_data(words)
        values, keys = jax.vmap(lambda rate: mapper(path, rate, own))(rates)
        return values, jax.random.key_data(keys)
    words = np.arange(2 * paths, dtype=np.uint32).reshape(paths, 2)
    given = jnp.arange(1.0 * cells), jnp.linspace(0, 1, 3 * paths).reshape(3, paths), words
    specs = jax.P(of_rates), jax.P(None, of_paths), jax.P(of_paths)
    placed = [jax.device_put(x, jax.NamedSharding(mesh, s)) for x, s in zip(given, specs)]
    compiled = jax.jit(all_cells, static_argnums=0).lower(per_thread, *placed).compile()
    for ours, theirs in zip(compiled(*placed), all_cells(by_vmap, *given)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)
    (launch,) = [line for line in compiled.as_text().splitlines() if "sgd_vce_kernel" in line]
    return launch.partition("f32[")[2].partition("]")[0]  # the shape of one device's values
assert compare(8, 6, ("a", "b"), None) == "2,3,6"
assert compare(8, 6, "a", "b") == "4,3,3"
assert compare(256, 1000, ("a", "b"), None) == "16,4,3,1000"  # 37 groups of 7 would not divide.
assert compare(20, 2**15, ("a", "b"), None) == "3,7,3,32768"  # These do not, and stay whole.
"""
    run_script(script)


@pytest.mark.slow
def test_the_disk_cache_can_tell_the_kernels_on_a_mesh_apart():
    script = """
import tempfile, jax, numpy as np
from sgd_vce.codegen.launch import per_thread
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "a"), jax.P("a"))
with tempfile.TemporaryDirectory() as folder:
    jax.config.update("jax_compilation_cache_dir", folder)
    x = jax.device_put(np.ones(4, np.float32), split)
    for k in 2, 3:
        scaled = jax.jit(lambda x: per_thread(lambda _, x: k * x, (), x))
        np.testing.assert_array_equal(scaled(x), k)
"""
    run_script(script)


def history(_, x):
    return lax.fori_loop(0, 9, lambda t, past: past.at[t].set(x[0]), jnp.zeros(100_000))[5]


def many_states(_, x):
    return lax.fori_loop(0, 9, lambda _, xs: [2 * x for x in xs], [jnp.tile(x, (512, 1))] * 9)


def many_operations(_, x):
    return lax.scan(lambda x, row: (jnp.sin(x) + row, None), x, jnp.tile(x, 128))[0]


REFUSED = {
    "the primitive sort, which the kernel cannot write": lambda _, x: jnp.sort(x),
    "the type float16": lambda _, x: x.astype(jnp.float16).astype(jnp.float32),
    "the type key<rbg>": lambda _, x: jax.random.normal(jax.random.key(0, impl="rbg")),
    "an effect": lambda _, x: (jax.debug.print("{}", x), x)[1],
    "too wide: it works on an array of 32000 numbers": lambda data, x: (data @ x).sum(),
    "too wide: it works on an array of 100000 numbers": history,
    "too wide: it carries 57. words": many_states,
    "too wide: its threads exchange .* bytes": lambda data, x: (
        (data[:500] * x[0]).ravel()[::-1] + 1
    ),
    "too wide: it has .* operations": many_operations,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_refusals_give_their_reason(reason):
    with pytest.raises(Unsupported, match=reason):
        jax.eval_shape(partial(per_thread, REFUSED[reason]), np.ones((1000, 32)), np.ones((32, 2)))


def test_paths_of_different_counts_are_an_error():
    with pytest.raises(ValueError, match="one length"):
        per_thread(lambda _, x: x, (), (np.ones(2), np.ones(3)))


def test_what_no_result_depends_on_is_not_refused():
    def path(_, x):
        def step(carry):
            x, unused = carry
            return jax.jit(lambda x: (x + 1, jnp.sort(x)))(x)[0], jnp.sort(unused)

        return lax.while_loop(lambda c: c[0][0] < 3, step, (x, jnp.sort(jnp.tile(x, 999))))[0]

    agree(lambda mapper, x: mapper(path, (), x), jnp.arange(6.0).reshape(2, 3))


def test_a_derivative_that_cannot_be_written_falls_back():
    def derivative(mapper, a, x):
        def one(a):
            return jax.jvp(lambda a: mapper(lambda a, x: lax.lgamma(a + x), a, x), (a,), (a,))

        return jax.vmap(one)(a)

    with pytest.warns(vce.KernelWarning, match="digamma"):
        agree(derivative, jnp.array([1.0, 2.0]), jnp.arange(6.0).reshape(2, 3))


@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_a_failing_compiler_falls_back(compiler, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    with pytest.warns(vce.KernelWarning, match="compiler"):
        agree(lambda mapper, x: mapper(lambda _, x: x + 17, (), x), jnp.ones(3))


def test_compiling_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert per_thread(lambda _, x: x + 19, (), np.ones(1, np.int32)) == 20
    assert not list(tmp_path.iterdir())


def exported(platform, lanes=None):
    allowed = [jax.export.DisabledSafetyCheck.custom_call(compilers.TARGET)]
    function = jax.jit(partial(run, partial(per_thread, lanes=lanes), paths=100))
    return jax.export.export(function, platforms=[platform], disabled_checks=allowed)(0.1)


def test_another_platform_falls_back():
    with pytest.warns(vce.KernelWarning, match="neither"):
        assert "stablehlo.while" in exported("rocm").mlir_module()


@pytest.mark.parametrize(("lanes", "groups", "size"), [(1, 4, 32), (2, 7, 32), (64, 100, 64)])
def test_a_card_gets_one_launch(lanes, groups, size):
    pytest.importorskip("cuda.bindings")
    module = exported("cuda", lanes).mlir_module()
    assert module.count(compilers.TARGET) == 1
    assert "stablehlo.while" not in module
    assert f"grid_x = {groups} : i32" in module and f"block_x = {size} : i32" in module


@pytest.mark.parametrize(("architecture", "version"), [(75, "8.0"), (90, "8.0"), (100, "8.7")])
def test_ptx_declares_the_version_of_its_architecture_whatever_nvrtc_is(architecture, version):
    pytest.importorskip("cuda.bindings")
    ptx = compilers.make_portable_ptx('extern "C" __global__ void run() {}', architecture)
    assert f"\n.version {version}\n.target sm_{architecture}\n" in ptx


def test_ptx_that_the_driver_refuses_falls_back(monkeypatch):
    pytest.importorskip("cuda.bindings")
    # A CPU stands in for the card, as it too fails when it is given PTX.
    monkeypatch.setattr(compilers, "_list_local_cards", lambda: jax.local_devices(backend="cpu"))
    monkeypatch.setattr(compilers, "_choose_architecture", lambda: 90)
    with pytest.warns(vce.KernelWarning, match="driver refused"):
        module = exported("cuda").mlir_module()
    assert compilers.TARGET not in module
    assert "stablehlo.while" in module


def test_a_batched_table_is_read_four_numbers_at_a_time():
    pytest.importorskip("cuda.bindings")
    cells = jax.vmap(lambda table: run(per_thread, 0.1, table, paths=FULL_CARD)[0])
    (text,) = list_sources(jax.make_jaxpr(cells)(jnp.ones((16, 6, 4))))
    assert compile_cuda(text, "sm_90", "ptx").count(b".v4.f32") == 8


def test_nvrtc_reports_its_errors():
    pytest.importorskip("cuda.bindings")
    with pytest.raises(Unsupported, match="nonsense"):
        compile_cuda("nonsense here;", "sm_90", "cubin")
