"""The compiled programs of a plain call. Each serves all numbers and horizons of one structure."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from ...core.arrays import PyTree, size_in_bytes
from ...core.cache import cached_by_structure
from ...core.lapack import prevent_lapack_deadlock
from ..backends.backend import Backend
from ..loop import Tile
from ..records import Log, SaveAt
from ..state import Paths
from .cells import Cells

_PADDED_ROWS, _MOST_PADDED_BYTES, _NEVER = 32, 2**20, 2**32 - 1
CPU_COMPILER_OPTIONS = {
    # There is a thread on each core already. XLA's own threads would only fight those.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    # XLA stops at 256 bits by default. A CPU without wider vectors ignores this.
    "xla_cpu_prefer_vector_width": 512,
}

_compilers = ThreadPoolExecutor()


@cached_by_structure
def tile_shapes(cells: Cells, save_at: SaveAt, *, size: int, room: int) -> tuple[Paths, Log]:
    start = partial(Cells.start_paths, room=room)
    paths = jax.eval_shape(start, cells, np.zeros(size, np.uint32), save_at.burn_in)
    return paths, jax.eval_shape(Cells.blank_log, cells, save_at, paths)


def padded(save_at: SaveAt, log: Log) -> SaveAt:
    """With spare times that never come, so that a new horizon meets a compiled program."""
    rows = len(save_at.times)
    more = max(_PADDED_ROWS, 2 ** (rows - 1).bit_length()) - rows
    if size_in_bytes(log) // rows * more > _MOST_PADDED_BYTES:
        return save_at
    return replace(save_at, times=np.pad(save_at.times, (0, more), constant_values=_NEVER))


@cached_by_structure
def start_program(cells: Cells, *, size: int, room: int, device: Any) -> Future:
    """(cells, index, burn_in) → paths."""
    start = partial(Cells.start_paths, room=room)
    return _compiling(start, (cells, np.zeros(size, np.uint32), np.uint32(0)), device)


@cached_by_structure
def loop_program(
    cells: Cells, backend: Backend, save_at: SaveAt, tile: Tile, *, device: Any
) -> Future:
    """(cells, backend, save_at, tile, until) → tile. The tile's memory is used again."""
    options = CPU_COMPILER_OPTIONS if device.platform == "cpu" else None
    arguments = cells, backend, save_at, tile, tile.t
    return _compiling(
        Cells.run_until, arguments, device, donate_argnums=3, compiler_options=options
    )


def _compiling(function: Callable, arguments: PyTree, device: Any, **options: Any) -> Future:
    """Traced in this thread, a program has the caller's JAX settings, which others do not see."""
    prevent_lapack_deadlock()
    canonical = jax.dtypes.canonicalize_dtype
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(np.shape(x), canonical(np.result_type(x))), arguments
    )
    with jax.default_device(device):
        return _compilers.submit(jax.jit(function, **options).lower(*shapes).compile)
