"""The engine's pure core: `init` makes a state, and `advance` takes it further."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ..core import inputs
from ..core.arrays import Array, to_numpy
from ..core.dtypes import cast, precision
from ..core.unstable import under_transformation
from ..model.minimum import first_guess, minimizer
from ..model.problem import Problem
from . import options
from .backend import Backend
from .driver import Progress
from .loop import start_paths
from .plan import Plan
from .random.stream import key_words
from .results import Run
from .state import Accumulator, Dynamics, State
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
    devices: Any = None,
    tuned_for: str | None = None,
    progress: Progress | None = None,
) -> Run:
    """Continue from `init` or `run.state` to the horizon `steps`, counted from t = 1.

    The paths are those of one straight run. The history starts at `state.t`.
    """
    options.checked_dtype(state.dynamics.dtype)
    steps = inputs.whole_number("steps", steps, state.t, inputs.MAX_STEPS)
    backend = Backend.of(devices, threads, tuned_for)
    return Plan(state, steps, save_at, statistic, trajectories, tile, backend).run(state, progress)


def outline(
    problem: Problem,
    key: Array,
    paths: int,
    burn_in: int,
    dtype: Any,
    accumulator: Accumulator | None,
) -> State:
    """A state with θ* still blank, and shapes for paths: enough to check, not to run."""
    dynamics = blank_dynamics(problem, key, dtype, accumulator)
    paths = inputs.whole_number("paths", paths, 1, options.MAX_PATHS)
    with precision(dynamics.dtype):
        shapes = start_paths.eval_shape(dynamics, jax.ShapeDtypeStruct((paths,), np.uint32), True)
    inputs.check_memory(4 * size_in_bytes(shapes), f"paths is {paths}", "use fewer paths")
    return State(dynamics, shapes, 1, burn_in)


def blank_dynamics(
    problem: Problem, key: Array, dtype: Any, accumulator: Accumulator | None = None
) -> Dynamics:
    if not isinstance(problem, Problem):
        raise ValueError(f"problem is {inputs.brief(problem)}; give a Problem")
    if not isinstance(accumulator, Accumulator | None):
        raise ValueError(f"accumulator is {inputs.brief(accumulator)}; give an Accumulator")
    dtype, (p, q) = options.checked_dtype(dtype), problem.dimensions
    accumulator = accumulator and accumulator.pinned_for(p, q, dtype)
    noise, blank = problem.noise.prepare(p, q), np.zeros(p)
    return cast(Dynamics(problem, blank, blank, noise, key_words(key), accumulator, q), dtype)


def with_minimizer(blank: Dynamics, problem: Problem) -> Dynamics:
    dtype = blank.dtype
    if under_transformation():
        return replace(blank, minimizer=minimizer(problem, dtype))
    start, centre = first_guess(problem), minimizer(problem, np.dtype(np.float64))
    lost = (start - cast(start, dtype)) - (centre - cast(centre, dtype))
    return replace(blank, **cast({"minimizer": centre, "start_rounding": lost}, dtype))


def start(problem: Problem, outline: State) -> State:
    dynamics = with_minimizer(outline.dynamics, problem)
    index = np.arange(outline.paths.index.size, dtype=np.uint32)
    with precision(dynamics.dtype):
        paths = start_paths(dynamics, index, outline.burn_in == 0)
    if not under_transformation():
        paths = to_numpy(paths)
    return State(dynamics, paths, 1, outline.burn_in)
