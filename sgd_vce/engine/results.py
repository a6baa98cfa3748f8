"""What a simulation returns."""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..model.arrays import Array, PyTree, namespace
from .moments import Estimate
from .records import Record, Trajectories, map_moments
from .state import State


class History(eqx.Module):
    """Estimates over the paths, one row for each save time. `_se` marks a standard error.

    A row is NaN if a path had diverged by its time. Averages are NaN during the burn-in.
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
    trajectories: Trajectories  # .last and .average, (paths kept, save times, p)
    history: History
    state: State

    mse_last, mse_last_se = _AtEnd(), _AtEnd()
    mse_average, mse_average_se = _AtEnd(), _AtEnd()
    bias_average, bias_average_se = _AtEnd(), _AtEnd()
    scaled_cov, scaled_cov_se = _AtEnd(), _AtEnd()
    mse_error, mse_error_se = _AtEnd(), _AtEnd()
    error_sum_cov, error_sum_cov_se = _AtEnd(), _AtEnd()
    statistic, statistic_se = _AtEnd(), _AtEnd()


def summarise(state: State, save_at: np.ndarray, record: Record, trajectories: Trajectories) -> Run:
    xp, paths, dtype = namespace((state, record)), state.paths, state.dynamics.dtype
    minimizer, averaged = state.dynamics.minimizer, state.t - state.burn_in
    return Run(
        last=minimizer + paths.iterate.deviation.value.T,
        average=minimizer
        + paths.deviation_sum.value.T / (float(averaged) if averaged > 0 else np.nan),
        diverged=paths.diverged,
        accumulated=jax.tree.map(lambda x: xp.moveaxis(x, -1, 0), paths.iterate.accumulated),
        trajectories=jax.tree.map(lambda x: xp.moveaxis(x, -1, 0), trajectories),
        history=_history(record, save_at, state.burn_in, len(paths.index), dtype),
        state=state,
    )


def _history(record: Record, t: np.ndarray, burn_in: int, paths: int, dtype: np.dtype) -> History:
    xp, measures = namespace(record), record.measures
    sound, averaged = record.diverged == 0, t.astype(np.int64) - burn_in

    def finished(rows: Array, defined: Array = True, factor: Array = 1.0) -> Array:
        column = (-1,) + (1,) * (rows.ndim - 1)
        rows = rows * np.asarray(factor, rows.dtype).reshape(column)
        return xp.where((sound & defined).reshape(column), rows, np.nan).astype(dtype)

    def fields(name: str, estimate: Estimate, *details: Array) -> dict[str, Array]:
        return {
            name: finished(estimate.value, *details),
            f"{name}_se": finished(estimate.se, *details),
        }

    return History(
        t=t,
        diverged=record.diverged,
        **fields("mse_last", measures.squared_last.estimate_mean(paths)),
        **fields("mse_average", measures.squared_average.estimate_mean(paths), averaged > 0),
        **fields("bias_average", measures.average.estimate_mean(paths), averaged > 0),
        **fields("scaled_cov", measures.average.estimate_covariance(paths), averaged > 0, averaged),
        **fields("mse_error", measures.squared_error.estimate_mean(paths)),
        **fields("error_sum_cov", measures.error_sum.estimate_covariance(paths), True, 1 / t),
        statistic=map_moments(lambda m: finished(m.mean), measures.statistic),
        statistic_se=map_moments(lambda m: finished(m.estimate_mean(paths).se), measures.statistic),
    )
