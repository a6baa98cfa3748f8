"""What is measured over the paths at a save time."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..core.arrays import Array, PyTree
from ..core.dtypes import cast
from ..statistics.moments import Moments
from .state import Dynamics, Paths


class Snapshot(NamedTuple):
    """One path at a save time, as a user's `statistic` sees it."""

    t: Array
    theta: Array
    average: Array
    b: Array
    error_sum: Array
    accumulated: PyTree


class Record(NamedTuple):
    """Moments over some paths, and how many of those had diverged.

    Like quantities are stacked, as each array costs a kernel to write and a transfer to read.
    """

    squared_norms: Moments  # of e_t, its average, b_t, and e at its peak
    vectors: Moments  # of the average of e_t, and the sum of b_t
    statistic: PyTree
    diverged: Array

    def merge(self, count: Array, other: "Record", other_count: Array) -> "Record":
        def merged(a: Moments, b: Moments) -> Moments:
            return a.merge(count, b, other_count)

        norms, vectors, statistic = map_moments(merged, self[:-1], other[:-1])
        return Record(norms, vectors, statistic, self.diverged + other.diverged)


class Log(NamedTuple):
    """What is kept of a save time, or of many along a leading axis."""

    record: Record
    trajectories: Array  # θ_t stacked on its average, for the first few paths


map_moments = partial(jax.tree.map, is_leaf=lambda node: isinstance(node, Moments))


def merge_logs(parts: Iterable[tuple[Log, int]], trajectories: int) -> Log:
    """One log from those of consecutive paths and their counts, merged in float64 on the host."""
    merged, kept, total = None, [], 0
    for log, count in parts:
        record = cast(log.record, np.dtype(np.float64))
        merged = record if merged is None else merged.merge(total, record, count)
        if total <= trajectories:
            kept.append(log.trajectories[..., :count])
        total += count
    assert merged is not None
    return Log(merged, np.concatenate(kept, axis=-1)[..., :trajectories])


class Recorder(eqx.Module):
    """The user's requests: a statistic, and how many trajectories."""

    statistic: Callable | None
    trajectories: int = eqx.field(static=True)

    def __call__(
        self, dynamics: Dynamics, paths: Paths, included: Array, t: Array, burn_in: Array
    ) -> Log:
        last, b = paths.iterate.deviation.value, paths.iterate.b
        # During the burn-in the sum is zero. The results mark that average as undefined.
        average = paths.deviation_sum.value / jnp.where(t > burn_in, t - burn_in, 1).astype(b.dtype)
        error_sum, origin = paths.error_sum.value, dynamics.minimizer[:, None]
        iterates = jnp.stack([origin + last, jnp.where(t > burn_in, origin + average, jnp.nan)])
        statistic = paths.iterate.accumulated
        if self.statistic is not None:
            snapshot = Snapshot(
                t.astype(b.dtype), iterates[0], iterates[1], b, error_sum, statistic
            )
            statistic = jax.vmap(self.statistic, (Snapshot(None, *[-1] * 5),), -1)(snapshot)

        def moments(x: Array, joint: bool = False) -> Moments:
            return Moments.of(x.astype(b.dtype), included, joint)

        record = Record(
            squared_norms=moments(
                jnp.vstack([(jnp.stack([last, average, b]) ** 2).sum(1), paths.peak])
            ),
            vectors=moments(jnp.stack([average, error_sum]), joint=True),
            statistic=jax.tree.map(moments, statistic),
            diverged=(paths.diverged & included).sum(dtype=jnp.int32),
        )
        # An empty array crashes the compiler of JAX 0.11 on several devices.
        return Log(record, iterates[..., : max(self.trajectories, 1)])
