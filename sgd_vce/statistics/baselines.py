"""The usual online variance estimates, which ignore the nuisance, and the intervals' quantiles.

Each keeps sums about the running mean, so a large θ* cancels nothing.
"""

from functools import cache
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy import integrate, optimize, special

from ..core import inputs
from ..core.arrays import Array, NDArray, Number, Scalar, Vector, get_namespace
from ..core.sums import Sum
from .moments import root


class PartialSums(NamedTuple):
    """Sums over some more values, where S_s is the partial sum of their gaps to a mean."""

    last: Number  # the last S_s
    squares: Number  # Σ S_s²
    tilt: Number  # Σ s · S_s

    def add(self, gap: Array, position: Array) -> "PartialSums":
        last = self.last + gap
        return PartialSums(last, self.squares + last**2, self.tilt + position * last)


class RandomScaling(NamedTuple):
    """An online interval by random scaling, from the partial sums of any sequence of iterates.

    Start from `RandomScaling.empty(p)`, and `add` each iterate. It ignores any nuisance. Below, S_s
    = Σ_{t ≤ s} (θ_t − θ̄_n), and each attribute is a compensated sum with a `value`.

    Attributes:
        n: how many iterates were added.
        mean: their mean θ̄_n, of shape (p,).
        squares: Σ S_s², of shape (p,).
        tilt: Σ s · S_s, of shape (p,).
    """

    n: Sum
    mean: Sum
    squares: Sum
    tilt: Sum

    @classmethod
    def empty(cls, p: int) -> "RandomScaling":
        """Start with no iterates.

        Args:
            p: the size of θ.

        Returns:
            An empty `RandomScaling`.
        """
        zeros = Sum.from_value(jnp.zeros(p))
        return cls(n=Sum.from_value(jnp.zeros(())), mean=zeros, squares=zeros, tilt=zeros)

    def add(self, theta: Vector) -> "RandomScaling":
        """Take in the next iterate. It works under `jit` and in a `lax.scan`.

        Args:
            theta: θ, of shape (p,).

        Returns:
            A new object. This one is unchanged.
        """
        gap = self.mean.distance_to(theta)
        return self.extend(1, PartialSums(0, 0, 0).add(gap, self.n.value + 1))

    def extend(self, count: Any, sums: PartialSums) -> "RandomScaling":
        """Take in `count` more values, whose partial sums are about the present mean."""
        total = self.n.add(count)
        n = total.value
        shift = sums.last / jnp.maximum(n, 1)
        # Each S_s falls by s · shift. The shift comes first, or n³ could overflow float32.
        moved = shift * n * (n + 1) * (2 * n + 1) / 6
        change = sums.squares + shift * (moved - 2 * (self.tilt.value + sums.tilt))
        tilt = self.tilt.add(sums.tilt - moved)
        return RandomScaling(total, self.mean.add(shift), self.squares.add(change), tilt)

    def scale(self) -> Float[NDArray, " p"]:
        """Estimate the scale of the mean's error.

        Returns:
            Shape (p,). Times `random_scaling_quantile(level)`, it is half the interval's length.
        """
        n = get_namespace(self).maximum(self.n.value, 1)[..., None]
        return root(self.squares.value / n) / n

    def conf_int(self, level: float = 0.95) -> Float[NDArray, "p 2"]:
        """Compute the intervals around the mean of the iterates.

        Args:
            level: the confidence level, between 0 and 1.

        Returns:
            The lower and upper ends, of shape (p, 2).

        Raises:
            ValueError: if `level` is not between 0 and 1.
        """
        return interval(self.mean.value, random_scaling_quantile(level) * self.scale())


class BatchMeans(NamedTuple):
    """An online interval from the means of equal batches of any sequence of iterates.

    Start from `BatchMeans.empty(p, size)`, and `add` each iterate. It ignores any nuisance, and
    leaves out an unfinished batch.

    Attributes:
        size: the length of a batch.
        filled: how many iterates the unfinished batch holds.
        batch: their mean, as a compensated sum whose `value` has shape (p,).
        batches: how many batches are finished.
        mean: the mean of the finished batches, in the form of `batch`.
        squares: the sum of the squared distances of their means from `mean`, of shape (p,).
    """

    size: Scalar
    filled: Scalar
    batch: Sum
    batches: Scalar
    mean: Sum
    squares: Vector

    @classmethod
    def empty(cls, p: int, size: int) -> "BatchMeans":
        """Start with no iterates.

        Args:
            p: the size of θ.
            size: the length of a batch, from 1 to 2²⁴.

        Returns:
            An empty `BatchMeans`.

        Raises:
            ValueError: if `size` is not a whole number in that range.
        """
        size = inputs.as_whole_number("size", size, 1, 2**24)
        return cls.from_size(jnp.zeros(p), jnp.zeros(()) + size)

    @classmethod
    def from_size(cls, zeros: Vector, size: Scalar) -> "BatchMeans":
        """Start with no iterates, and count them in the type of `size`."""
        return cls(size, 0 * size, Sum.from_value(zeros), 0 * size, Sum.from_value(zeros), zeros)

    def add(self, theta: Vector) -> "BatchMeans":
        """Take in the next iterate. It works under `jit` and in a `lax.scan`.

        Args:
            theta: θ, of shape (p,).

        Returns:
            A new object. This one is unchanged.
        """
        return self.extend(1, theta)

    def extend(self, count: Scalar | int, mean: Array) -> "BatchMeans":
        """Take in `count` more values of this mean, which all fall in one batch."""
        dtype = self.squares.dtype
        filled = self.filled + count
        share = count / jnp.maximum(filled, 1).astype(dtype)
        batch = self.batch.add(self.batch.distance_to(mean) * share)

        # If that fills the batch, its mean joins the others by Welford's update.
        gap = self.mean.distance_to(batch.value) + batch.lost
        batches = self.batches + 1
        shift = gap / batches.astype(dtype)
        squares = self.squares + gap * (gap - shift)
        closed = BatchMeans(self.size, 0 * filled, batch, batches, self.mean.add(shift), squares)
        still_open = self._replace(filled=filled, batch=batch)
        return jax.tree.map(lambda a, b: jnp.where(filled == self.size, a, b), closed, still_open)

    def conf_int(self, level: float = 0.95) -> Float[NDArray, "p 2"]:
        """Compute Student's intervals around the mean of the batches. Call it outside `jit`.

        Args:
            level: the confidence level, between 0 and 1.

        Returns:
            The lower and upper ends, of shape (p, 2).

        Raises:
            ValueError: if fewer than two batches are finished, or `level` is not between 0 and 1.
        """
        batches = np.asarray(self.batches)[..., None]
        return student_interval(np.asarray(self.mean.value), self.squares, batches, level)


def batch_means_error(squares: Array, batches: Number) -> Array:
    """Return the standard error, from the batch means' sum of squares about their own mean."""
    return root(squares / (batches * (batches - 1)))


def student_interval(mean: Array, squares: Array, batches: Number, level: float) -> Array:
    """Return Student's interval for the mean of so many batches."""
    if np.min(batches) < 2:
        raise ValueError("batch means needs two whole batches; add more steps, or shrink size")
    quantile = special.stdtrit(batches - 1, (1 + check_level(level)) / 2)
    return interval(mean, quantile * batch_means_error(np.asarray(squares), batches))


def normal_interval(mean: Array, covariance: Array, level: float) -> Array:
    return interval(mean, normal_quantile(level) * np.sqrt(np.diag(covariance)))


def normal_quantile(level: float) -> float:
    """Return the z with P(|Z| ≤ z) = level."""
    return NormalDist().inv_cdf((1 + check_level(level)) / 2)


def interval(centre: Array, radius: Array) -> Array:
    """Return the lower and upper ends, on a last axis."""
    return get_namespace((centre, radius)).stack([centre - radius, centre + radius], axis=-1)


def check_level(level: Any) -> float:
    """Return a user's confidence level as a float."""
    level = float(inputs.as_scalar("level", level))
    if not 0 < level < 1:
        raise ValueError(f"level is {level:g}; give a number between 0 and 1, such as 0.95")
    return level


def random_scaling_quantile(level: float) -> float:
    """The critical value for random scaling, from the law of Abadir and Paruolo (1997).

    Args:
        level: the confidence level, between 0 and 1.

    Returns:
        The x with P(|t| ≤ x) = level.

    Raises:
        ValueError: if `level` is not between 0 and 1.

    Examples:
        >>> round(vce.random_scaling_quantile(0.95), 3)
        6.747
    """
    return _solve_for_quantile(check_level(level))


@cache
def _solve_for_quantile(level: float) -> float:
    def tail(x: float) -> float:
        """Return P(|t| > x)."""

        def density(u: float) -> float:
            s = x / np.sin(u)
            return np.sqrt(2 * s / -np.expm1(-2 * s)) * np.exp(-s / 2)  # √(s / sinh s)

        # For a small x the integrand climbs from 0 to 1 around u = x.
        steep = [point for point in (x / 30, x, 30 * x) if point < 1]
        integral, _ = integrate.quad(density, 0, np.pi / 2, epsabs=0, points=steep or None)
        return 2 / np.pi * integral

    return optimize.brentq(lambda x: tail(x) - (1 - level), level, 100)
