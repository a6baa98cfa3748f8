"""A run of one problem: its options, checked before anything compiles, and its execution."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from ...core import inputs
from ...core.dtypes import default_dtype, precision
from .. import options
from ..loop import with_room
from ..placement import Placement
from ..records import SaveAt
from ..results import Run, summarise
from ..state import Dynamics, Paths, State
from ..tiling import Footprint, even_tile, standard_tile
from .cells import Cells
from .first_use import checked_choice, checked_runner
from .runner import Progress
from .traced import run_traced


@dataclass(frozen=True)
class Plan:
    save_at: SaveAt
    count: int  # of the paths
    size: int  # of a tile
    placement: Placement
    traced: bool  # whether the caller is under `jit`, `vmap` or `grad`

    @classmethod
    def of(
        cls,
        dynamics: Dynamics,
        save_at: SaveAt,
        count: int,
        tile: Any,
        placement: Placement,
        traced: bool,
    ) -> "Plan":
        steps, saves, p = int(save_at.times[-1]), len(save_at.times), dynamics.p
        room = dynamics.room_for(steps)
        path = Footprint.of(dynamics, save_at, room)
        cause, remedy = f"paths is {count}", "use fewer paths"
        if room:
            cause = f"steps is {steps} and each of {count} paths stores its noise"
            remedy = "use fewer steps or paths"
        inputs.check_memory(4 * count * path.state, cause, remedy)
        inputs.check_memory(
            8 * placement.workers * path.log,
            f"save_at has {saves} times, each with {p}×{p} covariances",
            "use fewer times (an empty save_at keeps only the last), or a shorter theta1",
        )
        inputs.check_memory(
            8 * p * saves * save_at.trajectories * dynamics.dtype.itemsize,
            f"{save_at.trajectories} trajectories are kept at {saves} times",
            "keep fewer, or use fewer times in save_at",
        )
        if tile is None:
            size = (even_tile if traced else standard_tile)(path, count, placement)
        else:
            size = min(inputs.whole_number("tile", tile, 1, options.MAX_PATHS), count)
        return cls(save_at, count, size, placement, traced)

    def run(
        self, dynamics: Dynamics, paths: Paths | None, start: int, progress: Progress | None
    ) -> Run:
        """From the paths at time `start`, or with none, from t = 1."""
        save_at, placement, steps = self.save_at, self.placement, int(self.save_at.times[-1])
        room = dynamics.room_for(steps)
        # The NaN of a diverged path is reported once, and not by each NumPy operation.
        with precision(dynamics.dtype), np.errstate(all="ignore"):
            more = room - dynamics.room_for(start)
            given = range(self.count) if paths is None else with_room(dynamics, paths, more)
            if self.traced:
                choice = checked_choice(dynamics, room, self.size, placement)
                how = self.size, choice.backend, placement.accelerated
                paths, log = run_traced(dynamics, save_at, given, start, *how)
            else:
                runner = checked_runner(
                    Cells(dynamics), save_at, room, self.size, self.count, placement
                )
                choice, (paths, log) = runner.choice, runner.run(given, start, steps, 0, progress)
            state = State(dynamics, paths, steps, int(save_at.burn_in))
            return summarise(state, save_at, log, choice.backend.name, choice.reason)

    def delivered(self, run: Run) -> Run:
        """A plain call's results as JAX arrays, unless x64 is off and would round them."""
        if self.traced:
            return run
        wide = run.state.dynamics.dtype.itemsize > default_dtype().itemsize
        names = "last", "average", "diverged", "accumulated", "trajectories", "history"
        results = {name: getattr(run, name) for name in names}
        results = (
            jax.device_get(results | {"state": run.state}) if wide else jax.device_put(results)
        )
        return replace(run, **results | {"history": replace(results["history"], t=run.history.t)})
