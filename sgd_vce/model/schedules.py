"""Schedules: the step size η_t as a function of time."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Int

from ..core import inputs
from ..core.arrays import Number, Scalar, ScalarLike
from .parts import Part, are_smooth, describes


def _is_power_law(schedule: "Schedule") -> bool:
    return schedule.power_law() is not None


class Schedule(Part):
    """The base class of step sizes η_t. Subclass it, and write `__call__`."""

    _pinned_methods: ClassVar = "__call__", "power_law"

    def __check_init__(self) -> None:
        self._pin_times()

    @abstractmethod
    def __call__(self, t: ScalarLike) -> Scalar:
        """Compute the step size.

        Args:
            t: the time, as a float. It starts at 1.

        Returns:
            η_t, a number.
        """

    def schedule(self, count: int | Int[jax.Array, ""]) -> Scalar:
        """Compute the step size for optax, as in `optax.sgd(step_size.schedule)`.

        Args:
            count: optax's count of the updates, which starts at 0.

        Returns:
            η at t = count + 1.
        """
        return self(jnp.asarray(count, float) + 1)

    @describes("__call__")
    def power_law(self) -> tuple[Number, Number] | None:
        """Return (D, α) if η_t = D · (t + offset)^−α at all times, and otherwise None."""
        return None

    @describes("__call__", otherwise=_is_power_law)
    def is_smooth(self) -> bool:
        """Say whether the functions of t are smooth, in the sense of `Smooth`.

        Returns:
            True to let `exact_moments` reach long horizons quickly. By default only a power law is.
        """
        return _is_power_law(self)

    def _rehearse_times(self, t: Scalar) -> None:
        self(t)
        self.power_law()


class StepSize(Schedule):
    """The step size η_t = D · (t + offset)^−α.

    A subclass declares any field that it adds as `eqx.field(kw_only=True)`.

    Args:
        D: above 0.
        alpha: the theorems need 1/2 < α < 1.
        offset: above −1. A large one shortens the first steps, and hardly changes the late ones.

    Raises:
        ValueError: if `D` or `offset` is out of range, or a number is not finite.

    Examples:
        >>> print(f"{vce.StepSize(D=2.0, alpha=0.75)(16.0):.2f}")
        0.25
    """

    D: ScalarLike = eqx.field(converter=partial(inputs.as_scalar, "D", above=0))
    alpha: ScalarLike = eqx.field(converter=partial(inputs.as_scalar, "alpha"))
    offset: ScalarLike = eqx.field(
        default=0.0, converter=partial(inputs.as_scalar, "offset", above=-1)
    )

    def __check_init__(self) -> None:
        # A subclass's field comes after `offset`, which would take the number that was meant for
        # it. A constructor that the user wrote has its own order.
        cls: Any = type(self)
        *earlier, last = cls.__match_args__
        if "offset" in earlier and cls.__dataclass_params__.init:
            raise ValueError(
                f"{cls.__name__}'s field {last} comes after offset, which is a StepSize's third "
                "argument; declare it with eqx.field(kw_only=True), and give it by name"
            )

    def __call__(self, t: ScalarLike) -> Scalar:
        if getattr(t, "shape", None) == () and getattr(t, "dtype", None) == jnp.int32:
            raise ValueError(
                "t is an int32, as optax's count from 0 is, but a StepSize counts from t = 1; "
                "give optax step_size.schedule, or give t as a float"
            )
        return self.D * (t + self.offset) ** -self.alpha  # type: ignore[return-value]

    def power_law(self) -> tuple[Number, Number] | None:
        return self.D, self.alpha


class StepFunction(Schedule):
    """η_t = function(t). A problem wraps a plain function in this."""

    function: Callable = eqx.field(converter=partial(inputs.as_function, "step_size"))

    def __call__(self, t: ScalarLike) -> Scalar:
        t = jnp.asarray(t) * 1.0  # An integer becomes a float, and a float keeps its precision.
        eta = inputs.as_result("step_size", self.function(t), t.dtype)
        inputs.check_output("step_size", eta, ())
        return eta

    def is_smooth(self) -> bool:
        return are_smooth(self.function)


def as_schedule(value: Any) -> Schedule:
    """Return a problem's `step_size` as a `Schedule`."""
    if isinstance(value, Schedule):
        return value
    if not callable(value) or isinstance(value, type):
        raise ValueError(
            f"step_size is {inputs.abridge(value)}; give one such as StepSize(D, alpha), "
            "or a function of t"
        )
    return StepFunction(value)
