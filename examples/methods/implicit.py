"""Implicit SGD (Toulis and Airoldi, 2017): θ_{t+1} = θ_t − η_t g(θ_{t+1}), for a regression."""

import jax
import jax.numpy as jnp

import sgd_vce as vce


class Implicit(vce.Method):
    def step(self, state: None, now: vce.Now) -> tuple[jax.Array, None]:
        g = now.gradient

        # A row's gradient lies along its x at every θ, so only its length is unknown.
        def mismatch(share: jax.Array) -> jax.Array:
            return g @ (now.gradient_at(now.theta - now.step_size * share * g) - share * g)

        share = jnp.zeros_like(now.t)
        for _ in range(4):  # Newton's method, which is exact at once for least squares
            value, slope = jax.jvp(mismatch, (share,), (jnp.ones_like(share),))
            share = jnp.clip(share - value / jnp.where(slope < 0, slope, -1), 0, 1)
        return share * g, state
