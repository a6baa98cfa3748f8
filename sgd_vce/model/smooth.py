"""A user's declaration that a function of time is smooth."""

from collections.abc import Callable
from typing import Any

from ..core import inputs
from ..core.arrays import Array, Printed
from ..core.identity import as_given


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
