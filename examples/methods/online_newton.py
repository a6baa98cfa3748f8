"""A stochastic Newton method for a regression, after Bercu, Godichon and Portier (2020)."""

import jax
import jax.numpy as jnp

import sgd_vce as vce


class OnlineNewton(vce.Method):
    """Its state is the inverse of I plus the rows' Hessians. Give it the step size 1/t."""

    def init(self, theta: jax.Array) -> jax.Array:
        return jnp.eye(len(theta))

    def step(self, inverse: jax.Array, now: vce.Now) -> tuple[jax.Array, jax.Array]:
        x, _ = now.row
        # The row's Hessian is curvature · x xᵀ, so Sherman and Morrison's formula takes it in.
        _, change = jax.jvp(now.gradient_at, (now.theta,), (x,))
        curvature = x @ change / (x @ x) ** 2
        u = inverse @ x
        inverse -= curvature / (1 + curvature * x @ u) * jnp.outer(u, u)
        return now.t * inverse @ now.gradient, inverse
