"""`check_assumptions`, which gathers the finding on every hypothesis.

For a `DataProblem`, F and the noise are judged here, on the model's own gradient and rows.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from ..core import inputs
from ..core.arrays import FLOAT64, Array, PyTree, cast, on_host, to_numpy, use_precision
from ..core.jax_internals import is_call_traced
from ..model import ready_made
from ..model.closed_forms import Solution
from ..model.data_problem import AnyProblem, DataProblem
from ..model.gains import CustomGain, GainProcess, PowerGain
from ..model.minimum import NoMinimizerError, guess_minimizer, minimizer
from ..model.noise import GaussianNoise
from ..model.objectives import AbstractObjective, Quadratic
from ..model.parts import name_part
from ..model.plug_in import PlugInModel
from ..model.problem import Problem
from ..model.solution import average_over, choose_bandwidth, find_solution, pick_rows
from .findings import (
    BOUNDED,
    CENTRED,
    IDENTICAL,
    STEADY,
    Assumptions,
    Finding,
    Verdict,
    judge_error,
    judge_noise,
    judge_objective,
    judge_proof,
    judge_search,
    place_points,
)
from .hypotheses import ALPHA_RANGE, name_uncovered_step, offset_hypothesis, step_size_hypothesis
from .linear import LinearField, get_coupling, linearise_at
from .search import RADIUS
from .time_scales import Scales

_ALPHA = partial(Finding, "alpha", (1, 2), ALPHA_RANGE)
_GRADIENT = partial(Finding, "gradient", (1, 2), "the mean field is the gradient of an F")
_FEEDBACK = partial(Finding, "feedback", (1, 2), "theta does not feed back into the nuisance")
_STABLE = partial(Finding, "stability", (1, 2), "theta and the nuisance are stable together")
_ROWS, _SEARCHED_ROWS = 4096, 512
_SKEW = 0.05  # An H that is less symmetric than this is not so by sampling error.
_LINEAR_IN_THETA = (
    ready_made.LeastSquares,
    ready_made.AggregatedLinear,
    ready_made.CentredRegression,
    ready_made.ControlVariateMean,
    ready_made.TD,
)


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
    if is_call_traced():
        raise ValueError("check_assumptions gives verdicts, not arrays; call it outside jit")
    radius = float(inputs.as_scalar("radius", radius, above=0))
    with on_host(), use_precision(FLOAT64):
        problem = cast(problem, FLOAT64)
        if isinstance(problem, DataProblem):
            return Assumptions(tuple(_judge_model(problem, radius)))
        return Assumptions(tuple(_judge_problem(problem, radius)))


def _judge_problem(problem: Problem, radius: float) -> Iterator[Finding]:
    try:
        centre, has_minimizer = np.asarray(minimizer(problem)), True
    except NoMinimizerError:
        centre, has_minimizer = np.asarray(guess_minimizer(problem) + np.zeros(problem.p)), False
    yield from _judge_step(problem)
    yield from judge_objective(problem.objective, centre, has_minimizer, radius)
    yield from judge_noise(problem, centre, radius)
    yield from judge_error(problem, centre)


def _judge_step(problem: Problem) -> Iterator[Finding]:
    """The finding on α, and one for each departure from the theorems' own step."""
    law = problem.step_size.power_law()
    if law is None:
        detail = f"{name_part(problem.step_size)} is not known to be D t^-alpha"
        yield _ALPHA(Verdict.SUSPECT, detail=detail)
    else:
        yield _ALPHA(judge_proof(step_size_hypothesis(problem).holds), float(law[1]))

    # The limit of Theorem 2 outlasts an offset and momentum.
    offset = offset_hypothesis(problem)
    if not offset.holds:
        yield Finding("offset", (1,), offset.statement, Verdict.VIOLATED)
    name = name_uncovered_step(problem, momentum=False)
    if name:
        theorems = (1, 2) if name_uncovered_step(problem, momentum=True) else (1,)
        detail = f"it has {name}"
        yield Finding("method", theorems, "the step is SGD's", Verdict.VIOLATED, detail=detail)


# A model on rows


class _MeanLoss(AbstractObjective):
    """The loss over some rows, at ν*. Only its derivatives are known."""

    minimizer: None
    model: PlugInModel
    sample: PyTree
    nu: Array
    bandwidth: Array | None

    def __call__(self, theta: Array) -> jax.Array:
        raise TypeError("a model need not have a loss")

    def grad(self, theta: Array) -> jax.Array:
        smoothed = partial(self.model.smoothed, theta, self.nu, bandwidth=self.bandwidth)
        return average_over(self.sample, smoothed)

    def hessian_at(self, theta: Array) -> Array:
        return jax.jacfwd(self.grad)(theta)


def _judge_model(problem: DataProblem, radius: float) -> Iterator[Finding]:
    # Only the step and the gain are judged on the linearisation, which shares them.
    solution = find_solution(problem)
    linear = linearise_at(problem, solution)
    yield from _judge_step(linear)
    sample = to_numpy(pick_rows(problem.rows, _ROWS, FLOAT64))
    yield from _judge_field(problem, solution, sample, radius)
    yield from _judge_rows(problem, solution, sample, radius)
    if get_coupling(linear) is None:
        yield from judge_error(linear, np.asarray(solution.theta))
    else:
        yield from _judge_coupling(linear)


def _judge_coupling(linear: Problem) -> Iterator[Finding]:
    """The findings on the error of a nuisance that is learned, or that reads θ."""
    field, error = get_coupling(linear), linear.error
    assert field is not None and isinstance(error, GainProcess)
    if field.B is None:
        yield _FEEDBACK(Verdict.HOLDS)
    else:
        yield _FEEDBACK(Verdict.VIOLATED, detail="exact_moments and limit_covariance allow for it")

    step, gain = linear.step_size.power_law(), error.power_law()
    scales = Scales.from_laws(linear, step or (1.0, 0.5), gain or (1.0, 1.0))
    unmet = [statement for statement, holds in scales.list_hypotheses() if not holds]
    if field.B is not None and (step is None or gain is None):
        yield _STABLE(Verdict.SUSPECT, detail="it is not known which of the two is the faster")
    else:
        yield _STABLE(judge_proof(not unmet), detail=f"it needs {unmet[0]}" if unmet else "")

    # The error lasts longest where the nuisance is flattest. There it is that of a smaller gain.
    curvature = max(float(scales.curvature), 0.0)
    slowest: GainProcess = CustomGain(lambda t: curvature * error.gain_at(t))
    detail = f"the nuisance's least curvature is {curvature:.4g}"
    if gain is not None:
        a, rho = gain
        slowest = PowerGain(curvature * a, rho)
        if rho == 1 and curvature > 0:
            detail += f", so a gain c/t needs c > {0.5 / curvature:.4g}"
    scalar = Problem(Quadratic(1.0), GaussianNoise(), slowest, linear.step_size, 0.0)
    for finding in judge_error(scalar, np.zeros(1)):
        is_of_limits = finding.name == "weight_limits"
        yield replace(finding, figure=None, detail=detail) if is_of_limits else finding


def _judge_field(
    problem: DataProblem, solution: Solution, sample: PyTree, radius: float
) -> Iterator[Finding]:
    """The findings on the model's mean field: whether it has an F, and then on that F."""
    model, H, theta = problem.model, solution.H, np.asarray(solution.theta)
    is_linear = type(model) in _LINEAR_IN_THETA  # A subclass may compute something else.
    if LinearField(H, theta).is_gradient():
        yield _GRADIENT(Verdict.HOLDS if is_linear else Verdict.NOT_REFUTED)
    else:
        skew = float(np.abs(H - H.T).max() / np.abs(H).max())
        verdict = Verdict.VIOLATED if skew > _SKEW else Verdict.SUSPECT
        yield _GRADIENT(verdict, skew, "the asymmetry of H, relative to its largest entry")

    loss: AbstractObjective = Quadratic((H + H.T) / 2, theta)
    if not is_linear:
        few = jax.tree.map(lambda part: part[: max(_SEARCHED_ROWS, 16 * problem.p)], sample)
        bandwidth = to_numpy(choose_bandwidth(model, theta, solution.nu, few))
        loss = _MeanLoss(None, model, few, solution.nu, bandwidth)
    yield from judge_objective(loss, theta, has_minimizer=True, radius=radius)


def _judge_rows(
    problem: DataProblem, solution: Solution, sample: PyTree, radius: float
) -> Iterator[Finding]:
    """The findings on the innovations that the rows give."""
    if not problem.rows.independent:
        detail = "the rows are a Markov chain"
        for finding in CENTRED, BOUNDED, STEADY:
            yield finding(Verdict.SUSPECT, detail=detail)
        yield IDENTICAL(Verdict.VIOLATED, detail=detail)
        return
    yield CENTRED(Verdict.HOLDS)

    points = place_points(np.asarray(solution.theta), radius)
    xi = np.asarray(_compute_xi(problem.model, points, solution.nu, sample))
    squares = np.nan_to_num((xi**2).sum(axis=-1).mean(axis=-1), nan=np.inf) / problem.batch
    grows = not squares.max() <= 1.5 * squares[:-1].max() < np.inf  # at the furthest points
    detail = "still growing with theta" if grows else f"sampled up to radius {radius:g}"
    witness = points[np.unravel_index(squares.argmax(), squares.shape)]
    yield BOUNDED(judge_search(grows), float(squares.max()), detail, witness)

    is_steady = solution.B is None
    read = "the nuisance" if problem.model.learns_nuisance else "theta"
    yield STEADY(Verdict.HOLDS) if is_steady else STEADY(Verdict.SUSPECT, detail=f"it reads {read}")
    if np.allclose(xi, xi[:1, :1], rtol=0, atol=1e-9 * (abs(xi[0]).max() + radius)):
        yield IDENTICAL(judge_search(not is_steady))
    else:
        yield IDENTICAL(Verdict.SUSPECT, detail="the draws change with theta")


@jax.jit
def _compute_xi(model: PlugInModel, points: Array, nu: Array, sample: PyTree) -> Array:
    """Each row's ξ at each of the points: its gradient at ν*, less the mean of those."""

    def compute_at(theta: Array) -> Array:
        gradients = jax.vmap(partial(model.g, theta, nu))(sample)
        return gradients - gradients.mean(axis=0, keepdims=True)

    return jax.vmap(jax.vmap(compute_at))(points)
