"""The θ at which a sample's mean gradient vanishes, or the reason why there is none.

`fit` solves its pilot with this, and at the end takes its correcting step with it.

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
from .tallies import Z_LIMIT, Spread
from .whitening import SINGULAR, diagonal_scale, refuse_flat, whiten, whiten_raw

_MOST_STEPS = 100
_MOST_HALVINGS = 200
_MOST_FLAT_STEPS = 20  # across a region that slopes but has no curvature
_MOST_IDLE_STEPS = 8  # where the gradient has vanished, but H still changes
_MOST_FADED_STEPS = 25  # where every row's gradient has faded
_FADED = 1e-10  # the mean square of a whitened gradient, which is near p for a likelihood
# The last step, in standard errors. A gradient that jumps never quite vanishes.
_TOLERANCE = 1e-4
_TOLERANCE_WITH_JUMPS = 0.02


def solve(sample: Sample, source: Source, near: Point | None = None) -> Point:
    """Return the solution, with a basis that whitens its H.

    The search starts from the whitened point `near`. If that fails it starts from θ_1, and then
    from 0, as a start in the wrong units can leave no curvature to follow.
    """
    if sample.tau is not None:
        return solve_quantile(sample, sample.tau, source.names)
    nu = sample.mean_statistic()
    if near is not None:
        with suppress(FitError):
            return _search(sample, near._replace(nu=nu), source.names, is_whitened=True)

    def solve_from(theta: np.ndarray) -> Point:
        # At a kink of the loss, such as that of |x·θ| at 0, autodiff gives the wrong slopes.
        nudge = (1e-12 * theta + 1e-100) * np.sqrt(np.arange(2, sample.p + 2))
        start = Point(theta + nudge, nu, np.eye(sample.p))
        return _search(sample, start, source.names, is_whitened=False)

    try:
        return solve_from(source.theta1)
    except FitError:
        if source.theta1.any():
            with suppress(FitError):
                return solve_from(0 * source.theta1)
        raise


def resolution(point: Point) -> np.ndarray:
    """Return a distance in each whitened coordinate that is well above θ's rounding."""
    return 1e-13 * abs(np.linalg.inv(point.basis)) @ abs(point.theta) + 1e-150


def check_symmetric(sample: Sample, point: Point, H: np.ndarray) -> None:
    """Raise if H is further from symmetric than chance allows. One row's Jacobian may be."""
    scale = diagonal_scale(H)
    excess = abs(H - H.T) / np.outer(scale, scale)
    if excess.max() > 0.01:
        i, j = divmod(int(excess.argmax()), len(H))
        skew = sample.skew(point, i, j)
        if skew.mean[0] ** 2 > Z_LIMIT**2 * skew.covariance[0, 0] / skew.n:
            raise ValueError(
                "the mean of gradient is not the gradient of any loss, as its Jacobian in θ is not "
                "symmetric; such mean fields are out of scope"
            )


def _search(sample: Sample, point: Point, names: list[str], is_whitened: bool) -> Point:
    """Return the solution by damped Newton steps, or raise with the reason why they fail."""
    identity = np.eye(sample.p)
    tolerance = _TOLERANCE_WITH_JUMPS if sample.may_jump else _TOLERANCE
    flat_axes = no_axes = np.zeros((sample.p, 0))
    was_regular = is_whitened  # whether H has had full rank at any point
    path: list[Point] = []  # the points at which the gradient had not faded
    flat_steps = idle_steps = faded_steps = 0
    is_stuck = False
    for _ in range(_MOST_STEPS):
        point = sample.choose_bandwidth(point, sample.n)
        means = sample.finite_means(point)
        sizes = np.linalg.eigvalsh(means.H + means.H.T) / 2
        # Where the loss falls for ever, the gradient vanishes too, but H keeps shrinking.
        is_steady = is_whitened and bool(abs(sizes - 1).max() < 0.05)

        # If the basis no longer suits H, whiten afresh from θ's own coordinates.
        if not (is_whitened and 1e-6 < abs(sizes).min() <= abs(sizes).max() < 1e6):
            raw = point._replace(basis=identity)
            H = sample.finite_means(raw).H if is_whitened else means.H
            basis, flat_axes = whiten_raw(sample, raw, H)
            if flat_axes.size and flat_steps < _MOST_FLAT_STEPS:
                noise = sample.noise(raw)
                if _has_slope_where_flat(noise, H, flat_axes):
                    point = _cross_flat(sample, raw, noise)
                    is_whitened = False
                    flat_steps += 1
                    continue
            was_regular = was_regular or not flat_axes.size
            point = point._replace(basis=basis)
            is_whitened = True
            means = sample.finite_means(point)

        # Where labels are separated, every row's gradient fades, until only rounding steers.
        if not path:
            least_square = _FADED * min(means.square, 1)
        has_faded = means.square < least_square
        if has_faded:
            faded_steps += 1
        else:
            path.append(point._replace(basis=identity))

        # Newton's step, in a basis in which the symmetric part of H is I.
        change, curvatures = whiten(means.H)
        point = point._replace(basis=point.basis @ change)
        skew = change.T @ (means.H - means.H.T) @ change / 2
        step = -np.linalg.solve(identity + skew, means.g @ change)

        se = np.sqrt(means.square / sample.n)
        allowed = se if is_stuck and sample.may_jump else tolerance * se
        has_vanished = np.linalg.norm(means.g) <= allowed + _rounding(point)
        if has_vanished and is_steady:
            return point if sample.may_jump else _take_step(point, step)
        if has_vanished:
            idle_steps += 1
            has_failed = curvatures[0] <= SINGULAR or idle_steps > _MOST_IDLE_STEPS
        else:
            has_failed = (is_stuck and (is_steady or has_faded)) or faded_steps > _MOST_FADED_STEPS
        if has_failed:
            break

        # Far from the solution, the gradient's spread is no measure of a short step.
        shortest = tolerance * se if is_steady or has_faded else _rounding(point)
        step = _shorten_step(sample, point, step, shortest)
        point = _take_step(point, step)
        is_stuck = not step.any()

    # An H that was once regular has gone flat as θ ran away, and not through collinear columns.
    refuse_flat(no_axes if was_regular else flat_axes, names)
    cause = _explain_failure(sample, names, point, path, curvatures[0], is_steady and not has_faded)
    raise FitError(f"Newton's method finds no minimum of the loss: {cause}")


def _explain_failure(
    sample: Sample,
    names: list[str],
    last: Point,
    path: list[Point],
    least_curvature: float,
    has_settled: bool,
) -> str:
    if least_curvature < -1e-6:
        return "it curves downwards; check the gradient's sign, or change theta1"
    if has_settled:
        return f"the gradient may jump at θ = {last.theta}, as it does where many rows tie"
    running = ", ".join(names[j] for j in _find_runaways(sample, path))
    return (
        f"it keeps falling along {running}. The labels may be all alike, or be separated by "
        "a column, as where a category has no events; drop or merge those columns"
    )


def _find_runaways(sample: Sample, path: list[Point]) -> np.ndarray:
    """Return the coefficients that still moved in the path's second half."""
    roots = abs(np.vstack([terms.roots for terms in sample.iterate_terms(path[0])]))
    # In a regression, this is the size of a column where it is not 0.
    units = np.ma.median(np.ma.masked_equal(roots, 0), axis=0).filled(0)
    moves = abs(path[-1].theta - path[len(path) // 2].theta) * units
    return np.flatnonzero(moves >= 0.1 * moves.max())


def _rounding(point: Point) -> float:
    """Return how far the rounding of θ may move the gradient, in whitened coordinates."""
    lengths = diagonal_scale(point.basis @ point.basis.T)  # pinv would cut off a column's units
    inverse = np.linalg.pinv(point.basis / lengths[:, None])
    return 1e-14 * float(np.linalg.norm(abs(inverse) @ abs(point.theta / lengths)))


def _take_step(point: Point, step: np.ndarray) -> Point:
    return point._replace(theta=point.theta + point.basis @ step)


def _has_slope_where_flat(noise: Spread, H: np.ndarray, flat_axes: np.ndarray) -> bool:
    """Whether the loss slopes along an axis on which it has no curvature."""
    # Far from its data a Huber loss is flat but slopes. Along collinear columns it is level.
    p = len(H)
    scale = diagonal_scale(H)
    gradient = noise.mean[:p] / scale
    spread = diagonal_scale(noise.covariance)[:p] / scale
    return bool(np.linalg.norm(gradient @ flat_axes) > 1e-4 * np.linalg.norm([gradient, spread]))


def _cross_flat(sample: Sample, raw: Point, noise: Spread) -> Point:
    """Return the point downhill at which the slope turns, in the metric of the rows' gradients."""
    p = sample.p
    gradient = noise.mean[:p]
    metric, _ = whiten(noise.covariance[:p, :p] + np.outer(gradient, gradient))
    direction = -metric @ (gradient @ metric)
    # The distance may be of any size, so bisect its logarithm.
    exponent = 0.0
    for change in 2.0 ** np.arange(5, -14, -1):
        _, end_slope = _slopes(sample, raw, direction * 2**exponent)
        exponent += change if end_slope < 0 else -change
    return raw._replace(theta=raw.theta + direction * 2**exponent)


def _shorten_step(sample: Sample, point: Point, step: np.ndarray, shortest: float) -> np.ndarray:
    """Return the step, halved until the loss falls along it, or else zeros."""
    for _ in range(_MOST_HALVINGS):
        # There may be no loss to evaluate, but a convex one falls if these two slopes sum below 0.
        if _slopes(sample, point, step).sum() <= 0:
            return step
        step = step / 2
        if np.linalg.norm(step) < shortest:
            break
    return 0 * step


def _slopes(sample: Sample, point: Point, step: np.ndarray) -> np.ndarray:
    """Return the loss's slopes along a step, at its middle and at its end."""
    offsets = np.outer([0.5, 1], np.concatenate([step, 0 * point.nu]))
    return sample.mean_gradients(point, offsets, smooth=False) @ step
