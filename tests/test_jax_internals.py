"""The names that JAX may change. Each is tried here, and the loss of one costs only its feature.

`tests/test_lapack.py` tries the CPU's lowering rules on the one release that needs them.
"""

import ast
import importlib
import shutil
import subprocess
import sys
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sgd_vce.codegen.launch import Unsupported, list_sources, per_thread
from sgd_vce.core import jax_internals
from sgd_vce.core.cache import cache_by_structure
from sgd_vce.core.jax_internals import walk_equations

from .support import ROOT

pytestmark = pytest.mark.compat

UNSTABLE = "jax._src", "jax.experimental"


def list_imports(nodes):
    """The dotted name of each thing that these nodes import, with a dot for each level up."""
    names = []
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (f"{node.module}." if node.module else "")
            names += [module + alias.name for alias in node.names]
    return names


def walk_outside_functions(node):
    yield node
    if not isinstance(node, ast.FunctionDef):
        for child in ast.iter_child_nodes(node):
            yield from walk_outside_functions(child)


def parse_sources(folder):
    return [ast.parse(path.read_text(encoding="utf-8")) for path in (ROOT / folder).rglob("*.py")]


def list_unstable_imports(walk):
    names = {name for tree in parse_sources("sgd_vce") for name in list_imports(walk(tree))}
    return sorted(name for name in names if name.startswith(UNSTABLE))


def find_kernel(function, *arguments):
    equations = walk_equations(jax.make_jaxpr(function)(*arguments).jaxpr)
    (program,) = [x.params["program"] for x in equations if "program" in x.params]
    return program


def test_private_names_are_imported_only_inside_functions():
    assert list_unstable_imports(walk_outside_functions) == []


def test_each_private_name_is_there():
    """Some imports have a fallback, which would hide a loss from the other tests."""
    names = list_unstable_imports(ast.walk)
    assert "jax._src.config.trace_context" in names
    for name in names:
        module, _, attribute = name.rpartition(".")
        if not hasattr(importlib.import_module(module), attribute):
            importlib.import_module(name)


def test_codegen_imports_only_core():
    trees = parse_sources("sgd_vce/codegen")
    names = [name for tree in trees for name in list_imports(ast.walk(tree))]
    packages = {name.split(".")[2] for name in names if name.startswith("..")}
    assert packages == {"core"}
    assert not [name for name in names if name.startswith("sgd_vce")]


# JAX itself needs these names, so they are hidden only from the package's import statements.
WITHOUT_PRIVATE_NAMES = f"""
import builtins, sys

def refuse(name, scope=None, *others, real=builtins.__import__, **keywords):
    if name.startswith({UNSTABLE}) and (scope or {{}}).get("__name__", "").startswith("sgd_vce"):
        raise ImportError(name)
    return real(name, scope, *others, **keywords)

builtins.__import__ = refuse
import jax
import sgd_vce as vce
from jax._src.config import trace_context

settings = trace_context()
assert vce.open_results(sys.argv[1]).data_vars
if jax.__version_info__ >= (0, 11):  # Before that, a run must change how LAPACK is called.
    problem = vce.Problem(
        vce.Quadratic(1.0), vce.GaussianNoise(1.0), vce.NoError(), vce.StepSize(0.5, 0.6), 1.0
    )
    vce.simulate(problem, jax.random.key(0), steps=2, paths=2)

# A module that is loaded late, perhaps inside `jit`, must not change the key of JAX's caches.
import jax.experimental.checkify, jax.experimental.custom_partitioning
assert trace_context() == settings
"""


def test_results_open_and_a_cpu_simulates_without_them(tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/format-2", tmp_path / "sweep")
    subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES, folder], cwd=ROOT, check=True)


def test_without_the_trace_context_nothing_stale_is_cached(monkeypatch):
    calls = []
    record = cache_by_structure(calls.append)
    record(1.0)
    record(2.0)
    monkeypatch.setitem(sys.modules, "jax._src.config", None)
    record(3.0)
    record(4.0)
    assert calls == [1, 3, 4]


def test_without_its_private_name_a_kernel_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax._src.interpreters.partial_eval", None)
    with pytest.raises(Unsupported, match="this version of JAX"):
        per_thread(lambda _, x: x + 1, None, np.ones(2, np.float32))


@pytest.mark.parametrize(
    "transform", [jax.make_jaxpr, jax.grad, lambda f: jax.vmap(f, None, axis_size=2)]
)
def test_a_transformation_is_seen_and_can_be_left(transform):
    def look(x):
        seen.append(jax_internals.is_call_traced())
        with jax_internals.eval_context():
            seen.append(jax_internals.is_call_traced())
        return x

    seen = [jax_internals.is_call_traced()]
    transform(look)(1.0)
    assert seen == [False, True, False]


def test_a_trace_is_walked_and_evaluated():
    trace = jax.make_jaxpr(lambda x: jax.jit(jnp.sin)(jax.nn.relu(x)) + 1)(0.0)
    jaxpr = trace.jaxpr
    assert {"sin", "max"} <= {x.primitive.name for x in walk_equations(jaxpr)}
    assert jax_internals.evaluate(jaxpr.eqns, {jaxpr.invars[0]: -2.0}, jaxpr.outvars) == [1]
    assert jax_internals.eval_jaxpr(jaxpr, trace.consts, -2.0) == [1]
    assert jax_internals.get_source_file(trace) == __file__


def test_the_trace_context_follows_the_settings():
    with jax.threefry_partitionable(not jax.config.jax_threefry_partitionable):
        changed = jax_internals.trace_context()
    assert jax_internals.trace_context() == jax_internals.trace_context() != changed


def test_jax_lists_a_registered_cache_among_those_that_it_clears():
    from jax._src.util import _caches

    cache = lru_cache(abs)
    jax_internals.register_cache(cache)
    assert cache in _caches


def test_the_structures_of_arguments_are_forgotten():
    from jax._src.pjit import _process_in_axis_resources as cache

    jax.jit(lambda x: x).trace(1.0)
    assert cache.cache_info().currsize > 0
    jax_internals.forget_arguments()
    assert cache.cache_info().currsize == 0


def test_a_copy_of_a_jitted_function_keeps_its_static_arguments():
    jitted = jax.jit(lambda x, n, *, m: x, static_argnums=1, static_argnames="m")
    copy = jax_internals.jit_like(jitted, lambda x, n, *, m: jnp.full((n, m), x))
    assert copy.eval_shape(1.0, 2, m=3).shape == (2, 3)


def test_the_distributed_client_is_the_one_in_jax(monkeypatch):
    client = object()
    monkeypatch.setattr("jax._src.distributed.global_state.client", client)
    assert jax_internals.get_distributed_client() is client


def test_a_kernel_is_written_from_the_gamma_sampler_of_jax():
    draw = partial(per_thread, lambda _, key: jax.random.gamma(key, 2.0), None)
    (text,) = list_sources(jax.make_jaxpr(draw)(jax.random.split(jax.random.key(0))))
    assert "while (true)" in text  # It rejects draws until one passes.


def test_a_batched_kernel_sees_which_results_differ():
    def run(scale):
        return per_thread(lambda scale, x: (scale * x, x + 1), scale, jnp.ones(5))

    program = find_kernel(jax.vmap(run), jnp.ones(3))
    assert [x.shape for x in program.jaxpr.out_avals] == [(3,), ()]


def test_a_kernel_takes_its_constants_and_its_tangents_as_arguments():
    table = jnp.arange(3.0)
    run = partial(per_thread, lambda _, x: (table * x).sum(), None)
    program = find_kernel(lambda x: jax.jvp(run, [x], [x]), jnp.ones(5))
    assert [x.shape for x in program.jaxpr.in_avals] == [(3,), (), ()]
    assert len(program.jaxpr.out_avals) == 2
