"""One tile of paths, from its start through its save times."""

from functools import partial
from math import isqrt
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..core.arrays import Array, by_row
from ..core.derivatives import bounded_loop
from ..core.jax_internals import equations_of
from . import segments, step
from .random import CHANNEL_START, BlockStream
from .results import Log, SaveAt, observe
from .scan import Scan
from .state import Backend, Dynamics, Paths

_MOST_OBSERVED = 2**10  # numbers for each path in one array, over all the times observed together


class Tile(NamedTuple):
    """Paths at time t. The first `count` are real, and `saved` rows of the log are complete."""

    paths: Paths
    count: Array
    t: Array
    saved: Array
    log: Log


@partial(jax.jit, static_argnames="room")
def start_paths(dynamics: Dynamics, index: Array, burn_in: Array, room: int) -> Paths:
    """The paths with these indices, at t = 1."""
    stream = BlockStream(dynamics.key, jnp.uint32(0), index)
    iterate = jax.vmap(partial(step.first, dynamics), -1, -1)(
        dynamics.oracle.draws(stream)[0],
        stream.keys(CHANNEL_START)[0],
        stream.normal(CHANNEL_START, dynamics.p)[0],
    )
    return with_room(dynamics, segments.begun(dynamics.statistics, index, iterate, burn_in), room)


def with_room(dynamics: Dynamics, paths: Paths, room: int) -> Paths:
    """Make room for more steps, in an error whose state grows."""
    if not room:
        return paths
    grown = jax.vmap(partial(dynamics.oracle.reserve, steps=room), -1, -1)(paths.iterate.oracle)
    return paths._replace(iterate=paths.iterate._replace(oracle=grown))


@jax.jit
def blank_log(dynamics: Dynamics, save_at: SaveAt, paths: Paths) -> Log:
    row = jax.eval_shape(partial(observe, dynamics), save_at, paths, 1, save_at.burn_in)
    return jax.tree.map(lambda x: jnp.zeros((len(save_at.times), *x.shape), x.dtype), row)


def run_until(
    dynamics: Dynamics, backend: Backend, save_at: SaveAt, tile: Tile, until: Array
) -> Tile:
    """Run to the time `until`, which is the last save time at most."""

    def unfinished(tile: Tile) -> Array:
        due = (tile.t < until) | (tile.t == save_at.times[tile.saved])
        return due & (tile.saved < len(save_at.times))

    # On a CPU, an axis of one save time would make observing much slower.
    advance = _to_next_save if backend.most_stops == 1 else _through_next_saves
    return lax.while_loop(unfinished, partial(advance, dynamics, backend, save_at, until), tile)


def _to_next_save(
    dynamics: Dynamics, backend: Backend, save_at: SaveAt, until: Array, tile: Tile
) -> Tile:
    """The tile after one call of the back end, which goes no further than the next save time."""
    stop = jnp.minimum(until, save_at.times[tile.saved])
    stacked = backend.advance(dynamics, tile.paths, tile.t, stop[None], save_at.burn_in)
    paths, t = jax.tree.map(lambda x: x[0], stacked)
    row = observe(dynamics, save_at, paths, tile.count, t)
    return _logged(save_at, tile._replace(paths=paths, t=t), row)


def _through_next_saves(
    dynamics: Dynamics, backend: Backend, save_at: SaveAt, until: Array, tile: Tile
) -> Tile:
    """The tile after one call of the back end, which may pass several save times."""
    width = _count_stops(dynamics, backend, save_at, tile)
    # Near the log's end, this window of rows begins with some that are complete already.
    first = jnp.minimum(tile.saved, len(save_at.times) - width)
    due = lax.dynamic_slice_in_dim(save_at.times, first, width, allow_negative_indices=False)
    stops = jnp.clip(due, tile.t, until)
    stacked, reached = backend.advance(dynamics, tile.paths, tile.t, stops, save_at.burn_in)
    is_new = (reached == due) & (first + jnp.arange(width, dtype=jnp.int32) >= tile.saved)

    def record(log: Log) -> Log:
        observe_each = jax.vmap(partial(observe, dynamics, save_at), (0, None, 0))
        rows = observe_each(stacked, tile.count, reached)
        return jax.tree.map(partial(_write_rows, first, is_new), log, rows)

    # Most launches of a long run reach no save time.
    saved = tile.saved + is_new.sum(dtype=jnp.int32)
    log = lax.cond(saved > tile.saved, record, lambda log: log, tile.log)
    # The indices are left as they were, which spares a copy.
    paths = jax.tree.map(lambda x: x[-1], stacked)._replace(index=tile.paths.index)
    return Tile(paths, tile.count, reached[-1], saved, log)


def _count_stops(dynamics: Dynamics, backend: Backend, save_at: SaveAt, tile: Tile) -> int:
    """How many save times to run through at once, and then to observe together."""
    # A user's statistic may be wide, such as a loss on each row of a test set.
    trace = jax.make_jaxpr(partial(observe, dynamics))(save_at, tile.paths, tile.count, tile.t)
    arrays = [x.aval for equation in equations_of(trace.jaxpr) for x in equation.outvars]
    widest = max(getattr(array, "size", 0) for array in arrays)
    affordable = max(_MOST_OBSERVED * len(tile.paths.index) // widest, 1)
    return min(affordable, backend.most_stops, len(save_at.times))


def _write_rows(first: Array, is_new: Array, rows: Array, new: Array) -> Array:
    """`rows`, with those of `new` from row `first` on, wherever `is_new`."""
    old = lax.dynamic_slice_in_dim(rows, first, len(new), allow_negative_indices=False)
    window = jnp.where(by_row(is_new, new), new, old)
    return lax.dynamic_update_slice_in_dim(rows, window, first, 0, allow_negative_indices=False)


def run_reversibly(dynamics: Dynamics, scan: Scan, save_at: SaveAt, tile: Tile, count: int) -> Tile:
    """Run `count` segments. Reverse mode stores 2 √count tiles, and recomputes the rest."""
    steps = partial(scan.steps, dynamics, tile.paths.index, reversible=True)
    width = isqrt(count - 1) + 1

    @partial(jax.checkpoint, prevent_cse=False)
    def segment(_: Array, tile: Tile) -> Tile:
        due = save_at.times[tile.saved]
        paths, t = segments.one_segment(
            dynamics.statistics, steps, tile.paths, tile.t, due, save_at.burn_in
        )
        row = lax.cond(
            t == due,
            lambda: observe(dynamics, save_at, paths, tile.count, t),
            lambda: jax.tree.map(lambda rows: jnp.zeros_like(rows[0]), tile.log),
        )
        return _logged(save_at, tile._replace(paths=paths, t=t), row)

    @partial(jax.checkpoint, prevent_cse=False)
    def several(tile: Tile, first: Array) -> tuple[Tile, None]:
        return bounded_loop(segment, tile, count - first, width), None

    return lax.scan(several, tile, jnp.arange(0, count, width, dtype=jnp.uint32))[0]


def _logged(save_at: SaveAt, tile: Tile, row: Log) -> Tile:
    """Write the next row. Before its save time it is a draft, which a later one replaces."""
    log = jax.tree.map(lambda rows, new: rows.at[tile.saved].set(new), tile.log, row)
    complete = tile.t == save_at.times[tile.saved]
    return tile._replace(saved=tile.saved + complete.astype(jnp.int32), log=log)
