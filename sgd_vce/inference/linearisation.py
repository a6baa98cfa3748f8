"""A user's model and data as a problem to simulate: on the rows themselves, or linearised."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ..core import inputs
from ..core.arrays import Data, PyTree, VectorLike, is_traced
from ..core.functions import pin
from ..model.data_problem import DataProblem, centre_gain
from ..model.errors import NoError
from ..model.gains import GainProcess, RunningMean, check_tracking_gain
from ..model.noise import GaussianNoise
from ..model.objectives import Quadratic
from ..model.plug_in import PlugInModel
from ..model.problem import Problem, StepSize
from ..model.rng import Counts, Variates
from ..model.rows import HeldRows, Rows
from ..model.starts import RandomStart
from . import rows
from .fit import on_cpu_in_float64
from .newton import check_symmetric, solve
from .sample import Sample
from .source import open_source


class Resampled(HeldRows):
    """Rows that are drawn with replacement from a data set, which is then the population.

    Args:
        data: an array, a DataFrame or a dict of columns, or a tuple such as (X, y), as for `fit`.
            From a single table, columns with text or missing values are left out.

    Raises:
        ValueError: if the data is empty or is not in memory.
    """

    def __init__(self, data: Data) -> None:
        if not rows.is_in_memory(data) or rows.count_rows(data) == 0:
            raise ValueError(
                f"data is {inputs.abridge(data)}; give an array, a DataFrame or a tuple such as "
                "(X, y), with at least one row"
            )
        if is_traced(data):
            self.data = data
            return
        columns = rows.get_columns(data)
        if columns is None:
            self.data = _read(data, None)
            return
        usable = []
        for key in columns:
            with suppress(ValueError):  # It has text or missing values.
                usable += _read(data, (key,))
        self.data = _read(data, tuple(usable))


def _read(data: Any, keys: tuple | None) -> PyTree:
    """Return the data as float64 arrays. With `keys`, it is a dict of those columns."""
    return rows.join(*rows.read_pieces(data, rows.Layout.from_chunk(data, keys), None))


class KeyedRows(Rows):
    """Rows of floats from `sampler(key)`."""

    sampler: Callable = eqx.field(converter=partial(inputs.as_function, "data"))

    @property
    def counts(self) -> Counts:
        return Counts(keys=1)

    def _draw(self, prepared: None, variates: Variates, state: None) -> tuple[None, PyTree]:
        dtype = variates.normals.dtype
        return None, jax.tree.map(lambda x: jnp.asarray(x, dtype), self.sampler(variates.key))


@dataclass(frozen=True)
class Linearisation:
    """The result of `linearise`: a model's solution, and its matrices there.

    Attributes:
        theta: θ*, of shape (p,).
        nu: ν*, flattened to shape (q,).
        H: the Jacobian of the mean gradient in θ, of shape (p, p).
        M: its Jacobian in ν, of shape (p, q).
        S: the covariance of a row's gradient, of shape (p, p).
        Q: the covariance of a row's statistic, of shape (q, q).
        C0: the covariance between the two, of shape (p, q).
        names: the names of θ's coordinates.
    """

    theta: Float[np.ndarray, " p"]
    nu: Float[np.ndarray, " q"]
    H: Float[np.ndarray, "p p"]
    M: Float[np.ndarray, "p q"]
    S: Float[np.ndarray, "p p"]
    Q: Float[np.ndarray, "q q"]
    C0: Float[np.ndarray, "p q"]
    names: list[str]
    theta1: np.ndarray = field(repr=False)
    model: PlugInModel = field(repr=False)
    rows: Rows = field(repr=False)

    def problem(
        self,
        step_size: StepSize | None = None,
        error: GainProcess | None = None,
        theta1: VectorLike | RandomStart | None = None,
        *,
        linear: bool = True,
    ) -> Problem | DataProblem:
        """Make a problem to simulate, to tune, or to give to the theory.

        Args:
            step_size: by default η_t = t^−0.6 / L, where L is the largest eigenvalue of H.
            error: the gain, by default the running mean. Its `initial` is ν_0, and its loading
                becomes M.
            theta1: the start. By default, the one given to `linearise`.
            linear: whether to approximate the model by a quadratic with Gaussian noise.

        Returns:
            That approximation as a `Problem`, or with `linear=False`, the model as a `DataProblem`.

        Raises:
            ValueError: if `error` is not a gain, or has a scale or a remainder.
        """
        step_size = step_size or StepSize(1 / np.linalg.eigvalsh(self.H)[-1], 0.6)
        start = self.theta1 if theta1 is None else theta1
        error = error or RunningMean()
        check_tracking_gain(error)
        if not inputs.as_flag("linear", linear):
            return DataProblem(self.model, self.rows, step_size, start, error)
        tracking = centre_gain(error, self.nu, self.M) if self.model.statistic else NoError()
        noise = GaussianNoise(self.S, self.Q, self.C0)
        return Problem(Quadratic(self.H, self.theta), noise, tracking, step_size, start)


def linearise(
    model: PlugInModel,
    data: Data | Callable,
    theta1: VectorLike | Mapping[str, float] | None = None,
    *,
    draws: int = 2**18,
) -> Linearisation:
    """Solve a model on all of its data, and compute the matrices that the theory needs.

    Args:
        model: a `PlugInModel`.
        data: as for `fit`, but it is all held in memory. Or a function `sampler(key)` that returns
            a row.
        theta1: where the search starts, as for `fit`.
        draws: how many rows of a sampler stand for its population.

    Returns:
        A `Linearisation`, whose `problem()` can be simulated.

    Raises:
        FitError: if the model has no solution on the data, or its H is not symmetric.
        ValueError: if the input is malformed.
    """
    sampler = inputs.as_function("data", data) if callable(data) else None
    if sampler is not None:
        sampler = pin(sampler, lambda sampler, dtype: sampler(jax.random.key(0)))
        keys = jax.random.split(jax.random.key(0), inputs.as_whole_number("draws", draws, 2, 2**28))
        # `partial` hands JAX a plain function, as the sampler is a pytree.
        data = jax.device_get(jax.jit(jax.vmap(partial(sampler)))(keys))
    with on_cpu_in_float64():
        source, pieces = open_source(model, data, theta1, None)
        held = rows.join(*pieces)
        p = len(source.theta1)
        sample = Sample(source.model, [held], p)
        # The matrices are wanted in θ's own coordinates, not in the solver's whitened ones.
        point = solve(sample, source)._replace(basis=np.eye(p))
        H, M = sample.jacobians(point)
        joint = np.asarray(sample.noise(point).covariance)  # of a row's gradient and statistic
        check_symmetric(sample, point, H)
    return Linearisation(
        theta=np.asarray(point.theta),
        nu=np.asarray(point.nu),
        H=(H + H.T) / 2,
        M=M,
        S=joint[:p, :p],
        Q=joint[p:, p:],
        C0=joint[:p, p:],
        names=source.names,
        theta1=source.theta1,
        model=source.model,
        rows=KeyedRows(sampler) if sampler else Resampled(held),
    )
