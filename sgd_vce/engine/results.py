"""What a simulation returns."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from ..core.arrays import Array, PyTree, namespace
from ..statistics.moments import Estimate
from .divergence import swamped
from .records import Log, Record, map_moments
from .state import State


class History(eqx.Module):
    """Estimates over the paths, one row for each save time. `_se` marks a standard error.

    A row is NaN if a path had diverged by its time. Averages are NaN during the burn-in, and
    where rounding has swamped them.
    """

    t: Array
    diverged: Array  # how many paths had diverged
    mse_last: Array  # E‖θ_t − θ*‖²
    mse_last_se: Array
    mse_average: Array  # E‖θ̄_t − θ*‖²
    mse_average_se: Array
    bias_average: Array  # E θ̄_t − θ*
    bias_average_se: Array
    scaled_cov: Array  # (t − burn_in) · Cov(θ̄_t)
    scaled_cov_se: Array
    mse_error: Array  # E‖b_t‖²
    mse_error_se: Array
    error_sum_cov: Array  # Cov(b_1 + … + b_t) / t
    error_sum_cov_se: Array
    statistic: PyTree  # the mean of the user's statistic, or else of the accumulator
    statistic_se: PyTree


class Trajectories(NamedTuple):
    """θ_t and θ̄_t on the first few paths, each of shape (paths kept, save times, p)."""

    last: Array
    average: Array


class _AtEnd:
    """The last row of the history's field of the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, run: "Run | None", owner: type) -> Any:
        if run is None:
            return self
        # Under `vmap`, batch axes come before the time axis.
        last_row = (slice(None),) * (run.history.t.ndim - 1) + (-1,)
        return jax.tree.map(lambda rows: rows[last_row], getattr(run.history, self.name))


class Run(eqx.Module):
    """The paths at the final time T, and estimates at T and at the save times."""

    last: Array  # θ_T, (paths, p)
    average: Array  # θ̄_T, (paths, p)
    diverged: Array  # (paths,)
    accumulated: PyTree  # the accumulator, (paths, ...)
    trajectories: Trajectories
    history: History
    state: State

    mse_last, mse_last_se = _AtEnd(), _AtEnd()
    mse_average, mse_average_se = _AtEnd(), _AtEnd()
    bias_average, bias_average_se = _AtEnd(), _AtEnd()
    scaled_cov, scaled_cov_se = _AtEnd(), _AtEnd()
    mse_error, mse_error_se = _AtEnd(), _AtEnd()
    error_sum_cov, error_sum_cov_se = _AtEnd(), _AtEnd()
    statistic, statistic_se = _AtEnd(), _AtEnd()


def summarise(state: State, save_at: np.ndarray, log: Log) -> Run:
    xp, paths, minimizer = namespace((state, log)), state.paths, state.dynamics.minimizer[None]
    averaged = float(state.t - state.burn_in) if state.t > state.burn_in else np.nan
    return Run(
        last=minimizer + paths.iterate.deviation.value.T,
        average=minimizer + paths.deviation_sum.value.T / averaged,
        diverged=paths.diverged,
        accumulated=jax.tree.map(lambda x: xp.moveaxis(x, -1, 0), paths.iterate.accumulated),
        trajectories=trajectories_of(log.trajectories),
        history=history_of(log.record, save_at, len(paths.index), state.burn_in, minimizer.dtype),
        state=state,
    )


def trajectories_of(logged: Array) -> Trajectories:
    return Trajectories(*logged.transpose(1, 3, 0, 2))


def history_of(record: Record, t: np.ndarray, paths: int, burn_in: int, dtype: np.dtype) -> History:
    xp, t = namespace(record), t.astype(np.int64)
    averaged = t - burn_in

    def finished(rows: Array, defined: Array = True, factor: Array = 1.0) -> Array:
        column = (-1,) + (1,) * (rows.ndim - 1)
        rows = rows * np.asarray(factor, rows.dtype).reshape(column)
        valid = (record.diverged == 0) & defined
        return xp.where(valid.reshape(column), rows, np.nan).astype(dtype)

    def fields(name: str, stacked: Estimate, position: int, *details: Array) -> dict[str, Array]:
        value, se = (finished(rows[:, position], *details) for rows in stacked)
        return {name: value, f"{name}_se": se}

    squares = record.squared_norms.estimate_mean(paths)
    means = record.vectors.estimate_mean(paths)
    covariances = record.vectors.estimate_covariance(paths)
    last, average, _, peak = squares.value.T
    known = (averaged > 0) & ~swamped(last, average, peak, averaged, dtype)
    return History(
        t=t,
        diverged=record.diverged,
        **fields("mse_last", squares, 0),
        **fields("mse_average", squares, 1, known),
        **fields("mse_error", squares, 2),
        **fields("bias_average", means, 0, known),
        **fields("scaled_cov", covariances, 0, known, averaged),
        **fields("error_sum_cov", covariances, 1, True, 1 / t),
        statistic=map_moments(lambda m: finished(m.mean), record.statistic),
        statistic_se=map_moments(lambda m: finished(m.estimate_mean(paths).se), record.statistic),
    )
