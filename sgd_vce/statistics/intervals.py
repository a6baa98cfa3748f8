"""TODO"""

from abc import abstractmethod
from functools import partial, reduce
from statistics import NormalDist
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from ..core.arrays import Array, PyTree, namespace
from ..core.derivatives import undefined_where, without_slope
from ..core.sums import Sum
from .baselines import BatchMeans, PartialSums, RandomScaling, batch_means_error
from .moments import Estimate, root
from .statistic import Ensemble, Move, Observation, Result, Segment, Statistic

# SECTION: What an online estimator of an interval does.


class Interval(NamedTuple):
    """For each coordinate, measured from θ*. It is finite even where it is not `defined`."""

    centre: Array
    radius: Array
    defined: Array


class Estimator(eqx.Module):
    """Its functions are those of a `Statistic`, for one path."""

    def init(self, theta: Array) -> PyTree:
        return None

    def track(self, online: PyTree, move: Move) -> PyTree:
        return online

    def fold(self, online: PyTree, segment: Segment) -> PyTree:
        return online

    def next_end(self, t: Array, burn_in: Array) -> Array | None:
        return None

    @abstractmethod
    def intervals(self, online: PyTree, path: Observation) -> dict[str, Interval]:
        """Under their names."""


class Known(Estimator):
    """The interval of one who knows the variances of √n · θ̄ in the limit.

    Attributes:
        plain: those variances with no error.
        added: what the error adds to them with no burn-in.
        rate: as for `scale_for_burn_in`.
    """

    plain: Array
    added: Array
    rate: Array
    quantile: Array

    def intervals(self, online: None, path: Observation) -> dict[str, Interval]:
        scale, is_known = scale_for_burn_in(self.rate, path)
        variances = (self.plain + scale * self.added) / jnp.maximum(path.averaged, 1)
        radius = self.quantile * root(variances)
        return {"oracle": Interval(path.mean_deviation, radius, is_known & (path.averaged > 0))}


def scale_for_burn_in(rate: Array, path: Observation) -> tuple[Array, Array]:
    """κ, by which a burn-in multiplies Σ_eff − S, and whether it is known.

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


# SECTION: The intervals that need only the iterates: random scaling and batch means. Both are O(p).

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


# SECTION: How often each interval covers θ*, and how long it is.


class Coverage(Statistic):
    """Its estimates are dicts, by the interval's name."""

    estimators: tuple[Estimator, ...]
    level: Array
    quantile: Array  # the normal one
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

    def init(self, theta: Array) -> tuple:
        return tuple(estimator.init(theta) for estimator in self.estimators)

    def track(self, online: tuple, move: Move) -> tuple:
        return tuple(x.track(own, move) for x, own in zip(self.estimators, online, strict=True))

    def fold(self, online: tuple, segment: Segment) -> tuple:
        return tuple(x.fold(own, segment) for x, own in zip(self.estimators, online, strict=True))

    def next_end(self, t: Array, burn_in: Array) -> Array | None:
        asked = (estimator.next_end(t, burn_in) for estimator in self.estimators)
        ends = [end for end in asked if end is not None]
        return reduce(namespace((t, burn_in)).minimum, ends) if ends else None

    def measure(self, online: tuple, path: Observation) -> Array:
        found: dict[str, Interval] = {}
        for estimator, own in zip(self.estimators, online, strict=True):
            found |= estimator.intervals(own, path)
        rows = [
            jnp.stack([_covers(centre, radius), 2 * radius, jnp.full(radius.shape, ~defined)])
            for centre, radius, defined in (found[name] for name in self.names)
        ]
        return jnp.stack(rows, axis=1)

    def estimate(self, moments: PyTree, sample: Ensemble) -> dict[str, Estimate]:
        means, errors = moments.estimate_mean(sample.paths)
        xp, (coverage, length, lacking) = namespace(means), means.swapaxes(0, 1)
        coverage_se = errors[:, 0]
        if sample.truth_variance is not None:
            coverage_se = xp.hypot(coverage_se, self._loss(sample.truth_variance, length))

        def by_name(rows: Array) -> dict[str, Array]:
            rows = undefined_where((lacking > 0) | xp.isnan(length), rows)
            return {name: rows[:, k] for k, name in enumerate(self.names)}

        return {
            "coverage": Estimate(by_name(coverage), by_name(coverage_se)),
            "length": Estimate(by_name(length), by_name(errors[:, 1])),
        }

    def _loss(self, variance: Array, length: Array) -> Array:
        """About the coverage that an error of θ* with this variance can take from an interval."""
        xp, z = namespace((self, variance, length)), self.quantile
        share = variance[:, None] / xp.maximum((length / (2 * z)) ** 2, 1e-30)
        return xp.minimum(2 * z * xp.exp(-(z**2) / 2) * NormalDist().pdf(0) * share, 1)

    def rehearse(self, t: Array, theta: Array, eps: Array) -> None:
        """It holds none of a user's code."""


def _covers(centre: Array, radius: Array) -> Array:
    """1 or 0. It changes only by a jump, so the paths give no derivative of its mean."""
    return without_slope((abs(centre) <= radius).astype(radius.dtype), radius - abs(centre))
