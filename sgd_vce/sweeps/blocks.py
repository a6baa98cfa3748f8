"""Run the blocks of a batch: shared among processes, and stored at checkpoints."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from math import ceil

import jax
import numpy as np

from ..core.meter import Meter
from ..engine.first_use import checked_runner
from ..engine.placement import Placement
from ..engine.records import Log, merge_logs
from ..engine.runner import Runner
from ..engine.segments import segment_end_near
from ..engine.state import Paths
from ..engine.tiling import standard_tile
from .batches import Batch
from .spec import Spec
from .store.packing import flattened, pack, unflattened, unpack
from .store.provenance import Effort, environment
from .store.store import Store
from .team import Team

_MOST_GATHERING_SHARE = 0.1  # of the time between checkpoints


@dataclass
class BlockRunner:
    spec: Spec
    placement: Placement
    team: Team
    store: Store
    meter: Meter
    checkpoint_seconds: float
    effort: Effort = field(default_factory=Effort)
    _pace: dict[int, float] = field(default_factory=dict)  # steps a second, for each structure
    _gathering_seconds: float = 0
    _checking_seconds: float = 0  # of a new kernel, until a block has counted them as compiling

    def run(self, number: int, batch: Batch) -> Log:
        """The batch's records over all paths."""
        first, most = batch.simulations[0], ceil(max(map(len, batch.blocks)) / self.team.size)
        size, room = (
            standard_tile(batch.path, most, self.placement),
            first.dynamics.room_for(first.steps),
        )
        save_at, began = self.spec.save_at(first.burn_in), time.perf_counter()
        runner = checked_runner(batch.cells(), save_at, room, size, most, self.placement)
        self._checking_seconds = time.perf_counter() - began
        with np.errstate(all="ignore"):
            logs = (
                (self._run_block(batch, runner, f"paths-{number}-{k}", block), len(block))
                for k, block in enumerate(batch.blocks)
            )
            return merge_logs(logs, self.spec.trajectories)

    def _run_block(self, batch: Batch, runner: Runner, name: str, block: range) -> Log:
        members = [(member.cells[0], member.is_twin) for member in batch.simulations]
        shapes = [leaf.shape[:-1] for leaf in jax.tree.leaves(runner.shapes)]
        content, mine = repr((members, block, shapes)), self.team.share(block)
        t, saved, log, effort = 1, 0, None, Effort()
        paths: Paths | range = mine
        if packed := self.store.load(name, content):
            stored = unpack(packed)
            t, saved, effort = int(stored["t"]), int(stored["saved"]), Effort.of(stored["effort"])
            log = unflattened("log", stored, runner.shapes[1])
            self.meter.skip(len(members) * len(block) * (t - 1))
            if t < batch.steps and mine:
                own = slice(mine.start - block.start, mine.stop - block.start)
                whole = unflattened("paths", stored, runner.shapes[0])
                paths = jax.tree.map(lambda x: x[..., own], whole)

        while log is None or t < batch.steps:
            stop = self._next_checkpoint(batch, t)
            paths, new = self._advance(batch, runner, block, paths, (t, stop, saved), effort)
            log = new if log is None else jax.tree.map(partial(_joined, saved), log, new)
            t, saved = stop, int(np.searchsorted(self.spec.times, stop, "right"))
            if self.store.keeps:
                state = flattened("paths", self._whole(runner, paths) if t < batch.steps else None)
                numbers = {"t": t, "saved": saved, "effort": str(effort)}
                self.store.save(name, content, pack(**numbers, **flattened("log", log), **state))
        self.effort.add(effort)
        return log

    def _next_checkpoint(self, batch: Batch, t: int) -> int:
        if not self.store.keeps:
            return batch.steps
        seconds = max(self.checkpoint_seconds, self._gathering_seconds / _MOST_GATHERING_SHARE)
        wanted = t + self._pace.get(id(batch.varying), 0) * seconds
        return int(self.team.leader(lambda: b"%d" % segment_end_near(wanted, t, batch.steps)))

    def _advance(
        self,
        batch: Batch,
        runner: Runner,
        block: range,
        paths: Paths | range,
        span: tuple[int, int, int],
        effort: Effort,
    ) -> tuple[Paths | range, Log]:
        """This process's paths at the next checkpoint, and the log of all processes' paths."""
        steps, log = span[1] - span[0], None
        work = len(batch.simulations) * len(block) * steps
        began = compiled = time.perf_counter()
        reported = 0

        def report(done: int, total: int) -> None:
            nonlocal compiled, reported
            compiled = compiled if done else time.perf_counter()
            self.meter.advance(work * (done - reported) / (total or 1))
            reported = done

        if self.team.share(block):
            paths, log = runner.run(paths, *span, report)
        if self.team.size > 1:
            log = merge_logs(self._all_logs(runner, block, log), self.spec.trajectories)
        seconds, (backend, reason) = time.perf_counter() - compiled, runner.choice
        where = environment(self.placement, self.team.size)
        where |= {"backend": backend.name, "backend_reason": reason}
        effort.add(Effort(compiled - began + self._checking_seconds, seconds, work, [where]))
        self._checking_seconds = 0
        self._pace[id(batch.varying)] = steps / seconds
        assert log is not None
        return paths, log

    def _all_logs(self, runner: Runner, block: range, log: Log | None) -> Iterator[tuple[Log, int]]:
        for rank, packed in enumerate(self.team.gather(pack(**flattened("log", log)), to_all=True)):
            if count := len(self.team.share(block, rank)):
                yield unflattened("log", unpack(packed), runner.shapes[1]), count

    def _whole(self, runner: Runner, paths: Paths | range) -> Paths | range | None:
        """The block's paths, on process 0. A process with no share has an empty range."""
        if self.team.size == 1:
            return paths
        began = time.perf_counter()
        packed = self.team.gather(pack(**flattened("paths", paths)) if paths else b"")
        self._gathering_seconds = time.perf_counter() - began
        parts = [unflattened("paths", unpack(part), runner.shapes[0]) for part in packed if part]
        return jax.tree.map(lambda *x: np.concatenate(x, axis=-1), *parts) if parts else None


def _joined(saved: int, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    return np.concatenate([earlier[:, :saved], later[:, saved:]], axis=1)
