"""Recursions over time, read at many horizons, whose gradient needs O(√T) memory."""

from collections.abc import Callable
from math import isqrt
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core import inputs
from ..core.arrays import Array, PyTree, Tree, is_traced


def whole_times(name: str, value: Any, most: int = inputs.MAX_STEPS) -> np.ndarray:
    """One time or an array of times, known before tracing."""
    if is_traced(value):
        raise ValueError(f"{name} is traced, but it sets a size; pass it as a static argument")
    times = inputs.numbers(name, value, 0, 1)
    for time in times[(times < 1) | (times > most) | (times % 1 != 0)][:1]:
        raise ValueError(f"{name} has {time:.17g}; give whole numbers from 1 to {most}")
    return times.astype(np.int64)


def check_reach(name: str, times: np.ndarray, smooth: bool) -> None:
    """Refuse a horizon that would have to be reached one step at a time, and is too far."""
    if not smooth and times.max() > inputs.MAX_STEPS:
        raise ValueError(
            f"{name} has {times.max()}, but with your own step size or error each step is taken "
            f"in turn; give at most {inputs.MAX_STEPS}, or use the built-in parts"
        )


class Segments(NamedTuple):
    """Stretches of time, first < t ≤ last, one of which ends at each wanted time."""

    first: Array
    last: Array
    offsets: Array  # 1, …, the longest length
    wanted: Array

    @classmethod
    def to(cls, times: np.ndarray) -> "Segments":
        end = int(times.max())
        # √T segments of √T steps keep reverse mode small. With many times, shorter waste less.
        length = max(min(isqrt(end) + 1, end // times.size), 1)
        last = np.union1d(np.arange(length, end, length), times)
        first = np.concatenate([[0], last[:-1]])
        offsets = np.arange(1.0, length + 1)
        return cls(first * 1.0, last * 1.0, offsets, np.searchsorted(last, times))


def recur(
    schedule: Callable[[Array], PyTree],
    step: Callable[[Tree, PyTree], Tree],
    state: Tree,
    segments: Segments,
) -> Tree:
    """The states at the wanted times, from state = step(state, schedule(t)) for t = 1, 2, …"""

    def masked(state: Tree, inputs: tuple[Array, PyTree]) -> tuple[Tree, None]:
        inside, scheduled = inputs
        stepped = step(state, scheduled)
        return jax.tree.map(lambda new, old: jnp.where(inside, new, old), stepped, state), None

    @jax.checkpoint
    def segment(state: Tree, ends: tuple[Array, Array]) -> tuple[Tree, Tree]:
        t, last = ends[0] + segments.offsets, ends[1]
        state, _ = lax.scan(masked, state, (t <= last, jax.vmap(schedule)(jnp.minimum(t, last))))
        return state, state

    _, states = lax.scan(segment, state, (segments.first, segments.last))
    return jax.tree.map(lambda rows: rows[segments.wanted], states)
