"""Tests that the rows come in random order. Independent rows fail one about once in 10¹⁰ times."""

from functools import reduce
from itertools import repeat
from typing import NamedTuple

import numpy as np

from ...core.arrays import PyTree
from ..one_pass.tallies import Batches
from . import rows
from .failure import FitError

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
