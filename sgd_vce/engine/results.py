"""What is kept of the paths at a save time, the estimates from that, and what a run returns."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from ..core.arrays import (
    FLOAT64,
    Array,
    Module,
    NDArray,
    Number,
    PyTree,
    align_with_rows,
    cast,
    get_namespace,
)
from ..core.derivatives import make_finite, mask_where
from ..statistics.moments import compute_moments, map_moments
from ..statistics.statistic import Ensemble, Observation, Time, take_snapshot
from .state import Cells, Dynamics, Paths, State


class SaveAt(eqx.Module):
    """When a run records, and how many trajectories it keeps. The last time is its end."""

    times: Array
    burn_in: Time
    trajectories: int = eqx.field(static=True)
    centred: bool = eqx.field(default=False, static=True)  # whether they are measured from θ*


class Record(NamedTuple):
    """Each statistic's moments over some paths, and how many of those had diverged."""

    moments: tuple
    diverged: Array

    def merge(self, count: Number, other: "Record", other_count: Number) -> "Record":
        """Return the record of both sets of paths, which have these counts."""
        moments = map_moments(
            lambda a, b: a.merge(count, b, other_count), self.moments, other.moments
        )
        return Record(moments, self.diverged + other.diverged)


class Log(NamedTuple):
    """What is kept of a save time, or of many along a leading axis."""

    record: Record
    trajectories: Array  # θ_t stacked on its average, for the first few paths


def observe_path(path: PyTree, minimizer: jax.Array, t: jax.Array, burn_in: Time) -> Observation:
    """Return one path of a `Paths` at time t, as a statistic sees it."""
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


def observe(dynamics: Dynamics, save_at: SaveAt, paths: Paths, count: Array, t: jax.Array) -> Log:
    """Return the log's row for the first `count` paths, which are at time t."""

    def measure(path: Paths, minimizer: jax.Array) -> tuple[tuple, Array]:
        seen = observe_path(path, minimizer, t, save_at.burn_in)
        snapshot = take_snapshot(seen, origin=0 if save_at.centred else minimizer)
        pairs = zip(dynamics.statistics, path.iterate.online_stats, strict=True)
        values = tuple(statistic.measure(online, seen) for statistic, online in pairs)
        return values, jnp.stack([snapshot.theta, snapshot.average])

    minimizers = jnp.broadcast_to(dynamics.minimizer[:, None], paths.deviation_sum.value.shape)
    values, iterates = jax.vmap(measure, -1, -1)(paths, minimizers)
    included = jnp.arange(len(paths.index)) < count
    diverged = (paths.diverged & included).sum(dtype=jnp.int32)
    record = Record(compute_moments(values, included, dynamics.dtype), diverged)
    return Log(record, iterates[..., : save_at.trajectories])


def merge_logs(parts: Iterable[tuple[Log, int]], trajectories: int) -> Log:
    """Merge the logs of consecutive paths, given with their counts, in float64 on the host."""
    merged = None
    kept = []
    total = 0
    for log, count in parts:
        record = cast(log.record, FLOAT64)
        merged = record if merged is None else merged.merge(total, record, count)
        if total <= trajectories:
            kept.append(log.trajectories[..., :count])
        total += count
    assert merged is not None
    return Log(merged, np.concatenate(kept, axis=-1)[..., :trajectories])


# What a simulation returns


class History(Module):
    """Estimates over the paths, one row for each save time.

    Each estimate is an attribute, and its standard error has the same name with `_se`. A row is NaN
    if a path had diverged by its time, or if float32 cannot resolve it. Averages are NaN during the
    burn-in, and where rounding has swamped them.

    Attributes:
        t: the save times, of shape (times,).
        diverged: how many paths had diverged, of shape (times,).
        mse_last: E‖θ_t − θ*‖², of shape (times,).
        mse_average: E‖θ̄_t − θ*‖², of shape (times,).
        bias_average: E θ̄_t − θ*, of shape (times, p).
        scaled_cov: (t − burn_in) · Cov(θ̄_t), of shape (times, p, p).
        mse_error: E‖b_t‖², of shape (times,).
        error_sum_cov: Cov(b_1 + … + b_t) / t, of shape (times, p, p).
        coverage: how often each interval covers θ*, as a dict of arrays of shape (times, p). With
            a contrast, each has an entry for each of its rows.
        length: the mean length of each interval, in the same form.
        statistic: the mean of the user's function `statistic`, or else of the accumulator.
        estimates: all of these but `t` and `diverged`, by name.
    """

    t: Int[np.ndarray, " times"]
    diverged: Int[NDArray, " times"]
    estimates: dict[str, PyTree]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("estimates", ()):
            raise AttributeError(f"there is no result named {name!r}")
        return self.estimates[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.estimates]


class Trajectories(NamedTuple):
    """The iterates of the first few paths at the save times.

    Attributes:
        last: θ_t, of shape (paths kept, times, p).
        average: θ̄_t, of the same shape. It is NaN during the burn-in.
    """

    last: Float[NDArray, "paths times p"]
    average: Float[NDArray, "paths times p"]


class Run(Module):
    """The paths at the final time T. Each estimate of `History` is an attribute too, at T.

    Attributes:
        last: θ_T, of shape (paths, p).
        average: θ̄_T, of shape (paths, p).
        diverged: which paths diverged, of shape (paths,).
        accumulated: the accumulator, with the paths on the first axis.
        trajectories: the iterates of the first few paths at the save times.
        history: the estimates at the save times.
        state: what `advance` continues from.
        backend: "kernel" or "scan".
        backend_reason: why that back end ran.
    """

    last: Float[NDArray, "paths p"]
    average: Float[NDArray, "paths p"]
    diverged: Bool[NDArray, " paths"]
    accumulated: PyTree
    trajectories: Trajectories
    history: History
    state: State
    backend: str = eqx.field(static=True)
    backend_reason: str = eqx.field(static=True)

    def __getattr__(self, name: str) -> Any:
        if "history" not in vars(self) or name not in self.history.estimates:
            raise AttributeError(f"there is no result named {name!r}")
        # Under `vmap`, batch axes come before the time axis.
        last_row = (slice(None),) * (self.history.t.ndim - 1) + (-1,)
        return jax.tree.map(lambda rows: rows[last_row], self.history.estimates[name])

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.history.estimates]


def estimate(cells: Cells, record: Record, save_at: SaveAt, paths: int) -> History:
    """Return the estimates, with a row for each save time of the first cell, then of the next.

    The record's arrays have the cells on their first axis, and the save times on their second.
    """
    dynamics, saves = cells.example, len(save_at.times)
    record = jax.tree.map(merge_leading_axes, record)
    t = np.tile(save_at.times.astype(np.int64), cells.count)  # 32 bits would overflow in t².
    variance = None
    if dynamics.oracle.truth_variance is not None:
        variance = cells.column(attrgetter("oracle.truth_variance")).repeat(saves, axis=0)
    sample = Ensemble(paths, t, t - int(save_at.burn_in), dynamics.dtype, variance)

    def estimate_all(moments: tuple) -> dict[str, PyTree]:
        estimates = {}
        for statistic, its_moments in zip(dynamics.statistics, moments, strict=True):
            for name, (value, se) in statistic.estimate(its_moments, sample).items():
                estimates[name], estimates[f"{name}_se"] = value, se
        return estimates

    xp = get_namespace((record, variance))

    def mask(plain: Array, smooth: Array) -> Array:
        # Statistics are never taken over the survivors.
        undefined = align_with_rows(record.diverged > 0, plain) | ~xp.isfinite(plain)
        return mask_where(undefined, smooth).astype(dynamics.dtype)

    plain = smooth = estimate_all(record.moments)
    if xp is not np:  # The NaN of one row must not reach the gradient of another.
        smooth = estimate_all(jax.tree.map(make_finite, record.moments))
    return History(t, record.diverged, jax.tree.map(mask, plain, smooth))


def merge_leading_axes(x: Array) -> Array:
    """Reshape from (cells, times, …) to a row for each cell and time."""
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])
