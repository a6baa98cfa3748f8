"""The four workloads, described once for the engine and for every peer."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import sgd_vce as vce

D, ALPHA = 0.5, 0.6
# A sweep of 64 cells, whose first is the workload itself.
AXES = {"step_size.D": D * np.arange(1, 9), "step_size.alpha": ALPHA + np.arange(8) / 25}


class Workload(NamedTuple):
    """SGD with a running mean from θ_1 = θ* = 0, on F = θᵀHθ / 2 (+ Σ log cosh θ_i)."""

    H: np.ndarray
    factor: np.ndarray | None = None  # of Cov(ξ, ε), which is I without it
    log_cosh: bool = False
    steps: int = 10_000
    paths: int = 4096

    @property
    def p(self) -> int:
        return len(self.H)

    def problem(self) -> vce.Problem:
        p, noise = self.p, vce.GaussianNoise(S=1.0, Q=1.0)
        if self.factor is not None:
            joint = self.factor @ self.factor.T
            noise = vce.GaussianNoise(S=joint[:p, :p], Q=joint[p:, p:], C0=joint[:p, p:])
        objective = _users_objective(self.H) if self.log_cosh else vce.Quadratic(self.H)
        return vce.Problem(objective, noise, vce.RunningMean(), vce.StepSize(D, ALPHA), np.zeros(p))


def _users_objective(H: np.ndarray) -> vce.Objective:
    return vce.Objective(
        lambda theta: theta @ H @ theta / 2 + jnp.logaddexp(theta, -theta).sum(),
        gradient=lambda theta: H @ theta + jnp.tanh(theta),
    )


def _dense(size: int, seed: int) -> np.ndarray:
    """A symmetric matrix with eigenvalues from 0.5 to 1.5."""
    axes = np.linalg.qr(np.random.default_rng(seed).normal(size=(size, size))).Q
    return axes * np.linspace(0.5, 1.5, size) @ axes.T


WORKLOADS = {
    "W1": Workload(np.eye(1)),
    "W2": Workload(_dense(4, seed=0), factor=np.linalg.cholesky(_dense(8, seed=1))),
    "W3": Workload(_dense(4, seed=0), log_cosh=True),
    "W4": Workload(_dense(32, seed=2), steps=1000),
}
