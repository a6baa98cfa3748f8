"""Minimise a function on the unit cube: a scan, then simplex searches from its best points.

No derivative is taken. A target may have none, or have kinks, jumps and infinite values, and in a
few dimensions a gradient would take longer to compile than the whole search takes to run.
`slopes.py` has the search for more dimensions.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ..core.arrays import Array, PyTree
from ..core.host import Meter

MOST_SIMPLEX_AXES = 7

# Distances are shares of the cube's side, and a simplex's steps and resolutions are angles.
_SCAN_POINTS_PER_AXIS = 64
_APART = 0.05  # Two scanned points that are nearer count as one basin.
_LINE_POINTS, _NEARBY, _BASINS_PER_LINE = 40, 0.06, 2  # for the scans along each axis
_CALLS_PER_AXIS, _MOST_ROUNDS = 200, 6
WORTHWHILE = 1e-4  # A round that gains a smaller share is the last.
_LONG_STEP, _SHORT_STEP = 0.1, 0.01
_ROUGH_RESOLUTION, _RESOLUTION = 3e-3, 1e-5
_NEAR_FACE = 0.02  # A result this near to a face is tried on it.
_BESIDE = 1e-3  # An infinite value this near blocks an axis.
_FLAT_LINES, _ROUNDING = 2, 1e-12
_RETREATS = 2e-4 * 2 ** np.arange(8)


class Minimum(NamedTuple):
    """A point of the cube with its value, and whether the search that ended there converged."""

    point: np.ndarray
    value: float
    converged: bool = False


Function = Callable[[np.ndarray], float]  # on the cube, with inf in place of NaN


@jax.jit
def call_compiled(function: Callable, argument: PyTree) -> Array:
    """The function's value, from a compiled program."""
    # The function is a pytree, so one that differs only in its numbers is compiled already.
    return function(argument)


def compile_on_cube(function: Callable[[Array], Array]) -> Function:
    """The function as the search calls it: compiled, clipped to the cube, and never NaN."""
    function = jax.device_put(function)

    def call(point: np.ndarray) -> float:
        value = float(call_compiled(function, np.clip(point, 0, 1)))
        return np.inf if np.isnan(value) else value

    return call


def minimise(function: Function, guesses: list[np.ndarray], meter: Meter) -> Minimum:
    """The least value that the search meets. It tries the guesses first."""
    size = len(guesses[0])
    scanned = scan(function, [*guesses, *_spread_points(size)], meter)
    if not np.isfinite(scanned[0].value):
        return scanned[0]
    best = _descend_from(function, _pick_apart(scanned, size + 3), _LONG_STEP, meter)
    for _ in range(_MOST_ROUNDS):
        # A simplex can collapse against a cliff, and it never leaves its basin.
        before = best.value
        origins = [best, *_find_other_basins(function, best, meter)]
        best = _descend_from(function, origins, _SHORT_STEP, meter)
        if not best.value < before - WORTHWHILE * abs(before):
            break
    meter.begin("Polishing", 1)
    return _snap_to_faces(function, descend(function, best, _SHORT_STEP, _RESOLUTION))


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
    step: float,
    resolution: float = _ROUGH_RESOLUTION,
    calls_per_axis: int = _CALLS_PER_AXIS,
) -> Minimum:
    """The end of Nelder and Mead's search from the origin, or the origin if that is better."""
    from scipy import optimize  # Only a search should wait for this import.

    if not np.isfinite(origin.value):
        return origin
    scale = 1e-6 * abs(origin.value) or 1.0

    def height(angles: np.ndarray) -> float:
        # asinh is a logarithm that allows any sign, so the tolerance on it is relative.
        return np.arcsinh(function(np.sin(angles) ** 2) / scale)

    # The point is sin² of the angles, so any angle is in the cube, and a face is no obstacle.
    angles = np.arcsin(np.sqrt(origin.point))
    inwards = np.diag(np.where(origin.point > 0.5, -step, step))
    options = {
        "initial_simplex": np.vstack([angles, angles + inwards]),
        "xatol": resolution,
        "fatol": resolution / 3,
        "maxfev": calls_per_axis * len(angles),
    }
    with np.errstate(all="ignore"):  # It meets infinite values.
        end = optimize.minimize(height, angles, method="Nelder-Mead", options=options)
    point = np.sin(end.x) ** 2
    best = min(origin, Minimum(point, function(point)), key=lambda result: result.value)
    return best._replace(converged=bool(end.success))


def is_at_face(point: np.ndarray) -> np.ndarray:
    """For each axis, whether the point lies at a face of the cube."""
    return abs(point.round() - point) < _RESOLUTION


def find_blocked_axes(function: Function, point: np.ndarray) -> np.ndarray:
    """For each axis, whether the point lies at a face, or next to an infinite value."""
    blocked = is_at_face(point)
    for axis, unit in enumerate(np.eye(len(point))):
        neighbours = function(point - _BESIDE * unit), function(point + _BESIDE * unit)
        blocked[axis] |= np.inf in neighbours
    return blocked


def restore_idle(function: Function, best: Minimum, start: np.ndarray) -> Minimum:
    """The point, moved back to the start along each axis on which that changes nothing."""
    for unit in np.eye(len(start), dtype=bool):
        restored = np.where(unit, start, best.point)
        if function(restored) == best.value:
            best = best._replace(point=restored)
    return best


def is_flat(function: Function, axes: np.ndarray, start: np.ndarray) -> bool:
    """Whether the function is finite somewhere, and nowhere seems to depend on these axes."""
    rng = np.random.default_rng(0)
    is_finite = False
    for through in start, *rng.uniform(size=(_FLAT_LINES, len(start))):
        value = function(through)
        is_finite |= bool(np.isfinite(value))
        for shares in 0, 1, *rng.uniform(size=(_LINE_POINTS, len(start))):
            other = function(np.where(axes, shares, through))
            if not np.isclose(other, value, _ROUNDING, 0):
                return False
    return is_finite


def retreat(function: Function, best: Minimum, is_usable: Callable[[np.ndarray], bool]) -> Minimum:
    """If infinite values are near, the best usable point that is a little further from them."""
    units = np.vstack([np.eye(len(best.point)), -np.eye(len(best.point))])
    away = [-unit for unit in units if function(best.point + _RETREATS[-1] * unit) == np.inf]
    points = [
        np.clip(best.point + distance * unit, 0, 1) for distance in _RETREATS for unit in away
    ]
    candidates = [Minimum(point, function(point), best.converged) for point in points]
    if away and all(function(best.point - _RETREATS[0] * unit) < np.inf for unit in away):
        candidates.append(best)  # It is not at the very edge, so it may do as it is.
    for candidate in sorted(candidates, key=lambda candidate: candidate.value):
        if np.isfinite(candidate.value) and is_usable(candidate.point):
            return candidate
    return best


def _spread_points(size: int) -> np.ndarray:
    """Evenly spread points: the multiples of an irrational vector, modulo 1."""
    count = _SCAN_POINTS_PER_AXIS * size
    return np.outer(np.arange(1, count + 1), np.sqrt([2, 3, 5, 7, 11, 13, 17][:size])) % 1


def _pick_apart(scanned: list[Minimum], most: int) -> list[Minimum]:
    """The best of the finite points, of which none is near a better one."""
    picked: list[Minimum] = []
    for result in scanned:
        is_apart = all(abs(result.point - better.point).max() > _APART for better in picked)
        if is_apart and np.isfinite(result.value):
            picked.append(result)
    return picked[:most]


def _descend_from(function: Function, origins: list[Minimum], step: float, meter: Meter) -> Minimum:
    """The best end of a search from each of the origins."""
    meter.begin("Descending", len(origins))
    ends = []
    for origin in origins:
        ends.append(descend(function, origin, step))
        meter.advance(1)
    return min(ends, key=lambda end: end.value)


def _find_other_basins(function: Function, best: Minimum, meter: Meter) -> list[Minimum]:
    """Other local minima along each axis from the point: across the cube, and then nearby."""
    basins = []
    meter.begin("Scanning", len(best.point))
    for axis, share in enumerate(best.point):
        for reach in 1, _NEARBY:
            shares = np.linspace(max(share - reach, 0), min(share + reach, 1), _LINE_POINTS)
            basins += _find_dips(function, best, axis, shares)
        meter.advance(1)
    return basins


def _find_dips(function: Function, best: Minimum, axis: int, shares: np.ndarray) -> list[Minimum]:
    """The lowest local minima on a line through the point, other than its own."""
    points = np.where(np.arange(len(best.point)) == axis, shares[:, None], best.point)
    padded = np.array([np.inf, *map(function, points), np.inf])
    values = padded[1:-1]
    is_dip = (values < padded[:-2]) & (values <= padded[2:])
    is_other = (abs(shares - best.point[axis]) > shares[1] - shares[0]) | (values < best.value)
    dips = [Minimum(points[k], float(values[k])) for k in np.flatnonzero(is_dip & is_other)]
    return sorted(dips, key=lambda dip: dip.value)[:_BASINS_PER_LINE]


def _snap_to_faces(function: Function, best: Minimum) -> Minimum:
    """The point, moved onto each face that is near, so long as it is no worse there."""
    for unit in np.eye(len(best.point), dtype=bool):
        face = np.where(unit, best.point.round(), best.point)
        if abs(face - best.point).max() < _NEAR_FACE:
            value = function(face)
            if value <= best.value:
                best = best._replace(point=face, value=value)
    return best
