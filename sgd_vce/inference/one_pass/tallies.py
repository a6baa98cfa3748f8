"""Summaries of a stream of vectors, in memory that does not grow. `add` returns a new one."""

from typing import NamedTuple

import numpy as np

_MOST_BATCHES = 64


class Spread(NamedTuple):
    """A mean and a covariance."""

    n: int
    mean: np.ndarray
    products: np.ndarray  # about the mean

    @classmethod
    def empty(cls, size: int) -> "Spread":
        return cls(0, np.zeros(size), np.zeros((size, size)))

    @classmethod
    def of(cls, values: np.ndarray) -> "Spread":
        """Of values whose mean is not far above their spread, as it costs digits."""
        mean = column_sums(values) / len(values)
        return cls(len(values), mean, values.T @ values - np.outer(len(values) * mean, mean))

    def add(self, values: np.ndarray) -> "Spread":
        return self.merged(Spread.of(values)) if len(values) else self

    def merged(self, other: "Spread") -> "Spread":
        n = self.n + other.n
        gap, share = other.mean - self.mean, other.n / n
        products = self.products + other.products + self.n * share * np.outer(gap, gap)
        return Spread(n, self.mean + share * gap, products)

    @property
    def covariance(self) -> np.ndarray:
        return self.products / self.n


def column_sums(values: np.ndarray) -> np.ndarray:
    """Of each column. For a few columns this product is many times faster than `sum`."""
    return np.ones(len(values)) @ values


class Batches(NamedTuple):
    """Sums over 32 to 64 equal batches, which merge in pairs as the stream grows."""

    n: int
    size: int
    sums: np.ndarray

    @classmethod
    def empty(cls, width: int) -> "Batches":
        return cls(0, 1, np.zeros((_MOST_BATCHES, width)))

    def add(self, values: np.ndarray, centre: np.ndarray | float = 0) -> "Batches":
        """With more rows of values, each less the centre."""
        n, size, sums = self.n + len(values), self.size, self.sums.copy()
        while n > size * _MOST_BATCHES:
            size, sums = 2 * size, np.vstack([sums[::2] + sums[1::2], 0 * sums[::2]])
        batches = np.arange(self.n // size, (n - 1) // size + 1)
        starts = np.maximum(batches * size - self.n, 0)
        if len(batches) > 8:
            added = np.add.reduceat(values, starts)
        else:  # Long batches are summed several times faster as products.
            added = np.array([column_sums(part) for part in np.split(values, starts[1:])])
        sums[batches] += added - np.diff(starts, append=len(values))[:, None] * centre
        return Batches(n, size, sums)

    def means(self) -> np.ndarray:
        """Of the whole batches."""
        return self.sums[: self.n // self.size] / self.size

    def wander(self) -> np.ndarray:
        """The centred partial sums over √n, which for independent rows are a Brownian bridge."""
        ends = np.minimum(self.size * np.arange(1, _MOST_BATCHES + 1), self.n)
        sums = self.sums.cumsum(axis=0)
        return (sums - np.outer(ends / self.n, sums[-1])) / np.sqrt(self.n)
