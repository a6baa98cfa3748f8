"""What a sampler draws from: random numbers that were made for it ahead of its call.

A sampler is traced once to count what it takes. The engine then makes that many for each row, in
its own stream, and `Rng` hands them out in turn.
"""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from ..core import inputs
from ..core.arrays import Array, Key, PyTree, VectorLike, is_traced
from ..core.functions import Function, in_python
from ..core.jax_internals import Literal, get_opaque_trace_state

_MOST_UNROLLED_CHOICES, _SUM_TOLERANCE = 64, 1e-4


class Counts(NamedTuple):
    """How much one row takes."""

    normals: int = 0
    words: int = 0
    keys: int = 0


class Variates(NamedTuple):
    """One row's random numbers."""

    normals: Array  # in the precision of the run, even where there are none
    words: Array | None
    key: Array | None

    @classmethod
    def from_key(cls, key: Array, counts: Counts, dtype: Any, *shape: int) -> "Variates":
        """From JAX's generator, outside the engine. `shape` gives leading axes."""
        for_normals, for_words, for_keys = jax.random.split(key, 3)
        return cls(
            jax.random.normal(for_normals, (*shape, counts.normals), jnp.float32).astype(dtype),
            jax.random.bits(for_words, (*shape, counts.words), "u4") if counts.words else None,
            jax.random.split(for_keys, shape) if counts.keys else None,
        )


class Rng:
    """The random numbers of a row sampler. Each call gives new ones.

    The engine makes it, and passes it to the functions of `SampledRows` and `MarkovRows`. Call it
    there or in a plain helper. Inside `jit`, `vmap` or a `lax` loop it raises `ValueError`.

    Args:
        variates: one row's random numbers, from the engine.
    """

    def __init__(self, variates: Variates) -> None:
        self._variates, self._used, self._level = variates, Counts(), get_opaque_trace_state()

    def normal(self, shape: int | tuple[int, ...] = ()) -> Float[jax.Array, " *shape"]:
        """Draw standard normals.

        Args:
            shape: of the result. By default, one number.

        Returns:
            An array of that shape.
        """
        return self._take("normals", shape)

    def uniform(self, shape: int | tuple[int, ...] = ()) -> Float[jax.Array, " *shape"]:
        """Draw uniform numbers, strictly between 0 and 1.

        Args:
            shape: of the result. By default, one number.

        Returns:
            An array of that shape.
        """
        odd = lax.bitcast_convert_type((self._take("words", shape) >> 1) | 1, jnp.int32)
        below_one = jnp.minimum(odd.astype(jnp.float32) * 2.0**-31, 1 - 2.0**-24)
        return below_one.astype(self._variates.normals.dtype)

    def integers(
        self, n: int | Int[jax.Array, ""], shape: int | tuple[int, ...] = ()
    ) -> Int[jax.Array, " *shape"]:
        """Draw whole numbers from 0 to n − 1, with equal probability.

        Args:
            n: from 1 to 2³¹ − 1.
            shape: of the result. By default, one number.

        Returns:
            An int32 array of that shape.
        """
        if not is_traced(n):
            n = inputs.whole_number("rng.integers' n", n, 1, 2**31 - 1)
        # The high word of word · n. A remainder would favour the first numbers.
        word, n = self._take("words", shape), jnp.asarray(n).astype(jnp.uint32)
        (a, b), (c, d) = ((x >> 16, x & 0xFFFF) for x in (word, n))
        middle = a * d + (b * d >> 16)
        return (a * c + (middle >> 16) + (b * c + (middle & 0xFFFF) >> 16)).astype(jnp.int32)

    def choice(self, probabilities: VectorLike) -> Int[jax.Array, ""]:
        """Draw an index.

        Args:
            probabilities: a vector of numbers of at least 0 that sum to 1.

        Returns:
            The index k, with probability `probabilities[k]`.

        Raises:
            ValueError: if `probabilities` is not such a vector, where that shows before the run.
        """
        weights = jnp.asarray(probabilities, self._variates.normals.dtype)
        if weights.ndim != 1 or not weights.size:
            raise ValueError(f"rng.choice gets shape {weights.shape}; give a vector")
        if len(weights) > _MOST_UNROLLED_CHOICES:
            totals = jnp.cumsum(weights)
            return (totals < self.uniform() * totals[-1]).sum(dtype=jnp.int32)
        running = [weights[0]]
        for k in range(1, len(weights)):  # These fuse on a CPU, and `cumsum` does not.
            running.append(running[-1] + weights[k])
        drawn = self.uniform() * running.pop()
        return sum(((total < drawn).astype(jnp.int32) for total in running), jnp.int32(0))

    def key(self) -> Key:
        """Draw a JAX key, for any other distribution. This is about ten times slower.

        Returns:
            A new key.
        """
        number = self._advance("keys", 1)
        return jax.random.fold_in(self._key(), number) if number else self._key()

    def _key(self) -> Array:
        return self._variates.key

    def _take(self, kind: str, shape: Any) -> Array:
        shape = tuple(shape) if np.iterable(shape) else (shape,)
        shape = tuple(inputs.whole_number("a size given to rng", n, 1, 2**24) for n in shape)
        return self._numbers(kind, self._advance(kind, prod(shape)), prod(shape)).reshape(shape)

    def _numbers(self, kind: str, first: int, count: int) -> Array:
        return getattr(self._variates, kind)[first : first + count]

    def _advance(self, kind: str, count: int) -> int:
        if get_opaque_trace_state() != self._level:
            raise ValueError(
                "rng is called inside jit, vmap or a lax loop, where it would repeat its numbers; "
                "draw them first, as rng.normal(shape), and pass them in"
            )
        first = getattr(self._used, kind)
        self._used = self._used._replace(**{kind: first + count})
        return first


class _Counter(Rng):
    """It hands out zeros, and keeps the probabilities that it is given."""

    def __init__(self) -> None:
        super().__init__(Variates(jnp.zeros(0), jnp.zeros(0, jnp.uint32), None))
        self.probabilities: list[Array] = []

    def choice(self, probabilities: Any) -> Array:
        index = super().choice(probabilities)
        if is_traced(probabilities):
            self.probabilities.append(jnp.asarray(probabilities))
        else:
            _check_probabilities(np.asarray(probabilities))
        return index

    def _key(self) -> Array:
        return jax.random.key(0, impl="threefry2x32")

    def _numbers(self, kind: str, first: int, count: int) -> Array:
        return jnp.zeros(count, getattr(self._variates, kind).dtype)


class _Served(eqx.Module):
    function: Callable

    def __call__(self, given: Variates | Rng, *state: PyTree) -> PyTree:
        return self.function(given if isinstance(given, Rng) else Rng(given), *state)


def served(name: str, function: Any) -> Callable:
    """A user's function of an `Rng` as a pure one of `Variates`, which can be pinned."""
    if isinstance(function, Function):
        return function
    inputs.function(name, function)
    return Function.of(_Served(function))


def counts_of(name: str, function: Callable, *state: PyTree) -> Counts:
    """What a `served` function takes. A table of probabilities that it reads is checked too."""
    counters = []

    def call(*state: PyTree) -> list[Array]:
        counters.append(counter := _Counter())
        in_python(function, counter, *state)
        return counter.probabilities

    try:
        trace = jax.make_jaxpr(call)(*state)
    except jax.errors.TracerArrayConversionError as error:
        raise ValueError(
            f"{name} gives a random number to NumPy; use jax.numpy, also for an indexed table"
        ) from error
    except (TypeError, AttributeError, IndexError) as error:
        raise ValueError(
            f"{name} fails: {str(error).splitlines()[0]}; its first argument is an rng, with "
            "normal, uniform, integers, choice and key"
        ) from error
    for output in trace.jaxpr.outvars:
        if (table := _table_behind(trace, output)) is not None:
            _check_probabilities(np.asarray(table))
    return counters[0]._used


def _table_behind(trace: Any, vector: Any) -> Array | None:
    """The constant of which a vector is a row, as in `table[state]`, if it is one."""
    sources = {out: equation for equation in trace.jaxpr.eqns for out in equation.outvars}
    length, moves = vector.aval.shape[-1:], ("dynamic_slice", "gather", "squeeze", "slice")
    while not isinstance(vector, Literal) and (equation := sources.get(vector)):
        name, vector = equation.primitive.name, equation.invars[0]
        whole = tuple(equation.params.get("slice_sizes", length))[-1:] == length
        copies = name in (*moves, "convert_element_type", "device_put")
        if not (copies and whole and vector.aval.shape[-1:] == length):
            return None
    constants = dict(zip(trace.jaxpr.constvars, trace.consts, strict=True))
    table = vector.val if isinstance(vector, Literal) else constants.get(vector)
    return None if is_traced(table) else table


def _check_probabilities(table: np.ndarray) -> None:
    wrong = ~(abs(table.sum(axis=-1) - 1) <= _SUM_TOLERANCE) | (table < 0).any(axis=-1)
    for index in np.argwhere(wrong)[:1]:
        row, where = table[*index], f" in row {index.tolist()} of their table" * (table.ndim > 1)
        fault = f"include {row.min():.6g}" if row.min() < 0 else f"sum to {row.sum():.6g}"
        raise ValueError(
            f"rng.choice gets probabilities that {fault}{where}; "
            "give numbers of at least 0 that sum to 1"
        )
