"""The back end for any problem on any device: an XLA loop over arrays of paths."""

from collections.abc import Callable
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from ...core.arrays import Array
from ...core.fusion import in_one_pass
from ...core.loops import bounded_loop
from .. import step
from ..oracle import Draw
from ..random.stream import BLOCK, BlockStream
from ..segments import SEGMENT, Carry, all_segments
from ..state import Dynamics, Iterate, Paths
from .backend import Backend
from .paths_last import PathsLast

# An accelerator waits for the host in each turn of a loop whose length is not static.
_ACCELERATOR_BLOCKS = 4


class Scan(Backend):
    name = "scan"
    accelerated: bool = eqx.field(static=True)

    def advance(
        self, dynamics: Dynamics, paths: Paths, start: Array, stop: Array, burn_in: Array
    ) -> Paths:
        steps = partial(self.steps, dynamics, paths.index)
        return all_segments(dynamics.statistics, steps, paths, start, stop, burn_in)

    def steps(
        self,
        dynamics: Dynamics,
        index: Array,
        carry: Carry,
        start: Array,
        stop: Array,
        reversible: bool = False,
    ) -> Carry:
        """The steps of one segment."""
        blocks = _ACCELERATOR_BLOCKS if self.accelerated else 1
        take = partial(_block, dynamics, PathsLast(len(index), not self.accelerated), start, stop)

        def drawn(block: Array) -> tuple[Array, list[Draw]]:
            return block, dynamics.oracle.draws(BlockStream(dynamics.key, block, index))

        def turn(k: Array, carry: Carry) -> Carry:
            first = start // BLOCK + k * blocks
            if blocks == 1:
                return take(carry, drawn(first))[0]
            return lax.scan(take, carry, jax.vmap(drawn)(first + jnp.arange(blocks, dtype="u4")))[0]

        turns = jnp.where(stop > start, ((stop - 1) // BLOCK - start // BLOCK) // blocks + 1, 0)
        if reversible:
            return bounded_loop(turn, carry, turns, SEGMENT // (BLOCK * blocks))
        return lax.fori_loop(jnp.uint32(0), turns, turn, carry)


def _block(
    dynamics: Dynamics,
    mapping: PathsLast,
    start: Array,
    stop: Array,
    carry: Carry,
    drawn: tuple[Array, list[Draw]],
) -> tuple[Carry, None]:
    """Take those steps t → t + 1 of one block that have start ≤ t < stop."""

    block, draws = drawn
    leaves, structure = jax.tree.flatten(carry.iterate)
    following, changing = _for_each_path(dynamics, mapping, carry.iterate, draws[0])
    for k, draw in enumerate(draws):
        t = BLOCK * block + k
        # A step that is thrown away still needs a valid time: its NaN would reach a gradient.
        valid_t = jnp.clip(t, start, stop - 1)
        kept = partial(jax.tree.map, partial(jnp.where, t == valid_t))
        stepped = following(valid_t.astype(dynamics.dtype), *leaves, *jax.tree.leaves(draw))
        new = kept(*({k: each[k] for k in changing} for each in (stepped, leaves)))
        # A matrix is left out, so that XLA can add all four steps' terms to it in one pass.
        new |= in_one_pass({k: x for k, x in new.items() if x.ndim < 3})
        leaves = [new.get(k, leaf) for k, leaf in enumerate(leaves)]
        iterate = jax.tree.unflatten(structure, leaves)
        carry = Carry(iterate, *kept(carry.then(iterate)[1:], carry[1:]))
    return carry, None


def _for_each_path(
    dynamics: Dynamics, mapping: PathsLast, now: Iterate, draw: Draw
) -> tuple[Callable, list[int]]:
    """The step as a function of t and of leaves, and which of the iterate's leaves it changes."""
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[:-1], x.dtype), (now, draw))
    t = jax.ShapeDtypeStruct((), dynamics.dtype)
    trace = jax.make_jaxpr(partial(step.following, dynamics))(t, *one)
    pairs = zip(trace.jaxpr.invars[1:], trace.jaxpr.outvars, strict=False)
    own = [False] + [True] * (len(trace.in_avals) - 1)
    following = jax.jit(lambda *arguments: mapping.run(trace, list(arguments), own))
    return following, [k for k, (old, new) in enumerate(pairs) if new is not old]
