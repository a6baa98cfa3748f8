"""Random starting points θ_1."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from ..core import inputs
from ..core.arrays import Array, matvec
from ..core.inputs import Size, sizes_of
from .covariance import cholesky, covariance
from .parts import Part, describes


class RandomStart(Part):
    _pinned_methods: ClassVar = "sample", "moments"

    def _rehearse(self, t: Array, theta: Array, eps: Array) -> None:
        self.sample(jax.random.key(0, impl="threefry2x32"), theta)
        self.moments()

    @abstractmethod
    def sample(self, key: Array, normals: Array) -> Array:
        """θ_1 on one path, from its own key or its own p standard normals."""

    @describes("sample")
    def moments(self) -> tuple[Array, Array] | None:
        """The mean and the covariance of θ_1, where they are known."""
        return None


class GaussianStart(RandomStart):
    """θ_1 ~ N(mean, cov). A scalar `cov` means cov · I."""

    mean: Array
    cov: Array

    def __init__(self, mean: Any, cov: Any = 1.0) -> None:
        self.mean = inputs.numbers("mean", mean, 0, 1)
        self.cov = covariance("cov", cov)

    def sample(self, key: Array, normals: Array) -> Array:
        return self.mean + matvec(cholesky(self.cov), normals)

    def moments(self) -> tuple[Array, Array]:
        return self.mean, self.cov

    def sizes(self) -> list[Size]:
        return sizes_of("theta1.mean", self.mean, "p") + sizes_of("theta1.cov", self.cov, "pp")


class SampledStart(RandomStart):
    """θ_1 = sampler(key)."""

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
