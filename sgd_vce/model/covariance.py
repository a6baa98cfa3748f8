"""Covariances that may be singular: their checks and their factors."""

from typing import Any, NamedTuple

import numpy as np

from .arrays import Array, as_matrix, is_traced, matvec, namespace
from .inputs import ROUNDING, symmetric


def is_semidefinite(matrix: np.ndarray) -> bool:
    """Judged on the correlations, so that the units of a coordinate do not matter."""
    variances = np.diag(matrix)
    if (variances < 0).any() or matrix[variances == 0].any():
        return False
    scale = np.sqrt(np.where(variances > 0, variances, 1))
    return np.linalg.eigvalsh(matrix / np.outer(scale, scale))[0] >= -ROUNDING * len(matrix)


def covariance(name: str, value: Any) -> Array:
    """A variance, or a symmetric positive semidefinite matrix."""
    matrix = symmetric(name, value)
    if not is_traced(matrix) and not is_semidefinite(square := np.atleast_2d(matrix)):
        raise ValueError(
            f"{name} is not a covariance: its smallest eigenvalue is "
            f"{np.linalg.eigvalsh(square)[0]:.3g}; make it positive semidefinite"
        )
    return matrix


def joint_covariance(S: Array, Q: Array, C0: Array, p: int, q: int) -> Array:
    """The covariance of (ξ, ε)."""
    cross = as_matrix(C0, p, q)
    return namespace((S, Q, C0)).block([[as_matrix(S, p, p), cross], [cross.T, as_matrix(Q, q, q)]])


def cholesky(matrix: Array) -> Array:
    """A lower-triangular L with L Lᵀ = matrix, with zero columns where the matrix is singular.

    There is no pivoting and no jitter. Nearby covariances then have nearby factors, which keeps
    common random numbers common, and the derivative is finite at repeated eigenvalues.
    """
    xp = namespace(matrix)
    if matrix.ndim == 0:
        return cholesky(matrix[None, None])[0, 0]
    size, info = len(matrix), np.finfo(matrix.dtype)
    variances, columns = xp.diag(matrix), []
    for j in range(size):
        pivot = matrix[j, j]
        kept = (pivot > size * info.eps * variances[j]) & (np.arange(size) >= j)
        column = xp.where(kept, matrix[:, j] / xp.sqrt(xp.where(kept, pivot, 1)), 0)
        # Cauchy–Schwarz. It binds only where the pivot is mere rounding error.
        bound = xp.sqrt(abs(xp.diag(matrix)) + ROUNDING * variances + info.tiny)
        columns.append(xp.clip(column, -bound, bound))
        matrix = matrix - xp.outer(columns[-1], columns[-1])
    return xp.stack(columns, axis=1)


class JointFactor(NamedTuple):
    """The blocks of the Cholesky factor of Cov(ξ, ε), each a scalar where it can be."""

    xi: Array
    cross: Array | None
    eps: Array

    @classmethod
    def of(cls, S: Array, Q: Array, C0: Array, p: int, q: int) -> "JointFactor":
        if C0.ndim == 0 and p != q:  # Only C0 = 0 fits.
            return cls(cholesky(S), None, cholesky(Q))
        if S.ndim == Q.ndim == C0.ndim == 0:
            p = q = 1
        factor = cholesky(joint_covariance(S, Q, C0, p, q))
        return cls(
            factor[:p, :p] if S.ndim else factor[0, 0],
            factor[p:, :p] if S.ndim + C0.ndim else factor[p, 0],
            factor[p:, p:] if S.ndim + C0.ndim + Q.ndim else factor[p, p],
        )

    def correlate(self, u: Array, v: Array) -> tuple[Array, Array]:
        """Map uncorrelated unit variates, p and q of them, to (ξ, ε)."""
        xi, eps = matvec(self.xi, u), matvec(self.eps, v)
        return xi, eps if self.cross is None else eps + matvec(self.cross, u)
