"""Schedules: the step size η_t as a function of time."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from inspect import get_annotations
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Int

from ..core import inputs
from ..core.arrays import Array, Scalar, ScalarLike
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
    def power_law(self) -> tuple[Array, Array] | None:
        """(D, α) if η_t = D · (t + offset)^−α at all times."""
        return None

    @describes("__call__", otherwise=_is_power_law)
    def is_smooth(self) -> bool:
        """Say whether the functions of t are smooth, in the sense of `Smooth`.

        Returns:
            True to let `exact_moments` reach long horizons quickly. By default only a power law is.
        """
        return _is_power_law(self)

    def _rehearse_times(self, t: Array) -> None:
        self(t), self.power_law()


_offset = partial(eqx.field, default=0.0, converter=partial(inputs.scalar, "offset", above=-1))


class StepSize(Schedule):
    """The step size η_t = D · (t + offset)^−α.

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

    D: ScalarLike = eqx.field(converter=partial(inputs.scalar, "D", above=0))
    alpha: ScalarLike = eqx.field(converter=partial(inputs.scalar, "alpha"))
    offset: ScalarLike = _offset()

    def __init_subclass__(cls, **options: Any) -> None:
        """A subclass's own fields come straight after D and α, so its offset is given by name."""
        if "offset" not in (own := get_annotations(cls)):
            cls.__annotations__, cls.offset = own | {"offset": Array}, _offset(kw_only=True)
        super().__init_subclass__(**options)

    def __call__(self, t: Array) -> Array:
        if eqx.is_array(t) and t.shape == () and t.dtype == jnp.int32:
            raise ValueError(
                "t is an int32, as optax's count from 0 is, but a StepSize counts from t = 1; "
                "give optax step_size.schedule, or give t as a float"
            )
        return self.D * (t + self.offset) ** -self.alpha

    def power_law(self) -> tuple[Array, Array] | None:
        return self.D, self.alpha


class StepFunction(Schedule):
    """η_t = function(t). A problem wraps a plain function in this."""

    function: Callable = eqx.field(converter=partial(inputs.function, "step_size"))

    def __call__(self, t: Array) -> Array:
        t = jnp.asarray(t) * 1.0
        eta = inputs.returned("step_size", self.function(t), t.dtype)
        inputs.check_output("step_size", eta, ())
        return eta

    def is_smooth(self) -> bool:
        return are_smooth(self.function)


def as_schedule(value: Any) -> Schedule:
    """The converter of a problem's `step_size`."""
    if isinstance(value, Schedule):
        return value
    if not callable(value) or isinstance(value, type):
        raise ValueError(
            f"step_size is {inputs.brief(value)}; give one such as StepSize(D, alpha), "
            "or a function of t"
        )
    return StepFunction(value)
