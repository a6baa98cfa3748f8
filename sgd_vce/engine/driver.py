"""Run the tiles from the host: a thread for each core, progress, and a prompt Ctrl-C."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import cache

import jax
import numpy as np

from ..model.arrays import cast, precision, to_numpy
from .fusion import TILE_COMPILER_OPTIONS
from .loop import LEG, Course, Tile, blank_log, run_until
from .records import Log
from .state import Dynamics, Paths

Progress = Callable[[int, int], object]

_SECONDS_PER_CALL = 0.2
_MOST_STEPS_PER_CALL = 2**30


def default_threads() -> int:
    if jax.default_backend() != "cpu":
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_in_threads(
    dynamics: Dynamics,
    course: Course,
    paths: Paths,
    start: int,
    size: int,
    threads: int,
    progress: Progress | None,
) -> tuple[Paths, Log]:
    """Run every tile to the end, and merge the records in float64, in the order of the paths."""
    paths, wanted = to_numpy(paths), course.recorder.trajectories
    finished, kept, merged = jax.tree.map(np.empty_like, paths), [], None
    with closing(_Job(dynamics, course, paths, start, size, progress).run(threads)) as tiles:
        for first, tile in zip(range(0, len(paths.index), size), tiles, strict=True):
            count = int(tile.count)
            for whole, part in zip(*map(jax.tree.leaves, (finished, tile.paths)), strict=True):
                whole[..., first : first + count] = part[..., :count]
            record = cast(tile.log.record, np.dtype(np.float64))
            merged = record if merged is None else merged.merge(first, record, count)
            if first <= wanted:
                kept.append(tile.log.trajectories)
    assert merged is not None
    return finished, Log(merged, np.concatenate(kept, axis=-1)[..., :wanted])


_run_until = jax.jit(run_until, compiler_options=TILE_COMPILER_OPTIONS)
_pool = cache(ThreadPoolExecutor)


class _Job:
    """Takes each tile through all its legs, in calls short enough to interrupt."""

    def __init__(
        self,
        dynamics: Dynamics,
        course: Course,
        paths: Paths,
        start: int,
        size: int,
        progress: Progress | None,
    ) -> None:
        self.dynamics, self.course, self.paths = dynamics, course, paths
        self.start, self.size, self.progress = start, size, progress
        self.log = blank_log(dynamics, course, self._take(0))
        # Compiled here, the program has the caller's JAX settings, which other threads do not see.
        self.program = _run_until.lower(dynamics, course, self._tile(0), np.uint32(0)).compile()
        self.steps_per_call = LEG
        self.cancelled, self.lock = threading.Event(), threading.Lock()
        self.done, self.work = 0, len(paths.index) * (int(course.save_at[-1]) - start)
        self._report(0)

    def run(self, threads: int) -> Generator[Tile, None, None]:
        """Finished tiles, in order. Only a few are held at a time."""
        pending: deque[Future[Tile]] = deque()
        try:
            for first in range(0, len(self.paths.index), self.size):
                pending.append(_pool(threads).submit(self._finish, first))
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
        return Tile(self._take(first), count, np.uint32(self.start), np.int32(0), self.log)

    def _finish(self, first: int) -> Tile:
        tile, t = self._tile(first), self.start
        count = int(tile.count)
        with precision(self.dynamics.dtype):
            while int(tile.saved) < len(self.course.save_at) and not self.cancelled.is_set():
                until, began = np.uint32(t + self.steps_per_call), time.perf_counter()
                tile = self.program(self.dynamics, self.course, tile, until)
                steps = int(tile.t) - t
                t += steps
                pace = steps / (time.perf_counter() - began)
                self.steps_per_call = int(
                    np.clip(_SECONDS_PER_CALL * pace, 1, _MOST_STEPS_PER_CALL)
                )
                self._report(count * steps)
        return to_numpy(tile)

    def _report(self, path_steps: int) -> None:
        with self.lock:
            self.done += path_steps
            if self.progress is not None and not self.cancelled.is_set():
                self.progress(self.done, self.work)
