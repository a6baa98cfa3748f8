"""Minimise a function on the unit cube: a scan, L-BFGS from its best points, then a polish.

The line search is our own, as the function is infinite past cliffs, where SciPy's stops, and
optax's would compile the function again. The scan's points take two lines, which spares a
command the import of `scipy.stats`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..core.arrays import Array, PyTree
from ..core.meter import Meter

_SCAN_POINTS_PER_AXIS, _DESCENTS, _APART = 64, 4, 0.02
_MOST_ITERATIONS, _MOST_HALVINGS, _MOST_POLISHING = 100, 12, 1000
_FLAT, _RESOLUTION, _ROUGH_RESOLUTION, _NEAR_FACE = 1e-5, 1e-5, 1e-3, 0.02
_LBFGS = optax.scale_by_lbfgs()
_update = jax.jit(_LBFGS.update)


class Minimum(NamedTuple):
    point: np.ndarray
    value: float
    converged: bool


@jax.jit
def compiled_call(function: Callable, argument: PyTree) -> Array:
    return function(argument)


@jax.jit
@jax.value_and_grad
def _with_slope(angles: Array, function: Callable, scale: Array) -> Array:
    """asinh is a logarithm that allows any sign. In angles, a face is an ordinary minimum."""
    return jnp.arcsinh(function(jnp.sin(angles) ** 2) / scale)


def minimise(
    function: Callable[[Array], Array], guesses: list[np.ndarray], meter: Meter
) -> tuple[Minimum, np.ndarray]:
    """The minimum, and the axes on which it lies at a face or next to an infinite value.

    The function is a pytree, so one that differs only in its numbers is compiled already.
    """
    function, size = jax.device_put(function), len(guesses[0])

    def at(point: np.ndarray) -> Minimum:
        point = np.clip(point, 0, 1)
        value = float(compiled_call(function, point))
        return Minimum(point, np.inf if np.isnan(value) else value, False)

    def each(stage: str, work: Callable, items: list) -> list[Minimum]:
        """The results, from the best on."""
        meter.begin(stage, len(items))
        results = []
        for item in items:
            results.append(work(item))
            meter.advance(1)
        return sorted(results, key=lambda found: found.value)

    scanned = each("Scanning", at, [*guesses, *_spread(size)])
    if not np.isfinite(scanned[0].value):
        return scanned[0], np.zeros(size, bool)
    scale = 1e-3 * abs(scanned[0].value) or 1.0
    slope = partial(_with_slope, function=function, scale=scale)

    def height(angles: np.ndarray) -> float:
        return np.arcsinh(at(np.sin(angles) ** 2).value / scale)

    ends: list[Minimum] = []

    def descended(origin: Minimum) -> Minimum:
        angles, converged = _lbfgs(
            height, slope, np.arcsin(np.clip(origin.point, 1e-3, 1 - 1e-3) ** 0.5)
        )
        found = at(np.sin(angles) ** 2)._replace(converged=converged)
        found = origin if origin.value < found.value - 1e-9 * abs(found.value) else found
        found = found if np.isfinite(found.value) else origin
        ends.append(found if found.converged else _polished(at, found, _ROUGH_RESOLUTION, ends))
        return ends[-1]

    origins: list[Minimum] = []
    for found in filter(lambda found: np.isfinite(found.value), scanned):
        if not _is_beaten(found, origins):
            origins.append(found)
    best = each("Descending", descended, origins[:_DESCENTS])[0]
    if not best.converged:
        (best,) = each("Polishing", lambda found: _polished(at, found, _RESOLUTION), [best])

    blocked = np.zeros(size, bool)
    for axis, unit in enumerate(np.eye(size)):
        gap = best.point[axis].round() - best.point[axis]
        if abs(gap) < _NEAR_FACE and (face := at(best.point + gap * unit)).value <= best.value:
            best, gap = face._replace(converged=best.converged), 0
        beside = (at(best.point + step * unit).value for step in (-1e-3, 1e-3))
        blocked[axis] = abs(gap) < _RESOLUTION or np.inf in beside
    return best, blocked


def _is_beaten(found: Minimum, others: Sequence[Minimum]) -> bool:
    """Whether a point nearby is at least as good."""
    return any(
        x.value <= found.value and abs(found.point - x.point).max() <= _APART for x in others
    )


def _spread(size: int) -> np.ndarray:
    """Evenly spread points: the multiples of an irrational vector, modulo 1."""
    count = _SCAN_POINTS_PER_AXIS * size
    return np.outer(np.arange(1, count + 1), np.sqrt([2, 3, 5, 7, 11, 13, 17][:size])) % 1


def _lbfgs(height: Callable, value_and_slope: Callable, x: np.ndarray) -> tuple[np.ndarray, bool]:
    state = _LBFGS.init(x)
    value, slope = jax.device_get(value_and_slope(x))
    for _ in range(_MOST_ITERATIONS):
        if not abs(slope).max() > _FLAT:
            return x, bool(np.isfinite(value + slope.sum()))
        direction, state = _update(slope, state, x)
        direction = np.asarray(direction if direction @ slope > 0 else slope)
        step = direction / max(1, 2 * abs(direction).max())
        for _ in range(_MOST_HALVINGS):
            if height(x - step) <= value - 1e-4 * step @ slope:
                break
            step = step / 2
        else:
            break
        value, slope = jax.device_get(value_and_slope(x := x - step))
    return x, False


def _polished(
    at: Callable[[np.ndarray], Minimum],
    best: Minimum,
    resolution: float,
    rivals: Sequence[Minimum] = (),
) -> Minimum:
    """Random steps, where a gradient misleads: at a kink, a jump or a cliff."""
    rng, length = np.random.default_rng(0), 0.02
    for _ in range(_MOST_POLISHING):
        step = length * rng.normal(size=len(best.point))
        trial = min(at(best.point + step), at(best.point - step), key=lambda found: found.value)
        best, length = (trial, 2 * length) if trial.value < best.value else (best, 0.9 * length)
        if length < resolution or _is_beaten(best, rivals):
            return best._replace(converged=resolution == _RESOLUTION)
    return best
