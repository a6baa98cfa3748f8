"""Remember costly results for equal arguments, such as one objective's in many cells of a sweep.

Pytrees have no hash, so the decorators here make a key from them. Like every cache that may hold a
user's traces, they store their results through `tracing.make_cache`.
"""

from collections.abc import Callable, Hashable
from functools import wraps
from hashlib import sha256
from typing import Any

import jax
import numpy as np

from .arrays import PyTree, get_default_dtype
from .functions import find_codes
from .jax_internals import is_call_traced, trace_context
from .tracing import make_cache


def cache_by_value(function: Callable) -> Callable:
    """Cache a pure function of pytrees by their numbers. A traced call passes through."""
    find_slot = _make_slots(size=32)

    @wraps(function)
    def call(*trees: PyTree) -> Any:
        if is_call_traced():
            return function(*trees)
        digests = map(_hash, jax.tree.leaves(trees))
        slot = find_slot(describe_structure(trees), get_default_dtype(), *digests)
        if not slot:
            slot.append(function(*trees))
        return slot[0]

    return call


def cache_by_structure(function: Callable) -> Callable:
    """Cache a function of its pytrees' structure, of hashable keywords and of JAX's settings.

    An argument with a `signature`, such as a `Stack`, is known by that.
    """
    find_slot = _make_slots(size=128)

    @wraps(function)
    def call(*trees: PyTree, **settings: Hashable) -> Any:
        structures = [
            getattr(tree, "signature", None) or describe_structure(tree) for tree in trees
        ]
        slot = find_slot(*structures, trace_context(), *settings.items())
        if not slot:
            slot.append(function(*trees, **settings))
        return slot[0]

    return call


def _make_slots(size: int) -> Callable:
    """Return a function that gives one list for each recent key, in which to keep a result."""
    # An LRU cache of the function itself would keep its arguments alive, and those may be large.
    return make_cache(lambda *key: [], size)


def describe_structure(tree: PyTree) -> Hashable:
    """Return a key that is equal for two trees if one compiled program serves both."""
    leaves, structure = jax.tree.flatten(tree)
    shapes = tuple(map(_get_shape_and_dtype, leaves))
    return structure, shapes, tuple(find_codes(tree))  # The structure's hash leaves out the code.


def _get_shape_and_dtype(leaf: Any) -> tuple:
    if hasattr(leaf, "dtype"):
        return leaf.shape, leaf.dtype
    return (), np.result_type(leaf)


def _hash(leaf: Any) -> bytes:
    return sha256(np.ascontiguousarray(leaf)).digest()


class Sharing:
    """A function of trees that makes their equal arrays one object, so that data is held once."""

    def __init__(self) -> None:
        self._by_content: dict[Hashable, np.ndarray] = {}
        self._ids: set[int] = set()  # of the shared arrays, which need not be hashed again

    def __call__(self, tree: PyTree) -> PyTree:
        return jax.tree.map(self._share, tree)

    def _share(self, leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray) or id(leaf) in self._ids:
            return leaf
        content = leaf.tobytes() if leaf.size < 64 else _hash(leaf)
        shared = self._by_content.setdefault((leaf.shape, leaf.dtype, content), leaf)
        self._ids.add(id(shared))
        return shared
