"""The back end for an NVIDIA card: a thread keeps one path in registers, from step to step."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ....core.arrays import Array, PyTree
from ... import step
from ...oracles.oracle import Draw
from ...random.stream import BLOCK, BlockStream
from ...segments import SEGMENT, Carry, all_segments
from ...state import Dynamics, Paths
from ..backend import Backend
from .limits import MOST_ENTRIES, require_at_most
from .table import hoisted
from .threads import per_thread

_TABLE_ENTRIES, _MOST_SEGMENTS = 2**15, 64  # for one cell, and in one launch
_ENTRIES_A_PATH = 16


class Kernel(Backend):
    name = "kernel"
    most_stops = 16  # It covers the default save times in the first table.
    table_entries: int = eqx.field(default=_TABLE_ENTRIES, static=True)

    @classmethod
    def for_any_batch(cls, paths: int) -> "Kernel":
        """A caller's `vmap` multiplies the table, so keep it near the size of the paths' state."""
        return cls(min(_ENTRIES_A_PATH * paths, _TABLE_ENTRIES))

    def advance(
        self, dynamics: Dynamics, paths: Paths, start: Array, stops: Array, burn_in: Array
    ) -> tuple[Paths, Array]:
        """One launch, which halts where its table of the functions of time ends."""

        def draws(block: Array, index: Array) -> list[Draw]:
            stream = BlockStream(dynamics.key, block, index[None], approximate=True)
            return jax.tree.map(itemgetter((..., 0)), dynamics.oracle.draws(stream))

        path, t = jax.tree.map(itemgetter((..., 0)), paths), jnp.ones((), dynamics.dtype)
        draw = jax.eval_shape(draws, start, path.index)[0]
        row_at, following, width = hoisted(partial(step.following, dynamics), t, path.iterate, draw)
        require_at_most(MOST_ENTRIES, width, "a function of time takes {} numbers")
        segments = self.table_entries // (SEGMENT * width)
        span = SEGMENT * int(np.clip(segments, 1, _MOST_SEGMENTS))

        origin = start // SEGMENT * SEGMENT
        stops = jnp.minimum(stops, origin + span)
        # The rows that no step reads still get a time within the run.
        last = jnp.maximum(start, stops[-1] - 1)
        times = jnp.clip(origin + jnp.arange(span, dtype=jnp.uint32), start, last)
        table = jax.vmap(jax.vmap(row_at))(times.astype(t.dtype).reshape(-1, BLOCK))

        def take(carry: Carry, row: list[Array], draw: Draw) -> Carry:
            return carry.then(following(row, carry.iterate, draw))

        def thread(_: PyTree, path: Paths) -> Paths:
            def block_at(block: Array) -> list[tuple]:
                rows = jax.tree.map(partial(_row, block - origin // BLOCK), table)
                each = [jax.tree.map(itemgetter(k), rows) for k in range(BLOCK)]
                return list(zip(each, draws(block, path.index), strict=True))

            def run_to(now: tuple[Paths, Array], stop: Array) -> tuple[tuple[Paths, Array], Paths]:
                path, t = now
                steps = partial(_steps, block_at, take)
                path = all_segments(dynamics.statistics, steps, path, t, stop, burn_in)
                return (path, stop), path

            # The writer stores each stop's path in memory as soon as the thread gets there.
            return lax.scan(run_to, (path, start), stops)[1]

        shared: PyTree = None  # The closure brings the table and the problem.
        return per_thread(thread, shared, paths), stops


def _row(k: Array, column: Array) -> Array:
    return lax.dynamic_index_in_dim(column, k, keepdims=False, allow_negative_indices=False)


def _steps(block_at: Callable, take: Callable, carry: Carry, start: Array, stop: Array) -> Carry:
    """Whole blocks run in a loop with no tests in it, and the steps around them one by one."""

    def whole_block(block: Array, carry: Carry) -> Carry:
        for row, draw in block_at(block):
            carry = take(carry, row, draw)
        return carry

    def one_step(t: Array, carry: Carry) -> Carry:
        choices = [lambda given=given: given for given in block_at(t // BLOCK)]
        return take(carry, *lax.switch((t % BLOCK).astype(jnp.int32), choices))

    def onward(now: tuple[Array, Carry]) -> tuple[Array, Carry]:
        """Single steps up to the next block or to `stop`, and then all the whole blocks."""
        t, carry = now
        ragged = jnp.where(stop - t < BLOCK, stop, (t + BLOCK - 1) // BLOCK * BLOCK)
        carry = lax.fori_loop(t, ragged, one_step, carry)
        carry = lax.fori_loop(ragged // BLOCK, stop // BLOCK, whole_block, carry)
        return jnp.maximum(ragged, stop // BLOCK * BLOCK), carry

    return lax.while_loop(lambda now: now[0] < stop, onward, (start, carry))[1]
