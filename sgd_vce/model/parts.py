"""How a part of a problem says what it is, and a trial of a user's indices.

The simulation calls a part's behaviour, such as a step size's `__call__`. The theory relies on
closed forms, such as its `power_law()`. A subclass that overrides the behaviour must not inherit
those, just as one that overrides `__eq__` does not inherit `__hash__`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from ..core import inputs
from ..core.arrays import Array, Printed
from ..core.functions import as_given
from ..core.inputs import Component

_Method = TypeVar("_Method", bound=Callable)


class Part(Component):
    """A component whose subclasses inherit only the closed forms that are still true."""

    def __init_subclass__(cls, **options: Any) -> None:
        for name, (behaviour, otherwise) in _collect_closed_forms(cls).items():
            # The closed form cannot know what these classes changed after it was written.
            owner = _list_definers(cls, name)[0]
            later = cls.__mro__[: cls.__mro__.index(owner)]
            if any(_find_overrider(cls, method) in later for method in behaviour):
                setattr(cls, name, otherwise)
        super().__init_subclass__(**options)  # Last, as it wraps a mixin's methods in `cls`.


def _return_none(self: Any, *arguments: Any) -> None:
    return None


def describes(*behaviour: str, otherwise: Callable = _return_none) -> Callable[[_Method], _Method]:
    """Mark a method of a `Part` as a closed form of the methods named in `behaviour`.

    A subclass that overrides one of those gets `otherwise` in its place, which by default returns
    None, unless it defines the closed form again. Filling in an abstract method overrides nothing.
    """

    def mark(method: Any) -> Any:
        method.describes = behaviour, otherwise
        return method

    return mark


def name_part(part: Part) -> str:
    """Return the part's class for a message, with the behaviour that a user's class overrides."""
    cls = type(part)
    behaviour = {name for names, _ in _collect_closed_forms(cls).values() for name in names}
    changed = sorted(
        name for name in behaviour if _find_overrider(cls, name) and is_users(getattr(cls, name))
    )
    if not changed:
        return cls.__name__
    return f"{cls.__name__} (it overrides {' and '.join(changed)})"


def is_users(method: Callable) -> bool:
    """Whether a method was written outside this package."""
    return not method.__module__.startswith("sgd_vce.")


def _collect_closed_forms(cls: type) -> dict[str, tuple]:
    """Return the (behaviour, otherwise) of each closed form in a class or its bases, by name."""
    return {
        name: member.describes
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if hasattr(member, "describes")
    }


def _list_definers(cls: type, name: str) -> list[type]:
    """Return the classes that give the method a body, beginning with the one in force."""
    return [
        base
        for base in cls.__mro__
        if name in vars(base) and not getattr(vars(base)[name], "__isabstractmethod__", False)
    ]


def _find_overrider(cls: type, name: str) -> type | None:
    """Return the class whose method is in force, or None if that replaces no other."""
    definers = _list_definers(cls, name)
    return definers[0] if len(definers) > 1 else None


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
            raise ValueError(f"function is {inputs.abridge(self.function)}; give a function of t")

    def __call__(self, t: Array) -> Array:
        return self.function(t)


def are_smooth(*functions: Any) -> bool:
    """Whether every function is declared smooth, or is None."""
    return all(x is None or isinstance(as_given(x), Smooth) for x in functions)


def find_index_error(call: Callable, text: str = "out of bounds") -> BaseException | None:
    """Return the `IndexError` that `call` meets, if it meets one whose message has `text`.

    JAX clamps an index past the end, so `call` must run the user's Python on NumPy arrays.
    """
    error = inputs.catch_error(call)
    for suspect in error, getattr(error, "__cause__", None):
        if isinstance(suspect, IndexError) and text in str(suspect):
            return suspect
    return None
