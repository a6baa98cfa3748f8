"""Newton's method as a traced loop, with a step rule for minima and another for roots."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from ..core import inputs
from ..core.arrays import Array


def minimize(
    function: Callable, gradient_at: Callable, hessian_at: Callable, start: jax.Array
) -> jax.Array:
    """Return the point where the search for a minimum of `function` stops."""
    eps = jnp.finfo(start.dtype).eps

    def improve(theta: jax.Array) -> jax.Array:
        value, gradient = function(theta), gradient_at(theta)
        curvatures, axes = jnp.linalg.eigh(hessian_at(theta))
        # The floor bounds the step where F is flat; the absolute value turns it downhill.
        floor = jnp.linalg.norm(gradient) / (1e3 * (1 + jnp.linalg.norm(theta)))
        step = -axes @ (gradient @ axes / jnp.maximum(abs(curvatures), floor + eps**4))

        def is_better(trial: jax.Array) -> jax.Array:
            change = function(trial) - value
            falls = change < 1e-4 * gradient @ (trial - theta)
            # Near θ* the change in F drowns in rounding, but its slope does not.
            still_falls = (gradient_at(trial) @ step <= 0) & (change <= eps**0.5 * abs(value))
            return falls | still_falls

        share = _choose_share(is_better, theta, step, least=0.5**60)
        # Autodiff may give NaN at the minimizer itself, as for a squared norm.
        return theta + jnp.nan_to_num(step) * share

    return _iterate(improve, start, rtol=eps, atol=eps**2, most_steps=200)


def find_root(make_field: Callable, start: jax.Array) -> jax.Array:
    """Return the point where the search for a zero of a vector field stops.

    `make_field(theta)` returns the field, as a function that suits the points near `theta`.
    """
    least = 0.5**40

    def improve(theta: jax.Array) -> jax.Array:
        field = make_field(theta)
        inverse = jnp.linalg.inv(jacobian(field, theta))
        step = -inverse @ field(theta)

        # With no loss to lower, a step is halved until the next is shorter (Deuflhard, 2004).
        def is_better(trial: jax.Array) -> jax.Array:
            return jnp.linalg.norm(inverse @ field(trial)) < jnp.linalg.norm(step)

        share = _choose_share(is_better, theta, step, least)
        return jnp.where(share > least, theta + share * step, theta)

    return _iterate(improve, start, rtol=jnp.finfo(start.dtype).eps ** 0.6, atol=0, most_steps=100)


def jacobian(function: Callable, at: Array) -> jax.Array:
    """Return the Jacobian of a function from vectors to vectors."""
    # It takes a column or a row at a time. All at once would need the data's memory for each.
    value, linear = jax.linearize(function, at)
    if len(value) < len(at):
        transposed = jax.linear_transpose(linear, at)
        if not inputs.catch_error(lambda: transposed(value)):  # A `while_loop` has no reverse mode.
            return lax.map(transposed, jnp.eye(len(value), dtype=at.dtype))[0]
    return lax.map(linear, jnp.eye(len(at), dtype=at.dtype)).T


def _iterate(
    improve: Callable, start: jax.Array, rtol: ArrayLike, atol: ArrayLike, most_steps: int
) -> jax.Array:
    """Apply `improve` until θ stops moving or the steps run out, and return the last θ."""

    def is_moving(carry: tuple) -> jax.Array:
        theta, previous, count = carry
        has_moved = abs(theta - previous) > abs(theta) * rtol + atol
        return has_moved.any() & (count < most_steps)

    def advance(carry: tuple) -> tuple:
        theta, _, count = carry
        return improve(theta), theta, count + 1

    return lax.while_loop(is_moving, advance, (start, start + jnp.inf, 0))[0]


def _choose_share(is_better: Callable, theta: Array, step: Array, least: float) -> jax.Array:
    """Return the first share of the step, of 1, 1/2, 1/4, …, `least`, that improves on θ."""

    def is_too_long(share: jax.Array) -> jax.Array:
        return ~is_better(theta + share * step) & (share > least)

    return lax.while_loop(is_too_long, lambda share: share / 2, jnp.ones((), theta.dtype))
