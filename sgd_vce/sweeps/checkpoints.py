"""TODO"""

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
from ..engine.segments import segment_end_near
from ..store.blocks import (
    INDEX,
    TRAJECTORIES,
    Arrays,
    Block,
    Blocks,
    Layouts,
    build_tree,
    name_arrays,
)
from ..store.results import Effort, environment
from ..store.store import Store
from .batches import Batch, Piece
from .dataset import THEORY, Sheet, write_rows
from .predictions import find_refusals, plan_questions
from .spec import Spec
from .team import Message
from .work import Crew, Stretch, as_plain_arrays

# SECTION: Take a batch through time, one range of paths at a time, and store it at checkpoints.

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


# SECTION: Fill in the theory: computed beside the simulation, shared among processes, and stored.


class Theory:
    """The theory of some cells, on process 0. The workers compute what is not stored."""

    def __init__(self, session: Session, sheet: Sheet, store: Store | None) -> None:
        self.session, self.sheet, self.store = session, sheet, store
        self._keys: dict[int, str] = {}
        self._unsaved: list[int] = []
        self._awaited = 0

    def start(self, cells: np.ndarray, layouts: Layouts) -> None:
        crew, sheet = self.session.crew, self.sheet
        if self.store is not None and len(cells):
            self._keys = self.store.list_theory_keys(sheet, cells.tolist())
            cells = self._read_stored(self.store)
        for refused, notes in find_refusals(sheet.spec.grid, cells):
            write_rows(sheet.arrays, refused, notes)
            self._unsaved += refused.tolist()
        cells = np.setdiff1d(cells, self._unsaved).astype(int)
        self._awaited = len(cells)
        if not self._awaited:
            return

        questions, orders = plan_questions(crew.worker.linearised, cells, layouts), []
        for rank in range(crew.team.size):
            # A process takes consecutive cells, so that it compiles for few structures.
            share, first, its_questions = crew.team.share(range(len(cells)), rank), 0, []
            for question in questions:
                its_cells = question.cells[max(share.start - first, 0) : max(share.stop - first, 0)]
                first += len(question.cells)
                if its_cells:
                    its_questions.append(question._replace(cells=its_cells))
            orders.append(Message({"questions": its_questions}, {}))
        crew.order("start_theory", orders)

    def collect(self) -> None:
        """Wait for every cell, and write it into the sheet."""
        session, saved_at = self.session, time.monotonic()
        session.meter.begin("Computing the theory", self._awaited)
        while self._awaited:
            for reply in session.crew.order_all("take_theory", {}):
                cells = reply.header["cells"]
                write_rows(self.sheet.arrays, np.array(cells, int), reply.arrays)
                self._unsaved += cells
                self._awaited -= len(cells)
                session.meter.advance(len(cells))
            if time.monotonic() - saved_at > session.checkpoint_seconds:
                self._save()
                saved_at = time.monotonic()
        self._save()

    def _save(self) -> None:
        cells, self._unsaved = self._unsaved, []
        if self.store is not None and cells:
            rows = as_plain_arrays({name: self.sheet.arrays[name][cells] for name in THEORY})
            self.store.blocks.save(Block(keys=[self._keys[cell] for cell in cells]), rows)

    def _read_stored(self, store: Store) -> np.ndarray:
        """Fill in the cells that are stored, and return the others."""
        held, lacking = defaultdict[Block, list[int]](list), list[int]()
        for cell, key in self._keys.items():
            blocks = store.blocks.of[key]
            (held[blocks[0]] if blocks else lacking).append(cell)
        for block, cells in held.items():
            arrays = store.blocks.load(block)
            if arrays is None:
                lacking += cells
                continue
            rows = [block.rows[self._keys[cell]] for cell in cells]
            write_rows(self.sheet.arrays, cells, {name: x[rows] for name, x in arrays.items()})
        return np.array(sorted(lacking), int)
