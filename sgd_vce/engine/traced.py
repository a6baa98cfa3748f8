"""TODO"""

import warnings
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..codegen.launch import KernelWarning
from ..core.arrays import Array, PyTree, cast, copy_with, is_traced, precision
from ..core.derivatives import Jumps, differentiable, find_jump, may_jump, without_slope
from ..core.functions import codes_of
from ..core.jax_internals import naming_mesh_remedies
from ..core.sums import Sum
from ..model.starts import RandomStart
from ..statistics.moments import Moments, map_moments
from ..statistics.statistic import Statistic, Step
from . import loop, step
from .backend import Choice
from .first_use import choose_for_trace
from .loop import start_paths
from .plan import Plan, count_fitting_paths
from .random import BlockStream
from .results import Log, Record, SaveAt, see_path
from .runner import cut_tile
from .scan import Scan
from .segments import count_segments
from .state import Backend, Dynamics, Iterate, Paths, count_paths

# SECTION: Where a path, or a statistic of it, jumps. Its derivative then is not that of the mean.

_PATHS, _SMALLEST_SCALE, _GRAIN = 512, 1e-4, 16
_REFUSAL = (
    "{} jumps as θ moves, so the paths' derivatives miss a part of the slope; smooth it, or take a "
    "finite difference with the same key"
)


def describe_jumps(dynamics: Dynamics, plan: Plan) -> Jumps:
    """What built-in parts know of their jumps, and a probe for a user's code."""
    oracle = dynamics.oracle
    if oracle.jumping_part is not None:
        return Jumps(_REFUSAL.format(f"the gradient of {oracle.jumping_part}"), in_state=True)
    refusal = _REFUSAL.format("your gradient, noise, error, method or projection")
    jumps = Jumps(refusal, known=oracle.list_jumping_numbers())
    if not may_jump((oracle, dynamics.method, dynamics.project, dynamics.theta1)):
        return jumps
    paths = min(_PATHS, count_fitting_paths(plan.footprint, plan.placement))
    return jumps._replace(probe=_probe, paths=paths, dtype=dynamics.dtype)


def _probe(dynamics: Dynamics, *others: PyTree) -> tuple[Array, Array]:
    """A derivative may trace it after the run's call has returned."""
    with precision(dynamics.dtype):
        return _probe_step(dynamics, shift=others[-1])


def _probe_step(dynamics: Dynamics, shift: Array) -> tuple[Array, Array]:
    """Each path's steps 3 to 7, from a point on a line past θ*. The lines have many lengths."""
    dynamics, index = copy_with(dynamics, statistics=()), jnp.arange(len(shift), dtype="u4")
    blocks = (BlockStream(dynamics.key, jnp.uint32(block), index) for block in range(2))
    draws = [draw for stream in blocks for draw in dynamics.oracle.draws(stream)]
    iterate = start_paths(dynamics, index, jnp.uint32(0), dynamics.room_for(len(draws))).iterate
    following = jax.vmap(partial(step.following, dynamics), (None, -1, -1), -1)
    scales = np.geomspace(1, _SMALLEST_SCALE, len(shift)).astype(shift.dtype)

    def slide(x: Array) -> Array:
        """From the path's own value to the opposite of its neighbour's."""
        return scales[None] * ((1 - shift)[None] * x - shift[None] * jnp.roll(x, 1, axis=-1))

    def take(before: Iterate, inputs: tuple) -> tuple[Iterate, tuple]:
        t, draw = inputs
        slid = before._replace(deviation=jax.tree.map(slide, before.deviation))
        if dynamics.oracle.tracks_nuisance:
            slid = slid._replace(
                oracle=slid.oracle._replace(error=jax.tree.map(slide, slid.oracle.error))
            )
        start = jax.tree.map(partial(jnp.where, t == 3), slid, before)
        after = following(t, start, draw)
        # With what the sums have lost, the step has all its digits.
        parts = jax.tree.map(jnp.subtract, after.deviation, start.deviation)
        results = jnp.concatenate([parts.value + parts.lost, after.oracle.b]).T
        return after, (results, abs(before.deviation.value).max(axis=0))

    steps = jnp.arange(1, 8, dtype=shift.dtype), jax.tree.map(lambda *x: jnp.stack(x), *draws[1:])
    results, sizes = lax.scan(take, iterate, steps)[1]
    return jnp.hstack(results[2:]), _find_grain(dynamics, scales * sizes[2])


def _find_grain(dynamics: Dynamics, lengths: Array) -> Array:
    """The rounding of θ, as a share of each line's length."""
    eps = jnp.finfo(dynamics.dtype).eps
    blur = jnp.maximum(dynamics.blur, eps * abs(dynamics.minimizer)).max()
    return _GRAIN * (eps + blur / jnp.maximum(lengths, 1e-30))


def mark_jumping_statistics(
    dynamics: Dynamics, save_at: SaveAt, paths: Paths, record: Record
) -> Record:
    """The record, with a NaN derivative for each result of a user's that jumps between paths."""
    moments = list(record.moments)
    for k, statistic in enumerate(dynamics.statistics):
        if not may_jump(statistic):
            continue
        with precision(dynamics.dtype):
            flags = _find_jumping_results(k, *lax.stop_gradient((dynamics, save_at, paths)))
            # Whatever moves the paths, or the statistic's own numbers, moves a jump too.
            held = [x for code in codes_of(statistic) for trace in code.traces for x in trace.held]
            causes = jax.tree.leaves((record.moments[0], statistic, list(filter(is_traced, held))))
            cause = sum(x.sum() for x in filter(eqx.is_inexact_array, causes))
            moments[k] = map_moments(partial(_mark, cause), moments[k], flags)
    return record._replace(moments=tuple(moments))


def _mark(cause: Array, moments: Moments, jumps: Array) -> Moments:
    return jax.tree.map(lambda x: without_slope(x, jnp.where(jumps, cause, 0)), moments)


@partial(jax.jit, static_argnums=0)
def _find_jumping_results(k: int, dynamics: Dynamics, save_at: SaveAt, paths: Paths) -> PyTree:
    """For each array that statistic k measures, whether it jumps on some line.

    Half the lines join two paths at the horizon. The others cross θ* at earlier times.
    """
    statistic: Statistic = dynamics.statistics[k]
    p, q, dtype = dynamics.p, dynamics.oracle.q, dynamics.dtype
    is_real, chosen = np.arange(_PATHS) % 2 == 0, np.arange(_PATHS) // 2
    horizon = save_at.times[-1]
    earlier = horizon.astype(dtype) ** np.random.default_rng(0).uniform(size=_PATHS).astype(dtype)
    times = jnp.where(is_real, horizon, jnp.ceil(earlier).astype(horizon.dtype))
    counts = jnp.maximum(times, save_at.burn_in + 1) - save_at.burn_in
    start = 0 if isinstance(dynamics.theta1, RandomStart) else dynamics.theta1 - dynamics.minimizer
    reach = jnp.maximum(jnp.sqrt(paths.peak.max()), jnp.abs(start).max())

    def make_ends(shift: int) -> Paths:
        ends = jax.tree.map(lambda x: x[..., (chosen + shift) % x.shape[-1]], paths)
        directions = np.random.default_rng(shift).normal(size=(p, _PATHS))
        made_up = reach * (directions * np.geomspace(1, _SMALLEST_SCALE, _PATHS)).astype(dtype)
        deviation = jnp.where(is_real[None], ends.iterate.deviation.value, made_up)
        total = jnp.where(
            is_real[None], ends.deviation_sum.value, made_up * counts[None].astype(dtype)
        )
        iterate = ends.iterate._replace(deviation=Sum.of(deviation))
        return ends._replace(iterate=iterate, deviation_sum=Sum.of(total))

    def measure(share: Array, own: Paths, other: Paths, t: Array, noise: Array) -> PyTree:
        def mix(a: Array, b: Array) -> Array:
            return a + share * (b - a) if eqx.is_inexact_array(a) else a

        path = jax.tree.map(mix, own, other)
        seen = see_path(path, dynamics.minimizer, t, save_at.burn_in)
        theta = seen.minimizer + seen.deviation
        # One update from the start shows a jump that would be lost in a long sum.
        fresh = cast(jax.tree.map(jnp.asarray, statistic.init(theta)), dtype)
        fresh = statistic.update(fresh, Step(seen.t, theta, noise[:p], noise[p:], seen.b))
        fresh = cast(jax.tree.map(jnp.asarray, fresh), dtype)
        both = (statistic.measure(online, seen) for online in (path.iterate.online_stats[k], fresh))
        return jax.tree.map(lambda *x: jnp.hstack(list(map(jnp.ravel, x))).astype(dtype), *both)

    own, others = make_ends(0), make_ends(1)
    noises = np.random.default_rng(2).normal(size=(p + q, _PATHS)).astype(dtype)

    def along(shares: Array) -> PyTree:
        return jax.vmap(measure, -1)(shares, own, others, times, noises)

    gaps = abs(own.deviation_sum.value - others.deviation_sum.value).max(axis=0)
    grain = _find_grain(dynamics, gaps / counts.astype(dtype))
    structure: Any = jax.tree.structure(jax.eval_shape(along, grain))

    def has_jump(leaf: int) -> Array:
        return find_jump(lambda shares: jax.tree.leaves(along(shares))[leaf][:, None], grain)[0]

    return structure.unflatten(map(has_jump, range(structure.num_leaves)))


# SECTION: Run the tiles in turn in one JAX program, which `jit`, `vmap` and `grad` pass through.

_REVERSE_MODE = "this derivative needs reverse mode, which the kernel cannot run"


@naming_mesh_remedies()
def run_traced(
    dynamics: Dynamics, plan: Plan, paths: Paths | range, start: int
) -> tuple[Paths, Log, Choice]:
    """The paths at the last save time, the log of this one cell, and the back end that ran.

    A range stands for the first paths at t = 1.
    """
    save_at, scan = plan.save_at, Scan(plan.placement.accelerated)
    choice, has_returned = choose_for_trace(dynamics, plan), False

    def on_reverse() -> None:
        nonlocal choice
        if isinstance(choice.backend, Scan):
            return
        choice = Choice(scan, _REVERSE_MODE)
        if has_returned:  # The run, which an inner `jit` has made, names the kernel already.
            message = f"{_REVERSE_MODE}, so the slower scan runs in its place"
            warnings.warn(message, KernelWarning, stacklevel=2)

    count = count_paths(paths)
    segments = count_segments(dynamics.statistics, start, save_at.times, int(save_at.burn_in))
    # Reverse mode may trace its form after this call has returned.
    run = precision(dynamics.dtype)(
        partial(_run, count=count, size=plan.layout.paths, room=plan.room)
    )
    final, log = differentiable(
        partial(run, choice.backend, segments=None),
        partial(run, scan, segments=segments),
        *(dynamics, save_at, None if isinstance(paths, range) else paths, np.uint32(start)),
        on_reverse=on_reverse,
        jumps=describe_jumps(dynamics, plan),
    )
    has_returned = True
    log = log._replace(record=mark_jumping_statistics(dynamics, save_at, final, log.record))
    return final, jax.tree.map(lambda x: x[None], log), choice


@partial(jax.jit, static_argnames=("count", "size", "room", "segments"))
def _run(
    backend: Backend,
    dynamics: Dynamics,
    save_at: SaveAt,
    paths: Paths | None,
    start: Array,
    *,
    count: int,
    size: int,
    room: int,
    segments: int | None,
) -> tuple[Paths, Log]:
    if paths is None:
        paths = loop.start_paths(dynamics, jnp.arange(count, dtype="u4"), save_at.burn_in, room)

    def run_tile(merged: Record, first: Array) -> tuple[Record, PyTree]:
        some, real = (
            cut_tile(paths, first, size),
            jnp.minimum(count - first, size).astype(jnp.int32),
        )
        tile = loop.Tile(some, real, start, jnp.int32(0), loop.blank_log(dynamics, save_at, some))
        if segments is None:
            tile = loop.run_until(dynamics, backend, save_at, tile, save_at.times[-1])
        else:
            assert isinstance(backend, Scan)
            tile = loop.run_reversibly(dynamics, backend, save_at, tile, segments)
        record, trajectories = tile.log
        merged = merged.merge(first.astype(dynamics.dtype), record, real.astype(dynamics.dtype))
        return merged, (tile.paths, trajectories)

    def joined(tiles: Array, count: int) -> Array:
        side_by_side = jnp.moveaxis(tiles, 0, -2)
        return lax.collapse(side_by_side, side_by_side.ndim - 2)[..., :count]

    nothing, _ = loop.blank_log(dynamics, save_at, paths)
    record, (tiles, trajectories) = lax.scan(run_tile, nothing, jnp.arange(0, count, size))
    log = Log(record, joined(trajectories, save_at.trajectories))
    return jax.tree.map(partial(joined, count=count), tiles), log
