"""The oracle of a `DataProblem`: g(θ_t, ν_t, row_{t+1}). Its error's state is z = ν − ν*."""

from collections.abc import Callable
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.arrays import Array, PyTree, is_traced, namespace
from ...model.data.closed_forms import Solution
from ...model.data.plug_in import PlugInModel
from ...model.data.population import mean_over
from ...model.data.problem import DataProblem
from ...model.data.ready_made import Quantile
from ...model.data.rng import Variates
from ...model.data.rows import LogisticRows, Rows
from ...model.gradients import spacing
from ...model.noise import CHANNEL_EPS, CHANNEL_XI
from ...statistics.statistic import Probe
from ..random.stream import BLOCK, CHANNEL_ERROR, BlockStream
from .oracle import Draw, Innovation, Oracle, OracleState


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
