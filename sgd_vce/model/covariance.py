"""Covariances that may be singular: their checks and their factors."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array, as_matrix, is_traced, matvec, namespace
from ..core.inputs import ROUNDING, symmetric
from ..core.undefined import without_slope


def is_semidefinite(matrix: Array) -> Array:
    """Judged on the correlations, so that the units of a coordinate do not matter."""
    xp = namespace(matrix)
    variances = xp.diag(matrix)
    scale = xp.sqrt(xp.where(variances > 0, variances, 1))
    smallest = xp.linalg.eigvalsh(matrix / xp.outer(scale, scale))[0]
    impossible = (variances <= 0)[:, None] & (matrix != 0)
    return ~impossible.any() & (smallest >= -ROUNDING * len(matrix))


def nan_if_indefinite(matrix: Array) -> Array:
    """A traced covariance cannot be refused, but it must not give plausible numbers."""
    if not is_traced(matrix):
        return matrix
    return matrix * jnp.where(is_semidefinite(lax.stop_gradient(matrix)), 1, jnp.nan)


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
    join = namespace((S, Q, C0)).concatenate
    return join([join([as_matrix(S, p, p), cross], 1), join([cross.T, as_matrix(Q, q, q)], 1)])


def cholesky(matrix: Array) -> Array:
    """A lower-triangular L with L Lᵀ = matrix, with zero columns where the matrix is singular.

    There is no pivoting and no jitter. Nearby covariances then have nearby factors, which keeps
    common random numbers common, and the derivative is finite at repeated eigenvalues.
    """
    xp = namespace(matrix)
    if matrix.ndim == 0:
        return cholesky(matrix[None, None])[0, 0]
    size, info, variances = len(matrix), np.finfo(matrix.dtype), xp.diag(matrix)

    def eliminate(rest: Array, j: Array) -> tuple[Array, Array]:
        kept = (rest[j, j] > size * info.eps * variances[j]) & (np.arange(size) >= j)
        column = xp.where(kept, rest[:, j] / xp.sqrt(xp.where(kept, rest[j, j], 1)), 0)
        # Cauchy–Schwarz. It binds only where the pivot is mere rounding error.
        bound = xp.sqrt(abs(xp.diag(rest)) + ROUNDING * variances + info.tiny)
        column = xp.clip(column, -bound, bound)
        return rest - xp.outer(column, column), column

    if is_traced(matrix):
        return lax.scan(eliminate, nan_if_indefinite(matrix), jnp.arange(size))[1].T
    factor = np.empty_like(matrix)
    for j in range(size):
        matrix, factor[:, j] = eliminate(matrix, j)
    return factor


def _at_zero(covariance: Array, factor: Array) -> Array:
    """A path grows like the root of a variance, so it has no derivative where that is 0."""
    if not is_traced(covariance):
        return factor
    total = jnp.atleast_2d(covariance).trace()
    return factor + jnp.where(total == 0, without_slope(total), 0)


class JointFactor(NamedTuple):
    """The blocks of the Cholesky factor of Cov(ξ, ε), each a scalar where it can be."""

    xi: Array
    cross: Array | None
    eps: Array

    @classmethod
    def of(cls, S: Array, Q: Array, C0: Array, p: int, q: int) -> "JointFactor":
        if C0.ndim == 0 and p != q:  # Only C0 = 0 fits.
            return cls(_at_zero(S, cholesky(S)), None, _at_zero(Q, cholesky(Q)))
        if S.ndim == Q.ndim == C0.ndim == 0:
            p = q = 1
        factor = cholesky(joint_covariance(S, Q, C0, p, q))
        return cls(
            _at_zero(S, factor[:p, :p] if S.ndim else factor[0, 0]),
            factor[p:, :p] if S.ndim + C0.ndim else factor[p, 0],
            _at_zero(Q, factor[p:, p:] if S.ndim + C0.ndim + Q.ndim else factor[p, p]),
        )

    def correlate(self, u: Array, v: Array) -> tuple[Array, Array]:
        """Map uncorrelated unit variates, p and q of them, to (ξ, ε)."""
        xi, eps = matvec(self.xi, u), matvec(self.eps, v)
        return xi, eps if self.cross is None else eps + matvec(self.cross, u)
