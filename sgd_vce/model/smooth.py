"""A user's word that a function of time is smooth."""

from collections.abc import Callable
from typing import Any

from ..core import inputs
from ..core.arrays import Array, Printed
from ..core.identity import as_given


class Smooth(Printed):
    """Declares a step size, gain, scale or remainder smooth, so that `exact_moments` may leap.

    From t = 512 on, the function must be defined between the whole times too, and must not jump,
    bend sharply or oscillate within a doubling of t. Powers and logarithms of t qualify.

    Args:
        function: of t.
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
