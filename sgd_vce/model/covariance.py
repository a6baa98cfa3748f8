"""Covariances that may be singular: their checks and their factors."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array, as_matrix, get_namespace, is_traced, make_unrelated, matvec
from ..core.derivatives import spoil_slope
from ..core.inputs import ROUNDING, as_symmetric


def as_covariance(name: str, value: Any) -> Array:
    """Return an argument as a variance or a symmetric positive semidefinite matrix, or raise."""
    matrix = as_symmetric(name, value)
    if is_traced(matrix):
        return matrix
    square = np.atleast_2d(matrix)
    if not is_semidefinite(square):
        raise ValueError(
            f"{name} is not a covariance: its smallest eigenvalue is "
            f"{np.linalg.eigvalsh(square)[0]:.3g}; make it positive semidefinite"
        )
    return matrix


def is_semidefinite(matrix: Array) -> Array:
    """Whether a symmetric matrix is positive semidefinite, up to rounding."""
    # It is judged on the correlations, so that the units of a coordinate do not matter.
    xp = get_namespace(matrix)
    variances = xp.diag(matrix)
    scale = xp.sqrt(xp.where(variances > 0, variances, 1))
    smallest = xp.linalg.eigvalsh(matrix / xp.outer(scale, scale))[0]
    # A coordinate with no variance has no scale, and its row must be exactly 0.
    impossible = (variances <= 0)[:, None] & (matrix != 0)
    return ~impossible.any() & (smallest >= -ROUNDING * len(matrix))


def nan_if_indefinite(matrix: Array) -> Array:
    """Return the matrix, or NaN if it is traced and is not a covariance."""
    # A traced covariance cannot be refused, but it must not give plausible numbers.
    if not is_traced(matrix):
        return matrix
    return matrix * jnp.where(is_semidefinite(lax.stop_gradient(matrix)), 1, jnp.nan)


def joint_covariance(S: Array, Q: Array, C0: Array, p: int, q: int) -> Array:
    """Return the covariance of (ξ, ε)."""
    cross = as_matrix(C0, p, q)
    join = get_namespace((S, Q, C0)).concatenate
    top = join([as_matrix(S, p, p), cross], 1)
    bottom = join([cross.T, as_matrix(Q, q, q)], 1)
    return join([top, bottom])


class JointFactor(NamedTuple):
    """The blocks of the Cholesky factor of Cov(ξ, ε), each a scalar where it can be."""

    xi: Array
    cross: Array | None
    eps: Array

    @classmethod
    def from_covariances(cls, S: Array, Q: Array, C0: Array, p: int, q: int) -> "JointFactor":
        if C0.ndim == 0 and p != q:  # Only C0 = 0 fits.
            return cls(cholesky(S), None, cholesky(Q))
        if S.ndim == Q.ndim == C0.ndim == 0:
            p = q = 1
        factor = cholesky(joint_covariance(S, Q, C0, p, q))
        # A block is a multiple of I if all the covariances that it comes from are.
        return cls(
            xi=factor[:p, :p] if S.ndim else factor[0, 0],
            cross=factor[p:, :p] if S.ndim or C0.ndim else factor[p, 0],
            eps=factor[p:, p:] if S.ndim or C0.ndim or Q.ndim else factor[p, p],
        )

    def correlate(self, u: jax.Array, v: jax.Array) -> tuple:
        """Return (ξ, ε), given p and q uncorrelated variates of variance 1."""
        xi = matvec(self.xi, u)
        eps = matvec(self.eps, v)
        if self.cross is None:
            return xi, eps
        return xi, eps + matvec(self.cross, u)


def cholesky(matrix: Array) -> Array:
    """Return a lower-triangular L with L Lᵀ = matrix, with zero columns where that is singular.

    There is no pivoting and no jitter. Nearby covariances then have nearby factors, which keeps
    common random numbers common, and the derivative is finite at repeated eigenvalues.
    """
    if matrix.ndim == 0:
        return cholesky(matrix[None, None])[0, 0]
    if is_traced(matrix):
        factor, _ = _factorise(nan_if_indefinite(matrix))
        return spoil_slope(factor, _detect_rank_change(matrix))
    variances = np.diag(matrix)
    factor = np.empty_like(matrix)
    for j in range(len(matrix)):
        matrix, (column, _) = _eliminate(variances, matrix, j)
        factor[:, j] = column
    return factor


def _factorise(matrix: Array, margin: float = 1) -> tuple[Array, Array]:
    """Return the factor of a traced matrix, and the entries that were dropped as zero."""
    eliminate: Callable = partial(_eliminate, jnp.diag(matrix), margin=margin)
    _, (columns, dropped) = lax.scan(eliminate, matrix, jnp.arange(len(matrix)))
    return columns.T, dropped


def _eliminate(variances: Array, rest: Array, j: Array | int, margin: float = 1) -> tuple:
    """Return what is left of the matrix, and (column j of the factor, its dropped entries).

    The column is dropped if its pivot is within `margin` times its rounding error of 0.
    """
    xp = get_namespace((variances, rest))
    size, info = len(rest), np.finfo(rest.dtype)
    is_below = np.arange(size) >= j
    is_kept = (rest[j, j] > margin * size * info.eps * variances[j]) & is_below
    # The inner `where` keeps NaN out of the root's derivative.
    column = xp.where(is_kept, rest[:, j] / xp.sqrt(xp.where(is_kept, rest[j, j], 1)), 0)
    # Cauchy–Schwarz. It binds only where the pivot is mere rounding error.
    bound = xp.sqrt(abs(xp.diag(rest)) + ROUNDING * variances + info.tiny)
    column = xp.clip(column, -bound, bound)
    return rest - xp.outer(column, column), (column, xp.where(is_below & ~is_kept, rest[:, j], 0))


@jax.custom_jvp
def _detect_rank_change(matrix: Array) -> Array:
    """Return 0, with a derivative that is not 0 in a direction that fills a column of zeros.

    In such a direction a path grows like the root of the step, and so has no derivative.
    """
    return jnp.zeros((), matrix.dtype)


@_detect_rank_change.defjvp
def _differentiate_rank_change(primals: tuple, tangents: tuple) -> tuple:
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
    return _detect_rank_change(matrix), rise - fall
