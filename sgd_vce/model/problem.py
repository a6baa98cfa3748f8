"""A problem: θ_{t+1} = θ_t − η_t [∇F(θ_t) + ξ_{t+1} + b_t]."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..core import inputs
from ..core.arrays import Number, PyTree, VectorLike, get_default_dtype
from ..core.functions import pin
from ..core.inputs import Component, Size, find_common_size, list_sizes
from ..core.tracing import make_cache
from .errors import ErrorProcess
from .methods import Method, Projection, as_method, as_projection, pin_method
from .noise import Noise
from .objectives import AbstractObjective
from .schedules import Schedule, StepSize, as_schedule
from .starts import GaussianStart, RandomStart, as_start


class ProblemBase:
    """What `Problem` and `DataProblem` share.

    It is a plain class, so it adds no fields. Each problem declares all of those itself, as their
    order is that of its arguments and of its leaves.
    """

    theta1: Any  # an array or a `RandomStart`; type checkers do not see the field's converter
    method: Method
    dimensions: tuple[int, int]

    @property
    def p(self) -> int:
        """The size of θ."""
        return self.dimensions[0]

    @property
    def q(self) -> int:
        """The size of ε."""
        return self.dimensions[1]

    def trace_rows(self) -> PyTree:
        """The shapes of one step's rows, or None if it has none."""
        return None

    def _list_start_sizes(self) -> list[Size]:
        """Return what θ_1 says about p."""
        if isinstance(self.theta1, RandomStart):
            return self.theta1.sizes()
        return list_sizes("theta1", self.theta1, "p")

    def _pin_parts(self, names: Iterable[str], p: int, q: int) -> None:
        """Pin the user's code in the named fields."""

        def rehearse(part: Component, dtype: np.dtype) -> None:
            part._rehearse(jnp.ones((), dtype), jnp.ones(p, dtype), jnp.ones(q, dtype))

        fields = vars(self)  # The module is frozen by now.
        for name in names:
            fields[name] = pin(fields[name], rehearse, (p, q))


class Problem(ProblemBase, Component):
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
        is_stated = any(size.dimension == "p" for size in self.sizes())
        self.objective.check_fits(p, is_stated)
        self._pin_parts([name for name in vars(self) if name != "method"], p, q)
        vars(self)["method"] = pin_method(self.method, p, self.trace_rows())

    def sizes(self) -> list[Size]:
        return (
            self._list_start_sizes()
            + self.objective.sizes()
            + self.noise.sizes()
            + self.error.sizes()
        )

    @property
    def dimensions(self) -> tuple[int, int]:  # type: ignore[override]
        """(p, q): the sizes of θ and of ε."""
        # Asking the parts takes longer than most calls of the theory, so the answer is cached.
        # A field would be left stale by `eqx.tree_at`, which can give a part other shapes.
        leaves, structure = jax.tree.flatten(self)
        slot = _find_slot(structure, *(getattr(leaf, "shape", ()) for leaf in leaves))
        if not slot:
            sizes = self.sizes()
            p = find_common_size(sizes, "p", default=1)
            sizes += self.noise.sampled_sizes(jax.ShapeDtypeStruct((p,), get_default_dtype()))
            q = find_common_size(sizes, "q", default=self.error.default_q(p))
            slot.append((p, q))
        return slot[0]


@partial(make_cache, size=32)
def _find_slot(*structure_and_shapes: Any) -> list:
    """Return the list that keeps (p, q) for such problems. It is empty at first."""
    return []


def guess_minimizer(problem: ProblemBase) -> Number:
    """Return the point where a search for θ* begins."""
    start = problem.theta1
    if isinstance(start, GaussianStart):
        return start.mean
    return 0.0 if isinstance(start, RandomStart) else start


def check_step_size(step_size: object) -> None:
    """Refuse anything but a `StepSize`."""
    if not isinstance(step_size, StepSize):
        raise ValueError(f"step_size is {inputs.abridge(step_size)}; give a StepSize(D, alpha)")
