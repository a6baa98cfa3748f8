"""The oracle, which gives a noisy gradient from θ_t, its own state and a draw.

A `Problem`'s gradient is ∇F(θ_t) + ξ_{t+1} + b_t, and a `DataProblem`'s is g(θ_t, ν_t, row_{t+1}).
A step needs only a `StepOracle`. A simulation needs an `Oracle`, which also makes the draws.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import (
    Array,
    Module,
    Number,
    PyTree,
    Scalar,
    Vector,
    get_namespace,
    is_traced,
    matvec,
)
from ..core.functions import find_codes
from ..model import minimum
from ..model.closed_forms import Solution
from ..model.data_problem import DataProblem, trace_step_rows
from ..model.errors import ErrorProcess
from ..model.minimum import spacing
from ..model.noise import CHANNEL_EPS, CHANNEL_XI, Noise
from ..model.objectives import AbstractObjective
from ..model.plug_in import PlugInModel
from ..model.problem import Problem
from ..model.ready_made import Quantile
from ..model.rng import Counts, Variates
from ..model.rows import LogisticRows, Rows
from ..model.solution import average_over
from ..statistics.statistic import Probe
from .random import CHANNEL_ERROR, QuadStream

Flag = Array | np.bool_  # a truth value, which may be traced


class Draw(NamedTuple):
    """The random input of one time."""

    noise: PyTree
    error_key: PyTree = None  # A gain needs none.
    method: Variates = Variates()
    copies: Array | None = None  # words, whose bits weigh the bootstrap's copies


class Innovation(NamedTuple):
    """The noise of one time."""

    xi: Vector
    eps: Vector
    rows: PyTree = None  # that gave it
    chain: PyTree = None  # the state of a Markov chain after those rows


class OracleState(NamedTuple):
    error: PyTree  # the state of the error process
    b: PyTree = None  # b_t, or None until the first update
    chain: PyTree = None


class StepOracle(Module):
    """What a step calls. Each method is a function of one path."""

    error: ErrorProcess
    p: int = eqx.field(static=True)
    q: int = eqx.field(static=True)

    @abstractmethod
    def innovation(
        self, state: OracleState, t: Scalar, minimizer: Vector, theta: Vector, draw: Draw
    ) -> Innovation:
        """Return the noise of time t, from the state and the θ of the time before."""

    @abstractmethod
    def gradient(
        self, state: OracleState, minimizer: Vector, deviation: Array, innovation: Innovation
    ) -> Vector:
        """Return the noisy gradient at θ = minimizer + deviation."""

    @abstractmethod
    def probe(self, state: OracleState, minimizer: Vector, innovation: Innovation) -> Probe:
        """Return the draw behind an innovation, for statistics that evaluate it elsewhere."""

    def update(
        self, state: OracleState, t: Scalar, theta: Vector, innovation: Innovation, draw: Draw
    ) -> OracleState:
        """Take in ε_t and θ_t, and return the state with b_t."""
        error, signal = self.error.step(state.error, t, innovation.eps, theta, draw.error_key)
        return OracleState(error, self.error.load(signal, t, self.p), innovation.chain)

    def trim(self, state: OracleState) -> OracleState:
        """Return the state with no more than the next step reads."""
        return state


def weigh_increment(state: OracleState, innovation: Innovation, weight: Array) -> Innovation:
    """Return the innovation with which a gain's increment γ (ε − z) is `weight` times as large."""
    if state.error is None:
        return innovation
    z = state.error.value
    return innovation._replace(eps=z + weight * (innovation.eps - z))


class Oracle(StepOracle):
    """The oracle of a simulation, which also draws the noise and describes the problem."""

    @abstractmethod
    def draws(self, stream: QuadStream) -> list[Draw]:
        """Return a draw of all the paths for each time of the stream's quad."""

    def init(self, theta: Vector, key: jax.Array) -> OracleState:
        """Return one path's state before t = 1."""
        return OracleState(self.error.init(jnp.zeros(self.q, theta.dtype), theta, key))

    def trace_rows(self) -> PyTree:
        """Return the shapes of one step's rows, or None if it has none."""
        return None

    def reserve(self, state: OracleState, steps: int) -> OracleState:
        """Make room for more steps, in an error whose state grows."""
        return state._replace(error=self.error.reserve(state.error, steps))

    def centre(self, problem: Any) -> "Oracle":
        """Return the oracle with what it needs of the problem's solution."""
        return self

    @property
    def truth_variance(self) -> Array | None:
        """The variance of each coordinate of the minimizer, if that was estimated."""
        return None

    # What `plan`, `precision` and `guards` ask

    @abstractmethod
    def hessian(self, minimizer: Array) -> Array | None:
        """Return H, if it is at hand."""

    @abstractmethod
    def compute_widest(self, minimizer: Array) -> PyTree:
        """Compute something with the largest arrays that a step makes. It is only traced."""

    @abstractmethod
    def resolution(self, minimizer: Array) -> Array:
        """Return about the least change of each coordinate near θ* that the gradient follows."""

    @property
    def reads_time(self) -> bool:
        """Whether a user's code gets t."""
        return any(find_codes(self.error))

    @property
    def has_own_gradient(self) -> bool:
        """Whether a user gave the gradient beside its objective, so that it may be wrong."""
        return False

    def check_gradient(self, minimizer: Array, reach: Array) -> Flag:
        """Return whether a given gradient is right near θ*. Unless traced, a wrong one raises."""
        return np.True_

    def has_fourth_moments(self) -> Flag | bool:
        return True

    # What the search for jumps in `traced` asks

    @property
    def jumping_part(self) -> str | None:
        """The name of a part whose gradient is known to jump in θ."""
        return None

    @property
    def tracks_nuisance(self) -> bool:
        """Whether the error's state is ν − ν*."""
        return False

    def list_jumping_numbers(self) -> list[Array]:
        """Return those of its arrays in which a draw is known to jump."""
        return []


class ObjectiveOracle(Oracle):
    """The oracle of a `Problem`: ∇F(θ_t) + ξ_{t+1} + b_t."""

    objective: AbstractObjective
    noise: Noise
    prepared_noise: PyTree

    @classmethod
    def from_problem(cls, problem: Problem) -> "ObjectiveOracle":
        p, q = problem.dimensions
        prepared = problem.noise.prepare(p, q)
        return cls(problem.error, p, q, problem.objective, problem.noise, prepared)

    def draws(self, stream: QuadStream) -> list[Draw]:
        return list(map(Draw, self.noise.draw(stream, self.p, self.q), stream.keys(CHANNEL_ERROR)))

    def innovation(
        self, state: OracleState, t: Scalar, minimizer: Vector, theta: Vector, draw: Draw
    ) -> Innovation:
        return Innovation(*self.noise.innovation(self.prepared_noise, draw.noise, t, theta))

    def gradient(
        self, state: OracleState, minimizer: Vector, deviation: Array, innovation: Innovation
    ) -> Vector:
        return self.objective.grad_near(minimizer, deviation) + innovation.xi + state.b

    def probe(self, state: OracleState, minimizer: Vector, innovation: Innovation) -> Probe:
        """Return the draw as a plug-in model, whose nuisance is the error's signal."""

        def evaluate(deviation: Array, z: Array | None, bandwidth: Array | None = None) -> tuple:
            gradient = self.objective.grad_near(minimizer, deviation) + innovation.xi
            b = 0 if z is None else matvec(self.error.loading, z)
            return gradient + b, innovation.eps

        return Probe(jnp.zeros_like(innovation.eps), evaluate, lambda deviation, z: None)

    def hessian(self, minimizer: Array) -> Array:
        return self.objective.hessian_at(minimizer)

    def compute_widest(self, minimizer: Array) -> PyTree:
        return self.objective.grad_near(minimizer, minimizer)

    def resolution(self, minimizer: Array) -> Array:
        blur = minimum.resolution(self.objective, minimizer)
        if self.noise.is_iid() and self.error.is_linear():
            return blur
        # Any other noise or error may read θ itself.
        return get_namespace((blur, minimizer)).maximum(blur, spacing(minimizer))

    @property
    def reads_time(self) -> bool:
        return any(find_codes((self.noise, self.error)))

    @property
    def has_own_gradient(self) -> bool:
        return self.objective.has_own_gradient

    def check_gradient(self, minimizer: Array, reach: Array) -> Flag:
        return minimum.check_gradient(self.objective, minimizer, reach)

    def has_fourth_moments(self) -> Flag | bool:
        return self.noise.has_fourth_moments()


class _RowOracle(StepOracle):
    """A plug-in model's gradient g(θ_t, ν_t, row_{t+1}). The error's state is z = ν − ν*."""

    model: PlugInModel
    nu: eqx.AbstractVar[Array]  # ν*
    batch: eqx.AbstractVar[int]  # the rows in one step

    @abstractmethod
    def next_rows(self, chain: PyTree, variates: PyTree, dtype: np.dtype) -> tuple[PyTree, PyTree]:
        """Return the chain's next state, and one row or a batch of them along a leading axis."""

    def mean(self, function: Callable, rows: PyTree) -> PyTree:
        """Return the mean of a function of one row, over what `next_rows` gave."""
        return function(rows) if self.batch == 1 else average_over(rows, function)

    def innovation(
        self, state: OracleState, t: Scalar, minimizer: Vector, theta: Vector, draw: Draw
    ) -> Innovation:
        chain, rows = self.next_rows(state.chain, draw.noise, theta.dtype)
        # ξ is the gradient at θ* and ν*. It costs nothing unless an accumulator reads it.
        xi = self.mean(lambda row: self.model.g(minimizer, self.nu, row), rows)
        return Innovation(xi, self._eps(theta, self._z(state), rows), rows, chain)

    def gradient(
        self, state: OracleState, minimizer: Vector, deviation: Array, innovation: Innovation
    ) -> Vector:
        theta = minimizer + deviation
        nu = self.nu + self._z(state)
        return self.mean(lambda row: self.model.g(theta, nu, row), innovation.rows)

    def update(
        self, state: OracleState, t: Scalar, theta: Vector, innovation: Innovation, draw: Draw
    ) -> OracleState:
        # With no nuisance b stays zero, and the loop need not write it again.
        if state.error is None and state.b is not None:
            return state._replace(chain=innovation.chain)
        return super().update(state, t, theta, innovation, draw)

    def trim(self, state: OracleState) -> OracleState:
        return state._replace(b=None)  # The model reads ν itself.

    def probe(self, state: OracleState, minimizer: Vector, innovation: Innovation) -> Probe:
        model, rows = self.model, innovation.rows

        def locate(deviation: Array, z: Array | None) -> tuple[Vector, Array]:
            return minimizer + deviation, self.nu if z is None else self.nu + z

        def evaluate(deviation: Array, z: Array | None, bandwidth: Array | None = None) -> tuple:
            theta, nu = locate(deviation, z)

            def gradient(row: PyTree) -> Array:
                if bandwidth is None:
                    return model.g(theta, nu, row)
                return model.smoothed(theta, nu, row, bandwidth)

            return self.mean(gradient, rows), self._eps(theta, 0 if z is None else z, rows)

        def distance(deviation: Array, z: Array | None) -> Array | None:
            def row_distance(row: PyTree) -> Array | None:
                return jax.tree.map(abs, model.residual(*locate(deviation, z), row))

            return self.mean(row_distance, rows)

        return Probe(self._z(state), evaluate, distance, self.batch)

    def _z(self, state: OracleState) -> Vector:
        return jnp.zeros_like(self.nu) if state.error is None else state.error.value

    def _eps(self, theta: Vector, z: Number, rows: PyTree) -> Vector:
        return self.mean(lambda row: self.model.eps(theta, self.nu, z, row), rows)


class GivenRowOracle(_RowOracle):
    """The oracle of `fit`, whose draw is the row itself."""

    nu: Array
    batch: int = eqx.field(default=1, static=True)

    def next_rows(self, chain: PyTree, variates: PyTree, dtype: np.dtype) -> tuple[PyTree, PyTree]:
        return chain, variates


class DataOracle(_RowOracle, Oracle):
    """The oracle of a `DataProblem`, which draws its rows."""

    rows: Rows
    prepared_rows: PyTree
    nu: Array
    batch: int = eqx.field(static=True)
    H: Array | None = None
    variance: Array | None = None
    nu_in_theta: Array | None = None  # the size of ν*, as a shift of θ*

    @classmethod
    def from_problem(cls, problem: DataProblem) -> "DataOracle":
        """Return the problem's oracle, with ν* and M still zero."""
        p, q = problem.dimensions
        error = problem.centre_error(np.zeros(q), np.zeros((p, q)))
        return cls(
            error,
            p,
            q,
            problem.model,
            rows=problem.rows,
            prepared_rows=problem.rows.prepare(),
            nu=np.zeros(q),
            batch=problem.batch,
        )

    def centre(self, problem: DataProblem) -> "DataOracle":
        truth = problem.truth
        if not isinstance(truth, Solution):  # It was given, and the run needs no more.
            return self
        error = problem.centre_error(truth.nu, truth.M)
        shift = self.nu_in_theta
        if problem.has_nuisance:
            fixed = lax.stop_gradient(truth) if is_traced(truth) else truth
            shift = abs(get_namespace(fixed.H).linalg.pinv(fixed.H) @ fixed.M) @ abs(fixed.nu)
        return replace(
            self, error=error, nu=truth.nu, H=truth.H, variance=truth.variance, nu_in_theta=shift
        )

    @property
    def truth_variance(self) -> Array | None:
        return self.variance

    def draws(self, stream: QuadStream) -> list[Draw]:
        normals, words, keys = self.rows.counts
        counts = Counts(self.batch * normals, self.batch * words, keys)
        variates = stream.variates(CHANNEL_XI, CHANNEL_EPS, counts)
        return list(map(Draw, variates, stream.keys(CHANNEL_ERROR)))

    def init(self, theta: Vector, key: jax.Array) -> OracleState:
        # The error's `init` gets the key itself.
        chain = self.rows.begin(jax.random.fold_in(key, 1), theta.dtype)
        return super().init(theta, key)._replace(chain=chain)

    def trace_rows(self) -> PyTree:
        return trace_step_rows(self.rows, self.batch)

    def next_rows(self, chain: PyTree, variates: PyTree, dtype: np.dtype) -> tuple[PyTree, PyTree]:
        normals, words, key = variates.in_precision(dtype)

        def draw_row(chain: PyTree, variates: Variates) -> tuple[PyTree, PyTree]:
            return self.rows.draw(self.prepared_rows, variates, chain)

        if self.batch == 1:
            return draw_row(chain, Variates(normals, words, key))
        normals, words = jax.tree.map(
            lambda x: x.reshape(self.batch, x.size // self.batch), (normals, words)
        )
        keys = None if key is None else jax.random.split(key, self.batch)
        variates = Variates(normals, words, keys)
        if chain is None:
            return jax.vmap(draw_row)(chain, variates)
        return lax.scan(draw_row, chain, variates)

    def hessian(self, minimizer: Array) -> Array | None:
        return self.H

    def compute_widest(self, minimizer: Array) -> PyTree:
        row = self.rows.make_examples(
            jax.eval_shape(lambda: self.rows.rehearse_row(minimizer.dtype))
        )
        return jnp.zeros((self.batch, sum(part[0].size for part in jax.tree.leaves(row))))

    def resolution(self, minimizer: Array) -> Array:
        # The model sees θ and ν themselves, so both are rounded.
        shift = 0 if self.nu_in_theta is None else self.nu_in_theta
        return spacing(get_namespace(minimizer).abs(minimizer) + shift)

    @property
    def jumping_part(self) -> str | None:
        return type(self.model).__name__ if type(self.model).g is Quantile.g else None

    @property
    def tracks_nuisance(self) -> bool:
        return self.model.has_nuisance

    def list_jumping_numbers(self) -> list[Array]:
        has_labels = isinstance(self.rows, LogisticRows)
        return jax.tree.leaves((self.rows, self.prepared_rows)) if has_labels else []
