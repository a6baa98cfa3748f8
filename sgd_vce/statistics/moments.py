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

from ..core.arrays import Array, PyTree, namespace

_SMALLEST_SCALE = 1e-30


class Estimate(NamedTuple):
    value: Array
    se: Array


class Moments(NamedTuple):
    """Sums of powers of d = (x − mean) / scale. Leading axes are batch axes.

    `square` is Σ d_i². Where covariances are wanted, `joint` is Σ d_i d_j, Σ d_i² d_j, Σ d_i² d_j².
    """

    mean: Array
    scale: Array
    square: Array
    joint: tuple[Array, Array, Array] | None

    @classmethod
    def of(cls, x: Array, included: Array, joint: bool = False) -> "Moments":
        """The moments of x over the included paths, which lie on its last axis."""
        count = included.sum().astype(x.dtype)
        # Measured from one of the values, a large common offset costs the mean no digits.
        mean = x[..., 0] + jnp.where(included, x - x[..., :1], 0).sum(-1) / count
        centred = jnp.where(included, x - mean[..., None], 0)
        scale = lax.stop_gradient(jnp.maximum(abs(centred).max(-1), _SMALLEST_SCALE))
        d = centred / scale[..., None]
        products = (d @ d.mT, d**2 @ d.mT, d**2 @ (d**2).mT) if joint else None
        return cls(mean, scale, (d**2).sum(-1), products)

    def merge(self, count: Array, other: "Moments", other_count: Array) -> "Moments":
        xp, gap = namespace((self, other)), other.mean - self.mean
        mean = self.mean + gap * (other_count / (count + other_count))
        scale = xp.maximum(xp.maximum(self.scale, other.scale), abs(gap))
        scale = lax.stop_gradient(scale) if xp is jnp else scale
        a, b = self._about(count, mean, scale), other._about(other_count, mean, scale)
        joint = a.joint and b.joint and tuple(map(xp.add, a.joint, b.joint))
        return Moments(mean, scale, a.square + b.square, joint)

    def _about(self, count: Array, centre: Array, scale: Array) -> "Moments":
        """The sums for d' = ratio · d + shift, by the binomial theorem and Σ d = 0."""
        ratio, shift = self.scale / scale, (self.mean - centre) / scale
        square = ratio**2 * self.square
        joint = None
        if self.joint is not None:
            (r_i, r_j), (s_i, s_j), (ii, jj) = _pairs(ratio), _pairs(shift), _pairs(square)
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
        return Estimate(self.mean, self.scale * root(self.square / _freedom(count) / count))

    def estimate_covariance(self, count: int) -> Estimate:
        """The unbiased covariance. Its standard error assumes no distribution."""
        assert self.joint is not None
        (s_i, s_j), (ii, jj) = _pairs(self.scale), _pairs(self.square / count)
        ij, iijj = self.joint[0] / count, self.joint[2] / count
        variance = (iijj - ij**2 + (ii * jj + ij**2) / _freedom(count)) / count
        return Estimate(s_i * s_j * (self.joint[0] / _freedom(count)), s_i * s_j * root(variance))


class Joint(NamedTuple):
    """Marks an array whose covariances are wanted, along its last axis."""

    array: Array


def moments_of(values: PyTree, included: Array, dtype: np.dtype) -> PyTree:
    """The moments of each array, which has the paths on its last axis."""

    def is_joint(x: PyTree) -> bool:
        return isinstance(x, Joint)

    def of(x: PyTree) -> Moments:
        return Moments.of((x.array if is_joint(x) else x).astype(dtype), included, is_joint(x))

    return jax.tree.map(of, values, is_leaf=is_joint)


map_moments = partial(jax.tree.map, is_leaf=lambda node: isinstance(node, Moments))


def _pairs(x: Array) -> tuple[Array, Array]:
    """x_i and x_j, for all i and j."""
    return x[..., :, None], x[..., None, :]


def _freedom(count: int) -> float:
    return float(count - 1) or np.nan


def root(variance: Array) -> Array:
    """A square root whose derivative at 0 is 0, so it cannot put NaN in another's gradient."""
    xp, zero = namespace(variance), variance <= 0
    return xp.where(zero, 0, xp.sqrt(xp.where(zero, 1, variance)))
