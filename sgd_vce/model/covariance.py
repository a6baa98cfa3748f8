"""Covariances that may be singular: their checks and their factors."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array, as_matrix, is_traced, make_unrelated, matvec, namespace
from ..core.derivatives import without_slope
from ..core.inputs import ROUNDING, symmetric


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
    if matrix.ndim == 0:
        return cholesky(matrix[None, None])[0, 0]
    if is_traced(matrix):
        factor = _factorise(nan_if_indefinite(matrix))[0]
        return without_slope(factor, _follow_rank(matrix))
    variances, factor = np.diag(matrix), np.empty_like(matrix)
    for j in range(len(matrix)):
        matrix, (factor[:, j], _) = _eliminate(variances, matrix, j)
    return factor


def _eliminate(
    variances: Array, rest: Array, j: Array, margin: float = 1
) -> tuple[Array, tuple[Array, Array]]:
    """What is left of the matrix, column j of the factor, and what of the column was dropped."""
    xp, size, info = namespace((variances, rest)), len(rest), np.finfo(rest.dtype)
    is_below = np.arange(size) >= j
    kept = (rest[j, j] > margin * size * info.eps * variances[j]) & is_below
    column = xp.where(kept, rest[:, j] / xp.sqrt(xp.where(kept, rest[j, j], 1)), 0)
    # Cauchy–Schwarz. It binds only where the pivot is mere rounding error.
    bound = xp.sqrt(abs(xp.diag(rest)) + ROUNDING * variances + info.tiny)
    column = xp.clip(column, -bound, bound)
    return rest - xp.outer(column, column), (column, xp.where(is_below & ~kept, rest[:, j], 0))


def _factorise(matrix: Array, margin: float = 1) -> tuple[Array, Array]:
    """The factor of a traced matrix, and the entries that were dropped as zero."""
    eliminate = partial(_eliminate, jnp.diag(matrix), margin=margin)
    columns, dropped = lax.scan(eliminate, matrix, jnp.arange(len(matrix)))[1]
    return columns.T, dropped


@jax.custom_jvp
def _follow_rank(matrix: Array) -> Array:
    """0, with a derivative that is not 0 in a direction that fills a zero column of the factor.

    A path then grows like the root of the step, and so has no derivative.
    """
    return jnp.zeros((), matrix.dtype)


@_follow_rank.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    matrix = lax.stop_gradient(primals[0])
    mix = make_unrelated(matrix.shape, matrix.dtype)
    # The factor may keep a pivot that is mere rounding, whose huge slope is no better.
    weights = jax.grad(lambda x: (mix * _factorise(x, margin=100)[1]).sum())(matrix)
    # A direction that keeps the rank makes the two sums equal, but for rounding.
    info = jnp.finfo(matrix.dtype)
    rise, fall = (
        lax.reduce_precision(jnp.where(x > 0, x * tangents[0], 0).sum(), info.nexp, info.nmant // 2)
        for x in (weights, -weights)
    )
    return _follow_rank(matrix), rise - fall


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
