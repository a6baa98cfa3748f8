"""Make a runner, and check a kernel against the scan before its numbers are used."""

import warnings
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ..core.cache import cached_by_structure
from ..core.sums import Sum
from ..core.unstable import eval_context
from ..model.gains import RunningMean
from ..model.noise import GaussianNoise
from ..model.objectives import LogCosh
from ..model.problem import Problem, StepSize
from .backends.choice import Choice, choose, without_kernel
from .backends.kernel.loop import Kernel
from .backends.kernel.threads import KernelWarning
from .backends.scan import Scan
from .cells import Cells
from .placement import Placement
from .records import SaveAt
from .runner import Runner
from .state import Dynamics, Paths

# The steps cross a burn-in, several segments, and both whole and ragged blocks.
_STEPS, _BURN_IN, _PATHS, _TOLERANCE = 22, 6, 16, 1e-3


def checked_runner(
    cells: Cells, save_at: SaveAt, room: int, size: int, count: int, placement: Placement
) -> Runner:
    """For about `count` paths, in tiles of `size`."""
    placement = placement._replace(devices=placement.devices[: -(-count // size)])
    runner = Runner(cells, save_at, room, size, placement, choose(cells.first, room, placement))
    if isinstance(runner.choice.backend, Kernel) and (fault := _fault_of(runner)):
        return replace(runner, choice=_fallen_back(placement, fault))
    return runner


def checked_choice(dynamics: Dynamics, room: int, placement: Placement) -> Choice:
    """For a traced call, whose numbers are unknown. A fixed problem is checked in its place."""
    choice = choose(dynamics, room, placement)
    if not isinstance(choice.backend, Kernel):
        return choice
    with eval_context():
        problem = Problem(LogCosh(1.0), GaussianNoise(), RunningMean(), StepSize(0.5, 0.6), 1.0)
        fixed = Dynamics.blank(problem, np.arange(2, dtype=np.uint32), dynamics.dtype, ())
        save_at, first = (
            SaveAt(np.array([_STEPS], np.uint32), np.uint32(0), 0),
            placement.devices[:1],
        )
        runner = Runner(Cells(fixed), save_at, 0, 64, placement._replace(devices=first), choice)
        fault = _fault_of(runner)
    return _fallen_back(placement, fault) if fault else choice


def _fallen_back(placement: Placement, fault: str) -> Choice:
    choice = without_kernel(placement, fault)
    warnings.warn(f"{fault}, so the slower scan runs in its place", KernelWarning, stacklevel=2)
    return choice


def _fault_of(runner: Runner) -> str | None:
    """It runs the very program that the runner will use, so that only the scan is compiled too."""
    times = _STEPS + np.arange(len(runner.save_at.times), dtype=np.uint32)
    trial = replace(
        runner, save_at=replace(runner.save_at, times=times, burn_in=np.uint32(_BURN_IN))
    )
    settings = {name: getattr(trial, name) for name in ("room", "size", "placement", "choice")}
    return _fault(trial.cells, trial.save_at, **settings)


@cached_by_structure
def _fault(cells: Cells, save_at: SaveAt, **settings: Any) -> str | None:
    kernel = Runner(cells, save_at, **settings)
    few = range(kernel.size)[-_PATHS:]
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", KernelWarning)
            ours = jax.device_get(kernel.run(range(kernel.size), 1, _STEPS)[0])
    except Exception as error:  # A compiler or a driver may fail in any way.
        return f"the kernel failed ({str(error).strip().splitlines()[0]})"
    scan = replace(kernel, size=len(few), choice=Choice(Scan(False), ""))
    with np.errstate(all="ignore"):
        theirs = jax.device_get(scan.run(few, 1, _STEPS)[0])
        ours = jax.tree.map(lambda x: x[..., few.start :], ours)
        return None if _agree(ours, theirs) else "the kernel's paths differ from the scan's"


def _agree(ours: Paths, theirs: Paths) -> bool:
    def values(paths: Paths) -> list[np.ndarray]:
        """What a sum has lost is rounding, and so are the numbers on a diverged path."""
        leaves = jax.tree.leaves(paths._replace(index=None), lambda node: isinstance(node, Sum))
        arrays = (leaf.value if isinstance(leaf, Sum) else leaf for leaf in leaves)
        return [np.where(~theirs.diverged, _paths_after_cells(x, theirs), 0) for x in arrays]

    def close(a: np.ndarray, b: np.ndarray) -> bool:
        scale = abs(b[np.isfinite(b)]).max(initial=0)
        return np.allclose(a, b, rtol=0, atol=_TOLERANCE * scale, equal_nan=True)

    same = np.array_equal(ours.diverged, theirs.diverged)
    return same and all(map(close, values(ours), values(theirs)))


def _paths_after_cells(array: np.ndarray, paths: Paths) -> np.ndarray:
    """With an axis of cells moved beside that of the paths, as in `paths.diverged`."""
    return np.moveaxis(array, 0, -2) if paths.diverged.ndim == 2 else array
