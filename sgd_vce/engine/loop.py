"""The time loop over one tile of paths.

Steps come in blocks of four, which share their generator calls, and blocks come in legs. A leg ends
at a multiple of LEG, at a few early times, at a save time or at the end of the burn-in. It adds up
its own iterates in plain arithmetic and folds that short sum into the compensated totals. On an
accelerator, `laps` takes a leg's blocks many at a time.
"""

from collections.abc import Callable
from functools import partial
from math import isqrt
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array, Tree
from ..core.sums import Sum
from . import laps, update
from .divergence import escaped
from .fusion import in_one_pass
from .random.stream import BLOCK, CHANNEL_START, BlockStream, count_blocks
from .records import Log, Recorder
from .state import Dynamics, Paths

LEG = 256
_EARLY_STOPS = (2, 5, 10, 20, 50, 100, 200)  # They catch first steps that overshoot.


class Course(eqx.Module):
    """Where a run stops to record. The last save time is its end."""

    save_at: Array
    burn_in: Array
    recorder: Recorder
    accelerated: bool = eqx.field(static=True)


class Tile(NamedTuple):
    """Paths at time t. The first `count` are real, and `saved` rows of the log are complete."""

    paths: Paths
    count: Array
    t: Array
    saved: Array
    log: Log


def count_legs(start: int, save_at: np.ndarray, burn_in: int) -> int:
    """The legs from `start` to the last save time. Saving at `start` is a leg of no steps."""
    end = int(save_at[-1])
    stops = set(save_at.tolist()) | {t for t in (burn_in, *_EARLY_STOPS) if start < t < end}
    extra = sum(stop % LEG != 0 or stop == start for stop in stops)
    return end // LEG - start // LEG + extra


@jax.jit
def start_paths(dynamics: Dynamics, index: Array, averaging: Array) -> Paths:
    """The paths with these indices, at t = 1."""
    stream = BlockStream(dynamics.key, jnp.uint32(0), index)
    iterate = jax.vmap(partial(update.first, dynamics), -1, -1)(
        update.draws(dynamics, stream)[0],
        stream.keys(CHANNEL_START)[0],
        stream.normal(CHANNEL_START, dynamics.p)[0],
    )
    deviation, b = iterate.deviation.value, iterate.b
    deviation_sum = Sum.of(jnp.where(averaging, deviation, 0))
    diverged, peak = escaped(deviation, b), _squared_norm(deviation_sum.value)
    return Paths(stream.paths, iterate, deviation_sum, Sum.of(b), diverged, peak)


def _squared_norm(vectors: Array) -> Array:
    return (lax.stop_gradient(vectors) ** 2).sum(axis=0)


@partial(jax.jit, static_argnames="steps")
def reserve(dynamics: Dynamics, paths: Paths, steps: int) -> Paths:
    """Make room for more steps, in an error whose state grows."""
    grow = jax.vmap(partial(dynamics.problem.error.reserve, steps=steps), -1, -1)
    grown = grow(paths.iterate.error_state)
    return paths._replace(iterate=paths.iterate._replace(error_state=grown))


@jax.jit
def blank_log(dynamics: Dynamics, course: Course, paths: Paths) -> Log:
    rows = len(course.save_at)
    row = course.recorder(dynamics, paths, paths.diverged, course.burn_in, course.burn_in)
    return jax.tree.map(lambda x: jnp.zeros((rows, *x.shape), x.dtype), row)


def run_until(dynamics: Dynamics, course: Course, tile: Tile, until: Array) -> Tile:
    """Run whole legs until the time `until` or the end, so that a driver can pace itself."""

    def unfinished(tile: Tile) -> Array:
        due = (tile.t < until) | (tile.t == course.save_at[tile.saved])
        return due & (tile.saved < len(course.save_at))

    def to_next_save(tile: Tile) -> Tile:
        """One record for many legs: XLA:GPU would turn `_leg`'s branch into work at every leg."""
        end = jnp.minimum(until, course.save_at[tile.saved])
        advance = partial(_advanced, dynamics, course, reversible=False)
        tile = lax.while_loop(lambda tile: tile.t < end, advance, tile)
        return _logged(course, tile, _row(dynamics, course, tile))

    leg = partial(_leg, dynamics, course, reversible=False)
    return lax.while_loop(unfinished, to_next_save if course.accelerated else leg, tile)


def scan_legs(dynamics: Dynamics, course: Course, tile: Tile, legs: int) -> Tile:
    """Run a static number of legs. Reverse mode stores 2 √legs tiles and recomputes the rest."""
    leg = jax.checkpoint(partial(_leg, dynamics, course, reversible=True), prevent_cse=False)
    width = isqrt(legs - 1) + 1

    @partial(jax.checkpoint, prevent_cse=False)
    def stretch(tile: Tile, first: Array) -> tuple[Tile, None]:
        return _bounded_loop(lambda _, tile: leg(tile), tile, legs - first, width), None

    return lax.scan(stretch, tile, jnp.arange(0, legs, width, dtype=jnp.uint32))[0]


def _bounded_loop(
    body: Callable[[Array, Tree], Tree], carry: Tree, count: Array, most: int
) -> Tree:
    """`fori_loop(0, count)` as a scan of static length, which reverse mode needs."""

    def maybe(carry: Tree, i: Array) -> tuple[Tree, None]:
        return lax.cond(i < count, body, lambda _, carry: carry, i, carry), None

    # Without the checkpoint, `cond` makes the scan store all of the body's constants each time.
    maybe_again = jax.checkpoint(maybe, prevent_cse=False)
    return lax.scan(maybe_again, carry, jnp.arange(most, dtype=jnp.uint32))[0]


def _leg(dynamics: Dynamics, course: Course, tile: Tile, reversible: bool) -> Tile:
    tile = _advanced(dynamics, course, tile, reversible)
    row = lax.cond(
        tile.t == course.save_at[tile.saved],
        lambda: _row(dynamics, course, tile),
        lambda: jax.tree.map(lambda rows: jnp.zeros_like(rows[0]), tile.log),
    )
    return _logged(course, tile, row)


def _row(dynamics: Dynamics, course: Course, tile: Tile) -> Log:
    included = jnp.arange(len(tile.paths.index)) < tile.count
    return course.recorder(dynamics, tile.paths, included, tile.t, course.burn_in)


def _logged(course: Course, tile: Tile, row: Log) -> Tile:
    """Write the next row. Before its save time it is a draft, which a later one replaces."""
    log = jax.tree.map(lambda rows, new: rows.at[tile.saved].set(new), tile.log, row)
    complete = tile.t == course.save_at[tile.saved]
    return tile._replace(saved=tile.saved + complete.astype(jnp.int32), log=log)


def _advanced(dynamics: Dynamics, course: Course, tile: Tile, reversible: bool) -> Tile:
    """The tile at the end of its next leg."""
    paths, start = tile.paths, tile.t
    stop = jnp.minimum((start // LEG + 1) * LEG, course.save_at[tile.saved])
    averaging = start >= course.burn_in
    for t in course.burn_in, *_EARLY_STOPS:
        stop = jnp.where(start < t, jnp.minimum(stop, t), stop)

    def repeat(body: Callable[[Array, Tree], Tree], carry: Tree, blocks: int) -> Tree:
        """Cover the leg with a body that takes so many blocks."""
        count, most = (count_blocks(start, stop) + blocks - 1) // blocks, LEG // (BLOCK * blocks)
        if reversible:
            return _bounded_loop(body, carry, count, most)
        first = jnp.uint32(0)
        return body(first, carry) if most == 1 else lax.fori_loop(first, count, body, carry)

    zeros = jnp.zeros_like(paths.iterate.b)
    carry = (paths.iterate, zeros, zeros)
    iterate, deviation_sum, error_sum = (
        laps.run(dynamics, paths.index, start, stop, carry, repeat, reversible)
        if course.accelerated
        else repeat(partial(_block, dynamics, paths.index, start, stop), carry, 1)
    )
    paths = Paths(
        paths.index,
        iterate,
        paths.deviation_sum.add(jnp.where(averaging, deviation_sum, 0)),
        paths.error_sum.add(error_sum),
        paths.diverged | escaped(iterate.deviation.value, iterate.b, deviation_sum / LEG),
        jnp.where(averaging, jnp.maximum(paths.peak, _squared_norm(iterate.deviation.value)), 0),
    )
    return tile._replace(paths=paths, t=stop)


def _block(
    dynamics: Dynamics, index: Array, start: Array, stop: Array, offset: Array, carry: tuple
) -> tuple:
    """Take those steps t → t + 1 of one block that have start ≤ t < stop."""
    iterate, deviation_sum, error_sum = carry
    block = start // BLOCK + offset
    step = jax.vmap(partial(update.following, dynamics), (-1, -1, None, -1), -1)
    # `vmap` moves the paths to the front of a sum with a shared vector, so each gets its own θ*.
    minimizers = jnp.broadcast_to(dynamics.minimizer[:, None], iterate.b.shape)
    for k, draw in enumerate(update.draws(dynamics, BlockStream(dynamics.key, block, index))):
        t = BLOCK * block + k
        # A step that is thrown away still needs a valid time: its NaN would reach a gradient.
        valid_t = jnp.clip(t, start, stop - 1)
        stepped = step(minimizers, iterate, valid_t.astype(dynamics.dtype), draw)
        keep = partial(jnp.where, t == valid_t)
        iterate = in_one_pass(jax.tree.map(keep, stepped, iterate))
        deviation_sum += keep(iterate.deviation.value, 0)
        error_sum += keep(iterate.b, 0)
    return iterate, deviation_sum, error_sum
