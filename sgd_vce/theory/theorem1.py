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
from ..core.arrays import (
    FLOAT64,
    Array,
    NDArray,
    Number,
    Printed,
    ScalarLike,
    Times,
    cast,
    is_traced,
)
from ..model.data_problem import AnyProblem
from ..model.errors import Hypothesis
from ..model.problem import Problem
from .chains import read_times
from .constants import Constants, find_constants, read_constant, warn_of
from .float64 import in_float64
from .hypotheses import Conclusion, check_step, offset_hypothesis, step_law, step_size_hypothesis
from .linear import as_linear_problem
from .recursive import Setting, Totals, compute_totals, infinite_where, initial_mse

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
    problem = as_linear_problem(problem)
    return derive_theorem1_bound(
        problem,
        t,
        n=n,
        a_n=a_n,
        mu=mu,
        L=L,
        sigma2=sigma2,
        B=B,
        B_W=B_W,
        B_delta=B_delta,
        beta=beta,
    ).conclude()


def derive_theorem1_bound(problem: Problem, t: Times, **stated: Any) -> Conclusion:
    """Theorem 1's bound with its hypotheses. The keywords are those of `theorem1_bound`."""
    check_step("Theorem 1", problem)
    problem = cast(problem, FLOAT64)
    times = cast(inputs.as_numbers("t", t, 0, 1), FLOAT64)
    if not is_traced(times) and times.min() < 1:
        raise ValueError(f"t has {times.min():g}; time starts at 1")
    D, alpha = step_law(problem.step_size)
    known = find_constants(problem, stated)
    earliest = _earliest_start(D, alpha, known)

    n = read_constant(stated, "n", least=1)
    a_n = read_constant(stated, "a_n", least=0)
    B_W = read_constant(stated, "B_W", least=0)
    B_delta = read_constant(stated, "B_delta", least=0)
    if n is None:
        n = earliest
    if stated.get("B") is None and B_W is not None and B_delta is not None:
        stated["B"] = _combine_parts(B_W, B_delta)
    v_1 = initial_mse(problem) if a_n is None else 0.0
    setting = Setting.from_problem(
        problem, stated, mu=known.mu, L=known.L, sigma2=known.sigma2, v_1=v_1, n=n
    )
    setting = setting._replace(beta=jnp.minimum(setting.beta, 1))  # the theorem's fastest rate

    # Whatever was not stated comes from the recursions.
    totals, reach, suprema = _run_recursions(setting, t, times)
    B_W = suprema[0] if B_W is None else B_W
    B_delta = suprema[1] if B_delta is None else B_delta
    B = _combine_parts(B_W, B_delta) if setting.B is None else setting.B
    setting = setting._replace(B=B)
    if a_n is None:
        a_n = _bound_at_start(setting, totals, reach)

    transient, noise, error = _terms(setting, a_n, times)
    bound = Theorem1Bound(
        value=transient + noise + error,
        transient=transient,
        noise=noise,
        error=error,
        n=n,
        a_n=a_n,
        mu=jnp.asarray(known.mu),
        L=jnp.asarray(known.L),
        sigma2=known.sigma2,
        B=B,
        B_W=B_W,
        B_delta=B_delta,
        beta=setting.beta,
        caveats=known.caveats,
    )
    return Conclusion.from_hypotheses(
        "Theorem 1",
        jax.tree.map(jnp.asarray, bound),
        step_size_hypothesis(problem),
        offset_hypothesis(problem),
        Hypothesis("strong convexity, mu > 0", known.mu > 0),
        Hypothesis("an error that vanishes, beta > 0", setting.beta > 0),
        # An earliest start that is NaN comes from another hypothesis, which is then named instead.
        Hypothesis("n >= max((D L)^(1/alpha), (4/(mu D))^(1/(1-alpha)))", ~(n < earliest)),
        *known.hypotheses,
    )


def _combine_parts(B_W: Array, B_delta: Array) -> Array:
    """The theorem's B: 2 (B_W + B_δ), or B_W alone for an error whose mean is 0."""
    return jnp.where(B_delta == 0, B_W, 2 * (B_W + B_delta))


def _earliest_start(D: Number, alpha: Number, known: Constants) -> Array:
    """The least whole n with n ≥ (DL)^(1/α) and n ≥ (4 / μD)^(1/(1−α)). It has no derivative."""
    D, alpha, mu, L = map(jnp.asarray, lax.stop_gradient((D, alpha, known.mu, known.L)))
    real = jnp.maximum((D * L) ** (1 / alpha), (4 / (mu * D)) ** (1 / (1 - alpha)))
    # Without this, float32 and float64 could round up to different whole numbers.
    snapped = jnp.where(abs(real - real.round()) <= _NEAR_INTEGER * real, real.round(), real)
    return jnp.maximum(jnp.ceil(snapped), 1)


def _run_recursions(setting: Setting, t: Times, times: Array) -> tuple[Totals, int, Array]:
    """The totals that give a_n, the time at which they stand, and (B_W, B_δ)."""
    law = None if setting.innovations is None else setting.innovations.power_law()
    has_closed_form = setting.B is not None or law is not None
    N = _EXACT_STEPS if has_closed_form else int(read_times("t", t).max())
    # a_n matters only if n is within t. The error alone goes on to N, which a batch may share.
    reach = N if is_traced(times) else min(ceil(times.max() / _REACHES) * _REACHES, N)
    early = late = compute_totals(setting, np.array(reach))
    if reach < N:
        late = compute_totals(setting.without_steps(), np.array(N))
    suprema = late.suprema if law is None else _extend_suprema(setting, late, law, times.max())
    return early, reach, suprema


@jax.jit
def _extend_suprema(setting: Setting, totals: Totals, law: tuple[Array, Array], t: Array) -> Array:
    """B_W and B_δ for a power law: the suprema so far, the limit, and bounds from there to t."""
    assert setting.innovations is not None and totals.size is not None
    a, rho = law
    beta, parts, N = setting.beta, totals.size.parts, _EXACT_STEPS
    variance = setting.innovations.variance()
    # For the gain a/t, t · tr Cov(b_t) tends to a² / (2a − 1) · tr(MQMᵀ).
    has_limit = (rho == 1) & (a > 0.5) & (beta == 1)
    limit = jnp.where(has_limit, a**2 / jnp.where(has_limit, 2 * a - 1, 1), 0)
    so_far = jnp.maximum(totals.suprema, jnp.stack([limit * variance, 0]))

    # The rest bounds s^β times the two parts of E‖b_s‖², for N < s ≤ t.
    # The variance of z moves towards γ / (2 − γ), so it never rises past the larger of it and γ.
    gain = a * (N + 1) ** -rho
    ceiling = jnp.maximum(parts, jnp.stack([gain * variance, 0]))
    crude = infinite_where((rho < 0) | (gain > 1), jnp.maximum(t, N) ** beta * ceiling)
    # Scaled by s^β, it moves towards a level that falls with s, once the slack is positive.
    kept = jnp.where(rho == 1, (1 - gain) ** 2, 1)
    slack = 2 - gain - kept * beta / (N * jnp.where(gain > 0, gain, 1))
    settled = (slack > 0) & (gain > 0) & (gain <= 1) & (beta <= rho) & (rho <= 1)
    level = (N + 1) ** beta * gain * variance / jnp.where(settled, slack, 1)
    sharp = jnp.maximum(N**beta * parts, jnp.stack([level, 0]))
    later = jnp.where(settled, jnp.minimum(sharp, crude), crude)
    return jnp.where(t > N, jnp.maximum(so_far, later), so_far)


@jax.jit
def _bound_at_start(setting: Setting, totals: Totals, N: Array) -> Array:
    """The bound a_n on E‖θ_n − θ*‖², from the totals at the time N."""
    assert setting.B is not None
    eta, mu = setting.step_size(1.0 * N), setting.mu
    # Past N, and once ηL ≤ 1, the theorem's one-step recursion stays below v_N or this level.
    level = 6 * setting.B * (1.0 * N) ** -setting.beta / mu**2 + 2 * setting.sigma2 * eta / mu
    later = infinite_where(eta * setting.L > 1, jnp.maximum(totals.v, level))
    return jnp.where(setting.n <= N, totals.v_n, later)


@jax.jit
def _terms(setting: Setting, a_n: Array, t: Array) -> tuple[Array, ...]:
    """The transient, noise and error terms, whose formulas are in `Theorem1Bound`."""
    assert setting.B is not None
    D, alpha = step_law(setting.step_size)
    mu, n = setting.mu, setting.n
    elapsed = t ** (1 - alpha) - jnp.minimum(n, t) ** (1 - alpha)
    decay = jnp.exp(-mu * D / (2 * (1 - alpha)) * elapsed)
    finite = jnp.isfinite(a_n)  # An infinite a_n times a decay of 0 would be NaN.
    transient = infinite_where(~finite, a_n * jnp.where(finite, decay, 1))
    noise = 4 * D * setting.sigma2 / mu * t**-alpha
    error = 12 * setting.B / mu**2 * t**-setting.beta
    return tuple(infinite_where(t < n, term) for term in (transient, noise, error))
