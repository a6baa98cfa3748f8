"""One stretch of a run: its checked options, and the choice of how to execute it."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ..core import inputs
from ..core.dtypes import default_dtype, precision
from ..core.identity import pinned
from ..core.unstable import under_transformation
from . import options
from .backend import Backend
from .cells import Cells
from .divergence import DivergenceWarning, explain_divergence
from .driver import Progress, Stretch, run_in_threads
from .loop import Course, blank_log, count_legs, reserve
from .records import Log, Recorder
from .results import Run, summarise
from .state import Paths, State
from .tiling import choose_tile, footprint, run_in_one_program, size_in_bytes

# Ten times quicker than `device_put` for many small arrays.
_on_device = jax.jit(lambda tree: tree)


class Plan:
    """Making a plan needs only the shapes of the state, so bad options fail before compiling."""

    def __init__(
        self,
        state: State,
        steps: int,
        save_at: Any,
        statistic: Callable | None,
        trajectories: int,
        tile: int | None,
        backend: Backend,
    ) -> None:
        paths = state.paths.index.size
        self.steps, self.traced = steps, under_transformation()
        self.save_at = options.save_times(save_at, state.t, steps)
        recorder = Recorder(
            inputs.optional_function("statistic", statistic),
            inputs.whole_number("trajectories", trajectories, 0, paths),
        )

        def rehearse(recorder: Recorder, dtype: np.dtype) -> None:
            t = np.uint32(1)
            jax.eval_shape(lambda x: recorder(state.dynamics, x, x.diverged, t, t), state.paths)

        recorder = pinned(recorder, rehearse, dtypes=[state.dynamics.dtype])
        self.course = Course(self.save_at, np.uint32(state.burn_in), recorder, backend.accelerated)
        self.backend = backend

        with precision(state.dynamics.dtype):
            grown = self._with_room(state, reserve.eval_shape)
            log = blank_log.eval_shape(state.dynamics, self.course, state.paths)
        if grown is not state.paths:
            cause = f"steps is {steps} and each of {paths} paths stores its noise"
            inputs.check_memory(4 * size_in_bytes(grown), cause, "use fewer steps or paths")
        p, saves = state.dynamics.p, len(self.save_at)
        inputs.check_memory(
            8 * backend.workers * size_in_bytes(log.record),
            f"save_at has {saves} times, each with {p}×{p} covariances",
            "use fewer times (an empty save_at keeps only the last), or a shorter theta1",
        )
        inputs.check_memory(
            8 * p * saves * recorder.trajectories * state.dynamics.dtype.itemsize,
            f"{recorder.trajectories} trajectories are kept at {saves} times",
            "keep fewer, or use fewer times in save_at",
        )

        if tile is None:
            workers = 1 if self.traced else backend.workers
            with precision(state.dynamics.dtype):
                tile = choose_tile(footprint(state.dynamics, grown), paths, workers, backend)
        self.tile = min(inputs.whole_number("tile", tile, 1, options.MAX_PATHS), paths)

    def run(self, state: State, progress: Progress | None, warn: bool = True) -> Run:
        dtype = state.dynamics.dtype
        # The NaN of a diverged path is reported once, below, and not by each NumPy operation.
        with precision(dtype), np.errstate(all="ignore"):
            paths, log = self._execute(state, progress)
            run = summarise(replace(state, paths=paths, t=self.steps), self.save_at, log)
        if self.traced:
            return run
        if warn and (explanation := explain_divergence(run)):
            warnings.warn(explanation, DivergenceWarning, stacklevel=3)
        if dtype.itemsize > default_dtype().itemsize:
            return run  # With x64 off, JAX would round float64 results at their first use.
        # The driver would fetch the state again, and 32 bits would overflow in t².
        results = _on_device({name: value for name, value in vars(run).items() if name != "state"})
        return replace(run, **results | {"history": replace(results["history"], t=run.history.t)})

    def _execute(self, state: State, progress: Progress | None) -> tuple[Paths, Log]:
        work = self.course, self._with_room(state, reserve)
        if self.traced:
            legs = count_legs(state.t, self.save_at, state.burn_in)
            return run_in_one_program(state.dynamics, *work, np.uint32(state.t), legs, self.tile)
        cells, stretch = Cells(state.dynamics), Stretch(state.t, 0, self.steps)
        return run_in_threads(cells, *work, stretch, self.tile, self.backend, progress)

    def _with_room(self, state: State, reserve: Callable) -> Paths:
        if not state.dynamics.problem.error.grows:
            return state.paths
        return reserve(state.dynamics, state.paths, self.steps - state.t)
