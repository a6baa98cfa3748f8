"""Where a model's rows come from."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..core import inputs
from ..core.arrays import (
    Array,
    MatrixLike,
    PyTree,
    ScalarLike,
    VectorLike,
    get_default_dtype,
    get_namespace,
    is_traced,
    matvec,
)
from ..core.inputs import Component
from .covariance import as_covariance, cholesky
from .rng import Counts, Rng, Variates, count_variates, make_fixed_key, wrap_sampler


class Rows(Component):
    """The base class of all sources of rows.

    For a source of your own, give a function to `SampledRows` or `MarkovRows`. To make it a class,
    subclass one of those two, and pass the function to its constructor.
    """

    @property
    @abstractmethod
    def counts(self) -> Counts:
        """The random numbers that one row takes."""

    @property
    def independent(self) -> bool:
        """Whether the rows are independent of each other."""
        return True

    def prepare(self) -> PyTree:
        """Return the constants that `draw` needs, computed once for a run."""
        return None

    def begin(self, key: Array, dtype: Any) -> PyTree:
        """Return the state before the first row."""
        return None

    def draw(self, prepared: PyTree, variates: Variates, state: PyTree) -> tuple[PyTree, PyTree]:
        """Return the new state and a row, whose floats have the run's precision."""
        state, row = self._draw(prepared, variates, state)
        return state, _convert("a row", row, variates.normals.dtype)

    @abstractmethod
    def _draw(self, prepared: PyTree, variates: Variates, state: PyTree) -> tuple[PyTree, PyTree]:
        """Return the new state and a row, in any precision."""

    def rehearse_row(self, dtype: Any) -> PyTree:
        """Call each function as a run would, and return a row. Only its shapes mean anything."""
        key = make_fixed_key()
        variates = Variates.from_key(key, self.counts, dtype)
        _, row = self.draw(self.prepare(), variates, self.begin(key, dtype))
        return row

    def trace_row(self) -> PyTree:
        """Return the shapes and the types of a row's parts."""
        return jax.eval_shape(lambda: self.rehearse_row(get_default_dtype()))

    def make_examples(self, row: PyTree) -> PyTree:
        """Return rows along a leading axis for a model to check, given the shapes of one."""
        return jax.tree.map(lambda part: np.zeros((1, *part.shape)), row)


class GaussianRows(Rows):
    """Rows (x, y) with x ~ N(0, cov), after a 1 if there is an intercept. y depends on x·θ."""

    theta: Array
    cov: Array
    intercept: bool = eqx.field(static=True)

    def __init__(self, theta: Any, cov: Any = 1.0, intercept: bool = False) -> None:
        self.theta = inputs.as_numbers("theta", theta, 0, 1).reshape(-1)
        self.cov = as_covariance("cov", cov)
        self.intercept = inputs.as_flag("intercept", intercept)
        size = self.features
        if self.cov.shape not in ((), (size, size)):
            where = " after the intercept" if self.intercept else ""
            raise ValueError(
                f"cov has shape {self.cov.shape}, but theta has {size} entries{where}; "
                f"give a {size}×{size} matrix"
            )

    @property
    def features(self) -> int:
        """How many entries of x are random."""
        return len(self.theta) - 1 if self.intercept else len(self.theta)

    def prepare(self) -> Array:
        return cholesky(self.cov)

    def _draw(self, prepared: Array, variates: Variates, state: None) -> tuple[None, PyTree]:
        rng = Rng(variates)
        x = matvec(prepared, rng.normal(self.features)) if self.features else jnp.zeros(0)
        if self.intercept:
            x = jnp.pad(x, (1, 0), constant_values=1)
        y = self._draw_label(rng, (x * self.theta).sum())
        return None, (x, y)

    @abstractmethod
    def _draw_label(self, rng: Rng, predictor: Array) -> Array:
        """Draw y, given the predictor x·θ."""

    @abstractmethod
    def label_moments(self, predictor: Array) -> tuple[Array, Array]:
        """Return the mean and the variance of y, given the predictor x·θ."""


class LinearRows(GaussianRows):
    """Fresh rows (x, y), with x ~ N(0, cov) and y = x·θ + noise · N(0, 1).

    Args:
        theta: the coefficients, of shape (p,).
        cov: a matrix, or a number that stands for that multiple of I. It leaves out the intercept.
        noise: the standard deviation of y about x·θ.
        intercept: whether x begins with a 1, whose coefficient is `theta[0]`.

    Raises:
        ValueError: if `cov` is not a covariance of the right size, or `noise` is negative.
    """

    noise: Array = eqx.field(kw_only=True)

    def __init__(
        self,
        theta: VectorLike,
        cov: MatrixLike = 1.0,
        noise: ScalarLike = 1.0,
        intercept: bool = False,
    ) -> None:
        super().__init__(theta, cov, intercept)
        self.noise = inputs.as_scalar("noise", noise, least=0)

    @property
    def counts(self) -> Counts:
        return Counts(normals=self.features + 1)

    def _draw_label(self, rng: Rng, predictor: Array) -> Array:
        return predictor + self.noise * rng.normal()

    def label_moments(self, predictor: Array) -> tuple[Array, Array]:
        return predictor, self.noise**2 + 0 * predictor

    def make_examples(self, row: PyTree) -> PyTree:
        # y may be negative, so a model of labels or counts must refuse these rows.
        return np.zeros((1, len(self.theta))), np.full(1, -1.0)


class LogisticRows(GaussianRows):
    """Fresh rows (x, y), with x ~ N(0, cov), and y = 1 with probability sigmoid(x·θ) or else 0.

    Args:
        theta: the coefficients, of shape (p,).
        cov: a matrix, or a number that stands for that multiple of I. It leaves out the intercept.
        intercept: whether x begins with a 1, whose coefficient is `theta[0]`.

    Raises:
        ValueError: if `cov` is not a covariance of the right size.
    """

    def __init__(self, theta: VectorLike, cov: MatrixLike = 1.0, intercept: bool = False) -> None:
        super().__init__(theta, cov, intercept)

    @property
    def counts(self) -> Counts:
        return Counts(normals=self.features, words=1)

    def _draw_label(self, rng: Rng, predictor: Array) -> Array:
        # This is uniform < sigmoid(x·θ), with no division.
        return rng.uniform() * (1 + jnp.exp(-predictor)) < 1

    def label_moments(self, predictor: Array) -> tuple[Array, Array]:
        tanh = get_namespace(predictor).tanh(predictor / 2)  # It is 2 · sigmoid − 1.
        return (1 + tanh) / 2, (1 - tanh**2) / 4


class HeldRows(Rows):
    """Rows drawn with replacement from `data`, whose arrays have them on the first axis."""

    data: PyTree

    @property
    def counts(self) -> Counts:
        return Counts(words=1)

    def _draw(self, prepared: None, variates: Variates, state: None) -> tuple[None, PyTree]:
        index = self._index(Rng(variates), count_rows(self.data))
        return None, jax.tree.map(lambda part: _look_up(part, index), self.data)

    def _index(self, rng: Rng, count: int) -> Array:
        """Draw the number of a row. The rows of an old stored sweep override this."""
        return rng.integers(count)

    def make_examples(self, row: PyTree) -> PyTree:
        return super().make_examples(row) if is_traced(self.data) else self.data


class SampledRows(Rows):
    """Independent rows from your own function.

    Args:
        sampler: `sampler(rng)` returns a row, which is any pytree of arrays. `rng` is an `Rng`.

    Raises:
        ValueError: if the sampler fails when it is traced, as when it uses NumPy on a draw.
    """

    sampler: Callable
    _counts: Counts = inputs.derived_field(init=False)

    def __init__(self, sampler: Callable) -> None:
        self.sampler = wrap_sampler("sampler", sampler)
        self._counts = count_variates("sampler", self.sampler)

    @property
    def counts(self) -> Counts:
        return self._counts

    def _draw(self, prepared: None, variates: Variates, state: None) -> tuple[None, PyTree]:
        return None, self.sampler(variates)


class MarkovRows(Rows):
    """Rows along a Markov chain, one chain for each path.

    Args:
        start: the state before the first row, as any pytree of numbers, or `start(rng)` to draw it.
        step: `step(rng, state)` returns the new state and a row. `rng` is an `Rng`.

    Raises:
        ValueError: if `start` or `step` fails when it is traced.
    """

    start: PyTree
    step: Callable
    _counts: tuple[Counts, Counts] = inputs.derived_field(init=False)  # of `start`, and of `step`

    def __init__(self, start: PyTree | Callable, step: Callable) -> None:
        self.start = wrap_sampler("start", start) if callable(start) else _as_state(start)
        self.step = wrap_sampler("step", step)
        for_start = count_variates("start", self.start) if callable(start) else Counts()
        state = jax.eval_shape(lambda: self._draw_start(jax.random.key(0), for_start, float))
        self._counts = for_start, count_variates("step", self.step, state)

    @property
    def counts(self) -> Counts:
        return self._counts[1]

    @property
    def independent(self) -> bool:
        return False

    def begin(self, key: Array, dtype: Any) -> PyTree:
        start = self._draw_start(key, self._counts[0], dtype)
        variates = Variates.from_key(key, self.counts, dtype)
        later = jax.eval_shape(lambda: self._take_step(variates, start)[0])

        # The start takes the types and shapes of the later states, as 0 may stand for floats.
        def widen(leaf: Array, like: Array) -> Array:
            return jnp.broadcast_to(leaf, like.shape).astype(jnp.result_type(leaf, like))

        try:
            return jax.tree.map(widen, start, later)
        except ValueError:
            raise ValueError(
                f"step returns a state of shape {jax.tree.map(np.shape, later)}, but start has "
                f"shape {jax.tree.map(np.shape, start)}; make them agree"
            ) from None

    def _draw_start(self, key: Array, counts: Counts, dtype: Any) -> PyTree:
        start = self.start
        if callable(start):
            start = start(Variates.from_key(key, counts, dtype))
        return _convert("start", start, dtype)

    def _take_step(self, variates: Variates, state: PyTree) -> tuple[PyTree, PyTree]:
        pair = self.step(variates, state)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError("step does not return a pair; make it return (state, row)")
        state, row = pair
        return _convert("the state", state, variates.normals.dtype), row

    def _draw(self, prepared: None, variates: Variates, state: PyTree) -> tuple[PyTree, PyTree]:
        new, row = self._take_step(variates, state)
        # A loop's state must keep its types.
        return jax.tree.map(lambda x, old: x.astype(old.dtype), new, state), row


def count_rows(data: PyTree) -> int:
    """Return the number of rows in arrays that have them on the first axis."""
    return len(jax.tree.leaves(data)[0])


def _look_up(table: Array, index: Array) -> Array:
    """Return `table[index]`, without the cost of clamping or wrapping the index."""
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _as_state(start: Any) -> PyTree:
    """Return a chain's fixed start as a pytree of arrays. A list counts as one array."""

    def as_array(value: Any) -> Array:
        array = value if is_traced(value) else np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"start holds {inputs.abridge(value)}; give numbers, or a function")
        return array.astype(np.int32) if array.dtype.kind in "iu" else array

    return jax.tree.map(as_array, start, is_leaf=lambda node: isinstance(node, list))


def _convert(name: str, tree: PyTree, dtype: Any) -> PyTree:
    """Return the tree with its integers as int32, and all its other numbers as `dtype`."""

    def convert(leaf: Any) -> Array:
        if not eqx.is_array_like(leaf):
            raise ValueError(f"{name} holds {inputs.abridge(leaf)}; give numbers or arrays")
        is_whole = jnp.issubdtype(jnp.result_type(leaf), jnp.integer)
        return jnp.asarray(leaf).astype(jnp.int32 if is_whole else dtype)

    return jax.tree.map(convert, tree)
