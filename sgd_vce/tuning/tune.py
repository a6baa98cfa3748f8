"""`tune`, and the targets that it knows by name."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core import inputs
from ..core.arrays import Array, to_numpy
from ..core.dtypes import FLOAT64, cast, on_host, precision
from ..core.unstable import under_transformation
from ..model.parts import named
from ..model.problem import Problem
from ..simulation import simulate
from ..theory.bounds.constants import constants
from ..theory.bounds.recursive import recursive_bound
from ..theory.bounds.theorem1 import mse_bound
from ..theory.hypotheses import Claim, step_law, step_size_hypothesis
from ..theory.moments.exact import exact_moments, is_linearised
from .minimise import minimise
from .region import Region, tunable, value_of

Target = Callable[[Problem], Array]
TARGETS = (
    "mse_average",
    "mse_last",
    "mse_bound",
    "recursive_bound",
    "simulated_mse_average",
    "simulated_mse_last",
)


@dataclass(frozen=True)
class Tuning:
    """`status` is "converged", "boundary", "unfinished", or "unchanged" if nothing was better."""

    problem: Problem
    values: dict[str, float]  # of the tuned hyperparameters
    before: float
    after: float
    status: str
    at_boundary: tuple[str, ...]
    caveats: tuple[str, ...]


def tune(
    problem: Problem,
    steps: int,
    over: Any = None,
    target: str | Target = "mse_average",
    *,
    burn_in: int = 0,
    key: Array | None = None,
    paths: int = 1024,
) -> Tuning:
    """Minimise a target at the horizon `steps`, within the region where the theorems apply.

    Args:
        problem: the start. The result is never worse.
        steps: the horizon T.
        over: names such as "step_size.D" and "error.rho". By default, all that the problem has.
        target: a name from `TARGETS`, or a differentiable function of a problem.
        burn_in: for the targets that average.
        key: for the simulated targets, which use the same noise at every point.
        paths: for the simulated targets.

    Raises:
        ValueError: if θ_1 is so near θ* that the best D would leave it where it is.
    """
    if under_transformation():
        raise ValueError("tune is a search on the host; call it outside jit, vmap and grad")
    steps = inputs.whole_number("steps", steps, 1, inputs.MAX_STEPS)
    burn_in = inputs.whole_number("burn_in", burn_in, 0, steps - 1)
    step_law(problem.step_size)  # The region is that of the theorems.
    names, key = tunable(problem, over), np.zeros(2, np.uint32) if key is None else key
    simulates = callable(target) or str(target).startswith("simulated")
    with nullcontext() if simulates else on_host(), precision(FLOAT64):
        start = cast(problem, FLOAT64)
        function, caveats = _target(start, target, steps, burn_in, key, paths)
        before = float(jax.jit(lambda: function(start))())
        region = Region.of(start, names)

        def value_at(point: Array) -> Array:
            trial = region.problem_at(point)
            averages = isinstance(target, str) and target.endswith("average")
            return jnp.where(averages and region.overshoots(trial, steps), jnp.inf, function(trial))

        best, blocked = minimise(value_at, region.guesses())
        tuned = to_numpy(region.problem_at(best.point))
        D, alpha = step_law(tuned.step_size)
        if "step_size.D" in names and D * region.steepest > 2:
            caveats += ("the first steps overshoot, so check by simulation if F is not quadratic",)
        limits = tuned.error.weight_limits(alpha)
        if limits is None and any(name.startswith("error.") for name in names):
            caveats += (f"the theorems may not hold for {named(tuned.error)} at these values",)
        hypotheses = step_size_hypothesis(tuned), *(limits.hypotheses if limits else ())
        caveats += tuple(
            f"the fixed values violate {h.statement}" for h in hypotheses if not h.holds
        )
        if not np.isfinite(best.value) and not np.isfinite(before):
            function(tuned)  # Called plainly, it names a hypothesis that fails.
            raise ValueError("target is not finite at any admissible point; try more steps")
        if not callable(target) and region.stands_still(best.point, steps):
            raise ValueError(
                f"theta1 is nearer to the minimizer than {steps:,} steps can get, so the best "
                "step_size.D is not to move; give theta1 the distance that a real start would "
                "have, for example as a GaussianStart, or leave step_size.D out of over"
            )

    at_boundary = tuple(name for name, stuck in zip(names, blocked, strict=True) if stuck)
    result = partial(Tuning, before=before, caveats=caveats)
    if before < best.value:
        values = {name: float(value_of(problem, name)) for name in names}
        return result(problem, values, after=before, status="unchanged", at_boundary=())
    values = {name: float(value_of(tuned, name)) for name in names}
    status = "unfinished" if not best.converged else "boundary" if at_boundary else "converged"
    return result(tuned, values, after=best.value, status=status, at_boundary=at_boundary)


def _target(
    start: Problem, target: str | Target, steps: int, burn_in: int, key: Array, paths: int
) -> tuple[Target, tuple[str, ...]]:
    if callable(target):
        own = inputs.function("target", target)

        def checked(problem: Problem) -> Array:
            value = jnp.squeeze(inputs.returned("target", own(problem), FLOAT64))
            inputs.check_output("target", value, ())
            return value

        return checked, ()
    if target not in TARGETS:
        raise ValueError(f"target is {inputs.brief(target)}; use one of {', '.join(TARGETS)}")
    name = target.removeprefix("simulated_")
    if name != target:
        run = partial(simulate, key=key, steps=steps, paths=paths, burn_in=burn_in, save_at=[])
        return lambda problem: getattr(run(problem), name), ("the values are on the tuning noise",)
    if name.endswith("bound"):
        known = constants(start, None, None, None)  # once, as it may take a search
        Claim.of("the bound", None, *known.hypotheses).concluded()
        bound = mse_bound if name == "mse_bound" else recursive_bound
        return partial(bound, t=steps, mu=known.mu, L=known.L, sigma2=known.sigma2), known.caveats
    caveats = ("the values are those of the linearised problem",) * is_linearised(start)
    return lambda problem: getattr(exact_moments(problem, steps, burn_in), name), caveats
