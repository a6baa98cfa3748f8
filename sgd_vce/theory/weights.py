"""The weights w_{t,s} of an error, their column sums k_{T,s}, and Theorem 2's sums of those.

The gain c/t has closed forms, at O(1) an entry. Any other gain takes a backward recursion, and
general weights are added up directly. For a long horizon, a summary takes only its first columns
so, and the rest from a linear chain.
"""

from functools import partial
from math import isqrt
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from ..core import inputs
from ..core.arrays import FLOAT64, Array, NDArray, Number, ScalarLike, Times, VectorLike, is_traced
from ..model.data_problem import AnyProblem
from ..model.errors import ErrorProcess, Weights
from ..model.gains import GainProcess
from .chains import (
    MAX_HORIZON,
    MEAN,
    Blocks,
    Chain,
    ChainMoments,
    Map,
    check_reach,
    evolve,
    read_times,
)
from .float64 import in_float64
from .hypotheses import HypothesisError
from .linear import Innovations, PowerLaw, as_linear_error, as_linear_problem, weights_between

_HEAD = 4096  # The factors of a product that are multiplied out. A series gives the rest.
_TERMS = 20
_LARGEST_C = 1000  # The series then has a ratio below 1/4. Past it, the products overflow anyway.
_COLUMNS_AT_ONCE = 64  # of general weights
_LEAST_GROUP = 4096  # A summary takes its columns in groups of at least so many.
_LONGEST_DIRECT = 2**15  # Up to it, leaps are not worth their compiling.
_ROW, _COLUMN = 0, 1  # where w and k stand in a pair of them
_NAMES = "bcdz"  # of the vectors of `_Sums`


class WeightSummary(NamedTuple):
    """Theorem 2's quantities at a horizon T, with the loading included and δ_t left out.

    K_{T,s} is the total weight of ε_s in b_1 + … + b_T, and k_{T,s} is that without the loading.

    Attributes:
        Gamma: (1/T) Σ_s K_{T,s} Q K_{T,s}ᵀ, of shape (p, p).
        K: (1/T) Σ_s K_{T,s}, of shape (p, q).
        max_weight: max_s ‖K_{T,s}‖, in the operator norm.
        flatness: (1/T) Σ_s (k_{T,s} − 1)², or NaN for matrix weights.
        error_cov: Cov(b_T), of shape (p, p).
    """

    Gamma: Float[NDArray, "*times p p"]
    K: Float[NDArray, "*times p q"]
    max_weight: Float[NDArray, " *times"]
    flatness: float | Float[NDArray, " *times"]
    error_cov: Float[NDArray, "*times p p"]


@in_float64
def weights(error: ErrorProcess, t: int, at: Times | None = None) -> Float[NDArray, "..."]:
    """Compute w_{t,s}, the weight of ε_s in b_t, without the loading.

    Args:
        error: a gain, a `Weights` or `NoError()`.
        t: the time, not traced.
        at: the times s, from 1 to t. By default all of them.

    Returns:
        One weight for each s. Each is a number, unless a `Weights` gives matrices.

    Raises:
        HypothesisError: if the error's weights are not known.
        ValueError: if a time is out of range.
    """
    return _compute_entries(error, inputs.as_whole_number("t", t, 1, inputs.MAX_STEPS), at, _ROW)


@in_float64
def column_sums(error: ErrorProcess, steps: int, at: Times | None = None) -> Float[NDArray, "..."]:
    """Compute k_{T,s} = Σ_{t=s}^T w_{t,s}, the total weight of ε_s, without the loading.

    Args:
        error: a gain, a `Weights` or `NoError()`.
        steps: the horizon T, not traced.
        at: the times s, from 1 to T. By default all of them.

    Returns:
        One sum for each s. Each is a number, unless a `Weights` gives matrices.

    Raises:
        HypothesisError: if the error's weights are not known.
        ValueError: if a time is out of range.
    """
    steps = inputs.as_whole_number("steps", steps, 1, inputs.MAX_STEPS)
    return _compute_entries(error, steps, at, _COLUMN)


@in_float64
def limit_kernel(c: ScalarLike, x: VectorLike) -> Float[NDArray, " *x"]:
    """Compute k_c(x), the limit of the total weight k_{T, xT} for the gain c/t.

    Args:
        c: at least 0.
        x: a number or a vector, above 0 and at most 1.

    Returns:
        k_c(x), with the shape of `x`.

    Raises:
        ValueError: if `c` or `x` is out of range.
    """
    c, x = inputs.as_scalar("c", c, least=0), inputs.as_numbers("x", x, 0, 1)
    if not is_traced(x) and not ((x > 0) & (x <= 1)).all():
        raise ValueError(f"x is {inputs.abridge(x)}; give numbers above 0 and at most 1")
    c = jnp.asarray(c, FLOAT64)
    log_x = jnp.log(jnp.asarray(x, FLOAT64))
    # k_c(x) = c (1 − x^(c−1)) / (c − 1), which is −log x at c = 1.
    return -c * log_x * exprel((c - 1) * log_x)


@in_float64
def weight_summary(problem: AnyProblem, steps: Times) -> WeightSummary:
    """Compute Theorem 2's sums of weights at a finite horizon.

    Args:
        problem: a `Problem` or a `DataProblem`.
        steps: one horizon T, or a list of them, which adds a leading axis. With a built-in gain, T
            may be up to 1e15, and costs O(log² T).

    Returns:
        A `WeightSummary`.

    Raises:
        HypothesisError: if the error's weights or the noise's covariances are not known.
    """
    times = read_times("steps", steps, MAX_HORIZON)
    innovations = Innovations.from_problem(as_linear_problem(problem))
    if innovations.A is not None:
        raise HypothesisError(
            "weight_summary needs a statistic of the rows alone; use limit_covariance"
        )
    error = innovations.error
    _check_c(error)
    # Leaps give sums but no maximum, so the largest column sum must be among the first.
    peaks_early = _peaks_early(error)
    leaps = is_traced(peaks_early) or bool(peaks_early)
    check_reach("steps", times, leaps)
    longest, tail = int(times.max()), None
    if leaps and longest > _LONGEST_DIRECT:
        longest, tail = _LEAST_GROUP, _sum_tail(error, times.ravel(), _LEAST_GROUP)
    rows = _summarise(innovations, times.ravel() * 1.0, longest, tail)
    return jax.tree.map(lambda x: x.reshape(times.shape + x.shape[1:]), rows)


def exprel(x: Array) -> Array:
    """The quotient (eˣ − 1) / x, with its derivative right at and next to 0."""
    small = jnp.abs(x) < 1e-2
    near, far = jnp.where(small, x, 0), jnp.where(small, 1, x)
    series = jnp.polyval(1 / jnp.array([5040.0, 720, 120, 24, 6, 2, 1]), near)
    return jnp.where(small, series, jnp.expm1(far) / far)


# Single weights and column sums


def _compute_entries(error: ErrorProcess, steps: int, at: Any, part: int) -> Array:
    """The weights or the column sums at the times that the user asked for."""
    error = as_linear_error(error)
    _check_c(error)
    if at is None:
        inputs.check_memory(64 * steps, f"at is left out and steps is {steps}", "give at")
        at = np.arange(1, steps + 1)
    s = jnp.asarray(at if is_traced(at) else read_times("at", at, steps), FLOAT64)
    values = _gather_entries(error, s.ravel(), steps, part)
    return values.reshape(s.shape + values.shape[1:])


def _harmonic_c(error: ErrorProcess) -> Number | None:
    return error.harmonic_rate() if isinstance(error, GainProcess) else None


def _check_c(error: ErrorProcess) -> None:
    c = _harmonic_c(error)
    if c is not None and not is_traced(c) and c > _LARGEST_C:
        raise ValueError(f"error.c is {c:g}; the weights overflow past {_LARGEST_C}")


@partial(jax.jit, static_argnames=("steps", "part"))
def _gather_entries(error: GainProcess | Weights, s: Array, steps: int, part: int) -> Array:
    """The entries at the times s. A traced time that is out of range gives NaN."""
    inside = (s >= 1) & (s <= steps) & (s % 1 == 0)
    s, T = jnp.clip(s, 1, steps), steps * 1.0
    if isinstance(error, Weights) or _harmonic_c(error) is not None:
        values = _compute_directly(error, T, s, steps)[part]
    else:
        size = max(isqrt(steps), len(s))  # Groups of √T columns keep the memory small.

        def gather(carry: tuple, first: Array) -> tuple[tuple, None]:
            later, values = carry
            later, group = _recur_backwards(error, T, first + jnp.arange(size), later)
            # The groups come from the last to the first, and a time's own is the last to write.
            row = jnp.clip(s - first, 0, size - 1).astype(int)
            values = jnp.where(s - first < size, group[part][row], values)
            return (later, values), None

        firsts = jnp.arange(1.0, steps + 1, size)
        start = jnp.zeros(2), jnp.zeros_like(s)
        (_, values), _ = lax.scan(jax.checkpoint(gather), start, firsts, reverse=True)
    return jnp.where(jnp.expand_dims(inside, range(1, values.ndim)), values, jnp.nan)


def _compute_directly(
    error: ErrorProcess, T: Number, s: Array, longest: int
) -> tuple[Array, Array]:
    """The pair w_{T,s} and k_{T,s}, for general weights or the gain c/t."""
    if isinstance(error, Weights):

        @jax.checkpoint
        def sum_column(s: Array) -> Array:
            return weights_between(error, jnp.arange(1.0, longest + 1), s, T).sum(axis=0)

        return weights_between(error, T, s, T), lax.map(sum_column, s, batch_size=_COLUMNS_AT_ONCE)
    c = _harmonic_c(error)
    assert c is not None
    # w_{T,s} = (c/s) Π_{j=s+1}^T (1 − c/j)
    product, _ = _multiply_factors(c, s + 1, T)
    # k_{T,s} = c/(c − 1) · [1 − Π_{j=s}^T (1 − (c − 1)/j)]
    _, gap = _multiply_factors(c - 1, s, T)
    return c / s * product, c * gap


def _recur_backwards(error: GainProcess, T: Number, s: Array, later: Array) -> tuple[Array, tuple]:
    """The carry for the times before s, and the pair w_{T,s} and k_{T,s} for consecutive s.

    k_{T,s} = γ_s R_s, with R_s = m_s + (1 − γ_{s+1}) R_{s+1}. The weight w has the same recursion,
    with only m_T kept. `later` holds the last term of both, for the last s.
    """
    gains, scales = jax.vmap(lambda t: (error.gain_at(t), error.scale_at(t)))(jnp.minimum(s, T))

    def step(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        gain, source = row
        R = source + later
        return (1 - gain) * R, gain * R

    sources = scales[:, None] * jnp.stack([s == T, s <= T], axis=1)
    later, entries = lax.scan(step, later, (gains, sources), reverse=True)
    return later, (entries[:, _ROW], entries[:, _COLUMN])


def _multiply_factors(a: Number, first: Array, last: Number) -> tuple[Array, Array]:
    """The product P = Π_{j=first}^{last} (1 − a/j), and (1 − P) / a, which is smooth at a = 0."""
    # Gamma functions would have poles at the early factors, which may be negative or zero, and
    # would lose their digits at large j. So the head is multiplied out, once for all entries.

    def prepend(later: tuple[Array, Array], j: Array) -> tuple[tuple, tuple]:
        product, gap = later
        inverse = jnp.where(j <= last, 1 / j, 0)
        factor = (j - a * (j <= last)) / j  # It is 1 past the last.
        return (factor * product, inverse + factor * gap), later

    empty = jnp.ones(()), jnp.zeros(())
    whole, rests = lax.scan(prepend, empty, jnp.arange(1.0, _HEAD + 1), reverse=True)
    row = jnp.minimum(first, _HEAD + 1).astype(int) - 1
    head, head_gap = (jnp.append(*column)[row] for column in zip(whole, rests, strict=True))
    # The recursion for the gap amplifies rounding where factors exceed 1; the quotient does not.
    head_gap = jnp.where(a > 1, (1 - head) / jnp.where(a > 1, a, 1), head_gap)

    # The factors past the head multiply to exp(−a · exponent).
    m = jnp.maximum(first, _HEAD + 1)
    exponent = _sum_log_series(a, m, jnp.maximum(last + 1, m))
    exponent = exponent * jnp.where((a > _LARGEST_C) & (last > _HEAD), jnp.nan, 1)
    return head * jnp.exp(-a * exponent), head_gap + head * exponent * exprel(-a * exponent)


def _sum_log_series(a: Number, m: Array, end: Array) -> Number:
    """−(1/a) Σ_{m ≤ j < end} log(1 − a/j) = Σ_k a^(k−1)/k · Σ_j j^−k, by Euler–Maclaurin."""
    ratio = m / end
    gap = first_gap = (end - m) / end  # 1 − ratio^k, built with no cancellation
    integral: Array = jnp.log1p((end - m) / m)  # m^(k−1) ∫ j^−k dj
    power: Number = 1.0  # (a/m)^(k−1)
    total: Number = 0.0
    for k in range(1, _TERMS + 1):
        next_gap = first_gap + ratio * gap
        total += power / k * (integral + gap / (2 * m) + k * next_gap / (12 * m**2))
        integral = gap / k
        gap = next_gap
        power = power * a / m
    return total


# Summaries


class _Tail(NamedTuple):
    """Sums over the times s after the first columns, at each horizon T."""

    k: Array  # Σ k_{T,s}
    k_squared: Array
    unevenness: Array  # Σ (k_{T,s} − 1)²
    w_squared: Array  # Σ w_{T,s}²
    later: Array  # the weight of z at the last early column in z_T, and in the sum of the later z


class _Sums(Chain):
    """The chain of z for unit innovations, and of the sums b of z, c of ε and d of z − ε.

    It begins at a fixed z = 1, so its means hold that z's weights, and its covariances the ε's.
    """

    error: PowerLaw

    def start(self) -> ChainMoments:
        zero = jnp.zeros((1, 1, 1))
        mean: Blocks = {(i, MEAN): zero + 1 if i == "z" else zero for i in _NAMES}
        return ChainMoments(mean, {(i, j): zero for i in _NAMES for j in _NAMES if i <= j})

    def schedule(self, t: Array) -> Array:
        return self.error.gain_at(t + 1)[None, None]

    def step(self, gain: Array) -> Map:
        shares = {"b": gain, "c": jnp.ones_like(gain), "d": gain - 1, "z": gain}  # of the new ε
        cov = {(i, j): shares[i] * shares[j] for i in _NAMES for j in _NAMES if i <= j}
        return Map({("b", "z"): 1 - gain, ("d", "z"): 1 - gain, ("z", "z"): -gain}, {}, cov)


def _sum_tail(error: ErrorProcess, times: np.ndarray, head: int) -> _Tail:
    """The sums over s > head, in O(log² T), for a gain that is a power law and so has no scale."""
    law = error.power_law()
    assert isinstance(error, GainProcess) and law is not None
    chain = _Sums(PowerLaw.from_gain(error, law))
    rows = evolve(chain, np.maximum(times, head), smooth=True, start=head)
    return _read_tail(rows, times > head)


@jax.jit
def _read_tail(rows: ChainMoments, has_tail: Array) -> _Tail:
    later = jnp.stack([rows.mean[i, MEAN].ravel() for i in "zb"], axis=1)
    return _Tail(
        k=rows.cov["b", "c"].ravel(),
        k_squared=rows.cov["b", "b"].ravel(),
        unevenness=rows.cov["d", "d"].ravel(),
        w_squared=rows.cov["z", "z"].ravel(),
        later=later * has_tail[:, None],
    )


def _peaks_early(error: ErrorProcess) -> Array | bool:
    """Whether the column sums fall with s after the first group, so that it holds the largest."""
    law = error.power_law()
    if law is None:
        return False
    # k_s moves from k_{s+1} towards 1 / (1 − Δ_s), where Δ_s = 1/γ_{s+1} − 1/γ_s, and never past it
    # while γ ≤ 1. If 1/γ is concave, that level rises as s falls, and k stays under it from s = T.
    a, rho = law
    return (rho >= 0) & (rho <= 1) & (a <= (1.0 * _LEAST_GROUP) ** rho)


@partial(jax.jit, static_argnames="longest")
def _summarise(
    innovations: Innovations, horizons: Array, longest: int, tail: _Tail | None
) -> WeightSummary:
    """The summary at each horizon, from the columns up to `longest` and from any tail beyond."""
    error = innovations.error
    size = min(max(isqrt(longest), _LEAST_GROUP), longest)

    def summarise_group(T: Array, later: Array, first: Array) -> tuple[Array, WeightSummary]:
        s = first + jnp.arange(size)
        if isinstance(error, Weights) or _harmonic_c(error) is not None:
            entries = _compute_directly(error, T, jnp.minimum(s, T), longest)
        else:
            later, entries = _recur_backwards(error, T, s, later)
        w, k = (jnp.where(jnp.expand_dims(s <= T, range(1, x.ndim)), x, 0) for x in entries)
        # Among numbers, only the largest can give the largest norm.
        candidates = innovations.load(abs(k).max(keepdims=True) if k.ndim == 1 else k)
        return later, WeightSummary(
            Gamma=innovations.spread(k) / T,
            K=innovations.load(k.sum(axis=0, keepdims=True))[0] / T,
            max_weight=jnp.linalg.matrix_norm(candidates, ord=2).max(),
            flatness=((k - 1) ** 2).sum(where=s <= T) / T if k.ndim == 1 else jnp.nan,
            error_cov=innovations.spread(w),
        )

    def summarise_horizon(row: tuple[Array, _Tail | None]) -> WeightSummary:
        T, tail = row
        firsts = jnp.arange(1.0, longest + 1, size)
        later = jnp.zeros(2) if tail is None else tail.later
        take_group = jax.checkpoint(partial(summarise_group, T))
        _, groups = lax.scan(take_group, later, firsts, reverse=True)
        totals = jax.tree.map(lambda x: x.sum(axis=0), groups)
        totals = totals._replace(max_weight=groups.max_weight.max())
        if tail is None:
            return totals
        unit = innovations.spread(jnp.ones(1))  # MQMᵀ
        # A traced gain may turn out to have its largest column sum in the tail.
        peak_unknown = (longest < T) & jnp.logical_not(_peaks_early(error))
        return WeightSummary(
            Gamma=totals.Gamma + tail.k_squared / T * unit,
            K=totals.K + tail.k / T * innovations.M,
            max_weight=totals.max_weight * jnp.where(peak_unknown, jnp.nan, 1),
            flatness=totals.flatness + tail.unevenness / T,
            error_cov=totals.error_cov + tail.w_squared * unit,
        )

    return lax.map(summarise_horizon, (horizons, tail))
