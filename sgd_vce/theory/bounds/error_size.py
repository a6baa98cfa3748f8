"""E‖b_t‖², exactly, and the exponent β at which it decays."""

from typing import NamedTuple

import jax.numpy as jnp

from ...core.arrays import Array, PyTree
from ...model.errors import ErrorProcess, Weights
from ...model.gains import GainProcess
from ..linear import Innovations, weights_between
from .overflow import infinite_where


class ErrorSize(NamedTuple):
    """The recursion's state at some time t."""

    unit_variance: Array  # of a gain's z_t, were Q = 1
    cached: Array  # what is left of M z_0
    parts: Array  # the variance of b_t and the square of its mean, which add up to E‖b_t‖²

    @classmethod
    def before_start(cls, innovations: Innovations) -> "ErrorSize":
        return cls(jnp.zeros(()), innovations.initial_error(), jnp.zeros(2))

    @staticmethod
    def schedule(innovations: Innovations, t: Array, longest: int) -> PyTree:
        """The gain, the scale, δ_t, and the variance of general weights."""
        error = innovations.error
        delta = error.remainder_at(t, len(innovations.M))
        if isinstance(error, GainProcess):
            return error.gain_at(t), error.scale_at(t), delta, 0.0
        assert isinstance(error, Weights)
        row = weights_between(error, t, jnp.arange(1.0, longest + 1), t)
        return 0.0, 0.0, delta, innovations.spread(row).trace()

    def step(self, scheduled: PyTree, innovation_variance: Array) -> "ErrorSize":
        gain, scale, delta, variance = scheduled
        unit_variance = (1 - gain) ** 2 * self.unit_variance + gain**2
        cached = (1 - gain) * self.cached
        mean = scale * cached + delta
        variance += scale**2 * unit_variance * innovation_variance
        return ErrorSize(unit_variance, cached, jnp.stack([variance, mean @ mean]))


def known_power_law(error: ErrorProcess) -> tuple[Array, Array] | None:
    """(a, ρ), if they describe the error at all times."""
    return error.power_law() if error.remainder is None else None


def decay_exponent(a: Array, rho: Array) -> Array:
    """The largest β ≤ 1 with E‖b_t‖² = O(t^−β), for γ_t = a · t^−ρ. It is 0 if b_t stays."""
    # At a = 1/2 the order is log t / t, so any β below 1 will do.
    harmonic = jnp.where(a == 0.5, 0.99, jnp.minimum(2 * a, 1))
    return jnp.where(rho == 1, harmonic, jnp.where((rho > 0) & (rho < 1) & (a > 0), rho, 0))


def later_constants(
    law: tuple[Array, Array], variance: Array, size: ErrorSize, N: int, beta: Array, t: Array
) -> Array:
    """Bounds on s^β times the two parts of E‖b_s‖² for N < s ≤ t, from the state at N."""
    a, rho = law
    gain, parts = a * (N + 1) ** -rho, size.parts
    # The variance of z moves towards γ / (2 − γ), so it never rises past the larger of v and γ.
    crude = t**beta * jnp.maximum(parts, jnp.stack([gain * variance, 0]))
    crude = infinite_where((rho < 0) | (gain > 1), crude)
    # Scaled by s^β, it moves towards a level that falls with s, once the slack is positive.
    kept = jnp.where(rho == 1, (1 - gain) ** 2, 1)
    slack = 2 - gain - kept * beta / (N * jnp.where(gain > 0, gain, 1))
    settled = (slack > 0) & (gain > 0) & (gain <= 1) & (beta <= rho) & (rho <= 1)
    level = (N + 1) ** beta * gain * variance / jnp.where(settled, slack, 1)
    sharp = jnp.maximum(N**beta * parts, jnp.stack([level, 0]))
    return jnp.where(settled, jnp.minimum(sharp, crude), crude)
