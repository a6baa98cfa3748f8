"""The precision of a run, and where float32 cannot resolve a problem.

Three things are rounded: θ itself, for all code that sees it and not θ − θ*; the time, past 2²⁴;
and a user's long plain sum. The last two are known before a run. The first is forecast before it,
and judged after it against the spread that the paths had.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import FLOAT64, Array, namespace, precision
from ..core.functions import codes_of
from ..core.stack import CellBatch
from ..core.sums import piles_up_rounding
from ..model.minimum import spacing
from ..model.starts import RandomStart
from . import options, step
from .plan import Layout, Plan, count_fitting_paths
from .random import CHANNEL_START, BlockStream
from .state import Cells, Dynamics

Result = TypeVar("Result")

SHARE = 0.01  # of the root mean square error: the most that rounding may be
LAST_EXACT_TIME = 2**24
LONGEST_PLAIN_SUM = 2**17  # It can be 0.4% off by then.
LONGEST_PLAIN_STATE = 2**20  # Its terms are random, so their rounding adds up more slowly.
_PILOT_PATHS, _PILOT_MARGIN = 64, 4


class _NeedsFloat64(Exception):
    """It ends an attempt in float32."""


class Precision(NamedTuple):
    """The one policy of `simulate`, `advance` and `sweep`.

    `run` makes an attempt, which calls the three checks in turn. If float32 fails one of them, and
    the user left the choice open, the attempt starts again in float64.
    """

    dtype: np.dtype
    may_widen: bool

    def run(self, attempt: Callable[["Precision"], Result]) -> Result:
        try:
            return attempt(self)
        except _NeedsFloat64:
            pass
        return attempt(Precision(FLOAT64, False))

    def check_horizon(self, dynamics: Dynamics, steps: int) -> None:
        """θ* need not be known yet. A fixed precision that is too coarse is refused."""
        cause = explain_long_horizon(dynamics, steps)
        if cause and self.may_widen:
            raise _NeedsFloat64
        if cause:
            raise ValueError(
                f"steps is {steps}, but {cause}; use float64, which under jit needs x64"
            )

    def check_forecast(self, cells: Cells, steps: int, plan: Plan) -> None:
        # Where the pilot would not fit in memory, the results are still checked.
        fits = count_fitting_paths(plan.footprint, plan.placement) >= _PILOT_PATHS
        if self.may_widen and fits and _may_round(cells, steps, plan.layout):
            raise _NeedsFloat64

    def check_results(self, lacking: Array, diverged: Array) -> None:
        """Each argument says, for each cell, whether it has NaN results or diverged paths."""
        if self.may_widen and np.any(lacking & ~diverged):
            raise _NeedsFloat64


def choose_precision(dtype: Any, traced: bool = False) -> Precision:
    """The precision of the first attempt, from the user's `dtype`."""
    chosen = options.checked_dtype(dtype, traced)
    return Precision(chosen, dtype is None and chosen == np.float32 and not traced)


def find_blur(cells: Cells, keeps_theta: bool) -> Array:
    """How coarsely a float32 run sees θ near θ*, of shape (cells, p).

    `keeps_theta` is for results that are formed from θ itself, and not from θ − θ*.
    """
    dynamics, blur = cells.example, cells.column(lambda cell: cell.blur)
    given_theta = dynamics.method, dynamics.project, dynamics.statistics
    if keeps_theta or isinstance(dynamics.theta1, RandomStart) or any(codes_of(given_theta)):
        gap = spacing(cells.column(lambda cell: cell.minimizer))
        return namespace((blur, gap)).maximum(blur, gap)
    return blur


def is_unresolved(blur: Array, spread: Array) -> Array:
    """Whether the blur is over 1% of the spread."""
    # A spread of 0 means that θ is constant, and then nothing was rounded.
    return (blur > SHARE * spread) & (spread > 0)


def rounds_time(dynamics: Dynamics, t: int) -> bool:
    """Whether a user's function gets a rounded time by then."""
    if dynamics.dtype == FLOAT64 or t <= LAST_EXACT_TIME:
        return False
    # The built-in functions of t are smooth, so a rounded t changes them only by rounding.
    return dynamics.oracle.reads_time or any(codes_of((dynamics.step_size, dynamics.statistics)))


def explain_long_horizon(dynamics: Dynamics, steps: int) -> str | None:
    """Why the precision cannot take so many steps, or None if it can."""
    if dynamics.dtype == FLOAT64:
        return None
    if rounds_time(dynamics, steps):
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


def _may_round(cells: Cells, steps: int, layout: Layout) -> bool:
    """Whether float32 may blur θ by over 1% of the average's error, in any cell. It errs early."""
    shifts = find_blur(cells, keeps_theta=True) * (_PILOT_MARGIN / SHARE)
    if not shifts.any():
        return False
    # Where only the results hold θ itself, paths with no noise have no spread to lose.
    is_read = find_blur(cells, keeps_theta=False) > 0
    batch = cells.batch(layout.cells, layout.varied)
    for first in range(0, cells.count, batch.size):
        rows = cells.list_cells(first, batch.size) if batch.size > 1 else first
        needed = shifts[rows]
        with precision(cells.example.dtype):
            responses = _run_pilot(batch, cells.gather(first, batch), needed)
        noise, changes, first_step = map(np.asarray, responses)
        # The average settles where the gradient's mean is lost in its noise.
        hidden = (changes <= noise[..., None, :] / steps**0.5).all(axis=-1)
        moves = first_step[..., None] * noise >= needed
        # A coordinate that no pilot path has met, such as a chain's far state, is judged later.
        is_met = np.diagonal(changes, axis1=-2, axis2=-1) > 0
        matters = (needed > 0) & ((is_read[rows] & is_met) | (noise > 0))
        if (matters & ~(hidden & moves)).any():
            return True
    return False


@partial(jax.jit, static_argnums=0)
def _run_pilot(batch: CellBatch, leaves: list[Array], shifts: Array) -> tuple:
    return batch.map(_respond, (0,))(leaves, shifts)


def _respond(dynamics: Dynamics, shifts: Array) -> tuple[Array, Array, Array]:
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
