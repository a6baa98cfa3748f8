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


def has_jump(along: Callable[[Array], Array], grain: Array) -> Array:
    """Whether a function jumps on any of some lines. It zooms in on the likeliest place of each.

    Args:
        along: from a point in [0, 1] on each line to values of shape (lines, samples, columns).
        grain: for each line, the distance within which rounding may make the function a staircase.
    """
    shares = jnp.linspace(0, 1, _PIECES + 1, dtype=grain.dtype)[:, None]
    rounding = 100 * jnp.finfo(grain.dtype).eps

    def zoom(start: Array, width: Array) -> tuple[Array, Array]:
        points, piece = start[None] + width * shares, width / _PIECES
        values, slopes = lax.map(lambda x: jax.jvp(along, [x], [jnp.ones_like(x)]), points)
        left, right = slopes[:-1], slopes[1:]
        unexplained = abs(jnp.diff(values, axis=0) - piece * (left + right) / 2)
        # A kink explains no more than the first term.
        allowed = piece * abs(right - left) + rounding * (abs(values[:-1]) + abs(values[1:]))
        allowed += grain[None, :, None, None] * (abs(left) + abs(right))
        sizes = jnp.nanmedian(abs(values[0]), axis=(0, 1), keepdims=True)[None]
        excess = (unexplained - allowed) / jnp.maximum(sizes, 1e-30)
        excess = jnp.where(jnp.isfinite(unexplained), excess, -1).max(axis=(2, 3))
        return start + piece * excess.argmax(axis=0).astype(start.dtype), excess.max()

    widths = (1 / _PIECES) ** jnp.arange(_ZOOMS, dtype=grain.dtype)
    return lax.scan(zoom, jnp.zeros_like(grain), widths)[1][-1] > _LEAST_JUMP
