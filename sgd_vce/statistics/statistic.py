"""A statistic folds along each path, and names the results that it estimates over the paths."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ..core.arrays import Array, PyTree
from ..core.dtypes import cast, precision
from ..core.identity import Overridable
from ..core.shapes import Scalar, Vector
from ..core.sums import piles_up_rounding
from .moments import Estimate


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
