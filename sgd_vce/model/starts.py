"""Random starting points θ_1."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Float

from ..core import inputs
from ..core.arrays import Array, Key, MatrixLike, NDArray, Scalar, Vector, VectorLike, matvec
from ..core.inputs import Size, list_sizes
from .covariance import as_covariance, cholesky
from .parts import Part, describes
from .rng import make_fixed_key


class RandomStart(Part):
    """The base class of random starting points θ_1. Subclass it, and write `sample`."""

    _pinned_methods: ClassVar = "sample", "moments"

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

    def _rehearse(self, t: Scalar, theta: Vector, eps: Vector) -> None:
        self.sample(make_fixed_key(), theta)
        self.moments()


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
        self.mean = inputs.as_numbers("mean", mean, 0, 1)
        self.cov = as_covariance("cov", cov)

    def sample(self, key: Key, normals: Vector) -> Vector:
        return self.mean + matvec(cholesky(self.cov), normals)  # type: ignore[return-value]

    def moments(self) -> tuple[Array, Array]:
        return self.mean, self.cov

    def sizes(self) -> list[Size]:
        return list_sizes("theta1.mean", self.mean, "p") + list_sizes("theta1.cov", self.cov, "pp")


class SampledStart(RandomStart):
    """A random start from your own function.

    Args:
        sampler: `sampler(key)` returns θ_1, of shape (p,).

    Raises:
        ValueError: if `sampler` is not a function.
    """

    sampler: Callable

    def __init__(self, sampler: Callable) -> None:
        self.sampler = inputs.as_function("sampler", sampler)

    def __call__(self, key: Key) -> Vector:
        theta = jnp.atleast_1d(inputs.as_result("theta1", self.sampler(key), None))
        inputs.check_output("theta1.sampler", theta, (theta.size,))
        return theta

    def sample(self, key: Key, normals: Vector) -> Vector:
        return self(key).astype(normals.dtype)

    def sizes(self) -> list[Size]:
        theta = jax.eval_shape(lambda: self(jax.random.key(0)))
        return list_sizes("the sampled theta1", theta, "p")


def as_start(theta1: Any) -> Array | RandomStart:
    """Return a problem's `theta1` as an array or a `RandomStart`."""
    if isinstance(theta1, RandomStart):
        return theta1
    return SampledStart(theta1) if callable(theta1) else inputs.as_numbers("theta1", theta1, 0, 1)
