"""Cut the paths into tiles that fit a cache, and run the tiles inside one JAX program."""

from functools import partial
from math import ceil
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxprs_in_params

from ..core.arrays import Array, PyTree
from .backend import Backend
from .loop import Course, Tile, blank_log, scan_legs
from .records import Log, Record
from .state import Dynamics, Paths

# A CPU tile's state, with the noise of a block, should stay in the L2 cache.
_CPU_TILE_BYTES = 96 * 2**10
_ACCELERATOR_TILE_BYTES = 2**30
_LAP_STATES = 16  # A path's state with the noise of a lap, as a multiple of the state.
_SMALLEST_TILE = 256
_SIMD_PATHS = 16


def size_in_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class Footprint(NamedTuple):
    """The bytes that one path takes."""

    state: int
    scratch: int  # the gradient's largest intermediate, such as one number for each row of data


def footprint(dynamics: Dynamics, paths: Paths) -> Footprint:
    largest = _largest_result(_gradient.trace(dynamics).jaxpr)
    return Footprint(size_in_bytes(paths) // paths.index.size, largest * dynamics.dtype.itemsize)


def _largest_result(program: Any) -> int:
    inner = (each for step in program.eqns for each in jaxprs_in_params(step.params))
    sizes = (getattr(out.aval, "size", 0) for step in program.eqns for out in step.outvars)
    return max([0, *sizes, *map(_largest_result, inner)])


@jax.jit
def _gradient(dynamics: Dynamics) -> Array:
    return dynamics.problem.objective.grad_near(dynamics.minimizer, dynamics.minimizer)


def choose_tile(path: Footprint, count: int, workers: int, backend: Backend) -> int:
    """The size that gives each worker the same number of near-equal tiles."""
    if backend.accelerated:
        budget = min((backend.device_bytes() or 2**62) // 16, _ACCELERATOR_TILE_BYTES)
        largest = max(budget // (_LAP_STATES * path.state + path.scratch), 1)
    else:
        largest = max(_CPU_TILE_BYTES // path.state, _SMALLEST_TILE)
    tiles = workers * ceil(count / (workers * largest))
    return min(_SIMD_PATHS * ceil(count / (tiles * _SIMD_PATHS)), count)


@partial(jax.jit, static_argnames=("legs", "size"))
def run_in_one_program(
    dynamics: Dynamics, course: Course, paths: Paths, start: Array, legs: int, size: int
) -> tuple[Paths, Log]:
    """Run the tiles one after another, in a form that `jit`, `vmap` and `grad` pass through."""
    total = len(paths.index)

    def run_tile(merged: Record, first: Array) -> tuple[Record, PyTree]:
        # The last tile repeats its last path. The repeats are left out of the statistics.
        some = jax.tree.map(lambda x: x.take(first + jnp.arange(size), -1, mode="clip"), paths)
        count = jnp.minimum(total - first, size).astype(jnp.int32)
        tile = Tile(some, count, start, jnp.int32(0), blank_log(dynamics, course, some))
        tile = scan_legs(dynamics, course, tile, legs)
        record, trajectories = tile.log
        merged = merged.merge(first.astype(dynamics.dtype), record, count.astype(dynamics.dtype))
        return merged, (tile.paths, trajectories)

    def joined(tiles: Array, count: int) -> Array:
        side_by_side = jnp.moveaxis(tiles, 0, -2)
        return lax.collapse(side_by_side, side_by_side.ndim - 2)[..., :count]

    nothing, _ = blank_log(dynamics, course, paths)
    record, (tiles, trajectories) = lax.scan(run_tile, nothing, jnp.arange(0, total, size))
    log = Log(record, joined(trajectories, course.recorder.trajectories))
    return jax.tree.map(partial(joined, count=total), tiles), log
