"""Time is cut into segments, at whose ends the sums are compensated and divergence is checked.

A segment ends at a multiple of SEGMENT, at a few early times, at a save time, at the end of the
burn-in, or where a statistic asks. These functions serve one path, or many on a last axis.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array
from ..core.sums import Sum
from ..statistics.statistic import Segment, Statistic
from .paths_last import for_each_path
from .state import Iterate, Paths

SEGMENT = 256
_EARLY_ENDS = (2, 5, 10, 20, 50, 100, 200)  # They catch first steps that overshoot.
LIMIT = 1e15  # for both precisions. Its square, summed over a tile, still fits in float32.


class Carry(NamedTuple):
    """An iterate within a segment, with that segment's plain sums."""

    iterate: Iterate
    deviation_sum: Array
    error_sum: Array

    def then(self, iterate: Iterate) -> "Carry":
        sums = self.deviation_sum + iterate.deviation.value, self.error_sum + iterate.oracle.b
        return Carry(iterate, *sums)


Steps = Callable[[Carry, Array, Array], Carry]  # takes the steps t → t + 1 with start ≤ t < stop
Statistics = tuple[Statistic, ...]


def begun(statistics: Statistics, index: Array, iterate: Iterate, burn_in: Array) -> Paths:
    """The paths at t = 1."""
    deviation, b = iterate.deviation.value, iterate.oracle.b
    averaged = jnp.where(burn_in == 0, deviation, 0)
    sums = Sum.of(averaged), Sum.of(b)
    iterate = _folded(statistics, iterate, deviation, jnp.uint32(0), jnp.uint32(1), burn_in)
    return Paths(index, iterate, *sums, _escaped(deviation, b), _squared_norm(averaged))


def one_segment(
    statistics: Statistics, steps: Steps, paths: Paths, start: Array, stop: Array, burn_in: Array
) -> tuple[Paths, Array]:
    """The paths at the end of the segment from `start`, and that time, which is `stop` at most."""
    stop = jnp.minimum((start // SEGMENT + 1) * SEGMENT, stop)
    for t in burn_in, *_EARLY_ENDS:
        stop = jnp.where(start < t, jnp.minimum(stop, t), stop)
    for statistic in statistics:
        end = statistic.next_end(start, burn_in)
        if end is not None:
            stop = jnp.minimum(stop, end)
    zeros, averaging = jnp.zeros_like(paths.deviation_sum.value), start >= burn_in
    iterate, deviation_sum, error_sum = steps(Carry(paths.iterate, zeros, zeros), start, stop)
    deviation = iterate.deviation.value
    paths = Paths(
        paths.index,
        _folded(statistics, iterate, deviation_sum, start, stop, burn_in),
        paths.deviation_sum.add(jnp.where(averaging, deviation_sum, 0)),
        paths.error_sum.add(error_sum),
        paths.diverged | _escaped(deviation, iterate.oracle.b, deviation_sum / SEGMENT),
        jnp.where(averaging, jnp.maximum(paths.peak, _squared_norm(deviation)), 0),
    )
    return paths, stop


def all_segments(
    statistics: Statistics, steps: Steps, paths: Paths, start: Array, stop: Array, burn_in: Array
) -> Paths:
    return lax.while_loop(
        lambda now: now[1] < stop,
        lambda now: one_segment(statistics, steps, *now, stop, burn_in),
        (paths, start),
    )[0]


def count_segments(statistics: Statistics, start: int, save_at: np.ndarray, burn_in: int) -> int:
    """From `start` to the last save time. Saving at `start` is a segment of no steps."""
    stop = int(save_at[-1])
    ends = set(save_at.tolist()) | {t for t in (burn_in, *_EARLY_ENDS) if start < t < stop}
    for statistic in statistics:
        end = statistic.next_end(np.uint32(start), np.uint32(burn_in))
        while end is not None and end < stop:
            ends.add(int(end))
            end = statistic.next_end(end, np.uint32(burn_in))
    extra = sum(end % SEGMENT != 0 or end == start for end in ends)
    return stop // SEGMENT - start // SEGMENT + extra


def segment_end_near(t: float, after: int, stop: int) -> int:
    """A time at which a run can pause with no change to its rounding."""
    return min(max(int(t) // SEGMENT, after // SEGMENT + 1) * SEGMENT, stop)


def _folded(
    statistics: Statistics,
    iterate: Iterate,
    total: Array,
    start: Array,
    stop: Array,
    burn_in: Array,
) -> Iterate:
    """Tell the statistics that the segment start < t ≤ stop has ended."""
    before, averaged = (jnp.maximum(t, burn_in) - burn_in for t in (start, stop))

    def fold(online_stats: tuple, total: Array) -> tuple:
        segment = Segment(stop.astype(total.dtype), averaged - before, averaged, total)
        return tuple(x.fold(own, segment) for x, own in zip(statistics, online_stats, strict=True))

    own = iterate.online_stats, total
    each_path = fold if total.ndim == 1 else for_each_path(fold, (), own, on_cpu=False)
    return iterate._replace(online_stats=each_path(*own))


def _escaped(*vectors: Array) -> Array:
    return ~jnp.all(jnp.stack([abs(vector) < LIMIT for vector in vectors]), axis=(0, 1))


def _squared_norm(vectors: Array) -> Array:
    return (lax.stop_gradient(vectors) ** 2).sum(axis=0)
