"""Take one tile of paths from its start through its save times, inside a compiled program."""

from functools import partial
from math import isqrt
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..core.arrays import Array, PyTree, align_with_rows
from ..core.derivatives import run_bounded_loop
from . import segments, step
from .kernel import Kernel
from .oracles import OracleState
from .paths_last import list_arrays
from .random import CHANNEL_START, QuadStream
from .results import Log, SaveAt, observe
from .scan import Scan
from .state import Dynamics, Paths

# A back end decides how the steps are executed, and never what they are. Each has
#
#     advance(dynamics, paths, start, stops, burn_in)
#
# which takes the paths from time `start` through `stops`. Those never decrease, and number
# `most_stops` at most. It returns the paths at each stop, stacked on a leading axis, and the times
# that they reached. It may halt early, at the end of a segment. It then gives that time, and those
# paths, for all the later stops.
Backend = Scan | Kernel

_MOST_OBSERVED = 2**10  # numbers for each path in one array, over all the times observed together


class Choice(NamedTuple):
    """The back end that takes a run, and why."""

    backend: Backend
    reason: str


class Tile(NamedTuple):
    """Paths that are stepped together, with what has been recorded of them."""

    paths: Paths
    real: jax.Array  # how many of the paths count. The others only fill the tile.
    t: jax.Array
    saved: jax.Array  # how many rows of the log are complete
    log: Log


@partial(jax.jit, static_argnames="room")
def start_paths(dynamics: Dynamics, index: Array, burn_in: Array, room: int) -> Paths:
    """Return the paths with these indices, at t = 1."""
    stream = QuadStream(dynamics.key, jnp.uint32(0), index)
    # No step ends at t = 1, so the first of the quad's four times is free for the start.
    iterate = jax.vmap(partial(step.start_iterate, dynamics), -1, -1)(
        dynamics.draws(stream)[0],
        stream.keys(CHANNEL_START)[0],
        stream.normal(CHANNEL_START, dynamics.p)[0],
    )
    paths = segments.close_first_segment(dynamics.statistics, index, iterate, burn_in)
    return reserve_room(dynamics, paths, room)


def reserve_room(dynamics: Dynamics, paths: Paths, room: int) -> Paths:
    """Make room for more steps, in an error whose state grows."""
    if not room:
        return paths
    reserve = jax.vmap(partial(dynamics.oracle.reserve, steps=room), -1, -1)

    def reserve_for_copies(node: PyTree) -> PyTree:
        return jax.vmap(reserve)(node) if isinstance(node, OracleState) else node

    iterate = paths.iterate
    online_stats = jax.tree.map(
        reserve_for_copies, iterate.online_stats, is_leaf=lambda x: isinstance(x, OracleState)
    )
    grown = iterate._replace(oracle=reserve(iterate.oracle), online_stats=online_stats)
    return paths._replace(iterate=grown)


@jax.jit
def make_blank_log(dynamics: Dynamics, save_at: SaveAt, paths: Paths) -> Log:
    """Return a log of zeros, with a row for each save time."""
    row = jax.eval_shape(partial(observe, dynamics), save_at, paths, 1, save_at.burn_in)
    return jax.tree.map(lambda x: jnp.zeros((len(save_at.times), *x.shape), x.dtype), row)


def run_until(
    dynamics: Dynamics, backend: Backend, save_at: SaveAt, tile: Tile, until: Array
) -> Tile:
    """Run to the time `until`, which is the last save time at most."""

    def is_unfinished(tile: Tile) -> Array:
        # A tile that starts at a save time has that row to write, even if it takes no step.
        has_work = (tile.t < until) | (tile.t == save_at.times[tile.saved])
        return has_work & (tile.saved < len(save_at.times))

    # On a CPU, an axis of one save time would make observing much slower.
    advance = _run_to_next_save if backend.most_stops == 1 else _run_through_saves
    return lax.while_loop(is_unfinished, partial(advance, dynamics, backend, save_at, until), tile)


def _run_to_next_save(
    dynamics: Dynamics, backend: Backend, save_at: SaveAt, until: Array, tile: Tile
) -> Tile:
    """Call the back end once, and go no further than the next save time."""
    stop = jnp.minimum(until, save_at.times[tile.saved])
    stacked = backend.advance(dynamics, tile.paths, tile.t, stop[None], save_at.burn_in)
    paths, t = jax.tree.map(lambda x: x[0], stacked)
    return _write_next_row(dynamics, save_at, tile._replace(paths=paths, t=t))


def _run_through_saves(
    dynamics: Dynamics, backend: Backend, save_at: SaveAt, until: Array, tile: Tile
) -> Tile:
    """Call the back end once, and record all the save times that it passes."""
    width = _count_stops(dynamics, backend, save_at, tile)
    # Near the log's end, this window of rows begins with some that are complete already.
    first = jnp.minimum(tile.saved, len(save_at.times) - width)
    due = lax.dynamic_slice_in_dim(save_at.times, first, width, allow_negative_indices=False)
    stops = jnp.clip(due, tile.t, until)
    stacked, reached = backend.advance(dynamics, tile.paths, tile.t, stops, save_at.burn_in)
    is_new = (reached == due) & (first + jnp.arange(width, dtype=jnp.int32) >= tile.saved)

    def record(log: Log) -> Log:
        observe_stops = jax.vmap(partial(observe, dynamics, save_at), (0, None, 0))
        rows = observe_stops(stacked, tile.real, reached)
        return jax.tree.map(partial(_write_rows, first, is_new), log, rows)

    # Most launches of a long run reach no save time.
    saved = tile.saved + is_new.sum(dtype=jnp.int32)
    log = lax.cond(saved > tile.saved, record, lambda log: log, tile.log)
    # The indices are left as they were, which spares a copy.
    paths = jax.tree.map(lambda x: x[-1], stacked)._replace(index=tile.paths.index)
    return tile._replace(paths=paths, t=reached[-1], saved=saved, log=log)


def _count_stops(dynamics: Dynamics, backend: Backend, save_at: SaveAt, tile: Tile) -> int:
    """Return how many save times to run through at once, and then to observe together."""
    # A user's statistic may be wide, such as a loss on each row of a test set.
    trace = jax.make_jaxpr(partial(observe, dynamics))(save_at, tile.paths, tile.real, tile.t)
    widest = max(array.size for array in list_arrays(trace.jaxpr))
    affordable = max(_MOST_OBSERVED * len(tile.paths.index) // widest, 1)
    return min(affordable, backend.most_stops, len(save_at.times))


def _write_rows(first: Array, is_new: Array, rows: Array, new: Array) -> Array:
    """Return `rows`, with those of `new` from row `first` on, wherever `is_new`."""
    old = lax.dynamic_slice_in_dim(rows, first, len(new), allow_negative_indices=False)
    window = jnp.where(align_with_rows(is_new, new), new, old)
    return lax.dynamic_update_slice_in_dim(rows, window, first, 0, allow_negative_indices=False)


def run_reversibly(dynamics: Dynamics, scan: Scan, save_at: SaveAt, tile: Tile, count: int) -> Tile:
    """Run `count` segments. Reverse mode stores 2 √count tiles, and recomputes the rest."""
    take_steps = partial(scan.take_steps, dynamics, tile.paths.index, reversible=True)
    group_size = isqrt(count - 1) + 1

    @partial(jax.checkpoint, prevent_cse=False)
    def take_segment(_: Array, tile: Tile) -> Tile:
        due = save_at.times[tile.saved]
        paths, t = segments.run_segment(
            dynamics.statistics, take_steps, tile.paths, tile.t, due, save_at.burn_in
        )
        return _write_next_row(dynamics, save_at, tile._replace(paths=paths, t=t))

    @partial(jax.checkpoint, prevent_cse=False)
    def take_group(tile: Tile, first: Array) -> tuple[Tile, None]:
        return run_bounded_loop(take_segment, tile, count - first, group_size), None

    return lax.scan(take_group, tile, jnp.arange(0, count, group_size, dtype=jnp.uint32))[0]


def _write_next_row(dynamics: Dynamics, save_at: SaveAt, tile: Tile) -> Tile:
    """Write the next row. Before its save time it is zeros, which a later one replaces."""
    is_complete = tile.t == save_at.times[tile.saved]
    row = lax.cond(
        is_complete,
        lambda: observe(dynamics, save_at, tile.paths, tile.real, tile.t),
        lambda: jax.tree.map(lambda rows: jnp.zeros_like(rows[0]), tile.log),
    )
    log = jax.tree.map(lambda rows, new: rows.at[tile.saved].set(new), tile.log, row)
    return tile._replace(saved=tile.saved + is_complete.astype(jnp.int32), log=log)
