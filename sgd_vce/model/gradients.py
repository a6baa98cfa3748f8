"""Probes of an objective's gradient around θ*: whether it is right, and how fine it is."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array, is_traced, namespace
from ..core.cache import cached
from ..core.dtypes import FLOAT64, cast, on_host, precision
from ..core.inputs import brief
from ..core.unstable import under_transformation
from .objectives import AbstractObjective
from .parts import named

_DIRECTIONS, _RADII = 32, 12
_TOLERANCE = 1e-3
_NEAREST = 1e-3  # relative to |θ*|. Any nearer, float32 constants would show as a mismatch.
_FINEST, _WIDENINGS = 1e-12, 36


def check_gradient(objective: AbstractObjective, minimizer: Array, reach: Array) -> Array:
    """Compare a given gradient with autodiff, on all sides of θ* and as far out as `reach`.

    Returns:
        Whether it is right, which is False only under tracing.

    Raises:
        ValueError: if it is wrong.
    """
    if not objective.has_own_gradient:
        return np.True_
    dtype = minimizer.dtype if under_transformation() else FLOAT64
    with on_host(), precision(dtype):
        found = _worst_mismatch(*cast((objective, minimizer, reach), dtype))
    if is_traced(found):
        return ~found[0]
    wrong, theta, given, exact = jax.device_get(found)
    if wrong:
        raise ValueError(
            f"objective.gradient is not the gradient of fn in {named(objective)}: at "
            f"{brief(theta)} it is {brief(given)}, and autodiff gives {brief(exact)}; "
            "correct it or leave it out"
        )
    return np.True_


@cached
@jax.jit
def _worst_mismatch(objective: AbstractObjective, minimizer: Array, reach: Array) -> tuple:
    objective, minimizer, reach = lax.stop_gradient((objective, minimizer, reach))
    directions = _directions(len(minimizer)).astype(minimizer.dtype)

    def both(deviation: Array) -> tuple[Array, Array, Array]:
        theta = minimizer + deviation
        given = objective.grad_near(minimizer, theta - minimizer)
        return theta, given, jax.grad(objective.__call__)(theta)

    def shell(radius: Array) -> tuple[Array, Array, Array]:
        return jax.vmap(both)(directions * jnp.maximum(radius, _NEAREST * abs(minimizer))[None])

    theta, given, exact = lax.map(shell, reach * 0.5 ** jnp.arange(_RADII, dtype=reach.dtype))
    # Each coordinate is judged on its own scale, so that a steep one cannot hide a flat one.
    sizes = jnp.where(jnp.isfinite(exact), abs(exact), 0).max(axis=1, keepdims=True)
    rounding = 100 * jnp.finfo(sizes.dtype).eps * (1 + sizes.max())
    allowed = _TOLERANCE * (sizes + _TOLERANCE * sizes.max(axis=0, keepdims=True)) + rounding
    excess = jnp.nan_to_num(abs(given - exact) / allowed, posinf=0).max(axis=2)
    worst = jnp.unravel_index(excess.argmax(), excess.shape)
    return excess.max() > 1, theta[worst], given[worst], exact[worst]


def _directions(p: int) -> np.ndarray:
    """Both ways along random directions and near some axes, with lengths from 1/2 to 1."""
    rng = np.random.default_rng(0)
    axes = rng.permutation(p)[:_DIRECTIONS, None] == np.arange(p)
    # Exactly on an axis, the other coordinates could sit on a kink.
    rays = np.vstack([rng.normal(size=(_DIRECTIONS, p)), axes + 1e-3 * rng.normal(size=axes.shape)])
    rays *= rng.uniform(0.5, 1, (len(rays), 1)) / np.linalg.norm(rays, axis=1, keepdims=True)
    return np.vstack([rays, -rays])


def spacing(minimizer: Array) -> Array:
    """About the gap between neighbouring floats at θ*, in each coordinate."""
    return np.finfo(minimizer.dtype).eps * abs(minimizer)


def resolution(objective: AbstractObjective, minimizer: Array) -> Array:
    """About the least change of each coordinate that the gradient follows, in θ*'s precision.

    It exceeds the spacing at θ* where F adds large numbers of its own to θ.
    """
    if objective.is_centred():
        return np.zeros(minimizer.shape, minimizer.dtype)
    with on_host(), precision(minimizer.dtype):
        found = _resolution(objective, minimizer)
    return namespace(found).asarray(found)


@cached
@jax.jit
def _resolution(objective: AbstractObjective, minimizer: Array) -> Array:
    objective, minimizer = lax.stop_gradient((objective, minimizer))
    axes = jnp.eye(len(minimizer), dtype=minimizer.dtype)

    def follows(axis: Array, step: Array) -> Array:
        """Whether a difference has the slope that autodiff gives. It stays off a kink at θ*."""
        low, high = (minimizer + k * step * axis for k in (4, 5))
        ends = jax.vmap(objective.grad)(jnp.stack([low, high]))
        slope = jax.jvp(jax.grad(objective.__call__), [(low + high) / 2], [high - low])[1] @ axis
        return ~(abs((ends[1] - ends[0]) @ axis - slope) > abs(slope) / 2)

    def widen(carry: tuple) -> tuple:
        steps, coarse, count = carry
        coarse &= ~jax.vmap(follows)(axes, steps)
        return jnp.where(coarse, 4 * steps, steps), coarse, count + 1

    least = spacing(minimizer)
    first = jnp.maximum(2 * least, _FINEST)
    start = first, jnp.ones(len(minimizer), bool), 0
    steps, coarse, _ = lax.while_loop(lambda x: x[1].any() & (x[2] < _WIDENINGS), widen, start)
    # If no step is followed, the cause is not rounding.
    return jnp.where((steps > first) & ~coarse, steps / 4, least)
