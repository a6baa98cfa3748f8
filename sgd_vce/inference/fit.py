"""`fit`: one pass over the rows, and intervals that allow for the nuisance."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pandas as pd

from ..core import inputs
from ..core.arrays import PyTree
from ..core.dtypes import FLOAT64, on_host, precision
from ..core.unstable import under_transformation
from ..model.gains import GainProcess, check_tracking_gain
from ..model.plug_in import PlugInModel
from ..model.problem import StepSize, check_step_size
from . import baselines, summary
from .data import rows
from .data.source import opened
from .descent import Descent, Schedule
from .estimate import settled_estimate
from .pilot.pilot import find_pilot
from .variance import covariance_of_average

METHODS = "corrected", "finite_horizon", "sandwich", "random_scaling", "batch_means"


@contextmanager
def on_cpu_in_float64() -> Iterator[None]:
    """One path is sequential, so an accelerator is no help. Overflow is reported by its cause."""
    if under_transformation():
        raise ValueError("this reads data on the host; call it outside jit, vmap and grad")
    with on_host(), precision(FLOAT64), np.errstate(all="ignore"):
        yield


class Fit:
    """The result of `fit`. Its arrays are NumPy float64."""

    def __init__(self, descent: Descent, seed: int | None) -> None:
        self._descent, self._seed, self._estimate = descent, seed, settled_estimate(descent)
        self._origin, _, self._basis = descent.pilot.point
        self.names, self.rows = list(descent.source.names), descent.t
        self.step_size, self.error, self.burn_in = descent.schedule
        self.average = self._origin + descent.carry.scaling.mean.value
        self.bias = self._basis @ self._estimate.bias
        self.estimate = self._origin + self._basis @ self._estimate.u
        self.covariance = self._in_theta(self._estimate.covariance)
        tracked, known = (
            self.covariance.diagonal(),
            self._in_theta(self._estimate.if_known).diagonal(),
        )
        self.standard_error = np.sqrt(tracked)
        self.nuisance_share = (tracked - known) / np.where(tracked > 0, tracked, 1)

    @property
    def nuisance(self) -> PyTree:
        """The mean of the statistic over the pilot and the averaged rows."""
        pilot = self._descent.pilot
        nu = pilot.point.nu + self._estimate.z
        row = jax.tree.map(lambda part: part[0], pilot.sample.blocks[0][0])
        with on_cpu_in_float64():
            return jax.device_get(pilot.sample.model.nuisance(jax.device_put(nu), row))

    def conf_int(self, level: float = 0.95, method: str = "corrected") -> np.ndarray:
        """Lower and upper ends, (p, 2). Only the default is centred on `estimate`."""
        descent, p = self._descent, len(self.names)
        if method == "corrected":
            return baselines.normal_interval(self.estimate, self.covariance, level)
        if method == "finite_horizon":
            return baselines.normal_interval(
                self.average - self.bias, self.average_covariance, level
            )
        if method == "sandwich":
            bread = self._basis @ np.linalg.inv(self._estimate.H)
            sandwich = bread @ self._estimate.noise[:p, :p] @ bread.T / descent.spread.n
            return baselines.normal_interval(self.average, sandwich, level)
        if method == "random_scaling":
            return self._origin[:, None] + descent.carry.scaling.conf_int(level)
        if method == "batch_means":
            means = descent.batches.means()[:, :p] @ self._basis.T
            squares = len(means) * means.var(axis=0)
            return baselines.student_interval(self.average, squares, len(means), level)
        raise ValueError(f"method is {inputs.brief(method)}; give one of {', '.join(METHODS)}")

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """The summary's numbers, with a row for each coefficient."""
        return summary.frame(self, level)

    def summary(self, level: float = 0.95) -> str:
        return summary.text(self, level, self._descent.source.model.statistic is not None)

    def update(self, data: Any) -> "Fit":
        """Go on with rows that it has not seen. This result stays as it is."""
        with on_cpu_in_float64():
            self._descent.source.check_unchanged()
            seed = self._seed if rows.in_memory(data) else None
            pieces = self._descent.source.pieces(rows.chunks_of(data), seed)
            return Fit(self._descent.through(pieces), self._seed)

    def __repr__(self) -> str:
        return str(self.summary())

    @cached_property
    def average_covariance(self) -> np.ndarray:
        """Of `average − bias`, at this horizon and with this gain. It costs O(rows)."""
        descent, estimate = self._descent, self._estimate
        with on_cpu_in_float64():
            exact = covariance_of_average(
                estimate.H, estimate.noise, descent.schedule, descent.pilot.n, descent.t
            )
        return self._in_theta(exact + estimate.bias_covariance)

    def _in_theta(self, whitened: np.ndarray) -> np.ndarray:
        """Rounding can leave a variance of 0 just below it."""
        matrix = self._basis @ whitened @ self._basis.T
        return (matrix + matrix.T) / 2 - np.diag(np.minimum(matrix.diagonal(), 0))


def fit(
    model: PlugInModel,
    data: Any,
    theta1: Any = None,
    *,
    step_size: StepSize | None = None,
    error: GainProcess | None = None,
    burn_in: int = 0,
    shuffle: bool = True,
    seed: int = 0,
) -> Fit:
    """Averaged SGD with a tracked nuisance, in one pass. Raises `FitError` if it cannot be trusted.

    Args:
        model: a `PlugInModel`.
        data: an array, a DataFrame or a dict of columns, a tuple such as (X, y), or an iterator
            of such chunks.
        theta1: where the pilot's search starts. A dict or a Series also names the coefficients.
        step_size: for coordinates in which the Hessian is I. By default the pilot chooses.
        error: the gain that tracks the nuisance. By default the pilot chooses.
        burn_in: how many rows to leave out of the average, if more than the pilot's.
        shuffle: whether to shuffle data in memory. An iterator is read in its own order.
        seed: of the shuffle.
    """
    if step_size is not None:
        check_step_size(step_size)
    if error is not None:
        check_tracking_gain(error)
    burn_in = inputs.whole_number("burn_in", burn_in, 0, inputs.MAX_STEPS)
    seed = inputs.whole_number("seed", seed, 0, 2**64 - 1)
    order_seed = seed if inputs.flag("shuffle", shuffle) else None
    with on_cpu_in_float64():
        source, pieces = opened(model, data, theta1, order_seed if rows.in_memory(data) else None)
        pilot, order, rest = find_pilot(source, pieces)
        schedule = Schedule(
            step_size or pilot.step_size(), error or pilot.gain(), max(burn_in, pilot.n)
        )
        return Fit(Descent.start(source, pilot, schedule, order).through(rest), order_seed)
