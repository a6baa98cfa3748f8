"""The map of many steps, in O(log) compositions, where a step is a smooth function of time.

The map of L steps is then a smooth function of the time at which they begin. It is held at
Chebyshev nodes, and the map of 2L steps is its interpolant at t, composed with that at t + L.
The binary digits of the number of steps say which of those maps make up the whole.

Lengths are shares of a span of 2^levels steps, so one table of weights serves every span.
"""

from collections.abc import Callable
from functools import cache
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial.chebyshev import chebpts1, chebvander

from ...core.arrays import Array
from ...core.loops import bounded_loop
from .maps import Map, composed, filled

_NODES = 15  # With the map that is being made up, they fill two 512-bit vectors.
_MOST_LEVELS = 50
_ROOTS = chebpts1(_NODES)
_COEFFICIENTS = np.linalg.inv(chebvander(_ROOTS, _NODES - 1))
# The nodes are spread in log t, in which a power of t has no singularity.
_SHARES = (_ROOTS + 1) / 2


def leap(
    step: Callable[[Array], Map], first: Array, count: Array, most_levels: int | None = None
) -> tuple[Map, Array]:
    """The map of `count` steps from the time `first`, and an estimate of its relative error.

    Args:
        step: the maps from a vector of times to the next ones. The times need not be whole.
        first: at least `count`, rounded up to a power of 2.
        count: at least 2.
        most_levels: for reverse mode, at least log₂ of `count`.
    """
    levels = jnp.frexp(count - 1)[1]
    span = jnp.ldexp(1.0, levels)
    nodes = span * jnp.expm1(_SHARES * jnp.log1p(1 - 1 / span))
    # The last map on the axis is the whole so far, which begins as the first step.
    blocks, structure = jax.tree.flatten(filled(step(first + jnp.append(nodes, 0))))
    rows = np.cumsum([0] + [block[..., 0].size for block in blocks])
    of_row = np.repeat(np.arange(len(blocks)), np.diff(rows))

    def unpacked(held: Array) -> Map:
        parts = zip(blocks, rows, rows[1:], strict=False)
        return jax.tree.unflatten(
            structure, [held[i:j].reshape(*x.shape[:2], -1) for x, i, j in parts]
        )

    def packed(maps: Map) -> Array:
        return jnp.concatenate([x.reshape(-1, _NODES + 1) for x in jax.tree.leaves(maps)])

    lengths = 2.0 ** np.arange(_MOST_LEVELS)
    begins = (1 + (count - 1) % lengths) / span
    digits = (count - 1) // lengths % 2
    pieces = digits[:, None] * _weights(jnp, begins, jnp.minimum(lengths / span, 0.5))

    def double(level: Array, carry: tuple) -> tuple:
        held, size, tail = carry
        here, ahead = jnp.asarray(_tables())[levels - 1 - level.astype(int)]
        ahead = ahead.at[:-1, -1].set(pieces[level])
        size = jnp.maximum(size, abs(held[:, :-1]))
        tail = jnp.maximum(tail, abs(held[:, :-1] @ _COEFFICIENTS[-2:].T))
        return packed(composed(unpacked(held @ here), unpacked(held @ ahead))), size, tail

    held = packed(jax.tree.unflatten(structure, blocks))
    carry = held, jnp.zeros((rows[-1], _NODES)), jnp.zeros((rows[-1], 2))
    if most_levels is None:
        held, size, tail = lax.fori_loop(0, levels, double, carry)
    else:
        held, size, tail = bounded_loop(double, carry, levels, most_levels)
    size, tail = (jax.ops.segment_max(x.max(axis=1), of_row, len(blocks)) for x in (size, tail))
    return unpacked(held[:, -1:]), (tail / jnp.where(size == 0, 1, size)).max()


def _weights(xp: ModuleType, at: Array, length: Array) -> Array:
    """Interpolate the maps of this length, which begin between 0 and 1 − length."""
    x = xp.clip(2 * xp.log1p(at) / xp.log1p(1 - length) - 1, -1, 1)
    return xp.cos(xp.outer(xp.arccos(x), np.arange(_NODES))) @ _COEFFICIENTS


@cache
def _tables() -> np.ndarray:
    """For lengths 1/2, 1/4, …, the weights at the next level's nodes, and one length later."""
    tables = np.zeros((_MOST_LEVELS, 2, _NODES + 1, _NODES + 1))
    tables[:, 0, -1, -1] = 1
    for table, length in zip(tables, 0.5 ** np.arange(1, _MOST_LEVELS + 1), strict=True):
        nodes = np.expm1(_SHARES * np.log1p(1 - 2 * length))
        table[:, :-1, :-1] = [_weights(np, at, length).T for at in (nodes, nodes + length)]
    return tables
