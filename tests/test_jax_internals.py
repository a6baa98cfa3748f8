"""The names that JAX may change. Those for primitives are tried by the tests of each primitive."""

import re

import jax
import jax.numpy as jnp
import pytest

from sgd_vce.core import jax_internals as unstable

from .support import ROOT

pytestmark = pytest.mark.compat


def test_they_are_imported_in_one_module():
    pattern = re.compile(r"jax\.(_src|core|extend|interpreters|experimental)\b")
    sources = (ROOT / "sgd_vce").rglob("*.py")
    users = [path.name for path in sources if pattern.search(path.read_text(encoding="utf-8"))]
    assert users == ["jax_internals.py"]


@pytest.mark.parametrize(
    "transform", [jax.make_jaxpr, jax.grad, lambda f: jax.vmap(f, None, axis_size=2)]
)
def test_a_transformation_is_seen_and_can_be_left(transform):
    def look(x):
        seen.append(unstable.under_transformation())
        with unstable.eval_context():
            seen.append(unstable.under_transformation())
        return x

    seen = [unstable.under_transformation()]
    transform(look)(1.0)
    assert seen == [False, True, False]


def test_a_trace_is_walked_and_evaluated():
    trace = jax.make_jaxpr(lambda x: jax.jit(jnp.sin)(jax.nn.relu(x)) + 1)(0.0)
    jaxpr = trace.jaxpr
    assert {"sin", "max"} <= {each.primitive.name for each in unstable.equations_of(jaxpr)}
    assert unstable.evaluate(jaxpr.eqns, {jaxpr.invars[0]: -2.0}, jaxpr.outvars) == [1]
    assert unstable.eval_jaxpr(jaxpr, trace.consts, -2.0) == [1]


def test_the_trace_context_follows_the_settings():
    with jax.threefry_partitionable(not jax.config.jax_threefry_partitionable):
        changed = unstable.trace_context()
    assert unstable.trace_context() == unstable.trace_context() != changed


def test_a_lone_process_has_no_client():
    with pytest.raises(AssertionError):
        unstable.distributed_client()
