"""A problem: θ_{t+1} = θ_t − η_t [∇F(θ_t) + ξ_{t+1} + b_t]."""

from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..core import inputs
from ..core.arrays import Array
from ..core.dtypes import default_dtype
from ..core.identity import pinned
from ..core.inputs import Component, Size, agreed_size, sizes_of
from .errors import ErrorProcess
from .noise import Noise
from .objectives import AbstractObjective
from .parts import Part, describes
from .starts import RandomStart, SampledStart


class StepSize(Part):
    """η_t = D · t^−α."""

    D: Array = eqx.field(converter=partial(inputs.scalar, "D", above=0))
    alpha: Array = eqx.field(converter=partial(inputs.scalar, "alpha"))

    _pinned_methods: ClassVar = "__call__", "power_law"

    def __check_init__(self) -> None:
        self._pin_times()

    def __call__(self, t: Array) -> Array:
        if eqx.is_array(t) and t.shape == () and t.dtype == jnp.int32:
            raise ValueError(
                "t is an int32, as optax's count from 0 is, but a StepSize counts from t = 1; "
                "give optax step_size.schedule, or give t as a float"
            )
        return self.D * t**-self.alpha

    def schedule(self, count: Array) -> Array:
        """η at t = count + 1, for optax, as in `optax.sgd(step_size.schedule)`."""
        return self(jnp.asarray(count, float) + 1)

    @describes("__call__")
    def power_law(self) -> tuple[Array, Array] | None:
        """(D, α) if η_t = D · t^−α at all times."""
        return self.D, self.alpha

    def _rehearse_times(self, t: Array) -> None:
        self(t), self.power_law()


def check_step_size(step_size: object) -> None:
    if not isinstance(step_size, StepSize):
        raise ValueError(f"step_size is {inputs.brief(step_size)}; give a StepSize(D, alpha)")


def _start(theta1: Any) -> Array | RandomStart:
    if isinstance(theta1, RandomStart):
        return theta1
    return SampledStart(theta1) if callable(theta1) else inputs.numbers("theta1", theta1, 0, 1)


class Problem(Component):
    """Everything that defines the iteration.

    `theta1` is a vector, a number for every coordinate, a `GaussianStart`, or a function of a key.
    Your functions are traced now, and the problem keeps what they compute at this moment.
    """

    objective: AbstractObjective
    noise: Noise
    error: ErrorProcess
    step_size: StepSize
    theta1: Array | RandomStart = eqx.field(converter=_start)

    def __check_init__(self) -> None:
        for name, kind, example in (
            ("objective", AbstractObjective, "Quadratic(H) or Objective(fn)"),
            ("noise", Noise, "GaussianNoise(S, Q)"),
            ("error", ErrorProcess, "RunningMean() or NoError()"),
            ("step_size", StepSize, "StepSize(D, alpha)"),
        ):
            if not isinstance(value := getattr(self, name), kind):
                raise ValueError(f"{name} is {inputs.brief(value)}; give one such as {example}")
        p, q = self.dimensions
        self.noise.check_fits(p, q)
        self.objective.check_fits(p, stated=any(size.dimension == "p" for size in self.sizes()))

        def rehearse(part: Component, dtype: np.dtype) -> None:
            part._rehearse(*(jnp.ones(shape, dtype) for shape in ((), p, q)))

        vars(self).update({name: pinned(x, rehearse, (p, q)) for name, x in vars(self).items()})

    def sizes(self) -> list[Size]:
        random = isinstance(self.theta1, RandomStart)
        start = self.theta1.sizes() if random else sizes_of("theta1", self.theta1, "p")
        return start + self.objective.sizes() + self.noise.sizes() + self.error.sizes()

    @property
    def dimensions(self) -> tuple[int, int]:
        """(p, q): the sizes of θ and of ε."""
        sizes = self.sizes()
        p = agreed_size(sizes, "p", default=1)
        sizes += self.noise.sampled_sizes(jax.ShapeDtypeStruct((p,), default_dtype()))
        return p, agreed_size(sizes, "q", default=self.error.default_q(p))

    @property
    def p(self) -> int:
        return self.dimensions[0]

    @property
    def q(self) -> int:
        return self.dimensions[1]
