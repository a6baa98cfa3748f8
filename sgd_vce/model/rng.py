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
from ..core.arrays import Array, Key, PyTree, ScalarLike, VectorLike, is_traced
from ..core.functions import Function, run_python
from ..core.jax_internals import Literal, get_opaque_trace_state

_MOST_UNROLLED_CHOICES = 64
_SUM_TOLERANCE = 1e-4  # for probabilities
# The primitives that take a row of a table, and change none of its values.
_COPIES = "dynamic_slice", "gather", "squeeze", "slice", "convert_element_type", "device_put"


def make_fixed_key(seed: int = 0) -> jax.Array:
    """Return a key that is the same whatever JAX's default generator is."""
    return jax.random.key(seed, impl="threefry2x32")


class Counts(NamedTuple):
    """How many normals, 32-bit words and keys one row takes."""

    normals: int = 0
    words: int = 0
    keys: int = 0


class Variates(NamedTuple):
    """One row's random numbers."""

    normals: PyTree = None
    words: Array | None = None
    key: Array | None = None

    def in_precision(self, dtype: Any) -> "Variates":
        """Return them as an `Rng` takes them. Even no normals tell it the precision of the run."""
        normals = jnp.zeros(0, dtype) if self.normals is None else self.normals.astype(dtype)
        return self._replace(normals=normals)

    @classmethod
    def from_key(cls, key: Array, counts: Counts, dtype: Any, *shape: int) -> "Variates":
        """Draw them from JAX's generator, outside the engine. `shape` gives leading axes."""
        for_normals, for_words, for_keys = jax.random.split(key, 3)
        return cls(
            jax.random.normal(for_normals, (*shape, counts.normals), jnp.float32).astype(dtype),
            jax.random.bits(for_words, (*shape, counts.words), "u4") if counts.words else None,
            jax.random.split(for_keys, shape) if counts.keys else None,
        )


class Rng:
    """The random numbers of a row sampler or of a method. Each call gives new ones.

    The engine passes it to the functions of `SampledRows` and `MarkovRows`, and to `Method.step` as
    `now.rng`. Call it there or in a plain helper. Inside `jit`, `vmap` or a `lax` loop it raises
    `ValueError`.

    Args:
        variates: one row's random numbers, from the engine.
    """

    def __init__(self, variates: Variates) -> None:
        self._variates = variates
        self._used = Counts()
        self._trace_state = get_opaque_trace_state()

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
        # An odd number is never 0, and the minimum keeps float32 from rounding up to 1.
        odd = lax.bitcast_convert_type((self._take("words", shape) >> 1) | 1, jnp.int32)
        below_one = jnp.minimum(odd.astype(jnp.float32) * 2.0**-31, 1 - 2.0**-24)
        return below_one.astype(self._variates.normals.dtype)

    def exponential(self, shape: int | tuple[int, ...] = ()) -> Float[jax.Array, " *shape"]:
        """Draw exponential numbers with the mean 1.

        Args:
            shape: of the result. By default, one number.

        Returns:
            An array of that shape.
        """
        return -jnp.log(self.uniform(shape))

    def student_t(
        self, df: ScalarLike, shape: int | tuple[int, ...] = ()
    ) -> Float[jax.Array, " *shape"]:
        """Draw from Student's t, which is not scaled to a variance of 1.

        Args:
            df: the degrees of freedom, any number above 0. With 1 it is Cauchy's law.
            shape: of the result. By default, one number.

        Returns:
            An array of that shape.

        Raises:
            ValueError: if `df` is not a number above 0.
        """
        exponential = self.exponential(shape)
        df = inputs.as_scalar("rng.student_t's df", df, above=0).astype(exponential.dtype)
        # Bailey's polar method (1994). The radius is √(df (e²ˣ − 1)), and e²ˣ could overflow.
        x = exponential / df
        radius = jnp.exp(x) * jnp.sqrt(-df * jnp.expm1(-2 * x))
        return radius * jnp.cos(np.pi * self.uniform(shape))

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
            n = inputs.as_whole_number("rng.integers' n", n, 1, 2**31 - 1)
        word = self._take("words", shape)
        count = jnp.asarray(n).astype(jnp.uint32)
        # The result is the high word of word · n. A remainder would favour the first numbers.
        # The product is made from halves of 16 bits, as JAX may have no 64-bit integers.
        word_high, word_low = word >> 16, word & 0xFFFF
        n_high, n_low = count >> 16, count & 0xFFFF
        middle = word_high * n_low + ((word_low * n_low) >> 16)
        high = word_high * n_high + (middle >> 16)
        carry = (word_low * n_high + (middle & 0xFFFF)) >> 16
        return (high + carry).astype(jnp.int32)

    def choice(self, probabilities: VectorLike) -> Int[jax.Array, ""]:
        """Draw an index.

        Probabilities that are only known during the run are divided by their sum.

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
        # The index is the number of running totals that are below a uniform draw.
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
        number = self._reserve("keys", 1)
        return jax.random.fold_in(self._get_key(), number) if number else self._get_key()

    def _get_key(self) -> Key:
        assert self._variates.key is not None
        return self._variates.key

    def _take(self, kind: str, shape: Any) -> jax.Array:
        """Return the next "normals" or "words", in that shape."""
        sizes = shape if np.iterable(shape) else (shape,)
        shape = tuple(inputs.as_whole_number("a size given to rng", n, 1, 2**24) for n in sizes)
        count = prod(shape)
        return self._get_numbers(kind, self._reserve(kind, count), count).reshape(shape)

    def _get_numbers(self, kind: str, first: int, count: int) -> jax.Array:
        return getattr(self._variates, kind)[first : first + count]

    def _reserve(self, kind: str, count: int) -> int:
        """Mark `count` more of this kind as used, and return the position of the first."""
        if get_opaque_trace_state() != self._trace_state:
            raise ValueError(
                "rng is called inside jit, vmap or a lax loop, where it would repeat its numbers; "
                "draw them first, as rng.normal(shape), and pass them in"
            )
        first = getattr(self._used, kind)
        self._used = self._used._replace(**{kind: first + count})
        return first


class Counter(Rng):
    """An `Rng` that hands out zeros, to count what a sampler takes.

    It checks the probabilities that it is given, or keeps them if they are traced.
    """

    def __init__(self) -> None:
        super().__init__(Variates(jnp.zeros(0), jnp.zeros(0, jnp.uint32), None))
        self.probabilities: list[Array] = []

    @property
    def counts(self) -> Counts:
        """What has been taken so far."""
        return self._used

    def choice(self, probabilities: Any) -> jax.Array:
        index = super().choice(probabilities)
        if is_traced(probabilities):
            self.probabilities.append(jnp.asarray(probabilities))
        else:
            _check_probabilities(np.asarray(probabilities))
        return index

    def _get_key(self) -> Key:
        return make_fixed_key()

    def _get_numbers(self, kind: str, first: int, count: int) -> jax.Array:
        return jnp.zeros(count, getattr(self._variates, kind).dtype)


class _Served(eqx.Module):
    """A user's function of an `Rng`, which takes `Variates` too. Stored sweeps hold this name."""

    function: Callable

    def __call__(self, source: Variates | Rng, *state: PyTree) -> PyTree:
        rng = source if isinstance(source, Rng) else Rng(source)
        return self.function(rng, *state)


def wrap_sampler(name: str, function: Any) -> Callable:
    """Return a user's function of an `Rng` as a pure one of `Variates`, which can be pinned."""
    if isinstance(function, Function):  # It is wrapped already, as in `dataclasses.replace`.
        return function
    inputs.as_function(name, function)  # This refuses what cannot be called.
    return Function.from_callable(_Served(function))


def count_variates(name: str, function: Callable, *state: PyTree) -> Counts:
    """Return what a wrapped sampler takes, and check any table of probabilities that it reads."""
    counters = []

    def call(*state: PyTree) -> list[Array]:
        counter = Counter()  # An `Rng` must be made inside the trace that calls it.
        counters.append(counter)
        run_python(function, counter, *state)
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
            "normal, uniform, exponential, student_t, integers, choice and key"
        ) from error
    for output in trace.jaxpr.outvars:
        table = _find_table(trace, output)
        if table is not None:
            _check_probabilities(np.asarray(table))
    return counters[0].counts


def _find_table(trace: Any, vector: Any) -> Array | None:
    """Return the constant of which a traced vector is a row, as in `table[state]`, or None."""
    sources = {out: equation for equation in trace.jaxpr.eqns for out in equation.outvars}
    length = vector.aval.shape[-1:]
    # Follow the vector back, for as long as each operation only copies whole rows.
    while not isinstance(vector, Literal) and vector in sources:
        equation = sources[vector]
        vector = equation.invars[0]
        slice_sizes = tuple(equation.params.get("slice_sizes", length))
        is_whole_row = slice_sizes[-1:] == vector.aval.shape[-1:] == length
        if equation.primitive.name not in _COPIES or not is_whole_row:
            return None
    constants = dict(zip(trace.jaxpr.constvars, trace.consts, strict=True))
    table = vector.val if isinstance(vector, Literal) else constants.get(vector)
    return None if is_traced(table) else table


def _check_probabilities(table: np.ndarray) -> None:
    """Refuse a vector, or a table of them, that has a negative entry or does not sum to 1."""
    is_right = (abs(table.sum(axis=-1) - 1) <= _SUM_TOLERANCE) & (table >= 0).all(axis=-1)
    if is_right.all():
        return
    index = np.argwhere(~is_right)[0]
    row = table[*index]
    fault = f"include {row.min():.6g}" if row.min() < 0 else f"sum to {row.sum():.6g}"
    where = f" in row {index.tolist()} of their table" if table.ndim > 1 else ""
    raise ValueError(
        f"rng.choice gets probabilities that {fault}{where}; "
        "give numbers of at least 0 that sum to 1"
    )
