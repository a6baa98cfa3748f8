"""Run a spec from its checks to its results."""

import json
from functools import partial
from pathlib import Path

import xarray as xr

from ..core import inputs
from ..core.dtypes import FLOAT64
from ..core.meter import Meter, metering
from ..engine.placement import Placement
from .batches import Limits, Simulation, batches_of, check_cells, simulations_of
from .blocks import BlockRunner
from .dataset import NOTES, Sheet
from .estimates import Estimates
from .precision import as_stored, guarded, needs_float64
from .predictions import predict
from .spec import Spec
from .store.description import describe
from .store.folder import FORMAT_VERSION
from .store.packing import pack, unpack
from .store.store import Store, open_store
from .team import Team

CHECKPOINT_SECONDS = 30


def run_sweep(
    spec: Spec,
    out: Path | None,
    placement: Placement,
    team: Team,
    progress: bool | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
) -> xr.Dataset:
    checkpoint_seconds = float(inputs.scalar("checkpoint_seconds", checkpoint_seconds, above=0))
    with team.watching(), metering("Preparing", progress) as meter:
        sheet, simulations, description = team.agree(partial(_prepare, as_stored(spec, out, team)))
        spec = sheet.spec
        with open_store(out, description, Limits.of(placement), team) as store:
            if (results := store.finished(description)) is not None:
                return guarded(results, spec, simulations)
            meter.begin("Simulating", sum(spec.paths * (each.steps - 1) for each in simulations))
            runner = BlockRunner(spec, placement, team, store, meter, checkpoint_seconds)
            estimates = Estimates(sheet)
            for number, batch in enumerate(batches_of(simulations, spec, store.limits)):
                estimates.add(batch, runner.run(number, batch))
            _add_theory(sheet, store, meter)
            estimates.apply_control_variates()
            attributes = {
                "format_version": FORMAT_VERSION,
                **{name: description[name] for name in ("seed", "paths", "dtype")},
                "control_variate": int(spec.control_variate),
                **runner.effort.attributes(),
                "spec": json.dumps(description),
            }
            store.finish(results := guarded(sheet.labelled(attributes), spec, simulations))
    return results


def _prepare(spec: Spec) -> tuple[Sheet, list[Simulation], dict]:
    sheet = Sheet(spec)
    check_cells(spec)
    simulations = simulations_of(spec)
    if needs_float64(spec, simulations):
        return _prepare(spec.settled(FLOAT64))
    return sheet, simulations, describe(spec)


def _add_theory(sheet: Sheet, store: Store, meter: Meter) -> None:
    """The processes take a cell each, in turn."""
    spec, team, cells = sheet.spec, store.team, sheet.spec.grid.cells
    meter.begin("Computing the theory", len(cells))
    missing = []
    for index in range(len(cells)):
        if not spec.theory:
            sheet.fill(index, dict.fromkeys(NOTES[1:], "theory is switched off"))
        elif packed := store.load(f"theory-{index}", str(index)):
            sheet.fill(index, unpack(packed))
            meter.skip(1)
        else:
            missing.append(index)
    for first in range(0, len(missing), team.size):
        turn = missing[first : first + team.size]
        own = [pack(**predict(cells[index], spec)) for index in turn[team.rank :][:1]]
        for index, packed in zip(turn, team.gather(b"".join(own), to_all=True), strict=False):
            store.save(f"theory-{index}", str(index), packed)
            sheet.fill(index, unpack(packed))
            meter.advance(1)
