"""Errors that track the innovations with a gain: z_t = z_{t−1} + γ_t (ε_t − z_{t−1})."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ..core import inputs
from ..core.arrays import Array, Key, Number, Scalar, ScalarLike, Vector, VectorLike, copy_with
from ..core.inputs import Size, list_sizes
from ..core.sums import Sum
from .errors import BEHAVIOUR, ErrorProcess, Hypothesis, WeightLimits
from .parts import are_smooth, describes, name_part

_as_initial = partial(inputs.as_optional_vector, "initial")


def _is_smooth_law(error: "GainProcess") -> bool:
    return error.power_law() is not None and are_smooth(error.remainder)


class GainProcess(ErrorProcess):
    """The base class of errors that track ε with a gain.

    The recursion is z_t = z_{t−1} + γ_t (ε_t − z_{t−1}), and signal_t = m_t z_t. Subclass it, and
    write `gain_at`. The simulation and the exact moments then both work.

    Args:
        loading: M, of shape (p, r) for a signal of r entries, or a number for that multiple of I.
            By default 1.
        remainder: a function of t that returns δ_t, a number or of shape (p,). By default 0.

    Examples:
        >>> class RootGain(vce.GainProcess):
        ...     def gain_at(self, t):
        ...         return t**-0.5
        >>> print(*(f"{w:.2f}" for w in vce.weights(RootGain(), 2)))
        0.29 0.71
    """

    # Where the gain tracks a nuisance, z is ν − ν*. This is ν*, unless `z0` allows for it already.
    # The converter makes equinox put the field in every instance, whatever its constructor.
    _origin: Array | None = eqx.field(default=None, init=False, repr=False, converter=lambda x: x)

    _pinned_methods: ClassVar[tuple[str, ...]] = (
        *ErrorProcess._pinned_methods,
        "gain_at",
        "scale_at",
        "z0",
        "power_law",
        "harmonic_rate",
    )

    @abstractmethod
    def gain_at(self, t: Scalar) -> Scalar:
        """Compute the gain.

        Args:
            t: the time, as a float. It starts at 1.

        Returns:
            γ_t, a number.
        """

    def scale_at(self, t: Scalar) -> Scalar:
        """Compute the factor that turns z_t into the signal.

        Args:
            t: the time, as a float. It starts at 1.

        Returns:
            m_t, a number. By default 1.
        """
        return jnp.ones_like(t)

    @property
    def z0(self) -> Array | None:
        """z_0, or None for 0."""
        return None

    @property
    def _start(self) -> Array | None:
        """z_0 measured from the origin, or None for 0."""
        if self._origin is None:
            return self.z0
        return (0 if self.z0 is None else self.z0) - self._origin

    def is_linear(self) -> bool:
        return True

    @describes(*BEHAVIOUR, "gain_at", "scale_at")
    def harmonic_rate(self) -> Number | None:
        """Return c if γ_t = c/t from t = 1 on and m_t = 1, and otherwise None."""
        return None

    @describes(*BEHAVIOUR, "gain_at", "scale_at", otherwise=_is_smooth_law)
    def is_smooth(self) -> bool:
        """Say whether the functions of t are smooth, in the sense of `Smooth`.

        Returns:
            True to let `exact_moments` reach long horizons quickly. By default only a power law is.
        """
        return _is_smooth_law(self)

    def init(self, eps: Array, theta: Array | None, key: Key | None) -> Sum:
        return Sum.from_value(eps if self._start is None else eps + self._start)

    def step(
        self, state: Sum, t: Scalar, eps: Vector, theta: Vector | None, key: Key | None
    ) -> tuple:
        # Late increments are far smaller than z, so the sum is compensated.
        z = state.add(self.gain_at(t) * (eps - state.value))
        return z, self.scale_at(t) * z.value

    def sizes(self) -> list[Size]:
        of_loading = list_sizes("error.loading", self.loading, "pq")
        return of_loading + list_sizes("error.initial", self.z0, "q")

    def _rehearse_times(self, t: Scalar) -> None:
        super()._rehearse_times(t)
        self.gain_at(t)
        self.scale_at(t)
        _ = self.z0  # A subclass may compute it.
        self.power_law()
        self.harmonic_rate()


class RunningMean(GainProcess):
    """The gain γ_t = 1/t, whose signal is the mean of ε_1, …, ε_t.

    Args:
        loading: M, of shape (p, r) for a signal of r entries, or a number for that multiple of I.
            By default 1.
        remainder: a function of t that returns δ_t, a number or of shape (p,). By default 0.
    """

    def gain_at(self, t: Scalar) -> Scalar:
        return 1 / t

    def power_law(self) -> tuple[Number, Number]:
        return 1.0, 1.0

    def harmonic_rate(self) -> Number:
        return 1.0

    def weight_limits(self, alpha: ScalarLike) -> WeightLimits:
        return WeightLimits(square=2.0, mean=1.0)


class HarmonicGain(GainProcess):
    """The gain γ_t = c/t, which is not clipped at 1.

    Args:
        c: at least 0. Theorem 2 needs c > 1/2.
        initial: z_0, a number or of shape (q,). By default 0.
        loading: M, of shape (p, r) for a signal of r entries, or a number for that multiple of I.
            By default 1.
        remainder: a function of t that returns δ_t, a number or of shape (p,). By default 0.

    Raises:
        ValueError: if `c` is negative or is not a finite number.
    """

    c: ScalarLike = eqx.field(converter=partial(inputs.as_scalar, "c", least=0))
    initial: VectorLike | None = eqx.field(default=None, converter=_as_initial)

    @property
    def z0(self) -> Array | None:
        return self.initial  # type: ignore[return-value]  # The converter made it an array.

    def gain_at(self, t: Scalar) -> Scalar:
        return self.c / t  # type: ignore[return-value]

    def power_law(self) -> tuple[Number, Number]:
        return self.c, 1.0

    def harmonic_rate(self) -> Number:
        return self.c

    def weight_limits(self, alpha: ScalarLike) -> WeightLimits:
        has_limit = self.c > 0.5
        # The `where` keeps a division by 0 out of the result and its derivative.
        square = 2 * self.c / jnp.where(has_limit, 2 * self.c - 1, 1)
        return WeightLimits(square, 1.0, (Hypothesis("c > 1/2", has_limit),))


class PowerGain(GainProcess):
    """The gain γ_1 = 1, and then γ_t = a · t^−ρ.

    Args:
        a: at least 0.
        rho: Theorem 2 needs max(1/2, 2α − 1) < ρ < 1, or else ρ = 1 and a > 1/2.
        loading: M, of shape (p, r) for a signal of r entries, or a number for that multiple of I.
            By default 1.
        remainder: a function of t that returns δ_t, a number or of shape (p,). By default 0.

    Raises:
        ValueError: if `a` is negative, or either is not a finite number.
    """

    a: ScalarLike = eqx.field(converter=partial(inputs.as_scalar, "a", least=0))
    rho: ScalarLike = eqx.field(converter=partial(inputs.as_scalar, "rho"))

    def gain_at(self, t: Scalar) -> Scalar:
        return jnp.where(t == 1, 1, self.a * t**-self.rho)

    def power_law(self) -> tuple[Number, Number]:
        return self.a, self.rho

    def weight_limits(self, alpha: ScalarLike) -> WeightLimits:
        # At ρ = 1 it is the harmonic gain c = a, but for its first value, which the limits forget.
        is_harmonic = (self.rho == 1) & (self.a > 0.5)
        square = jnp.where(is_harmonic, 2 * self.a / jnp.where(is_harmonic, 2 * self.a - 1, 1), 1)
        # The slack keeps a point on the line from passing because 2α − 1 rounds down.
        is_above_line = self.rho > 2 * alpha - 1 + inputs.ROUNDING
        is_in_range = (self.rho > 0.5) & (self.rho < 1)
        hypotheses = (
            Hypothesis("a > 0", self.a > 0),
            Hypothesis("1/2 < rho < 1 (or rho = 1 with a > 1/2)", is_in_range | is_harmonic),
            Hypothesis("rho > 2 alpha - 1", is_above_line | (is_harmonic & (alpha < 1))),
        )
        return WeightLimits(square, 1.0, hypotheses)


class BuiltInGain(GainProcess):
    """Any of the three gains above, so that a sweep over them has one structure and one program.

    It is only simulated. The theory needs to know which it has.
    """

    is_harmonic: Array
    c: Array
    a: Array
    rho: Array
    initial: Array

    @property
    def z0(self) -> Array:
        return self.initial

    def gain_at(self, t: Scalar) -> Scalar:
        return jnp.where(self.is_harmonic, self.c / t, jnp.where(t == 1, 1, self.a * t**-self.rho))


def as_built_in_gain(error: ErrorProcess, q: int) -> ErrorProcess:
    """Return one of the three built-in gains as a `BuiltInGain`, and any other error as it is."""
    if type(error) not in (RunningMean, HarmonicGain, PowerGain):  # A subclass may differ.
        return error
    assert isinstance(error, GainProcess)
    dtype = error.loading.dtype
    # A number that this gain lacks is 1, which makes the running mean a harmonic gain.
    c, a, rho = (np.asarray(getattr(error, name, 1), dtype) for name in ("c", "a", "rho"))
    initial = np.full(q, 0 if error._start is None else error._start, dtype)
    gain = BuiltInGain(np.array(type(error) is not PowerGain), c, a, rho, initial)
    return copy_with(gain, loading=error.loading, remainder=error.remainder)


class CustomGain(GainProcess):
    """A gain from your own function of time.

    Args:
        gain: `gain(t)` returns γ_t, a number. The time is a float, from 1.
        scale: `scale(t)` returns m_t, the factor on z_t. By default 1.
        initial: z_0, a number or of shape (q,). By default 0.
        loading: M, of shape (p, r) for a signal of r entries, or a number for that multiple of I.
            By default 1.
        remainder: a function of t that returns δ_t, a number or of shape (p,). By default 0.

    Raises:
        ValueError: if `gain` or `scale` is not a function.
    """

    gain: Callable = eqx.field(converter=partial(inputs.as_function, "gain"))
    scale: Callable | None = eqx.field(
        default=None, converter=partial(inputs.as_optional_function, "scale")
    )
    initial: VectorLike | None = eqx.field(default=None, converter=_as_initial)

    @property
    def z0(self) -> Array | None:
        return self.initial  # type: ignore[return-value]  # The converter made it an array.

    def gain_at(self, t: Scalar) -> Scalar:
        return _evaluate("error.gain", self.gain, t)

    def scale_at(self, t: Scalar) -> Scalar:
        if self.scale is None:
            return super().scale_at(t)
        return _evaluate("error.scale", self.scale, t)

    def is_smooth(self) -> bool:
        return are_smooth(self.gain, self.scale, self.remainder)


def check_gain(error: object) -> None:
    """Refuse an error that is not a gain."""
    if not isinstance(error, GainProcess):
        raise ValueError(f"error is {inputs.abridge(error)}; give a gain, such as RunningMean()")


def check_tracking_gain(error: Any) -> None:
    """Refuse an error that is not a plain weighted mean, as ν_t would not estimate ν*."""
    check_gain(error)
    if not error.is_linear():
        raise ValueError(f"error is {name_part(error)}; give a plain gain to track a nuisance")
    overrides_scale = type(error).scale_at not in (GainProcess.scale_at, CustomGain.scale_at)
    if error.remainder or overrides_scale or (isinstance(error, CustomGain) and error.scale):
        raise ValueError("error has a scale or a remainder; give a plain gain to track a nuisance")


def _evaluate(name: str, function: Callable, t: Scalar) -> Scalar:
    """Return `function(t)`, or refuse it if it is not one number."""
    value = inputs.as_result(name, function(t), t.dtype)
    inputs.check_output(name, value, ())
    return value
