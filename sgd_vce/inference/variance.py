"""The exact covariance of the linearised run's average: its pilot, burn-in and horizon included.

Along each eigenvector of H, the average is Σ_t (a_t ξ_t + c_t Mε_t) with numbers a_t and c_t. A
backward recursion finds them in O(p) a row, where `exact_moments` would take O(p³).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array
from .one_pass.descent import PassSettings

_BLOCK = 4096


class _Adjoint(NamedTuple):
    """The coefficients of θ_t − θ* and of M(ν_t − ν*) in the sum of the averaged iterates."""

    of_theta: Array
    of_nuisance: Array


def covariance_of_average(
    H: np.ndarray, noise: np.ndarray, schedule: PassSettings, pilot: int, steps: int
) -> np.ndarray:
    """`noise` is Cov(ξ, Mε)."""
    (curvatures, axes), p = np.linalg.eigh(H), len(H)
    adjoint, products = _Adjoint(np.ones(p), np.zeros(p)), np.zeros((2 * p, 2 * p))
    for last in range(steps, pilot, -_BLOCK):
        adjoint, products = _back(curvatures, schedule, adjoint, products, last, pilot)
    # The pilot's θ is off by −H⁻¹ times its rows' mean of ξ + Mε, and its ν by their mean of ε.
    through_theta = -np.asarray(adjoint.of_theta) / curvatures
    of_pilot = np.concatenate([through_theta, through_theta + adjoint.of_nuisance])
    products = (np.asarray(products) + np.outer(of_pilot, of_pilot) / pilot) / (
        steps - schedule.burn_in
    ) ** 2

    both = np.kron(np.eye(2), axes)
    terms = (products * (both.T @ noise @ both)).reshape(2, p, 2, p)
    return axes @ terms.sum(axis=(0, 2)) @ axes.T


@jax.jit
def _back(
    curvatures: Array,
    schedule: PassSettings,
    adjoint: _Adjoint,
    products: Array,
    last: Array,
    pilot: Array,
) -> tuple[_Adjoint, Array]:
    """Undo the rows from `last` downwards, and add up the products of their coefficients."""
    t = last - jnp.arange(_BLOCK)
    real, counted = t > pilot, t - 1 > schedule.burn_in
    t = jnp.maximum(t, 2).astype(float)
    etas = jnp.where(real, jax.vmap(schedule.step_size.__call__)(t - 1), 0)
    gains = jnp.where(real, jax.vmap(schedule.error.gain_at)(t), 0)

    def step(later: _Adjoint, given: tuple) -> tuple[_Adjoint, Array]:
        eta, gain, counted = given
        of_xi, of_eps = -eta * later.of_theta, gain * later.of_nuisance
        earlier = _Adjoint(
            counted + later.of_theta + curvatures * of_xi, later.of_nuisance - of_eps + of_xi
        )
        return earlier, jnp.concatenate([of_xi, of_eps])

    adjoint, coefficients = lax.scan(step, adjoint, (etas, gains, counted.astype(float)))
    return adjoint, products + coefficients.T @ coefficients
