"""The engine's compiler tricks for a CPU. Those for an accelerator are in `laps` and `entrywise`.

XLA:CPU emits a loop for each output and repeats the work that the outputs share, so the four
words of a Philox call would cost four calls. A variadic `reduce` is the one operation whose outputs
it fills together. `optimization_barrier` does not have this effect.
"""

from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array, Tree

TILE_COMPILER_OPTIONS = {
    # The driver has a thread on each core already. XLA's own threads would only fight those.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    # XLA stops at 256 bits by default. A CPU without wider vectors ignores this.
    "xla_cpu_prefer_vector_width": 512,
}


def in_one_pass(tree: Tree) -> Tree:
    """The identity. Leaves of one shape and dtype are computed in one loop."""
    leaves, structure = jax.tree.flatten(tree)
    groups = defaultdict(list)
    for position, leaf in enumerate(leaves):
        if leaf.dtype in (jnp.uint32, jnp.float32, jnp.float64):
            groups[leaf.shape, leaf.dtype].append(position)
    for positions in groups.values():
        for position, leaf in zip(positions, _reduced([leaves[i] for i in positions]), strict=True):
            leaves[position] = leaf
    return jax.tree.unflatten(structure, leaves)


@jax.custom_jvp
def _reduced(arrays: list[Array]) -> list[Array]:
    """Stack each array on zeros, and add the two layers together again."""
    zero = np.array(-0.0).astype(arrays[0].dtype)  # x + (−0) is x, even where x is −0.
    # XLA fuses a square root or a division into a `pad`, but not into a broadcast.
    stacked = [lax.pad(x[None], zero, [(0, 1, 0)] + [(0, 0, 0)] * x.ndim) for x in arrays]
    return lax.reduce(
        stacked, [zero] * len(arrays), lambda xs, ys: jax.tree.map(lax.add, xs, ys), (0,)
    )


@_reduced.defjvp
def _reduced_jvp(primals: tuple, tangents: tuple) -> tuple:
    return _reduced(*primals), tangents[0]
