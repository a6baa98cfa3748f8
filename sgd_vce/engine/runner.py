"""Run the tiles of a plain call from the host, on every core or device.

The work is cut into short calls of compiled programs, so that progress and Ctrl-C are prompt. Each
program serves all the numbers and horizons of one structure.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import cache, cached_property, partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.arrays import (
    Array,
    PyTree,
    Tree,
    get_namespace,
    jit_if_on_device,
    to_numpy,
    use_precision,
)
from ..core.cache import cache_by_structure
from ..core.host import count_cores
from . import loop
from .loop import Backend, Choice, Tile
from .plan import Plan
from .results import Log, SaveAt, merge_logs
from .segments import find_segment_end
from .state import Cells, Paths, count_paths

Progress = Callable[[int, int], object]

CPU_COMPILER_OPTIONS = {
    # There is a thread on each core already. XLA's own threads would only fight those.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    # XLA stops at 256 bits by default. A CPU without wider vectors ignores this.
    "xla_cpu_prefer_vector_width": 512,
}
_SECONDS_PER_CALL = 0.2
_LARGE_BYTES = 2**16  # A smaller constant is sent with each call more quickly than it is placed.

# The log has spare rows, whose save time never comes.
_PADDED_ROWS = 32
_MOST_PADDED_BYTES = 2**20
_NEVER = 2**32 - 1

# Which arrays have an axis of cells. The cells share their paths' indices, so that they draw their
# noise once.
_CELL: Any = 0
_SHARED: Any = None
_PATH_AXES = Paths(_SHARED, _CELL, _CELL, _CELL, _CELL, _CELL)
_TILE_AXES = Tile(paths=_PATH_AXES, real=_SHARED, t=_SHARED, saved=_SHARED, log=_CELL)

_compilers = ThreadPoolExecutor(count_cores())
_find_pool = cache(ThreadPoolExecutor)  # one for each number of threads


class Runner:
    """Takes any paths of some cells through time. The devices take its tiles in turn.

    A range in the place of `Paths` stands for the paths with those indices, at t = 1.
    """

    def __init__(self, cells: Cells, plan: Plan, choice: Choice) -> None:
        self.cells = cells
        self.plan = plan
        self.choice = choice
        self.dtype = cells.example.dtype
        self.layout = plan.layout
        self._times = _pad_times(plan)
        self._programs = [
            _find_programs(cells, plan, len(self._times), choice.backend, device)
            for device in plan.placement.devices
        ]
        self._batch = cells.batch(self.layout.cells, self.layout.varied)
        self._placed: dict[tuple, Array] = {}

    def compile(self, from_start: bool = True) -> list[Future]:
        """Begin to compile the programs, side by side."""
        loops = [programs.loop for programs in self._programs]
        return loops + [programs.start for programs in self._programs if from_start]

    def start(self, paths: range) -> Paths:
        """Return one cell's paths at t = 1."""
        programs, size = self._programs[0], self.layout.paths
        with use_precision(self.dtype):
            leaves = self._gather_leaves(0, programs)
            tiles = []
            for first in range(0, len(paths), size):
                tile = self._start_tile(programs, leaves, paths[first : first + size])
                tiles.append(self._park(tile.paths, len(paths)))
            return self._join(tiles, len(paths))

    def run(
        self,
        paths: Paths | range,
        start: int,
        stop: int,
        saved: int = 0,
        progress: Progress | None = None,
        keeps_paths: bool = True,
    ) -> tuple[Paths | None, Log]:
        """Return the paths at `stop`, and a log whose rows from `saved` up to that time are valid.

        Both are on the host, with the cells on the first axis, as the given paths must be.
        """
        count, layout = count_paths(paths), self.layout

        def cut(cell: int, first: int) -> Paths:
            chosen = self.cells.list_cells(cell, layout.cells) if layout.cells > 1 else cell
            # The slice copies nothing, so a tile copies only its own paths.
            near = jax.tree.map(lambda x: x[..., first : first + layout.paths], paths)
            return cut_tile(map_cells(lambda x: x[chosen], near), 0, layout.paths)

        def keep(tile: Paths) -> Paths | None:
            return to_numpy(tile) if keeps_paths else None

        groups, log = self._run_tiles(paths, cut, keep, start, stop, saved, progress)
        if not keeps_paths:
            return None, log
        joined = [_join_paths(tiles, count) for tiles in groups]
        return map_cells(self._join_cells, *joined), log

    def run_one_cell(
        self, paths: Paths | range, start: int, stop: int, progress: Progress | None
    ) -> tuple[Paths, Log]:
        """Do as `run` does, with paths that have no axis of cells and stay on an accelerator."""
        count = count_paths(paths)

        def cut(cell: int, first: int) -> Paths:
            return cut_tile(paths, first, self.layout.paths)

        keep = partial(self._park, count=count)
        (tiles,), log = self._run_tiles(paths, cut, keep, start, stop, 0, progress)
        return self._join(tiles, count), log

    def _run_tiles(
        self,
        paths: Paths | range,
        cut: Callable[[int, int], Paths],
        keep: Callable[[Paths], Any],
        start: int,
        stop: int,
        saved: int,
        progress: Progress | None,
    ) -> tuple[list[list], Log]:
        """Return what `keep` makes of each tile, by groups of cells, and the log of them all.

        `cut(cell, first)` gives the tile that begins at this cell and this path.
        """
        count, layout = count_paths(paths), self.layout
        first_cells = range(0, self.cells.count, layout.cells)
        first_paths = range(0, count, layout.paths)
        corners = list(product(first_cells, first_paths))
        counter = _ProgressCounter(progress, self.cells.count * count * (stop - start))

        def run_tile(k: int) -> tuple[Any, Log]:
            cell, first = corners[k]
            programs = self._programs[k % len(self._programs)]
            real = min(count - first, layout.paths)
            with use_precision(self.dtype):
                leaves = self._gather_leaves(cell, programs)
                if isinstance(paths, range):
                    tile = self._start_tile(programs, leaves, paths[first : first + real])
                else:
                    tile = programs.resume(cut(cell, first), real, start, saved)
                cell_paths = real * min(self.cells.count - cell, layout.cells)
                tile = self._advance(
                    programs, leaves, tile, range(start, stop), cell_paths, counter
                )
                return keep(tile.paths), self._fetch_log(tile.log)

        groups: list[list] = []

        def collect_group(tiles: Iterator[tuple[Any, Log]]) -> Iterator[tuple[Log, int]]:
            """Put one group's paths in `groups`, and yield each log with its count of paths."""
            groups.append([])
            for first in first_paths:
                kept, log = next(tiles)
                groups[-1].append(kept)
                yield log, min(count - first, layout.paths)

        for program in self.compile(from_start=isinstance(paths, range)):
            program.result()
        with closing(counter):
            counter.add(0)  # It tells the caller that compiling has ended.
            tiles = _run_in_order(run_tile, len(corners), self.plan.placement.workers)
            # They merge in the order of the paths, so the threads' timing cannot change a result.
            trajectories = self.plan.save_at.trajectories
            logs = [merge_logs(collect_group(tiles), trajectories) for _ in first_cells]
        return groups, jax.tree.map(self._join_cells, *logs)

    def _gather_leaves(self, cell: int, programs: "_Programs") -> list[Array]:
        """Return the numbers of the tile's cells, from this one on."""
        leaves: list[Array] = list(map(np.asarray, self.cells.gather(cell, self._batch)))
        for k, leaf in enumerate(leaves):
            # A large array that all tiles share goes to each device once.
            if leaf.nbytes >= _LARGE_BYTES and k not in self.cells.columns:
                key = k, programs.device
                if key not in self._placed:
                    self._placed[key] = jax.device_put(leaf, programs.device)
                leaves[k] = self._placed[key]
        return leaves

    def _start_tile(self, programs: "_Programs", leaves: list[Array], paths: range) -> Tile:
        # Past the last path, a tile repeats it. The repeats are left out of the statistics.
        index = np.minimum(paths.start + np.arange(self.layout.paths), paths[-1]).astype(np.uint32)
        program = programs.start.result()
        return program(leaves, index, np.int32(len(paths)), self.plan.save_at.burn_in)

    def _advance(
        self,
        programs: "_Programs",
        leaves: list[Array],
        tile: Tile,
        steps: range,
        cell_paths: int,
        counter: "_ProgressCounter",
    ) -> Tile:
        """Return the tile after these steps, taken in calls that are short enough to interrupt."""
        program = programs.loop.result()
        t = steps.start
        while not counter.closed:
            until = find_segment_end(t + _SECONDS_PER_CALL * programs.pace, t, steps.stop)
            began = time.perf_counter()
            tile = program(leaves, self._times, self.plan.save_at.burn_in, tile, np.uint32(until))
            tile.t.block_until_ready()
            seconds = time.perf_counter() - began
            pace = (until - t) / seconds
            # A short call is mostly overhead, so it shows only that the loop is at least so fast.
            is_short = seconds < _SECONDS_PER_CALL / 4
            programs.pace = max(pace, programs.pace) if is_short else pace
            counter.add(cell_paths * (until - t))
            t = until
            if t == steps.stop:
                break
        return tile

    def _fetch_log(self, log: Log) -> Log:
        """Return a tile's log on the host, without its spare rows."""
        rows = slice(len(self.plan.save_at.times))
        index = (slice(None), rows) if self.layout.cells > 1 else rows
        # `device_get` overlaps the copies from a card, but costs more than a CPU's take.
        if not self.plan.placement.on_cpu:
            log = jax.device_get(log)
        return jax.tree.map(lambda x: np.asarray(x)[index], log)

    def _join_cells(self, *groups: np.ndarray) -> np.ndarray:
        """Return one array with an axis of cells, without the repeats that filled the last tile."""
        if self.layout.cells == 1:
            return np.array(groups)
        return np.concatenate(groups)[: self.cells.count]

    def _park(self, tile: Paths, count: int) -> Paths:
        """Move finished paths to the first accelerator, or else to the host."""
        placement = self.plan.placement
        # All `count` paths together may take a quarter of its memory.
        if placement.accelerated and 4 * count * self.plan.footprint.state < placement.device_bytes:
            first = placement.devices[0]  # `device_put` would also tie the results to it.
            return tile if tile.index.device == first else jax.device_put(tile, first)
        return to_numpy(tile)

    def _join(self, tiles: list[Paths], count: int) -> Paths:
        if len(tiles) == 1 and count == self.layout.paths:
            return tiles[0]
        with use_precision(self.dtype), jax.default_device(self.plan.placement.devices[0]):
            return _join_paths(tiles, count)


def map_cells(function: Callable, *paths: Paths) -> Paths:
    """Apply the function to each array that has an axis of cells."""
    return jax.tree.map(function, *map(Paths.drop_index, paths))._replace(index=paths[0].index)


@partial(jit_if_on_device, static=(2,))
def cut_tile(paths: Paths, first: Array, size: int) -> Paths:
    """Return `size` paths from `first` on. Past the last path, they repeat it."""
    chosen = first + get_namespace(paths).arange(size)
    return jax.tree.map(lambda x: x.take(chosen, -1, mode="clip"), paths)


@partial(jit_if_on_device, static=(1,))
def _join_paths(tiles: list[Paths], count: int) -> Paths:
    xp = get_namespace(tiles)
    return jax.tree.map(lambda *parts: xp.concatenate(parts, -1)[..., :count], *tiles)


class _ProgressCounter:
    """Adds up the path-steps of all threads. Closing it tells them to stop."""

    def __init__(self, progress: Progress | None, total: int) -> None:
        self.progress = progress
        self.total = total
        self.done = 0
        self.closed = False
        self.lock = threading.Lock()

    def add(self, path_steps: int) -> None:
        with self.lock:
            self.done += path_steps
            if self.progress is not None and not self.closed:
                self.progress(self.done, self.total)

    def close(self) -> None:
        self.closed = True


def _run_in_order(work: Callable[[int], Tree], count: int, threads: int) -> Iterator[Tree]:
    """Yield work(0), work(1), … from several threads. Only a few results are held at a time."""
    if count == 1:  # Handing it to a thread would take longer than a small tile does.
        yield work(0)
        return
    pending: deque[Future] = deque()
    for k in range(count):
        pending.append(_find_pool(threads).submit(work, k))
        if len(pending) > 4 * threads:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)


# The compiled programs


class _Programs:
    """What takes a tile through time on one device. Each program is compiled on first use.

    A tile of several cells has them on the first axis of its arrays. A tile of one lacks that axis.

    Attributes:
        pace: the steps a second that the loop last took, or 0 before its first call.
    """

    def __init__(self, cells: Cells, plan: Plan, rows: int, backend: Backend, device: Any) -> None:
        layout, save_at = plan.layout, plan.save_at
        self.device = device
        self.pace = 0.0
        self._backend = backend
        self._room = plan.room
        self._dtype = cells.example.dtype
        self._batch = cells.batch(layout.cells, layout.varied)
        self._trajectories = min(save_at.trajectories, layout.paths)
        self._centred = save_at.centred
        # These hold only the shapes of the programs' arguments.
        with use_precision(self._dtype):
            self._leaves = jax.tree.map(_describe_array, cells.gather(0, self._batch))
        self._times = jax.ShapeDtypeStruct((rows,), np.uint32)
        self._tile = _describe_tile(plan, rows, self._trajectories)

    @cached_property
    def start(self) -> Future:
        """The program that makes a tile at t = 1, with a blank log."""
        start_cells = self._batch.map(
            partial(loop.start_paths, room=self._room), (None, None), _PATH_AXES
        )

        def start_tile(leaves: list[Array], index: Array, real: jax.Array, burn_in: Array) -> Tile:
            paths = start_cells(leaves, index, burn_in)
            log = jax.tree.map(jnp.zeros_like, self._tile.log)
            return Tile(paths, real, t=jnp.uint32(1), saved=jnp.int32(0), log=log)

        tile = self._tile
        return self._compile(start_tile, (self._leaves, tile.paths.index, tile.real, tile.t))

    @cached_property
    def loop(self) -> Future:
        """The program that takes a tile to a later time, and uses its memory again."""
        run_cells = self._batch.map(loop.run_until, (None, None, _TILE_AXES, None), _TILE_AXES)

        def run_until(
            leaves: list[Array], times: Array, burn_in: Array, tile: Tile, until: Array
        ) -> Tile:
            save_at = SaveAt(times, burn_in, self._trajectories, self._centred)
            return run_cells(leaves, self._backend, save_at, tile, until)

        shapes = self._leaves, self._times, self._tile.t, self._tile, self._tile.t
        options = CPU_COMPILER_OPTIONS if self.device.platform == "cpu" else None
        return self._compile(run_until, shapes, donate_argnums=3, compiler_options=options)

    def resume(self, paths: Paths, real: int, t: int, saved: int) -> Tile:
        """Return a tile of these paths on the device, with a blank log."""
        log = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self._tile.log)
        # The program takes NumPy's scalars as they are, which is quicker than placing them.
        counters: list = [np.int32(real), np.uint32(t), np.int32(saved)]
        return Tile._make([jax.device_put(paths, self.device), *counters, log])

    def _compile(self, function: Callable, shapes: PyTree, **options: Any) -> Future:
        # It is traced in this thread, as other threads do not have the caller's JAX settings.
        with use_precision(self._dtype), jax.default_device(self.device):
            return _compilers.submit(jax.jit(function, **options).lower(*shapes).compile)


def _find_programs(cells: Cells, plan: Plan, rows: int, backend: Backend, device: Any) -> _Programs:
    """Return the programs of an earlier call with the same structure and shapes, or new ones."""
    kept = min(plan.save_at.trajectories, plan.layout.paths), plan.save_at.centred
    slot = _find_slot(cells, key=(plan.layout, plan.room, rows, kept, backend, device))
    if not slot:
        slot.append(_Programs(cells, plan, rows, backend, device))
    return slot[0]


@cache_by_structure
def _find_slot(cells: Cells, *, key: tuple) -> list[_Programs]:
    """Return the cache's list for these cells and this key. It is empty until a caller fills it."""
    return []


def _pad_times(plan: Plan) -> Array:
    """Return the save times, and spare ones, so that a new horizon compiles nothing."""
    times, trajectory = plan.save_at.times, plan.footprint.row.trajectories
    spare = max(_PADDED_ROWS, 2 ** (len(times) - 1).bit_length()) - len(times)
    kept = min(plan.save_at.trajectories, plan.layout.paths)
    row_bytes = plan.footprint.record + kept * trajectory.size * trajectory.dtype.itemsize
    if spare * row_bytes > _MOST_PADDED_BYTES:
        return times
    return np.concatenate([times, np.full(spare, _NEVER, np.uint32)])


def _describe_tile(plan: Plan, rows: int, trajectories: int) -> Tile:
    """Return a tile that has the shape and type of each array in its place."""
    layout, row = plan.layout, plan.footprint.row
    cells = (layout.cells,) if layout.cells > 1 else ()
    describe: Callable = jax.ShapeDtypeStruct

    def describe_state(x: Array) -> Array:
        return describe((*cells, *x.shape[:-1], layout.paths), x.dtype)

    def describe_record(x: Array) -> Array:
        return describe((*cells, rows, *x.shape[1:]), x.dtype)

    paths = jax.tree.map(describe_state, plan.footprint.path)
    paths = paths._replace(index=describe((layout.paths,), np.uint32))
    kept = row.trajectories
    kept = describe((*cells, rows, *kept.shape[1:-1], trajectories), kept.dtype)
    log = Log(jax.tree.map(describe_record, row.record), kept)
    count = describe((), np.int32)
    return Tile(paths, real=count, t=describe((), np.uint32), saved=count, log=log)


def _describe_array(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(np.shape(x), jax.dtypes.canonicalize_dtype(np.result_type(x)))
