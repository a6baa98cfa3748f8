"""Coordinates in which a Hessian is I, and the directions in which it is flat."""

import numpy as np

from .rows import FitError
from .sample import Point, Sample

SINGULAR = 1e-13  # an eigenvalue of the Hessian, scaled to a unit diagonal
_SINGULAR_AGAIN = 1e-11  # the share of that which a second measurement can still see


def whitening(H: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """L with Lᵀ|H|L = I, but zero where H is flat; and the curvatures."""
    curvatures, axes = _principal(H)
    lengths = np.sqrt(np.where(abs(curvatures) <= SINGULAR, np.inf, abs(curvatures)))
    return axes / lengths / diagonal_scale(H)[:, None], curvatures


def first_whitening(sample: Sample, raw: Point, H: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From H in θ's own coordinates: a basis that is zero where H is flat, and those axes, scaled.

    H squares the design's condition number, so rounding hides the curvature between a Unix time
    and an intercept, or between the powers of a year. That is measured again along its own axis.
    """
    (curvatures, axes), scale = _principal(H), diagonal_scale(H)[:, None]
    flat = abs(curvatures) <= SINGULAR
    if flat.any():
        axes = axes / np.sqrt(np.maximum(abs(curvatures), SINGULAR))
        curvatures, turn = np.linalg.eigh(_symmetric_hessian(sample, raw, axes / scale))
        axes, flat = axes @ turn, abs(curvatures) <= _SINGULAR_AGAIN
        # A curvature that comes from rounding changes when the rounding does.
        lengths = np.sqrt(np.where(flat, np.inf, abs(curvatures)))
        again = _symmetric_hessian(sample.jittered(), raw, axes / lengths / scale)
        flat |= ~(abs(again.diagonal() - np.sign(curvatures)) < 0.1)
    basis = axes / np.sqrt(np.where(flat, np.inf, abs(curvatures))) / scale
    return basis, axes[:, flat] / np.linalg.norm(axes[:, flat], axis=0)


def refuse_flat(flat_axes: np.ndarray, names: list[str]) -> None:
    """Raise if there are any such axes, with the coefficients that they move."""
    involved = np.flatnonzero((flat_axes**2).sum(axis=1) > 1e-11)
    if len(involved):
        raise FitError(
            f"the Hessian is singular in {', '.join(names[j] for j in involved)}: columns are "
            "collinear or all zero, or the loss has no curvature, as where its gradient only "
            "jumps; drop a column, or give the model a hessian"
        )


def diagonal_scale(matrix: np.ndarray) -> np.ndarray:
    """The roots of the diagonal's sizes, with 1 in place of 0."""
    return np.sqrt(np.where(matrix.diagonal() == 0, 1, abs(matrix.diagonal())))


def _principal(H: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scale = diagonal_scale(H)
    values, vectors = np.linalg.eigh((H + H.T) / 2 / scale / scale[:, None])
    return values, vectors


def _symmetric_hessian(sample: Sample, point: Point, basis: np.ndarray) -> np.ndarray:
    H = sample.finite_means(point._replace(basis=basis)).H
    return (H + H.T) / 2
