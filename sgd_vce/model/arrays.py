"""Array helpers shared by the model, the engine and the theory."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

# Concrete numbers stay NumPy float64 until a computation casts them, so 0.6 is never frozen at
# float32 precision and building a problem compiles nothing.
Array: TypeAlias = Any  # np.ndarray | jax.Array
PyTree: TypeAlias = Any
Tree = TypeVar("Tree")

_LARGEST_UNROLLED_PRODUCT = 8


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def under_transformation() -> bool:
    """Whether the caller is inside `jit`, `vmap` or `grad`.

    Looking at the arguments is not enough: a user's function may close over a traced value.
    """
    here = get_opaque_trace_state()
    with jax.core.eval_context():
        return here != get_opaque_trace_state()


def namespace(tree: PyTree) -> ModuleType:
    """`jax.numpy` for traced values; else NumPy, which has float64 whatever JAX's setting."""
    return jnp if is_traced(tree) else np


def default_dtype() -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


@contextmanager
def precision(dtype: np.dtype) -> Iterator[None]:
    """Make `dtype` available, and keep accelerators from rounding matrix products below it."""
    x64 = dtype == np.float64 or default_dtype() == np.float64
    with jax.enable_x64(x64), jax.default_matmul_precision("highest"):
        yield


@contextmanager
def on_host() -> Iterator[None]:
    """Compute on the CPU. An accelerator is slow at long, small recursions, and at float64."""
    platforms = jax.config.jax_platforms
    stays = under_transformation() or jax.default_backend() == "cpu"
    with (
        nullcontext()
        if stays or (platforms and "cpu" not in platforms)
        else jax.default_device("cpu")
    ):
        yield


def cast(tree: Tree, dtype: np.dtype) -> Tree:
    """Convert every floating-point leaf to `dtype`."""

    def convert(leaf: Any) -> Any:
        inexact = isinstance(leaf, float) or eqx.is_inexact_array(leaf)
        # A copy, as JAX remembers a NumPy array at the precision in which it first met it.
        return namespace(leaf).array(leaf, dtype) if inexact else leaf

    return jax.tree.map(convert, tree)


def to_numpy(tree: Tree) -> Tree:
    return jax.tree.map(np.asarray, tree)


def as_matrix(matrix: Array, rows: int, columns: int) -> Array:
    """Expand a scalar to that multiple of the identity."""
    return matrix * np.eye(rows, columns, dtype=matrix.dtype) if matrix.ndim == 0 else matrix


def matvec(matrix: Array, vector: Array) -> Array:
    """matrix @ vector, where a scalar stands for that multiple of the identity."""
    if matrix.ndim == 0:
        return matrix * vector
    if max(matrix.shape) > _LARGEST_UNROLLED_PRODUCT:
        return matrix @ vector
    # Multiply-adds fuse with the code around them; a library call does not.
    first, *rest = (matrix[:, j] * vector[j] for j in range(len(vector)))
    return sum(rest, first)


class Printed(eqx.Module):
    """A module that prints its numbers, and not only their shapes."""

    def __repr__(self) -> str:
        return eqx.tree_pformat(self, short_arrays=False)


class Sum(NamedTuple):
    """A running sum that keeps what rounding drops (Kahan's method)."""

    value: Array
    lost: Array

    @classmethod
    def of(cls, value: Array) -> "Sum":
        return cls(value, jnp.zeros_like(value))

    def add(self, term: Array) -> "Sum":
        term = term + self.lost
        value = self.value + term
        return Sum(value, term - (value - self.value))

    def distance_to(self, x: Array) -> Array:
        return (x - self.value) - self.lost
