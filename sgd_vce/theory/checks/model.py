"""The hypotheses on F and on the noise, judged on a model's own gradient and rows."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

from ...core.arrays import Array, PyTree, to_numpy
from ...core.dtypes import FLOAT64
from ...model.data import ready_made
from ...model.data.closed_forms import Solution
from ...model.data.plug_in import PlugInModel
from ...model.data.population import bandwidth_at, mean_over, some_rows
from ...model.data.problem import DataProblem
from ...model.objectives import AbstractObjective, Quadratic
from ..linearised import LinearField
from . import noise, objective
from .findings import Finding, Verdict, searched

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
