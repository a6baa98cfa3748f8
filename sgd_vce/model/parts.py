"""TODO"""

from collections.abc import Callable
from typing import Any, TypeVar

from ..core import inputs
from ..core.arrays import Array, Printed
from ..core.functions import as_given
from ..core.inputs import Component

# SECTION: How a part of a problem says what it is.
#
# The simulation calls a part's behaviour, such as a step size's `__call__`. The theory relies on
# closed forms, such as its `power_law()`. A subclass that overrides the behaviour must not inherit
# those, just as one that overrides `__eq__` does not inherit `__hash__`.

Method = TypeVar("Method", bound=Callable)


def _unknown(self: Any, *arguments: Any) -> None:
    return None


def describes(*behaviour: str, otherwise: Callable = _unknown) -> Callable[[Method], Method]:
    """Mark a method of a `Part` as a closed form of the methods named in `behaviour`.

    A subclass that overrides one of those gets `otherwise` in its place, which by default returns
    None, unless it defines the closed form again. Filling in an abstract method overrides nothing.
    """

    def mark(method: Any) -> Any:
        method.describes = behaviour, otherwise
        return method

    return mark


class Part(Component):
    """A component whose subclasses inherit only the closed forms that are still true."""

    def __init_subclass__(cls, **options: Any) -> None:
        for name, (behaviour, otherwise) in _closed_forms(cls).items():
            stated = _definitions(cls, name)[0]
            later = cls.__mro__[: cls.__mro__.index(stated)]
            if any(_overrider(cls, method) in later for method in behaviour):
                setattr(cls, name, otherwise)
        super().__init_subclass__(**options)  # Last, as it wraps a mixin's methods in `cls`.


def named(part: Part) -> str:
    """For a message: the part's class, and the behaviour that a user's subclass overrides."""
    cls = type(part)
    behaviour = {method for methods, _ in _closed_forms(cls).values() for method in methods}
    changed = sorted(method for method in behaviour if _is_users_override(cls, method))
    return cls.__name__ + (f" (it overrides {' and '.join(changed)})" if changed else "")


def _is_users_override(cls: type, name: str) -> bool:
    overrides = _overrider(cls, name) is not None
    return overrides and not getattr(cls, name).__module__.startswith("sgd_vce.")


def _closed_forms(cls: type) -> dict[str, tuple]:
    members = (pair for base in reversed(cls.__mro__) for pair in vars(base).items())
    return {name: member.describes for name, member in members if hasattr(member, "describes")}


def _definitions(cls: type, name: str) -> list[type]:
    """The classes that give the method a body, beginning with the one in force."""
    defining = (base for base in cls.__mro__ if name in vars(base))
    return [x for x in defining if not getattr(vars(x)[name], "__isabstractmethod__", False)]


def _overrider(cls: type, name: str) -> type | None:
    definitions = _definitions(cls, name)
    return definitions[0] if len(definitions) > 1 else None


# SECTION: A user's declaration that a function of time is smooth.


class Smooth(Printed):
    """Declares that a step size, gain, scale or remainder is a smooth function of time.

    `exact_moments` can then cover many steps at once, and reach very long horizons. From t = 512
    on, the function must also be defined between whole times, and must not jump, bend sharply or
    oscillate within a doubling of t. Powers and logarithms of t qualify.

    Args:
        function: a function of t.

    Raises:
        ValueError: if `function` is not callable.
    """

    function: Callable

    def __check_init__(self) -> None:
        if not callable(self.function):
            raise ValueError(f"function is {inputs.brief(self.function)}; give a function of t")

    def __call__(self, t: Array) -> Array:
        return self.function(t)


def are_smooth(*functions: Any) -> bool:
    """Whether each is declared smooth, or is None."""
    return all(x is None or isinstance(as_given(x), Smooth) for x in functions)
