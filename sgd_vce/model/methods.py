"""Methods, which turn a noisy gradient into the direction of a step, and projections."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..core import inputs
from ..core.arrays import Array, Number, PyTree, Scalar, ScalarLike, Vector, cast, is_traced
from ..core.cache import cache_by_value
from ..core.inputs import Component
from ..core.jax_internals import is_call_traced
from .parts import Part, describes


class Method(Part):
    """The base class of methods, which step by θ_{t+1} = θ_t − η_t · direction.

    Subclass it and write `direction`, and `init` if it has a state. Both are for one path.
    """

    _pinned_methods: ClassVar = "init", "direction"

    def init(self, theta: Vector) -> PyTree:
        """Make the method's state at the start.

        Args:
            theta: θ_1, of shape (p,).

        Returns:
            Any pytree of numbers. By default None.
        """
        return None

    @abstractmethod
    def direction(self, gradient: Vector, state: PyTree, theta: Vector) -> tuple[Vector, PyTree]:
        """Turn a noisy gradient into the direction of a step.

        Args:
            gradient: the noisy gradient at θ_t, with the error included, of shape (p,).
            state: from `init`, or from the previous step.
            theta: θ_t, of shape (p,).

        Returns:
            The direction, of shape (p,), and the new state.
        """

    @describes("init", "direction", otherwise=lambda self: False)
    def is_plain(self) -> bool:
        """Whether the direction is the gradient."""
        return False

    @describes("init", "direction")
    def momentum(self) -> Number | None:
        """Return β if the direction is m ← βm + (1 − β) · gradient from m = 0, or else None."""
        return None

    def check_fits(self, p: int) -> None:
        """Refuse a method that cannot step a vector of p entries."""

    def _rehearse(self, t: Scalar, theta: Vector, eps: Vector) -> None:
        state = self.init(theta)
        for _ in range(2):  # The first step may change the state's type.
            state = cast(jax.tree.map(jnp.asarray, state), t.dtype)
            _, state = self.direction(theta, state, theta)


class SGD(Method):
    """The default method, whose direction is the noisy gradient itself."""

    def direction(self, gradient: Vector, state: None, theta: Vector) -> tuple:
        return gradient, state

    def is_plain(self) -> bool:
        return True

    def momentum(self) -> Number:
        return 0.0


def as_decay_rate(name: str, value: Any) -> Array:
    """Return an argument as a number of at least 0 and below 1, or raise."""
    rate = inputs.as_scalar(name, value, least=0)
    if not is_traced(rate) and rate >= 1:
        raise ValueError(f"{name} is {rate:g}; give a number below 1")
    return rate


class Momentum(Method):
    """m ← βm + (1 − β) · gradient from m = 0, and the direction is the new m.

    Args:
        beta: at least 0, which is plain SGD, and below 1.

    Raises:
        ValueError: if `beta` is outside that range.
    """

    beta: ScalarLike = eqx.field(converter=partial(as_decay_rate, "beta"))

    def init(self, theta: Array) -> Array:
        return jnp.zeros_like(theta)

    def direction(self, gradient: Vector, state: Vector, theta: Vector) -> tuple:
        average = self.beta * state + (1 - self.beta) * gradient
        return average, average

    def momentum(self) -> Number:
        return self.beta


class OptaxMethod(Method):
    """The direction is an optax transformation's update. A problem wraps one in this."""

    start: Callable = eqx.field(converter=partial(inputs.as_function, "method.init"))
    update: Callable = eqx.field(converter=partial(inputs.as_function, "method.update"))

    def init(self, theta: Array) -> PyTree:
        return self.start(theta)

    def direction(self, gradient: Vector, state: PyTree, theta: Vector) -> tuple:
        # The engine carries floats in the run's precision, but optax may have chosen another.
        chosen = jax.eval_shape(lambda: self.start(theta))
        state = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), state, chosen)
        return self.update(gradient, state, theta)

    def check_fits(self, p: int) -> None:
        ones = partial(jnp.ones, p)  # It is called only under tracing, and so compiles nothing.
        error = inputs.catch_error(lambda: self.direction(ones(), self.init(ones()), ones()))
        if error:
            raise ValueError(
                f"method cannot update θ from its gradient alone ({str(error).splitlines()[0]}); "
                "give a transformation such as optax.scale_by_adam()"
            )
        state = jax.tree.leaves(jax.eval_shape(lambda: self.init(ones())))
        if any(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in state):
            raise ValueError("method holds a key, which all paths would share; put it in the noise")
        if not is_call_traced() and _is_climbing(self, np.ones(p)):
            raise ValueError(
                "method turns the gradient round, as optax.adam(rate) does, so θ − η_t · direction "
                "would climb; give it without the learning rate, as optax.scale_by_adam()"
            )


@cache_by_value
def _is_climbing(method: Method, gradient: Array) -> bool:
    """Whether the method's direction falls when the gradient rises."""

    def sum_directions(gradient: Vector) -> Scalar:
        theta = jnp.ones_like(gradient)

        def step(state: PyTree, _: None) -> tuple[PyTree, Vector]:
            direction, state = method.direction(gradient, state, theta)
            return state, direction

        # It takes a few steps, since a rate may warm up from 0.
        _, directions = jax.lax.scan(step, method.init(theta), length=16)
        return directions.sum()

    return bool(jax.jit(lambda g: sum_directions(g) < sum_directions(-g))(gradient))


def as_method(value: Any) -> Method:
    """Return a problem's `method` as a `Method`."""
    if value is None:
        return SGD()
    if isinstance(value, Method):
        return value
    if not all(callable(getattr(value, name, None)) for name in ("init", "update")):
        raise ValueError(
            f"method is {inputs.abridge(value)}; give one such as Momentum(0.9) or "
            "optax.scale_by_adam()"
        )
    return OptaxMethod(value.init, value.update)


class Projection(Component):
    """What a step's result is passed through. A problem wraps a function of θ in this."""

    function: Callable = eqx.field(converter=partial(inputs.as_function, "project"))

    def __call__(self, theta: Array) -> Array:
        projected = inputs.as_result("project", self.function(theta), theta.dtype)
        inputs.check_output("project", projected, theta.shape)
        return projected

    def _rehearse(self, t: Scalar, theta: Vector, eps: Vector) -> None:
        self(theta)


def as_projection(value: Any) -> Projection | None:
    """Return a problem's `project` as a `Projection`, or None."""
    return value if value is None or isinstance(value, Projection) else Projection(value)
