"""The precision of a computation."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .arrays import Tree, namespace
from .unstable import under_transformation

FLOAT64 = np.dtype(np.float64)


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
    if under_transformation() or jax.default_backend() == "cpu":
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
    """Warn once. JAX has started its platforms by now, so the CPU cannot be added."""
    warnings.warn(
        f"JAX_PLATFORMS is {platforms!r}, which hides the CPU, so fits, the theory and the search "
        f"for θ* run on the accelerator, far more slowly; set JAX_PLATFORMS={platforms},cpu",
        RuntimeWarning,
        stacklevel=1,
    )


def cast(tree: Tree, dtype: np.dtype) -> Tree:
    """Convert every floating-point leaf to `dtype`."""

    def convert(leaf: Any) -> Any:
        inexact = isinstance(leaf, float) or eqx.is_inexact_array(leaf)
        # A copy, as JAX remembers a NumPy array at the precision in which it first met it.
        return namespace(leaf).array(leaf, dtype) if inexact else leaf

    return jax.tree.map(convert, tree)
