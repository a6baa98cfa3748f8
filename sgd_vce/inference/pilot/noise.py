"""The covariances of a row's noise, and the number of rows that inform each coefficient."""

from typing import NamedTuple

import numpy as np

from ..data import rows
from .bandwidth import Bandwidth
from .sample import Sample
from .terms import Point, Terms
from .whitening import whitening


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
