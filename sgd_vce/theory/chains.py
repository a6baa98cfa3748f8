"""TODO"""

from abc import abstractmethod
from collections.abc import Callable
from functools import cache, lru_cache, partial
from math import ceil
from types import ModuleType
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from numpy.polynomial.chebyshev import chebpts1, chebvander

from ..core.arrays import Array, PyTree, Tree
from ..core.derivatives import bounded_loop, varying
from ..core.jax_internals import under_transformation

# SECTION: Affine maps with noise, x → x + E x + w, for a state that is a few named vectors of p entries.
#
# A matrix is a dict of blocks, and a missing block is zero. A block has the shape (p, p, n); or
# (p, 1, n) if it is a vector, or a diagonal matrix among diagonal ones; or (1, 1, n) if it is a
# multiple of the identity. The last axis holds n maps, side by side, where they vectorise.

Blocks = dict[tuple[str, str], Array]
MEAN = ""  # the name of a mean's only column


class Map(NamedTuple):
    change: Blocks  # E. Were the identity added to it, a tiny step would lose its digits.
    mean: Blocks  # of w
    cov: Blocks  # of w, with the names of each block in alphabetical order


def pushed(mean: Blocks, cov: Blocks, through: Map) -> tuple[Blocks, Blocks]:
    """The moments of x after a map."""
    change = through.change
    full = _transposed(cov) | cov
    half = total(full, _product(change, full))
    both = total(half, _product(half, _transposed(change)))
    upper = {(i, j): block for (i, j), block in both.items() if i < j}
    # The rounding that makes a variance unsymmetric would follow a recursion that can explode.
    upper |= {(i, j): _symmetrised(block) for (i, j), block in both.items() if i == j}
    return total(mean, _product(change, mean), through.mean), total(upper, through.cov)


def composed(first: Map, second: Map) -> Map:
    change = total(first.change, second.change, _product(second.change, first.change))
    return Map(change, *pushed(first.mean, first.cov, second))


def filled(step: Map) -> Map:
    """With zeros in the blocks that its powers will fill, so that a loop can carry it."""
    shapes, before = jax.eval_shape(lambda: step), None
    while shapes != before:
        shapes, before = jax.eval_shape(composed, shapes, shapes), shapes
    return Map(*map(total, step, jax.tree.map(jnp.zeros_like, shapes)))


def total(*matrices: Blocks) -> Blocks:
    result: Blocks = {}
    for matrix in matrices:
        for names, block in matrix.items():
            result[names] = _plus(result[names], block) if names in result else block
    return result


def diagonal(block: Array) -> Array:
    """Of a covariance, as a vector."""
    return block if block.shape[1] == 1 else block.diagonal().T[:, None]


def trace(block: Array) -> Array:
    return diagonal(block).sum()


def _plus(a: Array, b: Array) -> Array:
    a, b = sorted((a, b), key=lambda block: block.shape[1])
    return (a if a.shape[1] == b.shape[1] else a * np.eye(len(b))[..., None]) + b


def _symmetrised(block: Array) -> Array:
    return block if block.shape[1] == 1 else (block + block.swapaxes(0, 1)) / 2


def _transposed(matrix: Blocks) -> Blocks:
    return {(j, i): x if x.shape[1] == 1 else x.swapaxes(0, 1) for (i, j), x in matrix.items()}


def _product(left: Blocks, right: Blocks) -> Blocks:
    pairs = ((i, j, k) for i, j in left for inner, k in right if inner == j)
    return total(*({(i, k): _times(left[i, j], right[j, k])} for i, j, k in pairs))


def _times(a: Array, b: Array) -> Array:
    return a * b if a.shape[1] == 1 or len(b) == 1 else jnp.einsum("ijn,jkn->ikn", a, b)


# SECTION: The map of many steps, in O(log) compositions, where a step is a smooth function of time.
#
# The map of L steps is then a smooth function of the time at which they begin. It is held at
# Chebyshev nodes, and the map of 2L steps is its interpolant at t, composed with that at t + L.
# The binary digits of the number of steps say which of those maps make up the whole.
#
# Lengths are shares of a span of 2^levels steps, so one table of weights serves every span.

_NODES, _WIDTH = 15, 16  # With the map that is being made up, they fill two 512-bit vectors.
_ENDS = [0, 1, -2, -1]
_MOST_LEVELS = 50
_ROOTS = chebpts1(_NODES)
_COEFFICIENTS = np.linalg.inv(chebvander(_ROOTS, _NODES - 1))
# The nodes are spread in log t, in which a power of t has no singularity.
_SHARES = (_ROOTS + 1) / 2


def leap(
    step: Callable[[Array], Map], first: Array, count: Array, most_levels: int | None = None
) -> tuple[Map, Array]:
    """The map of `count` steps from the time `first`, and an estimate of its relative error.

    Args:
        step: the maps from a vector of times to the next ones. The times need not be whole.
        first: at least `count`, rounded up to a power of 2.
        count: at least 2.
        most_levels: for reverse mode, at least log₂ of `count`.
    """
    levels = jnp.frexp(count - 1)[1]
    span = jnp.ldexp(1.0, levels)
    nodes = span * jnp.expm1(_SHARES * jnp.log1p(1 - 1 / span))
    # The last map on the axis is the whole so far, which begins as the first step.
    blocks, structure = jax.tree.flatten(filled(step(first + jnp.append(nodes, 0))))
    rows = np.cumsum([0] + [block[..., 0].size for block in blocks])
    of_row = np.repeat(np.arange(len(blocks)), np.diff(rows))

    def unpacked(held: Array) -> Map:
        parts = zip(blocks, rows, rows[1:], strict=False)
        return jax.tree.unflatten(
            structure, [held[i:j].reshape(*x.shape[:2], -1) for x, i, j in parts]
        )

    def packed(maps: Map) -> Array:
        return jnp.concatenate([x.reshape(-1, _WIDTH) for x in jax.tree.leaves(maps)])

    lengths = 2.0 ** np.arange(_MOST_LEVELS)
    begins = (1 + (count - 1) % lengths) / span
    digits = (count - 1) // lengths % 2
    pieces = digits[:, None] * _weights(jnp, begins, jnp.minimum(lengths / span, 0.5))
    pieces = jnp.pad(pieces, ((0, 0), (0, 1)))

    def double(level: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        held, peaks = carry
        table = jnp.asarray(_tables())[levels - 1 - level.astype(int)]
        table += jnp.outer(pieces[level], jnp.arange(table.shape[1]) == 2 * _WIDTH - 1)
        here, ahead, ends = jnp.split(held @ table, [_WIDTH, 2 * _WIDTH], axis=1)
        return packed(composed(unpacked(here), unpacked(ahead))), jnp.maximum(peaks, abs(ends))

    carry = packed(jax.tree.unflatten(structure, blocks)), jnp.zeros((rows[-1], len(_ENDS)))
    if most_levels is None:
        held, peaks = lax.fori_loop(0, levels, double, carry)
    else:
        held, peaks = bounded_loop(double, carry, levels, most_levels)
    size, tail = jax.ops.segment_max(peaks, of_row, len(blocks)).reshape(-1, 2, 2).max(axis=2).T
    errors = jax.tree.unflatten(structure, tail / jnp.where(size == 0, 1, size))
    # Two vectors' covariance may cancel to mere rounding. Where it matters, a variance shows it.
    of_variances = [error for (i, j), error in errors.cov.items() if i == j]
    counted = [*errors.change.values(), *errors.mean.values(), *of_variances]
    return unpacked(held[:, -1:]), jnp.stack(counted).max()


def _weights(xp: ModuleType, at: Array, length: Array) -> Array:
    """Interpolate the maps of this length, which begin between 0 and 1 − length."""
    x = xp.clip(2 * xp.log1p(at) / xp.log1p(1 - length) - 1, -1, 1)
    return xp.cos(xp.outer(xp.arccos(x), np.arange(_NODES))) @ _COEFFICIENTS


@cache
def _tables() -> np.ndarray:
    """For each of the lengths 1/2, 1/4, …, one matrix that reads all that its level needs.

    Its columns give the maps at the next level's nodes, those one length later, and the first and
    last Chebyshev coefficients.
    """
    tables = np.zeros((_MOST_LEVELS, _WIDTH, 2 * _WIDTH + len(_ENDS)))
    tables[:, -1, _NODES], tables[:, :-1, 2 * _WIDTH :] = 1, _COEFFICIENTS[_ENDS].T
    for table, length in zip(tables, 0.5 ** np.arange(1, _MOST_LEVELS + 1), strict=True):
        nodes = np.expm1(_SHARES * np.log1p(1 - 2 * length))
        table[:-1, :_NODES] = _weights(np, nodes, length).T
        table[:-1, _WIDTH : _WIDTH + _NODES] = _weights(np, nodes + length, length).T
    return tables


# SECTION: Take the moments of a chain to many horizons: each segment in leaps, or else step by step.
#
# A segment ends at each horizon and each power of 2. Whether its leap can be trusted shows only once
# it is taken, so the loops have traced lengths, and a new horizon seldom compiles. Reverse mode
# cannot pass through such loops. A derivative therefore runs the segments again, in bounded ones.

MAX_HORIZON = 10**15
LONGEST_WALK = 2**24  # A longer segment whose leaps fail gives NaN.

_SHORTEST_LEAP = 512  # Fewer steps are quicker one by one.
_SEGMENTS_TO_COMPILE = 16  # A horizon under so many shortest leaps is not worth their compiling.
_CHUNK, _FEWEST_SEGMENTS = 64, 64
# A leap that fails is cut into shorter ones, over which its map changes less.
_CUTS, _MOST_PIECES, _SHORTEST_PIECE = 4, 64, 1024
# These are for the estimate of a leap's error, which is some ten times too high. Where the noise
# cancels, rounding alone grows as the root of the length, and no cut removes it.
_ROUGH, _ROUNDING, _LOST = 1e-10, 5e-14, 1e-5
# A leap is exact only relative to what goes into it. So it also fails if a moment falls this far,
# as after an overshoot. A moment that falls so far in each of the most pieces underflows anyway.
_STEEP_FALL, _LONGEST_FALL = 1e-6, 2**16


class ChainMoments(NamedTuple):
    mean: Blocks
    cov: Blocks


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
        return ChainMoments(*pushed(moments.mean, moments.cov, through))


class _Segment(NamedTuple):
    first: Array
    count: Array
    restarts: Array


class _Route(NamedTuple):
    """How a segment is taken."""

    pieces: Array  # the number of leaps, or 0 for step by step
    lost: Array


class _Attempt(NamedTuple):
    """A segment that was taken in so many leaps."""

    pieces: Array
    moments: ChainMoments
    error: Array
    falls: Array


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
        longest_walk: the length up to which a segment is stepped if its leaps fail.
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
    routes = _Route(np.zeros(segments.first.shape), np.zeros(segments.first.shape, bool))
    if limits.shortest_leap is not None:
        settings = segments, 1.0 * limits.longest_walk, limits.shortest_leap
        _, routes = _decided(lax.stop_gradient(chain), *settings)
    (numbers, structure), slopes = jax.tree.flatten(chain), jax.tree.leaves(tangents[0])
    moving = [k for k, slope in enumerate(slopes) if not isinstance(slope, SymbolicZero)]

    def run(*numbers: Array) -> ChainMoments:
        return _repeated(jax.tree.unflatten(structure, numbers), segments, wanted, routes, limits)

    point, direction = ([values[k] for k in moving] for values in (numbers, slopes))
    return jax.jvp(varying(run, numbers, moving), point, direction)


@partial(jax.jit, static_argnames="shortest_leap")
def _decided(
    chain: Chain, segments: _Segment, longest_walk: Array, shortest_leap: int | None
) -> tuple[ChainMoments, _Route]:
    """The moments after each segment, and the route that each took."""

    def untried(moments: ChainMoments, segment: _Segment) -> tuple[ChainMoments, _Route]:
        return moments, _Route(jnp.zeros(()), jnp.zeros((), bool))

    def take(moments: ChainMoments, segment: _Segment) -> tuple[ChainMoments, tuple]:
        leapt, route = untried(moments, segment)
        if shortest_leap is not None:
            tried = partial(_try_leaps, chain, longest_walk)
            leapt, route = lax.cond(segment.count < shortest_leap, untried, tried, moments, segment)
        walks = route.pieces == 0

        def chunk(j: Array, moments: ChainMoments) -> ChainMoments:
            scheduled = _scheduled(chain, segment, j * _CHUNK + np.arange(_CHUNK))

            def step(k: Array, moments: ChainMoments) -> ChainMoments:
                return _stepped(chain, moments, jax.tree.map(lambda x: x[k], scheduled))

            count = jnp.minimum(segment.count - j * _CHUNK, _CHUNK).astype(int)
            return lax.fori_loop(0, count, step, moments)

        chunks = jnp.where(walks, jnp.ceil(segment.count / _CHUNK), 0).astype(int)
        moments = lax.fori_loop(0, chunks, chunk, _chosen(walks, moments, leapt))
        moments = _finished(chain, moments, segment, route.lost)
        return moments, (moments, route)

    return lax.scan(take, chain.start(), segments)[1]


def _try_leaps(
    chain: Chain, longest_walk: Array, moments: ChainMoments, segment: _Segment
) -> tuple[ChainMoments, _Route]:
    """The moments after as few leaps as succeed, and the route that the segment should take."""
    finite = jnp.isfinite(_sizes(moments)).all()  # Nothing mends an overflow.
    tolerance = jnp.maximum(_ROUGH, _ROUNDING * jnp.sqrt(segment.count))

    def is_rough(attempt: _Attempt) -> Array:
        return finite & ~(attempt.error < tolerance)

    def needs_cutting(attempt: _Attempt) -> Array:
        pieces = _CUTS * attempt.pieces
        has_room = (pieces <= _MOST_PIECES) & (pieces * _SHORTEST_PIECE <= segment.count)
        return (pieces == 1) | (has_room & _in_any_member(is_rough(attempt) | attempt.falls))

    def take_piece(k: Array, attempt: _Attempt) -> _Attempt:
        whole, error = leap(chain.steps, *_piece(segment, k, attempt.pieces))
        later = chain.after(attempt.moments, whole)
        falls = (_sizes(later) < _STEEP_FALL * _sizes(attempt.moments)).any()
        return _Attempt(attempt.pieces, later, attempt.error + error, attempt.falls | falls)

    def begin(pieces: Array) -> _Attempt:
        return _Attempt(pieces, moments, jnp.zeros(()), jnp.zeros((), bool))

    def cut(attempt: _Attempt) -> _Attempt:
        pieces = _CUTS * attempt.pieces
        return lax.fori_loop(0, pieces.astype(int), take_piece, begin(pieces))

    # The first cut gives one piece. Beginning before it, the program holds only one leap.
    last = lax.while_loop(needs_cutting, cut, begin(jnp.ones(()) / _CUTS))
    fails = is_rough(last) | (last.falls & (segment.count <= _LONGEST_FALL))
    too_long = segment.count > longest_walk
    pieces = jnp.where(_in_any_member(fails) & ~too_long, 0, last.pieces)
    return last.moments, _Route(pieces, too_long & finite & ~(last.error < _LOST))


def _piece(segment: _Segment, k: Array, pieces: Array) -> tuple[Array, Array]:
    """The first time and the length of the k-th of so many pieces."""
    length = segment.count / pieces
    begin, end = jnp.floor(k * length), jnp.floor((k + 1) * length)
    return segment.first + begin, end - begin


@partial(jax.jit, static_argnames="limits")
def _repeated(
    chain: Chain, segments: _Segment, wanted: Array, routes: _Route, limits: _Limits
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

    def jump(pieces: Array, moments: ChainMoments, segment: _Segment) -> ChainMoments:
        def take_piece(k: Array, moments: ChainMoments) -> ChainMoments:
            whole, _ = leap(chain.steps, *_piece(segment, k, pieces), limits.levels)
            return chain.after(moments, whole)

        return bounded_loop(take_piece, moments, pieces, _MOST_PIECES)

    def take(moments: ChainMoments, inputs: tuple) -> tuple[ChainMoments, ChainMoments]:
        segment, route = inputs
        if limits.shortest_leap is None:
            moments = walk(moments, segment)
        else:
            leaps = partial(jump, route.pieces)
            moments = lax.cond(route.pieces == 0, walk, leaps, moments, segment)
        return (_finished(chain, moments, segment, route.lost),) * 2

    inputs = _picked((segments, routes), np.arange(limits.segments))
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
