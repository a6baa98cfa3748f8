"""Exact moments under general weights, in O(T²), from the response to each ξ_s and ε_s."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from ...core.arrays import Array, matvec
from ...model.errors import Weights
from ...model.schedules import Schedule
from ..chains.evolution import ChainMoments
from ..chains.maps import MEAN
from ..linear import Innovations, weights_between
from .system import EPS, MEAN_ERROR, ROOT_ERROR

_COLUMNS_AT_ONCE = 64


@partial(jax.jit, static_argnames="longest")
def moments_by_responses(
    H: Array,
    step_size: Schedule,
    beta: Array,
    innovations: Innovations,
    start: tuple[Array, Array],
    burn_in: Array,
    horizons: Array,
    longest: int,
) -> ChainMoments:
    """Of e = θ_T − θ* and of s, the sum of e after the burn-in, at each horizon."""
    error, M, S, Q, C0 = innovations
    assert isinstance(error, Weights)
    times, p, (start_mean, start_cov) = jnp.arange(1.0, longest + 1), len(M), start
    joint = jnp.block([[S, C0], [C0.T, Q]])

    # These only gauge the rounding. Momentum overshoots where SGD would with a flatter F.
    curvatures = jnp.linalg.eigvalsh(lax.stop_gradient(jnp.atleast_2d(H))) * (1 - beta) / (1 + beta)
    noise_size = start_cov.trace() + step_size(1.0) ** 2 * (S.trace() + Q.trace() * (M**2).max())

    def at_horizon(T: Array) -> ChainMoments:
        def back(carry: tuple[Array, Array, Array], t: Array) -> tuple[tuple, Array]:
            """From the coefficients of e and m at t + 1 to those at t, and of ξ_{t+1} + b_t."""
            (later, of_momentum, squared_rounding), eta = carry, step_size(t)
            squared_rounding *= ((1 - eta * curvatures) ** 2).max()
            squared_rounding += EPS**2 * (later[p:] ** 2).sum()
            of_momentum -= eta * later
            drive = (1 - beta) * of_momentum
            direct = jnp.stack([t == T, (t > burn_in) & (t <= T)])
            through = later + jax.vmap(matvec, (None, 0))(H.T, drive)
            now = through + jnp.kron(direct[:, None], jnp.eye(p))
            return (now, beta * of_momentum, squared_rounding), drive

        nothing = jnp.zeros((2 * p, p)), jnp.zeros((2 * p, p)), jnp.zeros(())
        (of_start, _, squared_rounding), of_b = lax.scan(back, nothing, times, reverse=True)

        @jax.checkpoint
        def of_eps(s: Array) -> Array:
            column = weights_between(error, times, s, T)
            if column.ndim == 1:
                return jnp.einsum("tip,t->ip", of_b, column) @ M
            return jnp.einsum("tir,trq->iq", of_b @ M, column)

        of_xi = jnp.concatenate([jnp.zeros_like(of_b[:1]), of_b[:-1]])
        of_noise = jnp.concatenate([of_xi, lax.map(of_eps, times, batch_size=_COLUMNS_AT_ONCE)], 2)
        cov = jnp.einsum("sia,ab,sjb->ij", of_noise, joint, of_noise)
        cov += of_start @ start_cov @ of_start.T
        deltas = jax.vmap(lambda t: jnp.broadcast_to(error.remainder_at(t, p), p))(times)
        mean = of_start @ start_mean + jnp.einsum("tip,tp->i", of_b, deltas)
        parts = {"e": slice(p), "s": slice(p, None)}
        means = {(i, MEAN): mean[part, None, None] for i, part in parts.items()}
        covs = {(i, i): cov[part, part, None] for i, part in parts.items()}
        mean_size = start_mean @ start_mean + step_size(1.0) ** 2 * deltas[0] @ deltas[0]
        errors = {
            ("s", MEAN_ERROR): (squared_rounding * mean_size) ** 0.5,
            ("s", ROOT_ERROR): (squared_rounding * noise_size * cov.diagonal()[p:]) ** 0.25,
        }
        return ChainMoments(means | lax.stop_gradient(errors), covs)

    return lax.map(at_horizon, horizons)
