"""Run a spec from its checks to its results. With a folder, compute only what it lacks."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr

from ..core import inputs
from ..core.arrays import FLOAT64
from ..core.host import cores, metering
from ..engine.options import Placement
from ..engine.precision import Precision
from ..store.blocks import Block
from ..store.description import Description, describe
from ..store.folder import FORMAT_VERSION
from ..store.results import Earlier, Effort, Held, environment
from ..store.store import Store, open_store
from .batches import Batch, check_cells, cut_into_batches, find_leads, plan_groups
from .checkpoints import BatchRunner, Session, Theory
from .dataset import THEORY, Sheet, check_results_fit
from .estimates import Estimates
from .grid import match_labels, naming_cell
from .spec import Spec
from .team import Team
from .work import Crew, Settings, Worker

CHECKPOINT_SECONDS, STATE_MEGABYTES = 30, 500


class Finished(NamedTuple):
    results: xr.Dataset  # of the spec's own cells. The folder's results.nc may hold more.
    spent: Effort  # by this call alone, on process 0


def run_sweep(
    spec: Spec,
    out: Path | None,
    placement: Placement,
    team: Team,
    progress: bool | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    state_megabytes: float = STATE_MEGABYTES,
) -> Finished:
    """Process 0 leads the sweep, and any others follow its orders."""
    seconds = float(inputs.scalar("checkpoint_seconds", checkpoint_seconds, above=0))
    budget = 1e6 * float(inputs.scalar("state_megabytes", state_megabytes, least=0))
    crew = Crew(team, Worker(spec, placement))
    with team.watching():
        if not team.leads:
            return Finished(crew.follow(), Effort())
        with crew.leading(), metering("Preparing", progress) as meter:
            # These come before the folder is touched.
            check_results_fit(spec)
            if spec.paths:
                check_cells(spec, spec.grid.find_examples(), placement)
            crew.check_same_experiment()
            session = Session(crew, meter, seconds, budget)
            with open_store(out) as store:
                results = _Sweep(spec, session, store).run()
        crew.dismiss(results)
    return Finished(results, session.spent)


class _Sweep:
    """One sweep, on process 0."""

    def __init__(self, given: Spec, session: Session, store: Store | None) -> None:
        self.given, self.session, self.store = given, session, store
        self.settings = Settings(given.dtype.name, {}, [], given.times.tolist())
        self.earlier: Earlier | None = None

    def run(self) -> xr.Dataset:
        given, store, dtype = self.given, self.store, self.given.dtype
        if store is not None and store.stored is not None:
            self._follow_folder(store, store.stored)
            dtype = store.dtype
        policy = Precision(dtype, given.open_dtype and dtype != FLOAT64)
        results = policy.run(self._attempt)
        asked = {name: given.grid.axes[name].labels for name in self.settings.numbers}
        return results.assign_coords(asked) if asked else results

    def _follow_folder(self, store: Store, stored: Description) -> None:
        """Take on what the folder has settled, and refuse another experiment."""
        given, crew = self.given, self.session.crew
        if given.open_dtype:
            self.settings = self.settings._replace(dtype=stored.options["dtype"])
        else:
            store.check_dtype(given.dtype)
        self.settings = self.settings._replace(numbers=_find_stored_numbers(given, stored))
        truths = store.find_truths(crew.configure(self.settings))
        self.settings = self.settings._replace(truths=truths)
        store.claim(crew.configure(self.settings))
        self.earlier = store.read_results()
        if self.earlier is not None:
            # New paths record at the folder's times too, so that those stay complete.
            before = self.earlier.times[self.earlier.times < given.times[-1]]
            self.settings = self.settings._replace(times=np.union1d(given.times, before).tolist())

    def _attempt(self, policy: Precision) -> xr.Dataset:
        """The results in one precision."""
        store, earlier = self.store, self.earlier
        spec = self.session.crew.configure(self.settings._replace(dtype=policy.dtype.name))
        sheet = Sheet(spec)
        # What the stored results hold, and what of that is taken without a check.
        held = taken = Held.nothing(spec.grid.count)
        if store is not None:
            if store.stored is not None and spec.dtype != store.dtype:
                self.session.meter.say(
                    "This needs float64, and the stored paths are float32, so they run again."
                )
            store.begin(spec)
        if store is not None and earlier is not None:
            stored, held = store.select(earlier, spec)
            # Results with no checksum are rebuilt from their blocks, and compared.
            is_rebuilt = earlier.is_unchecked and held.estimates.sum() == earlier.count
            taken = held.without_results() if is_rebuilt else held
            sheet.copy_from(stored, sheet.arrays.keys() - THEORY.keys(), taken.estimates)
            sheet.copy_from(stored, THEORY, taken.theory)

        effort, has_simulated = self._compute(sheet, taken, policy)
        if store is None:
            return sheet.label(_list_attributes(spec, describe(spec, probes=False), effort))

        has_rerun = has_simulated or store.may_have_rerun
        if taken is not held and not held.agrees(stored, sheet, has_rerun):
            store.set_results_aside()
            earlier = None
        total = earlier.find_effort_beside(taken) if earlier else Effort()
        total.add(effort)
        results = sheet.label(_list_attributes(spec, store.asked, total))
        own = results.sel(t=self.given.times.astype(np.int64))
        grown = earlier.grow(store.asked, sheet, held, results.attrs) if earlier else own
        # A smaller sweep has not compared unchecked results with their blocks, so adds no checksum.
        if earlier is None or grown is not None or not earlier.is_unchecked or taken is not held:
            store.finish(earlier, grown)
        return own

    def _compute(self, sheet: Sheet, held: Held, policy: Precision) -> tuple[Effort, bool]:
        """Fill in what is not held. Returns its blocks' time, and whether a step was taken."""
        spec, session, store = sheet.spec, self.session, self.store
        layouts = store.layouts if store else {}
        batches = self._plan_batches(spec, ~held.estimates & (spec.paths > 0), layouts)
        work = sum(batch.work for batch in batches)
        grows = ((sheet.steps > held.steps) | (spec.paths > held.paths)).any()
        if not work and not grows:  # A finished sweep keeps its precision.
            policy = policy._replace(may_widen=False)
        for batch in batches if work or policy.may_widen else ():
            with naming_cell(spec.grid.point(batch.leads[0])):
                policy.check_horizon(batch.cells.example, batch.steps)
            policy.check_forecast(batch.cells, batch.steps, batch.plan)
        for reason, cells in store.outdated.items() if store else ():
            count = f"{len(cells):,} stored cells are" if len(cells) > 1 else "1 stored cell is"
            session.meter.say(f"{count} outdated and computed again, because {reason}.")
        if store is not None and store.stored is not None and spec.paths:
            _tell_of_reuse(batches, spec, session, store)

        theory, estimates, effort = Theory(session, sheet, store), Estimates(sheet), Effort()
        blocks = store.blocks if store and batches else None
        runners = [BatchRunner(session, spec, batch, blocks) for batch in batches]
        waiting = _find_first_of_each_program(runners)
        # These compile while the theory is traced, which takes one core alone.
        _compile_ahead(waiting)
        theory.start(np.flatnonzero(~held.theory & spec.theory), layouts)
        session.meter.begin("Simulating", work)
        for runner in runners:
            if waiting and runner is waiting[0]:
                _compile_ahead(waiting)
                waiting.pop(0)
            estimates.add(runner.batch, *runner.run(effort))
        theory.collect()
        estimates.finish()
        has_notes = sheet.arrays["divergence_note"] != ""
        policy.check_results(has_notes, sheet.arrays["diverged"].any(axis=1))

        if session.over_budget:
            session.meter.say(
                f"The paths' final states exceed the budget of {session.state_bytes / 1e6:g} MB, "
                "so some are not kept. A longer horizon will run those paths again from the start."
            )
        if not spec.paths:  # No block says where this ran, and no path what p is.
            effort.environments.append(environment(session.crew.worker.placement, self.processes))
            templates, choices = np.unique(spec.grid.templates, return_inverse=True)
            sheet.arrays["p"][:] = np.array([spec.grid.problem(k).p for k in templates])[choices]
        return effort, work > 0

    @property
    def processes(self) -> int:
        return self.session.crew.team.size

    def _plan_batches(self, spec: Spec, wanted: np.ndarray, layouts: dict) -> list[Batch]:
        """The batches that simulate the `wanted` cells."""
        worker, store = self.session.crew.worker, self.store
        lead_of = find_leads(spec.grid, wanted)
        leads = np.unique(lead_of[wanted])
        check_cells(spec, np.unique(spec.grid.templates[leads]).tolist(), worker.placement)
        groups = plan_groups(
            spec, worker.stackers, leads, worker.placement, self.processes, layouts
        )
        # A block serves if it has the times that were asked for, though it lacks the folder's.
        asked, batches = spec._replace(times=self.given.times), list[Batch]()
        for group in groups:
            keys, stored = [""] * len(group.leads), [list[Block]()] * len(group.leads)
            if store is not None:
                keys = store.list_path_keys(spec, group.leads, group.is_twin)
                stored = [store.blocks.of[key] for key in keys]
            batches += cut_into_batches(group, asked, lead_of, keys, stored)
        return batches


def _find_first_of_each_program(runners: list[BatchRunner]) -> list[BatchRunner]:
    """The first batch that needs each compiled program."""
    firsts: dict[tuple, BatchRunner] = {}
    for runner in runners:
        if runner.batch.work:
            firsts.setdefault((runner.batch.cells.signature, runner.room), runner)
    return list(firsts.values())


def _compile_ahead(waiting: list[BatchRunner]) -> None:
    """Begin to compile the next few programs, one for each core."""
    for runner in waiting[: cores()]:
        runner.compile_ahead()


def _find_stored_numbers(spec: Spec, stored: Description) -> dict[str, list]:
    """The labels of the axes with a number that the folder has, but for rounding."""
    numbers = {}
    for name, axis in spec.grid.axes.items():
        labels = match_labels(axis.labels, (x for (x,) in stored.points([name])))
        if labels != axis.labels:
            numbers[name] = labels
    return numbers


def _tell_of_reuse(batches: list[Batch], spec: Spec, session: Session, store: Store) -> None:
    leads = np.unique(find_leads(spec.grid, np.ones(spec.grid.count, bool)))
    paths = spec.paths * (2 if spec.control_variate else 1)
    total = paths * int((spec.grid.steps[leads] - 1).sum())
    reused = total - sum(batch.work for batch in batches)
    share = 100 * reused // total if total else 100
    session.meter.say(
        f"Reusing {reused:,} of {total:,} path-steps ({share}%) from {store.folder.path}."
    )
    if any(_runs_again(batch, store) for batch in batches):
        session.meter.say(
            "Some paths have no final state stored, so they run again from the start."
        )


def _runs_again(batch: Batch, store: Store) -> bool:
    """Whether some paths start at t = 1 because their block has no states."""
    starts = [piece.paths.start for piece in batch.pieces if not piece.blocks]
    blocks = {block for key in batch.keys for block in store.blocks.of[key]}
    stateless = [block for block in blocks if block.t < batch.steps and not block.state_bytes]
    return any(start in block.paths for start in starts for block in stateless)


def _list_attributes(spec: Spec, asked: Description, effort: Effort) -> dict:
    return {
        "format_version": FORMAT_VERSION,
        "seed": asked.options["seed"],
        "paths": spec.paths,
        "dtype": spec.dtype.name,
        "control_variate": int(spec.control_variate),
        **({"baseline": json.dumps(dict(spec.baseline))} if spec.baseline else {}),
        **effort.attributes(),
        "spec": json.dumps(asked.document()),
    }
