"""A plug-in model as a `Problem`: its matrices at the solution, and its quadratic."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..core import inputs
from ..core.arrays import Array, PyTree
from ..core.identity import pinned
from ..model.data.problem import DataProblem, centred_gain
from ..model.data.rng import Counts, Rng, Variates
from ..model.data.rows import HeldRows, Rows
from ..model.errors import NoError
from ..model.gains import GainProcess, RunningMean, check_tracking_gain
from ..model.noise import GaussianNoise
from ..model.objectives import Quadratic
from ..model.plug_in import PlugInModel
from ..model.problem import Problem, StepSize
from .data import rows
from .data.source import opened
from .fit import on_cpu_in_float64
from .pilot.newton import check_symmetric, solve
from .pilot.sample import Sample


class KeyedRows(Rows):
    """Rows of floats from `sampler(key)`."""

    sampler: Callable = eqx.field(converter=partial(inputs.function, "data"))

    @property
    def counts(self) -> Counts:
        return Counts(keys=1)

    def _draw(self, prepared: None, variates: Variates, state: None) -> tuple[None, PyTree]:
        dtype = variates.normals.dtype
        return None, jax.tree.map(lambda x: jnp.asarray(x, dtype), self.sampler(variates.key))


class KeyedResampling(HeldRows):
    """It picks each row with a key, so that a seed gives the paths that it gave in release 0.1."""

    @property
    def counts(self) -> Counts:
        return Counts(keys=1)

    def _index(self, rng: Rng, count: int) -> Array:
        return jax.random.randint(rng.key(), (), 0, count, jnp.int32)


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
    rows: Rows = field(repr=False)

    def problem(
        self,
        step_size: StepSize | None = None,
        error: GainProcess | None = None,
        theta1: Any = None,
        *,
        linear: bool = True,
    ) -> Any:
        """A quadratic with Gaussian noise, or with `linear=False`, the model as a `DataProblem`.

        By default η_t = t^−0.6 / L for H's largest eigenvalue L, the gain is the running mean, and
        θ_1 is as given to `linearise`. A gain's `initial` is ν_0, and its loading becomes M.
        """
        step_size = step_size or StepSize(1 / np.linalg.eigvalsh(self.H)[-1], 0.6)
        start, error = self.theta1 if theta1 is None else theta1, error or RunningMean()
        check_tracking_gain(error)
        if not inputs.flag("linear", linear):
            return DataProblem(self.model, self.rows, step_size, start, error)
        tracking = centred_gain(error, self.nu, self.M) if self.model.statistic else NoError()
        noise = GaussianNoise(self.S, self.Q, self.C0)
        return Problem(Quadratic(self.H, self.theta), noise, tracking, step_size, start)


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
        *(
            source.names,
            source.theta1,
            source.model,
            KeyedRows(sampler) if sampler else KeyedResampling(held),
        ),
    )
