"""Run the tiles in turn in one JAX program, which `jit`, `vmap` and `grad` pass through."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.arrays import Array, PyTree
from ...core.derivatives import differentiable
from ...core.dtypes import precision
from ...core.meshes import naming_mesh_remedies
from .. import loop
from ..backends.backend import Backend
from ..backends.scan import Scan
from ..records import Log, Record, SaveAt
from ..segments import count_segments
from ..state import Dynamics, Paths
from ..tiling import tile_of


@naming_mesh_remedies()
def run_traced(
    dynamics: Dynamics,
    save_at: SaveAt,
    paths: Paths | range,
    start: int,
    size: int,
    backend: Backend,
    accelerated: bool,
) -> tuple[Paths, Log]:
    """To the last save time. A range stands for the first paths at t = 1."""
    count = len(paths if isinstance(paths, range) else paths.index)
    segments = count_segments(dynamics.statistics, start, save_at.times, int(save_at.burn_in))
    sizes = {"count": count, "size": size, "room": dynamics.room_for(int(save_at.times[-1]))}
    # Reverse mode may trace its form after this call has returned.
    run = precision(dynamics.dtype)(partial(_run, **sizes))
    return differentiable(
        partial(run, backend, segments=None),
        partial(run, Scan(accelerated), segments=segments),
        *(dynamics, save_at, None if isinstance(paths, range) else paths, np.uint32(start)),
    )


@partial(jax.jit, static_argnames=("count", "size", "room", "segments"))
def _run(
    backend: Backend,
    dynamics: Dynamics,
    save_at: SaveAt,
    paths: Paths | None,
    start: Array,
    *,
    count: int,
    size: int,
    room: int,
    segments: int | None,
) -> tuple[Paths, Log]:
    if paths is None:
        paths = loop.start_paths(dynamics, jnp.arange(count, dtype="u4"), save_at.burn_in, room)

    def run_tile(merged: Record, first: Array) -> tuple[Record, PyTree]:
        some, real = tile_of(paths, first, size), jnp.minimum(count - first, size).astype(jnp.int32)
        tile = loop.Tile(some, real, start, jnp.int32(0), loop.blank_log(dynamics, save_at, some))
        if segments is None:
            tile = loop.run_until(dynamics, backend, save_at, tile, save_at.times[-1])
        else:
            assert isinstance(backend, Scan)
            tile = loop.run_reversibly(dynamics, backend, save_at, tile, segments)
        record, trajectories = tile.log
        merged = merged.merge(first.astype(dynamics.dtype), record, real.astype(dynamics.dtype))
        return merged, (tile.paths, trajectories)

    def joined(tiles: Array, count: int) -> Array:
        side_by_side = jnp.moveaxis(tiles, 0, -2)
        return lax.collapse(side_by_side, side_by_side.ndim - 2)[..., :count]

    nothing, _ = loop.blank_log(dynamics, save_at, paths)
    record, (tiles, trajectories) = lax.scan(run_tile, nothing, jnp.arange(0, count, size))
    log = Log(record, joined(trajectories, save_at.trajectories))
    return jax.tree.map(partial(joined, count=count), tiles), log
