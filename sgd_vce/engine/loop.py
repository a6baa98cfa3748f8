"""One tile of paths, from its start through its save times."""

from functools import partial
from math import isqrt
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..core.arrays import Array
from ..core.loops import bounded_loop
from . import segments, step
from .backends.backend import Backend
from .backends.scan import Scan
from .random.stream import CHANNEL_START, BlockStream
from .records import Log, SaveAt, observe
from .state import Dynamics, Paths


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
    row = jax.eval_shape(observe, dynamics, save_at, paths, 1, save_at.burn_in)
    return jax.tree.map(lambda x: jnp.zeros((len(save_at.times), *x.shape), x.dtype), row)


def run_until(
    dynamics: Dynamics, backend: Backend, save_at: SaveAt, tile: Tile, until: Array
) -> Tile:
    """Run to the time `until`, which is the last save time at most."""

    def unfinished(tile: Tile) -> Array:
        due = (tile.t < until) | (tile.t == save_at.times[tile.saved])
        return due & (tile.saved < len(save_at.times))

    def to_next_save(tile: Tile) -> Tile:
        stop = jnp.minimum(until, save_at.times[tile.saved])
        paths = backend.advance(dynamics, tile.paths, tile.t, stop, save_at.burn_in)
        row = observe(dynamics, save_at, paths, tile.count, stop)
        return _logged(save_at, tile._replace(paths=paths, t=stop), row)

    return lax.while_loop(unfinished, to_next_save, tile)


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
