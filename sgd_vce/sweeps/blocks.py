"""Run the blocks of a batch: in stretches of time, shared among processes, stored as they go."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from math import ceil
from typing import NamedTuple

import jax
import numpy as np

from ..core.arrays import to_numpy
from ..core.dtypes import precision
from ..engine.backend import Backend
from ..engine.cells import Cells, blank_log, start_paths
from ..engine.driver import Stretch, run_in_threads
from ..engine.loop import LEG, Course
from ..engine.records import Log, merge_logs
from ..engine.state import Paths
from ..engine.tiling import choose_tile
from .batches import Batch, course_of
from .meter import Meter
from .spec import Spec
from .store.packing import flattened, pack, unflattened, unpack
from .store.provenance import Effort, environment
from .store.store import Store
from .team import Team


class _Job(NamedTuple):
    """What the blocks of one batch have in common."""

    batch: Batch
    cells: Cells
    course: Course
    paths_like: Paths
    log_like: Log
    most_paths: int  # that one process has of a block


@dataclass
class BlockRunner:
    spec: Spec
    backend: Backend
    team: Team
    store: Store
    meter: Meter
    checkpoint_seconds: float
    effort: Effort = field(default_factory=Effort)
    _steps_per_stretch: dict[int, float] = field(default_factory=dict)

    def run(self, number: int, batch: Batch) -> Log:
        """The batch's records over all paths."""
        cells, most = batch.cells(), ceil(max(map(len, batch.blocks)) / self.team.size)
        course = course_of(self.spec, batch.simulations[0].burn_in, self.backend.accelerated)
        with precision(self.spec.dtype), np.errstate(all="ignore"):
            paths = start_paths.eval_shape(cells, np.zeros(most, np.uint32), True, batch.room)
            job = _Job(
                batch, cells, course, paths, blank_log.eval_shape(cells, course, paths), most
            )
            logs = (
                (self._run_block(job, f"paths-{number}-{k}", block), len(block))
                for k, block in enumerate(batch.blocks)
            )
            return merge_logs(logs, self.spec.trajectories)

    def _run_block(self, job: _Job, name: str, block: range) -> Log:
        members = [(member.cells[0], member.is_twin) for member in job.batch.simulations]
        shapes = [leaf.shape[:-1] for leaf in jax.tree.leaves((job.paths_like, job.log_like))]
        content, steps, mine = (
            repr((members, block, shapes)),
            job.batch.steps,
            self.team.share(block),
        )
        t, saved, log, effort = 1, 0, None, Effort()
        if packed := self.store.load(name, content):
            stored = unpack(packed)
            t, saved, effort = int(stored["t"]), int(stored["saved"]), Effort.of(stored["effort"])
            log = unflattened("log", stored, job.log_like)
            self.meter.skip(len(members) * len(block) * (t - 1))
        if log is None:
            paths = self._start(job, mine, effort)
        elif t < steps:
            own = slice(mine.start - block.start, mine.stop - block.start)
            paths = jax.tree.map(
                lambda x: x[..., own], unflattened("paths", stored, job.paths_like)
            )

        while log is None or t < steps:
            stretch = Stretch(t, saved, self._next_stop(job, t))
            paths, new = self._advance(job, block, paths, stretch, effort)
            log = new if log is None else jax.tree.map(partial(_joined, saved), log, new)
            t, saved = stretch.stop, int(np.searchsorted(self.spec.times, stretch.stop, "right"))
            if self.store.keeps:
                state = flattened("paths", self._whole(job, paths) if t < steps else None)
                packed = pack(
                    t=t, saved=saved, effort=str(effort), **flattened("log", log), **state
                )
                self.store.save(name, content, packed)
        self.effort.add(effort)
        return log

    def _start(self, job: _Job, mine: range, effort: Effort) -> Paths:
        began, index = time.perf_counter(), mine.start + np.arange(job.most_paths, dtype=np.uint32)
        paths = to_numpy(start_paths(job.cells, index, job.course.burn_in == 0, job.batch.room))
        effort.compile_seconds += time.perf_counter() - began
        return jax.tree.map(lambda x: x[..., : len(mine)], paths)

    def _next_stop(self, job: _Job, t: int) -> int:
        """A stretch ends where a leg would anyway, so stopping there changes no rounding."""
        if not self.store.keeps:
            return job.batch.steps
        wanted = t + self._steps_per_stretch.get(id(job.batch.varying), 0)
        stop = min(max(int(wanted) // LEG, t // LEG + 1) * LEG, job.batch.steps)
        return int(self.team.leader(lambda: b"%d" % stop))

    def _advance(
        self, job: _Job, block: range, paths: Paths, stretch: Stretch, effort: Effort
    ) -> tuple[Paths, Log]:
        """This process's paths at the end of the stretch, and the log of all processes' paths."""
        steps, log = stretch.stop - stretch.start, None
        work = len(job.batch.simulations) * len(block) * steps
        began = compiled = time.perf_counter()
        reported = 0

        def report(done: int, total: int) -> None:
            nonlocal compiled, reported
            compiled = compiled if done else time.perf_counter()
            self.meter.advance(work * (done - reported) / (total or 1))
            reported = done

        if len(paths.index):
            tile = choose_tile(job.batch.path, job.most_paths, self.backend.workers, self.backend)
            paths, log = run_in_threads(
                job.cells, job.course, paths, stretch, tile, self.backend, report
            )
        where = environment(self.backend, self.team.size)
        if self.team.size > 1:
            log = merge_logs(self._all_logs(job, block, log), self.spec.trajectories)
        seconds = time.perf_counter() - compiled
        effort.add(Effort(compiled - began, seconds, work, [where]))
        self._steps_per_stretch[id(job.batch.varying)] = steps * self.checkpoint_seconds / seconds
        assert log is not None
        return paths, log

    def _all_logs(self, job: _Job, block: range, log: Log | None) -> Iterator[tuple[Log, int]]:
        for rank, packed in enumerate(self.team.gather(pack(**flattened("log", log)), to_all=True)):
            if count := len(self.team.share(block, rank)):
                yield unflattened("log", unpack(packed), job.log_like), count

    def _whole(self, job: _Job, paths: Paths) -> Paths | None:
        """The block's paths, on process 0."""
        if self.team.size == 1:
            return paths
        packed = self.team.gather(pack(**flattened("paths", paths)))
        parts = [unflattened("paths", unpack(part), job.paths_like) for part in packed]
        return jax.tree.map(lambda *x: np.concatenate(x, axis=-1), *parts) if parts else None


def _joined(saved: int, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    return np.concatenate([earlier[:, :saved], later[:, saved:]], axis=1)
