"""Run a spec from its checks to its results. With a folder, compute only what it lacks."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import xarray as xr

from ..core import inputs
from ..core.dtypes import FLOAT64
from ..core.meter import metering
from ..engine.placement import Placement
from ..store import format1_models
from ..store.changes import difference
from ..store.description import Description, describe
from ..store.earlier import Held
from ..store.folder import FORMAT_VERSION
from ..store.provenance import Effort, environment
from ..store.store import Store, open_store
from .batches import Batch, Limits, Simulation, batches_of, check_cells, give_keys, simulations_of
from .grid import matched
from .pieces import BatchRunner, Session
from .results.dataset import Sheet
from .results.estimates import Estimates
from .results.precision import guard, needs_float64
from .spec import Spec
from .team import Team
from .theory import adding_theory

CHECKPOINT_SECONDS, STATE_MEGABYTES = 30, 500


def run_sweep(
    spec: Spec,
    out: Path | None,
    placement: Placement,
    team: Team,
    progress: bool | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    state_megabytes: float = STATE_MEGABYTES,
) -> xr.Dataset:
    """The results of the spec's own cells. The folder's results.nc may hold more."""
    seconds = float(inputs.scalar("checkpoint_seconds", checkpoint_seconds, above=0))
    budget = 1e6 * float(inputs.scalar("state_megabytes", state_megabytes, least=0))
    with team.watching(), metering("Preparing", progress) as meter:
        team.agree(partial(_check, spec))
        budget = float(team.leader(lambda: repr(budget).encode()))
        with open_store(out, team) as store:
            session = Session(spec, placement, team, None, meter, seconds, budget)
            if store is None or store.stored is None:
                return _begun(session, store)
            if spec.open_dtype:
                dtype = np.dtype(store.stored.options["dtype"])
                session.spec = team.agree(partial(spec.settled, dtype))
            if labels := _stored_labels(spec, store.stored):
                session.spec = team.agree(partial(session.spec.relabelled, labels))
            session.spec = team.agree(partial(format1_models.adopted, session.spec, store.stored))
            asked = {name: spec.grid.axes[name].labels for name in labels}
            return _extended(session, store).assign_coords(asked)


def _stored_labels(spec: Spec, stored: Description) -> dict[str, list]:
    """Of the axes with a number that the folder has, but for rounding."""
    found = {
        name: matched(axis.labels, (x for (x,) in stored.points([name])))
        for name, axis in spec.grid.axes.items()
    }
    return {name: x for name, x in found.items() if x != spec.grid.axes[name].labels}


def _check(spec: Spec) -> None:
    """Before the folder is touched."""
    Sheet(spec)
    if spec.paths:
        check_cells(spec, spec.grid.examples())


def _begun(session: Session, store: Store | None) -> xr.Dataset:
    """A sweep with no stored work."""
    spec, simulations = session.team.agree(partial(_in_its_precision, session.spec))
    session.spec, asked = spec, _agreed_description(spec, store, session.team)
    if store is not None:
        store.claim(spec, asked)
    sheet, nothing = Sheet(spec), Held.nothing(len(spec.grid.cells))
    _compute(spec, sheet, simulations, nothing, session, store)
    results = sheet.labelled(_attributes(spec, asked, session.effort))
    if store is not None:
        store.finish(None, results)
    return results


def _in_its_precision(spec: Spec) -> tuple[Spec, list[Simulation]]:
    simulations = simulations_of(spec) if spec.paths else []
    if not needs_float64(spec, simulations):
        return spec, simulations
    return (wide := spec.settled(FLOAT64)), simulations_of(wide)


def _extended(session: Session, store: Store) -> xr.Dataset:
    """A sweep in a folder that has work already, and perhaps results."""
    spec, team = session.spec, session.team
    store.claim(spec, asked := _agreed_description(spec, store, team))
    earlier, unchecked = store.earlier()
    if earlier is not None:
        # New paths record at the folder's times too, so that those stay complete.
        times = np.union1d(spec.times, earlier.times[earlier.times < spec.times[-1]])
        session.spec = spec._replace(times=times.astype(spec.times.dtype))
    sheet = Sheet(session.spec)
    held = taken = earlier.held(asked, sheet) if earlier else Held.nothing(len(sheet.steps))
    if earlier is not None:
        # Results with no checksum are rebuilt from their blocks, and compared.
        if unchecked and held.estimates.sum() == len(earlier.description.cells):
            taken = held.untrusted()
        earlier.answer(asked, sheet, taken)

    def simulations(cells: np.ndarray) -> list[Simulation]:
        return team.agree(
            partial(simulations_of, spec, np.flatnonzero(cells & (spec.paths > 0)).tolist())
        )

    simulated = _compute(spec, sheet, simulations(~taken.estimates), taken, session, store)
    if earlier is not None and (store.was_format1 or taken is not held):
        earlier.answer(asked, stored := Sheet(sheet.spec), held)
        old = simulations(held.estimates)
        for each in sheet, stored:  # Format 1 withheld nothing.
            guard(each, old)
        if not held.agrees(stored, sheet, simulated or store.is_migrating):
            store.set_results_aside()
            earlier = None
    effort = earlier.effort_beside(taken) if earlier else Effort()
    effort.add(session.effort)
    results = sheet.labelled(_attributes(spec, asked, effort))
    own = results.sel(t=spec.times.astype(np.int64))
    grown = earlier.grown(asked, sheet, held, results) if earlier else own
    # A checksum would vouch for results that a smaller sweep has not compared with their blocks.
    if grown is not None or not unchecked or taken is not held:
        store.finish(earlier, grown)
    return own


def _agreed_description(spec: Spec, store: Store | None, team: Team) -> Description:
    probed_to = store.stored.options["probed_to"] if store and store.stored else None
    stored = store.stored if store and not store.was_format1 else None
    own = team.agree(partial(describe, spec, probed_to, stored))
    if store and store.stored:
        own = format1_models.in_stored_terms(own, spec, store.stored)

    def check() -> None:
        if change := difference(leaders, own):
            raise ValueError(
                f"the experiment is not that of process 0: {change}; give all the same"
            )

    if team.size > 1:
        leaders = Description.of(
            json.loads(team.leader(lambda: json.dumps(own.document()).encode()))
        )
        team.each(check)
    return own


def _compute(
    asked: Spec,
    sheet: Sheet,
    simulations: list[Simulation],
    held: Held,
    session: Session,
    store: Store | None,
) -> bool:
    """Run these simulations, and add the theory that is not held. True if any step was taken."""
    team, keys = session.team, dict[int, str]()
    unpredicted = np.flatnonzero(~held.theory).tolist() if asked.theory else []
    if store is not None and (simulations or unpredicted):
        keys = store.keys({*unpredicted, *(each.cells[0] for each in simulations)})
        give_keys(simulations, keys)
        session.blocks = store.blocks
    if not asked.paths:  # No block will say where this ran.
        session.effort.environments.append(environment(session.placement, team.size))
    for each in simulations:
        each.age = held.steps[each.cells[0]], held.paths[each.cells[0]]
    limits = json.loads(team.leader(lambda: json.dumps(Limits.of(session.placement)).encode()))
    stored = session.blocks.of if session.blocks else None
    batches = list(batches_of(simulations, asked, Limits(*limits), stored))
    if store is not None and store.stored is not None and team.leads and asked.paths:
        _tell_of_reuse(batches, session, store)

    session.meter.begin("Simulating", sum(batch.work for batch in batches))
    estimates = Estimates(sheet)
    if store is not None and unpredicted and store.format1:
        unpredicted = store.format1.fill_theory(sheet, unpredicted)
    with adding_theory(sheet, unpredicted, keys, session):
        for batch in batches:
            estimates.add(batch, *BatchRunner(session, batch).run())
    if session.over_budget and team.leads:
        session.meter.say(
            f"The paths' final states exceed the budget of {session.state_bytes / 1e6:g} MB, so "
            "some are not kept. A longer horizon will run those paths again from the start."
        )
    estimates.apply_control_variates()
    guard(sheet, simulations)
    if asked.baseline:
        estimates.differences.write()
    return any(batch.work for batch in batches)


def _tell_of_reuse(batches: list[Batch], session: Session, store: Store) -> None:
    spec, horizons = session.spec, dict[tuple, int]()
    for cell in spec.grid.cells:
        which = cell.build, cell.burn_in
        horizons[which] = max(horizons.get(which, 0), cell.steps - 1)
    total = sum(horizons.values()) * spec.paths * (1 + spec.control_variate)
    reused = total - sum(batch.work for batch in batches)
    share = 100 * reused // total if total else 100
    session.meter.say(
        f"Reusing {reused:,} of {total:,} path-steps ({share}%) from {store.folder.path}."
    )
    if any(
        block.t < batch.steps and not block.state_bytes and paths.start in block.paths
        for batch in batches
        for paths, blocks in batch.pieces
        for each in ([] if blocks else batch.simulations)
        for block in store.blocks.of[each.key]
    ):
        session.meter.say(
            "Some paths have no final state stored, so they run again from the start."
        )


def _attributes(spec: Spec, asked: Description, effort: Effort) -> dict:
    return {
        "format_version": FORMAT_VERSION,
        **{name: asked.options[name] for name in ("seed", "paths", "dtype")},
        "control_variate": int(asked.options["control_variate"]),
        **({"baseline": json.dumps(dict(spec.baseline))} if spec.baseline else {}),
        **effort.attributes(),
        "spec": json.dumps(asked.document()),
    }
