"""Turn what a user passes into the leaves of a model, or say what is wrong with it.

A check takes the argument's name first, for its message. A traced value is checked only for its
shape. The last few functions go the other way, and format numbers for people and for programs.
"""

import json
import math
import reprlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .arrays import Array, is_traced
from .functions import ANY_SIZE, Function, Overridable, pin
from .host import measure_free_memory
from .jax_internals import is_call_traced

# Relative slack for a matrix that was computed in float32, or typed to seven digits.
ROUNDING = 1e-6
MAX_STEPS = 2**31
_ALWAYS_FITS = 2**24  # bytes
_RANK_NAMES = ("a number", "a vector", "a matrix")


class Size(NamedTuple):
    """One argument's claim about a dimension of the problem."""

    dimension: str
    value: int
    source: str


class Component(Overridable):
    """A part of a problem: a pytree whose numbers are its leaves."""

    def sizes(self) -> list[Size]:
        """Return what this part's arguments say about the problem's dimensions."""
        return []

    def _rehearse(self, t: jax.Array, theta: jax.Array, eps: jax.Array) -> None:
        """Call all that may be a user's code, as a run would, so that a `Problem` can pin it."""
        self._rehearse_times(t)

    def _rehearse_times(self, t: jax.Array) -> None:
        """Call the functions of time, which can be pinned before any size is known."""

    def _pin_times(self) -> None:
        """Pin the functions of time in place. A part that has some calls it in `__check_init__`."""
        copy = pin(self, lambda part, dtype: part._rehearse_times(jnp.ones((), dtype)), ANY_SIZE)
        vars(self).update(vars(copy))


def derived_field(**options: Any) -> Any:
    """Return a static field that follows from the others, and so is no part of a description."""
    return eqx.field(static=True, repr=False, metadata={"derived": True}, **options)


def list_sizes(name: str, array: Array | None, dimensions: str) -> list[Size]:
    """Return what an array's axes say about `dimensions`. A scalar fits any size."""
    shape = () if array is None else array.shape
    source = f"{name} has shape {shape}"
    return [Size(letter, n, source) for letter, n in zip(dimensions, shape, strict=False)]


def find_common_size(sizes: Iterable[Size], dimension: str, default: int) -> int:
    """Return the size that all claims give a dimension, or `default` if there is no claim."""
    claims = [size for size in sizes if size.dimension == dimension]
    for claim in claims:
        if claim.value != claims[0].value:
            raise ValueError(
                f"{claim.source}, but {claims[0].source}; "
                f"make them agree on the dimension {dimension}"
            )
    return claims[0].value if claims else default


def abridge(value: Any) -> str:
    """Return a value as it fits in a one-line message."""
    return reprlib.repr(value.tolist() if isinstance(value, np.ndarray | np.generic) else value)


def as_numbers(name: str, value: Any, *ranks: int) -> Array:
    """Return a finite array of one of the given ranks."""
    expected = " or ".join(_RANK_NAMES[rank] for rank in ranks)
    if isinstance(value, bool):
        raise ValueError(f"{name} is {value}; give {expected}")
    if is_traced(value):
        array: Array = jnp.asarray(value) * 1.0  # Integers become floats.
    else:
        try:
            array = np.asarray(value).astype(np.float64, casting="same_kind")
        except (TypeError, ValueError):
            if any(isinstance(leaf, str) for leaf in jax.tree.leaves(value)):
                expected += ", without quotes"
            elif 2 in ranks:
                expected += ", with rows of equal length"
            raise ValueError(f"{name} is {abridge(value)}; give {expected}") from None
        if not np.isfinite(array).all():
            raise ValueError(f"{name} is {abridge(array)}; replace NaN and inf with finite numbers")
    if array.ndim not in ranks or array.size == 0:
        raise ValueError(f"{name} has shape {array.shape}; give {expected}")
    return array


def as_optional_vector(name: str, value: Any) -> Array | None:
    return None if value is None else as_numbers(name, value, 0, 1)


def as_scalar(name: str, value: Any, *, above: float = -np.inf, least: float = -np.inf) -> Array:
    number = as_numbers(name, value, 0)
    if not is_traced(number) and not (number > above and number >= least):
        bound = f"above {above:g}" if above >= least else f"of at least {least:g}"
        raise ValueError(f"{name} is {number:g}; give a number {bound}")
    return number


def as_symmetric(name: str, value: Any) -> Array:
    """Return a number or a symmetric matrix."""
    matrix = as_numbers(name, value, 0, 2)
    if matrix.shape != matrix.shape[::-1]:
        raise ValueError(f"{name} has shape {matrix.shape}; give a number or a square matrix")
    if matrix.ndim and not is_traced(matrix):
        # The slack follows each entry's row and column, so the coordinates' units do not matter.
        diagonal = np.sqrt(abs(np.diag(matrix)))
        scale = np.maximum(np.outer(diagonal, diagonal), np.abs(matrix))
        unequal = np.argwhere(abs(matrix - matrix.T) > ROUNDING * scale)
        if len(unequal):
            i, j = unequal[0]
            raise ValueError(
                f"{name} is not symmetric: {name}[{i}][{j}] is {matrix[i, j]:.8g} and "
                f"{name}[{j}][{i}] is {matrix[j, i]:.8g}; make them equal"
            )
    return (matrix + matrix.T) / 2


def as_whole_number(name: str, value: Any, least: int, most: int) -> int:
    """Return an integer in a range. A float such as 1e6 counts if it is whole."""
    if type(value) is int and least <= value <= most:  # the usual case, taken quickly
        return value
    if is_traced(value):
        raise ValueError(f"{name} is traced, but it sets a size; pass it as a static argument")
    number = np.asarray(value).item() if eqx.is_array(value) and value.ndim == 0 else value
    if type(number) not in (int, float) or not least <= number <= most or number % 1:
        raise ValueError(f"{name} is {abridge(value)}; give a whole number from {least} to {most}")
    return int(number)


def is_share(value: Any) -> bool:
    """Whether the value is a known number strictly between 0 and 1."""
    if isinstance(value, int | float):
        return 0 < value < 1
    is_known = eqx.is_array(value) and not is_traced(value) and value.ndim == 0
    return is_known and value.dtype.kind == "f" and 0 < value.item() < 1


def as_burn_in(value: Any, steps: int) -> int:
    """Return a burn-in as a number of steps. A share of the horizon `steps` is rounded down."""
    if is_share(value):
        product = float(str(value)) * steps  # The text of a float32 is what the user typed.
        # In floats, 0.29 · 100 falls just short of 29.
        is_whole = math.isclose(product, round(product), rel_tol=2**-51)
        return min(round(product) if is_whole else math.floor(product), steps - 1)
    try:
        return as_whole_number("burn_in", value, 0, steps - 1)
    except ValueError as error:
        if is_traced(value):
            raise
        raise ValueError(f"{error}, or a share of the horizon between 0 and 1") from None


def check_parts(owner: Any, *expected: tuple[str, type, str]) -> None:
    """Refuse a part of the wrong class. Each entry is a field, its class and an example."""
    for name, kind, example in expected:
        value = getattr(owner, name)
        if not isinstance(value, kind):
            raise ValueError(f"{name} is {abridge(value)}; give one such as {example}")


def as_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} is {abridge(value)}; give true or false")
    return value


def as_function(name: str, value: Any) -> Callable:
    """Return a callable as a pytree, for its owner to pin. Its numbers, if any, stay leaves."""
    if not callable(value):
        raise ValueError(f"{name} is {abridge(value)}; give a function")
    return Function.from_callable(value)


def as_optional_function(name: str, value: Any) -> Callable | None:
    return None if value is None else as_function(name, value)


def as_result(name: str, value: Any, dtype: Any) -> jax.Array:
    """Return the result of a user's function, as an array."""
    try:
        return jnp.asarray(value, dtype)
    except (TypeError, ValueError):
        kind = type(value).__name__
        raise ValueError(f"{name} returns a {kind}; make it return one number or array") from None


def check_output(name: str, output: Any, *shapes: tuple[int, ...]) -> None:
    """Refuse the result of a user's function if it has none of the given shapes."""
    if output.shape not in shapes:
        expected = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ValueError(f"{name} returns shape {output.shape}; make it return shape {expected}")


def catch_error(call: Callable) -> Exception | None:
    """Return what a user's code raises when it is traced, if anything."""
    try:
        with np.errstate(all="ignore"):
            jax.eval_shape(call)
    except Exception as error:
        return error
    return None


def check_memory(needed: int, cause: str, remedy: str) -> None:
    """Refuse work that would not fit on the host, or on the device if it is traced."""
    if needed < _ALWAYS_FITS:  # Reading the limits takes longer than a small run.
        return
    available = measure_free_memory()
    if is_call_traced():
        device = jax.local_devices()[0].memory_stats() or {}  # A CPU gives None.
        available = device.get("bytes_limit", available)
    if needed > available:
        raise ValueError(
            f"{cause}, which needs about {needed / 1e9:.3g} GB of memory, and "
            f"{available / 1e9:.3g} GB is free; {remedy}"
        )


# Formatting numbers


def format_with_error(value: float, se: float, plain: bool = False) -> str:
    """Return a value and its standard error, both rounded to the error's second digit.

    With `plain` there is never a power of ten, which does not suit a share.
    """
    if not math.isfinite(value):
        return "n/a"
    if not 0 < se < math.inf:
        return f"{value:.6g} ± {'0' if se == 0 else 'n/a'}"
    exponent = math.floor(math.log10(max(abs(value), se)))
    if plain or -3 < exponent < 5:  # Such a number reads better with no power of ten.
        exponent = 0
    value, se = value / 10**exponent, se / 10**exponent
    # The places are negative if the error is 100 or more. The format's z turns -0 into 0.
    places = min(1 - math.floor(math.log10(se)), 9)
    pair = " ± ".join(f"{round(float(x), places):z.{max(places, 0)}f}" for x in (value, se))
    return f"({pair})e{exponent}" if exponent else pair


def format_number(value: float | None, digits: int = 4) -> str:
    return "" if value is None or math.isnan(value) else f"{value:.{digits}g}"


def format_json(document: dict[str, Any]) -> str:
    """Return the document as strict JSON, in which NaN and inf are null."""
    return json.dumps(_as_json_value(document), allow_nan=False)


def _as_json_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_json_value(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json_value(entry) for entry in value]
    if isinstance(value, float | np.number | np.bool | np.ndarray):
        return np.where(np.isfinite(np.asarray(value)), value, np.array(None)).tolist()
    return value
