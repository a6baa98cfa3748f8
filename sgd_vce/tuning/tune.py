"""`tune`, which searches the admissible region for the least value of a target."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..core import inputs
from ..core.arrays import FLOAT64, Array, Key, VectorLike, cast, on_host, to_numpy, use_precision
from ..core.host import Meter, show_progress
from ..core.jax_internals import is_call_traced
from ..engine.random import read_key_words
from ..model.data_problem import AnyProblem, DataProblem
from ..model.parts import name_part
from ..model.solution import find_solution
from ..theory.chains import MAX_HORIZON
from ..theory.hypotheses import step_law, step_size_hypothesis
from ..theory.linear import is_coupled, linearise_at
from ..theory.moments import exact_moments
from ..theory.time_scales import derive_coupled_limit
from .minimise import (
    MOST_SIMPLEX_AXES,
    Function,
    Minimum,
    call_compiled,
    compile_on_cube,
    find_blocked_axes,
    is_at_face,
    is_flat,
    minimise,
    restore_idle,
    retreat,
)
from .numbers import D, Numbers
from .region import UNSTABLE, Region
from .slopes import compile_gradient, minimise_by_slopes
from .targets import (
    ExactTarget,
    SimulatedTarget,
    Target,
    Trials,
    evaluate,
    extend_walk,
    make_new_key,
    make_target,
    model_at,
    search_on_model,
)

PATHS = 1024


@dataclass(frozen=True)
class Tuning:
    """The result of `tune`.

    Attributes:
        problem: the problem with the tuned values.
        values: those values, by name. Each is a float or a NumPy array.
        before: the target at the start.
        after: the target at the tuned values. For a `DataProblem`, both errors are simulated.
        status: "converged", "boundary", "unfinished", or "unchanged" if nothing was better.
        at_boundary: the names of which some entry stopped at the edge of the allowed region.
        caveats: reasons to treat the result with care, in words.
    """

    problem: AnyProblem
    values: dict[str, Any]
    before: float
    after: float
    status: str
    at_boundary: tuple[str, ...]
    caveats: tuple[str, ...]


class _OnCube(eqx.Module):
    """The target as a function of a point in the region.

    With `at_start` it ignores the point. So the start, which need not lie in the region, is
    evaluated with no second program to compile.
    """

    region: Region
    target: Target
    at_start: Array

    def __call__(self, point: Array) -> Array:
        def choose(old: Array, new: Array) -> Array:
            return new if new is old else jnp.where(self.at_start, old, new)

        leaves, structure = jax.tree.flatten(self.region.problem_at(point))
        chosen = map(choose, jax.tree.leaves(self.region.problem), leaves)
        trial = jax.tree.unflatten(structure, chosen)
        excluded = self.region.excludes(trial) & ~self.at_start
        return jax.lax.cond(excluded, lambda: np.float64(np.inf), lambda: self.target(trial))


def _evaluate_at(region: Region, target: Target, point: np.ndarray | None = None) -> float:
    """The target at a point of the region, or by default at the start."""
    on_cube = _OnCube(region, target, np.array(point is None))
    middle = np.full(len(region.numbers.owners), 0.5)
    return float(call_compiled(on_cube, middle if point is None else point))


class _Outcome(NamedTuple):
    """The best point of a search, the target at the start, and the caveats on both values."""

    best: Minimum
    before: float
    caveats: tuple[str, ...]


def tune(
    problem: AnyProblem,
    steps: int,
    over: str | Sequence[str] | Mapping[str, tuple[VectorLike, VectorLike] | None] | None = None,
    target: str | Target = "mse_average",
    *,
    burn_in: float = 0,
    key: Key | None = None,
    paths: int = PATHS,
    progress: bool | None = None,
) -> Tuning:
    """Minimise a target at the horizon `steps`, over some of the problem's numbers.

    Args:
        problem: the start. The result is never worse. For a `DataProblem`, that is judged by
            simulating the model itself, and an unstable start counts as infinitely bad.
        steps: the horizon T. Where `exact_moments` and the bounds reach 1e15, so does this.
        over: built-in names such as "step_size.D" and "error.rho", which vary where the theorems
            apply. By default, all that the problem has, except "step_size.offset" and
            "method.beta". Or a dict from any dotted name to its range (low, high), in which None
            is a built-in name's usual range. An array is tuned entry by entry, and either end may
            be an array too. The arguments that a `Partial` holds go by their names. If a number
            moves θ*, errors are measured about the new θ*, unless the problem has a `truth`.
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
        ValueError: if a name, a range or the target is malformed, if the target does not depend on
            a number that has a range, if no allowed value gives a finite target, or if θ_1 is so
            near θ* that the best D would leave it where it is.
    """
    if is_call_traced():
        raise ValueError("tune is a search on the host; call it outside jit, vmap and grad")
    steps = inputs.as_whole_number("steps", steps, 1, MAX_HORIZON)
    burn_in = inputs.as_burn_in(burn_in, steps)
    numbers = Numbers.from_over(problem, over)
    key = np.zeros(2, np.uint32) if key is None else read_key_words(key)
    simulates = callable(target) or str(target).startswith("simulated")
    device: Callable = nullcontext if simulates else on_host  # The theory is quicker on the CPU.
    averages = isinstance(target, str) and target.endswith("average")
    with show_progress("Compiling", progress) as meter:
        with device(), use_precision(FLOAT64):
            start = cast(problem, FLOAT64)
            if isinstance(start, DataProblem) and not numbers.may_move_truth:
                start = replace(start, truth=find_solution(start))  # once, and not at each point
            function, caveats = make_target(start, numbers, target, steps, burn_in, key, paths)
            region = Region.from_problem(start, numbers, steps, averages)
            function = extend_walk(function, partial(_evaluate_at, region))
            unstable = bool(region.is_unstable(start))
            guesses = region.make_guesses()
            # A user's target need not see the model diverge.
            before = np.inf if unstable and callable(target) else _evaluate_at(region, function)
            best, blocked = _search(region, function, guesses, meter)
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
        values = region.values_at(best.point)
        caveats += _list_caveats(region, to_numpy(region.problem_at(best.point)))
        is_overfitted = _is_overfitted(region, function, best.point)
    if is_overfitted:
        caveats += ("the best values on that noise do worse than the start on new noise",)
    if before < best.value or best.value == np.inf or is_overfitted:
        return Tuning(problem, numbers.read(problem), before, before, "unchanged", (), caveats)
    tuned = numbers.write(problem, values)
    at_boundary = tuple(numbers.names[k] for k in np.unique(numbers.owners[blocked]))
    status = "unfinished"
    if best.converged:
        status = "boundary" if at_boundary else "converged"
    before = np.inf if unstable else before
    return Tuning(tuned, values, before, best.value, status, at_boundary, caveats)


def _search(
    region: Region, target: Target, guesses: list[np.ndarray], meter: Meter
) -> tuple[Minimum, np.ndarray]:
    """The best point of the region, and for each axis whether that point is at the edge."""
    on_cube = _OnCube(region, target, np.array(False))
    function = compile_on_cube(on_cube)
    owners, start = region.numbers.owners, guesses[0]
    _check_seen(region.numbers, function, start, isinstance(target, SimulatedTarget))
    if len(owners) > MOST_SIMPLEX_AXES:
        best = minimise_by_slopes(function, compile_gradient(on_cube), guesses, owners, meter)
    else:
        best = minimise(function, guesses, meter)
    if region.numbers.ranges and np.isfinite(best.value):
        best = restore_idle(function, best, start)  # such as a schedule's entries past T
    blocked = find_blocked_axes(function, best.point)
    if isinstance(target, ExactTarget):
        best = retreat(function, best, partial(_has_moment, region, target))
    return best, blocked


def _check_seen(numbers: Numbers, function: Function, start: np.ndarray, simulates: bool) -> None:
    """Refuse a number with a range, on which the target does not depend."""
    for k, name in enumerate(numbers.names):
        if name in numbers.ranges and is_flat(function, numbers.owners == k, start):
            other = "another range" if simulates else "another target, such as simulated_mse_last"
            raise ValueError(
                f"the target does not depend on {name} in its range; leave it out, or try {other}"
            )


def _is_overfitted(region: Region, target: Target, point: np.ndarray) -> bool:
    """Whether many numbers were fitted to simulated noise, and lose to the start on new noise."""
    if not isinstance(target, SimulatedTarget) or len(point) <= MOST_SIMPLEX_AXES:
        return False
    judge = replace(target, key=make_new_key(target.key))
    before, after = _evaluate_at(region, judge), _evaluate_at(region, judge, point)
    return bool(np.isfinite(before) and not after <= before)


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
    numbers = region.numbers
    if D in numbers.names and region.growth(tuned, tuned.step_size(1.0)) > 1:
        caveats.append("the first steps overshoot, so check by simulation if F is not quadratic")
    start = numbers.read(region.problem)
    for name, (low, high) in numbers.ranges.items():
        if not np.allclose(np.clip(start[name], low, high), start[name], 0, 1e-5 * (high - low)):
            caveats.append(f"the start is outside the range of {name}")
    if tuned.step_size.power_law() is None:
        return (*caveats, f"the theorems may not hold for {name_part(tuned.step_size)}")
    if isinstance(tuned, DataProblem) and is_coupled(tuned) and tuned.error.power_law():
        limit = derive_coupled_limit(linearise_at(tuned, find_solution(tuned)), "the limit")
        return (*caveats, *filter(None, limit.list_refusals()))
    _, alpha = step_law(tuned.step_size)
    limits = tuned.error.weight_limits(alpha)
    hypotheses = [step_size_hypothesis(tuned)]
    if limits is not None:
        hypotheses += limits.hypotheses
    elif numbers.touch("error"):
        caveats.append(f"the theorems may not hold for {name_part(tuned.error)} at these values")
    subject = "the values" if numbers.ranges else "the fixed values"
    caveats += [f"{subject} violate {text}" for text, holds in hypotheses if not holds]
    return tuple(caveats)
