"""Set unreliable results to NaN, and explain why results are NaN.

A result is unreliable if rounding has shaped it, or if it is a standard error that does not exist.
The likely reason for a NaN is that paths diverged, or that float32 could not resolve them.
"""

from dataclasses import replace
from operator import attrgetter

import jax
import numpy as np

from ..core.arrays import (
    FLOAT64,
    Array,
    align_with_rows,
    get_namespace,
    is_traced,
    to_numpy,
    use_precision,
)
from ..core.derivatives import mask_where
from ..core.stack import Stack, group_equal
from ..model.gains import GainProcess
from ..model.minimum import spacing
from ..model.objectives import CentredObjective
from ..model.starts import RandomStart
from .oracles import DataOracle, Flag, ObjectiveOracle
from .precision import (
    LAST_EXACT_TIME,
    ROUNDING_SHARE,
    explain_long_horizon,
    find_blur,
    is_unresolved,
    rounds_time,
)
from .results import History, Run, Trajectories
from .segments import LIMIT
from .state import Cells, Dynamics

_REACH = 4  # root mean square errors: about as far from θ* as paths go
_INSTABILITY = 1e4  # Steps that together magnify an error by this much explain a divergence.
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
    """Return the history, with NaN for what is unreliable. It has a row for each cell and time.

    `keeps_theta` is for estimates that were formed from θ itself, and not from θ − θ*.

    Raises:
        ValueError: if a given gradient is wrong where the paths went. Under tracing, all is NaN.
    """
    estimates = history.estimates
    unreliable = _find_unresolved(cells, history, burn_in, keeps_theta)
    if cells.example.oracle.has_own_gradient:
        unreliable = unreliable | ~_check_gradients(cells, history)
    if is_traced(unreliable) or unreliable.any():
        estimates = jax.tree.map(lambda x: mask_where(align_with_rows(unreliable, x), x), estimates)

    heavy = find_heavy_tails(cells).repeat(len(history.t) // cells.count)
    if is_traced(heavy) or heavy.any():
        estimates = dict(estimates)
        for name in _SQUARES:
            se = estimates[f"{name}_se"]
            # The standard error of a constant is still 0.
            estimates[f"{name}_se"] = mask_where(align_with_rows(heavy, se) & (se != 0), se)
    return history if estimates is history.estimates else replace(history, estimates=estimates)


def find_heavy_tails(cells: Cells) -> Array:
    """Return, for each cell, whether its noise has no fourth moment."""
    if cells.count == 1:  # It may be traced.
        light = cells.cell(0).oracle.has_fourth_moments()
        return ~get_namespace(light).array([light])
    heavy = np.zeros(cells.count, bool)
    for group in cells.group(lambda cell: getattr(cell.oracle, "noise", None)):
        heavy[group] = not cells.cell(group[0]).oracle.has_fourth_moments()
    return heavy


def _find_unresolved(cells: Cells, history: History, burn_in: int, keeps_theta: bool) -> Array:
    """Return, for each row, whether rounding may have shaped its estimates."""
    dynamics, t = cells.example, history.t
    if dynamics.dtype == FLOAT64:
        return np.zeros(len(t), bool)
    late = (t > LAST_EXACT_TIME) & rounds_time(dynamics, t[-1])
    saves = len(t) // cells.count
    blur = find_blur(cells, keeps_theta).repeat(saves, axis=0)
    if not is_traced(blur) and not blur.any():
        return late

    # The blur is compared with the root mean square errors of the last iterate and the average.
    xp = get_namespace((blur, history.estimates))
    last = xp.sqrt(abs(history.mse_last))
    variance = xp.diagonal(history.scaled_cov, axis1=1, axis2=2)
    # One path has no variance.
    variance = xp.nan_to_num(abs(variance)) / align_with_rows(np.maximum(t - burn_in, 1), variance)
    average = xp.sqrt(history.bias_average**2 + variance)
    coarse = is_unresolved(blur.max(axis=1), last) | is_unresolved(blur, average).any(axis=1)

    # Only a random start is drawn as θ itself.
    gap = spacing(cells.column(lambda cell: cell.minimizer)).max(axis=1).repeat(saves)
    coarse_start = (gap > ROUNDING_SHARE * last) & isinstance(dynamics.theta1, RandomStart)
    return xp.where(t == 1, coarse_start, coarse) | late


def _check_gradients(cells: Cells, history: History) -> Flag:
    """Return whether the given gradients are right where the paths went.

    Unless the call is traced, a wrong one raises.
    """
    xp = get_namespace(history.estimates)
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
    """Return each path's θ from its θ − θ*, and whether that rounded their spread away anywhere.

    They are NaN there, and at the save times that are `masked`.
    """

    def locate(error: Array, masked: Array) -> tuple[Array, Array]:
        xp = get_namespace((error, minimizer, masked))
        rounded = xp.zeros(error.shape[1:], bool)
        if minimizer.dtype != FLOAT64:
            # Paths that are all alike have a range of exactly 0, unlike their deviation.
            rounded = is_unresolved(spacing(minimizer)[None], xp.ptp(error, axis=0) / 4)
        lost = rounded | masked[:, None]
        return minimizer[None, None] + mask_where(lost[None], error), rounded.any()

    last, last_rounded = locate(errors.last, masked.last)
    average, average_rounded = locate(errors.average, masked.average)
    return Trajectories(last, average), last_rounded | average_rounded


# Why results are NaN


class DivergenceWarning(RuntimeWarning):
    """Some results are NaN, because paths diverged or because rounding error swamped them."""


def explain_divergence(run: Run) -> str | None:
    """Say why a run has NaN results: which paths diverged, or what float32 cannot resolve.

    Use it after a call under `jit` or `vmap`, where `simulate` cannot warn.

    Args:
        run: from `simulate` or `advance`. It may be a batch from `vmap`.

    Returns:
        The likely cause and a remedy, or None if nothing is missing.
    """
    lacking = _lacks_iterates(run) | lacks_estimates(run.history, run.state.burn_in).any(axis=-1)
    if not lacking.any():
        return None
    if lacking.ndim:
        first = np.argwhere(lacking)[0, 0]
        member = jax.tree.map(lambda x: x[first], run)
        return f"in member {first} of the batch, {explain_divergence(member)}"
    dynamics, history = to_numpy((run.state.dynamics, run.history))
    # A traced call cannot raise for a wrong gradient, and sets everything to NaN in its place.
    if np.isnan(history.mse_last).all() and not history.diverged.any():
        farthest = np.sqrt(np.max(run.state.paths.peak))
        try:
            dynamics.oracle.check_gradient(dynamics.minimizer, 2 * farthest)
        except ValueError as error:
            return str(error)
    if lacks_estimates(history, run.state.burn_in).any():
        return explain_estimates(dynamics, history, len(run.diverged))
    return (
        "float32 rounds away the spread of θ near the minimizer, so each path's own iterates "
        "are NaN; the estimates are sound, or use float64"
    )


def lacks_estimates(history: History, burn_in: int, horizon: Array | None = None) -> np.ndarray:
    """Return, for each row, whether it has a NaN that the burn-in does not account for.

    An average counts only at the horizon, by default the last time. Early ones may be lost to an
    overshoot that the later ones outgrow.
    """
    t = np.asarray(history.t)
    is_final = t == (t[..., -1:] if horizon is None else horizon)
    lacks_average = np.isnan(history.mse_average) & is_final & (t > burn_in)
    return np.isnan(history.mse_last) | (np.asarray(history.diverged) > 0) | lacks_average


def _lacks_iterates(run: Run) -> np.ndarray:
    """Return, for each member of a batch, whether a path has a NaN outside the burn-in."""

    def has_nan(x: Array, *axes: int) -> np.ndarray:
        return np.asarray((x != x).any(axes))  # Paths on an accelerator stay there.

    kept = run.trajectories
    averaged = np.asarray(run.history.t) > run.state.burn_in
    rows = has_nan(kept.last, -3, -1) | (has_nan(kept.average, -3, -1) & averaged)
    final = has_nan(run.last, -2, -1) | (has_nan(run.average, -2, -1) & averaged[..., -1])
    return rows.any(axis=-1) | final


def explain_estimates(dynamics: Dynamics, history: History, paths: int) -> str:
    """Return why one cell lacks estimates, with a remedy."""
    counts = history.diverged
    unresolved = np.isnan(history.mse_last)
    if counts.any():
        t = int(history.t[counts > 0][0])
        with use_precision(dynamics.dtype):
            cause = _guess_cause(dynamics, t)
        return f"{counts[-1]} of {paths} paths diverged, the first by t = {t}: {cause}"
    if not unresolved.any():
        return (
            f"the first steps overshoot so far that {dynamics.dtype} loses the average; "
            "lower step_size.D, or leave them out with a burn_in"
        )
    t = int(history.t[unresolved][0])
    if rounds_time(dynamics, t):
        return f"{explain_long_horizon(dynamics, t)}; use float64"
    blur = find_blur(Stack(dynamics), keeps_theta=True).max()
    return (
        f"float32 rounds θ by about {blur:.2g} near the minimizer, which at t = {t} is over "
        f"{ROUNDING_SHARE:.0%} of its error; use float64"
    )


def _guess_cause(dynamics: Dynamics, t: int) -> str:
    """Return the likely reason why paths had diverged by time t, with a remedy."""
    oracle = dynamics.oracle
    times = np.geomspace(1, t, 256).round().astype(dynamics.dtype)
    gains, step_sizes, H = to_numpy(_sample_rates(dynamics, times))
    if gains is not None and _amplification(times, 1 - gains) > _INSTABILITY:
        return f"the gain reaches {abs(gains).max():.3g}; keep it between 0 and 2"

    if H is None or not np.isfinite(H).all():
        H = np.zeros((1, 1))  # which blames nothing on the curvature
    curvatures = np.sort(np.linalg.eigvals(H).real)
    if curvatures[0] < 0:
        return f"the Hessian has the eigenvalue {curvatures[0]:.3g}; make the objective convex"
    products = step_sizes * curvatures[-1]
    beta = dynamics.method.momentum()
    # Heavy ball is stable while the step size times the curvature is under this.
    stable = np.inf if beta is None else 2 * (1 + float(beta)) / (1 - float(beta))
    if _amplification(times, 1 - 2 * products / stable) > _INSTABILITY:
        return (
            f"the step size times the largest curvature reaches {products.max():.3g}, and the "
            f"iteration is unstable above {stable:.3g}; "
            f"try step_size.D = {1 / curvatures[-1]:.3g}, with a positive alpha"
        )
    if isinstance(oracle, DataOracle) and oracle.model.learns_nuisance:
        return (
            "the steps of θ or of the learned nuisance are unstable, or the model is not finite; "
            "lower step_size.D or the gain, and see check_assumptions"
        )
    if not isinstance(oracle, ObjectiveOracle):
        return (
            "a row's own curvature, which can be far above the mean's, makes the first steps "
            "unstable, or the model is not finite; lower step_size.D, or give it an offset"
        )
    if isinstance(oracle.objective, CentredObjective) and beta is not None:
        return f"theta1, the noise or the error is NaN or beyond {LIMIT:g}; check those"
    return (
        "the gradient is NaN or too steep away from the minimizer, or the noise or the error is "
        "not finite; lower step_size.D, and check your own functions"
    )


@jax.jit
def _sample_rates(dynamics: Dynamics, times: jax.Array) -> tuple:
    """Return the gains and the step sizes at these times, and H. Each is None if there is none."""
    error = dynamics.oracle.error
    gains = jax.vmap(error.gain_at)(times) if isinstance(error, GainProcess) else None
    step_sizes = jax.vmap(dynamics.step_size.__call__)(times)
    return gains, step_sizes, dynamics.oracle.hessian(dynamics.minimizer)


def _amplification(times: Array, factors: np.ndarray) -> float:
    """Return roughly the product of the factors above 1, given them at a sample of the times."""
    with np.errstate(over="ignore"):
        return np.prod(np.maximum(abs(factors), 1) ** np.diff(times, prepend=0))
