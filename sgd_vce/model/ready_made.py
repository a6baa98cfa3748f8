"""Plug-in models that are often needed. Their data is a tuple, and θ_1 is 0 unless given."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jax.tree_util import Partial

from ..core import inputs
from ..core.arrays import Array, PyTree, ScalarLike, VectorLike, is_traced
from .plug_in import PlugInModel


class _Regression(PlugInModel):
    """A model on rows (x, y), with a coefficient for each column of x."""

    def __init__(self, gradient: Callable, statistic: Callable | None = None) -> None:
        super().__init__(gradient, statistic)

    def coefficients(self, columns: list[str]) -> list[str]:
        return columns

    def check(self, rows: PyTree) -> None:
        is_pair = isinstance(rows, tuple) and len(rows) == 2
        if not is_pair or rows[0].ndim > 2 or rows[1].size != len(rows[1]):
            raise ValueError(
                f"{type(self).__name__} needs a table and one column; give the data as (X, y)"
            )


class LeastSquares(_Regression):
    """Least squares on rows (x, y), with the gradient x (x·θ − y). It adds no intercept."""

    def __init__(self) -> None:
        super().__init__(_least_squares)


class Logistic(_Regression):
    """Logistic regression on rows (x, y), with labels 0 and 1. It adds no intercept."""

    def __init__(self) -> None:
        super().__init__(_logistic)

    def check(self, rows: PyTree) -> None:
        super().check(rows)
        _check_labels(rows[1])


class Poisson(_Regression):
    """Poisson regression on rows (x, y), where y has the mean exp(x·θ). It adds no intercept."""

    def __init__(self) -> None:
        super().__init__(_poisson)

    def check(self, rows: PyTree) -> None:
        super().check(rows)
        _, counts = rows
        negative = counts[counts < 0]
        if negative.size:
            raise ValueError(f"y holds the count {negative[0]:g}; give counts of 0 or more")


class Quantile(_Regression):
    """Quantile regression on rows (x, y), with the gradient x (1{y < x·θ} − τ).

    It adds no intercept. The gradient is a step function of θ, so autodiff cannot find H. H is
    Powell's (1991) estimate instead, with a Gaussian kernel.

    In a `DataProblem`, the bandwidth on n rows is the median absolute residual times n^−0.2.
    On `LinearRows`, θ* is the rows' `theta` with the intercept shifted by `noise` · Φ⁻¹(τ).

    Args:
        tau: the quantile, between 0 and 1.

    Raises:
        ValueError: if `tau` is not strictly between 0 and 1.
    """

    tau: Array = eqx.field(kw_only=True)

    def __init__(self, tau: ScalarLike = 0.5) -> None:
        self.gradient = self.statistic = self.loss = None
        self.tau = inputs.as_scalar("tau", tau)
        if not is_traced(self.tau) and not 0 < self.tau < 1:
            raise ValueError(f"tau is {self.tau:g}; give a number between 0 and 1")

    def g(self, theta: Array, nu: Array, row: PyTree) -> Array:
        return _features(row) * ((self.residual(theta, nu, row) < 0) - self.tau)

    def smoothed(self, theta: Array, nu: Array, row: PyTree, bandwidth: Array | None) -> Array:
        assert bandwidth is not None
        # The normal distribution function takes the place of the step in `g`.
        return _features(row) * (ndtr(-self.residual(theta, nu, row) / bandwidth) - self.tau)

    def residual(self, theta: Array, nu: Array, row: PyTree) -> Array:
        return row[1].squeeze() - (_features(row) * theta).sum()


class TD(PlugInModel):
    """TD(0) with linear values x·θ, on rows (features, reward, next features).

    Its mean field is not a gradient, so it is for a `DataProblem`, and not for `fit`.

    Args:
        discount: from 0 to 1.
        centred: subtract ν, the tracked mean of the rewards, from each reward.

    Raises:
        ValueError: if `discount` is outside that range.
    """

    discount: Array = eqx.field(kw_only=True)

    def __init__(self, discount: ScalarLike, centred: bool = False) -> None:
        self.gradient = self.loss = None
        reward = _reward if inputs.as_flag("centred", centred) else None
        self.statistic = inputs.as_optional_function("statistic", reward)
        self.discount = inputs.as_scalar("discount", discount)
        if not is_traced(self.discount) and not 0 <= self.discount <= 1:
            raise ValueError(f"discount is {self.discount:g}; give a number from 0 to 1")

    @property
    def centred(self) -> bool:
        """Whether the tracked mean of the rewards is subtracted from each."""
        return self.statistic is not None

    def g(self, theta: Array, nu: Array, row: PyTree) -> Array:
        x = _features(row)
        reward = _reward(row) - nu[0] if self.centred else _reward(row)
        fall_in_value = ((x - self.discount * _last_part(row)) * theta).sum()
        return x * (fall_in_value - reward)

    def coefficients(self, columns: list[str]) -> list[str]:
        return columns

    def check(self, rows: PyTree) -> None:
        is_triple = isinstance(rows, tuple) and len(rows) == 3
        if not is_triple or rows[0].shape != rows[2].shape or rows[1].size != len(rows[1]):
            raise ValueError(
                "TD needs rows (features, reward, next features); give one reward, and features "
                "of one size"
            )


class AggregatedLinear(_Regression):
    """Least squares whose labels enter only through ν, the mean of x·y. It adds no intercept."""

    def __init__(self) -> None:
        super().__init__(_aggregated_linear, _label_moment)


class AggregatedLogistic(_Regression):
    """Logistic regression whose labels enter only through ν, the mean of x·y. No intercept."""

    def __init__(self) -> None:
        super().__init__(_aggregated_logistic, _label_moment)

    def check(self, rows: PyTree) -> None:
        super().check(rows)
        _check_labels(rows[1])


class CentredRegression(_Regression):
    """y ≈ θ_0 + (x − ν)·θ_1:, where ν is the mean of x. So θ_0 is the mean of y."""

    def __init__(self) -> None:
        super().__init__(_centred, _features)

    def coefficients(self, columns: list[str]) -> list[str]:
        return ["intercept", *columns]


class ControlVariateMean(PlugInModel):
    """The mean of y − coefficient · (control − ν), where ν is the control's mean.

    The data is (y, control), or (y, control, fresh) to learn ν from other draws of the control.

    Args:
        coefficient: a number, or one for each column of the control.

    Raises:
        ValueError: if `coefficient` is not a finite number or vector.
    """

    def __init__(self, coefficient: VectorLike = 1.0) -> None:
        coefficient = inputs.as_numbers("coefficient", coefficient, 0, 1)
        super().__init__(Partial(_controlled, coefficient), _last_part)

    @property
    def coefficient(self) -> Array:
        """The factor on the control."""
        return jax.tree.leaves(self)[0]  # It is the one number in the gradient's `Partial`.

    def coefficients(self, columns: list[str]) -> list[str]:
        return ["mean"]

    def check(self, rows: PyTree) -> None:
        parts = rows if isinstance(rows, tuple) else ()
        if len(parts) not in (2, 3) or parts[0].size != len(parts[0]):
            raise ValueError(
                "ControlVariateMean needs one column and its controls; give the data as "
                "(y, control) or (y, control, fresh)"
            )
        # A coefficient that is a number has no shape, and fits any size.
        sizes = {part[0].size for part in parts[1:]} | set(np.shape(self.coefficient))
        if len(sizes) > 1:
            raise ValueError(
                f"control, fresh and coefficient have {' or '.join(map(str, sorted(sizes)))} "
                "entries; make them agree"
            )


def _check_labels(labels: Array) -> None:
    wrong = labels[(labels < 0) | (labels > 1)]
    if wrong.size:
        raise ValueError(f"y holds the label {wrong[0]:g}; use 0 and 1")


def _generalised_gradient(inverse_link: Callable, theta: Array, row: PyTree) -> Array:
    """Return the gradient of a generalised linear model, on the row (x, y)."""
    x = _features(row)
    return x * (inverse_link((x * theta).sum()) - row[1].squeeze())


def _aggregated_gradient(
    inverse_link: Callable, theta: Array, nuisance: Array, row: PyTree
) -> Array:
    """Return the gradient of a generalised linear model, with ν in the place of x·y."""
    x = _features(row)
    return x * inverse_link((x * theta).sum()) - nuisance


# The models' statistics and gradients. A sweep over models stores these names in its labels.


def _features(row: PyTree) -> Array:
    return jnp.ravel(row[0])


def _last_part(row: PyTree) -> Array:
    return jnp.ravel(row[-1])


def _reward(row: PyTree) -> Array:
    return row[1].squeeze()


def _least_squares(theta: Array, nuisance: None, row: PyTree) -> Array:
    return _generalised_gradient(jnp.positive, theta, row)


def _logistic(theta: Array, nuisance: None, row: PyTree) -> Array:
    return _generalised_gradient(jax.nn.sigmoid, theta, row)


def _poisson(theta: Array, nuisance: None, row: PyTree) -> Array:
    return _generalised_gradient(jnp.exp, theta, row)


def _label_moment(row: PyTree) -> Array:
    return _features(row) * row[1].squeeze()


def _aggregated_linear(theta: Array, nuisance: Array, row: PyTree) -> Array:
    return _aggregated_gradient(jnp.positive, theta, nuisance, row)


def _aggregated_logistic(theta: Array, nuisance: Array, row: PyTree) -> Array:
    return _aggregated_gradient(jax.nn.sigmoid, theta, nuisance, row)


def _centred(theta: Array, nuisance: Array, row: PyTree) -> Array:
    x = jnp.append(jnp.ones_like(theta[0]), _features(row) - nuisance)
    return x * ((x * theta).sum() - row[1].squeeze())


def _controlled(coefficient: Array, theta: Array, nuisance: Array, row: PyTree) -> Array:
    return theta - row[0].squeeze() + (coefficient * (jnp.ravel(row[1]) - nuisance)).sum()
