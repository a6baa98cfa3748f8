"""The error process b_t: its protocol, no error, and general weights."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from ..core import inputs
from ..core.arrays import (
    Array,
    Key,
    NDArray,
    Number,
    PyTree,
    Scalar,
    ScalarLike,
    Vector,
    cast,
    matvec,
)
from ..core.inputs import Size, list_sizes
from .parts import Part, describes
from .rng import make_fixed_key

# What the simulation calls to get b_t.
BEHAVIOUR = ("init", "step", "reserve", "load", "remainder_at")
# One object, so that a loading that was left out can be told from a given 1.
NO_LOADING = np.broadcast_to(1.0, ())


class Hypothesis(NamedTuple):
    """A condition that a theorem needs.

    Args:
        statement: how an error message words it, such as "c > 1/2".
        holds: whether it is met. It may be traced.
    """

    statement: str
    holds: bool | Bool[NDArray, ""]


class WeightLimits(NamedTuple):
    """Theorem 2's limits for an error with scalar weights and the loading M.

    Args:
        square: the factor in Γ = square · MQMᵀ.
        mean: the factor in K = mean · M.
        hypotheses: the conditions under which these limits hold.
    """

    square: ScalarLike
    mean: ScalarLike
    hypotheses: tuple[Hypothesis, ...] = ()


def _as_loading(value: Any) -> Array:
    if value is None or value is NO_LOADING:
        return NO_LOADING
    return inputs.as_numbers("loading", value, 0, 2)


class ErrorProcess(Part):
    """The base class of errors b_t = loading @ signal_t + remainder(t).

    Subclass it, and write `init` and `step` for one path. For a new gain, subclass `GainProcess`
    instead, so that the theory can read its weights.

    Args:
        loading: M, of shape (p, r) for a signal of r entries, or a number for that multiple of I.
            By default 1.
        remainder: a function of t that returns δ_t, a number or of shape (p,). By default 0.
    """

    loading: Float[NDArray, "#p #r"] = eqx.field(default=None, converter=_as_loading, kw_only=True)
    remainder: Callable | None = eqx.field(
        default=None, converter=partial(inputs.as_optional_function, "remainder"), kw_only=True
    )

    _pinned_methods: ClassVar[tuple[str, ...]] = (
        "init",
        "step",
        "reserve",
        "weight_limits",
        "remainder_at",
        "load",
    )

    def __check_init__(self) -> None:
        self._pin_times()

    @abstractmethod
    def init(self, eps: Float[jax.Array, " q"], theta: Vector, key: Key) -> PyTree:
        """Make the state before t = 1.

        Args:
            eps: zeros of ε's shape (q,).
            theta: θ_1, of shape (p,).
            key: a JAX key of this path, for any randomness of the error's own.

        Returns:
            Any pytree of numbers.
        """

    @abstractmethod
    def step(
        self, state: PyTree, t: Scalar, eps: Float[jax.Array, " q"], theta: Vector, key: Key
    ) -> tuple[PyTree, Float[jax.Array, " r"]]:
        """Take in ε_t and θ_t.

        Args:
            state: from `init`, or from the previous step.
            t: the time, as a float. It starts at 1.
            eps: ε_t, of shape (q,).
            theta: θ_t, of shape (p,).
            key: a new JAX key for this path and time.

        Returns:
            The new state, and signal_t. The signal has an entry for each column of `loading`, or p
            entries if `loading` is a number.
        """

    def reserve(self, state: PyTree, steps: int) -> PyTree:
        """Make room for more steps. Override it only if the state grows with time.

        Args:
            state: the state so far.
            steps: how many more steps will be taken.

        Returns:
            The state, with arrays that are large enough.
        """
        return state

    @property
    def grows(self) -> bool:
        """Whether the state grows with time."""
        return type(self).reserve is not ErrorProcess.reserve

    @describes(*BEHAVIOUR)
    def is_linear(self) -> bool:
        """Whether b_t = Σ_s W_{t,s} ε_s + δ_t, with weights that the theory can read."""
        return False

    @describes(*BEHAVIOUR, "gain_at", "scale_at")
    def power_law(self) -> tuple[Number, Number] | None:
        """Return (a, ρ) for a gain with γ_t = a · t^−ρ for all t > 1 and m_t = 1, or else None."""
        return None

    @describes(*BEHAVIOUR, "gain_at", "scale_at", "weight")
    def weight_limits(self, alpha: ScalarLike) -> WeightLimits | None:
        """State the limits of the weights, which `limit_covariance` needs.

        Args:
            alpha: the exponent of the step size.

        Returns:
            The limits, or by default None for unknown.
        """
        return None

    def remainder_at(self, t: Array, p: int) -> Array:
        """Return δ_t, as a number or of shape (p,)."""
        delta = 0.0 if self.remainder is None else self.remainder(t)
        delta = inputs.as_result("error.remainder", delta, t.dtype)
        inputs.check_output("error.remainder", delta, (), (p,))
        return delta

    def load(self, signal: Array, t: Array, p: int) -> Array:
        """Return b_t, given signal_t."""
        signal = jnp.atleast_1d(inputs.as_result("error.step", signal, t.dtype))
        size = self.loading.shape[1] if self.loading.ndim else p
        if signal.shape != (size,):
            raise ValueError(
                f"error gives a signal of shape {signal.shape}, but θ has {p} entries; "
                f"give error.loading as a {p}×{signal.size} matrix"
            )
        b = matvec(self.loading, signal)
        return b if self.remainder is None else b + self.remainder_at(t, p)

    def sizes(self) -> list[Size]:
        return list_sizes("error.loading", self.loading, "p")

    def default_q(self, p: int) -> int:
        """Return the size that ε has if nothing else states it."""
        return self.loading.shape[1] if self.loading.ndim else p

    def _rehearse_times(self, t: Scalar) -> None:
        if self.remainder is not None:
            self.remainder(t)

    def _rehearse(self, t: Scalar, theta: Vector, eps: Vector) -> None:
        self._rehearse_times(t)
        key = make_fixed_key()
        state = self.init(eps, theta, key)
        for _ in range(2):  # The first step may change the state's type.
            state, signal = self.step(state, t, eps, theta, key)
            state = cast(jax.tree.map(jnp.asarray, state), t.dtype)
        self.load(signal, t, len(theta))
        self.remainder_at(t, len(theta))
        self.weight_limits(t)
        self.reserve(state, 1)


class NoError(ErrorProcess):
    """Ordinary SGD: b_t is 0, or the remainder alone.

    Args:
        loading: it multiplies a signal of zeros, so it can only set the size q of ε.
        remainder: a function of t that returns δ_t, a number or of shape (p,). By default 0.
    """

    def init(self, eps: Array, theta: Array, key: Array) -> None:
        return None

    def step(self, state: None, t: Array, eps: Array, theta: Array, key: Array) -> PyTree:
        return None, jnp.zeros(self.default_q(len(theta)), theta.dtype)

    def is_linear(self) -> bool:
        return True

    def weight_limits(self, alpha: ScalarLike) -> WeightLimits:
        return WeightLimits(square=0.0, mean=0.0)


class Weights(ErrorProcess):
    """An error with any weights: signal_t = Σ_{s ≤ t} W(t, s) ε_s.

    Each path stores all its ε_s, so T steps cost O(T²) time and O(T) memory.

    Args:
        W: `W(t, s)` returns a number, or a matrix with q columns. Both times are floats.
        loading: M, of shape (p, r) for a signal of r entries, or a number for that multiple of I.
            By default 1.
        remainder: a function of t that returns δ_t, a number or of shape (p,). By default 0.

    Raises:
        ValueError: if `W` is not a function.
    """

    W: Callable = eqx.field(converter=partial(inputs.as_function, "W"))

    _pinned_methods: ClassVar[tuple[str, ...]] = *ErrorProcess._pinned_methods, "weight"

    def _rehearse_times(self, t: Scalar) -> None:
        super()._rehearse_times(t)
        self.weight(t, t)

    def weight(self, t: Array, s: Array) -> Array:
        """Return W(t, s), as a number or a matrix."""
        weight = inputs.as_result("error.W", self.W(t, s), t.dtype)
        if weight.ndim not in (0, 2):
            raise ValueError(f"error.W returns shape {weight.shape}; return a number or a matrix")
        return weight

    def init(self, eps: Array, theta: Array, key: Array) -> Array:
        return eps[None]  # The state has a row for each ε_s.

    def is_linear(self) -> bool:
        return True

    def reserve(self, state: Array, steps: int) -> Array:
        return jnp.pad(state, ((0, steps), (0, 0)))

    def step(self, state: jax.Array, t: Array, eps: Array, theta: Array, key: Array) -> PyTree:
        history = state.at[t.astype(jnp.int32) - 1].set(eps)
        # Rows past t are still zero. W is never asked about them, as it may be undefined there.
        s = jnp.minimum(jnp.arange(1, len(history) + 1, dtype=t.dtype), t)
        weights = jax.vmap(self.weight, (None, 0))(t, s)
        product = "s,sq->q" if weights.ndim == 1 else "srq,sq->r"
        return history, jnp.einsum(product, weights, history)

    def sizes(self) -> list[Size]:
        weight = jax.eval_shape(lambda: self.weight(jnp.ones(()), jnp.ones(())))
        # With a number for a loading, the signal has θ's size.
        dimensions = "rq" if self.loading.ndim else "pq"
        return list_sizes("error.W(t, s)", weight, dimensions) + super().sizes()
