"""Run the tiles from the host: a thread for each core, progress, and a prompt Ctrl-C."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

import jax
import numpy as np

from ..model.arrays import PyTree, cast, precision
from .loop import LEG, Course, Tile, blank_log, run_legs
from .records import Record, Trajectories
from .state import Dynamics, Paths

Progress = Callable[[int, int], object]

_SECONDS_PER_CALL = 0.2


def default_threads() -> int:
    if jax.default_backend() != "cpu":
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_in_threads(
    dynamics: Dynamics,
    course: Course,
    paths: Paths,
    start: np.uint32,
    legs: int,
    size: int,
    threads: int,
    progress: Progress | None,
) -> tuple[Paths, Record, Trajectories]:
    """Run every tile to the end, and merge the records in float64, in the order of the paths."""
    paths, total = jax.device_get(paths), len(paths.index)
    workers = _Workers(dynamics, course, paths, start, legs, size, progress)
    finished, kept, merged = jax.tree.map(np.empty_like, paths), [], None
    with closing(workers.run(threads)) as tiles:
        for first, tile in zip(range(0, total, size), tiles, strict=True):
            count, (record, trajectories) = int(tile.count), tile.log
            for whole, part in zip(*map(jax.tree.leaves, (finished, tile.paths)), strict=True):
                whole[..., first : first + count] = part[..., :count]
            record = cast(record, np.dtype(np.float64))
            merged = record if merged is None else merged.merge(first, record, count)
            if first <= course.recorder.trajectories:
                kept.append(trajectories)

    def joined(*parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts, axis=-1)[..., : course.recorder.trajectories]

    assert merged is not None
    return finished, merged, jax.tree.map(joined, *kept)


class _Workers:
    """Threads that each take a tile through all its legs, in calls short enough to interrupt."""

    def __init__(
        self,
        dynamics: Dynamics,
        course: Course,
        paths: Paths,
        start: np.uint32,
        legs: int,
        size: int,
        progress: Progress | None,
    ) -> None:
        self.paths, self.start, self.legs, self.size = paths, start, legs, size
        self.dtype, self.shared = dynamics.dtype, jax.device_put((dynamics, course))
        self.log = _zeros(blank_log.eval_shape(dynamics, course, self._take(0)))
        # Compiled here, the program has the caller's JAX settings, which other threads do not see.
        self.program = run_legs.lower(*self.shared, self._tile(0), np.int32(0)).compile()
        self.legs_per_call = 1
        self.cancelled, self.lock = threading.Event(), threading.Lock()
        self.progress, self.done = progress, 0
        self.work = len(paths.index) * (int(course.save_at[-1]) - int(start))
        self._report(0)

    def run(self, threads: int) -> Iterator[Tile]:
        """Finished tiles in order. Only a few are held at a time."""
        pending: deque[Future[Tile]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            try:
                for first in range(0, len(self.paths.index), self.size):
                    pending.append(pool.submit(self._finish, first))
                    if len(pending) > 4 * threads:
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()
            finally:
                self.cancelled.set()

    def _take(self, first: int) -> Paths:
        # The last tile repeats its last path. The repeats are left out of the statistics.
        chosen = np.arange(first, first + self.size)
        return jax.tree.map(lambda x: x.take(chosen, -1, mode="clip"), self.paths)

    def _tile(self, first: int) -> Tile:
        count = np.int32(min(len(self.paths.index) - first, self.size))
        return Tile(self._take(first), count, self.start, np.int32(0), self.log)

    def _finish(self, first: int) -> Tile:
        tile, left = self._tile(first), self.legs
        count, t = int(tile.count), int(tile.t)
        with precision(self.dtype):
            while left and not self.cancelled.is_set():
                legs, began = min(left, self.legs_per_call), time.perf_counter()
                tile = self.program(*self.shared, tile, np.int32(legs))
                steps = int(tile.t) - t
                if steps:
                    pace = steps / (time.perf_counter() - began)
                    self.legs_per_call = max(int(_SECONDS_PER_CALL * pace / LEG), 1)
                left, t = left - legs, t + steps
                self._report(count * steps)
            return jax.device_get(tile)

    def _report(self, path_steps: int) -> None:
        with self.lock:
            self.done += path_steps
            if self.progress is not None:
                self.progress(self.done, self.work)


def _zeros(shapes: PyTree) -> PyTree:
    return jax.device_put(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))
