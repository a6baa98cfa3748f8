"""Run the tiles from the host: on every core or device, with progress and a prompt Ctrl-C."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import cache
from typing import NamedTuple

import jax
import numpy as np

from ..core.arrays import to_numpy
from ..core.dtypes import precision
from . import sharding
from .backend import Backend
from .cells import Cells, blank_log
from .loop import LEG, Course, Tile
from .records import Log, merge_logs
from .state import Paths

Progress = Callable[[int, int], object]

_SECONDS_PER_CALL = 0.2
_MOST_STEPS_PER_CALL = 2**30

_pool = cache(ThreadPoolExecutor)


class Stretch(NamedTuple):
    """From `start`, with `saved` rows of the log behind, to `stop`, where a leg ends."""

    start: int
    saved: int
    stop: int


def run_in_threads(
    cells: Cells,
    course: Course,
    paths: Paths,
    stretch: Stretch,
    size: int,
    backend: Backend,
    progress: Progress | None,
) -> tuple[Paths, Log]:
    """Run every tile over the stretch. The log's rows for other times mean nothing."""
    paths = to_numpy(paths)
    finished = jax.tree.map(np.empty_like, paths)

    def logs(tiles: Iterator[Tile]) -> Iterator[tuple[Log, int]]:
        for first, tile in zip(range(0, len(paths.index), size), tiles, strict=True):
            count = int(tile.count)
            for whole, part in zip(*map(jax.tree.leaves, (finished, tile.paths)), strict=True):
                whole[..., first : first + count] = part[..., :count]
            yield tile.log, count

    with closing(_Job(cells, course, paths, stretch, size, backend, progress).run()) as tiles:
        return finished, merge_logs(logs(tiles), course.recorder.trajectories)


class _Job:
    """Takes a tile for each device through all its legs, in calls short enough to interrupt."""

    def __init__(
        self,
        cells: Cells,
        course: Course,
        paths: Paths,
        stretch: Stretch,
        size: int,
        backend: Backend,
        progress: Progress | None,
    ) -> None:
        self.paths, self.stretch, self.size = paths, stretch, size
        self.backend, self.progress, self.dtype = backend, progress, cells.dtype
        shapes = blank_log.eval_shape(cells, course, jax.tree.map(self._shaped, paths))
        self.log = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        # Compiled here, the program has the caller's JAX settings, which other threads do not see.
        self.first_tiles = self._tiles(0)
        self.program = sharding.compile_for(backend, cells, course, self.first_tiles)
        self.steps_per_call = LEG
        self.cancelled, self.lock = threading.Event(), threading.Lock()
        self.done, self.work = 0, cells.count * len(paths.index) * (stretch.stop - stretch.start)
        self.cell_count = cells.count
        self._report(0)

    def run(self) -> Generator[Tile, None, None]:
        """Finished tiles, in order. Only a few are held at a time."""
        pending: deque[Future[list[Tile]]] = deque()
        threads = self.backend.threads
        try:
            for first in range(0, len(self.paths.index), self.size * len(self.backend.devices)):
                pending.append(_pool(threads).submit(self._finish, first))
                if len(pending) > 4 * threads:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        finally:
            self.cancelled.set()

    def _shaped(self, whole: np.ndarray) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*whole.shape[:-1], self.size), whole.dtype)

    def _take(self, first: int) -> Paths:
        if first + self.size <= len(self.paths.index):
            return jax.tree.map(lambda x: x[..., first : first + self.size], self.paths)
        # Past the last path, a tile repeats it. The repeats are left out of the statistics.
        chosen = np.arange(first, first + self.size)
        return jax.tree.map(lambda x: x.take(chosen, -1, mode="clip"), self.paths)

    def _tiles(self, first: int) -> Tile:
        def tile(first: int) -> Tile:
            count = np.int32(np.clip(len(self.paths.index) - first, 0, self.size))
            start, saved, _ = self.stretch
            return Tile(self._take(first), count, np.uint32(start), np.int32(saved), self.log)

        return sharding.stacked(
            [tile(first + k * self.size) for k in range(len(self.backend.devices))]
        )

    def _finish(self, first: int) -> list[Tile]:
        tiles, (t, _, stop) = self._tiles(first) if first else self.first_tiles, self.stretch
        count = self.cell_count * int(tiles.count.sum())
        with precision(self.dtype):
            while not self.cancelled.is_set():
                until, began = np.uint32(min(t + self.steps_per_call, stop)), time.perf_counter()
                tiles = self.program(tiles, until)
                steps = int(np.asarray(tiles.t)[0]) - t
                t += steps
                pace = steps / (time.perf_counter() - began)
                self.steps_per_call = int(
                    np.clip(_SECONDS_PER_CALL * pace, 1, _MOST_STEPS_PER_CALL)
                )
                self._report(count * steps)
                if t == stop:
                    break
        return [tile for tile in sharding.unstacked(tiles) if tile.count]

    def _report(self, path_steps: int) -> None:
        with self.lock:
            self.done += path_steps
            if self.progress is not None and not self.cancelled.is_set():
                self.progress(self.done, self.work)
