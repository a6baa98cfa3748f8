"""A theorem's conclusion is given only where its hypotheses hold."""

from itertools import compress

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..core.arrays import Array, PyTree, is_traced, namespace
from ..model.data.problem import AnyProblem
from ..model.errors import Hypothesis
from ..model.parts import named
from ..model.problem import Problem
from ..model.schedules import Schedule

ALPHA_RANGE = "1/2 < alpha < 1"


class HypothesisError(ValueError):
    """The problem does not meet a hypothesis of the theorem or formula that was asked for."""


class Conclusion(eqx.Module):
    """A conclusion, with whether each hypothesis holds. A batch of them can name what fails."""

    theorem: str = eqx.field(static=True)
    statements: tuple[str, ...] = eqx.field(static=True)
    holds: Array
    conclusion: PyTree

    @classmethod
    def of(cls, theorem: str, conclusion: PyTree, *hypotheses: Hypothesis) -> "Conclusion":
        holds = [hypothesis.holds for hypothesis in hypotheses]
        statements = tuple(hypothesis.statement for hypothesis in hypotheses)
        return cls(theorem, statements, namespace(holds).array(holds, bool), conclusion)

    def concluded(self) -> PyTree:
        """Raise with the hypotheses that fail. Under tracing, give NaN, with a NaN derivative."""
        if is_traced(self):
            factor = jnp.where(self.holds.all(), 1, jnp.nan)
            return jax.tree.map(lambda x: x * factor, self.conclusion)
        if refusal := self.refusals()[0]:
            raise HypothesisError(refusal)
        return self.conclusion

    def refusals(self) -> list[str]:
        """For each member of a batch, why the theorem does not apply, or else nothing."""
        rows = (~np.atleast_2d(self.holds)).tolist()
        needs = (" and ".join(compress(self.statements, failed)) for failed in rows)
        return [x and f"{self.theorem} does not apply: it needs {x}" for x in needs]


def step_law(step_size: Schedule) -> tuple[Array, Array]:
    """(D, α). Both theorems are about η_t = D · (t + offset)^−α, and about no other schedule."""
    if (law := step_size.power_law()) is None:
        raise HypothesisError(
            f"the theorems need the step size D t^-alpha, and {named(step_size)} is not known to "
            "be one; give a StepSize, or use exact_moments or recursive_bound, which take any"
        )
    return law


def step_size_hypothesis(problem: AnyProblem) -> Hypothesis:
    _, alpha = step_law(problem.step_size)
    return Hypothesis(ALPHA_RANGE, (alpha > 0.5) & (alpha < 1))


def offset_hypothesis(problem: Problem) -> Hypothesis:
    return Hypothesis("step_size.offset = 0", getattr(problem.step_size, "offset", 0) == 0)


def uncovered_step(problem: Problem, momentum: bool) -> str | None:
    """The name of what makes a step other than plain SGD's, or than momentum's if that will do."""
    method = problem.method
    if not (method.is_plain() or (momentum and method.momentum() is not None)):
        return f"the method {named(method)}"
    return None if problem.project is None else "a projection"


def check_step(subject: str, problem: Problem, momentum: bool = False) -> None:
    if name := uncovered_step(problem, momentum):
        covered = "plain SGD" + " or Momentum" * momentum
        raise HypothesisError(
            f"{subject} does not cover {name}; simulate it, or give {covered} with no project"
        )
