"""The iteration on a quadratic, as a linear chain."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from ...core.arrays import Array
from ...model.errors import Weights
from ...model.gains import GainProcess
from ...model.problem import Problem
from ...model.schedules import Schedule
from ..chains.evolution import Chain, Moments
from ..chains.maps import MEAN, Blocks, Map, total, trace
from ..linear import Innovations, linear_error, start_moments, step_at

EPS, TRUSTED = 2.0**-52, 1e-5
_VECTORS = "y0", "start_mean"


class System(Chain):
    """The vectors at time t are e = θ_t − θ*, the momentum m, s = Σ e before t, and y = M z_t.

    The matrices are blocks, in the sense of `chains.maps`.
    """

    step_size: Schedule
    error: GainProcess
    beta: Array  # None for plain SGD
    H: Array
    S: Array
    Q: Array  # Cov(Mε)
    C0: Array  # Cov(ξ, Mε)
    y0: Array
    start_mean: Array
    start_cov: Array
    axes: Array = None  # H's eigenvectors, if the blocks are diagonals in that basis

    @classmethod
    def of(cls, problem: Problem, H: Array) -> "System":
        error, M, S, Q, C0 = innovations = Innovations.of(problem)
        mean, cov = start_moments(problem)
        vectors = (x[:, None] for x in (innovations.initial_error(), mean))
        # This keeps the gradient in a covariance symmetric too.
        S, Q, cov = ((x + x.T) / 2 for x in (S, M @ Q @ M.T, cov))
        matrices = H.reshape(H.shape or (1, 1)), S, Q, C0 @ M.T, *vectors, cov
        return cls(*_parts(problem, error), *(x[..., None] for x in matrices))

    def with_steps_of(self, problem: Problem) -> "System":
        """With the step size, gain and momentum of a problem that is otherwise the same."""
        step_size, error, beta = _parts(problem, linear_error(problem.error))
        return replace(self, step_size=step_size, error=error, beta=beta)

    def diagonalised(self) -> "System":
        """For traces alone, in O(p) a step if H is symmetric. The matrices must not be traced."""
        H = np.asarray(self.H)[..., 0]
        if abs(H - H.T).max() > 8 * EPS * abs(H).max():
            return self
        curvatures, axes = np.linalg.eigh(H * np.eye(len(self.S)) if len(H) == 1 else H)
        matrices = {
            name: np.einsum("ji,jkn,ki->in", axes, getattr(self, name), axes, optimize=True)
            for name in ("S", "Q", "C0", "start_cov")
        }
        vectors = {name: axes.T @ np.asarray(getattr(self, name))[:, 0] for name in _VECTORS}
        diagonals = {"H": curvatures[:, None]} | matrices | vectors
        blocks: dict[str, Array] = {name: x[:, None] for name, x in diagonals.items()}
        return replace(self, axes=axes, **blocks)

    def start(self) -> Moments:
        names, gain = "esy" if self.beta is None else "emsy", self.error.gain_at(jnp.ones(()))
        mean = {(i, MEAN): jnp.zeros_like(self.y0) for i in names}
        cov = {(i, j): jnp.zeros_like(self.S) for i in names for j in names if i <= j}
        mean |= {("e", MEAN): self.start_mean, ("y", MEAN): (1 - gain) * self.y0}
        cov |= {("e", "e"): self.start_cov, ("y", "y"): gain**2 * self.Q}
        return Moments(mean, cov, jnp.zeros(()))

    def step(self, t: Array) -> Map:
        def at(t: Array) -> tuple[Array, ...]:
            return step_at(self.step_size, t), self.error.scale_at(t), self.error.gain_at(t + 1)

        eta, scale, gain = (x[None, None] for x in jax.vmap(at)(t))
        one = jnp.ones_like(eta)
        change: Blocks = {("s", "e"): one, ("y", "y"): -gain}
        shares = {"e": -eta}  # of the noisy gradient, in each vector that it moves
        if self.beta is not None:
            shares = {"e": -eta * (1 - self.beta), "m": one * (1 - self.beta)}
            change |= {("e", "m"): -eta * self.beta, ("m", "m"): -shares["m"]}
        cov = {("y", "y"): gain**2 * self.Q}
        for i, share in shares.items():
            change = total(change, {(i, "e"): share * self.H, (i, "y"): share * scale})
            cov |= {(i, j): share * shares[j] * self.S for j in shares if i <= j}
            # ε_{t+1} reaches y in the very step in which ξ_{t+1} reaches e.
            cov[i, "y"] = share * gain * self.C0
        if self.error.remainder is None:
            return Map(change, {}, cov)
        return Map(change, {(i, MEAN): x * self._remainder(t) for i, x in shares.items()}, cov)

    def _remainder(self, t: Array) -> Array:
        p = len(self.S)
        delta = jax.vmap(lambda t: jnp.broadcast_to(self.error.remainder_at(t, p), p), 0, 1)(t)
        return (delta if self.axes is None else self.axes.T @ delta)[:, None]

    def restarted(self, moments: Moments) -> Moments:
        """With the sum emptied, at the first time after the burn-in."""
        mean, cov = (
            {names: jnp.zeros_like(x) if "s" in names else x for names, x in blocks.items()}
            for blocks in moments[:2]
        )
        return Moments(mean, cov, jnp.zeros(()))

    def rounding(self, moments: Moments) -> Array:
        """About how much of E‖s‖² rounding may make up when e is added to s."""
        mean, cov = moments.mean["e", MEAN], moments.cov["e", "e"]
        return EPS * (trace(cov) + EPS / TRUSTED * (mean**2).sum())


def _parts(problem: Problem, error: GainProcess | Weights) -> tuple[Schedule, GainProcess, Array]:
    assert isinstance(error, GainProcess)
    method = problem.method
    return problem.step_size, error, None if method.is_plain() else method.momentum()
