"""A problem on rows: θ_{t+1} = θ_t − η_t g(θ_t, ν_t, row_{t+1})."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..core import inputs
from ..core.arrays import (
    Array,
    PyTree,
    VectorLike,
    cast,
    copy_with,
    get_default_dtype,
    get_namespace,
)
from ..core.functions import pin, run_python
from ..core.inputs import Component, Size, find_common_size, list_sizes
from .closed_forms import Solution
from .errors import ErrorProcess, NoError
from .gains import CustomGain, HarmonicGain, PowerGain, RunningMean, check_tracking_gain
from .methods import Method, Projection, as_method, as_projection, pin_method
from .parts import find_index_error
from .plug_in import PlugInModel
from .problem import Problem, ProblemBase
from .rows import GaussianRows, Rows
from .schedules import Schedule, as_schedule
from .starts import RandomStart, as_start

_MOST_ROWS = 2**20  # in a minibatch


def _as_truth(value: Any) -> Array | Solution | None:
    # A stored sweep may hold a whole solution, about which its paths are measured.
    return value if isinstance(value, Solution) else inputs.as_optional_vector("truth", value)


class DataProblem(ProblemBase, Component):
    """SGD for a plug-in model, on rows that the engine draws.

    A step takes θ_t to θ_{t+1} with g(θ_t, ν_t, row_{t+1}), and then moves ν towards that row's
    statistic, or down its `nuisance_gradient` at θ_t. Row 1 only starts ν. Your functions are
    traced now, as in a `Problem`.

    Args:
        model: a `PlugInModel`, such as `Logistic()`. The mean of g need not be a gradient.
        rows: `LinearRows`, `LogisticRows`, `Resampled`, `SampledRows` or `MarkovRows`.
        step_size: a `StepSize`, or a function of t.
        theta1: θ_1, as a vector of shape (p,), a number for every coordinate, a `RandomStart`, or a
            function of a key.
        error: the gain that tracks ν, whose `initial` is ν_0. By default, the running mean. A model
            with no nuisance ignores it.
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
        converter=partial(inputs.as_whole_number, "batch", least=1, most=_MOST_ROWS),
        static=True,
        kw_only=True,
    )
    truth: VectorLike | Solution | None = eqx.field(default=None, converter=_as_truth, kw_only=True)
    dimensions: tuple[int, int] = inputs.derived_field(default=None, init=False)

    def __check_init__(self) -> None:
        inputs.check_parts(
            self,
            ("model", PlugInModel, "LeastSquares() or PlugInModel(gradient)"),
            ("rows", Rows, "LinearRows(theta) or Resampled(data)"),
            ("error", ErrorProcess, "RunningMean()"),
        )
        if self.has_nuisance:
            check_tracking_gain(self.error)
        if self.model.learns_nuisance and self.error.z0 is not None:  # type: ignore[attr-defined]
            raise ValueError("the model has an initial_nuisance; give the gain no initial as well")

        # The rows give the shapes that the model needs, and the model gives those of the rest.
        fields = vars(self)  # The module is frozen by now.
        fields["rows"] = pin(self.rows, lambda rows, dtype: rows.rehearse_row(dtype), "rows")
        row = self.rows.trace_row()
        if not jax.tree.leaves(row):
            raise ValueError("rows gives an empty row; make it return a number or an array")
        self.model.check(self.rows.make_examples(row))

        p = self._find_p(row)
        sizes = p, str(jax.tree.map(np.shape, row))
        fields["model"] = pin(
            self.model, lambda model, dtype: _rehearse(cast(model, dtype), p, row, dtype), sizes
        )
        q = _find_q(self.model, p, row)
        if self.has_nuisance:
            of_model = Size("q", q, f"the model's statistic has {q} entries")
            of_gain = list_sizes("error.initial", self.error.z0, "q")  # type: ignore[attr-defined]
            find_common_size([of_model, *of_gain], "q", q)
        fields["dimensions"] = p, q
        self._pin_parts(("step_size", "theta1", "project"), p, q)
        fields["method"] = pin_method(self.method, p, self.trace_rows())

    def _find_p(self, row: PyTree) -> int:
        """Return the size of θ on which `theta1`, `truth` and the model agree."""
        truth: Any = getattr(self.truth, "theta", self.truth)  # an array, or None
        sizes = self._list_start_sizes() + list_sizes("truth", truth, "p")
        columns = [f"x{j}" for j in range(jax.tree.leaves(row)[0].size)]
        names = self.model.coefficients(columns)
        if names:
            sizes.append(Size("p", len(names), f"the model has {len(names)} coefficients on rows"))
        default = len(columns) if isinstance(self.rows, GaussianRows) else 1
        return find_common_size(sizes, "p", default)

    @property
    def has_nuisance(self) -> bool:
        """Whether the model has a statistic or a learned nuisance."""
        return self.model.has_nuisance

    def trace_rows(self) -> PyTree:
        return trace_step_rows(self.rows, self.batch)

    def centre_error(self, nu: Array, M: Array) -> ErrorProcess:
        """Return the gain as the error b_t = M (ν_t − ν*), given ν*."""
        if not self.model.learns_nuisance:
            return centre_gain(self.error, nu, M) if self.has_nuisance else NoError()
        # Even with γ_1 = 1, a learned nuisance remembers its start.
        parts = jax.tree.leaves(self.model.initial_nuisance)
        start = get_namespace(parts).concatenate([part.ravel() for part in parts])
        return copy_with(self.error, loading=M, _origin=nu - start)


AnyProblem = Problem | DataProblem


def trace_step_rows(rows: Rows, batch: int) -> PyTree:
    """Return the shapes of one step's row, or of its minibatch along a leading axis."""
    row = rows.trace_row()
    if batch == 1:
        return row
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch, *x.shape), x.dtype), row)


def centre_gain(gain: Any, nu: Array, M: Array) -> ErrorProcess:
    """Return a copy of the gain with the loading M, whose z is measured from ν* = `nu`."""
    # A user's constructor may not take these fields, so it is not called.
    gain = eqx.tree_at(lambda gain: gain.loading, gain, M)
    if starts_from_origin(gain):
        return copy_with(gain, _origin=nu)
    if type(gain) in (RunningMean, PowerGain):  # γ_1 = 1, so they forget their start.
        return gain
    initial = 0.0 if gain.initial is None else gain.initial
    return copy_with(gain, initial=initial - nu)


def starts_from_origin(gain: Any) -> bool:
    """Whether it is a user's gain whose z_0 is not the built-in field `initial`."""
    is_built_in = type(gain) in (RunningMean, PowerGain)
    return not is_built_in and type(gain).z0 not in (HarmonicGain.z0, CustomGain.z0)


def _rehearse(model: PlugInModel, p: int, shapes: PyTree, dtype: np.dtype) -> Array:
    """Call the model as a run would, on a θ and a row of ones, and return that row's statistic."""
    theta = jnp.ones(p, dtype)
    row = cast(jax.tree.map(jnp.ones_like, shapes), dtype)
    nu = model.phi(row, dtype, theta)
    model.g(theta, nu, row)
    model.residual(theta, nu, row)
    model.smoothed(theta, nu, row, theta[0])
    if model.learns_nuisance:
        model.h(theta, nu, row)
    return nu


def _find_q(model: PlugInModel, p: int, shapes: PyTree) -> int:
    """Return the size of the nuisance, or refuse a model that does not fit the rows."""

    def call_with_numpy() -> None:
        theta = np.ones(p)
        row = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        nuisance = model.nuisance(model.phi(row, float, theta), row, theta)
        run_python(model.gradient or model.loss, theta, nuisance, row)
        if model.learns_nuisance:
            run_python(model.nuisance_gradient, theta, nuisance, row)

    try:
        index_error = find_index_error(call_with_numpy)
        if index_error:
            raise index_error
        return jax.eval_shape(lambda: _rehearse(model, p, shapes, get_default_dtype())).size
    except (TypeError, AttributeError, IndexError, KeyError, ValueError) as error:
        raise ValueError(
            f"the model does not fit the rows ({type(error).__name__}: "
            f"{str(error).splitlines()[0]}); a row has shape {jax.tree.map(np.shape, shapes)}, and "
            f"θ has {p} entries, which theta1 can set"
        ) from error
