"""`simulate`, `init` and `advance`. Each decides here, once, whether it is traced."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .control_variate import Observed, compute_twin_moments, make_linear_twin, subtract_twin
from .core import inputs
from .core.arrays import (
    Array,
    Key,
    MatrixLike,
    PyTree,
    Times,
    copy_with,
    get_default_dtype,
    get_namespace,
    jit_if_on_device,
    use_precision,
)
from .core.jax_internals import is_call_traced
from .core.stack import Stack
from .engine import guards, options
from .engine.backends import make_runner
from .engine.guards import DivergenceWarning, explain_divergence, lacks_estimates
from .engine.loop import Choice, reserve_room, start_paths
from .engine.options import Placement, default_device
from .engine.plan import Plan, measure_footprint, plan_one_cell
from .engine.precision import Precision, choose_precision
from .engine.random import read_key_words
from .engine.results import History, Run, SaveAt, Trajectories, estimate
from .engine.runner import Progress
from .engine.state import Cells, Dynamics, Paths, State, count_paths
from .engine.traced import run_traced
from .model.data_problem import AnyProblem
from .model.problem import Problem
from .model.solution import Tier, choose_tier
from .statistics.intervals import Interval
from .statistics.statistic import Accumulator, Custom, Errors, Statistic, split_user_statistic
from .study import Study


def simulate(
    problem: AnyProblem,
    key: Key,
    steps: int,
    paths: int,
    burn_in: float = 0,
    *,
    dtype: DTypeLike | None = None,
    save_at: Times | None = None,
    control_variate: bool = False,
    intervals: str | Interval | Sequence[str | Interval] | None = None,
    level: float = 0.95,
    batch_size: int | None = None,
    contrast: MatrixLike | None = None,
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
        burn_in: the average is over burn_in < t ≤ T. Between 0 and 1, it is a share of T.
        dtype: float32 or float64. By default float32, unless x64 is on or float32 cannot resolve
            the problem.
        save_at: times for `run.history`, to which T is added. By default 1, 2, 5, 10, 20, …
        control_variate: also run the linearised problem, and subtract its known error.
        intervals: those for `run.coverage` and `run.length`. Each is an `Interval`, or one of
            "sandwich", "random_scaling", "batch_means", "effective", "corrected", "oracle",
            "bootstrap", "t_statistic" and "hulc".
        level: the confidence level of those intervals.
        batch_size: the length of a batch for "batch_means". By default there are 32 to 64 batches.
        contrast: C, of shape (k, p), for intervals for the k entries of Cθ in place of θ's own.
        statistic: a function of one path's `Snapshot`, whose mean over the paths is
            `run.statistic`. Or a `Statistic`, whose results appear under its own names.
        accumulator: an `Accumulator`, which is updated along each path.
        trajectories: keep the iterates of this many paths at the save times.
        tile: how many paths are stepped together. It changes the speed, not the paths.
        threads: by default, one for each core of a CPU, and one for each accelerator. A traced
            call ignores it.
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
    traced = is_call_traced()
    placement = Placement.from_options(devices, threads, tuned_for, backend)
    steps = inputs.as_whole_number("steps", steps, 1, inputs.MAX_STEPS)
    paths = inputs.as_whole_number("paths", paths, 1, options.MAX_PATHS)
    burn_in = inputs.as_burn_in(burn_in, steps)
    trajectories = inputs.as_whole_number("trajectories", trajectories, 0, paths)
    # The control variate compares every path with its twin, at each save time.
    kept = paths if inputs.as_flag("control_variate", control_variate) else trajectories
    saves = SaveAt(
        options.list_save_times(save_at, 1, steps), np.uint32(burn_in), kept, centred=True
    )
    words = read_key_words(key)
    coverage = Study.from_options(intervals, level, batch_size, contrast).statistics(problem)
    built_in = Errors(), *coverage
    users, function = split_user_statistic(statistic, built_in)
    statistics = *built_in, *users, Custom(accumulator, function)
    tier = choose_tier(problem, steps)

    def attempt(policy: Precision) -> _Outcome:
        # All that can be refused is checked before θ* is sought, which may be slow.
        blank = Dynamics.blank(problem, words, policy.dtype, statistics)
        policy.check_horizon(blank, steps)
        plan = plan_one_cell(Stack(blank), saves, paths, tile, placement, traced)
        twin = make_linear_twin(problem) if control_variate else None
        cells = Stack(blank.centre(problem, traced, tier))
        call = _Call(plan, policy, traced, trajectories, progress, tier)
        return call.run(cells, range(paths), 1, problem, twin)

    return _deliver(choose_precision(dtype, traced).run(attempt), placement, traced)


def init(
    problem: AnyProblem,
    key: Key,
    paths: int,
    burn_in: int = 0,
    *,
    dtype: DTypeLike | None = None,
    intervals: str | Interval | Sequence[str | Interval] | None = None,
    level: float = 0.95,
    batch_size: int | None = None,
    contrast: MatrixLike | None = None,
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
        contrast: C, of shape (k, p), for intervals for the k entries of Cθ in place of θ's own.
        accumulator: an `Accumulator`, which is updated along each path.

    Returns:
        The `State` of all the paths at t = 1.

    Raises:
        ValueError: if an argument is malformed, or the paths would not fit in memory.
    """
    traced = is_call_traced()
    placement = Placement.from_options(
        backend="scan"
    )  # No step is taken, so no kernel need be checked.
    paths = inputs.as_whole_number("paths", paths, 1, options.MAX_PATHS)
    if inputs.is_share(burn_in):
        raise ValueError(
            f"burn_in is {burn_in}, but init has no horizon to share; give it in steps"
        )
    burn_in = inputs.as_whole_number("burn_in", burn_in, 0, inputs.MAX_STEPS - 1)
    saves = SaveAt(np.ones(1, np.uint32), np.uint32(burn_in), 0, centred=True)
    words = read_key_words(key)
    policy = choose_precision(dtype, traced)
    coverage = Study.from_options(intervals, level, batch_size, contrast).statistics(problem)
    statistics = Errors(), *coverage, Custom(accumulator)
    blank = Dynamics.blank(problem, words, policy.dtype, statistics)
    plan = plan_one_cell(Stack(blank), saves, paths, None, placement, traced)
    tier = choose_tier(problem, None)
    dynamics = blank.centre(problem, traced, tier)
    if traced:
        with use_precision(policy.dtype):
            first = start_paths(dynamics, jnp.arange(paths, dtype="u4"), saves.burn_in, 0)
    else:
        first = make_runner(Stack(dynamics), plan, paths).start(range(paths))
    return _make_state(dynamics, first, 1, burn_in, problem, policy, tier)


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
        threads: by default, one for each core of a CPU, and one for each accelerator. A traced
            call ignores it.
        devices: by default, all the local ones.
        tuned_for: "cpu" or "accelerator", to shape the loops. By default, as the devices are.
        backend: "kernel" or "scan", as for `simulate`.
        progress: called with (path-steps done, path-steps in all). A traced call ignores it.

    Returns:
        A `Run`, as from `simulate`.

    Raises:
        ValueError: if an argument is malformed, or the state's fixed precision or its estimate of
            θ* is too coarse for the horizon.

    Examples:
        >>> parts = vce.Quadratic(1.0), vce.GaussianNoise(), vce.RunningMean()
        >>> problem = vce.Problem(*parts, vce.StepSize(1.0, 0.6), theta1=0.0)
        >>> state = vce.init(problem, jax.random.key(0), paths=256)
        >>> run = vce.advance(vce.advance(state, 50).state, 100)
        >>> run.history.t.tolist()
        [50, 100]
    """
    traced = is_call_traced()
    placement = Placement.from_options(devices, threads, tuned_for, backend)
    dtype = options.read_dtype(state.dynamics.dtype, traced)
    paths = len(state.paths.index)
    steps = inputs.as_whole_number("steps", steps, state.t, inputs.MAX_STEPS)
    trajectories = inputs.as_whole_number("trajectories", trajectories, 0, paths)
    times = options.list_save_times(save_at, state.t, steps)
    *others, custom = state.dynamics.statistics
    assert isinstance(custom, Custom)
    statistics = *others, Custom(custom.accumulator, statistic)
    saves = SaveAt(times, np.uint32(state.burn_in), trajectories, centred=True)

    tier = _choose_later_tier(state, steps)

    def attempt(policy: Precision) -> _Outcome:
        is_kept = policy.dtype == dtype and tier == state.tier
        current = state if is_kept else state.centre_again(policy.dtype, tier, traced)
        cells = Stack(current.dynamics.with_statistics(statistics))
        policy.check_horizon(cells.example, steps)
        plan = plan_one_cell(cells, saves, paths, tile, placement, traced)
        call = _Call(plan, policy, traced, trajectories, progress, tier)
        # The paths start again if their ν is measured from the old tier's ν*, or if their θ_1 may
        # have been rounded to float32.
        if tier != state.tier or (state.t == 1 and not is_kept):
            return call.run(cells, range(paths), 1, state.problem)
        return call.run(cells, current.paths, state.t, state.problem)

    policy = Precision(dtype, state.may_widen and not traced)
    return _deliver(policy.run(attempt), placement, traced)


def _choose_later_tier(state: State, steps: int) -> Tier | None:
    """Return the tier with which the state goes on to this horizon."""
    if state.tier is None or steps <= state.tier.longest:
        return state.tier
    if not _has_given_truth(state.problem):
        raise ValueError(
            f"steps is {steps}, but the state's estimate of θ* is precise enough for at most "
            f"{state.tier.longest:,} steps; give the problem its truth, or use simulate"
        )
    assert state.problem is not None
    return choose_tier(state.problem, steps)


def _has_given_truth(problem: AnyProblem | None) -> bool:
    return getattr(problem, "truth", None) is not None


def _make_state(
    dynamics: Dynamics,
    paths: Paths,
    t: int,
    burn_in: int,
    problem: AnyProblem | None,
    policy: Precision,
    tier: Tier | None,
) -> State:
    """Return the state, which keeps the problem only if `advance` may need it."""
    is_needed = policy.may_widen or (tier is not None and _has_given_truth(problem))
    kept = problem if is_needed else None
    return State(dynamics, paths, t, burn_in, kept, open_dtype=policy.may_widen, tier=tier)


class _Outcome(NamedTuple):
    run: Run
    # Whether it has a NaN that the burn-in does not account for. A traced call cannot tell.
    lacking: np.bool_ = np.False_


class _Call(NamedTuple):
    """One attempt at a call, which takes a single cell through the stages that a sweep has too."""

    plan: Plan
    policy: Precision
    traced: bool
    trajectories: int  # that the user asked for
    progress: Progress | None
    tier: Tier | None

    def run(
        self,
        cells: Cells,
        paths: Paths | range,
        start: int,
        problem: AnyProblem | None,
        twin: Problem | None = None,
    ) -> _Outcome:
        """Run the paths from time `start`, and any twin beside them. A range stands for t = 1."""
        dynamics, save_at = cells.example, self.plan.save_at
        steps, burn_in = int(save_at.times[-1]), int(save_at.burn_in)
        self.policy.check_forecast(cells, steps, self.plan)
        if twin is not None:
            exact = compute_twin_moments(twin, save_at.times, burn_in)
            blank = Dynamics.blank(twin, dynamics.key, dynamics.dtype, (Errors(), Custom()))
            twins = Stack(blank.centre(twin, self.traced))

        # The NaN of a diverged path is reported once, and not by each NumPy operation.
        with use_precision(dynamics.dtype), np.errstate(all="ignore"):
            progress = self.progress if twin is None else _report_as_half(self.progress, 0)
            final, observed, choice = self._observe(cells, paths, start, progress)
            history = observed.history
            if twin is not None:
                footprint = measure_footprint(twins, save_at, steps)
                second = self._replace(plan=self.plan._replace(footprint=footprint))
                progress = _report_as_half(self.progress, 1)
                _, twin_observed, _ = second._observe(twins, paths, start, progress)
                history = subtract_twin(observed, twin_observed, exact, burn_in)
            history = guards.mask_unreliable(cells, history, burn_in)
            state = _make_state(dynamics, final, steps, burn_in, problem, self.policy, self.tier)
            outcome = self._summarise(state, history, observed.errors, choice)
        if not self.traced:
            self.policy.check_results(outcome.lacking, history.diverged.any())
        return outcome

    def _observe(
        self, cells: Cells, paths: Paths | range, start: int, progress: Progress | None
    ) -> tuple[Paths, Observed, Choice]:
        """Return the paths at the horizon, what was recorded of them, and the back end that ran."""
        dynamics, plan = cells.example, self.plan
        if isinstance(paths, Paths):
            paths = reserve_room(dynamics, paths, plan.room - dynamics.room_for(start))
        count = count_paths(paths)
        if self.traced:
            final, log, choice = run_traced(dynamics, plan, paths, start)
        else:
            runner = make_runner(cells, plan, count)
            final, log = runner.run_one_cell(paths, start, int(plan.save_at.times[-1]), progress)
            choice = runner.choice
        history = estimate(cells, log.record, plan.save_at, count)
        return final, Observed(log.trajectories[0], history), choice

    def _summarise(self, state: State, history: History, errors: Array, choice: Choice) -> _Outcome:
        """Return the `Run`, with each path's θ and θ̄ in place of their `errors`."""
        minimizer = state.dynamics.minimizer
        xp = get_namespace(history.estimates)
        # Where rounding made the estimates NaN, no path is better than they are.
        intact = history.diverged == 0
        masked = Trajectories(
            xp.isnan(history.mse_last) & intact, xp.isnan(history.mse_average) & intact
        )
        averaged = float(state.t - state.burn_in) if state.t > state.burn_in else np.nan
        at_horizon = Trajectories(masked.last[-1:], masked.average[-1:])
        # A traced call's results are part of the caller's program.
        with nullcontext() if self.traced else jax.default_device(self.plan.placement.devices[0]):
            last, average, accumulated, rounded = _read_paths(
                state.paths, minimizer, averaged, at_horizon
            )
        # From (times, 2, p, paths) to (2, paths, times, p).
        kept = Trajectories(*errors[..., : self.trajectories].transpose(1, 3, 0, 2))
        if self.trajectories:
            kept, also_rounded = guards.add_minimizer(kept, minimizer, masked)
            if not self.traced and not rounded:
                rounded = also_rounded
        run = Run(
            last=last,
            average=average,
            diverged=state.paths.diverged,
            accumulated=accumulated,
            trajectories=kept,
            history=history,
            state=state,
            backend=choice.backend.name,
            backend_reason=choice.reason,
        )
        if self.traced:
            return _Outcome(run)
        lost_averages = masked.average & (history.t > state.burn_in) & (self.trajectories > 0)
        lacking = lacks_estimates(history, state.burn_in) | lost_averages
        return _Outcome(run, lacking.any() | bool(rounded))


@jit_if_on_device
def _read_paths(
    paths: Paths, minimizer: Array, averaged: float, masked: Trajectories
) -> tuple[Array, Array, PyTree, Array]:
    """Return each path's θ, θ̄ and accumulator, and whether rounding took the spread of θ or θ̄."""
    # These are trajectories of one save time.
    last = paths.iterate.deviation.value.T[:, None]
    average = paths.deviation_sum.value.T[:, None] / averaged
    final, rounded = guards.add_minimizer(Trajectories(last, average), minimizer, masked)
    custom = paths.iterate.online_stats[-1]
    accumulated = jax.tree.map(lambda x: get_namespace(x).moveaxis(x, -1, 0), custom)
    return final.last[:, 0], final.average[:, 0], accumulated, rounded


def _deliver(outcome: _Outcome, placement: Placement, traced: bool) -> Run:
    """Warn of what is NaN, and return the run as JAX arrays, unless that would round them."""
    run = outcome.run
    if traced:
        return run
    dynamics = run.state.dynamics
    if outcome.lacking:
        with use_precision(dynamics.dtype):
            explanation = explain_divergence(run)
        warnings.warn(str(explanation), DivergenceWarning, stacklevel=3)
    if not dynamics.oracle.has_fourth_moments():
        warnings.warn(guards.HEAVY_TAILS, guards.HeavyTailWarning, stacklevel=3)
    if dynamics.dtype.itemsize > get_default_dtype().itemsize:
        return jax.device_get(run)
    # The state stays where it is, and the times keep their 64 bits.
    results = copy_with(run, state=None, history=copy_with(run.history, t=None))
    # Naming a device ties the results to it, which JAX's default device does not need.
    first = placement.devices[0]
    results = jax.device_put(results, None if first == default_device() else first)
    return copy_with(results, state=run.state, history=copy_with(results.history, t=run.history.t))


def _report_as_half(progress: Progress | None, which: int) -> Progress | None:
    """Report a run as the first or the second half of the work."""
    if progress is None:
        return None
    return lambda done, total: progress(which * total + done, 2 * total)
