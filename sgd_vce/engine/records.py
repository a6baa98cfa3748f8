"""What is kept of the paths at a save time."""

from collections.abc import Iterable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..core.arrays import Array
from ..core.dtypes import FLOAT64, cast
from ..statistics.custom import Snapshot
from ..statistics.moments import map_moments, moments_of
from ..statistics.statistic import Observation
from .state import Dynamics, Paths


class SaveAt(eqx.Module):
    """When a run records, and how many trajectories it keeps. The last time is its end."""

    times: Array
    burn_in: Array
    trajectories: int = eqx.field(static=True)
    centred: bool = eqx.field(default=False, static=True)  # whether they are measured from θ*


class Record(NamedTuple):
    """Each statistic's moments over some paths, and how many of those had diverged."""

    moments: tuple
    diverged: Array

    def merge(self, count: Array, other: "Record", other_count: Array) -> "Record":
        moments = map_moments(lambda a, b: a.merge(count, b, other_count), self[0], other[0])
        return Record(moments, self.diverged + other.diverged)


class Log(NamedTuple):
    """What is kept of a save time, or of many along a leading axis."""

    record: Record
    trajectories: Array  # θ_t stacked on its average, for the first few paths


def see_path(path: Paths, minimizer: Array, t: Array, burn_in: Array) -> Observation:
    """One path at time t, as a statistic sees it."""
    averaged = jnp.where(t > burn_in, t - burn_in, 0).astype(minimizer.dtype)
    return Observation(
        t=t.astype(minimizer.dtype),
        averaged=averaged,
        minimizer=minimizer,
        deviation=path.iterate.deviation.value,
        mean_deviation=path.deviation_sum.value / jnp.maximum(averaged, 1),
        peak=path.peak,
        b=path.iterate.oracle.b,
        error_sum=path.error_sum.value,
    )


def observe(dynamics: Dynamics, save_at: SaveAt, paths: Paths, count: Array, t: Array) -> Log:
    """The log's row for the first `count` paths, which are at time t."""

    def measure(path: Paths, minimizer: Array) -> tuple[tuple, Array]:
        seen = see_path(path, minimizer, t, save_at.burn_in)
        pairs = zip(dynamics.statistics, path.iterate.online_stats, strict=True)
        origin: Array = 0
        snapshot = Snapshot.of(seen._replace(minimizer=origin) if save_at.centred else seen)
        values = tuple(statistic.measure(online, seen) for statistic, online in pairs)
        return values, jnp.stack([snapshot.theta, snapshot.average])

    minimizers = jnp.broadcast_to(dynamics.minimizer[:, None], paths.deviation_sum.value.shape)
    values, iterates = jax.vmap(measure, -1, -1)(paths, minimizers)
    included = jnp.arange(len(paths.index)) < count
    diverged = (paths.diverged & included).sum(dtype=jnp.int32)
    record = Record(moments_of(values, included, dynamics.dtype), diverged)
    return Log(record, iterates[..., : save_at.trajectories])


def merge_logs(parts: Iterable[tuple[Log, int]], trajectories: int) -> Log:
    """One log from those of consecutive paths and their counts, merged in float64 on the host."""
    merged, kept, total = None, [], 0
    for log, count in parts:
        record = cast(log.record, FLOAT64)
        merged = record if merged is None else merged.merge(total, record, count)
        if total <= trajectories:
            kept.append(log.trajectories[..., :count])
        total += count
    assert merged is not None
    return Log(merged, np.concatenate(kept, axis=-1)[..., :trajectories])
