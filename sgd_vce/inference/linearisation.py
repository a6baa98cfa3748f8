"""A plug-in model as a `Problem`: linearised for the theory, or as it is for the engine."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from ..core import inputs
from ..core.arrays import Array, PyTree
from ..core.identity import pinned
from ..core.sums import Sum
from ..model.errors import NoError
from ..model.gains import GainProcess, RunningMean, check_tracking_gain
from ..model.noise import GaussianNoise, KeyedNoise
from ..model.objectives import Quadratic
from ..model.plug_in import PlugInModel
from ..model.problem import Problem, StepSize
from .data import rows
from .data.source import opened
from .fit import on_cpu_in_float64
from .pilot.newton import check_symmetric, solve
from .pilot.sample import Sample


class PlugInNoise(KeyedNoise):
    """ξ is whatever makes the engine's update that of the model, on a row from `sampler`."""

    model: PlugInModel = eqx.field(kw_only=True)
    sampler: Callable = eqx.field(kw_only=True)
    linear: Quadratic = eqx.field(kw_only=True)
    nu: Array = eqx.field(kw_only=True)

    def __init__(self, of: "Linearisation") -> None:
        super().__init__(of.S, of.Q, of.C0)
        self.model, self.sampler, self.nu = of.model, of.sampler, of.nu
        self.linear = Quadratic(of.H, of.theta)

    def is_sampled(self) -> bool:
        return True

    def innovation(
        self, prepared: None, draw: PyTree, t: Array, theta: Array
    ) -> tuple[Array, Array]:
        """With the nuisance at ν*."""
        return self.innovation_given(prepared, draw, t, theta, self.linear.grad(theta), None)

    def innovation_given(
        self, prepared: None, draw: PyTree, t: Array, theta: Array, drift: Array, error: PyTree
    ) -> tuple[Array, Array]:
        if not isinstance(error, Sum | None):
            raise ValueError("a model's nuisance is tracked by a gain; give error as one")
        row = jax.tree.map(lambda part: jnp.asarray(part, theta.dtype), self.sampler(draw))
        nu = jnp.asarray(self.nu, theta.dtype)
        gradient = self.model.g(theta, nu if error is None else nu + error.value, row)
        return gradient - drift, self.model.phi(row, theta.dtype) - nu


@dataclass(frozen=True)
class Linearisation:
    """θ* and ν* of a data set or a sampler, and the model's matrices there. ν* is a vector."""

    theta: np.ndarray
    nu: np.ndarray
    H: np.ndarray
    M: np.ndarray
    S: np.ndarray
    Q: np.ndarray
    C0: np.ndarray
    names: list[str]
    theta1: np.ndarray = field(repr=False)
    model: PlugInModel = field(repr=False)
    sampler: Callable = field(repr=False)

    def problem(
        self,
        step_size: StepSize | None = None,
        error: GainProcess | None = None,
        theta1: Any = None,
        *,
        linear: bool = True,
    ) -> Problem:
        """A quadratic with Gaussian noise, or with `linear=False`, the model itself on its rows.

        By default η_t = t^−0.6 / L for H's largest eigenvalue L, the gain is the running mean, and
        θ_1 is as given to `linearise`. A gain's `initial` is ν_0, and its loading becomes M.
        """
        step_size = step_size or StepSize(1 / np.linalg.eigvalsh(self.H)[-1], 0.6)
        linear = inputs.flag("linear", linear)
        noise = GaussianNoise(self.S, self.Q, self.C0) if linear else PlugInNoise(self)
        start = self.theta1 if theta1 is None else theta1
        tracking = self._loaded(RunningMean() if error is None else error)
        return Problem(Quadratic(self.H, self.theta), noise, tracking, step_size, start)

    def _loaded(self, error: GainProcess) -> GainProcess | NoError:
        check_tracking_gain(error)
        if self.model.statistic is None:
            return NoError()
        changes: dict[str, Any] = {"loading": self.M}
        if hasattr(error, "initial"):
            changes["initial"] = (0.0 if error.initial is None else error.initial) - self.nu
        return replace(error, **changes)


def linearise(
    model: PlugInModel, data: Any, theta1: Any = None, *, draws: int = 2**18
) -> Linearisation:
    """Solve the model on all of `data`, and take its matrices by autodiff and sample means.

    `data` is as for `fit`, and is held in memory. Or it is a `sampler(key) -> row`, of which
    `draws` rows stand for the population.
    """
    sampler = inputs.function("data", data) if callable(data) else None
    if sampler is not None:
        sampler = pinned(sampler, lambda sampler, dtype: sampler(jax.random.key(0)))
        keys = jax.random.split(jax.random.key(0), inputs.whole_number("draws", draws, 2, 2**28))
        data = jax.device_get(jax.jit(jax.vmap(lambda key: sampler(key)))(keys))
    with on_cpu_in_float64():
        source, pieces = opened(model, data, theta1, None)
        held, p = rows.joined(*pieces), len(source.theta1)
        sample = Sample(source.model, [held], p)
        point = solve(sample, source)._replace(basis=np.eye(p))
        (H, M), joint = sample.jacobians(point), sample.noise(point).covariance
        check_symmetric(sample, point, H)
    return Linearisation(
        *(point.theta, point.nu, (H + H.T) / 2, M, joint[:p, :p], joint[p:, p:], joint[:p, p:]),
        *(source.names, source.theta1, source.model, sampler or Partial(_resample, held)),
    )


def _resample(held: PyTree, key: Array) -> PyTree:
    index = jax.random.randint(key, (), 0, rows.length(held), jnp.int32)
    return jax.tree.map(lambda part: jnp.asarray(part)[index], held)
