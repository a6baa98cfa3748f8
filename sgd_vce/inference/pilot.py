"""The second stage of `fit`: the first rows from the source, solved exactly.

The pilot doubles until the gradient's tangent at its solution is good enough to go on from. It
then gives the one pass its start, its preconditioner, its step and its gain. The covariances of a
row's noise, and the count of the rows that inform each coefficient, also serve the final estimate.

A row's noise has two parts: ξ is its gradient at the solution, and ε its statistic less ν.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from ..core.arrays import PyTree
from ..model.covariance import cholesky
from ..model.gains import PowerGain
from ..model.problem import StepSize
from . import rows
from .newton import check_symmetric, resolution, solve
from .rows import FitError
from .sample import Bandwidth, Means, Point, Sample, Terms, get_quantile_level
from .source import Source
from .tallies import Batches, Order, Spread
from .whitening import whiten

_FEWEST_ROWS = 2**8
_MOST_STREAMED_NUMBERS = 2**25
_LARGEST_SHARE = 1 / 8  # of the information in any direction, for one row
# The usual step is D·t^−α, and the usual gain t^−ρ.
_D, _ALPHA, _RHO = 0.3, 0.55, 0.6
_HORIZON_IN_PILOTS = 32  # The step and the gain are chosen for a run of this length.
# How far the gradient may stray from its tangent within two standard errors.
_BEND, _BEND_IN_NU, _JUMP = 0.1, 0.5, 0.25
_MOST_DIRECTIONS = 16
# A bend that is too sharp for so many halvings counts as a jump. In θ, `few_rows` reports the rest.
_HALVINGS, _HALVINGS_IN_NU = 40, 22


def find_pilot(
    source: Source, pieces: Iterator[PyTree], in_memory: bool, shuffled: bool
) -> tuple["Pilot", Iterator[PyTree] | None]:
    """Return the smallest pilot that suffices and the later rows, or None if it took them all."""
    most = np.inf if in_memory else _MOST_STREAMED_NUMBERS / len(source.layout.labels)
    size = _choose_first_size(source, most)
    held: list[PyTree] = []
    count = 0
    near = None
    while True:
        # A pass is worth making only if as many rows follow the pilot as are in it.
        while count < 2 * size:
            piece = next(pieces, None)
            if piece is None:
                return solve_last_pilot(source, rows.join(*held), near, shuffled), None
            held.append(piece)
            count += rows.length(piece)
        held = [rows.join(*held)]
        first = rows.cut(held[0], 0, size)
        rest = chain([rows.cut(held[0], size)], pieces)
        if 2 * size > most:
            return solve_last_pilot(source, first, near, shuffled), rest
        # A failure may only mean too few rows, as where a category has not yet appeared.
        with suppress(FitError):
            pilot = Pilot.from_rows(source, first, near)
            if pilot.is_enough():
                return pilot, rest
            near = pilot.point
        size *= 2


def solve_last_pilot(source: Source, held: PyTree, near: Point | None, shuffled: bool) -> "Pilot":
    """Return a pilot that can take no more rows, so that its failure is the data's."""
    if not shuffled:
        Order.from_rows(held).check(source.layout)
    try:
        pilot = Pilot.from_rows(source, held, near)
        pilot.check_continuous(source.names)
    except FitError as error:
        raise FitError(f"{error} (on {rows.length(held):,} rows)") from None
    return pilot


def _choose_first_size(source: Source, most: float) -> int:
    """Return a power of two, below which no pilot suffices."""
    p = len(source.theta1)
    tau = get_quantile_level(source.model)
    needed = p / _LARGEST_SHARE
    if tau is not None:
        in_tail = _fewest_in_tail(tau) * max(min(p, 3), p / 2)  # A Gaussian row counts for a third.
        needed = min(in_tail / min(tau, 1 - tau), most / 2)
    return max(_FEWEST_ROWS, 1 << int(needed).bit_length())


def _fewest_in_tail(tau: float) -> float:
    """Return the effective rows that each coefficient of a quantile needs."""
    return 32 * (1 + (1 - 2 * tau) ** 2)  # Far out, the density changes faster.


class Pilot(NamedTuple):
    """A sample at its solution. Its matrices are whitened, so that H = I."""

    sample: Sample
    point: Point
    means: Means
    loading: np.ndarray | None  # M, or None with no nuisance
    noise: "SampleNoise"
    spread: Spread  # of the noise's columns
    batches: Batches  # of ξ + Mε
    leverage: float  # the largest
    kurtosis: float  # the mean leverage, with each row weighted by its leverage

    @classmethod
    def from_rows(cls, source: Source, held: PyTree, near: Point | None) -> "Pilot":
        sample = Sample(source.model, [held], len(source.theta1))
        point = solve(sample, source, near)
        terms = list(sample.iterate_terms(point))
        means = Means.from_terms(terms, sample.n)
        check_symmetric(sample, point, means.H)

        loading = None if source.model.statistic is None else means.M
        columns = np.vstack([stack_noise(x, loading) for x in terms])
        spread = Spread.from_values(columns)
        noise = SampleNoise.from_columns(spread.covariance, loading, means.M)
        batches = Batches.empty(sample.p).add(columns[:, : sample.p])
        leverages = np.concatenate([x.leverages for x in terms])
        kurtosis = leverages @ leverages / leverages.sum()
        return cls(sample, point, means, loading, noise, spread, batches, leverages.max(), kurtosis)

    @property
    def n(self) -> int:
        return self.sample.n

    def is_enough(self) -> bool:
        """Whether the gradient's tangent here is good enough to go on from."""
        if self.leverage > _LARGEST_SHARE * self.n:
            return False
        if self.sample.tau is not None:
            return self.count_rows().information.min() >= _fewest_in_tail(self.sample.tau)
        strays = self._measure_strays(2)
        return bool((strays.bends <= 1).all() and (strays.jumps <= 1).all())

    def count_rows(self) -> "RowCounts":
        return RowCounts.from_sample(
            self.sample, self.point, self.means.H, self.means.M, self.noise.total, self.n
        )

    def check_continuous(self, names: list[str]) -> None:
        """Raise if the gradient jumps where autodiff, and not the model, supplies its slope."""
        if self.sample.may_jump and self.loading is None:
            return
        strays = self._measure_strays(0.5)
        suspects = np.argsort(-strays.jumps)[: (strays.jumps > 1).sum()]
        for i in suspects:
            entry = strays.entries[i]
            in_nu = entry >= len(names)
            if self.sample.may_jump and not in_nu:
                continue
            if self._has_jump(strays.moves[i], _HALVINGS_IN_NU if in_nu else _HALVINGS):
                raise FitError(
                    "the gradient is far from its tangent within the standard errors of "
                    f"{'the nuisance' if in_nu else names[entry]}; it may jump, and then "
                    "autodiff misses its slope: smooth it"
                )

    def choose_step_size(self) -> StepSize:
        """Return the usual step, or a smaller one if that would cause bias, noise or overshoot."""
        n, apart = self.n, self.noise.apart
        D = _D / self._bias_excess(slice(self.sample.p), _D * apart, _ALPHA, tolerated=1)
        # A row's Hessian times θ's error is noise too. Keep it to a tenth of the rest.
        cancellation = (apart.trace() + 1e-300) / (abs(self.noise.total.trace()) + 1e-300)
        D = min(D, (_HORIZON_IN_PILOTS * n) ** _ALPHA / (5 * self.kurtosis * cancellation))
        least = 2 * n ** (_ALPHA - 1)  # so that the first step is at least 2 / n
        # η · leverage must stay well below 2, or a row would overshoot.
        most = n**_ALPHA / (2 * self.leverage)
        return StepSize(min(max(D, least), most), _ALPHA)

    def choose_gain(self) -> PowerGain:
        """Return the usual gain, or a smaller one if that would cause bias."""
        a = 1 / self._bias_excess(slice(self.sample.p, None), self.noise.Q, _RHO, tolerated=0.25)
        # It starts no lower than the running mean's 1 / n.
        return PowerGain(max(a, self.n ** (_RHO - 1)), _RHO)

    def _bias_excess(
        self, part: slice, noise: np.ndarray, exponent: float, tolerated: float
    ) -> float:
        """Return the bias over the tolerated number of standard errors, or 1 if it is less.

        A step or a gain t^−exponent gives its part of (θ, ν) a covariance of about half that times
        its noise. The bias is what the gradient's bend makes of that spread.
        """
        if not noise.any():
            return 1
        basis = self.point.basis
        t = _HORIZON_IN_PILOTS * self.n
        moves = cholesky(noise * t**-exponent / 2).T
        weight = 1.0
        if len(moves) > _MOST_DIRECTIONS:  # Hutchinson's estimate of the trace
            signs = np.random.default_rng(0).choice([-1, 1], (_MOST_DIRECTIONS, len(moves)))
            moves = signs @ moves
            weight = 1 / _MOST_DIRECTIONS
        offsets = np.zeros((len(moves), sum(self.means.M.shape)))
        offsets[:, part] = moves
        bias = abs(basis @ self._gradient_changes(offsets).mean(axis=0).sum(axis=0)) * weight
        variances = np.einsum("ij,ij->i", basis @ self.noise.total, basis)
        se = np.sqrt(abs(variances) / t) + abs(basis) @ resolution(self.point)
        return max(np.nan_to_num(bias / se / tolerated, nan=np.inf).max(), 1)

    def _gradient_changes(self, offsets: np.ndarray) -> np.ndarray:
        """Return the mean gradient's change at each offset and its opposite: (2, offsets, p)."""
        with_centre = np.vstack([offsets, -offsets, 0 * offsets[:1]])
        gradients = self.sample.mean_gradients(self.point, with_centre)
        return (gradients[:-1] - gradients[-1]).reshape(2, len(offsets), -1)

    def _has_jump(self, move: np.ndarray, halvings: int) -> bool:
        """Whether the stray from the tangent between ±move outlasts halving, as no bend's does."""
        linear = np.hstack([self.means.H, self.means.M]) @ move
        size = norm(linear) + np.sqrt(self.noise.apart.trace() / len(linear) / self.n)
        ends = np.array([-1.0, 1.0])
        for _ in range(halvings):
            shares = np.linspace(ends[0], ends[1], 3)
            gradients = self.sample.mean_gradients(self.point, np.outer(shares, move))
            strays = norm(np.diff(gradients - np.outer(shares, linear), axis=0), axis=1)
            # One row's jump is about 1 / √n of a standard error.
            if strays.max() < 1e-3 * size / np.sqrt(self.n):
                return False
            ends = shares[:2] if strays[0] > strays[1] else shares[1:]
        return True

    def _measure_strays(self, errors: float) -> "_Strays":
        """Move entries of θ and ν by so many standard errors each way, and the rest with them."""
        basis = self.point.basis
        p, q = self.means.M.shape
        entries = np.arange(p)
        if p > _MOST_DIRECTIONS:  # The gradient bends most where a few rows carry the variance.
            entries = self.count_rows().variance.argsort()[:_MOST_DIRECTIONS]
        k = len(entries)  # The first k moves are in θ, and the other q in ν.

        # The covariances of the pilot's solution, with u's kept above rounding.
        cov_z = self.noise.Q / self.n
        cov_u = (self.noise.total + 1e-12 * self.noise.apart) / self.n
        cov_u += np.diag(resolution(self.point) ** 2)
        se = np.sqrt(np.einsum("ij,ij->i", basis @ cov_u, basis))
        moves = np.zeros((k + q, p + q))
        moves[:k, :p] = errors * (basis @ cov_u / se[:, None])[entries]
        moves[k:, p:] = errors * cov_z / np.sqrt(cov_z.diagonal() + 1e-300)[:, None]
        linear = moves @ np.hstack([self.means.H, self.means.M]).T
        up, down = self._gradient_changes(moves) - [linear, -linear]

        # A smooth bend is mostly even in the move, and a jump is odd.
        sizes = norm(linear, axis=1)
        sizes[k:] = np.maximum(sizes[k:], sizes[:k].max())
        bends = norm(up + down, axis=1) / (2 * sizes) / np.repeat([_BEND, _BEND_IN_NU], [k, q])
        jumps = norm(up - down, axis=1) / (2 * sizes)
        # A jump in ν may touch one coefficient only.
        jumps[k:] = (abs((up - down)[k:] @ basis.T) / (2 * errors * se)).max(axis=1)
        return _Strays(bends, jumps / _JUMP, np.concatenate([entries, p + np.arange(q)]), moves)


class _Strays(NamedTuple):
    """How far the mean gradient strays from its tangent along some moves. The limit is 1."""

    bends: np.ndarray
    jumps: np.ndarray
    entries: np.ndarray  # the entry of (θ, ν) that each move is for
    moves: np.ndarray  # as offsets (u, z)


def stack_noise(terms: Terms, loading: np.ndarray | None) -> np.ndarray:
    """Return the noise's columns: each row's ξ + loading·ε, ξ and ε, or ξ alone with no ν."""
    if loading is None:
        return terms.g
    # The sum has columns to itself, as it may be far smaller than its two parts.
    return np.hstack([terms.g + terms.eps @ loading.T, terms.g, terms.eps])


class SampleNoise(NamedTuple):
    """The covariances of one row's noise."""

    total: np.ndarray  # Cov(ξ + Mε)
    joint: np.ndarray  # Cov(ξ, Mε)
    Q: np.ndarray  # Cov(ε)

    @classmethod
    def from_columns(
        cls, covariance: np.ndarray, loading: np.ndarray | None, M: np.ndarray
    ) -> "SampleNoise":
        """Convert the covariance of `stack_noise` for this loading, which is near M."""
        p, q = M.shape
        if loading is None:
            return cls(covariance, np.pad(covariance, (0, p)), np.zeros((q, q)))
        # These matrices take the columns to ξ + Mε, to ξ, and to (ξ, Mε).
        total = np.hstack([np.eye(p), np.zeros((p, p)), M - loading])
        xi = np.eye(p, 2 * p + q, p)
        both = np.vstack([xi, total - xi])
        return cls(total @ covariance @ total.T, both @ covariance @ both.T, covariance[-q:, -q:])

    @property
    def S(self) -> np.ndarray:
        """Cov(ξ)."""
        p = len(self.total)
        return self.joint[:p, :p]

    @property
    def apart(self) -> np.ndarray:
        """Cov(ξ) + Cov(Mε). The iterates feel both, even where they cancel in the average."""
        p = len(self.total)
        return self.S + self.joint[p:, p:]


class RowCounts(NamedTuple):
    """For each coefficient, how many equal rows would carry its information, and its variance."""

    information: np.ndarray
    variance: np.ndarray
    leverage: np.ndarray  # the share of its variance that the residuals miss, by being fitted

    @classmethod
    def unlimited(cls, p: int) -> "RowCounts":
        return cls(np.full(p, np.inf), np.full(p, np.inf), np.zeros(p))

    @classmethod
    def from_sample(
        cls, sample: Sample, point: Point, H: np.ndarray, M: np.ndarray, total: np.ndarray, n: int
    ) -> "RowCounts":
        """Count among n rows, of which the sample holds all that stand out.

        H, M and the noise's `total` covariance are means over all the n rows.
        """
        # The gradient's component along axis j sets coefficient j. Each axis has a curvature of 1.
        axes = np.linalg.solve(H.T, point.basis.T)
        axes = axes / np.sqrt(np.einsum("ij,ij->j", axes, H @ axes))
        if sample.tau is not None:  # Only the rows in its tail inform a quantile.
            count = _count_quantile_rows(sample, point, axes, n)
            return cls.unlimited(len(H))._replace(
                information=min(sample.tau, 1 - sample.tau) * count
            )
        deviations = np.sqrt(abs(np.einsum("ij,ij->j", axes, total @ axes))) + 1e-150
        along_axes = sample.iterate_terms(point._replace(basis=point.basis @ axes))
        in_white = sample.iterate_terms(point._replace(basis=point.basis @ whiten(H)[0]))
        sums = np.zeros((3, len(H)))
        for terms, white in zip(along_axes, in_white, strict=True):
            shares = terms.roots**2
            variances = ((terms.g + terms.eps @ M.T @ axes) / deviations) ** 2
            # Of a Hessian of higher rank, only a part of the leverage bears on a coefficient.
            leverages = white.leverages[:, None] if white.is_rank_one else shares
            sums += [x.sum(axis=0) for x in (shares**2, variances**2, shares * leverages)]
        # Shares and variances each sum to n, so k equal rows would have squares that sum to n² / k.
        return cls(n**2 / sums[0], n**2 / sums[1], sums[2] / n**2)

    @property
    def freedom(self) -> np.ndarray:
        """The degrees of freedom, which are k − 1 for the mean of k equal rows."""
        return self.information * (1 - self.leverage)

    @property
    def effective(self) -> np.ndarray:
        """The effective rows. A Gaussian row counts for a third of one in `variance`."""
        return np.minimum(self.freedom + 1, 3 * self.variance)


def _count_quantile_rows(sample: Sample, point: Point, axes: np.ndarray, n: int) -> np.ndarray:
    """Return how many equal rows would carry a quantile regression's information on each axis."""
    assert isinstance(point.bandwidth, Bandwidth)
    x = rows.join(*sample.pieces)[0].reshape(-1, sample.p)
    shares = point.bandwidth.expected_roots(x, point.basis @ axes) ** 2
    # These sum to less than n where H came out high.
    squared_total = np.minimum(n**2, shares.sum(axis=0) ** 2 * n / sample.n)
    return squared_total / (shares**2).sum(axis=0) * (1 - sample.p / n)  # p rows are fitted
