"""A bandwidth for each row, for the kernel estimate of a quantile regression's H.

No one bandwidth suits groups of other scales or sizes, or both the median and a tail. So a row's
is set in probability, from the number of rows like it, and divided by the density of their noise.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ...core.arrays import Array

_PEAK = (2 * np.pi) ** -0.5  # of the Gaussian kernel
_TINY = 1e-100  # for a row of zeros


class Bandwidth(NamedTuple):
    """Its methods take features x, in NumPy or JAX, with the columns along the last axis."""

    of_design: Array  # whitens the mean of x xᵀ
    of_hessian: Array  # whitens H
    tau: Array
    n: Array  # the number of rows that H is estimated from

    def leverage(self, x: Array) -> Array:
        """One over the number of rows like x, which for a group is its size."""
        return _squared_length(x @ self.of_design) / self.n

    def density(self, x: Array) -> Array:
        """The noise's density at the quantile, in rows like x."""
        return _squared_length(x @ self.of_design) / _squared_length(x @ self.of_hessian)

    def expected_roots(self, x: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """The roots of each row's expected Hessian, whether or not the row is in its window."""
        return x @ basis * np.sqrt(self.density(x))[:, None]

    def probability(self, x: Array) -> Array:
        """The bandwidth times that density."""
        # The rate is Hall and Sheather's. The constants keep a window in Cauchy's tail off the
        # bulk, whose density is far higher. Near the median, the density changes less.
        variance = self.tau * (1 - self.tau)
        share = (0.48 * (self.leverage(x) / variance) ** (1 / 3)).clip(max=0.2)
        return variance * share / abs(1 - 2 * self.tau).clip(min=0.4)

    def width(self, x: Array, residual: Array) -> Array:
        """The bandwidth itself, in JAX."""
        density = self.density(x)
        usual = self.probability(x) / density
        # The fit passes through p rows, whatever the density. They count as average rows.
        return jnp.where(abs(residual) < 0.01 * usual, _PEAK / density, usual)


def kernel(z: np.ndarray) -> np.ndarray:
    return _PEAK * np.exp(-(z**2) / 2)


def _squared_length(x: Array) -> Array:
    return (x**2).sum(axis=-1) + _TINY
