"""How often each interval covers θ*, and how long it is."""

from functools import reduce
from statistics import NormalDist

import equinox as eqx
import jax.numpy as jnp

from ...core.arrays import Array, PyTree, namespace
from ...core.undefined import undefined_where, without_slope
from ..moments import Estimate
from ..statistic import Ensemble, Move, Observation, Result, Segment, Statistic
from .estimator import Estimator, Interval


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
