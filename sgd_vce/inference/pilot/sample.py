"""Means of a model's gradient and its derivatives over rows that are held in memory."""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import NamedTuple

import jax
import numpy as np

from ...core.arrays import PyTree
from ...model.data.plug_in import PlugInModel, kernel_bandwidth
from ...model.data.ready_made import Quantile
from ..data import rows
from ..data.failure import FitError
from ..one_pass.tallies import Spread, column_sums
from . import terms
from .bandwidth import Bandwidth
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


def quantile_level(model: PlugInModel) -> float | None:
    """τ, if the model's gradient is that of a quantile regression."""
    methods = type(model).g, type(model).residual
    if isinstance(model, Quantile) and methods == (Quantile.g, Quantile.residual):
        return float(model.tau)
    return None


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

    @property
    def tau(self) -> float | None:
        return quantile_level(self.model)

    def jittered(self) -> "Sample":
        """The same rows, with each column that was rounded to float32 moved by as much again."""
        return Sample(self.model, [jax.tree.map(_jitter, rows.joined(*self.pieces()))], self.p)

    def mean_statistic(self) -> np.ndarray:
        if self.model.statistic is None:
            return np.zeros(1)
        return reduce(np.add, map(column_sums, self._by_row(terms.statistics))) / self.n

    def with_bandwidth(self, point: Point, n: int | None = None) -> Point:
        """For a kernel estimate of H from n rows like these."""
        if not self.has_kernel:
            return point
        if isinstance(point.bandwidth, Bandwidth):
            return point._replace(
                bandwidth=point.bandwidth._replace(n=np.array(n or self.n, float))
            )
        sizes = abs(np.concatenate(list(self._by_row(terms.residuals, point))))
        # Ties at the start, such as many zeros, would leave no width.
        spread = np.median(sizes[sizes >= 1e-9 * sizes.mean()])
        return point._replace(bandwidth=np.array(kernel_bandwidth(spread, n or self.n)))

    def terms(self, point: Point) -> Iterator[Terms]:
        return (terms.terms_of(self.model, point, *block) for block in self.blocks)

    def means(self, point: Point) -> Means:
        return means_of(self.terms(point), self.n)

    def finite_means(self, point: Point) -> Means:
        means = self.means(point)
        if not all(np.isfinite(each).all() for each in (means.g, means.H, means.M, point.nu)):
            raise FitError(
                "the gradient, its slope or the statistic is not finite at θ = "
                f"{point.theta.round(12)}; check the model's logarithms, roots and divisions, or "
                "change theta1"
            )
        return means

    def sum_tangents(self, point: Point) -> tuple[np.ndarray, np.ndarray]:
        """The summed g and H of the rows that are counted but not held. Here there are none."""
        return np.zeros(self.p), np.zeros((self.p, self.p))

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


def _jitter(part: np.ndarray) -> np.ndarray:
    single = part.astype(np.float32)
    # Whole numbers and short fractions are exact in float32, but do not need its last bit.
    needs_last_bit = (single.view(np.int32) % 2 == 1) & (part % 1 != 0)
    rounded = (single == part).all(axis=0) & needs_last_bit.any(axis=0)
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, part.shape)
    return np.where(rounded, part + noise * np.spacing(single), part)


def means_of(blocks: Iterable[Terms], n: int) -> Means:
    sums: Iterator[tuple] = ((column_sums(x.g), np.vdot(x.g, x.g), x.H, x.M) for x in blocks)
    total = reduce(lambda a, b: tuple(map(np.add, a, b)), sums)
    return Means(*(each / n for each in total))


def spread_of(blocks: Iterable[np.ndarray]) -> Spread:
    return reduce(Spread.merged, map(Spread.of, blocks))
