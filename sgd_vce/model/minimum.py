"""TODO"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Float

from ..core.arrays import (
    FLOAT64,
    Array,
    NDArray,
    cast,
    default_dtype,
    is_traced,
    namespace,
    on_host,
    precision,
)
from ..core.cache import cached
from ..core.inputs import brief
from ..core.jax_internals import under_transformation
from .data_problem import AnyProblem, DataProblem
from .objectives import AbstractObjective, CentredObjective
from .parts import named
from .solution import solution_of, truth_of
from .starts import first_guess_of

# SECTION: Probes of an objective's gradient around θ*: whether it is right, and how fine it is.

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


# SECTION: The minimizer θ*, solved for or checked, and the Hessian there.

_MAX_NEWTON_STEPS = 200
_MAX_HALVINGS = 60
_TOLERANCE_MINIMUM = 1e-4  # how far a minimizer may be from the true one, relative to 1 + |θ*|


class NoMinimizerError(ValueError):
    """Newton's method found no minimizer."""


class _Finding(NamedTuple):
    theta: Array
    gradient: Array
    is_minimum: Array


def minimizer(problem: AnyProblem, dtype: DTypeLike | None = None) -> Float[NDArray, " p"]:
    """Find θ*, about which all errors are measured.

    Args:
        problem: a `Problem` or a `DataProblem`.
        dtype: of the result. By default float32, unless x64 is on.

    Returns:
        θ*, of shape (p,). Under `jit` it is NaN where it would otherwise raise.

    Raises:
        ValueError: if Newton's method finds no minimizer, or the stated one is wrong.
    """
    dtype = default_dtype() if dtype is None else np.dtype(dtype)
    if isinstance(problem, DataProblem):
        return cast(truth_of(problem), dtype)
    objective, p = problem.objective, problem.p
    working = dtype if under_transformation() else np.dtype(np.float64)
    with precision(working):
        centre = objective.known_minimizer()
    if centre is not None:
        return namespace(centre).broadcast_to(cast(centre, dtype), p)
    stated = _stated_minimizer(objective)
    guess = first_guess(problem) if stated is None else stated
    with on_host(), precision(working):
        found = _find(*cast((objective, guess), working), p)
    found = found if is_traced(found) else jax.device_get(found)
    right = check_gradient(objective, found.theta, _reach(found.theta, first_guess(problem)))
    if is_traced(found):
        return jnp.where(found.is_minimum & right, found.theta, jnp.nan)
    if found.is_minimum:
        return found.theta.astype(dtype)
    where = f"{brief(found.theta)}, where the gradient is {brief(found.gradient)}"
    if stated is not None:
        raise ValueError(
            f"objective.minimizer is {brief(guess)}, but Newton's method goes on to {where}; "
            "correct it or leave it out"
        )
    raise NoMinimizerError(
        f"objective has no minimizer that Newton's method can find: it stopped at {where}; "
        "give minimizer, or start theta1 nearer to it"
    )


def hessian(problem: AnyProblem) -> Float[NDArray, "p p"]:
    """Compute H = ∇²F(θ*). For a `DataProblem`, H is the Jacobian of the mean gradient.

    Args:
        problem: a `Problem` or a `DataProblem`.

    Returns:
        H, of shape (p, p).

    Raises:
        ValueError: if θ* is not found, or H is not finite.
    """
    dtype = default_dtype()
    if isinstance(problem, DataProblem):
        return cast(solution_of(problem).H, dtype)
    with precision(dtype):
        H = hessian_at(cast(problem.objective, dtype), minimizer(problem))
    if not is_traced(H) and not np.isfinite(H).all():
        raise ValueError(
            "objective has no finite Hessian at its minimizer; write it without a norm or a root"
        )
    return H


@jax.jit
def hessian_at(objective: AbstractObjective, theta: Array) -> Array:
    return objective.hessian_at(theta)


def _stated_minimizer(objective: AbstractObjective) -> Array | None:
    """In a changed `Quadratic` or `LogCosh`, `minimizer` is a mere parameter of F."""
    return None if isinstance(objective, CentredObjective) else objective.minimizer


def _reach(theta: Array, start: Array) -> Array:
    """How far from θ* any run goes. One that goes further checks the gradient there too."""
    xp = namespace((theta, start))
    return xp.maximum(xp.linalg.norm(start - theta), 0.1 * (1 + abs(theta).max()))


def first_guess(problem: AnyProblem) -> Array:
    return first_guess_of(problem.theta1)


@cached
@partial(jax.jit, static_argnames="p")
def _find(objective: AbstractObjective, guess: Array, p: int) -> _Finding:
    """A given minimizer is polished too: its rounding would pass for the iterates' bias."""
    # The derivative of θ* comes from the implicit function theorem, not from the iteration.
    theta = lax.custom_root(
        lambda theta: objective.grad(theta),  # A method of a module cannot be hashed.
        jnp.broadcast_to(guess, p),
        solve=lambda _, start: _newton(objective, start),
        tangent_solve=lambda linear, y: jnp.linalg.solve(jax.jacobian(linear)(y), y),
    )
    return _judge(objective, lax.stop_gradient(theta))._replace(theta=theta)


def _newton(objective: AbstractObjective, start: Array) -> Array:
    eps = jnp.finfo(start.dtype).eps

    def improve(carry: tuple) -> tuple:
        theta, _, count = carry
        value, gradient = objective(theta), objective.grad(theta)
        curvatures, axes = jnp.linalg.eigh(hessian_at(objective, theta))
        # The floor bounds the step where F is flat; the absolute value turns it downhill.
        floor = jnp.linalg.norm(gradient) / (1e3 * (1 + jnp.linalg.norm(theta)))
        step = -axes @ (gradient @ axes / jnp.maximum(abs(curvatures), floor + eps**4))

        def too_long(halvings: Array) -> Array:
            trial = theta + step * 0.5**halvings
            change = objective(trial) - value
            falls = change < 1e-4 * gradient @ (trial - theta)
            # Near θ* the change in F drowns in rounding, but its slope does not.
            still_falling = (objective.grad(trial) @ step <= 0) & (change <= eps**0.5 * abs(value))
            return ~(falls | still_falling) & (halvings < _MAX_HALVINGS)

        halvings = lax.while_loop(too_long, lambda halvings: halvings + 1, jnp.zeros_like(value))
        # Autodiff may give NaN at the minimizer itself, as for a squared norm.
        return theta + jnp.nan_to_num(step) * 0.5**halvings, theta, count + 1

    def moving(carry: tuple) -> Array:
        theta, previous, count = carry
        return (abs(theta - previous) > eps * abs(theta) + eps**2).any() & (
            count < _MAX_NEWTON_STEPS
        )

    return lax.while_loop(moving, improve, (start, start + jnp.inf, 0))[0]


def _judge(objective: AbstractObjective, theta: Array) -> _Finding:
    gradient = objective.grad(theta)
    curvatures, axes = jnp.linalg.eigh(jnp.nan_to_num(hessian_at(objective, theta)))
    scale = 1 + abs(theta).max()
    # A flat direction needs a longer probe before its slope shows above rounding.
    condition = abs(curvatures).max() / abs(curvatures)
    rounding = 8 * jnp.finfo(theta.dtype).eps * jnp.nan_to_num(condition)
    reach = scale * jnp.clip(rounding, _TOLERANCE_MINIMUM, 100 * _TOLERANCE_MINIMUM)

    def slopes(side: int) -> Array:
        probes = theta[None] + side * reach[:, None] * axes.T
        return side * (jax.vmap(objective.grad)(probes) * axes.T).sum(axis=1)

    # F must rise both ways along each principal axis. A zero gradient would not do: it also
    # occurs at a saddle, and by underflow where F has no minimum.
    is_minimum = ((slopes(1) > 0) & (slopes(-1) > 0)).all()
    # The user may have chosen a saddle or a flat spot.
    if (stated := _stated_minimizer(objective)) is not None:
        is_minimum |= (abs(gradient @ axes) <= reach * abs(curvatures)).all()
        is_minimum &= (abs(theta - stated) <= 10 * _TOLERANCE_MINIMUM * (1 + abs(theta))).all()
    return _Finding(theta, gradient, is_minimum)
