"""The names of JAX's that have no promise of stability. `tests/test_jax_internals.py` tries each.

Those for extending JAX, which every feature needs, are imported at the top. A private name is
imported in the function that uses it, so that its loss costs only that function's callers. The
private names that only `codegen` needs are there.
"""

# ruff: noqa: F401

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray, Tracer, eval_context, eval_jaxpr

# Importing `jax.extend` adds settings to the key of JAX's caches, so it must not be put off.
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    get_opaque_trace_state,
    jaxpr_as_fun,
    jaxprs_in_params,
)
from jax.interpreters import ad, batching, mlir, xla

_name_caches = jax.make_user_context()  # It is such a setting too.
_views: ContextVar[dict[int, tuple] | None] = ContextVar("views", default=None)

# JAX does not give a loop's constant start the sharding of its later values. These are the remedies
# for that, by the words of JAX's error.
_MESH_REMEDIES = {
    "is not found in mesh": "wrap the vmap in jax.sharding.auto_axes",
    "same sharding": "wrap the vmap in jax.sharding.auto_axes",
    "manual ax": "give shard_map check_vma=False",
}


def is_call_traced() -> bool:
    """Whether the caller is inside `jit`, `vmap` or `grad`."""
    # Looking at the arguments is not enough: a user's function may close over a traced value.
    here = get_opaque_trace_state()
    with eval_context():
        return here != get_opaque_trace_state()


def walk_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield all the equations of a trace, those inside its calls and loops too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from walk_equations(inner)


def evaluate(equations: list[JaxprEqn], known: dict, wanted: list) -> list:
    """Run some equations of a trace, add their results to `known`, and return those wanted."""

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for equation in equations:
        primitive = equation.primitive
        settings = primitive.get_bind_params(equation.params)
        with equation.ctx.manager:  # the settings under which the equation was traced
            out = primitive.bind(*map(read, equation.invars), **settings)
        results = out if primitive.multiple_results else [out]
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, wanted))


@contextmanager
def explain_mesh_errors() -> Iterator[None]:
    """Say what to do, if a traced call cannot follow the axes of the caller's mesh."""
    try:
        yield
    except Exception as error:  # Some of these errors are of a private class.
        for complaint, remedy in _MESH_REMEDIES.items():
            if complaint in str(error):
                raise ValueError(f"this call cannot follow a mesh's axes; {remedy}") from error
        raise


# Private names


def trace_context() -> object:
    """Return a key for all the settings of JAX's on which a trace may depend."""
    try:
        from jax._src.config import trace_context
    except ImportError:
        return object()  # It equals no other key, so nothing stale comes out of a cache.
    return trace_context()


@contextmanager
def separate_caches(name: Hashable) -> Iterator[None]:
    """Have JAX reuse only what it traced under an equal name, and convert NumPy arrays anew.

    JAX remembers the trace of a function that it has jitted or scanned. It remembers a NumPy array
    with the numbers and the precision that it had when it was first converted.
    """
    with suppress(ImportError):
        _convert_through_views()
    token = _views.set({})
    try:
        with _name_caches(name):
            yield
    finally:
        _views.reset(token)


@cache
def _convert_through_views() -> None:
    """Within `separate_caches`, and nowhere else, give JAX a new view in each array's place."""
    from jax._src import dtypes
    from jax._src.dtypes import canonicalize_value

    def convert_view(value: Any) -> Any:
        views = _views.get()
        if views is not None and type(value) is np.ndarray:
            # One view for each array keeps it one constant. Holding the array reserves its id.
            _, value = views.setdefault(id(value), (value, value.view()))
        return canonicalize_value(value)

    dtypes.canonicalize_value = convert_view


def register_cache(lru: Any) -> None:
    """Have `jax.clear_caches` empty this LRU cache too, if JAX allows it."""
    with suppress(ImportError):
        from jax._src.util import register_cache

        register_cache(lru, "sgd_vce")


def forget_arguments() -> None:
    """Empty the one cache in which JAX keeps the structures of all jitted functions' arguments."""
    with suppress(KeyError, AttributeError):
        sys.modules["jax._src.pjit"]._process_in_axis_resources.cache_clear()


def get_cpu_lowering_rules() -> dict[Primitive, Callable]:
    """Return the rule of each primitive that has a special lowering for a CPU."""
    from jax._src.interpreters.mlir import _platform_specific_lowerings

    entries = _platform_specific_lowerings["cpu"]
    return {primitive: entry.rule for primitive, entry in entries.items()}


def get_distributed_client() -> Any:
    """Return the key-value store of `jax.distributed`, which must have been initialised."""
    from jax._src.distributed import global_state

    return global_state.client


def get_source_file(program: Any) -> str:
    """Return the file that defines the function from which this jaxpr was traced."""
    return getattr(program, "jaxpr", program).debug_info.func_filename or ""


def jit_like(jitted: Any, function: Callable) -> Callable:
    """Return `function` under `jit`, with the static arguments of `jitted`."""
    info = jitted._jit_info
    return jax.jit(
        function, static_argnums=info.static_argnums, static_argnames=info.static_argnames
    )
