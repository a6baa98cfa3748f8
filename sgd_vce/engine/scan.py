"""The back end for any problem on any device: an XLA loop over arrays of paths."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from ..core.arrays import Array
from ..core.derivatives import bounded_loop
from ..core.xla import in_one_pass
from . import step
from .oracles import Draw
from .paths_last import for_each_path
from .random import BLOCK, BlockStream
from .segments import SEGMENT, Carry, all_segments
from .state import Backend, Dynamics, Iterate, Paths

# An accelerator waits for the host in each turn of a loop whose length is not static.
_ACCELERATOR_BLOCKS = 4


class Scan(Backend):
    name = "scan"
    most_stops = 1
    accelerated: bool = eqx.field(static=True)

    def advance(
        self, dynamics: Dynamics, paths: Paths, start: Array, stops: Array, burn_in: Array
    ) -> tuple[Paths, Array]:
        (stop,) = stops
        steps = partial(self.steps, dynamics, paths.index)
        paths = all_segments(dynamics.statistics, steps, paths, start, stop, burn_in)
        return jax.tree.map(lambda x: x[None], paths), stops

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
        take = partial(_block, dynamics, not self.accelerated, start, stop)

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
    on_cpu: bool,
    start: Array,
    stop: Array,
    carry: Carry,
    drawn: tuple[Array, list[Draw]],
) -> tuple[Carry, None]:
    """Take those steps t → t + 1 of one block that have start ≤ t < stop."""

    (block, draws), time = drawn, jnp.ones((), dynamics.dtype)
    following = for_each_path(
        partial(step.following, dynamics), (time,), (carry.iterate, draws[0]), on_cpu
    )
    for k, draw in enumerate(draws):
        t = BLOCK * block + k
        # A step that is thrown away still needs a valid time: its NaN would reach a gradient.
        valid_t = jnp.clip(t, start, stop - 1)
        stepped = following(valid_t.astype(dynamics.dtype), carry.iterate, draw)
        iterate = _kept(t == valid_t, stepped, carry.iterate)
        sums = jax.tree.map(partial(jnp.where, t == valid_t), carry.then(iterate)[1:], carry[1:])
        carry = Carry(iterate, *sums)
    return carry, None


def _kept(is_valid: Array, stepped: Iterate, before: Iterate) -> Iterate:
    """Only what the step has changed is written again."""
    (new, structure), old = jax.tree.flatten(stepped), jax.tree.leaves(before)
    changed = {k: jnp.where(is_valid, x, old[k]) for k, x in enumerate(new) if x is not old[k]}
    # A matrix is left out, so that XLA can add all four steps' terms to it in one pass.
    changed |= in_one_pass({k: x for k, x in changed.items() if x.ndim < 3})
    return jax.tree.unflatten(structure, [changed.get(k, x) for k, x in enumerate(old)])
