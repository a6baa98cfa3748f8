"""When the limit arrives, as `run` and `check` show it."""

from typing import NamedTuple

import numpy as np

from ..core.meter import metering
from ..model.data.problem import AnyProblem
from ..theory.moments.horizon import horizon

_WITHIN = 0.1
_LARGEST_P = 100  # Past it the search would hold up the results for many seconds.


class Horizon(NamedTuple):
    """The fields of the JSON. A note says why there is no number."""

    horizon: float = np.nan
    horizon_note: str | None = None

    @classmethod
    def of(cls, problem: AnyProblem) -> "Horizon":
        if problem.p > _LARGEST_P:
            return cls(horizon_note=f"p is over {_LARGEST_P}; call vce.horizon from Python")
        try:
            with metering("Finding the horizon"):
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
