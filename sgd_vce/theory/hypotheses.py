"""A theorem's conclusion is given only where its hypotheses hold."""

import jax
import jax.numpy as jnp

from ..core.arrays import Tree, is_traced
from ..model.errors import Hypothesis
from ..model.problem import Problem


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


def step_size_hypothesis(problem: Problem) -> Hypothesis:
    alpha = problem.step_size.alpha
    return Hypothesis("1/2 < alpha < 1", (alpha > 0.5) & (alpha < 1))
