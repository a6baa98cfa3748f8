"""Schedules: the step size η_t as a function of time."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from inspect import get_annotations
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp

from ..core import inputs
from ..core.arrays import Array
from .parts import Part, describes
from .smooth import are_smooth


def _is_power_law(schedule: "Schedule") -> bool:
    return schedule.power_law() is not None


class Schedule(Part):
    """η_t for t = 1, 2, … Time arrives as one float."""

    _pinned_methods: ClassVar = "__call__", "power_law"

    def __check_init__(self) -> None:
        self._pin_times()

    @abstractmethod
    def __call__(self, t: Array) -> Array:
        """η_t."""

    def schedule(self, count: Array) -> Array:
        """η at t = count + 1, for optax, as in `optax.sgd(step_size.schedule)`."""
        return self(jnp.asarray(count, float) + 1)

    @describes("__call__")
    def power_law(self) -> tuple[Array, Array] | None:
        """(D, α) if η_t = D · (t + offset)^−α at all times."""
        return None

    @describes("__call__", otherwise=_is_power_law)
    def is_smooth(self) -> bool:
        """Whether η is as smooth in t as `Smooth` asks."""
        return _is_power_law(self)

    def _rehearse_times(self, t: Array) -> None:
        self(t), self.power_law()


_offset = partial(eqx.field, default=0.0, converter=partial(inputs.scalar, "offset", above=-1))


class StepSize(Schedule):
    """η_t = D · (t + offset)^−α.

    Args:
        D: above 0.
        alpha: the theorems need 1/2 < α < 1.
        offset: above −1. A large one keeps the first steps short, and leaves the late ones.
    """

    D: Array = eqx.field(converter=partial(inputs.scalar, "D", above=0))
    alpha: Array = eqx.field(converter=partial(inputs.scalar, "alpha"))
    offset: Array = _offset()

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
