"""The theorems' hypotheses, and conclusions that are given only where those hold."""

from itertools import compress

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..core.arrays import Array, Number, PyTree, get_namespace, is_traced
from ..model.data_problem import AnyProblem
from ..model.errors import Hypothesis
from ..model.parts import name_part
from ..model.problem import Problem
from ..model.schedules import Schedule

ALPHA_RANGE = "1/2 < alpha < 1"
FIGURE = "{figure}"  # In a statement, it stands for a number that may have been traced.

# The decay of δ_t is tested numerically, and so late that a slow term outlasts any other.
# Floats this large are not consecutive, so two such stretches show δ_t's size but not its sum.
_FAR_SPAN = 100  # the doublings from one stretch to the next
_FAR_TIMES = 2.0 ** (np.array([[300], [400]]) + np.linspace(0, _FAR_SPAN, 1024))
# Two earlier stretches each have many windows of consecutive times. These lie within t^(3/4) of
# each other, as a slower oscillation could not cancel in time.
_NEAR_SPAN, _WINDOWS, _WIDTH = 6, 32, 256
_NEAR = 2.0 ** np.array([36, 36 + _NEAR_SPAN])
_SHARES = np.random.default_rng(0).uniform(size=_WINDOWS)
_BEGINS = np.floor(_NEAR[:, None] + np.outer(_NEAR**0.75, _SHARES))
_NEAR_TIMES = _BEGINS[..., None] + np.arange(_WIDTH)  # by stretch, window and time
# A mean with these weights leaves next to nothing of a quick oscillation.
_TAPER = np.kaiser(_WIDTH, 14) / np.kaiser(_WIDTH, 14).sum()
_FALL = 0.97  # A size counts as falling if it comes down to this share.
_Z_LIMIT = 5


class HypothesisError(ValueError):
    """The problem does not meet a hypothesis of the theorem or formula that was asked for."""


class Conclusion(eqx.Module):
    """A conclusion, with whether each hypothesis holds. A batch of them can name what fails."""

    theorem: str = eqx.field(static=True)
    statements: tuple[str, ...] = eqx.field(static=True)
    holds: Array
    conclusion: PyTree
    figure: Array | None = None

    @classmethod
    def from_hypotheses(
        cls, theorem: str, conclusion: PyTree, *hypotheses: Hypothesis
    ) -> "Conclusion":
        holds = [hypothesis.holds for hypothesis in hypotheses]
        statements = tuple(hypothesis.statement for hypothesis in hypotheses)
        return cls(theorem, statements, get_namespace(holds).array(holds, bool), conclusion)

    def conclude(self) -> PyTree:
        """Return the conclusion, or raise with the hypotheses that fail."""
        if is_traced(self):
            # Nothing can be raised under tracing. The factor makes the derivative NaN too.
            factor = jnp.where(self.holds.all(), 1, jnp.nan)
            return jax.tree.map(lambda x: x * factor, self.conclusion)
        refusal = self.list_refusals()[0]
        if refusal:
            raise HypothesisError(refusal)
        return self.conclusion

    def list_refusals(self) -> list[str]:
        """For each member of a batch, why the theorem does not apply, or else an empty text."""
        failures = (~np.atleast_2d(self.holds)).tolist()
        needs = (" and ".join(compress(self.statements, failed)) for failed in failures)
        if self.figure is not None:
            pairs = zip(needs, np.ravel(self.figure), strict=True)
            needs = (need.replace(FIGURE, f"{figure:.4g}") for need, figure in pairs)
        return [f"{self.theorem} does not apply: it needs {need}" if need else "" for need in needs]


def step_law(step_size: Schedule) -> tuple[Number, Number]:
    """The (D, α) of η_t = D · (t + offset)^−α. The theorems cover no other schedule."""
    law = step_size.power_law()
    if law is None:
        raise HypothesisError(
            f"the theorems need the step size D t^-alpha, and {name_part(step_size)} is not known "
            "to be one; give a StepSize, or use exact_moments or recursive_bound, which take any"
        )
    return law


def step_size_hypothesis(problem: AnyProblem) -> Hypothesis:
    """The hypothesis on α, which both theorems make."""
    _, alpha = step_law(problem.step_size)
    return Hypothesis(ALPHA_RANGE, (alpha > 0.5) & (alpha < 1))


def offset_hypothesis(problem: Problem) -> Hypothesis:
    """The hypothesis that the step size has no offset, which only Theorem 1 needs."""
    return Hypothesis("step_size.offset = 0", getattr(problem.step_size, "offset", 0) == 0)


def name_uncovered_step(problem: Problem, momentum: bool) -> str | None:
    """The name of what makes a step other than plain SGD's, or than momentum's if that will do."""
    method = problem.method
    if not (method.is_plain() or (momentum and method.momentum() is not None)):
        return f"the method {name_part(method)}"
    return None if problem.project is None else "a projection"


def check_step(subject: str, problem: Problem, momentum: bool = False) -> None:
    """Refuse a step other than plain SGD's, or than momentum's if that will do."""
    name = name_uncovered_step(problem, momentum)
    if name:
        covered = "plain SGD or Momentum" if momentum else "plain SGD"
        raise HypothesisError(
            f"{subject} does not cover {name}; simulate it, or give {covered} with no project"
        )


# The remainder δ_t


def remainder_vanishes(problem: Problem, alpha: Number) -> Array | bool:
    """Whether ‖δ_t‖² seems to beat t^−max(1/2, 2α − 1), and Σ δ_t to be o(√T)."""
    if problem.error.remainder is None:
        return True
    far, near = _sample_remainder(problem, _FAR_TIMES), _sample_remainder(problem, _NEAR_TIMES)
    # Below, the index 0 is the earlier stretch and 1 the later.
    means = jnp.einsum("swtp,t->swp", near, _TAPER)
    drift = abs(means.mean(axis=1))
    se = means.std(axis=1) / np.sqrt(_WINDOWS)
    oscillates = drift[1] ** 2 < (near[1] ** 2).mean(axis=(0, 1)) / 2
    # An entry that oscillates may be larger than t^−1/2, so long as its mean is not.
    drift_falls = (drift[1] + 3 * se[1]) * 2 ** (_NEAR_SPAN / 2) <= _FALL * drift[0]
    cancels = oscillates & (drift_falls | (drift[1] <= _Z_LIMIT * se[1]))
    powers = jnp.where(cancels, jnp.maximum(0.25, alpha - 0.5), 0.5)
    return _outpaces(far, near, powers).all()


def remainder_exponent(problem: Problem) -> float:
    """The β for which ‖δ_t‖² is of the order t^−β. It is inf if δ_t ends, and 0 if it overflows."""
    far, near = (
        np.asarray(_sample_remainder(problem, times)) for times in (_FAR_TIMES, _NEAR_TIMES)
    )
    is_far = np.asarray(_is_in_range(far))
    sizes = np.where(is_far, abs(far).max(axis=1), abs(near).max(axis=(1, 2)))
    with np.errstate(all="ignore"):
        exponents = 2 * np.log2(sizes[0] / sizes[1]) / np.where(is_far, _FAR_SPAN, _NEAR_SPAN)
    return float(np.where(sizes[1] == 0, np.inf, np.fmax(exponents, 0)).min())


def _sample_remainder(problem: Problem, times: np.ndarray) -> jax.Array:
    """The values of δ_t at the times, with its entries on a last axis."""
    delta = jax.vmap(lambda t: problem.error.remainder_at(t, problem.p))(times.ravel())
    return jnp.reshape(jax.lax.stop_gradient(delta), (*times.shape, -1))


def _is_in_range(far: Array) -> Array:
    """For each entry, whether its formula neither overflows nor underflows at the far times."""
    return jnp.isfinite(far).all(axis=(0, 1)) & (far[1] != 0).any(axis=0)


def _outpaces(far: jax.Array, near: jax.Array, powers: Array) -> jax.Array:
    """For each entry, whether t^power · |δ_t| falls from the earlier stretch to the later."""
    of_far = (abs(far) * _FAR_TIMES[..., None] ** powers[None, None]).max(axis=1)
    of_near = abs(near).max(axis=(1, 2)) * _NEAR[:, None] ** powers[None]
    early, late = jnp.where(_is_in_range(far)[None], of_far, of_near)
    return jnp.isfinite(late) & (late <= _FALL * early)
