"""Objectives F, with their gradients."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..core import inputs
from ..core.arrays import (
    Array,
    MatrixLike,
    Scalar,
    ScalarLike,
    Vector,
    VectorLike,
    is_traced,
    matvec,
)
from ..core.functions import run_python
from ..core.inputs import Size, list_sizes
from .parts import Part, describes, find_index_error, is_users

_ODD_SIZE = 1009  # A function that takes a θ of this size takes any.
# What the simulation calls to get F and its gradient.
_BEHAVIOUR = ("__call__", "grad", "grad_near")


class Curvature(NamedTuple):
    """Bounds on an objective's Hessian that hold everywhere.

    Args:
        mu: μ in μI ⪯ ∇²F.
        L: L in ∇²F ⪯ LI.
        lipschitz: the Lipschitz constant of ∇²F, in the operator norm.
    """

    mu: ScalarLike
    L: ScalarLike
    lipschitz: ScalarLike


class AbstractObjective(Part):
    """The base class of objectives F. To use a plain function, give it to `Objective`.

    Subclass it, declare the field `minimizer`, and write `__call__`.

    Attributes:
        minimizer: θ*, of shape (p,), or None to have it found by Newton's method.
    """

    minimizer: eqx.AbstractVar[Array | None]

    _pinned_methods: ClassVar = *_BEHAVIOUR, "curvature", "known_minimizer", "constant_hessian"

    @abstractmethod
    def __call__(self, theta: Vector) -> Scalar:
        """Evaluate the objective.

        Args:
            theta: θ, of shape (p,).

        Returns:
            F(θ), a number.
        """

    def grad(self, theta: Vector) -> Vector:
        """Compute the gradient. By default it comes from autodiff.

        Args:
            theta: θ, of shape (p,).

        Returns:
            ∇F(θ), of shape (p,).
        """
        return jax.grad(self.__call__)(theta)

    def grad_near(self, minimizer: Array, deviation: Array) -> Array:
        """Return ∇F(θ* + e), for the deviation e."""
        return self.grad(minimizer + deviation)  # type: ignore[arg-type]

    def hessian_at(self, theta: Array) -> Array:
        """Return ∇²F(θ)."""
        return jax.hessian(self.__call__)(theta)

    # A subclass that changes F gets these two back, and not the faster ones of its parent.
    describes("__call__", otherwise=grad)(grad)
    describes("__call__", "grad", otherwise=grad_near)(grad_near)

    @describes(*_BEHAVIOUR)
    def curvature(self) -> Curvature | None:
        """State the constants that the bounds need.

        Returns:
            The constants, or by default None, in which case they are searched for.
        """
        return None

    @describes(*_BEHAVIOUR)
    def known_minimizer(self) -> Array | None:
        """Return θ* if F is stationary there by construction, and otherwise None."""
        return None

    @describes(*_BEHAVIOUR)
    def constant_hessian(self) -> Array | None:
        """Return H if F is quadratic, and otherwise None."""
        return None

    @describes(*_BEHAVIOUR)
    def is_centred(self) -> bool:
        """Whether `grad_near` works on θ − θ* alone, and so never rounds θ."""
        return False

    @property
    def has_own_gradient(self) -> bool:
        """Whether the gradient was written by the user, and so may be wrong."""
        return is_users(type(self).grad) or is_users(type(self).grad_near)

    def check_fits(self, p: int, is_stated: bool) -> None:
        """Refuse a size of θ that F cannot take, although the shapes of the arguments allow it.

        `is_stated` says whether some argument gave p, which is otherwise 1.
        """

    def sizes(self) -> list[Size]:
        return list_sizes("objective.minimizer", self.minimizer, "p")

    def _rehearse(self, t: Scalar, theta: Vector, eps: Vector) -> None:
        self(theta)
        self.curvature()
        self.grad(theta)
        self.grad_near(theta, theta)
        self.known_minimizer()
        self.constant_hessian()


class CentredObjective(AbstractObjective):
    """An objective written in e = θ − θ*, so that a large θ* costs no precision."""

    H: Array
    minimizer: Array

    def __init__(self, H: Any, minimizer: Any = None) -> None:
        self.H = inputs.as_symmetric("H", H)
        self.minimizer = inputs.as_numbers(
            "minimizer", 0.0 if minimizer is None else minimizer, 0, 1
        )

    @abstractmethod
    def _slope(self, deviation: Array) -> Array:
        """Return ∇F(θ* + e), for the deviation e."""

    def grad(self, theta: Vector) -> Vector:
        return self._slope(theta - self.minimizer)  # type: ignore[return-value]

    def grad_near(self, minimizer: Array, deviation: Array) -> Array:
        return self._slope(deviation)

    def known_minimizer(self) -> Array:
        return self.minimizer

    def is_centred(self) -> bool:
        return True

    def sizes(self) -> list[Size]:
        return list_sizes("objective.H", self.H, "pp") + super().sizes()


class Quadratic(CentredObjective):
    """The objective F(θ) = eᵀHe / 2, with e = θ − minimizer.

    Args:
        H: a symmetric matrix of shape (p, p), or a number for that multiple of I.
        minimizer: θ*, a number or of shape (p,). By default 0.

    Raises:
        ValueError: if `H` is not symmetric, or a number is not finite.
    """

    # Without this, type checkers would make up a constructor from the fields.
    def __init__(self, H: MatrixLike, minimizer: VectorLike | None = None) -> None:
        super().__init__(H, minimizer)

    def __call__(self, theta: Vector) -> Scalar:
        deviation = theta - self.minimizer
        return deviation @ matvec(self.H, deviation) / 2

    def _slope(self, deviation: Array) -> Array:
        return matvec(self.H, deviation)

    def constant_hessian(self) -> Array:
        return self.H

    def curvature(self) -> Curvature:
        least, most = _extreme_eigenvalues(self.H)
        return Curvature(mu=least, L=most, lipschitz=0.0)


class LogCosh(CentredObjective):
    """The objective F(θ) = eᵀHe / 2 + weight · Σ log cosh e_i, with e = θ − minimizer.

    Args:
        H: a symmetric matrix of shape (p, p), or a number for that multiple of I.
        minimizer: θ*, a number or of shape (p,). By default 0.
        weight: at least 0.

    Raises:
        ValueError: if `H` is not symmetric, `weight` is negative, or a number is not finite.
    """

    weight: Array

    def __init__(
        self, H: MatrixLike, minimizer: VectorLike | None = None, weight: ScalarLike = 1.0
    ) -> None:
        super().__init__(H, minimizer)
        self.weight = inputs.as_scalar("weight", weight, least=0)

    def __call__(self, theta: Vector) -> Scalar:
        deviation = theta - self.minimizer
        log_cosh = jnp.logaddexp(deviation, -deviation) - jnp.log(2)  # `cosh` would overflow.
        return deviation @ matvec(self.H, deviation) / 2 + self.weight * log_cosh.sum()

    def _slope(self, deviation: Array) -> Array:
        return matvec(self.H, deviation) + self.weight * jnp.tanh(deviation)

    def curvature(self) -> Curvature:
        least, most = _extreme_eigenvalues(self.H)
        # The slope of tanh is from 0 to 1, and its second derivative is at most 4/√27.
        return Curvature(mu=least, L=most + self.weight, lipschitz=self.weight * 4 / 27**0.5)


class RidgeLogistic(AbstractObjective):
    """The mean logistic loss over the rows of X, plus ridge · ‖θ‖² / 2.

    Args:
        X: the features, of shape (n, p). No intercept column is added.
        y: the labels, of shape (n,): 0 and 1, or −1 and 1.
        ridge: at least 0.
        minimizer: θ*, of shape (p,). By default it is found by Newton's method.

    Raises:
        ValueError: if the shapes disagree, a label has another value, or `ridge` is negative.
    """

    X: Array
    y: Array
    ridge: Array
    minimizer: Array | None

    def __init__(
        self, X: MatrixLike, y: VectorLike, ridge: ScalarLike, minimizer: VectorLike | None = None
    ) -> None:
        self.X = inputs.as_numbers("X", X, 2)
        self.y = inputs.as_numbers("y", y, 1)
        self.ridge = inputs.as_scalar("ridge", ridge, least=0)
        self.minimizer = inputs.as_optional_vector("minimizer", minimizer)
        if len(self.y) != len(self.X):
            raise ValueError(
                f"y has {len(self.y)} labels and X has {len(self.X)} rows; give one label a row"
            )
        if not is_traced(self.y):
            labels = np.unique(self.y)
            if not (set(labels) <= {0, 1} or set(labels) <= {-1, 1}):
                raise ValueError(f"y holds {inputs.abridge(labels)}; use 0 and 1, or -1 and 1")

    def __call__(self, theta: Vector) -> Scalar:
        margins = jnp.where(self.y > 0, 1, -1) * matvec(self.X, theta)
        return jax.nn.softplus(-margins).mean() + self.ridge * theta @ theta / 2

    def grad(self, theta: Vector) -> Vector:
        residuals = jax.nn.sigmoid(matvec(self.X, theta)) - (self.y > 0)
        mean = matvec(self.X.T, residuals) / len(self.y)
        return jnp.add(mean, self.ridge * theta)

    def curvature(self) -> Curvature:
        # The sigmoid's slope is at most 1/4, and its second derivative at most 1/√108.
        _, most = _extreme_eigenvalues(self.X.T @ self.X / len(self.X))
        cubes = (self.X**2).sum(axis=1) ** 1.5
        return Curvature(mu=self.ridge, L=self.ridge + most / 4, lipschitz=cubes.mean() / 108**0.5)

    def sizes(self) -> list[Size]:
        return list_sizes("objective.X", self.X, "np") + super().sizes()


class Objective(AbstractObjective):
    """An objective from your own JAX function.

    A given gradient must match autodiff to three digits, at about 1000 points around θ* that
    lie as far out as the paths go. A given minimizer must be right to three digits, and is
    polished. Otherwise a run raises `ValueError`, or gives NaN if it is traced.

    Args:
        fn: `fn(theta)` returns F(θ), a number, for θ of shape (p,).
        gradient: `gradient(theta)` returns ∇F(θ), of shape (p,). By default it comes from autodiff.
        minimizer: θ*, of shape (p,), which is then checked. By default it is found by Newton's
            method.

    Raises:
        ValueError: if `fn` or `gradient` is not a function.

    Examples:
        >>> objective = vce.Objective(lambda theta: (jnp.exp(theta) - 2 * theta).sum())
        >>> parts = objective, vce.GaussianNoise(), vce.RunningMean()
        >>> problem = vce.Problem(*parts, vce.StepSize(0.5, 0.6), theta1=0.0)
        >>> print(f"{vce.minimizer(problem)[0]:.3f}")  # log 2
        0.693
    """

    fn: Callable
    gradient: Callable | None
    minimizer: Array | None

    def __init__(
        self, fn: Callable, gradient: Callable | None = None, minimizer: VectorLike | None = None
    ) -> None:
        self.fn = inputs.as_function("fn", fn)
        self.gradient = inputs.as_optional_function("gradient", gradient)
        self.minimizer = inputs.as_optional_vector("minimizer", minimizer)

    def __call__(self, theta: Vector) -> Scalar:
        value = inputs.as_result("objective.fn", self.fn(theta), theta.dtype)
        inputs.check_output("objective.fn", value.squeeze(), ())
        return value.squeeze()

    def grad(self, theta: Vector) -> Vector:
        if self.gradient is None:
            return super().grad(theta)
        gradient = inputs.as_result("objective.gradient", self.gradient(theta), theta.dtype)
        gradient = jnp.atleast_1d(gradient)
        inputs.check_output("objective.gradient", gradient, theta.shape)
        return gradient

    @property
    def has_own_gradient(self) -> bool:
        return self.gradient is not None or super().has_own_gradient

    def _rehearse(self, t: Scalar, theta: Vector, eps: Vector) -> None:
        self.fn(theta)
        if self.gradient is not None:
            self.gradient(theta)
        if type(self) is not Objective:  # Autodiff would double the time to build a problem.
            super()._rehearse(t, theta, eps)

    def check_fits(self, p: int, is_stated: bool) -> None:
        # JAX would clamp an index and broadcast a constant, and so hide a θ that is too short.
        error = find_index_error(lambda: run_python(self.fn, np.ones(p)), text="")
        if error:
            raise ValueError(f"objective.fn reads past θ's {p} entries; lengthen theta1") from error
        if not is_stated and inputs.catch_error(lambda: run_python(self.fn, jnp.ones(_ODD_SIZE))):
            # If it fails at size p too, this raises that error.
            jax.eval_shape(lambda: self(jnp.ones(p)))
            raise ValueError("objective.fn has a fixed size; give theta1 as a vector of that size")


def _extreme_eigenvalues(matrix: Array) -> tuple[Array, Array]:
    """Return the least and the largest eigenvalue of a symmetric matrix, or of a number."""
    eigenvalues = jnp.linalg.eigvalsh(jnp.atleast_2d(matrix))
    return eigenvalues[0], eigenvalues[-1]
