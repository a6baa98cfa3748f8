"""The one call that gathers every finding."""

from typing import Any

import numpy as np

from ...core import inputs
from ...core.dtypes import FLOAT64, cast, on_host, precision
from ...core.unstable import under_transformation
from ...model.minimum import NoMinimizerError, first_guess, minimizer
from ...model.problem import Problem
from ..bounds.search import RADIUS
from ..hypotheses import step_size_hypothesis
from . import error, noise, objective
from .findings import Assumptions, Finding, proved


def check_assumptions(problem: Problem, *, radius: Any = RADIUS) -> Assumptions:
    """Judge both theorems. What has no closed form is searched for, within `radius` of θ*."""
    if under_transformation():
        raise ValueError("check_assumptions gives verdicts, not arrays; call it outside jit")
    radius = float(inputs.scalar("radius", radius, above=0))
    with on_host(), precision(FLOAT64):
        problem = cast(problem, FLOAT64)
        try:
            centre, found = minimizer(problem), True
        except NoMinimizerError:
            centre, found = first_guess(problem) + np.zeros(problem.p), False
        statement, holds = step_size_hypothesis(problem)
        return Assumptions(
            (
                Finding("alpha", (1, 2), statement, proved(holds), float(problem.step_size.alpha)),
                *objective.findings(problem.objective, centre, found, radius),
                *noise.findings(problem, centre, radius),
                *error.findings(problem, centre),
            )
        )
