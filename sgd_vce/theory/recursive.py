"""Bounds that follow the exact size of the error from step to step.

With r_t = max(|1 − η_t μ|, |1 − η_t L|) and v_1 = E‖θ_1 − θ*‖², the recursion

    v_{t+1} = (r_t √v_t + η_t √E‖b_t‖²)² + σ² η_t²

gives E‖θ_t − θ*‖² ≤ v_t. It runs in one pass with all the other sums that the bounds need.
Past 2¹⁷ steps, power laws are taken in leaps that can only raise the results.

Large first steps can take v past float64's range, and later ones bring it back. The exact steps
hold it as a `_Wide`, which keeps every digit and an exact 0, and needs no exp or log in a step.
The leaps hold logarithms, since a single leap may multiply v by more than float64 can hold.
"""

from collections.abc import Callable
from functools import partial
from math import isqrt
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from ..core.arrays import FLOAT64, Array, NDArray, Number, PyTree, ScalarLike, Times, Tree, cast
from ..core.derivatives import mask_where
from ..model.data_problem import AnyProblem
from ..model.gains import GainProcess
from ..model.problem import Problem
from ..model.schedules import Schedule, StepSize
from ..statistics.moments import root
from .chains import MAX_HORIZON, check_reach, choose, read_times
from .constants import (
    ErrorSize,
    Stated,
    find_constants,
    find_exponent,
    read_constant,
    warn_of,
)
from .float64 import in_float64
from .hypotheses import Conclusion, check_step
from .linear import Innovations, as_linear_problem, check_no_feedback, start_moments, step_at
from .weights import exprel

_BASE = 1e100  # of a `_Wide`
_LARGEST_ERROR = 1e290  # Past it, E‖b_t‖² counts as infinite for good.
_EXACT_STEPS = 2**17
_LEAPS_IN_A_DOUBLING = 1024
_TINY = 1e-300  # Adding it only raises a bound, and keeps its logarithm finite.
_LOG_LARGEST = 700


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
    bound = _conclude(as_linear_problem(problem), t, mu=mu, L=L, sigma2=sigma2, B=B, beta=beta)
    warn_of(bound.caveats)
    return bound.value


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
    problem = cast(as_linear_problem(problem), FLOAT64)
    times = read_times("steps", steps, MAX_HORIZON)
    setting = Setting.from_problem(problem, {"B": B, "beta": beta}).without_steps()
    check_reach("steps", times, _can_leap(setting))
    _, squared_sum = _compute_bounds(setting, times)
    return squared_sum / (1.0 * times)


class _Bound(eqx.Module):
    value: Array
    caveats: tuple[str, ...] = eqx.field(static=True)


@in_float64
def _conclude(problem: Problem, t: Times, **stated: Any) -> _Bound:
    return derive_recursive_bound(problem, t, **stated).conclude()


def derive_recursive_bound(problem: Problem, t: Times, **stated: Any) -> Conclusion:
    """The recursive bound with its hypotheses. The keywords are those of `recursive_bound`."""
    check_step("the recursive bound", problem)
    problem = cast(problem, FLOAT64)
    times = read_times("t", t, MAX_HORIZON)
    known = find_constants(problem, stated)
    setting = Setting.from_problem(
        problem, stated, mu=known.mu, L=known.L, sigma2=known.sigma2, v_1=initial_mse(problem)
    )
    check_reach("t", times, _can_leap(setting))
    v, _ = _compute_bounds(setting, times)
    return Conclusion.from_hypotheses(
        "the recursive bound", _Bound(v, known.caveats), *known.hypotheses
    )


def initial_mse(problem: Problem) -> Array:
    """E‖θ_1 − θ*‖²."""
    mean, cov = start_moments(problem)
    return mean @ mean + cov.trace()


def infinite_where(condition: Any, x: Array) -> Array:
    """The array x, with inf and a NaN derivative where the condition holds."""
    return mask_where(condition, jnp.asarray(x), jnp.inf)


# The exact steps


class Setting(NamedTuple):
    """All that the recursions read. The error is given by its innovations, or else by B · t^−β."""

    step_size: Schedule
    innovations: Innovations | None
    B: Array | None
    beta: Array
    mu: Number = 0.0
    L: Number = 0.0
    sigma2: Number = 0.0
    v_1: Number = 0.0
    n: Number = 1.0  # Theorem 1's start

    @classmethod
    def from_problem(cls, problem: Problem, stated: Stated, **fields: Number) -> "Setting":
        check_no_feedback("the bound", problem)
        B = read_constant(stated, "B", least=0)
        innovations = Innovations.from_problem(problem) if B is None else None
        return cls(problem.step_size, innovations, B, find_exponent(problem, stated), **fields)

    def without_steps(self) -> "Setting":
        """The setting of the error alone, which problems with other steps have in common."""
        return Setting(StepSize(1.0, 0.0), self.innovations, self.B, self.beta)


class _Wide(NamedTuple):
    """The number mantissa · 1e100^exponent. With an exponent, the mantissa is at least 1e100."""

    mantissa: Array
    exponent: Array

    @property
    def root_unit(self) -> jax.Array:
        """1 in the units of √mantissa. Past two exponents it is too large, and still negligible."""
        return jnp.where(self.exponent == 0, 1, jnp.where(self.exponent == 1, 1e-50, 1e-100))

    def normalise(self) -> "_Wide":
        """The same number, with its mantissa back in range."""
        large = self.mantissa > _BASE**2
        small = (self.mantissa < _BASE) & (self.exponent > 0)
        factor = jnp.where(large, 1 / _BASE, jnp.where(small, _BASE, 1))
        return _Wide(factor * self.mantissa, self.exponent + 1.0 * large - 1.0 * small)

    def log(self) -> Array:
        """The logarithm of a number that is a little larger, and never 0."""
        return jnp.log(self.mantissa + _BASE**-3) + self.exponent * jnp.log(_BASE)

    def to_float(self) -> Array:
        value = self.mantissa * _BASE ** jnp.minimum(self.exponent, 3)
        return infinite_where(self.exponent > 2, value)


class _State(NamedTuple):
    """What one step hands to the next. `Totals` explains the fields."""

    size: ErrorSize | None
    error_norm: Array  # √E‖b_t‖²
    v: _Wide
    v_n: _Wide
    suprema: Array
    norm_sum: Array


class Totals(NamedTuple):
    """The results of the exact steps at a time t."""

    size: ErrorSize | None  # None if B is stated
    v: Array  # the recursive bound
    log_v: Array  # It is finite where v has overflowed.
    v_n: Array  # v at min(t, n)
    suprema: Array  # so far, of t^β times the two parts of E‖b_t‖²
    norm_sum: Array  # Σ √E‖b_t‖²
    squared_sum: Array  # its square


class _Segments(NamedTuple):
    """Stretches of time, first < t ≤ last, one of which ends at each wanted time."""

    first: Array
    last: Array
    offsets: Array  # 1, …, the longest length
    wanted: Array


def compute_totals(setting: Setting, times: np.ndarray) -> Totals:
    """The totals at each of the times, from every step in turn."""
    end = int(times.max())
    # √T segments of √T steps keep reverse mode small. With many times, shorter ones waste less.
    length = max(min(isqrt(end) + 1, end // times.size), 1)
    last = np.union1d(np.arange(length, end, length), times)
    first = np.concatenate([[0], last[:-1]])
    wanted = np.searchsorted(last, times.ravel())
    segments = _Segments(first * 1.0, last * 1.0, np.arange(1.0, length + 1), wanted)
    rows = _take_steps(setting, segments, end)
    return jax.tree.map(lambda x: x.reshape(times.shape + x.shape[1:]), rows)


@partial(jax.jit, static_argnames="longest")
def _take_steps(setting: Setting, segments: _Segments, longest: int) -> Totals:
    innovations = setting.innovations
    variance = 0.0 if innovations is None else innovations.variance()

    def schedule(t: jax.Array) -> tuple:
        """The numbers that take time t − 1 to t. At t = 1, θ does not move."""
        eta = jnp.where(t > 1, step_at(setting.step_size, jnp.maximum(t - 1, 1)), 0)
        contraction = jnp.maximum(abs(1 - eta * setting.mu), abs(1 - eta * setting.L))
        of_error = None if innovations is None else ErrorSize.schedule(innovations, t, longest)
        return t <= setting.n, t**setting.beta, eta, contraction, of_error

    def step(state: _State, scheduled: tuple) -> _State:
        before_n, power, eta, contraction, of_error = scheduled
        # v ← (r √v + η √E‖b‖²)² + σ²η², in the mantissa's units. With r = 0, nothing is left of v.
        kept = _Wide(state.v.mantissa, jnp.where(contraction == 0, 0, state.v.exponent))
        length = abs(eta) * kept.root_unit
        drifted = contraction * root(kept.mantissa) + length * state.error_norm
        v = _Wide(drifted**2 + setting.sigma2 * length**2, kept.exponent).normalise()

        size = state.size
        if size is None or innovations is None:
            parts = jnp.stack([setting.B / power, 0])
        else:
            # It stops short of an overflow, which would spoil the derivatives at earlier times too.
            size = choose(_is_too_large(size), size, size.step(of_error, innovations, variance))
            parts = jnp.asarray(size.parts)
        error_norm = root(parts.sum())
        v_n = choose(before_n, v, state.v_n)
        suprema = jnp.maximum(state.suprema, power * parts)
        return _State(size, error_norm, v, v_n, suprema, state.norm_sum + error_norm)

    size = None if innovations is None else ErrorSize.before_start(innovations)
    zero = jnp.zeros(())
    v_1 = _Wide(zero + setting.v_1, zero)
    states = _recur(schedule, step, _State(size, zero, v_1, v_1, jnp.zeros(2), zero), segments)
    return jax.vmap(_read_totals)(states)


def _recur(schedule: Callable, step: Callable, state: Tree, segments: _Segments) -> Tree:
    """The states at the wanted times, from state = step(state, schedule(t)) for t = 1, 2, …, T."""

    def take_step(state: Tree, inputs: tuple[Array, PyTree]) -> tuple[Tree, None]:
        inside, scheduled = inputs
        return choose(inside, step(state, scheduled), state), None

    @jax.checkpoint  # A gradient then needs O(√T) memory.
    def take_segment(state: Tree, ends: tuple[Array, Array]) -> tuple[Tree, Tree]:
        first, last = ends
        t = first + segments.offsets
        scheduled = jax.vmap(schedule)(jnp.minimum(t, last))
        state, _ = lax.scan(take_step, state, (t <= last, scheduled))
        return state, state

    _, states = lax.scan(take_segment, state, (segments.first, segments.last))
    return jax.tree.map(lambda rows: rows[segments.wanted], states)


def _read_totals(state: _State) -> Totals:
    """The state in plain floats, which are inf once the error has grown too large."""
    too_large = False if state.size is None else _is_too_large(state.size)
    return Totals(
        size=state.size,
        v=infinite_where(too_large, state.v.to_float()),
        log_v=state.v.log(),
        v_n=infinite_where(too_large, state.v_n.to_float()),
        suprema=infinite_where(too_large, state.suprema),
        norm_sum=state.norm_sum,
        squared_sum=infinite_where(too_large, state.norm_sum**2),
    )


def _is_too_large(size: ErrorSize) -> Array:
    return jnp.maximum(size.parts.sum(), size.unit_variance.max()) > _LARGEST_ERROR


# The leaps
#
# Within a leap, t grows by less than a thousandth. A power law is monotone, so its worst value is
# at one end. With those values each recursion is at most a linear one, which has a closed form.


class _Logs(NamedTuple):
    """The logarithms of what one leap hands to the next."""

    v: Array
    variance: Array  # of b_t
    squared_mean: Array  # of b_t
    norm_sum: Array


def _can_leap(setting: Setting) -> bool:
    """Whether the step size and the error both follow power laws."""
    if setting.innovations is not None and setting.innovations.power_law() is None:
        return False
    return setting.step_size.power_law() is not None


def _compute_bounds(setting: Setting, times: np.ndarray) -> tuple[Array, Array]:
    """The recursive bound and (Σ √E‖b_t‖²)² at each of the times."""
    if times.max() <= _EXACT_STEPS or not _can_leap(setting):
        totals = compute_totals(setting, times)
        return totals.v, totals.squared_sum
    rows = compute_totals(setting, np.append(np.minimum(times, _EXACT_STEPS), _EXACT_STEPS))
    doublings = np.arange(0, np.log2(times.max() / _EXACT_STEPS), 1 / _LEAPS_IN_A_DOUBLING)
    late = np.maximum(times.ravel(), _EXACT_STEPS)
    ends = np.union1d(np.floor(_EXACT_STEPS * 2**doublings), late)
    v, squared_sum = _take_leaps(setting, rows, ends, np.searchsorted(ends, late))
    return v.reshape(times.shape), squared_sum.reshape(times.shape)


@jax.jit
def _take_leaps(setting: Setting, rows: Totals, ends: Array, wanted: Array) -> tuple[Array, Array]:
    """Both bounds at the wanted ends. The last of the exact rows is at the first of the ends."""
    start = jax.tree.map(lambda x: x[-1], rows)
    innovations = setting.innovations

    def leap(before: _Logs, span: jax.Array) -> tuple[_Logs, _Logs]:
        count = span[1] - span[0]
        variance, squared_mean = before.variance, before.squared_mean
        if innovations is None:
            assert setting.B is not None
            log_size = (_log(setting.B) - setting.beta * jnp.log(span)).max()
        else:
            assert isinstance(innovations.error, GainProcess)
            gains = jax.vmap(innovations.error.gain_at)(span)
            slope = (gains * (gains - 2)).max()  # (1 − γ)² − 1
            source = _log(innovations.variance() * (gains**2).max())
            variance = _leap_linear(variance, slope, source, count)
            squared_mean = _leap_linear(squared_mean, slope, _log(0.0), count)
            # Each part moves one way within the leap, so it is largest at one end.
            log_size = jnp.logaddexp(
                jnp.maximum(variance, before.variance),
                jnp.maximum(squared_mean, before.squared_mean),
            )
        v = _leap_bound(setting, before.v, log_size, span, count)
        norm_sum = jnp.logaddexp(before.norm_sum, jnp.log(count) + log_size / 2)
        after = _Logs(v, variance, squared_mean, norm_sum)
        return after, after

    parts = jnp.zeros(2) if start.size is None else start.size.parts
    first = _Logs(start.log_v, _log(parts[0]), _log(parts[1]), _log(start.norm_sum))
    _, logs = lax.scan(leap, first, jnp.stack([ends[:-1], ends[1:]], axis=1))

    def join(exact: Array, logs: Array) -> Array:
        """The exact value at a time before the first leap, and else the leaps' value."""
        log = logs[wanted - 1]
        # An error that has overflowed counts as infinite for good.
        huge = (log > _LOG_LARGEST) | jnp.isinf(start.squared_sum)
        leapt = infinite_where(huge, jnp.exp(jnp.minimum(log, _LOG_LARGEST)))
        return jnp.where(wanted == 0, exact[:-1], leapt)

    return join(rows.v, logs.v), join(rows.squared_sum, 2 * logs.norm_sum)


def _leap_bound(
    setting: Setting, log_v: Array, log_size: Array, span: jax.Array, count: Array
) -> Array:
    """A bound on log v after `count` steps of v ← (r √v + c)² + σ²η², where c = η √E‖b‖²."""
    etas = jax.vmap(step_at, (None, 0))(setting.step_size, span)
    products = jnp.outer(etas, jnp.stack([setting.mu, setting.L]))
    gap = jnp.minimum(products, 2 - products).min()  # 1 − r, with the digits of a tiny step
    log_r = _log(1 - gap)
    log_c = jnp.log(etas.max()) + log_size / 2
    # The step is concave in v, so it lies under its tangent at any point u²:
    #     v ← (r² + r c / u) v + c² + r c u + σ²η².
    # The tangent is taken at v, or at where c alone would take it.
    log_u = jnp.maximum(log_v / 2, log_c + jnp.log(count / jnp.maximum(gap * count, 1)))
    slope = gap * (gap - 2) + jnp.exp(log_r + log_c - log_u)
    terms = 2 * log_c, log_r + log_c + log_u, _log(setting.sigma2 * etas.max() ** 2)
    return _leap_linear(log_v, slope, jax.nn.logsumexp(jnp.stack(terms)), count)


def _leap_linear(log_x: Array, slope: Array, log_source: Array, count: Array) -> Array:
    """The value of log x after `count` steps of x ← (1 + slope) x + source."""
    rate = jnp.log1p(jnp.maximum(slope, 1e-15 - 1))
    growth = count * rate
    # The geometric sum is (e^growth − 1) / (e^rate − 1). Its large factor stays a logarithm.
    log_sum = jnp.maximum(growth, 0) + jnp.log(count * exprel(-jnp.abs(growth)) / exprel(rate))
    return jnp.logaddexp(log_x + growth, log_source + log_sum)


def _log(x: Number) -> Array:
    return jnp.log(x + _TINY)
