"""θ and its nuisance as one linear system: its Newton step, and the limit of the average.

The means of (g, h) have the Jacobian [[H, M], [B, A]]. With a power gain, the average is as good as
the joint root of all the rows (Mokkadem and Pelletier, 2006). With the gain c/t, θ follows ν at
once, and ν forgets its past at the matrix rate c (A − B H⁻¹ M).

The theory gives these functions the true matrices, and the interval "effective" a path's estimates.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..core.arrays import Array, Number

LARGEST_RATE = 1e9  # stands for the infinite limit of t · γ_t that a power gain has
_DOUBLINGS = 40


class Slopes(NamedTuple):
    """The Jacobian [[H, M], [B, A]] of the means of g and h, with None as in a `Solution`."""

    H: Array
    M: Array
    B: Array | None
    A: Array | None

    def join(self) -> jax.Array:
        """Return the Jacobian as one matrix."""
        H, M, B, A = self
        A = jnp.eye(M.shape[1], dtype=M.dtype) if A is None else A
        return jnp.block([[H, M], [jnp.zeros_like(M.T) if B is None else B, A]])

    def solve(self, gradient: Array, eps: Array) -> tuple[Array, Array]:
        """Return Newton's moves of θ and ν, for means of g and ε = −h along the last axis."""
        H, M, B, A = self
        if A is None:  # With A = I, ν drops out.
            total = H if B is None else H - M @ B
            move = -jnp.linalg.solve(total, (gradient + eps @ M.T).T).T
            return move, eps if B is None else eps - move @ B.T
        moves = jnp.linalg.solve(self.join(), jnp.concatenate([-gradient, eps], -1).T).T
        return moves[..., : len(H)], moves[..., len(H) :]

    def solve_nuisance(self, eps: Array) -> Array:
        """Return Newton's move of ν while θ is held."""
        return eps if self.A is None else jnp.linalg.solve(self.A, eps.T).T


class Limit(NamedTuple):
    """The limit of n · Cov(θ̄), which is plain + left · κ · right + the transpose of that term.

    κ is I with no burn-in, and otherwise `scale_by_matrix` of the `rate`.
    """

    plain: Array
    left: Array
    right: Array
    rate: Array
    exists: Array  # If not, the rest is meaningless.

    def add_up(self, scale: Array | None = None) -> Array:
        """Return the covariance for this κ."""
        added = self.left @ (self.right if scale is None else scale @ self.right)
        return (self.plain + self.plain.T) / 2 + added + added.T


@partial(jax.jit, static_argnames="p")
def find_limit(jacobian: Array, noise: Array, p: int, c: Number) -> Limit:
    """Return the limit, for the covariance `noise` of (g, h), and a gain with t · γ_t → c."""
    q = len(jacobian) - p
    identity = jnp.eye(q, dtype=noise.dtype)

    def find_for_power_gain() -> Limit:
        rows = jnp.linalg.inv(jacobian)[:p]
        zeros = jnp.zeros_like(noise[:p, p:])
        return Limit(rows @ noise @ rows.T, zeros, zeros.T, identity, jnp.isfinite(rows).all())

    def find_for_harmonic_gain() -> Limit:
        inverse = jnp.linalg.inv(jacobian[:p, :p])
        response = inverse @ jacobian[:p, p:]  # θ − θ* follows −response · z.
        B, A = jacobian[p:, :p], jacobian[p:, p:]
        rate = c * (A - B @ response)
        exists = is_stable(rate - identity / 2)
        rate = jnp.where(exists, rate, identity)  # This keeps a derivative finite.

        # In log t, √t z and the sum of θ − θ* over √t are an Ornstein–Uhlenbeck process. These
        # are how a row's (g, h) enters each, and then their stationary covariances.
        into_z = c * jnp.concatenate([B @ inverse, -identity], axis=1)
        into_sum = -jnp.pad(inverse, ((0, 0), (0, q)))
        of_z = _solve_lyapunov(rate - identity / 2, into_z @ noise @ into_z.T)
        between = jnp.linalg.solve(rate, into_z @ noise @ into_sum.T - of_z @ response.T)
        return Limit(into_sum @ noise @ into_sum.T, -response, between, rate, exists)

    return lax.cond(c >= LARGEST_RATE, find_for_power_gain, find_for_harmonic_gain)


def scale_by_matrix(rate: Array, kept: Array) -> jax.Array:
    """Return κ = I + (f^rate − f)(rate − I)⁻¹ / (1 − f), for a burn-in's share f = 1 − `kept`."""
    identity = jnp.eye(len(rate), dtype=rate.dtype)
    exponent = rate - identity

    def double(_: int, integral: Array) -> Array:
        return integral @ (2 * identity + exponent @ integral)

    # The integral of exp(exponent · s) from 0 to log f has no pole where the rate is 1.
    integral = lax.fori_loop(0, _DOUBLINGS, double, jnp.log1p(-kept) / 2.0**_DOUBLINGS * identity)
    return identity + (1 - kept) / kept * integral


def is_stable(matrix: Array) -> jax.Array:
    """Whether every eigenvalue has a positive real part."""
    cayley, _ = _transform(lax.stop_gradient(matrix))
    return abs(lax.fori_loop(0, _DOUBLINGS, lambda _, x: x @ x, cayley)).max() < 1e-3


def _transform(matrix: Array) -> tuple[Array, Array]:
    """Return the Cayley transform (s + matrix)⁻¹ (s − matrix), and √(2s) · (s + matrix)⁻¹."""
    # The transform maps the right half-plane onto the unit disc.
    size = lax.stop_gradient(jnp.abs(matrix).max())
    shift = size * jnp.eye(len(matrix), dtype=matrix.dtype)
    inverse = jnp.linalg.inv(shift + matrix)
    return inverse @ (shift - matrix), jnp.sqrt(2 * size) * inverse


def _solve_lyapunov(matrix: Array, source: Array) -> jax.Array:
    """Return X with matrix · X + X · matrixᵀ = source, for a stable matrix (Smith, 1968)."""

    def double(_: int, carry: tuple) -> tuple:
        power, total = carry
        return power @ power, total + power @ total @ power.T

    cayley, factor = _transform(matrix)
    return lax.fori_loop(0, _DOUBLINGS, double, (cayley, factor @ source @ factor.T))[1]
