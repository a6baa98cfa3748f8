"""Coordinates in which a Hessian is I, and the directions in which it is flat.

`fit`'s solvers work in such coordinates, so that the data's units do not matter. The pilot's then
serve the one pass as its preconditioner.
"""

import numpy as np

from .rows import FitError
from .sample import Point, Sample

SINGULAR = 1e-13  # an eigenvalue of the Hessian, scaled to a unit diagonal
_SINGULAR_AGAIN = 1e-11  # the share of that which a second measurement can still see


def whiten(H: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the basis L with Lᵀ|H|L = I, which is zero where H is flat, and the curvatures."""
    curvatures, axes = _find_principal_axes(H)
    lengths = _axis_lengths(curvatures, abs(curvatures) <= SINGULAR)
    return axes / lengths / diagonal_scale(H)[:, None], curvatures


def whiten_raw(sample: Sample, raw: Point, H: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a basis that whitens H, and the unit axes along which the scaled H is flat.

    `raw` and H are in θ's own coordinates. H squares the design's condition number, so rounding
    hides the curvature between a Unix time and an intercept, or between the powers of a year. Such
    a curvature is measured again on the sample, along its own axis.
    """
    curvatures, axes = _find_principal_axes(H)
    scale = diagonal_scale(H)[:, None]
    flat = abs(curvatures) <= SINGULAR
    if flat.any():
        axes = axes / np.sqrt(np.maximum(abs(curvatures), SINGULAR))
        curvatures, rotation = np.linalg.eigh(_symmetric_hessian(sample, raw, axes / scale))
        axes = axes @ rotation
        flat = abs(curvatures) <= _SINGULAR_AGAIN
        # A curvature that comes from rounding changes when the rounding does.
        basis = axes / _axis_lengths(curvatures, flat) / scale
        again = _symmetric_hessian(sample.jitter(), raw, basis)
        flat |= ~(abs(again.diagonal() - np.sign(curvatures)) < 0.1)
    basis = axes / _axis_lengths(curvatures, flat) / scale
    return basis, axes[:, flat] / np.linalg.norm(axes[:, flat], axis=0)


def refuse_flat(flat_axes: np.ndarray, names: list[str]) -> None:
    """Raise if there are any flat axes, and name the coefficients that they move."""
    involved = np.flatnonzero((flat_axes**2).sum(axis=1) > 1e-11)
    if len(involved):
        raise FitError(
            f"the Hessian is singular in {', '.join(names[j] for j in involved)}: columns are "
            "collinear or all zero, or the loss has no curvature, as where its gradient only "
            "jumps; drop a column, or give the model a hessian"
        )


def diagonal_scale(matrix: np.ndarray) -> np.ndarray:
    """Return the roots of the diagonal's sizes, with 1 in place of 0."""
    return np.sqrt(np.where(matrix.diagonal() == 0, 1, abs(matrix.diagonal())))


def _find_principal_axes(H: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rising eigenvalues and the eigenvectors of H, scaled to a unit diagonal."""
    scale = diagonal_scale(H)
    values, vectors = np.linalg.eigh(symmetrise(H) / scale / scale[:, None])
    return values, vectors


def symmetrise(matrix: np.ndarray) -> np.ndarray:
    return (matrix + matrix.T) / 2


def _axis_lengths(curvatures: np.ndarray, flat: np.ndarray) -> np.ndarray:
    """Return what to divide each axis by. Dividing by infinity takes a flat one to zero."""
    return np.sqrt(np.where(flat, np.inf, abs(curvatures)))


def _symmetric_hessian(sample: Sample, point: Point, basis: np.ndarray) -> np.ndarray:
    return symmetrise(sample.finite_means(point._replace(basis=basis)).H)
