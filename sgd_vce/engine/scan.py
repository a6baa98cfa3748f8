"""The back end for any problem on any device: an XLA loop over arrays of paths."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from ..core.arrays import Array
from ..core.derivatives import run_bounded_loop
from ..core.xla import compute_together
from ..statistics.copies import Copy
from ..statistics.statistic import Time
from . import products, step
from .oracles import Draw
from .paths_last import map_over_paths
from .random import QUAD, QuadStream
from .segments import SEGMENT, Carry, run_segments
from .state import Dynamics, Iterate, Paths

# An accelerator waits for the host in each turn of a loop whose length is not static.
_ACCELERATOR_QUADS = 4


class Scan(eqx.Module):
    """Steps all the paths of a tile together, a quad at a time."""

    name = "scan"
    most_stops = 1
    accelerated: bool = eqx.field(static=True)

    def advance(
        self, dynamics: Dynamics, paths: Paths, start: Array, stops: jax.Array, burn_in: Time
    ) -> tuple[Paths, jax.Array]:
        """Return the paths at the one stop, and that stop, as `loop.Backend` describes."""
        (stop,) = stops
        take_steps = partial(self.take_steps, dynamics, paths.index)
        paths = run_segments(dynamics.statistics, take_steps, paths, start, stop, burn_in)
        return jax.tree.map(lambda x: x[None], paths), stops

    def take_steps(
        self,
        dynamics: Dynamics,
        index: Array,
        carry: Carry,
        start: Array,
        stop: Array,
        reversible: bool = False,
    ) -> Carry:
        """Take the steps of one segment. Reverse mode can pass through a `reversible` loop."""
        quads = _ACCELERATOR_QUADS if self.accelerated else 1  # in each turn
        take_quad = partial(self._take_quad, dynamics, start, stop)

        def draw(quad: Array) -> tuple[Array, list[Draw]]:
            return quad, dynamics.draws(QuadStream(dynamics.key, quad, index))

        if not (self.accelerated or reversible) and products.has_wide_tally(carry):
            return products.run_in_groups(
                lambda quad, carry: take_quad(carry, draw(quad)), carry, start, stop
            )

        def take_turn(turn: Array, carry: Carry) -> Carry:
            first = start // QUAD + turn * quads
            if quads == 1:
                return take_quad(carry, draw(first))[0]
            numbered_draws = jax.vmap(draw)(first + jnp.arange(quads, dtype="u4"))
            return lax.scan(take_quad, carry, numbered_draws)[0]

        turns = jnp.where(stop > start, ((stop - 1) // QUAD - start // QUAD) // quads + 1, 0)
        if reversible:
            return run_bounded_loop(take_turn, carry, turns, SEGMENT // (QUAD * quads))
        return lax.fori_loop(jnp.uint32(0), turns, take_turn, carry)

    def _take_quad(
        self,
        dynamics: Dynamics,
        start: Array,
        stop: Array,
        carry: Carry,
        numbered_draws: tuple[Array, list[Draw]],
    ) -> tuple[Carry, list]:
        """Take those steps t → t + 1 of one quad that have start ≤ t < stop.

        Beside the carry, it returns the vectors of all four steps, for `products.run_in_groups`.
        """
        quad, draws = numbered_draws
        step_paths = map_over_paths(
            partial(step.update_iterate, dynamics.rule),
            shared=(jnp.ones((), dynamics.dtype),),
            per_path=(carry.iterate, draws[0]),
            on_cpu=not self.accelerated,
        )
        vectors = []
        for k, draw in enumerate(draws):
            t = QUAD * quad + k
            # A step that is thrown away still needs a valid time: its NaN would reach a gradient.
            valid_t = jnp.clip(t, start, stop - 1)
            is_valid = t == valid_t
            stepped = step_paths(valid_t.astype(dynamics.dtype), carry.iterate, draw)
            stepped, collected = products.split_vectors(stepped)
            vectors.append(collected)
            added = carry.add(_select_iterate(is_valid, stepped, carry.iterate))
            carry = Carry(
                added.iterate,
                jnp.where(is_valid, added.deviation_sum, carry.deviation_sum),
                jnp.where(is_valid, added.error_sum, carry.error_sum),
            )
        return carry, vectors


def _select_iterate(is_valid: Array, stepped: Iterate, before: Iterate) -> Iterate:
    """Return `stepped` if the step is valid, and otherwise `before`."""
    new, structure = jax.tree.flatten(stepped)
    old = jax.tree.leaves(before)
    # Only what the step has changed is written again.
    changed = {k: jnp.where(is_valid, x, old[k]) for k, x in enumerate(new) if x is not old[k]}
    # A matrix is left out, so that XLA can add all four steps' terms to it in one pass. A stack of
    # copies is not such a sum: the next step reads it.
    nodes = jax.tree.leaves(before, is_leaf=lambda node: isinstance(node, Copy))
    is_copy = [isinstance(node, Copy) for node in nodes for _ in jax.tree.leaves(node)]
    changed |= compute_together({k: x for k, x in changed.items() if x.ndim < 3 or is_copy[k]})
    return jax.tree.unflatten(structure, [changed.get(k, x) for k, x in enumerate(old)])
