"""Write a Jacobian as a product of two thin matrices, where the function's trace shows that it is.

A regression's gradient reads θ only through x·θ. Every tangent passes through that one number, a
*neck*, so the Jacobian is the slope from the neck times the slope to it. The trace decides this,
and no value does, so it holds at every point and needs no check inside a compiled loop.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from .arrays import Array
from .jax_internals import Literal, evaluate

# What a tangent may pass through before a neck. Reverse mode can go back through each of these.
_LINEAR = {"add", "add_any", "sub", "neg", "mul", "div", "dot_general", "reduce_sum", "copy"}
_LINEAR |= {"reshape", "squeeze", "transpose", "broadcast_in_dim", "convert_element_type"}
_LINEAR |= {"slice", "split", "dynamic_slice", "gather", "concatenate", "pad"}


class _NoNeckError(Exception):
    """A tangent meets an operation that is not known to be linear before it meets a neck."""


def factor_jacobian(function: Callable, x: Array, most: int) -> tuple[Array, Array] | None:
    """Return L and R, of `most` rows or fewer, for which the Jacobian at x is LᵀR, or else None."""
    trace = jax.make_jaxpr(lambda tangent: jax.jvp(function, (x,), (tangent,))[1])(x)

    def find_necks(tangent: Array) -> tuple[list[Array], bool]:
        """Return the values at the necks, and whether the tangent has a way round them."""
        necks = []

        def keep(value: Array) -> Array:
            necks.append(value)
            return value

        _, (is_wide,) = _run(trace, [tangent], [True], most, keep)
        return necks, is_wide

    try:
        necks, has_way_round = find_necks(x)
    except _NoNeckError:
        return None
    if has_way_round or not 0 < sum(neck.size for neck in necks) <= most:
        return None
    flat, unravel = ravel_pytree(necks)

    def run_from_necks(values: jax.Array) -> Array:
        given = iter(unravel(values))
        (slope,), _ = _run(trace, [x], [True], most, lambda _: next(given))
        return slope

    left = jax.vmap(run_from_necks)(jnp.eye(len(flat), dtype=flat.dtype))
    right = jax.jacrev(lambda tangent: ravel_pytree(find_necks(tangent)[0])[0])(x)
    return left, right


def _run(
    trace: Any, arguments: list, are_wide: list[bool], most: int, at_neck: Callable
) -> tuple[list, list[bool]]:
    """Return a trace's results, and which of them are wide, with `at_neck` applied at each neck.

    A value is wide if it comes from a wide argument, and has met no neck on the way.
    """
    jaxpr = trace.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*trace.consts, *arguments], strict=True))
    wide = {atom for atom, is_wide in zip(jaxpr.invars, are_wide, strict=True) if is_wide}

    def read(atoms: list) -> tuple[list, list[bool]]:
        return evaluate([], known, atoms), [not isinstance(x, Literal) and x in wide for x in atoms]

    for equation in jaxpr.eqns:
        operands, flags = read(equation.invars)
        if not any(flags):
            evaluate([equation], known, [])
            continue
        if equation.primitive.name in ("jit", "pjit"):
            results, flags = _run(equation.params["jaxpr"], operands, flags, most, at_neck)
        elif equation.primitive.name in _LINEAR:
            results = evaluate([equation], known, equation.outvars)
            flags = [x.size > most for x in results]
            results = [x if x.size > most else at_neck(x) for x in results]
        else:
            raise _NoNeckError
        known.update(zip(equation.outvars, results, strict=True))
        wide.update(atom for atom, is_wide in zip(equation.outvars, flags, strict=True) if is_wide)
    return read(jaxpr.outvars)
