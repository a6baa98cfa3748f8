"""Methods: how a noisy gradient becomes the direction of a step."""

from abc import abstractmethod

from ..core.arrays import Array, PyTree
from ..core.inputs import Component


class Method(Component):
    """θ_{t+1} = θ_t − η_t · direction. Both functions are for one path."""

    def init(self, theta: Array) -> PyTree:
        """The method's state at θ_1."""
        return None

    @abstractmethod
    def direction(self, gradient: Array, state: PyTree, theta: Array) -> tuple[Array, PyTree]:
        """The direction of the step from `theta`, and the new state."""


class SGD(Method):
    """The direction is the gradient."""

    def direction(self, gradient: Array, state: None, theta: Array) -> tuple[Array, None]:
        return gradient, state
