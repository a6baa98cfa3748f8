"""A theorem's conclusion is given only where its hypotheses hold."""

import jax
import jax.numpy as jnp

from ..core.arrays import Array, Tree, is_traced
from ..model.errors import Hypothesis
from ..model.parts import named
from ..model.problem import Problem
from ..model.schedules import Schedule

ALPHA_RANGE = "1/2 < alpha < 1"


class HypothesisError(ValueError):
    """A theorem's conclusion was asked for where the theorem does not give it."""


def conclude(theorem: str, conclusion: Tree, *hypotheses: Hypothesis) -> Tree:
    """Raise with the hypotheses that fail. Under tracing, give NaN, with a NaN derivative."""
    holds = jnp.array([hypothesis.holds for hypothesis in hypotheses])
    if is_traced((holds, conclusion)):
        return jax.tree.map(lambda x: x * jnp.where(holds.all(), 1, jnp.nan), conclusion)
    if failed := [hypothesis.statement for hypothesis in hypotheses if not hypothesis.holds]:
        raise HypothesisError(f"{theorem} does not apply: it needs {' and '.join(failed)}")
    return conclusion


def step_law(step_size: Schedule) -> tuple[Array, Array]:
    """(D, α). Both theorems are about η_t = D · (t + offset)^−α, and about no other schedule."""
    if (law := step_size.power_law()) is None:
        raise HypothesisError(
            f"the theorems need the step size D t^-alpha, and {named(step_size)} is not known to "
            "be one; give a StepSize, or use exact_moments or recursive_bound, which take any"
        )
    return law


def step_size_hypothesis(problem: Problem) -> Hypothesis:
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
