"""A theorem's conclusion is given only where its hypotheses hold."""

import jax
import jax.numpy as jnp

from ..core.arrays import Array, Tree, is_traced
from ..model.errors import Hypothesis
from ..model.parts import named
from ..model.problem import Problem, StepSize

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


def step_law(step_size: StepSize) -> tuple[Array, Array]:
    """(D, α). Both theorems are about η_t = D · t^−α, and about no other schedule."""
    if (law := step_size.power_law()) is None:
        raise HypothesisError(
            f"the theorems need the step size D t^-alpha, and {named(step_size)} is not known to "
            "be one; give a StepSize, or use exact_moments or recursive_bound, which take any"
        )
    return law


def step_size_hypothesis(problem: Problem) -> Hypothesis:
    _, alpha = step_law(problem.step_size)
    return Hypothesis(ALPHA_RANGE, (alpha > 0.5) & (alpha < 1))
