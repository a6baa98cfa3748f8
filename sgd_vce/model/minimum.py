"""The minimizer θ*, solved for or checked, and the Hessian there.

Two probes of the gradient around θ* are here too: whether it is right, and how fine it is.
"""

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
    Number,
    cast,
    get_default_dtype,
    get_namespace,
    is_traced,
    on_host,
    use_precision,
)
from ..core.cache import cache_by_value
from ..core.inputs import abridge
from ..core.jax_internals import is_call_traced
from . import newton
from .data_problem import AnyProblem, DataProblem
from .objectives import AbstractObjective, CentredObjective
from .parts import name_part
from .problem import guess_minimizer
from .solution import find_solution, find_truth

_MINIMIZER_TOLERANCE = 1e-4  # how far a minimizer may be from the true one, relative to 1 + |θ*|

# A user's gradient is compared with autodiff along rays from θ*, at radii that halve.
_DIRECTIONS, _RADII = 32, 12
_GRADIENT_TOLERANCE = 1e-3
_NEAREST = 1e-3  # relative to |θ*|. Any nearer, float32 constants would show as a mismatch.

# The search for the gradient's resolution starts from this step, and widens it so many times.
_FINEST, _WIDENINGS = 1e-12, 36


class NoMinimizerError(ValueError):
    """Newton's method found no minimizer."""


class _Candidate(NamedTuple):
    """Where Newton's method stopped."""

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
    dtype = get_default_dtype() if dtype is None else np.dtype(dtype)
    if isinstance(problem, DataProblem):
        return cast(find_truth(problem), dtype)

    objective, p = problem.objective, problem.p
    working_dtype = dtype if is_call_traced() else FLOAT64
    with use_precision(working_dtype):
        known = objective.known_minimizer()
    if known is not None:
        return get_namespace(known).broadcast_to(cast(known, dtype), p)

    # A stated minimizer is polished too: its rounding would pass for the iterates' bias.
    stated = _get_stated_minimizer(objective)
    guess = guess_minimizer(problem) if stated is None else stated
    with on_host(), use_precision(working_dtype):
        candidate = _search(cast(objective, working_dtype), cast(guess, working_dtype), p)
    if not is_traced(candidate):
        candidate = jax.device_get(candidate)

    reach = _estimate_reach(candidate.theta, guess_minimizer(problem))
    has_right_gradient = check_gradient(objective, candidate.theta, reach)
    if is_traced(candidate):
        return jnp.where(candidate.is_minimum & has_right_gradient, candidate.theta, jnp.nan)
    if candidate.is_minimum:
        return candidate.theta.astype(dtype)

    where = f"{abridge(candidate.theta)}, where the gradient is {abridge(candidate.gradient)}"
    if stated is not None:
        raise ValueError(
            f"objective.minimizer is {abridge(guess)}, but Newton's method goes on to {where}; "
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
    dtype = get_default_dtype()
    if isinstance(problem, DataProblem):
        return cast(find_solution(problem).H, dtype)
    with use_precision(dtype):
        H = hessian_at(cast(problem.objective, dtype), minimizer(problem))
    if not is_traced(H) and not np.isfinite(H).all():
        raise ValueError(
            "objective has no finite Hessian at its minimizer; write it without a norm or a root"
        )
    return H


@jax.jit
def hessian_at(objective: AbstractObjective, theta: Array) -> Array:
    """Return ∇²F(θ), from a compiled program."""
    return objective.hessian_at(theta)


def _get_stated_minimizer(objective: AbstractObjective) -> Array | None:
    """Return the θ* that the user claims, if any."""
    # In a subclass that changes a `Quadratic` or a `LogCosh`, `minimizer` is a mere parameter of F.
    return None if isinstance(objective, CentredObjective) else objective.minimizer


def _estimate_reach(theta: Array, start: Number) -> Array:
    """Return how far from θ* every run goes."""
    # A run that goes further checks the gradient there too.
    xp = get_namespace((theta, start))
    return xp.maximum(xp.linalg.norm(start - theta), 0.1 * (1 + xp.abs(theta).max()))


@cache_by_value
@partial(jax.jit, static_argnames="p")
def _search(objective: AbstractObjective, guess: Array, p: int) -> _Candidate:
    """Run Newton's method from `guess`, and return where it stops."""
    gradient_at = partial(objective.grad)  # JAX hashes this, and a module's method has no hash.
    minimize = partial(newton.minimize, objective, gradient_at, partial(hessian_at, objective))
    # The derivative of θ* comes from the implicit function theorem, not from the iteration.
    theta = lax.custom_root(
        gradient_at,
        jnp.broadcast_to(guess, p),
        solve=lambda _, start: minimize(start),
        tangent_solve=lambda linear, y: jnp.linalg.solve(jax.jacobian(linear)(y), y),
    )
    return _judge(objective, lax.stop_gradient(theta))._replace(theta=theta)


def _judge(objective: AbstractObjective, theta: jax.Array) -> _Candidate:
    """Return θ with its gradient, and with whether it is a minimum."""
    gradient = objective.grad(theta)
    curvatures, axes = jnp.linalg.eigh(jnp.nan_to_num(hessian_at(objective, theta)))
    scale = 1 + abs(theta).max()
    # A flat direction needs a longer probe before its slope shows above rounding.
    condition = abs(curvatures).max() / abs(curvatures)
    rounding = 8 * jnp.finfo(theta.dtype).eps * jnp.nan_to_num(condition)
    reach = scale * jnp.clip(rounding, _MINIMIZER_TOLERANCE, 100 * _MINIMIZER_TOLERANCE)

    def rises(side: int) -> jax.Array:
        probes = theta[None] + side * reach[:, None] * axes.T
        slopes = (jax.vmap(objective.grad)(probes) * axes.T).sum(axis=1)
        return side * slopes > 0

    # F must rise both ways along each principal axis. A zero gradient would not do: it also
    # occurs at a saddle, and by underflow where F has no minimum.
    is_minimum = (rises(1) & rises(-1)).all()
    stated = _get_stated_minimizer(objective)
    if stated is not None:
        # The user may have chosen a saddle or a flat spot, but the search must have stayed there.
        is_minimum |= (abs(gradient @ axes) <= reach * abs(curvatures)).all()
        is_minimum &= (abs(theta - stated) <= 10 * _MINIMIZER_TOLERANCE * (1 + abs(theta))).all()
    return _Candidate(theta, gradient, is_minimum)


# Whether the gradient is right


def check_gradient(objective: AbstractObjective, minimizer: Array, reach: Array) -> Array | np.bool:
    """Compare a user's gradient with autodiff, on all sides of θ* and as far out as `reach`.

    Returns:
        Whether it is right, which is False only under tracing.

    Raises:
        ValueError: if it is wrong.
    """
    if not objective.has_own_gradient:
        return np.True_
    dtype = minimizer.dtype if is_call_traced() else FLOAT64
    with on_host(), use_precision(dtype):
        mismatch = _find_worst_mismatch(*cast((objective, minimizer, reach), dtype))
    is_wrong, theta, given, exact = mismatch if is_traced(mismatch) else jax.device_get(mismatch)
    if not is_traced(mismatch) and is_wrong:
        raise ValueError(
            f"objective.gradient is not the gradient of fn in {name_part(objective)}: at "
            f"{abridge(theta)} it is {abridge(given)}, and autodiff gives {abridge(exact)}; "
            "correct it or leave it out"
        )
    return ~is_wrong


@cache_by_value
@jax.jit
def _find_worst_mismatch(objective: AbstractObjective, minimizer: jax.Array, reach: Array) -> tuple:
    """Return whether the gradient is wrong, the θ where it is worst, and both gradients there."""
    objective, minimizer, reach = lax.stop_gradient((objective, minimizer, reach))
    directions = _make_directions(len(minimizer)).astype(minimizer.dtype)

    def probe(deviation: Array) -> tuple:
        theta = minimizer + deviation
        # The sum was rounded, and both gradients must be taken at the same point.
        given = objective.grad_near(minimizer, theta - minimizer)
        return theta, given, jax.grad(objective.__call__)(theta)

    def probe_shell(radius: Array) -> tuple:
        return jax.vmap(probe)(directions * jnp.maximum(radius, _NEAREST * abs(minimizer))[None])

    # The axes of these three are (radius, direction, coordinate).
    theta, given, exact = lax.map(probe_shell, reach * 0.5 ** jnp.arange(_RADII, dtype=reach.dtype))
    # Each coordinate is judged on its own scale, so that a steep one cannot hide a flat one.
    sizes = jnp.where(jnp.isfinite(exact), abs(exact), 0).max(axis=1, keepdims=True)
    scales = sizes + _GRADIENT_TOLERANCE * sizes.max(axis=0, keepdims=True)
    rounding = 100 * jnp.finfo(sizes.dtype).eps * (1 + sizes.max())
    allowed = _GRADIENT_TOLERANCE * scales + rounding
    excess = jnp.nan_to_num(abs(given - exact) / allowed, posinf=0).max(axis=2)
    worst = jnp.unravel_index(excess.argmax(), excess.shape)
    return excess.max() > 1, theta[worst], given[worst], exact[worst]


def _make_directions(p: int) -> np.ndarray:
    """Return rays of lengths 1/2 to 1, both ways along random directions and near some axes."""
    rng = np.random.default_rng(0)
    axes = rng.permutation(p)[:_DIRECTIONS, None] == np.arange(p)
    # Exactly on an axis, the other coordinates could sit on a kink.
    rays = np.vstack([rng.normal(size=(_DIRECTIONS, p)), axes + 1e-3 * rng.normal(size=axes.shape)])
    rays *= rng.uniform(0.5, 1, (len(rays), 1)) / np.linalg.norm(rays, axis=1, keepdims=True)
    return np.vstack([rays, -rays])


# How fine the gradient is


def spacing(minimizer: Array) -> Array:
    """Return about the gap between neighbouring floats at θ*, in each coordinate."""
    return np.finfo(minimizer.dtype).eps * abs(minimizer)


def resolution(objective: AbstractObjective, minimizer: Array) -> Array:
    """Return about the least change of each coordinate that the gradient follows.

    It is measured in θ*'s precision. It exceeds the spacing at θ* where F adds large numbers to θ.
    """
    if objective.is_centred():
        return np.zeros(minimizer.shape, minimizer.dtype)
    with on_host(), use_precision(minimizer.dtype):
        steps = _measure_resolution(objective, minimizer)
    return get_namespace(steps).asarray(steps)


@cache_by_value
@jax.jit
def _measure_resolution(objective: AbstractObjective, minimizer: Array) -> Array:
    """Widen a step along each axis until the gradient follows it, and return the step before."""
    objective, minimizer = lax.stop_gradient((objective, minimizer))
    axes = jnp.eye(len(minimizer), dtype=minimizer.dtype)

    def is_followed(axis: Array, step: Array) -> jax.Array:
        """Whether the gradient changes over the step by about what autodiff predicts."""
        # The step is taken a little way out, as F may have a kink at θ*.
        low = minimizer + 4 * step * axis
        high = minimizer + 5 * step * axis
        at_low, at_high = jax.vmap(objective.grad)(jnp.stack([low, high]))
        _, tangent = jax.jvp(jax.grad(objective.__call__), [(low + high) / 2], [high - low])
        predicted = tangent @ axis
        # A NaN counts as followed.
        return ~(abs((at_high - at_low) @ axis - predicted) > abs(predicted) / 2)

    def is_unfinished(carry: tuple) -> Array:
        _, is_coarse, count = carry
        return is_coarse.any() & (count < _WIDENINGS)

    def widen(carry: tuple) -> tuple:
        steps, is_coarse, count = carry
        is_coarse &= ~jax.vmap(is_followed)(axes, steps)
        return jnp.where(is_coarse, 4 * steps, steps), is_coarse, count + 1

    least = spacing(minimizer)
    first = jnp.maximum(2 * least, _FINEST)
    start = first, jnp.ones(len(minimizer), bool), 0
    steps, is_coarse, _ = lax.while_loop(is_unfinished, widen, start)
    # If no step is followed, the cause is not rounding.
    return jnp.where((steps > first) & ~is_coarse, steps / 4, least)
