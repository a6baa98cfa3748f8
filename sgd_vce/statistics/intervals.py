"""Online confidence intervals, and the statistic that measures their coverage and length.

The estimators here need only the iterates, and each takes O(p) for a step. Those that estimate a
covariance from the gradients are in `plug_in`.
"""

from abc import abstractmethod
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from ..core.arrays import Array, Number, PyTree, Scalar, Vector, get_namespace
from ..core.derivatives import mask_where, spoil_slope
from ..core.sums import Sum
from .baselines import BatchMeans, PartialSums, RandomScaling, batch_means_error
from .moments import Estimate, root
from .statistic import (
    Ensemble,
    Move,
    Observation,
    Online,
    Result,
    Segment,
    Statistic,
    Time,
    find_next_end,
    fold_all,
    init_all,
    track_all,
)

_LEVELS = 6  # of batch sizes, so that the shortest batches number from 2⁵ to 2⁶
_DOUBLINGS = (2 ** np.arange(_LEVELS, 31)).astype(np.uint32)  # the counts at which their size does
# Student's quantile is nearly linear in 1 / df beyond the whole numbers here.
_FREEDOMS = np.array([np.inf, 1024, 256, 128, *range(64, 0, -1)])


class Interval(NamedTuple):
    """An interval for each coordinate of θ − θ*. It is finite even where it is not `defined`."""

    centre: Array
    radius: Array
    defined: Array


class Estimator(Online):
    """Makes one or more intervals from what it carries along one path."""

    @abstractmethod
    def intervals(self, online: PyTree, path: Observation) -> dict[str, Interval]:
        """Return the intervals at a save time, by name."""


class Coverage(Statistic):
    """How often each interval covers θ*, and how long it is. Each is a dict, by the interval."""

    estimators: tuple[Estimator, ...]
    level: Number
    quantile: Number  # the normal one
    names: tuple[str, ...] = eqx.field(static=True)

    @property
    def results(self) -> dict[str, Result]:
        return {
            "coverage": Result("coverage", ("interval", "i")),
            "length": Result("length of the interval", ("interval", "i")),
        }

    @property
    def labels(self) -> dict[str, tuple[str, ...]]:
        return {"interval": self.names}

    def init(self, theta: Vector) -> tuple:
        return init_all(self.estimators, theta)

    def track(self, online: tuple, move: Move) -> tuple:
        return track_all(self.estimators, online, move)

    def fold(self, online: tuple, segment: Segment) -> tuple:
        return fold_all(self.estimators, online, segment)

    def next_end(self, t: Time, burn_in: Time) -> Array | None:
        return find_next_end(self.estimators, t, burn_in)

    def rehearse(self, t: Scalar, theta: Vector, eps: Vector) -> None:
        """Do nothing, as it holds none of a user's code."""

    def measure(self, online: tuple, path: Observation) -> Array:
        """Return whether each interval covers θ*, its length, and whether it is undefined."""
        intervals: dict[str, Interval] = {}
        for estimator, carried in zip(self.estimators, online, strict=True):
            intervals |= estimator.intervals(carried, path)
        return jnp.stack([_measure_interval(intervals[name]) for name in self.names], axis=1)

    def estimate(self, moments: PyTree, sample: Ensemble) -> dict[str, Estimate]:
        means, errors = moments.estimate_mean(sample.paths)
        xp = get_namespace(means)
        coverage, length, undefined = means.swapaxes(0, 1)
        coverage_se, length_se, _ = errors.swapaxes(0, 1)
        if sample.truth_variance is not None:
            coverage_se = xp.hypot(coverage_se, self._estimate_loss(sample.truth_variance, length))

        def split_by_name(rows: Array) -> dict[str, Array]:
            # If any path has no interval, the others' mean would be one over the survivors.
            rows = mask_where((undefined > 0) | xp.isnan(length), rows)
            return {name: rows[:, k] for k, name in enumerate(self.names)}

        return {
            "coverage": Estimate(split_by_name(coverage), split_by_name(coverage_se)),
            "length": Estimate(split_by_name(length), split_by_name(length_se)),
        }

    def _estimate_loss(self, variance: Array, length: Array) -> Array:
        """Return about the coverage that an error of θ* with this variance can take away."""
        xp = get_namespace((self, variance, length))
        z = self.quantile
        share = variance[:, None] / xp.maximum((length / (2 * z)) ** 2, 1e-30)
        return xp.minimum(2 * z * xp.exp(-(z**2) / 2) * NormalDist().pdf(0) * share, 1)


def _measure_interval(interval: Interval) -> Array:
    centre, radius, defined = interval
    distance = jnp.abs(centre)
    # This is 1 or 0. It changes only by a jump, so the paths give no derivative of its mean.
    covers = spoil_slope((distance <= radius).astype(radius.dtype), radius - distance)
    return jnp.stack([covers, 2 * radius, jnp.full(radius.shape, ~defined)])


class Known(Estimator):
    """The interval of one who knows the variances of √n · θ̄ in the limit.

    Attributes:
        plain: those variances with no error.
        added: what the error adds to them with no burn-in.
        rate: as for `scale_for_burn_in`.
    """

    plain: Array
    added: Array
    rate: Number
    quantile: Number

    def intervals(self, online: None, path: Observation) -> dict[str, Interval]:
        scale, is_known = scale_for_burn_in(self.rate, path)
        variances = (self.plain + scale * self.added) / jnp.maximum(path.averaged, 1)
        radius = self.quantile * root(variances)
        return {"oracle": Interval(path.mean_deviation, radius, is_known & (path.averaged > 0))}


def scale_for_burn_in(rate: Number, path: Observation) -> tuple[Array, Array]:
    """Return κ, by which a burn-in multiplies Σ_eff − S, and whether it is known.

    With the gain c/t and the share f left out, κ = 1 + (f^c − f) / ((c − 1)(1 − f)). The `rate` is
    c. It is very large for a gain that falls more slowly, and NaN for an unknown one.
    """
    has_burn_in = (path.averaged > 0) & (path.averaged < path.t)
    kept = jnp.where(has_burn_in, path.averaged / path.t, 0.5)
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


class Scaling(Estimator):
    """Random scaling (Lee, Liao, Seo and Shin, 2022)."""

    quantile: Number = 1.0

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

    def intervals(self, online: ScalingSums, path: Observation) -> dict[str, Interval]:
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
    def from_level(cls, level: float, size: int | None) -> "Batching":
        return cls(special.stdtrit(_FREEDOMS, (1 + level) / 2), size)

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

    def intervals(self, online: BatchMeans, path: Observation) -> dict[str, Interval]:
        batches = jnp.maximum(online.batches[0], 2).astype(path.t.dtype)
        known = (1 / _FREEDOMS).astype(path.t.dtype)
        quantile = jnp.interp(1 / (batches - 1), known, self.quantiles)
        radius = quantile * batch_means_error(online.squares[0], batches)
        return {"batch_means": Interval(path.mean_deviation, radius, online.batches[0] > 1)}


def _double_sizes(levels: BatchMeans) -> BatchMeans:
    """Drop the shortest batches, and merge the two longest into one batch of a new size."""
    top = jax.tree.map(lambda x: x[-1], levels)
    merged = top._replace(size=2 * top.size, batches=top.batches // 2, squares=0 * top.squares)
    return jax.tree.map(lambda x, new: jnp.concatenate([x[1:], new[None]]), levels, merged)
