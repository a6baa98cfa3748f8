"""`tune`, and the targets that it knows by name."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import equinox as eqx
import jax
import numpy as np

from ..core import inputs
from ..core.arrays import Array, to_numpy
from ..core.dtypes import FLOAT64, cast, on_host, precision
from ..core.meter import metering
from ..core.shapes import Key
from ..core.unstable import under_transformation
from ..model.data.problem import AnyProblem, DataProblem
from ..model.data.solution import solution_of
from ..model.parts import named
from ..theory.chains.evolution import MAX_HORIZON
from ..theory.hypotheses import step_law, step_size_hypothesis
from ..theory.linearised import linearised
from .minimise import compiled_call, minimise
from .region import D, Region, moves_steps, tunable, value_of, with_value
from .stability import UNSTABLE, Stability, vetted
from .targets import Target, target_of

PATHS = 1024

_MOST_MODEL_OFFSET = 1000


@dataclass(frozen=True)
class Tuning:
    """The result of `tune`.

    Attributes:
        problem: the problem with the tuned values.
        values: those values, by name.
        before: the target at the start.
        after: the target at the tuned values.
        status: "converged", "boundary", "unfinished", or "unchanged" if nothing was better.
        at_boundary: the names whose values stopped at the edge of the allowed region.
        caveats: reasons to treat the result with care, in words.
    """

    problem: AnyProblem
    values: dict[str, float]
    before: float
    after: float
    status: str
    at_boundary: tuple[str, ...]
    caveats: tuple[str, ...]


class _OnCube(eqx.Module):
    """The target as a function of a point in the region."""

    region: Region
    target: Target
    stability: Stability
    steps: int = eqx.field(static=True)
    averages: bool = eqx.field(static=True)

    def __call__(self, point: Array) -> Array:
        trial = self.region.problem_at(point)
        lost = self.averages and self.region.overshoots(trial, self.steps)
        lost |= self.stability.fails(trial, self.steps)
        return jax.lax.cond(lost, lambda: np.float64(np.inf), lambda: self.target(trial))


def tune(
    problem: AnyProblem,
    steps: int,
    over: str | Sequence[str] | None = None,
    target: str | Target = "mse_average",
    *,
    burn_in: int = 0,
    key: Key | None = None,
    paths: int = PATHS,
    progress: bool | None = None,
) -> Tuning:
    """Minimise a target at the horizon `steps`, within the region where the theorems apply.

    Args:
        problem: the start. The result is never worse. For a `DataProblem`, a tuned step is also
            stable on the model itself, and an unstable start counts as infinitely bad.
        steps: the horizon T. Where `exact_moments` and the bounds reach 1e15, so does this.
        over: names such as "step_size.D" and "error.rho". By default, all that the problem has,
            except "step_size.offset" and "method.beta".
        target: "mse_average", "mse_last", "mse_bound", "recursive_bound", "simulated_mse_average",
            "simulated_mse_last", or a differentiable function of a problem.
        burn_in: for the targets that average.
        key: for the simulated targets, which use the same noise at every point.
        paths: for the simulated targets.
        progress: show a bar. By default it shows on a terminal and in a notebook.

    Returns:
        A `Tuning`, with the tuned problem and the target before and after.

    Raises:
        ValueError: if a name or the target is unknown, if no allowed value gives a finite target,
            or if θ_1 is so near θ* that the best D would leave it where it is.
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
        start, stability = cast(problem, FLOAT64), Stability.of(problem, names)
        if isinstance(start, DataProblem):  # It is solved once, and not at each point.
            start = replace(start, truth=solution_of(start)) if simulates else linearised(start)
        function, caveats = target_of(start, target, steps, burn_in, key, paths)
        before = np.inf if stability.fails(start, steps) else float(compiled_call(function, start))
        # A longer offset keeps steps large to the end, where a linearisation misses their noise.
        most_offset = min(steps, _MOST_MODEL_OFFSET) if isinstance(problem, DataProblem) else steps
        region = Region.of(start, names, most_offset)
        averages = isinstance(target, str) and target.endswith("average")
        on_cube = _OnCube(region, function, stability, steps, averages)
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
            if stability.fails(tuned, steps):
                raise ValueError(UNSTABLE)
            raise ValueError("target is not finite at any admissible point; try more steps")
        if not callable(target) and region.stands_still(best.point, steps):
            raise ValueError(
                f"theta1 is nearer to the minimizer than {steps:,} steps can get, so the best "
                "step_size.D is not to move; give theta1 the distance that a real start would "
                "have, for example as a GaussianStart, or leave step_size.D out of over"
            )

    after, unchanged = best.value, before < best.value
    if isinstance(problem, DataProblem):
        searched, tuned = start if unchanged else tuned, problem
        for name in names:
            tuned = with_value(tuned, name, value_of(searched, name))
        if moves_steps(names) and not simulates:
            name, rival = "mse_average" if averages else "mse_last", None if unchanged else problem
            trial = {"name": name, "steps": steps, "burn_in": burn_in, "key": key, "paths": paths}
            safe = vetted(tuned, rival if np.isfinite(before) else None, names, **trial)
            if safe is not tuned:
                with on_host(), precision(FLOAT64):
                    after = float(compiled_call(function, linearised(safe)))
                tuned, unchanged, blocked = safe, safe is problem, blocked | np.isin(names, D)
                caveats += ("on the model itself, the linearisation's best step does worse",)

    at_boundary = tuple(name for name, stuck in zip(names, blocked, strict=True) if stuck)
    result = partial(Tuning, before=before, caveats=caveats)
    if unchanged:
        values = {name: float(value_of(problem, name)) for name in names}
        return result(problem, values, after=before, status="unchanged", at_boundary=())
    values = {name: float(value_of(tuned, name)) for name in names}
    status = "unfinished" if not best.converged else "boundary" if at_boundary else "converged"
    return result(tuned, values, after=after, status=status, at_boundary=at_boundary)
