"""What `tune` minimises: the targets that it knows by name, or a user's function."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from ..core import inputs
from ..core.arrays import Array
from ..core.dtypes import FLOAT64
from ..core.shapes import Scalar
from ..model.errors import Weights
from ..model.problem import Problem
from ..simulation import simulate
from ..theory.bounds.constants import constants
from ..theory.bounds.recursive import recursive_bound
from ..theory.bounds.theorem1 import mse_bound
from ..theory.chains.evolution import LONGEST_WALK
from ..theory.hypotheses import Conclusion
from ..theory.moments.exact import exact_moments, is_linearised, moments_of, system_of
from ..theory.moments.system import System
from .minimise import compiled_call

Target = Callable[..., Scalar]  # of one problem
TARGETS = (
    "mse_average",
    "mse_last",
    "mse_bound",
    "recursive_bound",
    "simulated_mse_average",
    "simulated_mse_last",
)
# A point whose steps must be taken in turn for longer is skipped, unless the start is one too.
_LONGEST_WALK = 2**16


class ExactTarget(eqx.Module):
    """A mean squared error, for problems that differ from one in their steps and gains alone."""

    system: System
    name: str = eqx.field(static=True)
    steps: int = eqx.field(static=True)
    burn_in: int = eqx.field(static=True)
    walk: int = eqx.field(static=True, default=_LONGEST_WALK)

    def __call__(self, problem: Problem) -> Array:
        system, times = self.system.with_steps_of(problem), np.array([self.steps])
        last, average, *_ = moments_of(system, times, self.burn_in, longest_walk=self.walk)
        return (last if self.name == "mse_last" else average)[0]


def target_of(
    start: Any, target: str | Target, steps: int, burn_in: int, key: Array, paths: int
) -> tuple[Target, tuple[str, ...]]:
    """The function, which is a pytree, and the caveats about its values."""
    if callable(target):
        own = inputs.function("target", target)

        def checked(problem: Any) -> Array:
            value = jnp.squeeze(inputs.returned("target", own(problem), FLOAT64))
            inputs.check_output("target", value, ())
            return value

        return Partial(checked), ()
    if target not in TARGETS:
        raise ValueError(f"target is {inputs.brief(target)}; use one of {', '.join(TARGETS)}")
    name = target.removeprefix("simulated_")
    if name != target:
        run = partial(simulate, key=key, steps=steps, paths=paths, burn_in=burn_in, save_at=[])
        caveats: tuple[str, ...] = ("the values are on the tuning noise",)
        return Partial(lambda problem: getattr(run(problem), name)), caveats
    if name.endswith("bound"):
        known = constants(start, None, None, None)  # once, as it may take a search
        Conclusion.of("the bound", None, *known.hypotheses).concluded()
        bound = mse_bound if name == "mse_bound" else recursive_bound
        given = {"mu": known.mu, "L": known.L, "sigma2": known.sigma2}
        return Partial(partial(bound, t=steps), **given), known.caveats
    caveats = ("the values are those of the linearised problem",) * is_linearised(start)
    if isinstance(start.error, Weights):
        return Partial(lambda x: getattr(exact_moments(x, steps, burn_in), name)), caveats
    exact = ExactTarget(system_of(start).diagonalised(), name, steps, burn_in)
    needs_longer = steps > _LONGEST_WALK and np.isnan(compiled_call(exact, start))
    return replace(exact, walk=LONGEST_WALK) if needs_longer else exact, caveats
