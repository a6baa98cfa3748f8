"""The constants that the bounds rest on: stated by the user, or worked out from the problem.

They are μ, L and σ², and the B and β of E‖b_t‖² ≤ B · t^−β.
"""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..core import inputs
from ..core.arrays import FLOAT64, Array, Number, PyTree, cast
from ..model.errors import Hypothesis
from ..model.gains import GainProcess
from ..model.minimum import minimizer
from ..model.problem import Problem
from .linear import (
    Innovations,
    LinearField,
    check_covariances,
    get_coupling,
    is_silent,
    weights_between,
)
from .search import RADIUS, extreme_eigenvalues, search_balls
from .time_scales import find_least_rate

# A bound's keyword arguments, as the user gave them. One that is missing or None is worked out.
Stated = dict[str, Any]


class UnprovedConstantWarning(UserWarning):
    """A bound uses a constant that came from a search, or that you stated and was not checked."""


class Constants(NamedTuple):
    """μ, L and σ², with the hypotheses that they rest on and the reasons to doubt them."""

    mu: Number
    L: Number
    sigma2: Array
    hypotheses: list[Hypothesis]
    caveats: tuple[str, ...]


def find_constants(problem: Problem, stated: Stated) -> Constants:
    """Each constant as it is stated, or else from its closed form, or else from a search."""
    mu: Number | None = read_constant(stated, "mu")
    L: Number | None = read_constant(stated, "L", above=0)
    sigma2 = read_constant(stated, "sigma2", least=0)
    hypotheses, caveats = [], []
    if isinstance(problem.objective, LinearField):
        is_gradient = problem.objective.is_gradient()
        hypotheses.append(Hypothesis("a mean field that is a gradient", is_gradient))
        caveats.append("it is for the model's linearisation")

    if mu is None or L is None:
        objective = cast(problem.objective, FLOAT64)
        known = objective.curvature()
        if known is not None:
            least, most = known.mu, known.L
        else:
            search = search_balls(objective, minimizer(problem), RADIUS)
            # Evaluated again at the witnesses, they have derivatives in the objective's numbers.
            least = -extreme_eigenvalues(objective, search.concavity.largest().witness)[0]
            most = extreme_eigenvalues(objective, search.curvature.largest().witness)[1]
            if mu is None:
                is_convex = ~search.flattens()
                hypotheses.append(Hypothesis("a mu, which a search does not find", is_convex))
            if L is None:
                unbounded = search.curvature.widens(1.2) | search.gradient_slopes.steepens()
                hypotheses.append(Hypothesis("an L, which a search does not find", ~unbounded))
            caveats.append(f"mu and L are sampled within {RADIUS:g} of the minimizer")
        mu = least if mu is None else mu
        L = most if L is None else L
    hypotheses.append(Hypothesis("mu <= L", mu <= L * (1 + inputs.ROUNDING)))

    if sigma2 is None:
        check_covariances(problem.noise, "give sigma2, or S and Q")
        S, _, _ = cast(problem.noise, FLOAT64).covariances(*problem.dimensions)
        sigma2 = S.trace()
        if not problem.noise.is_iid():
            caveats.append("sigma2 is the trace of the sampler's stated S")
    return Constants(mu, L, sigma2, hypotheses, tuple(caveats))


def read_constant(stated: Stated, name: str, **bounds: float) -> Array | None:
    """The stated value, checked and in float64, or None if there is none."""
    value = stated.get(name)
    return None if value is None else cast(inputs.as_scalar(name, value, **bounds), FLOAT64)


def describe_caveats(caveats: tuple[str, ...]) -> str:
    """The caveats as one sentence, which is empty if there are none."""
    if not caveats:
        return ""
    return f"this bound is not proved: {', and '.join(caveats)}; give your own if you can"


def warn_of(caveats: tuple[str, ...]) -> None:
    """Warn of any caveats, at the line that called the public function."""
    if caveats:
        warnings.warn(describe_caveats(caveats), UnprovedConstantWarning, stacklevel=3)


# The size of the error


def find_exponent(problem: Problem, stated: Stated) -> Array:
    """The user's β, or the gain's, or else 1."""
    beta = read_constant(stated, "beta", above=0)
    if beta is not None:
        return beta
    law = cast(problem.error, FLOAT64).power_law()
    if law is None:
        return jnp.ones(())
    a, rho = law
    field = get_coupling(problem)
    if field is not None and field.A is not None:  # Its flattest direction is the slowest.
        a = a * jnp.maximum(find_least_rate(field.A), 0)
    beta = decay_exponent(a, rho)
    # A gain that would leave b_t as it is does no harm where b_t is always 0.
    return jnp.where((beta == 0) & is_silent(problem), 1, beta)


def decay_exponent(a: Number, rho: Number) -> Array:
    """The largest β ≤ 1 with E‖b_t‖² = O(t^−β), for γ_t = a · t^−ρ. It is 0 if b_t stays."""
    # At a = 1/2 the order is log t / t, so any β below 1 will do.
    harmonic = jnp.where(a == 0.5, 0.99, jnp.minimum(2 * a, 1))
    power = jnp.where((rho > 0) & (rho < 1) & (a > 0), rho, 0)
    return jnp.where(rho == 1, harmonic, power)


class ErrorSize(NamedTuple):
    """The state, at some time t, of the recursion that gives E‖b_t‖² exactly."""

    unit_variance: Array  # of a gain's z_t, were Q = 1. With an A, the covariance of z_t.
    leftover: Array  # what is left of M z_0. With an A, of z_0.
    parts: Array  # the variance of b_t and the square of its mean, which add up to E‖b_t‖²

    @classmethod
    def before_start(cls, innovations: Innovations) -> "ErrorSize":
        if innovations.A is not None:
            return cls(jnp.zeros_like(innovations.Q), innovations.initial_signal(), jnp.zeros(2))
        return cls(jnp.zeros(()), innovations.initial_error(), jnp.zeros(2))

    @staticmethod
    def schedule(innovations: Innovations, t: jax.Array, longest: int) -> PyTree:
        """The gain γ_t, the scale m_t, δ_t, and the variance of b_t under general weights."""
        error = innovations.error
        delta = error.remainder_at(t, len(innovations.M))
        if isinstance(error, GainProcess):
            return error.gain_at(t), error.scale_at(t), delta, 0.0
        row = weights_between(error, t, jnp.arange(1.0, longest + 1), t)
        return 0.0, 0.0, delta, innovations.spread(row).trace()

    def step(self, scheduled: PyTree, innovations: Innovations, trace: Number) -> "ErrorSize":
        """The state a step later, for b_t = m_t M z_t + δ_t. `trace` is that of MQMᵀ."""
        gain, scale, delta, variance = scheduled
        if innovations.A is not None:  # A nuisance has no scale and no remainder.
            M, kept = innovations.M, jnp.eye(len(innovations.A)) - gain * innovations.A
            cov = kept @ self.unit_variance @ kept.T + gain**2 * innovations.Q
            z = kept @ self.leftover
            return ErrorSize(cov, z, jnp.stack([(M @ cov * M).sum(), ((M @ z) ** 2).sum()]))
        unit_variance = (1 - gain) ** 2 * self.unit_variance + gain**2
        leftover = (1 - gain) * self.leftover
        mean = scale * leftover + delta
        variance += scale**2 * unit_variance * trace
        return ErrorSize(unit_variance, leftover, jnp.stack([variance, mean @ mean]))
