"""A statistic folds along each path, and names the results that it estimates over the paths.

Here are the protocol, what its methods receive, and the two statistics that every run has: the
errors, and a user's own function or accumulator.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ..core import inputs
from ..core.arrays import (
    Array,
    Module,
    PyTree,
    Scalar,
    Vector,
    align_with_rows,
    cast,
    get_namespace,
    use_precision,
)
from ..core.derivatives import mask_where
from ..core.functions import Overridable
from ..core.sums import piles_up_rounding
from .moments import Estimate, Joint, map_moments

Time = Array | np.uint32  # a whole number of steps, on the host or traced

_ROUNDING_SHARE = 0.02  # of the sum of the iterates: the most that rounding may be

# Names that a `Run` or a sweep's Dataset has for something else.
_TAKEN = (
    *("last", "average", "diverged", "accumulated", "trajectories", "history", "state", "backend"),
    *("backend_reason", "estimates", "t", "i", "j", "p", "steps", "burn_in", "path_count"),
    *("interval", "contrast", "path", "level", "linearised", "limit_covariance"),
)
_TAKEN_PREFIXES = "_", "exact_", "statistic", "theorem"
_TAKEN_SUFFIXES = "_se", "_note", "_bound"


class Step(NamedTuple):
    """One path at time t, as the `update` of an `Accumulator` or a `Statistic` receives it.

    Attributes:
        t: the time, as a float.
        theta: θ_t, of shape (p,).
        xi: ξ_t, of shape (p,).
        eps: ε_t, of shape (q,).
        b: the error b_t, of shape (p,).
    """

    t: Scalar
    theta: Vector
    xi: Vector
    eps: Float[jax.Array, " q"]
    b: Vector


class Probe(NamedTuple):
    """One step's draw, as a function of θ − θ* and of z = ν − ν*. A z of None is zero."""

    z: Array  # that the step used
    evaluate: Callable  # gives g and ε. With a bandwidth too, g is smoothed.
    distance: Callable  # to a jump of g, or None if it has none
    rows: int = 1


class Departure(NamedTuple):
    """Where a step to time t began."""

    t: Scalar  # t − 1
    deviation: Array  # θ_{t−1} − θ*
    gradient: Array  # there
    probe: Probe


class Copier(NamedTuple):
    """Takes one time's step again, on copies of the path's iterate. They share its draw."""

    make: Any  # make(count) gives a stack of copies at θ_1 that have seen no draw. Only at t = 1.
    begin: Callable  # begin(copy) takes the draw as such a copy's first
    advance: Callable  # advance(t, copy, weight=None) steps a copy from its own time t
    words: Any  # of random bits, as many as `count_words` asked for


class Move(NamedTuple):
    """One path's arrival at time t, with more than a `Step` holds."""

    step: Step
    deviation: Array  # θ_t − θ*
    departure: Departure | None  # None at t = 1
    copier: Copier
    error: PyTree = None  # the error's state. A gain's is the `Sum` z_t.


class Segment(NamedTuple):
    """One path's latest run of consecutive steps, as `Statistic.fold` receives it.

    The engine chooses where segments end. The first is t = 1 alone, and none straddles the end of
    the burn-in.

    Attributes:
        t: the time at its end.
        count: how many of its iterates are averaged: all of them, or 0 in the burn-in.
        averaged: how many iterates the average now holds.
        deviation_sum: the sum of θ_t − θ* over the segment, of shape (p,).
    """

    t: Scalar
    count: Scalar  # type: ignore[assignment]
    averaged: Scalar
    deviation_sum: Vector

    def drop_burn_in(self, total: Array) -> Array:
        """Return a sum over the segment, or zero in the burn-in."""
        return jnp.where(self.count > 0, total, 0)


class Observation(NamedTuple):
    """One path at a save time, as `Statistic.measure` and `Interval.bounds` receive it.

    Iterates are given as differences from θ*, which keeps their precision when θ* is large.

    Attributes:
        t: the time.
        averaged: how many iterates the average holds.
        minimizer: θ*, of shape (p,).
        deviation: θ_t − θ*, of shape (p,).
        mean_deviation: θ̄_t − θ*, of shape (p,). It is zero during the burn-in.
        peak: roughly the largest ‖θ_s − θ*‖² among the averaged iterates.
        b: the error b_t, of shape (p,).
        error_sum: b_1 + … + b_t, of shape (p,).
        theta: θ_t itself.
        average: θ̄_t itself. It is NaN during the burn-in.
    """

    t: Scalar
    averaged: Scalar
    minimizer: Vector
    deviation: Vector
    mean_deviation: Vector
    peak: Scalar
    b: Vector
    error_sum: Vector

    @property
    def theta(self) -> Vector:
        """θ_t."""
        return self.minimizer + self.deviation

    @property
    def average(self) -> Vector:
        """θ̄_t, or NaN during the burn-in."""
        return jnp.where(self.averaged > 0, self.minimizer + self.mean_deviation, jnp.nan)


class Ensemble(NamedTuple):
    """What the moments were taken over. The arrays have a row for each cell and save time."""

    paths: int
    t: np.ndarray
    averaged: np.ndarray
    dtype: np.dtype
    truth_variance: Array | None = None  # of each coordinate of θ*, if that was estimated


class Result(NamedTuple):
    """The title and the dimensions of one result of a `Statistic`.

    Args:
        title: what plots, tables and reports call it.
        dims: a name for each axis of the array. "i" and "j" are θ's coordinates, and any other name
            needs an entry in the statistic's `labels`.
    """

    title: str
    dims: tuple[str, ...] = ()


class Online(Module):
    """Something that carries a value along one path: a statistic, or an interval."""

    def init(self, theta: Vector) -> PyTree:
        """Make the value that is carried along a path, before its first update at t = 1.

        Args:
            theta: θ_1, of shape (p,).

        Returns:
            Any pytree of numbers. By default None.
        """
        return None

    def track(self, online: PyTree, move: Move) -> PyTree:
        """Take in one step, and return the new value of `online`."""
        return online

    def fold(self, online: PyTree, segment: Segment) -> PyTree:
        """Take in a whole segment of steps, after `update` has seen each of them.

        Use it to move a partial sum into a total, or to drop what was summed in the burn-in.

        Args:
            online: what the statistic carries along this path.
            segment: the steps since the last call.

        Returns:
            The new value of `online`. By default it is unchanged.
        """
        return online

    def next_end(self, t: Time, burn_in: Time) -> Array | None:
        """Return the first time after t at which it needs a segment to end, if there is one."""
        return None

    def count_words(self) -> int:
        """Return how many words of random bits it needs at each step."""
        return 0


def init_all(parts: Sequence[Online], theta: Vector) -> tuple:
    return tuple(part.init(theta) for part in parts)


def track_all(parts: Sequence[Online], values: tuple, move: Move) -> tuple:
    return tuple(part.track(online, move) for part, online in zip(parts, values, strict=True))


def fold_all(parts: Sequence[Online], values: tuple, segment: Segment) -> tuple:
    return tuple(part.fold(online, segment) for part, online in zip(parts, values, strict=True))


def find_next_end(parts: Sequence[Online], t: Time, burn_in: Time) -> Array | None:
    """Return the first time after t at which any part needs a segment to end, or None."""
    asked = (part.next_end(t, burn_in) for part in parts)
    ends = [end for end in asked if end is not None]
    return reduce(get_namespace(ends).minimum, ends) if ends else None


class Statistic(Online, Overridable):
    """The base class of statistics, which are updated along each path and averaged over paths.

    Subclass it, and write `results` and `measure`. Add `init` and `update` if it carries a value
    along the path. Each method is for one path. Pass an instance as `statistic=` to `simulate` or
    `sweep`: every result then appears under its own name, with a standard error.

    Examples:
        >>> class Above(vce.Statistic):
        ...     @property
        ...     def results(self):
        ...         return {"above": vce.Result("share of paths above θ*", ("i",))}
        ...
        ...     def measure(self, online, path):
        ...         return {"above": 1.0 * (path.deviation > 0)}
        >>> parts = vce.Quadratic(1.0), vce.GaussianNoise(), vce.RunningMean()
        >>> problem = vce.Problem(*parts, vce.StepSize(1.0, 0.6), theta1=0.0)
        >>> run = vce.simulate(problem, jax.random.key(0), 100, 256, statistic=Above())
        >>> print(f"{run.above[0]:.1f} ± {run.above_se[0]:.2f}")
        0.5 ± 0.03
    """

    _pinned_methods: ClassVar = "init", "update", "fold", "measure"

    @property
    @abstractmethod
    def results(self) -> dict[str, Result]:
        """Name the results.

        Returns:
            A `Result` for each name that `measure` returns.
        """

    @property
    def labels(self) -> dict[str, tuple]:
        """Label the dimensions of the results, other than "i" and "j".

        Returns:
            The labels along each such dimension, by its name. By default there are none.
        """
        return {}

    def update(self, online: PyTree, step: Step) -> PyTree:
        """Take in one step. It is called for t = 1, …, T, during the burn-in too.

        Args:
            online: what the statistic carries along this path.
            step: the path at time t.

        Returns:
            The new value of `online`, with the same structure and shapes.
        """
        return online

    def track(self, online: PyTree, move: Move) -> PyTree:
        # Only a built-in statistic needs more than a `Step` holds, and overrides this.
        return self.update(online, move.step)

    @abstractmethod
    def measure(self, online: PyTree, path: Observation) -> PyTree:
        """Compute this path's values at a save time.

        Args:
            online: what the statistic carries along this path.
            path: the path at that time.

        Returns:
            A dict with a floating-point array for each name in `results`.
        """

    def estimate(self, moments: PyTree, sample: Ensemble) -> dict[str, Estimate]:
        """Return the results, from moments with a row for each save time. By default, the means."""
        return {name: x.estimate_mean(sample.paths) for name, x in moments.items()}

    def sums_plainly(self, p: int, q: int, dtype: np.dtype) -> bool:
        """Whether `update` does arithmetic on what it carries, with no compensation."""
        has_update = type(self).update is not Statistic.update
        return has_update and updates_plainly(self, p, q, dtype)

    def rehearse(self, t: Scalar, theta: Vector, eps: Vector) -> None:
        """Call each function as a run would, so that a user's code in it can be pinned."""
        online = self.init(theta)
        for _ in range(3):  # The first steps may change the type of what is carried.
            carried = cast(jax.tree.map(jnp.asarray, online), t.dtype)
            online = self.update(carried, Step(t, theta, theta, eps, theta))
        self.measure(carried, Observation(t, t, theta, theta, theta, t, theta, theta))
        self.fold(carried, Segment(t, t, t, theta))


def updates_plainly(part: Any, p: int, q: int, dtype: np.dtype) -> bool:
    """Whether a user's `update` does arithmetic on what `init` gives, with no compensation."""
    zeros: list = [np.zeros(shape, dtype) for shape in ((), p, q)]
    t, theta, eps = zeros
    with use_precision(dtype):
        online = part.init(theta)
        if not jax.tree.leaves(online):
            return False
        return piles_up_rounding(part.update, online, Step(t, theta, theta, eps, theta))


def collect_results(statistics: tuple[Statistic, ...]) -> dict[str, Result]:
    """Return the results of all the statistics, by name."""
    return {name: result for part in statistics for name, result in part.results.items()}


def stack_estimate(estimate: PyTree, dims: tuple[str, ...], labels: Mapping) -> np.ndarray:
    """Return an estimate's rows as one array. `dims` are those that follow the rows."""
    if isinstance(estimate, Mapping):
        return np.stack([estimate[label] for label in labels[dims[0]]], axis=1)
    return np.asarray(estimate)


class Errors(Statistic):
    """The errors of the last iterate and of the average, and the size of b."""

    @property
    def results(self) -> dict[str, Result]:
        return {
            "mse_last": Result("MSE of the last iterate"),
            "mse_average": Result("MSE of the average"),
            "bias_average": Result("bias of the average", ("i",)),
            "scaled_cov": Result("n × covariance of the average", ("i", "j")),
            "mse_error": Result("mean square of the error"),
            "error_sum_cov": Result("covariance of the error's sum / t", ("i", "j")),
        }

    def measure(self, online: None, path: Observation) -> PyTree:
        # Like quantities are stacked, as each array costs a launch and a transfer.
        squares = (jnp.stack([path.deviation, path.mean_deviation, path.b]) ** 2).sum(1)
        sums = jnp.stack([path.mean_deviation, path.error_sum])
        return jnp.append(squares, path.peak), Joint(sums)

    def estimate(self, moments: PyTree, sample: Ensemble) -> dict[str, Estimate]:
        square_moments, sum_moments = moments
        squares = square_moments.estimate_mean(sample.paths)
        means = sum_moments.estimate_mean(sample.paths)
        covariances = sum_moments.estimate_covariance(sample.paths)
        has_average = (sample.averaged > 0) & ~_is_swamped(squares.value, sample)
        if sample.truth_variance is not None:
            squares, means = _add_truth_error(squares, means, sample.truth_variance)
        # The columns are in the order in which `measure` stacked them.
        return {
            "mse_last": _take_column(squares, 0),
            "mse_average": _take_column(squares, 1, defined=has_average),
            "bias_average": _take_column(means, 0, defined=has_average),
            "scaled_cov": _take_column(covariances, 0, sample.averaged, has_average),
            "mse_error": _take_column(squares, 2),
            "error_sum_cov": _take_column(covariances, 1, 1 / sample.t),
        }


def _take_column(
    estimate: Estimate, k: int, factor: Array | None = None, defined: Array | None = None
) -> Estimate:
    """Return column k, with each row times its `factor`, and NaN where it is not `defined`."""

    def finish(rows: Array) -> Array:
        if factor is not None:
            rows = rows * align_with_rows(factor.astype(rows.dtype), rows)
        return rows if defined is None else mask_where(~align_with_rows(defined, rows), rows)

    return Estimate(finish(estimate.value[:, k]), finish(estimate.se[:, k]))


def _add_truth_error(squares: Estimate, means: Estimate, variance: Array) -> tuple:
    """Count an error δ of θ*, which has this variance, in the standard errors."""
    xp = get_namespace((squares, variance))
    spread = variance**0.5
    # The two mean squared errors gain ‖δ‖² − 2 δ·bias, and the bias gains δ.
    gained = (3**0.5 * variance + 2 * abs(means.value[:, 0]) * spread).sum(axis=1)
    squares_se = xp.hypot(squares.se, xp.outer(gained, np.array([1, 1, 0, 0], gained.dtype)))
    means_se = xp.hypot(means.se, xp.stack([spread, 0 * spread], axis=1))
    return squares._replace(se=squares_se), means._replace(se=means_se)


def _is_swamped(squares: Array, sample: Ensemble) -> Array:
    """Whether the sum of the iterates has cancelled down to the rounding of their peak."""
    last, average, _, peak = squares.T
    count = np.maximum(sample.averaged, 1)
    total = average + last / count.astype(last.dtype) ** 2
    rounding = peak * (np.finfo(sample.dtype).eps / count).astype(last.dtype) ** 2
    return (rounding > _ROUNDING_SHARE**2 * total) & (average > 0)


# A user's own statistic: a value folded along each path, and a function of the path


class Snapshot(NamedTuple):
    """One path at a save time, as a function given as `statistic=` receives it.

    Attributes:
        t: the time, as a float.
        theta: θ_t, of shape (p,).
        average: θ̄_t, of shape (p,). It is NaN during the burn-in.
        b: the error b_t, of shape (p,).
        error_sum: b_1 + … + b_t, of shape (p,).
        accumulated: the accumulator's value, or None if there is none.
    """

    t: Scalar
    theta: Vector
    average: Vector
    b: Vector
    error_sum: Vector
    accumulated: PyTree


def take_snapshot(path: Observation, origin: Vector | int, accumulated: PyTree = None) -> Snapshot:
    """Return the path's snapshot, with `origin` added to its deviations. That is θ*, or 0."""
    average = jnp.where(path.averaged > 0, origin + path.mean_deviation, jnp.nan)
    return Snapshot(path.t, origin + path.deviation, average, path.b, path.error_sum, accumulated)


def _as_floats(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf * 1.0, tree)


class Accumulator(eqx.Module):
    """A value that is updated along each path, at t = 1, …, T.

    Args:
        initial: the value before t = 1, as any pytree of numbers. They are converted to floats.
        update: `update(value, step)` returns the new value, given a `Step`.

    Raises:
        ValueError: if `update` is not a function.
    """

    initial: PyTree = eqx.field(converter=_as_floats)
    update: Callable = eqx.field(converter=partial(inputs.as_function, "update"))


class Custom(Statistic):
    """The mean of `function(snapshot)`, or else of the accumulator."""

    accumulator: Accumulator | None = None
    function: Callable | None = eqx.field(
        default=None, converter=partial(inputs.as_optional_function, "statistic")
    )

    def __check_init__(self) -> None:
        given = self.accumulator
        if not isinstance(given, Accumulator | None):
            raise ValueError(f"accumulator is {inputs.abridge(given)}; give an Accumulator")

    @property
    def results(self) -> dict[str, Result]:
        return {}

    def init(self, theta: Vector) -> PyTree:
        return None if self.accumulator is None else self.accumulator.initial

    def update(self, online: PyTree, step: Step) -> PyTree:
        return None if self.accumulator is None else self.accumulator.update(online, step)

    def measure(self, online: PyTree, path: Observation) -> PyTree:
        if self.function is None:
            return online
        return self.function(take_snapshot(path, path.minimizer, online))

    def estimate(self, moments: PyTree, sample: Ensemble) -> dict[str, Estimate]:
        means = map_moments(lambda x: x.mean, moments)
        errors = map_moments(lambda x: x.estimate_mean(sample.paths).se, moments)
        return {"statistic": Estimate(means, errors)}


def split_user_statistic(
    given: object, beside: tuple[Statistic, ...]
) -> tuple[tuple[Statistic, ...], Any]:
    """Return a user's `statistic=` as a tuple of no or one `Statistic`, and a function or None.

    Its results may not share a name with those of the statistics `beside` it.
    """
    if isinstance(given, type) and issubclass(given, Statistic):
        raise ValueError(f"statistic is a class; give an instance, as {given.__name__}()")
    if not isinstance(given, Statistic):
        return (), given
    if not given.results:
        raise ValueError("statistic has no results; name each array that its measure returns")
    taken = {*collect_results(beside), *_TAKEN}
    for name in given.results:
        is_reserved = name.startswith(_TAKEN_PREFIXES) or name.endswith(_TAKEN_SUFFIXES)
        if name in taken or is_reserved or not name.isidentifier():
            raise ValueError(f"statistic cannot name a result {name!r}; give it another name")
    return (given,), None
