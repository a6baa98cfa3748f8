"""A problem on rows: θ_{t+1} = θ_t − η_t g(θ_t, ν_t, row_{t+1})."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..core import inputs
from ..core.arrays import Array, PyTree, VectorLike, cast, copy_with, default_dtype
from ..core.functions import in_python, pinned
from ..core.inputs import Component, Size, agreed_size, sizes_of
from .closed_forms import Solution
from .errors import ErrorProcess, NoError
from .gains import CustomGain, HarmonicGain, PowerGain, RunningMean, check_tracking_gain
from .methods import Method, Projection, as_method, as_projection
from .plug_in import PlugInModel
from .problem import Problem, as_start
from .rows import GaussianRows, Rows
from .schedules import Schedule, as_schedule
from .starts import RandomStart

_MOST_ROWS = 2**20  # in a minibatch


def _truth(value: Any) -> Array | Solution | None:
    """A stored sweep may hold a whole solution, about which its paths are measured."""
    return value if isinstance(value, Solution) else inputs.optional_vector("truth", value)


class DataProblem(Component):
    """SGD for a plug-in model, on rows that the engine draws.

    A step takes θ_t to θ_{t+1} with g(θ_t, ν_t, row_{t+1}), and then moves ν towards that row's
    statistic. Row 1 only starts ν. Your functions are traced now, as in a `Problem`.

    Args:
        model: a `PlugInModel`, such as `Logistic()`. The mean of g need not be a gradient.
        rows: `LinearRows`, `LogisticRows`, `Resampled`, `SampledRows` or `MarkovRows`.
        step_size: a `StepSize`, or a function of t.
        theta1: θ_1, as a vector of shape (p,), a number for every coordinate, a `RandomStart`, or a
            function of a key.
        error: the gain that tracks ν, whose `initial` is ν_0. By default, the running mean. A model
            with no statistic ignores it.
        method: `Momentum(beta)`, an optax transformation or your own `Method`. By default, SGD.
        project: a function of θ, of shape (p,), which is applied after each step.
        batch: how many rows a step averages its gradient and its statistic over.
        truth: θ*, of shape (p,), about which errors are measured. By default it is worked out.

    Attributes:
        p: the size of θ.
        q: the size of the nuisance, or 1 if there is none.

    Raises:
        ValueError: if a part is of the wrong kind, or the model does not fit the rows.

    Examples:
        >>> rows = vce.LinearRows(theta=[1.0, -2.0])
        >>> problem = vce.DataProblem(vce.LeastSquares(), rows, vce.StepSize(0.3, 0.6))
        >>> vce.minimizer(problem).tolist()
        [1.0, -2.0]
    """

    model: PlugInModel
    rows: Rows
    step_size: Schedule = eqx.field(converter=as_schedule)
    theta1: VectorLike | RandomStart = eqx.field(default=0.0, converter=as_start)
    error: ErrorProcess = eqx.field(default_factory=RunningMean)
    method: Method = eqx.field(default=None, converter=as_method, kw_only=True)
    project: Projection | None = eqx.field(default=None, converter=as_projection, kw_only=True)
    batch: int = eqx.field(
        default=1,
        converter=partial(inputs.whole_number, "batch", least=1, most=_MOST_ROWS),
        static=True,
        kw_only=True,
    )
    truth: VectorLike | Solution | None = eqx.field(default=None, converter=_truth, kw_only=True)
    dimensions: tuple[int, int] = inputs.derived(default=None, init=False)

    def __check_init__(self) -> None:
        inputs.check_parts(
            self,
            ("model", PlugInModel, "LeastSquares() or PlugInModel(gradient)"),
            ("rows", Rows, "LinearRows(theta) or Resampled(data)"),
            ("error", ErrorProcess, "RunningMean()"),
        )
        if self.has_nuisance:
            check_tracking_gain(self.error)
        fields = vars(self)
        fields["rows"] = pinned(self.rows, lambda rows, dtype: rows.rehearsed(dtype), "rows")
        row = jax.eval_shape(lambda: self.rows.rehearsed(default_dtype()))
        if not jax.tree.leaves(row):
            raise ValueError("rows gives an empty row; make it return a number or an array")
        self.model.check(self.rows.examples(row))
        p = self._size_of_theta(row)
        fields["model"] = _pinned_model(self.model, p, row)
        q = _size_of_nuisance(self.model, p, row)
        if self.has_nuisance:
            own = Size("q", q, f"the model's statistic has {q} entries")
            agreed_size([own, *sizes_of("error.initial", self.error.z0, "q")], "q", q)  # type: ignore[attr-defined]
        fields["dimensions"] = p, q

        def rehearse(part: Component, dtype: np.dtype) -> None:
            part._rehearse(*(jnp.ones(shape, dtype) for shape in ((), p, q)))

        for name in "step_size", "theta1", "method", "project":
            fields[name] = pinned(fields[name], rehearse, (p, q))
        self.method.check_fits(p)

    def _size_of_theta(self, row: PyTree) -> int:
        theta1: Array = self.theta1
        random = isinstance(theta1, RandomStart)
        sizes = theta1.sizes() if random else sizes_of("theta1", theta1, "p")
        sizes += sizes_of("truth", getattr(self.truth, "theta", self.truth), "p")
        columns = [f"x{j}" for j in range(jax.tree.leaves(row)[0].size)]
        if names := self.model.coefficients(columns):
            sizes.append(Size("p", len(names), f"the model has {len(names)} coefficients on rows"))
        return agreed_size(sizes, "p", len(columns) if isinstance(self.rows, GaussianRows) else 1)

    @property
    def has_nuisance(self) -> bool:
        return self.model.statistic is not None

    @property
    def p(self) -> int:
        return self.dimensions[0]

    @property
    def q(self) -> int:
        return self.dimensions[1]

    def centred_error(self, nu: Array, M: Array) -> ErrorProcess:
        """The gain as the error b_t = M (ν_t − ν*), given ν*."""
        return centred_gain(self.error, nu, M) if self.has_nuisance else NoError()


AnyProblem = Problem | DataProblem


def centred_gain(gain: Any, nu: Array, M: Array) -> ErrorProcess:
    """A user's own constructor may not take the fields, so they are set in a copy."""
    gain = eqx.tree_at(lambda gain: gain.loading, gain, M)
    if starts_from_origin(gain):
        return copy_with(gain, _origin=nu)
    if type(gain) in (RunningMean, PowerGain):  # γ_1 = 1, so they forget their start.
        return gain
    return copy_with(gain, initial=(0.0 if gain.initial is None else gain.initial) - nu)


def starts_from_origin(gain: Any) -> bool:
    """Whether it is a user's gain whose z_0 is not the built-in field `initial`."""
    is_built_in = type(gain) in (RunningMean, PowerGain)
    return not is_built_in and type(gain).z0 not in (HarmonicGain.z0, CustomGain.z0)


def _arguments(p: int, row: PyTree, dtype: Any) -> tuple[Array, PyTree]:
    """A θ and a row of ones."""
    return jnp.ones(p, dtype), cast(jax.tree.map(jnp.ones_like, row), dtype)


def _pinned_model(model: PlugInModel, p: int, shapes: PyTree) -> PlugInModel:
    def rehearse(model: PlugInModel, dtype: np.dtype) -> None:
        model, (theta, row) = cast(model, dtype), _arguments(p, shapes, dtype)
        nu = model.phi(row, dtype, theta)
        model.g(theta, nu, row), model.residual(theta, nu, row)
        model.smoothed(theta, nu, row, theta[0])

    return pinned(model, rehearse, (p, str(jax.tree.map(np.shape, shapes))))


def _size_of_nuisance(model: PlugInModel, p: int, shapes: PyTree) -> int:
    """It traces the model, and so refuses one that does not fit the rows."""

    def nuisance() -> Array:
        theta, row = _arguments(p, shapes, default_dtype())
        nu = model.phi(row, theta.dtype, theta)
        model.g(theta, nu, row), model.smoothed(theta, nu, row, theta[0])
        return nu

    def with_numpy() -> None:
        """JAX would clamp an index past the end."""
        theta, row = np.ones(p), jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        nu = model.nuisance(model.phi(row, float, theta), row, theta)
        in_python(model.gradient or model.loss, theta, nu, row)

    try:
        if isinstance(error := inputs.failure(with_numpy), IndexError) and "bounds" in str(error):
            raise error
        return jax.eval_shape(nuisance).size
    except (TypeError, AttributeError, IndexError, KeyError, ValueError) as error:
        raise ValueError(
            f"the model does not fit the rows ({type(error).__name__}: "
            f"{str(error).splitlines()[0]}); a row has shape {jax.tree.map(np.shape, shapes)}, and "
            f"θ has {p} entries, which theta1 can set"
        ) from error
