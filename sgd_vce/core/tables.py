"""Keep caches from holding on to the large arrays, or tables, that users' functions read.

A table is part of its function's trace, and so of the key and the program of every cache that the
function has passed through. JAX cannot drop single entries, so the package's caches are all emptied
whenever enough new tables have come. JAX also remembers what it has traced a plain function with,
so give `eval_shape` and `make_jaxpr` a new `partial` or closure.
"""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import jax

from .unstable import forget_arguments, register_cache

_SMALLEST_TABLE, _BUDGET = 2**12, 2**23  # bytes

JITTED: Any = type(jax.jit(lambda: None))


class Table:
    """Stands for one table. Each trace that reads the table holds it."""


_tables: WeakValueDictionary[bytes, Table] = WeakValueDictionary()
_caches: list[Any] = []
_new_bytes = 0


def make_cache(function: Callable, size: int) -> Callable:
    """`function` with an LRU cache, which is emptied here and by `jax.clear_caches`."""
    cache = lru_cache(maxsize=size)(function)
    _caches.append(cache)
    register_cache(cache)
    return cache


def count_table(digest: bytes, size: int) -> Table | None:
    """Count an array of `size` bytes, unless it is small or some trace holds it already."""
    global _new_bytes
    if size < _SMALLEST_TABLE:
        return None
    table = _tables.get(digest)
    if table is None:
        table = _tables[digest] = Table()
        _new_bytes += size
    if _new_bytes > _BUDGET:
        _new_bytes = 0
        _empty_caches()
    return table


def _empty_caches() -> None:
    """The user's own compiled functions stay."""
    forget_arguments()
    for cache in _caches:
        cache.cache_clear()
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("sgd_vce.")]
    for module in modules:
        for value in list(vars(module).values()):
            function: Any = (
                value if isinstance(value, JITTED) else getattr(value, "__wrapped__", None)
            )
            if isinstance(function, JITTED):
                function.clear_cache()
