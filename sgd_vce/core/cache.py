"""Remember costly results for equal arguments, such as one objective's in many cells of a sweep."""

from collections.abc import Callable, Hashable
from functools import lru_cache, wraps
from hashlib import sha256
from typing import Any

import jax
import numpy as np

from .arrays import PyTree
from .dtypes import default_dtype
from .identity import codes_of, origins_of
from .unstable import trace_context, under_transformation


def structure_of(tree: PyTree) -> Hashable:
    """Trees can be stepped together if this is equal.

    Two function objects that compute the same share a compiled program, but are kept apart here:
    the blocks of a stored sweep were cut that way.
    """
    return _program_of(tree), origins_of(tree)


def _program_of(tree: PyTree) -> Hashable:
    """What decides whether a compiled program fits."""
    leaves, structure = jax.tree.flatten(tree)
    shapes = ((np.shape(leaf), np.result_type(leaf)) for leaf in leaves)
    return structure, *codes_of(tree), *shapes  # The structure's hash leaves out the code.


def cached(function: Callable) -> Callable:
    """For a pure function of pytrees. A traced call passes through."""

    @lru_cache(maxsize=32)
    def slot(key: Hashable) -> list:
        return []

    @wraps(function)
    def wrapped(*arguments: PyTree) -> Any:
        if under_transformation():
            return function(*arguments)
        contents = (sha256(np.ascontiguousarray(x)).digest() for x in jax.tree.leaves(arguments))
        if not (kept := slot((_program_of(arguments), default_dtype(), *contents))):
            kept.append(function(*arguments))
        return kept[0]

    return wrapped


def cached_by_structure(function: Callable) -> Callable:
    """For a function of its pytrees' structure, of hashable keywords and of JAX's settings."""
    slot: Callable[[Hashable], list] = lru_cache(maxsize=128)(lambda key: [])

    @wraps(function)
    def wrapped(*trees: PyTree, **settings: Hashable) -> Any:
        if not (kept := slot((_program_of(trees), trace_context(), *settings.items()))):
            kept.append(function(*trees, **settings))
        return kept[0]

    return wrapped


class Sharing:
    """Makes equal arrays one object, so that a data set is held once and not in every cell."""

    def __init__(self) -> None:
        self.firsts: dict[Hashable, PyTree] = {}

    def __call__(self, tree: PyTree) -> PyTree:
        first = self.firsts.setdefault(structure_of(tree), tree)
        return jax.tree.map(lambda a, b: a if a is b or np.array_equal(a, b) else b, first, tree)
