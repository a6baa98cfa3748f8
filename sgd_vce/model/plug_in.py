"""A model whose gradient has a running estimate plugged into it.

That nuisance moves by ν ← ν − γ h(θ, ν, row). The running mean of a statistic φ has h = ν − φ.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from ..core import inputs
from ..core.arrays import FLOAT64, Array, Number, PyTree
from ..core.functions import Overridable, pin


class PlugInModel(Overridable):
    """θ* solves E gradient(θ, ν*, row) = 0, where the nuisance ν* is E statistic(row).

    Or the nuisance is learned by its own SGD, ν ← ν − γ · nuisance_gradient(θ, ν, row), with the
    problem's `error` as γ. Then θ* and ν* together make both mean gradients zero.

    Args:
        gradient: `gradient(theta, nuisance, row)`, of θ's shape (p,).
        statistic: `statistic(row)`, any pytree of arrays. With none, the nuisance is None.
        loss: `loss(theta, nuisance, row)`, to differentiate in place of a `gradient`.
        hessian: `hessian(theta, nuisance, row)`, of shape (p, p), whose mean over the rows is H.
            Give it where autodiff cannot find H, as for a gradient that jumps.
        statistic_reads_theta: call `statistic(theta, row)` instead. Only a `DataProblem` can.
        nuisance_gradient: `nuisance_gradient(theta, nuisance, row)`, of the nuisance's shape, in
            place of a `statistic`. Only a `DataProblem` takes it.
        initial_nuisance: ν_0 for a `nuisance_gradient`. It also sets the nuisance's shape, and may
            be a number, a list, an array, or a dict or tuple of those.

    Raises:
        ValueError: unless exactly one of `gradient` and `loss` is given, or if a
            `nuisance_gradient` comes with a `statistic` or without its `initial_nuisance`.
    """

    gradient: Callable | None
    statistic: Callable | None
    loss: Callable | None
    hessian: Callable | None = None
    statistic_reads_theta: bool = eqx.field(default=False, static=True)
    nuisance_gradient: Callable | None = None
    initial_nuisance: PyTree = None

    _pinned_methods: ClassVar = "g", "phi", "smoothed", "residual"

    def __init__(
        self,
        gradient: Callable | None = None,
        statistic: Callable | None = None,
        *,
        loss: Callable | None = None,
        hessian: Callable | None = None,
        statistic_reads_theta: bool = False,
        nuisance_gradient: Callable | None = None,
        initial_nuisance: PyTree = None,
    ) -> None:
        if (gradient is None) == (loss is None):
            raise ValueError("a model needs a gradient or a loss; give one of the two")
        self.gradient = inputs.as_optional_function("gradient", gradient)
        self.statistic = inputs.as_optional_function("statistic", statistic)
        self.loss = inputs.as_optional_function("loss", loss)
        self.hessian = inputs.as_optional_function("hessian", hessian)
        self.statistic_reads_theta = inputs.as_flag("statistic_reads_theta", statistic_reads_theta)
        if nuisance_gradient is not None and statistic is not None:
            raise ValueError(
                "a model takes a statistic or a nuisance_gradient; give one of the two"
            )
        if (nuisance_gradient is None) != (initial_nuisance is None):
            raise ValueError(
                "nuisance_gradient and initial_nuisance go together; give both or none"
            )
        self.nuisance_gradient = inputs.as_optional_function("nuisance_gradient", nuisance_gradient)
        self.initial_nuisance = _as_nuisance(initial_nuisance)

    @property
    def has_nuisance(self) -> bool:
        """Whether it has a statistic or a learned nuisance."""
        return self.statistic is not None or self.learns_nuisance

    @property
    def learns_nuisance(self) -> bool:
        """Whether it has a `nuisance_gradient`."""
        return self.nuisance_gradient is not None

    def g(self, theta: Array, nu: Array, row: PyTree) -> Array:
        """Return one row's gradient, for a nuisance that is laid out as a vector."""
        nuisance = self.nuisance(nu, row, theta)
        if self.gradient is None:
            return jax.grad(self._evaluate_loss)(theta, nuisance, row)
        gradient = inputs.as_result("gradient", self.gradient(theta, nuisance, row), theta.dtype)
        inputs.check_output("gradient", jnp.atleast_1d(gradient), theta.shape)
        return jnp.atleast_1d(gradient)

    def smoothed(self, theta: Array, nu: Array, row: PyTree, bandwidth: Array | None) -> Array:
        """Return what to differentiate for H and M. It is `g`, unless the model supplies its H.

        Only a model with a `residual` reads the bandwidth, which `smoothing_bandwidth` gives.
        """
        if self.hessian is None:
            return self.g(theta, nu, row)
        # This has the value of g and its slope in ν, but the slope in θ that the user gave.
        fixed = lax.stop_gradient(theta)
        H = self.hessian(fixed, self.nuisance(nu, row, fixed), row)
        H = jnp.atleast_2d(inputs.as_result("hessian", H, theta.dtype))
        inputs.check_output("hessian", H, theta.shape * 2)
        return self.g(fixed, nu, row) + H @ (theta - fixed)

    def residual(self, theta: Array, nu: Array, row: PyTree) -> Array | None:
        """Return the number at whose change of sign `g` jumps, or None if nothing is smoothed."""
        return None

    def h(self, theta: Array, nu: Array, row: PyTree) -> Array:
        """Return one row's gradient for the nuisance, as a vector. A statistic's is ν − φ."""
        return -self.eps(theta, nu, 0, row)

    def eps(self, theta: Array, centre: Array, z: Number, row: PyTree) -> Array:
        """Return z − h(θ, centre + z, row), towards which the gain moves z = ν − centre."""
        if self.nuisance_gradient is None:
            # With h = ν − φ, z cancels. Leaving it out spares its rounding.
            return self.phi(row, theta.dtype, theta) - centre
        nuisance = self.nuisance(centre + z, row, theta)
        return z - _ravel_like(nuisance, self.nuisance_gradient(theta, nuisance, row))

    def phi(self, row: PyTree, dtype: Any, theta: Array | None = None) -> Array:
        """Return one row's statistic as a vector, or one zero if the model has no nuisance.

        A learned nuisance gives ν_0, so this is always a value that `g` and `h` can take.
        """
        if not self.has_nuisance:
            return jnp.zeros(1, dtype)  # A `Problem` has q ≥ 1.
        return ravel_pytree(self._evaluate_statistic(theta, row, dtype))[0]

    def nuisance(self, nu: Array, row: PyTree, theta: Array | None = None) -> PyTree:
        """Return the vector `nu` in the nuisance's own shape, as the user's functions take it."""
        if not self.has_nuisance:
            return None
        _, unravel = ravel_pytree(self._evaluate_statistic(theta, row, nu.dtype))
        return unravel(nu)  # type: ignore[arg-type]  # It takes NumPy arrays too.

    def coefficients(self, columns: list[str]) -> list[str] | None:
        """Name θ's coordinates. A subclass may override it.

        Args:
            columns: the names of the columns in the data's first part.

        Returns:
            p names, or by default None if the data does not decide them.
        """
        return None

    def check(self, rows: PyTree) -> None:
        """Check that rows suit the model. A subclass may override it, and by default all rows do.

        Args:
            rows: a pytree of arrays, with the rows along the first axis.

        Raises:
            ValueError: if they do not.
        """

    def _evaluate_loss(self, theta: Array, nuisance: PyTree, row: PyTree) -> Array:
        assert self.loss is not None
        value = inputs.as_result("loss", self.loss(theta, nuisance, row), theta.dtype).squeeze()
        inputs.check_output("loss", value, ())
        return value

    def _evaluate_statistic(self, theta: Array | None, row: PyTree, dtype: Any) -> PyTree:
        if self.statistic is None:
            statistic = self.initial_nuisance
        elif not self.statistic_reads_theta:
            statistic = self.statistic(row)
        elif theta is None:
            raise ValueError("statistic reads theta, so its mean is unknown; use a DataProblem")
        else:
            statistic = self.statistic(theta, row)
        if not jax.tree.leaves(statistic):
            raise ValueError("statistic returns nothing; make it return a number or an array")
        return jax.tree.map(lambda x: inputs.as_result("statistic", x, dtype), statistic)


def _as_nuisance(value: Any) -> PyTree:
    """Return `initial_nuisance` as a tree of arrays. A list is one array."""
    if value is None:
        return None

    def convert(part: Any) -> Array:
        return inputs.as_numbers("initial_nuisance", part, 0, 1, 2)

    nuisance = jax.tree.map(convert, value, is_leaf=lambda part: isinstance(part, list))
    if not jax.tree.leaves(nuisance):
        raise ValueError("initial_nuisance is empty; give a number or an array")
    return nuisance


def _ravel_like(nuisance: PyTree, output: PyTree) -> jax.Array:
    """Return the output of a `nuisance_gradient` as a vector, if it has the nuisance's shape."""
    parts = jax.tree.leaves(nuisance)
    structure: Any = jax.tree.structure(nuisance)
    try:
        outputs = structure.flatten_up_to(output)
    except ValueError:
        raise ValueError(
            f"nuisance_gradient returns shape {jax.tree.map(jnp.shape, output)}; make it return "
            f"shape {jax.tree.map(jnp.shape, nuisance)}, that of initial_nuisance"
        ) from None
    vectors = []
    for part, given in zip(parts, outputs, strict=True):
        array = inputs.as_result("nuisance_gradient", given, part.dtype)
        if not array.size == part.size == 1:
            inputs.check_output("nuisance_gradient", array, part.shape)
        vectors.append(array.ravel())
    return jnp.concatenate(vectors)


def smoothing_bandwidth(spread: Array, n: Number) -> Array:
    """Return the bandwidth for n rows whose residuals have the median absolute value `spread`."""
    return spread * n**-0.2


def pin_model(model: PlugInModel, theta: Array, row: PyTree) -> PlugInModel:
    """Return the model pinned to what it computes now, in float64, on such a θ and row."""

    def rehearse(model: PlugInModel, dtype: Any) -> None:
        nu = model.phi(row, float)
        model.g(theta, nu, row)
        model.residual(theta, nu, row)
        model.smoothed(theta, nu, row, jnp.ones(()))

    return pin(model, rehearse, dtypes=[FLOAT64])
