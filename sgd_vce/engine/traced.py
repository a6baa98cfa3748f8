"""Run the tiles in turn in one JAX program, which `jit`, `vmap` and `grad` pass through."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array, PyTree
from ..core.derivatives import differentiable
from ..core.dtypes import precision
from ..core.meshes import naming_mesh_remedies
from . import loop
from .backends.backend import Backend
from .backends.choice import Choice
from .backends.kernel.threads import KernelWarning
from .backends.scan import Scan
from .first_use import choose_for_trace
from .jumps import describe_jumps, mark_jumping_statistics
from .plan import Plan
from .records import Log, Record, SaveAt
from .runner import cut_tile
from .segments import count_segments
from .state import Dynamics, Paths, count_paths

_REVERSE_MODE = "this derivative needs reverse mode, which the kernel cannot run"


@naming_mesh_remedies()
def run_traced(
    dynamics: Dynamics, plan: Plan, paths: Paths | range, start: int
) -> tuple[Paths, Log, Choice]:
    """The paths at the last save time, the log of this one cell, and the back end that ran.

    A range stands for the first paths at t = 1.
    """
    save_at, scan = plan.save_at, Scan(plan.placement.accelerated)
    choice, has_returned = choose_for_trace(dynamics, plan), False

    def on_reverse() -> None:
        nonlocal choice
        if isinstance(choice.backend, Scan):
            return
        choice = Choice(scan, _REVERSE_MODE)
        if has_returned:  # The run, which an inner `jit` has made, names the kernel already.
            message = f"{_REVERSE_MODE}, so the slower scan runs in its place"
            warnings.warn(message, KernelWarning, stacklevel=2)

    count = count_paths(paths)
    segments = count_segments(dynamics.statistics, start, save_at.times, int(save_at.burn_in))
    # Reverse mode may trace its form after this call has returned.
    run = precision(dynamics.dtype)(
        partial(_run, count=count, size=plan.layout.paths, room=plan.room)
    )
    final, log = differentiable(
        partial(run, choice.backend, segments=None),
        partial(run, scan, segments=segments),
        *(dynamics, save_at, None if isinstance(paths, range) else paths, np.uint32(start)),
        on_reverse=on_reverse,
        jumps=describe_jumps(dynamics, plan),
    )
    has_returned = True
    log = log._replace(record=mark_jumping_statistics(dynamics, save_at, final, log.record))
    return final, jax.tree.map(lambda x: x[None], log), choice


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
        some, real = (
            cut_tile(paths, first, size),
            jnp.minimum(count - first, size).astype(jnp.int32),
        )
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
