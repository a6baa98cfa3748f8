"""The oracle: from θ_t, its own state and a draw, a noisy gradient. A problem's is ∇F + ξ + b."""

from abc import abstractmethod
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ...core.arrays import Array, Module, PyTree, matvec, namespace
from ...core.identity import codes_of
from ...model import gradients
from ...model.errors import ErrorProcess
from ...model.noise import Noise
from ...model.objectives import AbstractObjective
from ...model.problem import Problem
from ...statistics.statistic import Probe
from ..random.stream import CHANNEL_ERROR, BlockStream


class Draw(NamedTuple):
    """The random input of one time."""

    noise: PyTree
    error_key: Array


class Innovation(NamedTuple):
    xi: Array
    eps: Array
    rows: PyTree = None  # that gave them
    chain: PyTree = None  # the state after those rows


class OracleState(NamedTuple):
    error: PyTree
    b: Array
    chain: PyTree = None


class Oracle(Module):
    """All but `draws` and `centred` are functions of one path."""

    error: ErrorProcess
    p: int = eqx.field(static=True)
    q: int = eqx.field(static=True)

    @abstractmethod
    def draws(self, stream: BlockStream) -> list[Draw]:
        """One for each time of the stream's block."""

    @abstractmethod
    def first(self, t: Array, minimizer: Array, theta: Array, draw: Draw, key: Array) -> Innovation:
        """The innovation at t = 1. No update uses ξ_1."""

    @abstractmethod
    def gradient(
        self, state: OracleState, t: Array, minimizer: Array, deviation: Array, draw: Draw
    ) -> tuple[Array, Innovation]:
        """The noisy gradient at θ_t = minimizer + deviation, and the innovation of time t + 1."""

    @abstractmethod
    def probe(self, state: OracleState, minimizer: Array, innovation: Innovation) -> Probe:
        """The draw behind an innovation, for statistics that evaluate it elsewhere."""

    @abstractmethod
    def hessian(self, minimizer: Array) -> Array | None:
        """H, if it is at hand."""

    def centred(self, problem: Any) -> "Oracle":
        """With what it needs of the problem's solution."""
        return self

    @property
    def truth_variance(self) -> Array | None:
        """Of each coordinate of the minimizer, if that was estimated."""
        return None

    def init(
        self, t: Array, minimizer: Array, theta: Array, draw: Draw, key: Array
    ) -> tuple[OracleState, Innovation]:
        """The state before t = 1, and the first innovation."""
        innovation = self.first(t, minimizer, theta, draw, key)
        state = self.error.init(jnp.zeros_like(innovation.eps), theta, key)
        return OracleState(state, None), innovation

    def update(
        self, state: OracleState, t: Array, theta: Array, innovation: Innovation, draw: Draw
    ) -> OracleState:
        """Take in ε_t and θ_t."""
        error, signal = self.error.step(state.error, t, innovation.eps, theta, draw.error_key)
        return OracleState(error, self.error.load(signal, t, self.p), innovation.chain)

    def reserve(self, state: OracleState, steps: int) -> OracleState:
        """Make room for more steps, in an error whose state grows."""
        return state._replace(error=self.error.reserve(state.error, steps))

    # What `plan`, `precision` and `guards` ask.

    @abstractmethod
    def widest_work(self, minimizer: Array) -> PyTree:
        """A computation with the largest arrays that a step makes. It is only traced."""

    @abstractmethod
    def resolution(self, minimizer: Array) -> Array:
        """About the least change of each coordinate of θ near θ* that the gradient follows."""

    @property
    def reads_time(self) -> bool:
        """Whether a user's code gets t."""
        return any(codes_of(self.error))

    @property
    def has_own_gradient(self) -> bool:
        """Whether a user gave the gradient beside its objective, so that it may be wrong."""
        return False

    def check_gradient(self, minimizer: Array, reach: Array) -> Array:
        """Whether a given gradient is right within `reach` of θ*. Unless traced, False raises."""
        return np.True_

    def has_fourth_moments(self) -> Array:
        return True

    # What `jumps` asks.

    @property
    def jumping_part(self) -> str | None:
        """The name of a part whose gradient is known to jump in θ."""
        return None

    @property
    def tracks_nuisance(self) -> bool:
        """Whether the error's state is ν − ν*."""
        return False

    def list_jumping_numbers(self) -> list[Array]:
        """Those of its arrays in which a draw is known to jump."""
        return []


class ObjectiveOracle(Oracle):
    """∇F(θ_t) + ξ_{t+1} + b_t."""

    objective: AbstractObjective
    noise: Noise
    prepared_noise: PyTree

    @classmethod
    def of(cls, problem: Problem) -> "ObjectiveOracle":
        p, q = problem.dimensions
        prepared = problem.noise.prepare(p, q)
        return cls(problem.error, p, q, problem.objective, problem.noise, prepared)

    def draws(self, stream: BlockStream) -> list[Draw]:
        return list(map(Draw, self.noise.draw(stream, self.p, self.q), stream.keys(CHANNEL_ERROR)))

    def first(self, t: Array, minimizer: Array, theta: Array, draw: Draw, key: Array) -> Innovation:
        return Innovation(*self.noise.innovation(self.prepared_noise, draw.noise, t, theta))

    def gradient(
        self, state: OracleState, t: Array, minimizer: Array, deviation: Array, draw: Draw
    ) -> tuple[Array, Innovation]:
        theta, exact = minimizer + deviation, self.objective.grad_near(minimizer, deviation)
        xi, eps = self.noise.innovation(self.prepared_noise, draw.noise, t + 1, theta)
        return exact + xi + state.b, Innovation(xi, eps)

    def probe(self, state: OracleState, minimizer: Array, innovation: Innovation) -> Probe:
        """As a plug-in model, whose nuisance is the error's signal."""

        def at(deviation: Array, z: Array | None, bandwidth: Array = None) -> tuple[Array, Array]:
            gradient = self.objective.grad_near(minimizer, deviation) + innovation.xi
            b = 0 if z is None else matvec(self.error.loading, z)
            return gradient + b, innovation.eps

        return Probe(jnp.zeros_like(innovation.eps), at, lambda deviation, z: None)

    def hessian(self, minimizer: Array) -> Array:
        return self.objective.hessian_at(minimizer)

    def widest_work(self, minimizer: Array) -> PyTree:
        return self.objective.grad_near(minimizer, minimizer)

    def resolution(self, minimizer: Array) -> Array:
        blur = gradients.resolution(self.objective, minimizer)
        if self.noise.is_iid() and self.error.is_linear():
            return blur
        return namespace((blur, minimizer)).maximum(blur, gradients.spacing(minimizer))

    @property
    def reads_time(self) -> bool:
        return any(codes_of((self.noise, self.error)))

    @property
    def has_own_gradient(self) -> bool:
        return self.objective.has_own_gradient

    def check_gradient(self, minimizer: Array, reach: Array) -> Array:
        return gradients.check_gradient(self.objective, minimizer, reach)

    def has_fourth_moments(self) -> Array:
        return self.noise.has_fourth_moments()
