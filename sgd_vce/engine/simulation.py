"""The engine's public functions: `init`, `advance`, and `simulate`, which is both."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ..model import inputs
from ..model.arrays import Array, cast, default_dtype, precision, to_numpy, under_transformation
from ..model.errors import ErrorProcess
from ..model.minimum import minimizer
from ..model.problem import Problem
from . import options
from .divergence import DivergenceWarning, explain_divergence
from .driver import Progress, default_threads, run_in_threads
from .loop import Course, blank_log, count_legs, reserve, start_paths
from .records import Recorder
from .results import Run, summarise
from .state import Accumulator, Dynamics, Paths, State
from .stream import key_words
from .tiling import choose_tile, run_in_one_program, size_in_bytes


def simulate(
    problem: Problem,
    key: Array,
    steps: int,
    paths: int,
    burn_in: int = 0,
    *,
    dtype: Any = None,
    save_at: Any = None,
    statistic: Callable | None = None,
    accumulator: Accumulator | None = None,
    trajectories: int = 0,
    tile: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Run:
    """Simulate θ_1, …, θ_steps on independent paths. Works under `jit`, `vmap` and `grad`.

    Args:
        problem: what to simulate.
        key: a JAX key. The noise depends only on it, the path's index and the time.
        steps: the horizon T, which takes T − 1 updates.
        paths: how many paths.
        burn_in: the average is over burn_in < t ≤ T.
        dtype: float32 or float64. By default it follows JAX's x64 setting.
        save_at: times for `run.history`, to which T is added. By default 1, 2, 5, 10, 20, …
        statistic: a function of one path's `Snapshot`, averaged over paths at each save time.
        accumulator: an `Accumulator`, folded along each path.
        trajectories: keep the iterates of this many paths at the save times.
        tile: paths that are stepped together. It changes the speed, not the paths.
        threads: by default, one for each core. A traced call ignores it.
        progress: called with (path-steps done, path-steps in all), first when compiling ends.
            A traced call ignores it.
    """
    steps = inputs.whole_number("steps", steps, 1, options.MAX_STEPS)
    burn_in = inputs.whole_number("burn_in", burn_in, 0, steps - 1)
    dynamics, shapes = _outline(problem, key, paths, dtype, accumulator)
    outline = State(dynamics, shapes, 1, burn_in)
    plan = _Plan(outline, steps, save_at, statistic, trajectories, tile, threads)
    return plan.run(_start(problem, outline), progress)


def init(
    problem: Problem,
    key: Array,
    paths: int,
    burn_in: int = 0,
    *,
    dtype: Any = None,
    accumulator: Accumulator | None = None,
) -> State:
    """The paths at t = 1. The arguments are those of `simulate`."""
    burn_in = inputs.whole_number("burn_in", burn_in, 0, options.MAX_STEPS - 1)
    dynamics, shapes = _outline(problem, key, paths, dtype, accumulator)
    return _start(problem, State(dynamics, shapes, 1, burn_in))


def advance(
    state: State,
    steps: int,
    *,
    save_at: Any = None,
    statistic: Callable | None = None,
    trajectories: int = 0,
    tile: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Run:
    """Continue from `init` or `run.state` to the horizon `steps`, counted from t = 1.

    The paths are those of one straight run. The history starts at `state.t`.
    """
    options.checked_dtype(state.dynamics.dtype)
    steps = inputs.whole_number("steps", steps, state.t, options.MAX_STEPS)
    return _Plan(state, steps, save_at, statistic, trajectories, tile, threads).run(state, progress)


def _outline(
    problem: Problem, key: Array, paths: int, dtype: Any, accumulator: Accumulator | None
) -> tuple[Dynamics, Paths]:
    """Dynamics with θ* still blank, and the shapes of the paths: enough to check, not to run."""
    if not isinstance(problem, Problem):
        raise ValueError(f"problem is {inputs.brief(problem)}; give a Problem")
    if not isinstance(accumulator, Accumulator | None):
        raise ValueError(f"accumulator is {inputs.brief(accumulator)}; give an Accumulator")
    paths = inputs.whole_number("paths", paths, 1, options.MAX_PATHS)
    dtype, (p, q) = options.checked_dtype(dtype), problem.dimensions
    noise = problem.noise.prepare(p, q)
    dynamics = cast(Dynamics(problem, np.zeros(p), noise, key_words(key), accumulator, q), dtype)
    with precision(dtype):
        shapes = start_paths.eval_shape(dynamics, paths, True)
    options.check_memory(4 * size_in_bytes(shapes), f"paths is {paths}", "use fewer paths")
    return dynamics, shapes


def _start(problem: Problem, outline: State) -> State:
    dtype = outline.dynamics.dtype
    dynamics = replace(outline.dynamics, minimizer=minimizer(problem, dtype))
    with precision(dtype):
        paths = start_paths(dynamics, outline.paths.index.size, outline.burn_in == 0)
    if not under_transformation():
        paths = to_numpy(paths)
    return State(dynamics, paths, 1, outline.burn_in)


class _Plan:
    """The checked options of one `advance`. Making it needs only the shapes of the state."""

    def __init__(
        self,
        state: State,
        steps: int,
        save_at: Any,
        statistic: Callable | None,
        trajectories: int,
        tile: int | None,
        threads: int | None,
    ) -> None:
        paths = state.paths.index.size
        self.steps, self.traced = steps, under_transformation()
        self.save_at = options.save_times(save_at, state.t, steps)
        recorder = Recorder(
            inputs.optional_function("statistic", statistic),
            inputs.whole_number("trajectories", trajectories, 0, paths),
        )
        self.course = Course(self.save_at, np.uint32(state.burn_in), recorder)
        self.threads = (
            default_threads()
            if threads is None
            else inputs.whole_number("threads", threads, 1, 2**16)
        )
        with precision(state.dynamics.dtype):
            grown = self._with_room(state, reserve.eval_shape)
            log = blank_log.eval_shape(state.dynamics, self.course, state.paths)
        options.check_memory(
            4 * size_in_bytes(grown),
            f"steps is {steps} and each of {paths} paths stores its noise",
            "use fewer steps or paths",
        )
        options.check_memory(
            8 * self.threads * size_in_bytes(log),
            f"save_at has {len(self.save_at)} times",
            "use fewer",
        )
        self.tile = (
            choose_tile(grown, 1 if self.traced else self.threads)
            if tile is None
            else min(inputs.whole_number("tile", tile, 1, options.MAX_PATHS), paths)
        )

    def _with_room(self, state: State, reserve: Callable) -> Paths:
        iterate = state.paths.iterate
        if type(state.dynamics.problem.error).reserve is ErrorProcess.reserve:
            return state.paths
        error_state = reserve(state.dynamics, iterate.error_state, self.steps - state.t)
        return state.paths._replace(iterate=iterate._replace(error_state=error_state))

    def run(self, state: State, progress: Progress | None) -> Run:
        dynamics, course = state.dynamics, self.course
        # The NaN of a diverged path is reported once, below, and not by each NumPy operation.
        with precision(dynamics.dtype), np.errstate(all="ignore"):
            paths = self._with_room(state, reserve)
            if self.traced:
                legs = count_legs(state.t, self.save_at, state.burn_in)
                paths, log = run_in_one_program(dynamics, course, paths, np.uint32(state.t), legs, self.tile)
            else:
                paths, log = run_in_threads(dynamics, course, paths, state.t, self.tile, self.threads, progress)
            run = summarise(State(dynamics, paths, self.steps, state.burn_in), self.save_at, log)
        if self.traced:
            return run
        if explanation := explain_divergence(run):
            warnings.warn(explanation, DivergenceWarning, stacklevel=3)
        if dynamics.dtype.itemsize > default_dtype().itemsize:
            return run  # With x64 off, JAX would round float64 results at their first use.
        return replace(_on_device(replace(run, state=None)), state=run.state)


# Ten times quicker than `device_put` for many small arrays.
_on_device = jax.jit(lambda tree: tree)
