"""A statistic folds along each path, and names the results that it estimates over the paths."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..core.arrays import Array, PyTree
from ..core.dtypes import cast, precision
from ..core.identity import Overridable
from ..core.sums import piles_up_rounding
from .moments import Estimate


class Step(NamedTuple):
    """One path at time t, as an `Accumulator` sees it: θ_t, ξ_t, ε_t and b_t."""

    t: Array
    theta: Array
    xi: Array
    eps: Array
    b: Array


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
    """One path's steps since the last segment ended. The first segment is t = 1 alone."""

    t: Array  # at its end
    count: Array  # of its iterates that are averaged: all of them or none
    averaged: Array  # how many the average now holds
    deviation_sum: Array

    def kept(self, total: Array) -> Array:
        """A sum over the segment, or zero in the burn-in."""
        return jnp.where(self.count > 0, total, 0)


class Observation(NamedTuple):
    """One path at a save time. Iterates are measured from θ*, so that they keep their digits."""

    t: Array
    averaged: Array  # how many iterates the average holds
    minimizer: Array
    deviation: Array
    mean_deviation: Array  # zero during the burn-in
    peak: Array  # about the largest ‖deviation‖² in that mean
    b: Array
    error_sum: Array


class Sample(NamedTuple):
    """What the moments were taken over. `t` and `averaged` have an entry for each save time."""

    paths: int
    t: np.ndarray
    averaged: np.ndarray
    dtype: np.dtype
    truth_variance: Array | None = None  # of each coordinate of θ*, if that was estimated


class Result(NamedTuple):
    """What a name stands for. The dimensions "i" and "j" are θ's coordinates.

    An estimate whose first dimension has `labels` is a dict, with those as its keys.
    """

    title: str
    dims: tuple[str, ...] = ()


class Statistic(Overridable):
    """All from `init` to `measure` are for one path, and `online` is what it carries along it."""

    _pinned_methods: ClassVar = "init", "update", "fold", "measure"

    @property
    @abstractmethod
    def results(self) -> dict[str, Result]:
        """The estimates that a sweep stores and shows."""

    @property
    def labels(self) -> dict[str, tuple]:
        """Of the results' own dimensions."""
        return {}

    def init(self, theta: Array) -> PyTree:
        """What it carries before t = 1."""
        return None

    def update(self, online: PyTree, step: Step) -> PyTree:
        return online

    def track(self, online: PyTree, move: Move) -> PyTree:
        """`update`, for a statistic that needs more than a `Step` holds."""
        return self.update(online, move.step)

    def fold(self, online: PyTree, segment: Segment) -> PyTree:
        """At a segment's end, where plain sums can be compensated or, in the burn-in, dropped."""
        return online

    def next_end(self, averaged: Array) -> Array | None:
        """The next length of the average at which it needs a segment to end, if there is one."""
        return None

    @abstractmethod
    def measure(self, online: PyTree, path: Observation) -> PyTree:
        """The arrays whose moments over the paths are wanted. `Joint` asks for covariances too."""

    def estimate(self, moments: PyTree, sample: Sample) -> dict[str, Estimate]:
        """From moments with a row for each save time. By default, the means of a dict's arrays."""
        return {name: each.estimate_mean(sample.paths) for name, each in moments.items()}

    def sums_plainly(self, p: int, q: int, dtype: np.dtype) -> bool:
        """Whether `update` does arithmetic on what it carries, with no compensation."""
        if type(self).update is Statistic.update:
            return False
        t, theta, eps = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((), (p,), (q,)))
        with precision(dtype):
            if not jax.tree.leaves(online := self.init(np.zeros(p, dtype))):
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
