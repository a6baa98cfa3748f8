"""The weights of the gain c/t in closed form, at O(1) an entry.

Both are products of the factors 1 − a/j. Gamma functions would have poles at the early factors,
which may be negative or zero, and would lose their digits at large j. So the first few thousand
factors are multiplied out, once for all entries, and the rest is a series.
"""

import jax.numpy as jnp
from jax import lax

from ...core.arrays import Array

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
