"""The θ at which a sample's mean gradient vanishes, and coordinates that whiten its Hessian."""

import numpy as np

from ..data.source import FitError, Source
from ..tallies import Spread
from .sample import Point, Sample

_MOST_STEPS, _MOST_FLAT_STEPS, _MOST_HALVINGS = 60, 20, 60
_SINGULAR = 1e-13  # an eigenvalue of the Hessian, scaled to a unit diagonal
_SOLVED = 1e-8  # the mean gradient, relative to one row's


def solve(sample: Sample, source: Source) -> Point:
    """From θ_1, or else from 0: a start in the wrong units can leave no curvature to follow."""
    try:
        return _solve_from(source.theta1, sample, source.names)
    except FitError as from_theta1:
        if not source.theta1.any():
            raise
        try:
            return _solve_from(0 * source.theta1, sample, source.names)
        except FitError:
            raise from_theta1 from None


def resolution(point: Point) -> np.ndarray:
    """A distance in each whitened coordinate that is well above θ's rounding."""
    return 1e-11 * abs(np.linalg.inv(point.basis)) @ abs(point.theta) + 1e-150


def check_symmetric(H: np.ndarray, skew_squares: np.ndarray, n: int) -> None:
    """A row's Jacobian may be asymmetric, but not their mean."""
    if (abs(H - H.T) > 7 * np.sqrt(skew_squares / n) + 0.01 * np.outer(_scale(H), _scale(H))).any():
        raise ValueError(
            "the mean of gradient is not the gradient of any loss, as its Jacobian in θ is not "
            "symmetric; such mean fields are out of scope"
        )


def _solve_from(theta: np.ndarray, sample: Sample, names: list[str]) -> Point:
    p = len(theta)
    point, was_regular = Point(theta, sample.mean_statistic(), np.zeros((p, p))), False
    flat_steps = 0
    for _ in range(_MOST_STEPS):
        raw = point._replace(basis=np.eye(p))
        H = sample.jacobians(raw)[0]
        if not np.isfinite(H).all() or not np.isfinite((noise := sample.noise(raw)).mean).all():
            raise FitError(
                f"the gradient, its slope or the statistic is not finite at θ = {point.theta}; "
                "check the model's logarithms, roots and divisions, or change theta1"
            )
        # Where the loss falls for ever, the gradient vanishes too, but H keeps shrinking.
        steady = np.allclose(point.basis.T @ (H + H.T) @ point.basis / 2, np.eye(p), atol=0.05)
        basis, curvatures, flat_axes = _whitening(H)
        flat = (flat_axes**2).sum(axis=1)
        if flat_steps < _MOST_FLAT_STEPS and _slopes_where_flat(noise, H, flat_axes):
            point = point._replace(theta=_cross_flat(sample, raw, noise))
            flat_steps += 1
            continue
        point, was_regular = point._replace(basis=basis), was_regular or not flat.any()
        noise = sample.noise(point)
        gradient, spread = noise.mean[:p], np.sqrt(noise.covariance.diagonal()[:p])
        rounding = 1e-14 * abs(basis.T) @ abs(H) @ abs(point.theta)
        solved = (abs(gradient) <= _SOLVED * spread + rounding).all()
        if solved and (steady or curvatures[0] <= _SINGULAR):
            break
        point = point._replace(theta=_descend(sample, point, gradient))

    check_symmetric(H, sample.hessian_squares(raw)[1], sample.n)
    if solved and steady:
        return point
    if flat.any() and not was_regular:
        involved = [name for name, weight in zip(names, flat, strict=True) if weight > 1e-6]
        raise FitError(
            f"the Hessian is singular in {', '.join(involved)}: columns are collinear or all "
            "zero, or the loss has no curvature, as where its gradient only jumps; drop a column, "
            "or centre one that barely varies"
        )
    cause = (
        "it curves downwards there; check the gradient's sign, or change theta1"
        if curvatures[0] < -1e-6
        else "the labels may be all alike, or be separated by a column"
    )
    raise FitError(
        f"Newton's method finds no minimum of the loss, up to θ = {point.theta}: {cause}"
    )


def _whitening(H: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """L with Lᵀ|H|L = I, zero where H is flat; the curvatures; and the flat axes, scaled."""
    scale = _scale(H)
    curvatures, axes = np.linalg.eigh((H + H.T) / 2 / scale / scale[:, None])
    flat = abs(curvatures) <= _SINGULAR
    lengths = np.sqrt(np.where(flat, np.inf, abs(curvatures)))
    return axes / lengths / scale[:, None], curvatures, axes[:, flat]


def _scale(matrix: np.ndarray) -> np.ndarray:
    return np.sqrt(np.where(matrix.diagonal() == 0, 1, abs(matrix.diagonal())))


def _slopes_where_flat(noise: Spread, H: np.ndarray, flat_axes: np.ndarray) -> bool:
    """So does a Huber loss far from its data. Along collinear columns the loss is level."""
    gradient, spread = (x[: len(H)] / _scale(H) for x in (noise.mean, _scale(noise.covariance)))
    return bool(np.linalg.norm(gradient @ flat_axes) > 1e-4 * np.linalg.norm([gradient, spread]))


def _cross_flat(sample: Sample, raw: Point, noise: Spread) -> np.ndarray:
    """Go downhill, in the metric of the rows' gradients, until the slope turns."""
    p = len(raw.theta)
    gradient = noise.mean[:p]
    metric = _whitening(noise.covariance[:p, :p] + np.outer(gradient, gradient))[0]
    direction, exponent = -metric @ (gradient @ metric), 0.0
    for change in 2.0 ** np.arange(5, -14, -1):
        falls = _slopes(sample, raw, direction * 2**exponent)[1] < 0
        exponent += change if falls else -change
    return raw.theta + direction * 2**exponent


def _slopes(sample: Sample, point: Point, step: np.ndarray) -> np.ndarray:
    """Of the loss along a step, at its middle and at its end."""
    offsets = np.outer([0.5, 1], np.concatenate([step, 0 * point.nu]))
    return sample.gradients(point, offsets) @ step


def _descend(sample: Sample, point: Point, gradient: np.ndarray) -> np.ndarray:
    """There may be no loss to evaluate, but a convex one falls if these two slopes sum below 0."""
    step = -gradient
    for _ in range(_MOST_HALVINGS):
        if _slopes(sample, point, step).sum() <= 0:
            return point.theta + point.basis @ step
        step = step / 2
    return point.theta
