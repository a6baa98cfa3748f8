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

from ..core.arrays import FLOAT64, Array, PyTree, get_namespace, use_precision
from ..core.functions import find_codes
from ..core.stack import CellBatch
from ..core.sums import piles_up_rounding
from ..model.methods import StandIn, count_draws
from ..model.minimum import spacing
from ..model.starts import RandomStart
from . import options, step
from .oracles import Draw, Flag
from .plan import Layout, Plan, count_fitting_paths
from .random import CHANNEL_START, QuadStream
from .state import Cells, Dynamics

_Result = TypeVar("_Result")

ROUNDING_SHARE = 0.01  # of the root mean square error: the most that rounding may be
LAST_EXACT_TIME = 2**24
LONGEST_PLAIN_SUM = 2**17  # It can be 0.4% off by then.
_LONGEST_PLAIN_STATE = 2**20  # Its terms are random, so their rounding adds up more slowly.
_PILOT_PATHS = 64
_PILOT_MARGIN = 4  # by which the forecast errs towards float64


class _NeedsFloat64(Exception):
    """It ends an attempt in float32."""


class Precision(NamedTuple):
    """The one policy of `simulate`, `advance` and `sweep`.

    `run` makes an attempt, which calls the three checks in turn. If float32 fails one of them, and
    the user left the choice open, the attempt starts again in float64.
    """

    dtype: np.dtype
    may_widen: bool

    def run(self, attempt: Callable[["Precision"], _Result]) -> _Result:
        """Return the result of the first attempt that is precise enough."""
        try:
            return attempt(self)
        except _NeedsFloat64:
            pass
        return attempt(Precision(FLOAT64, False))

    def check_horizon(self, dynamics: Dynamics, steps: int) -> None:
        """Check that the precision can take so many steps. θ* need not be known yet."""
        cause = explain_long_horizon(dynamics, steps)
        if cause and self.may_widen:
            raise _NeedsFloat64
        if cause:
            raise ValueError(
                f"steps is {steps}, but {cause}; use float64, which under jit needs x64"
            )

    def check_forecast(self, cells: Cells, steps: int, plan: Plan) -> None:
        """Check by a pilot that rounding θ is unlikely to show in the results."""
        # Where the pilot would not fit in memory, the results are still checked.
        fits = count_fitting_paths(plan.footprint, plan.placement) >= _PILOT_PATHS
        if self.may_widen and fits and _may_round(cells, steps, plan.layout):
            raise _NeedsFloat64

    def check_results(self, lacking: Flag, diverged: Flag) -> None:
        """Check that no cell is `lacking` results, unless its paths have `diverged`."""
        if self.may_widen and np.any(lacking & ~diverged):
            raise _NeedsFloat64


def choose_precision(dtype: Any, traced: bool = False) -> Precision:
    """Return the precision of the first attempt, from the user's `dtype`."""
    chosen = options.read_dtype(dtype, traced)
    return Precision(chosen, dtype is None and chosen == np.float32 and not traced)


def find_blur(cells: Cells, keeps_theta: bool) -> Array:
    """Return how coarsely a float32 run sees θ near θ*, of shape (cells, p).

    `keeps_theta` is for results that are formed from θ itself, and not from θ − θ*.
    """
    dynamics = cells.example
    blur = cells.column(lambda cell: cell.blur)
    # A user's code in these parts gets θ itself, and a random start is drawn as θ.
    given_theta = dynamics.method, dynamics.project, dynamics.statistics
    if keeps_theta or isinstance(dynamics.theta1, RandomStart) or any(find_codes(given_theta)):
        gap = spacing(cells.column(lambda cell: cell.minimizer))
        return get_namespace((blur, gap)).maximum(blur, gap)
    return blur


def is_unresolved(blur: Array, spread: Array) -> Array:
    """Whether the blur is over 1% of the spread."""
    # A spread of 0 means that θ is constant, and then nothing was rounded.
    return (blur > ROUNDING_SHARE * spread) & (spread > 0)


def rounds_time(dynamics: Dynamics, t: int) -> bool:
    """Whether a user's function gets a rounded time by then."""
    if dynamics.dtype == FLOAT64 or t <= LAST_EXACT_TIME:
        return False
    # The built-in functions of t are smooth, so a rounded t changes them only by rounding.
    return dynamics.reads_time or any(find_codes((dynamics.step_size, dynamics.statistics)))


def explain_long_horizon(dynamics: Dynamics, steps: int) -> str | None:
    """Return why the precision cannot take so many steps, or None if it can."""
    if dynamics.dtype == FLOAT64:
        return None
    if rounds_time(dynamics, steps):
        return f"float32 rounds the t that your functions get after {LAST_EXACT_TIME:,} steps"
    sizes = dynamics.p, dynamics.oracle.q, dynamics.dtype
    if steps > LONGEST_PLAIN_SUM and any(x.sums_plainly(*sizes) for x in dynamics.statistics):
        return f"float32 loses an accumulator's sum of more than {LONGEST_PLAIN_SUM:,} terms"
    if steps > _LONGEST_PLAIN_STATE and _has_plain_state(dynamics):
        return f"float32 blurs your error's or method's state after {_LONGEST_PLAIN_STATE:,} steps"
    return None


def _has_plain_state(dynamics: Dynamics) -> bool:
    """Whether a user's error or method does arithmetic on its state, with no compensation."""
    error, method = dynamics.oracle.error, dynamics.method
    shapes = (), (dynamics.p,), (dynamics.oracle.q,)
    t, theta, eps = (jax.ShapeDtypeStruct(shape, dynamics.dtype) for shape in shapes)
    with use_precision(dynamics.dtype):
        if any(find_codes(error)) and not error.is_linear():
            key = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
            # JAX hashes a function, which a module's bound method may not allow.
            state = jax.eval_shape(partial(error.init), eps, theta, key)
            if piles_up_rounding(error.step, state, t, eps, theta, key):
                return True
        if not any(find_codes(method)):
            return False
        state = jax.eval_shape(partial(method.init), theta)
        row = dynamics.oracle.trace_rows()
        counts = count_draws(method, dynamics.p, row)

        def take_step(state: PyTree, t: Array, x: Array) -> tuple:
            return method.step(state, StandIn.from_numbers(t, x, x, row, counts))

        return piles_up_rounding(take_step, state, t, theta)


def _may_round(cells: Cells, steps: int, layout: Layout) -> bool:
    """Whether float32 may blur θ by over 1% of the average's error, in any cell."""
    # The error of each coordinate must be at least this large, for its rounding not to matter.
    shifts = find_blur(cells, keeps_theta=True) * (_PILOT_MARGIN / ROUNDING_SHARE)
    if not shifts.any():
        return False
    # Where only the results hold θ itself, paths with no noise have no spread to lose.
    is_read = find_blur(cells, keeps_theta=False) > 0
    batch = cells.batch(layout.cells, layout.varied)
    for first in range(0, cells.count, batch.size):
        rows = cells.list_cells(first, batch.size) if batch.size > 1 else first
        needed = shifts[rows]
        with use_precision(cells.example.dtype):
            responses = _run_pilot(batch, cells.gather(first, batch), needed)
        noise, changes, first_step = map(np.asarray, responses)
        # The average settles where the gradient's mean is lost in its noise.
        is_hidden = (changes <= noise[..., None, :] / steps**0.5).all(axis=-1)
        is_reached = first_step[..., None] * noise >= needed
        # A coordinate that no pilot path has met, such as a chain's far state, is judged later.
        is_met = np.diagonal(changes, axis1=-2, axis2=-1) > 0
        matters = (needed > 0) & ((is_read[rows] & is_met) | (noise > 0))
        if (matters & ~(is_hidden & is_reached)).any():
            return True
    return False


@partial(jax.jit, static_argnums=0)
def _run_pilot(batch: CellBatch, leaves: list[Array], shifts: Array) -> tuple:
    return batch.map(_measure_response, (0,))(leaves, shifts)


def _measure_response(dynamics: Dynamics, shifts: Array) -> tuple[Array, Array, Array]:
    """Return the noisy gradient's spread at θ*, its mean change for each shift, and η_1."""
    oracle, minimizer = dynamics.oracle, dynamics.rule.minimizer
    t = jnp.ones((), dynamics.dtype)
    stream = QuadStream(dynamics.key, jnp.uint32(0), jnp.arange(_PILOT_PATHS, dtype="u4"))
    draws = oracle.draws(stream)
    keys = stream.keys(CHANNEL_START)[0]

    def measure_at(deviation: Array) -> tuple[Array, Array]:
        def gradient(first_draw: Draw, draw: Draw, key: Array) -> Array:
            start = step.start_iterate(dynamics, first_draw, key, jnp.zeros_like(deviation))
            noise = oracle.innovation(start.oracle, t + 1, minimizer, minimizer + deviation, draw)
            return oracle.gradient(start.oracle, minimizer, deviation, noise)

        gradients = jax.vmap(gradient, -1)(draws[0], draws[1], keys)
        return gradients.mean(0), gradients.std(0)

    # θ* comes first, and then θ* with one coordinate shifted at a time. All share their draws.
    deviations = jnp.vstack([jnp.zeros_like(shifts), jnp.diag(shifts)])
    means, noises = lax.map(measure_at, deviations)
    return noises[0], abs(means[1:] - means[:1]), dynamics.step_size(t)
