"""The engine's pure core: `init` makes a state, and `advance` takes it further."""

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
from .state import Accumulator, Dynamics, State
from .stream import key_words
from .tiling import size_in_bytes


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
    return start(problem, outline(problem, key, paths, burn_in, dtype, accumulator))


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


def outline(
    problem: Problem,
    key: Array,
    paths: int,
    burn_in: int,
    dtype: Any,
    accumulator: Accumulator | None,
) -> State:
    """A state with θ* still blank, and shapes for paths: enough to check, not to run."""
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
    return State(dynamics, shapes, 1, burn_in)


def start(problem: Problem, outline: State) -> State:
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
