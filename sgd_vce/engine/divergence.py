"""The likely reason why paths diverged, or why an average was lost."""

import jax
import jax.numpy as jnp
import numpy as np

from ..core.arrays import Array
from ..core.dtypes import precision
from ..model.gains import GainProcess
from ..model.objectives import CentredObjective
from .results import History, Run
from .segments import LIMIT
from .state import Dynamics


class DivergenceWarning(RuntimeWarning):
    """Some paths diverged, or swung too far to be averaged, so those statistics are NaN."""


def explain_divergence(run: Run) -> str | None:
    """How many paths diverged, by when, and the likely cause. None if all is well."""
    lacking = _lacks_estimates(run.history, run.state.burn_in)
    if not lacking.any():
        return None
    if lacking.ndim:
        first = np.argwhere(lacking)[0, 0]
        member = jax.tree.map(lambda x: x[first], run)
        return f"in member {first} of the batch, {explain_divergence(member)}"
    return explanation(run.state.dynamics, run.history, len(run.diverged), run.state.burn_in)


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

    H = jax.hessian(oracle.objective.__call__)(dynamics.minimizer)
    curvatures = np.linalg.eigvalsh(np.where(np.isfinite(H).all(), H, 0))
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
