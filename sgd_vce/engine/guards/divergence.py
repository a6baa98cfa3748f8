"""The likely reason why paths diverged, or why an average was lost."""

import jax
import jax.numpy as jnp
import numpy as np

from ...core.arrays import Array, to_numpy
from ...core.dtypes import precision
from ...model.gains import GainProcess
from ...model.objectives import CentredObjective
from ..oracles.oracle import ObjectiveOracle
from ..results import History, Run
from ..segments import LIMIT
from ..state import Dynamics
from . import resolution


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
    lacking = lacks_results(run)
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
    return (
        (None if history.diverged.any() else explain_rounding(dynamics, history))
        or explanation(dynamics, history, len(run.diverged), run.state.burn_in)
        or "float32 rounds away the spread of θ near the minimizer, so each path's own iterates "
        "are NaN; the estimates are sound, or use float64"
    )


def explain_rounding(dynamics: Dynamics, history: History) -> str | None:
    """Why `guards.vouched` has withheld some save times, if it has."""
    withheld = np.isnan(history.mse_last) & (history.diverged == 0)
    return resolution.cause(dynamics, int(history.t[withheld][0])) if withheld.any() else None


def lacks_results(run: Run) -> np.ndarray:
    """For each member of a batch, whether it has a NaN that the burn-in does not account for."""

    def has_nan(x: Array, *axes: int) -> np.ndarray:
        return np.asarray((x != x).any(axes))  # Paths on an accelerator stay there.

    kept, averaged = run.trajectories, np.asarray(run.history.t) > run.state.burn_in
    rows = has_nan(kept.last, -3, -1) | (has_nan(kept.average, -3, -1) & averaged)
    final = has_nan(run.last, -2, -1) | (has_nan(run.average, -2, -1) & averaged[..., -1])
    rows |= np.isnan(run.history.mse_last)
    return rows.any(axis=-1) | final | _lacks_estimates(run.history, run.state.burn_in)


def explanation(dynamics: Dynamics, history: History, paths: int, burn_in: int) -> str | None:
    if not _lacks_estimates(history, burn_in):
        return None
    if not (counts := np.asarray(history.diverged)).any():
        return (
            f"the first steps overshoot so far that {dynamics.dtype} loses the average; "
            "lower step_size.D, or leave them out with a burn_in"
        )
    t = int(np.asarray(history.t)[counts > 0][0])
    with precision(dynamics.dtype):
        cause = _likely_cause(dynamics, t)
    return f"{counts[-1]} of {paths} paths diverged, the first by t = {t}: {cause}"


def _lacks_estimates(history: History, burn_in: int) -> np.ndarray:
    diverged, t, mse = (
        np.asarray(x)[..., -1] for x in (history.diverged, history.t, history.mse_average)
    )
    return (diverged > 0) | (np.isnan(mse) & (t > burn_in))


def _likely_cause(dynamics: Dynamics, t: int) -> str:
    oracle = dynamics.oracle
    times = jnp.asarray(np.unique(np.geomspace(1, t, 256).round()), dynamics.dtype)
    if isinstance(oracle.error, GainProcess):
        gains = np.asarray(jax.vmap(oracle.error.gain_at)(times))
        if _amplification(times, 1 - gains) > 1e4:
            return f"the gain reaches {abs(gains).max():.3g}; keep it between 0 and 2"

    H = oracle.hessian(dynamics.minimizer)
    H = H if H is not None and np.isfinite(H).all() else np.zeros((1, 1))
    curvatures = np.sort(np.linalg.eigvals(H).real)
    if curvatures[0] < 0:
        return f"the Hessian has the eigenvalue {curvatures[0]:.3g}; make the objective convex"
    products = np.asarray(jax.vmap(dynamics.step_size.__call__)(times)) * curvatures[-1]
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


def _amplification(times: Array, factors: np.ndarray) -> float:
    """Roughly the product of the factors above 1, given them at a sample of the times."""
    with np.errstate(over="ignore"):
        return np.prod(np.maximum(abs(factors), 1) ** np.diff(times, prepend=0))
