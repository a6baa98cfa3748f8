"""The back end for any problem on any device: an XLA loop over arrays of paths."""

from dataclasses import replace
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

# An accelerator waits for the host in each turn of a loop whose length is not static.
_ACCELERATOR_BLOCKS = 4


class Scan(Backend):
    name = "scan"
    accelerated: bool = eqx.field(static=True)

    def advance(
        self, dynamics: Dynamics, paths: Paths, start: Array, stop: Array, burn_in: Array
    ) -> Paths:
        steps = partial(self.steps, dynamics, paths.index)
        return all_segments(steps, paths, start, stop, burn_in)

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
        take = partial(_block, dynamics, start, stop)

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
    dynamics: Dynamics, start: Array, stop: Array, carry: Carry, drawn: tuple[Array, list[Draw]]
) -> tuple[Carry, None]:
    """Take those steps t → t + 1 of one block that have start ≤ t < stop."""

    def following(minimizer: Array, t: Array, now: Iterate, draw: Draw) -> Iterate:
        return step.following(replace(dynamics, minimizer=minimizer), t, now, draw)

    # `vmap` moves the paths to the front of a sum with a shared vector, so each gets its own θ*.
    minimizers = jnp.broadcast_to(dynamics.minimizer[:, None], carry.deviation_sum.shape)
    each_path = jax.jit(jax.vmap(following, (-1, None, -1, -1), -1))
    block, draws = drawn
    for k, draw in enumerate(draws):
        t = BLOCK * block + k
        # A step that is thrown away still needs a valid time: its NaN would reach a gradient.
        valid_t = jnp.clip(t, start, stop - 1)
        kept = partial(jax.tree.map, partial(jnp.where, t == valid_t))
        stepped = each_path(minimizers, valid_t.astype(dynamics.dtype), carry.iterate, draw)
        iterate = in_one_pass(kept(stepped, carry.iterate))
        carry = Carry(iterate, *kept(carry.then(iterate)[1:], carry[1:]))
    return carry, None
