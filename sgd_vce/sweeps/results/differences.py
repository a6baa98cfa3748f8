"""Each cell's difference in MSE from a baseline cell. They share their noise, so paths pair up."""

from collections import defaultdict

import numpy as np

from ...control_variate import Observed
from ..batches import Simulation
from .dataset import PAIRED, Sheet


class Differences:
    """Keeps each path's squared errors until every cell has run."""

    def __init__(self, sheet: Sheet) -> None:
        self.sheet = sheet
        # By cell and name, each of shape (paths, times).
        self.squares = defaultdict[int, dict[str, np.ndarray]](dict)
        self.twins = defaultdict[int, dict[str, np.ndarray]](dict)

    def add(self, simulation: Simulation, observed: Observed) -> None:
        # With a control variate, the trajectories are θ. Otherwise they are θ − θ* already.
        centre = simulation.dynamics.minimizer * self.sheet.spec.control_variate
        for name, paths in zip(PAIRED, observed.trajectories, strict=True):
            with np.errstate(all="ignore"):
                squares = ((paths - centre) ** 2).sum(-1)
            if simulation.is_twin:
                squares[:, np.isnan(getattr(observed.history, name))] = np.nan
            for cell in simulation.cells:
                (self.twins if simulation.is_twin else self.squares)[cell][name] = squares

    def write(self) -> None:
        """Call it last: a difference is NaN wherever one of its two estimates is."""
        spec, arrays = self.sheet.spec, self.sheet.arrays
        baselines, complete = spec.baselines(), arrays["path_count"] == spec.paths
        for cell, name in ((cell, name) for cell in self.squares for name in PAIRED):
            both = [cell, baselines[cell]]
            (own, other), errors = arrays[name][both], arrays[f"{name}_se"][both]
            with np.errstate(all="ignore"):
                gaps = np.subtract(*(self._samples(k, name) for k in both))
                se = np.sqrt(gaps.var(axis=0) / np.float64(spec.paths - 1))
            known = np.where(complete[both].all(0), 1, np.nan)
            arrays[f"{name}_difference"][cell] = known * (own - other)
            arrays[f"{name}_difference_se"][cell] = known * (se + 0 * errors.sum(0))

    def _samples(self, cell: int, name: str) -> np.ndarray:
        """What the cell's estimate is the mean of, up to a constant."""
        squares = self.squares[cell][name].astype(float)
        if cell not in self.twins:
            return squares
        twins, exact = self.twins[cell][name], self.sheet.arrays[f"exact_{name}"][cell]
        return squares - np.where(np.isfinite(twins + exact), twins, 0)
