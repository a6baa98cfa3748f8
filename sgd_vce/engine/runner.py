"""TODO"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import cache, cached_property, partial
from itertools import islice, product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.arrays import Array, PyTree, Tree, namespace, precision, to_numpy, where_it_lies
from ..core.cache import cached_by_structure
from ..core.host import cores
from . import loop
from .backend import Choice
from .loop import Tile
from .plan import Layout, Plan
from .results import Log, SaveAt, merge_logs
from .segments import segment_end_near
from .state import Backend, Cells, Paths, count_paths

# SECTION: The compiled programs of a plain call. Each serves all numbers and horizons of one structure.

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


# SECTION: Run tiles from the host: on every core or device, with progress and a prompt Ctrl-C.

Progress = Callable[[int, int], object]

_SECONDS_PER_CALL = 0.2
_LARGE_BYTES = 2**16  # A smaller constant is sent with each call more quickly than it is placed.

_pool = cache(ThreadPoolExecutor)


class Runner:
    """Takes any paths of some cells through time. The devices take its tiles in turn.

    A range in the place of `Paths` stands for the paths with those indices, at t = 1.
    """

    def __init__(self, cells: Cells, plan: Plan, choice: Choice) -> None:
        self.cells, self.plan, self.choice = cells, plan, choice
        self.dtype, self.layout = cells.example.dtype, plan.layout
        devices = plan.placement.devices
        self._programs = [find_programs(cells, plan, choice.backend, x) for x in devices]
        self._batch = cells.batch(self.layout.cells, self.layout.varied)
        self._times = pad_times(plan)
        self._placed: dict[tuple, Array] = {}

    def compile(self, from_start: bool = True) -> list[Future]:
        """Begin to compile the programs, side by side."""
        loops = [programs.loop for programs in self._programs]
        return loops + [programs.start for programs in self._programs if from_start]

    def start(self, paths: range) -> Paths:
        """One cell's paths at t = 1."""
        with precision(self.dtype):
            programs, size = self._programs[0], self.layout.paths
            leaves = self._gather(0, programs)
            tiles = [
                self._keep(self._start(programs, leaves, paths[k : k + size]).paths, len(paths))
                for k in range(0, len(paths), size)
            ]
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
        """The paths at `stop`, and a log whose rows from `saved` up to that time are valid.

        Both are on the host, with the cells on the first axis, as the given paths must be.
        """
        count = count_paths(paths)

        def cut(cell: int, first: int) -> Paths:
            assert isinstance(paths, Paths)
            chosen = (
                self.cells.list_cells(cell, self.layout.cells) if self.layout.cells > 1 else cell
            )
            # The slice copies nothing, so a tile copies only its own paths.
            near = jax.tree.map(lambda x: x[..., first : first + self.layout.paths], paths)
            return cut_tile(map_cells(lambda x: x[chosen], near), 0, self.layout.paths)

        def keep(tile: Paths) -> Paths | None:
            return to_numpy(tile) if keeps_paths else None

        groups, log = self._run_tiles(paths, cut, keep, start, stop, saved, progress)
        if not keeps_paths:
            return None, log
        return map_cells(self._join_cells, *(_join_paths(x, count) for x in groups)), log

    def run_one_cell(
        self, paths: Paths | range, start: int, stop: int, progress: Progress | None
    ) -> tuple[Paths, Log]:
        """As `run`, but the paths have no axis of cells, and they stay on an accelerator."""
        count = count_paths(paths)

        def cut(cell: int, first: int) -> Paths:
            return cut_tile(paths, first, self.layout.paths)

        keep = partial(self._keep, count=count)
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
        """What `keep` makes of each tile, by groups of cells, and the log of them all."""
        count, layout = count_paths(paths), self.layout
        first_cells = range(0, self.cells.count, layout.cells)
        first_paths = range(0, count, layout.paths)
        corners = list(product(first_cells, first_paths))
        tally = _Tally(progress, self.cells.count * count * (stop - start))

        def finish(k: int) -> tuple[Any, Log]:
            cell, first = corners[k]
            programs = self._programs[k % len(self._programs)]
            real = min(count - first, layout.paths)
            with precision(self.dtype):
                leaves = self._gather(cell, programs)
                if isinstance(paths, range):
                    tile = self._start(programs, leaves, paths[first : first + real])
                else:
                    tile = _resume(programs, cut(cell, first), real, start, saved)
                lanes = real * min(self.cells.count - cell, layout.cells)
                tile = self._advance(programs, leaves, tile, range(start, stop), lanes, tally)
                return keep(tile.paths), self._fetch(tile.log)

        groups: list[list] = []

        def collect_logs(tiles: Iterator[tuple[Any, Log]]) -> Iterator[tuple[Log, int]]:
            groups.append([])
            for first, (kept, log) in zip(first_paths, tiles, strict=True):
                groups[-1].append(kept)
                yield log, min(count - first, layout.paths)

        for program in self.compile(from_start=isinstance(paths, range)):
            program.result()
        with closing(tally):
            tally.add(0)
            tiles = _run_in_order(finish, len(corners), self.plan.placement.workers)
            # They merge in the order of the paths, so the threads' timing cannot change a result.
            logs = [
                merge_logs(collect_logs(islice(tiles, len(first_paths))), self._trajectories)
                for _ in first_cells
            ]
        return groups, jax.tree.map(self._join_cells, *logs)

    @property
    def _trajectories(self) -> int:
        return self.plan.save_at.trajectories

    def _gather(self, cell: int, programs: Programs) -> list[Array]:
        """The numbers of a tile's cells. A large one that all tiles share is placed once."""
        leaves = list(map(np.asarray, self.cells.gather(cell, self._batch)))
        for k, leaf in enumerate(leaves):
            if leaf.nbytes >= _LARGE_BYTES and k not in self.cells.columns:
                key = k, programs.device
                if key not in self._placed:
                    self._placed[key] = jax.device_put(leaf, programs.device)
                leaves[k] = self._placed[key]
        return leaves

    def _start(self, programs: Programs, leaves: list[Array], paths: range) -> Tile:
        # Past the last path, a tile repeats it. The repeats are left out of the statistics.
        index = np.minimum(paths.start + np.arange(self.layout.paths), paths[-1]).astype(np.uint32)
        program = programs.start.result()
        return program(leaves, index, np.int32(len(paths)), self.plan.save_at.burn_in)

    def _advance(
        self,
        programs: Programs,
        leaves: list[Array],
        tile: Tile,
        steps: range,
        lanes: int,
        tally: "_Tally",
    ) -> Tile:
        """The tile after these steps, taken in calls that are short enough to interrupt."""
        program, t = programs.loop.result(), steps.start
        while not tally.closed:
            until = segment_end_near(t + _SECONDS_PER_CALL * programs.pace, t, steps.stop)
            began = time.perf_counter()
            tile = program(leaves, self._times, self.plan.save_at.burn_in, tile, np.uint32(until))
            tile.t.block_until_ready()
            seconds = time.perf_counter() - began
            pace = (until - t) / seconds
            # A short call is mostly overhead, so it shows only that the loop is at least so fast.
            is_short = seconds < _SECONDS_PER_CALL / 4
            programs.pace = max(pace, programs.pace) if is_short else pace
            tally.add(lanes * (until - t))
            t = until
            if t == steps.stop:
                break
        return tile

    def _fetch(self, log: Log) -> Log:
        """A tile's log on the host, without its spare rows."""
        rows = slice(len(self.plan.save_at.times))
        index = (slice(None), rows) if self.layout.cells > 1 else rows
        # `device_get` overlaps the copies from a card, but costs more than a CPU's take.
        log = log if self.plan.placement.on_cpu else jax.device_get(log)
        return jax.tree.map(lambda x: np.asarray(x)[index], log)

    def _join_cells(self, *groups: np.ndarray) -> np.ndarray:
        """One array with an axis of cells, without the repeats that filled the last tile."""
        if self.layout.cells == 1:
            return np.array(groups)
        return np.concatenate(groups)[: self.cells.count]

    def _keep(self, tile: Paths, count: int) -> Paths:
        """Finished paths gather on the first device. A CPU's are in the host's memory already."""
        placement = self.plan.placement
        if placement.accelerated and 4 * count * self.plan.footprint.state < placement.device_bytes:
            first = placement.devices[0]  # `device_put` would also tie the results to it.
            return tile if tile.index.device == first else jax.device_put(tile, first)
        return to_numpy(tile)

    def _join(self, tiles: list[Paths], count: int) -> Paths:
        if len(tiles) == 1 and count == self.layout.paths:
            return tiles[0]
        with precision(self.dtype), jax.default_device(self.plan.placement.devices[0]):
            return _join_paths(tiles, count)


def _resume(programs: Programs, paths: Paths, count: int, t: int, saved: int) -> Tile:
    log = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), programs.tile.log)
    placed = jax.device_put(paths, programs.device)
    return Tile(placed, np.int32(count), np.uint32(t), np.int32(saved), log)


def map_cells(function: Callable, *paths: Paths) -> Paths:
    """Apply the function to each array that has an axis of cells."""
    states = [each._replace(index=None) for each in paths]
    return jax.tree.map(function, *states)._replace(index=paths[0].index)


@partial(where_it_lies, static=(2,))
def cut_tile(paths: Paths, first: Array, size: int) -> Paths:
    """`size` paths from `first` on. Past the last path, they repeat it."""
    chosen = first + namespace(paths).arange(size)
    return jax.tree.map(lambda x: x.take(chosen, -1, mode="clip"), paths)


@partial(where_it_lies, static=(1,))
def _join_paths(tiles: list[Paths], count: int) -> Paths:
    xp = namespace(tiles)
    return jax.tree.map(lambda *parts: xp.concatenate(parts, -1)[..., :count], *tiles)


class _Tally:
    """Adds up the path-steps of all threads. Closing it tells them to stop."""

    def __init__(self, progress: Progress | None, total: int) -> None:
        self.progress, self.done, self.total = progress, 0, total
        self.closed, self.lock = False, threading.Lock()

    def add(self, path_steps: int) -> None:
        with self.lock:
            self.done += path_steps
            if self.progress is not None and not self.closed:
                self.progress(self.done, self.total)

    def close(self) -> None:
        self.closed = True


def _run_in_order(work: Callable[[int], Tree], count: int, threads: int) -> Iterator[Tree]:
    """work(0), work(1), …, on several threads. Only a few results are held at a time."""
    if count == 1:  # Handing it to a thread would take longer than a small tile does.
        yield work(0)
        return
    pending: deque[Future] = deque()
    for k in range(count):
        pending.append(_pool(threads).submit(work, k))
        if len(pending) > 4 * threads:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)
