"""The update rule, for one path."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..core.arrays import Array, PyTree
from ..core.sums import Sum
from ..model.starts import RandomStart
from .random.stream import CHANNEL_ERROR, BlockStream
from .state import Dynamics, Iterate, Step


class Draw(NamedTuple):
    """The random input of one time."""

    noise: PyTree
    error_key: Array


def draws(dynamics: Dynamics, stream: BlockStream) -> list[Draw]:
    noise = dynamics.problem.noise.draw(stream, dynamics.p, dynamics.q)
    return list(map(Draw, noise, stream.keys(CHANNEL_ERROR)))


def first(dynamics: Dynamics, draw: Draw, start_key: Array, normals: Array) -> Iterate:
    """The iterate at t = 1. No update uses ξ_1."""
    problem, t = dynamics.problem, jnp.ones((), dynamics.dtype)
    theta_key, error_key = jax.random.split(start_key)
    theta = problem.theta1
    if isinstance(theta, RandomStart):
        theta = theta.sample(theta_key, normals.astype(t.dtype))
    theta = jnp.broadcast_to(theta, dynamics.p)
    xi, eps = problem.noise.innovation(dynamics.prepared_noise, draw.noise, t, theta)
    error_state = problem.error.init(jnp.zeros_like(eps), theta, error_key)
    accumulated = dynamics.accumulator and dynamics.accumulator.initial
    deviation = Sum.of(theta - dynamics.minimizer + dynamics.start_rounding)
    before = Iterate(deviation, error_state, None, accumulated)
    return _take_in(dynamics, before, t, theta, xi, eps, draw)


def following(dynamics: Dynamics, minimizer: Array, now: Iterate, t: Array, draw: Draw) -> Iterate:
    """θ_{t+1} = θ_t − η_t [∇F(θ_t) + ξ_{t+1} + b_t], and then b_{t+1} from ε_{t+1}."""
    problem, deviation = dynamics.problem, now.deviation
    theta = minimizer + deviation.value
    gradient = problem.objective.grad_near(minimizer, deviation.value)
    xi, eps = problem.noise.innovation_given(
        dynamics.prepared_noise, draw.noise, t + 1, theta, gradient + now.b, now.error_state
    )
    deviation = deviation.add(-problem.step_size(t) * (gradient + xi + now.b))
    theta = minimizer + deviation.value
    return _take_in(dynamics, now._replace(deviation=deviation), t + 1, theta, xi, eps, draw)


def _take_in(
    dynamics: Dynamics, iterate: Iterate, t: Array, theta: Array, xi: Array, eps: Array, draw: Draw
) -> Iterate:
    """Bring the error and the accumulator up to time t, which θ has reached already."""
    error, accumulated = dynamics.problem.error, iterate.accumulated
    error_state, signal = error.step(iterate.error_state, t, eps, theta, draw.error_key)
    b = error.load(signal, t, dynamics.p)
    if dynamics.accumulator is not None:
        accumulated = dynamics.accumulator.update(accumulated, Step(t, theta, xi, eps, b))
    return Iterate(iterate.deviation, *jax.tree.map(_in_dtype_of(t), (error_state, b, accumulated)))


def _in_dtype_of(t: Array) -> PyTree:
    """A user's constants may be float64, or Python floats, in a float32 run."""

    def convert(leaf: Array) -> Array:
        leaf = jnp.asarray(leaf)
        return leaf.astype(t.dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return convert
