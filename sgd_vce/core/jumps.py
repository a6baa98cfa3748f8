"""Tell a jump from a kink or a steep slope. Autodiff sees no jump, and so misses its share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .arrays import Array, PyTree
from .identity import codes_of
from .unstable import equations_of

_PIECES, _ZOOMS = 16, 5
_LEAST_JUMP = 1e-3  # relative to the median size of the values
# With none of these, a function is continuous, and so is its gradient.
_BREAKS = {"lt", "le", "gt", "ge", "eq", "ne", "sign", "floor", "ceil", "round", "rem", "abs"}
_BREAKS |= {"max", "min", "clamp", "reduce_max", "reduce_min", "argmax", "argmin", "sort", "top_k"}
_BREAKS |= {"lt_to", "le_to", "cummax", "cummin", "atan2", "custom_vjp_call"}


def may_jump(tree: PyTree) -> bool:
    """Whether some user's code in the tree compares, rounds or picks numbers."""
    programs = [trace.program for code in codes_of(tree) for trace in code.traces]
    return any(x is None or any(map(_may_break, equations_of(x.jaxpr))) for x in programs)


def _may_break(equation: Any) -> bool:
    name = equation.primitive.name
    if name == "convert_element_type":
        before, after = equation.invars[0].aval.dtype, equation.params["new_dtype"]
        return jnp.issubdtype(before, jnp.floating) and not jnp.issubdtype(after, jnp.floating)
    return name in _BREAKS


def find_jump(
    along: Callable[[Array], Array], grain: Array, floor: Array = 0
) -> tuple[Array, Array]:
    """Search some lines for a jump, by zooming in on the likeliest place of each.

    Args:
        along: from a point in [0, 1] on each line to values of shape (lines, samples, columns).
        grain: for each line, the distance within which rounding may make the function a staircase.
        floor: for each column, a further step that rounding may make.

    Returns:
        Whether the function jumps, and each column's largest step from rounding.
    """
    # A piece is compared with the two beside it, so there is one more at each end.
    shares = jnp.arange(-1, _PIECES + 2, dtype=grain.dtype)[:, None] / _PIECES
    rounding = 100 * jnp.finfo(grain.dtype).eps

    def zoom(carry: tuple, width: Array) -> tuple[tuple, Array]:
        start, stair = carry
        values = lax.map(along, start[None] + width * shares)
        changes = jnp.nan_to_num(jnp.diff(values, axis=0), nan=0, posinf=0, neginf=0)
        slope = _PIECES * abs(changes).max(axis=0)
        stair = jnp.where(width == 1, jnp.minimum(grain, 1)[:, None, None] * slope, stair)
        # Across a kink, a piece's change lies between those of its neighbours.
        left, own, right = changes[:-2], changes[1:-1], changes[2:]
        unexplained = abs(own - jnp.clip(own, jnp.minimum(left, right), jnp.maximum(left, right)))
        allowed = rounding * (abs(values[1:-2]) + abs(values[2:-1]))
        allowed += stair[None] + jnp.reshape(floor, (1, 1, 1, -1))
        sizes = jnp.nanmedian(abs(values[1]), axis=(0, 1), keepdims=True)[None]
        excess = (unexplained - allowed) / jnp.maximum(sizes, 1e-30)
        excess = jnp.where(jnp.isfinite(allowed), excess, -1).max(axis=(2, 3))
        start += width / _PIECES * excess.argmax(axis=0).astype(start.dtype)
        return (start, stair), excess.max()

    widths = (1 / _PIECES) ** jnp.arange(_ZOOMS, dtype=grain.dtype)
    first = jnp.zeros_like(grain), jnp.zeros_like(jax.eval_shape(along, grain))
    (_, stair), excesses = lax.scan(zoom, first, widths)
    return excesses[-1] > _LEAST_JUMP, stair.max(axis=(0, 1))
