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
    is_traced,
    matvec,
    namespace,
)
from ..core.inputs import Component
from .covariance import cholesky, covariance
from .rng import Counts, Rng, Variates, counts_of, served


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
        return True

    def prepare(self) -> PyTree:
        """Constants that `draw` needs, computed once for a run."""
        return None

    def begin(self, key: Array, dtype: Any) -> PyTree:
        """The state before the first row."""
        return None

    def draw(self, prepared: PyTree, variates: Variates, state: PyTree) -> tuple[PyTree, PyTree]:
        """The new state, and a row. Its integers stay so, and all else has the run's precision."""
        state, row = self._draw(prepared, variates, state)
        return state, _in_precision("a row", row, variates.normals.dtype)

    @abstractmethod
    def _draw(
        self, prepared: PyTree, variates: Variates, state: PyTree
    ) -> tuple[PyTree, PyTree]: ...

    def rehearsed(self, dtype: Any) -> PyTree:
        """Call each function as a run would. Only the shapes of the row mean anything."""
        key = jax.random.key(0, impl="threefry2x32")
        variates = Variates.from_key(key, self.counts, dtype)
        return self.draw(self.prepare(), variates, self.begin(key, dtype))[1]

    def examples(self, row: PyTree) -> PyTree:
        """Rows along a leading axis, for a model to check, given the shapes of one."""
        return jax.tree.map(lambda part: np.zeros((1, *part.shape)), row)


class GaussianRows(Rows):
    """Rows (x, y) with x ~ N(0, cov), after a 1 if there is an intercept. y depends on x·θ."""

    theta: Array
    cov: Array
    intercept: bool = eqx.field(static=True)

    def __init__(self, theta: Any, cov: Any = 1.0, intercept: bool = False) -> None:
        theta = inputs.numbers("theta", theta, 0, 1)
        self.theta, self.cov = theta.reshape(-1), covariance("cov", cov)
        self.intercept = inputs.flag("intercept", intercept)
        if self.cov.shape not in ((), (size := self.features, size)):
            raise ValueError(
                f"cov has shape {self.cov.shape}, but theta has {size} entries"
                f"{' after the intercept' * self.intercept}; give a {size}×{size} matrix"
            )

    @property
    def features(self) -> int:
        """How many entries of x are random."""
        return len(self.theta) - self.intercept

    def prepare(self) -> Array:
        return cholesky(self.cov)

    def _draw(self, prepared: Array, variates: Variates, state: None) -> tuple[None, PyTree]:
        rng = Rng(variates)
        x = matvec(prepared, rng.normal(self.features)) if self.features else jnp.zeros(0)
        x = jnp.pad(x, (1, 0), constant_values=1) if self.intercept else x
        return None, (x, self._label(rng, (x * self.theta).sum()))

    @abstractmethod
    def _label(self, rng: Rng, index: Array) -> Array:
        """A y whose x·θ is `index`."""

    @abstractmethod
    def label_moments(self, index: Array) -> tuple[Array, Array]:
        """The mean and the variance of such a y."""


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
        self.noise = inputs.scalar("noise", noise, least=0)

    @property
    def counts(self) -> Counts:
        return Counts(normals=self.features + 1)

    def _label(self, rng: Rng, index: Array) -> Array:
        return index + self.noise * rng.normal()

    def label_moments(self, index: Array) -> tuple[Array, Array]:
        return index, self.noise**2 + 0 * index

    def examples(self, row: PyTree) -> PyTree:
        """A model of labels or counts does not fit, as y may be negative."""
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

    def _label(self, rng: Rng, index: Array) -> Array:
        return rng.uniform() * (1 + jnp.exp(-index)) < 1

    def label_moments(self, index: Array) -> tuple[Array, Array]:
        slope = namespace(index).tanh(index / 2)
        return (1 + slope) / 2, (1 - slope**2) / 4


class HeldRows(Rows):
    """Rows drawn with replacement from `data`, whose arrays have them on the first axis."""

    data: PyTree

    @property
    def counts(self) -> Counts:
        return Counts(words=1)

    def _draw(self, prepared: None, variates: Variates, state: None) -> tuple[None, PyTree]:
        index = self._index(Rng(variates), len(jax.tree.leaves(self.data)[0]))
        return None, jax.tree.map(lambda part: _entry(part, index), self.data)

    def _index(self, rng: Rng, count: int) -> Array:
        return rng.integers(count)

    def examples(self, row: PyTree) -> PyTree:
        return super().examples(row) if is_traced(self.data) else self.data


class SampledRows(Rows):
    """Independent rows from your own function.

    Args:
        sampler: `sampler(rng)` returns a row, which is any pytree of arrays. `rng` is an `Rng`.

    Raises:
        ValueError: if the sampler fails when it is traced, as when it uses NumPy on a draw.
    """

    sampler: Callable
    _counts: Counts = inputs.derived(init=False)

    def __init__(self, sampler: Callable) -> None:
        self.sampler = served("sampler", sampler)
        self._counts = counts_of("sampler", self.sampler)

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
    _counts: tuple[Counts, Counts] = inputs.derived(init=False)

    def __init__(self, start: PyTree | Callable, step: Callable) -> None:
        self.start = served("start", start) if callable(start) else _state(start)
        self.step = served("step", step)
        for_start = counts_of("start", self.start) if callable(start) else Counts()
        state = jax.eval_shape(lambda: self._first(jax.random.key(0), for_start, float))
        self._counts = for_start, counts_of("step", self.step, state)

    @property
    def counts(self) -> Counts:
        return self._counts[1]

    @property
    def independent(self) -> bool:
        return False

    def begin(self, key: Array, dtype: Any) -> PyTree:
        """With the types and shapes of the later states, as a start of 0 may stand for floats."""
        first = self._first(key, self._counts[0], dtype)
        variates = Variates.from_key(key, self.counts, dtype)
        later = jax.eval_shape(lambda: self._stepped(variates, first)[0])
        try:
            return jax.tree.map(
                lambda x, y: jnp.broadcast_to(x, y.shape).astype(jnp.result_type(x, y)),
                *(first, later),
            )
        except ValueError:
            shapes = (jax.tree.map(np.shape, state) for state in (later, first))
            raise ValueError(
                "step returns a state of shape {}, but start has shape {}; make them agree".format(
                    *shapes
                )
            ) from None

    def _first(self, key: Array, counts: Counts, dtype: Any) -> PyTree:
        drawn = callable(self.start)
        start = self.start(Variates.from_key(key, counts, dtype)) if drawn else self.start
        return _in_precision("start", start, dtype)

    def _stepped(self, variates: Variates, state: PyTree) -> tuple[PyTree, PyTree]:
        pair = self.step(variates, state)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError("step does not return a pair; make it return (state, row)")
        return _in_precision("the state", pair[0], variates.normals.dtype), pair[1]

    def _draw(self, prepared: None, variates: Variates, state: PyTree) -> tuple[PyTree, PyTree]:
        new, row = self._stepped(variates, state)
        return jax.tree.map(lambda x, old: x.astype(old.dtype), new, state), row


def _entry(table: Array, index: Array) -> Array:
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _state(start: Any) -> PyTree:
    def leaf(value: Any) -> Array:
        array = value if is_traced(value) else np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"start holds {inputs.brief(value)}; give numbers, or a function")
        return array.astype(np.int32) if array.dtype.kind in "iu" else array

    return jax.tree.map(leaf, start, is_leaf=lambda node: isinstance(node, list))


def _in_precision(name: str, tree: PyTree, dtype: Any) -> PyTree:
    def convert(leaf: Any) -> Array:
        if not eqx.is_array_like(leaf):
            raise ValueError(f"{name} holds {inputs.brief(leaf)}; give numbers or arrays")
        whole = jnp.issubdtype(jnp.result_type(leaf), jnp.integer)
        return jnp.asarray(leaf).astype(jnp.int32 if whole else dtype)

    return jax.tree.map(convert, tree)
