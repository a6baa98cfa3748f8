"""The one compiler trick of the engine: several arrays from a single loop on a CPU.

XLA:CPU emits a loop for each output and repeats the work that the outputs share, so the four
words of a Philox call would cost four calls. A variadic `reduce` is the one operation whose outputs
it fills together. `optimization_barrier` does not have this effect.
"""

from collections import defaultdict

import jax
import jax.numpy as jnp
from jax import lax

from ..model.arrays import Array, Tree

# The driver has a thread on each core already. XLA's own threads would only fight those.
ONE_THREAD = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


def in_one_pass(tree: Tree) -> Tree:
    """The identity, bit for bit. Leaves of one shape and dtype are computed in one loop."""
    if jax.default_backend() != "cpu":
        return tree
    leaves, structure = jax.tree.flatten(tree)
    groups = defaultdict(list)
    for position, leaf in enumerate(leaves):
        if leaf.dtype in (jnp.uint32, jnp.float32, jnp.float64):
            groups[leaf.shape, leaf.dtype].append(position)
    for positions in groups.values():
        for position, leaf in zip(positions, _reduced([leaves[i] for i in positions]), strict=True):
            leaves[position] = leaf
    return structure.unflatten(leaves)


@jax.custom_jvp
def _reduced(arrays: list[Array]) -> list[Array]:
    """Stack each array's bits on zeros, and OR the two layers together again."""
    dtype, shape = arrays[0].dtype, arrays[0].shape
    zero = jnp.zeros((), f"uint{8 * dtype.itemsize}")
    top = lax.broadcasted_iota(jnp.uint32, (2, *shape), 0) == 0
    stacked = [jnp.where(top, lax.bitcast_convert_type(x, zero.dtype)[None], zero) for x in arrays]
    merged = lax.reduce(
        stacked, [zero] * len(arrays), lambda xs, ys: jax.tree.map(lax.bitwise_or, xs, ys), (0,)
    )
    return [lax.bitcast_convert_type(bits, dtype) for bits in merged]


@_reduced.defjvp
def _reduced_jvp(primals: tuple, tangents: tuple) -> tuple:
    return _reduced(*primals), tangents[0]
