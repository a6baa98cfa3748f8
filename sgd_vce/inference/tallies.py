"""Summaries of a stream of vectors, in memory that does not grow. `add` returns a new one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..core.arrays import Array

_MOST_BATCHES = 64


class Spread(NamedTuple):
    """A mean and a covariance."""

    n: int
    mean: np.ndarray
    products: np.ndarray  # about the mean

    @classmethod
    def empty(cls, size: int) -> "Spread":
        return cls(0, np.zeros(size), np.zeros((size, size)))

    def add(self, block: Array, start: int, stop: int) -> "Spread":
        mean, products = map(np.asarray, _moments(block, start, stop))
        n = self.n + stop - start
        gap, share = mean - self.mean, (stop - start) / n
        products = self.products + products + self.n * share * np.outer(gap, gap)
        return Spread(n, self.mean + share * gap, products)

    @property
    def covariance(self) -> np.ndarray:
        return self.products / self.n


@jax.jit
def _moments(block: Array, start: Array, stop: Array) -> tuple[Array, Array]:
    """In XLA: on a busy machine, the threads of NumPy's BLAS take ten times as long as the pass."""
    index = jnp.arange(len(block))[:, None]
    inside = (start <= index) & (index < stop)
    mean = jnp.where(inside, block, 0).sum(axis=0) / (stop - start).astype(block.dtype)
    centred = jnp.where(inside, block - mean[None], 0)
    return mean, centred.T @ centred


class Batches(NamedTuple):
    """Sums over 32 to 64 equal batches, which merge in pairs as the stream grows."""

    n: int
    size: int
    sums: np.ndarray

    @classmethod
    def empty(cls, width: int) -> "Batches":
        return cls(0, 1, np.zeros((_MOST_BATCHES, width)))

    def add(self, values: np.ndarray) -> "Batches":
        n, size, sums = self.n + len(values), self.size, self.sums.copy()
        while n > size * _MOST_BATCHES:
            size, sums = 2 * size, np.vstack([sums[::2] + sums[1::2], 0 * sums[::2]])
        batches = np.arange(self.n // size, (n - 1) // size + 1)
        sums[batches] += np.add.reduceat(values, np.maximum(batches * size - self.n, 0))
        return Batches(n, size, sums)

    def means(self) -> np.ndarray:
        """Of the whole batches."""
        return self.sums[: self.n // self.size] / self.size

    def wander(self) -> np.ndarray:
        """The centred partial sums over √n, which for independent rows are a Brownian bridge."""
        ends = np.minimum(self.size * np.arange(1, _MOST_BATCHES + 1), self.n)
        sums = self.sums.cumsum(axis=0)
        return (sums - np.outer(ends / self.n, sums[-1])) / np.sqrt(self.n)
