"""The usual online variance estimates, which ignore the nuisance: for comparison only.

Each keeps sums about the running mean, so a large θ* cancels nothing.
"""

from functools import cache
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import integrate, optimize, stats

from ..core import inputs
from ..core.arrays import Array, namespace
from ..core.sums import Sum


class RandomScaling(NamedTuple):
    """The spread of the partial sums of the iterates, for each coordinate.

    With S_s = Σ_{t ≤ s} (θ_t − θ̄_n), it carries Σ S_s² and Σ s·S_s.
    """

    n: Sum
    mean: Sum
    squares: Sum
    tilt: Sum

    @classmethod
    def empty(cls, p: int) -> "RandomScaling":
        return cls(Sum.of(jnp.zeros(())), *[Sum.of(jnp.zeros(p))] * 3)

    def add(self, theta: Array) -> "RandomScaling":
        n = self.n.value
        shift = self.mean.distance_to(theta) / (n + 1)
        # Each S_s falls by s · shift. The shift comes first, or n³ could overflow float32.
        moved = shift * n * (n + 1) * (2 * n + 1) / 6
        squares = self.squares.add(shift * (moved - 2 * self.tilt.value))
        return RandomScaling(self.n.add(1), self.mean.add(shift), squares, self.tilt.add(-moved))

    def conf_int(self, level: float = 0.95) -> Array:
        xp, n = namespace(self), self.n.value[..., None]
        scale = xp.sqrt(xp.maximum(self.squares.value, 0) / n) / n
        return interval(self.mean.value, random_scaling_quantile(level) * scale)


class BatchMeans(NamedTuple):
    """The spread of the means of equal batches. An unfinished batch is left out."""

    size: Array
    filled: Array
    batch: Sum  # the mean of the batch that is being filled
    batches: Array
    mean: Sum
    squares: Array

    @classmethod
    def empty(cls, p: int, size: int) -> "BatchMeans":
        size, zeros = inputs.whole_number("size", size, 1, 2**24), jnp.zeros(p)
        none = jnp.zeros(())
        return cls(none + size, none, Sum.of(zeros), none, Sum.of(zeros), zeros)

    def add(self, theta: Array) -> "BatchMeans":
        filled, batches = self.filled + 1, self.batches + 1
        batch = self.batch.add(self.batch.distance_to(theta) / filled)
        gap = self.mean.distance_to(batch.value) + batch.lost
        squares = self.squares + gap**2 * (self.batches / batches)
        closed = BatchMeans(
            self.size, 0 * filled, batch, batches, self.mean.add(gap / batches), squares
        )
        still_open = self._replace(filled=filled, batch=batch)
        return jax.tree.map(lambda a, b: jnp.where(filled == self.size, a, b), closed, still_open)

    def conf_int(self, level: float = 0.95) -> Array:
        """For concrete values, as Student's quantile comes from SciPy."""
        batches = np.asarray(self.batches)[..., None]
        return student_interval(np.asarray(self.mean.value), self.squares, batches, level)


def student_interval(mean: Array, squares: Array, batches: Array, level: float) -> Array:
    """From the sum of the squared distances of the batches' means from their own mean."""
    if np.min(batches) < 2:
        raise ValueError("batch means needs two whole batches; add more steps, or shrink size")
    quantile = stats.t.ppf((1 + checked_level(level)) / 2, batches - 1)
    return interval(mean, quantile * np.sqrt(np.asarray(squares) / (batches * (batches - 1))))


def normal_interval(mean: Array, covariance: Array, level: float) -> Array:
    quantile = NormalDist().inv_cdf((1 + checked_level(level)) / 2)
    return interval(mean, quantile * np.sqrt(np.diag(covariance)))


def interval(centre: Array, radius: Array) -> Array:
    return namespace((centre, radius)).stack([centre - radius, centre + radius], axis=-1)


def checked_level(level: Any) -> float:
    level = float(inputs.scalar("level", level))
    if not 0 < level < 1:
        raise ValueError(f"level is {level:g}; give a number between 0 and 1, such as 0.95")
    return level


def random_scaling_quantile(level: float) -> float:
    """The x with P(|t| ≤ x) = level, under the law of Abadir and Paruolo (1997)."""
    return _quantile(checked_level(level))


@cache
def _quantile(level: float) -> float:
    def tail(x: float) -> float:
        def density(u: float) -> float:
            s = x / np.sin(u)
            return np.sqrt(2 * s / -np.expm1(-2 * s)) * np.exp(-s / 2)  # √(s / sinh s)

        # For a small x the integrand climbs from 0 to 1 around u = x.
        steep = [point for point in (x / 30, x, 30 * x) if point < 1] or None
        return 2 / np.pi * integrate.quad(density, 0, np.pi / 2, epsabs=0, points=steep)[0]

    return optimize.brentq(lambda x: tail(x) - (1 - level), level, 100)
