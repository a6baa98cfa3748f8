"""The θ at which a sample's mean gradient vanishes, and coordinates that whiten its Hessian.

The Newton's methods in `model/` cannot stand in for this one, nor this for them. Each of those is
one JAX program, so that θ* can be traced and differentiated. This one runs on the host, so that no
number of rows compiles anything again. It also works in any units, and names what is wrong with the
data.
"""

from contextlib import suppress

import numpy as np

from ..data.failure import FitError
from ..data.source import Source
from ..one_pass.tallies import Spread
from .sample import Means, Sample
from .terms import Point

_MOST_STEPS, _MOST_FLAT_STEPS, _MOST_HALVINGS, _MOST_IDLE_STEPS = 60, 20, 60, 8
_SINGULAR = 1e-13  # an eigenvalue of the Hessian, scaled to a unit diagonal
# The last step, in standard errors. A gradient that jumps never quite vanishes.
_SOLVED, _SOLVED_WITH_JUMPS = 1e-4, 0.02


def solve(sample: Sample, source: Source, near: Point | None = None) -> Point:
    """From a point near the solution, or else θ_1, or else 0.

    A start in the wrong units can leave no curvature to follow.
    """
    nu, p = sample.mean_statistic(), len(source.theta1)
    if near is not None:
        with suppress(FitError):
            return _solve_from(near._replace(nu=nu), True, sample, source.names)

    def solve_from(theta: np.ndarray) -> Point:
        # At a kink of the loss, such as that of |x·θ| at 0, autodiff gives the wrong slopes.
        nudged = theta + (1e-12 * theta + 1e-100) * np.sqrt(np.arange(2, p + 2))
        return _solve_from(Point(nudged, nu, np.eye(p)), False, sample, source.names)

    try:
        return solve_from(source.theta1)
    except FitError:
        if source.theta1.any():
            with suppress(FitError):
                return solve_from(0 * source.theta1)
        raise


def resolution(point: Point) -> np.ndarray:
    """A distance in each whitened coordinate that is well above θ's rounding."""
    return 1e-11 * abs(np.linalg.inv(point.basis)) @ abs(point.theta) + 1e-150


def check_symmetric(sample: Sample, point: Point, H: np.ndarray) -> None:
    """A row's Jacobian may be asymmetric, but not their mean, which is H."""
    excess = abs(H - H.T) / np.outer(_scale(H), _scale(H))
    if excess.max() > 0.01:
        skew = sample.skew(point, *divmod(int(excess.argmax()), len(H)))
        if skew.mean[0] ** 2 > 7**2 * skew.covariance[0, 0] / skew.n:
            raise ValueError(
                "the mean of gradient is not the gradient of any loss, as its Jacobian in θ is not "
                "symmetric; such mean fields are out of scope"
            )


def whitening(H: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """L with Lᵀ|H|L = I, but zero where H is flat; and the curvatures."""
    curvatures, axes = _principal(H)
    lengths = np.sqrt(np.where(abs(curvatures) <= _SINGULAR, np.inf, abs(curvatures)))
    return axes / lengths / _scale(H)[:, None], curvatures


def _solve_from(point: Point, whitened: bool, sample: Sample, names: list[str]) -> Point:
    p, tolerance = len(point.theta), _SOLVED_WITH_JUMPS if sample.may_jump else _SOLVED
    flat, was_regular, flat_steps, idle_steps, stuck = np.zeros(p), whitened, 0, 0, False
    for _ in range(_MOST_STEPS):
        point = sample.with_bandwidth(point)
        means = _finite_means(sample, point)
        sizes = np.linalg.eigvalsh(means.H + means.H.T) / 2
        # Where the loss falls for ever, the gradient vanishes too, but H keeps shrinking.
        steady = whitened and abs(sizes - 1).max() < 0.05
        if not (whitened and 1e-6 < abs(sizes).min() <= abs(sizes).max() < 1e6):
            raw = point._replace(basis=np.eye(p))
            H = _finite_means(sample, raw).H if whitened else means.H
            basis, flat_axes = _first_whitening(sample, raw, H)
            flat = (flat_axes**2).sum(axis=1)
            may_cross = flat.any() and flat_steps < _MOST_FLAT_STEPS
            if may_cross and _slopes_where_flat(noise := sample.noise(raw), H, flat_axes):
                point = raw._replace(theta=_cross_flat(sample, raw, noise))
                whitened, flat_steps = False, flat_steps + 1
                continue
            point, was_regular = point._replace(basis=basis), was_regular or not flat.any()
            whitened, means = True, _finite_means(sample, point)

        change, curvatures = whitening(means.H)
        point, gradient = point._replace(basis=point.basis @ change), means.g @ change
        step = -np.linalg.solve(np.eye(p) + change.T @ (means.H - means.H.T) @ change / 2, gradient)
        se, length = np.sqrt(means.square / sample.n), np.linalg.norm(means.g)
        rounding = 1e-14 * np.linalg.norm(abs(np.linalg.pinv(point.basis)) @ abs(point.theta))
        if length <= (se if stuck and sample.may_jump else tolerance * se) + rounding:
            if steady:
                return point if sample.may_jump else _moved(point, step)
            if curvatures[0] <= _SINGULAR or (idle_steps := idle_steps + 1) > _MOST_IDLE_STEPS:
                break
        elif stuck and steady:
            break
        step = _descent(sample, point, step, tolerance * se)
        point, stuck = _moved(point, step), not step.any()

    if flat.any() and not was_regular:
        involved = [name for name, weight in zip(names, flat, strict=True) if weight > 1e-6]
        raise FitError(
            f"the Hessian is singular in {', '.join(involved)}: columns are collinear or all "
            "zero, or the loss has no curvature, as where its gradient only jumps; drop a column, "
            "or give the model a hessian"
        )
    if curvatures[0] < -1e-6:
        cause = "it curves downwards there; check the gradient's sign, or change theta1"
    elif steady:
        cause = "the gradient may jump there, as that of a quantile does where many rows tie"
    else:
        cause = "the labels may be all alike, or be separated by a column"
    raise FitError(
        f"Newton's method finds no minimum of the loss, up to θ = {point.theta}: {cause}"
    )


def _finite_means(sample: Sample, point: Point) -> Means:
    means = sample.means(point)
    if not all(np.isfinite(each).all() for each in (means.g, means.H, means.M, point.nu)):
        raise FitError(
            "the gradient, its slope or the statistic is not finite at θ = "
            f"{point.theta.round(12)}; check the model's logarithms, roots and divisions, or "
            "change theta1"
        )
    return means


def _moved(point: Point, step: np.ndarray) -> Point:
    return point._replace(theta=point.theta + point.basis @ step)


def _scale(matrix: np.ndarray) -> np.ndarray:
    return np.sqrt(np.where(matrix.diagonal() == 0, 1, abs(matrix.diagonal())))


def _principal(H: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scale = _scale(H)
    values, vectors = np.linalg.eigh((H + H.T) / 2 / scale / scale[:, None])
    return values, vectors


def _first_whitening(sample: Sample, raw: Point, H: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From H in θ's own coordinates: a basis that is zero where H is flat, and those axes, scaled.

    A column that barely varies, such as a Unix time, is nearly collinear with an intercept, and
    rounding hides the curvature between them. It is then measured again along its own axis.
    """
    (curvatures, axes), scale = _principal(H), _scale(H)[:, None]
    flat = abs(curvatures) <= _SINGULAR
    if flat.any() and (narrowest := sample.narrowest()) < 1e-8:
        axes = axes / np.sqrt(np.maximum(abs(curvatures), _SINGULAR))
        again = _finite_means(sample, raw._replace(basis=axes / scale)).H
        curvatures, turn = np.linalg.eigh((again + again.T) / 2)
        axes, flat = axes @ turn, abs(curvatures) <= max(narrowest, 1e-10)
    basis = axes / np.sqrt(np.where(flat, np.inf, abs(curvatures))) / scale
    return basis, axes[:, flat] / np.linalg.norm(axes[:, flat], axis=0)


def _slopes_where_flat(noise: Spread, H: np.ndarray, flat_axes: np.ndarray) -> bool:
    """Far from its data a Huber loss is flat but slopes. Along collinear columns it is level."""
    gradient, spread = (x[: len(H)] / _scale(H) for x in (noise.mean, _scale(noise.covariance)))
    return bool(np.linalg.norm(gradient @ flat_axes) > 1e-4 * np.linalg.norm([gradient, spread]))


def _cross_flat(sample: Sample, raw: Point, noise: Spread) -> np.ndarray:
    """Go downhill, in the metric of the rows' gradients, until the slope turns."""
    p = len(raw.theta)
    gradient = noise.mean[:p]
    metric = whitening(noise.covariance[:p, :p] + np.outer(gradient, gradient))[0]
    direction, exponent = -metric @ (gradient @ metric), 0.0
    for change in 2.0 ** np.arange(5, -14, -1):
        falls = _slopes(sample, raw, direction * 2**exponent)[1] < 0
        exponent += change if falls else -change
    return raw.theta + direction * 2**exponent


def _slopes(sample: Sample, point: Point, step: np.ndarray) -> np.ndarray:
    """Of the loss along a step, at its middle and at its end."""
    offsets = np.outer([0.5, 1], np.concatenate([step, 0 * point.nu]))
    return sample.gradients(point, offsets, smoothed=False) @ step


def _descent(sample: Sample, point: Point, step: np.ndarray, shortest: float) -> np.ndarray:
    """There may be no loss to evaluate, but a convex one falls if these two slopes sum below 0."""
    for _ in range(_MOST_HALVINGS):
        if _slopes(sample, point, step).sum() <= 0:
            return step
        if np.linalg.norm(step := step / 2) < shortest:
            break
    return 0 * step
