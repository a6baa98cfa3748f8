"""The compiled programs of a plain call. Each serves all numbers and horizons of one structure."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.arrays import Array, PyTree
from ..core.cache import cached_by_structure
from ..core.dtypes import precision
from ..core.host import cores
from . import loop
from .backends.backend import Backend
from .loop import Tile
from .plan import Layout, Plan
from .records import Log, SaveAt
from .state import Cells, Paths

CPU_COMPILER_OPTIONS = {
    # There is a thread on each core already. XLA's own threads would only fight those.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    # XLA stops at 256 bits by default. A CPU without wider vectors ignores this.
    "xla_cpu_prefer_vector_width": 512,
}
_PADDED_ROWS, _MOST_PADDED_BYTES, _NEVER = 32, 2**20, 2**32 - 1

# The cells share their paths' indices, so that they draw their noise once.
_CELL: Any = 0
_SHARED: Any = None
PATH_AXES = Paths(_SHARED, _CELL, _CELL, _CELL, _CELL, _CELL)
_TILE_AXES = Tile(PATH_AXES, _SHARED, _SHARED, _SHARED, _CELL)

_compilers = ThreadPoolExecutor(cores())


class Programs:
    """What takes a tile through time on one device. Each is compiled on first use.

    A tile of several cells has them on the first axis of its arrays. A tile of one lacks that axis.

    Attributes:
        pace: the steps a second that the loop last took, or 0 before its first call.
    """

    def __init__(self, cells: Cells, plan: Plan, rows: int, backend: Backend, device: Any) -> None:
        layout, save_at = plan.layout, plan.save_at
        self.room, self.backend, self.device = plan.room, backend, device
        self.dtype, self.pace = cells.example.dtype, 0.0
        self._batch = cells.batch(layout.cells, layout.varied)
        self._trajectories = min(save_at.trajectories, layout.paths)
        self._centred = save_at.centred
        with precision(self.dtype):
            self._leaves = jax.tree.map(_shape_of, cells.gather(0, self._batch))
        self._times = jax.ShapeDtypeStruct((rows,), np.uint32)
        self.tile = _shape_tile(plan, rows, self._trajectories)

    @cached_property
    def start(self) -> Future:
        """(leaves, index, count, burn_in) → a tile at t = 1, with a blank log."""
        each_cell = partial(loop.start_paths, room=self.room)

        def start_tile(leaves: list[Array], index: Array, count: Array, burn_in: Array) -> Tile:
            paths = self._batch.map(each_cell, (None, None), PATH_AXES)(leaves, index, burn_in)
            log = jax.tree.map(jnp.zeros_like, self.tile.log)
            return Tile(paths, count, jnp.uint32(1), jnp.int32(0), log)

        tile = self.tile
        return self._compile(start_tile, (self._leaves, tile.paths.index, tile.count, tile.t))

    @cached_property
    def loop(self) -> Future:
        """(leaves, times, burn_in, tile, until) → the tile then. Its memory is used again."""

        def run_until(
            leaves: list[Array], times: Array, burn_in: Array, tile: Tile, until: Array
        ) -> Tile:
            save_at = SaveAt(times, burn_in, self._trajectories, self._centred)
            each_cell = self._batch.map(loop.run_until, (None, None, _TILE_AXES, None), _TILE_AXES)
            return each_cell(leaves, self.backend, save_at, tile, until)

        shapes = self._leaves, self._times, self.tile.t, self.tile, self.tile.t
        options = CPU_COMPILER_OPTIONS if self.device.platform == "cpu" else None
        return self._compile(run_until, shapes, donate_argnums=3, compiler_options=options)

    def _compile(self, function: Callable, shapes: PyTree, **options: Any) -> Future:
        """Traced in this thread, it has the caller's JAX settings, which other threads do not."""
        with precision(self.dtype), jax.default_device(self.device):
            return _compilers.submit(jax.jit(function, **options).lower(*shapes).compile)


def find_programs(cells: Cells, plan: Plan, backend: Backend, device: Any) -> Programs:
    """Those that an earlier call made for the same structure and shapes, or else new ones."""
    save_at, rows = plan.save_at, len(pad_times(plan))
    kept = min(save_at.trajectories, plan.layout.paths), save_at.centred
    slot = _find_slot(cells, key=(plan.layout, plan.room, rows, kept, backend, device))
    if not slot:
        slot.append(Programs(cells, plan, rows, backend, device))
    return slot[0]


@cached_by_structure
def _find_slot(cells: Cells, *, key: tuple) -> list[Programs]:
    return []


def pad_times(plan: Plan) -> np.ndarray:
    """The save times, and spare ones that never come, so that a new horizon compiles nothing."""
    times, layout = plan.save_at.times, plan.layout
    spare = max(_PADDED_ROWS, 2 ** (len(times) - 1).bit_length()) - len(times)
    kept = min(plan.save_at.trajectories, layout.paths) * plan.footprint.row.trajectories.size
    row_bytes = plan.footprint.record + kept * plan.footprint.row.trajectories.dtype.itemsize
    if spare * row_bytes > _MOST_PADDED_BYTES:
        return times
    return np.concatenate([times, np.full(spare, _NEVER, np.uint32)])


def _shape_tile(plan: Plan, rows: int, trajectories: int) -> Tile:
    layout: Layout = plan.layout
    cells = (layout.cells,) if layout.cells > 1 else ()
    path, row = plan.footprint.path, plan.footprint.row

    def of_state(x: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*cells, *x.shape[:-1], layout.paths), x.dtype)

    def of_log(x: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*cells, rows, *x.shape[1:]), x.dtype)

    index = jax.ShapeDtypeStruct((layout.paths,), np.uint32)
    paths = jax.tree.map(of_state, path)._replace(index=index)
    kept = of_log(row.trajectories)
    kept = jax.ShapeDtypeStruct((*kept.shape[:-1], trajectories), kept.dtype)
    count, t = jax.ShapeDtypeStruct((), np.int32), jax.ShapeDtypeStruct((), np.uint32)
    return Tile(paths, count, t, count, Log(jax.tree.map(of_log, row.record), kept))


def _shape_of(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(np.shape(x), jax.dtypes.canonicalize_dtype(np.result_type(x)))
