"""TODO"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array, Module, PyTree, is_traced, matvec, namespace
from ..core.functions import codes_of
from ..model import minimum as gradients
from ..model.closed_forms import Solution
from ..model.data_problem import DataProblem
from ..model.errors import ErrorProcess
from ..model.minimum import spacing
from ..model.noise import CHANNEL_EPS, CHANNEL_XI, Noise
from ..model.objectives import AbstractObjective
from ..model.plug_in import PlugInModel
from ..model.problem import Problem
from ..model.ready_made import Quantile
from ..model.rng import Variates
from ..model.rows import LogisticRows, Rows
from ..model.solution import mean_over
from ..statistics.statistic import Probe
from .random import BLOCK, CHANNEL_ERROR, BlockStream

# SECTION: The oracle: from θ_t, its own state and a draw, a noisy gradient. A problem's is ∇F + ξ + b.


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


# SECTION: The oracle of a `DataProblem`: g(θ_t, ν_t, row_{t+1}). Its error's state is z = ν − ν*.


class DataOracle(Oracle):
    model: PlugInModel
    rows: Rows
    prepared_rows: PyTree
    nu: Array
    batch: int = eqx.field(static=True)
    H: Array | None = None
    variance: Array | None = None
    nu_in_theta: Array | None = None  # the size of ν*, as a shift of θ*

    @classmethod
    def of(cls, problem: DataProblem) -> "DataOracle":
        """With ν* and M still zero."""
        (p, q), rows = problem.dimensions, problem.rows
        error = problem.centred_error(np.zeros(q), np.zeros((p, q)))
        return cls(error, p, q, problem.model, rows, rows.prepare(), np.zeros(q), problem.batch)

    def centred(self, problem: DataProblem) -> "DataOracle":
        found = problem.truth
        if not isinstance(found, Solution):  # It was given, and the run needs no more.
            return self
        error = problem.centred_error(found.nu, found.M)
        known = {"error": error, "nu": found.nu, "H": found.H, "variance": found.variance}
        if problem.has_nuisance:
            _, nu, H, M, *_ = lax.stop_gradient(found) if is_traced(found) else found
            known["nu_in_theta"] = abs(namespace(H).linalg.pinv(H) @ M) @ abs(nu)
        return replace(self, **known)

    @property
    def truth_variance(self) -> Array | None:
        return self.variance

    def hessian(self, minimizer: Array) -> Array | None:
        return self.H

    def draws(self, stream: BlockStream) -> list[Draw]:
        (normals, words, keys), none = self.rows.counts, [None] * BLOCK
        parts = (
            stream.normal(CHANNEL_XI, self.batch * normals) if normals else none,
            stream.words(CHANNEL_EPS, self.batch * words) if words else none,
            stream.keys(CHANNEL_XI) if keys else none,
        )
        return list(map(Draw, map(Variates, *parts), stream.keys(CHANNEL_ERROR)))

    def first(self, t: Array, minimizer: Array, theta: Array, draw: Draw, key: Array) -> Innovation:
        chain = self.rows.begin(jax.random.fold_in(key, 1), t.dtype)
        return self._innovation(minimizer, theta, chain, draw)

    def gradient(
        self, state: OracleState, t: Array, minimizer: Array, deviation: Array, draw: Draw
    ) -> tuple[Array, Innovation]:
        theta, nu = minimizer + deviation, self.nu + self._z(state)
        innovation = self._innovation(minimizer, theta, state.chain, draw)
        return self.mean(lambda row: self.model.g(theta, nu, row), innovation.rows), innovation

    def update(
        self, state: OracleState, t: Array, theta: Array, innovation: Innovation, draw: Draw
    ) -> OracleState:
        """With no nuisance b stays zero, and the loop need not write it again."""
        if state.error is None and state.b is not None:
            return state._replace(chain=innovation.chain)
        return super().update(state, t, theta, innovation, draw)

    def probe(self, state: OracleState, minimizer: Array, innovation: Innovation) -> Probe:
        model, rows = self.model, innovation.rows

        def located(deviation: Array, z: Array | None) -> tuple[Array, Array]:
            return minimizer + deviation, self.nu if z is None else self.nu + z

        def at(deviation: Array, z: Array | None, bandwidth: Array = None) -> tuple[Array, Array]:
            point = located(deviation, z)

            def gradient(row: PyTree) -> Array:
                smooth = bandwidth is not None
                return model.smoothed(*point, row, bandwidth) if smooth else model.g(*point, row)

            return self.mean(gradient, rows), self._eps(point[0], rows)

        def distance(deviation: Array, z: Array | None) -> Array | None:
            def of(row: PyTree) -> Array | None:
                return jax.tree.map(abs, model.residual(*located(deviation, z), row))

            return self.mean(of, rows)

        return Probe(self._z(state), at, distance, self.batch)

    def widest_work(self, minimizer: Array) -> PyTree:
        row = self.rows.examples(jax.eval_shape(lambda: self.rows.rehearsed(minimizer.dtype)))
        return jnp.zeros((self.batch, sum(part[0].size for part in jax.tree.leaves(row))))

    def resolution(self, minimizer: Array) -> Array:
        """The model sees θ and ν themselves, so both are rounded."""
        return spacing(abs(minimizer) + (0 if self.nu_in_theta is None else self.nu_in_theta))

    @property
    def jumping_part(self) -> str | None:
        return type(self.model).__name__ if type(self.model).g is Quantile.g else None

    @property
    def tracks_nuisance(self) -> bool:
        return self.model.statistic is not None

    def list_jumping_numbers(self) -> list[Array]:
        has_labels = isinstance(self.rows, LogisticRows)
        return jax.tree.leaves((self.rows, self.prepared_rows)) if has_labels else []

    def _z(self, state: OracleState) -> Array:
        return jnp.zeros_like(self.nu) if state.error is None else state.error.value

    def _innovation(self, minimizer: Array, theta: Array, chain: PyTree, draw: Draw) -> Innovation:
        """ξ is the gradient at θ* and ν*. It costs nothing unless an accumulator reads it."""
        chain, rows = self.next_rows(chain, draw.noise, theta.dtype)
        xi = self.mean(lambda row: self.model.g(minimizer, self.nu, row), rows)
        return Innovation(xi, self._eps(theta, rows), rows, chain)

    def _eps(self, theta: Array, rows: PyTree) -> Array:
        return self.mean(lambda row: self.model.phi(row, theta.dtype, theta), rows) - self.nu

    def next_rows(
        self, chain: PyTree, variates: Variates, dtype: np.dtype
    ) -> tuple[PyTree, PyTree]:
        """One row, or a batch of them along a leading axis."""
        normals, words, key = variates
        normals = jnp.zeros(0, dtype) if normals is None else normals.astype(dtype)

        def draw(chain: PyTree, variates: Variates) -> tuple[PyTree, PyTree]:
            return self.rows.draw(self.prepared_rows, variates, chain)

        if self.batch == 1:
            return draw(chain, Variates(normals, words, key))
        normals, words = jax.tree.map(
            lambda x: x.reshape(self.batch, x.size // self.batch), (normals, words)
        )
        each = Variates(normals, words, None if key is None else jax.random.split(key, self.batch))
        return jax.vmap(draw)(chain, each) if chain is None else lax.scan(draw, chain, each)

    def mean(self, function: Callable, rows: PyTree) -> PyTree:
        """Of a function of one row, over what `next_rows` gave."""
        return function(rows) if self.batch == 1 else mean_over(rows, function)
