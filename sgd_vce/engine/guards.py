"""Set to NaN what rounding has shaped, and the standard errors that do not exist."""

from dataclasses import replace
from operator import attrgetter

import jax
import numpy as np

from ..core.arrays import Array, by_row, is_traced, namespace
from ..core.dtypes import FLOAT64
from ..core.stack import group_equal
from ..core.undefined import undefined_where
from ..model.gradients import spacing
from ..model.starts import RandomStart
from .precision import LAST_EXACT_TIME, SHARE, find_blur, is_unresolved, rounds_time
from .results import History, Trajectories
from .state import Cells

_REACH = 4  # root mean square errors: about as far from θ* as paths go
_SQUARES = "mse_last", "mse_average", "scaled_cov", "mse_error", "error_sum_cov"
HEAVY_TAILS = (
    "the noise has no fourth moment, so the estimates of squares and covariances have no "
    "standard errors; Student-t noise has one for df > 4"
)


class HeavyTailWarning(RuntimeWarning):
    """The noise has no fourth moment, so some standard errors do not exist, and are NaN."""


def mask_unreliable(
    cells: Cells, history: History, burn_in: int, keeps_theta: bool = False
) -> History:
    """The history, with NaN for what is unreliable. It has a row for each cell and save time.

    `keeps_theta` is for estimates that were formed from θ itself, and not from θ − θ*.

    Raises:
        ValueError: if a given gradient is wrong where the paths went. Under tracing, all is NaN.
    """
    estimates = history.estimates
    unreliable = _find_unresolved(cells, history, burn_in, keeps_theta)
    if cells.example.oracle.has_own_gradient:
        unreliable = unreliable | ~_check_gradients(cells, history)
    if is_traced(unreliable) or unreliable.any():
        estimates = jax.tree.map(lambda x: undefined_where(by_row(unreliable, x), x), estimates)

    heavy = find_heavy_tails(cells).repeat(len(history.t) // cells.count)
    if is_traced(heavy) or heavy.any():
        errors = {f"{name}_se": estimates[f"{name}_se"] for name in _SQUARES}
        # The standard error of a constant is still 0.
        estimates = estimates | {
            name: undefined_where(by_row(heavy, se) & (se != 0), se) for name, se in errors.items()
        }
    return history if estimates is history.estimates else replace(history, estimates=estimates)


def find_heavy_tails(cells: Cells) -> Array:
    """For each cell, whether its noise has no fourth moment."""
    if cells.count == 1:  # It may be traced.
        light = cells.cell(0).oracle.has_fourth_moments()
        return ~namespace(light).array([light])
    heavy = np.zeros(cells.count, bool)
    for group in cells.group(lambda cell: getattr(cell.oracle, "noise", None)):
        heavy[group] = not cells.cell(group[0]).oracle.has_fourth_moments()
    return heavy


def _find_unresolved(cells: Cells, history: History, burn_in: int, keeps_theta: bool) -> Array:
    """For each row, whether rounding may have shaped its estimates."""
    dynamics, t = cells.example, history.t
    if dynamics.dtype == FLOAT64:
        return np.zeros(len(t), bool)
    late = (t > LAST_EXACT_TIME) & rounds_time(dynamics, t[-1])
    saves = len(t) // cells.count
    blur = find_blur(cells, keeps_theta).repeat(saves, axis=0)
    if not is_traced(blur) and not blur.any():
        return late

    xp = namespace((blur, history.estimates))
    last = xp.sqrt(abs(history.mse_last))
    variance = xp.diagonal(history.scaled_cov, axis1=1, axis2=2)
    # One path has no variance.
    variance = xp.nan_to_num(abs(variance)) / by_row(np.maximum(t - burn_in, 1), variance)
    average = xp.sqrt(history.bias_average**2 + variance)
    coarse = is_unresolved(blur.max(axis=1), last) | is_unresolved(blur, average).any(axis=1)

    # Only a random start is drawn as θ itself.
    gap = spacing(cells.column(lambda cell: cell.minimizer)).max(axis=1).repeat(saves)
    coarse_start = (gap > SHARE * last) & isinstance(dynamics.theta1, RandomStart)
    return xp.where(t == 1, coarse_start, coarse) | late


def _check_gradients(cells: Cells, history: History) -> Array:
    """Whether the given gradients are right where the paths went. Unless traced, False raises."""
    xp = namespace(history.estimates)
    squares = xp.nan_to_num(abs(history.mse_last)).reshape(cells.count, -1).max(axis=1)
    diverged = history.diverged.reshape(cells.count, -1).any(axis=1)
    reach = _REACH * xp.where(diverged, 0, squares) ** 0.5
    if cells.count == 1:
        dynamics = cells.cell(0)
        return dynamics.oracle.check_gradient(dynamics.minimizer, reach[0])
    # One check serves the cells that share an objective and went about equally far.
    for group in cells.group(attrgetter("oracle.objective", "minimizer")):
        dynamics = cells.cell(group[0])
        for octave in group_equal(np.frexp(reach[group])[1]):
            dynamics.oracle.check_gradient(dynamics.minimizer, reach[group[octave]].max())
    return np.True_


def add_minimizer(
    errors: Trajectories, minimizer: Array, masked: Trajectories
) -> tuple[Trajectories, Array]:
    """Each path's θ from its θ − θ*, and whether that rounded their spread away anywhere.

    They are NaN there, and at the save times that are `masked`.
    """

    def locate(error: Array, masked: Array) -> tuple[Array, Array]:
        xp = namespace((error, minimizer, masked))
        rounded = xp.zeros(error.shape[1:], bool)
        if minimizer.dtype != FLOAT64:
            # Paths that are all alike have a range of exactly 0, unlike their deviation.
            rounded = is_unresolved(spacing(minimizer)[None], xp.ptp(error, axis=0) / 4)
        lost = rounded | masked[:, None]
        return minimizer[None, None] + undefined_where(lost[None], error), rounded.any()

    last, last_rounded = locate(errors.last, masked.last)
    average, average_rounded = locate(errors.average, masked.average)
    return Trajectories(last, average), last_rounded | average_rounded
