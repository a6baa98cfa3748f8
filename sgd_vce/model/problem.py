"""A problem: θ_{t+1} = θ_t − η_t [∇F(θ_t) + ξ_{t+1} + b_t]."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..core import inputs
from ..core.arrays import Array, VectorLike, default_dtype
from ..core.functions import pinned
from ..core.inputs import Component, Size, agreed_size, sizes_of
from ..core.tracing import make_cache
from .errors import ErrorProcess
from .methods import Method, Projection, as_method, as_projection
from .noise import Noise
from .objectives import AbstractObjective
from .schedules import Schedule, StepSize, as_schedule
from .starts import RandomStart, SampledStart


def check_step_size(step_size: object) -> None:
    if not isinstance(step_size, StepSize):
        raise ValueError(f"step_size is {inputs.brief(step_size)}; give a StepSize(D, alpha)")


def as_start(theta1: Any) -> Array | RandomStart:
    """The converter of a problem's `theta1`."""
    if isinstance(theta1, RandomStart):
        return theta1
    return SampledStart(theta1) if callable(theta1) else inputs.numbers("theta1", theta1, 0, 1)


@partial(make_cache, size=32)
def _dimensions_of(*structure_and_shapes: Any) -> list[tuple[int, int]]:
    """A slot to keep them in. Asking the parts takes longer than most calls of the theory."""
    return []


class Problem(Component):
    """The iteration θ_{t+1} = θ_t − η_t [∇F(θ_t) + ξ_{t+1} + b_t], with all its parts.

    Your functions are traced when the problem is built. A later change to a variable that they read
    does not change the problem.

    Args:
        objective: F, such as `Quadratic(H)` or `Objective(fn)`.
        noise: (ξ, ε), such as `GaussianNoise(S, Q)`.
        error: b_t, such as `RunningMean()` or `NoError()`.
        step_size: a `StepSize`, or a function of t.
        theta1: θ_1, as a vector of shape (p,), a number for every coordinate, a `RandomStart`, or a
            function of a key.
        method: `Momentum(beta)`, an optax transformation or your own `Method`. By default, SGD.
        project: a function of θ, of shape (p,), which is applied after each step.

    Attributes:
        p: the size of θ.
        q: the size of ε.

    Raises:
        ValueError: if a part is of the wrong kind, or the parts disagree on p or q.

    Examples:
        >>> problem = vce.Problem(
        ...     objective=vce.Quadratic([[2.0, 0.0], [0.0, 1.0]]),
        ...     noise=vce.GaussianNoise(S=1.0, Q=1.0),
        ...     error=vce.HarmonicGain(c=2.0),
        ...     step_size=vce.StepSize(D=0.5, alpha=0.6),
        ...     theta1=0.0,
        ... )
        >>> problem.p, problem.q
        (2, 2)
    """

    objective: AbstractObjective
    noise: Noise
    error: ErrorProcess
    step_size: Schedule = eqx.field(converter=as_schedule)
    theta1: VectorLike | RandomStart = eqx.field(converter=as_start)
    method: Method = eqx.field(default=None, converter=as_method, kw_only=True)
    project: Projection | None = eqx.field(default=None, converter=as_projection, kw_only=True)

    def __check_init__(self) -> None:
        inputs.check_parts(
            self,
            ("objective", AbstractObjective, "Quadratic(H) or Objective(fn)"),
            ("noise", Noise, "GaussianNoise(S, Q)"),
            ("error", ErrorProcess, "RunningMean() or NoError()"),
        )
        p, q = self.dimensions
        self.noise.check_fits(p, q)
        self.objective.check_fits(p, stated=any(size.dimension == "p" for size in self.sizes()))

        def rehearse(part: Component, dtype: np.dtype) -> None:
            part._rehearse(*(jnp.ones(shape, dtype) for shape in ((), p, q)))

        vars(self).update({name: pinned(x, rehearse, (p, q)) for name, x in vars(self).items()})
        self.method.check_fits(p)

    def sizes(self) -> list[Size]:
        theta1: Array = self.theta1
        random = isinstance(theta1, RandomStart)
        start = theta1.sizes() if random else sizes_of("theta1", theta1, "p")
        return start + self.objective.sizes() + self.noise.sizes() + self.error.sizes()

    @property
    def dimensions(self) -> tuple[int, int]:
        """(p, q): the sizes of θ and of ε."""
        numbers, structure = jax.tree.flatten(self)
        if not (known := _dimensions_of(structure, *(getattr(x, "shape", ()) for x in numbers))):
            sizes = self.sizes()
            p = agreed_size(sizes, "p", default=1)
            sizes += self.noise.sampled_sizes(jax.ShapeDtypeStruct((p,), default_dtype()))
            known.append((p, agreed_size(sizes, "q", default=self.error.default_q(p))))
        return known[0]

    @property
    def p(self) -> int:
        return self.dimensions[0]

    @property
    def q(self) -> int:
        return self.dimensions[1]
