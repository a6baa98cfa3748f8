"""A `DataProblem` as the `Problem` to which the theory applies: linear, with Gaussian noise."""

import jax.numpy as jnp

from ..core.arrays import Array
from ..core.inputs import ROUNDING
from ..model.data.closed_forms import Solution
from ..model.data.problem import AnyProblem, DataProblem
from ..model.data.solution import solution_of
from ..model.noise import GaussianNoise
from ..model.objectives import Quadratic
from ..model.problem import Problem
from .hypotheses import HypothesisError


class LinearField(Quadratic):
    """The mean field H (θ − θ*) of a linearised model. H need not be symmetric."""

    def __init__(self, H: Array, minimizer: Array) -> None:
        self.H, self.minimizer = H, minimizer

    def hessian_at(self, theta: Array) -> Array:
        return jnp.asarray(self.H)

    def is_gradient(self) -> Array:
        scale = abs(self.H.diagonal()) ** 0.5
        return (abs(self.H - self.H.T) <= ROUNDING * scale[:, None] * scale[None]).all()


def check_linearisable(problem: AnyProblem) -> None:
    if not isinstance(problem, DataProblem):
        return
    if not problem.rows.independent:
        raise HypothesisError(
            "the theory needs independent rows, and MarkovRows are not; simulate the problem"
        )
    if problem.has_nuisance and problem.model.statistic_reads_theta:
        raise HypothesisError(
            "the theory needs a statistic that does not read theta; simulate the problem"
        )


def linearised(problem: AnyProblem) -> Problem:
    """A `Problem` comes back as it is."""
    if not isinstance(problem, DataProblem):
        return problem
    check_linearisable(problem)
    return at_solution(problem, solution_of(problem))


def at_solution(problem: DataProblem, found: Solution) -> Problem:
    return Problem(
        LinearField(found.H, found.theta),
        GaussianNoise(*(matrix / problem.batch for matrix in (found.S, found.Q, found.C0))),
        problem.centred_error(found.nu, found.M),
        *(problem.step_size, problem.theta1),
        method=problem.method,
        project=problem.project,
    )
