"""From a simulation's records to the estimates of its cells."""

from operator import itemgetter
from typing import Any

import jax
import numpy as np

from ...control_variate import Observed, corrected_history
from ...engine.guards.divergence import explanation
from ...engine.records import Log
from ...engine.results import History, history_of, trajectories_of
from ...theory.moments.exact import ExactMoments
from ..batches import Batch, Simulation
from .dataset import EXACT, Sheet
from .differences import Differences


class Estimates:
    """Writes each batch into the sheet, and keeps the paths that a control variate needs."""

    def __init__(self, sheet: Sheet) -> None:
        self.sheet, self.spec = sheet, sheet.spec
        self.kept: list[tuple[Simulation, Observed]] = []
        self.twins: dict[int, Observed] = {}
        self.differences = Differences(sheet)
        self.complete: dict[int, np.ndarray] = {}  # for a cell and its twin alike

    def add(self, batch: Batch, log: Log, recorded: np.ndarray) -> None:
        """`recorded` marks the save times at which the log has every path."""
        spec, save_at = self.spec, self.spec.save_at(batch.simulations[0].burn_in)
        for k, simulation in enumerate(batch.simulations):
            record, trajectories = jax.tree.map(itemgetter(k), log)
            with np.errstate(all="ignore"):
                history = history_of(record, simulation.dynamics, save_at, spec.paths)
            observed = Observed(history, trajectories_of(trajectories))
            if spec.baseline:
                self.differences.add(simulation, observed)
            for index in simulation.cells:
                due = recorded & (spec.times <= self.sheet.steps[index])
                self.complete[index] = self.complete.get(index, due) & due
                self.sheet.fill(index, {"path_count": spec.paths * self.complete[index]})
            if simulation.is_twin:
                self.twins[simulation.cells[0]] = observed
                continue
            for index in simulation.cells:
                self._write(index, simulation, history)
            if spec.control_variate:
                self.kept.append((simulation, observed))

    def apply_control_variates(self) -> None:
        """Call it once the sheet has the exact moments."""
        for simulation, observed in self.kept:
            twin, centre = self.twins[simulation.cells[0]], simulation.dynamics.minimizer
            for index in simulation.cells:
                exact = self._exact(index, len(centre))
                history = corrected_history(observed, twin, exact, centre, simulation.burn_in)
                self._write(index, simulation, history)

    def _write(self, index: int, simulation: Simulation, history: History) -> None:
        dynamics, cell = simulation.dynamics, self.spec.grid.cells[index]
        rows = len(self.spec.times_of(cell))
        own = jax.tree.map(lambda x: np.asarray(x)[:rows], history)
        # Past its horizon, a cell keeps its final count.
        counts = own.diverged.take(np.arange(len(history.t)), mode="clip")
        note = explanation(dynamics, own, self.spec.paths, cell.burn_in) or ""
        self.sheet.fill(
            index, own.estimates | {"diverged": counts, "divergence_note": note, "p": dynamics.p}
        )

    def _exact(self, cell: int, p: int) -> ExactMoments:
        def stored(name: str) -> np.ndarray:
            index: Any = cell, slice(None), *[slice(p)] * (len(EXACT[name]) - 1)
            return self.sheet.arrays[f"exact_{name}"][index]

        return ExactMoments(**{name: stored(name) for name in EXACT}, linearised=True)
