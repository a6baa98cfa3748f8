"""TODO"""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ..core import inputs
from ..core.arrays import Array, PyTree, Scalar, Vector, by_row, cast, namespace, precision
from ..core.derivatives import undefined_where
from ..core.functions import Overridable
from ..core.sums import piles_up_rounding
from .moments import Estimate, Joint, map_moments

# SECTION: A statistic folds along each path, and names the results that it estimates over the paths.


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
    at: Callable[..., tuple[Array, Array]]  # g and ε. With a bandwidth too, g is smoothed.
    distance: Callable[..., Array | None]  # to a jump of g, if it has one
    rows: int = 1


class Move(NamedTuple):
    """One path's step to time t. At t = 1 there is none, and the last three are None."""

    step: Step
    deviation: Array  # θ_t − θ*
    before: Array = None  # θ_{t−1} − θ*
    gradient: Array = None  # there
    probe: Probe | None = None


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

    def kept(self, total: Array) -> Array:
        """A sum over the segment, or zero in the burn-in."""
        return jnp.where(self.count > 0, total, 0)


class Observation(NamedTuple):
    """One path at a save time, as `Statistic.measure` receives it.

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
    """

    t: Scalar
    averaged: Scalar
    minimizer: Vector
    deviation: Vector
    mean_deviation: Vector
    peak: Scalar
    b: Vector
    error_sum: Vector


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


class Statistic(Overridable):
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

    def init(self, theta: Vector) -> PyTree:
        """Make the value that is carried along a path, before its first update at t = 1.

        Args:
            theta: θ_1, of shape (p,).

        Returns:
            Any pytree of numbers. By default None.
        """
        return None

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
        """`update`, for a statistic that needs more than a `Step` holds."""
        return self.update(online, move.step)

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

    def next_end(self, t: Array, burn_in: Array) -> Array | None:
        """The first time after t at which it needs a segment to end, if there is one."""
        return None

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
        """From moments with a row for each save time. By default, the means of a dict's arrays."""
        return {name: each.estimate_mean(sample.paths) for name, each in moments.items()}

    def sums_plainly(self, p: int, q: int, dtype: np.dtype) -> bool:
        """Whether `update` does arithmetic on what it carries, with no compensation."""
        if type(self).update is Statistic.update:
            return False
        zeros: list[Array] = [np.zeros(shape, dtype) for shape in ((), p, q)]
        t, theta, eps = zeros
        with precision(dtype):
            if not jax.tree.leaves(online := self.init(theta)):
                return False
            return piles_up_rounding(self.update, online, Step(t, theta, theta, eps, theta))

    def rehearse(self, t: Array, theta: Array, eps: Array) -> None:
        """Call each function as a run would, so that a user's code in it can be pinned."""
        online = self.init(theta)
        for _ in range(3):  # The first steps may change the type of what is carried.
            online = cast(jax.tree.map(jnp.asarray, online), t.dtype)
            carried, online = online, self.update(online, Step(t, theta, theta, eps, theta))
        self.measure(carried, Observation(t, t, theta, theta, theta, t, theta, theta))
        self.fold(carried, Segment(t, t, t, theta))


def results_of(statistics: tuple[Statistic, ...]) -> dict[str, Result]:
    return {name: result for each in statistics for name, result in each.results.items()}


def stacked(estimate: PyTree, dims: tuple[str, ...], labels: Mapping) -> np.ndarray:
    """An estimate's rows as one array. `dims` are those that follow the rows."""
    if isinstance(estimate, Mapping):
        return np.stack([estimate[label] for label in labels[dims[0]]], axis=1)
    return np.asarray(estimate)


# SECTION: The errors of the last iterate and of the average, and the size of b. Every run has them.

_ROUNDING_SHARE = 0.02  # of the sum of the iterates


class Errors(Statistic):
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
        """Like quantities are stacked, as each array costs a kernel and a transfer."""
        squares = (jnp.stack([path.deviation, path.mean_deviation, path.b]) ** 2).sum(1)
        sums = jnp.stack([path.mean_deviation, path.error_sum])
        return jnp.append(squares, path.peak), Joint(sums)

    def estimate(self, moments: PyTree, sample: Ensemble) -> dict[str, Estimate]:
        squares, means = (each.estimate_mean(sample.paths) for each in moments)
        covariances = moments[1].estimate_covariance(sample.paths)
        known = (sample.averaged > 0) & ~_swamped(squares.value, sample)

        def part(
            stacked: Estimate, k: int, factor: Array = None, defined: Array = None
        ) -> Estimate:
            def finish(rows: Array) -> Array:
                if factor is not None:
                    rows = rows * by_row(factor.astype(rows.dtype), rows)
                return rows if defined is None else undefined_where(~by_row(defined, rows), rows)

            return Estimate(finish(stacked.value[:, k]), finish(stacked.se[:, k]))

        if sample.truth_variance is not None:
            squares, means = _about_an_estimate(squares, means, sample.truth_variance)
        return {
            "mse_last": part(squares, 0),
            "mse_average": part(squares, 1, defined=known),
            "bias_average": part(means, 0, defined=known),
            "scaled_cov": part(covariances, 0, sample.averaged, known),
            "mse_error": part(squares, 2),
            "error_sum_cov": part(covariances, 1, 1 / sample.t),
        }


def _about_an_estimate(squares: Estimate, means: Estimate, variance: Array) -> tuple:
    """Count an error δ of θ* in the standard errors. A mean square gains ‖δ‖² − 2 δ·bias."""
    xp, spread = namespace((squares, variance)), variance**0.5
    gained = (3**0.5 * variance + 2 * abs(means.value[:, 0]) * spread).sum(axis=1)
    of_squares = xp.hypot(squares.se, xp.outer(gained, np.array([1, 1, 0, 0], gained.dtype)))
    of_means = xp.hypot(means.se, xp.stack([spread, 0 * spread], axis=1))
    return squares._replace(se=of_squares), means._replace(se=of_means)


def _swamped(squares: Array, sample: Ensemble) -> Array:
    """Whether the sum of the iterates has cancelled down to the rounding of their peak."""
    (last, average, _, peak), count = squares.T, np.maximum(sample.averaged, 1)
    total = average + last / count.astype(last.dtype) ** 2
    rounding = peak * (np.finfo(sample.dtype).eps / count).astype(last.dtype) ** 2
    return (rounding > _ROUNDING_SHARE**2 * total) & (average > 0)


# SECTION: A user's own statistic: a value folded along each path, and a function of the path.

# Names that a `Run` or a sweep's Dataset has for something else.
_TAKEN = (
    *("last", "average", "diverged", "accumulated", "trajectories", "history", "state", "backend"),
    *("backend_reason", "estimates", "t", "i", "j", "p", "steps", "burn_in", "path_count"),
    *("interval", "level", "linearised", "limit_covariance"),
)
_TAKEN_PREFIXES = "_", "exact_", "statistic", "theorem"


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

    @classmethod
    def of(cls, path: Observation, accumulated: PyTree = None) -> "Snapshot":
        average = jnp.where(path.averaged > 0, path.minimizer + path.mean_deviation, jnp.nan)
        theta = path.minimizer + path.deviation
        return cls(path.t, theta, average, path.b, path.error_sum, accumulated)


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
    update: Callable = eqx.field(converter=partial(inputs.function, "update"))


class Custom(Statistic):
    """The mean of `function(snapshot)`, or else of the accumulator."""

    accumulator: Accumulator | None = None
    function: Callable | None = eqx.field(
        default=None, converter=partial(inputs.optional_function, "statistic")
    )

    def __check_init__(self) -> None:
        if not isinstance(given := self.accumulator, Accumulator | None):
            raise ValueError(f"accumulator is {inputs.brief(given)}; give an Accumulator")

    @property
    def results(self) -> dict[str, Result]:
        return {}

    def init(self, theta: Array) -> PyTree:
        return self.accumulator and self.accumulator.initial

    def update(self, online: PyTree, step: Step) -> PyTree:
        return self.accumulator and self.accumulator.update(online, step)

    def measure(self, online: PyTree, path: Observation) -> PyTree:
        return online if self.function is None else self.function(Snapshot.of(path, online))

    def estimate(self, moments: PyTree, sample: Ensemble) -> dict[str, Estimate]:
        means = map_moments(lambda each: each.mean, moments)
        errors = map_moments(lambda each: each.estimate_mean(sample.paths).se, moments)
        return {"statistic": Estimate(means, errors)}


def own_statistics(
    given: object, beside: tuple[Statistic, ...]
) -> tuple[tuple[Statistic, ...], Any]:
    """Sort a user's `statistic=` into (the `Statistic` if it is one, the function otherwise)."""
    if isinstance(given, type) and issubclass(given, Statistic):
        raise ValueError(f"statistic is a class; give an instance, as {given.__name__}()")
    if not isinstance(given, Statistic):
        return (), given
    if not given.results:
        raise ValueError("statistic has no results; name each array that its measure returns")
    taken = {*results_of(beside), *_TAKEN}
    for name in given.results:
        reserved = name.startswith(_TAKEN_PREFIXES) or name.endswith(("_se", "_note", "_bound"))
        if name in taken or reserved or not name.isidentifier():
            raise ValueError(f"statistic cannot name a result {name!r}; give it another name")
    return (given,), None
