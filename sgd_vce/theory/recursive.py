"""TODO"""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from ..core.arrays import FLOAT64, Array, NDArray, ScalarLike, Times, Tree, cast
from ..model.data_problem import AnyProblem
from ..model.gains import GainProcess
from ..model.problem import Problem
from ..model.schedules import Schedule, StepSize
from .chains import MAX_HORIZON
from .constants import (
    ErrorSize,
    Wide,
    constants,
    exponent,
    given,
    infinite_where,
    known_power_law,
    warn_of,
)
from .float64 import Segments, check_reach, in_float64, recur, whole_times
from .hypotheses import Conclusion, check_step
from .linear import Innovations, linearised, root, start_moments, step_at
from .weights import exprel

# SECTION: The scalar recursions behind every bound, run together in one pass.

_LARGEST_ERROR = 1e290  # Past it, E‖b_t‖² counts as infinite for good.


class Setting(NamedTuple):
    """The error is described by its innovations, or else by B · t^−β."""

    step_size: Schedule
    innovations: Innovations | None
    B: Array  # or None
    beta: Array
    mu: Array = 0.0
    L: Array = 0.0
    sigma2: Array = 0.0
    v_1: Array = 0.0
    n: Array = 1.0

    @classmethod
    def of(cls, problem: Problem, B: Any, beta: Any, *others: Array) -> "Setting":
        innovations = Innovations.of(problem) if B is None else None
        B, beta = given("B", B, least=0), exponent(problem, beta)
        return cls(problem.step_size, innovations, B, beta, *others)

    def of_error_alone(self) -> "Setting":
        return Setting(StepSize(1.0, 0.0), self.innovations, self.B, self.beta)


class Totals(NamedTuple):
    size: ErrorSize | None
    error_norm: Array  # √E‖b_t‖²
    v: Array  # the recursive bound; a `Wide` within the recursion
    v_n: Array  # the same at min(t, n)
    suprema: Array  # so far, of t^β times the two parts of E‖b_t‖²
    norm_sum: Array
    squared_sum: Array = None  # norm_sum², once the recursion has ended
    log_v: Array = None  # likewise; it is finite where v has overflowed


def initial_mse(problem: Problem) -> Array:
    mean, cov = start_moments(problem)
    return mean @ mean + cov.trace()


def totals_at(setting: Setting, times: np.ndarray) -> Totals:
    rows = _totals(setting, Segments.to(times.ravel()), int(times.max()))
    return jax.tree.map(lambda x: x.reshape(times.shape + x.shape[1:]), rows)


@partial(jax.jit, static_argnames="longest")
def _totals(setting: Setting, segments: Segments, longest: int) -> Totals:
    innovations = setting.innovations
    variance = None if innovations is None else innovations.variance()

    def schedule(t: Array) -> tuple:
        """What takes time t − 1 to t. At t = 1, θ does not move."""
        eta = jnp.where(t > 1, step_at(setting.step_size, jnp.maximum(t - 1, 1)), 0)
        contraction = jnp.maximum(abs(1 - eta * setting.mu), abs(1 - eta * setting.L))
        of_error = None if innovations is None else ErrorSize.schedule(innovations, t, longest)
        return t <= setting.n, t**setting.beta, eta, contraction, of_error

    def step(totals: Totals, scheduled: tuple) -> Totals:
        before_n, power, eta, contraction, of_error = scheduled
        kept = Wide(totals.v.mantissa, jnp.where(contraction == 0, 0, totals.v.exponent))
        length = abs(eta) * kept.root_unit
        drifted = contraction * root(kept.mantissa) + length * totals.error_norm
        v = Wide(drifted**2 + setting.sigma2 * length**2, kept.exponent).normalised()
        size = totals.size
        if size is not None:  # An overflow would spoil the derivatives at earlier times too.
            size = _chosen(_overflowed(size), size, size.step(of_error, variance))
        parts = jnp.stack([setting.B / power, 0]) if size is None else size.parts
        error_norm, v_n = root(parts.sum()), _chosen(before_n, v, totals.v_n)
        suprema = jnp.maximum(totals.suprema, power * parts)
        return Totals(size, error_norm, v, v_n, suprema, totals.norm_sum + error_norm)

    size = None if innovations is None else ErrorSize.before_start(innovations)
    zero = jnp.zeros(())
    v_1 = Wide(zero + setting.v_1, zero)
    rows = recur(schedule, step, Totals(size, zero, v_1, v_1, jnp.zeros(2), zero), segments)
    return jax.vmap(_finished)(rows)


def _finished(totals: Totals) -> Totals:
    bounded = partial(infinite_where, totals.size is not None and _overflowed(totals.size))
    return totals._replace(
        v=bounded(totals.v.value()),
        v_n=bounded(totals.v_n.value()),
        suprema=bounded(totals.suprema),
        squared_sum=bounded(totals.norm_sum**2),
        log_v=totals.v.log(),
    )


def _overflowed(size: ErrorSize) -> Array:
    return jnp.maximum(size.parts.sum(), size.unit_variance) > _LARGEST_ERROR


def _chosen(condition: Array, first: Tree, second: Tree) -> Tree:
    return jax.tree.map(partial(jnp.where, condition), first, second)


# SECTION: The recursions past their exact steps, in leaps that can only raise them.
#
# Within a leap, t grows by a thousandth. A power law is monotone, so its worst value is at one end.
# With those values each recursion is at most a linear one, which has a closed form. The states are
# logarithms, since large first steps can take them past float64's range.

EXACT_STEPS = 2**17
_LEAPS_IN_A_DOUBLING = 1024
_TINY = 1e-300  # Adding it only raises a bound, and keeps its logarithm finite.
_LOG_LARGEST = 700


class Bounds(NamedTuple):
    v: Array  # the recursive bound
    squared_sum: Array  # (Σ √E‖b_t‖²)²


class _Logs(NamedTuple):
    v: Array
    variance: Array  # of b_t
    squared_mean: Array
    norm_sum: Array


def can_leap(setting: Setting) -> bool:
    error_has_law = setting.innovations is None or known_power_law(setting.innovations.error)
    return bool(error_has_law and setting.step_size.power_law())


def bounds_at(setting: Setting, times: np.ndarray) -> Bounds:
    if times.max() <= EXACT_STEPS or not can_leap(setting):
        totals = totals_at(setting, times)
        return Bounds(totals.v, totals.squared_sum)
    rows = totals_at(setting, np.append(np.minimum(times, EXACT_STEPS), EXACT_STEPS))
    doublings = np.arange(0, np.log2(times.max() / EXACT_STEPS), 1 / _LEAPS_IN_A_DOUBLING)
    late = np.maximum(times.ravel(), EXACT_STEPS)
    ends = np.union1d(np.floor(EXACT_STEPS * 2**doublings), late)
    bounds = _continued(setting, rows, ends, np.searchsorted(ends, late))
    return Bounds(*(x.reshape(times.shape) for x in bounds))


@jax.jit
def _continued(setting: Setting, rows: Totals, ends: Array, wanted: Array) -> Bounds:
    """The last of the rows is at the first of the ends."""
    start, innovations = jax.tree.map(lambda x: x[-1], rows), setting.innovations

    def leap(now: _Logs, span: Array) -> tuple[_Logs, _Logs]:
        count = span[1] - span[0]
        if innovations is None:
            error = now.variance, now.squared_mean
            log_size = (_log(setting.B) - setting.beta * jnp.log(span)).max()
        else:
            assert isinstance(innovations.error, GainProcess)
            gains = jax.vmap(innovations.error.gain_at)(span)
            slope = (gains * (gains - 2)).max()  # (1 − γ)² − 1
            source = _log(innovations.variance() * (gains**2).max())
            error = (
                _linear(now.variance, slope, source, count),
                _linear(now.squared_mean, slope, _log(0.0), count),
            )
            # Each moves one way within the leap.
            log_size = jnp.logaddexp(*map(jnp.maximum, error, now[1:3]))
        v = _recursive(setting, now.v, log_size, span, count)
        later = _Logs(v, *error, jnp.logaddexp(now.norm_sum, jnp.log(count) + log_size / 2))
        return later, later

    parts = jnp.zeros(2) if start.size is None else start.size.parts
    first = _Logs(start.log_v, _log(parts[0]), _log(parts[1]), _log(start.norm_sum))
    _, logs = lax.scan(leap, first, jnp.stack([ends[:-1], ends[1:]], axis=1))

    def joined(exact: Array, logs: Array) -> Array:
        log = logs[wanted - 1]
        # An error that has overflowed counts as infinite for good.
        huge = (log > _LOG_LARGEST) | jnp.isinf(start.squared_sum)
        leapt = infinite_where(huge, jnp.exp(jnp.minimum(log, _LOG_LARGEST)))
        return jnp.where(wanted == 0, exact[:-1], leapt)

    return Bounds(joined(rows.v, logs.v), joined(rows.squared_sum, 2 * logs.norm_sum))


def _recursive(setting: Setting, log_v: Array, log_size: Array, span: Array, count: Array) -> Array:
    """(r √v + c)² + σ²η² is concave in v, so it lies under its tangent at any point."""
    etas = jax.vmap(step_at, (None, 0))(setting.step_size, span)
    products = jnp.outer(etas, jnp.stack([setting.mu, setting.L]))
    gap = jnp.minimum(products, 2 - products).min()  # 1 − r, with the digits of a tiny step
    log_c, log_r = jnp.log(etas.max()) + log_size / 2, _log(1 - gap)
    # The tangent is at v, or at where c alone would take it.
    log_root = jnp.maximum(log_v / 2, log_c + jnp.log(count / jnp.maximum(gap * count, 1)))
    slope = gap * (gap - 2) + jnp.exp(log_r + log_c - log_root)
    terms = 2 * log_c, log_r + log_c + log_root, _log(setting.sigma2 * etas.max() ** 2)
    return _linear(log_v, slope, jax.nn.logsumexp(jnp.stack(terms)), count)


def _linear(log_x: Array, slope: Array, log_source: Array, count: Array) -> Array:
    """log x after `count` steps of x ← (1 + slope) x + source."""
    rate = jnp.log1p(jnp.maximum(slope, 1e-15 - 1))
    growth = count * rate
    log_sum = jnp.maximum(growth, 0) + jnp.log(count * exprel(-abs(growth)) / exprel(rate))
    return jnp.logaddexp(log_x + growth, log_source + log_sum)


def _log(x: Array) -> Array:
    return jnp.log(x + _TINY)


# SECTION: Bounds that follow the exact size of the error from step to step.


def recursive_bound(
    problem: AnyProblem,
    t: Times,
    *,
    mu: ScalarLike | None = None,
    L: ScalarLike | None = None,
    sigma2: ScalarLike | None = None,
    B: ScalarLike | None = None,
    beta: ScalarLike | None = None,
) -> Float[NDArray, " *times"]:
    """Bound E‖θ_t − θ*‖² by a one-step recursion, which holds from t = 1 for any step size.

    Args:
        problem: a `Problem`, or a `DataProblem`, which is linearised.
        t: one time or a list, not traced. With a built-in step size and gain and no remainder, it
            may be up to 1e15 and costs O(log t). Otherwise it costs O(t).
        mu: the strong convexity μ of F. By default its closed form, or else the result of a search.
        L: the smoothness of F, with the same default.
        sigma2: a bound σ² on E‖ξ‖². By default the trace of S.
        B: use B · t^−β in place of the exact E‖b_t‖².
        beta: the exponent β in that bound. By default the gain's own, or else 1.

    Returns:
        The bound, with the shape of `t`. Under `jit` it is NaN if a hypothesis is violated.

    Raises:
        HypothesisError: if a hypothesis is violated.

    Warns:
        UnprovedConstantWarning: if a constant came from a search, or could not be checked.
    """
    bound = _concluded(linearised(problem), t, mu, L, sigma2, B, beta)
    warn_of(bound.caveats)
    return bound.value


class _Bound(eqx.Module):
    value: Array
    caveats: tuple[str, ...] = eqx.field(static=True)


@in_float64
def _concluded(*arguments: Any) -> _Bound:
    return recursive_claim(*arguments).concluded()


def recursive_claim(
    problem: Problem,
    t: Any,
    mu: Any = None,
    L: Any = None,
    sigma2: Any = None,
    B: Any = None,
    beta: Any = None,
) -> Conclusion:
    check_step("the recursive bound", problem)
    problem, times = cast(problem, FLOAT64), whole_times("t", t, MAX_HORIZON)
    known = constants(problem, mu, L, sigma2)
    setting = Setting.of(problem, B, beta, known.mu, known.L, known.sigma2, initial_mse(problem))
    check_reach("t", times, can_leap(setting))
    bound = _Bound(bounds_at(setting, times).v, known.caveats)
    return Conclusion.of("the recursive bound", bound, *known.hypotheses)


@in_float64
def cumulative_error_bound(
    problem: AnyProblem,
    steps: Times,
    *,
    B: ScalarLike | None = None,
    beta: ScalarLike | None = None,
) -> Float[NDArray, " *times"]:
    """Minkowski's bound on E‖b_1 + … + b_T‖² / T, which is (Σ_t √E‖b_t‖²)² / T.

    Args:
        problem: a `Problem` or a `DataProblem`.
        steps: one horizon T or a list, not traced.
        B: use B · t^−β in place of the exact E‖b_t‖².
        beta: the exponent β in that bound. By default the gain's own, or else 1.

    Returns:
        The bound, with the shape of `steps`.

    Raises:
        ValueError: if a horizon is out of range, or the error's size is unknown and `B` is not
            given.
    """
    problem, times = cast(linearised(problem), FLOAT64), whole_times("steps", steps, MAX_HORIZON)
    setting = Setting.of(problem, B, beta).of_error_alone()
    check_reach("steps", times, can_leap(setting))
    return bounds_at(setting, times).squared_sum / (1.0 * times)
