"""What is measured over the paths at a save time."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from ..model.arrays import Array, PyTree
from .moments import Moments
from .state import Dynamics, Paths


class Snapshot(NamedTuple):
    """One path at a save time, as a user's `statistic` sees it."""

    t: Array
    theta: Array
    average: Array
    b: Array
    error_sum: Array
    accumulated: PyTree


class Measures(NamedTuple):
    """The quantities whose moments are kept."""

    squared_last: Moments
    squared_average: Moments
    squared_error: Moments
    average: Moments
    error_sum: Moments
    statistic: PyTree


class Record(NamedTuple):
    """Measures over some paths, and how many of those had diverged."""

    measures: Measures
    diverged: Array

    def merge(self, count: Array, other: "Record", other_count: Array) -> "Record":
        def merged(a: Moments, b: Moments) -> Moments:
            return a.merge(count, b, other_count)

        measures = map_moments(merged, self.measures, other.measures)
        return Record(measures, self.diverged + other.diverged)


class Trajectories(NamedTuple):
    """θ_t and its average on the first few paths."""

    last: Array
    average: Array


map_moments = partial(jax.tree.map, is_leaf=lambda node: isinstance(node, Moments))


class Recorder(eqx.Module):
    """The user's requests: a statistic, and how many trajectories."""

    statistic: Callable | None
    trajectories: int = eqx.field(static=True)

    def __call__(
        self, dynamics: Dynamics, paths: Paths, included: Array, t: Array, burn_in: Array
    ) -> tuple[Record, Trajectories]:
        last, b = paths.iterate.deviation.value, paths.iterate.b
        # During the burn-in the sum is zero. The results mark that average as undefined.
        average = paths.deviation_sum.value / jnp.where(t > burn_in, t - burn_in, 1).astype(b.dtype)
        error_sum, origin = paths.error_sum.value, dynamics.minimizer[:, None]
        iterates = Trajectories(origin + last, jnp.where(t > burn_in, origin + average, jnp.nan))
        statistic = paths.iterate.accumulated
        if self.statistic is not None:
            snapshot = Snapshot(t.astype(b.dtype), *iterates, b, error_sum, statistic)
            statistic = jax.vmap(self.statistic, (Snapshot(None, *[-1] * 5),), -1)(snapshot)

        def moments(x: Array, joint: bool = False) -> Moments:
            return Moments.of(x.astype(b.dtype), included, joint)

        measures = Measures(
            squared_last=moments((last**2).sum(0)),
            squared_average=moments((average**2).sum(0)),
            squared_error=moments((b**2).sum(0)),
            average=moments(average, joint=True),
            error_sum=moments(error_sum, joint=True),
            statistic=jax.tree.map(moments, statistic),
        )
        record = Record(measures, (paths.diverged & included).sum(dtype=jnp.int32))
        return record, jax.tree.map(lambda x: x[:, : self.trajectories], iterates)
