"""The work that every process of a sweep does, and how process 0 hands it out.

Process 0 alone plans and stores. The others know only their own spec: they take an order, and
return its arrays.
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache, cached_property, lru_cache
from queue import SimpleQueue
from threading import Event
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ..core.arrays import precision, to_numpy
from ..core.host import cores
from ..engine.first_use import make_runner
from ..engine.loop import with_room
from ..engine.options import Placement
from ..engine.plan import Layout, Plan, measure_footprint
from ..engine.runner import Runner, map_cells
from ..engine.state import Dynamics, Paths
from ..model.closed_forms import Solution
from ..model.problem import Problem
from ..store import files
from ..store.blocks import INDEX, Arrays, build_tree, name_arrays
from ..store.description import Description, describe, difference
from .batches import Stacker, stack_dynamics
from .dataset import THEORY, make_blanks, measure_dimensions, write_rows
from .predictions import Question, predict, stack_linearised
from .spec import Spec
from .team import Message, Team

_WAIT_SECONDS = 0.2
_MOST_THEORY_THREADS = 4  # Tracing holds the GIL, so more would only queue for it.


class Settings(NamedTuple):
    """What process 0 changes in the spec that each process was given. It is plain JSON."""

    dtype: str
    numbers: dict[str, list]  # of the axes whose labels give way to the folder's
    truths: list[tuple[int, list]]  # templates, with the solutions that the folder has of them
    times: list[int]


class Stretch(NamedTuple):
    """A range of some simulations' paths, from one time to a later one."""

    leads: list[int]
    is_twin: bool
    layout: Layout
    room: int
    paths: range
    start: int = 1
    stop: int = 1
    saved: int = 0  # how many save times are recorded already
    more_room: int = 0  # that the given states need
    keeps_state: bool = False

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"paths": [self.paths.start, self.paths.stop]}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Stretch":
        paths, cells, varied = fields["layout"]
        layout = Layout(paths, cells, tuple(varied))
        return cls(**fields)._replace(layout=layout, paths=range(*fields["paths"]))


class Simulated(NamedTuple):
    """A stretch, as all the processes ran it."""

    logs: list[tuple[Arrays, int]]  # each process's, with its count of paths
    state: Arrays
    backend: dict[str, str]
    compile_seconds: float
    run_seconds: float


class Worker:
    """One process's work. A method that takes a `Message` is a task that process 0 may order."""

    def __init__(self, spec: Spec, placement: Placement) -> None:
        self.given, self.spec, self.placement = spec, spec, placement
        self.on_progress: Callable[[float], object] = lambda share: None
        self._with_dtype = cache(spec.with_dtype)
        # A batch comes again at each checkpoint.
        self._stack = lru_cache(maxsize=1)(lambda stacker, leads: stacker.stack(np.array(leads)))
        self._settings: Settings | None = None
        self._theory: _TheoryThreads | None = None

    def perform(self, task: str, order: Message) -> Message:
        return getattr(self, task)(order) or Message({}, {})

    def describe(self, order: Message) -> Message:
        return Message(describe(self.given).document(), {})

    def configure(self, order: Message) -> None:
        settings = Settings(**order.header)
        # New save times alone leave the problems as they were built.
        if self._settings is None or settings != self._settings._replace(times=settings.times):
            spec = self._with_dtype(np.dtype(settings.dtype))
            spec = spec.with_numbers(settings.numbers) if settings.numbers else spec
            truths = {cell: Solution(*map(np.array, parts)) for cell, parts in settings.truths}
            self.spec = spec._replace(grid=spec.grid.with_truths(truths)) if truths else spec
            vars(self).pop("stackers", None)
            vars(self).pop("linearised", None)
        self.spec = self.spec._replace(times=np.array(settings.times, self.spec.times.dtype))
        self._settings = settings

    @cached_property
    def stackers(self) -> list[Stacker[Dynamics]]:
        """Of the cells' dynamics, and then of their twins' if there is a control variate."""
        twins = [stack_dynamics(self.spec, is_twin=True)] if self.spec.control_variate else []
        return [stack_dynamics(self.spec), *twins]

    @cached_property
    def linearised(self) -> Stacker[Problem]:
        return stack_linearised(self.spec.grid)

    def compile(self, stretch: Stretch, from_start: bool) -> None:
        self._make_runner(stretch).compile(from_start)

    def simulate(self, order: Message) -> Message:
        """The stretch's log, and its state if that is kept, under their stored names."""
        stretch, statistics = Stretch.from_json(order.header), self.spec.statistics
        if not stretch.paths:
            return Message({}, {})
        began = compiled = time.perf_counter()
        reported = 0

        def report(done: int, total: int) -> None:
            nonlocal compiled, reported
            compiled = compiled if done else time.perf_counter()
            self.on_progress((done - reported) / (total or 1))
            reported = done

        runner = self._make_runner(stretch)
        given = self._restore(runner, stretch, order.arrays) if order.arrays else stretch.paths
        with np.errstate(all="ignore"):
            paths, log = runner.run(
                given, stretch.start, stretch.stop, stretch.saved, report, stretch.keeps_state
            )
        state = {name: x for name, x in name_arrays(paths, statistics).items() if name != INDEX}
        header = {
            "state": list(state),
            "backend": runner.choice.backend.name,
            "backend_reason": runner.choice.reason,
            "compile_seconds": compiled - began,
            "run_seconds": time.perf_counter() - compiled,
        }
        return Message(header, name_arrays(log, statistics) | state)

    def _make_runner(self, stretch: Stretch) -> Runner:
        cells = self._stack(self.stackers[stretch.is_twin], tuple(stretch.leads))
        save_at = self.spec.save_at(self.spec.grid.burn_in[stretch.leads[0]])
        footprint = measure_footprint(cells, save_at, stretch.room + 1)
        plan = Plan(save_at, stretch.room, stretch.layout, self.placement, footprint)
        return make_runner(cells, plan, len(stretch.paths))

    def _restore(self, runner: Runner, stretch: Stretch, state: Arrays) -> Paths:
        index = np.arange(stretch.paths.start, stretch.paths.stop, dtype=np.uint32)
        like, cells = runner.plan.footprint.path, runner.cells
        paths = build_tree(state | {INDEX: index}, like, self.spec.statistics)
        if not stretch.more_room:
            return paths

        def grow(k: int) -> Paths:
            its_paths = map_cells(lambda x: x[k], paths)
            return to_numpy(with_room(cells.cell(k), its_paths, stretch.more_room))

        with precision(self.spec.dtype):
            return map_cells(lambda *each: np.stack(each), *map(grow, range(cells.count)))

    def start_theory(self, order: Message) -> None:
        """Answer the questions on threads of their own, while the paths are simulated."""
        questions = [Question(*fields) for fields in order.header["questions"]]
        for question in questions:  # The threads then only read the stacker.
            self.linearised.group(np.array(question.cells))
        self.stop_theory()
        self._theory = _TheoryThreads(self.spec, self.linearised, questions)

    def take_theory(self, order: Message) -> Message:
        """The cells that are ready after a short wait, with their rows."""
        assert self._theory is not None
        ready = self._theory.take()
        cells = [int(cell) for its_cells, _ in ready for cell in its_cells]
        rows, first = make_blanks(THEORY, self._theory.sizes, len(cells)), 0
        for its_cells, values in ready:
            write_rows(rows, slice(first, first + len(its_cells)), values)
            first += len(its_cells)
        return Message({"cells": cells}, as_plain_arrays(rows))

    def stop_theory(self) -> None:
        if self._theory is not None:
            self._theory.stop()


def as_plain_arrays(arrays: Arrays) -> Arrays:
    """With text in place of Python's objects, which would need pickling."""
    return {name: x.astype(str) if x.dtype == object else x for name, x in arrays.items()}


class _TheoryThreads:
    """The threads that compute a process's share of the theory. They compile side by side."""

    def __init__(self, spec: Spec, stacker: Stacker[Problem], questions: list[Question]) -> None:
        self.sizes = measure_dimensions(spec)
        self._ready, self._stopped = SimpleQueue[tuple](), Event()

        def answer(question: Question) -> None:
            for cells_and_values in predict(spec, stacker, question):
                self._ready.put(cells_and_values)
                if self._stopped.is_set():
                    return

        self._threads = ThreadPoolExecutor(min(cores(), _MOST_THEORY_THREADS))
        self._work = [self._threads.submit(answer, question) for question in questions]

    def take(self) -> list[tuple]:
        for finished in wait(self._work, _WAIT_SECONDS).done:
            finished.result()  # It raises what the thread raised.
        return [self._ready.get() for _ in range(self._ready.qsize())]

    def stop(self) -> None:
        self._stopped.set()
        self._threads.shutdown(cancel_futures=True)


class Crew:
    """All the processes' workers, as process 0 sees them. `worker` is its own."""

    def __init__(self, team: Team, worker: Worker) -> None:
        self.team, self.worker = team, worker

    def order(self, task: str, orders: list[Message]) -> list[Message]:
        """Each process's reply to its own order."""
        return self.team.order(task, orders, self.worker.perform)

    def order_all(self, task: str, header: dict) -> list[Message]:
        return self.order(task, [Message(header, {})] * self.team.size)

    def check_same_experiment(self) -> None:
        if self.team.size == 1:
            return
        ours, *others = (Description.of(reply.header) for reply in self.order_all("describe", {}))
        for rank, theirs in enumerate(others, 1):
            change = difference(ours, theirs)
            if change:
                raise ValueError(
                    f"on process {rank}, the experiment is not that of process 0: {change}; "
                    "give all the same"
                )

    def configure(self, settings: Settings) -> Spec:
        """Change every process's spec, and return this one's."""
        self.order_all("configure", settings._asdict())
        return self.worker.spec

    def simulate(self, stretch: Stretch, state: Arrays, on_progress: Callable) -> Simulated:
        """Each process takes an equal share of the paths."""
        shares = [self.team.share(stretch.paths, rank) for rank in range(self.team.size)]
        orders = []
        for share in shares:
            cut = slice(share.start - stretch.paths.start, share.stop - stretch.paths.start)
            its_state = {name: x[..., cut] for name, x in state.items()}
            orders.append(Message(stretch._replace(paths=share).to_json(), its_state))
        self.worker.on_progress = on_progress
        pairs = zip(self.order("simulate", orders), shares, strict=True)
        replies = [(reply, len(share)) for reply, share in pairs if share]

        first = replies[0][0].header
        state = {
            name: np.concatenate([reply.arrays[name] for reply, _ in replies], axis=-1)
            for name in first["state"]
        }
        backend = {name: first[name] for name in ("backend", "backend_reason")}
        compiling, running = (
            max(reply.header[name] for reply, _ in replies)
            for name in ("compile_seconds", "run_seconds")
        )
        logs = [(reply.arrays, count) for reply, count in replies]
        return Simulated(logs, state, backend, compiling, running)

    @contextmanager
    def leading(self) -> Iterator[None]:
        """The other processes take orders while the body runs. They meet its error too."""
        try:
            with self.team.passing_on_errors():
                yield
        finally:
            self.worker.stop_theory()

    def dismiss(self, results: xr.Dataset) -> None:
        """Give the other processes the results, with which their `follow` returns."""
        if self.team.size > 1:
            content = np.frombuffer(files.as_netcdf(results), np.uint8)
            self.team.dismiss(Message({}, {"results": content}))

    def follow(self) -> xr.Dataset:
        """On any process but the first: take orders until the results come."""
        try:
            last = self.team.follow(self.worker.perform)
        finally:
            self.worker.stop_theory()
        return files.load_netcdf(last.arrays["results"].tobytes())
