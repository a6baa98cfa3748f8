"""The names of JAX's that have no promise of stability. `tests/test_jax_internals.py` tries each.

Those for extending JAX, which every feature needs, are imported at the top. A private name is
imported in the function that uses it, so that its loss costs only that function's callers. The
private names that only `codegen` needs are there.
"""

# ruff: noqa: F401

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from types import FunctionType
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

# Within `name_programs(name)`, JAX reuses only what it compiled under an equal name. It keeps a
# little memory for each name, for ever. This is a setting in the key of JAX's caches too.
name_programs = jax.make_user_context()

# By module, the functions through which JAX remembers an array or a function by its identity.
_CACHED_FUNCTIONS = {
    "jax._src.dtypes": "canonicalize_value",
    "jax._src.pjit": "_infer_params_cached",
    "jax._src.interpreters.partial_eval": "trace_to_jaxpr",
    "jax._src.ad_checkpoint": "_trace_to_jaxpr",
}
_stand_ins: ContextVar[dict[int, Any] | None] = ContextVar("stand_ins", default=None)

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
def bypass_caches() -> Iterator[None]:
    """Have JAX trace functions, other than its own, and convert NumPy arrays as if they were new.

    JAX remembers the trace of a function that it has jitted or scanned. It remembers a NumPy array
    with the numbers and the precision that it had when it was first converted. Here its caches get
    a stand-in for each. They hold it weakly, so their entries die with it.
    """
    _wrap_caches()
    stand_ins: dict[int, Any] = {}
    token = _stand_ins.set(stand_ins)
    try:
        yield
    finally:
        _stand_ins.reset(token)
        stand_ins.clear()


@cache
def _wrap_caches() -> None:
    for module, name in _CACHED_FUNCTIONS.items():
        with suppress(KeyError):
            scope = vars(sys.modules[module])
            scope[name] = _WrappedCache(scope[name])


class _WrappedCache:
    """A cached function of JAX's. Only within `bypass_caches` is its first argument replaced."""

    def __init__(self, cached: Callable) -> None:
        self._cached = cached

    def __call__(self, value: Any, *rest: Any, **keywords: Any) -> Any:
        stand_ins = _stand_ins.get()
        given = value if stand_ins is None else _find_stand_in(value, stand_ins)
        return self._cached(given, *rest, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cached, name)


def _find_stand_in(value: Any, stand_ins: dict[int, Any]) -> Any:
    """Return the value's one stand-in, or the value itself if it needs none."""
    key = id(value)
    if type(value) is np.ndarray:
        _, view = stand_ins.setdefault(key, (value, value.view()))  # The value reserves its id.
        return view
    # A closure of JAX's may hold a user's function, as that of `fori_loop` does.
    is_plain = isinstance(value, FunctionType) and not value.__closure__
    if not callable(value) or (is_plain and str(value.__module__).startswith("jax.")):
        return value
    if key not in stand_ins:
        # A function may close over a tracer, which must not outlive its trace.
        proxy: Any = weakref.proxy(value, lambda _: stand_ins.pop(key, None))
        stand_ins[key] = partial(proxy)
    return stand_ins[key]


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
