"""Search widening balls for the extremes of a Hessian, and for jumps in it and in the gradient."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.arrays import Array
from ...core.cache import cached
from ...model.minimum import hessian_at
from ...model.objectives import AbstractObjective

RADIUS = 256.0  # A little further, exp and cosh overflow once autodiff has squared them.
_BALLS = 9  # Each has half the radius of the next.
_SAMPLES, _CLIMBERS, _PROPOSALS = 1024, 8, 4
_ROUNDS_PER_COORDINATE, _ROUNDS = 16, (32, 160)
_SEGMENTS, _HALVINGS, _COARSE_HALVINGS = 32, 32, 24
_ROUNDING = 1e-12


class Extreme(NamedTuple):
    """A value and the point that shows it. In a `Search`, one for each ball."""

    value: Array
    witness: Array

    def largest(self) -> "Extreme":
        return Extreme(self.value.max(), self.witness[self.value.argmax()])


class Slopes(NamedTuple):
    """The steepest secant of a function, on all segments and on the longer ones alone."""

    fine: Extreme
    coarse: Array

    def steepens(self) -> Array:
        return self.fine.value.max() > 2 * self.coarse.max()


class Search(NamedTuple):
    concavity: Extreme  # minus the least eigenvalue
    curvature: Extreme  # the largest eigenvalue
    gradient_slopes: Slopes
    hessian_slopes: Slopes

    def not_convex(self) -> Array:
        return self.concavity.value.max() > 0

    def flattens(self) -> Array:
        least, earlier = -self.concavity.value.max(), -self.concavity.value[:-2].max()
        return (1.2 * least <= earlier) | (least <= 1e3 * _ROUNDING * self.curvature.value[0])


def widens(extreme: Extreme, factor: float) -> Array:
    """Whether the last two balls raised it by the factor, or it has run into overflow."""
    values = extreme.value
    return (values.max() > factor * values[:-2].max()) | (values.max() > 1e100)


@cached
@jax.jit
def search(objective: AbstractObjective, centre: Array, radius: Array) -> Search:
    """Points at which the derivatives are NaN are passed over."""
    radii = radius / 2.0 ** np.arange(_BALLS)[::-1]
    keys = jax.random.split(jax.random.key(0), _BALLS)
    found = lax.map(lambda ball: _search_ball(objective, centre, *ball), (radii, keys))
    return lax.stop_gradient(found)


def extreme_eigenvalues(objective: AbstractObjective, theta: Array) -> Array:
    """Minus the least eigenvalue, less its rounding error, and the largest."""
    H = hessian_at(objective, theta)
    least, largest = jnp.linalg.eigvalsh(jnp.nan_to_num(H))[np.array([0, -1])]
    extremes = jnp.stack([-least - _ROUNDING * abs(largest), largest])
    return jnp.where(jnp.isfinite(H).all(), extremes, -jnp.inf)


def _search_ball(objective: AbstractObjective, centre: Array, radius: Array, key: Array) -> Search:
    sample_key, climb_key = jax.random.split(key)
    distances = jnp.linspace(0, radius, _SAMPLES)
    points = centre[None] + distances[:, None] * _directions(sample_key, _SAMPLES, len(centre))
    score = partial(lax.map, partial(extreme_eigenvalues, objective), batch_size=_CLIMBERS * 8)

    def climb(best: Extreme, key: Array) -> tuple[Extreme, None]:
        """Random steps on every scale: unlike gradient steps, they cross flats and jumps."""
        direction_key, length_key = jax.random.split(key)
        shape = (_PROPOSALS, *best.value.shape)
        lengths = radius * 10 ** jax.random.uniform(length_key, (*shape, 1), minval=-3, maxval=0)
        moves = _directions(direction_key, lengths.size, len(centre)).reshape(*shape, -1)
        offsets = (best.witness - centre[None, None])[None] + lengths * moves
        offsets /= jnp.maximum(jnp.linalg.norm(offsets, axis=-1, keepdims=True) / radius, 1)
        trials = centre[None, None, None] + offsets
        scores = score(trials.reshape(-1, len(centre))).reshape(*shape, 2)
        own = jnp.stack([scores[:, 0, :, 0], scores[:, 1, :, 1]], axis=1)
        pool = jax.tree.map(
            lambda old, new: jnp.vstack([old[None], new]), best, Extreme(own, trials)
        )
        return jax.vmap(jax.vmap(Extreme.largest, 1), 1)(pool), None

    values, chosen = lax.top_k(score(points).T, _CLIMBERS)
    start = Extreme(values, points[chosen])
    rounds = np.clip(_ROUNDS_PER_COORDINATE * len(centre), *_ROUNDS)
    climbers, _ = lax.scan(climb, start, jax.random.split(climb_key, rounds))
    # The segments between the flattest and the steepest points cross any jump between them.
    spread = points[:: _SAMPLES // (2 * _SEGMENTS)].reshape(2, _SEGMENTS, -1)
    ends = jnp.hstack([climbers.witness, spread])
    return Search(
        Extreme(climbers.value[0], climbers.witness[0]).largest(),
        Extreme(climbers.value[1], climbers.witness[1]).largest(),
        _slopes(lambda theta: objective.grad(theta)[:, None], ends),
        _slopes(partial(hessian_at, objective), ends),
    )


def _directions(key: Array, count: int, size: int) -> Array:
    normals = jax.random.normal(key, (count, size))
    return normals / jnp.linalg.norm(normals, axis=1, keepdims=True)


def _slopes(function: Callable[[Array], Array], ends: Array) -> Slopes:
    """Keep the half of each segment that changes more. Across a jump, its slope keeps doubling."""

    def halve(segment: tuple, _: None) -> tuple[tuple, Extreme]:
        (a, fa), (b, fb) = segment
        middle = (a + b) / 2
        f_middle, norm = function(middle), jnp.linalg.norm
        left = norm(f_middle - fa) >= norm(fb - f_middle)
        change = norm(jnp.nan_to_num(fb - fa), ord=2) - _ROUNDING * (norm(fa) + norm(fb))
        # Two climbers may have met. Their distance is then mere rounding.
        apart = norm(b - a) > _ROUNDING * (1 + norm(middle))
        slope = jnp.where((change > 0) & apart, change / norm(b - a), 0)
        end = jnp.where(left, a, b), jnp.where(left, fa, fb)
        return (end, (middle, f_middle)), Extreme(slope, middle)

    def follow(a: Array, b: Array) -> Slopes:
        _, levels = lax.scan(halve, ((a, function(a)), (b, function(b))), length=_HALVINGS)
        return Slopes(levels.largest(), levels.value[:_COARSE_HALVINGS].max())

    fine, coarse = jax.vmap(follow)(*ends)
    return Slopes(fine.largest(), coarse.max())
