"""STORM (Cutkosky and Orabona, 2019): momentum that corrects for how far θ has moved."""

import jax
import jax.numpy as jnp

import sgd_vce as vce


class Storm(vce.Method):
    c: float  # The momentum forgets at the rate c η².

    def init(self, theta: jax.Array) -> tuple:
        return jnp.zeros_like(theta), theta

    def step(self, state: tuple, now: vce.Now) -> tuple[jax.Array, tuple]:
        direction, previous = state
        memory = jnp.where(now.t == 1, 0, jnp.maximum(1 - self.c * now.step_size**2, 0))
        direction = now.gradient + memory * (direction - now.gradient_at(previous))
        return direction, (direction, now.theta)
