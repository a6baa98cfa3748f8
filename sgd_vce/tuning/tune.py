"""`tune`, which searches the admissible region for the least value of a target."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

from ..core import inputs
from ..core.arrays import FLOAT64, Array, Key, cast, on_host, to_numpy, use_precision
from ..core.host import Meter, show_progress
from ..core.jax_internals import is_call_traced
from ..model.data_problem import AnyProblem, DataProblem
from ..model.parts import name_part
from ..model.solution import find_solution
from ..theory.chains import MAX_HORIZON
from ..theory.hypotheses import step_law, step_size_hypothesis
from ..theory.linear import as_linear_problem
from ..theory.moments import exact_moments
from .minimise import (
    Minimum,
    call_compiled,
    compile_on_cube,
    find_blocked_axes,
    is_at_face,
    minimise,
    retreat,
)
from .region import UNSTABLE, D, Region, get_value, read_names, with_values_of
from .targets import ExactTarget, Target, Trials, evaluate, make_target, model_at, search_on_model

PATHS = 1024


@dataclass(frozen=True)
class Tuning:
    """The result of `tune`.

    Attributes:
        problem: the problem with the tuned values.
        values: those values, by name.
        before: the target at the start.
        after: the target at the tuned values. For a `DataProblem`, both errors are simulated.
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

    def __call__(self, point: Array) -> Array:
        trial = self.region.problem_at(point)
        excluded = self.region.excludes(trial)
        return jax.lax.cond(excluded, lambda: np.float64(np.inf), lambda: self.target(trial))


class _Outcome(NamedTuple):
    """The best point of a search, the target at the start, and the caveats on both values."""

    best: Minimum
    before: float
    caveats: tuple[str, ...]


def tune(
    problem: AnyProblem,
    steps: int,
    over: str | Sequence[str] | None = None,
    target: str | Target = "mse_average",
    *,
    burn_in: float = 0,
    key: Key | None = None,
    paths: int = PATHS,
    progress: bool | None = None,
) -> Tuning:
    """Minimise a target at the horizon `steps`, within the region where the theorems apply.

    Args:
        problem: the start. The result is never worse. For a `DataProblem`, that is judged by
            simulating the model itself, and an unstable start counts as infinitely bad.
        steps: the horizon T. Where `exact_moments` and the bounds reach 1e15, so does this.
        over: names such as "step_size.D" and "error.rho". By default, all that the problem has,
            except "step_size.offset" and "method.beta".
        target: "mse_average", "mse_last", "mse_bound", "recursive_bound", "simulated_mse_average",
            "simulated_mse_last", or a function of a problem.
        burn_in: for the targets that average. Between 0 and 1, it is a share of `steps`.
        key: for the simulations, which use the same noise at every point.
        paths: for the simulated targets. To judge another named target, a `DataProblem` is
            simulated at most 9 times and 12 more for each name, each time for at most
            `paths` × 65,536 path-steps.
        progress: show a bar. By default it shows on a terminal and in a notebook.

    Returns:
        A `Tuning`, with the tuned problem and the target before and after.

    Raises:
        ValueError: if a name or the target is unknown, if no allowed value gives a finite target,
            or if θ_1 is so near θ* that the best D would leave it where it is.
    """
    if is_call_traced():
        raise ValueError("tune is a search on the host; call it outside jit, vmap and grad")
    steps = inputs.as_whole_number("steps", steps, 1, MAX_HORIZON)
    burn_in = inputs.as_burn_in(burn_in, steps)
    step_law(problem.step_size)  # The region is that of the theorems.
    names = read_names(problem, over)
    if key is None:
        key = np.zeros(2, np.uint32)
    simulates = callable(target) or str(target).startswith("simulated")
    device: Callable = nullcontext if simulates else on_host  # The theory is quicker on the CPU.
    averages = isinstance(target, str) and target.endswith("average")
    with show_progress("Compiling", progress) as meter:
        with device(), use_precision(FLOAT64):
            start = cast(problem, FLOAT64)
            if isinstance(start, DataProblem):  # It is solved once, and not at each point.
                start = (
                    replace(start, truth=find_solution(start))
                    if simulates
                    else as_linear_problem(start)
                )
            function, caveats = make_target(start, target, steps, burn_in, key, paths)
            region = Region.from_problem(start, problem, names, steps, averages)
            unstable = bool(region.is_unstable(start))
            guesses = region.make_guesses()
            if unstable and callable(target):  # A user's target need not see the model diverge.
                before = np.inf
            else:
                before = float(call_compiled(function, start))

            on_cube = compile_on_cube(_OnCube(region, function))
            best = minimise(on_cube, guesses, meter)
            blocked = find_blocked_axes(on_cube, best.point)
            if isinstance(function, ExactTarget):
                best = retreat(on_cube, best, partial(_has_moment, region, function))
            outcome = _Outcome(best, before, caveats)
            _check_outcome(outcome, region, function, is_named=not callable(target))

        # So far a model was tuned on its linearisation, which can flatter it.
        if isinstance(problem, DataProblem) and not simulates:
            name = "mse_average" if averages else "mse_last"
            trials = Trials(region, name, steps, burn_in, key, paths)
            bound = None if name == target else function
            outcome = _judge_on_model(problem, trials, outcome, guesses[0], bound, meter)
            if not np.array_equal(outcome.best.point, best.point):
                blocked = is_at_face(outcome.best.point)

    best, before, caveats = outcome
    with device(), use_precision(FLOAT64):
        searched = to_numpy(region.problem_at(best.point))
        caveats += _list_caveats(region, searched)
    if before < best.value or best.value == np.inf:
        values = {name: float(get_value(problem, name)) for name in names}
        return Tuning(problem, values, before, before, "unchanged", (), caveats)
    tuned = with_values_of(searched, problem, names)
    values = {name: float(get_value(tuned, name)) for name in names}
    at_boundary = tuple(name for name, stuck in zip(names, blocked, strict=True) if stuck)
    status = "unfinished"
    if best.converged:
        status = "boundary" if at_boundary else "converged"
    before = np.inf if unstable else before
    return Tuning(tuned, values, before, best.value, status, at_boundary, caveats)


def _has_moment(region: Region, target: ExactTarget, point: np.ndarray) -> bool:
    """Whether `exact_moments` gives a finite value at the point."""
    # It rounds otherwise than the target, which is diagonalised, and a user will check with it.
    moments = exact_moments(region.problem_at(point), target.steps, target.burn_in)
    return bool(np.isfinite(getattr(moments, target.name)))


def _check_outcome(outcome: _Outcome, region: Region, function: Target, is_named: bool) -> None:
    """Refuse a search that has nothing to recommend."""
    best = outcome.best
    if not np.isfinite(best.value):
        tuned = to_numpy(region.problem_at(best.point))
        if region.is_unstable(tuned):
            raise ValueError(UNSTABLE)
        if not np.isfinite(outcome.before):
            function(tuned)  # Called plainly, it names a hypothesis that fails.
            raise ValueError("target is not finite at any admissible point; try more steps")
    if is_named and region.stands_still(best.point):
        raise ValueError(
            f"theta1 is nearer to the minimizer than {region.steps:,} steps can get, so the best "
            "step_size.D is not to move; give theta1 the distance that a real start would "
            "have, for example as a GaussianStart, or leave step_size.D out of over"
        )


def _judge_on_model(
    problem: DataProblem,
    trials: Trials,
    predicted: _Outcome,
    start: np.ndarray,
    bound: Target | None,
    meter: Meter,
) -> _Outcome:
    """The outcome on the model itself. Its values are simulated, unless the target is a bound."""
    region = trials.region
    best = search_on_model(problem, trials, predicted.best, start, meter)
    tuned = model_at(problem, region, best.point)
    # The search has fitted its own noise, so the start meets the result on new noise.
    before, after = map(trials.on_new_noise().score, (problem, tuned))
    if before.mean == after.mean == np.inf:
        raise ValueError(UNSTABLE)
    caveats = predicted.caveats
    if bound is None:
        caveats = (f"the values are simulated on the model, with {trials.width:,} paths",)
    if trials.horizon < trials.steps:
        caveats += (f"past {trials.horizon:,} steps, the model is judged by its linearisation",)
    if not np.array_equal(best.point, predicted.best.point):
        caveats += ("on the model itself, the linearisation's best values fall short",)
    if bound is None:
        return _Outcome(best._replace(value=after.mean), before.mean, caveats)
    # An infinite value makes `tune` keep the start, which does better on the model.
    value = np.inf if before.mean < after.mean else evaluate(bound, region, tuned)
    return _Outcome(best._replace(value=value), predicted.before, caveats)


def _list_caveats(region: Region, tuned: AnyProblem) -> tuple[str, ...]:
    """The reasons to treat the tuned values with care, whatever the target."""
    caveats = []
    if D in region.names and region.growth(tuned, tuned.step_size(1.0)) > 1:
        caveats.append("the first steps overshoot, so check by simulation if F is not quadratic")
    _, alpha = step_law(tuned.step_size)
    limits = tuned.error.weight_limits(alpha)
    hypotheses = [step_size_hypothesis(tuned)]
    if limits is not None:
        hypotheses += limits.hypotheses
    elif any(name.startswith("error.") for name in region.names):
        caveats.append(f"the theorems may not hold for {name_part(tuned.error)} at these values")
    caveats += [f"the fixed values violate {text}" for text, holds in hypotheses if not holds]
    return tuple(caveats)
