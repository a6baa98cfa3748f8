"""`simulate`, `init` and `advance`. Each decides here, once, whether it is traced."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .control_variate import corrected, known_moments, linearised_twin
from .core import inputs
from .core.dtypes import FLOAT64, precision
from .core.shapes import Key, Times
from .core.unstable import under_transformation
from .engine import options
from .engine.backends.choice import choose
from .engine.guards import withheld as guards
from .engine.guards.divergence import DivergenceWarning, explain_divergence, lacks_results
from .engine.guards.resolution import too_long
from .engine.loop import start_paths
from .engine.placement import Placement
from .engine.random.stream import key_words
from .engine.records import SaveAt
from .engine.results import Run
from .engine.running.cells import Cells
from .engine.running.plan import Plan
from .engine.running.runner import Progress, Runner
from .engine.state import Dynamics, State
from .model.data.problem import AnyProblem
from .statistics.custom import Accumulator, Custom, own_statistics
from .statistics.errors import Errors
from .statistics.statistic import Statistic
from .study import Study


def simulate(
    problem: AnyProblem,
    key: Key,
    steps: int,
    paths: int,
    burn_in: int = 0,
    *,
    dtype: DTypeLike | None = None,
    save_at: Times | None = None,
    control_variate: bool = False,
    intervals: str | Sequence[str] | None = None,
    level: float = 0.95,
    batch_size: int | None = None,
    statistic: Callable | Statistic | None = None,
    accumulator: Accumulator | None = None,
    trajectories: int = 0,
    tile: int | None = None,
    threads: int | None = None,
    devices: str | jax.Device | Sequence[jax.Device] | None = None,
    tuned_for: str | None = None,
    backend: str | None = None,
    progress: Progress | None = None,
) -> Run:
    """Simulate θ_1, …, θ_steps on independent paths. Works under `jit`, `vmap` and `grad`.

    Args:
        problem: a `Problem` or a `DataProblem`.
        key: a JAX key. The noise depends only on it, the path's index and the time.
        steps: the horizon T, which takes T − 1 updates.
        paths: how many independent paths.
        burn_in: the average is over burn_in < t ≤ T.
        dtype: float32 or float64. By default float32, unless x64 is on or float32 cannot resolve
            the problem.
        save_at: times for `run.history`, to which T is added. By default 1, 2, 5, 10, 20, …
        control_variate: also run the linearised problem, and subtract its known error.
        intervals: names for `run.coverage` and `run.length`, from "sandwich", "random_scaling",
            "batch_means", "effective", "corrected" and "oracle".
        level: the confidence level of those intervals.
        batch_size: the length of a batch for "batch_means". By default there are 32 to 64 batches.
        statistic: a function of one path's `Snapshot`, whose mean over the paths is
            `run.statistic`. Or a `Statistic`, whose results appear under its own names.
        accumulator: an `Accumulator`, which is updated along each path.
        trajectories: keep the iterates of this many paths at the save times.
        tile: how many paths are stepped together. It changes the speed, not the paths.
        threads: by default, one for each core. A traced call ignores it.
        devices: by default, all the local ones. A traced call ignores it.
        tuned_for: "cpu" or "accelerator", to shape the loops. By default, as the devices are.
        backend: "kernel" or "scan". By default, the kernel on an NVIDIA card if it can take the
            problem. `run.backend` and `run.backend_reason` say which ran, and why.
        progress: called with (path-steps done, path-steps in all), first when compiling ends. A
            traced call ignores it.

    Returns:
        A `Run`, with the final iterates, and the estimates at T and at each save time.

    Raises:
        ValueError: if an argument is malformed, the run would not fit in memory, or `dtype` is too
            coarse for the horizon.

    Warns:
        DivergenceWarning: if paths diverged or rounding swamped a result. Those results are NaN.
        HeavyTailWarning: if the noise has no fourth moment.

    Examples:
        >>> parts = vce.Quadratic(1.0), vce.GaussianNoise(), vce.RunningMean()
        >>> problem = vce.Problem(*parts, vce.StepSize(1.0, 0.6), theta1=0.0)
        >>> run = vce.simulate(problem, jax.random.key(0), steps=100, paths=256)
        >>> run.last.shape
        (256, 1)
        >>> print(f"{run.mse_average:.3f} ± {run.mse_average_se:.3f}")
        0.028 ± 0.002
    """
    traced, placement = under_transformation(), Placement.of(devices, threads, tuned_for, backend)
    steps = inputs.whole_number("steps", steps, 1, inputs.MAX_STEPS)
    paths = inputs.whole_number("paths", paths, 1, options.MAX_PATHS)
    burn_in = inputs.whole_number("burn_in", burn_in, 0, steps - 1)
    trajectories = inputs.whole_number("trajectories", trajectories, 0, paths)
    kept = paths if inputs.flag("control_variate", control_variate) else trajectories
    saves = SaveAt(options.save_times(save_at, 1, steps), np.uint32(burn_in), kept, centred=True)
    words, coverage = key_words(key), Study.of(intervals, level, batch_size).statistics(problem)
    own, function = own_statistics(statistic, (Errors(), *coverage))
    statistics = (Errors(), *coverage, *own, Custom(accumulator, function))

    def run_in(dtype: np.dtype, may_widen: bool) -> tuple[Plan, Run]:
        dynamics = Dynamics.blank(problem, words, dtype, statistics)
        if _outlasts(dynamics, steps, may_widen):
            return run_in(FLOAT64, False)
        plan = Plan.of(dynamics, saves, paths, tile, placement, traced)
        if control_variate:
            twin = linearised_twin(problem)
            exact = known_moments(twin, saves.times, burn_in)
        report = _half(progress, 0) if control_variate else progress
        run = _vouched(plan.run(dynamics.centred(problem, traced), None, 1, report))
        if may_widen and _is_rounded(run):
            return run_in(FLOAT64, False)
        if control_variate:
            twins = Dynamics.blank(twin, words, dtype, (Errors(), Custom())).centred(twin, traced)
            run = corrected(run, plan.run(twins, None, 1, _half(progress, 1)), exact, trajectories)
        return plan, replace(run, state=replace(run.state, problem=problem if may_widen else None))

    return _reported(*run_in(*options.first_dtype(dtype, traced)))


def init(
    problem: AnyProblem,
    key: Key,
    paths: int,
    burn_in: int = 0,
    *,
    dtype: DTypeLike | None = None,
    intervals: str | Sequence[str] | None = None,
    level: float = 0.95,
    batch_size: int | None = None,
    accumulator: Accumulator | None = None,
) -> State:
    """Start paths at t = 1, for `advance` to continue.

    Args:
        problem: a `Problem` or a `DataProblem`.
        key: a JAX key. The noise depends only on it, the path's index and the time.
        paths: how many independent paths.
        burn_in: the average is over burn_in < t ≤ T.
        dtype: float32 or float64. By default float32, unless x64 is on or float32 cannot resolve
            the problem.
        intervals: the intervals whose coverage is measured, as for `simulate`.
        level: the confidence level, between 0 and 1.
        batch_size: the length of a batch for "batch_means". By default there are 32 to 64 batches.
        accumulator: an `Accumulator`, which is updated along each path.

    Returns:
        The `State` of all the paths at t = 1.

    Raises:
        ValueError: if an argument is malformed, or the paths would not fit in memory.
    """
    traced, placement = under_transformation(), Placement.of(backend="scan")
    paths = inputs.whole_number("paths", paths, 1, options.MAX_PATHS)
    burn_in = inputs.whole_number("burn_in", burn_in, 0, inputs.MAX_STEPS - 1)
    saves = SaveAt(np.ones(1, np.uint32), np.uint32(burn_in), 0)
    words, (dtype, may_widen) = key_words(key), options.first_dtype(dtype, traced)
    coverage = Study.of(intervals, level, batch_size).statistics(problem)
    dynamics = Dynamics.blank(problem, words, dtype, (Errors(), *coverage, Custom(accumulator)))
    size = Plan.of(dynamics, saves, paths, None, placement, traced).size
    dynamics = dynamics.centred(problem, traced)
    with precision(dtype):
        if traced:
            first = start_paths(dynamics, jnp.arange(paths, dtype="u4"), saves.burn_in, 0)
        else:
            choice = choose(dynamics, 0, placement)
            first = Runner(Cells(dynamics), saves, 0, size, placement, choice).start(range(paths))
    return State(dynamics, first, 1, burn_in, problem if may_widen else None)


def advance(
    state: State,
    steps: int,
    *,
    save_at: Times | None = None,
    statistic: Callable | None = None,
    trajectories: int = 0,
    tile: int | None = None,
    threads: int | None = None,
    devices: str | jax.Device | Sequence[jax.Device] | None = None,
    tuned_for: str | None = None,
    backend: str | None = None,
    progress: Progress | None = None,
) -> Run:
    """Continue paths to a later horizon.

    The paths are those of one uninterrupted run, and the history starts at `state.t`. A state with
    the default precision changes to float64 once it needs to. Its intervals, its accumulator and
    its `Statistic` carry on.

    Args:
        state: from `init`, or `run.state`.
        steps: the new horizon T, counted from t = 1. It is at least `state.t`.
        save_at: the times at which estimates are saved, to which T is added. By default 1, 2, 5,
            10, 20, …
        statistic: a function of one path's `Snapshot`, averaged over paths at each save time.
        trajectories: keep the iterates of this many paths at the save times.
        tile: how many paths are stepped together. It changes the speed, not the paths.
        threads: by default, one for each core. A traced call ignores it.
        devices: by default, all the local ones.
        tuned_for: "cpu" or "accelerator", to shape the loops. By default, as the devices are.
        backend: "kernel" or "scan", as for `simulate`.
        progress: called with (path-steps done, path-steps in all). A traced call ignores it.

    Returns:
        A `Run`, as from `simulate`.

    Raises:
        ValueError: if an argument is malformed, or the state's precision is fixed and too coarse
            for the horizon.

    Examples:
        >>> parts = vce.Quadratic(1.0), vce.GaussianNoise(), vce.RunningMean()
        >>> problem = vce.Problem(*parts, vce.StepSize(1.0, 0.6), theta1=0.0)
        >>> state = vce.init(problem, jax.random.key(0), paths=256)
        >>> run = vce.advance(vce.advance(state, 50).state, 100)
        >>> run.history.t.tolist()
        [50, 100]
    """
    traced, placement = under_transformation(), Placement.of(devices, threads, tuned_for, backend)
    first_dtype = options.checked_dtype(state.dynamics.dtype, traced)
    paths = len(state.paths.index)
    steps = inputs.whole_number("steps", steps, state.t, inputs.MAX_STEPS)
    trajectories = inputs.whole_number("trajectories", trajectories, 0, paths)
    times = options.save_times(save_at, state.t, steps)
    *others, custom = state.dynamics.statistics
    assert isinstance(custom, Custom)
    statistics = *others, Custom(custom.accumulator, statistic)
    saves = SaveAt(times, np.uint32(state.burn_in), trajectories, centred=True)

    def run_from(state: State) -> tuple[Plan, Run]:
        dynamics, may_widen = state.dynamics.measuring(statistics), not traced and state.may_widen
        if _outlasts(dynamics, steps, may_widen):
            return run_from(state.widened())
        plan = Plan.of(dynamics, saves, paths, tile, placement, traced)
        # At t = 1 a widened state starts again, as θ_1 itself may have been rounded.
        begun = None if state.t == 1 and dynamics.dtype != first_dtype else state.paths
        run = _vouched(plan.run(dynamics, begun, state.t, progress))
        if may_widen and _is_rounded(run):
            return run_from(state.widened())
        problem = state.problem if may_widen else None
        return plan, replace(run, state=replace(run.state, problem=problem))

    return _reported(*run_from(state))


def _outlasts(dynamics: Dynamics, steps: int, may_widen: bool) -> bool:
    """Whether the horizon needs float64. It is refused if the precision is fixed."""
    if (cause := too_long(dynamics, steps)) and not may_widen:
        raise ValueError(f"steps is {steps}, but {cause}; use float64, which under jit needs x64")
    return cause is not None


def _vouched(run: Run) -> Run:
    return replace(run, history=guards.vouched(run.state.dynamics, run.history, run.state.burn_in))


def _is_rounded(run: Run) -> bool:
    """Whether results are NaN although no path has diverged."""
    return not run.history.diverged.any() and bool(lacks_results(guards.located(run)))


def _reported(plan: Plan, run: Run) -> Run:
    dynamics = run.state.dynamics
    with precision(dynamics.dtype):
        run = guards.located(run)
        run = replace(run, history=guards.without_missing_errors(dynamics, run.history))
    if not plan.traced and (explanation := explain_divergence(run)):
        warnings.warn(explanation, DivergenceWarning, stacklevel=3)
    if not plan.traced and not dynamics.oracle.has_fourth_moments():
        warnings.warn(guards.HEAVY_TAILS, guards.HeavyTailWarning, stacklevel=3)
    return plan.delivered(run)


def _half(progress: Progress | None, which: int) -> Progress | None:
    return progress and (lambda done, total: progress(which * total + done, 2 * total))
