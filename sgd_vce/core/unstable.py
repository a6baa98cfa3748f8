"""Every name of JAX's that has no promise of stability. `tests/test_unstable.py` tries each."""

from collections.abc import Iterator
from typing import Any

from jax._src.distributed import global_state
from jax.core import ShapedArray, Tracer, eval_context, eval_jaxpr
from jax.experimental import checkify
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    get_opaque_trace_state,
    jaxprs_in_params,
)
from jax.interpreters import ad, batching, mlir, xla

__all__ = [
    "ClosedJaxpr",
    "Jaxpr",
    "JaxprEqn",
    "Literal",
    "Primitive",
    "ShapedArray",
    "Tracer",
    "ad",
    "batching",
    "checkify",
    "eval_context",
    "eval_jaxpr",
    "mlir",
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


def distributed_client() -> Any:
    """The key-value store of `jax.distributed`."""
    assert global_state.client is not None
    return global_state.client
