"""The objective of own_objective.toml."""

import jax
import jax.numpy as jnp


def pseudo_huber(theta: jax.Array) -> jax.Array:
    residuals = theta - jnp.array([1.0, -2.0])
    return jnp.sqrt(1 + residuals**2).sum() + theta @ theta / 4
