"""A statistic folds along each path, and names the results that it estimates over the paths."""

from abc import abstractmethod
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..core.arrays import Array, PyTree
from ..core.dtypes import cast
from .moments import Estimate


class Step(NamedTuple):
    """One path at time t, as an `Accumulator` sees it: θ_t, ξ_t, ε_t and b_t."""

    t: Array
    theta: Array
    xi: Array
    eps: Array
    b: Array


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


class Result(NamedTuple):
    """What a name stands for. The dimensions "i" and "j" are θ's coordinates."""

    title: str
    dims: tuple[str, ...] = ()


class Statistic(eqx.Module):
    """`init`, `update` and `measure` are for one path, and `online` is what it carries along it."""

    @property
    @abstractmethod
    def results(self) -> dict[str, Result]:
        """The estimates that a sweep stores and shows."""

    def init(self, theta: Array) -> PyTree:
        """What it carries before t = 1."""
        return None

    def update(self, online: PyTree, step: Step) -> PyTree:
        return online

    @abstractmethod
    def measure(self, online: PyTree, path: Observation) -> PyTree:
        """The arrays whose moments over the paths are wanted. `Joint` asks for covariances too."""

    def estimate(self, moments: PyTree, sample: Sample) -> dict[str, Estimate]:
        """From moments with a row for each save time. By default, the means of a dict's arrays."""
        return {name: each.estimate_mean(sample.paths) for name, each in moments.items()}

    def sums_plainly(self, p: int, q: int, dtype: np.dtype) -> bool:
        """Whether `update` does arithmetic on what it carries, with no compensation."""
        return False

    def rehearse(self, t: Array, theta: Array, eps: Array) -> None:
        """Call each function as a run would, so that a user's code in it can be pinned."""
        online = self.init(theta)
        for _ in range(3):  # The first steps may change the type of what is carried.
            online = cast(jax.tree.map(jnp.asarray, online), t.dtype)
            carried, online = online, self.update(online, Step(t, theta, theta, eps, theta))
        self.measure(carried, Observation(t, t, theta, theta, theta, t, theta, theta))


def results_of(statistics: tuple[Statistic, ...]) -> dict[str, Result]:
    return {name: result for each in statistics for name, result in each.results.items()}
