"""Cut the paths into tiles that fit a cache, and join them again."""

from collections.abc import Callable
from functools import partial, wraps
from math import ceil
from typing import NamedTuple

import jax
import numpy as np

from ..core.arrays import Array, PyTree, namespace, size_in_bytes
from ..core.cache import cached_by_structure
from ..core.dtypes import precision
from ..core.unstable import equations_of
from .loop import blank_log, start_paths
from .placement import Placement
from .records import SaveAt
from .state import Dynamics, Paths

# A CPU tile's state, with the noise of a block, should stay in the L2 cache.
_CPU_TILE_BYTES, _CPU_LEAST_LARGEST_TILE = 96 * 2**10, 256
_CPU_WIDE_STATE_BYTES = 2**14  # A path that carries matrices is slowed by memory, not by overhead.
_ACCELERATOR_TILE_BYTES = 2**30
_STATES_WITH_NOISE = 16  # what an accelerator's scan holds for a path, as a multiple of its state
# A tile's fixed costs equal the work on this many more bytes of paths.
_CPU_OVERHEAD_BYTES, _ACCELERATOR_OVERHEAD_BYTES = 2**13, 2**21
_SIMD_PATHS = 16


class Footprint(NamedTuple):
    """The bytes that one path takes, and those of the log."""

    state: int
    scratch: int  # the gradient's largest intermediate, such as one number for each row of data
    log: int

    @classmethod
    def of(cls, dynamics: Dynamics, save_at: SaveAt, room: int) -> "Footprint":
        """It traces the user's functions, and so refuses bad ones before any compiling."""
        with precision(dynamics.dtype):
            return _footprint(dynamics, save_at, room=room)

    def times(self, cells: int) -> "Footprint":
        return Footprint(*(cells * size for size in self))


@cached_by_structure
def _footprint(dynamics: Dynamics, save_at: SaveAt, *, room: int) -> Footprint:
    path = one_path(dynamics, room)
    log = blank_log.eval_shape(dynamics, save_at, path)
    equations = equations_of(_gradient.trace(dynamics).jaxpr.jaxpr)
    sizes = [getattr(out.aval, "size", 0) for each in equations for out in each.outvars]
    scratch = max(sizes, default=0) * dynamics.dtype.itemsize
    return Footprint(size_in_bytes(path), scratch, size_in_bytes(log))


def one_path(dynamics: Dynamics, room: int) -> Paths:
    """The shapes of a tile of one path."""
    return start_paths.eval_shape(dynamics, np.zeros(1, np.uint32), np.uint32(0), room)


@jax.jit
def _gradient(dynamics: Dynamics) -> Array:
    return dynamics.oracle.widest_work(dynamics.minimizer)


def largest_tile(path: Footprint, placement: Placement) -> int:
    if not placement.accelerated:
        least = _CPU_LEAST_LARGEST_TILE // (2 if path.state > _CPU_WIDE_STATE_BYTES else 1)
        return max(_CPU_TILE_BYTES // path.state, least)
    budget = min(placement.device_bytes // 16, _ACCELERATOR_TILE_BYTES)
    return max(budget // (_STATES_WITH_NOISE * path.state + path.scratch), 1)


def even_tile(path: Footprint, count: int, placement: Placement) -> int:
    """The size that cuts the paths into the fewest tiles, of near-equal size."""
    tiles = ceil(count / largest_tile(path, placement))
    return min(_SIMD_PATHS * ceil(count / (tiles * _SIMD_PATHS)), count)


def standard_tile(path: Footprint, count: int, placement: Placement) -> int:
    """The quickest of a few sizes, so that most new path counts meet a compiled program."""
    fixed = _ACCELERATOR_OVERHEAD_BYTES if placement.accelerated else _CPU_OVERHEAD_BYTES
    overhead = max(fixed / (path.state + path.scratch), _SIMD_PATHS)
    largest = largest_tile(path, placement).bit_length() - 1
    sizes = [2**k for k in range(largest, 0, -2)] + [1]
    return min(sizes, key=lambda size: ceil(count / (size * placement.workers)) * (size + overhead))


def where_it_lies(function: Callable, static: tuple[int, ...] = ()) -> Callable:
    """Run in NumPy if the first argument is on the host, as a new shape then compiles nothing."""
    jitted = jax.jit(function, static_argnums=static)

    @wraps(function)
    def call(first: PyTree, *others: PyTree) -> PyTree:
        on_device = isinstance(jax.tree.leaves(first)[0], jax.Array)
        return (jitted if on_device else function)(first, *others)

    return call


@partial(where_it_lies, static=(2,))
def tile_of(paths: Paths, first: Array, size: int) -> Paths:
    """Past the last path, a tile repeats it. The repeats are left out of the statistics."""
    chosen = first + namespace(paths).arange(size)
    return jax.tree.map(lambda x: x.take(chosen, -1, mode="clip"), paths)


@partial(where_it_lies, static=(1,))
def joined(tiles: list[Paths], count: int) -> Paths:
    xp = namespace(tiles)
    return jax.tree.map(lambda *parts: xp.concatenate(parts, -1)[..., :count], *tiles)
