"""Run tiles from the host: on every core or device, with progress and a prompt Ctrl-C."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from math import ceil
from typing import Any

import jax
import numpy as np

from ...core.arrays import Array, Tree, size_in_bytes, to_numpy
from ...core.dtypes import precision
from ..backends.choice import Choice
from ..loop import Tile
from ..placement import Placement
from ..records import Log, SaveAt, merge_logs
from ..segments import segment_end_near
from ..state import Paths
from ..tiling import joined, tile_of
from .cells import Cells
from .programs import loop_program, padded, start_program, tile_shapes

Progress = Callable[[int, int], object]

_SECONDS_PER_CALL = 0.2
_LARGE_BYTES = 2**16  # A smaller constant is sent with each call more quickly than it is placed.

_pool = cache(ThreadPoolExecutor)


@dataclass(frozen=True)
class Runner:
    """Takes any paths of some cells through time. The devices take its tiles in turn."""

    cells: Cells
    save_at: SaveAt
    room: int
    size: int  # of a tile
    placement: Placement
    choice: Choice

    def start(self, paths: range) -> Paths:
        """The paths with these indices, at t = 1."""
        with precision(self.cells.dtype):
            tiles = (self._tile(paths, k) for k in range(ceil(len(paths) / self.size)))
            return joined([self._kept(tile, len(paths)) for tile in tiles], len(paths))

    def run(
        self,
        paths: Paths | range,
        start: int,
        stop: int,
        saved: int = 0,
        progress: Progress | None = None,
    ) -> tuple[Paths, Log]:
        """The paths at `stop`, and a log whose rows from `saved` up to that time are valid.

        A range stands for the paths with those indices, at t = 1.
        """
        count = len(paths if isinstance(paths, range) else paths.index)
        counts = [min(count - first, self.size) for first in range(0, count, self.size)]
        tally, finished = _Tally(progress, self.cells.count * count * (stop - start)), []

        @precision(self.cells.dtype)
        def finish(k: int) -> tuple[Paths, Log]:
            numbers = np.int32(counts[k]), np.uint32(start), np.int32(saved)
            tile = self._finish(
                k, Tile(self._tile(paths, k), *numbers, self._blank_log), stop, tally
            )
            return self._kept(tile.paths, count), jax.device_get(tile.log)

        def logs() -> Iterator[tuple[Log, int]]:
            tiles = _in_order(finish, len(counts), self.placement.workers)
            for (tile, log), real in zip(tiles, counts, strict=True):
                finished.append(tile)
                yield self.cells.rows(log, slice(len(self.save_at.times))), real

        with precision(self.cells.dtype), closing(tally):
            for program in (self._starts if isinstance(paths, range) else []) + self._loops:
                program.result()
            tally.add(0)
            log = merge_logs(logs(), self.save_at.trajectories)
            return joined(finished, count), log

    @cached_property
    def shapes(self) -> tuple[Paths, Log]:
        """Of a tile and of its log."""
        return self._shapes_with(self._tile_saves)

    def _finish(self, k: int, tile: Tile, stop: int, tally: "_Tally") -> Tile:
        """Take the tile to `stop`, in calls that are short enough to interrupt."""
        program, cells = self._in_turn(self._loops, k).result(), self._in_turn(self._placed, k)
        t, pace, paths = int(tile.t), 0.0, self.cells.count * int(tile.count)
        while not tally.closed:
            until = segment_end_near(t + _SECONDS_PER_CALL * pace, t, stop)
            began = time.perf_counter()
            tile = program(cells, self.choice.backend, self._padded_saves, tile, np.uint32(until))
            tile.t.block_until_ready()
            pace = (until - t) / (time.perf_counter() - began)
            tally.add(paths * (until - t))
            if (t := until) == stop:
                break
        return tile

    def _tile(self, paths: Paths | range, k: int) -> Paths:
        first, device = k * self.size, self._in_turn(self.placement.devices, k)
        if not isinstance(paths, range):
            return jax.device_put(tile_of(paths, first, self.size), device)
        index = np.minimum(paths[first] + np.arange(self.size), paths[-1]).astype(np.uint32)
        program, cells = self._in_turn(self._starts, k).result(), self._in_turn(self._placed, k)
        return program(cells, index, self.save_at.burn_in)

    def _kept(self, tile: Paths, count: int) -> Paths:
        """Finished paths gather on the first device. A CPU's are in the host's memory already."""
        needed = 4 * size_in_bytes(tile) * count // self.size
        if self.placement.accelerated and needed < self.placement.device_bytes:
            first = self.placement.devices[0]  # `device_put` would also tie the results to it.
            return tile if tile.index.device == first else jax.device_put(tile, first)
        return to_numpy(tile)

    def _in_turn(self, each_device: Sequence, k: int) -> Any:
        return each_device[k % len(each_device)]

    def _shapes_with(self, save_at: SaveAt) -> tuple[Paths, Log]:
        with precision(self.cells.dtype):
            return tile_shapes(self.cells, save_at, size=self.size, room=self.room)

    @cached_property
    def _tile_saves(self) -> SaveAt:
        return replace(self.save_at, trajectories=min(self.save_at.trajectories, self.size))

    @cached_property
    def _padded_saves(self) -> SaveAt:
        return padded(self._tile_saves, self.shapes[1])

    @cached_property
    def _blank_log(self) -> Log:
        shapes = self._shapes_with(self._padded_saves)[1]
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)

    @cached_property
    def _placed(self) -> list[Cells]:
        def place(x: Array, device: Any) -> Array:
            return x if x.nbytes < _LARGE_BYTES else jax.device_put(x, device)

        cells = to_numpy(self.cells)
        return [jax.tree.map(partial(place, device=x), cells) for x in self.placement.devices]

    @cached_property
    def _starts(self) -> list[Future]:
        sizes = {"size": self.size, "room": self.room}
        return [start_program(self.cells, **sizes, device=x) for x in self.placement.devices]

    @cached_property
    def _loops(self) -> list[Future]:
        tile = Tile(self.shapes[0], np.int32(0), np.uint32(0), np.int32(0), self._blank_log)
        arguments = self.cells, self.choice.backend, self._padded_saves, tile
        return [loop_program(*arguments, device=x) for x in self.placement.devices]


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


def _in_order(work: Callable[[int], Tree], count: int, threads: int) -> Iterator[Tree]:
    """work(0), work(1), …, on several threads. Only a few results are held at a time."""
    pending: deque[Future] = deque()
    for k in range(count):
        pending.append(_pool(threads).submit(work, k))
        if len(pending) > 4 * threads:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)
