"""Richardson–Romberg extrapolation, as in svsamsonov/richardson_romberg_example (at 97d275c)."""

import jax
import jax.numpy as jnp
import numpy as np

import sgd_vce as vce

n, objective = 128_000, vce.Objective(lambda theta: (theta**2 + jnp.cos(theta)).sum())


def average(step):
    problem = vce.Problem(objective, vce.GaussianNoise(), vce.NoError(), vce.StepSize(step, 0), 5.0)
    return vce.simulate(problem, jax.random.key(0), n + 1, 320, burn_in=n // 2 + 1).average


errors = np.abs(2 * average(n**-0.5) - average(2 * n**-0.5))  # One key gives both the same noise.
ours, se, theirs = errors.mean(), errors.std() / np.sqrt(320), 0.00323
print(f"mean error: {ours:.5f} ± {se:.5f}, theirs: {theirs}")
