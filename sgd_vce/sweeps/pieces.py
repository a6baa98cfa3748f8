"""Run a batch, one range of paths at a time: shared among processes, and stored at checkpoints."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from math import ceil
from typing import NamedTuple

import jax
import numpy as np

from ..core.arrays import PyTree, size_in_bytes, to_numpy
from ..core.dtypes import precision
from ..core.meter import Meter
from ..engine.placement import Placement
from ..engine.records import Log, merge_logs
from ..engine.running.first_use import checked_runner
from ..engine.running.programs import tile_shapes
from ..engine.running.runner import Runner
from ..engine.segments import segment_end_near
from ..engine.state import Paths
from ..engine.tiling import standard_tile
from ..store.blocks import Arrays, Block, Blocks
from ..store.names import build_tree, name_arrays, pack, unpack
from ..store.provenance import Effort, environment
from .batches import Batch, Piece
from .spec import Spec
from .team import Team

_MOST_GATHERING_SHARE = 0.1  # of the time between checkpoints
_INDEX = ".index"  # the one array of `Paths` with no axis of cells


@dataclass
class Session:
    """What the batches of one sweep share."""

    spec: Spec
    placement: Placement
    team: Team
    blocks: Blocks | None
    meter: Meter
    checkpoint_seconds: float
    state_bytes: float  # the most that the folder may keep of finished paths
    effort: Effort = field(default_factory=Effort)
    over_budget: bool = False
    pace: dict[int, float] = field(default_factory=dict)  # steps a second, for each structure
    gathering_seconds: float = 0


class _Progress(NamedTuple):
    """A range of paths at time t. A range in place of the paths stands for t = 1."""

    t: int
    paths: Paths | range  # this process's share
    log: Log | None  # of all processes
    recorded: np.ndarray  # which of the save times the log has
    effort: Effort


class BatchRunner:
    def __init__(self, session: Session, batch: Batch) -> None:
        self.session, self.batch, self.cells = session, batch, batch.cells()
        self.spec, self.team, first = session.spec, session.team, batch.simulations[0]
        rooms = (
            blocks[0].room for _, blocks in batch.pieces if blocks and blocks[0].t < batch.steps
        )
        self.room = max([first.dynamics.room_for(batch.steps), *rooms])
        self.save_at, self._checking_seconds = self.spec.save_at(first.burn_in), 0.0

    def run(self) -> tuple[Log, np.ndarray]:
        """The batch's records over all paths, and which of the save times they are complete at."""
        recorded = self.spec.times <= self.batch.steps

        def logs() -> Iterator[tuple[Log, int]]:
            for piece in self.batch.pieces:
                now = self._resumed(piece)
                while now.log is None or now.t < self.batch.steps:
                    now = self._advanced(piece.paths, now)
                    self._save(piece.paths, now)
                self.session.effort.add(now.effort)
                recorded[~now.recorded] = False
                yield now.log, len(piece.paths)

        with np.errstate(all="ignore"):
            return merge_logs(logs(), self.spec.trajectories), recorded

    @cached_property
    def _runner(self) -> Runner:
        """A batch that is all stored compiles nothing."""
        most = ceil(max(len(piece.paths) for piece in self.batch.pieces) / self.team.size)
        placement, began = self.session.placement, time.perf_counter()
        size = standard_tile(self.batch.path, most, placement)
        runner = checked_runner(self.cells, self.save_at, self.room, size, most, placement)
        self._checking_seconds = time.perf_counter() - began
        return runner

    @cached_property
    def _shapes(self) -> tuple[Paths, Log]:
        with precision(self.spec.dtype):
            return tile_shapes(self.cells, self.save_at, size=1, room=self.room)

    def _resumed(self, piece: Piece) -> _Progress:
        mine, times = self.team.share(piece.paths), self.spec.times
        if (arrays := self._stored(piece)) is None:
            return _Progress(1, mine, None, np.zeros(len(times), bool), Effort())
        block, effort = piece.blocks[0], Effort()
        for each, alike in groupby(piece.blocks):
            effort.add(Effort.of(each.effort).times(len(list(alike)) / len(each.keys)))
        recorded, rows = np.isin(times, block.times), np.searchsorted(block.times, times)

        def spread(x: np.ndarray) -> np.ndarray:
            spread = np.zeros((len(x), len(times), *x.shape[2:]), x.dtype)
            spread[:, recorded] = x[:, rows[recorded]]
            return spread

        log = jax.tree.map(spread, self._tree(arrays, self._shapes[1]))
        if block.t >= self.batch.steps or not mine:
            return _Progress(block.t, mine, log, recorded, effort)
        arrays[_INDEX] = np.arange(piece.paths.start, piece.paths.stop, dtype=np.uint32)
        own = slice(mine.start - piece.paths.start, mine.stop - piece.paths.start)
        paths = jax.tree.map(lambda x: x[..., own], self._tree(arrays, self._shapes[0]))
        if self.room > block.room:
            with precision(self.spec.dtype):
                paths = to_numpy(self.cells.with_room(paths, self.room - block.room))
        return _Progress(block.t, paths, log, recorded, effort)

    def _stored(self, piece: Piece) -> Arrays | None:
        """The rows of the batch's cells, from the blocks that hold them."""
        if not piece.blocks or self.session.blocks is None:
            return None
        wanted = self._shapes[piece.blocks[0].t >= self.batch.steps :]
        names = {name for tree in wanted for name in self._arrays(tree)} - {_INDEX}
        pairs = zip(piece.blocks, self.batch.simulations, strict=True)
        parts = []
        for block, alike in groupby(self.batch.padded(list(pairs)), lambda pair: pair[0]):
            arrays = self.session.blocks.load(block)
            if arrays is None or not names <= arrays.keys():
                return None
            rows = [block.rows[simulation.key] for _, simulation in alike]
            parts.append({name: arrays[name][rows] for name in names})
            # Another sweep may have kept the trajectories for its baseline.
            parts[-1][".trajectories"] = parts[-1][".trajectories"][..., : self.spec.trajectories]
        return {name: np.concatenate([part[name] for part in parts]) for name in names}

    def _advanced(self, paths: range, now: _Progress) -> _Progress:
        """At the next checkpoint."""
        session, times, runner = self.session, self.spec.times, self._runner
        stop = self._next_checkpoint(now.t)
        saved = 0 if now.log is None else int(np.searchsorted(times, now.t, "right"))
        work = len(self.batch.simulations) * len(paths) * (stop - now.t)
        began = compiled = time.perf_counter()
        mine, log, reported = now.paths, None, 0

        def report(done: int, total: int) -> None:
            nonlocal compiled, reported
            compiled = compiled if done else time.perf_counter()
            session.meter.advance(work * (done - reported) / (total or 1))
            reported = done

        if self.team.share(paths):
            mine, log = runner.run(mine, now.t, stop, saved, report)
        if self.team.size > 1:
            log = merge_logs(self._all_logs(paths, log), self.spec.trajectories)
        seconds, (backend, reason) = time.perf_counter() - compiled, runner.choice
        where = environment(session.placement, self.team.size)
        where |= {"backend": backend.name, "backend_reason": reason}
        now.effort.add(Effort(compiled - began + self._checking_seconds, seconds, work, [where]))
        self._checking_seconds, session.pace[id(self.batch.varying)] = 0, (stop - now.t) / seconds
        log = log if now.log is None else jax.tree.map(partial(_joined, saved), now.log, log)
        new = (np.arange(len(times)) >= saved) & (times <= stop)
        return _Progress(stop, mine, log, now.recorded | new, now.effort)

    def _next_checkpoint(self, t: int) -> int:
        session, steps = self.session, self.batch.steps
        if session.blocks is None:
            return steps
        seconds = max(session.checkpoint_seconds, session.gathering_seconds / _MOST_GATHERING_SHARE)
        wanted = t + session.pace.get(id(self.batch.varying), 0) * seconds
        return int(self.team.leader(lambda: b"%d" % segment_end_near(wanted, t, steps)))

    def _save(self, paths: range, now: _Progress) -> None:
        if (blocks := self.session.blocks) is None:
            return
        keys = [simulation.key for simulation in self.batch.simulations]
        arrays = {name: x[: len(keys), now.recorded] for name, x in self._arrays(now.log).items()}
        header = {"keys": keys, "paths": [paths.start, paths.stop], "t": now.t, "room": self.room}
        header |= {"times": self.spec.times[now.recorded].tolist(), "effort": str(now.effort)}
        header |= {"paired": self.spec.pairs}
        size = size_in_bytes(self._shapes[0]) * len(paths) * len(keys) // self.batch.size
        others = blocks.state_bytes_beside(Block(**header))
        if now.t < self.batch.steps or others + size <= self.session.state_bytes:
            state = self._arrays(self._whole(now.paths))
            arrays |= {name: x[: len(keys)] for name, x in state.items() if name != _INDEX}
            header["state_bytes"] = size
        else:
            self.session.over_budget = True
        blocks.save(Block(**header), arrays)

    def _all_logs(self, paths: range, log: Log | None) -> Iterator[tuple[Log, int]]:
        for rank, packed in enumerate(self.team.gather(pack(self._arrays(log)), to_all=True)):
            if count := len(self.team.share(paths, rank)):
                yield self._tree(unpack(packed), self._shapes[1]), count

    def _whole(self, mine: Paths | range) -> Paths | None:
        """The range's paths, on process 0. A process with no share has an empty range."""
        if self.team.size == 1:
            return jax.device_get(mine)
        began = time.perf_counter()
        packed = self.team.gather(pack(self._arrays(mine)) if mine else b"")
        self.session.gathering_seconds = time.perf_counter() - began
        parts = [self._tree(unpack(part), self._shapes[0]) for part in packed if part]
        return jax.tree.map(lambda *x: np.concatenate(x, axis=-1), *parts) if parts else None

    def _arrays(self, tree: PyTree) -> Arrays:
        return name_arrays(tree, self.spec.statistics)

    def _tree(self, arrays: Arrays, like: PyTree) -> PyTree:
        return build_tree(arrays, like, self.spec.statistics)


def _joined(saved: int, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    return np.concatenate([earlier[:, :saved], later[:, saved:]], axis=1)
