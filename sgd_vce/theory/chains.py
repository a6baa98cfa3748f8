"""The mean and covariance of a linear chain at many horizons, in leaps or else step by step.

A step is an affine map with noise, x → x + E x + w, of a state that is a few named vectors of p
entries. A leap is the map of many steps, found in O(log) compositions. `evolve` is the entry.

A matrix is a dict of blocks, and a missing block is zero. A block has the shape (p, p, n); or
(p, 1, n) if it is a vector, or a diagonal matrix among diagonal ones; or (1, 1, n) if it is a
multiple of the identity. The last axis holds n maps, side by side, where they vectorise.
"""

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

from ..core import inputs
from ..core.arrays import Array, Number, PyTree, Tree, is_traced
from ..core.derivatives import fix_other_arguments, run_bounded_loop
from ..core.jax_internals import is_call_traced

Blocks = dict[tuple[str, str], Array]
MEAN = ""  # the name of a mean's only column

MAX_HORIZON = 10**15
LONGEST_WALK = 2**24  # A longer segment whose leaps fail gives NaN.

_NODES, _WIDTH = 15, 16  # With the map that is being made up, they fill two 512-bit vectors.
_ENDS = [0, 1, -2, -1]  # The Chebyshev coefficients that show a leap's size, and its error.
_MOST_LEVELS = 50
_ROOTS = chebpts1(_NODES)
_COEFFICIENTS = np.linalg.inv(chebvander(_ROOTS, _NODES - 1))
# The nodes are spread in log t, in which a power of t has no singularity.
_SHARES = (_ROOTS + 1) / 2

_SHORTEST_LEAP = 512  # Fewer steps are quicker one by one.
_SEGMENTS_TO_COMPILE = 16  # A horizon under so many shortest leaps is not worth their compiling.
_CHUNK = 64  # the steps whose schedules a walk computes at once
_FEWEST_SEGMENTS = 64
# A leap that fails is cut into shorter ones, over which its map changes less.
_CUTS, _MOST_PIECES, _SHORTEST_PIECE = 4, 64, 1024
# These are for the estimate of a leap's error, which is some ten times too high. Where the noise
# cancels, rounding alone grows as the root of the length, and no cut removes it.
_ROUGH, _ROUNDING, _LOST = 1e-10, 5e-14, 1e-5
# A leap is exact only relative to what goes into it. So it also fails if a moment falls this far,
# as after an overshoot. A moment that falls so far in each of the most pieces underflows anyway.
_STEEP_FALL, _LONGEST_FALL = 1e-6, 2**16


def read_times(name: str, value: Any, most: int = inputs.MAX_STEPS) -> np.ndarray:
    """One time or an array of times as whole numbers, which must be known before tracing."""
    if is_traced(value):
        raise ValueError(f"{name} is traced, but it sets a size; pass it as a static argument")
    times = np.asarray(inputs.as_numbers(name, value, 0, 1))
    bad = times[(times < 1) | (times > most) | (times % 1 != 0)]
    if bad.size:
        raise ValueError(f"{name} has {bad[0]:.17g}; give whole numbers from 1 to {most}")
    return times.astype(np.int64)


def check_reach(name: str, times: np.ndarray, smooth: bool) -> None:
    """Refuse a horizon that would have to be reached one step at a time, and is too far."""
    if not smooth and times.max() > inputs.MAX_STEPS:
        raise ValueError(
            f"{name} has {times.max()}, but with your own step size or error each step is taken "
            f"in turn; give at most {inputs.MAX_STEPS}, or use the built-in parts"
        )


# Maps


class Map(NamedTuple):
    """The map x → x + E x + w."""

    change: Blocks  # E. Were the identity added to it, a tiny step would lose its digits.
    mean: Blocks  # of w
    cov: Blocks  # of w, with the names of each block in alphabetical order


def push(mean: Blocks, cov: Blocks, through: Map) -> tuple[Blocks, Blocks]:
    """The moments after a map: (I + E) mean + mean of w, and (I + E) cov (I + E)ᵀ + cov of w."""
    change = through.change
    full = _transpose(cov) | cov
    half = add_matrices(full, _multiply(change, full))
    both = add_matrices(half, _multiply(half, _transpose(change)))
    upper = {(i, j): block for (i, j), block in both.items() if i < j}
    # The rounding that makes a variance unsymmetric would follow a recursion that can explode.
    upper |= {(i, j): _symmetrise(block) for (i, j), block in both.items() if i == j}
    return add_matrices(mean, _multiply(change, mean), through.mean), add_matrices(
        upper, through.cov
    )


def _compose(first: Map, second: Map) -> Map:
    """The map that applies `first` and then `second`."""
    change = add_matrices(first.change, second.change, _multiply(second.change, first.change))
    return Map(change, *push(first.mean, first.cov, second))


def _fill(step: Map) -> Map:
    """The map with zeros in the blocks that its powers will fill, so that a loop can carry it."""
    shapes, before = jax.eval_shape(lambda: step), None
    while shapes != before:
        shapes, before = jax.eval_shape(_compose, shapes, shapes), shapes
    return Map(*map(add_matrices, step, jax.tree.map(jnp.zeros_like, shapes)))


def add_matrices(*matrices: Blocks) -> Blocks:
    """The sum of the matrices."""
    result: Blocks = {}
    for matrix in matrices:
        for names, block in matrix.items():
            result[names] = _add_blocks(result[names], block) if names in result else block
    return result


def diagonal(block: Array) -> Array:
    """The diagonal of a covariance's block, as a vector."""
    return block if block.shape[1] == 1 else block.diagonal().T[:, None]


def _add_blocks(a: Array, b: Array) -> Array:
    """The sum of two blocks, of which one may be a multiple of the identity."""
    narrow, wide = sorted((a, b), key=lambda block: block.shape[1])
    if narrow.shape[1] != wide.shape[1]:
        narrow = narrow * np.eye(len(wide))[..., None]
    return narrow + wide


def _symmetrise(block: Array) -> Array:
    return block if block.shape[1] == 1 else (block + block.swapaxes(0, 1)) / 2


def _transpose(matrix: Blocks) -> Blocks:
    return {(j, i): x if x.shape[1] == 1 else x.swapaxes(0, 1) for (i, j), x in matrix.items()}


def _multiply(left: Blocks, right: Blocks) -> Blocks:
    terms = []
    for (i, j), a in left.items():
        for (inner, k), b in right.items():
            if inner == j:
                is_entrywise = a.shape[1] == 1 or len(b) == 1
                terms.append({(i, k): a * b if is_entrywise else jnp.einsum("ijn,jkn->ikn", a, b)})
    return add_matrices(*terms)


# Leaps
#
# Where a step is a smooth function of time, so is the map of L steps, of the time at which they
# begin. It is held at Chebyshev nodes, and the map of 2L steps is its interpolant at t, composed
# with that at t + L. The binary digits of the number of steps say which of those maps make up the
# whole. Lengths are shares of a span of 2^levels steps, so one table of weights serves every span.


def _leap(
    step: Callable[[jax.Array], Map], first: Array, count: Array, most_levels: int | None = None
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
    steps = _fill(step(jnp.append(nodes, 0) + first))

    # All the blocks are held as the rows of one matrix, so one product interpolates them.
    blocks, structure = jax.tree.flatten(steps)
    rows = np.cumsum([0] + [block[..., 0].size for block in blocks])
    block_of_row = np.repeat(np.arange(len(blocks)), np.diff(rows))

    def pack(maps: Map) -> jax.Array:
        return jnp.concatenate([x.reshape(-1, _WIDTH) for x in jax.tree.leaves(maps)])

    def unpack(held: Array) -> Map:
        parts = zip(blocks, rows, rows[1:], strict=False)
        leaves = [held[begin:end].reshape(*block.shape[:2], -1) for block, begin, end in parts]
        return jax.tree.unflatten(structure, leaves)

    # Each binary digit of count − 1 adds a map of its length, where the lower digits have ended.
    lengths = 2.0 ** np.arange(_MOST_LEVELS)
    begins = (1 + (count - 1) % lengths) / span
    digits = (count - 1) // lengths % 2
    pieces = digits[:, None] * _interpolation_weights(jnp, begins, jnp.minimum(lengths / span, 0.5))
    pieces = jnp.pad(pieces, ((0, 0), (0, 1)))

    def double(level: Array, carry: tuple) -> tuple:
        """Go from maps of one length to those of twice it, and add this digit's to the whole."""
        held, peaks = carry
        table = jnp.asarray(_build_tables())[levels - 1 - level.astype(int)]
        table += jnp.outer(pieces[level], jnp.arange(table.shape[1]) == 2 * _WIDTH - 1)
        here, ahead, ends = jnp.split(held @ table, [_WIDTH, 2 * _WIDTH], axis=1)
        return pack(_compose(unpack(here), unpack(ahead))), jnp.maximum(peaks, abs(ends))

    carry = pack(steps), jnp.zeros((rows[-1], len(_ENDS)))
    if most_levels is None:
        held, peaks = lax.fori_loop(0, levels, double, carry)
    else:
        held, peaks = run_bounded_loop(double, carry, levels, most_levels)

    # A block's error is the size of its last two coefficients, relative to its first two.
    by_block = jax.ops.segment_max(peaks, block_of_row, len(blocks))
    size, tail = by_block.reshape(-1, 2, 2).max(axis=2).T
    errors = jax.tree.unflatten(structure, tail / jnp.where(size == 0, 1, size))
    # Two vectors' covariance may cancel to mere rounding. Where it matters, a variance shows it.
    of_variances = [error for (i, j), error in errors.cov.items() if i == j]
    counted = [*errors.change.values(), *errors.mean.values(), *of_variances]
    return unpack(held[:, -1:]), jnp.stack(counted).max()


def _interpolation_weights(xp: ModuleType, at: Array, length: Number) -> Array:
    """The weights that interpolate maps of this length, which begin from 0 to 1 − length."""
    x = xp.clip(2 * xp.log1p(at) / xp.log1p(1 - length) - 1, -1, 1)
    return xp.cos(xp.outer(xp.arccos(x), np.arange(_NODES))) @ _COEFFICIENTS


@cache
def _build_tables() -> np.ndarray:
    """For each of the lengths 1/2, 1/4, …, one matrix that reads all that its level needs.

    Its columns give the maps at the next level's nodes, those one length later, and the first and
    last Chebyshev coefficients.
    """
    tables = np.zeros((_MOST_LEVELS, _WIDTH, 2 * _WIDTH + len(_ENDS)))
    tables[:, -1, _NODES] = 1  # The whole so far passes through.
    tables[:, :-1, 2 * _WIDTH :] = _COEFFICIENTS[_ENDS].T
    for table, length in zip(tables, 0.5 ** np.arange(1, _MOST_LEVELS + 1), strict=True):
        nodes = np.expm1(_SHARES * np.log1p(1 - 2 * length))
        table[:-1, :_NODES] = _interpolation_weights(np, nodes, length).T
        table[:-1, _WIDTH : _WIDTH + _NODES] = _interpolation_weights(np, nodes + length, length).T
    return tables


# Segments
#
# A segment ends at each horizon and each power of 2. Whether its leap is accurate shows only once
# it is taken, so the loops have traced lengths, and a new horizon seldom compiles. Reverse mode
# cannot pass through such loops. A derivative therefore runs the segments again, in bounded ones.


class ChainMoments(NamedTuple):
    """The mean and the covariance of a chain's state."""

    mean: Blocks
    cov: Blocks


class Chain(eqx.Module):
    """The chain x_{t+1} = x_t + E_t x_t + w_t, with independent w_t."""

    @abstractmethod
    def start(self) -> ChainMoments:
        """The first moments, with every block that the steps will fill."""

    @abstractmethod
    def schedule(self, t: jax.Array) -> PyTree:
        """All that the step from t to t + 1 takes from t. It is computed for many times at once."""

    @abstractmethod
    def step(self, scheduled: PyTree) -> Map:
        """The maps of some steps, from their schedules on a last axis."""

    def steps(self, times: jax.Array) -> Map:
        """The maps from each of the times to the next."""
        return self.step(jax.vmap(self.schedule, out_axes=-1)(times))

    def restart(self, moments: ChainMoments) -> ChainMoments:
        """The moments that the chain goes on from at `evolve`'s time `restart`."""
        return moments

    def advance(self, moments: ChainMoments, through: Map) -> ChainMoments:
        """The moments after a map."""
        return ChainMoments(*push(moments.mean, moments.cov, through))


class _Segment(NamedTuple):
    """The steps from the time `first` to `first + length`."""

    first: Array
    length: Array
    restarts: Array  # whether the chain restarts at its end


class _Route(NamedTuple):
    """How a segment is taken."""

    pieces: Array  # the number of leaps, or 0 for step by step
    lost: Array  # whether its leaps fail and it is too long to walk


class _Attempt(NamedTuple):
    """A segment that was taken in so many leaps."""

    pieces: Array
    moments: ChainMoments
    error: Array
    falls: Array  # whether a moment fell steeply in one of them


class _Limits(NamedTuple):
    """The sizes that a compiled program is made for."""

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
        restart: the time at which `chain.restart` is applied, if any.
        shortest_leap: the length from which a leap is quicker than the steps.
        longest_walk: the length up to which a segment is stepped if its leaps fail.
    """
    limits, segments, wanted = _plan(
        tuple(times.tolist()), smooth, start, restart, shortest_leap, longest_walk
    )
    run = _evolve if is_call_traced() else _evolve.fun  # It saves flattening the chain.
    return run(limits, chain, segments, wanted)


@lru_cache(maxsize=16)
def _plan(
    times: tuple, smooth: bool, start: int, restart: int, shortest_leap: int, longest_walk: int
) -> tuple[_Limits, _Segment, np.ndarray]:
    """The limits, the segments, and the index of the segment that ends at each of the times."""
    end = max(times)
    leaps = smooth and end > _SEGMENTS_TO_COMPILE * shortest_leap
    powers = range(shortest_leap.bit_length() - 1, end.bit_length() if leaps else 0)
    cuts = np.array([restart, *(2**k for k in powers)], np.int64)
    last = np.union1d(times, cuts[(cuts > start) & (cuts < end)])

    # Empty segments bring the count to one that is likely to be compiled already.
    count = len(last)
    padded_count = max(2 ** (count - 1).bit_length(), _FEWEST_SEGMENTS if leaps else 0)
    last = np.pad(last, (0, padded_count - count), "edge")
    first = np.concatenate([[start], last[:-1]])
    segments = _Segment(first * 1.0, (last - first) * 1.0, (last == restart) & (last > first))

    longest = int(segments.length.max())
    if leaps:
        levels = (longest - 1).bit_length()
        limits = _Limits(shortest_leap, min(longest, longest_walk), levels, count)
    else:
        limits = _Limits(None, longest, 0, count)
    return limits, segments, np.searchsorted(last, times)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _evolve(limits: _Limits, chain: Chain, segments: _Segment, wanted: Array) -> ChainMoments:
    rows, _ = _find_routes(chain, segments, 1.0 * limits.longest_walk, limits.shortest_leap)
    return _pick(rows, wanted)


@partial(_evolve.defjvp, symbolic_zeros=True)
def _differentiate(limits: _Limits, primals: tuple, tangents: tuple) -> tuple:
    """The moments and their tangents, along the routes that the values alone decide."""
    chain, segments, wanted = primals
    if limits.shortest_leap is None:
        routes = _Route(np.zeros(segments.first.shape), np.zeros(segments.first.shape, bool))
    else:
        fixed = lax.stop_gradient(chain)
        _, routes = _find_routes(fixed, segments, 1.0 * limits.longest_walk, limits.shortest_leap)
    numbers, structure = jax.tree.flatten(chain)
    slopes = jax.tree.leaves(tangents[0])
    moving = [k for k, slope in enumerate(slopes) if not isinstance(slope, SymbolicZero)]

    def run(*numbers: Array) -> ChainMoments:
        return _follow_routes(
            jax.tree.unflatten(structure, numbers), segments, wanted, routes, limits
        )

    point = [numbers[k] for k in moving]
    direction = [slopes[k] for k in moving]
    return jax.jvp(fix_other_arguments(run, numbers, moving), point, direction)


@partial(jax.jit, static_argnames="shortest_leap")
def _find_routes(
    chain: Chain, segments: _Segment, longest_walk: Array, shortest_leap: int | None
) -> tuple[ChainMoments, _Route]:
    """The moments after each segment, and the route that each took."""

    def skip_leaps(moments: ChainMoments, segment: _Segment) -> tuple[ChainMoments, _Route]:
        return moments, _Route(jnp.zeros(()), jnp.zeros((), bool))

    def take(moments: ChainMoments, segment: _Segment) -> tuple[ChainMoments, tuple]:
        if shortest_leap is None:
            leapt, route = skip_leaps(moments, segment)
        else:
            try_leaps = partial(_try_leaps, chain, longest_walk)
            is_short = segment.length < shortest_leap
            leapt, route = lax.cond(is_short, skip_leaps, try_leaps, moments, segment)
        walks = route.pieces == 0

        def take_chunk(j: Array, moments: ChainMoments) -> ChainMoments:
            scheduled = _schedule_steps(chain, segment, j * _CHUNK + np.arange(_CHUNK))

            def step(k: Array, moments: ChainMoments) -> ChainMoments:
                return _take_step(chain, moments, jax.tree.map(lambda x: x[k], scheduled))

            count = jnp.minimum(segment.length - j * _CHUNK, _CHUNK).astype(int)
            return lax.fori_loop(0, count, step, moments)

        chunks = jnp.where(walks, jnp.ceil(segment.length / _CHUNK), 0).astype(int)
        moments = lax.fori_loop(0, chunks, take_chunk, choose(walks, moments, leapt))
        moments = _finish_segment(chain, moments, segment, route.lost)
        return moments, (moments, route)

    return lax.scan(take, chain.start(), segments)[1]


def _try_leaps(
    chain: Chain, longest_walk: Array, moments: ChainMoments, segment: _Segment
) -> tuple[ChainMoments, _Route]:
    """The moments after as few leaps as succeed, and the route that the segment should take."""
    finite = jnp.isfinite(_mean_squares(moments)).all()  # Nothing mends an overflow.
    tolerance = jnp.maximum(_ROUGH, _ROUNDING * jnp.sqrt(segment.length))

    def is_rough(attempt: _Attempt) -> Array:
        return finite & ~(attempt.error < tolerance)

    def needs_cutting(attempt: _Attempt) -> Array:
        pieces = _CUTS * attempt.pieces
        has_room = (pieces <= _MOST_PIECES) & (pieces * _SHORTEST_PIECE <= segment.length)
        fails = _is_set_in_any(is_rough(attempt) | attempt.falls)
        return (pieces == 1) | (has_room & fails)

    def take_piece(k: Array, attempt: _Attempt) -> _Attempt:
        whole, error = _leap(chain.steps, *_locate_piece(segment, k, attempt.pieces))
        later = chain.advance(attempt.moments, whole)
        falls = (_mean_squares(later) < _STEEP_FALL * _mean_squares(attempt.moments)).any()
        return _Attempt(attempt.pieces, later, attempt.error + error, attempt.falls | falls)

    def begin(pieces: Array) -> _Attempt:
        return _Attempt(pieces, moments, jnp.zeros(()), jnp.zeros((), bool))

    def cut(attempt: _Attempt) -> _Attempt:
        pieces = _CUTS * attempt.pieces
        return lax.fori_loop(0, pieces.astype(int), take_piece, begin(pieces))

    # The first cut gives one piece. Beginning before it, the program holds only one leap.
    last = lax.while_loop(needs_cutting, cut, begin(jnp.ones(()) / _CUTS))
    fails = is_rough(last) | (last.falls & (segment.length <= _LONGEST_FALL))
    too_long = segment.length > longest_walk
    # A segment whose leaps fail is walked. If it is too long, it keeps them, or becomes NaN.
    pieces = jnp.where(_is_set_in_any(fails) & ~too_long, 0, last.pieces)
    return last.moments, _Route(pieces, too_long & finite & ~(last.error < _LOST))


def _locate_piece(segment: _Segment, k: Array, pieces: Array) -> tuple[Array, Array]:
    """The first time and the length of the k-th of so many pieces."""
    length = segment.length / pieces
    begin, end = jnp.floor(k * length), jnp.floor((k + 1) * length)
    return segment.first + begin, end - begin


@partial(jax.jit, static_argnames="limits")
def _follow_routes(
    chain: Chain, segments: _Segment, wanted: Array, routes: _Route, limits: _Limits
) -> ChainMoments:
    """The moments along known routes, in loops that reverse mode can pass through."""

    def jump(pieces: Array, moments: ChainMoments, segment: _Segment) -> ChainMoments:
        def take_piece(k: Array, moments: ChainMoments) -> ChainMoments:
            whole, _ = _leap(chain.steps, *_locate_piece(segment, k, pieces), limits.levels)
            return chain.advance(moments, whole)

        return run_bounded_loop(take_piece, moments, pieces, _MOST_PIECES)

    walk = partial(_walk, chain, limits)

    def take(moments: ChainMoments, row: tuple) -> tuple[ChainMoments, ChainMoments]:
        segment, route = row
        if limits.shortest_leap is None:
            moments = walk(moments, segment)
        else:
            leaps = partial(jump, route.pieces)
            moments = lax.cond(route.pieces == 0, walk, leaps, moments, segment)
        moments = _finish_segment(chain, moments, segment, route.lost)
        return moments, moments

    nonempty = _pick((segments, routes), np.arange(limits.segments))
    _, rows = lax.scan(jax.checkpoint(take, prevent_cse=False), chain.start(), nonempty)
    return _pick(rows, wanted)


def _walk(chain: Chain, limits: _Limits, moments: ChainMoments, segment: _Segment) -> ChainMoments:
    """The moments after each step of a segment in turn. Reverse mode stores O(√T) states."""
    longest = max(limits.longest_walk, 1)
    if limits.shortest_leap is None:
        chunk = ceil(longest**0.5)
        width = ceil(longest / chunk)
    else:  # Beside leaps most walks are short, and a third level of loops skips the rest quickly.
        chunk = _CHUNK
        width = ceil((longest / chunk) ** 0.5)

    def step(moments: ChainMoments, row: tuple) -> tuple[ChainMoments, None]:
        k, scheduled = row
        return choose(k < segment.length, _take_step(chain, moments, scheduled), moments), None

    def take_chunks(i: Array | int, moments: ChainMoments) -> ChainMoments:
        def take_chunk(j: Array, moments: ChainMoments) -> ChainMoments:
            k = (i * width + j) * 1.0 * chunk + np.arange(chunk)
            return lax.scan(step, moments, (k, _schedule_steps(chain, segment, k)))[0]

        return run_bounded_loop(take_chunk, moments, segment.length / chunk - i * width, width)

    if limits.shortest_leap is None:
        return take_chunks(0, moments)
    return run_bounded_loop(take_chunks, moments, segment.length / (chunk * width), width)


@jax.jit
def _pick(rows: Tree, wanted: Array) -> Tree:
    return jax.tree.map(lambda x: x[wanted], rows)


def _schedule_steps(chain: Chain, segment: _Segment, k: Array) -> PyTree:
    """The schedules of the segment's steps k. A step past its end gets the last valid time."""
    times = jnp.add(segment.first, jnp.minimum(k, segment.length - 1))
    return jax.vmap(chain.schedule)(times)


def _take_step(chain: Chain, moments: ChainMoments, scheduled: PyTree) -> ChainMoments:
    return chain.advance(moments, chain.step(jax.tree.map(lambda x: x[..., None], scheduled)))


def _finish_segment(
    chain: Chain, moments: ChainMoments, segment: _Segment, lost: Array
) -> ChainMoments:
    """The moments at a segment's end: restarted if that is due, and NaN if they are lost."""
    moments = choose(segment.restarts, chain.restart(moments), moments)
    return jax.tree.map(lambda x: x * jnp.where(lost, jnp.nan, 1), moments)


def _mean_squares(moments: ChainMoments) -> Array:
    """The mean square of each vector."""
    names = (i for i, column in moments.mean if column == MEAN)
    mean, cov = moments
    return jnp.stack([(mean[i, MEAN] ** 2).sum() + diagonal(cov[i, i]).sum() for i in names])


def choose(condition: Array, first: Tree, second: Tree) -> Tree:
    """The first tree if the condition holds, and else the second."""
    return jax.tree.map(partial(jnp.where, condition), first, second)


@custom_vmap
def _is_set_in_any(flag: Array) -> Array:
    """The flag, or under `vmap` whether any member has it."""
    # All members then take one branch. Otherwise they would all pay for both.
    return flag


@_is_set_in_any.def_vmap
def _reduce_members(size: int, batched: Any, flags: Array) -> tuple[Array, bool]:
    return _is_set_in_any(flags.any(axis=0)), False
