"""Minimise a function on a cube with many axes, where a simplex would be lost: by L-BFGS-B.

A slope comes from autodiff on the axes where that is right. On the others it is a difference, whose
width shrinks as the search goes on, so that small jumps and kinks do not stop it early.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import jax
import numpy as np

from ..core.arrays import Array
from ..core.host import Meter
from .minimise import WORTHWHILE, Function, Minimum, scan

Gradient = Callable[[np.ndarray], np.ndarray]  # on the cube, with NaN where it is not known

# Distances are shares of the cube's side.
_WIDTHS = 0.1, 0.02, 3e-3, 3e-4, 1e-5  # of the differences
_SCAN_POINTS_PER_NAME = 16
_LINE = np.linspace(0, 1, 7)  # the points that are tried along each axis
_MOST_ROUNDS = 12
_EXACT_OPTIONS = {"maxiter": 1000, "maxcor": 50, "ftol": 1e-10, "gtol": 0}
_ROUGH_OPTIONS = {"maxiter": 40, "maxcor": 40, "ftol": 1e-6, "gtol": 0, "maxls": 6}
_WALL = 2.0  # the height that stands for inf, where a descent begins at 0.88 or lower


@jax.jit
def _call_gradient(function: Callable, point: Array) -> Array:
    return jax.grad(function)(point)


def compile_gradient(function: Callable[[Array], Array]) -> Gradient:
    """The gradient of a function that is a pytree. It is all NaN if JAX cannot take it."""
    function = jax.device_put(function)
    has_failed = False

    def call(point: np.ndarray) -> np.ndarray:
        nonlocal has_failed
        if not has_failed:
            # The function itself has run, so this is a callback, a loop or a jump in a user's code.
            with suppress(ValueError, TypeError, NotImplementedError):
                return np.array(_call_gradient(function, point))
        has_failed = True
        return np.full(len(point), np.nan)

    return call


def minimise_by_slopes(
    function: Function,
    gradient: Gradient,
    guesses: list[np.ndarray],
    owners: np.ndarray,
    meter: Meter,
) -> Minimum:
    """The least value that the search meets. Axes with one owner are the entries of one array."""
    count = owners.max() + 1
    levels = np.random.default_rng(0).uniform(size=(_SCAN_POINTS_PER_NAME * count, count))
    best, *_ = scan(function, [*guesses, *levels[:, owners]], meter)
    if not np.isfinite(best.value):
        return best
    is_rough = _find_rough_axes(function, gradient, best.point)
    descend = partial(_descend, function, gradient, is_rough, meter)
    start = Minimum(guesses[0], function(guesses[0]))
    origins = [best, start] if best.value < start.value < np.inf else [best]
    best = min(map(descend, origins), key=lambda end: end.value)
    for _ in range(_MOST_ROUNDS):
        # An entry may be stuck on a plateau, or in a basin of its own.
        before = best.value
        best = descend(_move_along_axes(function, best, meter))
        if not best.value < before - WORTHWHILE * abs(before):
            return best._replace(converged=True)
    return best


def _find_rough_axes(function: Function, gradient: Gradient, point: np.ndarray) -> np.ndarray:
    """For each axis, whether autodiff misses some of the function's change near the point."""
    fine, coarse = _WIDTHS[-1], _WIDTHS[1]
    point = np.clip(point, fine, 1 - fine)
    slopes = gradient(point)
    measured = _take_differences(function, point, np.isfinite(slopes), fine)
    is_right = np.isclose(slopes, measured, 0.01, 1e-5 * abs(measured).max())
    # A staircase is flat at close range.
    return ~is_right | (_take_differences(function, point, slopes == 0, coarse) != 0)


def _take_differences(
    function: Function, point: np.ndarray, axes: np.ndarray, width: float
) -> np.ndarray:
    """The slopes over this width on the chosen axes, and 0 on the others."""
    slopes = np.zeros(len(point))
    for axis in np.flatnonzero(axes).tolist():
        shares = np.clip(point[axis] + np.array([-width, width]), 0, 1)
        values = np.array([function(_move(point, axis, share)) for share in shares])
        is_finite = np.isfinite(values)
        if not is_finite.all():  # Beside an infinite value, the difference is one-sided.
            shares = np.where(is_finite, shares, point[axis])
            values = np.where(is_finite, values, function(point))
        if shares[0] < shares[1] and np.isfinite(values).all():
            slopes[axis] = (values[1] - values[0]) / (shares[1] - shares[0])
    return slopes


def _descend(
    function: Function, gradient: Gradient, is_rough: np.ndarray, meter: Meter, origin: Minimum
) -> Minimum:
    """The best point of a run of L-BFGS-B for each width that is needed."""
    from scipy import optimize  # Only a search should wait for this import.

    best = origin

    def measure(point: np.ndarray, scale: float, width: float) -> tuple[float, np.ndarray]:
        """The height and its slopes. asinh tames the huge values of steps that are unstable."""
        nonlocal best
        point = np.clip(point, 0, 1)
        value = function(point)
        if value < best.value:
            best = Minimum(point, value)
        if not np.isfinite(value / scale):
            return _WALL, np.zeros(len(point))
        slopes = np.zeros(len(point)) if is_rough.all() else gradient(point)
        is_unknown = is_rough | ~np.isfinite(slopes)
        slopes = np.where(is_unknown, _take_differences(function, point, is_unknown, width), slopes)
        return np.arcsinh(value / scale), slopes / np.hypot(value, scale)

    widths = _WIDTHS if is_rough.any() else _WIDTHS[-1:]
    meter.begin("Descending", len(widths))
    for width in widths:
        optimize.minimize(
            partial(measure, scale=abs(best.value) or 1.0, width=width),
            best.point,
            method="L-BFGS-B",
            jac=True,
            bounds=optimize.Bounds(0, 1),
            options=_ROUGH_OPTIONS if is_rough.any() else _EXACT_OPTIONS,
        )
        meter.advance(1)
    return best


def _move_along_axes(function: Function, best: Minimum, meter: Meter) -> Minimum:
    """The point after each entry in turn has gone to the best of a few places, if any is better."""
    meter.begin("Scanning", len(best.point))
    for axis in range(len(best.point)):
        points = [_move(best.point, axis, share) for share in _LINE]
        tried = [Minimum(point, function(point)) for point in points]
        best = min(best, *tried, key=lambda result: result.value)
        meter.advance(1)
    return best


def _move(point: np.ndarray, axis: int, share: float) -> np.ndarray:
    return np.where(np.arange(len(point)) == axis, share, point)
