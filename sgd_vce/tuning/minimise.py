"""Minimise a function on the unit cube: a scan, then simplex searches from its best points.

No derivative is taken. A target may have none, or have kinks, jumps and infinite values, and in so
few dimensions a gradient would take longer to compile than the whole search takes to run.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ..core.arrays import Array, PyTree
from ..core.meter import Meter

_SCAN_POINTS_PER_AXIS, _DESCENTS_PER_AXIS, _LINE_POINTS, _APART = 64, 2, 48, 0.05
_CALLS_PER_AXIS, _MOST_ROUNDS, _WORTHWHILE = 200, 6, 1e-4
_FIRST_STEP, _ROUGH_RESOLUTION, _RESOLUTION, _NEAR_FACE = 0.1, 3e-3, 1e-5, 0.02


class Minimum(NamedTuple):
    point: np.ndarray
    value: float
    converged: bool = False


Function = Callable[[np.ndarray], float]  # on the cube, with inf in place of NaN


@jax.jit
def compiled_call(function: Callable, argument: PyTree) -> Array:
    """The function is a pytree, so one that differs only in its numbers is compiled already."""
    return function(argument)


def compile_on_cube(function: Callable[[Array], Array]) -> Function:
    function = jax.device_put(function)

    def call(point: np.ndarray) -> float:
        value = float(compiled_call(function, np.clip(point, 0, 1)))
        return np.inf if np.isnan(value) else value

    return call


def minimise(function: Function, guesses: list[np.ndarray], meter: Meter) -> Minimum:
    """The least value that the search meets. It tries the guesses first."""
    size = len(guesses[0])
    scanned = scan(function, [*guesses, *_spread(size)], meter)
    if not np.isfinite(scanned[0].value):
        return scanned[0]
    origins = _pick_apart(scanned, _DESCENTS_PER_AXIS * size + 2)
    best = _descend_from(function, origins, meter)
    for _ in range(_MOST_ROUNDS):
        # A simplex can collapse against a cliff, and it never leaves its basin.
        before = best.value
        origins = _other_basins(function, best, meter)
        best = _descend_from(function, [best, *origins], meter)
        if not best.value < before - _WORTHWHILE * abs(before):
            break
    meter.begin("Polishing", 1)
    return _snap_to_faces(function, descend(function, best, 10 * _ROUGH_RESOLUTION, _RESOLUTION))


def scan(function: Function, points: Sequence[np.ndarray], meter: Meter) -> list[Minimum]:
    """The points with their values, from the best on."""
    meter.begin("Scanning", len(points))
    results = []
    for point in points:
        results.append(Minimum(point, function(point)))
        meter.advance(1)
    return sorted(results, key=lambda result: result.value)


def descend(
    function: Function,
    origin: Minimum,
    step: float = _FIRST_STEP,
    resolution: float = _ROUGH_RESOLUTION,
    calls_per_axis: int = _CALLS_PER_AXIS,
) -> Minimum:
    """The end of Nelder and Mead's search. It moves angles, in which a face is no obstacle."""
    from scipy.optimize import minimize  # Only a search should wait for this import.

    angles = np.arcsin(np.sqrt(origin.point))
    inwards = np.diag(np.where(origin.point > 0.5, -step, step))
    options = {
        "initial_simplex": np.vstack([angles, angles + inwards]),
        "xatol": resolution,
        "fatol": np.inf,
        "maxfev": calls_per_axis * len(angles),
    }
    with np.errstate(invalid="ignore"):  # It subtracts infinite values.
        end = minimize(
            lambda x: function(np.sin(x) ** 2), angles, method="Nelder-Mead", options=options
        )
    if end.fun < origin.value:
        return Minimum(np.sin(end.x) ** 2, float(end.fun), bool(end.success))
    return origin._replace(converged=bool(end.success))


def blocked_axes(function: Function, point: np.ndarray) -> np.ndarray:
    """For each axis, whether the point lies at a face, or next to an infinite value."""
    blocked = abs(point.round() - point) < _RESOLUTION
    for axis, unit in enumerate(np.eye(len(point))):
        blocked[axis] |= np.inf in (function(point - 1e-3 * unit), function(point + 1e-3 * unit))
    return blocked


def _spread(size: int) -> np.ndarray:
    """Evenly spread points: the multiples of an irrational vector, modulo 1."""
    count = _SCAN_POINTS_PER_AXIS * size
    return np.outer(np.arange(1, count + 1), np.sqrt([2, 3, 5, 7, 11, 13, 17][:size])) % 1


def _pick_apart(scanned: list[Minimum], most: int) -> list[Minimum]:
    """The best of the finite points, of which none is near a better one."""
    picked: list[Minimum] = []
    for result in scanned:
        is_apart = all(abs(result.point - x.point).max() > _APART for x in picked)
        if is_apart and np.isfinite(result.value):
            picked.append(result)
    return picked[:most]


def _descend_from(function: Function, origins: list[Minimum], meter: Meter) -> Minimum:
    meter.begin("Descending", len(origins))
    ends = []
    for origin in origins:
        ends.append(descend(function, origin))
        meter.advance(1)
    return min(ends, key=lambda end: end.value)


def _other_basins(function: Function, best: Minimum, meter: Meter) -> list[Minimum]:
    """On the line through the point along each axis, the lowest other local minimum, if any."""
    shares, basins = np.linspace(0, 1, _LINE_POINTS), []
    meter.begin("Scanning", len(best.point))
    for axis, unit in enumerate(np.eye(len(best.point), dtype=bool)):
        points = np.where(unit, shares[:, None], best.point)
        values = np.array([np.inf, *map(function, points), np.inf])
        is_dip = (values[1:-1] < values[:-2]) & (values[1:-1] <= values[2:])
        is_other = (abs(shares - best.point[axis]) > shares[1]) | (values[1:-1] < best.value)
        dips = [Minimum(points[k], values[k + 1]) for k in np.flatnonzero(is_dip & is_other)]
        basins += sorted(dips, key=lambda dip: dip.value)[:1]
        meter.advance(1)
    return basins


def _snap_to_faces(function: Function, best: Minimum) -> Minimum:
    """The point on each face that is near, and no worse."""
    for unit in np.eye(len(best.point), dtype=bool):
        face = np.where(unit, best.point.round(), best.point)
        if abs(face - best.point).max() < _NEAR_FACE:
            value = function(face)
            best = best._replace(point=face, value=value) if value <= best.value else best
    return best
