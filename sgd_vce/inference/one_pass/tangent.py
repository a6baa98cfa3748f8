"""The gradient of the rows after the pilot, as a linear function of θ and ν.

Each row's gradient and its slopes are taken at the estimate so far, which is renewed whenever the
rows double. For a linear model the sum of those tangents is exact. A row with great leverage or
a huge gradient is held whole instead, as it can pull the estimate far from those points.
"""

from itertools import chain
from typing import NamedTuple

import numpy as np

from ...core.arrays import PyTree
from ..data import rows
from ..pilot.noise import columns
from ..pilot.pilot import Pilot
from ..pilot.sample import Means, Sample
from ..pilot.terms import Point, Terms, terms_of
from .tallies import Batches, Spread, column_sums


class Stage(NamedTuple):
    """Rows whose tangents are taken at one point."""

    start: int  # the number of rows before them
    offset: np.ndarray  # (u, z), from the pilot's point
    point: Point
    drift: np.ndarray  # H·u
    square: float  # the tangent's, at the start
    noise: Spread  # of the noise's columns


class Tangent(NamedTuple):
    """Sums in the pilot's coordinates: at (u, z), the rows' gradients sum to g + H·u + M·z."""

    g: np.ndarray
    H: np.ndarray
    M: np.ndarray
    eps: np.ndarray  # the statistic, less the pilot's ν
    square: float  # of the length of ξ + Mε, over all the rows from the first
    stages: tuple[Stage, ...]
    batches: Batches  # of ξ + Mε at the pilot's point, from the first row on
    held: tuple[PyTree, ...]

    @classmethod
    def empty(cls, pilot: Pilot) -> "Tangent":
        p, q = pilot.means.M.shape
        sums = np.zeros(p), np.zeros((p, p)), np.zeros((p, q)), np.zeros(q)
        return cls(*sums, pilot.n * pilot.noise.total.trace(), (), pilot.batches, ())

    @property
    def n(self) -> int:
        return sum(stage.noise.n for stage in self.stages)

    def root(self, pilot: Pilot) -> tuple[np.ndarray, np.ndarray]:
        """The (u, z) at which these tangents and the pilot's sum to 0, and their mean H."""
        n, (g, _, H, M) = pilot.n + self.n, pilot.means
        z, H = self.eps / n, (self.H + pilot.n * H) / n
        u = -np.linalg.solve(H, (self.g + pilot.n * g + (self.M + pilot.n * M) @ z) / n)
        return np.concatenate([u, z]), H

    def renewed(self, pilot: Pilot, t: int) -> "Tangent":
        """With a new stage after t rows."""
        offset, H = self.root(pilot)
        point = pilot.sample.with_bandwidth(pilot.point.moved(offset), 2 * t)
        noise = Spread.empty(len(pilot.spread.mean))
        stage = Stage(t, offset, point, H @ offset[: len(H)], self.square, noise)
        return self._replace(stages=(*self.stages, stage))

    def standing_out(self, leverages: np.ndarray) -> np.ndarray:
        """The limit grows with the rows, so that only O(p) are ever held."""
        return ~(leverages <= 8 * len(self.H) + self.stages[-1].start / 64)

    def add(self, pilot: Pilot, block: PyTree, terms: Terms, outlying: np.ndarray) -> "Tangent":
        """`outlying` marks the rows whose leverage stands out."""
        held, (*earlier, stage), p = self.held, self.stages, len(self.H)
        values = columns(terms, pilot.loading)
        squares = np.einsum("ni,ni->n", values[:, :p], values[:, :p])
        square = self.square + squares.sum(where=~outlying)
        if (outlying := outlying | ~(squares <= stage.square / 8)).any():
            held = (*held, rows.chosen(block, np.flatnonzero(outlying)))
            if not len(kept := np.flatnonzero(~outlying)):
                return self._replace(square=square, held=held)
            others = rows.padded(rows.chosen(block, kept), rows.length(block))
            terms = terms_of(pilot.sample.model, stage.point, others, len(kept))
            values = values[kept]
        u, z = stage.offset[:p], stage.offset[p:]
        return Tangent(
            self.g + column_sums(terms.g) - terms.H @ u - terms.M @ z,
            self.H + terms.H,
            self.M + terms.M,
            self.eps + column_sums(terms.eps) + len(values) * z,
            square,
            (*earlier, stage._replace(noise=stage.noise.add(values))),
            self.batches.add(values[:, :p], stage.drift),
            held,
        )

    def remainder(self, pilot: Pilot, offset: np.ndarray) -> np.ndarray:
        """What the tangents miss of their rows' summed gradient at an offset, from the pilot's."""
        starts = np.array([stage.offset for stage in self.stages])
        points = np.vstack([starts, (starts + offset) / 2, offset])
        found = pilot.sample.gradients(pilot.point, points)
        at_start, halfway = np.split(found[:-1], 2)
        return 2 * np.array([x.noise.n for x in self.stages]) @ (at_start - 2 * halfway + found[-1])


class AllRows(Sample):
    """For the solver: the pilot's rows and the held ones as they are, and the others' tangent."""

    def __init__(self, pilot: Pilot, tangent: Tangent) -> None:
        self.pilot, self.tangent, self.held = pilot, tangent, pilot.sample
        if tangent.held:
            pieces = chain(pilot.sample.pieces(), tangent.held)
            self.held = Sample(pilot.sample.model, pieces, pilot.sample.p)
        self.model, self.p, self.blocks = self.held.model, self.held.p, self.held.blocks
        self.n = self.held.n + tangent.n
        self.to_pilot = np.linalg.inv(pilot.point.basis)

    def mean_statistic(self) -> np.ndarray:
        origin = self.pilot.point.nu
        ahead = self.held.n * (self.held.mean_statistic() - origin) + self.tangent.eps
        return origin + ahead / self.n

    def noise(self, point: Point) -> Spread:
        return self.held.noise(point)

    def means(self, point: Point) -> Means:
        return self.with_tangent(point, self.held.means(point))

    def with_tangent(self, point: Point, of_held: Means) -> Means:
        share, change = self.held.n / self.n, self.to_pilot @ point.basis
        g, H = self.sum_tangents(point)
        return Means(
            share * of_held.g + g / self.n,
            of_held.square,
            share * of_held.H + H / self.n,
            share * of_held.M + change.T @ self.tangent.M / self.n,
        )

    def sum_tangents(self, point: Point) -> tuple[np.ndarray, np.ndarray]:
        change = self.to_pilot @ point.basis
        return self._linear(point), change.T @ self.tangent.H @ change

    def jittered(self) -> Sample:
        """The pilot has shown that the columns are not collinear."""
        return self

    def gradients(self, point: Point, offsets: np.ndarray, smoothed: bool = True) -> np.ndarray:
        of_held = self.held.n * self.held.gradients(point, offsets, smoothed)
        return (of_held + self._linear(point.moved(offsets))) / self.n

    def offset_of(self, point: Point) -> np.ndarray:
        """(u, z) from the pilot's point."""
        origin = self.pilot.point
        return np.hstack([(point.theta - origin.theta) @ self.to_pilot.T, point.nu - origin.nu])

    def _linear(self, point: Point) -> np.ndarray:
        slopes = np.hstack([self.tangent.H, self.tangent.M])
        return (self.tangent.g + self.offset_of(point) @ slopes.T) @ (self.to_pilot @ point.basis)
