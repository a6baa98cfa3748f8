"""Means of a model's gradient and its derivatives over rows that are held in memory."""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from ...core.arrays import PyTree
from ...model.data.plug_in import PlugInModel, kernel_bandwidth
from ..data import rows
from ..one_pass.tallies import Spread, column_sums
from . import terms
from .terms import Point, Terms


class Means(NamedTuple):
    """In a point's coordinates."""

    g: np.ndarray
    square: float  # of the length of a row's gradient
    H: np.ndarray
    M: np.ndarray


def block_size(p: int, most: int) -> int:
    """A power of two, for which a block's gradients stay in the cache."""
    return int(np.clip(2**19 >> p.bit_length(), 256, most))


class Sample:
    def __init__(self, model: PlugInModel, pieces: Iterable[PyTree], p: int) -> None:
        self.model, self.p = model, p
        self.blocks = list(rows.blocks(pieces, block_size(p, 1024)))
        self.n = sum(count for _, count in self.blocks)

    def pieces(self) -> Iterator[PyTree]:
        return (rows.sliced(block, 0, count) for block, count in self.blocks)

    @property
    def has_kernel(self) -> bool:
        """Whether H is a kernel estimate, which needs a bandwidth."""
        return type(self.model).residual is not PlugInModel.residual

    @property
    def may_jump(self) -> bool:
        """Whether the model supplies its own H, so that its gradient need not be continuous."""
        return self.model.hessian is not None or self.has_kernel

    def narrowest(self) -> float:
        """The least variance over the mean square, among the columns that vary."""
        columns = rows.as_columns(rows.joined(*self.pieces()))
        varying = columns[np.ptp(columns, axis=1) > 0]
        return (varying.var(axis=1) / (varying**2).mean(axis=1)).min(initial=1)

    def mean_statistic(self) -> np.ndarray:
        if self.model.statistic is None:
            return np.zeros(1)
        return reduce(np.add, map(column_sums, self._by_row(terms.statistics))) / self.n

    def with_bandwidth(self, point: Point, n: int | None = None) -> Point:
        """For a kernel estimate of H from n rows like these."""
        if not self.has_kernel:
            return point
        sizes = abs(np.concatenate(list(self._by_row(terms.residuals, point))))
        # Ties at the start, such as many zeros, would leave no width.
        spread = np.median(sizes[sizes >= 1e-9 * sizes.mean()])
        return point._replace(bandwidth=np.array(kernel_bandwidth(spread, n or self.n)))

    def terms(self, point: Point) -> Iterator[Terms]:
        return (terms.terms_of(self.model, point, *block) for block in self.blocks)

    def means(self, point: Point) -> Means:
        return means_of(self.terms(point), self.n)

    def jacobians(self, point: Point) -> tuple[np.ndarray, np.ndarray]:
        """H and M."""
        return self.means(point)[2:]

    def noise(self, point: Point) -> Spread:
        """Of the gradient and ε, side by side."""
        return spread_of(np.hstack(each[:2]) for each in self.terms(point))

    def gradients(self, point: Point, offsets: np.ndarray, smoothed: bool = True) -> np.ndarray:
        """The mean gradient at each of the offsets (u, z)."""
        points, smoothed = point.moved(offsets), smoothed and self.has_kernel
        sums = (terms.summed_gradients(self.model, points, *x, smoothed) for x in self.blocks)
        return reduce(np.add, sums) / self.n

    def remainder(self, point: Point, factor: np.ndarray) -> Spread:
        """½ ∇²g : C for each row, where C = factor · factorᵀ is a covariance of (u, z)."""
        return spread_of(self._by_row(terms.remainders, point, factor))

    def skew(self, point: Point, i: int, j: int) -> Spread:
        """Of J_ij − J_ji, for the Hessian J of one row."""
        first, second = point.basis.T[[i, j]]
        pairs = zip(
            *(self._by_row(terms.slopes_along, point, x) for x in (second, first)), strict=True
        )
        return spread_of((a @ first - b @ second)[:, None] for a, b in pairs)

    def _by_row(self, program: Callable, *arguments: PyTree) -> Iterator[np.ndarray]:
        for block, count in self.blocks:
            yield np.asarray(program(self.model, *arguments, block))[:count]


def means_of(blocks: Iterable[Terms], n: int) -> Means:
    sums: Iterator[tuple] = ((column_sums(x.g), np.vdot(x.g, x.g), x.H, x.M) for x in blocks)
    total = reduce(lambda a, b: tuple(map(np.add, a, b)), sums)
    return Means(*(each / n for each in total))


def spread_of(blocks: Iterable[np.ndarray]) -> Spread:
    return reduce(Spread.merged, map(Spread.of, blocks))
