"""Replace by NaN what a run cannot vouch for."""

from dataclasses import replace

import jax

from ...core.arrays import Array, by_row, namespace
from ...core.dtypes import FLOAT64
from ...core.undefined import undefined_where
from ...model.gradients import spacing
from ..results import History, Run, Trajectories
from ..state import Dynamics
from ..tiling import where_it_lies
from .resolution import Resolution, too_coarse

_REACH = 4  # root mean square errors: about as far from θ* as paths go
_SQUARES = "mse_last", "mse_average", "scaled_cov", "mse_error", "error_sum_cov"
HEAVY_TAILS = (
    "the noise has no fourth moment, so the estimates of squares and covariances have no "
    "standard errors; Student-t noise has one for df > 4"
)


class HeavyTailWarning(RuntimeWarning):
    """The noise has no fourth moment, so some standard errors do not exist, and are NaN."""


def vouched(
    dynamics: Dynamics, history: History, burn_in: int, keeps_theta: bool = False
) -> History:
    """The history without the save times that rounding has shaped.

    Raises:
        ValueError: if a given gradient is wrong where the paths went. Under tracing, all is NaN.
    """
    t, estimates = history.t, history.estimates
    xp, squares = namespace(estimates), estimates["mse_last"]
    reach = xp.where(history.diverged[-1] == 0, xp.nan_to_num(abs(squares)).max(), 0) ** 0.5
    right = dynamics.oracle.check_gradient(dynamics.minimizer, _REACH * reach)
    missed = Resolution.of(dynamics, keeps_theta).misses(t, t - burn_in, estimates) | ~right
    kept = jax.tree.map(lambda rows: undefined_where(by_row(missed, rows), rows), estimates)
    return replace(history, estimates=kept)


def without_missing_errors(dynamics: Dynamics, history: History) -> History:
    """Without the standard errors that do not exist. That of a constant is still 0."""
    if (exist := dynamics.oracle.has_fourth_moments()) is True:
        return history
    errors = {name: history.estimates[name] for name in (f"{x}_se" for x in _SQUARES)}
    errors = {name: undefined_where(~exist & (se != 0), se) for name, se in errors.items()}
    return replace(history, estimates=history.estimates | errors)


def located(run: Run) -> Run:
    """Add θ* to each path's θ − θ*, which `summarise` gave. Where that loses their spread, NaN."""
    minimizer, history = run.state.dynamics.minimizer, run.history
    xp, intact = namespace(history.estimates), history.diverged == 0
    # Where the estimates were withheld, no path is better than they are.
    lost = [xp.isnan(mse) & intact for mse in (history.mse_last, history.mse_average)]
    final = Trajectories(run.last[:, None], run.average[:, None])
    last, average = _located(final, minimizer, [rows[-1:] for rows in lost])
    kept = _located(run.trajectories, minimizer, lost) if run.trajectories.last.size else None
    return replace(
        run, last=last[:, 0], average=average[:, 0], trajectories=kept or run.trajectories
    )


@where_it_lies
def _located(deviations: Trajectories, minimizer: Array, lost: list[Array]) -> Trajectories:
    def theta(deviation: Array, lost: Array) -> Array:
        xp, missed = namespace((deviation, minimizer, lost)), lost[:, None]
        if minimizer.dtype != FLOAT64:
            # Paths that are all alike have a range of exactly 0, unlike their deviation.
            missed = missed | too_coarse(spacing(minimizer)[None], xp.ptp(deviation, axis=0) / 4)
        return minimizer[None, None] + undefined_where(missed[None], deviation)

    return Trajectories(*map(theta, deviations, lost))
