"""TODO"""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

from ..core import inputs
from ..core.arrays import FLOAT64, Array, PyTree, cast, on_host, precision, to_numpy
from ..core.jax_internals import under_transformation
from ..model import ready_made
from ..model.closed_forms import Solution
from ..model.data_problem import AnyProblem, DataProblem
from ..model.minimum import NoMinimizerError, first_guess, minimizer
from ..model.objectives import AbstractObjective, Quadratic
from ..model.parts import named
from ..model.plug_in import PlugInModel
from ..model.problem import Problem
from ..model.solution import bandwidth_at, mean_over, solution_of, some_rows
from . import findings as error
from . import findings as noise
from . import findings as objective
from .constants import RADIUS
from .findings import Assumptions, Finding, Verdict, proved, searched
from .hypotheses import ALPHA_RANGE, offset_hypothesis, step_size_hypothesis, uncovered_step
from .linear import LinearField, at_solution

# SECTION: The hypotheses on F and on the noise, judged on a model's own gradient and rows.

_gradient = partial(Finding, "gradient", (1, 2), "the mean field is the gradient of an F")
_ROWS, _SEARCHED_ROWS, _SKEW = 4096, 512, 0.05
_LINEAR_IN_THETA = (
    *(ready_made.LeastSquares, ready_made.AggregatedLinear, ready_made.CentredRegression),
    *(ready_made.ControlVariateMean, ready_made.TD),
)


class _MeanLoss(AbstractObjective):
    """The loss over some rows, at ν*. Only its derivatives are known."""

    minimizer: None
    model: PlugInModel
    sample: PyTree
    nu: Array
    bandwidth: Array | None

    def __call__(self, theta: Array) -> Array:
        raise TypeError("a model need not have a loss")

    def grad(self, theta: Array) -> Array:
        smoothed = partial(self.model.smoothed, theta, self.nu, bandwidth=self.bandwidth)
        return mean_over(self.sample, smoothed)

    def hessian_at(self, theta: Array) -> Array:
        return jax.jacfwd(self.grad)(theta)


def findings(problem: DataProblem, found: Solution, radius: float) -> Iterator[Finding]:
    model, sample = problem.model, to_numpy(some_rows(problem.rows, _ROWS, FLOAT64))
    if LinearField(found.H, found.theta).is_gradient():
        yield _gradient(Verdict.HOLDS if type(model) in _LINEAR_IN_THETA else Verdict.NOT_REFUTED)
    else:
        skew = float(abs(found.H - found.H.T).max() / abs(found.H).max())
        verdict = Verdict.VIOLATED if skew > _SKEW else Verdict.SUSPECT
        yield _gradient(verdict, skew, "the asymmetry of H, relative to its largest entry")

    loss: AbstractObjective = Quadratic((found.H + found.H.T) / 2, found.theta)
    if type(model) not in _LINEAR_IN_THETA:
        few = jax.tree.map(lambda part: part[: max(_SEARCHED_ROWS, 16 * problem.p)], sample)
        bandwidth = to_numpy(bandwidth_at(model, found.theta, found.nu, few))
        loss = _MeanLoss(None, model, few, found.nu, bandwidth)
    yield from objective.findings(loss, found.theta, True, radius)
    yield from _noise(problem, found, sample, radius)


def _noise(problem: DataProblem, found: Solution, sample: PyTree, radius: float) -> list[Finding]:
    """ξ is a row's gradient at ν*, less its mean."""
    if not problem.rows.independent:
        detail = "the rows are a Markov chain"
        verdicts = [Verdict.SUSPECT] * 3 + [Verdict.VIOLATED]
        return [x(verdict, detail=detail) for x, verdict in zip(noise.ALL, verdicts, strict=True)]
    points = noise.points_around(found.theta, radius)
    xi = np.asarray(_innovations(problem.model, points, found.nu, sample))
    squares = np.nan_to_num((xi**2).sum(axis=-1).mean(axis=-1), nan=np.inf) / problem.batch
    grows = not squares.max() <= 1.5 * squares[:-1].max() < np.inf
    varies = not np.allclose(xi, xi[:1, :1], rtol=0, atol=1e-9 * (abs(xi[0]).max() + radius))
    reads = problem.has_nuisance and problem.model.statistic_reads_theta
    centred, bounded, steady, identical = noise.ALL
    detail = "still growing with theta" if grows else f"sampled up to radius {radius:g}"
    witness = points[np.unravel_index(squares.argmax(), squares.shape)]
    return [
        centred(Verdict.HOLDS),
        bounded(searched(grows), float(squares.max()), detail, witness),
        steady(Verdict.SUSPECT if reads else Verdict.HOLDS, None, "it reads theta" * reads),
        identical(searched(varies or reads), None, "the draws change with theta" * varies),
    ]


@jax.jit
def _innovations(model: PlugInModel, points: Array, nu: Array, sample: PyTree) -> Array:
    def at(theta: Array) -> Array:
        gradients = jax.vmap(partial(model.g, theta, nu))(sample)
        return gradients - gradients.mean(axis=0, keepdims=True)

    return jax.vmap(jax.vmap(at))(points)


# SECTION: The one call that gathers every finding.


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
                *noise.findings_noise(problem, centre, radius),
                *error.findings_error(problem, centre),
            )
        )


def _of_model(problem: DataProblem, radius: float) -> Iterator[Finding]:
    """Only the step and the gain are judged on the linearisation, which shares them."""
    linear = at_solution(problem, found := solution_of(problem))
    yield from (_step_size(linear), *_departures(linear), *findings(problem, found, radius))
    yield from error.findings_error(linear, found.theta)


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
