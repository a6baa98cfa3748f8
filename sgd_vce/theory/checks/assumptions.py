"""The one call that gathers every finding."""

from collections.abc import Iterator

import numpy as np

from ...core import inputs
from ...core.arrays import Array
from ...core.dtypes import FLOAT64, cast, on_host, precision
from ...core.unstable import under_transformation
from ...model.data.problem import AnyProblem, DataProblem
from ...model.data.solution import solution_of
from ...model.minimum import NoMinimizerError, first_guess, minimizer
from ...model.parts import named
from ...model.problem import Problem
from ..bounds.search import RADIUS
from ..hypotheses import ALPHA_RANGE, offset_hypothesis, step_size_hypothesis, uncovered_step
from ..linearised import at_solution
from . import error, model, noise, objective
from .findings import Assumptions, Finding, Verdict, proved


def check_assumptions(problem: AnyProblem, *, radius: float = RADIUS) -> Assumptions:
    """Judge each hypothesis of both theorems.

    Args:
        problem: a `Problem` or a `DataProblem`.
        radius: how far from θ* to search for the constants that have no closed form.

    Returns:
        An `Assumptions`, which prints as a report.

    Raises:
        ValueError: under `jit`, `vmap` or `grad`, or if `radius` is not positive.

    Examples:
        >>> parts = vce.Quadratic(1.0), vce.GaussianNoise(), vce.RunningMean()
        >>> problem = vce.Problem(*parts, vce.StepSize(1.0, 0.4), theta1=0.0)
        >>> print(vce.check_assumptions(problem)["alpha"].verdict)
        violated
    """
    if under_transformation():
        raise ValueError("check_assumptions gives verdicts, not arrays; call it outside jit")
    radius = float(inputs.scalar("radius", radius, above=0))
    with on_host(), precision(FLOAT64):
        problem = cast(problem, FLOAT64)
        if isinstance(problem, DataProblem):
            return Assumptions(tuple(_of_model(problem, radius)))
        centre: Array
        try:
            centre, found = minimizer(problem), True
        except NoMinimizerError:
            centre, found = first_guess(problem) + np.zeros(problem.p), False
        return Assumptions(
            (
                _step_size(problem),
                *_departures(problem),
                *objective.findings(problem.objective, centre, found, radius),
                *noise.findings(problem, centre, radius),
                *error.findings(problem, centre),
            )
        )


def _of_model(problem: DataProblem, radius: float) -> Iterator[Finding]:
    """Only the step and the gain are judged on the linearisation, which shares them."""
    linear = at_solution(problem, found := solution_of(problem))
    yield from (_step_size(linear), *_departures(linear), *model.findings(problem, found, radius))
    yield from error.findings(linear, found.theta)


def _step_size(problem: Problem) -> Finding:
    if (law := problem.step_size.power_law()) is None:
        detail = f"{named(problem.step_size)} is not known to be D t^-alpha"
        return Finding("alpha", (1, 2), ALPHA_RANGE, Verdict.SUSPECT, detail=detail)
    holds = step_size_hypothesis(problem).holds
    return Finding("alpha", (1, 2), ALPHA_RANGE, proved(holds), float(law[1]))


def _departures(problem: Problem) -> Iterator[Finding]:
    """From the theorems' own step. The limit of Theorem 2 outlasts an offset and momentum."""
    if not (offset := offset_hypothesis(problem)).holds:
        yield Finding("offset", (1,), offset.statement, Verdict.VIOLATED)
    if name := uncovered_step(problem, momentum=False):
        theorems = (1, 2) if uncovered_step(problem, momentum=True) else (1,)
        detail = f"it has {name}"
        yield Finding("method", theorems, "the step is SGD's", Verdict.VIOLATED, detail=detail)
