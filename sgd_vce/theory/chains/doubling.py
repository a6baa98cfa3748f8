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

_NODES, _WIDTH = 15, 16  # With the map that is being made up, they fill two 512-bit vectors.
_ENDS = [0, 1, -2, -1]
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
        return jnp.concatenate([x.reshape(-1, _WIDTH) for x in jax.tree.leaves(maps)])

    lengths = 2.0 ** np.arange(_MOST_LEVELS)
    begins = (1 + (count - 1) % lengths) / span
    digits = (count - 1) // lengths % 2
    pieces = digits[:, None] * _weights(jnp, begins, jnp.minimum(lengths / span, 0.5))
    pieces = jnp.pad(pieces, ((0, 0), (0, 1)))

    def double(level: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        held, peaks = carry
        table = jnp.asarray(_tables())[levels - 1 - level.astype(int)]
        table += jnp.outer(pieces[level], jnp.arange(table.shape[1]) == 2 * _WIDTH - 1)
        here, ahead, ends = jnp.split(held @ table, [_WIDTH, 2 * _WIDTH], axis=1)
        return packed(composed(unpacked(here), unpacked(ahead))), jnp.maximum(peaks, abs(ends))

    carry = packed(jax.tree.unflatten(structure, blocks)), jnp.zeros((rows[-1], len(_ENDS)))
    if most_levels is None:
        held, peaks = lax.fori_loop(0, levels, double, carry)
    else:
        held, peaks = bounded_loop(double, carry, levels, most_levels)
    size, tail = jax.ops.segment_max(peaks, of_row, len(blocks)).reshape(-1, 2, 2).max(axis=2).T
    errors = jax.tree.unflatten(structure, tail / jnp.where(size == 0, 1, size))
    # Two vectors' covariance may cancel to mere rounding. Where it matters, a variance shows it.
    of_variances = [error for (i, j), error in errors.cov.items() if i == j]
    counted = [*errors.change.values(), *errors.mean.values(), *of_variances]
    return unpacked(held[:, -1:]), jnp.stack(counted).max()


def _weights(xp: ModuleType, at: Array, length: Array) -> Array:
    """Interpolate the maps of this length, which begin between 0 and 1 − length."""
    x = xp.clip(2 * xp.log1p(at) / xp.log1p(1 - length) - 1, -1, 1)
    return xp.cos(xp.outer(xp.arccos(x), np.arange(_NODES))) @ _COEFFICIENTS


@cache
def _tables() -> np.ndarray:
    """For each of the lengths 1/2, 1/4, …, one matrix that reads all that its level needs.

    Its columns give the maps at the next level's nodes, those one length later, and the first and
    last Chebyshev coefficients.
    """
    tables = np.zeros((_MOST_LEVELS, _WIDTH, 2 * _WIDTH + len(_ENDS)))
    tables[:, -1, _NODES], tables[:, :-1, 2 * _WIDTH :] = 1, _COEFFICIENTS[_ENDS].T
    for table, length in zip(tables, 0.5 ** np.arange(1, _MOST_LEVELS + 1), strict=True):
        nodes = np.expm1(_SHARES * np.log1p(1 - 2 * length))
        table[:-1, :_NODES] = _weights(np, nodes, length).T
        table[:-1, _WIDTH : _WIDTH + _NODES] = _weights(np, nodes + length, length).T
    return tables
