"""TODO"""

from functools import partial
from math import isqrt
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from ..core import inputs
from ..core.arrays import FLOAT64, Array, NDArray, ScalarLike, Times, VectorLike, is_traced
from ..model.data_problem import AnyProblem
from ..model.errors import ErrorProcess, Weights
from ..model.gains import GainProcess
from .chains import MAX_HORIZON, MEAN, Chain, ChainMoments, Map, evolve
from .float64 import check_reach, in_float64, whole_times
from .linear import Innovations, PowerLaw, linear_error, linearised, weights_between

# SECTION: The weights of the gain c/t in closed form, at O(1) an entry.
#
# Both are products of the factors 1 − a/j. Gamma functions would have poles at the early factors,
# which may be negative or zero, and would lose their digits at large j. So the first few thousand
# factors are multiplied out, once for all entries, and the rest is a series.

_HEAD = 4096
_TERMS = 20
LARGEST_C = 1000  # The series then has a ratio below 1/4. Past it, the products overflow anyway.


def row_weight(c: Array, t: Array, s: Array) -> Array:
    """w_{t,s} = (c/s) Π_{j=s+1}^t (1 − c/j)."""
    return c / s * _product(c, s + 1, t)[0]


def column_sum(c: Array, T: Array, s: Array) -> Array:
    """k_{T,s} = c/(c − 1) · [1 − Π_{j=s}^T (1 − (c − 1)/j)]."""
    return c * _product(c - 1, s, T)[1]


def exprel(x: Array) -> Array:
    """(eˣ − 1) / x, with its derivative right at and next to 0."""
    small = abs(x) < 1e-2
    near, far = jnp.where(small, x, 0), jnp.where(small, 1, x)
    series = jnp.polyval(1 / jnp.array([5040.0, 720, 120, 24, 6, 2, 1]), near)
    return jnp.where(small, series, jnp.expm1(far) / far)


def _product(a: Array, first: Array, last: Array) -> tuple[Array, Array]:
    """P = Π_{j=first}^{last} (1 − a/j), and (1 − P) / a, which is smooth at a = 0."""

    def prepend(later: tuple[Array, Array], j: Array) -> tuple[tuple, tuple]:
        inverse = jnp.where(j <= last, 1 / j, 0)
        factor = (j - a * (j <= last)) / j
        pair = factor * later[0], inverse + factor * later[1]
        return pair, later

    ends, heads = lax.scan(
        prepend, (jnp.ones(()), jnp.zeros(())), jnp.arange(1.0, _HEAD + 1), reverse=True
    )
    row = jnp.minimum(first, _HEAD + 1).astype(int) - 1
    head, head_gap = (jnp.append(end, rest)[row] for end, rest in zip(ends, heads, strict=True))
    # The recursion for the gap amplifies rounding where factors exceed 1; the quotient does not.
    head_gap = jnp.where(a > 1, (1 - head) / jnp.where(a > 1, a, 1), head_gap)

    m = jnp.maximum(first, _HEAD + 1)
    exponent = _log_series(a, m, jnp.maximum(last + 1, m))
    exponent = exponent * jnp.where((a > LARGEST_C) & (last > _HEAD), jnp.nan, 1)
    return head * jnp.exp(-a * exponent), head_gap + head * exponent * exprel(-a * exponent)


def _log_series(a: Array, m: Array, end: Array) -> Array:
    """−(1/a) Σ_{m ≤ j < end} log(1 − a/j) = Σ_k a^(k−1)/k · Σ_j j^−k, by Euler–Maclaurin."""
    ratio, first_gap = m / end, (end - m) / end
    integral, gap, power, total = jnp.log1p((end - m) / m), first_gap, 1.0, 0.0
    for k in range(1, _TERMS + 1):  # gap = 1 − ratio^k, built with no cancellation
        next_gap = first_gap + ratio * gap
        total += power / k * (integral + gap / (2 * m) + k * next_gap / (12 * m**2))
        integral, gap, power = gap / k, next_gap, power * a / m
    return total


# SECTION: What the innovations after an early time add to the summaries, in O(log² T).

_NAMES = "bcdz"


class Tail(NamedTuple):
    """Sums over the times s after the head, at each horizon T."""

    k: Array  # Σ k_{T,s}
    k_squared: Array
    unevenness: Array  # Σ (k_{T,s} − 1)²
    w_squared: Array  # Σ w_{T,s}²
    later: Array  # the weight of z at the end of the head in z_T, and in the sum of the later z


class _Sums(Chain):
    """z for unit innovations, and the sums b of z, c of ε and d of z − ε.

    It begins at a fixed z = 1, so its means hold that z's weights, and its covariances the ε's.
    """

    error: PowerLaw

    def start(self) -> ChainMoments:
        zero = jnp.zeros((1, 1, 1))
        cov = {(i, j): zero for i in _NAMES for j in _NAMES if i <= j}
        return ChainMoments({(i, MEAN): zero + (i == "z") for i in _NAMES}, cov)

    def schedule(self, t: Array) -> Array:
        return self.error.gain_at(t + 1)[None, None]

    def step(self, gain: Array) -> Map:
        shares = {"b": gain, "c": jnp.ones_like(gain), "d": gain - 1, "z": gain}
        cov = {(i, j): shares[i] * shares[j] for i in _NAMES for j in _NAMES if i <= j}
        return Map({("b", "z"): 1 - gain, ("d", "z"): 1 - gain, ("z", "z"): -gain}, {}, cov)


def tail_of(error: GainProcess, times: np.ndarray, head: int) -> Tail:
    """For a gain that is a power law, and so has no scale."""
    law = error.power_law()
    assert law is not None
    rows = evolve(_Sums(PowerLaw.of(error, law)), np.maximum(times, head), smooth=True, start=head)
    return _read(rows, times > head)


@jax.jit
def _read(rows: ChainMoments, reached: Array) -> Tail:
    k, k_squared, unevenness, w_squared = (
        rows.cov[i, j].ravel() for i, j in ("bc", "bb", "dd", "zz")
    )
    later = jnp.stack([rows.mean[i, MEAN].ravel() for i in "zb"], axis=1)
    return Tail(k, k_squared, unevenness, w_squared, later * reached[:, None])


# SECTION: The weights of an error, their column sums, and what those add up to at a finite horizon.

_COLUMNS_AT_ONCE = 64
_LEAST_BLOCK = 4096
_LONGEST_DIRECT = 2**15  # Up to it, leaps are not worth their compiling.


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
    return _entries(error, inputs.whole_number("t", t, 1, inputs.MAX_STEPS), at, part=0)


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
    return _entries(error, inputs.whole_number("steps", steps, 1, inputs.MAX_STEPS), at, part=1)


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
    c, x = inputs.scalar("c", c, least=0), inputs.numbers("x", x, 0, 1)
    if not is_traced(x) and not ((x > 0) & (x <= 1)).all():
        raise ValueError(f"x is {inputs.brief(x)}; give numbers above 0 and at most 1")
    c, log_x = jnp.asarray(c, FLOAT64), jnp.log(jnp.asarray(x, FLOAT64))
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
    times, innovations = (
        whole_times("steps", steps, MAX_HORIZON),
        Innovations.of(linearised(problem)),
    )
    error, longest, tail = innovations.error, int(times.max()), None
    _check_c(error)
    peaks_early = _peaks_early(error)
    leaps = is_traced(peaks_early) or bool(peaks_early)
    check_reach("steps", times, leaps)
    if leaps and longest > _LONGEST_DIRECT:
        assert isinstance(error, GainProcess)
        longest, tail = _LEAST_BLOCK, tail_of(error, times.ravel(), _LEAST_BLOCK)
    rows = _summaries(innovations, times.ravel() * 1.0, longest, tail)
    return jax.tree.map(lambda x: x.reshape(times.shape + x.shape[1:]), rows)


def _peaks_early(error: ErrorProcess) -> Array:
    """Whether the column sums fall with s after the first block, so that it holds the largest.

    k_s moves from k_{s+1} towards 1 / (1 − Δ_s), where Δ_s = 1/γ_{s+1} − 1/γ_s, and never past it
    while γ ≤ 1. If 1/γ is concave, that level rises as s falls, and k stays under it from s = T.
    """
    if (law := error.power_law()) is None:
        return False
    a, rho = law
    return (rho >= 0) & (rho <= 1) & (a <= (1.0 * _LEAST_BLOCK) ** rho)


def _entries(error: ErrorProcess, steps: int, at: Any, part: int) -> Array:
    error = linear_error(error)
    _check_c(error)
    if at is None:
        inputs.check_memory(64 * steps, f"at is left out and steps is {steps}", "give at")
        at = np.arange(1, steps + 1)
    s = jnp.asarray(at if is_traced(at) else whole_times("at", at, steps), FLOAT64)
    values = _at(error, s.ravel(), steps, part)
    return values.reshape(s.shape + values.shape[1:])


def _harmonic_c(error: ErrorProcess) -> Array | None:
    return error.harmonic_rate() if isinstance(error, GainProcess) else None


def _check_c(error: ErrorProcess) -> None:
    c = _harmonic_c(error)
    if c is not None and not is_traced(c) and c > LARGEST_C:
        raise ValueError(f"error.c is {c:g}; the weights overflow past {LARGEST_C}")


@partial(jax.jit, static_argnames=("steps", "part"))
def _at(error: GainProcess | Weights, s: Array, steps: int, part: int) -> Array:
    inside, s = (s >= 1) & (s <= steps) & (s % 1 == 0), jnp.clip(s, 1, steps)
    if isinstance(error, Weights) or _harmonic_c(error) is not None:
        values = _direct(error, steps * 1.0, s, steps)[part]
    else:
        size = max(isqrt(steps), len(s))

        def gather(carry: tuple, first: Array) -> tuple[tuple, None]:
            later, found = carry
            later, block = _recursive(error, steps * 1.0, first + jnp.arange(size), later)
            row = jnp.clip(s - first, 0, size - 1).astype(int)
            return (later, jnp.where(s - first < size, block[part][row], found)), None

        firsts, start = jnp.arange(1.0, steps + 1, size), (jnp.zeros(2), jnp.zeros_like(s))
        values = lax.scan(jax.checkpoint(gather), start, firsts, reverse=True)[0][1]
    return jnp.where(jnp.expand_dims(inside, range(1, values.ndim)), values, jnp.nan)


def _direct(error: ErrorProcess, T: Array, s: Array, longest: int) -> tuple[Array, Array]:
    """w_{T,s} and k_{T,s}, each on its own."""
    if not isinstance(error, Weights):
        c = _harmonic_c(error)
        return row_weight(c, T, s), column_sum(c, T, s)

    @jax.checkpoint
    def column(s: Array) -> Array:
        return weights_between(error, jnp.arange(1.0, longest + 1), s, T).sum(axis=0)

    return weights_between(error, T, s, T), lax.map(column, s, batch_size=_COLUMNS_AT_ONCE)


def _recursive(error: GainProcess, T: Array, s: Array, later: Array) -> tuple[Array, tuple]:
    """w_{T,s} and k_{T,s} for consecutive s, as γ_s R_s with R_s = m_s + (1 − γ_{s+1}) R_{s+1}.

    The row weight has the same recursion, with only m_T kept. `later` is carried down in s.
    """
    gains, scales = jax.vmap(lambda t: (error.gain_at(t), error.scale_at(t)))(jnp.minimum(s, T))

    def step(later: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        gain, source = inputs
        reach = source + later
        return (1 - gain) * reach, gain * reach

    sources = scales[:, None] * jnp.stack([s == T, s <= T], axis=1)
    later, entries = lax.scan(step, later, (gains, sources), reverse=True)
    return later, (entries[:, 0], entries[:, 1])


@partial(jax.jit, static_argnames="longest")
def _summaries(
    innovations: Innovations, horizons: Array, longest: int, tail: Tail | None
) -> WeightSummary:
    """From the columns up to `longest`, and from the tail of any horizon beyond."""
    error = innovations.error
    size = min(max(isqrt(longest), _LEAST_BLOCK), longest)

    def block(T: Array, later: Array, first: Array) -> tuple[Array, WeightSummary]:
        s = first + jnp.arange(size)
        if isinstance(error, Weights) or _harmonic_c(error) is not None:
            entries = _direct(error, T, jnp.minimum(s, T), longest)
        else:
            later, entries = _recursive(error, T, s, later)
        w, k = (jnp.where(jnp.expand_dims(s <= T, range(1, x.ndim)), x, 0) for x in entries)
        candidates = innovations.loaded(abs(k).max(keepdims=True) if k.ndim == 1 else k)
        return later, WeightSummary(
            Gamma=innovations.spread(k) / T,
            K=innovations.loaded(k.sum(axis=0, keepdims=True))[0] / T,
            max_weight=jnp.linalg.matrix_norm(candidates, ord=2).max(),
            flatness=((k - 1) ** 2).sum(where=s <= T) / T if k.ndim == 1 else jnp.nan,
            error_cov=innovations.spread(w),
        )

    def summary(T: Array, tail: Tail | None) -> WeightSummary:
        firsts = jnp.arange(1.0, longest + 1, size)
        later = jnp.zeros(2) if tail is None else tail.later
        _, rows = lax.scan(jax.checkpoint(partial(block, T)), later, firsts, reverse=True)
        totals = jax.tree.map(lambda x: x.sum(axis=0), rows)
        totals = totals._replace(max_weight=rows.max_weight.max())
        if tail is None:
            return totals
        unit, unknown = (
            innovations.spread(jnp.ones(1)),
            (longest < T) & jnp.logical_not(_peaks_early(error)),
        )
        return WeightSummary(
            Gamma=totals.Gamma + tail.k_squared / T * unit,
            K=totals.K + tail.k / T * innovations.M,
            max_weight=totals.max_weight * jnp.where(unknown, jnp.nan, 1),
            flatness=totals.flatness + tail.unevenness / T,
            error_cov=totals.error_cov + tail.w_squared * unit,
        )

    return lax.map(lambda both: summary(*both), (horizons, tail))
