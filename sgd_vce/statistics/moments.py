"""Sample moments over paths that merge stably, and their standard errors.

They are central moments of data divided by a scale, so that fourth powers stay within float32's
range. The same code runs traced, and in NumPy's float64 when the host merges tiles.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array, Number, PyTree, get_namespace

_SMALLEST_SCALE = 1e-30


class Estimate(NamedTuple):
    """An estimate and its standard error. Each is an array, or a pytree of them."""

    value: PyTree
    se: PyTree


class Moments(NamedTuple):
    """Sums of powers of d = (x − mean) / scale. Leading axes are batch axes.

    `square` is Σ d_i². Where covariances are wanted, `joint` is Σ d_i d_j, Σ d_i² d_j, Σ d_i² d_j².
    """

    mean: Array
    scale: Array
    square: Array
    joint: tuple[Array, Array, Array] | None

    @classmethod
    def from_sample(cls, x: Array, included: Array, joint: bool = False) -> "Moments":
        """Return the moments of x over the included paths, which lie on its last axis."""
        count = included.sum().astype(x.dtype)
        # Measured from one of the values, a large common offset costs the mean no digits.
        mean = x[..., 0] + jnp.where(included, x - x[..., :1], 0).sum(-1) / count
        centred = jnp.where(included, x - mean[..., None], 0)
        scale = lax.stop_gradient(jnp.maximum(abs(centred).max(-1), _SMALLEST_SCALE))
        d = centred / scale[..., None]
        products = (d @ d.mT, d**2 @ d.mT, d**2 @ (d**2).mT) if joint else None
        return cls(mean, scale, (d**2).sum(-1), products)

    def merge(self, count: Number, other: "Moments", other_count: Number) -> "Moments":
        """Return the moments of both samples, which have these counts."""
        xp = get_namespace((self, other))
        gap = other.mean - self.mean
        mean = self.mean + gap * (other_count / (count + other_count))
        scale = xp.maximum(xp.maximum(self.scale, other.scale), abs(gap))
        if xp is jnp:
            scale = lax.stop_gradient(scale)
        a = self._recentre(count, mean, scale)
        b = other._recentre(other_count, mean, scale)
        joint = None
        if a.joint is not None and b.joint is not None:
            joint = tuple(map(xp.add, a.joint, b.joint))
        return Moments(mean, scale, a.square + b.square, joint)

    def _recentre(self, count: Number, centre: Array, scale: Array) -> "Moments":
        """Return the same sums, about another centre and in another scale."""
        # The new d is ratio · d + shift. The sums follow from the binomial theorem and Σ d = 0.
        ratio = self.scale / scale
        shift = (self.mean - centre) / scale
        square = ratio**2 * self.square
        joint = None
        if self.joint is not None:
            r_i, r_j = _pairs(ratio)
            s_i, s_j = _pairs(shift)
            ii, jj = _pairs(square)
            ij = r_i * r_j * self.joint[0]
            iij = r_i**2 * r_j * self.joint[1]
            iijj = (r_i * r_j) ** 2 * self.joint[2]
            iijj += 2 * (s_j * iij + s_i * iij.mT) + 4 * s_i * s_j * ij + s_j**2 * ii + s_i**2 * jj
            joint = (
                ij + count * s_i * s_j,
                iij + s_j * ii + 2 * s_i * ij + count * s_i**2 * s_j,
                iijj + count * (s_i * s_j) ** 2,
            )
        return Moments(centre, scale, square + count * shift**2, joint)

    def estimate_mean(self, count: int) -> Estimate:
        return Estimate(self.mean, self.scale * root(self.square / count_freedom(count) / count))

    def estimate_covariance(self, count: int) -> Estimate:
        """Return the unbiased covariance. Its standard error assumes no distribution."""
        assert self.joint is not None
        s_i, s_j = _pairs(self.scale)
        ii, jj = _pairs(self.square / count)
        ij, iijj = self.joint[0] / count, self.joint[2] / count
        variance = (iijj - ij**2 + (ii * jj + ij**2) / count_freedom(count)) / count
        return Estimate(
            s_i * s_j * (self.joint[0] / count_freedom(count)), s_i * s_j * root(variance)
        )


class Joint(NamedTuple):
    """Marks an array whose covariances are wanted, along its last axis."""

    array: Array


def compute_moments(values: PyTree, included: Array, dtype: np.dtype) -> PyTree:
    """Return the moments of each array, which has the paths on its last axis."""

    def compute(x: PyTree) -> Moments:
        if isinstance(x, Joint):
            return Moments.from_sample(x.array.astype(dtype), included, joint=True)
        return Moments.from_sample(x.astype(dtype), included)

    return jax.tree.map(compute, values, is_leaf=lambda node: isinstance(node, Joint))


map_moments = partial(jax.tree.map, is_leaf=lambda node: isinstance(node, Moments))


def _pairs(x: Array) -> tuple[Array, Array]:
    """Return x_i and x_j, for all i and j."""
    return x[..., :, None], x[..., None, :]


def count_freedom(count: int) -> float:
    """Return the degrees of freedom of a variance, or NaN for one path, which has none."""
    return np.nan if count == 1 else float(count - 1)


def root(variance: Array) -> Array:
    """Return the square root, with the derivative 0 at 0."""
    # An infinite derivative would put NaN in the gradient of another result.
    xp = get_namespace(variance)
    is_zero = variance <= 0
    return xp.where(is_zero, 0, xp.sqrt(xp.where(is_zero, 1, variance)))
