"""The iteration on a quadratic, as a linear chain."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.arrays import Array
from ...model.errors import Weights
from ...model.gains import GainProcess
from ...model.problem import Problem
from ...model.schedules import Schedule
from ..chains.evolution import Chain, ChainMoments
from ..chains.maps import MEAN, Blocks, Map, diagonal, pushed, total
from ..linear import Innovations, PowerLaw, linear_error, start_moments, step_at

EPS = 2.0**-52
# Two more columns of means stand for the rounding: in the means, and in the roots of the variances.
MEAN_ERROR, ROOT_ERROR = "mean error", "root error"
_VECTORS = "y0", "start_mean"


class System(Chain):
    """The vectors at time t are e = θ_t − θ*, the momentum m, s = Σ e before t, and y = M z_t.

    The matrices are blocks, in the sense of `chains.maps`.
    """

    step_size: Schedule
    error: GainProcess | PowerLaw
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
        if not is_symmetric(H):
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

    def start(self) -> ChainMoments:
        names, gain = "esy" if self.beta is None else "emsy", self.error.gain_at(jnp.ones(()))
        mean = {(i, MEAN): jnp.zeros_like(self.y0) for i in names}
        for column in MEAN_ERROR, ROOT_ERROR:
            mean |= {(i, column): jnp.zeros_like(self.y0) for i in names[:-1]}
        cov = {(i, j): jnp.zeros_like(self.S) for i in names for j in names if i <= j}
        mean |= {("e", MEAN): self.start_mean, ("y", MEAN): (1 - gain) * self.y0}
        cov |= {("e", "e"): self.start_cov, ("y", "y"): gain**2 * self.Q}
        return ChainMoments(mean, cov)

    def schedule(self, t: Array) -> tuple[Array, ...]:
        error, delta, p = self.error, None, len(self.S)
        if isinstance(error, GainProcess) and error.remainder is not None:
            delta = jnp.broadcast_to(error.remainder_at(t, p), p)
            delta = (delta if self.axes is None else delta @ self.axes)[:, None]
        numbers = step_at(self.step_size, t), error.scale_at(t), error.gain_at(t + 1)
        return *(jnp.reshape(x, (1, 1)) for x in numbers), delta

    def step(self, scheduled: tuple[Array, ...]) -> Map:
        eta, scale, gain, delta = scheduled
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
        mean = {} if delta is None else {(i, MEAN): share * delta for i, share in shares.items()}
        return Map(change, mean, cov)

    def restarted(self, moments: ChainMoments) -> ChainMoments:
        """With the sum emptied, at the first time after the burn-in."""
        mean, cov = (
            {names: jnp.zeros_like(x) if "s" in names else x for names, x in blocks.items()}
            for blocks in moments
        )
        return ChainMoments(mean, cov)

    @staticmethod
    def after(moments: ChainMoments, through: Map) -> ChainMoments:
        """A large gain or step can swing a vector so far that what is left later is mere rounding.

        So as a moment falls, the rounding of what it loses joins a column of errors, which the
        maps then shrink and sum as they do a mean.
        """
        means = {names: x for names, x in moments.mean.items() if names[1] == MEAN}
        errors = {names: x for names, x in moments.mean.items() if names[1] != MEAN}
        later = ChainMoments(*pushed(means, moments.cov, through))
        before, after, change = lax.stop_gradient((moments, later, through.change))
        # Rounding keeps to no eigenvector.
        uneven = np.linspace(1, 1.5, len(means["e", MEAN]))[:, None, None]
        for i in sorted({i for i, _ in errors}):
            of_mean = abs(before.mean[i, MEAN]) - abs(after.mean[i, MEAN])
            of_variance = diagonal(before.cov[i, i]) - diagonal(after.cov[i, i])
            weight = -uneven if i == "m" else uneven  # m is taken from e, and must not cancel it.
            errors[i, MEAN_ERROR] += weight * EPS * jnp.maximum(of_mean, 0)
            errors[i, ROOT_ERROR] += weight * jnp.sqrt(EPS * jnp.maximum(of_variance, 0))
        errors, _ = pushed(lax.stop_gradient(errors), {}, Map(change, {}, {}))
        return ChainMoments(later.mean | errors, later.cov)


def is_symmetric(H: np.ndarray) -> bool:
    return bool(abs(H - H.T).max() <= 1e-13 * abs(H).max())


def _parts(problem: Problem, error: GainProcess | Weights) -> tuple[Schedule, Any, Array]:
    assert isinstance(error, GainProcess)
    method = problem.method
    gain = (
        PowerLaw.of(error, law) if error.remainder is None and (law := error.power_law()) else error
    )
    return problem.step_size, gain, None if method.is_plain() else method.momentum()
