"""TODO"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax._src.config import trace_context
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax._src.distributed import global_state
from jax._src.interpreters.ad import jvp_jaxpr
from jax._src.interpreters.partial_eval import convert_constvars_jaxpr
from jax.core import ShapedArray, Tracer, eval_context, eval_jaxpr
from jax.experimental import checkify
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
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
from jax.extend.random import threefry_prng_impl
from jax.interpreters import ad, batching, mlir, xla

# SECTION: Every name of JAX's that has no promise of stability. `tests/test_unstable.py` tries each.

__all__ = [
    "ArrayMapping",
    "ClosedJaxpr",
    "Jaxpr",
    "JaxprEqn",
    "Literal",
    "Primitive",
    "SdyShardingRule",
    "ShapedArray",
    "Tracer",
    "ad",
    "batching",
    "checkify",
    "custom_partitioning",
    "eval_context",
    "eval_jaxpr",
    "jaxpr_as_fun",
    "jvp_jaxpr",
    "mlir",
    "prim_requires_devices_during_lowering",
    "threefry_prng_impl",
    "trace_context",
    "xla",
]


def under_transformation() -> bool:
    """Whether the caller is inside `jit`, `vmap` or `grad`.

    Looking at the arguments is not enough: a user's function may close over a traced value.
    """
    here = get_opaque_trace_state()
    with eval_context():
        return here != get_opaque_trace_state()


def equations_of(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """All the equations of a trace, those inside its calls and loops too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations_of(inner)


def cpu_lowering_rules() -> dict[Primitive, Callable]:
    """The rule of each primitive that is lowered in a way of its own for a CPU."""
    from jax._src.interpreters.mlir import _platform_specific_lowerings

    entries = _platform_specific_lowerings["cpu"]
    return {primitive: entry.rule for primitive, entry in entries.items()}


def register_cache(cache: Any) -> None:
    """Have `jax.clear_caches` empty this LRU cache too."""
    from jax._src.util import register_cache

    register_cache(cache, "sgd_vce")


def forget_arguments() -> None:
    """Empty the one cache in which JAX keeps the structures of all jitted functions' arguments."""
    cache = getattr(sys.modules["jax._src.pjit"], "_process_in_axis_resources", None)
    if cache is not None:
        cache.cache_clear()


def source_file(program: Any) -> str:
    """Where the function that gave this jaxpr is defined."""
    return getattr(program, "jaxpr", program).debug_info.func_filename or ""


def jitted_like(jitted: Any, function: Callable) -> Callable:
    """`function` under `jit`, with the static arguments of `jitted`."""
    info = jitted._jit_info
    return jax.jit(
        function, static_argnums=info.static_argnums, static_argnames=info.static_argnames
    )


def evaluate(equations: list[JaxprEqn], known: dict, wanted: list) -> list:
    """Run some equations of a trace, add their results to `known`, and return those wanted."""

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for equation in equations:
        primitive = equation.primitive
        settings = primitive.get_bind_params(equation.params)
        with equation.ctx.manager:
            out = primitive.bind(*map(read, equation.invars), **settings)
        results = out if primitive.multiple_results else [out]
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, wanted))


def distributed_client() -> Any:
    """The key-value store of `jax.distributed`."""
    assert global_state.client is not None
    return global_state.client


def is_partitioned(context: Any) -> bool:
    """Whether XLA will divide what is being lowered among a mesh's devices, by Shardy's rules."""
    mesh = getattr(context.module_context.axis_context, "abstract_mesh", None)
    return mesh is not None and mesh.size > 1 and jax.config.jax_use_shardy_partitioner


def is_batched(value: Any) -> bool:
    """Whether a value inside `vmap`, with no other transformation within, varies over the batch."""
    return getattr(value, "batch_dim", None) is not None


def gamma_sampler() -> Any:
    """JAX's function of (key, shape parameter, log_space) for one gamma variate, if it is there."""
    return getattr(sys.modules[jax.random.gamma.__module__], "_gamma_one", None)


def without_constants(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The same trace, which takes its constants as its first arguments."""
    return ClosedJaxpr(convert_constvars_jaxpr(closed.jaxpr), ())


# SECTION: What to do where a traced call cannot follow the axes of the caller's mesh.

# JAX does not give a loop's constant start the sharding of its later values. By its complaint:
_MESH_REMEDIES = {
    "is not found in mesh": "wrap the vmap in jax.sharding.auto_axes",
    "same sharding": "wrap the vmap in jax.sharding.auto_axes",
    "manual ax": "give shard_map check_vma=False",
}


@contextmanager
def naming_mesh_remedies() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Some of these errors are of a private class.
        for complaint, remedy in _MESH_REMEDIES.items():
            if complaint in str(error):
                raise ValueError(f"this call cannot follow a mesh's axes; {remedy}") from error
        raise
