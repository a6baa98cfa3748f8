"""The intervals that need only the iterates: random scaling and batch means. Both are O(p)."""

from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from ...core.arrays import Array, namespace
from ...core.sums import Sum
from ..baselines import BatchMeans, PartialSums, RandomScaling, batch_means_error
from ..statistic import Move, Observation, Segment
from .estimator import Estimator, Interval

_LEVELS = 6  # so that the shortest batches number from 2⁵ to 2⁶
_DOUBLINGS = (2 ** np.arange(_LEVELS, 31)).astype(np.uint32)
# Student's quantile is nearly linear in 1 / df beyond the whole numbers here.
_FREEDOMS = np.array([np.inf, 1024, 256, 128, *range(64, 0, -1)])


class _Scaling(NamedTuple):
    closed: RandomScaling  # of the segments that have ended
    open: PartialSums
    origin: Array  # the time before the first that is averaged


class Scaling(Estimator):
    """Random scaling (Lee, Liao, Seo and Shin, 2022)."""

    quantile: Array

    def init(self, theta: Array) -> _Scaling:
        zeros = jnp.zeros_like(theta)
        return _Scaling(RandomScaling.empty(len(theta)), PartialSums(zeros, zeros, zeros), zeros[0])

    def track(self, online: _Scaling, move: Move) -> _Scaling:
        gap, position = move.deviation - online.closed.mean.value, move.step.t - online.origin
        return online._replace(open=online.open.add(gap, position))

    def fold(self, online: _Scaling, segment: Segment) -> _Scaling:
        count, sums = segment.count.astype(segment.t.dtype), jax.tree.map(segment.kept, online.open)
        # These sums are about the mean's value alone, so what that has lost comes in with them.
        closed = online.closed._replace(mean=Sum.of(online.closed.mean.value)).extend(count, sums)
        origin = jnp.where(segment.averaged > 0, online.origin, segment.t)
        return _Scaling(closed, jax.tree.map(jnp.zeros_like, sums), origin)

    def intervals(self, online: _Scaling, path: Observation) -> dict[str, Interval]:
        radius = self.quantile * online.closed.scale()
        return {"random_scaling": Interval(path.mean_deviation, radius, path.averaged > 1)}


class Batching(Estimator):
    """Batch means. A segment ends with each batch, so a step does nothing for them.

    With no `size` there are 32 to 64 batches, as in `fit`. The next five sizes are then kept too,
    and each takes over in its turn.
    """

    quantiles: Array  # Student's, at `_FREEDOMS`
    size: int | None = eqx.field(static=True)

    @classmethod
    def of(cls, level: float, size: int | None) -> "Batching":
        return cls(special.stdtrit(_FREEDOMS, (1 + level) / 2), size)

    def next_end(self, t: Array, burn_in: Array) -> Array:
        xp = namespace((t, burn_in))
        averaged = xp.maximum(t, burn_in) - burn_in
        size = self.size or 1 << xp.sum(averaged >= _DOUBLINGS, dtype=np.uint32)
        return burn_in + (averaged // size + 1) * size

    def init(self, theta: Array) -> BatchMeans:
        sizes = np.array([self.size] if self.size else 2 ** np.arange(_LEVELS), np.int32)
        return jax.vmap(partial(BatchMeans.of_size, jnp.zeros_like(theta)))(sizes)

    def fold(self, online: BatchMeans, segment: Segment) -> BatchMeans:
        count = segment.count.astype(jnp.int32)
        if self.size is None:
            full = (online.batches[0] == 2**_LEVELS) & (count > 0)
            online = jax.tree.map(partial(jnp.where, full), _doubled(online), online)
        total = segment.kept(segment.deviation_sum)
        mean = total / jnp.maximum(count, 1).astype(total.dtype)
        return jax.vmap(lambda level: level.extend(count, mean))(online)

    def intervals(self, online: BatchMeans, path: Observation) -> dict[str, Interval]:
        batches = jnp.maximum(online.batches[0], 2).astype(path.t.dtype)
        quantile = jnp.interp(
            1 / (batches - 1), (1 / _FREEDOMS).astype(path.t.dtype), self.quantiles
        )
        radius = quantile * batch_means_error(online.squares[0], batches)
        return {"batch_means": Interval(path.mean_deviation, radius, online.batches[0] > 1)}


def _doubled(levels: BatchMeans) -> BatchMeans:
    """Without the shortest batches. The longest, of which there are two, merge into a new size."""
    top = jax.tree.map(lambda x: x[-1], levels)
    merged = top._replace(size=2 * top.size, batches=top.batches // 2, squares=0 * top.squares)
    return jax.tree.map(lambda x, new: jnp.concatenate([x[1:], new[None]]), levels, merged)
