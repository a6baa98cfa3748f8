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
    table_entries: int = eqx.field(default=_TABLE_ENTRIES, static=True)

    @classmethod
    def for_any_batch(cls, paths: int) -> "Kernel":
        """A caller's `vmap` multiplies the table, so keep it near the size of the paths' state."""
        return cls(min(_ENTRIES_A_PATH * paths, _TABLE_ENTRIES))

    def advance(
        self, dynamics: Dynamics, paths: Paths, start: Array, stop: Array, burn_in: Array
    ) -> Paths:
        def draws(block: Array, index: Array) -> list[Draw]:
            stream = BlockStream(dynamics.key, block, index[None], approximate=True)
            return jax.tree.map(itemgetter((..., 0)), dynamics.oracle.draws(stream))

        path, t = jax.tree.map(itemgetter((..., 0)), paths), jnp.ones((), dynamics.dtype)
        draw = jax.eval_shape(draws, start, path.index)[0]
        row_at, following, width = hoisted(partial(step.following, dynamics), t, path.iterate, draw)
        require_at_most(MOST_ENTRIES, width, "a function of time takes {} numbers")
        segments = self.table_entries // (SEGMENT * width)
        span = SEGMENT * int(np.clip(segments, 1, _MOST_SEGMENTS))

        def launch(now: tuple[Paths, Array]) -> tuple[Paths, Array]:
            paths, start = now
            origin = start // SEGMENT * SEGMENT
            end = jnp.minimum(origin + span, stop)
            times = jnp.clip(origin + jnp.arange(span, dtype=jnp.uint32), start, end - 1)
            table = jax.vmap(jax.vmap(row_at))(times.astype(t.dtype).reshape(-1, BLOCK))

            def thread(_: PyTree, path: Paths) -> Paths:
                def block_at(block: Array) -> list[tuple]:
                    rows = jax.tree.map(partial(_row, block - origin // BLOCK), table)
                    each = [jax.tree.map(itemgetter(k), rows) for k in range(BLOCK)]
                    return list(zip(each, draws(block, path.index), strict=True))

                def take(carry: Carry, row: list[Array], draw: Draw) -> Carry:
                    return carry.then(following(row, carry.iterate, draw))

                steps = partial(_steps, block_at, take)
                return all_segments(dynamics.statistics, steps, path, start, end, burn_in)

            shared: PyTree = None  # The closure brings the table and the problem.
            return per_thread(thread, shared, paths), end

        return lax.while_loop(lambda now: now[1] < stop, launch, (paths, start))[0]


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
