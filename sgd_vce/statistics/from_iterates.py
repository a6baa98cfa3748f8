"""The intervals that need only the path's iterates. Each takes at most O(p) for a step."""

from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from ..core.arrays import Array, Number, Vector, get_namespace
from ..core.sums import Sum
from ..model.coupling import scale_by_matrix
from .baselines import (
    BatchMeans,
    PartialSums,
    RandomScaling,
    batch_means_error,
    normal_quantile,
    random_scaling_quantile,
)
from .intervals import BuiltInInterval, Span
from .moments import root
from .statistic import Move, Observation, Segment, Time

_LEVELS = 6  # of batch sizes, so that the shortest batches number from 2⁵ to 2⁶
_DOUBLINGS = (2 ** np.arange(_LEVELS, 31)).astype(np.uint32)  # the counts at which their size does
# Student's quantile is nearly linear in 1 / df beyond the whole numbers here.
_FREEDOMS = np.array([np.inf, 1024, 256, 128, *range(64, 0, -1)])


class Known(BuiltInInterval):
    """The interval of one who knows the variances of √n · θ̄ in the limit.

    Attributes:
        plain: those variances with no error.
        added: what the error adds to them with no burn-in. For a matrix `rate`, it has two more
            axes, with what each entry of κ adds.
        rate: as for `scale_for_burn_in`.
    """

    plain: Array
    added: Array
    rate: Number
    name = "oracle"

    def spans(
        self, online: None, path: Observation, level: float, contrast: Array | None
    ) -> dict[str, Span]:
        scale, is_known = scale_for_burn_in(self.rate, path)
        added = jnp.tensordot(self.added, scale) if scale.ndim else scale * self.added
        variances = (self.plain + added) / jnp.maximum(path.averaged, 1)
        radius = normal_quantile(level) * root(variances)
        return {self.name: Span(path.mean_deviation, radius, is_known & (path.averaged > 0))}


def scale_for_burn_in(rate: Number, path: Observation) -> tuple[Array, Array]:
    """Return κ, by which a burn-in multiplies Σ_eff − S, and whether it is known.

    With the gain c/t and the share f left out, κ = 1 + (f^c − f) / ((c − 1)(1 − f)). The `rate` is
    c. It is very large for a gain that falls more slowly, and NaN for an unknown one. For a
    coupled nuisance, the rate and κ are matrices.
    """
    has_burn_in = (path.averaged > 0) & (path.averaged < path.t)
    kept = jnp.where(has_burn_in, path.averaged / path.t, 0.5)
    if jnp.ndim(rate):
        scale = scale_by_matrix(jnp.asarray(rate), kept)
        identity = jnp.eye(len(scale), dtype=scale.dtype)
        return jnp.where(has_burn_in, scale, identity), jnp.array(True)
    log_f = jnp.log1p(-kept)
    x = (jnp.nan_to_num(rate) - 1) * log_f
    # (eˣ − 1) / x, which has no pole at c = 1.
    is_small = abs(x) < 1e-3
    growth = jnp.where(is_small, 1 + x / 2 + x**2 / 6, jnp.expm1(x) / jnp.where(is_small, 1, x))
    scale = 1 + (1 - kept) * log_f * growth / kept
    return jnp.where(has_burn_in, scale, 1), ~(has_burn_in & jnp.isnan(rate))


class ScalingSums(NamedTuple):
    """What random scaling carries along a path."""

    closed: RandomScaling  # of the segments that have ended
    open: PartialSums
    origin: Array  # the time before the first that is averaged


class Scaling(BuiltInInterval):
    """Random scaling (Lee, Liao, Seo and Shin, 2022)."""

    name = "random_scaling"

    def init(self, theta: Vector) -> ScalingSums:
        zeros = jnp.zeros_like(theta)
        no_sums = PartialSums(zeros, zeros, zeros)
        return ScalingSums(RandomScaling.empty(len(theta)), no_sums, origin=zeros[0])

    def track(self, online: ScalingSums, move: Move) -> ScalingSums:
        gap = move.deviation - online.closed.mean.value
        position = move.step.t - online.origin
        return online._replace(open=online.open.add(gap, position))

    def fold(self, online: ScalingSums, segment: Segment) -> ScalingSums:
        count = segment.count.astype(segment.t.dtype)
        sums = jax.tree.map(segment.drop_burn_in, online.open)
        # These sums are about the mean's value alone, so what that has lost comes in with them.
        closed = online.closed._replace(mean=Sum.from_value(online.closed.mean.value)).extend(
            count, sums
        )
        origin = jnp.where(segment.averaged > 0, online.origin, segment.t)
        return ScalingSums(closed, jax.tree.map(jnp.zeros_like, sums), origin)

    def spans(
        self, online: ScalingSums, path: Observation, level: float, contrast: Array | None
    ) -> dict[str, Span]:
        radius = random_scaling_quantile(level) * online.closed.scale()
        return {self.name: Span(path.mean_deviation, radius, path.averaged > 1)}


class Batching(BuiltInInterval):
    """Batch means. A segment ends with each batch, so a step does nothing for them.

    With no `size` there are 32 to 64 batches, as in `fit`. The next five sizes are then kept too,
    and each takes over in its turn.
    """

    size: int | None = eqx.field(static=True)
    name = "batch_means"

    def next_end(self, t: Time, burn_in: Time) -> Array:
        xp = get_namespace((t, burn_in))
        averaged = xp.maximum(t, burn_in) - burn_in
        size = self.size
        if size is None:
            size = 1 << xp.sum(averaged >= _DOUBLINGS, dtype=np.uint32)
        return burn_in + (averaged // size + 1) * size

    def init(self, theta: Vector) -> BatchMeans:
        sizes = jnp.array([self.size] if self.size else 2 ** np.arange(_LEVELS), np.int32)
        return jax.vmap(partial(BatchMeans.from_size, jnp.zeros_like(theta)))(sizes)

    def fold(self, online: BatchMeans, segment: Segment) -> BatchMeans:
        count = segment.count.astype(jnp.int32)
        if self.size is None:
            is_full = (online.batches[0] == 2**_LEVELS) & (count > 0)
            online = jax.tree.map(partial(jnp.where, is_full), _double_sizes(online), online)
        total = segment.drop_burn_in(segment.deviation_sum)
        mean = total / jnp.maximum(count, 1).astype(total.dtype)
        return jax.vmap(lambda level: level.extend(count, mean))(online)

    def spans(
        self, online: BatchMeans, path: Observation, level: float, contrast: Array | None
    ) -> dict[str, Span]:
        batches = jnp.maximum(online.batches[0], 2).astype(path.t.dtype)
        known = (1 / _FREEDOMS).astype(path.t.dtype)
        quantiles = special.stdtrit(_FREEDOMS, (1 + level) / 2).astype(path.t.dtype)
        quantile = jnp.interp(1 / (batches - 1), known, quantiles)
        radius = quantile * batch_means_error(online.squares[0], batches)
        return {self.name: Span(path.mean_deviation, radius, online.batches[0] > 1)}


def _double_sizes(levels: BatchMeans) -> BatchMeans:
    """Drop the shortest batches, and merge the two longest into one batch of a new size."""
    top = jax.tree.map(lambda x: x[-1], levels)
    merged = top._replace(size=2 * top.size, batches=top.batches // 2, squares=0 * top.squares)
    return jax.tree.map(lambda x, new: jnp.concatenate([x[1:], new[None]]), levels, merged)
