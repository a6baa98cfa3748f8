"""The recursions past their exact steps, in leaps that can only raise them.

Within a leap, t grows by a thousandth. A power law is monotone, so its worst value is at one end.
With those values each recursion is at most a linear one, which has a closed form. The states are
logarithms, since large first steps can take them past float64's range.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.arrays import Array
from ...model.gains import GainProcess
from ..kernels.harmonic import exprel
from ..linear import step_at
from .error_size import known_power_law
from .overflow import infinite_where
from .totals import Setting, Totals, totals_at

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
