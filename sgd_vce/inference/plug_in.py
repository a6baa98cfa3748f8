"""A model whose gradient has a running estimate plugged into it."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from ..core import inputs
from ..core.arrays import Array, PyTree
from ..core.dtypes import FLOAT64
from ..core.identity import Overridable, pinned


class PlugInModel(Overridable):
    """θ* solves E gradient(θ, ν*, row) = 0, where the nuisance ν* is E statistic(row).

    Give `gradient(theta, nuisance, row)`, or a `loss` of the same arguments. θ is a vector, and the
    statistic may be any pytree. With no statistic, the nuisance is None.
    """

    gradient: Callable | None
    statistic: Callable | None
    loss: Callable | None

    _pinned_methods: ClassVar = "g", "phi"

    def __init__(
        self,
        gradient: Callable | None = None,
        statistic: Callable | None = None,
        *,
        loss: Callable | None = None,
    ) -> None:
        if (gradient is None) == (loss is None):
            raise ValueError("a model needs a gradient or a loss; give one of the two")
        self.gradient = inputs.optional_function("gradient", gradient)
        self.statistic = inputs.optional_function("statistic", statistic)
        self.loss = inputs.optional_function("loss", loss)

    def g(self, theta: Array, nu: Array, row: PyTree) -> Array:
        """The gradient, for a nuisance laid out as a vector."""
        nuisance = self.nuisance(nu, row)
        if self.gradient is None:
            return jax.grad(self._loss)(theta, nuisance, row)
        gradient = inputs.returned("gradient", self.gradient(theta, nuisance, row), theta.dtype)
        inputs.check_output("gradient", jnp.atleast_1d(gradient), theta.shape)
        return jnp.atleast_1d(gradient)

    def phi(self, row: PyTree, dtype: Any) -> Array:
        """The statistic as a vector. With none it is one zero, as a `Problem` has q ≥ 1."""
        if self.statistic is None:
            return jnp.zeros(1, dtype)
        return ravel_pytree(self._statistic(row, dtype))[0]

    def nuisance(self, nu: Array, row: PyTree) -> PyTree:
        """A vector, in the shape of the statistic."""
        if self.statistic is None:
            return None
        return ravel_pytree(self._statistic(row, nu.dtype))[1](nu)

    def coefficients(self, columns: list[str]) -> list[str] | None:
        """θ's names, from those of the data's first part. None if the data does not decide them."""
        return None

    def check(self, rows: PyTree) -> None:
        """Refuse rows that the model does not fit."""

    def _loss(self, theta: Array, nuisance: PyTree, row: PyTree) -> Array:
        assert self.loss is not None
        value = inputs.returned("loss", self.loss(theta, nuisance, row), theta.dtype).squeeze()
        inputs.check_output("loss", value, ())
        return value

    def _statistic(self, row: PyTree, dtype: Any) -> PyTree:
        assert self.statistic is not None
        statistic = self.statistic(row)
        if not jax.tree.leaves(statistic):
            raise ValueError("statistic returns nothing; make it return a number or an array")
        return jax.tree.map(lambda x: inputs.returned("statistic", x, dtype), statistic)


def pinned_for(model: PlugInModel, theta: Array, row: PyTree) -> PlugInModel:
    """The model as it computes now, in float64, on a θ and a row of these shapes."""

    def rehearse(model: PlugInModel, dtype: Any) -> None:
        model.g(theta, model.phi(row, float), row)

    return pinned(model, rehearse, dtypes=[FLOAT64])
