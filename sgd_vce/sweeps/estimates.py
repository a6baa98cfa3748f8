"""From the logs of a sweep's batches to the estimates of its cells."""

from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np

from ..control_variate import CORRECTED, Observed, subtract_twin
from ..engine import guards
from ..engine.guards import explain_estimates, lacks_estimates
from ..engine.results import History, Log, estimate, merge_leading_axes
from ..engine.state import Cells
from .batches import Batch
from .dataset import ERRORS_NOTE, PAIRED, Sheet, carry_diverged


class _Served(NamedTuple):
    """The cells of the grid that one batch serves."""

    cells: np.ndarray
    dynamics: Cells


class Estimates:
    """Writes each batch into the sheet, and keeps the paths that need other batches to be used."""

    def __init__(self, sheet: Sheet) -> None:
        self.sheet, self.spec = sheet, sheet.spec
        self._served: list[_Served] = []
        self._complete = sheet.due  # where a cell, and its twin too, has every path
        shape = *self._complete.shape, 2, sheet.sizes["i"], self.spec.trajectories
        # Each path's θ − θ* and θ̄ − θ*.
        self._errors = np.zeros(shape, self.spec.dtype)
        if self.spec.control_variate:
            self._twins, self._twin_errors = Sheet(self.spec), np.zeros(shape, self.spec.dtype)

    def add(self, batch: Batch, log: Log, recorded: np.ndarray) -> None:
        """`recorded` marks the save times at which the log has every path."""
        spec, (cells, choices) = self.spec, batch.serves
        sheet = self._twins if batch.is_twin else self.sheet
        with np.errstate(all="ignore"):
            history = estimate(batch.cells, log.record, batch.plan.save_at, spec.paths)
        sheet.write_history(cells, history, choices)
        self._complete[cells] &= recorded
        if not batch.is_twin:
            self._served.append(_Served(cells, batch.cells.take(choices)))
        if spec.trajectories:
            errors = log.trajectories
            if not batch.plan.save_at.centred:
                minimizers = batch.cells.column(lambda cell: cell.minimizer)
                errors = errors - minimizers[:, None, None, :, None]
            kept = self._twin_errors if batch.is_twin else self._errors
            kept[cells, :, :, : batch.cells.example.p] = errors[choices]

    def finish(self) -> None:
        """Call it once the sheet has the exact moments."""
        sheet, arrays = self.sheet, self.sheet.arrays
        for cells, dynamics in self._served:
            if self.spec.control_variate:
                self._subtract_twins(cells, dynamics.example.p)
            arrays["p"][cells] = dynamics.example.p
            arrays["path_count"][cells] = self.spec.paths * self._complete[cells]
            sheet.blank_times(sheet.estimate_names, cells, self._complete[cells])
        carry_diverged(arrays["diverged"], arrays["path_count"])
        for cells, dynamics in self._served:
            mask_cells(sheet, cells, dynamics)
        for cells, _ in self._served if self.spec.baseline else ():
            self._write_differences(cells)

    def _subtract_twins(self, cells: np.ndarray, p: int) -> None:
        def observe(sheet: Sheet, errors: np.ndarray) -> Observed:
            return Observed(
                merge_leading_axes(errors[cells, :, :, :p]), sheet.read_history(cells, p)
            )

        run, twin = observe(self.sheet, self._errors), observe(self._twins, self._twin_errors)
        stored = self.sheet.read([f"exact_{name}" for name in CORRECTED], cells, p)
        exact = dict(zip(CORRECTED, stored.values(), strict=True))
        burn_in = int(self.spec.grid.burn_in[cells[0]])
        self.sheet.write_history(cells, subtract_twin(run, twin, exact, burn_in))

    def _write_differences(self, cells: np.ndarray) -> None:
        """Each cell's difference in MSE from its baseline. They share noise, so paths pair up."""
        arrays, baselines = self.sheet.arrays, self.spec.baselines()[cells]
        pairs = zip(PAIRED, self._list_squares(cells), self._list_squares(baselines), strict=True)
        for name, ours, theirs in pairs:
            with np.errstate(all="ignore"):
                se = np.sqrt((ours - theirs).var(axis=-1) / np.float64(self.spec.paths - 1))
            values, errors = arrays[name], arrays[f"{name}_se"]
            # Each is NaN wherever one of the two that it comes from is.
            has_errors = np.isfinite(errors[cells] + errors[baselines])
            arrays[f"{name}_difference"][cells] = values[cells] - values[baselines]
            arrays[f"{name}_difference_se"][cells] = np.where(has_errors, se, np.nan)

    def _list_squares(self, cells: np.ndarray) -> Iterator[np.ndarray]:
        """What each MSE in `PAIRED` is the mean of, up to a constant."""
        for k, name in enumerate(PAIRED):
            with np.errstate(all="ignore"):
                squares = np.square(self._errors[cells, :, k]).sum(axis=2, dtype=float)
                if self.spec.control_variate:
                    twins = np.square(self._twin_errors[cells, :, k]).sum(axis=2, dtype=float)
                    known = self._twins.arrays[name] + self.sheet.arrays[f"exact_{name}"]
                    squares -= np.where(np.isfinite(known[cells])[..., None], twins, 0)
            yield squares


def mask_cells(sheet: Sheet, cells: np.ndarray, dynamics: Cells) -> None:
    """Set these cells' unreliable results to NaN, and note why. They have one burn-in."""
    spec, arrays, saves = sheet.spec, sheet.arrays, len(sheet.times)
    burn_in, plain = int(spec.grid.burn_in[cells[0]]), sheet.read_history(cells, dynamics.example.p)
    with np.errstate(all="ignore"):
        # Blocks hold the control variate's trajectories as θ, not as θ − θ*.
        history = guards.mask_unreliable(dynamics, plain, burn_in, spec.control_variate)
    if history is not plain:
        sheet.write_history(cells, history)
    arrays[ERRORS_NOTE][cells[guards.find_heavy_tails(dynamics)]] = guards.HEAVY_TAILS

    complete = arrays["path_count"][cells] > 0
    lacking = lacks_estimates(history, burn_in, sheet.steps[cells].repeat(saves))
    for k in np.flatnonzero((lacking.reshape(-1, saves) & complete).any(axis=1)).tolist():
        rows = k * saves + np.flatnonzero(complete[k])
        its_history: History = jax.tree.map(itemgetter(rows), history)
        note = explain_estimates(dynamics.cell(k), its_history, spec.paths)
        arrays["divergence_note"][cells[k]] = arrays["divergence_note"][cells[k]] or note
