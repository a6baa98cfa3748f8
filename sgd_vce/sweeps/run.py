"""One sweep, from its spec to its Dataset.

Process 0 does all that is written here. Any other processes only follow its orders (`work`).

1. Check the spec, and open the folder if there is one.
2. Make a blank `Sheet`, with a row for each cell, and copy into it what the folder has already.
3. Cut the other cells into batches (`batches`), and start their theory on threads (`predictions`).
4. Simulate each batch (`checkpoints`), and write its estimates into the sheet (`estimates`).
5. Label the sheet as a Dataset (`dataset`), and add that to the folder's results.

If float32 proves too coarse, steps 2 to 5 are done again in float64.
"""

import json
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr

from ..core import inputs
from ..core.arrays import FLOAT64
from ..core.host import Meter, count_cores, show_progress
from ..engine.options import Placement
from ..engine.precision import Precision
from ..store.blocks import Block, Layouts
from ..store.description import Description, describe
from ..store.folder import FORMAT_VERSION, RESULTS
from ..store.results import Effort, Held, StoredResults, describe_environment
from ..store.store import Store, open_store
from .batches import Batch, check_cells, cut_into_batches, find_leads, plan_groups
from .checkpoints import BatchRunner, Session
from .dataset import THEORY, Sheet, check_results_fit, write_rows
from .estimates import Estimates
from .grid import match_labels, prefix_errors_with_cell
from .predictions import find_refusals
from .spec import Spec
from .team import Team
from .work import Crew, Settings, Worker

CHECKPOINT_SECONDS = 30
STATE_MEGABYTES = 500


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
    """Compute the spec's results, or only those that the folder `out` lacks."""
    seconds = float(inputs.as_scalar("checkpoint_seconds", checkpoint_seconds, above=0))
    state_bytes = 1e6 * float(inputs.as_scalar("state_megabytes", state_megabytes, least=0))
    crew = Crew(team, Worker(spec, placement))
    with team.watching():
        if not team.leads:
            return Finished(crew.follow(), Effort())
        with crew.lead(), show_progress("Preparing", progress) as meter:
            # A sweep that is refused here leaves the folder untouched.
            check_results_fit(spec)
            if spec.paths:
                check_cells(spec, spec.grid.find_examples(), placement)
            crew.check_same_experiment()
            session = Session(crew, meter, seconds, state_bytes)
            with open_store(out) as store:
                results = _Sweep(spec, session, store).run()
        crew.dismiss(results)
    return Finished(results, session.spent)


class _Sweep:
    """One sweep, on process 0.

    Attributes:
        given: the spec as the user gave it.
        settings: what every process changes in that spec, to suit the folder.
        earlier: the results that the folder had before this sweep.
        work: the path-steps that the latest attempt had to simulate.
    """

    def __init__(self, given: Spec, session: Session, store: Store | None) -> None:
        self.given, self.session, self.store = given, session, store
        self.crew, self.meter = session.crew, session.meter
        self.settings = Settings(given.dtype.name, given.times.tolist(), {}, [])
        self.earlier: StoredResults | None = None
        self.work = 0

    def run(self) -> xr.Dataset:
        """Return the results of the cells that were asked for."""
        given, store, dtype = self.given, self.store, self.given.dtype
        if store is not None and store.stored is not None:
            self._adapt_to_folder(store, store.stored)
            dtype = store.dtype
        policy = Precision(dtype, may_widen=given.open_dtype and dtype != FLOAT64)
        results = policy.run(self._attempt)
        # The user gets their own numbers back, where the folder's stood in for them.
        labels = {name: given.grid.axes[name].labels for name in self.settings.numbers}
        return results.assign_coords(labels) if labels else results

    def _attempt(self, policy: Precision) -> xr.Dataset:
        """Return the results in one precision. The policy interrupts this if that is too coarse."""
        store, earlier = self.store, self.earlier
        spec = self.crew.configure(self.settings._replace(dtype=policy.dtype.name))
        sheet, nothing = Sheet(spec), Held.make_empty(spec.grid.count)
        if store is None:
            effort = self._compute(sheet, nothing, policy)
            return _label(sheet, describe(spec, probes=False), effort)

        if store.stored is not None and spec.dtype != store.dtype:
            self.meter.say(
                "This needs float64, and the stored paths are float32, so they run again."
            )
        store.begin(spec)
        if earlier is None:
            return self._store_first_results(store, sheet, self._compute(sheet, nothing, policy))
        stored, held = store.select(earlier, spec)
        if earlier.is_unchecked and held.estimates.sum() == earlier.count:
            return self._rebuild_results(store, earlier, sheet, stored, held, policy)
        return self._extend_results(store, earlier, sheet, stored, held, policy)

    # Filling in the sheet

    def _compute(self, sheet: Sheet, held: Held, policy: Precision) -> Effort:
        """Fill in what is not held, and return the time that it took, here or in stored blocks."""
        spec, store = sheet.spec, self.store
        layouts = store.layouts if store else {}
        batches = self._plan_batches(spec, ~held.estimates & (spec.paths > 0), layouts)
        self.work = sum(batch.work for batch in batches)
        grows = ((sheet.steps > held.steps) | (spec.paths > held.paths)).any()
        # With nothing to add, the stored results are returned, and never run again in float64.
        if not self.work and not grows:
            policy = policy._replace(may_widen=False)
        if self.work or policy.may_widen:
            _check_precision(policy, spec, batches)
        if store is not None:
            _report_stored_work(self.meter, store, spec, batches)

        runners = [BatchRunner(self.session, spec, batch, store) for batch in batches]
        uncompiled = _find_first_of_each_program(runners)
        # These compile while the theory is traced, which takes one core alone.
        _compile_ahead(uncompiled)
        refused, awaited = self._start_theory(sheet, ~held.theory & spec.theory, layouts)

        self.meter.begin("Simulating", self.work)
        estimates, effort = Estimates(sheet), Effort()
        for runner in runners:
            if uncompiled and runner is uncompiled[0]:
                _compile_ahead(uncompiled)
                uncompiled.pop(0)
            log, recorded = runner.run(effort)
            estimates.add(runner.batch, log, recorded)
        self._collect_theory(sheet, refused, awaited)
        estimates.finish()

        has_notes = sheet.arrays["divergence_note"] != ""
        policy.check_results(has_notes, sheet.arrays["diverged"].any(axis=1))
        self.session.report_budget()
        if not spec.paths:
            self._complete_without_paths(sheet, effort)
        return effort

    def _plan_batches(self, spec: Spec, wanted: np.ndarray, layouts: Layouts) -> list[Batch]:
        """Return the batches that simulate the `wanted` cells, from any blocks that are stored."""
        worker, store = self.crew.worker, self.store
        lead_of = find_leads(spec.grid, wanted)
        leads = np.unique(lead_of[wanted])
        check_cells(spec, np.unique(spec.grid.templates[leads]).tolist(), worker.placement)
        groups = plan_groups(
            spec, worker.stackers, leads, worker.placement, self.crew.team.size, layouts
        )
        # A stored block is reused if it has the save times of this call. It need not have the
        # other times that the folder holds.
        asked = spec._replace(times=self.given.times)
        batches: list[Batch] = []
        for group in groups:
            if store is None:
                keys = [""] * len(group.leads)
                blocks: list[list[Block]] = [[] for _ in keys]
            else:
                keys = store.list_path_keys(spec, group.leads, group.is_twin)
                blocks = [store.blocks.by_key[key] for key in keys]
            batches += cut_into_batches(group, asked, lead_of, keys, blocks)
        return batches

    def _start_theory(
        self, sheet: Sheet, wanted: np.ndarray, layouts: Layouts
    ) -> tuple[list[int], int]:
        """Write in the theory that is stored or refused, and set the workers going on the rest.

        Returns the refused cells, and the number of cells that the workers will deliver.
        """
        cells = np.flatnonzero(wanted)
        if self.store is not None and len(cells):
            cells = self.store.read_theory(sheet, cells.tolist())
        refused: list[int] = []
        for group, notes in find_refusals(sheet.spec.grid, cells):
            write_rows(sheet.arrays, group, notes)
            refused += group.tolist()
        cells = np.setdiff1d(cells, refused).astype(int)
        if len(cells):
            self.crew.start_theory(cells, layouts)
        return refused, len(cells)

    def _collect_theory(self, sheet: Sheet, unsaved: list[int], awaited: int) -> None:
        """Write the workers' theory into the sheet as it comes, and store it at checkpoints."""
        saved_at = time.monotonic()
        self.meter.begin("Computing the theory", awaited)
        while awaited:
            for cells, rows in self.crew.take_theory():
                write_rows(sheet.arrays, np.array(cells, int), rows)
                unsaved += cells
                awaited -= len(cells)
                self.meter.advance(len(cells))
            if self.store and time.monotonic() - saved_at > self.session.checkpoint_seconds:
                self.store.save_theory(sheet, unsaved)
                unsaved, saved_at = [], time.monotonic()
        if self.store:
            self.store.save_theory(sheet, unsaved)

    def _complete_without_paths(self, sheet: Sheet, effort: Effort) -> None:
        """Record what a simulation would have: where the sweep ran, and each cell's p."""
        grid, crew = sheet.spec.grid, self.crew
        effort.environments.append(describe_environment(crew.worker.placement, crew.team.size))
        templates, choices = np.unique(grid.templates, return_inverse=True)
        sheet.arrays["p"][:] = np.array([grid.problem(k).p for k in templates])[choices]

    # The folder's cases

    def _adapt_to_folder(self, store: Store, stored: Description) -> None:
        """Take on what earlier sweeps have settled, and refuse another experiment."""
        given, settings = self.given, self.settings
        if given.open_dtype:
            settings = settings._replace(dtype=stored.options["dtype"])
        else:
            store.check_dtype(given.dtype)
        settings = settings._replace(numbers=_find_stored_numbers(given, stored))
        amendments = store.migration.find_amendments(self.crew.configure(settings), stored)
        settings = settings._replace(amendments=amendments)
        store.claim(self.crew.configure(settings))
        self.earlier = store.read_results()
        if self.earlier is not None:
            # New paths record at the folder's times too, so that those stay complete.
            before = self.earlier.times[self.earlier.times < given.times[-1]]
            settings = settings._replace(times=np.union1d(given.times, before).tolist())
        self.settings = settings

    def _store_first_results(self, store: Store, sheet: Sheet, effort: Effort) -> xr.Dataset:
        """Make the sheet the results of a folder that has none."""
        results = self._select_times(_label(sheet, store.asked, effort))
        store.finish(None, results)
        return results

    def _extend_results(
        self,
        store: Store,
        earlier: StoredResults,
        sheet: Sheet,
        stored: Sheet,
        held: Held,
        policy: Precision,
    ) -> xr.Dataset:
        """Copy what the folder's results hold, compute the rest, and add that to them."""
        sheet.copy_from(stored, sheet.arrays.keys() - THEORY.keys(), held.estimates)
        sheet.copy_from(stored, THEORY, held.theory)
        effort = self._compute(sheet, held, policy)
        sheet.keep_numbers(stored, held.errors & ~held.estimates)
        results = _label(sheet, store.asked, earlier.add_effort(effort, held))
        grown = earlier.grow(store.asked, sheet, held, results.attrs)
        # Unchecked results were not compared with their blocks here, so they get no checksum.
        if grown is not None or not earlier.is_unchecked:
            store.finish(earlier, grown)
        return self._select_times(results)

    def _rebuild_results(
        self,
        store: Store,
        earlier: StoredResults,
        sheet: Sheet,
        stored: Sheet,
        held: Held,
        policy: Precision,
    ) -> xr.Dataset:
        """Compute results with no checksum again from their blocks, and keep them if they agree."""
        reused = held.without_results()
        effort = self._compute(sheet, reused, policy)
        has_rerun = self.work > 0 or store.migration.is_under_way
        if not held.is_reproduced(stored, sheet, has_rerun):
            store.folder.set_aside(RESULTS)
            return self._store_first_results(store, sheet, effort)
        results = _label(sheet, store.asked, earlier.add_effort(effort, reused))
        store.finish(earlier, earlier.grow(store.asked, sheet, held, results.attrs))
        return self._select_times(results)

    def _select_times(self, results: xr.Dataset) -> xr.Dataset:
        """Return the results without the save times that only the folder needs."""
        return results.sel(t=self.given.times.astype(np.int64))


def _label(sheet: Sheet, asked: Description, effort: Effort) -> xr.Dataset:
    """Return the sheet as a Dataset, whose attributes say what was run and where."""
    spec = sheet.spec
    attributes = {
        "format_version": FORMAT_VERSION,
        "seed": asked.options["seed"],
        "paths": spec.paths,
        "dtype": spec.dtype.name,
        "control_variate": int(spec.control_variate),
    }
    if spec.baseline:
        attributes["baseline"] = json.dumps(dict(spec.baseline))
    attributes |= effort.to_attributes()
    attributes["spec"] = json.dumps(asked.to_json())
    return sheet.to_dataset(attributes)


def _check_precision(policy: Precision, spec: Spec, batches: list[Batch]) -> None:
    """Give up on float32 before any step is taken, if a batch is expected to need more."""
    for batch in batches:
        with prefix_errors_with_cell(spec.grid.point(batch.leads[0])):
            policy.check_horizon(batch.cells.example, batch.steps)
        policy.check_forecast(batch.cells, batch.steps, batch.plan)


def _find_first_of_each_program(runners: list[BatchRunner]) -> list[BatchRunner]:
    """Return the first batch that needs each compiled program."""
    firsts: dict[tuple, BatchRunner] = {}
    for runner in runners:
        if runner.batch.work:
            firsts.setdefault((runner.batch.cells.signature, runner.room), runner)
    return list(firsts.values())


def _compile_ahead(uncompiled: list[BatchRunner]) -> None:
    """Begin to compile the next few programs, one for each core."""
    for runner in uncompiled[: count_cores()]:
        runner.compile_ahead()


def _find_stored_numbers(spec: Spec, stored: Description) -> dict[str, list]:
    """Return new labels for each axis with a number that the folder has, but for rounding."""
    numbers = {}
    for name, axis in spec.grid.axes.items():
        labels = match_labels(axis.labels, (label for (label,) in stored.list_points([name])))
        if labels != axis.labels:
            numbers[name] = labels
    return numbers


def _report_stored_work(meter: Meter, store: Store, spec: Spec, batches: list[Batch]) -> None:
    """Say which stored cells are outdated, and how much of the folder's work is reused."""
    for reason, cells in store.outdated.items():
        count = f"{len(cells):,} stored cells are" if len(cells) > 1 else "1 stored cell is"
        meter.say(f"{count} outdated and computed again, because {reason}.")
    if store.stored is None or not spec.paths:
        return
    leads = np.unique(find_leads(spec.grid, np.ones(spec.grid.count, bool)))
    paths = spec.paths * (2 if spec.control_variate else 1)
    total = paths * int((spec.grid.steps[leads] - 1).sum())
    reused = total - sum(batch.work for batch in batches)
    share = 100 * reused // total if total else 100
    meter.say(f"Reusing {reused:,} of {total:,} path-steps ({share}%) from {store.folder.path}.")
    if any(_lacks_states(batch, store) for batch in batches):
        meter.say("Some paths have no final state stored, so they run again from the start.")


def _lacks_states(batch: Batch, store: Store) -> bool:
    """Whether some paths start at t = 1 because their block has no states."""
    starts = [piece.paths.start for piece in batch.pieces if not piece.blocks]
    blocks = {block for key in batch.keys for block in store.blocks.by_key[key]}
    stateless = [block for block in blocks if block.t < batch.steps and not block.state_bytes]
    return any(start in block.paths for start in starts for block in stateless)
