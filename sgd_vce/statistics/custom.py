"""A user's own statistic: a value folded along each path, and a function of the path."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from ..core import inputs
from ..core.arrays import Array, PyTree
from ..core.shapes import Scalar, Vector
from .moments import Estimate, map_moments
from .statistic import Ensemble, Observation, Result, Statistic, Step, results_of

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
