"""TODO"""

from functools import reduce
from itertools import repeat
from typing import NamedTuple

import numpy as np

from ..core.arrays import PyTree
from . import rows
from .rows import FitError

# SECTION: Summaries of a stream of vectors, in memory that does not grow. `add` returns a new one.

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


# SECTION: Tests that the rows come in random order. Independent rows fail one about once in 10¹⁰ times.

BRIDGE_LIMIT = 4  # A Brownian bridge passes x with probability 2·exp(−2x²).
Z_LIMIT = 7
REMEDY = "shuffle the rows, as fit does with data in memory, or else look for outliers"
_GROUP = 4096


class Order(NamedTuple):
    """Sums of each column's distance d from a fixed centre."""

    centre: np.ndarray
    previous: np.ndarray
    batches: Batches  # of d and |d|
    sums: np.ndarray  # of d², of d_t·d_{t−1}, and of the square of that

    @classmethod
    def of(cls, first: PyTree) -> "Order":
        centre = rows.as_columns(rows.sliced(first, 0, _GROUP)).mean(axis=1)
        size = len(centre)
        order = cls(centre, 0 * centre, Batches.empty(2 * size), np.zeros((3, size)))
        return reduce(cls.add, rows.regrouped([first], repeat(_GROUP)), order)

    def add(self, group: PyTree) -> "Order":
        d = rows.as_columns(group)
        d -= self.centre[:, None]
        lagged = d[:, 1:] * d[:, :-1]
        across = d[:, 0] * self.previous
        sums = np.vecdot(d, d), lagged.sum(axis=1) + across, np.vecdot(lagged, lagged) + across**2
        batches = self.batches.add(np.vstack([d, abs(d)]).T)
        return Order(self.centre, d[:, -1].copy(), batches, self.sums + sums)

    def check(self, layout: rows.Layout) -> None:
        n, (squares, lagged, lagged_squares) = self.batches.n, self.sums
        means = self.batches.sums.sum(axis=0).reshape(2, -1) / n
        # The floor is for a constant column, or the |d| of a fair coin: mere rounding.
        variances = squares / n - means**2 + 1e-9 * squares / n + 1e-300
        drifts = abs(self.batches.wander()).max(axis=0).reshape(2, -1) / np.sqrt(variances)
        scale = np.hypot(np.sqrt(lagged_squares), np.sqrt(n) * variances[0])
        echo = abs(lagged - n * means[0] ** 2) / scale
        for excess, symptom in (
            (drifts[0] / BRIDGE_LIMIT, "the mean of {} drifts along the rows, as in a sorted file"),
            (drifts[1] / BRIDGE_LIMIT, "the spread of {} drifts along the rows"),
            (echo / Z_LIMIT, "{} is correlated from one row to the next"),
        ):
            if excess.max() > 1:
                cause = symptom.format(layout.labels()[excess.argmax()])
                raise FitError(f"the run has not settled: {cause}; {REMEDY}")
