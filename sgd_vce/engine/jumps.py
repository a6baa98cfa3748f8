"""Where a path, or a statistic of it, jumps. Its derivative then is not that of the mean."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array, PyTree, copy_with, is_traced
from ..core.derivatives import Jumps
from ..core.dtypes import cast, precision
from ..core.identity import codes_of
from ..core.jumps import find_jump, may_jump
from ..core.sums import Sum
from ..core.undefined import without_slope
from ..model.starts import RandomStart
from ..statistics.moments import Moments, map_moments
from ..statistics.statistic import Statistic, Step
from . import step
from .loop import start_paths
from .plan import Plan, count_fitting_paths
from .random.stream import BlockStream
from .records import Record, SaveAt, see_path
from .state import Dynamics, Iterate, Paths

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
