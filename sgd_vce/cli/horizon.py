"""When the limit arrives, as `run` and `check` show it."""

from typing import NamedTuple

import numpy as np

from ..core.dtypes import FLOAT64, precision
from ..core.meter import metering
from ..model.data.problem import AnyProblem
from ..model.minimum import hessian
from ..theory.linearised import linearised
from ..theory.moments.horizon import horizon
from ..theory.moments.system import is_symmetric

_WITHIN = 0.1
# Past these the search would hold up the results for many seconds.
_LARGEST_P, _LARGEST_UNSYMMETRIC_P = 100, 12


class Horizon(NamedTuple):
    """The fields of the JSON. A note says why there is no number."""

    horizon: float = np.nan
    horizon_note: str | None = None

    @classmethod
    def of(cls, problem: AnyProblem) -> "Horizon":
        try:
            with metering("Finding the horizon"):
                _check_size(problem)
                steps = horizon(problem, _WITHIN)
        except ValueError as error:
            return cls(horizon_note=str(error))
        return cls(steps, "it is past T = 1e15" if steps == np.inf else None)

    def __str__(self) -> str:
        if self.horizon_note:
            return f"No horizon: {self.horizon_note}."
        return (
            f"Horizon: with no burn-in, T × mse_average stays within {_WITHIN:.0%} of its limit "
            f"from T = {self.horizon:{',.0f' if self.horizon < 1e6 else '.3g'}}."
        )


@precision(FLOAT64)
def _check_size(problem: AnyProblem) -> None:
    p = problem.p
    if p > _LARGEST_UNSYMMETRIC_P and (
        p > _LARGEST_P or not is_symmetric(np.asarray(hessian(linearised(problem))))
    ):
        raise ValueError(f"it would take long at p = {p}; call vce.horizon from Python")
