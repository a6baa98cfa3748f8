"""From the logs of a sweep's batches to the estimates of its cells."""

from collections.abc import Iterator
from operator import itemgetter

import jax
import numpy as np

from ..control_variate import CORRECTED, Observed, subtract_twin
from ..engine import guards
from ..engine.results import Log, Trajectories, estimate, merge_leading_axes
from ..engine.state import Cells
from .batches import Batch
from .dataset import PAIRED, STANDARD_ERROR_NOTE, TRAJECTORIES, Sheet, carry_diverged


class Estimates:
    """Writes each batch into the sheet, and keeps the paths that are compared with another's."""

    def __init__(self, sheet: Sheet) -> None:
        self.sheet, self.spec = sheet, sheet.spec
        self._served: list[tuple[np.ndarray, Cells]] = []  # each batch's cells, and their dynamics
        self._complete = sheet.due  # where a cell, and its twin too, has every path
        # Each path's θ − θ* and θ̄ − θ*, by cell, time, which of the two, coordinate and path.
        shape = *self._complete.shape, 2, sheet.sizes["i"], self.spec.logged_paths
        self._deviations = np.zeros(shape, self.spec.dtype)
        if self.spec.control_variate:
            self._twins = Sheet(self.spec)
            self._twin_deviations = np.zeros(shape, self.spec.dtype)

    def add(self, batch: Batch, log: Log, recorded: np.ndarray) -> None:
        """Write in a batch's estimates. `recorded` marks the save times that have every path."""
        cells, choices = batch.serves
        sheet = self._twins if batch.is_twin else self.sheet
        with np.errstate(all="ignore"):
            history = estimate(batch.cells, log.record, batch.plan.save_at, self.spec.paths)
        sheet.write_history(cells, history, choices)
        self._complete[cells] &= recorded
        if not batch.is_twin:
            self._served.append((cells, batch.cells.take(choices)))
        if self.spec.logged_paths:
            errors = log.trajectories
            if not batch.plan.save_at.centred:
                minimizers = batch.cells.column(lambda cell: cell.minimizer)
                errors = errors - minimizers[:, None, None, :, None]
            kept = self._twin_deviations if batch.is_twin else self._deviations
            kept[cells, :, :, : batch.cells.example.p] = errors[choices]

    def finish(self) -> None:
        """Apply the control variate, the masks and the baseline. The theory must be in first."""
        sheet, arrays = self.sheet, self.sheet.arrays
        for cells, dynamics in self._served:
            if self.spec.control_variate:
                self._subtract_twins(cells, dynamics.example.p)
            arrays["p"][cells] = dynamics.example.p
            sheet.write_counts(cells, self._complete[cells])
            sheet.blank_times(sheet.estimate_names, cells, self._complete[cells])
        carry_diverged(arrays["diverged"], arrays["path_count"])
        for cells, dynamics in self._served:
            mask_cells(sheet, cells, dynamics)
            if self.spec.trajectories:
                self._write_trajectories(cells, dynamics)
        # A cell's baseline may be in another batch, so all are masked before any is compared.
        if self.spec.baseline:
            for cells, _ in self._served:
                self._write_differences(cells)

    def _subtract_twins(self, cells: np.ndarray, p: int) -> None:
        """Replace the cells' estimates by those that their twins' known errors correct."""

        def observe(sheet: Sheet, errors: np.ndarray) -> Observed:
            trajectories = merge_leading_axes(errors[cells, :, :, :p])
            return Observed(trajectories, sheet.read_history(cells, p))

        run = observe(self.sheet, self._deviations)
        twin = observe(self._twins, self._twin_deviations)
        burn_in = int(self.spec.grid.burn_in[cells[0]])
        exact = {name: self.sheet.read(f"exact_{name}", cells, p) for name in CORRECTED}
        self.sheet.write_history(cells, subtract_twin(run, twin, exact, burn_in))

    def _write_trajectories(self, cells: np.ndarray, dynamics: Cells) -> None:
        """Write the first paths' θ and θ̄. As in `simulate`, what rounding has shaped is NaN."""
        spec, arrays, p = self.spec, self.sheet.arrays, dynamics.example.p
        for cell, minimizer in zip(cells, dynamics.column(lambda x: x.minimizer), strict=True):
            times = np.flatnonzero(self._complete[cell])
            errors = self._deviations[cell, times, :, :p, : spec.trajectories].transpose(1, 3, 0, 2)
            intact = arrays["diverged"][cell, times] == 0
            masked = Trajectories(*(np.isnan(arrays[x][cell, times]) & intact for x in PAIRED))
            with np.errstate(all="ignore"):
                kept, is_rounded = guards.add_minimizer(Trajectories(*errors), minimizer, masked)
            for name, values in zip(TRAJECTORIES, kept, strict=True):
                arrays[name][cell, times, :, :p] = values.swapaxes(0, 1)
            # With a note, a sweep whose precision is open starts again in float64.
            is_lost = masked.average[self.sheet.times[times] > spec.grid.burn_in[cell]].any()
            if (is_rounded or is_lost) and not arrays["divergence_note"][cell]:
                note = f"{spec.dtype} rounds away some of the trajectories, so they are NaN"
                arrays["divergence_note"][cell] = note

    def _write_differences(self, cells: np.ndarray) -> None:
        """Write each cell's difference in MSE from its baseline."""
        arrays, baselines = self.sheet.arrays, self.spec.find_baselines()[cells]
        # The cells share their noise, so their paths pair up.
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
        """Yield what each MSE in `PAIRED` is the mean of, up to a constant."""
        for k, name in enumerate(PAIRED):
            with np.errstate(all="ignore"):
                squares = np.square(self._deviations[cells, :, k]).sum(axis=2, dtype=float)
                if self.spec.control_variate:
                    # The twin is subtracted only where it has an estimate and an exact value.
                    twins = np.square(self._twin_deviations[cells, :, k]).sum(axis=2, dtype=float)
                    known = self._twins.arrays[name] + self.sheet.arrays[f"exact_{name}"]
                    squares -= np.where(np.isfinite(known[cells])[..., None], twins, 0)
            yield squares


def mask_cells(sheet: Sheet, cells: np.ndarray, dynamics: Cells) -> None:
    """Set these cells' unreliable results to NaN, and note why. They have one burn-in."""
    spec, arrays, saves = sheet.spec, sheet.arrays, len(sheet.times)
    burn_in = int(spec.grid.burn_in[cells[0]])
    unmasked = sheet.read_history(cells, dynamics.example.p)
    with np.errstate(all="ignore"):
        # The last argument says that the trajectories are θ, and not θ − θ*.
        history = guards.mask_unreliable(dynamics, unmasked, burn_in, spec.control_variate)
    if history is not unmasked:
        sheet.write_history(cells, history)
    arrays[STANDARD_ERROR_NOTE][cells[guards.find_heavy_tails(dynamics)]] = guards.HEAVY_TAILS

    # A note is due where a time has all its paths, and still lacks estimates.
    complete = arrays["path_count"][cells] > 0
    lacking = guards.lacks_estimates(history, burn_in, sheet.steps[cells].repeat(saves))
    notes = arrays["divergence_note"]
    for k in np.flatnonzero((lacking.reshape(-1, saves) & complete).any(axis=1)).tolist():
        rows = k * saves + np.flatnonzero(complete[k])
        its_history = jax.tree.map(itemgetter(rows), history)
        note = guards.explain_estimates(dynamics.cell(k), its_history, spec.paths)
        notes[cells[k]] = notes[cells[k]] or note
