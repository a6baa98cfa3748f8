"""The work that every process of a sweep does, and how process 0 hands it out.

Process 0 alone plans and stores. It gives its orders through a `Crew`. Each process has a `Worker`,
which knows only the spec: it takes an order, and returns the arrays.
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

from ..core.arrays import to_numpy, use_precision
from ..core.host import count_cores
from ..engine.backends import make_runner
from ..engine.loop import reserve_room
from ..engine.options import Placement
from ..engine.plan import Layout, Plan, measure_footprint
from ..engine.runner import Runner, map_cells
from ..engine.state import Dynamics, Paths
from ..model.problem import Problem
from ..store.blocks import INDEX, Arrays, Layouts, as_plain_arrays, build_tree, name_arrays
from ..store.description import Description, describe, find_difference
from ..store.files import as_netcdf, load_netcdf
from ..store.migrate import Amendment
from .batches import Stacker, stack_dynamics
from .dataset import THEORY, make_blanks, measure_dimensions, write_rows
from .predictions import Question, plan_questions, predict, stack_linearised
from .spec import Spec
from .team import Message, Team

_WAIT_SECONDS = 0.2
_MOST_THEORY_THREADS = 4  # Tracing holds the GIL, so more would only queue for it.


class Settings(NamedTuple):
    """What process 0 changes in the spec that each process was given. It is plain JSON."""

    dtype: str
    times: list[int]
    numbers: dict[str, list]  # of the axes whose labels give way to the folder's
    amendments: list[Amendment]  # to the problems, where an older release began the folder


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


class Crew:
    """All the processes' workers, as one process sees them. `worker` is that process's."""

    def __init__(self, team: Team, worker: "Worker") -> None:
        self.team, self.worker = team, worker

    @contextmanager
    def lead(self) -> Iterator[None]:
        """Let the body give orders. If it fails, the other processes raise its error too."""
        try:
            with self.team.passing_on_errors():
                yield
        finally:
            self.worker.stop_theory()

    def follow(self) -> xr.Dataset:
        """On any process but the first: take orders until the results come, and return those."""
        try:
            last = self.team.follow(self.worker.perform)
        finally:
            self.worker.stop_theory()
        return load_netcdf(last.arrays["results"].tobytes())

    def dismiss(self, results: xr.Dataset) -> None:
        """Give the other processes the results, with which their `follow` returns."""
        if self.team.size > 1:
            content = np.frombuffer(as_netcdf(results), np.uint8)
            self.team.dismiss(Message({}, {"results": content}))

    def check_same_experiment(self) -> None:
        """Refuse a team whose processes were given different specs."""
        if self.team.size == 1:
            return
        replies = self._order_all("describe", {})
        ours, *others = (Description.from_json(reply.header) for reply in replies)
        for rank, theirs in enumerate(others, 1):
            change = find_difference(ours, theirs)
            if change:
                raise ValueError(
                    f"on process {rank}, the experiment is not that of process 0: {change}; "
                    "give all the same"
                )

    def configure(self, settings: Settings) -> Spec:
        """Change every process's spec, and return this one's."""
        self._order_all("configure", settings._asdict())
        return self.worker.spec

    def simulate(self, stretch: Stretch, state: Arrays, on_progress: Callable) -> Simulated:
        """Run a stretch, with an equal share of its paths on each process."""
        shares = [self.team.share(stretch.paths, rank) for rank in range(self.team.size)]
        orders = []
        for share in shares:
            cut = slice(share.start - stretch.paths.start, share.stop - stretch.paths.start)
            its_state = {name: x[..., cut] for name, x in state.items()}
            orders.append(Message(stretch._replace(paths=share).to_json(), its_state))
        self.worker.on_progress = on_progress

        logs, headers = [], []
        for reply, share in zip(self._order("simulate", orders), shares, strict=True):
            if share:  # There may be fewer paths than processes.
                logs.append((reply.arrays, len(share)))
                headers.append(reply.header)
        state = {
            name: np.concatenate([arrays[name] for arrays, _ in logs], axis=-1)
            for name in headers[0]["state"]
        }
        return Simulated(
            logs,
            state,
            headers[0]["backend"],
            max(header["compile_seconds"] for header in headers),
            max(header["run_seconds"] for header in headers),
        )

    def start_theory(self, cells: np.ndarray, layouts: Layouts) -> None:
        """Set each process going on an equal share of these cells' theory."""
        questions = plan_questions(self.worker.linearised, cells, layouts)
        orders = []
        for rank in range(self.team.size):
            # A process takes consecutive cells, so that it compiles for few structures.
            share = self.team.share(range(len(cells)), rank)
            first, its_questions = 0, []
            for question in questions:
                its_cells = question.cells[max(share.start - first, 0) : max(share.stop - first, 0)]
                first += len(question.cells)
                if its_cells:
                    its_questions.append(question._replace(cells=its_cells))
            orders.append(Message({"questions": its_questions}, {}))
        self._order("start_theory", orders)

    def take_theory(self) -> list[tuple[list[int], Arrays]]:
        """Return the cells that each process has ready, with their rows of the theory."""
        replies = self._order_all("take_theory", {})
        return [(reply.header["cells"], reply.arrays) for reply in replies]

    def _order(self, task: str, orders: list[Message]) -> list[Message]:
        """Return each process's reply to its order. `task` names a method of `Worker`."""
        return self.team.order(task, orders, self.worker.perform)

    def _order_all(self, task: str, header: dict) -> list[Message]:
        return self._order(task, [Message(header, {})] * self.team.size)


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
        return Message(describe(self.given).to_json(), {})

    def configure(self, order: Message) -> None:
        """Apply the order's `Settings` to the spec that this process was given."""
        settings = Settings(**order.header)
        # New save times alone leave the problems as they were built.
        if self._settings is None or settings != self._settings._replace(times=settings.times):
            spec = self._with_dtype(np.dtype(settings.dtype))
            if settings.numbers:
                spec = spec.with_numbers(settings.numbers)
            if settings.amendments:
                amendments = map(Amendment._make, settings.amendments)  # JSON made them lists.
                grid = spec.grid.with_amendments({x.template: x.apply for x in amendments})
                spec = spec._replace(grid=grid)
            self.spec = spec
            # These cached properties belong to the last spec.
            vars(self).pop("stackers", None)
            vars(self).pop("linearised", None)
        self.spec = self.spec._replace(times=np.array(settings.times, self.spec.times.dtype))
        self._settings = settings

    @cached_property
    def stackers(self) -> list[Stacker[Dynamics]]:
        """The stacker of the cells' dynamics, and then of their twins' for a control variate."""
        twins = [stack_dynamics(self.spec, is_twin=True)] if self.spec.control_variate else []
        return [stack_dynamics(self.spec), *twins]

    @cached_property
    def linearised(self) -> Stacker[Problem]:
        """The stacker of the problems that the theory is about."""
        return stack_linearised(self.spec.grid)

    def compile(self, stretch: Stretch, from_start: bool) -> None:
        self._make_runner(stretch).compile(from_start)

    def simulate(self, order: Message) -> Message:
        """Return the stretch's log, and its state if that is kept, under their stored names."""
        stretch, statistics = Stretch.from_json(order.header), self.spec.statistics
        if not stretch.paths:
            return Message({}, {})
        began = compiled = time.perf_counter()
        reported = 0

        def report(done: int, total: int) -> None:
            nonlocal compiled, reported
            if not done:  # The runner reports 0 once it has compiled.
                compiled = time.perf_counter()
            self.on_progress((done - reported) / (total or 1))
            reported = done

        runner = self._make_runner(stretch)
        given = self._restore(runner, stretch, order.arrays) if order.arrays else stretch.paths
        with np.errstate(all="ignore"):
            paths, log = runner.run(
                given, stretch.start, stretch.stop, stretch.saved, report, stretch.keeps_state
            )
        state = {name: x for name, x in name_arrays(paths, statistics).items() if name != INDEX}
        choice = runner.choice
        header = {
            "state": list(state),
            "backend": {"backend": choice.backend.name, "backend_reason": choice.reason},
            "compile_seconds": compiled - began,
            "run_seconds": time.perf_counter() - compiled,
        }
        return Message(header, name_arrays(log, statistics) | state)

    def _make_runner(self, stretch: Stretch) -> Runner:
        cells = self._stack(self.stackers[stretch.is_twin], tuple(stretch.leads))
        save_at = self.spec.make_save_at(self.spec.grid.burn_in[stretch.leads[0]])
        footprint = measure_footprint(cells, save_at, stretch.room + 1)
        plan = Plan(save_at, stretch.room, stretch.layout, self.placement, footprint)
        return make_runner(cells, plan, len(stretch.paths))

    def _restore(self, runner: Runner, stretch: Stretch, state: Arrays) -> Paths:
        """Return the paths of a stored state, with any room that a longer horizon needs."""
        index = np.arange(stretch.paths.start, stretch.paths.stop, dtype=np.uint32)
        paths = build_tree(state | {INDEX: index}, runner.plan.footprint.path, self.spec.statistics)
        if not stretch.more_room:
            return paths

        def grow(k: int) -> Paths:
            its_paths = map_cells(lambda x: x[k], paths)
            return to_numpy(reserve_room(runner.cells.cell(k), its_paths, stretch.more_room))

        with use_precision(self.spec.dtype):
            grown = map(grow, range(runner.cells.count))
            return map_cells(lambda *leaves: np.stack(leaves), *grown)

    def start_theory(self, order: Message) -> None:
        """Answer the questions on threads of their own, while the paths are simulated."""
        questions = [Question(*fields) for fields in order.header["questions"]]
        for question in questions:  # This fills the stacker, so that the threads only read it.
            self.linearised.group(np.array(question.cells))
        self.stop_theory()
        self._theory = _TheoryThreads(self.spec, self.linearised, questions)

    def take_theory(self, order: Message) -> Message:
        """Return the cells that are ready after a short wait, with their rows."""
        assert self._theory is not None
        ready = self._theory.take()
        cells = [int(cell) for its_cells, _ in ready for cell in its_cells]
        rows = make_blanks(THEORY, self._theory.sizes, len(cells))
        first = 0
        for its_cells, values in ready:
            write_rows(rows, slice(first, first + len(its_cells)), values)
            first += len(its_cells)
        return Message({"cells": cells}, as_plain_arrays(rows))

    def stop_theory(self) -> None:
        if self._theory is not None:
            self._theory.stop()


class _TheoryThreads:
    """The threads that compute a process's share of the theory. They compile side by side."""

    def __init__(self, spec: Spec, stacker: Stacker[Problem], questions: list[Question]) -> None:
        self.sizes = measure_dimensions(spec)
        self._ready = SimpleQueue[tuple]()
        self._stopped = Event()

        def answer(question: Question) -> None:
            for cells_and_values in predict(spec, stacker, question):
                self._ready.put(cells_and_values)
                if self._stopped.is_set():
                    return

        self._threads = ThreadPoolExecutor(min(count_cores(), _MOST_THEORY_THREADS))
        self._work = [self._threads.submit(answer, question) for question in questions]

    def take(self) -> list[tuple]:
        """Return the answers that have come since the last call, after a short wait."""
        for finished in wait(self._work, _WAIT_SECONDS).done:
            finished.result()  # It raises what the thread raised.
        return [self._ready.get() for _ in range(self._ready.qsize())]

    def stop(self) -> None:
        self._stopped.set()
        self._threads.shutdown(cancel_futures=True)
