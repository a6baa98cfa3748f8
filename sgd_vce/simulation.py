"""`simulate`: the engine from start to horizon, and on request a control variate beside it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .control_variate import corrected, known_moments, linearised_twin
from .core import inputs
from .core.arrays import Array
from .engine.backend import Backend
from .engine.driver import Progress
from .engine.plan import Plan
from .engine.results import Run
from .engine.state import Accumulator
from .engine.stepping import outline, start
from .model.problem import Problem


def simulate(
    problem: Problem,
    key: Array,
    steps: int,
    paths: int,
    burn_in: int = 0,
    *,
    dtype: Any = None,
    save_at: Any = None,
    control_variate: bool = False,
    statistic: Callable | None = None,
    accumulator: Accumulator | None = None,
    trajectories: int = 0,
    tile: int | None = None,
    threads: int | None = None,
    devices: Any = None,
    tuned_for: str | None = None,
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
        control_variate: also run the linearised problem, and subtract its known error.
        statistic: a function of one path's `Snapshot`, averaged over paths at each save time.
        accumulator: an `Accumulator`, folded along each path.
        trajectories: keep the iterates of this many paths at the save times.
        tile: paths that are stepped together. It changes the speed, not the paths.
        threads: by default, one for each core. A traced call ignores it.
        devices: by default, all the local ones. A traced call ignores it.
        tuned_for: "cpu" or "accelerator", to shape the loops. By default, as the devices are.
        progress: called with (path-steps done, path-steps in all), first when compiling ends.
            A traced call ignores it.
    """
    steps = inputs.whole_number("steps", steps, 1, inputs.MAX_STEPS)
    burn_in = inputs.whole_number("burn_in", burn_in, 0, steps - 1)
    inputs.flag("control_variate", control_variate)
    state = outline(problem, key, paths, burn_in, dtype, accumulator)
    backend = Backend.of(devices, threads, tuned_for)
    plan = partial(Plan, state, steps, save_at, tile=tile, backend=backend)
    checked = plan(statistic, trajectories)
    if not control_variate:
        return checked.run(start(problem, state), progress)

    plans = [plan(recorded, state.paths.index.size) for recorded in (statistic, None)]
    twin = linearised_twin(problem)
    exact = known_moments(twin, checked.save_at, burn_in)
    states = start(problem, state), start(twin, outline(twin, key, paths, burn_in, dtype, None))
    run = plans[0].run(states[0], _half(progress, 0))
    twin_run = plans[1].run(states[1], _half(progress, 1), warn=False)
    return corrected(run, twin_run, exact, checked.course.recorder.trajectories)


def _half(progress: Progress | None, which: int) -> Progress | None:
    return progress and (lambda done, total: progress(which * total + done, 2 * total))
