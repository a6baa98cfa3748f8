"""The steps of a leg, shaped for an accelerator, where a kernel launch costs more than a step.

A lap draws the noise of all its steps at once, in parallel over time too. A loop of static length
then takes those steps in bursts, each of which is meant to become one kernel.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..core.arrays import Array
from . import entrywise, update
from .fusion import in_one_pass
from .random.stream import BLOCK, BlockStream
from .state import Dynamics, Iterate

Carry = tuple[Iterate, Array, Array]  # with the leg's sums of θ − θ* and of b
Repeat = Callable[[Callable[[Array, Carry], Carry], Carry, int], Carry]

# Past these sizes XLA:GPU cuts a burst into several kernels, and its compile time climbs steeply.
_MOST_STEP_OPERATIONS = 400
_MOST_BURST_OPERATIONS = 1000
_BURSTS = (4, 2, 1)  # in blocks, as the laps are

# A lap runs to its end even where its leg stops early, so only a cheap one should be long.
_LONG_LAP, _MEDIUM_LAP, _SHORT_LAP = 64, 16, 4
_MOST_LONG_LAP_VARIATES = 2**23


class Layout(NamedTuple):
    lap: int  # in blocks
    burst: int  # in blocks
    unroll: int  # bursts in an iteration of the loop
    split: bool  # whether a step runs entry by entry


def choose_layout(dynamics: Dynamics, index: Array, carry: Carry, reversible: bool) -> Layout:
    """From the operations in one path's step. The arguments need only have shapes."""
    draw = jax.eval_shape(_draws, dynamics, jnp.uint32(0), index)[0]
    one_path = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[:-1], x.dtype), (carry, draw))
    step = jax.make_jaxpr(_step)(dynamics, *[jnp.uint32(0)] * 3, *one_path)
    operations = entrywise.count_operations(step)
    if operations > _MOST_STEP_OPERATIONS:
        return Layout(_SHORT_LAP, burst=1, unroll=1, split=False)
    small = BLOCK * _LONG_LAP * index.size * (dynamics.p + dynamics.q) <= _MOST_LONG_LAP_VARIATES
    lap = _LONG_LAP if small else _MEDIUM_LAP
    if reversible:  # The derivative of a longer body is slow to compile.
        return Layout(lap, burst=1, unroll=1, split=True)
    fitting = (burst for burst in _BURSTS if BLOCK * burst * operations <= _MOST_BURST_OPERATIONS)
    # The loop's counter is a kernel too, which two bursts share.
    return Layout(lap, burst=next(fitting, 1), unroll=2, split=True)


def run(
    dynamics: Dynamics,
    index: Array,
    start: Array,
    stop: Array,
    carry: Carry,
    repeat: Repeat,
    reversible: bool,
) -> Carry:
    """Take the steps t → t + 1 with start ≤ t < stop. `repeat` covers the leg with laps."""
    layout = choose_layout(dynamics, index, carry, reversible)
    one_step, clock_axis = partial(_step, dynamics, start, stop), None
    if layout.split:
        # Each path keeps its own time: arithmetic on a shared one would be a kernel of its own.
        one_step, clock_axis = partial(entrywise.call, one_step), 0
        carry = jax.vmap(entrywise.split, -1, -1)(carry)
        # Each slice would be a kernel. A single coordinate needs none.
        carry = in_one_pass(carry) if dynamics.p > 1 else carry
    step = jax.jit(jax.vmap(one_step, (clock_axis, -1, -1), -1))

    def burst(state: tuple[Array, Carry], draws: list[update.Draw]) -> tuple[tuple, None]:
        t, carry = state
        for block in range(layout.burst):
            for draw in jax.tree.map(lambda x, block=block: x[block], draws):
                t, carry = t + 1, step(t, carry, draw)
        return lax.optimization_barrier((t, carry)), None

    def lap(number: Array, carry: Carry) -> Carry:
        first = start // BLOCK + number * layout.lap
        blocks = first + jnp.arange(layout.lap, dtype=jnp.uint32).reshape(-1, layout.burst)
        draws = jax.vmap(jax.vmap(lambda block: _draws(dynamics, block, index)))(blocks)
        t = jnp.full(index.shape if layout.split else (), BLOCK * first)
        return lax.scan(burst, (t, carry), draws, unroll=layout.unroll)[0][1]

    carry = repeat(lap, carry, layout.lap)
    return jax.vmap(entrywise.joined, -1, -1)(carry) if layout.split else carry


def _draws(dynamics: Dynamics, block: Array, index: Array) -> list[update.Draw]:
    return update.draws(dynamics, BlockStream(dynamics.key, block, index, accelerated=True))


def _step(
    dynamics: Dynamics, start: Array, stop: Array, t: Array, carry: Carry, draw: update.Draw
) -> Carry:
    """One path's step from t, which changes nothing outside the leg."""
    now, deviation_sum, error_sum = carry
    taken = (start <= t) & (t < stop)
    # A step that is thrown away still needs a valid time: its NaN would reach a gradient.
    valid_t = jnp.clip(t, start, stop - 1).astype(dynamics.dtype)
    new = update.following(dynamics, dynamics.minimizer, now, valid_t, draw)
    stepped = new, deviation_sum + new.deviation.value, error_sum + new.b
    return jax.tree.map(partial(jnp.where, taken), stepped, carry)
