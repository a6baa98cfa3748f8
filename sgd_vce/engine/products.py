"""Sum the outer products of many steps with one matrix product, for the scan on a CPU.

Adding a p × p matrix at each step is bound by memory. So a group of steps writes only its vectors,
into buffers that live no longer than the group. A group never outlasts its segment.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array, PyTree, Tree, count_bytes
from ..statistics.tally import Collector, Terms, Vectors, is_wide_tally
from .random import QUAD
from .segments import SEGMENT, Carry

_Collected = list[Vectors | None]  # for each collector

_SHORT_SHARE = 8  # A group of an eighth of the steps, or fewer, takes a shorter product.


def has_wide_tally(tree: PyTree) -> bool:
    return any(map(is_wide_tally, jax.tree.leaves(tree, is_wide_tally)))


def start_collecting(tree: Tree) -> Tree:
    """Return the tree with a collector in the place of each wide tally."""
    return jax.tree.map(
        lambda x: Collector(*x) if is_wide_tally(x) else x, tree, is_leaf=is_wide_tally
    )


def count_buffer_bytes(stepped: PyTree) -> int:
    """Return the size of the buffers, given the shapes of a step's result with collectors."""
    _, shapes = split_vectors(stepped)
    return _count_steps(shapes) * count_bytes(shapes)


def split_vectors(stepped: Tree) -> tuple[Tree, _Collected]:
    """Return a step's result without the vectors that its collectors have kept, and those."""
    vectors = [x.vectors for x in jax.tree.leaves(stepped, _is_collector) if _is_collector(x)]
    return _map_collectors(lambda x: x._replace(vectors=None), stepped), vectors


def run_in_groups(take_quad: Callable, carry: Carry, start: Array, stop: Array) -> Carry:
    """Take the steps of one segment, and return the carry with all their terms in its tallies.

    `take_quad(quad, carry)` returns the carry, and the vectors of each of the quad's steps.
    """
    carry = start_collecting(carry)
    take_quad = jax.jit(take_quad)  # so that it is traced only once
    _, (shapes, *_) = jax.eval_shape(take_quad, start, carry)
    size = _count_steps(shapes)
    is_rank_one = size == SEGMENT  # or no collector has any vectors

    def take_group(group: Array, carry: Carry) -> Carry:
        first, end = jnp.maximum(group * size, start), jnp.minimum((group + 1) * size, stop)

        def fill(quad: Array, carry_and_buffers: tuple) -> tuple:
            carry, buffers = carry_and_buffers
            carry, steps = take_quad(quad, carry)
            if not is_rank_one:  # XLA would compute them as it moves them, one number at a time.
                steps = lax.optimization_barrier(steps)
            for k, vectors in enumerate(steps):
                # A step before the first is written over, and one after the last is never read.
                place = jnp.maximum(QUAD * quad + k, first) - first
                buffers = jax.tree.map(partial(_write_step, place), buffers, vectors)
            return carry, buffers

        empty = _make_buffers(shapes, size)
        carry, buffers = lax.fori_loop(first // QUAD, (end - 1) // QUAD + 1, fill, (carry, empty))
        sums = iter(_multiply_buffers(buffers, end - first, size))
        return _map_collectors(lambda x: x.add(next(sums)), carry)

    if is_rank_one:  # The segment is one group, and a loop would copy the sums.
        carry = take_group(start // size, carry)
    else:
        carry = lax.fori_loop(start // size, (stop - 1) // size + 1, take_group, carry)
    return _map_collectors(lambda x: x.tally, carry)


def _count_steps(shapes: _Collected) -> int:
    """Return the steps in a group. A higher rank makes them fewer, so that no buffer grows."""
    rank = max((x.shape[0] for x in jax.tree.leaves(shapes)), default=1)
    return QUAD * max(SEGMENT // (QUAD * rank), 1)


def _make_buffers(shapes: _Collected, steps: int) -> _Collected:
    """Return room for so many steps, with the paths first, as a matrix product needs them."""
    leaves, structure = jax.tree.flatten(shapes)
    # The filling is never read. If two had the same, XLA would fill one and copy it.
    buffers = [
        jnp.full((x.shape[-1], steps, *x.shape[:-1]), k, x.dtype) for k, x in enumerate(leaves)
    ]
    return jax.tree.unflatten(structure, buffers)


def _write_step(place: Array, buffer: Array, vectors: Array) -> Array:
    by_path = jnp.moveaxis(vectors, -1, 0)
    return lax.dynamic_update_index_in_dim(buffer, by_path, place, 1, allow_negative_indices=False)


def _multiply_buffers(buffers: _Collected, written: Array, size: int) -> list[Terms]:
    """Return the sums over the first `written` steps, of the `size` that the buffers hold."""

    def multiply_all(buffers: _Collected) -> list[Terms]:
        rows = jax.tree.map(lambda x: lax.collapse(x, 1, 3), buffers)
        return [{} if x is None else jax.vmap(Vectors.multiply)(x) for x in rows]

    def multiply_first(steps: int, buffers: _Collected) -> list[Terms]:
        is_written = (jnp.arange(steps, dtype="u4") < written)[None, :, None, None]
        return multiply_all(jax.tree.map(lambda x: jnp.where(is_written, x[:, :steps], 0), buffers))

    short = max(size // _SHORT_SHARE, 1)
    branches = partial(multiply_first, short), partial(multiply_first, size), multiply_all
    choice = (written > np.array([short, size - 1], np.uint32)).sum()
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), lax.switch(choice, branches, buffers))


def _is_collector(node: PyTree) -> bool:
    return isinstance(node, Collector)


def _map_collectors(function: Callable, tree: Tree) -> Tree:
    return jax.tree.map(
        lambda x: function(x) if _is_collector(x) else x, tree, is_leaf=_is_collector
    )
