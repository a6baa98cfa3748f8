"""Search widening balls for the extremes of a Hessian, and for jumps in it and in the gradient.

This stands in for μ, L and the Hessian's Lipschitz constant where they have no closed form.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array
from ..core.cache import cache_by_value
from ..model.minimum import hessian_at
from ..model.objectives import AbstractObjective

RADIUS = 256.0  # A little further, exp and cosh overflow once autodiff has squared them.
_BALLS = 9  # Each has half the radius of the next.
_SAMPLES, _CLIMBERS, _PROPOSALS = 1024, 8, 4
_ROUNDS_PER_COORDINATE, _ROUNDS = 16, (32, 160)  # of climbing; the pair is the least and the most
_SEGMENTS, _HALVINGS, _COARSE_HALVINGS = 32, 32, 24
_ROUNDING = 1e-12


class Extreme(NamedTuple):
    """A value and the point that shows it. In a `Search`, one for each ball."""

    value: Array
    witness: Array

    def largest(self) -> "Extreme":
        """The largest of the values, with its witness."""
        return Extreme(self.value.max(), self.witness[self.value.argmax()])

    def widens(self, factor: float) -> Array:
        """Whether the last two balls raised the value by the factor, or it is near overflow."""
        most = self.value.max()
        return (most > factor * self.value[:-2].max()) | (most > 1e100)


class Slopes(NamedTuple):
    """The steepest secant of a function, on all segments and on the longer ones alone."""

    fine: Extreme
    coarse: Array

    def steepens(self) -> Array:
        """Whether the shortest segments are much the steepest, as they are across a jump."""
        return self.fine.value.max() > 2 * self.coarse.max()


class Search(NamedTuple):
    """What the search met in each ball, from the smallest on."""

    concavity: Extreme  # minus the least eigenvalue
    curvature: Extreme  # the largest eigenvalue
    gradient_slopes: Slopes
    hessian_slopes: Slopes

    def flattens(self) -> Array:
        """Whether the least eigenvalue still falls in the last two balls, or is mere rounding."""
        least = -self.concavity.value.max()
        earlier = -self.concavity.value[:-2].max()
        return (1.2 * least <= earlier) | (least <= 1e3 * _ROUNDING * self.curvature.value[0])


@cache_by_value
@jax.jit
def search_balls(objective: AbstractObjective, centre: Array, radius: Array) -> Search:
    """The extremes in each ball about the centre. Points with NaN derivatives are passed over."""
    radii = radius / 2.0 ** np.arange(_BALLS)[::-1]
    keys = jax.random.split(jax.random.key(0), _BALLS)
    extremes = lax.map(lambda ball: _search_ball(objective, centre, *ball), (radii, keys))
    return lax.stop_gradient(extremes)


def extreme_eigenvalues(objective: AbstractObjective, theta: Array) -> Array:
    """Minus the Hessian's least eigenvalue, less its rounding error, and its largest."""
    H = hessian_at(objective, theta)
    least, largest = jnp.linalg.eigvalsh(jnp.nan_to_num(H))[np.array([0, -1])]
    extremes = jnp.stack([-least - _ROUNDING * abs(largest), largest])
    return jnp.where(jnp.isfinite(H).all(), extremes, -jnp.inf)


def _search_ball(objective: AbstractObjective, centre: Array, radius: Array, key: Array) -> Search:
    """The extremes in one ball: sample it, climb from the best points, and follow segments."""
    sample_key, climb_key = jax.random.split(key)
    distances = jnp.linspace(0, radius, _SAMPLES)
    points = centre[None] + distances[:, None] * _draw_directions(sample_key, _SAMPLES, len(centre))
    score = partial(lax.map, partial(extreme_eigenvalues, objective), batch_size=_CLIMBERS * 8)

    def climb(best: Extreme, key: Array) -> tuple[Extreme, None]:
        """Move each climber to the best of its point and some proposals within the ball."""
        # Random steps on every scale cross flats and jumps, which gradient steps cannot.
        direction_key, length_key = jax.random.split(key)
        shape = (_PROPOSALS, *best.value.shape)
        lengths = radius * 10 ** jax.random.uniform(length_key, (*shape, 1), minval=-3, maxval=0)
        moves = _draw_directions(direction_key, lengths.size, len(centre)).reshape(*shape, -1)
        offsets = (best.witness - centre[None, None])[None] + lengths * moves
        # A proposal outside the ball is drawn back to its surface.
        offsets /= jnp.maximum(jnp.linalg.norm(offsets, axis=-1, keepdims=True) / radius, 1)
        trials = centre[None, None, None] + offsets
        scores = score(trials.reshape(-1, len(centre))).reshape(*shape, 2)
        # The first team of climbers seeks concavity, and the second curvature.
        sought = jnp.stack([scores[:, 0, :, 0], scores[:, 1, :, 1]], axis=1)
        pool = Extreme(
            jnp.vstack([best.value[None], sought]), jnp.vstack([best.witness[None], trials])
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
        _find_slopes(lambda theta: objective.grad(theta)[:, None], ends),
        _find_slopes(partial(hessian_at, objective), ends),
    )


def _draw_directions(key: Array, count: int, size: int) -> Array:
    """Random unit vectors, one to a row."""
    normals = jax.random.normal(key, (count, size))
    return normals / jnp.linalg.norm(normals, axis=1, keepdims=True)


def _find_slopes(function: Callable, ends: Array) -> Slopes:
    """The steepest secants on the segments between the ends, and on ever shorter parts of them."""
    norm = jnp.linalg.norm

    def halve(segment: tuple, _: None) -> tuple[tuple, Extreme]:
        """Keep the half that changes more. Across a jump, its slope keeps doubling."""
        (a, fa), (b, fb) = segment
        middle = (a + b) / 2
        f_middle = function(middle)
        keeps_a = norm(f_middle - fa) >= norm(fb - f_middle)
        change = norm(jnp.nan_to_num(fb - fa), ord=2) - _ROUNDING * (norm(fa) + norm(fb))
        # Two climbers may have met. Their distance is then mere rounding.
        apart = norm(b - a) > _ROUNDING * (1 + norm(middle))
        slope = jnp.where((change > 0) & apart, change / norm(b - a), 0)
        end = jnp.where(keeps_a, a, b), jnp.where(keeps_a, fa, fb)
        return (end, (middle, f_middle)), Extreme(slope, middle)

    def follow(a: Array, b: Array) -> Slopes:
        _, levels = lax.scan(halve, ((a, function(a)), (b, function(b))), length=_HALVINGS)
        return Slopes(levels.largest(), levels.value[:_COARSE_HALVINGS].max())

    fine, coarse = jax.vmap(follow)(*ends)
    return Slopes(fine.largest(), coarse.max())
