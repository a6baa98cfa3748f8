"""Run the tiles in turn in one JAX program, which `jit`, `vmap` and `grad` pass through.

Where a path or a statistic of it jumps, the mean of the paths' derivatives is not the derivative of
their mean. So the step and the user's statistics are probed for jumps, along many short lines.
"""

import warnings
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..codegen.launch import KernelWarning
from ..core.arrays import Array, Number, PyTree, cast, copy_with, is_traced, use_precision
from ..core.derivatives import Jumps, call_differentiably, find_jump, may_jump, spoil_slope
from ..core.functions import find_codes
from ..core.jax_internals import explain_mesh_errors
from ..core.sums import Sum
from ..model.starts import RandomStart
from ..statistics.moments import Moments, map_moments
from ..statistics.statistic import Step
from . import loop, step
from .backends import choose_for_trace
from .loop import Backend, Choice
from .plan import Plan, count_fitting_paths
from .random import QuadStream
from .results import Log, Record, SaveAt, observe_path
from .runner import cut_tile
from .scan import Scan
from .segments import count_segments
from .state import Dynamics, Iterate, Paths, count_paths

_LINES = 512  # along which a probe looks for a jump
_SHORTEST_LINE = 1e-4  # as a share of the longest
_GRAIN = 16  # A change over fewer roundings of θ than this is no sign of a jump.
_SLIDE_TIME = 3  # The probe of the step lets the paths spread out until then.

_REFUSAL = (
    "{} jumps as θ moves, so the paths' derivatives miss a part of the slope; smooth it, or take a "
    "finite difference with the same key"
)
_REVERSE_MODE = "this derivative needs reverse mode, which the kernel cannot run"


@explain_mesh_errors()
def run_traced(
    dynamics: Dynamics, plan: Plan, paths: Paths | range, start: int
) -> tuple[Paths, Log, Choice]:
    """Return the paths at the last save time, the log of this one cell, and the back end that ran.

    A range stands for the first paths at t = 1.
    """
    save_at = plan.save_at
    scan = Scan(plan.placement.accelerated)
    choice = choose_for_trace(dynamics, plan)
    has_returned = False

    def on_reverse() -> None:
        nonlocal choice
        if isinstance(choice.backend, Scan):
            return
        choice = Choice(scan, _REVERSE_MODE)
        if has_returned:  # The run, which an inner `jit` has made, names the kernel already.
            message = f"{_REVERSE_MODE}, so the slower scan runs in its place"
            warnings.warn(message, KernelWarning, stacklevel=2)

    segments = count_segments(dynamics.statistics, start, save_at.times, int(save_at.burn_in))
    # Reverse mode may trace its form after this call has returned.
    run = use_precision(dynamics.dtype)(
        partial(_run_tiles, count=count_paths(paths), size=plan.layout.paths, room=plan.room)
    )
    final, log = call_differentiably(
        partial(run, choice.backend, segments=None),
        partial(run, scan, segments=segments),
        dynamics,
        save_at,
        None if isinstance(paths, range) else paths,
        np.uint32(start),
        on_reverse=on_reverse,
        jumps=_describe_jumps(dynamics, plan),
    )
    has_returned = True
    log = log._replace(record=_mark_jumping_results(dynamics, save_at, final, log.record))
    return final, jax.tree.map(lambda x: x[None], log), choice


@partial(jax.jit, static_argnames=("count", "size", "room", "segments"))
def _run_tiles(
    backend: Backend,
    dynamics: Dynamics,
    save_at: SaveAt,
    paths: Paths | None,
    start: jax.Array,
    *,
    count: int,
    size: int,
    room: int,
    segments: int | None,
) -> tuple[Paths, Log]:
    """Run `count` paths in tiles of `size`. Given the count of `segments`, it is reversible."""
    if paths is None:
        paths = loop.start_paths(dynamics, jnp.arange(count, dtype="u4"), save_at.burn_in, room)

    def run_tile(merged: Record, first: Array) -> tuple[Record, PyTree]:
        some = cut_tile(paths, first, size)
        real = jnp.minimum(count - first, size).astype(jnp.int32)
        log = loop.make_blank_log(dynamics, save_at, some)
        tile = loop.Tile(some, real, t=start, saved=jnp.int32(0), log=log)
        if segments is None:
            tile = loop.run_until(dynamics, backend, save_at, tile, save_at.times[-1])
        else:
            assert isinstance(backend, Scan)
            tile = loop.run_reversibly(dynamics, backend, save_at, tile, segments)
        record, trajectories = tile.log
        merged = merged.merge(first.astype(dynamics.dtype), record, real.astype(dynamics.dtype))
        return merged, (tile.paths, trajectories)

    def join(tiles: Array, count: int) -> Array:
        """Return the first `count` paths of the tiles, which lie along the first axis."""
        side_by_side = jnp.moveaxis(tiles, 0, -2)
        return lax.collapse(side_by_side, side_by_side.ndim - 2)[..., :count]

    empty = loop.make_blank_log(dynamics, save_at, paths).record
    record, (tiles, trajectories) = lax.scan(run_tile, empty, jnp.arange(0, count, size))
    log = Log(record, join(trajectories, save_at.trajectories))
    return jax.tree.map(partial(join, count=count), tiles), log


# Jumps in the step


def _describe_jumps(dynamics: Dynamics, plan: Plan) -> Jumps:
    """Return what built-in parts know of their jumps, and a probe for a user's code."""
    oracle = dynamics.oracle
    if oracle.jumping_part is not None:
        return Jumps(_REFUSAL.format(f"the gradient of {oracle.jumping_part}"), in_state=True)
    refusal = _REFUSAL.format("your gradient, noise, error, method or projection")
    jumps = Jumps(refusal, known=oracle.list_jumping_numbers())
    if not may_jump((oracle, dynamics.method, dynamics.project, dynamics.theta1)):
        return jumps
    paths = min(_LINES, count_fitting_paths(plan.footprint, plan.placement))
    return jumps._replace(probe=_probe_step, paths=paths, dtype=dynamics.dtype)


def _probe_step(dynamics: Dynamics, *others: PyTree) -> tuple[Array, Array]:
    """Return a few steps of each path from a point on its line, and each line's grain.

    The run's other arguments are ignored. The last one says how far along its line each point is.
    """
    shares = others[-1]
    # A derivative may trace this after the run's call has returned.
    with use_precision(dynamics.dtype):
        scales = np.geomspace(1, _SHORTEST_LINE, len(shares)).astype(shares.dtype)
        results, sizes = _take_probe_steps(copy_with(dynamics, statistics=()), shares, scales)
        first = _SLIDE_TIME - 1
        return jnp.hstack(results[first:]), _find_grain(dynamics, scales * sizes[first])


def _take_probe_steps(dynamics: Dynamics, shares: Array, scales: Array) -> tuple[Any, Array]:
    """Return each path's move and b in each of steps 1 to 7, and its distance from θ* before it."""
    index = jnp.arange(len(shares), dtype="u4")
    streams = [QuadStream(dynamics.key, jnp.uint32(quad), index) for quad in range(2)]
    draws = [draw for stream in streams for draw in dynamics.draws(stream)]
    paths = loop.start_paths(dynamics, index, jnp.uint32(0), dynamics.room_for(len(draws)))
    step_paths = jax.vmap(partial(step.update_iterate, dynamics.rule), (None, -1, -1), -1)

    def step_once(before: Iterate, t_and_draw: tuple) -> tuple[Iterate, tuple]:
        t, draw = t_and_draw
        on_line = _slide_along_lines(dynamics, before, shares, scales)
        start = jax.tree.map(partial(jnp.where, t == _SLIDE_TIME), on_line, before)
        after = step_paths(t, start, draw)
        # With what the sums have lost, the move has all its digits.
        move = jax.tree.map(jnp.subtract, after.deviation, start.deviation)
        results = jnp.concatenate([move.value + move.lost, after.oracle.b]).T
        return after, (results, jnp.abs(before.deviation.value).max(axis=0))

    times = jnp.arange(1, len(draws), dtype=shares.dtype)
    later_draws = jax.tree.map(lambda *x: jnp.stack(x), *draws[1:])  # The start took the first.
    return lax.scan(step_once, paths.iterate, (times, later_draws))[1]


def _slide_along_lines(
    dynamics: Dynamics, iterate: Iterate, shares: Array, scales: Array
) -> Iterate:
    """Move each path's θ, and its ν if it has one, to a point on a line past the solution."""

    def slide(x: Array) -> Array:
        # The line runs from the path's own value to the opposite of its neighbour's.
        return scales[None] * ((1 - shares)[None] * x - shares[None] * jnp.roll(x, 1, axis=-1))

    iterate = iterate._replace(deviation=jax.tree.map(slide, iterate.deviation))
    if not dynamics.oracle.tracks_nuisance:
        return iterate
    z = jax.tree.map(slide, iterate.oracle.error)
    return iterate._replace(oracle=iterate.oracle._replace(error=z))


def _find_grain(dynamics: Dynamics, lengths: Array) -> Array:
    """Return the rounding of θ, as a share of each line's length."""
    eps = jnp.finfo(dynamics.dtype).eps
    blur = jnp.maximum(dynamics.blur, eps * jnp.abs(dynamics.minimizer)).max()
    return _GRAIN * (eps + blur / jnp.maximum(lengths, 1e-30))


# Jumps in a user's statistic


def _mark_jumping_results(
    dynamics: Dynamics, save_at: SaveAt, paths: Paths, record: Record
) -> Record:
    """Return the record, with a NaN derivative for each result of a user's that jumps."""
    moments = list(record.moments)
    for k, statistic in enumerate(dynamics.statistics):
        if not may_jump(statistic):
            continue
        with use_precision(dynamics.dtype):
            flags = _find_jumping_results(k, *lax.stop_gradient((dynamics, save_at, paths)))
            # Whatever moves the paths, or the statistic's own numbers, moves a jump too.
            held = [
                x for code in find_codes(statistic) for trace in code.traces for x in trace.held
            ]
            causes = jax.tree.leaves((record.moments[0], statistic, list(filter(is_traced, held))))
            cause = sum(x.sum() for x in filter(eqx.is_inexact_array, causes))
            moments[k] = map_moments(partial(_drop_slope, cause), moments[k], flags)
    return record._replace(moments=tuple(moments))


def _drop_slope(cause: Number, moments: Moments, jumps: Array) -> Moments:
    """Make the moments' derivative NaN where it `jumps`, for anything that moves the `cause`."""
    return jax.tree.map(lambda x: spoil_slope(x, jnp.where(jumps, cause, 0)), moments)


@partial(jax.jit, static_argnums=0)
def _find_jumping_results(k: int, dynamics: Dynamics, save_at: SaveAt, paths: Paths) -> PyTree:
    """Return, for each array that statistic k measures, whether it jumps on some line."""
    dtype = dynamics.dtype
    # Half the lines join two paths at the horizon. The others cross θ* at earlier times.
    is_real = np.arange(_LINES) % 2 == 0
    horizon = save_at.times[-1]
    earlier = horizon.astype(dtype) ** np.random.default_rng(0).uniform(size=_LINES).astype(dtype)
    times = jnp.where(is_real, horizon, jnp.ceil(earlier).astype(horizon.dtype))
    averaged = (jnp.maximum(times, save_at.burn_in + 1) - save_at.burn_in).astype(dtype)
    starts, ends = (_make_line_ends(dynamics, paths, is_real, averaged, side) for side in (0, 1))
    noises = np.random.default_rng(2).normal(size=(dynamics.p + dynamics.oracle.q, _LINES))

    def measure_lines(shares: Array) -> PyTree:
        measure = jax.vmap(partial(_measure_on_line, k, dynamics, save_at), -1)
        return measure(shares, starts, ends, times, jnp.asarray(noises.astype(dtype)))

    gaps = jnp.abs(starts.deviation_sum.value - ends.deviation_sum.value).max(axis=0)
    grain = _find_grain(dynamics, gaps / averaged)
    structure: Any = jax.tree.structure(jax.eval_shape(measure_lines, grain))

    def has_jump(leaf: int) -> Array:
        return find_jump(lambda x: jax.tree.leaves(measure_lines(x))[leaf][:, None], grain)[0]

    return structure.unflatten(map(has_jump, range(structure.num_leaves)))


def _make_line_ends(
    dynamics: Dynamics, paths: Paths, is_real: Array, averaged: Array, side: int
) -> Paths:
    """Return end 0 or 1 of each line: one of the paths, or one that is moved to a made-up θ."""
    ends = jax.tree.map(lambda x: x[..., (np.arange(_LINES) // 2 + side) % x.shape[-1]], paths)

    # The made-up points lie at many distances from θ*, up to as far as the paths have been.
    start = 0 if isinstance(dynamics.theta1, RandomStart) else dynamics.theta1 - dynamics.minimizer
    reach = jnp.maximum(jnp.sqrt(paths.peak.max()), jnp.abs(start).max())
    directions = np.random.default_rng(side).normal(size=(dynamics.p, _LINES))
    made_up = reach * (directions * np.geomspace(1, _SHORTEST_LINE, _LINES)).astype(dynamics.dtype)

    deviation = jnp.where(is_real[None], ends.iterate.deviation.value, made_up)
    total = jnp.where(is_real[None], ends.deviation_sum.value, made_up * averaged[None])
    iterate = ends.iterate._replace(deviation=Sum.from_value(deviation))
    return ends._replace(iterate=iterate, deviation_sum=Sum.from_value(total))


def _measure_on_line(
    k: int,
    dynamics: Dynamics,
    save_at: SaveAt,
    share: Array,
    start: Paths,
    end: Paths,
    t: jax.Array,
    noise: jax.Array,
) -> PyTree:
    """Return statistic k's arrays, flattened, at this share of the way from one path to another."""
    statistic, p, dtype = dynamics.statistics[k], dynamics.p, dynamics.dtype

    def mix(a: Array, b: Array) -> Array:
        return a + share * (b - a) if eqx.is_inexact_array(a) else a

    def to_arrays(online: PyTree) -> PyTree:
        return cast(jax.tree.map(jnp.asarray, online), dtype)

    path = jax.tree.map(mix, start, end)
    seen = observe_path(path, dynamics.rule.minimizer, t, save_at.burn_in)
    theta = seen.minimizer + seen.deviation
    # One update from the start shows a jump that would be lost in a long sum.
    fresh = to_arrays(statistic.init(theta))
    fresh = to_arrays(statistic.update(fresh, Step(seen.t, theta, noise[:p], noise[p:], seen.b)))
    both = (statistic.measure(online, seen) for online in (path.iterate.online_stats[k], fresh))
    return jax.tree.map(lambda a, b: jnp.hstack([jnp.ravel(a), jnp.ravel(b)]).astype(dtype), *both)
