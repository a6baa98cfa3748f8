"""Summaries of a stream of vectors, in memory that does not grow.

`fit`'s pilot starts them, and its one pass adds to them. `add` returns a new summary, so an update
leaves the earlier fit as it was. `Order` also tests that the rows come in random order, and
independent rows fail such a test about once in 10¹⁰ times.
"""

from collections.abc import Iterable
from functools import reduce
from itertools import repeat
from typing import NamedTuple

import numpy as np

from ..core.arrays import Number, PyTree
from . import rows
from .rows import FitError

BRIDGE_LIMIT = 4  # A Brownian bridge passes x with probability 2·exp(−2x²).
Z_LIMIT = 7
REMEDY = "shuffle the rows, as fit does with data in memory, or else look for outliers"
_MOST_BATCHES = 64
_ORDER_GROUP_ROWS = 4096


def sum_rows(values: np.ndarray) -> np.ndarray:
    # For a few columns this product is many times faster than `sum`.
    return np.ones(len(values)) @ values


class Spread(NamedTuple):
    """The mean and the covariance of n vectors."""

    n: int
    mean: np.ndarray
    products: np.ndarray  # summed, about the mean

    @classmethod
    def empty(cls, size: int) -> "Spread":
        return cls(0, np.zeros(size), np.zeros((size, size)))

    @classmethod
    def from_values(cls, values: np.ndarray) -> "Spread":
        """Summarise a matrix's rows. A mean that is far above their spread costs digits."""
        n = len(values)
        mean = sum_rows(values) / n
        return cls(n, mean, values.T @ values - np.outer(n * mean, mean))

    @classmethod
    def from_pieces(cls, pieces: Iterable[np.ndarray]) -> "Spread":
        return reduce(cls.merge, map(cls.from_values, pieces))

    def add(self, values: np.ndarray) -> "Spread":
        return self.merge(Spread.from_values(values)) if len(values) else self

    def merge(self, other: "Spread") -> "Spread":
        n = self.n + other.n
        gap = other.mean - self.mean
        share = other.n / n
        products = self.products + other.products + self.n * share * np.outer(gap, gap)
        return Spread(n, self.mean + share * gap, products)

    @property
    def covariance(self) -> np.ndarray:
        return self.products / self.n


class Batches(NamedTuple):
    """Sums over 32 to 64 equal batches of n vectors, which merge in pairs as the stream grows."""

    n: int
    size: int  # of one batch
    sums: np.ndarray

    @classmethod
    def empty(cls, width: int) -> "Batches":
        return cls(0, 1, np.zeros((_MOST_BATCHES, width)))

    def add(self, values: np.ndarray, centre: Number = 0) -> "Batches":
        """Return the batches with more rows of values, each less the centre."""
        n = self.n + len(values)
        size = self.size
        sums = self.sums.copy()
        while n > size * _MOST_BATCHES:
            size *= 2
            sums = np.vstack([sums[::2] + sums[1::2], 0 * sums[::2]])
        # The batches that the new rows fall into, and the row at which each of those starts.
        batches = np.arange(self.n // size, (n - 1) // size + 1)
        starts = np.maximum(batches * size - self.n, 0)
        if len(batches) > 8:
            added = np.add.reduceat(values, starts)
        else:  # Long batches are summed several times faster as products.
            added = np.array([sum_rows(part) for part in np.split(values, starts[1:])])
        counts = np.diff(starts, append=len(values))
        sums[batches] += added - counts[:, None] * centre
        return Batches(n, size, sums)

    @property
    def means(self) -> np.ndarray:
        """The mean of each whole batch."""
        return self.sums[: self.n // self.size] / self.size

    @property
    def bridge(self) -> np.ndarray:
        """The centred partial sums over √n, which for independent rows are a Brownian bridge."""
        ends = np.minimum(self.size * np.arange(1, _MOST_BATCHES + 1), self.n)
        sums = self.sums.cumsum(axis=0)
        return (sums - np.outer(ends / self.n, sums[-1])) / np.sqrt(self.n)


class Order(NamedTuple):
    """Sums of each column's distance d from a fixed centre, which test the order of the rows."""

    centre: np.ndarray
    previous: np.ndarray  # the latest row's d
    batches: Batches  # of d and |d|
    sums: np.ndarray  # of d², of d_t·d_{t−1}, and of the square of that

    @classmethod
    def from_rows(cls, piece: PyTree) -> "Order":
        centre = rows.as_columns(rows.cut(piece, 0, _ORDER_GROUP_ROWS)).mean(axis=1)
        size = len(centre)
        order = cls(centre, 0 * centre, Batches.empty(2 * size), np.zeros((3, size)))
        return reduce(cls.add, rows.regroup([piece], repeat(_ORDER_GROUP_ROWS)), order)

    def add(self, piece: PyTree) -> "Order":
        d = rows.as_columns(piece)
        d -= self.centre[:, None]
        lagged = d[:, 1:] * d[:, :-1]
        across = d[:, 0] * self.previous  # the one pair that straddles two pieces
        sums = np.vecdot(d, d), lagged.sum(axis=1) + across, np.vecdot(lagged, lagged) + across**2
        batches = self.batches.add(np.vstack([d, abs(d)]).T)
        return Order(self.centre, d[:, -1].copy(), batches, self.sums + sums)

    def check(self, layout: rows.Layout) -> None:
        """Raise if a column drifts along the rows, or is correlated from one row to the next."""
        n = self.batches.n
        squares, lagged, lagged_squares = self.sums
        # These three have a row for d, and a row for |d|.
        means = self.batches.sums.sum(axis=0).reshape(2, -1) / n
        # The floor is for a constant column, or the |d| of a fair coin: mere rounding.
        variances = squares / n - means**2 + 1e-9 * squares / n + 1e-300
        drifts = abs(self.batches.bridge).max(axis=0).reshape(2, -1) / np.sqrt(variances)

        lagged_se = np.hypot(np.sqrt(lagged_squares), np.sqrt(n) * variances[0])
        lagged_z = abs(lagged - n * means[0] ** 2) / lagged_se
        for excess, symptom in (
            (drifts[0] / BRIDGE_LIMIT, "the mean of {} drifts along the rows, as in a sorted file"),
            (drifts[1] / BRIDGE_LIMIT, "the spread of {} drifts along the rows"),
            (lagged_z / Z_LIMIT, "{} is correlated from one row to the next"),
        ):
            if excess.max() > 1:
                cause = symptom.format(layout.labels[excess.argmax()])
                raise FitError(f"the run has not settled: {cause}; {REMEDY}")
