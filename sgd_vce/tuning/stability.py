"""Steps that are stable on a model itself, whose rows can curve far more than their mean does."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..core.arrays import Array, PyTree
from ..core.dtypes import FLOAT64
from ..model.data.plug_in import PlugInModel
from ..model.data.population import some_rows
from ..model.data.problem import AnyProblem, DataProblem
from ..model.data.solution import solution_of

_ROWS, _MOST_GROWTH = 4096, 4
UNSTABLE = "every step tried is unstable on the model itself; tune step_size.D too, or lower it"


class Stability(NamedTuple):
    """A step η multiplies E‖θ − θ*‖² by at most 1 + η (η − limit) · curvature."""

    limit: float | None = None
    curvature: float = 0.0

    @classmethod
    def of(cls, problem: AnyProblem) -> "Stability":
        """The bound is for SGD's own step, and for a gradient that does not jump."""
        if not (isinstance(problem, DataProblem) and problem.method.is_plain()):
            return cls()
        found, sample = solution_of(problem), some_rows(problem.rows, _ROWS, FLOAT64)
        H, of_row = found.H, np.asarray(_squared_slopes(problem.model, *found[:2], sample))
        squares = H.T @ H + (of_row - H.T @ H) / problem.batch
        rates, axes = np.linalg.eigh(H + H.T)
        if rates[0] <= 0 or not of_row.any():
            return cls()
        steepest = np.linalg.eigvalsh(axes.T @ squares @ axes / np.outer(rates, rates) ** 0.5)[-1]
        return cls(1 / steepest, np.linalg.eigvalsh(squares)[-1])

    def fails(self, etas: Array) -> Array:
        """Whether these steps can magnify the mean square error several times over."""
        if self.limit is None:
            return False
        excess = jnp.maximum(etas - self.limit, 0)
        return (1 + etas * excess * self.curvature).prod() > _MOST_GROWTH


@jax.jit
def _squared_slopes(model: PlugInModel, theta: Array, nu: Array, sample: PyTree) -> Array:
    """E JᵀJ, for the Jacobian J of one row's gradient."""

    def add(total: Array, row: PyTree) -> tuple[Array, None]:
        J = jax.jacfwd(model.g)(theta, nu, row)
        return total + J.T @ J / len(jax.tree.leaves(sample)[0]), None

    return jax.lax.scan(add, jnp.zeros((len(theta), len(theta))), sample)[0]
