"""The covariances of a row's noise, and the number of rows that inform each coefficient."""

from typing import NamedTuple

import numpy as np

from .sample import Sample
from .terms import Point, Terms


class Noise(NamedTuple):
    total: np.ndarray  # Cov(ξ + Mε)
    joint: np.ndarray  # Cov(ξ, Mε)
    Q: np.ndarray

    @classmethod
    def of(cls, covariance: np.ndarray, loading: np.ndarray | None, M: np.ndarray) -> "Noise":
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


def effective_rows(
    sample: Sample, point: Point, H: np.ndarray, M: np.ndarray, total: np.ndarray, n: int
) -> np.ndarray:
    """How many equal rows would carry each coefficient's information, and its variance: (2, p).

    The matrices are means over n rows, of which the sample holds all that stand out.
    """
    axes = np.linalg.solve(H.T, point.basis.T)
    axes = axes / np.sqrt(np.einsum("ij,ij->j", axes, H @ axes))
    deviations = np.sqrt(abs(np.einsum("ij,ij->j", axes, total @ axes))) + 1e-150
    fourth_powers = np.zeros((2, len(H)))
    for terms in sample.terms(point._replace(basis=point.basis @ axes)):
        influences = (terms.g + terms.eps @ M.T @ axes) / deviations
        fourth_powers += [np.square(x * x).sum(axis=0) for x in (terms.roots, influences)]
    return n**2 / np.maximum(fourth_powers, 1)
