"""Remember costly results for equal arguments, such as one objective's in many cells of a sweep."""

from collections.abc import Callable, Hashable
from functools import wraps
from hashlib import sha256
from typing import Any

import jax
import numpy as np

from .arrays import PyTree, default_dtype
from .functions import codes_of
from .jax_internals import trace_context, under_transformation
from .tracing import make_cache


def structure_of(tree: PyTree) -> Hashable:
    """A key that is equal for two trees if one compiled program serves both."""
    leaves, structure = jax.tree.flatten(tree)
    shapes = tuple(map(_shape_and_dtype, leaves))
    return structure, shapes, tuple(codes_of(tree))  # The structure's hash leaves out the code.


def _shape_and_dtype(leaf: Any) -> tuple:
    if hasattr(leaf, "dtype"):
        return leaf.shape, leaf.dtype
    return (), np.result_type(leaf)


def cached(function: Callable) -> Callable:
    """For a pure function of pytrees. A traced call passes through."""
    remember = _make_memory(size=32)

    @wraps(function)
    def wrapped(*arguments: PyTree) -> Any:
        if under_transformation():
            return function(*arguments)
        contents = (sha256(np.ascontiguousarray(x)).digest() for x in jax.tree.leaves(arguments))
        key = structure_of(arguments), default_dtype(), *contents
        return remember(key, lambda: function(*arguments))

    return wrapped


def cached_by_structure(function: Callable) -> Callable:
    """For a function of its pytrees' structure, of hashable keywords and of JAX's settings.

    An argument with a `signature`, such as a `Stack`, is known by that.
    """
    remember = _make_memory(size=128)

    @wraps(function)
    def wrapped(*trees: PyTree, **settings: Hashable) -> Any:
        structures = [getattr(tree, "signature", None) or structure_of(tree) for tree in trees]
        key = *structures, trace_context(), *settings.items()
        return remember(key, lambda: function(*trees, **settings))

    return wrapped


def _make_memory(size: int) -> Callable[[Hashable, Callable], Any]:
    """A function of (key, compute) that computes once for each of the latest keys."""
    find_slot: Callable[[Hashable], list] = make_cache(lambda key: [], size)

    def remember(key: Hashable, compute: Callable) -> Any:
        slot = find_slot(key)
        if not slot:
            slot.append(compute())
        return slot[0]

    return remember


class Sharing:
    """Makes equal arrays one object, so that a data set is held once and not in every cell."""

    def __init__(self) -> None:
        self._by_content: dict[Hashable, np.ndarray] = {}
        self._ids: set[int] = set()

    def __call__(self, tree: PyTree) -> PyTree:
        return jax.tree.map(self._share, tree)

    def _share(self, leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray) or id(leaf) in self._ids:
            return leaf
        content = leaf.tobytes() if leaf.size < 64 else sha256(np.ascontiguousarray(leaf)).digest()
        shared = self._by_content.setdefault((leaf.shape, leaf.dtype, content), leaf)
        self._ids.add(id(shared))
        return shared
