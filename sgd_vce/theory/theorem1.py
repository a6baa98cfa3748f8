"""Theorem 1: a bound on E‖θ_t − θ*‖² in closed form, from a start n on."""

from math import ceil
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from ..core import inputs
from ..core.arrays import FLOAT64, Array, NDArray, Printed, ScalarLike, Times, cast, is_traced
from ..model.data_problem import AnyProblem
from ..model.errors import Hypothesis
from ..model.problem import Problem
from .constants import (
    Constants,
    constants,
    given,
    infinite_where,
    known_power_law,
    later_constants,
    warn_of,
)
from .float64 import in_float64, whole_times
from .hypotheses import Conclusion, check_step, offset_hypothesis, step_law, step_size_hypothesis
from .linear import linearised
from .recursive import Setting, Totals, initial_mse, totals_at

_EXACT_STEPS = 2**16  # Past them, a power law's constants come from closed forms.
_REACHES = 2**12  # Horizons within so many steps share a compiled program.
_NEAR_INTEGER = 1e-5  # More than rounding α and D to float32 moves n.


class Theorem1Bound(Printed):
    """Theorem 1's bound, with its terms and constants. The terms are inf for t < n.

    Attributes:
        value: the bound, which is the sum of the next three. All four have the shape of `t`.
        transient: a_n · exp(−c_0 (t^(1−α) − n^(1−α))), with c_0 = μD / (2 − 2α).
        noise: 4Dσ²/μ · t^−α.
        error: 12B/μ² · t^−β.
        n: the time from which the bound holds.
        a_n: a bound on E‖θ_n − θ*‖².
        mu: the strong convexity of F.
        L: the smoothness of F.
        sigma2: a bound on E‖ξ‖².
        B: the constant in E‖b_t‖² ≤ B · t^−β.
        B_W: the supremum of t^β · tr Cov(b_t).
        B_delta: the supremum of t^β · ‖E b_t‖².
        beta: the exponent β.
        caveats: why a constant is not proved. It is empty if all are.
    """

    value: Float[NDArray, " *times"]
    transient: Float[NDArray, " *times"]
    noise: Float[NDArray, " *times"]
    error: Float[NDArray, " *times"]
    n: Float[NDArray, ""]
    a_n: Float[NDArray, ""]
    mu: Float[NDArray, ""]
    L: Float[NDArray, ""]
    sigma2: Float[NDArray, ""]
    B: Float[NDArray, ""]
    B_W: Float[NDArray, ""]
    B_delta: Float[NDArray, ""]
    beta: Float[NDArray, ""]
    caveats: tuple[str, ...] = eqx.field(static=True)


def mse_bound(
    problem: AnyProblem,
    t: Times,
    n: ScalarLike | None = None,
    a_n: ScalarLike | None = None,
    **known: ScalarLike | None,
) -> Float[NDArray, " *times"]:
    """Theorem 1's bound on E‖θ_t − θ*‖². `theorem1_bound` also gives its terms.

    Args:
        problem: a `Problem`, or a `DataProblem`, which is linearised.
        t: one time, or a list of times.
        n: the time from which the bound holds. By default the earliest that the theorem allows.
        a_n: a bound on E‖θ_n − θ*‖². By default the recursive bound.
        known: any constants that `theorem1_bound` takes, such as `mu` and `L`.

    Returns:
        The bound, with the shape of `t`. It is inf for t < n.

    Raises:
        HypothesisError: if a hypothesis is violated. Under `jit` the bound is NaN instead.

    Warns:
        UnprovedConstantWarning: if a constant came from a search, or could not be checked.
    """
    bound = theorem1_bound(problem, t, n, a_n, **known)
    warn_of(bound.caveats)
    return bound.value


@in_float64
def theorem1_bound(
    problem: AnyProblem,
    t: Times,
    n: ScalarLike | None = None,
    a_n: ScalarLike | None = None,
    *,
    mu: ScalarLike | None = None,
    L: ScalarLike | None = None,
    sigma2: ScalarLike | None = None,
    B: ScalarLike | None = None,
    B_W: ScalarLike | None = None,
    B_delta: ScalarLike | None = None,
    beta: ScalarLike | None = None,
) -> Theorem1Bound:
    """Theorem 1's bound on E‖θ_t − θ*‖², with its terms and constants.

    It works under `jit`, `vmap` and `grad`. A derivative holds n fixed.

    Args:
        problem: a `Problem`, or a `DataProblem`, which is linearised.
        t: one time, or a list of times.
        n: the time from which the bound holds. By default the earliest that the theorem allows.
        a_n: a bound on E‖θ_n − θ*‖². By default the recursive bound.
        mu: the strong convexity μ of F. By default its closed form, or else the result of a search.
        L: the smoothness of F, with the same default.
        sigma2: a bound σ² on E‖ξ‖². By default the trace of S.
        B: the constant in E‖b_t‖² ≤ B · t^−β. By default it is worked out from the error.
        B_W: the supremum of t^β · tr Cov(b_t). By default it is worked out.
        B_delta: the supremum of t^β · ‖E b_t‖². By default it is worked out.
        beta: the exponent β. By default the gain's own, or else 1.

    Returns:
        A `Theorem1Bound`.

    Raises:
        HypothesisError: if a hypothesis is violated. Under `jit` the result is NaN instead.
    """
    problem = linearised(problem)
    return theorem1_claim(problem, t, n, a_n, mu, L, sigma2, B, B_W, B_delta, beta).concluded()


def theorem1_claim(
    problem: Problem,
    t: Any,
    n: Any = None,
    a_n: Any = None,
    mu: Any = None,
    L: Any = None,
    sigma2: Any = None,
    B: Any = None,
    B_W: Any = None,
    B_delta: Any = None,
    beta: Any = None,
) -> Conclusion:
    check_step("Theorem 1", problem)
    problem, times = cast(problem, FLOAT64), cast(inputs.numbers("t", t, 0, 1), FLOAT64)
    if not is_traced(times) and times.min() < 1:
        raise ValueError(f"t has {times.min():g}; time starts at 1")
    steps, known = step_law(problem.step_size), constants(problem, mu, L, sigma2)
    least = _least_start(*steps, known)
    n, a_n = least if n is None else given("n", n, least=1), given("a_n", a_n, least=0)
    B_W, B_delta = given("B_W", B_W, least=0), given("B_delta", B_delta, least=0)
    if B is None and B_W is not None and B_delta is not None:
        B = _combined(B_W, B_delta)
    v_1 = initial_mse(problem) if a_n is None else 0.0
    setting = Setting.of(problem, B, beta, known.mu, known.L, known.sigma2, v_1, n)
    setting = setting._replace(beta=jnp.minimum(setting.beta, 1))

    law = None if setting.innovations is None else known_power_law(setting.innovations.error)
    N = _EXACT_STEPS if B is not None or law is not None else int(whole_times("t", t).max())
    # a_n matters only if n is within t. The error alone goes on, which a batch may share.
    reach = N if is_traced(times) else min(ceil(times.max() / _REACHES) * _REACHES, N)
    totals = early = totals_at(setting, np.array(reach))
    if reach < N:
        totals = totals_at(setting.of_error_alone(), np.array(N))
    suprema = totals.suprema if law is None else _suprema(setting, totals, law, times.max())
    B_W, B_delta = suprema[0] if B_W is None else B_W, suprema[1] if B_delta is None else B_delta
    setting = setting._replace(B=_combined(B_W, B_delta) if B is None else setting.B)
    a_n = _at_start(setting, early, reach) if a_n is None else a_n

    terms: tuple[Array, Array, Array] = _terms(setting, a_n, times)
    used = known.mu, known.L, known.sigma2, setting.B, B_W, B_delta, setting.beta
    total: Array = sum(terms)
    bound = Theorem1Bound(total, *terms, n, a_n, *used, known.caveats)
    return Conclusion.of(
        "Theorem 1",
        jax.tree.map(jnp.asarray, bound),
        step_size_hypothesis(problem),
        offset_hypothesis(problem),
        Hypothesis("strong convexity, mu > 0", known.mu > 0),
        Hypothesis("an error that vanishes, beta > 0", setting.beta > 0),
        Hypothesis("n >= max((D L)^(1/alpha), (4/(mu D))^(1/(1-alpha)))", ~(n < least)),
        *known.hypotheses,
    )


def _combined(B_W: Array, B_delta: Array) -> Array:
    return jnp.where(B_delta == 0, B_W, 2 * (B_W + B_delta))


def _least_start(D: Array, alpha: Array, known: Constants) -> Array:
    D, alpha, mu, L = map(jnp.asarray, lax.stop_gradient((D, alpha, *known[:2])))
    real = jnp.maximum((D * L) ** (1 / alpha), (4 / (mu * D)) ** (1 / (1 - alpha)))
    snapped = jnp.where(abs(real - real.round()) <= _NEAR_INTEGER * real, real.round(), real)
    return jnp.maximum(jnp.ceil(snapped), 1)


@jax.jit
def _suprema(setting: Setting, totals: Totals, law: tuple[Array, Array], t: Array) -> Array:
    """B_W and B_δ for a power law: the suprema so far, the limit, and bounds from there to t."""
    innovations, size, (a, rho), N = setting.innovations, totals.size, law, _EXACT_STEPS
    assert innovations is not None and size is not None
    has_limit = (rho == 1) & (a > 0.5) & (setting.beta == 1)
    limit = jnp.where(has_limit, a**2 / jnp.where(has_limit, 2 * a - 1, 1), 0)
    so_far = jnp.maximum(totals.suprema, jnp.stack([limit * innovations.variance(), 0]))
    later = later_constants(law, innovations.variance(), size, N, setting.beta, jnp.maximum(t, N))
    return jnp.where(t > N, jnp.maximum(so_far, later), so_far)


@jax.jit
def _at_start(setting: Setting, totals: Totals, N: Array) -> Array:
    """a_n. Past N, the theorem's one-step recursion keeps it below the larger of two levels."""
    eta, mu = setting.step_size(1.0 * N), setting.mu
    level = 6 * setting.B * (1.0 * N) ** -setting.beta / mu**2 + 2 * setting.sigma2 * eta / mu
    later = infinite_where(eta * setting.L > 1, jnp.maximum(totals.v, level))
    return jnp.where(setting.n <= N, totals.v_n, later)


@jax.jit
def _terms(setting: Setting, a_n: Array, t: Array) -> tuple[Array, Array, Array]:
    (D, alpha), mu, n = step_law(setting.step_size), setting.mu, setting.n
    elapsed = t ** (1 - alpha) - jnp.minimum(n, t) ** (1 - alpha)
    decay, finite = jnp.exp(-mu * D / (2 * (1 - alpha)) * elapsed), jnp.isfinite(a_n)
    transient = infinite_where(~finite, a_n * jnp.where(finite, decay, 1))
    noise = 4 * D * setting.sigma2 / mu * t**-alpha
    error = 12 * setting.B / mu**2 * t**-setting.beta
    return tuple(infinite_where(t < n, term) for term in (transient, noise, error))
