"""Take a batch through time, one range of paths after another, and store it at checkpoints."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from ..core.host import Meter
from ..engine.results import Log, merge_logs
from ..engine.segments import find_segment_end
from ..store.blocks import INDEX, TRAJECTORIES, Arrays, Block, build_tree, name_arrays
from ..store.results import Effort, describe_environment
from ..store.store import Store
from .batches import Batch, Piece
from .spec import Spec
from .work import Crew, Stretch

# The most of the time between checkpoints that processes may spend on passing states around.
_MOST_EXCHANGE_SHARE = 0.1


@dataclass
class Session:
    """What the batches of one sweep share, on process 0.

    Attributes:
        state_bytes: the most that the folder may keep of finished paths.
        spent: the time that this call has taken to simulate.
        is_over_budget: whether some final states were not kept, for lack of space.
        compile_seconds: spent on compiling ahead, and not counted in a block yet.
        pace: the path-steps a second of each structure.
        exchange_seconds: how long the processes last took to pass their paths' states.
    """

    crew: Crew
    meter: Meter
    checkpoint_seconds: float
    state_bytes: float
    spent: Effort = field(default_factory=Effort)
    is_over_budget: bool = False
    compile_seconds: float = 0
    pace: dict[object, float] = field(default_factory=dict)
    exchange_seconds: float = 0

    def report_budget(self) -> None:
        """Tell the user if some final states were not kept."""
        if self.is_over_budget:
            self.meter.say(
                f"The paths' final states exceed the budget of {self.state_bytes / 1e6:g} MB, "
                "so some are not kept. A longer horizon will run those paths again from the start."
            )


class _Checkpoint(NamedTuple):
    """A range of paths at time t."""

    t: int
    state: Arrays  # It is empty at t = 1, and where it is not needed.
    room: int  # in that state
    log: Log | None
    recorded: np.ndarray  # which of the save times the log has
    effort: Effort


class BatchRunner:
    """Simulates one batch. With a store, it goes on from the stored blocks and saves new ones."""

    def __init__(self, session: Session, spec: Spec, batch: Batch, store: Store | None) -> None:
        self.session, self.spec, self.batch = session, spec, batch
        self.blocks = store.blocks if store else None
        # A stored state may have more room than this horizon needs, and it cannot shrink.
        stored = [piece.blocks[0] for piece in batch.pieces if piece.blocks]
        rooms = [block.room for block in stored if block.t < batch.steps]
        self.room = max([batch.plan.room, *rooms])

    def run(self, effort: Effort) -> tuple[Log, np.ndarray]:
        """Return the batch's log over all paths, and which of the save times it is complete at.

        The time that it took, here or in stored blocks, is added to `effort`.
        """
        recorded = self.spec.times <= self.batch.steps

        # The logs merge as they come, so that memory does not grow with the paths.
        def finish_pieces() -> Iterator[tuple[Log, int]]:
            for piece in self.batch.pieces:
                latest = self._resume(piece)
                while latest.log is None or latest.t < self.batch.steps:
                    latest = self._advance(piece.paths, latest)
                effort.add(latest.effort)
                recorded[~latest.recorded] = False
                yield latest.log, len(piece.paths)

        with np.errstate(all="ignore"):
            return merge_logs(finish_pieces(), self.spec.logged_paths), recorded

    def compile_ahead(self) -> None:
        """Begin to compile this batch's programs, while other batches compile or run."""
        began = time.perf_counter()
        widest = max(self.batch.pieces, key=lambda piece: len(piece.paths))
        from_start = not all(piece.blocks for piece in self.batch.pieces)
        self.session.crew.worker.compile(self._make_stretch(widest.paths), from_start)
        self.session.compile_seconds += time.perf_counter() - began

    def _make_stretch(self, paths: range) -> Stretch:
        batch = self.batch
        return Stretch(batch.leads.tolist(), batch.is_twin, batch.plan.layout, self.room, paths)

    def _resume(self, piece: Piece) -> _Checkpoint:
        """Return where the stored blocks leave the piece, or else its start."""
        times, statistics, footprint = (
            self.spec.times,
            self.spec.statistics,
            self.batch.plan.footprint,
        )
        log_names = set(name_arrays(footprint.row, statistics))
        state_names = set(name_arrays(footprint.path, statistics)) - {INDEX}
        if piece.blocks and piece.blocks[0].t >= self.batch.steps:
            state_names = set()  # Finished paths need no state.
        arrays = self._load(piece, log_names | state_names)
        if arrays is None:
            return _Checkpoint(1, {}, self.room, None, np.zeros(len(times), bool), Effort())

        effort = Effort()
        for source, members in _group_by_block(piece).items():
            effort.add(Effort.from_json(source.effort).scale(len(members) / len(source.keys)))
        # The blocks of a piece all have the same time, save times and room.
        block = piece.blocks[0]
        recorded = np.isin(times, block.times)
        rows = np.searchsorted(block.times, times)

        def spread_over_times(stored: np.ndarray) -> np.ndarray:
            spread = np.zeros((len(stored), len(times), *stored.shape[2:]), stored.dtype)
            spread[:, recorded] = stored[:, rows[recorded]]
            return spread

        log = jax.tree.map(spread_over_times, build_tree(arrays, footprint.row, statistics))
        state = {name: x for name, x in arrays.items() if name in state_names}
        return _Checkpoint(block.t, state, block.room, log, recorded, effort)

    def _load(self, piece: Piece, names: set[str]) -> Arrays | None:
        """Return these arrays of the piece, or None if a block lacks them or is damaged."""
        if not piece.blocks or self.blocks is None:
            return None
        parts, order = [], []
        for block, members in _group_by_block(piece).items():
            arrays = self.blocks.load(block)
            if arrays is None or not names <= arrays.keys():
                return None
            rows = [block.rows[self.batch.keys[member]] for member in members]
            part = {name: arrays[name][rows] for name in names}
            # Another sweep may have kept more paths.
            part[TRAJECTORIES] = part[TRAJECTORIES][..., : self.spec.count_logged(piece.paths)]
            parts.append(part)
            order += members
        places = np.argsort(order)
        return {name: np.concatenate([part[name] for part in parts])[places] for name in names}

    def _advance(self, paths: range, last: _Checkpoint) -> _Checkpoint:
        """Simulate the paths up to their next checkpoint, store that, and return it."""
        session, times, statistics = self.session, self.spec.times, self.spec.statistics
        cell_paths = len(self.batch.leads) * len(paths)
        stop = self._choose_stop(last.t, cell_paths)
        saved = 0 if last.log is None else int(np.searchsorted(times, last.t, "right"))
        recorded = last.recorded | ((np.arange(len(times)) >= saved) & (times <= stop))
        header = self._make_header(paths, stop, recorded)
        stretch = self._make_stretch(paths)._replace(
            start=last.t,
            stop=stop,
            saved=saved,
            more_room=self.room - last.room,
            keeps_state="state_bytes" in header,
        )

        work = cell_paths * (stop - last.t)
        began = time.perf_counter()
        done = session.crew.simulate(
            stretch, last.state, lambda share: session.meter.advance(share * work)
        )
        seconds = time.perf_counter() - began - done.compile_seconds
        place = describe_environment(self.batch.plan.placement, session.crew.team.size)
        compile_seconds = done.compile_seconds + session.compile_seconds
        effort = Effort(compile_seconds, seconds, work, [place | done.backend])
        last.effort.add(effort)
        session.spent.add(effort)
        session.compile_seconds = 0
        session.exchange_seconds = seconds - done.run_seconds
        session.pace[self.batch.cells.signature] = work / done.run_seconds

        row = self.batch.plan.footprint.row
        logs = ((build_tree(arrays, row, statistics), count) for arrays, count in done.logs)
        log = merge_logs(logs, self.spec.count_logged(paths))
        if last.log is not None:
            log = jax.tree.map(partial(_join_times, saved), last.log, log)
        if self.blocks is not None:
            arrays = {name: x[:, recorded] for name, x in name_arrays(log, statistics).items()}
            self.blocks.save(Block(**header, effort=last.effort.to_json()), arrays | done.state)
        return _Checkpoint(stop, done.state, self.room, log, recorded, last.effort)

    def _choose_stop(self, t: int, cell_paths: int) -> int:
        """Return the time of the next checkpoint, by the pace that these cells last had."""
        session, steps = self.session, self.batch.steps
        if self.blocks is None:
            return steps
        seconds = session.checkpoint_seconds
        if session.crew.team.size > 1:
            seconds = max(seconds, session.exchange_seconds / _MOST_EXCHANGE_SHARE)
        pace = session.pace.get(self.batch.cells.signature, 0)
        # With no pace yet, this is the end of the present segment, and that stretch measures it.
        # A stop at a segment's end changes no rounding.
        return find_segment_end(t + seconds * pace / cell_paths, t, steps)

    def _make_header(self, paths: range, t: int, recorded: np.ndarray) -> dict:
        """Return the header of the block at time t. It has `state_bytes` if the states are kept."""
        if self.blocks is None:
            return {}
        header = {
            "keys": self.batch.keys,
            "paths": [paths.start, paths.stop],
            "t": t,
            "room": self.room,
            "times": self.spec.times[recorded].tolist(),
            "deviations": self.spec.count_deviations(paths),
        }
        size = self.batch.plan.footprint.state * len(paths) * len(self.batch.keys)
        others = self.blocks.measure_other_states(Block(**header))
        # Unfinished paths keep their states whatever the budget, as they go on from them.
        if t < self.batch.steps or others + size <= self.session.state_bytes:
            return header | {"state_bytes": size}
        self.session.is_over_budget = True
        return header


def _group_by_block(piece: Piece) -> dict[Block, list[int]]:
    """Return which of the batch's simulations each block holds."""
    members = defaultdict(list)
    for member, block in enumerate(piece.blocks):
        members[block].append(member)
    return members


def _join_times(saved: int, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Return the first `saved` times of one log's array, followed by the rest of the other's."""
    return np.concatenate([earlier[:, :saved], later[:, saved:]], axis=1)
