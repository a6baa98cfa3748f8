"""A user's own statistic: a value folded along each path, and a function of the path."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..core import inputs
from ..core.arrays import Array, PyTree
from ..core.dtypes import precision
from ..core.sums import piles_up_rounding
from .moments import Estimate, map_moments
from .statistic import Observation, Result, Sample, Statistic, Step


class Snapshot(NamedTuple):
    """One path at a save time, as a user's `statistic` sees it."""

    t: Array
    theta: Array
    average: Array
    b: Array
    error_sum: Array
    accumulated: PyTree

    @classmethod
    def of(cls, path: Observation, accumulated: PyTree = None) -> "Snapshot":
        average = jnp.where(path.averaged > 0, path.minimizer + path.mean_deviation, jnp.nan)
        theta = path.minimizer + path.deviation
        return cls(path.t, theta, average, path.b, path.error_sum, accumulated)


def _as_floats(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf * 1.0, tree)


class Accumulator(eqx.Module):
    """A value folded along each path: `value = update(value, step)` for t = 1, …, T."""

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

    def sums_plainly(self, p: int, q: int, dtype: np.dtype) -> bool:
        if self.accumulator is None:
            return False
        t, theta, eps = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((), (p,), (q,)))
        with precision(dtype):
            step = Step(t, theta, theta, eps, theta)
            return piles_up_rounding(self.update, self.accumulator.initial, step)

    def measure(self, online: PyTree, path: Observation) -> PyTree:
        return online if self.function is None else self.function(Snapshot.of(path, online))

    def estimate(self, moments: PyTree, sample: Sample) -> dict[str, Estimate]:
        means = map_moments(lambda each: each.mean, moments)
        errors = map_moments(lambda each: each.estimate_mean(sample.paths).se, moments)
        return {"statistic": Estimate(means, errors)}
