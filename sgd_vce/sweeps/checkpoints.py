"""Take a batch through time, one range of paths at a time, and store it at checkpoints."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from ..core.meter import Meter
from ..engine.records import Log, merge_logs
from ..engine.segments import segment_end_near
from ..store.blocks import Block, Blocks
from ..store.names import INDEX, TRAJECTORIES, Arrays, build_tree, name_arrays
from ..store.provenance import Effort, environment
from .batches import Batch, Piece
from .spec import Spec
from .work import Crew, Stretch

_MOST_EXCHANGE_SHARE = 0.1  # of the time between checkpoints


@dataclass
class Session:
    """What the batches of one sweep share, on process 0.

    Attributes:
        state_bytes: the most that the folder may keep of finished paths.
        spent: the time that this call has taken to simulate.
        compile_seconds: spent on compiling ahead, and not counted in a block yet.
        pace: the path-steps a second of each structure.
        exchange_seconds: how long the processes last took to pass their paths' states.
    """

    crew: Crew
    meter: Meter
    checkpoint_seconds: float
    state_bytes: float
    spent: Effort = field(default_factory=Effort)
    over_budget: bool = False
    compile_seconds: float = 0
    pace: dict[object, float] = field(default_factory=dict)
    exchange_seconds: float = 0


class _Reached(NamedTuple):
    """A range of paths at time t."""

    t: int
    state: Arrays  # It is empty at t = 1, and where it is not needed.
    room: int  # in that state
    log: Log | None
    recorded: np.ndarray  # which of the save times the log has
    effort: Effort


class BatchRunner:
    def __init__(self, session: Session, spec: Spec, batch: Batch, blocks: Blocks | None) -> None:
        self.session, self.spec, self.batch, self.blocks = session, spec, batch, blocks
        going_on = [piece.blocks[0] for piece in batch.pieces if piece.blocks]
        rooms = [block.room for block in going_on if block.t < batch.steps]
        self.room = max([batch.plan.room, *rooms])

    def run(self, effort: Effort) -> tuple[Log, np.ndarray]:
        """The batch's log over all paths, and which of the save times it is complete at.

        The time that it took, here or in stored blocks, is added to `effort`.
        """
        recorded = self.spec.times <= self.batch.steps

        def finish_pieces() -> Iterator[tuple[Log, int]]:
            for piece in self.batch.pieces:
                now = self._resume(piece)
                while now.log is None or now.t < self.batch.steps:
                    now = self._advance(piece.paths, now)
                effort.add(now.effort)
                recorded[~now.recorded] = False
                yield now.log, len(piece.paths)

        with np.errstate(all="ignore"):
            return merge_logs(finish_pieces(), self.spec.trajectories), recorded

    def compile_ahead(self) -> None:
        """Begin to compile this batch's programs, while other batches compile or run."""
        began, widest = time.perf_counter(), max(self.batch.pieces, key=lambda x: len(x.paths))
        from_start = not all(piece.blocks for piece in self.batch.pieces)
        self.session.crew.worker.compile(self._describe(widest.paths), from_start)
        self.session.compile_seconds += time.perf_counter() - began

    def _describe(self, paths: range) -> Stretch:
        batch = self.batch
        return Stretch(batch.leads.tolist(), batch.is_twin, batch.plan.layout, self.room, paths)

    def _resume(self, piece: Piece) -> _Reached:
        """Where the stored blocks leave the piece, or else its start."""
        times, footprint = self.spec.times, self.batch.plan.footprint
        log_names = set(name_arrays(footprint.row, self.spec.statistics))
        state_names = set(name_arrays(footprint.path, self.spec.statistics)) - {INDEX}
        if piece.blocks and piece.blocks[0].t >= self.batch.steps:
            state_names = set()
        arrays = self._load(piece, log_names | state_names)
        if arrays is None:
            return _Reached(1, {}, self.room, None, np.zeros(len(times), bool), Effort())

        block, effort = piece.blocks[0], Effort()
        for source, members in _group_by_block(piece).items():
            effort.add(Effort.of(source.effort).times(len(members) / len(source.keys)))
        recorded, rows = np.isin(times, block.times), np.searchsorted(block.times, times)

        def spread(stored: np.ndarray) -> np.ndarray:
            all_times = np.zeros((len(stored), len(times), *stored.shape[2:]), stored.dtype)
            all_times[:, recorded] = stored[:, rows[recorded]]
            return all_times

        log = jax.tree.map(spread, build_tree(arrays, footprint.row, self.spec.statistics))
        state = {name: x for name, x in arrays.items() if name in state_names}
        return _Reached(block.t, state, block.room, log, recorded, effort)

    def _load(self, piece: Piece, names: set[str]) -> Arrays | None:
        """These arrays of the batch's simulations, or None if a block lacks them or is damaged."""
        if not piece.blocks or self.blocks is None:
            return None
        parts, order = [], []
        for block, members in _group_by_block(piece).items():
            arrays = self.blocks.load(block)
            if arrays is None or not names <= arrays.keys():
                return None
            rows = [block.rows[self.batch.keys[member]] for member in members]
            part = {name: arrays[name][rows] for name in names}
            # Another sweep may have kept the trajectories for its baseline.
            part[TRAJECTORIES] = part[TRAJECTORIES][..., : self.spec.trajectories]
            parts.append(part)
            order += members
        places = np.argsort(order)
        return {name: np.concatenate([part[name] for part in parts])[places] for name in names}

    def _advance(self, paths: range, now: _Reached) -> _Reached:
        """The piece at its next checkpoint, where it is stored."""
        session, times = self.session, self.spec.times
        lanes = len(self.batch.leads) * len(paths)
        stop = self._find_checkpoint(now.t, lanes)
        saved = 0 if now.log is None else int(np.searchsorted(times, now.t, "right"))
        recorded = now.recorded | ((np.arange(len(times)) >= saved) & (times <= stop))
        header = self._make_header(paths, stop, recorded)
        stretch = self._describe(paths)._replace(
            start=now.t,
            stop=stop,
            saved=saved,
            more_room=self.room - now.room,
            keeps_state="state_bytes" in header,
        )

        work, began = lanes * (stop - now.t), time.perf_counter()
        done = session.crew.simulate(stretch, now.state, lambda x: session.meter.advance(x * work))
        seconds = time.perf_counter() - began - done.compile_seconds
        where = environment(self.batch.plan.placement, session.crew.team.size) | done.backend
        effort = Effort(done.compile_seconds + session.compile_seconds, seconds, work, [where])
        now.effort.add(effort)
        session.spent.add(effort)
        session.compile_seconds, session.exchange_seconds = 0, seconds - done.run_seconds
        session.pace[self.batch.cells.signature] = work / done.run_seconds

        logs = (
            (build_tree(log, self.batch.plan.footprint.row, self.spec.statistics), count)
            for log, count in done.logs
        )
        log = merge_logs(logs, self.spec.trajectories)
        if now.log is not None:
            log = jax.tree.map(partial(_join_times, saved), now.log, log)
        if self.blocks is not None:
            arrays = {k: x[:, recorded] for k, x in name_arrays(log, self.spec.statistics).items()}
            self.blocks.save(Block(**header, effort=str(now.effort)), arrays | done.state)
        return _Reached(stop, done.state, self.room, log, recorded, now.effort)

    def _find_checkpoint(self, t: int, lanes: int) -> int:
        session, steps = self.session, self.batch.steps
        if self.blocks is None:
            return steps
        seconds = session.checkpoint_seconds
        if session.crew.team.size > 1:
            seconds = max(seconds, session.exchange_seconds / _MOST_EXCHANGE_SHARE)
        pace = session.pace.get(self.batch.cells.signature, 0)
        return segment_end_near(t + seconds * pace / lanes, t, steps)

    def _make_header(self, paths: range, t: int, recorded: np.ndarray) -> dict:
        """The header of the block at time t. It has `state_bytes` if the states are kept."""
        if self.blocks is None:
            return {}
        header = {
            "keys": self.batch.keys,
            "paths": [paths.start, paths.stop],
            "t": t,
            "room": self.room,
            "times": self.spec.times[recorded].tolist(),
            "paired": self.spec.pairs,
        }
        size = self.batch.plan.footprint.state * len(paths) * len(self.batch.keys)
        others = self.blocks.state_bytes_beside(Block(**header))
        if t < self.batch.steps or others + size <= self.session.state_bytes:
            return header | {"state_bytes": size}
        self.session.over_budget = True
        return header


def _group_by_block(piece: Piece) -> dict[Block, list[int]]:
    """Which of the batch's simulations each block holds."""
    members = defaultdict(list)
    for member, block in enumerate(piece.blocks):
        members[block].append(member)
    return members


def _join_times(saved: int, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    return np.concatenate([earlier[:, :saved], later[:, saved:]], axis=1)
