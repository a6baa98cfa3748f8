"""The engine's public functions: `init`, `advance`, and `simulate`, which is both."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..model import inputs
from ..model.arrays import Array, cast, precision, to_numpy, under_transformation
from ..model.minimum import first_guess, minimizer
from ..model.problem import Problem
from . import options
from .driver import Progress
from .loop import start_paths
from .plan import Plan
from .results import Run
from .state import Accumulator, Dynamics, Paths, State
from .stream import key_words
from .tiling import size_in_bytes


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
    steps = inputs.whole_number("steps", steps, 1, inputs.MAX_STEPS)
    burn_in = inputs.whole_number("burn_in", burn_in, 0, steps - 1)
    dynamics, shapes = _outline(problem, key, paths, dtype, accumulator)
    outline = State(dynamics, shapes, 1, burn_in)
    plan = Plan(outline, steps, save_at, statistic, trajectories, tile, threads)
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
    burn_in = inputs.whole_number("burn_in", burn_in, 0, inputs.MAX_STEPS - 1)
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
    steps = inputs.whole_number("steps", steps, state.t, inputs.MAX_STEPS)
    return Plan(state, steps, save_at, statistic, trajectories, tile, threads).run(state, progress)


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
    blank = np.zeros(p)
    dynamics = cast(Dynamics(problem, blank, blank, noise, key_words(key), accumulator, q), dtype)
    with precision(dtype):
        shapes = start_paths.eval_shape(dynamics, paths, True)
    inputs.check_memory(4 * size_in_bytes(shapes), f"paths is {paths}", "use fewer paths")
    return dynamics, shapes


def _start(problem: Problem, outline: State) -> State:
    dtype = outline.dynamics.dtype
    if under_transformation():
        dynamics = replace(outline.dynamics, minimizer=minimizer(problem, dtype))
    else:
        start, centre = first_guess(problem), minimizer(problem, np.dtype(np.float64))
        lost = (start - cast(start, dtype)) - (centre - cast(centre, dtype))
        rounded = cast({"minimizer": centre, "start_rounding": lost}, dtype)
        dynamics = replace(outline.dynamics, **rounded)
    with precision(dtype):
        paths = start_paths(dynamics, outline.paths.index.size, outline.burn_in == 0)
    if not under_transformation():
        paths = to_numpy(paths)
    return State(dynamics, paths, 1, outline.burn_in)
