"""Steps that are stable on a model itself, whose rows can curve far more than their mean does."""

from typing import Any, NamedTuple
from warnings import catch_warnings

import jax
import jax.numpy as jnp
import numpy as np

from ..core.arrays import Array, PyTree
from ..core.dtypes import FLOAT64
from ..engine.divergence import DivergenceWarning
from ..model.data.plug_in import PlugInModel
from ..model.data.population import some_rows
from ..model.data.problem import AnyProblem, DataProblem
from ..model.data.solution import solution_of
from ..simulation import simulate
from .region import D, moves_steps, value_of, with_value

_ROWS, _MOST_GROWTH, _FIRST_STEPS = 4096, 4, 4096
_LONGEST_TRIAL, _SHRINKING, _MOST_SHRINKS = 2**14, 0.7, 30
UNSTABLE = "every step tried is unstable on the model itself; tune step_size.D too, or lower it"


class Stability(NamedTuple):
    """A step η multiplies E‖θ − θ*‖² by at most 1 + η (η − limit) · curvature."""

    limit: float | None = None
    curvature: float = 0.0

    @classmethod
    def of(cls, problem: AnyProblem, names: tuple[str, ...]) -> "Stability":
        """The bound is for SGD's own step, and for a gradient that does not jump."""
        if not (
            isinstance(problem, DataProblem) and moves_steps(names) and problem.method.is_plain()
        ):
            return cls()
        found, sample = solution_of(problem), some_rows(problem.rows, _ROWS, FLOAT64)
        H, of_row = found.H, np.asarray(_squared_slopes(problem.model, *found[:2], sample))
        squares = H.T @ H + (of_row - H.T @ H) / problem.batch
        rates, axes = np.linalg.eigh(H + H.T)
        if rates[0] <= 0 or not of_row.any():
            return cls()
        steepest = np.linalg.eigvalsh(axes.T @ squares @ axes / np.outer(rates, rates) ** 0.5)[-1]
        return cls(1 / steepest, np.linalg.eigvalsh(squares)[-1])

    def fails(self, problem: AnyProblem, steps: int) -> Array:
        """Whether the first steps can magnify the mean square error several times over."""
        if self.limit is None:
            return False
        etas = jax.vmap(problem.step_size.__call__)(jnp.arange(1.0, min(steps, _FIRST_STEPS)))
        excess = jnp.maximum(etas - self.limit, 0)
        return (1 + etas * excess * self.curvature).prod() > _MOST_GROWTH


@jax.jit
def _squared_slopes(model: PlugInModel, theta: Array, nu: Array, sample: PyTree) -> Array:
    """E JᵀJ, for the Jacobian J of one row's gradient."""

    def add(total: Array, row: PyTree) -> tuple[Array, None]:
        J = jax.jacfwd(model.g)(theta, nu, row)
        return total + J.T @ J / len(jax.tree.leaves(sample)[0]), None

    return jax.lax.scan(add, jnp.zeros((len(theta), len(theta))), sample)[0]


class Trial(NamedTuple):
    """A mean square error on the model itself, plus the standard error that wild paths add."""

    value: float
    is_whole: bool  # whether it is at the horizon that is tuned for

    @classmethod
    def of(
        cls, problem: AnyProblem, name: str, steps: int, burn_in: int, key: Array, paths: int
    ) -> "Trial":
        """Of a long run only the first steps are tried, as those are the ones that can explode."""
        horizon = min(steps, _LONGEST_TRIAL)
        with catch_warnings(action="ignore", category=DivergenceWarning):
            run = simulate(problem, key, horizon, paths, burn_in * horizon // steps, save_at=[])
        value = float(getattr(run, name) + np.nan_to_num(getattr(run, f"{name}_se")))
        return cls(value if np.isfinite(value) else np.inf, horizon == steps)

    def is_beaten_by(self, other: "Trial") -> bool:
        return other.value * (1 if self.is_whole else 2) < self.value


def vetted(tuned: Any, start: AnyProblem | None, names: tuple[str, ...], **trial: Any) -> Any:
    """`tuned`, with D lowered while the model diverges or does better, or else a better `start`."""
    found = Trial.of(tuned, **trial)
    for _ in range(_MOST_SHRINKS * (D in names)):
        shorter = with_value(tuned, D, np.asarray(value_of(tuned, D) * _SHRINKING))
        if not found.is_beaten_by(other := Trial.of(shorter, **trial)) and np.isfinite(found.value):
            break
        tuned, found = shorter, other
    if start is not None and found.is_beaten_by(Trial.of(start, **trial)):
        return start
    if not np.isfinite(found.value):
        raise ValueError(UNSTABLE)
    return tuned
