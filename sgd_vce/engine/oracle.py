"""The oracle: from θ_t, its own state and a draw, the noisy gradient ∇F(θ_t) + ξ_{t+1} + b_t."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp

from ..core.arrays import Array, PyTree, namespace
from ..core.identity import codes_of
from ..model import gradients
from ..model.errors import ErrorProcess
from ..model.noise import Noise
from ..model.objectives import AbstractObjective
from ..model.problem import Problem
from .random.stream import CHANNEL_ERROR, BlockStream


class Draw(NamedTuple):
    """The random input of one time."""

    noise: PyTree
    error_key: Array


class Innovation(NamedTuple):
    xi: Array
    eps: Array


class OracleState(NamedTuple):
    error: PyTree
    b: Array


class Oracle(eqx.Module):
    """All but `draws` are functions of one path."""

    objective: AbstractObjective
    noise: Noise
    error: ErrorProcess
    prepared_noise: PyTree
    p: int = eqx.field(static=True)
    q: int = eqx.field(static=True)

    @classmethod
    def of(cls, problem: Problem) -> "Oracle":
        p, q = problem.dimensions
        prepared = problem.noise.prepare(p, q)
        return cls(problem.objective, problem.noise, problem.error, prepared, p, q)

    def draws(self, stream: BlockStream) -> list[Draw]:
        """One for each time of the stream's block."""
        return list(map(Draw, self.noise.draw(stream, self.p, self.q), stream.keys(CHANNEL_ERROR)))

    def init(
        self, t: Array, theta: Array, draw: Draw, key: Array
    ) -> tuple[OracleState, Innovation]:
        """The state before t = 1, and the first innovation. No update uses ξ_1."""
        xi, eps = self.noise.innovation(self.prepared_noise, draw.noise, t, theta)
        state = self.error.init(jnp.zeros_like(eps), theta, key)
        return OracleState(state, None), Innovation(xi, eps)

    def gradient(
        self, state: OracleState, t: Array, minimizer: Array, deviation: Array, draw: Draw
    ) -> tuple[Array, Innovation]:
        """The noisy gradient at θ_t = minimizer + deviation, and the innovation of time t + 1."""
        theta, exact = minimizer + deviation, self.objective.grad_near(minimizer, deviation)
        xi, eps = self.noise.innovation_given(
            self.prepared_noise, draw.noise, t + 1, theta, exact + state.b, state.error
        )
        return exact + xi + state.b, Innovation(xi, eps)

    def update(
        self, state: OracleState, t: Array, theta: Array, innovation: Innovation, draw: Draw
    ) -> OracleState:
        """Take in ε_t and θ_t."""
        error, signal = self.error.step(state.error, t, innovation.eps, theta, draw.error_key)
        return OracleState(error, self.error.load(signal, t, self.p))

    def reserve(self, state: OracleState, steps: int) -> OracleState:
        """Make room for more steps, in an error whose state grows."""
        return state._replace(error=self.error.reserve(state.error, steps))

    # What `resolution` and `guards` ask of any oracle.

    def resolution(self, minimizer: Array) -> Array:
        """About the least change of each coordinate of θ near θ* that the gradient follows."""
        blur = gradients.resolution(self.objective, minimizer)
        if self.noise.is_iid() and self.error.is_linear():
            return blur
        return namespace((blur, minimizer)).maximum(blur, gradients.spacing(minimizer))

    @property
    def reads_time(self) -> bool:
        """Whether a user's code gets t."""
        return any(codes_of((self.noise, self.error)))

    def check_gradient(self, minimizer: Array, reach: Array) -> Array:
        """Whether a given gradient is right within `reach` of θ*. Unless traced, False raises."""
        return gradients.check_gradient(self.objective, minimizer, reach)

    def has_fourth_moments(self) -> Array:
        return self.noise.has_fourth_moments()
