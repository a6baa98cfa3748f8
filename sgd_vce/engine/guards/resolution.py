"""Where float32 cannot resolve a problem, so that rounding is never reported as a result.

Three things are rounded: θ itself, for all code that sees it and not θ − θ*; the time, past 2²⁴;
and a user's long plain sum. The last two are known before a run. The first is judged after it,
against the spread that the paths had.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.arrays import Array, by_row, namespace
from ...core.dtypes import FLOAT64, precision
from ...core.identity import codes_of
from ...core.sums import piles_up_rounding
from ...model.gradients import spacing
from ...model.starts import RandomStart
from .. import step
from ..random.stream import CHANNEL_START, BlockStream
from ..state import Dynamics

SHARE = 0.01  # of the root mean square error: the most that rounding may be
LAST_EXACT_TIME = 2**24
LONGEST_PLAIN_SUM = 2**17  # It can be 0.4% off by then.
LONGEST_PLAIN_STATE = 2**20  # Its terms are random, so their rounding adds up more slowly.
_PILOT_PATHS, _PILOT_MARGIN = 64, 4


class Resolution(NamedTuple):
    """What a run's precision can tell apart."""

    blur: Array  # how coarsely the run sees each coordinate of θ near θ*
    start_blur: Array  # the same for θ_1
    last_time: float  # that it tells from the next

    @classmethod
    def of(cls, dynamics: Dynamics, keeps_theta: bool = False) -> "Resolution":
        """`keeps_theta` is for estimates that are formed from θ itself afterwards."""
        none = np.zeros(dynamics.p, dynamics.dtype)
        if dynamics.dtype == FLOAT64:
            return cls(none, none, np.inf)
        blur, gap = dynamics.oracle.resolution(dynamics.minimizer), spacing(dynamics.minimizer)
        random = isinstance(dynamics.theta1, RandomStart)
        given_theta = dynamics.method, dynamics.project, dynamics.statistics
        if keeps_theta or random or any(codes_of(given_theta)):
            blur = namespace((blur, gap)).maximum(blur, gap)
        return cls(blur, gap if random else none, _last_time(dynamics))

    def misses(self, t: Array, averaged: Array, estimates: dict[str, Array]) -> Array:
        """For each save time, whether rounding may have shaped its estimates."""
        xp, p = namespace((self, estimates)), len(self.blur)
        last = xp.sqrt(abs(estimates["mse_last"]))
        variance = xp.diagonal(estimates["scaled_cov"], axis1=1, axis2=2)[:, :p]
        # One path has no variance.
        variance = xp.nan_to_num(abs(variance)) / by_row(np.maximum(averaged, 1), variance)
        average = xp.sqrt(estimates["bias_average"][:, :p] ** 2 + variance)
        coarse = too_coarse(self.blur.max(), last) | too_coarse(self.blur[None], average).any(1)
        return xp.where(t == 1, self.start_blur.max() > SHARE * last, coarse) | (t > self.last_time)


def too_coarse(blur: Array, spread: Array) -> Array:
    """What has not moved at all has not been rounded."""
    return (blur > SHARE * spread) & (spread > 0)


def _last_time(dynamics: Dynamics) -> float:
    """The built-in functions of t are smooth, so a rounded t changes them only by rounding."""
    given_time = dynamics.step_size, dynamics.statistics
    return LAST_EXACT_TIME if dynamics.oracle.reads_time or any(codes_of(given_time)) else np.inf


def too_long(dynamics: Dynamics, steps: int) -> str | None:
    """Why a run's precision cannot take so many steps. θ* need not be known yet."""
    if dynamics.dtype == FLOAT64:
        return None
    if steps > _last_time(dynamics):
        return f"float32 rounds the t that your functions get after {LAST_EXACT_TIME:,} steps"
    sizes = dynamics.p, dynamics.oracle.q, dynamics.dtype
    if steps > LONGEST_PLAIN_SUM and any(x.sums_plainly(*sizes) for x in dynamics.statistics):
        return f"float32 loses an accumulator's sum of more than {LONGEST_PLAIN_SUM:,} terms"
    if steps > LONGEST_PLAIN_STATE and _has_plain_state(dynamics):
        return f"float32 blurs your error's or method's state after {LONGEST_PLAIN_STATE:,} steps"
    return None


def _has_plain_state(dynamics: Dynamics) -> bool:
    """Whether a user's error or method does arithmetic on its state, with no compensation."""
    error, method = dynamics.oracle.error, dynamics.method
    shapes = (), (dynamics.p,), (dynamics.oracle.q,)
    t, theta, eps = (jax.ShapeDtypeStruct(shape, dynamics.dtype) for shape in shapes)
    with precision(dynamics.dtype):
        if any(codes_of(error)) and not error.is_linear():
            key = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
            state = jax.eval_shape(lambda *x: error.init(*x), eps, theta, key)
            if piles_up_rounding(error.step, state, t, eps, theta, key):
                return True
        return any(codes_of(method)) and piles_up_rounding(
            lambda state, theta: method.direction(theta, state, theta),
            jax.eval_shape(lambda theta: method.init(theta), theta),
            theta,
        )


def cause(dynamics: Dynamics, t: int) -> str:
    """Why the estimates at time t were withheld."""
    if t > _last_time(dynamics):
        return f"{too_long(dynamics, t)}; use float64"
    blur = Resolution.of(dynamics, keeps_theta=True).blur.max()
    return (
        f"float32 rounds θ by about {blur:.2g} near the minimizer, which at t = {t} is over "
        f"{SHARE:.0%} of its error; use float64"
    )


def may_miss(dynamics: Dynamics, steps: int, keeps_theta: bool) -> bool:
    """A forecast of `misses`, for a precision that must be chosen before the run. It errs early."""
    if too_long(dynamics, steps):
        return True
    needed = Resolution.of(dynamics, keeps_theta).blur * (_PILOT_MARGIN / SHARE)
    if not needed.any():
        return False
    with precision(dynamics.dtype):
        noise, changes, first_step = jax.device_get(_responses(dynamics, needed))
    # The average settles where the gradient's mean is lost in its noise.
    hidden = (changes <= noise / steps**0.5).all(axis=1) & (first_step * noise >= needed)
    return bool((~hidden & (needed > 0)).any())


@jax.jit
def _responses(dynamics: Dynamics, shifts: Array) -> tuple[Array, Array, Array]:
    """The noisy gradient's deviation at θ*, its mean change for each shift, and η_1."""
    oracle, t = dynamics.oracle, jnp.ones((), dynamics.dtype)
    stream = BlockStream(dynamics.key, jnp.uint32(0), jnp.arange(_PILOT_PATHS, dtype="u4"))
    draws, keys = oracle.draws(stream), stream.keys(CHANNEL_START)[0]

    def gradients(deviation: Array) -> Array:
        def one(first_draw: Array, draw: Array, key: Array) -> Array:
            state = step.first(dynamics, first_draw, key, jnp.zeros_like(deviation)).oracle
            return oracle.gradient(state, t, dynamics.minimizer, deviation, draw)[0]

        return jax.vmap(one, -1)(draws[0], draws[1], keys)

    deviations = jnp.vstack([jnp.zeros_like(shifts), jnp.diag(shifts)])
    means, noises = lax.map(lambda x: ((g := gradients(x)).mean(0), g.std(0)), deviations)
    return noises[0], abs(means[1:] - means[:1]), dynamics.step_size(t)
