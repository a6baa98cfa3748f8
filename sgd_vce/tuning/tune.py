"""`tune`, and the targets that it knows by name."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..core import inputs
from ..core.arrays import Array, to_numpy
from ..core.dtypes import FLOAT64, cast, on_host, precision
from ..core.meter import metering
from ..core.unstable import under_transformation
from ..model.parts import named
from ..model.problem import Problem
from ..theory.chains.evolution import MAX_HORIZON
from ..theory.hypotheses import step_law, step_size_hypothesis
from .minimise import compiled_call, minimise
from .region import Region, tunable, value_of
from .targets import Target, target_of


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


class _OnCube(eqx.Module):
    """The target as a function of a point in the region."""

    region: Region
    target: Target
    averaged_steps: int = eqx.field(static=True)  # 0 if the target is no average

    def __call__(self, point: Array) -> Array:
        trial = self.region.problem_at(point)
        lost = self.averaged_steps > 0 and self.region.overshoots(trial, self.averaged_steps)
        return jax.lax.cond(lost, lambda: np.float64(np.inf), lambda: self.target(trial))


def tune(
    problem: Problem,
    steps: int,
    over: Any = None,
    target: str | Target = "mse_average",
    *,
    burn_in: int = 0,
    key: Array | None = None,
    paths: int = 1024,
    progress: bool | None = None,
) -> Tuning:
    """Minimise a target at the horizon `steps`, within the region where the theorems apply.

    Args:
        problem: the start. The result is never worse.
        steps: the horizon T. Where `exact_moments` and the bounds reach 1e15, so does this.
        over: names such as "step_size.D" and "error.rho". By default, all that the problem
            has, but for "step_size.offset" and "method.beta".
        target: a name from `TARGETS`, or a differentiable function of a problem.
        burn_in: for the targets that average.
        key: for the simulated targets, which use the same noise at every point.
        paths: for the simulated targets.
        progress: show a bar. By default it shows on a terminal and in a notebook.

    Raises:
        ValueError: if θ_1 is so near θ* that the best D would leave it where it is.
    """
    if under_transformation():
        raise ValueError("tune is a search on the host; call it outside jit, vmap and grad")
    steps = inputs.whole_number("steps", steps, 1, MAX_HORIZON)
    burn_in = inputs.whole_number("burn_in", burn_in, 0, steps - 1)
    step_law(problem.step_size)  # The region is that of the theorems.
    names, key = tunable(problem, over), np.zeros(2, np.uint32) if key is None else key
    simulates = callable(target) or str(target).startswith("simulated")
    device = nullcontext() if simulates else on_host()
    with metering("Compiling", progress) as meter, device, precision(FLOAT64):
        start = cast(problem, FLOAT64)
        function, caveats = target_of(start, target, steps, burn_in, key, paths)
        before = float(compiled_call(function, start))
        region = Region.of(start, names, steps)
        averages = isinstance(target, str) and target.endswith("average")
        on_cube = _OnCube(region, function, steps * averages)
        best, blocked = minimise(on_cube, region.guesses(), meter)
        tuned = to_numpy(region.problem_at(best.point))
        _, alpha = step_law(tuned.step_size)
        if "step_size.D" in names and region.growth(tuned, 1.0) > 1:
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
