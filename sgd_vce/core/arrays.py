"""Array types, small helpers for arrays and pytrees, and the precision of a computation.

Concrete numbers stay NumPy float64 until a computation casts them. So 0.6 is never frozen at
float32 precision, and building a problem compiles nothing.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Real, Shaped
from jaxtyping import PyTree as PyTree

from .jax_internals import Tracer, is_call_traced

Array: TypeAlias = jax.Array | np.ndarray
Number: TypeAlias = Array | float  # where a Python number will do too
Tree = TypeVar("Tree")

# The array types of public signatures. They document shapes, and are never checked at run time.
# p is the size of θ, and q that of ε. A name that ends in "Like" also takes numbers and lists.
NDArray: TypeAlias = np.ndarray | jax.Array

# What a user's method receives or returns on one path.
Scalar: TypeAlias = Float[jax.Array, ""]
Vector: TypeAlias = Float[jax.Array, " p"]

ScalarLike: TypeAlias = float | Real[NDArray, ""]
VectorLike: TypeAlias = float | Sequence[float] | Real[NDArray, " #entries"]
MatrixLike: TypeAlias = float | Sequence[Sequence[float]] | Real[NDArray, "#rows #columns"]
# One time or several. A float, such as 1e9, must be a whole number.
Times: TypeAlias = float | Sequence[float] | Real[NDArray, " *times"]
# From `jax.random.key`, or the two words from `jax.random.PRNGKey`.
Key: TypeAlias = Shaped[NDArray, " *words"]
# An array or a table, a dict of columns, a tuple such as (X, y), or an iterator of such chunks.
Data: TypeAlias = Shaped[NDArray, "rows ..."] | Mapping | tuple | Iterable

FLOAT64 = np.dtype(np.float64)
_LARGEST_UNROLLED_PRODUCT = 8


def is_traced(tree: PyTree) -> bool:
    if type(tree) is np.ndarray:  # the usual case, on the path of every call
        return False
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def get_namespace(tree: PyTree) -> ModuleType:
    """Return `jax.numpy` for traced values, or else NumPy, which always has float64."""
    return jnp if is_traced(tree) else np


def to_numpy(tree: Tree) -> Tree:
    return jax.tree.map(np.asarray, tree)


def jit_if_on_device(function: Callable, static: tuple[int, ...] = ()) -> Callable:
    """Return a function that is jitted if its first argument is a JAX array, and else runs as is.

    On the host it then runs in NumPy, where a new shape compiles nothing.
    """
    jitted = jax.jit(function, static_argnums=static)

    @wraps(function)
    def call(first: PyTree, *others: PyTree) -> PyTree:
        on_device = isinstance(jax.tree.leaves(first)[0], jax.Array)
        return (jitted if on_device else function)(first, *others)

    return call


def count_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def align_with_rows(values: Number, array: Array) -> Array:
    """Reshape one value for each row of the array, or one for all, to broadcast with it."""
    return get_namespace(values).asarray(values).reshape((-1,) + (1,) * (array.ndim - 1))


def make_unrelated(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return fixed weights from 1 to 2, under which no simple pattern of terms cancels."""
    return np.random.default_rng(0).uniform(1, 2, shape).astype(dtype)


def as_matrix(matrix: Array, rows: int, columns: int) -> Array:
    """Expand a scalar to that multiple of the identity."""
    return matrix * np.eye(rows, columns, dtype=matrix.dtype) if matrix.ndim == 0 else matrix


def matvec(matrix: Array, vector: Array) -> Array:
    """Return matrix @ vector, where a scalar stands for that multiple of the identity."""
    if matrix.ndim == 0:
        return matrix * vector
    if max(matrix.shape) > _LARGEST_UNROLLED_PRODUCT:
        return matrix @ vector
    # Multiply-adds fuse with the code around them; a library call does not.
    first, *rest = (matrix[:, j] * vector[j] for j in range(len(vector)))
    return sum(rest, first)


def copy_with(module: Tree, /, **changes: Any) -> Tree:
    """Return a shallow copy with new fields. Unlike `dataclasses.replace`, it runs no checks."""
    duplicate = object.__new__(type(module))
    vars(duplicate).update(vars(module), **changes)
    return duplicate


class Module(eqx.Module):
    """An equinox module whose methods are Python's own.

    Equinox builds a pytree for each method that is looked up, which takes longer than most of the
    methods do.
    """

    __getattribute__ = object.__getattribute__


class Printed(Module):
    """A module that prints its numbers, and not only their shapes."""

    def __repr__(self) -> str:
        return eqx.tree_pformat(self, short_arrays=False)


# Precision and device


def get_default_dtype() -> np.dtype:
    """Return float64 if JAX's x64 setting is on, or else float32."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


@contextmanager
def use_precision(dtype: np.dtype) -> Iterator[None]:
    """Make `dtype` available, and keep accelerators from rounding matrix products below it."""
    # A user's x64 is never switched off.
    x64 = dtype == np.float64 or get_default_dtype() == np.float64
    with jax.enable_x64(x64), jax.default_matmul_precision("highest"):
        yield


@contextmanager
def on_host() -> Iterator[None]:
    """Compute on the CPU. An accelerator is slow at long, small recursions, and at float64."""
    if is_call_traced() or jax.default_backend() == "cpu":
        yield
        return
    platforms = jax.config.jax_platforms
    if platforms and "cpu" not in platforms:
        _warn_of_hidden_cpu(platforms)
        yield
        return
    with jax.default_device("cpu"):
        yield


@cache
def _warn_of_hidden_cpu(platforms: str) -> None:
    # The cache makes it warn once. JAX has started its platforms by now, so none can be added.
    warnings.warn(
        f"JAX_PLATFORMS is {platforms!r}, which hides the CPU, so fits, the theory and the search "
        f"for θ* run on the accelerator, far more slowly; set JAX_PLATFORMS={platforms},cpu",
        RuntimeWarning,
        stacklevel=1,
    )


def cast(tree: Tree, dtype: np.dtype) -> Tree:
    """Convert every floating-point leaf to `dtype`."""

    def convert(leaf: Any) -> Any:
        is_float = isinstance(leaf, float) or eqx.is_inexact_array(leaf)
        # A copy, as JAX remembers a NumPy array at the precision in which it first met it.
        return get_namespace(leaf).array(leaf, dtype) if is_float else leaf

    return jax.tree.map(convert, tree)
