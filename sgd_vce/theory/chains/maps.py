"""Affine maps with noise, x → x + E x + w, for a state that is a few named vectors of p entries.

A matrix is a dict of blocks, and a missing block is zero. A block has the shape (p, p, n); or
(p, 1, n) if it is a vector, or a diagonal matrix among diagonal ones; or (1, 1, n) if it is a
multiple of the identity. The last axis holds n maps, side by side, where they vectorise.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...core.arrays import Array

Blocks = dict[tuple[str, str], Array]
MEAN = ""  # the name of a mean's only column


class Map(NamedTuple):
    change: Blocks  # E. Were the identity added to it, a tiny step would lose its digits.
    mean: Blocks  # of w
    cov: Blocks  # of w, with the names of each block in alphabetical order


def pushed(mean: Blocks, cov: Blocks, through: Map) -> tuple[Blocks, Blocks]:
    """The moments of x after a map."""
    change = through.change
    full = _transposed(cov) | cov
    half = total(full, _product(change, full))
    both = total(half, _product(half, _transposed(change)))
    upper = {(i, j): block for (i, j), block in both.items() if i < j}
    # The rounding that makes a variance unsymmetric would follow a recursion that can explode.
    upper |= {(i, j): _symmetrised(block) for (i, j), block in both.items() if i == j}
    return total(mean, _product(change, mean), through.mean), total(upper, through.cov)


def composed(first: Map, second: Map) -> Map:
    change = total(first.change, second.change, _product(second.change, first.change))
    return Map(change, *pushed(first.mean, first.cov, second))


def filled(step: Map) -> Map:
    """With zeros in the blocks that its powers will fill, so that a loop can carry it."""
    shapes, before = jax.eval_shape(lambda: step), None
    while shapes != before:
        shapes, before = jax.eval_shape(composed, shapes, shapes), shapes
    return Map(*map(total, step, jax.tree.map(jnp.zeros_like, shapes)))


def total(*matrices: Blocks) -> Blocks:
    result: Blocks = {}
    for matrix in matrices:
        for names, block in matrix.items():
            result[names] = _plus(result[names], block) if names in result else block
    return result


def diagonal(block: Array) -> Array:
    """Of a covariance, as a vector."""
    return block if block.shape[1] == 1 else block.diagonal().T[:, None]


def trace(block: Array) -> Array:
    return diagonal(block).sum()


def _plus(a: Array, b: Array) -> Array:
    a, b = sorted((a, b), key=lambda block: block.shape[1])
    return (a if a.shape[1] == b.shape[1] else a * np.eye(len(b))[..., None]) + b


def _symmetrised(block: Array) -> Array:
    return block if block.shape[1] == 1 else (block + block.swapaxes(0, 1)) / 2


def _transposed(matrix: Blocks) -> Blocks:
    return {(j, i): x if x.shape[1] == 1 else x.swapaxes(0, 1) for (i, j), x in matrix.items()}


def _product(left: Blocks, right: Blocks) -> Blocks:
    pairs = ((i, j, k) for i, j in left for inner, k in right if inner == j)
    return total(*({(i, k): _times(left[i, j], right[j, k])} for i, j, k in pairs))


def _times(a: Array, b: Array) -> Array:
    return a * b if a.shape[1] == 1 or len(b) == 1 else jnp.einsum("ijn,jkn->ikn", a, b)
