"""The constants that the bounds rest on: given by the user, or worked out from the problem."""

import warnings
from typing import Any, NamedTuple

import jax.numpy as jnp

from ...core import inputs
from ...core.arrays import Array
from ...core.dtypes import FLOAT64, cast
from ...model.errors import Hypothesis
from ...model.minimum import minimizer
from ...model.problem import Problem
from ..linear import check_covariances, is_silent
from ..linearised import LinearField
from .error_size import decay_exponent
from .search import RADIUS, extreme_eigenvalues, search, widens


class UnprovedConstantWarning(UserWarning):
    """A bound uses a constant that came from a search, or that you stated and was not checked."""


class Constants(NamedTuple):
    mu: Array
    L: Array
    sigma2: Array
    hypotheses: tuple[Hypothesis, ...]
    caveats: tuple[str, ...]


def given(name: str, value: Any, **bounds: float) -> Array | None:
    return None if value is None else cast(inputs.scalar(name, value, **bounds), FLOAT64)


def constants(problem: Problem, mu: Any, L: Any, sigma2: Any) -> Constants:
    mu, L, sigma2 = given("mu", mu), given("L", L, above=0), given("sigma2", sigma2, least=0)
    hypotheses, caveats = [], []
    if isinstance(problem.objective, LinearField):
        hypotheses.append(
            Hypothesis("a mean field that is a gradient", problem.objective.is_gradient())
        )
        caveats.append("it is for the model's linearisation")
    if mu is None or L is None:
        objective = cast(problem.objective, FLOAT64)
        if (known := objective.curvature()) is not None:
            least, most = known.mu, known.L
        else:
            found = search(objective, minimizer(problem), RADIUS)
            # Evaluated again at the witnesses, they have derivatives in the objective's numbers.
            least = -extreme_eigenvalues(objective, found.concavity.largest().witness)[0]
            most = extreme_eigenvalues(objective, found.curvature.largest().witness)[1]
            unbounded = widens(found.curvature, 1.2) | found.gradient_slopes.steepens()
            if mu is None:
                hypotheses.append(
                    Hypothesis("a mu, which a search does not find", ~found.flattens())
                )
            if L is None:
                hypotheses.append(Hypothesis("an L, which a search does not find", ~unbounded))
            caveats.append(f"mu and L are sampled within {RADIUS:g} of the minimizer")
        mu, L = least if mu is None else mu, most if L is None else L
    hypotheses.append(Hypothesis("mu <= L", mu <= L * (1 + inputs.ROUNDING)))
    if sigma2 is None:
        check_covariances(problem.noise, "give sigma2, or S and Q")
        sigma2 = cast(problem.noise, FLOAT64).covariances(*problem.dimensions)[0].trace()
        if not problem.noise.is_iid():
            caveats.append("sigma2 is the trace of the sampler's stated S")
    return Constants(mu, L, sigma2, tuple(hypotheses), tuple(caveats))


def exponent(problem: Problem, beta: Any) -> Array:
    """The user's β, or the gain's, or else 1."""
    if beta is not None:
        return given("beta", beta, above=0)
    law = cast(problem.error, FLOAT64).power_law()
    if law is None:
        return jnp.ones(())
    beta = decay_exponent(*law)
    return jnp.where((beta == 0) & is_silent(problem), 1, beta)


def unproved(caveats: tuple[str, ...]) -> str:
    reasons = ", and ".join(caveats)
    return reasons and f"this bound is not proved: {reasons}; give your own if you can"


def warn_of(caveats: tuple[str, ...]) -> None:
    if caveats:
        warnings.warn(unproved(caveats), UnprovedConstantWarning, stacklevel=3)
