"""TODO"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import numpy as np

from ..core.arrays import PyTree
from ..model.covariance import cholesky
from ..model.gains import PowerGain
from ..model.problem import StepSize
from . import rows
from .newton import check_symmetric, resolution, solve
from .rows import FitError
from .sample import Bandwidth, Means, Point, Sample, Terms, means_of, quantile_level
from .source import Source
from .tallies import Batches, Order, Spread
from .whitening import whitening

# SECTION: The covariances of a row's noise, and the number of rows that inform each coefficient.


class SampleNoise(NamedTuple):
    total: np.ndarray  # Cov(ξ + Mε)
    joint: np.ndarray  # Cov(ξ, Mε)
    Q: np.ndarray

    @classmethod
    def of(cls, covariance: np.ndarray, loading: np.ndarray | None, M: np.ndarray) -> "SampleNoise":
        """From the covariance of the `columns` for this loading, which is near M."""
        p, q = M.shape
        if loading is None:
            return cls(covariance, np.pad(covariance, (0, p)), np.zeros((q, q)))
        total = np.hstack([np.eye(p), np.zeros((p, p)), M - loading])
        xi = np.eye(p, 2 * p + q, p)
        both = np.vstack([xi, total - xi])
        return cls(total @ covariance @ total.T, both @ covariance @ both.T, covariance[-q:, -q:])

    @property
    def S(self) -> np.ndarray:
        return self.joint[: len(self.total), : len(self.total)]

    @property
    def apart(self) -> np.ndarray:
        """Cov(ξ) + Cov(Mε): the iterates feel both, even where they cancel in the average."""
        return self.S + self.joint[len(self.total) :, len(self.total) :]


def columns(terms: Terms, loading: np.ndarray | None) -> np.ndarray:
    """Each row's ξ + loading·ε, ξ and ε; or ξ alone, where there is no nuisance.

    The sum has its own columns, as it may be far smaller than its two parts.
    """
    if loading is None:
        return terms.g
    return np.hstack([terms.g + terms.eps @ loading.T, terms.g, terms.eps])


class Informing(NamedTuple):
    """For each coefficient, how many equal rows would carry its information, and its variance."""

    information: np.ndarray
    variance: np.ndarray
    fitted: np.ndarray  # the share of its variance that the residuals miss, by being fitted

    @classmethod
    def plenty(cls, p: int) -> "Informing":
        return cls(np.full(p, np.inf), np.full(p, np.inf), np.zeros(p))

    @classmethod
    def of(
        cls, sample: Sample, point: Point, H: np.ndarray, M: np.ndarray, total: np.ndarray, n: int
    ) -> "Informing":
        """The matrices are means over n rows, of which the sample holds all that stand out."""
        axes = np.linalg.solve(H.T, point.basis.T)
        axes = axes / np.sqrt(np.einsum("ij,ij->j", axes, H @ axes))
        if sample.tau is not None:  # Only the rows in its tail inform a quantile.
            count = _count_equal_rows(sample, point, axes, n)
            return cls.plenty(len(H))._replace(information=min(sample.tau, 1 - sample.tau) * count)
        deviations = np.sqrt(abs(np.einsum("ij,ij->j", axes, total @ axes))) + 1e-150
        frames = (point._replace(basis=point.basis @ x) for x in (axes, whitening(H)[0]))
        sums = np.zeros((3, len(H)))
        for terms, whitened in zip(*map(sample.terms, frames), strict=True):
            shares = terms.roots**2
            variances = ((terms.g + terms.eps @ M.T @ axes) / deviations) ** 2
            # Of a Hessian of higher rank, only a part of the leverage bears on a coefficient.
            leverages = whitened.leverages()[:, None] if whitened.rank_one else shares
            products = shares**2, variances**2, shares * leverages
            sums += [product.sum(axis=0) for product in products]
        return cls(n**2 / sums[0], n**2 / sums[1], sums[2] / n**2)

    def freedom(self) -> np.ndarray:
        """The degrees of freedom, which are k − 1 for the mean of k equal rows."""
        return self.information * (1 - self.fitted)

    def rows(self) -> np.ndarray:
        """The effective number. A Gaussian row counts for a third of one in `variance`."""
        return np.minimum(self.freedom() + 1, 3 * self.variance)


def _count_equal_rows(sample: Sample, point: Point, axes: np.ndarray, n: int) -> np.ndarray:
    """How many equal rows would carry a quantile regression's information along each axis."""
    assert isinstance(point.bandwidth, Bandwidth)
    x = rows.joined(*sample.pieces())[0].reshape(-1, sample.p)
    shares = point.bandwidth.expected_roots(x, point.basis @ axes) ** 2
    # These sum to less than n where H came out high.
    squared_total = np.minimum(n**2, shares.sum(axis=0) ** 2 * n / sample.n)
    return squared_total / (shares**2).sum(axis=0) * (1 - sample.p / n)  # p rows are fitted


# SECTION: The first rows, solved exactly. They set the start, preconditioner, step and gain.

_FEWEST_ROWS, _MOST_STREAMED_NUMBERS = 2**8, 2**25
_D, _ALPHA, _RHO = 0.3, 0.55, 0.6
_LARGEST_SHARE = 1 / 8  # of the information in any direction, for one row
# How far the gradient may stray from its tangent within two standard errors.
_BEND, _BEND_IN_NU, _JUMP = 0.1, 0.5, 0.25
_MOST_DIRECTIONS = 16
# A bend that is too sharp for so many halvings counts as a jump. In θ, `few_rows` reports the rest.
_HALVINGS, _HALVINGS_IN_NU = 40, 22


class Pilot(NamedTuple):
    """Its matrices are whitened, so that H = I."""

    sample: Sample
    point: Point
    means: Means
    loading: np.ndarray | None  # M, or None with no nuisance
    noise: SampleNoise
    spread: Spread  # of the noise's columns
    batches: Batches  # of ξ + Mε
    leverage: float  # the largest
    kurtosis: float  # the mean leverage, with each row weighted by its own

    @classmethod
    def of(cls, source: Source, held: PyTree, near: Point | None) -> "Pilot":
        p = len(source.theta1)
        sample = Sample(source.model, [held], p)
        point = solve(sample, source, near)
        terms = list(sample.terms(point))
        means, leverages = means_of(terms, sample.n), np.concatenate([x.leverages() for x in terms])
        check_symmetric(sample, point, means.H)
        loading = None if source.model.statistic is None else means.M
        values = np.vstack([columns(each, loading) for each in terms])
        spread, batches = Spread.of(values), Batches.empty(p).add(values[:, :p])
        noise = SampleNoise.of(spread.covariance, loading, means.M)
        of_leverages = leverages.max(), leverages @ leverages / leverages.sum()
        return cls(sample, point, means, loading, noise, spread, batches, *of_leverages)

    @property
    def n(self) -> int:
        return self.sample.n

    def suffices(self) -> bool:
        """Whether the gradient's tangent here is good enough to go on from."""
        if self.leverage > _LARGEST_SHARE * self.n:
            return False
        if self.sample.tau is not None:
            return bool(self.informing().information.min() >= _fewest_in_tail(self.sample.tau))
        bends, jumps, _, _ = self._strays(2)
        return bool((bends <= 1).all() and (jumps <= 1).all())

    def informing(self) -> Informing:
        _, _, H, M = self.means
        return Informing.of(self.sample, self.point, H, M, self.noise.total, self.n)

    def check_continuous(self, names: list[str]) -> None:
        """That autodiff gives the mean gradient's slopes, where the model does not."""
        if self.sample.may_jump and self.loading is None:
            return
        _, jumps, moved, moves = self._strays(0.5)
        for i in np.argsort(-jumps)[: (jumps > 1).sum()]:
            in_nu = moved[i] >= len(names)
            if self.sample.may_jump and not in_nu:
                continue
            if self._jumps_along(moves[i], _HALVINGS_IN_NU if in_nu else _HALVINGS):
                raise FitError(
                    "the gradient is far from its tangent within the standard errors of "
                    f"{'the nuisance' if in_nu else names[moved[i]]}; it may jump, and then "
                    "autodiff misses its slope: smooth it"
                )

    def step_size(self) -> StepSize:
        """η · leverage must stay well below 2, or a row would overshoot."""
        p, apart = len(self.means.H), self.noise.apart
        D = _D / self._bias_excess(slice(p), _D * apart, _ALPHA, tolerated=1)
        # A row's Hessian times θ's error is noise too. Keep it to a tenth of the rest.
        cancellation = (apart.trace() + 1e-300) / (abs(self.noise.total.trace()) + 1e-300)
        D = min(D, (32 * self.n) ** _ALPHA / (5 * self.kurtosis * cancellation))
        least, most = 2 * self.n ** (_ALPHA - 1), self.n**_ALPHA / (2 * self.leverage)
        return StepSize(min(max(D, least), most), _ALPHA)

    def gain(self) -> PowerGain:
        part = slice(len(self.means.H), None)
        a = 1 / self._bias_excess(part, self.noise.Q, _RHO, tolerated=0.25)
        return PowerGain(max(a, self.n ** (_RHO - 1)), _RHO)

    def _bias_excess(
        self, part: slice, noise: np.ndarray, exponent: float, tolerated: float
    ) -> float:
        """A step or a gain t^−exponent gives its part of (θ, ν) about half that times its noise.

        This is the bias that follows, over the tolerated number of standard errors, or else 1.
        """
        if not noise.any():
            return 1
        basis, t = self.point.basis, 32 * self.n
        moves, weight = cholesky(noise * t**-exponent / 2).T, 1.0
        if len(moves) > _MOST_DIRECTIONS:  # Hutchinson's estimate of the trace
            signs = np.random.default_rng(0).choice([-1, 1], (_MOST_DIRECTIONS, len(moves)))
            moves, weight = signs @ moves, 1 / _MOST_DIRECTIONS
        offsets = np.zeros((len(moves), sum(self.means.M.shape)))
        offsets[:, part] = moves
        bias = abs(basis @ self._changes(offsets).mean(axis=0).sum(axis=0)) * weight
        variances = np.einsum("ij,ij->i", basis @ self.noise.total, basis)
        se = np.sqrt(abs(variances) / t) + abs(basis) @ resolution(self.point)
        return max(np.nan_to_num(bias / se / tolerated, nan=np.inf).max(), 1)

    def _changes(self, offsets: np.ndarray) -> np.ndarray:
        """In the mean gradient, at each offset and at its opposite: (2, offsets, p)."""
        found = self.sample.gradients(self.point, np.vstack([offsets, -offsets, 0 * offsets[:1]]))
        return (found[:-1] - found[-1]).reshape(2, len(offsets), -1)

    def _jumps_along(self, move: np.ndarray, halvings: int) -> bool:
        """Whether the stray from the tangent between ±move outlasts halving, as no bend's does."""
        linear = np.hstack([self.means.H, self.means.M]) @ move
        size = np.linalg.norm(linear) + np.sqrt(self.noise.apart.trace() / len(linear) / self.n)
        ends = np.array([-1.0, 1.0])
        for _ in range(halvings):
            shares = np.linspace(ends[0], ends[1], 3)
            gradients = self.sample.gradients(self.point, np.outer(shares, move))
            strays = np.linalg.norm(np.diff(gradients - np.outer(shares, linear), axis=0), axis=1)
            # One row's jump is about 1 / √n of a standard error.
            if strays.max() < 1e-3 * size / np.sqrt(self.n):
                return False
            ends = shares[:2] if strays[0] > strays[1] else shares[1:]
        return True

    def _strays(self, errors: float) -> tuple[np.ndarray, ...]:
        """Move entries of θ and ν by so many standard errors each way, and the rest with them.

        Returns the even and the odd strays from the tangent, over their limits; those entries;
        and the moves. A smooth bend is mostly even, and a jump is odd.
        """
        (_, _, H, M), basis, norm = self.means, self.point.basis, np.linalg.norm
        (p, q), entries = M.shape, np.arange(len(H))
        if p > _MOST_DIRECTIONS:  # The gradient bends most where a few rows carry the variance.
            entries = self.informing().variance.argsort()[:_MOST_DIRECTIONS]
        k, of_z = len(entries), self.noise.Q / self.n
        of_u = (self.noise.total + 1e-12 * self.noise.apart) / self.n
        of_u += np.diag(resolution(self.point) ** 2)
        se = np.sqrt(np.einsum("ij,ij->i", basis @ of_u, basis))
        moves = np.zeros((k + q, p + q))
        moves[:k, :p] = errors * (basis @ of_u / se[:, None])[entries]
        moves[k:, p:] = errors * of_z / np.sqrt(of_z.diagonal() + 1e-300)[:, None]
        linear = moves @ np.hstack([H, M]).T
        up, down = self._changes(moves) - [linear, -linear]

        sizes = norm(linear, axis=1)
        sizes[k:] = np.maximum(sizes[k:], sizes[:k].max())
        bends = norm(up + down, axis=1) / (2 * sizes) / np.repeat([_BEND, _BEND_IN_NU], [k, q])
        jumps = norm(up - down, axis=1) / (2 * sizes)
        # A jump in ν may touch one coefficient only.
        jumps[k:] = (abs((up - down)[k:] @ basis.T) / (2 * errors * se)).max(axis=1)
        return bends, jumps / _JUMP, np.concatenate([entries, p + np.arange(q)]), moves


def find_pilot(
    source: Source, pieces: Iterator[PyTree], in_memory: bool, shuffled: bool
) -> tuple[Pilot, Iterator[PyTree] | None]:
    """The fewest rows that suffice, by doubling, and the others; or else all the rows, and None."""
    most = np.inf if in_memory else _MOST_STREAMED_NUMBERS / len(source.layout.labels())
    size = _first_size(source, most)
    held: list[PyTree] = []
    count, near = 0, None
    while True:
        while count < 2 * size and (piece := next(pieces, None)) is not None:
            held.append(piece)
            count += rows.length(piece)
        held = [rows.joined(*held)]
        if count < 2 * size:
            return last_pilot(source, held[0], near, shuffled), None
        first, rest = rows.sliced(held[0], 0, size), chain([rows.sliced(held[0], size)], pieces)
        if 2 * size > most:
            return last_pilot(source, first, near, shuffled), rest
        with suppress(FitError):
            if (pilot := Pilot.of(source, first, near)).suffices():
                return pilot, rest
            near = pilot.point
        size *= 2


def _fewest_in_tail(tau: float) -> float:
    """The rows that each coefficient of a quantile needs. Far out, the density changes faster."""
    return 32 * (1 + (1 - 2 * tau) ** 2)


def _first_size(source: Source, most: float) -> int:
    """A power of two, below which no pilot suffices."""
    p, tau = len(source.theta1), quantile_level(source.model)
    needed = p / _LARGEST_SHARE
    if tau is not None:
        in_tail = _fewest_in_tail(tau) * max(min(p, 3), p / 2)  # A Gaussian row counts for a third.
        needed = min(in_tail / min(tau, 1 - tau), most / 2)
    return max(_FEWEST_ROWS, 1 << int(needed).bit_length())


def last_pilot(source: Source, held: PyTree, near: Point | None, shuffled: bool) -> Pilot:
    """A pilot that can take no more rows, so that its failure is the data's."""
    if not shuffled:
        Order.of(held).check(source.layout)
    try:
        pilot = Pilot.of(source, held, near)
        pilot.check_continuous(source.names)
    except FitError as error:
        raise FitError(f"{error} (on {rows.length(held):,} rows)") from None
    return pilot
