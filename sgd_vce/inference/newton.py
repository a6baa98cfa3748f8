"""The θ at which a sample's mean gradient vanishes, or the reason why there is none.

The Newton's methods in `model/` cannot stand in for this one, nor this for them. Each of those is
one JAX program, so that θ* can be traced and differentiated. This one runs on the host, so that no
number of rows compiles anything again. It also works in any units, and names what is wrong with the
data.
"""

from contextlib import suppress

import numpy as np

from .quantile import solve_quantile
from .rows import FitError
from .sample import Point, Sample
from .source import Source
from .tallies import Spread
from .whitening import SINGULAR, diagonal_scale, first_whitening, refuse_flat, whitening

_MOST_STEPS, _MOST_HALVINGS = 100, 200
_MOST_FLAT_STEPS, _MOST_IDLE_STEPS, _MOST_FADED_STEPS = 20, 8, 25
_FADED = 1e-10  # the mean square of a whitened gradient, which is near p for a likelihood
# The last step, in standard errors. A gradient that jumps never quite vanishes.
_SOLVED, _SOLVED_WITH_JUMPS = 1e-4, 0.02


def solve(sample: Sample, source: Source, near: Point | None = None) -> Point:
    """From a point near the solution, or else θ_1, or else 0.

    A start in the wrong units can leave no curvature to follow.
    """
    if sample.tau is not None:
        return solve_quantile(sample, sample.tau, source.names)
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
    return 1e-13 * abs(np.linalg.inv(point.basis)) @ abs(point.theta) + 1e-150


def check_symmetric(sample: Sample, point: Point, H: np.ndarray) -> None:
    """A row's Jacobian may be asymmetric, but not their mean, which is H."""
    excess = abs(H - H.T) / np.outer(diagonal_scale(H), diagonal_scale(H))
    if excess.max() > 0.01:
        skew = sample.skew(point, *divmod(int(excess.argmax()), len(H)))
        if skew.mean[0] ** 2 > 7**2 * skew.covariance[0, 0] / skew.n:
            raise ValueError(
                "the mean of gradient is not the gradient of any loss, as its Jacobian in θ is not "
                "symmetric; such mean fields are out of scope"
            )


def _solve_from(point: Point, whitened: bool, sample: Sample, names: list[str]) -> Point:
    p, tolerance = len(point.theta), _SOLVED_WITH_JUMPS if sample.may_jump else _SOLVED
    flat_axes, was_regular, path = np.zeros((p, 0)), whitened, list[Point]()
    flat_steps, idle_steps, faded_steps, stuck = 0, 0, 0, False
    for _ in range(_MOST_STEPS):
        point = sample.with_bandwidth(point)
        means = sample.finite_means(point)
        sizes = np.linalg.eigvalsh(means.H + means.H.T) / 2
        # Where the loss falls for ever, the gradient vanishes too, but H keeps shrinking.
        steady = whitened and abs(sizes - 1).max() < 0.05
        if not (whitened and 1e-6 < abs(sizes).min() <= abs(sizes).max() < 1e6):
            raw = point._replace(basis=np.eye(p))
            H = sample.finite_means(raw).H if whitened else means.H
            basis, flat_axes = first_whitening(sample, raw, H)
            if flat_axes.size and flat_steps < _MOST_FLAT_STEPS:
                noise = sample.noise(raw)
                if _slopes_where_flat(noise, H, flat_axes):
                    point = raw._replace(theta=_cross_flat(sample, raw, noise))
                    whitened, flat_steps = False, flat_steps + 1
                    continue
            point, was_regular = point._replace(basis=basis), was_regular or not flat_axes.size
            whitened, means = True, sample.finite_means(point)

        # Where labels are separated, every row's gradient fades, until only rounding steers.
        if not path:
            least_square = _FADED * min(means.square, 1)
        faded = means.square < least_square
        if faded:
            faded_steps += 1
        else:
            path.append(point._replace(basis=np.eye(p)))
        change, curvatures = whitening(means.H)
        point, gradient = point._replace(basis=point.basis @ change), means.g @ change
        step = -np.linalg.solve(np.eye(p) + change.T @ (means.H - means.H.T) @ change / 2, gradient)
        se, length = np.sqrt(means.square / sample.n), np.linalg.norm(means.g)
        if length <= (se if stuck and sample.may_jump else tolerance * se) + _rounding(point):
            if steady:
                return point if sample.may_jump else _moved(point, step)
            idle_steps += 1
            if curvatures[0] <= SINGULAR or idle_steps > _MOST_IDLE_STEPS:
                break
        elif (stuck and (steady or faded)) or faded_steps > _MOST_FADED_STEPS:
            break
        # Far from the solution, the gradient's spread is no measure of a short step.
        shortest = tolerance * se if steady or faded else _rounding(point)
        step = _descent(sample, point, step, shortest)
        point, stuck = _moved(point, step), not step.any()

    if not was_regular:
        refuse_flat(flat_axes, names)
    if curvatures[0] < -1e-6:
        cause = "it curves downwards; check the gradient's sign, or change theta1"
    elif steady and not faded:
        cause = f"the gradient may jump at θ = {point.theta}, as it does where many rows tie"
    else:
        running = ", ".join(names[j] for j in _find_runaways(sample, path))
        cause = (
            f"it keeps falling along {running}. The labels may be all alike, or be separated by "
            "a column, as where a category has no events; drop or merge those columns"
        )
    raise FitError(f"Newton's method finds no minimum of the loss: {cause}")


def _find_runaways(sample: Sample, path: list[Point]) -> np.ndarray:
    """The coefficients that still moved in the path's second half, when the others had settled."""
    roots = abs(np.vstack([terms.roots for terms in sample.terms(path[0])]))
    # In a regression, this is the size of a column where it is not 0.
    units = np.ma.median(np.ma.masked_equal(roots, 0), axis=0).filled(0)
    moves = abs(path[-1].theta - path[len(path) // 2].theta) * units
    return np.flatnonzero(moves >= 0.1 * moves.max())


def _rounding(point: Point) -> float:
    """How far the rounding of θ may move the gradient, in whitened coordinates."""
    lengths = diagonal_scale(point.basis @ point.basis.T)  # pinv would cut off a column's units
    inverse = np.linalg.pinv(point.basis / lengths[:, None])
    return 1e-14 * float(np.linalg.norm(abs(inverse) @ abs(point.theta / lengths)))


def _moved(point: Point, step: np.ndarray) -> Point:
    return point._replace(theta=point.theta + point.basis @ step)


def _slopes_where_flat(noise: Spread, H: np.ndarray, flat_axes: np.ndarray) -> bool:
    """Far from its data a Huber loss is flat but slopes. Along collinear columns it is level."""
    scale, p = diagonal_scale(H), len(H)
    gradient, spread = noise.mean[:p] / scale, diagonal_scale(noise.covariance)[:p] / scale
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
