"""Random starting points θ_1."""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Float

from ..core import inputs
from ..core.arrays import Array, Key, MatrixLike, NDArray, Vector, VectorLike, matvec
from ..core.inputs import Size, sizes_of
from .covariance import cholesky, covariance
from .parts import Part, describes


class RandomStart(Part):
    """The base class of random starting points θ_1. Subclass it, and write `sample`."""

    _pinned_methods: ClassVar = "sample", "moments"

    def _rehearse(self, t: Array, theta: Array, eps: Array) -> None:
        self.sample(jax.random.key(0, impl="threefry2x32"), theta)
        self.moments()

    @abstractmethod
    def sample(self, key: Key, normals: Vector) -> Vector:
        """Draw θ_1 on one path, from either of two sources of randomness.

        Args:
            key: a JAX key of this path.
            normals: standard normals of this path, of shape (p,).

        Returns:
            θ_1, of shape (p,).
        """

    @describes("sample")
    def moments(self) -> tuple[Float[NDArray, " #p"], Float[NDArray, "#p #p"]] | None:
        """State the moments of θ_1, which the theory needs.

        Returns:
            The mean, of shape (p,), and the covariance, of shape (p, p). By default None for
            unknown.
        """
        return None


class GaussianStart(RandomStart):
    """A random start θ_1 ~ N(mean, cov).

    Args:
        mean: a number, or of shape (p,).
        cov: of shape (p, p), or a number for that multiple of I.

    Raises:
        ValueError: if `cov` is not symmetric and positive semidefinite.
    """

    mean: Array
    cov: Array

    def __init__(self, mean: VectorLike, cov: MatrixLike = 1.0) -> None:
        self.mean = inputs.numbers("mean", mean, 0, 1)
        self.cov = covariance("cov", cov)

    def sample(self, key: Array, normals: Array) -> Array:
        return self.mean + matvec(cholesky(self.cov), normals)

    def moments(self) -> tuple[Array, Array]:
        return self.mean, self.cov

    def sizes(self) -> list[Size]:
        return sizes_of("theta1.mean", self.mean, "p") + sizes_of("theta1.cov", self.cov, "pp")


class SampledStart(RandomStart):
    """A random start from your own function.

    Args:
        sampler: `sampler(key)` returns θ_1, of shape (p,).

    Raises:
        ValueError: if `sampler` is not a function.
    """

    sampler: Callable

    def __init__(self, sampler: Callable) -> None:
        self.sampler = inputs.function("sampler", sampler)

    def __call__(self, key: Array) -> Array:
        theta = jnp.atleast_1d(inputs.returned("theta1", self.sampler(key), None))
        inputs.check_output("theta1.sampler", theta, (theta.size,))
        return theta

    def sample(self, key: Array, normals: Array) -> Array:
        return self(key).astype(normals.dtype)

    def sizes(self) -> list[Size]:
        theta = jax.eval_shape(lambda: self(jax.random.key(0)))
        return sizes_of("the sampled theta1", theta, "p")


def first_guess_of(start: Array | RandomStart) -> Array:
    """Where a search for θ* begins."""
    if isinstance(start, GaussianStart):
        return start.mean
    return 0.0 if isinstance(start, RandomStart) else start
