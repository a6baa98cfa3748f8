"""Methods, which turn a noisy gradient into the direction of a step, and projections."""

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
from ..core.derivatives import reads_argument
from ..core.functions import pin
from ..core.inputs import Component
from ..core.jax_internals import eval_context, is_call_traced
from .parts import Part, describes
from .rng import Counter, Counts, Rng, Variates, make_fixed_key

_BEHAVIOUR = "init", "direction", "step"


class Now:
    """One path as it takes the step from t to t + 1, as `Method.step` receives it.

    Attributes:
        t: the time, as a float.
        step_size: η_t.
        theta: θ_t, of shape (p,).
        gradient: the noisy gradient at θ_t, with the error included, of shape (p,).
        row: the step's row, or None on a `Problem`. A minibatch has its rows on a leading axis.
        rng: an `Rng` with numbers of its own, so that the noise of a seed does not change.
    """

    def __init__(
        self,
        t: Scalar,
        step_size: Scalar,
        theta: Vector,
        gradient: Vector,
        gradient_at: Callable[[Vector], Vector],
        row: PyTree,
        rng: Rng,
    ) -> None:
        self.t = t
        self.step_size = step_size
        self.theta = theta
        self.gradient = gradient
        self._gradient_at = gradient_at
        self.row = row
        self.rng = rng

    def gradient_at(self, theta: Vector) -> Vector:
        """Take the noisy gradient again at another point. JAX can differentiate it.

        Args:
            theta: the point, of shape (p,).

        Returns:
            The gradient there, with this step's row or noise and its nuisance, of shape (p,).

        Raises:
            ValueError: if `theta` has another shape.
        """
        theta = jnp.asarray(theta, self.theta.dtype)
        if theta.shape != self.theta.shape:
            raise ValueError(
                f"now.gradient_at gets shape {theta.shape}; give it shape {self.theta.shape}"
            )
        return self._gradient_at(theta)


class Method(Part):
    """The base class of methods, which step by θ_{t+1} = θ_t − η_t · direction.

    Subclass it and write `step`, or its short form `direction`. Add `init` if it has a state. All
    are for one path. The numbers in its fields can be swept, tuned and differentiated.

    Examples:
        >>> class Extragradient(vce.Method):
        ...     def step(self, state, now):
        ...         return now.gradient_at(now.theta - now.step_size * now.gradient), state
        >>> parts = vce.Quadratic(1.0), vce.GaussianNoise(0.0, 0.0), vce.NoError()
        >>> problem = vce.Problem(*parts, vce.StepSize(0.5, 0.6), 1.0, method=Extragradient())
        >>> float(vce.simulate(problem, jax.random.key(0), 2, 1).last[0, 0])
        0.75
    """

    _pinned_methods: ClassVar = _BEHAVIOUR

    def __check_init__(self) -> None:
        if not self.has_own_step and type(self).direction is Method.direction:
            raise TypeError(f"{type(self).__name__} is a Method; give it a step or a direction")

    def init(self, theta: Vector) -> PyTree:
        """Make the method's state at the start.

        Args:
            theta: θ_1, of shape (p,).

        Returns:
            Any pytree of numbers. By default None.
        """
        return None

    def step(self, state: PyTree, now: Now) -> tuple[Vector, PyTree]:
        """Choose the direction of a step. A run computes only what this reads from `now`.

        Args:
            state: from `init`, or from the previous step.
            now: the time, the step size, θ, the gradient, the row and random numbers.

        Returns:
            The direction, of shape (p,), and the new state, of the same shapes as the old.
        """
        return self.direction(now.gradient, state, now.theta)

    def direction(self, gradient: Vector, state: PyTree, theta: Vector) -> tuple[Vector, PyTree]:
        """Turn a noisy gradient into the direction of a step, in a method that needs no more.

        Args:
            gradient: the noisy gradient at θ_t, with the error included, of shape (p,).
            state: from `init`, or from the previous step.
            theta: θ_t, of shape (p,).

        Returns:
            The direction, of shape (p,), and the new state.
        """
        raise NotImplementedError

    @property
    def has_own_step(self) -> bool:
        """Whether it writes `step`, and so may read all of `now`."""
        return type(self).step is not Method.step

    @describes(*_BEHAVIOUR, otherwise=lambda self: False)
    def is_plain(self) -> bool:
        """Whether the direction is the gradient."""
        return False

    @describes(*_BEHAVIOUR)
    def momentum(self) -> Number | None:
        """Return β if the direction is m ← βm + (1 − β) · gradient from m = 0, or else None."""
        return None

    def check_fits(self, p: int) -> None:
        """Refuse a method that cannot step a vector of p entries."""


def take_step(method: Method, state: PyTree, now: Now) -> tuple[jax.Array, PyTree]:
    """Return the method's direction and its new state, or refuse what else it returns."""
    output = method.step(state, now)
    if not isinstance(output, tuple | list) or len(output) != 2:
        raise ValueError("method returns no pair; make it return the direction and its new state")
    direction = inputs.as_result("method", output[0], now.t.dtype)
    inputs.check_output("method", direction, now.theta.shape)
    _check_state(state, output[1])
    return direction, output[1]


def _check_state(old: PyTree, new: PyTree) -> None:
    """Refuse a new state that a loop cannot carry in the place of the old."""
    before, after = (jax.tree.map(jnp.shape, x) for x in (old, new))
    if after != before:
        raise ValueError(f"method returns a state of shape {after}, but its init gives {before}")
    for x, y in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True):
        if eqx.is_inexact_array(jnp.asarray(y)) and not eqx.is_inexact_array(jnp.asarray(x)):
            raise ValueError(
                "method returns a float in its state where its init gives an integer; "
                "start from 0.0, and not from 0"
            )


# Trying a method out, with no problem around it


@jax.tree_util.register_pytree_node_class
class StandIn(Now):
    """A `Now` with a made-up gradient. It is a pytree, so a trace of `step` takes it as its input.

    That trace only identifies the method. A run calls the Python, with the problem's gradient.
    """

    def __init__(self, numbers: tuple, row: PyTree, variates: Variates) -> None:
        t, step_size, theta, gradient, slope = numbers
        self._inputs = numbers, row, variates

        def gradient_at(point: Vector) -> Vector:
            # No code but this reads `slope`, so a call cannot be taken for the user's arithmetic.
            return jnp.sin(slope * point + gradient)

        super().__init__(t, step_size, theta, gradient, gradient_at, row, Rng(variates))

    @classmethod
    def from_numbers(
        cls, t: Array, theta: Array, gradient: Array, row: PyTree, counts: Counts
    ) -> "StandIn":
        """Return one with a row of ones in these shapes, and so many fixed random numbers."""
        variates = Variates().in_precision(t.dtype)
        if any(counts):
            variates = Variates.from_key(make_fixed_key(), counts, t.dtype)
        return cls((t, 1 / t, theta, gradient, theta), _make_ones(row, t.dtype), variates)

    def tree_flatten(self) -> tuple[tuple, None]:
        return self._inputs, None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple) -> "StandIn":
        return cls(*children)


def pin_method(method: Method, p: int, row: PyTree) -> Method:
    """Return the method with its user's code pinned, for rows of these shapes, if it fits them."""
    counts = count_draws(method, p, row)

    def rehearse(method: Method, dtype: np.dtype) -> None:
        t, theta = jnp.ones((), dtype), jnp.ones(p, dtype)
        state = method.init(theta)
        for _ in range(2):  # The first step may change the state's type.
            state = cast(jax.tree.map(jnp.asarray, state), dtype)
            _, state = method.step(state, StandIn.from_numbers(t, theta, theta, row, counts))

    method = pin(method, rehearse, (p, str(row)))
    method.check_fits(p)
    return method


def count_draws(method: Method, p: int, row: PyTree) -> Counts:
    """Return what a step takes from `now.rng`, and refuse a step that returns the wrong shapes."""
    if not method.has_own_step:
        return Counts()
    counters = []

    def call() -> None:
        t, theta = jnp.ones(()), jnp.ones(p)
        counters.append(Counter())  # An `Rng` must be made inside the trace that calls it.
        now = Now(t, t, theta, theta, jnp.sin, _make_ones(row, t.dtype), counters[0])
        state = cast(jax.tree.map(jnp.asarray, method.init(theta)), t.dtype)
        take_step(method, state, now)

    jax.eval_shape(call)
    return counters[0].counts


def reads_row(method: Method, p: int, row: PyTree) -> bool:
    """Whether a step computes anything from `now.row`."""
    if not method.has_own_step:
        return False

    def call(row: PyTree) -> tuple:
        t, theta = jnp.ones(()), jnp.ones(p)
        return method.step(method.init(theta), Now(t, t, theta, theta, jnp.sin, row, Counter()))

    return reads_argument(call, row)


def adds_noise(method: Method, p: int, row: PyTree) -> bool:
    """Whether its direction may be random even where every gradient is zero."""
    counts = count_draws(method, p, row)
    if not any(counts) or is_traced(method):
        return any(counts)

    def take_steps(key: jax.Array) -> jax.Array:
        theta = jnp.ones(p)
        state, directions = method.init(theta), []
        for t in jnp.arange(1.0, 4.0):
            rng = Rng(Variates.from_key(jax.random.fold_in(key, t.astype(int)), counts, t.dtype))
            now = Now(t, 1 / t, theta, 0 * theta, jnp.zeros_like, _make_ones(row, t.dtype), rng)
            direction, state = method.step(cast(jax.tree.map(jnp.asarray, state), t.dtype), now)
            directions.append(direction)
        return jnp.asarray(directions)

    with eval_context():
        # Enough trials that a rare kick shows too.
        trials = jax.jit(jax.vmap(take_steps))(jax.random.split(make_fixed_key(), 256))
        return not np.allclose(trials, trials[:1], rtol=1e-6, atol=0, equal_nan=True)


def _make_ones(shapes: PyTree, dtype: np.dtype) -> PyTree:
    return cast(jax.tree.map(jnp.ones_like, shapes), dtype)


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
