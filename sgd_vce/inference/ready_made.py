"""Plug-in models that are often needed. Their data is a tuple, and θ_1 is 0 unless given."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from ..core import inputs
from ..core.arrays import Array, PyTree
from .plug_in import PlugInModel


class _Regression(PlugInModel):
    def __init__(self, gradient: Callable, statistic: Callable) -> None:
        super().__init__(gradient, statistic)

    def coefficients(self, columns: list[str]) -> list[str]:
        return columns

    def check(self, rows: PyTree) -> None:
        pair = isinstance(rows, tuple) and len(rows) == 2
        if not pair or rows[0].ndim > 2 or rows[1].size != len(rows[1]):
            raise ValueError(
                f"{type(self).__name__} needs a table and one column; give the data as (X, y)"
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
        for label in rows[1][(rows[1] < 0) | (rows[1] > 1)][:1]:
            raise ValueError(f"y holds the label {label:g}; use 0 and 1")


class CentredRegression(_Regression):
    """y ≈ θ_0 + (x − ν)·θ_1:, where ν is the mean of x. So θ_0 is the mean of y."""

    def __init__(self) -> None:
        super().__init__(_centred, _features)

    def coefficients(self, columns: list[str]) -> list[str]:
        return ["intercept", *columns]


class ControlVariateMean(PlugInModel):
    """The mean of y − coefficient · (control − ν), where ν is the control's mean.

    The data is (y, control), or (y, control, fresh) to learn ν from other draws of the control.
    """

    def __init__(self, coefficient: Any = 1.0) -> None:
        coefficient = inputs.numbers("coefficient", coefficient, 0, 1)
        super().__init__(Partial(_controlled, coefficient), _last_part)

    def coefficients(self, columns: list[str]) -> list[str]:
        return ["mean"]

    def check(self, rows: PyTree) -> None:
        parts = rows if isinstance(rows, tuple) else ()
        if len(parts) not in (2, 3) or parts[0].size != len(parts[0]):
            raise ValueError(
                "ControlVariateMean needs one column and its controls; give the data as "
                "(y, control) or (y, control, fresh)"
            )
        (coefficient,) = jax.tree.leaves(self)
        sizes = {part[0].size for part in parts[1:]} | set(np.shape(coefficient))
        if len(sizes) > 1:
            raise ValueError(
                f"control, fresh and coefficient have {' or '.join(map(str, sorted(sizes)))} "
                "entries; make them agree"
            )


def _features(row: PyTree) -> Array:
    return jnp.ravel(row[0])


def _last_part(row: PyTree) -> Array:
    return jnp.ravel(row[-1])


def _label_moment(row: PyTree) -> Array:
    return _features(row) * row[1].squeeze()


def _aggregated(link: Callable, theta: Array, nuisance: Array, row: PyTree) -> Array:
    x = _features(row)
    return x * link((x * theta).sum()) - nuisance


def _aggregated_linear(theta: Array, nuisance: Array, row: PyTree) -> Array:
    return _aggregated(jnp.positive, theta, nuisance, row)


def _aggregated_logistic(theta: Array, nuisance: Array, row: PyTree) -> Array:
    return _aggregated(jax.nn.sigmoid, theta, nuisance, row)


def _centred(theta: Array, nuisance: Array, row: PyTree) -> Array:
    x = jnp.append(jnp.ones_like(theta[0]), _features(row) - nuisance)
    return x * ((x * theta).sum() - row[1].squeeze())


def _controlled(coefficient: Array, theta: Array, nuisance: Array, row: PyTree) -> Array:
    return theta - row[0].squeeze() + (coefficient * (jnp.ravel(row[1]) - nuisance)).sum()
