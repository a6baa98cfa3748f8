"""Differentiate a long loop in forward mode where that is cheaper, whichever mode is asked for.

With few differentiated numbers, one pass carries the whole Jacobian. The derivative is then a
product with it, which reverse mode can transpose with no checkpoints.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from .arrays import Array, PyTree, Tree
from .undefined import chained
from .unstable import ClosedJaxpr, Tracer, equations_of, eval_jaxpr

MOST_FORWARD_NUMBERS = 8


def differentiable(
    forward: Callable[..., Tree],
    reversible: Callable[..., Tree],
    *arguments: PyTree,
    on_reverse: Callable[[], object] = lambda: None,
) -> Tree:
    """`forward(*arguments)`.

    `reversible` is the same function, in a form for reverse mode. `on_reverse` is called when a
    derivative turns to that form, which under an inner `jit` is after this call has returned.
    """
    leaves, structure = jax.tree.flatten(arguments)

    def of_leaves(function: Callable) -> Callable:
        return lambda *leaves: function(*jax.tree.unflatten(structure, leaves))

    trace, shapes = jax.make_jaxpr(of_leaves(forward), return_shape=True)(*leaves)
    # A user's function may close over traced values, which must become arguments.
    outer = list({id(x): x for x in trace.consts if isinstance(x, Tracer)}.values())
    fast, slow = _opened(trace, shapes, outer), of_leaves(reversible)
    if outer:
        slow = _opened(jax.make_jaxpr(slow)(*leaves), shapes, outer)
    names = {equation.primitive.name for equation in equations_of(trace.jaxpr)}
    most = 0 if any("custom_vjp" in name for name in names) else MOST_FORWARD_NUMBERS
    return _with_derivatives(fast, slow, most, on_reverse)(*outer, *leaves)


def _opened(trace: ClosedJaxpr, shapes: PyTree, outer: list) -> Callable:
    """The trace as a function whose first arguments stand for the `outer` values."""
    positions, jaxpr = {id(x): k for k, x in enumerate(outer)}, trace.jaxpr
    consts = [(positions[id(x)], None) if id(x) in positions else (None, x) for x in trace.consts]

    def call(*values: Array) -> PyTree:
        filled = [const if k is None else values[k] for k, const in consts]
        results = eval_jaxpr(jaxpr, filled, *values[len(positions) :])
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def _with_derivatives(
    forward: Callable, reversible: Callable, most: int, on_reverse: Callable
) -> Callable:
    function = jax.custom_jvp(lambda *values: forward(*values))

    @partial(function.defjvp, symbolic_zeros=True)
    def _(values: Sequence, tangents: Sequence) -> tuple[PyTree, PyTree]:
        moving = [k for k, x in enumerate(tangents) if _moves(x)]
        change = [tangents[k] for k in moving]
        if not 0 < sum(x.size for x in change) <= most:
            on_reverse()
            point = [values[k] for k in moving]
            return jax.jvp(varying(reversible, values, moving), point, change)
        fast, slow = (partial(_with_jacobian, each, moving) for each in (forward, reversible))
        results, jacobian = _with_derivatives(fast, slow, most, on_reverse)(*values)
        changes = _products(jacobian, eqx.filter(results, eqx.is_inexact_array), change)
        constant = jax.tree.map(lambda x: np.zeros(x.shape, jax.dtypes.float0), results)
        return results, eqx.combine(changes, constant)

    return function


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def varying(function: Callable, values: Sequence, positions: list[int]) -> Callable:
    """`function` of the arguments at `positions`, with the others fixed at their `values`."""
    fixed = {i: None if i in positions else value for i, value in enumerate(values)}
    return lambda *moved: function(*(fixed | dict(zip(positions, moved, strict=True))).values())


def _with_jacobian(function: Callable, moving: list[int], *values: Array) -> tuple[PyTree, PyTree]:
    """Each floating-point result's derivatives in the moving numbers, on a leading axis."""
    point = [values[k] for k in moving]
    flat, unravel = ravel_pytree(point)

    def parts(*moved: Array) -> tuple[PyTree, PyTree]:
        return eqx.partition(varying(function, values, moving)(*moved), eqx.is_inexact_array)

    def along(direction: Array) -> tuple[PyTree, PyTree]:
        floats, slopes, others = jax.jvp(parts, point, unravel(direction), has_aux=True)
        return eqx.combine(floats, others), slopes

    return jax.vmap(along, out_axes=(None, 0))(np.eye(flat.size, dtype=flat.dtype))


@jax.jit
def _products(jacobian: PyTree, results: PyTree, change: list[Array]) -> PyTree:
    flat = ravel_pytree(change)[0]

    def product(slopes: Array, result: Array) -> Array:
        factors = jax.lax.broadcast_in_dim(flat.astype(slopes.dtype), slopes.shape, [0])
        return chained(result[None], slopes, factors).sum(0)

    return jax.tree.map(product, jacobian, results)
