"""Take the moments of a chain to many horizons: each segment in one leap, or else step by step.

A segment ends at each horizon and each power of 2. Whether its leap can be trusted shows only once
it is taken, so the loops have traced lengths, and a new horizon seldom compiles. Reverse mode
cannot pass through such loops. A derivative therefore runs the segments again, in bounded ones.
"""

from abc import abstractmethod
from functools import lru_cache, partial
from math import ceil
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from ...core.arrays import Array, PyTree, Tree
from ...core.derivatives import varying
from ...core.loops import bounded_loop
from ...core.unstable import under_transformation
from .doubling import leap
from .maps import MEAN, Blocks, Map, pushed, trace

MAX_HORIZON = 10**15
LONGEST_WALK = 2**24  # A longer segment whose leap fails gives NaN.

_SHORTEST_LEAP = 512  # Fewer steps are quicker one by one.
_SEGMENTS_TO_COMPILE = 16  # A horizon under so many shortest leaps is not worth their compiling.
_CHUNK, _FEWEST_SEGMENTS = 64, 64
_ROUGH = 1e-10  # for the estimate of a leap's error, which is some ten times too high
# A leap is exact only relative to what goes into it. So a segment in which a moment falls this far,
# as after an overshoot, is stepped if it is short.
_STEEP_FALL, _LONGEST_FALL = 1e-6, 2**16


class ChainMoments(NamedTuple):
    mean: Blocks
    cov: Blocks
    rounding: Array  # a tally that the chain may keep


class Chain(eqx.Module):
    """x_{t+1} = x_t + E_t x_t + w_t, with independent w_t."""

    @abstractmethod
    def start(self) -> ChainMoments:
        """With every block that the steps will fill."""

    @abstractmethod
    def schedule(self, t: Array) -> PyTree:
        """All that the step from t to t + 1 takes from t. It is computed for many times at once."""

    @abstractmethod
    def step(self, scheduled: PyTree) -> Map:
        """The maps of some steps, from their schedules on a last axis."""

    def steps(self, times: Array) -> Map:
        return self.step(jax.vmap(self.schedule, out_axes=-1)(times))

    def restarted(self, moments: ChainMoments) -> ChainMoments:
        return moments

    def after(self, moments: ChainMoments, through: Map) -> ChainMoments:
        return ChainMoments(*pushed(moments.mean, moments.cov, through), moments.rounding)


class _Segment(NamedTuple):
    first: Array
    count: Array
    restarts: Array


class _Limits(NamedTuple):
    shortest_leap: int | None  # None if nothing leaps
    longest_walk: int
    levels: int
    segments: int  # without the empty ones


def evolve(
    chain: Chain,
    times: np.ndarray,
    *,
    smooth: bool,
    start: int = 1,
    restart: int = 0,
    shortest_leap: int = _SHORTEST_LEAP,
    longest_walk: int = LONGEST_WALK,
) -> ChainMoments:
    """The moments at each of the times, on a leading axis.

    Args:
        chain: its numbers may be traced.
        times: a vector of whole numbers, from `start` on.
        smooth: whether a step is a smooth function of t. If not, all are taken one by one.
        start: the time of `chain.start()`.
        restart: the time at which `chain.restarted` is applied, if any.
        shortest_leap: the length from which a leap is quicker than the steps.
        longest_walk: the length up to which a segment is stepped if its leap fails.
    """
    plan = _plan(tuple(times.tolist()), smooth, start, restart, shortest_leap, longest_walk)
    run = _evolve if under_transformation() else _evolve.fun  # It saves flattening the chain.
    return run(plan[0], chain, *plan[1:])


@lru_cache(maxsize=16)
def _plan(
    times: tuple, smooth: bool, start: int, restart: int, shortest_leap: int, longest_walk: int
) -> tuple[_Limits, _Segment, np.ndarray]:
    """With the segment that ends at each of the times."""
    end = max(times)
    leaps = smooth and end > _SEGMENTS_TO_COMPILE * shortest_leap
    powers = range(shortest_leap.bit_length() - 1, end.bit_length() if leaps else 0)
    cuts = np.array([restart, *(2**k for k in powers)], np.int64)
    last = np.union1d(times, cuts[(cuts > start) & (cuts < end)])
    # Empty segments bring the count to one that is likely to be compiled already.
    count = len(last)
    last = np.pad(
        last, (0, max(2 ** (count - 1).bit_length(), _FEWEST_SEGMENTS * leaps) - count), "edge"
    )
    first = np.concatenate([[start], last[:-1]])
    segments = _Segment(first * 1.0, (last - first) * 1.0, (last == restart) & (last > first))
    longest = int(segments.count.max())
    if leaps:
        limits = _Limits(
            shortest_leap, min(longest, longest_walk), (longest - 1).bit_length(), count
        )
    else:
        limits = _Limits(None, longest, 0, count)
    return limits, segments, np.searchsorted(last, times)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _evolve(limits: _Limits, chain: Chain, segments: _Segment, wanted: Array) -> ChainMoments:
    rows, _ = _decided(chain, segments, 1.0 * limits.longest_walk, limits.shortest_leap)
    return _picked(rows, wanted)


@partial(_evolve.defjvp, symbolic_zeros=True)
def _slopes(limits: _Limits, primals: tuple, tangents: tuple) -> tuple[ChainMoments, ChainMoments]:
    chain, segments, wanted = primals
    walked, lost = np.ones(len(segments.first), bool), False
    if limits.shortest_leap is not None:
        settings = segments, 1.0 * limits.longest_walk, limits.shortest_leap
        _, (walked, lost) = _decided(lax.stop_gradient(chain), *settings)
    (numbers, structure), slopes = jax.tree.flatten(chain), jax.tree.leaves(tangents[0])
    moving = [k for k, slope in enumerate(slopes) if not isinstance(slope, SymbolicZero)]

    def run(*numbers: Array) -> ChainMoments:
        return _repeated(
            jax.tree.unflatten(structure, numbers), segments, wanted, walked, lost, limits
        )

    point, direction = ([values[k] for k in moving] for values in (numbers, slopes))
    return jax.jvp(varying(run, numbers, moving), point, direction)


@partial(jax.jit, static_argnames="shortest_leap")
def _decided(
    chain: Chain, segments: _Segment, longest_walk: Array, shortest_leap: int | None
) -> tuple[ChainMoments, tuple[Array, Array]]:
    """The moments after each segment, which segments were walked, and which were lost."""

    def tried(moments: ChainMoments, segment: _Segment) -> tuple[ChainMoments, Array, Array]:
        whole, error = leap(chain.steps, segment.first, segment.count)
        later = chain.after(moments, whole)
        before, after = _sizes(moments), _sizes(later)
        rough = ~(error < _ROUGH) & jnp.isfinite(before).all()  # Nothing mends an overflow.
        falls = (after < _STEEP_FALL * before).any() & (segment.count <= _LONGEST_FALL)
        too_long = segment.count > longest_walk
        return later, _in_any_member(rough | falls) & ~too_long, rough & too_long

    def take(moments: ChainMoments, segment: _Segment) -> tuple[ChainMoments, tuple]:
        def untried(moments: ChainMoments, segment: _Segment) -> tuple[ChainMoments, Array, Array]:
            return moments, True, False

        leapt, walks, lost = untried(moments, segment)
        if shortest_leap is not None:
            leapt, walks, lost = lax.cond(
                segment.count < shortest_leap, untried, tried, moments, segment
            )

        def chunk(j: Array, moments: ChainMoments) -> ChainMoments:
            scheduled = _scheduled(chain, segment, j * _CHUNK + np.arange(_CHUNK))

            def step(k: Array, moments: ChainMoments) -> ChainMoments:
                return _stepped(chain, moments, jax.tree.map(lambda x: x[k], scheduled))

            count = jnp.minimum(segment.count - j * _CHUNK, _CHUNK).astype(int)
            return lax.fori_loop(0, count, step, moments)

        chunks = jnp.where(walks, jnp.ceil(segment.count / _CHUNK), 0).astype(int)
        moments = lax.fori_loop(0, chunks, chunk, _chosen(walks, moments, leapt))
        moments = _finished(chain, moments, segment, lost)
        return moments, (moments, (walks, lost))

    return lax.scan(take, chain.start(), segments)[1]


@partial(jax.jit, static_argnames="limits")
def _repeated(
    chain: Chain, segments: _Segment, wanted: Array, walked: Array, lost: Array, limits: _Limits
) -> ChainMoments:
    """The same moments. Reverse mode stores O(√T) states for a walk of T steps."""
    longest = max(limits.longest_walk, 1)
    # Beside leaps most walks are short, and a third level of loops skips the rest quickly.
    chunk = ceil(longest**0.5) if limits.shortest_leap is None else _CHUNK
    width = ceil(longest / chunk if limits.shortest_leap is None else (longest / chunk) ** 0.5)

    def walk(moments: ChainMoments, segment: _Segment) -> ChainMoments:
        def step(moments: ChainMoments, inputs: tuple) -> tuple[ChainMoments, None]:
            k, scheduled = inputs
            return _chosen(k < segment.count, _stepped(chain, moments, scheduled), moments), None

        def chunks(i: Array, moments: ChainMoments) -> ChainMoments:
            def one(j: Array, moments: ChainMoments) -> ChainMoments:
                k = (i * width + j) * 1.0 * chunk + np.arange(chunk)
                return lax.scan(step, moments, (k, _scheduled(chain, segment, k)))[0]

            return bounded_loop(one, moments, segment.count / chunk - i * width, width)

        if limits.shortest_leap is None:
            return chunks(0, moments)
        return bounded_loop(chunks, moments, segment.count / (chunk * width), width)

    def jump(moments: ChainMoments, segment: _Segment) -> ChainMoments:
        return chain.after(
            moments, leap(chain.steps, segment.first, segment.count, limits.levels)[0]
        )

    def take(moments: ChainMoments, inputs: tuple) -> tuple[ChainMoments, ChainMoments]:
        segment, walks, lost = inputs
        if limits.shortest_leap is None:
            moments = walk(moments, segment)
        else:
            moments = lax.cond(walks, walk, jump, moments, segment)
        return (_finished(chain, moments, segment, lost),) * 2

    inputs = _picked(
        (segments, walked, jnp.broadcast_to(lost, walked.shape)), np.arange(limits.segments)
    )
    rows = lax.scan(jax.checkpoint(take, prevent_cse=False), chain.start(), inputs)[1]
    return _picked(rows, wanted)


@jax.jit
def _picked(rows: Tree, wanted: Array) -> Tree:
    return jax.tree.map(lambda x: x[wanted], rows)


def _scheduled(chain: Chain, segment: _Segment, k: Array) -> PyTree:
    """For these steps of the segment. One past its end still needs a valid time."""
    return jax.vmap(chain.schedule)(segment.first + jnp.minimum(k, segment.count - 1))


def _stepped(chain: Chain, moments: ChainMoments, scheduled: PyTree) -> ChainMoments:
    return chain.after(moments, chain.step(jax.tree.map(lambda x: x[..., None], scheduled)))


def _finished(chain: Chain, moments: ChainMoments, segment: _Segment, lost: Array) -> ChainMoments:
    moments = _chosen(segment.restarts, chain.restarted(moments), moments)
    return jax.tree.map(lambda x: x * jnp.where(lost, jnp.nan, 1), moments)


def _sizes(moments: ChainMoments) -> Array:
    """The mean square of each vector."""
    names = (i for i, column in moments.mean if column == MEAN)
    return jnp.stack([(moments.mean[i, MEAN] ** 2).sum() + trace(moments.cov[i, i]) for i in names])


def _chosen(condition: Array, first: Tree, second: Tree) -> Tree:
    return jax.tree.map(partial(jnp.where, condition), first, second)


@custom_vmap
def _in_any_member(flag: Array) -> Array:
    """Under `vmap` all members take one branch, as they would otherwise all pay for both."""
    return flag


@_in_any_member.def_vmap
def _over_members(size: int, batched: Any, flags: Array) -> tuple[Array, bool]:
    return _in_any_member(flags.any(axis=0)), False
