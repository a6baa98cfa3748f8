"""The likely reason why results are NaN: paths diverged, or float32 could not resolve them."""

import jax
import numpy as np

from ..core.arrays import Array, to_numpy
from ..core.dtypes import precision
from ..core.stack import Stack
from ..model.gains import GainProcess
from ..model.objectives import CentredObjective
from .oracles.oracle import ObjectiveOracle
from .precision import SHARE, explain_long_horizon, find_blur, rounds_time
from .results import History, Run
from .segments import LIMIT
from .state import Dynamics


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


def lacks_estimates(history: History, burn_in: int, horizon: Array = None) -> np.ndarray:
    """For each row, whether it has a NaN that the burn-in does not account for.

    An average counts only at the horizon, by default the last time. Early ones may be lost to an
    overshoot that the later ones outgrow.
    """
    t = np.asarray(history.t)
    is_final = t == (t[..., -1:] if horizon is None else horizon)
    lacks_average = np.isnan(history.mse_average) & is_final & (t > burn_in)
    return np.isnan(history.mse_last) | (np.asarray(history.diverged) > 0) | lacks_average


def _lacks_iterates(run: Run) -> np.ndarray:
    """The same for each member of a batch, of its paths' own iterates."""

    def has_nan(x: Array, *axes: int) -> np.ndarray:
        return np.asarray((x != x).any(axes))  # Paths on an accelerator stay there.

    kept, averaged = run.trajectories, np.asarray(run.history.t) > run.state.burn_in
    rows = has_nan(kept.last, -3, -1) | (has_nan(kept.average, -3, -1) & averaged)
    final = has_nan(run.last, -2, -1) | (has_nan(run.average, -2, -1) & averaged[..., -1])
    return rows.any(axis=-1) | final


def explain_estimates(dynamics: Dynamics, history: History, paths: int) -> str:
    """Why one cell lacks estimates, with a remedy."""
    counts, unresolved = history.diverged, np.isnan(history.mse_last)
    if counts.any():
        t = int(history.t[counts > 0][0])
        with precision(dynamics.dtype):
            cause = _likely_cause(dynamics, t)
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
        f"{SHARE:.0%} of its error; use float64"
    )


def _likely_cause(dynamics: Dynamics, t: int) -> str:
    oracle = dynamics.oracle
    times = np.geomspace(1, t, 256).round().astype(dynamics.dtype)
    gains, step_sizes, H = to_numpy(_sample_rates(dynamics, times))
    if gains is not None and _amplification(times, 1 - gains) > 1e4:
        return f"the gain reaches {abs(gains).max():.3g}; keep it between 0 and 2"

    H = H if H is not None and np.isfinite(H).all() else np.zeros((1, 1))
    curvatures = np.sort(np.linalg.eigvals(H).real)
    if curvatures[0] < 0:
        return f"the Hessian has the eigenvalue {curvatures[0]:.3g}; make the objective convex"
    products = step_sizes * curvatures[-1]
    beta = dynamics.method.momentum()
    stable = np.inf if beta is None else 2 * (1 + float(beta)) / (1 - float(beta))
    if _amplification(times, 1 - 2 * products / stable) > 1e4:
        return (
            f"the step size times the largest curvature reaches {products.max():.3g}, and the "
            f"iteration is unstable above {stable:.3g}; "
            f"try step_size.D = {1 / curvatures[-1]:.3g}, with a positive alpha"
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
def _sample_rates(dynamics: Dynamics, times: Array) -> tuple:
    """The gains and the step sizes at these times, and H. Each is None if there is none."""
    error = dynamics.oracle.error
    gains = jax.vmap(error.gain_at)(times) if isinstance(error, GainProcess) else None
    step_sizes = jax.vmap(dynamics.step_size.__call__)(times)
    return gains, step_sizes, dynamics.oracle.hessian(dynamics.minimizer)


def _amplification(times: Array, factors: np.ndarray) -> float:
    """Roughly the product of the factors above 1, given them at a sample of the times."""
    with np.errstate(over="ignore"):
        return np.prod(np.maximum(abs(factors), 1) ** np.diff(times, prepend=0))
