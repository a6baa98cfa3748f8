"""Time is cut into segments, at whose ends the sums are compensated and divergence is checked.

A segment ends at a multiple of SEGMENT, at a few early times, at a save time, at the end of the
burn-in, or where a statistic asks. These functions serve one path, or many on a last axis.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array
from ..core.sums import Sum
from ..statistics.statistic import Segment, Statistic, Time, find_next_end, fold_all
from .paths_last import map_over_paths
from .state import Iterate, Paths

SEGMENT = 256
_EARLY_ENDS = (2, 5, 10, 20, 50, 100, 200)  # They catch first steps that overshoot.
# A path has diverged beyond this, in both precisions. Its square, summed over a tile, fits float32.
LIMIT = 1e15


class Carry(NamedTuple):
    """An iterate within a segment, with that segment's plain sums."""

    iterate: Iterate
    deviation_sum: jax.Array
    error_sum: jax.Array

    def add(self, iterate: Iterate) -> "Carry":
        """Move on to this iterate, and add it to the sums."""
        deviation_sum = self.deviation_sum + iterate.deviation.value
        return Carry(iterate, deviation_sum, self.error_sum + iterate.oracle.b)


_Steps = Callable[[Carry, Array, Array], Carry]  # takes the steps t → t + 1 with start ≤ t < stop
_Statistics = tuple[Statistic, ...]


def close_first_segment(
    statistics: _Statistics, index: Array, iterate: Iterate, burn_in: Time
) -> Paths:
    """Return the paths at t = 1, which is a segment of its own."""
    deviation, b = iterate.deviation.value, iterate.oracle.b
    averaged = jnp.where(burn_in == 0, deviation, 0)
    return Paths(
        index=index,
        iterate=_fold(statistics, iterate, deviation, jnp.uint32(0), jnp.uint32(1), burn_in),
        deviation_sum=Sum.from_value(averaged),
        error_sum=Sum.from_value(b),
        diverged=_has_escaped(deviation, b),
        peak=_squared_norm(averaged),
    )


def run_segments(
    statistics: _Statistics,
    take_steps: _Steps,
    paths: Paths,
    start: Array,
    stop: Array,
    burn_in: Time,
) -> Paths:
    """Return the paths at `stop`, from those at `start`."""
    paths, _ = lax.while_loop(
        lambda paths_and_t: paths_and_t[1] < stop,
        lambda paths_and_t: run_segment(statistics, take_steps, *paths_and_t, stop, burn_in),
        (paths, start),
    )
    return paths


def run_segment(
    statistics: _Statistics,
    take_steps: _Steps,
    paths: Paths,
    start: Array,
    stop: Array,
    burn_in: Time,
) -> tuple[Paths, jax.Array]:
    """Return the paths at the end of the segment from `start`, and that time, `stop` at most."""
    end = jnp.minimum((start // SEGMENT + 1) * SEGMENT, stop)
    for t in burn_in, *_EARLY_ENDS:
        end = jnp.where(start < t, jnp.minimum(end, t), end)
    asked = find_next_end(statistics, start, burn_in)
    if asked is not None:
        end = jnp.minimum(end, asked)

    zeros = jnp.zeros_like(paths.deviation_sum.value)
    is_averaged = start >= burn_in
    iterate, deviation_sum, error_sum = take_steps(Carry(paths.iterate, zeros, zeros), start, end)
    deviation = iterate.deviation.value
    paths = Paths(
        index=paths.index,
        iterate=_fold(statistics, iterate, deviation_sum, start, end, burn_in),
        deviation_sum=paths.deviation_sum.add(jnp.where(is_averaged, deviation_sum, 0)),
        error_sum=paths.error_sum.add(error_sum),
        # The sum shows a path that went far out within the segment, and came back.
        diverged=paths.diverged
        | _has_escaped(deviation, iterate.oracle.b, deviation_sum / SEGMENT),
        peak=jnp.where(is_averaged, jnp.maximum(paths.peak, _squared_norm(deviation)), 0),
    )
    return paths, end


def count_segments(statistics: _Statistics, start: int, save_at: Array, burn_in: int) -> int:
    """Count the segments from `start` to the last save time."""
    stop = int(save_at[-1])
    ends = set(save_at.tolist()) | {t for t in (burn_in, *_EARLY_ENDS) if start < t < stop}
    asked = find_next_end(statistics, np.uint32(start), np.uint32(burn_in))
    while asked is not None and asked < stop:
        ends.add(int(asked))
        asked = find_next_end(statistics, asked, np.uint32(burn_in))
    # Saving at `start` is a segment of no steps.
    extra = sum(end % SEGMENT != 0 or end == start for end in ends)
    return stop // SEGMENT - start // SEGMENT + extra


def find_segment_end(t: float, after: int, stop: int) -> int:
    """Return a time near t, and past `after`, at which a pause does not change the rounding."""
    return min(max(int(t) // SEGMENT, after // SEGMENT + 1) * SEGMENT, stop)


def _fold(
    statistics: _Statistics,
    iterate: Iterate,
    deviation_sum: Array,
    start: Array,
    stop: Array,
    burn_in: Time,
) -> Iterate:
    """Tell the statistics that the segment start < t ≤ stop has ended."""
    averaged_before = jnp.maximum(start, burn_in) - burn_in
    averaged = jnp.maximum(stop, burn_in) - burn_in

    def fold(online_stats: tuple, deviation_sum: jax.Array) -> tuple:
        t = jnp.astype(stop, deviation_sum.dtype)
        segment = Segment(t, averaged - averaged_before, averaged, deviation_sum)
        return fold_all(statistics, online_stats, segment)

    per_path: tuple = iterate.online_stats, deviation_sum
    is_one_path = deviation_sum.ndim == 1  # as in a thread of the kernel
    fold_paths = fold if is_one_path else map_over_paths(fold, (), per_path, on_cpu=False)
    return iterate._replace(online_stats=fold_paths(*per_path))


def _has_escaped(*vectors: Array) -> Array:
    """Return, for each path, whether any entry is beyond the limit or NaN."""
    return ~jnp.all(jnp.stack([jnp.abs(vector) < LIMIT for vector in vectors]), axis=(0, 1))


def _squared_norm(vectors: Array) -> Array:
    return (lax.stop_gradient(vectors) ** 2).sum(axis=0)
